"""Draws the values of a program's inputs, and says whether a result is fit to go on with."""

import math
from random import Random
from typing import Any

import numpy as np

from lockstep.arrays import Array, dtype_named, frozen, is_inexact, widen
from lockstep.corpus.calls import RANGE, draw
from lockstep.fuzz.catalogue import Shape

LARGEST = 1e4
"""Results stay finite and below this, so that later ops do not overflow, even in float16."""


def new_values(random: Random, shape: Shape, dtype: str, rule: Any = None) -> Array:
    """`rule` is an input's range in the corpus, if it has one."""
    numbers, kind = np.random.default_rng(random.getrandbits(64)), dtype_named(dtype)
    size, style = math.prod(shape), random.random()
    if isinstance(rule, str) or dtype == "bool":
        return frozen(draw(numbers, rule or RANGE, size, kind).reshape(shape))
    if not is_inexact(kind) and style > 0.7:
        # Values with the top bit set show where a sign is extended, or is not.
        limits = np.iinfo(kind)
        low, high = rule or (limits.min, limits.max)
        low, high = max(math.ceil(low), limits.min), min(math.floor(high), limits.max)
        return frozen(numbers.integers(low, high, shape, kind, endpoint=True))
    low, high = rule or RANGE
    if high - low > 2 * (RANGE[1] - RANGE[0]) and random.random() < 0.8:
        low, high = max(low, RANGE[0]), min(high, RANGE[1])
    if is_inexact(kind):
        low, high = max(low, -LARGEST), min(high, LARGEST)
    values = draw(numbers, (low, high), size, kind)
    special = [n for n in (0, 1, 1, -1, 2, 0.5) if low <= n <= high and (n >= 0 or dtype[0] != "u")]
    if style < 0.1 and special:  # Compilers simplify a product with ones, or a sum with zeros.
        values = np.full(size, random.choice(special)).astype(kind)
    elif style < 0.25 and is_inexact(kind):  # Halves give ties, zeros, and exact results.
        halves = np.round(widen(values) * 2) / 2 + 0
        values = np.where((halves.real >= low) & (halves.real <= high), halves, values).astype(kind)
    return frozen(values.reshape(shape))


def is_within(array: Array, rule: Any) -> bool:
    if rule is None or not array.size:
        return True
    if rule == "permutation":
        return bool(np.array_equal(np.sort(array, axis=None), np.arange(array.size)))
    real = widen(array).real
    return not isinstance(rule, str) and bool(rule[0] <= real.min() and real.max() <= rule[1])


def is_usable(array: Array, may_be_empty: bool, most_values: int, largest: float) -> bool:
    """TensorFlow seldom documents what an op does with NaN or an infinity, so none is kept."""
    if array.size > most_values or array.ndim > 6 or array.dtype == object:
        return False
    if not array.size:
        return may_be_empty
    return not is_inexact(array.dtype) or bool(np.abs(widen(array)).max() < largest)
