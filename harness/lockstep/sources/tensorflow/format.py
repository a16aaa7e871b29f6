"""Finds TensorFlow's files, modules and functions. It imports TensorFlow once it has met one."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep.ir.models import Format, Function, OpenOptions
from lockstep.ir.program import SAVED_MODEL, Program, Values
from lockstep.model_source import start_of


class TensorFlow(Format):
    name, title, install = "tensorflow", "TensorFlow", "TensorFlow. Run: pip install tensorflow"
    packages = ("tensorflow",)
    suffixes = ".pb", ".pbtxt", ".keras", ".h5", ".hdf5"
    folder, adopts = "saved_model", (SAVED_MODEL,)
    preload = "tensorflow", "lockstep.sources.tensorflow.program"

    def __init__(self) -> None:
        self._last_seeding: object = None
        self._seedings = 0

    def claims(self, path: Path) -> bool:
        if not path.is_dir():
            return super().claims(path) or start_of(path).startswith(b"\x89HDF")
        kinds = ["saved_model.pb"], ["saved_model.pbtxt"], ["config.json", "metadata.json"]
        return any(all((path / name).is_file() for name in names) for names in kinds)

    def open(self, path: Path, options: OpenOptions) -> Any:
        from lockstep.sources.tensorflow import files

        return files.open_model(path, options)

    def load(self, folder: Path, facts: Mapping[str, Any], **fields: Any) -> Program:
        from lockstep.sources.tensorflow import program

        return program.load(folder, **fields)

    def adopt(self, program: Program, values: Values) -> Program:
        from lockstep.sources.tensorflow.program import around_stablehlo

        return around_stablehlo(program, values)

    def is_model(self, value: Any) -> bool:
        from lockstep.sources.tensorflow import tracing

        return tracing.is_model(value)

    def functions_of(self, root: Any, seeds: bool) -> dict[str, Function]:
        from lockstep.sources.tensorflow import tracing

        return tracing.functions_of(root, seeds)

    def trace(self, function: Callable[..., Any], args: Sequence[Any]) -> Function:
        from lockstep.sources.tensorflow import tracing

        return tracing.AnyCallable(function)

    @contextlib.contextmanager
    def building(self, seed: int | None) -> Iterator[None]:
        from lockstep.sources.tensorflow import runtime, seeding

        runtime.keep_off_gpus()
        with contextlib.nullcontext() if seed is None else seeding.seeded(seed), runtime.on_cpu():
            yield

    def seed(self, seed: int) -> None:
        from lockstep.sources.tensorflow import seeding

        seeding.seed_all(seed)

    def error_text(self, error: BaseException) -> str:
        from lockstep.sources.tensorflow import runtime

        return runtime.error_text(error)

    def import_framework(self) -> None:
        from lockstep.sources.tensorflow import program  # noqa: F401

    def has_started(self) -> bool:
        from lockstep.sources.tensorflow import runtime

        return runtime.has_started()

    def configuration(self) -> Mapping[str, Any]:
        """It changes with each `set_seed`, after which a seeded random op starts again."""
        if not self.is_imported:
            return {}
        from lockstep.sources.tensorflow import runtime

        if (now := runtime.last_seeding()) is not self._last_seeding:
            self._last_seeding, self._seedings = now, self._seedings + 1
        return {**runtime.configuration(), "seedings": self._seedings}

    def configure(self, configuration: Mapping[str, Any]) -> None:
        from lockstep.sources.tensorflow import runtime

        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        if configuration:
            runtime.configure(configuration)
        runtime.cpu()
