"""Evaluates a graph in float64: exactly, or with the rounding of its real types simulated.

It uses TensorFlow's own kernels, op by op, and so shares no fault with the StableHLO export.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from lockstep.arrays import Array, dot, is_inexact, widen
from lockstep.compare import ties
from lockstep.compare.precision import chunks
from lockstep.compare.residuals import components, errors
from lockstep.model import error_model, stablehlo_ops
from lockstep.model.graph import Graph
from lockstep.model.interpreter import Apply, GraphInterpreter, OutOfSteps
from lockstep.model.noise import Noise, roundoff_of
from lockstep.model.ops import Op, Tensor, wide_type
from lockstep.model.runtime import to_array, to_tensor
from lockstep.model.suspects import is_random

MAX_STEPS = 300_000
"""The most ops that one evaluation may run, counting each turn of a loop."""

_TYPICAL_SHARE = 0.2
"""A good kernel's standard deviation, as a share of the error model's bound for any honest one."""

_LARGE_OPERAND = 1 << 18

_EXACT_IF_REPRESENTABLE = error_model.ROUNDED_ONCE | error_model.DIVISIONS


DECISION = "decision"
"""Marks a value that depends on a decision. One that depends on a random op has that op's name."""

_KEEP_ORDER = frozenset({"Cast", "ExpandDims", "Reshape", "Squeeze"})


@dataclass(frozen=True)
class Decided:
    """The decision op whose answer a result is."""

    op: str
    shape: tuple[int, ...]
    inputs: tuple[str, ...]
    """The keys of its inputs in `Exact.results`."""


@dataclass(frozen=True)
class Exact:
    """A call's evaluation in float64."""

    results: dict[str, Array]
    marks: dict[str, frozenset[str]]
    decided: dict[str, Decided]
    steps: int


def exact(graph: Graph, values: Sequence[Array | None]) -> Exact | str:
    """The evaluation, or the reason why there is none."""
    if any("Table" in op and "Find" not in op for op in graph.op_types):
        return "running the call again would change its lookup table"
    if stablehlo_ops.why_closed(graph):
        return "an XlaCallModule op that cannot be opened has its types inside"
    try:
        return _Evaluator(graph, values).exact()
    except OutOfSteps:
        return f"the call runs more than {MAX_STEPS:,} ops"


def typical_errors(
    graph: Graph,
    values: Sequence[Array | None],
    run: Exact,
    rounded: Collection[int],
    count: int,
    regroups: bool,
) -> tuple[dict[str, Array], dict[str, float]]:
    """What a good kernel's rounding does, over this many simulated runs.

    Returns the standard deviation of each float value, and of each tensor's slope. The slots in
    `rounded` hold values that were rounded, and that a fused kernel may have used unrounded.
    """
    floats = {p: components(v) for p, v in run.results.items() if is_inexact(v.dtype)}
    squares = {path: np.zeros(value.size) for path, value in floats.items()}
    slopes, evaluator = dict.fromkeys(floats, 0.0), _Evaluator(graph, values)
    with np.errstate(all="ignore"):
        for seed in range(count):
            results = evaluator.simulate(Noise(seed, 1, False, regroups), run, rounded)
            for path in results.keys() & floats.keys():
                moved, along, power = components(results.pop(path)), 0.0, 0.0
                for part in chunks(moved.size):
                    e, y = errors(moved, floats[path], part)
                    squares[path][part] += e * e / count
                    along, power = along + dot(e, y), power + dot(y, y)
                slopes[path] += (along / power) ** 2 / count if 0 < power < math.inf else 0
    deviations = {path: np.sqrt(total, out=total) for path, total in squares.items()}
    return deviations, {path: math.sqrt(total) for path, total in slopes.items()}


def worst_errors(
    graph: Graph,
    values: Sequence[Array | None],
    run: Exact,
    rounded: Collection[int],
    seeds: Sequence[int],
) -> dict[str, Array]:
    """For each value, the furthest that the poorest honest kernels move it in these runs.

    Runs come in pairs with opposite noise, so that both sides of a corner are tried.
    """
    evaluator = _Evaluator(graph, values)
    furthest = {p: np.zeros(v.shape) for p, v in run.results.items() if v.dtype.kind != "O"}
    with np.errstate(all="ignore"):
        for seed in seeds:
            results = evaluator.simulate(
                Noise(seed // 2, -1 if seed % 2 else 1, worst=True), run, rounded
            )
            for path in results.keys() & furthest.keys():
                sides = results.pop(path).reshape(-1), run.results[path].reshape(-1)
                moved = furthest[path].reshape(-1)
                for part in chunks(moved.size):
                    distance = np.abs(widen(sides[0][part]) - widen(sides[1][part]))
                    moved[part] = np.maximum(moved[part], np.nan_to_num(distance, nan=0, posinf=0))
    return furthest


def is_decision(op: Op) -> bool:
    discrete = any(dtype.is_integer or dtype.is_bool for dtype in op.output_types)
    takes_floats = any(map(_is_float, op.input_types)) and op.kind not in error_model.SHAPES
    return takes_floats and (discrete or op.kind in error_model.JUMPS)


def _marks(tensor: Tensor) -> frozenset[str]:
    return getattr(tensor, "lockstep_marks", frozenset())


def _is_float(dtype: Any) -> bool:
    return bool(dtype.is_floating or dtype.is_complex)


def _cast(tensors: Sequence[Tensor], types: Sequence[Any]) -> list[Tensor]:
    pairs = zip(tensors, types, strict=True)
    return [t if t.dtype == dtype else tf.cast(t, dtype) for t, dtype in pairs]


class _Evaluator:
    def __init__(self, graph: Graph, values: Sequence[Array | None]) -> None:
        self._interpreter, self._values = GraphInterpreter(graph), values
        self._wide_ops: dict[Op, Op] = {}
        self._constants: dict[Op, list[Tensor]] = {}
        self._counts: dict[Op, tuple[list[Any], Array]] = {}
        self._widened: dict[int, Array] = {}
        slots = enumerate(graph.slots)
        self._weights = {n for n, s in slots if s.kind == "variable" and not graph.writes(s)}
        """Variables that keep their real type. Each read widens them, which saves memory."""
        self._sum_errors: dict[Op, Array] = {}
        """For each sum with a large operand outside any loop. Noise hardly changes its error."""
        self._run_once = graph.run_once
        self._multiplied = {
            (name, operand.partition(":")[0])
            for name, function in graph.functions.items()
            for node in function.node_def
            for operand in node.input
            if node.op == "Mul"
        }

    def exact(self) -> Exact:
        def watch(op: Op, inputs: list[Tensor]) -> list[Tensor]:
            outputs = self._execute(op, inputs)
            marks = frozenset(
                [DECISION] * is_decision(op) + [op.node.name] * is_random(op.type, False)
            )
            if marks := marks.union(*map(_marks, inputs)):
                written = [t for t in inputs if t.dtype == tf.resource and not outputs]
                for tensor in (*outputs, *written):
                    tensor.lockstep_marks = marks
            return outputs

        interpreter = self._interpreter
        tensors, decided = self._run(watch, MAX_STEPS, None, ())
        chosen = frozenset[str]().union(*map(_marks, interpreter.selectors))
        marks = {p: chosen | _marks(interpreter.written.get(p, t)) for p, t in tensors.items()}
        results = {path: to_array(tensor) for path, tensor in tensors.items()}
        return Exact(results, marks, decided, interpreter.steps)

    def simulate(self, noise: Noise, run: Exact, rounded: Collection[int]) -> dict[str, Array]:
        """One run with simulated rounding. Empty if the noise made it fail or loop."""
        try:
            tensors, _ = self._run(
                lambda op, x: self._round(op, x, noise), 2 * run.steps + 1000, noise, rounded
            )
        except (OutOfSteps, tf.errors.OpError):
            return {}
        same = (
            p for p, t in tensors.items() if p in run.results and t.shape == run.results[p].shape
        )
        return {path: to_array(tensors[path]) for path in same}

    def _run(
        self, apply: Apply, budget: int, noise: Noise | None, rounded: Collection[int]
    ) -> tuple[dict[str, Tensor], dict[str, Decided]]:
        """Where a result is a decision's answer, that decision's inputs are results too."""

        def remember(op: Op, inputs: list[Tensor]) -> list[Tensor]:
            outputs = apply(op, inputs)
            earlier = op.kind in _KEEP_ORDER and getattr(inputs[0], "lockstep_decision", None)
            if earlier and (op.kind != "Cast" or _same_values(inputs[0], outputs[0])):
                outputs[0].lockstep_decision = earlier
            elif op.kind in ties.DIRECT and is_decision(op) and inputs[0].dtype.is_floating:
                if not (op.kind == "Cast" and outputs[0].dtype.is_bool):
                    taken = op.decision_inputs(inputs)
                    taken[0].lockstep_marks = _marks(inputs[0])
                    outputs[-1].lockstep_decision = op.kind, tuple(outputs[-1].shape), taken
            elif op.kind in ties.QUOTIENTS and inputs[0].dtype.is_floating:
                quotient = to_tensor(_quotient(op, inputs, noise))
                quotient.lockstep_marks = _marks(inputs[0]) | _marks(inputs[1])
                step = ties.QUOTIENTS[op.kind]
                if noise:
                    outputs = [to_tensor(ties.STEPS[step](to_array(quotient)))]
                outputs[0].lockstep_decision = step, tuple(quotient.shape), [quotient]
            return outputs

        def given(slot: int, value: Array | None) -> Array | None:
            if value is None or not is_inexact(value.dtype):
                return value
            if noise and slot in rounded:
                return to_array(noise.round(widen(value), tf.as_dtype(value.dtype)))
            if slot in self._weights:
                return value
            if slot not in self._widened:
                self._widened[slot] = to_array(
                    tf.cast(to_tensor(value), wide_type(tf.as_dtype(value.dtype)))
                )
            return self._widened[slot]

        with np.errstate(all="ignore"):
            values = [given(slot, value) for slot, value in enumerate(self._values)]
            tensors, decided = self._interpreter.run(values, remember, budget), {}
        for path, tensor in list(tensors.items()):
            if found := getattr(tensor, "lockstep_decision", None):
                op_type, shape, inputs = found
                keys = tuple(f"{path}, input {index}" for index in range(len(inputs)))
                tensors.update(zip(keys, inputs, strict=True))
                decided[path] = Decided(op_type, shape, keys)
        return tensors, decided

    def _execute(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        """Runs an op in float64, or in its real type where it has no float64 kernel."""
        if op in self._constants:
            return self._constants[op]
        if op not in self._wide_ops:
            self._wide_ops[op] = op.widened()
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

    def _round(self, op: Op, inputs: list[Tensor], noise: Noise) -> list[Tensor]:
        if op.kind in error_model.EXACT or op.kind.startswith("TensorList"):
            return self._execute(op, inputs)
        if tf.resource in op.input_types:
            return self._round_update(op, inputs, noise)
        if not any(map(_is_float, op.output_types)):
            return self._execute(op, inputs)
        outputs = list(self._execute_near(op, inputs, noise))
        floats = [to_array(tensor) for tensor in inputs if _is_float(tensor.dtype)]
        for index, dtype in enumerate(op.output_types):
            if not _is_float(dtype) or not (result := to_array(outputs[index])).size:
                continue
            if _never_rounds(op, floats):
                continue
            if op.kind in error_model.REMAINDERS:  # The quotient may round across a whole number.
                step = np.floor if op.kind == "FloorMod" else np.trunc
                tipped = step(_quotient(op, inputs, None)) - step(_quotient(op, inputs, noise))
                result = result + np.where(np.abs(tipped) == 1, tipped * floats[1], 0)
            if op.kind in error_model.SUMS:
                known = self._sum_errors.get(op)
                is_known = known is not None and known.shape == result.shape
                error = (
                    self._sum_errors[op]
                    if is_known
                    else self._sum_error(op, inputs, floats, result, dtype, noise)
                )
                if op.function in self._run_once and max(x.size for x in floats) >= _LARGE_OPERAND:
                    self._sum_errors[op] = error
            elif op.kind in error_model.ROUNDED_ONCE and not (noise.worst or dtype.is_complex):
                error = np.zeros(())
            else:
                multiplied = (op.function, op.node.name) in self._multiplied
                error = error_model.output_error(op, floats, result, multiplied)
                error = error if noise.worst else error * _TYPICAL_SHARE
                if noise.worst and op.kind in error_model.ABSORBING and dtype == tf.float32:
                    error = error + error_model.absorbed(op.kind, result, 2.0**-24) * 2**22
            exact_sum = op.kind in error_model.SUMS and not error.any()
            is_narrow = wide_type(dtype) != dtype
            exact_if_representable = is_narrow and (exact_sum or op.kind in _EXACT_IF_REPRESENTABLE)
            is_chain = noise.regroups and op.kind in error_model.ADDITIONS
            terms = [getattr(x, "lockstep_terms", 0) for x in inputs] if is_chain else []
            if any(map(np.any, terms)):
                # Vulkan may turn (a - b) + c into (a + c) - b, which rounds at the size of a.
                is_exact = functools.reduce(np.logical_and, map(_is_coarse, (*floats, *terms)))
                error = np.where(is_exact, 0, error_model.IN_ORDER_DEVIATION * sum(terms))
                exact_if_representable = bool(is_exact.all())
            outputs[index] = noise.add(result, error, dtype, exact_if_representable)
            if is_chain:
                outputs[index].lockstep_terms = functools.reduce(
                    np.maximum, [*terms, *map(np.abs, floats)]
                )
            elif noise.regroups and op.kind in error_model.PRODUCTS and not is_narrow:
                outputs[index].lockstep_terms = np.abs(result)
        return outputs

    def _execute_near(self, op: Op, inputs: list[Tensor], noise: Noise) -> list[Tensor]:
        """Runs an op on slightly wrong inputs, if it is of a kind that may act so."""
        if op.kind in error_model.EXACT_INPUTS or not noise.worst:
            return self._execute(op, inputs)
        nudged = [
            noise.add(to_array(t), error_model.INPUT_ERROR * np.abs(to_array(t)), dtype)
            if _is_float(dtype)
            else t
            for t, dtype in zip(inputs, op.input_types, strict=True)
        ]
        outputs = self._execute(op, nudged)
        if all(np.isfinite(to_array(t)).all() for t in outputs if _is_float(t.dtype)):
            return outputs
        # The nudge may have left the op's domain, as with acos(1).
        return [
            to_tensor(np.where(np.isfinite(to_array(t)), to_array(t), to_array(clean)))
            if _is_float(t.dtype)
            else t
            for t, clean in zip(outputs, self._execute(op, inputs), strict=True)
        ]

    def _round_update(self, op: Op, inputs: list[Tensor], noise: Noise) -> list[Tensor]:
        """An op that updates variables in place, such as `assign_add` or an optimizer's step."""
        dtype = op.attrs.get("dtype") or op.attrs.get("T")
        if dtype is None or not _is_float(dtype):
            return self._execute(op, inputs)
        handles = [tensor for tensor in inputs if tensor.dtype == tf.resource]

        def read(handle: Tensor) -> Array:
            return to_array(tf.raw_ops.ReadVariableOp(resource=handle, dtype=wide_type(dtype)))

        before = [read(handle) for handle in handles]
        outputs = self._execute(op, inputs)
        for handle, old in zip(handles, before, strict=True):
            new = read(handle)
            error = np.where(new == old, 0, np.abs(new) + 4 * np.abs(new - old))
            noisy = to_array(noise.add(new, error if noise.worst else np.zeros(()), dtype))
            tf.raw_ops.AssignVariableOp(resource=handle, value=np.where(new == old, new, noisy))
        return outputs

    def _sum_error(
        self,
        op: Op,
        inputs: list[Tensor],
        floats: list[Array],
        result: Array,
        dtype: Any,
        noise: Noise,
    ) -> Array:
        if dtype.size == 2 and not noise.worst:
            return np.zeros(())  # A good kernel adds in float32, and rounds once.

        def on(change: Callable[[Tensor], Tensor]) -> Array:
            changed = [change(t) if _is_float(t.dtype) else t for t in inputs]
            return np.abs(to_array(self._execute(op, changed)[0]))

        squares = on(lambda x: x * tf.math.conj(x))
        if terms := error_model.term_count(op.kind, floats, result, op.attrs.get("ksize", ())):
            squares, count = squares / terms, np.asarray(terms)
        elif op.kind.startswith(("MatMul", "BatchMatMul")):
            flipped = op.attrs.get("transpose_a") or op.attrs.get("adj_x")
            count = np.asarray(float(floats[0].shape[-2 if flipped else -1]))
        else:
            shapes = [result.shape, *(value.shape for value in floats)]
            if op not in self._counts or self._counts[op][0] != shapes:
                count = on(tf.ones_like)
                self._counts[op] = shapes, count if np.ptp(count) else np.asarray(count.max())
            count = self._counts[op][1]
        roundoff, gain = roundoff_of(dtype)
        # TFLite adds the old value again with each update, and then takes the extra ones away.
        extra = np.abs(floats[0]) * np.maximum(count - 2, 0) if op.kind == "TensorScatterAdd" else 0
        error = error_model.sum_error(np.abs(result) + extra, squares, count, roundoff, gain)
        if not noise.worst:
            error = error_model.IN_ORDER_DEVIATION * error_model.in_order_error(
                result, squares, count
            )
        exact = error_model.sums_exactly(floats, squares * (terms or 1) ** 2, count, roundoff)
        # An average still has its division.
        return np.where(exact, 2 * np.abs(result) if terms and noise.worst else 0, error)


def _quotient(op: Op, inputs: Sequence[Tensor], noise: Noise | None) -> Array:
    """What a floor division or a remainder works from. A whole one has no error."""
    x, y = map(to_array, inputs)
    quotient = np.asarray(x / y)
    if not noise:
        return quotient
    error = 2 * np.abs(quotient) * (1 if noise.worst else _TYPICAL_SHARE)
    noisy = to_array(noise.add(quotient, error, op.input_types[0]))
    return np.where(np.fmod(x, y) == 0, quotient, noisy)


def _is_coarse(value: Array | int) -> Array:
    """Whether each is a small multiple of 1/256. Float32 adds a few such exactly, in any order."""
    scaled = np.multiply(value, 256)
    return np.asarray((scaled == np.round(scaled)) & (np.abs(scaled) <= 2**20))


def _never_rounds(op: Op, floats: Sequence[Array]) -> bool:
    """A cast to a wider type, or a scaling by a power of two."""
    if op.kind == "Cast":
        return bool(floats) and op.input_types[0].size < op.output_types[0].size
    factors = floats if op.kind == "Mul" else floats[1:] if op.kind == "RealDiv" else ()
    return any(x.size == 1 and x.dtype.kind == "f" and abs(np.frexp(x)[0]) == 0.5 for x in factors)


def _same_values(a: Tensor, b: Tensor) -> bool:
    return bool(np.array_equal(to_array(a), to_array(b)))
