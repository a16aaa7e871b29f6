"""Adds simulated rounding errors to float64 values."""

from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf

from lockstep.arrays import Array
from lockstep.compare.precision import chunks
from lockstep.compare.residuals import components, rounding_deviation
from lockstep.model.ops import Tensor, wide_type
from lockstep.model.runtime import to_tensor

# A simulated error is this many times the size that the error model gives, so that a few runs
# reach past the worst that real rounding does, even across a ReLU's corner or a comparison.
_GAIN, _GAIN_16_BIT = 4.0, 2.0


def roundoff_of(dtype: Any) -> tuple[float, float]:
    """The type's unit roundoff, and the gain to simulate it with."""
    info = ml_dtypes.finfo(dtype.as_numpy_dtype)
    return float(info.eps) / 2, _GAIN if info.bits > 16 else _GAIN_16_BIT


class Noise:
    """The rounding errors of one simulated run: a good kernel's, or the `worst` honest one's."""

    def __init__(self, seed: int, sign: int, worst: bool, regroups: bool = False) -> None:
        """With `regroups`, a chain of additions may be done in another order."""
        self.regroups = regroups
        self._random, self._sign, self.worst = np.random.default_rng(seed), sign, worst

    def _draw(self, size: int) -> Array:
        """No draw is too small to show, and no two cancel exactly. Each is about 1 in size."""
        uniform = self._random.random(size, np.float32) - np.float32(0.5)
        half = np.copysign(np.float32(0.5), uniform)
        return np.asarray(self._sign * (half + (uniform if self.worst else 2 * uniform)))

    def round(self, value: Array, dtype: Any) -> Tensor:
        return self.add(value, np.abs(value) if self.worst else np.zeros(()), dtype)

    def add(
        self, value: Array, error: Array, dtype: Any, exact_if_representable: bool = False
    ) -> Tensor:
        """`error` is in units of the type's roundoff.

        A good kernel makes that error in float32 at the least, and then rounds to the type.
        """
        roundoff, gain = roundoff_of(dtype)
        info = ml_dtypes.finfo(dtype.as_numpy_dtype)
        # Near zero a type's steps stop shrinking, or the value is flushed to zero altogether.
        least = float(info.smallest_subnormal if dtype == tf.float16 else info.tiny)
        error = np.broadcast_to(error, value.shape)
        if dtype.is_complex and error.dtype.kind != "c":
            error = error * (1 + 1j)
        noisy = _aligned_copy(value)
        flat, bounds = components(noisy), components(error) if error.any() else None
        for part in chunks(flat.size):
            x, bound = flat[part], 0.0 if bounds is None else bounds[part]
            if self.worst:
                size = gain * roundoff * bound + np.where(
                    bound > 0, np.minimum(np.abs(x), least), 0
                )
            else:
                size = rounding_deviation(x, 2 * roundoff)
                if bounds is not None:
                    size = np.hypot(min(roundoff, 2.0**-24) * bound, size)
                size = np.maximum(size, np.minimum(np.abs(x), least / 3))
                # Noise below one step of float64 would be lost, and the "exact" run rounds too.
                size = size * gain if wide_type(dtype) == dtype else size
            if exact_if_representable and not dtype.is_complex:
                size = np.where(x.astype(dtype.as_numpy_dtype) == x, 0, size)
            x += np.where(np.isfinite(size), size, 0) * self._draw(x.size)
        return to_tensor(noisy)


def _aligned_copy(value: Array) -> Array:
    """TensorFlow uses memory that is aligned to 64 bytes without copying it again."""
    block = np.empty(value.nbytes + 64, np.uint8)
    start = -block.ctypes.data % 64
    copy = block[start : start + value.nbytes].view(value.dtype).reshape(value.shape)
    copy[...] = value
    return copy
