"""Finds `.tflite` files."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.ir.models import Format, OpenOptions
from lockstep.ir.program import Program


class LiteRt(Format):
    name, title = "tflite", "LiteRT"
    install = "Lockstep's tflite extra. Run: pip install ai-edge-litert scipy"
    packages = ("ai_edge_litert",)
    suffixes = (".tflite",)
    folder = "litert"
    backends = ("tflite",)

    def import_framework(self) -> None:
        importlib.import_module("lockstep.sources.tflite.program")

    def open(self, path: Path, options: OpenOptions) -> Any:
        from lockstep.sources.tflite import program

        return program.read_file(path)

    def load(self, folder: Path, facts: Mapping[str, Any], **fields: Any) -> Program:
        from lockstep.sources.tflite.program import LiteRtProgram

        return LiteRtProgram.load(folder, **fields)
