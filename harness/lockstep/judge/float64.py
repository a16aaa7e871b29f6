"""Runs a program in float64, and notes what each result depends on besides rounding.

It uses the source's own kernels, op by op, and so shares no fault with an export.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array, DType, is_inexact, is_real_float, wide_type
from lockstep.ir import rules
from lockstep.ir.interpreter import Apply, Interpreter, OutOfSteps
from lockstep.ir.ops import NoKernel, Op, ProgramError, Role, Tensor, Trait, Variable
from lockstep.ir.program import Program, Values
from lockstep.ir.rules import BETWEEN_TWO, Decision, Kind
from lockstep.judge import limits, ties
from lockstep.judge.evidence import Cause, Decided, Exact

_DRAWS = Cause.SEEDED_DRAW, Cause.FRESH_DRAW


def exact(program: Program, values: Values) -> Exact | str:
    """The run, or the reason why there is none."""
    try:
        evaluator = Evaluator(program, values)
        return _without_unused_draws(evaluator, evaluator.exact())
    except OutOfSteps:
        return f"the call runs more than {limits.MAX_STEPS:,} ops"


def _without_unused_draws(evaluator: "Evaluator", run: Exact) -> Exact:
    """A result does not depend on a random op if the most different draws all leave it the same.

    Past a decision, or with whole numbers, some other draw might still change it. Such a result can
    be held against this run, as with a seeded draw, but other numbers may explain a difference.
    """
    unmoved = {path for path, causes in run.causes.items() if causes.keys() & set(_DRAWS)}
    for change in _OTHER_DRAWS if unmoved else ():

        def apply(op: Op, inputs: list[Tensor], change: Any = change) -> list[Tensor]:
            outputs = evaluator.execute(op, inputs)
            if op.rule.kind is not Kind.RANDOM:
                return outputs
            return [Tensor(change(tensor.array)) for tensor in outputs]

        again = evaluator.results(apply, run)
        unmoved = {p for p in unmoved if p in again and _same(again[p], run.results[p])}
        if not unmoved:
            break
    causes = {path: dict(own) for path, own in run.causes.items()}
    for own in (causes[path] for path in unmoved):
        seeded, fresh = (own.pop(cause, "") for cause in _DRAWS)
        if evaluator.draws_whole_numbers or own.keys() & {Cause.DECISION, Cause.OPEN_DECISION}:
            own[Cause.RARE_DRAW if fresh else Cause.SEEDED_DRAW] = fresh or seeded
    return dataclasses.replace(run, causes=causes)


def draw_that_reshapes(program: Program, values: Values, path: str) -> str:
    """The name of a random op, if other draws give this result another shape."""
    drawing: dict[str, None] = {}
    shapes = set()
    for change in _OTHER_DRAWS:

        def apply(op: Op, inputs: list[Tensor], change: Any = change) -> list[Tensor]:
            if op.rule.kind is not Kind.RANDOM:
                return op.execute(inputs)
            drawing[op.name] = None
            return [Tensor(change(tensor.array)) for tensor in op.execute(inputs)]

        with contextlib.suppress(OutOfSteps, ProgramError):
            shapes.add(Interpreter(apply, limits.MAX_STEPS).run(program, values)[path].array.shape)
        if len(shapes) > 1 or not drawing:
            break
    return next(iter(drawing), "") * (len(shapes) > 1)


def _is_whole(draws: Array) -> bool:
    return draws.dtype.kind in "iub"


_OTHER_DRAWS: tuple[Callable[[Array], Array], ...] = (
    np.zeros_like,
    lambda x: ~np.zeros_like(x) if _is_whole(x) else np.full_like(x, 1 - 2.0**-24),
    lambda x: x ^ np.ones_like(x) if _is_whole(x) else -4 * x,
    lambda x: x,
)
"""The lowest, the highest, others, and for a fresh draw simply the next."""


def _same(a: Array, b: Array) -> bool:
    return bool(np.array_equal(a, b, equal_nan=a.dtype.kind in "fc"))


def _merged(tensors: Sequence[Tensor]) -> dict[Cause, str]:
    found = (tensor.notes.get("causes", {}) for tensor in reversed(tensors))
    return {cause: op for causes in found for cause, op in causes.items()}


_MOVES = rules.MOVE, rules.RESHAPE, rules.TRANSPOSE


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.is_inexact and tensor.array.dtype != wide_type(tensor.array.dtype)


def _only_moves_weights(op: Op, inputs: Sequence[Tensor]) -> bool:
    """Such an op needs no float64. A lookup in a large table then widens only the rows it takes."""
    floats = [tensor for tensor in inputs if tensor.is_inexact]
    is_move = op.rule in _MOVES and op.role is Role.COMPUTE and bool(floats)
    pairs = zip(inputs, op.input_types, strict=False)
    return is_move and all(_is_narrow(x) and x.array.dtype == t for x, t in pairs if x.is_inexact)


class _Widening(Interpreter):
    """Widens a large weight for the one op that computes with it."""

    def __init__(self, apply: Apply, budget: int, widen: Callable[[Tensor], Tensor]) -> None:
        super().__init__(apply, budget)
        self._widen = widen

    def step(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        if op.role in (Role.COMPUTE, Role.COMPOSITE, Role.WRITE):
            if any(map(_is_narrow, inputs)) and not _only_moves_weights(op, inputs):
                inputs = [*map(self._widen, inputs)]
        return super().step(op, inputs)


class Evaluator:
    def __init__(self, program: Program, values: Values) -> None:
        self.program, self._values = program, values
        self._wide_ops: dict[Op, Op] = {}
        """For each op that has run, what runs in its place."""
        self._constants: dict[Op, list[Tensor]] = {}
        self._widened: dict[int, Array] = {}
        slots = enumerate(program.slots)
        self._weights = {n for n, s in slots if s.kind == "variable" and not program.writes(s)}
        """Those that keep their real type until an op reads them, which saves memory."""
        pairs = enumerate(zip(program.slots, values, strict=True))
        sizes = {
            n: v.size
            for n, (s, v) in pairs
            if v is not None and s.kind != "argument" and not program.writes(s)
        }
        self._streams = sum(sizes.values()) > limits.HELD_WEIGHTS
        self._weights |= {n for n in sizes if self._streams and sizes[n] >= limits.LARGE_WEIGHT}

    @property
    def draws_whole_numbers(self) -> bool:
        drawing = (op for op in self._wide_ops if op.rule.kind is Kind.RANDOM)
        return not all(is_inexact(dtype) for op in drawing for dtype in op.output_types)

    def _cause(self, op: Op) -> Cause | None:
        rule = op.rule
        if rule.kind is Kind.RANDOM:
            return Cause.FRESH_DRAW if rule.fresh else Cause.SEEDED_DRAW
        if Trait.QUANTISES in op.traits:
            return Cause.QUANTISED
        if op.decides:
            is_open = rule.decision is Decision.OPEN or rule in rules.UNSTABLE_SORTS
            return Cause.OPEN_DECISION if is_open else Cause.DECISION
        if rule is rules.LOOKUP and self.program.writes_a_table:
            return Cause.CHANGED_TABLE
        return Cause.NO_BOUND if rule in rules.WITHOUT_BOUND else None

    def exact(self) -> Exact:
        def watch(op: Op, inputs: list[Tensor]) -> list[Tensor]:
            outputs, cause = self.execute(op, inputs), self._cause(op)
            if causes := {**({cause: op.name} if cause else {}), **_merged(inputs)}:
                # An op that takes a variable may have written to it.
                for tensor in outputs or (tensor for tensor in inputs if not tensor.is_array):
                    tensor.notes["causes"] = causes
            return outputs

        start = time.monotonic()
        interpreter, tensors, decided = self._run(watch, limits.MAX_STEPS, {})
        causes = {
            path: _merged([interpreter.written.get(path, tensor), *interpreter.selectors])
            for path, tensor in tensors.items()
        }
        ops = frozenset(
            (op.rule, dtype.name)
            for op in self._wide_ops
            for dtype in op.output_types[:1]
            if is_inexact(dtype)
        )
        results = {path: tensor.array for path, tensor in tensors.items()}
        return Exact(results, causes, decided, interpreter.steps, ops, time.monotonic() - start)

    def watch(self, look: Callable[[Op, list[Tensor]], None]) -> None:
        """Shows each op and its results in float64 to `look`."""

        def apply(op: Op, inputs: list[Tensor]) -> list[Tensor]:
            look(op, outputs := self.execute(op, inputs))
            return outputs

        self._run(apply, limits.MAX_STEPS, {})

    def results(
        self, apply: Apply, run: Exact, given: dict[int, Array] | None = None
    ) -> dict[str, Array]:
        """Of a run in which `apply` changes ops, and `given` some slots. Empty if it fails."""
        try:
            _, tensors, _ = self._run(apply, 2 * run.steps + 1000, given or {})
        except (OutOfSteps, ProgramError):
            return {}
        arrays = ((path, tensor.array) for path, tensor in tensors.items() if path in run.results)
        return {path: array for path, array in arrays if array.shape == run.results[path].shape}

    def decided_on(self, op: Op, inputs: list[Tensor]) -> Sequence[Array]:
        """What `ties.margins` takes as the inputs of a decision that has just run."""
        arrays = [tensor.array for tensor in inputs]
        if op.rule.decision is Decision.QUOTIENT:
            return [arrays[0] / arrays[1]]
        if op.rule.decision in BETWEEN_TWO:
            return [*arrays, arrays[0] - arrays[1]]
        return op.decision_inputs(arrays)

    def _run(
        self, apply: Apply, budget: int, given: dict[int, Array]
    ) -> tuple[Interpreter, dict[str, Tensor], dict[str, Decided]]:
        """Where a result is a decision's answer, that decision's inputs are results too."""

        def remember(op: Op, inputs: list[Tensor]) -> list[Tensor]:
            outputs, rule = apply(op, inputs), op.rule
            earlier = rule.keeps_order and inputs[0].notes.get("decision")
            if earlier and (rule is rules.RESHAPE or _same(inputs[0].array, outputs[0].array)):
                outputs[0].notes["decision"] = earlier
            elif rule.decision in (*ties.HAVE_MARGINS, Decision.QUOTIENT):
                if is_real_float(op.input_types[0]):
                    decided = Decided(op.type, rule, outputs[-1].array.shape, ())
                    outputs[-1].notes["decision"] = decided, self.decided_on(op, inputs)
            return outputs

        interpreter, decided = Interpreter(remember, budget), {}
        if self._streams:
            interpreter = _Widening(remember, budget, self._cast)
        with np.errstate(all="ignore"):
            values = [given[n] if n in given else self._wide(n) for n in range(len(self._values))]
            tensors = {p: self._cast(t) for p, t in interpreter.run(self.program, values).items()}
        for path, tensor in list(tensors.items()):
            if found := tensor.notes.get("decision"):
                keys = tuple(f"{path}, input {index}" for index in range(len(found[1])))
                tensors.update(zip(keys, map(Tensor, found[1]), strict=True))
                decided[path] = dataclasses.replace(found[0], inputs=keys)
        return interpreter, tensors, decided

    def _wide(self, slot: int) -> Array | None:
        value = self._values[slot]
        if value is None or slot in self._weights:
            return value
        if slot not in self._widened:
            self._widened[slot] = self._cast(Tensor(value)).array
        return self._widened[slot]

    def _cast(self, tensor: Tensor, dtype: DType | None = None) -> Tensor:
        """To float64, unless a type is given."""
        if not tensor.is_inexact:
            return tensor
        dtype = wide_type(tensor.array.dtype) if dtype is None else dtype
        is_same = tensor.array.dtype == dtype
        return tensor if is_same else Tensor(self.program.cast(tensor.array, dtype), tensor.notes)

    def execute(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        """Runs an op in float64, or in its real type where it has no float64 kernel."""
        if op in self._constants:
            return self._constants[op]
        if op.rule is rules.TABLE_WRITE:
            return []  # The call itself has made this change already.
        if op not in self._wide_ops:
            is_opaque = op.rule.kind in (Kind.OPAQUE, Kind.RANDOM) or op.rule is rules.LOOKUP
            self._wide_ops[op] = op if is_opaque else op.widened()
        first = inputs[0].value if inputs else None
        is_weight = (
            isinstance(first, Variable) and wide_type(first.array.dtype) != first.array.dtype
        )
        if self._streams and (
            (is_weight and op.role is Role.READ) or _only_moves_weights(op, inputs)
        ):
            outputs = op.execute(inputs)
            return [
                x if x.is_array and x.array.size >= limits.LARGE_WEIGHT else self._cast(x)
                for x in outputs
            ]
        wide = op if is_weight else self._wide_ops[op]
        try:
            outputs = wide.execute([*map(self._cast, inputs, wide.input_types)])
        except NoKernel:
            outputs = op.execute([*map(self._cast, inputs, op.input_types)])
            self._wide_ops[op] = op
        outputs = [*map(self._cast, outputs)]
        if op.role is Role.CONSTANT:
            self._constants[op] = outputs
        return outputs
