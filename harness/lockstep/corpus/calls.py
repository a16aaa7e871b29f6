"""Turns a case of the corpus into a model and its input values."""

import functools
import math
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from lockstep.arrays import Array, dtype_named, frozen
from lockstep.corpus.ops import FIXED_TYPES, Case, CorpusOp
from lockstep.ir.models import Model
from lockstep.sources import opening

RANGE = (-4, 4)

# Each input runs through these at its own pace, so that every pair of them meets.
_CROSSED = {
    "special": [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 2.0, 1e-9, 50.0, -50.0],
    "huge": [1e10, -1e10, 1e30, -1e30, 3e38, 1e-30, 2.0],
    "nonfinite": [math.nan, math.inf, -math.inf, 0.0, 1.0, -2.0],
}
_SINGLE = {"one_nan": math.nan, "one_inf": math.inf}


def inputs_of(case: Case) -> tuple[Array, ...]:
    op = case.op
    random = np.random.default_rng(zlib.crc32(f"{op.name} {case.shape}".encode()))
    values = []
    for position, (name, shape) in enumerate(op.input_shapes(case.shape).items()):
        dtype = dtype_named(FIXED_TYPES.get(name, case.dtype))
        flat = draw(random, op.ranges.get(name, RANGE), math.prod(shape), dtype)
        if case.edge and name not in FIXED_TYPES:
            flat = _with_edges(flat, case.edge, position)
        values.append(frozen(flat.reshape(shape)))
    return tuple(values)


def draw(random: np.random.Generator, rule: object, size: int, dtype: np.dtype) -> Array:
    if rule == "permutation":
        return random.permutation(size).astype(dtype)
    if rule == "sorted":
        return np.sort(draw(random, (0, 4), size, dtype))
    assert isinstance(rule, list | tuple)
    low, high = rule
    if dtype.kind == "b":
        return random.random(size) < 0.5
    if dtype.kind in "iu":
        low = max(math.ceil(low), np.iinfo(dtype).min)
        return random.integers(low, math.floor(high), size, endpoint=True).astype(dtype)
    real, imaginary = random.uniform(low, high, [2, size])
    return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)


def _with_edges(flat: Array, edge: str, position: int) -> Array:
    if edge == "ties":
        return np.round(flat / 2) + 0  # Without -0.0, which some backends sort apart from 0.0.
    if edge in _SINGLE:
        return np.where(
            np.arange(flat.size) == flat.size // 3 - flat.size * position, _SINGLE[edge], flat
        )
    if edge == "limits":
        info = np.iinfo(flat.dtype)
        pool = np.array(
            [info.min, info.max, 0, 1, max(-1, info.min), info.max // 2 + 1], flat.dtype
        )
    else:
        pool = np.array(_CROSSED[edge], flat.dtype)
    return np.asarray(pool[np.arange(flat.size) // len(pool) ** position % len(pool)])


FUNCTION = "call"


def grad(function: Callable[..., Any], *inputs: Any) -> list[Any]:
    """The gradient of `sum(function(*inputs) ** 2)` for each input."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        loss = tf.reduce_sum(tf.square(function(*inputs)))
    return [tf.convert_to_tensor(gradient) for gradient in tape.gradient(loss, inputs)]


@functools.lru_cache(maxsize=4)
def model_of(op: CorpusOp) -> Model:
    def build() -> Any:
        # The text is this package's own, from ops.toml.
        code = compile(f"lambda {', '.join(op.inputs)}: {op.call}", f"<{op.name}>", "eval")
        module = tf.Module()
        function = eval(code, {"tf": tf, "grad": grad})
        setattr(module, FUNCTION, tf.function(function, autograph=False))
        return module

    return opening.build(op.name, build)
