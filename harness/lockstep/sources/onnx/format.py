"""Finds `.onnx` files."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.ir.models import Decoder, Format, OpenOptions
from lockstep.ir.program import Program


class Onnx(Format):
    name, title = "onnx", "ONNX"
    install = "Lockstep's onnxruntime extra. Run: pip install onnx onnxruntime scipy"
    packages = ("onnx",)
    suffixes = (".onnx",)
    folder = "onnx"
    backends = ("onnxruntime",)

    def import_framework(self) -> None:
        importlib.import_module("lockstep.sources.onnx.files")

    def open(self, path: Path, options: OpenOptions) -> Any:
        from lockstep.sources.onnx import files

        return files.read_file(path)

    def load(self, folder: Path, facts: Mapping[str, Any], **fields: Any) -> Program:
        from lockstep.sources.onnx.program import OnnxProgram

        return OnnxProgram.load(folder, **fields)

    def decoder(self, model: Any, steps: int) -> Decoder | None:
        from lockstep.sources.onnx import decoders

        function = self.as_function(model)
        return decoders.decoder_of(function) if function else None
