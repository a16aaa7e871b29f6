"""The kernels that slide a window over an image: convolutions and pools.

Their attributes have ONNX's names, and channels come before rows. Each takes one place of
the window at a time, or a few rows, so it needs little more memory than its result.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array, is_real_float

Attrs = Mapping[str, Any]
Pads = list[tuple[int, int]]

_GATHERED = 1 << 18
"""How many of an image's values a convolution copies for one matrix product. They fit a cache."""


class _Window:
    def __init__(self, attrs: Attrs, shape: Sequence[int], sizes: Sequence[int]) -> None:
        """`shape` is the window's, and `sizes` are the image's."""
        if len(shape) != len(sizes):
            raise ValueError(f"Its window has {len(shape)} axes, and its image has {len(sizes)}.")
        self._attrs, self._shape, self._sizes, ones = attrs, shape, sizes, [1] * len(shape)
        self.strides = self._attrs.get("strides", ones)
        self._dilations = self._attrs.get("dilations", ones)
        if min(*self.strides, *self._dilations) < 1 or len(self.strides) != len(shape):
            raise ValueError(
                f"Its strides are {self.strides}, and its dilations {self._dilations}."
            )
        self.spans = [(n - 1) * d + 1 for n, d in zip(shape, self._dilations, strict=True)]
        self.is_same = self._attrs.get("auto_pad", "").startswith("SAME")

    def stated_pads(self) -> Pads:
        rank = len(self._shape)
        pads = self._attrs.get("pads", [0] * 2 * rank)
        return list(zip(pads[:rank], pads[rank:], strict=True))

    def split(self, total: int) -> tuple[int, int]:
        before = total // 2 if self._attrs["auto_pad"] == "SAME_UPPER" else total - total // 2
        return before, total - before

    @functools.cached_property
    def pads(self) -> Pads:
        if not self.is_same:
            return self.stated_pads()
        axes = zip(self._sizes, self.strides, self.spans, strict=True)
        return [self.split(max((-(-n // s) - 1) * s + span - n, 0)) for n, s, span in axes]

    @functools.cached_property
    def counts(self) -> list[int]:
        """How many windows there are along each axis. None starts in the padding at the end."""
        found = []
        for n, pads, s, span in zip(self._sizes, self.pads, self.strides, self.spans, strict=True):
            room = n + sum(pads) - span
            if self._attrs.get("ceil_mode") and self._attrs["auto_pad"] == "NOTSET":
                found.append(min(-(-room // s), (n + pads[0] - 1) // s) + 1)
            else:
                found.append(room // s + 1)
        if min(found) < 1:
            raise ValueError(f"Its window {self.spans} is larger than its image {self._sizes}.")
        return found

    def places(self, counts: Sequence[int]) -> Iterator[tuple[tuple[Any, ...], tuple[Any, ...]]]:
        """Each place in the window, and the part of the padded image that it meets."""
        for place in itertools.product(*map(range, self._shape)):
            axes = zip(place, self._dilations, self.strides, counts, strict=True)
            parts = (slice(at * d, at * d + (n - 1) * s + 1, s) for at, d, s, n in axes)
            yield (..., *place), (..., *parts)

    def all_places(self, padded: Array) -> Array:
        """A view whose axes are the images, the channels, the window's, and then the result's."""
        outer, inner = padded.strides[:2], np.array(padded.strides[2:])
        shape = *padded.shape[:2], *self._shape, *self.counts
        strides = *outer, *inner * self._dilations, *inner * self.strides
        return np.lib.stride_tricks.as_strided(padded, shape, strides, writeable=False)

    def padded(self, x: Array, fill: Any, beyond: Any) -> Array:
        """With `ceil_mode` a window may reach past the padding, where it finds `beyond`."""
        outer = [(0, 0)] * (x.ndim - len(self._shape))
        if any(map(any, self.pads)):  # NumPy refuses a negative one.
            x = np.pad(x, [*outer, *self.pads], constant_values=fill)
        if self._attrs.get("ceil_mode"):
            x = np.pad(x, [*outer, *((0, s) for s in self.strides)], constant_values=beyond)
        return x

    def views(self, x: Array, fill: Any, beyond: Any) -> Iterator[Array]:
        padded = self.padded(x, fill, beyond)
        return (padded[part] for _, part in self.places(self.counts))


def _with_bias(result: Array, bias: Array | None) -> Array:
    return result if bias is None else result + bias.reshape(-1, *[1] * (result.ndim - 2))


def _product(weights: Array, x: Array) -> Any:
    """A depthwise convolution has one term, for which a matrix product is slow."""
    if weights.shape[-1] != x.shape[-2]:
        raise ValueError(f"Its weights take {weights.shape[-1]} channels, not {x.shape[-2]}.")
    return weights * x if x.shape[-2] == 1 else np.ascontiguousarray(weights) @ x


def convolve(attrs: Attrs, x: Array, weights: Array, bias: Array | None = None) -> Array:
    window, groups = _Window(attrs, weights.shape[2:], x.shape[2:]), attrs["group"]
    padded, grouped = window.padded(x, 0, 0), weights.reshape(groups, -1, *weights.shape[1:])
    if weights.shape[1] * groups != x.shape[1]:
        raise ValueError(
            f"Its weights take {weights.shape[1] * groups} channels, not {x.shape[1]}."
        )
    total = np.zeros((len(x), *grouped.shape[:2], *window.counts), x.dtype)
    if grouped.shape[1:3] == (1, 1):  # A depthwise convolution needs no matrix product.
        by_channel = weights.reshape(groups, *[1] * len(window.counts), *weights.shape[2:])
        for place, part in window.places(window.counts):
            total[:, :, 0] += by_channel[place] * padded[part]
    elif total.size:
        _convolve_by_rows(window.all_places(padded), grouped, total)
    return _with_bias(total.reshape(len(x), len(weights), *window.counts), bias)


def _convolve_by_rows(places: Array, grouped: Array, total: Array) -> None:
    """Each product takes all the places of the window, for some images or some rows of one."""
    matrix = grouped.reshape(*grouped.shape[:2], -1)
    rows = total.shape[3]
    count = max(_GATHERED * len(total) * rows // max(places.size, 1), 1)
    images, before = max(count // rows, 1), (slice(None),) * (grouped.ndim - 2)
    for image, row in itertools.product(range(0, len(total), images), range(0, rows, count)):
        batch, part = slice(image, image + images), slice(row, row + count)
        result = total[batch, :, :, part]
        shape = *result.shape[:2], matrix.shape[2], math.prod(result.shape[3:])
        result[...] = (matrix @ places[batch, *before, part].reshape(shape)).reshape(result.shape)


def convolve_integers(attrs: Attrs, x: Array, weights: Array, *zeros: Array | None) -> Array:
    """Float64 holds these sums exactly."""
    x_zero, own_zero = (np.zeros(()) if zero is None else zero for zero in (*zeros, None, None)[:2])
    centred = weights.astype(float) - own_zero.reshape(-1, *[1] * (weights.ndim - 1))
    return convolve(attrs, x.astype(float) - x_zero, centred).astype(np.int64)


def convolve_transposed(attrs: Attrs, x: Array, weights: Array, bias: Array | None = None) -> Array:
    sizes = x.shape[2:]
    window, groups = _Window(attrs, weights.shape[2:], sizes), attrs["group"]
    more = attrs.get("output_padding", [0] * len(sizes))
    axes = zip(sizes, window.strides, window.spans, more, strict=True)
    full = [(n - 1) * stride + span + extra for n, stride, span, extra in axes]
    total = np.zeros((len(x), groups * weights.shape[1], *full), x.dtype)
    grouped = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
    flat = x.reshape(len(x), groups, x.shape[1] // groups, math.prod(sizes))
    for place, part in window.places(sizes):
        total[part] += _product(grouped[place], flat).reshape(*total.shape[:2], *sizes)
    pads = window.stated_pads()
    if "output_shape" in attrs or window.is_same:
        wanted = attrs.get("output_shape", np.multiply(sizes, window.strides))[-len(sizes) :]
        gaps = np.subtract(full, wanted)
        pads = [window.split(gap) if gap >= 0 else (0, gap) for gap in gaps]
    total = np.pad(total, [(0, 0), (0, 0), *((0, max(-after, 0)) for _, after in pads)])
    kept: Any = (slice(before, n - after) for n, (before, after) in zip(full, pads, strict=True))
    return _with_bias(total[..., *kept], bias)


def max_pool(attrs: Attrs, x: Array, gives_places: bool = False) -> Any:
    """Its second result is where the first of each window's largest values is in all of `x`."""
    least = -np.inf if is_real_float(x.dtype) else np.iinfo(x.dtype).min
    window = _Window(attrs, attrs["kernel_shape"], x.shape[2:])
    largest = functools.reduce(np.maximum, window.views(x, least, least))
    if not gives_places:
        return largest
    places, found = np.arange(x.size).reshape(x.shape), np.full(largest.shape, -1)
    if attrs.get("storage_order"):
        places = np.arange(x.size).reshape(*x.shape[:2], *x.shape[:1:-1])
        places = places.transpose(0, 1, *range(x.ndim - 1, 1, -1))
    for values, at in zip(window.views(x, least, least), window.views(places, -1, -1), strict=True):
        found = np.where((found < 0) & (values == largest), at, found)
    return largest, found


def average_pool(attrs: Attrs, x: Array) -> Any:
    window = _Window(attrs, attrs["kernel_shape"], x.shape[2:])
    counts = sum(window.views(np.ones(x.shape[2:]), attrs["count_include_pad"], 0))
    return sum(window.views(x.astype(float), 0, 0)) / counts
