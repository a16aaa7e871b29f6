"""Runs compiled programs on IREE's runtime."""

import contextlib
import functools
import importlib
import importlib.metadata
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lockstep import store
from lockstep.arrays import Array, Spec, dtype_name, dtype_named, from_bytes, to_bytes
from lockstep.backends.interface import Executable, Program, StageError
from lockstep.backends.iree import parameters
from lockstep.errors import first_line
from lockstep.outcome import Stage

_ELEMENT_TYPES = {
    "bool": "BOOL_8",
    "float16": "FLOAT_16",
    "float32": "FLOAT_32",
    "float64": "FLOAT_64",
    "bfloat16": "BFLOAT_16",
    "complex64": "COMPLEX_64",
    "complex128": "COMPLEX_128",
    "float8_e4m3fn": "FLOAT_8_E4M3_FN",
    "float8_e5m2": "FLOAT_8_E5M2",
    **{f"{sign}int{bits}": f"INT_{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}


@functools.cache
def api() -> Any:
    """The runtime's native module. The `iree.runtime` package around it imports ml_dtypes, which
    takes ten times as long, so it is only the fallback."""
    with contextlib.suppress(ImportError):
        libraries = importlib.import_module("iree._runtime.libs")
        return importlib.import_module(f"{libraries.__name__}._runtime")
    try:
        return importlib.import_module("iree.runtime._binding")
    except ImportError as error:
        summary = f"IREE's runtime does not load ({error}). Run: pip install iree-base-runtime"
        raise StageError(Stage.UNAVAILABLE, summary) from None


def version() -> str:
    try:
        return importlib.metadata.version("iree-base-runtime")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


class Device:
    def __init__(self, uri: str) -> None:
        rt = api()
        self.uri = uri
        # For as long as a Vulkan device is open, two of IREE's threads wait for any of several
        # semaphores. Lavapipe does that in a busy loop, which takes two whole cores.
        self.spins_when_idle = uri.startswith("vulkan")
        try:
            driver = rt.get_cached_hal_driver(uri.partition(":")[0])
            self.hal = driver.create_device_by_uri(uri)
        except (RuntimeError, ValueError, IndexError) as error:
            raise StageError(
                Stage.UNAVAILABLE,
                f"IREE cannot open the device {uri!r}: {first_line(error)}. Install its driver, "
                f"or use one of this runtime's others: {', '.join(rt.HalDriver.query())}.",
            ) from None
        self.instance = rt.VmInstance()
        self.module = rt.create_hal_module(self.instance, self.hal)

    def upload(self, array: Array) -> tuple[Any, Any]:
        """A view, and its buffer. A stored array stays mapped only while that object lives."""
        rt = api()
        # Vulkan cannot allocate nothing, and reads whole words.
        data = to_bytes(array)
        if data.size % 4 or not data.size:
            data = np.concatenate([data, np.zeros(4 - data.size % 4, np.uint8)])
        how = {"memory_type": rt.MemoryType.DEVICE_LOCAL, "allowed_usage": rt.BufferUsage.DEFAULT}
        if self.uri.startswith("local") and store.place_of(data) and not data.ctypes.data % 64:
            buffer = self.hal.allocator.import_host_allocation(store.writable(data), **how)
        else:
            buffer = self.hal.allocator.allocate_buffer_copy(device=self.hal, buffer=data, **how)
        element = getattr(rt.HalElementType, _ELEMENT_TYPES[dtype_name(array.dtype)])
        return rt.HalBufferView(buffer, list(array.shape), element), buffer

    def download(self, view: Any, spec: Spec) -> Array:
        dtype, shape = _dtype_of(view, spec), tuple(view.shape)
        size = math.prod(shape) * dtype_named(dtype).itemsize
        if not size:
            return np.empty(shape, dtype_named(dtype))
        rt, buffer = api(), view.get_buffer()
        mappable = int(buffer.memory_type()) & int(rt.MemoryType.HOST_VISIBLE) and int(
            buffer.allowed_usage()
        ) & int(rt.BufferUsage.MAPPING_SCOPED)
        if not (mappable and self.uri.startswith("local")):
            buffer = self._stage(buffer)
        data = buffer.map().asarray([size], np.dtype(np.uint8))
        return from_bytes(data, dtype, shape)

    def _stage(self, source: Any) -> Any:
        """Copies to memory that the host can map.

        `DeviceArray.to_host()` in iree.runtime 3.14 imports a NumPy allocation instead, which
        lavapipe refuses unless it is aligned to 4096 bytes.
        """
        rt = api()
        target = self.hal.allocator.allocate_buffer(
            memory_type=int(rt.MemoryType.HOST_LOCAL) | int(rt.MemoryType.DEVICE_VISIBLE),
            allowed_usage=int(rt.BufferUsage.TRANSFER_TARGET) | int(rt.BufferUsage.MAPPING_SCOPED),
            allocation_size=source.byte_length(),
        )
        semaphore = self.hal.create_semaphore(0)
        ready, done = (rt.HalFence.create_at(semaphore, value) for value in (0, 1))
        self.hal.queue_copy(source, target, wait_semaphores=ready, signal_semaphores=done)
        done.wait()
        return target


device_at = functools.cache(Device)


def open_device(uri: str) -> tuple[str, bool]:
    """The runtime's version, and whether the device spins when it is idle."""
    return version(), device_at(uri).spins_when_idle


def _dtype_of(view: Any, spec: Spec) -> str:
    """The type that IREE really returned. Its integers have no sign, so that is the spec's."""
    types = api().HalElementType
    actual = types(view.element_type).name.replace("SINT", "INT").replace("UINT", "INT")
    if actual == _ELEMENT_TYPES[spec.dtype]:
        return spec.dtype
    return next(dtype for dtype, element in _ELEMENT_TYPES.items() if element == actual)


@dataclass(frozen=True)
class Compiled:
    binary: bytes
    weights: Mapping[str, Array] = field(default_factory=dict)
    """The values of its parameters."""


class Loaded:
    """A compiled module on a device."""

    def __init__(self, device: Device, compiled: Compiled) -> None:
        rt = api()
        self._device, modules = device, [device.module]
        try:
            if compiled.weights:
                index = parameters.index_of(rt, compiled.weights)
                provider = index.create_provider(parameters.SCOPE)
                modules.append(rt.create_io_parameters_module(device.instance, provider))
            self._module = rt.VmModule.copy_buffer(device.instance, compiled.binary)
            self._context = rt.VmContext(device.instance, modules=[*modules, self._module])
        except (RuntimeError, ValueError, IndexError) as error:
            summary = f"The runtime cannot load the compiled program: {_status(error)}"
            raise StageError(Stage.RUN, summary, str(error)) from None
        self._uploaded: dict[tuple[str, int], tuple[Array, Any, Any]] = {}

    def _arguments(self, name: str, inputs: Sequence[Array]) -> Any:
        arguments = api().VmVariantList(len(inputs))
        for index, value in enumerate(inputs):
            key = name, index
            if key not in self._uploaded or self._uploaded[key][0] is not value:
                self._uploaded.pop(key, None)
                self._uploaded[key] = value, *self._device.upload(value)
            arguments.push_ref(self._uploaded[key][1])
        return arguments

    def prepare(self, name: str, inputs: Sequence[Array], count: int) -> Callable[[], object]:
        """IREE's default calling convention is synchronous: `invoke` waits for the device."""
        function, arguments = self._module.lookup_function(name), self._arguments(name, inputs)
        new_list = api().VmVariantList
        return lambda: self._context.invoke(function, arguments, new_list(count))

    def call(self, name: str, inputs: Sequence[Array], outputs: Sequence[Spec]) -> list[Array]:
        rt = api()
        results = rt.VmVariantList(len(outputs))
        try:
            arguments = self._arguments(name, inputs)
            self._context.invoke(self._module.lookup_function(name), arguments, results)
            if len(results) != len(outputs):
                raise ValueError(f"{name} returned {len(results)} results, not {len(outputs)}.")
            return [
                self._device.download(results.get_as_object(index, rt.HalBufferView), spec)
                for index, spec in enumerate(outputs)
            ]
        except (RuntimeError, ValueError, IndexError) as error:
            raise StageError(Stage.RUN, _status(error), str(error)) from None


class IreeExecutable(Executable):
    def __init__(
        self, device: Device, compiled: Compiled, outputs: Sequence[Spec], entry: str = "main"
    ) -> None:
        self._loaded, self._outputs, self._entry = Loaded(device, compiled), outputs, entry

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._loaded.call(self._entry, inputs, self._outputs)

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], object]:
        return self._loaded.prepare(self._entry, inputs, len(self._outputs))


class Stateful(Executable):
    """A program with dynamic shapes, whose variables stay inside IREE from call to call.

    They are set only when they are not what IREE already holds: at the start of a test, or after
    another function has changed them.
    """

    notes = ("compiled once, with dynamic shapes",)

    def __init__(self, device: Device, compiled: Compiled, program: Program) -> None:
        self._loaded, self._program = Loaded(device, compiled), program
        self._held: dict[str, Array] = {}

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        program, call = self._program, self._loaded.call
        count, results = program.arguments, program.results
        state = dict(
            zip((spec.name for spec in program.inputs[count:]), inputs[count:], strict=True)
        )
        if not all(_identical(self._held.get(name), value) for name, value in state.items()):
            call("set_state", [value.copy() for value in state.values()], ())
        self._held = {}
        outputs = call("main", inputs[:count], program.outputs[:results])
        written = program.outputs[results:]
        updates = [value.copy() for value in call("get_state", (), written)] if written else []
        self._held = {**state, **{spec.name: v for spec, v in zip(written, updates, strict=True)}}
        return outputs + updates

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], object]:
        self.run(inputs)
        self._held = {}
        program = self._program
        return self._loaded.prepare("main", inputs[: program.arguments], program.results or 0)


def _identical(a: Array | None, b: Array) -> bool:
    return a is b or (a is not None and a.shape == b.shape and a.tobytes() == b.tobytes())


class Contained(Executable):
    """Gives each run a device of its own, and frees it before answering.

    IREE 3.14 does not bound a scatter's indices, and a stray write damages the allocator's records
    beside the buffer. That crashes only when the memory is freed: without this, the bad call would
    pass and some later test would take the blame.
    """

    def __init__(self, uri: str, compiled: Compiled, outputs: Sequence[Spec]) -> None:
        self._uri, self._compiled, self._outputs = uri, compiled, outputs

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        executable = IreeExecutable(Device(self._uri), self._compiled, self._outputs)
        return [value.copy() for value in executable.run(inputs)]

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], object]:
        """Only inputs that have passed `run` are timed."""
        return IreeExecutable(Device(self._uri), self._compiled, self._outputs).prepare(inputs)


def load(uri: str, compiled: Compiled, program: Program, scatters: bool) -> Executable:
    """Only the program's types are read."""
    if program.arguments is not None:
        return Stateful(device_at(uri), compiled, program)
    executable: Executable
    if scatters and uri.startswith("local"):
        executable = Contained(uri, compiled, program.outputs)
    else:
        executable = IreeExecutable(device_at(uri), compiled, program.outputs)
    executable.notes = (parameters.NOTE,) * bool(compiled.weights)
    return executable


def buffer_type(value: Array) -> str:
    """An array's shape and type, as iree-run-module takes them."""
    dtype = dtype_name(value.dtype)
    letter = "bf" if dtype == "bfloat16" else {"f": "f", "c": "cf"}.get(dtype[0], "i")
    element = "i1" if dtype == "bool" else f"{letter}{8 * value.itemsize}"
    return "x".join([*map(str, value.shape), element])


def _status(error: Exception) -> str:
    """An IREE status without the runtime's own source position."""
    text = first_line(error, 2000)
    return first_line(
        text.split(".c:")[-1].lstrip("0123456789: ") if text.count(".c:") == 1 else text
    )
