"""Backends that run a file which was built elsewhere: a `.tflite` or a `.vmfb`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lockstep.arrays import Array, Spec, dtype_named
from lockstep.backends import tflite
from lockstep.backends.interface import Backend, Executable, Form, Info, Program, StageError
from lockstep.backends.iree import runtime, vulkan
from lockstep.errors import first_line, unknown
from lockstep.outcome import Stage

QUANTISED = "The file is quantised"

# The executable formats that a .vmfb names, and the driver for each.
_DRIVERS = {
    b"vulkan-spirv": "vulkan",
    b"cuda-nvptx": "cuda",
    b"rocm-hsaco": "hip",
    b"metal-msl": "metal",
    b"vmvx-bytecode": "local-sync",
}


def _refuse(summary: str) -> StageError:
    return StageError(Stage.UNAVAILABLE, summary)


class _Shipped(Backend):
    form: ClassVar[Form] = "signature"
    defaults: ClassVar[Mapping[str, Any]] = {"file": "", "function": "", "vulkan_device": None}

    def entry_point(self, program: Program, known: Sequence[str]) -> str:
        """The one that was asked for, else the one named like the function, else the only one."""
        if wanted := self.options["function"]:
            if wanted not in known:
                raise _refuse(f"In {self.options['file']}: {unknown('function', wanted, known)}")
            return str(wanted)
        name = program.name.rpartition(".")[2]
        if name in known or len(known) == 1:
            return name if name in known else known[0]
        raise _refuse(
            f"{self.options['file']} has no function named {name!r}. "
            f"Give one of these as --candidate_function: {', '.join(known)}."
        )


class VmfbFile(_Shipped):
    def probe(self) -> Info:
        self._binary = Path(self.options["file"]).read_bytes()
        uri = name = next((d for mark, d in _DRIVERS.items() if mark in self._binary), "local-task")
        if uri == "vulkan":
            device = vulkan.choose(vulkan.devices(), self.options["vulkan_device"])
            uri, name = vulkan.uri_of(device), device.name
        self._device = runtime.Device(uri)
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

    def compile(self, program: Program) -> Executable:
        entry = self.entry_point(program, self._names)
        return runtime.IreeExecutable(self._device, self._binary, program.outputs, entry)


class TfLiteFile(_Shipped):
    def probe(self) -> Info:
        self._litert, version = tflite.import_litert()
        self._open()
        return Info(f"LiteRT {version}", "CPU (XNNPACK)")

    def _open(self) -> Any:
        try:
            return self._litert.Interpreter(model_path=self.options["file"])
        except (ValueError, RuntimeError) as error:
            summary = f"{self.options['file']} is no whole TFLite model: {first_line(error)}"
            raise _refuse(summary) from None

    def compile(self, program: Program) -> Executable:
        interpreter = self._open()
        signatures = list(interpreter.get_signature_list())
        key = self.entry_point(program, signatures) if signatures else None
        return _TfLiteFileExecutable(interpreter, key, program)


def _key(name: str) -> str:
    """`out["logits"]`, `Logits:0` and `serving_default_logits:0` are all `logits`."""
    words = re.findall(r"\w+", re.sub(r":\d+$", "", name).removeprefix("serving_default_"))
    return str(words[-1]).lower() if words else ""


def _match(specs: Sequence[Spec], names: Sequence[str], what: str) -> list[str]:
    """The file's name for each of the model's tensors. Position alone is never trusted."""
    by_key = {_key(name): name for name in names}
    if len(specs) == len(names) == len(by_key):
        own = [_key(spec.name) for spec in specs]
        stems = [_key(spec.name.partition("[")[0]) for spec in specs]
        numbered = (
            [f"{stem}_{i}" for i in range(len(specs))] for stem in ("output", "input", "args")
        )
        for keys in (own, stems, *numbered):
            if set(keys) == set(by_key):
                return [by_key[key] for key in keys]
        if len(specs) == 1:
            return list(names)
    raise _refuse(
        f"The file's {what} ({', '.join(names)}) cannot be matched by name with the model's "
        f"({', '.join(spec.name for spec in specs)}). Name the function that it was converted "
        "from with --functions."
    )


class _TfLiteFileExecutable(Executable):
    """Takes and gives the model's own types, converting at a quantised file's edges."""

    def __init__(self, interpreter: Any, signature: str | None, program: Program) -> None:
        self._interpreter, self._specs = interpreter, program.outputs
        self._runner = signature and interpreter.get_signature_runner(signature)
        if self._runner:
            self._inputs = self._runner.get_input_details()
            self._outputs = self._runner.get_output_details()
        else:
            self._inputs = {d["name"]: d for d in interpreter.get_input_details()}
            self._outputs = {d["name"]: d for d in interpreter.get_output_details()}
        self._input_names = _match(program.inputs, list(self._inputs), "inputs")
        self._output_names = _match(program.outputs, list(self._outputs), "outputs")
        halves = any(spec.dtype == "float16" for spec in (*program.inputs, *program.outputs))
        self._quantised = any(
            d["quantization_parameters"]["scales"].size or (d["dtype"] == np.float16 and not halves)
            for d in interpreter.get_tensor_details()
        )

    def _invoke(self, feeds: Mapping[str, Array]) -> Mapping[str, Array]:
        if self._runner:
            return dict(self._runner(**feeds))
        for name, value in feeds.items():
            self._interpreter.resize_tensor_input(self._inputs[name]["index"], value.shape)
        self._interpreter.allocate_tensors()
        for name, value in feeds.items():
            self._interpreter.set_tensor(self._inputs[name]["index"], value)
        self._interpreter.invoke()
        return {name: self._interpreter.get_tensor(d["index"]) for name, d in self._outputs.items()}

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        feeds = {}
        for name, value in zip(self._input_names, inputs, strict=True):
            (scale, zero), dtype = self._inputs[name]["quantization"], self._inputs[name]["dtype"]
            if scale and value.dtype.kind == "f":
                limits = np.iinfo(dtype)
                value = np.clip(np.round(value / scale) + zero, limits.min, limits.max).astype(
                    dtype
                )
            feeds[name] = value
        try:
            results = self._invoke(feeds)
        except (RuntimeError, ValueError) as error:
            raise StageError(Stage.RUN, first_line(error), str(error)) from None
        self.notes = tflite.how_it_ran(self._interpreter) + (QUANTISED,) * self._quantised
        outputs = []
        for name, spec in zip(self._output_names, self._specs, strict=True):
            value, (scale, zero) = results[name], self._outputs[name]["quantization"]
            if scale and "float" in spec.dtype:
                value = ((value.astype(np.float64) - zero) * scale).astype(dtype_named(spec.dtype))
            outputs.append(value)
        return outputs
