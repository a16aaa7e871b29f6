"""The backends that run real aarch64 code on any Linux machine, under QEMU."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.backends.interface import StageError
from lockstep.backends.iree.targets import LlvmCpu
from lockstep.backends.remote import runner
from lockstep.backends.tflite import TfLite
from lockstep.outcome import Stage

FORMAT_VERSION = 1
"""Of the folder that `lockstep device setup arm64` fills."""

SETUP = "Run: lockstep device setup arm64"


def folder_in(cache_dir: Path) -> Path:
    return cache_dir / "devices" / f"arm64-v{FORMAT_VERSION}"


def is_native() -> bool:
    return os.uname().machine == "aarch64"


def runner_for(options: Mapping[str, Any], cache_dir: Path, package: str) -> runner.Runner:
    """`package` is one that it must have. A variant's own launcher replaces the emulator."""
    if options["launcher"]:
        found = runner.RemoteRunner(options)
        if found.machine.architecture != "aarch64":
            summary = (
                f"The launcher leads to a {found.machine.architecture} CPU, and this backend is "
                "for aarch64. Take _arm64 off the variant's base."
            )
            raise StageError(Stage.UNAVAILABLE, summary)
        return found
    if is_native():
        return runner.Runner()
    if not (folder_in(cache_dir) / "site" / package).is_dir():
        raise StageError(Stage.UNAVAILABLE, f"It needs an aarch64 emulator and runtime. {SETUP}")
    place = {"launcher": [str(folder_in(cache_dir) / "bin" / "run")], "launcher_python": "python3"}
    return runner.RemoteRunner({**options, **place}, "The link to QEMU", SETUP)


class LlvmCpuArm64(LlvmCpu):
    def new_runner(self) -> runner.Runner:
        return runner_for(self.options, self.context.cache.root, "iree")

    def run_module(self) -> str:
        if self.options["launcher"] or is_native():
            return super().run_module()
        return str(folder_in(self.context.cache.root) / "bin" / "iree-run-module")


class TfLiteArm64(TfLite):
    def new_runner(self) -> runner.Runner:
        return runner_for(self.options, self.context.cache.root, "ai_edge_litert")
