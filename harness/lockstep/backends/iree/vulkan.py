"""Finds the Vulkan devices, and describes one to IREE's compiler.

IREE's default Vulkan target assumes 32-bit storage only, and then silently loses the tail of
bool and 8-bit results and garbles float16. Its named targets each assume one vendor's limits and
subgroup size. So the target is built from what the device itself reports.
"""

import ctypes
import math
import re
import struct
from dataclasses import asdict, dataclass
from typing import Any

from lockstep.backends.interface import StageError
from lockstep.backends.iree import runtime
from lockstep.backends.remote import replies
from lockstep.backends.remote.runner import Runner
from lockstep.outcome import Stage

INSTALL = (
    "Install your GPU's Vulkan driver, or one for the CPU: "
    "sudo apt-get install mesa-vulkan-drivers libvulkan1"
)

# Values of VkStructureType, and offsets into the structures, from vulkan_core.h.
_FEATURES_2, _PROPERTIES_2 = 1000059000, 1000059001
_FEATURES_1_1, _PROPERTIES_1_1, _FEATURES_1_2, _PROPERTIES_1_3 = 49, 50, 51, 54
_BODY = 16
_LIMITS = _BODY + 296
_API_1_2, _API_1_3 = 1 << 22 | 2 << 12, 1 << 22 | 3 << 12
_RANK_OF_TYPE = {2: 0, 1: 1, 3: 2}  # Discrete, integrated, virtual; CPUs come last.

# Mesa's llvmpipe keeps one count for all the loops of a shader. IREE fuses up to three passes over
# the same values into one shader (softmax does), so a third of the limit can already reach it.
_LOOP_LIMIT, _FUSED_LOOPS = 65535, 3
# An op that loops, up to its types. The ops in its body take scalars, so theirs do not match.
_LOOPING_OP = re.compile(
    r"stablehlo\.(reduce|reduce_window|dot|dot_general|\w*conv|convolution|sort|\w*scatter|fft)\b"
    r"((?s:.*?)): \((tensor<[\d?].*?)\) -> (.*)"
)


@dataclass(frozen=True)
class VulkanDevice:
    name: str
    uuid: str
    uri: str | None
    """Its address in IREE's runtime, or `None` if the runtime cannot use it."""
    rank: int
    spirv: str
    limits: str
    """The `wgp` field of IREE's `#iree_gpu.target`, without the subgroup entries."""
    subgroup_operations: str
    subgroup_sizes: tuple[int, ...]
    """The default, the smallest and the largest. The last two are 0 before Vulkan 1.3."""


def _structure(kind: int, following: Any = None) -> Any:
    buffer = ctypes.create_string_buffer(2048)
    struct.pack_into("IP", buffer, 0, kind, ctypes.addressof(following) if following else 0)
    return buffer


def devices() -> list[VulkanDevice]:
    try:
        library = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        raise StageError(Stage.UNAVAILABLE, f"The Vulkan loader is missing. {INSTALL}") from None
    application = ctypes.create_string_buffer(struct.pack("IPPIPII", 0, 0, 0, 0, 0, 0, _API_1_3))
    request = struct.pack("IPIPIPIP", 1, 0, 0, ctypes.addressof(application), 0, 0, 0, 0)
    instance, count, found = ctypes.c_void_p(), ctypes.c_uint32(64), []
    if library.vkCreateInstance(request, None, ctypes.byref(instance)) == 0:
        handles = (ctypes.c_void_p * count.value)()
        if library.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) >= 0:
            found = [_describe(library, ctypes.c_void_p(h)) for h in handles[: count.value]]
        library.vkDestroyInstance(instance, None)
    if described := [device for device in found if device]:
        return described
    raise StageError(Stage.UNAVAILABLE, f"No Vulkan 1.3 device was found. {INSTALL}")


def _as_json() -> list[dict[str, Any]]:
    return [asdict(device) for device in devices()]


def devices_of(runner: Runner) -> list[VulkanDevice]:
    """The texts that go into the compiler's target can hold only names and numbers."""
    plain = replies.where(str, re.compile(r"[\w ,.=|\[\]]*").fullmatch)
    device = {
        **dict.fromkeys(["uuid", "spirv", "limits", "subgroup_operations"], plain),
        "name": str,
        "uri": replies.optional(str),
        "rank": int,
        "subgroup_sizes": (int, int, int),
    }
    found = runner.ask(_as_json, reply=replies.where([device], len))
    return [VulkanDevice(**{**d, "subgroup_sizes": tuple(d["subgroup_sizes"])}) for d in found]


def _describe(library: Any, handle: Any) -> VulkanDevice | None:
    properties_1_3, features_1_2 = _structure(_PROPERTIES_1_3), _structure(_FEATURES_1_2)
    properties_1_1 = _structure(_PROPERTIES_1_1, properties_1_3)
    features_1_1 = _structure(_FEATURES_1_1, features_1_2)
    properties = _structure(_PROPERTIES_2, properties_1_1)
    features = _structure(_FEATURES_2, features_1_1)
    library.vkGetPhysicalDeviceProperties2(handle, properties)
    api, _, _, _, kind, name = struct.unpack_from("5I256s", properties, _BODY)
    if api < _API_1_2:
        return None
    library.vkGetPhysicalDeviceFeatures2(handle, features)

    def has(buffer: Any, index: int) -> bool:
        return bool(struct.unpack_from("I", buffer, _BODY + 4 * index)[0])

    def union(**flags: bool) -> str:
        return "|".join(flag for flag, present in flags.items() if present) or "none"

    fp64, int64 = has(features, 39), has(features, 40)
    compute = union(
        fp64=fp64,
        fp32=True,
        fp16=has(features_1_2, 7),
        int64=int64,
        int32=True,
        int16=has(features, 41),
        int8=has(features_1_2, 8),
    )
    storage = union(b64=fp64 or int64, b32=True, b16=has(features_1_1, 0), b8=has(features_1_2, 2))
    subgroup_size, _, operations = struct.unpack_from("3I", properties_1_1, _BODY + 48)
    memory, *rest = (min(n, 2**31 - 1) for n in struct.unpack_from("8I", properties, _LIMITS + 216))
    uuid = properties_1_1.raw[_BODY : _BODY + 16].hex()
    return VulkanDevice(
        name.partition(b"\0")[0].decode(errors="replace"),
        uuid,
        _runtime_uri(uuid),
        _RANK_OF_TYPE.get(kind, 3),
        "1.6" if api >= _API_1_3 else "1.5",
        f"compute = {compute}, storage = {storage}, max_workgroup_sizes = {rest[4:]}, "
        f"max_thread_count_per_workgroup = {rest[3]}, max_workgroup_memory_bytes = {memory}, "
        f"max_workgroup_counts = {rest[:3]}",
        union(shuffle=bool(operations & 0x10), arithmetic=bool(operations & 0x4)),
        (subgroup_size, *struct.unpack_from("2I", properties_1_3, _BODY)),
    )


def _runtime_uri(uuid: str) -> str | None:
    """IREE 3.14 also lists the devices that it refuses to open, with a mark after their names.

    Before 3.12 it does not list lavapipe, and yet opens it by its bare UUID.
    """
    for entry in runtime.api().get_cached_hal_driver("vulkan").query_available_devices():
        if uuid in entry["path"].replace("-", "").lower():
            return None if "[below baseline]" in entry["name"] else f"vulkan://{entry['path']}"
    return f"vulkan://{uuid}"


def choose(found: list[VulkanDevice], wanted: str | None) -> VulkanDevice:
    """By number, UUID or part of the name. With none given, the best that IREE can use."""
    if not wanted:
        return min(found, key=lambda device: (not device.uri, device.rank))
    word = wanted.lower().removeprefix("vulkan://")
    for index, device in enumerate(found):
        named = word in device.name.lower() or word.removeprefix("gpu-") == device.uuid
        if word == str(index) if word.isdigit() and len(word) < 3 else named:
            return device
    listing = "; ".join(f"{index}: {device.name}" for index, device in enumerate(found))
    raise StageError(
        Stage.UNAVAILABLE, f"--vulkan_device={wanted} matches no device. Choose from {listing}."
    )


def uri_of(device: VulkanDevice) -> str:
    if device.uri:
        return device.uri
    summary = f"IREE cannot use {device.name}, as it needs a Vulkan 1.3 driver. {INSTALL}"
    raise StageError(Stage.UNAVAILABLE, summary)


def target_attribute(sample: str, device: VulkanDevice, keep_features: bool = False) -> str | None:
    """The device's `#hal.device.target`, patterned on the compiler's own, whose syntax varies."""
    found = re.search(r"(#hal\.device\.target<.*>) : !hal\.device", sample)
    if not found:
        return None
    # IREE compiles subgroup operations for one size, and they give wrong sums at any other.
    operations = device.subgroup_operations if len(set(device.subgroup_sizes)) == 1 else "none"
    subgroup = f"subgroup = {operations}, subgroup_size_choices = [{device.subgroup_sizes[0]}]"
    if re.search(r"\bdot = ", found[1]):  # Before 3.7, IREE requires these two.
        subgroup += ", dot = none, mma = []"
    target, count = re.subn(r"wgp = <[^<>]*>", f"wgp = <{device.limits}, {subgroup}>", found[1])
    if not keep_features:
        target = re.sub(r"spirv:v[\d.]+", f"spirv:v{device.spirv}", target)
    return re.sub(r'arch = "[^"]*"', 'arch = ""', target) if count else None


def known_limits(device: VulkanDevice, stablehlo: str) -> tuple[str, ...]:
    """The limits of the device's driver that this program could exceed."""
    steps = (_loop_steps(*op) for op in _LOOPING_OP.findall(stablehlo))
    if device.name.startswith("llvmpipe") and any(n * _FUSED_LOOPS >= _LOOP_LIMIT for n in steps):
        return (
            f"This program may exceed a limit of Mesa's llvmpipe (lavapipe) driver, which ends a "
            f"shader's loops after {_LOOP_LIMIT:,} iterations (Mesa 22.3 does, and 26.2 does not).",
        )
    return ()


def _loop_steps(op: str, attributes: str, operands: str, results: str) -> float:
    """An estimate of the iterations that one shader invocation spends on an op."""
    if "?" in operands:
        return math.inf
    *inputs, output = (
        [int(size) for size in shape.split("x")[:-1]] or [1]
        for shape in re.findall(r"tensor<([\dx]*)", operands + results.partition(",")[0])
    )
    if op == "reduce":
        return math.prod(inputs[0]) / (math.prod(output) or 1)
    if window := op == "reduce_window" and re.search(r"dimensions = array<i64: (.+?)>", attributes):
        return math.prod(map(int, window[1].split(",")))
    if axis := op == "sort" and re.search(r"dimension = (-?\d+)", attributes):
        return inputs[0][int(axis[1])] ** 2 / 2  # IREE's sort is a bubble sort.
    if "dot" in op or "conv" in op:
        # Each value of the result takes one column of the matrix, or one filter.
        return math.prod(inputs[-1]) / ((output[-1] in inputs[-1] and output[-1]) or 1)
    return math.prod(inputs[-1] if op == "scatter" else inputs[0])
