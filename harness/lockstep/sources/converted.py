"""Gives a `.tflite` or an `.onnx` file the form of a model, so that it can be the reference."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lockstep.arrays import Spec, dtype_named
from lockstep.ir.models import FixedFunction, Format, Function, OpenOptions, pack_by_name
from lockstep.ir.ops import Block, Constant, Node, ProgramError
from lockstep.ir.program import Export, Exported, ExportError, Program, Slot, Values, key_path
from lockstep.model_source import Source, stamp_of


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
        raise NotImplementedError

    def load(self, folder: Path, facts: Mapping[str, Any], **fields: Any) -> Program:
        return Types(**fields, types=tuple(facts["types"]))


def functions_with_types(
    path: Path, functions: Mapping[str, Sequence[Sequence[Spec]]]
) -> dict[str, Function]:
    found: dict[str, Function] = {}
    for name, (inputs, outputs) in functions.items():
        outputs = sorted(outputs, key=lambda spec: spec.name)
        taken, given = (tuple(spec.name for spec in side) for side in (inputs, outputs))
        program = Types(
            name,
            tuple(Slot("argument", spec) for spec in inputs),
            tuple(f"out{key_path(key)}" for key in given),
            tuple(spec.dtype for spec in outputs),
            source=Source("converted", str(path.absolute()), stamp_of(path), taken, given, name),
        )
        found[name] = FixedFunction(program, pack=functools.partial(pack_by_name, given))
        found[name].reference = "tf"
    return found
