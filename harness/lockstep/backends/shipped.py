"""Backends that run a file which was built elsewhere: a `.tflite`, an `.onnx` or a `.vmfb`."""

import abc
import copy
import functools
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lockstep.arrays import Spec, dtype_name
from lockstep.backends import arm64, litert, onnx_runtime
from lockstep.backends.delegates import Delegate
from lockstep.backends.interface import (
    Backend,
    Executable,
    Info,
    Program,
    StageError,
    order_caution,
)
from lockstep.backends.iree import runtime, vulkan
from lockstep.backends.layers import questions
from lockstep.backends.remote import replies, runner
from lockstep.errors import first_line, unknown
from lockstep.model_source import Source, why_unreadable
from lockstep.outcome import Stage

# The executable formats that a .vmfb names, and the driver for each.
_DRIVERS = {
    b"vulkan-spirv": "vulkan",
    b"cuda-nvptx": "cuda",
    b"rocm-hsaco": "hip",
    b"metal-msl": "metal",
    b"vmvx-bytecode": "local-sync",
}

# What IREE calls each kind of CPU in an executable format, and what Linux calls it.
_MACHINES = {"x86_64": "x86_64", "arm_64": "aarch64", "arm_32": "armv7l", "riscv_64": "riscv64"}


def _refuse(summary: str) -> StageError:
    return StageError(Stage.UNAVAILABLE, summary)


def _driver_of(module: bytes) -> str:
    """The IREE driver that a compiled module is for."""
    return next((driver for mark, driver in _DRIVERS.items() if mark in module), "local-task")


class _Shipped(Backend):
    """With a launcher, a second one of its class does the work on the device."""

    package: ClassVar[str]
    """Its runtime, as pip names it."""
    form = "signature"
    defaults: ClassVar[Mapping[str, Any]] = {
        "file": "",
        "function": "",
        "vulkan_device": None,
        "xnnpack": True,
        "delegate": "",
        "delegate_options": {},
        "arm64": False,
        "only_read": False,
        **runner.OPTIONS,
    }

    @functools.cached_property
    def contents(self) -> bytes:
        return Path(self.options["file"]).read_bytes()

    @abc.abstractmethod
    def open(self) -> Info: ...

    @abc.abstractmethod
    def load(self, program: Program) -> Executable: ...

    def facts(self, program: Program) -> Mapping[str, Any]:
        return {}

    def probe(self) -> Info:
        if self.options["arm64"]:
            self._runner = arm64.runner_for(self.options, self.context.cache.root, "numpy")
        else:
            self._runner = runner.runner_for(self.options)
        if not self._runner.machine:
            return self._runner.placed(self.open())
        *info, self._runner.spins = self._runner.ask(_info, *self._copy, reply=(str, str, bool))
        if self.options["runtime_version"]:
            self._runner.check_version(self.package, info[0].rpartition(" ")[2], "")
        return self._runner.placed(Info(*info))

    @property
    def _copy(self) -> tuple[Any, ...]:
        return type(self), self.options, self.contents

    def compile(self, program: Program) -> Executable:
        if not self._runner.machine:
            return self.load(program)
        return self._runner.load(_load, program, *self._copy)

    def describe(self, program: Program) -> Mapping[str, Any]:
        if not self._runner.machine:
            return self.facts(program)
        ranges = [replies.optional((float, float))]
        reply = {"input_ranges?": ranges, "scheme?": str, "tflite_ops?": [str]}
        return dict(self._runner.ask(_facts, program, *self._copy, reply=reply))

    def unreadable(self, kind: str, error: Exception) -> StageError:
        file, start = self.options["file"], self.contents[:200]
        return _refuse(why_unreadable(file, kind, first_line(error), start))

    def entry_point(self, program: Program, known: Sequence[str]) -> str:
        """The one that was asked for, else the one named like the function, else the only one."""
        if wanted := self.options["function"]:
            if wanted not in known:
                raise _refuse(f"In {self.options['file']}: {unknown('function', wanted, known)}")
            return str(wanted)
        name, served = program.name.rpartition(".")[2], program.source and program.source.signature
        if name in known or served in known or len(known) == 1:
            return name if name in known else served if served in known else known[0]  # type: ignore[return-value]
        raise _refuse(
            f"{self.options['file']} has no function named {name!r}. "
            f"Give one of these as --candidate_function: {', '.join(known)}."
        )


def _opened(cls: type[_Shipped], options: Mapping[str, Any], file: bytes) -> tuple[_Shipped, Info]:
    backend = cls(options, None)  # type: ignore[arg-type]  # A device has no cache.
    backend.contents = file
    return backend, backend.open()


def _info(*copied: Any) -> tuple[str, str, bool]:
    backend, info = _opened(*copied)
    return info.version, info.device, backend.spins_when_idle


def _load(program: Program, *copied: Any) -> Executable:
    return _opened(*copied)[0].load(program)


def _facts(program: Program, *copied: Any) -> Mapping[str, Any]:
    return _opened(*copied)[0].facts(program)


class VmfbFile(_Shipped):
    package = "iree-base-runtime"

    def open(self) -> Info:
        self._binary = self.contents
        formats = re.findall(
            rb"(?:embedded|system)-(?:elf|dylib|dll|wasm)-(\w+_\d\d)", self._binary
        )
        cpus = sorted({_MACHINES.get(found.decode(), found.decode()) for found in formats})
        runs = not self.options["only_read"]
        if runs and cpus and platform.machine() not in cpus:
            raise _refuse(
                f"{self.options['file']} is compiled for another CPU, {' or '.join(cpus)}. "
                f"This one is {platform.machine()}. Name a backend on such a CPU with "
                "--candidate_on, or compile it for this one."
            )
        uri = name = _driver_of(self._binary) if runs else "local-sync"
        if uri == "vulkan":
            device = vulkan.choose(vulkan.devices(), self.options["vulkan_device"])
            uri, name = vulkan.uri_of(device), device.name
        self._device = runtime.device_at(uri)
        self.spins_when_idle = self._device.spins_when_idle
        try:
            module = runtime.api().VmModule.copy_buffer(self._device.instance, self._binary)
        except (RuntimeError, ValueError, IndexError) as error:
            raise _refuse(
                f"IREE {runtime.version()} cannot load {self.options['file']}. It may be cut "
                f"short, or built by another version: {first_line(error)}"
            ) from None
        self._names = [
            n for n in module.function_names if n not in ("__init", "__deinit") and "$" not in n
        ]
        return Info(f"IREE runtime {runtime.version()}", name)

    def load(self, program: Program) -> Executable:
        entry = self.entry_point(program, self._names)
        return runtime.IreeExecutable(
            self._device, runtime.Compiled(self._binary), program.outputs, entry
        )

    def facts(self, program: Program) -> Mapping[str, Any]:
        return {
            "function": self.entry_point(program, self._names),
            "device": _driver_of(self._binary),
        }


class TfLiteFile(_Shipped):
    package = "ai-edge-litert"

    def open(self) -> Info:
        self._model, self._delegate = self.contents, Delegate.of(self.options)
        module, version = litert.import_litert()[0], litert.check_runtime(self._delegate)
        try:
            module.Interpreter(model_content=self._model)
        except (ValueError, RuntimeError) as error:
            raise self.unreadable("TFLite", error) from None
        return Info(
            f"LiteRT {version}", litert.device_name(self.options["xnnpack"], self._delegate)
        )

    def load(self, program: Program) -> litert.LiteRtExecutable:
        signatures = list(litert.signatures_of(self._model))
        key = self.entry_point(program, signatures) if signatures else None
        how = program.keeps_state, self.options["xnnpack"], self._delegate
        file = litert.LiteRtExecutable(self._model, key, program.outputs, *how)
        served = program.source or Source("saved_model", "", "")
        file.input_names = _match(program.inputs, served.inputs, list(file.inputs), "inputs")
        file.output_names = _match(program.outputs, served.outputs, list(file.outputs), "outputs")
        file.scheme = file.contents.scheme(_halves_count(program))
        file.cautions = file.order_cautions()
        _check_types(program.inputs, [_litert_spec(n, file.inputs[n]) for n in file.input_names])
        return file

    def facts(self, program: Program) -> Mapping[str, Any]:
        if not program.outputs:
            return {"functions": self._functions()}
        file = self.load(program)
        ranges = [file.contents.stated_range(file.inputs[n]["index"]) for n in file.input_names]
        return {
            "input_ranges": ranges,
            "scheme": file.scheme,
            "tflite_ops": file.contents.ops,
            "inputs": [_litert_tensor(name, file.inputs[name]) for name in file.input_names],
            "outputs": [_litert_tensor(name, file.outputs[name]) for name in file.output_names],
            **_indices(program, file),
        }

    def _functions(self) -> dict[str, Any]:
        found = {}
        for key in litert.signatures_of(self._model) or [""]:
            file = litert.LiteRtExecutable(self._model, key or None, ())
            found[key or "predict"] = [
                [asdict(_litert_spec(*item)) for item in side.items()]
                for side in (file.inputs, file.outputs)
            ]
        return found


def _litert_tensor(name: str, details: Mapping[str, Any]) -> dict[str, Any]:
    """What an app needs to know to write or read it."""
    facts = {"name_in_file": name, "tensor_index": int(details["index"])}
    if not (scale := details["quantization"][0]):
        return facts
    dtype, zero = np.dtype(details["dtype"]).name, int(details["quantization"][1])
    return {**facts, "dtype": dtype, "scale": float(scale), "zero_point": zero}


def _litert_spec(name: str, details: Mapping[str, Any]) -> Spec:
    """The converter fixes an open dimension at 1 in places, and an app resizes such an input."""
    dtype = "float32" if details["quantization"][0] else dtype_name(np.dtype(details["dtype"]))
    return Spec(name, dtype, tuple(None if n < 0 else int(n) for n in details["shape_signature"]))


class OnnxFile(_Shipped):
    package = "onnxruntime"

    def open(self) -> Info:
        version = onnx_runtime.version()
        onnx_runtime.import_extra("onnx")
        try:
            # Here its path is given, as it may keep its weights in files beside it.
            model = self.options["file"] if self.context else self.contents
            self._file = onnx_runtime.OnnxExecutable(model)
        except StageError as error:
            if re.search("rotobuf parsing failed|does not have a graph|No graph", error.log):
                raise self.unreadable("ONNX", ValueError("it cannot be parsed")) from None
            raise _refuse(f"{version} cannot load {self.options['file']}: {error}") from None
        return Info(version, "CPU")

    def load(self, program: Program) -> onnx_runtime.OnnxExecutable:
        file, served = copy.copy(self._file), program.source or Source("saved_model", "", "")
        file.input_names = _match(program.inputs, served.inputs, file.inputs, "inputs")
        file.output_names = _match(program.outputs, served.outputs, file.outputs, "outputs")
        file.scheme = onnx_runtime.scheme_of(file.model, _halves_count(program))
        has_maps = any("map(" in value.type for value in file.session.get_outputs())
        if has_maps and served.path.lower().endswith(".onnx") and served.is_unchanged:
            own, wanted = map(onnx_runtime.labels_of, (file.model, served.path))
            if own != wanted:
                summary = (
                    f"The file's labels are {own!s:.200}, and the model's are {wanted!s:.200}."
                )
                raise StageError(Stage.COMPILE, summary)
        if file.scheme.endswith("weights") and served.kind == "onnx" and served.is_unchanged:
            file.scheme *= not onnx_runtime.has_weights_of(file.model, served.path)
        file.cautions = (
            *order_caution("inputs", file.input_names, file.inputs),
            *order_caution("outputs", file.output_names, file.outputs),
        )
        specs = {spec.name: spec for spec in map(_onnx_spec, file.session.get_inputs())}
        _check_types(program.inputs, [specs[name] for name in file.input_names])
        return file

    def facts(self, program: Program) -> Mapping[str, Any]:
        if program.outputs:
            file = self.load(program)
            return {
                "input_ranges": questions.input_ranges(file) if file.scheme == "int8" else [],
                "scheme": file.scheme,
                "inputs": [{"name_in_file": name} for name in file.input_names],
                "outputs": [{"name_in_file": name} for name in file.output_names],
                **_indices(program, file),
            }
        sides = self._file.session.get_inputs(), self._file.session.get_outputs()
        return {"functions": {"predict": [[asdict(_onnx_spec(v)) for v in s] for s in sides]}}


def _onnx_spec(value: Any) -> Spec:
    dtype = value.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) else None for size in value.shape)
    return Spec(value.name, {"float": "float32", "double": "float64"}.get(dtype, dtype), shape)


def _indices(program: Program, file: Executable) -> dict[str, Any]:
    """With a source model, the ranges of indices come from that."""
    has_no_model = program.source and program.source.is_converted
    return {"index_ranges": questions.index_ranges(file)} if has_no_model else {}


def _halves_count(program: Program) -> bool:
    return not any(spec.dtype == "float16" for spec in (*program.inputs, *program.outputs))


def _check_types(wanted: Sequence[Spec], taken: Sequence[Spec]) -> None:
    """The first axis may differ, as an app resizes that."""
    for own, other in zip(wanted, taken, strict=True):
        sizes = zip((own.shape or ())[1:], (other.shape or ())[1:], strict=False)
        fits = not own.shape or not other.shape or len(own.shape) == len(other.shape)
        fits = fits and all(a == b or None in (a, b) for a, b in sizes)
        is_quantised_index = "int8" in own.dtype and other.dtype == "float32"
        if not fits or (own.dtype != other.dtype and not is_quantised_index):
            raise _refuse(
                f"The file takes {other.name} as {other.type}, and the model takes {own.type}. "
                "It was made from another model or function, or with another layout."
            )


def _match(
    specs: Sequence[Spec], served: Sequence[str], names: Sequence[str], what: str
) -> list[str]:
    """`served` are the names that a converter would have given the tensors, where that is known."""
    own = [spec.name for spec in specs]
    if served and sorted(served) == sorted(names):
        return list(served)
    if (found := litert.match_names(own, names)) is not None:
        return found
    raise _refuse(
        f"The file's {what} ({', '.join(names)}) cannot be matched by name with the model's "
        f"({', '.join(own)}). Name the function that it was converted from with --functions, or "
        "convert it again with the model's names."
    )
