"""Finds which of a function's arguments are indices, and into what, which are masks, and
which of them each output depends on."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lockstep.ir import rules
from lockstep.ir.ops import Block, Role, Tensor, Trait
from lockstep.ir.program import Program, Values
from lockstep.ir.trace import Inside, Step, Trace, Value, trace_call

_MOST_COLUMNS = 127

Part = tuple[str, int | None]
"""An argument, and a place on its last axis or else `None` for all of it."""

_Offsets = dict[Part, tuple[int, int]]
"""The parts whose values a tensor holds, each with the least and most that was added."""


@dataclass(frozen=True)
class Indices:
    """The values that a part of an argument may have, both ends included."""

    low: int
    high: int
    table: str


@dataclass
class Roles:
    indices: dict[Part, Indices] = field(default_factory=dict)
    masks: set[str] = field(default_factory=set)
    """The integer arguments that are subtracted from 1, or cast to booleans."""
    settings: dict[str, list[int]] = field(default_factory=dict)
    """For an argument that is one integer: the constants that it is tested for, such as a rate."""


def find_roles(program: Program, values: Values) -> Roles:
    """Follows each argument through one run on these values, which the program must accept."""
    trace = trace_call(program, values, block=_up_to_last_use(program))
    search, specs = _Search(), {spec.name: spec for spec in program.arguments}
    given = (v for s in trace.steps for v in s.inputs if not v.producer and v.origin == "computed")
    for value in (value for value in given if value.name in specs):
        search.known[value.tensor] = {(value.name, None): (0, 0)}
        if (shape := specs[value.name].shape) and 1 < (shape[-1] or 0) <= _MOST_COLUMNS:
            search.tables[value.tensor] = value.name
    search.follow(trace)
    for name in specs:
        own = {part: found for part, found in search.roles.indices.items() if part[0] == name}
        is_sliced_sequence = len(set(own.values())) == 1 and "int" in specs[name].dtype
        if own and (is_sliced_sequence or (name, None) in own):
            for part in own:
                del search.roles.indices[part]
            search.roles.indices[name, None] = min(own.values(), key=lambda found: found.high)
    return search.roles


def _up_to_last_use(program: Program) -> Block:
    """The ops up to the last that may take an argument's own values. Most models are done with
    those in their first layer, and the rest would cost as much as the reference's run."""
    main = program.main
    if program.written:
        return main
    slots = zip(main.arguments, program.slots, strict=True)
    held, end = {name for name, slot in slots if slot.kind == "argument"}, 0
    for at, node in enumerate(main.nodes):
        if not (held.isdisjoint(node.inputs) or Trait.IGNORES_VALUES in (op := node.op).traits):
            end, is_first = at + 1, node.inputs[0] in held
            if (
                op.role not in (Role.COMPUTE, Role.COMPOSITE)
                or Trait.PASSES_ALL in op.traits
                or (Trait.PASSES_FIRST in op.traits and is_first and op.output_types[0].kind != "b")
                or op.rule in (rules.ADD, rules.MULTIPLY)
                or (op.rule.adds and op.output_types[0].kind in "iu")
            ):
                held.update(node.outputs)
    return Block(main.arguments, main.nodes[:end], ())


def find_dependence(program: Program, values: Values) -> list[list[int]]:
    """For each output: the arguments whose values it is computed from, in one run on these."""
    trace, numbers = (
        trace_call(program, values),
        {s.name: n for n, s in enumerate(program.arguments)},
    )
    sources: dict[Value, set[int]] = {}

    def of(value: Value) -> set[int]:
        is_argument = not value.producer and value.origin == "computed" and value.name in numbers
        return {numbers[value.name]} if is_argument else sources.get(value, set())

    for step in (step for step in trace.steps if Trait.IGNORES_VALUES not in step.op.traits):
        # An exporter keeps an unused integer input by multiplying it by zero.
        is_product = step.op.rule is rules.MULTIPLY and step.op.output_types[0].kind in "iu"
        if not (
            is_product and any(v.origin == "literal" and not v.array.any() for v in step.inputs)
        ):
            sources.update(dict.fromkeys(step.results, set().union(*map(of, step.inputs))))
    return [sorted(of(trace.named[path])) for path in program.outputs]


class _Search:
    """It goes by tensors, which are the same inside a loop, and not by their values."""

    def __init__(self) -> None:
        self.roles = Roles()
        self.known: dict[Tensor, _Offsets] = {}
        self.tables: dict[Tensor, str] = {}
        """The tensors that are still a whole argument, whose columns may each have a role."""

    def follow(self, trace: Trace) -> None:
        for step in trace.steps:
            held = [self.known.get(value.tensor, {}) for value in step.inputs]
            if not any(held):
                continue
            if step.op.is_control_flow:
                for inner in itertools.islice(Inside(trace, step), 2):
                    self.follow(inner)
            elif Trait.INDEXES in step.op.traits:
                self._add_indices(step, held)
            elif step.op.rule is rules.EQUAL:
                self._add_settings(step, held)
            self.roles.masks.update(name for name, _ in _used_as_mask(step, held))
            if passed := _passed_on(step, held):
                self.known.update({v.tensor: passed for v in step.outputs.values()})
                self._split_into_columns(step)

    def _add_indices(self, step: Step, held: Sequence[_Offsets]) -> None:
        position, size, at = step.op.indexing([value.tensor.value for value in step.inputs])
        table = step.name if at is None else step.inputs[at].name
        for part, (least, most) in held[position].items():
            found, before = (
                Indices(max(-least, 0), size - 1 - most, table),
                self.roles.indices.get(part),
            )
            if found.low <= found.high and not (before and before.high <= found.high):
                self.roles.indices[part] = found

    def _add_settings(self, step: Step, held: Sequence[_Offsets]) -> None:
        is_single = all(v.array.size == 1 and v.array.dtype.kind in "iu" for v in step.inputs)
        for offsets, other in zip(held, step.inputs[::-1], strict=True) if is_single else ():
            for (name, column), shift in offsets.items() if other.origin != "computed" else ():
                if column is None and shift == (0, 0):
                    self.roles.settings.setdefault(name, []).append(other.array.item())

    def _split_into_columns(self, step: Step) -> None:
        """Running the op on the columns' numbers shows which of them each result holds."""
        inputs = [value.tensor for value in step.inputs]
        at = step.op.attrs.get("data_input", 0)
        if not (name := self.tables.get(inputs[at])):
            return
        if Trait.CONVERTS in step.op.traits:
            self.tables[step.outputs[0].tensor] = name
        elif Trait.PICKS in step.op.traits and (array := inputs[at].array).dtype != bool:
            numbers = np.broadcast_to(np.arange(array.shape[-1]), array.shape).astype(array.dtype)
            inputs[at] = Tensor(numbers)
            results = step.op.execute(inputs)
            for index, value in step.outputs.items():
                columns = np.unique(results[index].array.astype(int)).tolist()
                self.known[value.tensor] = {(name, n): (0, 0) for n in columns}


def _used_as_mask(step: Step, held: Sequence[_Offsets]) -> _Offsets:
    if step.op.rule is rules.SUBTRACT and np.all(step.inputs[0].array == 1):
        return held[1]
    return (
        held[0] if Trait.CONVERTS in step.op.traits and step.op.output_types[0].kind == "b" else {}
    )


def _selects(step: Step) -> bool:
    """Whether it is a part of `mask * a + (1 - mask) * b`, which tf2onnx writes for a `where`."""
    makers = [value.producer for value in step.inputs]
    if step.op.rule is rules.ADD:
        return all(own and own.op.rule is rules.MULTIPLY and _selects(own) for own in makers)
    casts = (own.op for own in makers if own and Trait.CONVERTS in own.op.traits)
    return step.op.rule is rules.MULTIPLY and any(op.input_types[0].kind == "b" for op in casts)


def _passed_on(step: Step, held: Sequence[_Offsets]) -> _Offsets:
    op = step.op
    if Trait.PASSES_FIRST in op.traits:
        return {} if op.output_types[0].kind == "b" else held[0]
    if Trait.PASSES_ALL in op.traits or _selects(step):
        # `where(i < 0, i + n, i)` is how negative indices are allowed, so the least shift counts.
        pairs = (pair for offsets in held for pair in offsets.items())
        return dict(sorted(pairs, key=lambda pair: -abs(pair[1][0])))
    if not op.rule.adds or op.output_types[0].kind not in "iu":
        return {}
    passed = {}
    for own, other in ((0, 1), (1, 0))[: 1 if op.rule.adds < 0 else 2]:
        shift = step.inputs[other].array.astype(np.int64) * op.rule.adds
        for part, (least, most) in held[own].items() if shift.size else ():
            passed[part] = least + int(shift.min()), most + int(shift.max())
    return passed
