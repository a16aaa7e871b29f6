"""The values that a quantised tensor can hold."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np

from lockstep.arrays import Array, DType

DEVIATIONS = 6
"""A product whose input is quantised on each call is off by up to this many standard deviations."""


@dataclass(frozen=True, eq=False)
class Grid:
    """A whole number `n` within `limits` stands for the real number `(n - zero) * step`."""

    step: Array
    zero: Array
    """Both are float32, and broadcast to the tensor."""
    limits: tuple[float, float]

    @classmethod
    def of(cls, step: Array, zero: Array | None, dtype: DType) -> Grid:
        ends, zero = ml_dtypes.iinfo(dtype), np.zeros(()) if zero is None else zero
        limits = float(ends.min), float(ends.max)
        return cls(np.asarray(step, np.float32), zero.astype(np.float32), limits)

    def whole(self, real: Array) -> Array:
        """The nearest whole numbers, as floats. Float32 cannot hold all those of 32 bits."""
        kind = np.float32 if self.limits[1] < 2**24 else np.float64
        with np.errstate(all="ignore"):
            steps = np.rint(np.divide(real, self.step, dtype=kind)) + self.zero
        return np.asarray(np.clip(steps, *self.limits))

    def real(self, whole: Array) -> Array:
        return np.asarray((whole.astype(np.float32) - self.zero) * self.step)

    def rounded(self, real: Array) -> Array:
        return self.real(self.whole(real)).astype(real.dtype, copy=False)

    def clipped(self, real: Array) -> Array:
        return np.asarray(np.clip(real, *(self.real(np.array(end)) for end in self.limits)))

    def is_like(self, other: Grid) -> bool:
        sides = (self.step, other.step), (self.zero, other.zero), (self.limits, other.limits)
        return all(np.array_equal(*pair) for pair in sides)


def spread(value: Array, shape: tuple[int, ...], axis: int, block: int = 0) -> Array:
    """Makes a scale or a zero point broadcast, if it is for an axis or for blocks along one."""
    if block:
        return value.take(np.arange(shape[axis]) // block, axis)
    return value.reshape(() if value.size == 1 else (-1, *[1] * (~axis % len(shape))))


def unpacked(stored: Array, bits: int) -> Array:
    """The numbers of `bits` bits in each byte of the last axis, lowest first."""
    parts = stored[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return np.asarray(parts.reshape(*stored.shape[:-1], -1))


def rounded_to_8_bits(x: Array, axes: tuple[int, ...] | None) -> Array:
    """As a kernel quantises its input on each call, with one range for all of these axes."""
    low, high = x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)
    step = np.where(high > low, (high - low) / 255, 1).astype(np.float32)
    return Grid(step, np.rint(-low / step).astype(np.float32), (0, 255)).rounded(x)


def rounded_to_float16(x: Array) -> Array:
    """A float32 array's values as float16 holds them, several times faster than two casts.

    Adding and subtracting 1.5 * 2**13 times a value's power of two drops its last 13 bits.
    """
    powers = np.clip(x.view(np.uint32) & np.uint32(0x7F800000), 0x38800000, 0x47000000)
    shift = (powers + np.uint32(0x06C00000)).view(np.float32)
    found = np.asarray(x + shift)
    found -= shift
    np.copysign(found, x, out=found)
    if not max(found.max(initial=0), -found.min(initial=0)) <= 65504:
        found[np.abs(found) > 65504] *= np.inf
    return found
