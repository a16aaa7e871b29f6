"""Says why a layer is wrong, where a measurement shows that."""

import enum
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lockstep.arrays import Array, dot
from lockstep.layers.matching import layouts
from lockstep.layers.network import Range, Weight
from lockstep.layers.reference_values import ReferenceValue


class Kind(enum.StrEnum):
    """No honest quantisation has the first two."""

    WEIGHTS = "weights that differ from the model's"
    MISSING_OP = "a missing op"
    CLIPPING = "clipping"
    OUTLIERS = "a range wasted on outliers"
    ROUNDING = "rounding, which later layers magnify"
    RUNTIME = "the runtime"
    OVERFLOW = "an overflow"
    UNDERFLOW = "an underflow"


class Cause(NamedTuple):
    kind: Kind
    details: str
    is_far_off: bool = False
    """A matrix and its layer's result are both off by `_FAR` times the matrix's rounding."""

    @property
    def text(self) -> str:
        far = ", which is far more than rounding" * self.is_far_off
        return self.details if self.kind is Kind.RUNTIME else f"{self.kind}: {self.details}{far}"


_FAR = 4.0
"""Methods that tune the rounding, or move scales between layers, stay below this."""

_LARGEST_HALF, _LEAST_HALF = (1e4, 65504), 2e-7
"""Converters clip a weight at one of the first two, and raise a tiny one to just below the last."""

_SAMPLED, _FOR_LAYOUT = 1 << 18, 1 << 11
"""How many weights are compared: to measure a difference, and to choose a layout first."""


def range_causes(tensor: Range, right: Array, error: Array) -> list[Cause]:
    """`right` is the reference's value of a quantised tensor, and `error` the layer's own."""
    finite = np.isfinite(right) & np.isfinite(error)
    right, total = right[finite].astype(float), float(np.sum(error[finite].astype(float) ** 2))
    if not tensor.step or not total:
        return []
    held, span = f"{tensor.low:.3g} to {tensor.high:.3g}", tensor.high - tensor.low
    clipping = right - np.clip(right, tensor.low, tensor.high)
    if dot(clipping, clipping) > total / 4 and (share := np.mean(np.abs(clipping) > tensor.step)):
        outside = f"{_percent(share)} of the values are outside it"
        reach = f"They run from {right.min():.3g} to {right.max():.3g}"
        return [Cause(Kind.CLIPPING, f"the file's range is {held}, and {outside}. {reach}")]
    rounding = right - tensor.rounded(right)
    if dot(rounding, rounding) < total / 16:
        return []
    steps = f"the file's range is {held}, in steps of {tensor.step:.3g}"
    if span > 4 * (max(right.max(), 0) - min(right.min(), 0)):
        reach = f"the values only run from {right.min():.3g} to {right.max():.3g}"
        return [Cause(Kind.OUTLIERS, f"{steps}, but {reach}")]
    if (share := np.mean(np.abs(right[right != 0]) < 2 * tensor.step)) > 0.1:
        small = f"{_percent(share)} of the values that are not zero are within two steps of it"
        return [Cause(Kind.OUTLIERS, f"{steps}, and {small}")]
    return [Cause(Kind.ROUNDING, steps)]


def clipped_weights(weights: Sequence[Weight], references: Sequence[ReferenceValue]) -> list[Cause]:
    """Converters move a weight into float16's range, often without a word."""
    for weight in (own for own in weights if own.value.size):
        held = float(np.abs(weight.value).max())
        alike = (own for own in references if own.array.size == weight.value.size)
        reaches = {own.name: float(np.abs(own.array).max()) for own in alike}
        if not reaches or any(most <= 1.01 * held <= 2 * most for most in reaches.values()):
            continue  # It is one of the model's own.
        name, most = max(reaches.items(), key=lambda item: item[1])
        if held in _LARGEST_HALF and most > held:
            return [
                Cause(
                    Kind.OVERFLOW, f"the weights {name} reach {most:.1e}, and float16 ends at 65504"
                )
            ]
        name, least = min(reaches.items(), key=lambda item: item[1])
        if held < _LEAST_HALF and 0 < least < _LEAST_HALF:
            return [
                Cause(Kind.UNDERFLOW, f"{name} is {least:.1e}, and float16 has made it {held:.1e}")
            ]
    return []


def weight_causes(
    weights: Sequence[Weight], references: Sequence[ReferenceValue], relative_error: float
) -> list[Cause]:
    """`references` are the weights that the reference uses in this layer.

    A difference counts only if it is of a size to explain the layer's `relative_error`. A converter
    may have rewritten the weights in a way that is not tried here.
    """
    causes, scales = [], [r.array.reshape(-1) for r in references if r.array.squeeze().ndim <= 1]
    vectors = sum(r.op in ("input", "weight") and r.array.squeeze().ndim == 1 for r in references)
    for weight in (weight for weight in weights if weight.value.size > 1):
        is_folded_bias = weight.value.squeeze().ndim == 1 and vectors > 1
        alike = [r for r in references if r.array.size == weight.value.size]
        fits = [(_difference(weight.value, r.array, scales), r.name) for r in alike]
        if not fits or is_folded_bias:
            continue
        difference, name = min(fits)
        size = _size(weight.value) or 1.0
        rounding = _size(weight.step) / size / 12**0.5
        most = 10 * relative_error if weight.value.squeeze().ndim > 1 else np.inf
        if not max(relative_error / 5, 1e-6) < difference < most:
            continue
        if difference > 1.5 * rounding:
            is_matrix = weight.value.squeeze().ndim > 1 and rounding > 0
            is_far = is_matrix and min(difference, relative_error) > _FAR * rounding
            is_far = bool(is_far and difference < 3 * relative_error)
            causes.append(Cause(Kind.WEIGHTS, f"{name} is off by {_percent(difference)}", is_far))
        elif difference > 0.03:
            text = f"rounding alone changes the weights {name} by {_percent(difference)}"
            causes.append(Cause(Kind.OUTLIERS, text))
    return causes


def _difference(stored: Array, original: Array, scales: Sequence[Array]) -> float:
    """The least relative difference, in any layout, with or without a scale folded in."""

    def measured(laid_out: Array, count: int) -> float:
        places = _places(stored.size, count)
        own, right = (side.flat[places].astype(float) for side in (stored, laid_out))
        return _size(own - right) / (_size(right) or 1.0)

    def ways() -> Iterator[Array]:
        for folded in _with_scales(original, scales):
            for axes in layouts(folded.shape, stored.shape):
                yield folded if axes is None else folded.transpose(axes)
            for n in range(1, folded.ndim):
                yield folded.reshape(math.prod(folded.shape[:n]), -1).T

    return measured(min(ways(), key=lambda way: measured(way, _FOR_LAYOUT)), _SAMPLED)


@functools.lru_cache(16)
def _places(size: int, count: int) -> Array | slice:
    return (
        np.sort(np.random.default_rng(0).integers(0, size, count)) if size > count else slice(None)
    )


def _with_scales(original: Array, scales: Sequence[Array]) -> Iterator[Array]:
    yield original
    for scale in scales:
        if original.ndim == 2 and scale.size == len(original):  # From a norm before it.
            yield original * scale[:, None]
        if scale.size == 1 and scale[0]:
            yield from (original * scale[0], original / scale[0])
        elif original.ndim > 1 and scale.size == original.shape[-1]:
            yield original * scale
        elif original.ndim > 2 and scale.size == np.prod(original.shape[-2:]):  # Depthwise.
            yield original * scale.reshape(original.shape[-2:])


def _size(values: Array) -> float:
    """The root mean square."""
    flat = values.reshape(-1)[:: values.size // _SAMPLED | 1].astype(float)
    return math.sqrt(dot(flat, flat) / flat.size)


def _percent(share: float | np.floating) -> str:
    return f"{100 * share:.{0 if share >= 0.1 else 2}{'f' if share >= 0.1 else 'g'}}%"
