"""One run of a file's program, whose steps can each be run again on other values or in float."""

from __future__ import annotations

import copy
import functools
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep.arrays import Array, is_inexact, is_real_float
from lockstep.ir import grids
from lockstep.ir.grids import Grid
from lockstep.ir.interpreter import Interpreter
from lockstep.ir.ops import Op, Role, Tensor, Trait
from lockstep.ir.program import Program, Values
from lockstep.ir.rules import Kind
from lockstep.ir.trace import MAX_STEPS as MAX_OPS
from lockstep.ir.trace import Step, TooLarge, Trace, Value, trace_call
from lockstep.store import Arrays

MAX_BYTES = 8 << 30
"""Of one run's values. Several runs are kept at once, in temporary files."""

MAX_STEPS = 5000
"""A run that has more steps with its loops opened is traced with each loop as one step."""

BRANCHES = Role.IF, Role.CASE, Role.COMPOSITE
LOOPS = Role.LOOP, Role.REPEAT


def has_loops(program: Program) -> bool:
    return any(op.role in LOOPS for op in program.ops())


def trace_layers(program: Program, values: Values, opens_loops: bool) -> Trace:
    """In real numbers, and with the ops inside its branches. Raises `TooLarge`."""
    block = program.in_real_numbers(values)
    if opens_loops and has_loops(program):
        try:
            trace = trace_call(program, values, MAX_BYTES, (*BRANCHES, *LOOPS), block)
            if len(trace.steps) <= MAX_STEPS:
                return trace
        except TooLarge:
            pass
    return trace_call(program, values, MAX_BYTES, BRANCHES, block)


def held(value: Any) -> Array:
    """As layers are compared: a 16-bit float as float32, and a sequence or a table in a box."""
    if not isinstance(value, np.ndarray):
        (box := np.empty((), object))[()] = value
        return box
    return value.astype(np.float32) if is_real_float(value.dtype) and value.itemsize < 4 else value


@dataclass(frozen=True)
class Range:
    """For a quantised tensor, the distance between two of its values. They run from low to high."""

    step: float = 0.0
    low: float = 0.0
    high: float = 0.0

    @classmethod
    def of(cls, grid: Grid | None) -> Range:
        if not grid or grid.step.size > 1:
            return cls()
        return cls(grid.step.item(), *(grid.real(np.array(end)).item() for end in grid.limits))

    def rounded(self, value: Array) -> Array:
        if not self.step or value.dtype.kind != "f":
            return value
        return np.clip(np.round(value / self.step) * self.step, self.low, self.high)


@dataclass(frozen=True)
class Weight:
    name: str
    value: Array
    step: Array
    """The distance to the next value that the file could hold. It broadcasts to `value`."""


class Network:
    """It computes as the file states. `in_float` and `rounded_again` give other ways to compute."""

    def __init__(self, program: Program, values: Values, opens_loops: bool = True) -> None:
        trace = trace_layers(program, values, opens_loops)
        self.is_fixed = not any(op.is_control_flow for op in program.ops())
        """Whether other inputs would run the same steps."""
        self.inputs, self.outputs = trace.arguments, [trace.named[p] for p in program.outputs]
        self.steps: list[Step] = []
        """Those that depend on the inputs, in order."""
        self.takes: dict[Step, list[Value]] = {}
        """The values that each takes, less those that no input changes."""
        self.producers: dict[Value, Step] = {}
        self.consumers: dict[Value, list[Step]] = {value: [] for value in self.inputs}
        self.ranges = dict.fromkeys(self.inputs, Range())
        self._grids: dict[Value, Grid] = {}
        for step in trace.steps:
            self._add(step)
        self.on_runtime: Mapping[str, tuple[Array, Array]] = {}
        """For a value's name: what the runtime gave, and what the same inputs should give."""
        self._rounds, self._seed, self._corrected = True, -1, frozenset[str]()
        self._ops: dict[Op, Op] = {}
        self._wide: dict[Op, Op] = {}
        self._constants = Arrays[Value]()

    def _add(self, step: Step) -> None:
        for at, grid in step.op.input_grids.items():
            if (value := step.inputs[at]) in self.inputs:
                self.ranges[value] = Range.of(grid)
            elif not value.producer:
                self._grids[value] = grid
        if taken := [value for value in dict.fromkeys(step.inputs) if value in self.consumers]:
            self.steps.append(step)
            self.takes[step] = taken
            for value in taken:
                self.consumers[value].append(step)
            for at, value in step.outputs.items():
                self.producers[value], self.consumers[value] = step, []
                self.ranges[value] = Range.of(step.op.grids.get(at))

    def name_of(self, value: Value) -> str:
        """What the file calls it."""
        if not (step := value.producer):
            return value.name
        at = next(at for at, own in step.outputs.items() if own is value)
        return next(iter(step.op.result_names[at:]), step.name)

    def _variant(self, rounds: bool, seed: int = -1, corrected: Collection[str] = ()) -> Network:
        other = copy.copy(self)
        other._rounds, other._seed, other._corrected = rounds, seed, frozenset(corrected)
        other._ops, other.on_runtime = {}, {}
        other._constants = self._constants if seed < 0 else Arrays()
        return other

    def as_stated(self) -> Network:
        """Without the runtime's own errors."""
        return self._variant(True)

    def in_float(self) -> Network:
        """The same ops and weights, with no tensor between them rounded to fewer bits."""
        return self._variant(False)

    def rounded_again(self, seed: int, corrected: Collection[str]) -> Network:
        """With each weight moved as far as rounding it did. The caller rounds to the `ranges`.

        An op that rounds values inside itself still does, unless it makes or takes a value whose
        range was `corrected`.
        """
        return self._variant(False, seed, corrected)

    @property
    def hides_ranges(self) -> bool:
        """Whether it has quantised tensors inside a step, such as a fused LSTM."""
        inside = (op for s in self.steps for block in s.op.regions for op in block.ops())
        fused = (s.op for s in self.steps if Trait.HIDES_GRIDS in s.op.traits)
        return any(op.grids for op in (*inside, *fused))

    def _op_of(self, step: Step) -> Op:
        if (op := step.op) not in self._ops:
            is_corrected = any(v.name in self._corrected for v in (*step.inputs, *step.results))
            has_ranges = any(
                self.ranges[v].step for v in (*step.inputs, *step.results) if v in self.ranges
            )
            is_inside = not has_ranges or (Trait.HIDES_GRIDS in op.traits and not is_corrected)
            self._ops[op] = (
                op if self._rounds or (self._seed >= 0 and is_inside) else op.unrounded()
            )
        return self._ops[op]

    def _constant(self, value: Value) -> Array:
        if value not in self._constants:
            if self._seed < 0:
                self._constants[value] = held(value.tensor.value)
            elif value.producer:
                self._constants.update(self.results(value.producer, {}).items())
            else:
                self._constants[value] = self._moved(value)
        return self._constants[value]

    def _moved(self, value: Value) -> Array:
        """A rounding error has a variance of a twelfth of a step squared, so one value in twelve
        moves by a step."""
        real = held(value.tensor.value)
        if real.dtype.kind != "f" or real.size < 2 or real.min() == real.max():
            return real
        random = np.random.default_rng([self._seed, zlib.crc32(value.name.encode())])
        draws = random.integers(0, 24, real.shape, np.int8)
        moves = (draws == 0).astype(np.int8) - (draws == 1)
        return np.asarray(real + moves * self._step_of(value), real.dtype)

    def _step_of(self, value: Value) -> Array:
        return self._grids[value].step if value in self._grids else _narrow_steps(value.array)

    def results(self, step: Step, values: Mapping[Value, Array]) -> dict[Value, Array]:
        stated, given = self._op_of(step), []
        op = self._wide.get(stated) or self._wide.setdefault(stated, _in_float32(stated))
        for value, dtype, own in zip(step.inputs, op.input_types, stated.input_types, strict=False):
            x = values[value] if value in self.consumers else self._constant(value)
            if own != dtype and not (self._seed >= 0 and value.producer):
                x = grids.rounded_to_float16(x.astype(dtype, copy=False))
            is_cast = is_inexact(x.dtype) and is_inexact(dtype) and not value.opaque
            given.append(x[()] if value.opaque else x.astype(dtype, copy=False) if is_cast else x)
        with np.errstate(all="ignore"):
            made = Interpreter(budget=MAX_OPS).step(op, [*map(Tensor, given)])
            found = {value: held(made[at].value) for at, value in step.outputs.items()}
            for at, value in step.outputs.items() if op.rule.kind is not Kind.MOVEMENT else ():
                if stated.output_types[at] != op.output_types[at]:
                    found[value] = grids.rounded_to_float16(found[value])
            return {value: self._as_on_runtime(value, x) for value, x in found.items()}

    def _as_on_runtime(self, value: Value, x: Array) -> Array:
        own, right = self.on_runtime.get(value.name, (x, x))
        if own is right or not own.shape == right.shape == x.shape:
            return x
        scale = self.ranges[value].step if own.dtype.kind != "f" == x.dtype.kind else 1
        moved = x + np.subtract(own, right, dtype=float) * scale
        return np.where(np.isfinite(own) & np.isfinite(right), moved, own).astype(x.dtype)

    def weights_of(self, step: Step) -> list[Weight]:
        """The floats that it takes, or that its constant inputs are made from."""
        found = [value for value in dict.fromkeys(step.inputs) if value not in self.consumers]
        for value in found:
            if value.producer:
                found += [own for own in value.producer.inputs if own not in found]
        leaves = (v for v in found if not (v.producer or v.opaque) and is_real_float(v.array.dtype))
        return [Weight(v.name, held(v.array), self._step_of(v)) for v in leaves]

    @functools.cached_property
    def weight_count(self) -> int:
        taken = {value for step in self.steps for value in step.inputs} - self.consumers.keys()
        return sum(value.array.size for value in taken if not value.opaque)

    def run_all(self, inputs: Iterable[Array]) -> dict[Value, Array]:
        values = Arrays(zip(self.inputs, map(held, inputs), strict=True))
        for step in self.steps:
            values.update(self.results(step, values).items())
        return values

    def outputs_in(self, values: Mapping[Value, Array]) -> list[Array]:
        return [values[v] if v in values else self._constant(v) for v in self.outputs]

    def steps_for(self, value: Value, known: Collection[Value]) -> list[Step]:
        """The steps that compute a value from `known` ones, in order."""
        found, pending = {self.producers[value]}, [self.producers[value]]
        while pending:
            for own in self.takes[pending.pop()]:
                if own not in known and (step := self.producers[own]) not in found:
                    found.add(step)
                    pending.append(step)
        return sorted(found, key=lambda step: step.index)

    def compute(self, value: Value, known: Mapping[Value, Array]) -> Array:
        """A value, where the other `known` values are as given."""
        made: dict[Value, Array] = {}
        for step in self.steps_for(value, known):
            given = {own: known[own] if own in known else made[own] for own in self.takes[step]}
            made.update(self.results(step, given))
        return made[value]


def _in_float32(op: Op) -> Op:
    """An op that rounds once to float16 as one that leaves that to its caller. Any other stays."""
    types = *op.input_types, *op.output_types
    rounds_once = op.role is Role.COMPUTE and not (op.traits & Trait.QUANTISES or op.grids)
    is_half = np.float16 in types and not any(own.name == "bfloat16" for own in types)
    return op.unrounded() if is_half and rounds_once and op.rule.decision is None else op


def _narrow_steps(value: Array) -> Array:
    """If every value fits float16 or bfloat16, the steps of that type. One with few digits, such
    as 1 or 0.75, was not rounded."""
    flat = held(value).reshape(-1)
    if flat.dtype == np.float32:
        for dropped in (16, 13):
            if not any((part.view(np.uint32) % (1 << dropped)).any() for part in (flat[:64], flat)):
                has_digits = flat.view(np.uint32) >> dropped & (7 if dropped == 16 else 31) > 0
                steps = np.nan_to_num(np.abs(np.spacing(flat))) * (1 << dropped)
                return np.asarray(steps * has_digits, np.float32).reshape(value.shape)
    return np.zeros(())
