"""Each signature of a `.tflite` file as a program."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from lockstep import store
from lockstep.arrays import Array, Spec, dtype_name, dtype_named, same_bits
from lockstep.errors import UsageError, first_line
from lockstep.ir.models import FixedFunction, Functions, pack_by_name
from lockstep.ir.ops import Access, Block, Node, ProgramError, Role
from lockstep.ir.program import (
    TFLITE,
    Export,
    Exported,
    ExportError,
    Program,
    Reproducer,
    Slot,
    Values,
    key_path,
)
from lockstep.model_source import Source, stamp_of, why_unreadable
from lockstep.sources import file_scripts
from lockstep.sources.tflite import reading, writing
from lockstep.sources.tflite.tensors import Invalid, Storage

FUNCTION = "predict"
"""The name of the function of a file that has no signature."""

_SAVED = "without_weights.tflite"

_DAMAGE = (
    struct.error,
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    ArithmeticError,
    ProgramError,
)
"""What reading a damaged flatbuffer raises, as its Python code checks nothing."""


@dataclass(frozen=True, eq=False)
class LiteRtProgram(Program):
    body: Block
    """It takes each slot's value, and gives the outputs and then the written variables."""

    format: ClassVar[str] = "tflite"
    forms: ClassVar[tuple[str, ...]] = (TFLITE,)

    @functools.cached_property
    def main(self) -> Block:
        body, count = self.body, len(self.outputs)
        arguments, reads, writes = list(body.arguments), [], []
        for at, slot in enumerate(self.slots):
            if slot.kind == "variable":
                dtype, arguments[at] = dtype_named(slot.spec.dtype), f"handle {at}"
                read, write = (Access(slot.name, role, dtype) for role in (Role.READ, Role.WRITE))
                reads.append(Node(read, [arguments[at]], [body.arguments[at]]))
                if self.writes(slot):
                    value = body.results[count + self.written.index(slot.name)]
                    writes.append(Node(write, [arguments[at], value], ()))
        return Block(arguments, [*reads, *body.nodes, *writes], body.results[:count])

    def cut(self, block: Block, **fields: Any) -> Program:
        return replace(self, **fields, body=block, source=None)

    def _file(self, values: Values, fed: Iterable[int]) -> bytes:
        given: list[Any] = list(values)
        shapes = [Storage.of_array("", own.dtype, own.shape) for own in given]
        held = {at: given[at] for at in sorted(set(range(len(given))) - set(fed))}
        return writing.file_of(self.body, shapes, held)

    def export(self, request: Export) -> Exported:
        (request.folder / "model.tflite").write_bytes(self._file(request.values, request.fed))
        updates = [Spec(name, self._types[name], None) for name in self.written]
        route = "its ops and weights, in a new file"
        return Exported(request.fed, self.output_specs, route, updates=updates)

    @property
    def _types(self) -> Mapping[str, str]:
        return {slot.name: slot.spec.dtype for slot in self.slots}

    @functools.cached_property
    def _without_weights(self) -> bytes:
        specs = (slot.spec for slot in self.slots)
        given = [
            Storage(own.name, own.dtype, tuple(n or 1 for n in own.shape or ())) for own in specs
        ]
        try:
            return writing.file_of(self.body, given, {}, fits=False)
        except ExportError as error:  # A slice was given values that no file could hold.
            return f"{error} {id(self)}".encode()

    def save(self, folder: Path, values: Values) -> Mapping[str, Any]:
        (folder / _SAVED).write_bytes(self._without_weights)
        return {}

    @classmethod
    def load(cls, folder: Path, **fields: Any) -> LiteRtProgram:
        try:
            builder = reading.Builder(reading.File((folder / _SAVED).read_bytes()), 0)
            pairs = zip(builder.inputs, fields["slots"], strict=True)
            builder.given = {index for index, slot in pairs if slot.kind == "constant"}
            builder.add_all()
            return cls(**fields, body=builder.block((), ()))
        except (Invalid, *_DAMAGE) as error:
            raise ValueError(f"{_SAVED} cannot be read: {first_line(error)}") from None

    def contents(self) -> Iterable[bytes]:
        return [self._without_weights]

    def reproducer(self, folder: Path, values: Values, embeds_weights: bool) -> Reproducer:
        fed = [at for at, slot in enumerate(self.slots) if slot.kind == "argument"]
        (folder / "reduced.tflite").write_bytes(self._file(values, fed))
        return file_scripts.Script(self, values, fed)


def read_file(path: Path) -> Functions | FixedFunction:
    """One function for each signature. A file with only one is that function itself."""
    stamp, data = stamp_of(path), path.read_bytes()
    try:
        if data[4:8] != b"TFL3":
            raise ValueError
        file, weights = reading.File(data), dict[tuple[str, int], list[tuple[str, Array]]]()
        found = {
            key or FUNCTION: _function(
                file, Source("tflite", str(path.absolute()), stamp, signature=key), weights
            )
            for key in reading.signatures_of(file)
        }
    except Invalid as error:
        raise UsageError(f"Cannot check {path}. {error}") from None
    except _DAMAGE:
        raise UsageError(why_unreadable(path, "TFLite", "it cannot be parsed")) from None
    return Functions(**found) if len(found) > 1 else next(iter(found.values()))


def _spec(name: str, own: Storage) -> Spec:
    shape = tuple(None if size < 0 else size for size in own.signature or own.shape)
    return Spec(name, dtype_name(own.dtype), shape)


def _function(
    file: reading.File, source: Source, known: dict[tuple[str, int], list[tuple[str, Array]]]
) -> FixedFunction:
    """`known` has the weights of earlier signatures, which often share them."""
    number, inputs, outputs = reading.signatures_of(file)[source.signature]
    builder = reading.Builder(file, number)
    order = builder.inputs
    taken, given = sorted(inputs, key=lambda name: order.index(inputs[name])), sorted(outputs)
    builder.inputs, builder.outputs = [inputs[n] for n in taken], [outputs[n] for n in given]
    builder.weights = weights = dict[str, tuple[Storage, Array]]()
    builder.add_all()
    if missing := builder.held.keys() - file.initial.keys():
        raise Invalid(
            f'It uses the variable "{min(missing)}", which it never initialises. The converter '
            "does that to Keras 3 variables that tf.saved_model.save wrote. Save the model with "
            "model.export() instead."
        )
    variables, written = list(builder.held), tuple(builder.written)
    block, state = builder.block(variables, written), {n: file.initial[n] for n in variables}
    slots = [Slot("argument", _spec(name, builder.storage(inputs[name]))) for name in taken]
    slots += [Slot("variable", Spec.of(*item)) for item in state.items()]
    for storage, array in weights.values():
        alike = known.setdefault((storage.name, array.size), [])
        same = (own for own in alike if own[0] not in state and same_bits(own[1], array))
        if not (found := next(same, None)):
            alike.append(found := (file.unique(storage.name or "weight"), store.weight(array)))
        state[found[0]] = found[1]
        slots.append(Slot("constant", Spec.of(*found)))
    program = LiteRtProgram(
        source.signature or FUNCTION,
        tuple(slots),
        tuple(f"out{key_path(name)}" for name in given),
        replace(block, arguments=[*block.arguments, *weights]),
        written=written,
        source=replace(source, inputs=tuple(taken), outputs=tuple(given)),
    )
    return FixedFunction(program, state, functools.partial(pack_by_name, given))
