"""Measures a whole tensor's error against its float64 value, in bounded memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.arrays import Array, dot, widen
from lockstep.compare.precision import Scale, chunks, precision
from lockstep.judge import limits

Unit = Callable[[slice, Array], Array]
"""Given a range of the flat tensor and its values there: the size to measure each error in."""


@dataclass(frozen=True)
class Residual:
    """Of the values that are finite on both sides."""

    count: int
    rms: float
    largest: float
    """Both in the unit that was given."""
    index: int
    """Where the largest is."""
    relative: float
    """The size of the whole error, over the size of the whole result."""
    slope: float
    """How much of the result the error holds: 0.01 for a result that is 1% too large."""
    signal: float
    """The RMS of the result itself, in the unit."""
    bias: float
    """The slope, with each value weighed in its own unit, so that small values count too."""

    @property
    def is_a_scaling(self) -> bool:
        """Whether most of the error is one factor that all the values share."""
        return abs(self.bias) * self.signal > limits.SCALING_SHARE * self.rms


def components(values: Array) -> Array:
    """Flat, with each complex number as two reals, so that a small part is judged on its own."""
    flat = np.ascontiguousarray(values).reshape(-1)
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def errors(actual: Array, base: Array, part: slice) -> tuple[Array, Array]:
    """The errors in a range of two flat tensors, and the base's values. Not finite counts as 0."""
    return _errors(widen(actual[part]), widen(base[part]))


def _errors(b: Array, y: Array) -> tuple[Array, Array]:
    if (finite := np.isfinite(b) & np.isfinite(y)).all():
        return b - y, y
    y = np.where(finite, y, 0)
    return np.where(finite, b, 0) - y, y


def measure(actual: Array, base: Array, unit: Unit) -> Residual:
    return measure_each([actual], base, unit)[0]


def measure_each(results: Sequence[Array], base: Array, unit: Unit) -> list[Residual]:
    """In one pass, as the units cost as much as the errors."""
    results, base = [*map(components, results)], components(base)
    sums, largest = np.zeros((len(results), 6)), [(0.0, 0)] * len(results)
    size = max(_largest_finite(base), 1e-300)
    is_extreme = not 1e-60 < size < 1e60  # Squares of huge or tiny values must not overflow.
    with np.errstate(all="ignore"):
        for part in chunks(base.size):
            wide, last = widen(base[part]), None
            for number, actual in enumerate(results):
                e, y = _errors(widen(actual[part]), wide)
                if y is not last:
                    units = unit(part, y)
                    signal, scaled = y / units, y / size if is_extreme else y
                    powers = dot(signal, signal), dot(scaled, scaled)
                    last = y
                z, e = e / units, e / size if is_extreme else e
                sums[number] += (
                    dot(z, z),
                    powers[0],
                    dot(e, e),
                    dot(e, scaled),
                    powers[1],
                    dot(z, signal),
                )
                np.abs(z, out=z)
                if z[at := int(z.argmax())] > largest[number][0]:
                    largest[number] = float(z[at]), part.start + at
    return [
        _residual(own, max(base.size, 1), *peak) for own, peak in zip(sums, largest, strict=True)
    ]


def _residual(sums: Array, count: int, largest: float, index: int) -> Residual:
    power = float(sums[4])
    relative = math.sqrt(sums[2] / power) if power else math.inf if sums[2] else 0.0
    rms, signal_rms = (math.sqrt(total / count) for total in sums[:2])
    slope = float(sums[3] / power) if power else 0.0
    bias = float(sums[5] / sums[1]) if sums[1] else 0.0
    return Residual(count, rms, largest, index, relative, slope, signal_rms, bias)


def _largest_finite(flat: Array) -> float:
    if (
        flat.dtype == np.float64
        and flat.size
        and np.isfinite(ends := [flat.max(), -flat.min()]).all()
    ):
        return float(max(ends))
    parts = (np.abs(widen(flat[part])) for part in chunks(flat.size))
    return max((float(v[np.isfinite(v)].max(initial=0)) for v in parts), default=0.0)


def own_size(exact: Array, dtype: np.dtype) -> Unit:
    """Each value's size, plus that of the values that it belongs with."""
    scale, own = Scale(components(exact)), precision(dtype)

    def unit(_: slice, y: Array) -> Array:
        size = np.abs(y)
        size += scale.of(size)
        size += own.floor / own.eps
        return np.asarray(size)

    return unit


def relative_error(actual: Array, base: Array) -> float:
    """The size of the whole error, over the size of the whole result."""
    return measure(actual, base, lambda *_: np.ones(1)).relative


def sampled(flat: Array) -> Array:
    return flat[:: flat.size // limits.SAMPLED + 1]


class Deviation:
    """The standard deviation of each value's rounding error, from a few simulated runs.

    A few runs can be lucky on any one value, so none counts as far surer than its neighbours.
    """

    def __init__(self, exact: Array, simulated: Array, dtype: np.dtype) -> None:
        self._simulated, self._limits = components(simulated), precision(dtype)
        self._size, y = own_size(exact, dtype), sampled(components(exact))
        with np.errstate(all="ignore"):
            y = np.where(np.isfinite(y), y, 0)
            shares = sampled(self._simulated) / self._size(slice(None), y)
        shares = shares[shares > 0]
        self.typical_share = float(np.median(shares)) if shares.size else 0.0
        """Of a value's size, for the values that can round at all."""

    def __call__(self, part: slice, y: Array) -> Array:
        own = self._simulated[part]
        least = limits.LEAST_SHARE * self.typical_share * self._size(part, y)
        smoothed = np.clip(least, own, limits.MOST_RAISED * own)
        return np.asarray(
            np.maximum(smoothed, rounding_deviation(y, self._limits.eps)) + self._limits.floor
        )


def rounding_deviation(values: Array, eps: float) -> Array:
    """The standard deviation of one rounding to the nearest value of a type."""
    power_of_two = (np.asarray(values, np.float64).view(np.int64) & 2047 << 52).view(np.float64)
    return np.asarray(power_of_two * (2 * eps / math.sqrt(48)))


def special_values_differ(a: Array, b: Array) -> Array:
    """A flat mask of where NaN or an infinity is on one side only."""
    a, b = a.reshape(-1), b.reshape(-1)
    mask = np.empty(a.size, bool)
    for part in chunks(a.size):
        x, y = (components(widen(side[part])).reshape(mask[part].size, -1) for side in (a, b))
        same = (x == y) | (np.isnan(x) & np.isnan(y)) | (np.isfinite(x) & np.isfinite(y))
        mask[part] = ~same.all(1)
    return mask


def moved_back(actual: Array, exact: Array, lost: Array) -> Array:
    """Each value, nearer to the exact one by as much as it may have lost."""
    with np.errstate(all="ignore"):
        error = np.nan_to_num(widen(actual) - exact)
        return np.asarray(widen(actual) - np.clip(error, -lost, lost)).astype(actual.dtype)
