"""Backends that run a file which was built elsewhere, such as a `.tflite`, `.onnx` or `.vmfb`."""

import abc
import copy
import functools
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lockstep.arrays import Array, Spec, dtype_name
from lockstep.backends import adapting, arm64, executorch_cpu, litert, onnx_runtime
from lockstep.backends.adapting import Adapted, refusal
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
        "transpose": {},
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
        name = {"name_in_file": replies.optional(str)}
        fit = {**name, "axes?": [int], "cast_to?": str, "shape?": [replies.optional(int)]}
        reply = {"inputs?": [fit], "outputs?": [name], "signature?": str, "scheme?": str}
        reply["tflite_ops?"] = [str]
        return dict(self._runner.ask(_facts, program, *self._copy, reply=reply))

    def adapted(
        self, program: Program, file: Any, taken: Sequence[Spec], given: Sequence[str]
    ) -> Adapted:
        """Sets the file's `input_names` and `output_names`, and has it take the model's inputs."""
        served, stated = program.source or Source("saved_model", "", ""), self.options["transpose"]
        fits, told = adapting.fit_inputs(program.inputs, served.inputs, taken, stated)
        names = adapting.by_name(program.outputs, served.outputs, given)
        if names is None and len(given) == len(program.outputs):
            names, told = list(given), [*told, adapting.BY_SHAPE]
        if names is None or None in names:
            raise refusal(
                adapting.unmatched("outputs", given, [own.name for own in program.outputs])
            )
        if others := [name for name in given if name not in names]:
            told.append(
                f"the model lacks the file's outputs {', '.join(others)}, so nothing checks them"
            )
        file.input_names, file.output_names = [fit.name_in_file for fit in fits if fit], names
        found = Adapted(file, fits)
        plain = (own for own, fit in zip(program.inputs, fits, strict=True) if fit and not fit.axes)
        hints = [
            hint for own in plain for hint in adapting.may_be_transposed(own.name, own.shape or ())
        ]
        found.cautions, found.known_limits = tuple(told), tuple(hints[:1])
        return found

    def unreadable(self, kind: str, error: Exception) -> StageError:
        file, start = self.options["file"], None if self.context else self.contents[:200]
        return refusal(why_unreadable(file, kind, first_line(error), start))

    def entry_point(self, program: Program, known: Sequence[str]) -> str:
        """The one that was asked for, else the one named like the function, else the only one."""
        if wanted := self.options["function"]:
            if wanted not in known:
                raise refusal(f"In {self.options['file']}: {unknown('function', wanted, known)}")
            return str(wanted)
        name, served = program.name.rpartition(".")[2], program.source and program.source.signature
        if name in known or served in known or len(known) == 1:
            return name if name in known else served if served in known else known[0]  # type: ignore[return-value]
        raise refusal(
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
            raise refusal(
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
            raise refusal(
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

    def _signature(self, program: Program) -> str | None:
        signatures = list(litert.signatures_of(self._model))
        return self.entry_point(program, signatures) if signatures else None

    def load(self, program: Program) -> Adapted:
        how = program.keeps_state, self.options["xnnpack"], self._delegate
        file = litert.LiteRtExecutable(self._model, self._signature(program), program.outputs, *how)
        taken = [_litert_spec(*item) for item in file.inputs.items()]
        found = self.adapted(program, file, taken, list(file.outputs))
        if adapting.BY_SHAPE in found.cautions:
            file.specs = [_litert_spec(*item) for item in file.outputs.items()]
        found.scheme = file.contents.scheme(_halves_count(program))
        found.cautions += file.order_cautions()
        return found

    def facts(self, program: Program) -> Mapping[str, Any]:
        found = self.load(program)
        file: Any = found.file
        return {
            "signature": self._signature(program) or "",
            "scheme": found.scheme,
            "tflite_ops": file.contents.ops,
            "inputs": [
                _of_fit(fit) | (_litert_tensor(file.inputs[fit.name_in_file]) if fit else {})
                for fit in found.fits
            ],
            "outputs": [
                {"name_in_file": n, **_litert_tensor(file.outputs[n])} for n in file.output_names
            ],
        }


def _of_fit(fit: adapting.Fit | None) -> dict[str, Any]:
    return (
        {key: value for key, value in asdict(fit).items() if value}
        if fit
        else {"name_in_file": None}
    )


def _litert_tensor(details: Mapping[str, Any]) -> dict[str, Any]:
    """What an app needs to know to write or read it."""
    facts: dict[str, Any] = {"tensor_index": int(details["index"])}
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

    @functools.cached_property
    def contents(self) -> bytes:
        try:
            return onnx_runtime.whole(self.options["file"])
        except StageError:
            raise
        except Exception:  # A file that cannot be read is the runtime's to refuse.
            return super().contents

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
            raise refusal(f"{version} cannot load {self.options['file']}: {error}") from None
        return Info(version, "CPU")

    @functools.cached_property
    def _schemes(self) -> Callable[[bool], str]:
        return functools.cache(functools.partial(onnx_runtime.scheme_of, self._file.model))

    def load(self, program: Program) -> Adapted:
        file, served = copy.copy(self._file), program.source or Source("saved_model", "", "")
        found = self.adapted(
            program, file, [*map(_onnx_spec, file.session.get_inputs())], file.outputs
        )
        found.scheme = self._schemes(_halves_count(program))
        has_maps = any("map(" in value.type for value in file.session.get_outputs())
        if has_maps and served.path.lower().endswith(".onnx") and served.is_unchanged:
            own, wanted = map(onnx_runtime.labels_of, (file.model, served.path))
            if own != wanted:
                summary = (
                    f"The file's labels are {own!s:.200}, and the model's are {wanted!s:.200}."
                )
                raise StageError(Stage.COMPILE, summary)
        if found.scheme.endswith("weights") and served.kind == "onnx" and served.is_unchanged:
            found.scheme *= not onnx_runtime.has_weights_of(file.model, served.path)
        if found.scheme == "float16":  # Only an ONNX model shows whether these casts are its own.
            is_known = served.kind == "onnx" and served.is_unchanged
            found.scheme *= is_known and not onnx_runtime.scheme_of(served.path, True)
        types = [value.type for value in (*file.session.get_inputs(), *file.session.get_outputs())]
        if "tensor(float16)" in types and _halves_count(program):
            found.scheme = found.scheme or "float16 weights"
        if len(file.output_names) == len(file.outputs) and served.kind != "onnx":
            found.cautions += (*order_caution("outputs", file.output_names, file.outputs),)
        found.cautions += (*order_caution("inputs", file.input_names, file.inputs),)
        return found

    def facts(self, program: Program) -> Mapping[str, Any]:
        found = self.load(program)
        file: Any = found.file
        shapes = {own.name: {"shape": _onnx_spec(own).shape} for own in file.session.get_inputs()}
        return {
            "scheme": found.scheme,
            "inputs": [
                _of_fit(fit) | (shapes[fit.name_in_file] if fit else {}) for fit in found.fits
            ],
            "outputs": [{"name_in_file": name} for name in file.output_names],
        }


def _onnx_spec(value: Any) -> Spec:
    """ONNX Runtime gives no sizes for a scalar, and none where the rank is open."""
    shape = [size if isinstance(size, int) and size >= 0 else None for size in value.shape]
    is_tensor = value.type.startswith("tensor")
    return Spec(value.name, onnx_runtime.type_named(value.type), tuple(shape) * is_tensor)


class PteFile(_Shipped):
    """Its inputs and outputs have no names, so they are in the order of the model's."""

    package = "executorch"

    def open(self) -> Info:
        version = executorch_cpu.version()
        try:
            self._names = sorted(executorch_cpu.load_file(self.contents).method_names)
        except RuntimeError as error:
            raise self.unreadable("ExecuTorch", error) from None
        return Info(version, "CPU")

    def load(self, program: Program) -> Executable:
        name = self.entry_point(program, self._names)
        found = executorch_cpu.PteExecutable(self.contents, name, len(program.outputs))
        if (count := found.method.metadata.num_inputs()) != len(program.inputs):
            raise refusal(f"The file takes {count} inputs, and the model {len(program.inputs)}.")
        found.scheme, found.orders = executorch_cpu.facts_of(self.contents, name)
        return found

    def facts(self, program: Program) -> Mapping[str, Any]:
        return {"scheme": self.load(program).scheme}


class _OnItsFramework(Executable):
    input_names: Sequence[str]
    output_names: Sequence[str]

    def __init__(self, binding: Any, runner: Any) -> None:
        self._binding, self._runner, self._state = binding, runner, binding.initial
        self.inputs, self.outputs = binding.program.names

    def restart(self) -> None:
        self._state = self._binding.initial

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        given = dict(zip(self.input_names, inputs, strict=True))
        outcome = self._runner.run([given[name] for name in self.inputs], self._state)
        self._state = {**self._state, **outcome.updates}
        return [outcome.outputs[self.outputs.index(name)] for name in self.output_names]


class ModelFile(_Shipped):
    """Any other model that Lockstep opens, such as a SavedModel. Its own framework runs it."""

    def open(self) -> Info:
        from lockstep.sources import opening

        self._model = opening.model_of(opening.load_model(self.options["file"], served_only=True))
        kinds = {own.format for own in self._model.functions.values()}
        return Info(", ".join(opening.formats()[name].title for name in sorted(kinds)), "CPU")

    def load(self, program: Program) -> Adapted:
        from lockstep.ir.interpreter import runner_for

        name = self.entry_point(program, list(self._model.served))
        if not (binding := self._model.signature(name)):
            raise refusal(f"In {self.options['file']}, {name} has no input_signature. Give it one.")
        file = _OnItsFramework(binding, runner_for(binding.program))
        taken = [
            replace(own, name=n)
            for own, n in zip(binding.program.arguments, file.inputs, strict=True)
        ]
        return self.adapted(program, file, taken, file.outputs)

    def facts(self, program: Program) -> Mapping[str, Any]:
        found = self.load(program)
        file: Any = found.file
        return {
            "signature": self.entry_point(program, list(self._model.served)),
            "inputs": [*map(_of_fit, found.fits)],
            "outputs": [{"name_in_file": name} for name in file.output_names],
        }


def _halves_count(program: Program) -> bool:
    return not any(spec.dtype == "float16" for spec in (*program.inputs, *program.outputs))
