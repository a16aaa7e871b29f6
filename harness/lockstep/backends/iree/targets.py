"""The IREE backends: which flags compile for each target, and which device runs the result."""

import abc
import dataclasses
import hashlib
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from lockstep.backends.interface import Backend, Executable, Info, Program, StageError
from lockstep.backends.iree import parameters, runtime, vulkan
from lockstep.backends.iree.compiler import Compiler, installed
from lockstep.backends.remote import runner
from lockstep.outcome import Stage
from lockstep.textfile import read_text

# By default IREE narrows float64 to float32, without a word.
_KEEP_FLOAT64 = "--iree-input-demote-f64-to-f32=false"
_TARGET_FLAGS = {"iree-hal-target-device", "iree-hal-target-backends"}
# IREE refuses `target-cpu=host` beside a list of features, or beside another machine's triple.
_CPU_FLAGS = {"iree-llvmcpu-target-cpu-features", "iree-llvmcpu-target-triple"}


def _flag_name(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0]


def _expand(words: Sequence[str], open_files: tuple[str, ...] = ()) -> list[str]:
    """Replaces each `@file` with its flags. The compiler reports a missing or recursive one."""
    expanded = []
    for word in words:
        if not word.startswith("@") or word in open_files or not os.path.isfile(word[1:]):
            expanded.append(word)
            continue
        try:
            expanded += _expand(shlex.split(read_text(Path(word[1:]))), (*open_files, word))
        except ValueError as error:
            raise StageError(Stage.COMPILE, f"Correct the flags in {word}: {error}") from None
    return expanded


class IreeBackend(Backend):
    form = "stablehlo", "onnx in mlir", "torch in mlir"
    defaults: ClassVar[Mapping[str, Any]] = {
        "iree_compile": None,
        "iree_compile_flags": [],
        "iree_weights": "argument",
        "iree_shapes": "static",
        "device": "",
        **runner.OPTIONS,
    }

    def new_runner(self) -> runner.Runner:
        return runner.runner_for(self.options)

    @abc.abstractmethod
    def find_device(self) -> tuple[str, str]:
        """The runtime's URI for the device, and its name for people."""

    @abc.abstractmethod
    def target_flags(self, program: Program) -> Sequence[str]: ...

    def probe(self) -> Info:
        self.compiler = Compiler(self.options["iree_compile"], self.context)
        self.runner, given = self.new_runner(), self.options["device"]
        self.uri: str
        self.uri, name = (given, given) if given else self.find_device()
        found, self.runner.spins = self.runner.ask(runtime.open_device, self.uri, reply=(str, bool))
        self.runner.check_version("iree-base-runtime", found, self.compiler.version)
        if not self.runner.machine:
            self.spins_when_idle = self.compiler.pauses_worker = self.runner.spins
        version = f"compiler {self.compiler.version}, runtime {found}"
        embeds_weights = self.options["iree_weights"] == "constant"
        maps = self.uri.startswith("local") and not self.runner.machine
        copies = dict.fromkeys(IreeBackend.form, 0 if maps else 1)
        info = Info(
            version, name, embeds_weights, self.options["iree_shapes"], weight_copies=copies
        )
        return self.runner.placed(info)

    def variations(self) -> Sequence[Mapping[str, Any]]:
        own = list(self.options["iree_compile_flags"])
        other = "constant" if self.options["iree_weights"] == "argument" else "argument"
        if any(_flag_name(flag) == "iree-opt-level" for flag in own):
            return [{"iree_weights": other}]
        return [
            {"iree_compile_flags": [*own, "--iree-opt-level=O3"]},
            {"iree_compile_flags": [*own, "--iree-opt-level=O2"], "iree_weights": other},
            {"iree_weights": other},
        ]

    def user_flags(self) -> list[str]:
        return _expand(self.options["iree_compile_flags"])

    def flags(self, program: Program) -> list[str]:
        """Ours, less those that the user sets. A user who names a target replaces all of ours."""
        theirs = self.user_flags()
        named = {_flag_name(flag) for flag in theirs}
        if named & _CPU_FLAGS:
            named.add("iree-llvmcpu-target-cpu")
        target = () if named & _TARGET_FLAGS else self.target_flags(program)
        kind = "stablehlo" if program.arguments is None else "stablehlo_xla"
        kind = kind if program.form == "stablehlo" else program.form.removesuffix(" in mlir")
        ours = f"--iree-input-type={kind}", _KEEP_FLOAT64, *target
        return [flag for flag in ours if _flag_name(flag) not in named] + theirs

    def describe(self, program: Program) -> Mapping[str, Any]:
        return {
            "iree_flags": self.flags(program),
            "iree_device": self.uri,
            "iree_compiler": str(self.compiler.path),
            "iree_run_module": self.run_module(),
            "iree_compiler_digest": self.compiler.digest,
        }

    def run_module(self) -> str:
        """The `iree-run-module` that can run its programs from here. Empty if there is none."""
        return "" if self.runner.machine else str(installed("iree-run-module") or "iree-run-module")

    def build(self, program: Program) -> runtime.Compiled:
        program, weights = parameters.split(program)
        return runtime.Compiled(self.compiler.compile(program, self.flags(program)), weights)

    def compile(self, program: Program) -> Executable:
        types = dataclasses.replace(program, template="", weights={})
        scatters = "stablehlo.scatter" in program.template or "onnx.Scatter" in program.template
        return self.runner.load(runtime.load, self.uri, self.build(program), types, scatters)


def _local(backend: str) -> list[str]:
    return ["--iree-hal-target-device=local", f"--iree-hal-local-target-device-backends={backend}"]


class Interpreter(IreeBackend):
    def find_device(self) -> tuple[str, str]:
        return "local-sync", "CPU (VMVX, local-sync)"

    def target_flags(self, program: Program) -> Sequence[str]:
        return _local("vmvx")


class LlvmCpu(IreeBackend):
    defaults: ClassVar[Mapping[str, Any]] = {**IreeBackend.defaults, "one_thread": False}

    _NEEDS_LIBM = re.compile(
        r"\.(tanh?|exponential\w*|log\w*|sine|cosine|power|atan2|erf\w*|cbrt|remainder"
        r"|a?sinh?|a?cosh?|atanh?|round\w*)\b.*f64"
        r"|!torch\.vtensor<\[[^\]]*\],f64>"
    )

    def find_device(self) -> tuple[str, str]:
        if self.options.get("one_thread"):
            return "local-sync", "CPU (native, local-sync)"
        return "local-task", "CPU (native, local-task)"

    def target_flags(self, program: Program) -> Sequence[str]:
        flags = [*_local("llvm-cpu"), *self._cpu_flags()]
        if self._NEEDS_LIBM.search(program.template):
            # IREE's embedded ELF files have no float64 maths library, so these need the system's.
            flags.append("--iree-llvmcpu-link-embedded=false")
            if self.runner.machine and self.runner.machine.architecture != os.uname().machine:
                flags += self._cross_linker_flags()
        return flags

    def _cpu_flags(self) -> list[str]:
        if not (machine := self.runner.machine):
            return ["--iree-llvmcpu-target-cpu=host"]
        named = {_flag_name(flag) for flag in self.user_flags()}
        if (flags := machine.llvm_flags()) is None and "iree-llvmcpu-target-triple" not in named:
            raise StageError(
                Stage.UNAVAILABLE,
                f"Lockstep knows no compiler flags for the device's CPU, {machine.architecture}. "
                "Give the variant iree_compile_flags with --iree-llvmcpu-target-triple.",
            )
        # A CPU that the user names has its own features.
        is_named = "iree-llvmcpu-target-cpu" in named
        return [flag for flag in flags or () if not (is_named and "-features=" in flag)]

    def _cross_linker_flags(self) -> list[str]:
        """This system's linker knows only its own CPU. IREE's LLD links for any, and needs a flag
        that the compiler does not give it."""
        beside = self.compiler.path.with_name("iree-lld")
        if not (lld := beside if beside.is_file() else installed("iree-lld")):
            return []
        script = f'#!/bin/sh\nexec {shlex.quote(str(lld))} -flavor gnu "$@"\n'.encode()
        path = self.context.cache.root / "linkers" / hashlib.sha256(script).hexdigest()[:16]
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            (partial := path.with_suffix(f".{os.getpid()}")).write_bytes(script)
            partial.chmod(0o755)
            partial.replace(path)
        # IREE 3.14 puts this value into a shell command as it is.
        return [f"--iree-llvmcpu-system-linker-path={shlex.quote(str(path))}"]


class Vulkan(IreeBackend):
    defaults: ClassVar[Mapping[str, Any]] = {**IreeBackend.defaults, "vulkan_device": None}

    def _chosen(self) -> vulkan.VulkanDevice:
        if not hasattr(self, "_vulkan"):
            found = vulkan.devices_of(self.runner)
            self._vulkan = vulkan.choose(found, self.options["vulkan_device"])
        return self._vulkan

    def find_device(self) -> tuple[str, str]:
        return vulkan.uri_of(self._chosen()), self._chosen().name

    def target_flags(self, program: Program) -> Sequence[str]:
        plain, theirs = ["--iree-hal-target-device=vulkan"], self.user_flags()
        named = {_flag_name(flag) for flag in theirs}
        if "iree-vulkan-target" in named:
            return plain
        # IREE ignores its Vulkan flags beside a whole target, so they go into the sample of one.
        # Each takes a value, which is the next word if there is no `=`.
        for flag, following in zip(theirs, [*theirs[1:], ""], strict=False):
            if _flag_name(flag).startswith("iree-vulkan-"):
                plain.append(flag if "=" in flag else f"{flag}={following}")
        sample = self.compiler.ask("func.func @main() { return }", [*plain, "--compile-to=flow"])
        keep_features = "iree-vulkan-target-features" in named
        if target := vulkan.target_attribute(sample, self._chosen(), keep_features):
            return [f"--iree-hal-target-device={target}"]
        raise StageError(
            Stage.COMPILE,
            f"{self.compiler.path} gave no Vulkan target for {shlex.join(plain)}. Check those "
            "flags against its --help, or name a target with "
            "--iree_compile_flags=--iree-vulkan-target=NAME",
        )

    def compile(self, program: Program) -> Executable:
        executable = super().compile(program)
        executable.known_limits = vulkan.known_limits(self._chosen(), program.template)
        return executable
