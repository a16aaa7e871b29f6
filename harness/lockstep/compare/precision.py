"""What each float type can resolve, and the size that each value is measured against."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from lockstep.arrays import Array, widen

CHUNK = 1 << 15
"""Values handled at a time, so that comparing a huge output needs little memory of its own.
Chunks that fit the CPU's cache are also twice as fast as ones of 2 MB."""


@dataclass(frozen=True)
class Precision:
    eps: float
    tight: float
    """A relative difference this small agrees without asking the referee. In 16 bits even one
    step is a large fault if every value takes it, so there only equal values do."""
    rtol: float
    """For a tolerance that states only one of `rtol` and `atol`."""
    floor: float
    """Differences below this are underflow: devices differ in whether they flush it to zero."""


# tight (in eps), rtol
_TABLE = {
    "bfloat16": (0, 3e-2),
    "float16": (0, 4e-3),
    "float32": (4, 2e-5),
    "float64": (4, 1e-12),
}


FLOAT16_LEAST_NORMAL = 2.0**-14

_flushes_float16 = contextvars.ContextVar("flushes_float16", default=False)


@contextlib.contextmanager
def flushing_float16() -> Iterator[None]:
    """Within it, float16's subnormals count as underflow, as those of wider types always do."""
    token = _flushes_float16.set(True)
    try:
        yield
    finally:
        _flushes_float16.reset(token)


def precision(dtype: np.dtype[Any]) -> Precision:
    if _flushes_float16.get() and dtype == np.float16:
        # An operand and the result may each be flushed.
        return replace(_precision(dtype), floor=2 * FLOAT16_LEAST_NORMAL)
    return _precision(dtype)


@functools.cache
def _precision(dtype: np.dtype[Any]) -> Precision:
    info = ml_dtypes.finfo(dtype)
    eps = float(info.eps)
    tight, rtol = _TABLE.get(info.dtype.name, (1, eps))
    # Types with a narrow range use their subnormals in earnest, and few devices flush those.
    narrow = float(info.tiny) > 1e-30
    floor = float(info.smallest_subnormal) if narrow else 4 * float(info.tiny)
    return Precision(eps, tight * eps, rtol, floor)


def chunks(size: int) -> Iterator[slice]:
    return (slice(start, min(start + CHUNK, size)) for start in range(0, size, CHUNK))


class Scale:
    """The size of the values that each value of a tensor belongs with.

    A result near zero is usually a difference of ordinary values, and carries their rounding
    error, so its tolerance must follow their size. But a -1e9 mask is no such neighbour. So the
    magnitudes are split into groups wherever a factor of 256 is empty, and a value's scale is the
    lower quartile of its own group. Zeros join the smallest group, with a scale of at most 1,
    because a tensor may hold nothing but zeros and a mask.
    """

    _GAP = 8

    def __init__(self, values: Array) -> None:
        flat, counts = values.reshape(-1), np.zeros(2048, np.int64)
        for part in chunks(flat.size):
            counts += np.bincount(self._bins(np.abs(widen(flat[part]))), minlength=counts.size)
        counts[[0, -1]] = 0  # Zeros, and values that are not finite.
        self._by_bin, used = np.zeros(counts.size), np.flatnonzero(counts)
        if used.size:
            for group in np.split(used, np.flatnonzero(np.diff(used) > self._GAP) + 1):
                running = np.cumsum(counts[group])
                quartile = group[np.searchsorted(running, running[-1] / 4)]
                self._by_bin[group] = np.ldexp(1.5, quartile - 1023)
            self._by_bin[0] = min(self._by_bin[used[0]], 1.0)

    def _bins(self, size: Array) -> Array:
        """The exponent's bits."""
        return np.asarray(np.asarray(size, np.float64).view(np.int64) >> 52)

    def of(self, size: Array) -> Array:
        """The scale for each of the tensor's own magnitudes."""
        return np.asarray(self._by_bin.take(self._bins(size), mode="wrap"))


def ulps_between(a: Array, b: Array) -> Array:
    """How many representable values apart two finite float arrays of one type are."""
    if a.dtype.kind == "c":
        return np.asarray(np.maximum(ulps_between(a.real, b.real), ulps_between(a.imag, b.imag)))
    bits = np.dtype(f"u{a.dtype.itemsize}")
    sign = np.uint64(1 << (8 * bits.itemsize - 1))
    x, y = (np.ascontiguousarray(v).view(bits).astype(np.uint64) for v in (a, b))
    same_sign = (x & sign) == (y & sign)
    x, y = x & ~sign, y & ~sign
    return np.where(same_sign, np.maximum(x, y) - np.minimum(x, y), x + y)
