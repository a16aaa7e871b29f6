"""Backends that run a file which was built elsewhere: a `.tflite` or a `.vmfb`."""

import platform
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from lockstep.arrays import Spec
from lockstep.backends import litert
from lockstep.backends.interface import Backend, Executable, Form, Info, Program, StageError
from lockstep.backends.iree import runtime, vulkan
from lockstep.errors import first_line, unknown
from lockstep.model_source import Source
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


class _Shipped(Backend):
    form: ClassVar[Form] = "signature"
    defaults: ClassVar[Mapping[str, Any]] = {"file": "", "function": "", "vulkan_device": None}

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


class VmfbFile(_Shipped):
    def probe(self) -> Info:
        self._binary = Path(self.options["file"]).read_bytes()
        formats = re.findall(
            rb"(?:embedded|system)-(?:elf|dylib|dll|wasm)-(\w+_\d\d)", self._binary
        )
        cpus = sorted({_MACHINES.get(found.decode(), found.decode()) for found in formats})
        if cpus and platform.machine() not in cpus:
            raise _refuse(
                f"{self.options['file']} is compiled for another CPU, {' or '.join(cpus)}. "
                f"This one is {platform.machine()}. Check it there, or compile it for this CPU."
            )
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
        return runtime.IreeExecutable(
            self._device, runtime.Compiled(self._binary), program.outputs, entry
        )


class TfLiteFile(_Shipped):
    def probe(self) -> Info:
        module, version = litert.import_litert()
        self._model = Path(self.options["file"]).read_bytes()
        try:
            module.Interpreter(model_content=self._model)
        except (ValueError, RuntimeError) as error:
            summary = f"{self.options['file']} is no whole TFLite model: {first_line(error)}"
            raise _refuse(summary) from None
        return Info(f"LiteRT {version}", "CPU (XNNPACK)")

    def compile(self, program: Program) -> litert.LiteRtExecutable:
        signatures = list(litert.signatures_of(self._model))
        key = self.entry_point(program, signatures) if signatures else None
        file = litert.LiteRtExecutable(self._model, key, program.outputs, program.keeps_state)
        served = program.source or Source("saved_model", "", "")
        file.input_names = _match(program.inputs, served.inputs, list(file.inputs), "inputs")
        file.output_names = _match(program.outputs, served.outputs, list(file.outputs), "outputs")
        halves = any(spec.dtype == "float16" for spec in (*program.inputs, *program.outputs))
        file.fixed_notes += (litert.QUANTISED,) * file.contents.is_quantised(not halves)
        return file

    def describe(self, program: Program) -> Mapping[str, Any]:
        file = self.compile(program)
        ranges = [file.contents.stated_range(file.inputs[n]["index"]) for n in file.input_names]
        return {"input_ranges": ranges, "tflite_ops": file.contents.ops}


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
        f"({', '.join(own)}). Name the function that it was converted from with --functions."
    )
