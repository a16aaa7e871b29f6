"""Choosing a Vulkan device, and compiling for what it can do."""

import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
import tensorflow as tf

import lockstep
from lockstep.arrays import Spec
from lockstep.backends import Context, Program, StageError
from lockstep.backends.cache import Cache
from lockstep.backends.iree import Vulkan
from lockstep.backends.iree.vulkan import VulkanDevice, choose, known_limits, uri_of

LAVAPIPE = VulkanDevice("llvmpipe (LLVM 15)", "01", "vulkan://1", 3, "1.6", "", "none", (8, 8, 8))
GPU = replace(LAVAPIPE, name="A GPU", uuid="02", uri="vulkan://2", rank=0)


@pytest.fixture
def lavapipe(vulkan, tmp_path):
    backend = Vulkan({"vulkan_device": "llvmpipe"}, Context(Cache(tmp_path, 64), tmp_path))
    backend.probe()
    return backend


def sum_of_ones(backend, count):
    """The sum, and the driver's limits that the backend says could affect it."""
    text = f"""func.func @main(%x: tensor<{count}xf32>) -> tensor<f32> {{
      %zero = stablehlo.constant dense<0.0> : tensor<f32>
      %y = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [0]
        : (tensor<{count}xf32>, tensor<f32>) -> tensor<f32>
      return %y : tensor<f32>
    }}"""
    x, y = Spec("x", "float32", (count,)), Spec("y", "float32", ())
    executable = backend.compile(Program("sum", (x,), (y,), text))
    return executable.run([np.ones(count, np.float32)])[0], executable.known_limits


def test_an_idle_worker_is_paused_because_lavapipe_waits_in_a_busy_loop(vulkan):
    for _ in range(2):
        result = lockstep.compare_backends(tf.exp, np.float32([1, 2]), backends=["iree_vulkan"])
        assert result.agrees
    worker = psutil.Process(result.runners.backend("iree_vulkan").client._process._process.pid)
    deadline = time.monotonic() + 30
    while worker.status() != psutil.STATUS_STOPPED and time.monotonic() < deadline:
        time.sleep(0.01)
    assert worker.status() == psutil.STATUS_STOPPED


def test_a_gpu_is_preferred_only_if_iree_can_use_it():
    old = replace(GPU, uri=None)
    assert choose([LAVAPIPE, GPU], None) == GPU
    assert choose([old, LAVAPIPE], None) == LAVAPIPE
    with pytest.raises(StageError, match=r"cannot use A GPU, as it needs a Vulkan 1\.3 driver"):
        uri_of(choose([old, LAVAPIPE], "gpu"))


def test_a_sum_is_right_when_the_subgroup_size_is_not_the_default(lavapipe):
    device = lavapipe._chosen()
    real = device.subgroup_sizes[0]
    assert device.subgroup_sizes == (real, real, real)
    lavapipe._vulkan = replace(device, subgroup_sizes=(32, real, 32))
    assert sum_of_ones(lavapipe, 512) == (512, ())


def test_a_long_sum_on_lavapipe_names_the_loop_limit(lavapipe):
    total, (limit,) = sum_of_ones(lavapipe, 100_003)
    assert "llvmpipe" in limit and "65,535" in limit
    assert total in (65_535, 100_003)  # The second is for a Mesa that has no limit.


def conv(x, kernel):
    return tf.nn.conv2d(x, kernel, 1, "VALID")


def scatter(x):
    return tf.tensor_scatter_nd_add(x[:2], tf.cast(x[:, None], tf.int32), x)


@pytest.mark.parametrize(
    "function, within, beyond",
    [
        (lambda x: tf.reduce_sum(x, 1), [[301, 1001]], [[2, 70001]]),
        (tf.nn.softmax, [[512, 1000]], [[2, 30001]]),
        (tf.argmax, [[1000]], [[70001]]),
        (tf.cumsum, [[301, 301]], [[70001]]),
        (lambda x: tf.math.top_k(x, 5), [[1000, 100]], [[1000]]),
        (tf.matmul, [[512, 1024], [1024, 4096]], [[3, 70001], [70001, 5]]),
        (conv, [[1, 56, 56, 256], [3, 3, 256, 256]], [[1, 7, 7, 3001], [5, 5, 3001, 3]]),
        (scatter, [[1000]], [[70001]]),
    ],
)
def test_only_a_long_loop_on_lavapipe_has_a_limit(function, within, beyond):
    def limits(device, shapes):
        compiled = tf.function(lambda *args: function(*args), jit_compile=True, autograph=False)
        text = compiled.experimental_get_compiler_ir(*map(tf.zeros, shapes))(stage="stablehlo")
        return known_limits(device, text)

    assert limits(LAVAPIPE, beyond)
    assert not limits(LAVAPIPE, within)
    assert not limits(GPU, beyond)
