"""The program of an old bundle whose reference is a `.tflite` or an `.onnx` file.

Bundles of versions 1 and 2 hold only that file's types.
"""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lockstep.arrays import dtype_named
from lockstep.errors import UsageError
from lockstep.ir.models import Format, OpenOptions
from lockstep.ir.ops import Block, Constant, Node, ProgramError
from lockstep.ir.program import Export, Exported, ExportError, Program, Values


@dataclass(frozen=True, eq=False)
class Types(Program):
    """It has the file's inputs and outputs, and computes nothing: the file does."""

    types: tuple[str, ...]
    format: ClassVar[str] = "converted"
    has_ops: ClassVar[bool] = False

    @functools.cached_property
    def main(self) -> Block:
        pairs = zip(self.outputs, map(dtype_named, self.types), strict=True)
        nodes = [Node(Constant(path, np.zeros((), dtype)), (), [path]) for path, dtype in pairs]
        return Block([f"%{slot.name}" for slot in self.slots], nodes, self.outputs)

    def cut(self, block: Block, **fields: Any) -> Program:
        raise ProgramError("It has no ops.")

    def export(self, request: Export) -> Exported:
        raise ExportError("It has no ops.")

    def save(self, folder: Path, values: Values) -> Mapping[str, Any]:
        return {"types": self.types}

    def contents(self) -> Iterable[bytes]:
        return [repr(self.types).encode()]


class Converted(Format):
    name, title = Types.format, "The file"

    def open(self, path: Path, options: OpenOptions) -> Any:
        raise UsageError(f"{path} is not a model.")

    def load(self, folder: Path, facts: Mapping[str, Any], **fields: Any) -> Program:
        return Types(**fields, types=tuple(facts["types"]))
