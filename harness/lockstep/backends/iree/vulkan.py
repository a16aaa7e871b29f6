"""Finds the Vulkan devices, and describes one to IREE's compiler.

IREE's default Vulkan target assumes 32-bit storage only, and then silently loses the tail of
bool and 8-bit results and garbles float16. Its named targets each assume one vendor's limits and
subgroup size. So the target is built from what the device itself reports.
"""

import ctypes
import re
import struct
from dataclasses import dataclass
from typing import Any

from lockstep.backends.interface import StageError
from lockstep.backends.iree import runtime
from lockstep.outcome import Stage

INSTALL = (
    "Install your GPU's Vulkan driver, or one for the CPU: "
    "sudo apt-get install mesa-vulkan-drivers libvulkan1"
)

# Values of VkStructureType, and offsets into the structures, from vulkan_core.h.
_FEATURES_2, _PROPERTIES_2 = 1000059000, 1000059001
_FEATURES_1_1, _PROPERTIES_1_1, _FEATURES_1_2 = 49, 50, 51
_BODY = 16
_LIMITS = _BODY + 296
_API_1_2, _API_1_3 = 1 << 22 | 2 << 12, 1 << 22 | 3 << 12
_RANK_OF_TYPE = {2: 0, 1: 1, 3: 2}  # Discrete, integrated, virtual; CPUs come last.


@dataclass(frozen=True)
class VulkanDevice:
    name: str
    uuid: str
    rank: int
    spirv: str
    limits: str
    """The body of the `wgp` field of IREE's `#iree_gpu.target`."""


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
    if usable := [device for device in found if device]:
        return usable
    raise StageError(Stage.UNAVAILABLE, f"No Vulkan device was found. {INSTALL}")


def _describe(library: Any, handle: Any) -> VulkanDevice | None:
    properties_1_1, features_1_2 = _structure(_PROPERTIES_1_1), _structure(_FEATURES_1_2)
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
    subgroup = union(shuffle=bool(operations & 0x10), arithmetic=bool(operations & 0x4))
    memory, *rest = (min(n, 2**31 - 1) for n in struct.unpack_from("8I", properties, _LIMITS + 216))
    return VulkanDevice(
        name.partition(b"\0")[0].decode(errors="replace"),
        properties_1_1.raw[_BODY : _BODY + 16].hex(),
        _RANK_OF_TYPE.get(kind, 3),
        "1.6" if api >= _API_1_3 else "1.5",
        f"compute = {compute}, storage = {storage}, subgroup = {subgroup}, "
        f"subgroup_size_choices = [{subgroup_size}], max_workgroup_sizes = {rest[4:]}, "
        f"max_thread_count_per_workgroup = {rest[3]}, max_workgroup_memory_bytes = {memory}, "
        f"max_workgroup_counts = {rest[:3]}",
    )


def choose(found: list[VulkanDevice], wanted: str | None) -> VulkanDevice:
    """By number, UUID or part of the name. With none given, a GPU if there is one."""
    if not wanted:
        return min(found, key=lambda device: device.rank)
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
    for entry in runtime.api().get_cached_hal_driver("vulkan").query_available_devices():
        if device.uuid in entry["path"].replace("-", "").lower():
            return f"vulkan://{entry['path']}"
    raise StageError(Stage.UNAVAILABLE, f"IREE cannot use {device.name}. {INSTALL}")


def target_attribute(sample: str, device: VulkanDevice) -> str | None:
    """The device's `#hal.device.target`, patterned on the compiler's own, whose syntax varies."""
    found = re.search(r"(#hal\.device\.target<.*>) : !hal\.device", sample)
    if not found:
        return None
    target, count = re.subn(r"wgp = <[^<>]*>", f"wgp = <{device.limits}>", found[1])
    target = re.sub(r'arch = "[^"]*"', 'arch = ""', target)
    return re.sub(r"spirv:v[\d.]+", f"spirv:v{device.spirv}", target) if count else None
