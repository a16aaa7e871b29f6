"""Adds simulated rounding errors to float64 values."""

import functools
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from lockstep.arrays import Array, DType
from lockstep.compare.precision import chunks
from lockstep.judge import limits
from lockstep.judge.quirks import Quirk
from lockstep.judge.residuals import components, rounding_deviation


@dataclass(frozen=True)
class Kernels:
    """The kernels that a simulation stands for."""

    poorest: bool = False
    """The poorest honest ones, and not good ones."""
    fused: bool = False
    """A product may be added before it is rounded."""
    quirks: tuple[Quirk, ...] = ()
    runs: int = 0
    """How many runs to simulate good ones in, if not the usual number."""


def roundoff_of(dtype: DType) -> tuple[float, float]:
    """The type's unit roundoff, and the gain to simulate it with."""
    info = ml_dtypes.finfo(dtype)
    return float(info.eps) / 2, limits.GAIN if info.bits > 16 else limits.GAIN_16_BIT


def _draws(random: np.random.Generator, size: int, worst: bool) -> Array:
    """No draw is too small to show, and no two cancel exactly. Each is about 1 in size."""
    uniform = random.random(size, np.float32) - np.float32(0.5)
    return np.asarray(np.copysign(np.float32(0.5), uniform) + (uniform if worst else 2 * uniform))


_KEPT_DRAWS, _MANY_VALUES = 1 << 20, 1 << 15


@functools.cache
def _kept_draws(worst: bool, sign: int) -> Array:
    return sign * _draws(np.random.default_rng(0), _KEPT_DRAWS, worst)


class Noise:
    """The rounding errors of one simulated run.

    The poorest kernels' runs come in pairs with opposite errors, to try both sides of a corner.
    """

    def __init__(self, run: int, kernels: Kernels) -> None:
        self.kernels, self.worst = kernels, kernels.poorest
        seed, is_opposite = divmod(run, 2) if self.worst else (run, 0)
        self._random, self._sign = np.random.default_rng(seed), -1 if is_opposite else 1

    def _draw(self, size: int, of_many: bool) -> Array:
        """A large tensor takes runs of earlier draws, from random places, which is far quicker."""
        if not of_many:
            return self._sign * _draws(self._random, size, self.worst)
        start = self._random.integers(_KEPT_DRAWS - size)
        return _kept_draws(self.worst, self._sign)[start : start + size]

    def round(self, value: Array, dtype: DType) -> Array:
        return self.add(value, np.abs(value) if self.worst else np.zeros(()), dtype)

    def add(
        self, value: Array, error: Array, dtype: DType, exact_if_representable: bool = False
    ) -> Array:
        """`error` is in units of the type's roundoff.

        A good kernel makes that error in float32 at the least, and then rounds to the type.
        """
        (roundoff, gain), info = roundoff_of(dtype), ml_dtypes.finfo(dtype)
        # Near zero a type's steps stop shrinking, or the value is flushed to zero altogether.
        least = float(info.smallest_subnormal if dtype == np.float16 else info.tiny)
        error = np.asarray(error)
        if dtype.kind == "c" and error.dtype.kind != "c":
            error = error * (1 + 1j)
        bounds = components(np.broadcast_to(error, value.shape)) if error.any() else None
        noisy, given = aligned_like(value), components(value)
        flat = components(noisy)
        for part in chunks(flat.size):
            x, bound = given[part], 0.0 if bounds is None else bounds[part]
            if self.worst:
                size = gain * roundoff * bound + np.minimum(np.abs(x), least) * (bound > 0)
            else:
                size = rounding_deviation(x, 2 * roundoff)
                if bounds is not None:
                    more = min(roundoff, 2.0**-24) * bound
                    # `hypot` is slow, and only float64's own squares can leave its range.
                    size = np.hypot(more, size) if info.bits == 64 else np.sqrt(more**2 + size**2)
                np.maximum(size, np.minimum(np.abs(x), least / 3), out=size)
                # Noise below one step of float64 would be lost, and the "exact" run rounds too.
                size = size * gain if info.bits == 64 else size
            if exact_if_representable and dtype.kind != "c" and _may_be_narrower(x):
                size[x.astype(dtype) == x] = 0
            if not np.isfinite(size.max()):
                size[~np.isfinite(size)] = 0
            size *= self._draw(x.size, flat.size >= _MANY_VALUES)
            np.add(x, size, out=flat[part])
        return noisy


def _may_be_narrower(x: Array) -> bool:
    """Whether any value lacks the digits that float64 has beyond float32's."""
    return not (x.view(np.int64) & (1 << 29) - 1).all()


def aligned_like(value: Array) -> Array:
    """Frameworks use memory that is aligned to 64 bytes without copying it again."""
    block = np.empty(value.nbytes + 64, np.uint8)
    start = -block.ctypes.data % 64
    return block[start : start + value.nbytes].view(value.dtype).reshape(value.shape)
