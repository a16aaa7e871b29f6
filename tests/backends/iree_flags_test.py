"""The user's compiler flags, beside those that Lockstep adds."""

import platform

import numpy as np
import pytest

from lockstep.arrays import Spec
from lockstep.backends import Context, Program, StageError
from lockstep.backends.cache import Cache
from lockstep.backends.iree import LlvmCpu, Vulkan

X = Spec("x", "float32", (4,))
DOUBLE = Program(
    "double",
    (X,),
    (X,),
    """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
      %y = stablehlo.add %x, %x : tensor<4xf32>
      return %y : tensor<4xf32>
    }""",
    explain=False,
)
BASIC_FEATURE = {"x86_64": "+sse2", "aarch64": "+neon"}[platform.machine()]


@pytest.fixture(params=["with =", "with a space", "in a file"])
def start(request, tmp_path):
    """Starts a backend with one flag, in each way that iree-compile lets people write it."""

    def start(cls, name, value):
        (tmp_path / "inner.txt").write_text(f"-{name}\r\n'{value}'\r\n")
        (tmp_path / "outer.txt").write_text(f"@{tmp_path / 'inner.txt'}")
        flags = {
            "with =": [f"--{name}={value}"],
            "with a space": [f"--{name}", value],
            "in a file": [f"@{tmp_path / 'outer.txt'}"],
        }[request.param]
        context = Context(Cache(tmp_path / "cache", 64), tmp_path)
        backend = cls({"iree_compile_flags": flags}, context)
        backend.probe()
        return backend

    return start


def binary_of(backend):
    return backend.compiler.compile(DOUBLE, backend.flags(DOUBLE))


def doubles(backend):
    return backend.compile(DOUBLE).run([np.float32([1, 2, 3, 4])])[0].tolist() == [2, 4, 6, 8]


def test_cpu_features_replace_the_host_cpu(start):
    assert doubles(start(LlvmCpu, "iree-llvmcpu-target-cpu-features", BASIC_FEATURE))


def test_a_triple_replaces_the_host_cpu(start):
    backend = start(LlvmCpu, "iree-llvmcpu-target-triple", "aarch64-linux-gnu")
    assert b"embedded-elf-arm_64" in binary_of(backend)


def test_a_target_device_replaces_ours(start):
    assert b"embedded-elf" not in binary_of(start(LlvmCpu, "iree-hal-target-backends", "vmvx"))


def test_the_vulkan_dispatch_abi_is_used(vulkan, start):
    backend = start(Vulkan, "iree-vulkan-dispatch-abi", "bda")
    assert b"vulkan-spirv-bda" in binary_of(backend)
    assert doubles(backend)


def test_vulkan_features_are_used(vulkan, start):
    backend = start(Vulkan, "iree-vulkan-target-features", "spirv:v1.4,cap:Shader")
    at_flow = backend.compiler.ask(DOUBLE.template, [*backend.flags(DOUBLE), "--compile-to=flow"])
    assert 'features = "spirv:v1.4,cap:Shader"' in at_flow
    assert doubles(backend)


def test_a_named_vulkan_target_replaces_ours(vulkan, start):
    backend = start(Vulkan, "iree-vulkan-target", "ampere")
    assert "--iree-hal-target-device=vulkan" in backend.flags(DOUBLE)


def test_a_bad_vulkan_flag_is_named(vulkan, start):
    with pytest.raises(StageError, match="iree-vulkan-dispatch-abi=nonsense"):
        start(Vulkan, "iree-vulkan-dispatch-abi", "nonsense").compile(DOUBLE)
