"""Cuts some steps out of a trace, as a program of their own."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from lockstep.arrays import Array, Spec
from lockstep.ir.ops import Access, Block, Constant, Node, Role
from lockstep.ir.program import Program, Slot
from lockstep.ir.trace import Step, Trace, Value


@dataclass(frozen=True, eq=False)
class Slice:
    """Steps that are fed the reference's own values for all that they do not compute."""

    steps: tuple[Step, ...]
    program: Program
    args: tuple[Array, ...]
    state: Mapping[str, Array]
    leaves: Mapping[Value, Array]
    """The values that it takes from outside, literals included."""
    outputs: tuple[Value, ...]


def closure(steps: Iterable[Step]) -> list[Step]:
    """The steps in order, with those that make their opaque inputs."""
    found, pending = set(), list(steps)
    while pending:
        if (step := pending.pop()) not in found:
            found.add(step)
            pending += [value.producer for value in step.inputs if value.opaque and value.producer]
    return sorted(found, key=lambda step: step.index)


def ends(trace: Trace, steps: Sequence[Step]) -> list[Value]:
    """The values that nothing in the slice uses, and the function's own results.

    Returning more would keep a compiler from fusing, and so hide the faults of fusion. The results
    keep their order, as a compiler may schedule the ops by it.
    """
    places = {value: place for place, value in enumerate(trace.results)}
    used = {value for step in steps for value in step.inputs} - places.keys()
    found = (value for value in intermediates(trace, steps) if value not in used)
    return sorted(found, key=lambda value: places.get(value, len(places)))


def intermediates(trace: Trace, steps: Sequence[Step]) -> list[Value]:
    """Every value of these steps that a program can return."""
    return [v for step in steps for v in step.results if v in trace.live and not v.opaque]


def cut(
    trace: Trace,
    steps: Sequence[Step],
    outputs: Sequence[Value],
    replaced: Mapping[Value, Array] | None = None,
    as_weights: Collection[Value] = (),
    as_literals: Collection[Value] = (),
    is_anonymous: bool = False,
) -> Slice:
    """`steps` must be a `closure`. `replaced` gives other arrays for some of the leaves.

    The literals in `as_weights` are kept out of the program, so that a call can replace them.
    A slice that `is_anonymous` has numbers for names and no source lines, so the same ops of two
    layers give the same program.
    Raises `ProgramError` if an op does not take the shapes in `replaced`.
    """
    builder = _Builder(replaced or {}, as_weights, as_literals, is_anonymous)
    for step in steps:
        builder.add(step)
    slots = tuple(slot for slot, _ in builder.slots)
    program = trace.program.cut(
        Block(builder.arguments, builder.nodes, [builder.names[value] for value in outputs]),
        name=trace.program.name,
        slots=slots,
        outputs=tuple(f"out{n}" if is_anonymous else v.name for n, v in enumerate(outputs)),
        written=tuple(slot.name for slot in slots if slot.kind == "variable"),
    )
    return Slice(
        tuple(steps),
        program,
        tuple(array for slot, array in builder.slots if slot.kind == "argument"),
        {slot.name: array for slot, array in builder.slots if slot.kind != "argument"},
        {value: builder.array(value) for value in builder.leaves},
        tuple(outputs),
    )


def reuse(piece: Slice, known: dict[str, Program]) -> Slice:
    """The slice with an equal program that was cut before, and so is already compiled."""
    program = known.setdefault(piece.program.fingerprint, piece.program)
    return dataclasses.replace(piece, program=program)


class _Builder:
    def __init__(
        self,
        replaced: Mapping[Value, Array],
        as_weights: Collection[Value],
        as_literals: Collection[Value],
        is_anonymous: bool,
    ) -> None:
        self._as_literals, self._is_anonymous = as_literals, is_anonymous
        self.arguments: list[str] = []
        self.nodes: list[Node] = []
        self.slots: list[tuple[Slot, Array]] = []
        self.names: dict[Value, str] = {}
        self.leaves: dict[Value, None] = {}
        self._replaced, self._as_weights, self._taken = replaced, as_weights, set[str]()

    def array(self, value: Value) -> Array:
        return self._replaced.get(value, value.array)

    def _slot(self, kind: Literal["argument", "variable", "constant"], value: Value) -> str:
        number, array = len(self.slots), self.array(value)
        name = f"{value.name}#{number}" if value.name in self._taken else value.name
        name = f"in{number}" if self._is_anonymous else name
        self._taken.add(name)
        self.slots.append((Slot(kind, Spec.of(name, array)), array))
        self.arguments.append(f"lockstep_in{number}")
        return self.arguments[-1]

    def _operand(self, value: Value) -> str:
        if value not in self.names:
            self.leaves[value] = None
            is_literal = value.origin == "literal" or value in self._as_literals
            if is_literal and value not in self._as_weights:
                name = self.names[value] = f"lockstep_literal{len(self.names)}"
                self.nodes.append(Node(Constant(name, self.array(value)), (), [name]))
            else:
                is_computed = value.origin == "computed"
                self.names[value] = self._slot("argument" if is_computed else "constant", value)
        return self.names[value]

    def add(self, step: Step) -> None:
        """An op that takes a variable gets one of its own, which holds the value at that time."""
        inputs = []
        for index, value in enumerate(step.inputs):
            if index not in step.variables:
                inputs.append(self._operand(value))
                continue
            inputs.append(self._slot("variable", value))
            if value in self.names and value not in self.leaves:
                write = Access(f"{inputs[-1]}_assign", Role.WRITE, value.array.dtype)
                self.nodes.append(Node(write, [inputs[-1], self.names[value]], ()))
            else:
                self.leaves[value] = None
        name, site = (
            (f"op{len(self.nodes)}", None) if self._is_anonymous else (step.name, step.site)
        )
        outputs = [f"{name}:{index}" for index in range(len(step.op.output_types))]
        self.nodes.append(Node(step.op.renamed(name, site), inputs, outputs))
        self.names.update((value, outputs[index]) for index, value in step.outputs.items())
        for index, result in step.variables.items():
            if result:
                name = self.names[result] = f"{inputs[index]}_read"
                read = Access(name, Role.READ, result.array.dtype)
                self.nodes.append(Node(read, [inputs[index]], [name]))
