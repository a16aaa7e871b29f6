"""Records one run of a function as a flat list of steps over immutable values.

Calls are inlined. A loop or a branch is one step, whose inside can be traced in turn. Reads and
assignments of variables vanish: a variable is just whichever value it holds at the time. So any
set of steps is a pure computation, which is what lets `slicing` cut anywhere.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import Counter
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from lockstep.arrays import Array, is_uniform
from lockstep.ir.interpreter import Interpreter
from lockstep.ir.ops import Block, Op, Role, Site, Tensor, Trait, Variable
from lockstep.ir.program import Program, Values, variable_path
from lockstep.store import Store, release

MAX_STEPS = 2_000_000

TURN = "@"
"""Where loops are opened, this and a count end the name of each step that repeats an op."""


class TooLarge(Exception):
    """The values of a trace would take more memory than it may."""


@dataclass(eq=False)
class Value:
    tensor: Tensor
    name: str
    producer: Step | None = None
    origin: Literal["computed", "literal", "weight"] = "computed"
    """`literal` for a constant in the program, or for indices that are computed from such alone.
    `weight` for state that is only read."""
    is_broadcast: bool = False
    """A literal that is one number, spread to the shape of the op that takes it."""

    @property
    def opaque(self) -> bool:
        """A tensor list or a table: it has no array, so it cannot cross a cut."""
        return not self.tensor.is_array

    @property
    def array(self) -> Array:
        return self.tensor.array


@dataclass(eq=False)
class Step:
    index: int
    op: Op
    name: str
    site: Site | None
    inputs: list[Value]
    """Where the op takes a variable, this is the variable's value at the time."""
    variables: dict[int, Value | None]
    """For each input that is a variable, its value afterwards, if the op may have changed it."""
    outputs: dict[int, Value] = field(default_factory=dict)
    cuttable: bool = True
    """False if it needs an opaque value that no step of this trace makes."""

    @property
    def results(self) -> list[Value]:
        return [*self.outputs.values(), *(value for value in self.variables.values() if value)]

    def __str__(self) -> str:
        return f'{self.op.type} "{self.name}"' + (f" at {self.site}" if self.site else "")


@dataclass(eq=False)
class Trace:
    program: Program
    where: str = ""
    """Which turn of which loop this is, or which branch. Empty for the function itself."""
    steps: list[Step] = field(default_factory=list)
    arguments: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    named: dict[str, Value] = field(default_factory=dict)
    """For the function itself: its outputs and the variables that it may write, by path."""
    store: Store = field(default_factory=Store)
    """It has the large values, once they take more memory than a little."""

    @functools.cached_property
    def live(self) -> set[Value]:
        """The values that something uses. A compiler drops the others, and so must a slice."""
        return {*self.results, *(value for step in self.steps for value in step.inputs)}


@dataclass
class _Held:
    """What a variable holds now."""

    value: Value
    writable: bool


def _is_one_literal(value: Value) -> bool:
    return value.origin == "literal" and not value.producer and is_uniform(value.array)


class _Recorder(Interpreter):
    """The interpreter hands tensors on untouched, so each `Value` is found by its tensor."""

    def __init__(
        self, trace: Trace, max_bytes: float = math.inf, opens: Collection[Role] = ()
    ) -> None:
        super().__init__(budget=MAX_STEPS)
        self._opens, self._runs = opens, Counter[str]()
        self._trace, self._bytes_left, self._prefix = trace, max_bytes, ""
        self._values: dict[Tensor, Value] = {}
        self._variables: dict[Tensor, _Held] = {}

    def give(self, value: Value, as_variable: bool = False, writable: bool = True) -> Tensor:
        self._values[value.tensor] = value
        if not as_variable:
            return value.tensor
        self._variables[handle := Tensor(Variable(value.array))] = _Held(value, writable)
        return handle

    def value_of(self, tensor: Tensor) -> Value:
        """For a variable, the value that it now holds."""
        held = self._variables.get(tensor)
        return self._values[held.value.tensor if held else tensor]

    def record(self, block: Block, inputs: Sequence[Tensor]) -> list[Tensor]:
        before = [variable.value for variable in self._variables.values()]
        outputs = self.call(block, inputs)
        self._trace.results = [self._values[t] for t in outputs if t in self._values]
        self._trace.results += [v.value for v in self._variables.values() if v.value not in before]
        return outputs

    def call(self, block: Block, inputs: Sequence[Tensor]) -> list[Tensor]:
        for name, tensor in zip(block.arguments, inputs, strict=True):
            if tensor not in self._values and tensor not in self._variables:
                self.give(Value(tensor, name, origin="literal"))  # Such as the number of a turn.
        return super().call(block, inputs)

    def step(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        if op.role is Role.CALL:
            outer, self._prefix = self._prefix, self._prefix + op.scope
            outputs = super().step(op, inputs)
            self._prefix = outer
            return outputs
        if op.role is Role.FORWARD or (op.role in self._opens and op.regions):
            return super().step(op, inputs)
        name = self._prefix + op.name
        held = {i: self._variables[t] for i, t in enumerate(inputs) if t in self._variables}
        if op.role is Role.READ and held:
            return [held[0].value.tensor]
        outputs = Interpreter(budget=MAX_STEPS).step(op, inputs)
        if op.role is Role.CONSTANT:
            is_weight = Trait.WEIGHT in op.traits
            self.give(Value(outputs[0], name, origin="weight" if is_weight else "literal"))
        elif Trait.SPREADS in op.traits and _is_one_literal(self._values[inputs[0]]):
            self.give(Value(outputs[0], name, None, "literal", Trait.BROADCASTS in op.traits))
        elif op.role is Role.WRITE and held:
            held[0].value = self._values[inputs[1]]
        elif outputs or held:
            return self._add(op, name, inputs, held, outputs)
        return outputs

    def _add(
        self, op: Op, name: str, inputs: list[Tensor], held: dict[int, _Held], outputs: list[Tensor]
    ) -> list[Tensor]:
        values = [held[i].value if i in held else self._values[t] for i, t in enumerate(inputs)]
        site = self._trace.program.site_of(op)
        if self._opens:
            self._runs[name] += 1
            name += f"{TURN}{self._runs[name]}" * (self._runs[name] > 1)
        step = Step(len(self._trace.steps), op, name, site, values, dict.fromkeys(held))
        step.cuttable = all(v.producer and v.producer.cuttable for v in values if v.opaque)
        self._trace.steps.append(step)
        new = [tensor for tensor in outputs if tensor.is_array and tensor not in self._values]
        self._bytes_left -= sum(tensor.array.nbytes for tensor in new)
        if self._bytes_left < 0:
            raise TooLarge
        for tensor in new:
            tensor.value = self._trace.store.add(tensor.array)
        release()
        takes_literals = all(value.origin == "literal" for value in values)
        outputs = list(outputs)
        for index, tensor in enumerate(outputs):
            given = self._values.get(tensor)
            is_unchanged = op.role is Role.LOOP and tensor is inputs[index]
            if op.is_control_flow and given and not (given.opaque or is_unchanged):
                # To choose or reorder its inputs is the op's work, so the result is its own.
                outputs[index] = tensor = Tensor(tensor.array)
            # A loop hands back the very tensors that it does not change, variables among them.
            if tensor not in self._variables and tensor not in self._values:
                value = step.outputs[index] = Value(tensor, f"{name}:{index}", step)
                if takes_literals and _folds(op, tensor):
                    value.origin = "literal"
                self.give(value)
        for index, variable in held.items():
            if variable.writable and Trait.ONLY_READS not in op.traits:
                after = Value(Tensor(inputs[index].value.array), f"{name}:variable{index}", step)
                step.variables[index] = variable.value = after
                self.give(after)
        return outputs


def _folds(op: Op, result: Tensor) -> bool:
    is_index = Trait.FOLDS_INDICES in op.traits and result.array.dtype in (np.int32, np.int64)
    return is_index or Trait.FOLDS in op.traits


def trace_call(
    program: Program,
    values: Values,
    max_bytes: float = math.inf,
    opens: Collection[Role] = (),
    block: Block | None = None,
) -> Trace:
    """It stops as soon as it holds `max_bytes`.

    An op with regions whose role is in `opens` is no step: the ops that ran inside it are. `block`
    takes the place of the program's own, and may leave out its results.
    """
    trace = Trace(program)
    recorder, inputs = _Recorder(trace, max_bytes, opens), []
    for slot, array in zip(program.slots, values, strict=True):
        tensor = Tensor(program.handle(slot) if array is None else array)
        fixed = slot.kind != "argument" and slot.name not in program.written
        value = Value(tensor, slot.name, origin="weight" if fixed else "computed")
        trace.arguments += [value] * (slot.kind == "argument")
        inputs.append(recorder.give(value, slot.kind == "variable", not fixed))
    outputs = zip(program.outputs, recorder.record(block or program.main, inputs), strict=False)
    handles = zip(program.slots, inputs, strict=True)
    written = [(variable_path(s.name), handle) for s, handle in handles if program.writes(s)]
    trace.named = {path: recorder.value_of(tensor) for path, tensor in (*outputs, *written)}
    return trace


class Inside:
    """Iterates over the branch that a step took, or the condition and body of its loop's turns.

    A caller may set `own` after each trace: other arrays for some of its values. The next turn then
    starts from those, and `current` ends as the step's results.
    """

    def __init__(self, outer: Trace, step: Step) -> None:
        self._outer, self._step = outer, step
        self.current = [value.tensor for value in step.inputs]
        self.own: Mapping[Value, Array] = {}
        self.returned: list[Value] = []
        """The values that the latest trace returns."""

    def _given(self) -> Iterator[tuple[Value, bool, bool]]:
        """Each input of a region, whether it is a variable, and whether that may be written."""
        step = self._step
        for index, before in list(enumerate(step.inputs))[step.op.role is not Role.LOOP :]:
            # A literal is fed, not baked in, so that every turn shares one program.
            fixed = before.origin == "weight" and self.current[index] is before.tensor
            value = Value(self.current[index], before.name, None, "weight" if fixed else "computed")
            yield value, index in step.variables, step.variables.get(index) is not None

    def _run(
        self, block: Block, where: str, inputs: Sequence[Value] | None = None
    ) -> Generator[Trace, None, list[Tensor]]:
        outer = self._outer
        trace = Trace(outer.program, f"{where}, in {outer.where}" if outer.where else where)
        recorder = _Recorder(trace)
        if inputs is None:
            given = [recorder.give(*own) for own in self._given()]
        else:
            given = [*map(recorder.give, inputs)]
        values = [recorder.value_of(tensor) for tensor in recorder.record(block, given)]
        self.own, self.returned = {}, values
        yield trace
        return [Tensor(self.own[v]) if v in self.own else v.tensor for v in values]

    def _repeat(self) -> Generator[Trace, None, list[Tensor]]:
        step = self._step
        turns, results = step.op.turns(self.current), None
        weights = {value.tensor for value in step.inputs if value.origin == "weight"}
        while True:
            try:
                block, inputs, name, _ = turns.send(results)  # type: ignore[arg-type]
            except StopIteration as end:
                return list(end.value)
            values = [
                Value(tensor, own, None, "weight" if tensor in weights else "computed")
                for tensor, own in zip(inputs, block.arguments if block else (), strict=True)
            ]
            results = (yield from self._run(block, f"{name} of {step}", values)) if block else []

    def __iter__(self) -> Iterator[Trace]:
        step, op = self._step, self._step.op
        if op.role is Role.REPEAT:
            self.current = yield from self._repeat()
            return
        if op.role is not Role.LOOP:
            branch = op.branch(self.current[0].array)
            self.current = yield from self._run(branch, f"the branch taken by {step}")
            return
        for turn in itertools.count():
            where = f"turn {turn} of {step}"
            (proceed,) = yield from self._run(op.regions[0], f"the condition before {where}")
            if not op.is_true(proceed.array):
                return
            self.current = yield from self._run(op.regions[1], where)
