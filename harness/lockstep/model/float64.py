"""Runs a graph in float64, and notes what each result depends on besides rounding.

It uses TensorFlow's own kernels, op by op, and so shares no fault with the StableHLO export.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from lockstep.arrays import Array, is_inexact
from lockstep.judge import limits, rules, ties
from lockstep.judge.evidence import Cause, Decided, Exact
from lockstep.judge.rules import BETWEEN_TWO, Decision, Kind, Rule
from lockstep.model import op_rules
from lockstep.model.graph import Graph
from lockstep.model.interpreter import Apply, GraphInterpreter, OutOfSteps
from lockstep.model.ops import Op, Tensor, wide_type
from lockstep.model.runtime import to_array, to_tensor

_DRAWS = Cause.SEEDED_DRAW, Cause.FRESH_DRAW


def exact(graph: Graph, values: Sequence[Array | None]) -> Exact | str:
    """The run, or the reason why there is none."""
    try:
        evaluator = Evaluator(graph, values)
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
            if evaluator.rule(op).kind is not Kind.RANDOM:
                return outputs
            return [to_tensor(np.asarray(change(to_array(tensor)))) for tensor in outputs]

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


def _causes(tensor: Tensor) -> dict[Cause, str]:
    return getattr(tensor, "lockstep_causes", {})


def _merged(tensors: Sequence[Tensor]) -> dict[Cause, str]:
    return {cause: op for tensor in reversed(tensors) for cause, op in _causes(tensor).items()}


def _cast(tensors: Sequence[Tensor], types: Sequence[Any]) -> list[Tensor]:
    pairs = zip(tensors, types, strict=True)
    return [t if t.dtype == dtype else tf.cast(t, dtype) for t, dtype in pairs]


def writes_a_table(graph: Graph) -> bool:
    return any(op_rules.rule_named(op) is rules.TABLE_WRITE for op in graph.op_types)


class Evaluator:
    def __init__(self, graph: Graph, values: Sequence[Array | None]) -> None:
        self.graph, self._interpreter, self._values = graph, GraphInterpreter(graph), values
        self._rules: dict[Op, Rule] = {}
        self._wide_ops: dict[Op, Op] = {}
        self._constants: dict[Op, list[Tensor]] = {}
        self._widened: dict[int, Array] = {}
        slots = enumerate(graph.slots)
        self._weights = {n for n, s in slots if s.kind == "variable" and not graph.writes(s)}
        """Variables that keep their real type. Each read widens them, which saves memory."""

    def rule(self, op: Op) -> Rule:
        return self._rules.get(op) or self._rules.setdefault(op, op_rules.rule_of(op))

    @property
    def draws_whole_numbers(self) -> bool:
        drawing = (op for op, rule in self._rules.items() if rule.kind is Kind.RANDOM)
        return not all(op_rules.is_float(t) for op in drawing for t in op.output_types)

    def _cause(self, op: Op) -> Cause | None:
        rule = self.rule(op)
        if rule.kind is Kind.RANDOM:
            return Cause.FRESH_DRAW if rule.fresh else Cause.SEEDED_DRAW
        if op_rules.decides(op, rule):
            is_open = rule.decision is Decision.OPEN or rule in rules.UNSTABLE_SORTS
            return Cause.OPEN_DECISION if is_open else Cause.DECISION
        if rule is rules.LOOKUP and writes_a_table(self.graph):
            return Cause.CHANGED_TABLE
        return Cause.NO_BOUND if rule in rules.WITHOUT_BOUND else None

    def exact(self) -> Exact:
        def watch(op: Op, inputs: list[Tensor]) -> list[Tensor]:
            outputs, cause = self.execute(op, inputs), self._cause(op)
            if causes := {**({cause: op.node.name} if cause else {}), **_merged(inputs)}:
                # An op that takes a variable may have written to it.
                written = [t for t in inputs if t.dtype == tf.resource and not outputs]
                for tensor in (*outputs, *written):
                    tensor.lockstep_causes = causes
            return outputs

        interpreter = self._interpreter
        tensors, decided = self._run(watch, limits.MAX_STEPS, {})
        causes = {
            path: _merged([interpreter.written.get(path, tensor), *interpreter.selectors])
            for path, tensor in tensors.items()
        }
        ops = frozenset(
            (rule, dtype.name)
            for op, rule in self._rules.items()
            for dtype in op.output_types[:1]
            if op_rules.is_float(dtype)
        )
        results = {path: to_array(tensor) for path, tensor in tensors.items()}
        return Exact(results, causes, decided, interpreter.steps, ops)

    def results(
        self, apply: Apply, run: Exact, given: dict[int, Array] | None = None
    ) -> dict[str, Array]:
        """Of a run in which `apply` changes ops, and `given` some slots. Empty if it fails."""
        try:
            tensors, _ = self._run(apply, 2 * run.steps + 1000, given or {})
        except (OutOfSteps, tf.errors.OpError):
            return {}
        same = (
            p for p, t in tensors.items() if p in run.results and t.shape == run.results[p].shape
        )
        return {path: to_array(tensors[path]) for path in same}

    def decided_on(self, op: Op, inputs: list[Tensor]) -> Sequence[Tensor]:
        """What `ties.margins` takes as the inputs of a decision that has just run."""
        if self.rule(op).decision is Decision.QUOTIENT:
            return [inputs[0] / inputs[1]]
        if self.rule(op).decision in BETWEEN_TWO:
            return [*inputs, inputs[0] - inputs[1]]
        return op.decision_inputs(inputs)

    def _run(
        self, apply: Apply, budget: int, given: dict[int, Array]
    ) -> tuple[dict[str, Tensor], dict[str, Decided]]:
        """Where a result is a decision's answer, that decision's inputs are results too."""

        def remember(op: Op, inputs: list[Tensor]) -> list[Tensor]:
            outputs, rule = apply(op, inputs), self.rule(op)
            earlier = rule.keeps_order and getattr(inputs[0], "lockstep_decision", None)
            if earlier and (
                rule is rules.RESHAPE or _same(*map(to_array, (inputs[0], outputs[0])))
            ):
                outputs[0].lockstep_decision = earlier
            elif rule.decision in (*ties.HAVE_MARGINS, Decision.QUOTIENT):
                if inputs[0].dtype.is_floating:
                    shape, taken = tuple(outputs[-1].shape), self.decided_on(op, inputs)
                    outputs[-1].lockstep_decision = Decided(op.kind, rule, shape, ()), taken
            return outputs

        with np.errstate(all="ignore"):
            values = [
                given.get(n) if n in given else self._wide(n) for n in range(len(self._values))
            ]
            tensors, decided = self._interpreter.run(values, remember, budget), {}
        for path, tensor in list(tensors.items()):
            if found := getattr(tensor, "lockstep_decision", None):
                keys = tuple(f"{path}, input {index}" for index in range(len(found[1])))
                tensors.update(zip(keys, found[1], strict=True))
                decided[path] = dataclasses.replace(found[0], inputs=keys)
        return tensors, decided

    def _wide(self, slot: int) -> Array | None:
        value = self._values[slot]
        if value is None or not is_inexact(value.dtype) or slot in self._weights:
            return value
        if slot not in self._widened:
            wide = wide_type(tf.as_dtype(value.dtype))
            self._widened[slot] = to_array(tf.cast(to_tensor(value), wide))
        return self._widened[slot]

    def execute(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        """Runs an op in float64, or in its real type where it has no float64 kernel."""
        if op in self._constants:
            return self._constants[op]
        rule = self.rule(op)
        if rule is rules.TABLE_WRITE:
            return []  # The call itself has made this change already.
        if op not in self._wide_ops:
            is_opaque = rule.kind in (Kind.OPAQUE, Kind.RANDOM) or rule is rules.LOOKUP
            self._wide_ops[op] = op if is_opaque else op.widened()
        held = getattr(inputs[0], "lockstep_dtype", None) if inputs else None
        wide = op if held is not None and held == op.attrs.get("dtype") else self._wide_ops[op]
        try:
            outputs = wide.execute(_cast(inputs, wide.input_types))
        except (
            tf.errors.NotFoundError,
            tf.errors.InvalidArgumentError,
            tf.errors.UnimplementedError,
        ):
            outputs = op.execute(_cast(inputs, op.input_types))
            self._wide_ops[op] = op
        outputs = _cast(outputs, [wide_type(output.dtype) for output in outputs])
        if op.kind == "Const":
            self._constants[op] = outputs
        return outputs
