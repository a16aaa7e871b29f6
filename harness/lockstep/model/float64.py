"""Evaluates a graph in float64: exactly, or with the rounding of its real types simulated.

It uses TensorFlow's own kernels, op by op, and so shares no fault with the StableHLO export.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf

from lockstep.arrays import Array, is_inexact, widen
from lockstep.model import error_model
from lockstep.model.graph import Graph
from lockstep.model.interpreter import Apply, GraphInterpreter, Op, OutOfSteps, Tensor
from lockstep.model.runtime import to_array, to_tensor
from lockstep.model.suspects import random_ops

MAX_STEPS = 300_000
"""The most ops that one evaluation may run, counting each turn of a loop."""

# A simulated error is this many times the size that the error model gives, so that a few runs
# reach past the worst that real rounding does, even across a ReLU's corner or a comparison.
_GAIN, _GAIN_16_BIT = 4.0, 2.0

# These depend on the width of their floats, so they run in the real type.
_WIDTH_MATTERS = ("Bitcast", "NextAfter", "StatelessRandom", "StatelessTruncated", "AsString")

_EXACT_IF_REPRESENTABLE = error_model.ROUNDED_ONCE | error_model.DIVISIONS


@dataclass(frozen=True)
class Exact:
    """A call's evaluation in float64."""

    results: dict[str, Array]
    operand_size: float
    """The typical size of a value in the largest tensor on the way."""
    steps: int


def obstacle(graph: Graph) -> str:
    """Why the graph cannot be evaluated a second time, if it cannot."""
    if found := random_ops(graph, stateless=False):
        return f"{found[0]} draws other numbers each time it runs"
    if any("Table" in op and "Find" not in op for op in graph.op_types):
        return "running the call again would change its lookup table"
    return ""


def exact(graph: Graph, values: Sequence[Array | None]) -> Exact | str:
    """The evaluation, or the reason why there is none."""
    try:
        return _Evaluator(graph, values).exact()
    except OutOfSteps:
        return f"the call runs more than {MAX_STEPS:,} ops"


def spread(
    graph: Graph, values: Sequence[Array | None], run: Exact, seeds: Sequence[int]
) -> dict[str, Array]:
    """For each float value, the furthest that simulated rounding moves it in these runs."""
    evaluator = _Evaluator(graph, values)
    furthest = {p: np.zeros(v.shape) for p, v in run.results.items() if is_inexact(v.dtype)}
    for seed in seeds:
        rounded = evaluator.rounded(seed, run.steps)
        for path, moved in furthest.items():
            np.maximum(moved, distance(rounded.get(path), run.results[path]), out=moved)
    return furthest


def distance(value: Array | None, exact: Array) -> Array:
    if value is None or value.shape != exact.shape:
        return np.zeros(exact.shape)
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.abs(value - exact), nan=0, posinf=0))


def _is_float(dtype: Any) -> bool:
    return bool(dtype.is_floating or dtype.is_complex)


def _wide(dtype: Any) -> Any:
    return tf.complex128 if dtype.is_complex else tf.float64 if dtype.is_floating else dtype


def _cast(tensors: Sequence[Tensor], types: Sequence[Any]) -> list[Tensor]:
    pairs = zip(tensors, types, strict=True)
    return [t if t.dtype == dtype else tf.cast(t, dtype) for t, dtype in pairs]


class _Evaluator:
    def __init__(self, graph: Graph, values: Sequence[Array | None]) -> None:
        self._interpreter = GraphInterpreter(graph)
        self._values = [widen(v) if v is not None and is_inexact(v.dtype) else v for v in values]
        self._wide_ops: dict[Op, Op] = {}
        self._constants: dict[Op, list[Tensor]] = {}
        self._counts: dict[Op, tuple[list[Any], Array]] = {}

    def exact(self) -> Exact:
        largest = 0.0

        def watch(op: Op, inputs: list[Tensor]) -> list[Tensor]:
            nonlocal largest
            outputs = self._execute(op, inputs)
            if op.type not in error_model.EXACT:
                sizes = (_typical_size(t) for t in (*inputs, *outputs) if _is_float(t.dtype))
                largest = max([largest, *sizes])
            return outputs

        return Exact(self._run(watch, MAX_STEPS), largest, self._interpreter.steps)

    def rounded(self, run: int, steps: int) -> dict[str, Array]:
        """One seeded run with simulated rounding. Empty if the noise made it fail or loop.

        Runs come in pairs with opposite noise, so that both sides of a corner are tried.
        """
        noise = _Noise(run // 2, -1 if run % 2 else 1)
        try:
            return self._run(lambda op, x: self._round(op, x, noise), 2 * steps + 1000)
        except (OutOfSteps, tf.errors.OpError):
            return {}

    def _run(self, apply: Apply, budget: int) -> dict[str, Array]:
        with np.errstate(all="ignore"):
            return self._interpreter.run(self._values, apply, budget)

    def _execute(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        """Runs an op in float64, or in its real type where it has no float64 kernel."""
        if op in self._constants:
            return self._constants[op]
        if op not in self._wide_ops:
            narrow = op.type.startswith(_WIDTH_MATTERS)
            self._wide_ops[op] = op if narrow else Op.of(op.function, op.node, _wide)
        wide = self._wide_ops[op]
        try:
            outputs = wide.execute(_cast(inputs, wide.input_types))
        except (
            tf.errors.NotFoundError,
            tf.errors.InvalidArgumentError,
            tf.errors.UnimplementedError,
        ):
            outputs = op.execute(_cast(inputs, op.input_types))
            self._wide_ops[op] = op
        outputs = _cast(outputs, [_wide(output.dtype) for output in outputs])
        if op.type == "Const":
            self._constants[op] = outputs
        return outputs

    def _round(self, op: Op, inputs: list[Tensor], noise: "_Noise") -> list[Tensor]:
        if op.type in error_model.EXACT or op.type.startswith("TensorList"):
            return self._execute(op, inputs)
        if tf.resource in op.input_types:
            return self._round_update(op, inputs, noise)
        if not any(map(_is_float, op.output_types)):
            return self._execute(op, inputs)
        outputs = self._execute_near(op, inputs, noise)
        floats = [to_array(tensor) for tensor in inputs if _is_float(tensor.dtype)]
        for index, dtype in enumerate(op.output_types):
            if not _is_float(dtype) or not (result := to_array(outputs[index])).size:
                continue
            if op.type in error_model.SUMS:
                error = self._sum_error(op, inputs, floats, result, dtype)
            else:
                error = error_model.output_error(op.node, floats, result)
            if op.type in _EXACT_IF_REPRESENTABLE and _wide(dtype) != dtype:
                error = np.where(result.astype(dtype.as_numpy_dtype) == result, 0, error)
            outputs = [*outputs[:index], noise.add(result, error, dtype), *outputs[index + 1 :]]
        return outputs

    def _execute_near(self, op: Op, inputs: list[Tensor], noise: "_Noise") -> list[Tensor]:
        """Runs an op on slightly wrong inputs, if it is of a kind that may act so."""
        if op.type in error_model.EXACT_INPUTS:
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

    def _round_update(self, op: Op, inputs: list[Tensor], noise: "_Noise") -> list[Tensor]:
        """An op that updates variables in place, such as `assign_add` or an optimizer's step."""
        dtype = op.attrs.get("dtype") or op.attrs.get("T")
        if dtype is None or not _is_float(dtype):
            return self._execute(op, inputs)
        handles = [tensor for tensor in inputs if tensor.dtype == tf.resource]

        def read(handle: Tensor) -> Array:
            return to_array(tf.raw_ops.ReadVariableOp(resource=handle, dtype=_wide(dtype)))

        before = [read(handle) for handle in handles]
        outputs = self._execute(op, inputs)
        for handle, old in zip(handles, before, strict=True):
            new = read(handle)
            error = np.where(new == old, 0, np.abs(new) + 4 * np.abs(new - old))
            tf.raw_ops.AssignVariableOp(resource=handle, value=noise.add(new, error, dtype))
        return outputs

    def _sum_error(
        self, op: Op, inputs: list[Tensor], floats: list[Array], result: Array, dtype: Any
    ) -> Array:
        def on(change: Callable[[Array], Array]) -> Array:
            changed = [
                to_tensor(np.asarray(change(to_array(t)), t.dtype.as_numpy_dtype))
                if _is_float(t.dtype)
                else t
                for t in inputs
            ]
            return np.abs(to_array(self._execute(op, changed)[0]))

        squares = on(lambda value: np.abs(value) ** 2)
        if terms := error_model.term_count(op.type, floats, result, op.attrs.get("ksize", ())):
            squares, count = squares / terms, np.asarray(terms)
        else:
            shapes = [result.shape, *(value.shape for value in floats)]
            if op not in self._counts or self._counts[op][0] != shapes:
                count = on(np.ones_like)
                self._counts[op] = shapes, count if np.ptp(count) else np.asarray(count.max())
            count = self._counts[op][1]
        roundoff, gain = _roundoff(dtype)
        error = error_model.sum_error(result, squares, count, roundoff, gain)
        exact = error_model.sums_exactly(floats, squares * (terms or 1) ** 2, count, roundoff)
        # An average still has its division.
        return np.where(exact, 2 * np.abs(result) if terms else 0, error)


def _roundoff(dtype: Any) -> tuple[float, float]:
    """The type's unit roundoff, and the gain to simulate it with."""
    info = ml_dtypes.finfo(dtype.as_numpy_dtype)
    return float(info.eps) / 2, _GAIN if info.bits > 16 else _GAIN_16_BIT


class _Noise:
    def __init__(self, seed: int, sign: int) -> None:
        self._random, self._sign = np.random.default_rng(seed), sign

    def _draw(self, shape: tuple[int, ...]) -> Array:
        """Between 0.5 and 1 in size, so that no draw is too small to show."""
        uniform = self._random.random(shape, np.float32) - np.float32(0.5)
        return np.asarray(self._sign * (uniform + np.copysign(np.float32(0.5), uniform)))

    def add(self, value: Array, error: Array, dtype: Any) -> Tensor:
        roundoff, gain = _roundoff(dtype)
        info = ml_dtypes.finfo(dtype.as_numpy_dtype)
        # Near zero a type's steps stop shrinking, or the value is flushed to zero altogether.
        least = float(info.smallest_subnormal if dtype == tf.float16 else info.tiny)
        size = gain * roundoff * error + np.where(error > 0, np.minimum(np.abs(value), least), 0)
        draw = self._draw(value.shape)
        if dtype.is_complex:
            draw = draw + 1j * self._draw(value.shape)
        return to_tensor(np.asarray(value + np.where(np.isfinite(size), size, 0) * draw))


def _typical_size(tensor: Tensor) -> float:
    flat = to_array(tensor).reshape(-1)
    sample = np.abs(flat[:: flat.size // 509 + 1])
    sample = np.sort(sample[np.isfinite(sample)])
    return float(sample[sample.size // 2]) if sample.size else 0.0
