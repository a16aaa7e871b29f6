"""Finds StableHLO files and `jax.jit` functions."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.ir.models import Format, Function, OpenOptions
from lockstep.ir.program import Program
from lockstep.model_source import start_of
from lockstep.sources.stablehlo import BYTECODE, INSTALL, files
from lockstep.sources.stablehlo.jax_functions import Jitted, is_jitted
from lockstep.sources.stablehlo.program import StableHloProgram


class StableHlo(Format):
    name, title, install = StableHloProgram.format, "JAX", INSTALL
    packages = ("jax",)
    suffixes = ".mlir", ".mlirbc", ".stablehlo"
    folder = "stablehlo"

    def claims(self, path: Path) -> bool:
        return super().claims(path) or (path.is_file() and start_of(path).startswith(BYTECODE))

    def open(self, path: Path, options: OpenOptions) -> Any:
        return files.read_file(path)

    def load(self, folder: Path, facts: Mapping[str, Any], **fields: Any) -> Program:
        return StableHloProgram.load(folder, facts, **fields)

    def as_function(self, value: Any) -> Function | None:
        return Jitted(value) if is_jitted(value) else super().as_function(value)

    def functions_of(self, root: Any, seeds: bool) -> dict[str, Function]:
        found = super().functions_of(root, seeds)
        return {"__call__": Jitted(root, is_served=False), **found} if is_jitted(root) else found

    def has_started(self) -> bool:
        return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))
