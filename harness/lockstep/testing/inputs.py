"""Input generators for tests."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array, is_inexact


def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    found: np.dtype[Any] = np.dtype(getattr(dtype, "as_numpy_dtype", dtype))
    return found


def uniform(
    shape: Sequence[int], dtype: Any = np.float32, low: float = -1.0, high: float = 1.0
) -> Array:
    """From NumPy's global generator. Integers include both ends; booleans ignore the range."""
    dtype, shape = _numpy_dtype(dtype), tuple(shape)
    values: Any
    if dtype.kind == "b":
        values = np.random.randint(0, 2, shape)
    elif is_inexact(dtype):
        values = np.random.uniform(low, high, shape)
        if dtype.kind == "c":
            values = values + 1j * np.random.uniform(low, high, shape)
    else:
        limits = np.iinfo(dtype)
        ends = max(math.ceil(low), limits.min), min(math.floor(high), limits.max) + 1
        values = np.random.randint(*ends, shape, dtype)
    return np.asarray(values).astype(dtype)


def ndarange(shape: Sequence[int], dtype: Any = np.float32) -> Array:
    """0, 1, 2, ... in this shape. Booleans alternate."""
    dtype = _numpy_dtype(dtype)
    values = np.arange(math.prod(shape)).reshape(tuple(shape))
    return np.asarray(values % 2 if dtype.kind == "b" else values).astype(dtype)
