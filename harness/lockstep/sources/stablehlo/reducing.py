"""The NumPy kernels of the ops that combine many values into one: reductions and windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lockstep.arrays import Array, dtype_named, is_inexact
from lockstep.sources.stablehlo.instructions import Instruction

Body = Callable[[Sequence[Array]], list[Array]]
"""A region, as a function of whole arrays."""

UFUNCS: dict[str, np.ufunc] = {
    "add": np.add,
    "and": np.bitwise_and,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply": np.multiply,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}

REPLACE = "replace"


def combiner(own: Instruction) -> str:
    """The key in `UFUNCS` of the one op that the last region applies, `REPLACE` if it returns its
    second argument, or nothing."""
    region = own.regions[-1]
    if len(region.arguments) == 2 and len(region.instructions) == 1:
        (only,) = region.instructions
        name = only.type.removeprefix("stablehlo.")
        is_plain = set(only.operands) == set(region.arguments) and region.results == only.results
        return name if is_plain and name in UFUNCS else ""
    return REPLACE if region.results == region.arguments[1:] else ""


def as_summed(own: Instruction, *inputs: Array) -> list[Array]:
    """The inputs in the type that their products are added in, which may be wider than theirs."""
    result = dtype_named(own.results[0].spec.dtype)
    if is_inexact(result):
        floats = (x.dtype for x in inputs if is_inexact(x.dtype))
        result = np.result_type(np.float32 if result.itemsize < 4 else result, *floats)
    return [x.astype(result, copy=False) for x in inputs]


def padded(
    x: Array, value: Any, low: Sequence[int], high: Sequence[int], between: Sequence[int]
) -> Array:
    """A negative amount cuts values off."""
    if not any((*low, *high, *between)):
        return x
    sizes, inside, kept = [], [], []
    for size, before, after, gap in zip(x.shape, low, high, between, strict=True):
        length = size + max(size - 1, 0) * gap
        start = max(before, 0)
        sizes.append(start + length + max(after, 0))
        inside.append(slice(start, start + length, gap + 1))
        kept.append(slice(max(-before, 0), max(sizes[-1] + min(after, 0), 0)))
    result = np.full(sizes, value, x.dtype)
    result[tuple(inside)] = x
    return result[tuple(kept)]


def _fold(own: Instruction, body: Body, rows: Sequence[Array], starts: Sequence[Array]) -> Any:
    """Reduces the last axis, in pairs as NumPy's own sum does."""
    if ufunc := UFUNCS.get(combiner(own)):
        row = np.ascontiguousarray(as_summed(own, rows[0])[0])
        start = starts[0].astype(row.dtype)
        if not row.shape[-1]:
            return np.broadcast_to(start, row.shape[:-1])
        return ufunc(start, ufunc.reduce(row, -1, row.dtype))
    rows = [
        np.concatenate([np.broadcast_to(start, (*row.shape[:-1], 1)).astype(row.dtype), row], -1)
        for row, start in zip(rows, starts, strict=True)
    ]
    while (count := rows[0].shape[-1]) > 1:
        pairs = body([row[..., side : count - count % 2 : 2] for side in (0, 1) for row in rows])
        rest = (row[..., count - count % 2 :] for row in rows)
        rows = [
            np.concatenate([a, b.astype(a.dtype)], -1) for a, b in zip(pairs, rest, strict=True)
        ]
    return [row[..., 0] for row in rows]


def _as_rows(x: Array, axes: Sequence[int]) -> Array:
    moved = np.moveaxis(x, axes, range(x.ndim - len(axes), x.ndim))
    kept = x.ndim - len(axes)
    return moved.reshape(*moved.shape[:kept], math.prod(moved.shape[kept:]))


def reduce(own: Instruction, body: Body, *operands: Array) -> Any:
    count, axes = len(own.results), sorted(own.attrs["dimensions"])
    return _fold(own, body, [_as_rows(x, axes) for x in operands[:count]], operands[count:])


def _windows(
    x: Array,
    fill: Any,
    sizes: Sequence[int],
    strides: Sequence[int] | None,
    padding: Sequence[Sequence[int]] | None,
    spread: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
) -> Array:
    """A view with one window at each place. The window's axes come after the places'.

    The arguments are for the last axes of `x`. `spread` dilates `x`, and `dilations` the window.
    """
    ones, others = [1] * len(sizes), [0] * (x.ndim - len(sizes))
    edges = [
        [*others, *(pair[side] for pair in padding or [(0, 0)] * len(sizes))] for side in (0, 1)
    ]
    x = padded(x, fill, edges[0], edges[1], [*others, *(n - 1 for n in spread or ones)])
    spans = [max((n - 1) * d + 1, 0) for n, d in zip(sizes, dilations or ones, strict=True)]
    room = [n - span + 1 for n, span in zip(x.shape[len(others) :], spans, strict=True)]
    steps: Any = [slice(None, None, step) for step in (*(strides or ones), *(dilations or ones))]
    if min(room, default=1) <= 0 or not x.size:
        shape = [*x.shape[: len(others)], *(max(n, 0) for n in room), *spans]
        return np.full(shape, fill, x.dtype)[(..., *steps)]
    axes: Any = tuple(range(len(others), x.ndim))
    return np.asarray(sliding_window_view(x, spans, axes)[(..., *steps)])


def reduce_window(own: Instruction, body: Body, *operands: Array) -> Any:
    count, attrs = len(own.results), own.attrs
    sizes, starts = attrs["window_dimensions"], operands[count:]
    keys = "window_strides", "padding", "base_dilations", "window_dilations"
    views = [
        _windows(x, start, sizes, *map(attrs.get, keys))
        for x, start in zip(operands, starts, strict=False)
    ]
    ufunc, rank = UFUNCS.get(combiner(own)), len(sizes)
    if not ufunc:
        return _fold(own, body, [_as_rows(v, range(rank, 2 * rank)) for v in views], starts)
    (x,), start = as_summed(own, operands[0]), starts[0]
    if x.size and ufunc(start, start) == start and (running := _running_axis(own, x)):
        axis, step = running
        order = (slice(None),) * axis + (slice(None, None, step),)
        return ufunc(start, ufunc.accumulate(x[order], axis, x.dtype)[order])
    if math.prod(sizes) > math.prod(views[0].shape[:rank]):
        return _fold(own, body, [_as_rows(views[0], range(rank, 2 * rank))], starts)
    parts = (views[0][(..., *at)].astype(x.dtype) for at in np.ndindex(*sizes))
    return functools.reduce(ufunc, parts, start.astype(x.dtype))


def _running_axis(own: Instruction, x: Array) -> tuple[int, int] | None:
    """The axis and the direction, if this is how JAX writes `cumsum`: a window as long as the axis.

    Adding each window apart would take the square of the time.
    """
    keys = "window_strides", "base_dilations", "window_dilations"
    if any(n != 1 for key in keys for n in own.attrs.get(key, ())):
        return None
    for axis, size in enumerate(x.shape):
        for step, pair in ((1, [size - 1, 0]), (-1, [0, size - 1])):
            window = [size if other == axis else 1 for other in range(x.ndim)]
            padding = [pair if other == axis else [0, 0] for other in range(x.ndim)]
            if (own.attrs["window_dimensions"], own.attrs.get("padding")) == (window, padding):
                return axis, step
    return None


def select_and_scatter(
    own: Instruction, keeps: Body, body: Body, x: Array, source: Array, start: Array
) -> Array:
    sizes = own.attrs.get("window_dimensions") or [1] * x.ndim
    geometry = sizes, own.attrs.get("window_strides"), own.attrs.get("padding")
    values = _windows(x, 0, *geometry)
    places = _windows(np.arange(x.size).reshape(x.shape), -1, *geometry)
    best, chosen = np.zeros(source.shape, x.dtype), np.full(source.shape, -1)
    for at in np.ndindex(*sizes):
        value, place = values[(..., *at)], places[(..., *at)]
        is_better = (place >= 0) & ((chosen < 0) | ~keeps([best, value])[0])
        best, chosen = np.where(is_better, value, best), np.where(is_better, place, chosen)
    result = np.full(x.size, start, source.dtype)
    combine_at(own, body, [result], chosen[chosen >= 0], [source[chosen >= 0]])
    return result.reshape(x.shape)


def combine_at(
    own: Instruction, body: Body, flats: Sequence[Array], places: Array, updates: Sequence[Array]
) -> None:
    """Combines each update with the value at its place, in order."""
    if ufunc := UFUNCS.get(name := combiner(own)):
        ufunc.at(flats[0], places, updates[0].astype(flats[0].dtype))
    elif name == REPLACE:
        flats[0][places] = updates[0]
    else:
        # The first update of every place goes in one run of the body, then the second, and so on.
        order = np.argsort(places, kind="stable")
        turns = np.arange(len(order)) - np.searchsorted(places[order], places[order])
        for own_turn in np.split(order[np.argsort(turns)], np.bincount(turns).cumsum()[:-1]):
            at = places[own_turn]
            found = body([*(flat[at] for flat in flats), *(x[own_turn] for x in updates)])
            for flat, values in zip(flats, found, strict=True):
                flat[at] = values


def convolution(own: Instruction, x: Array, kernel: Array) -> Array:
    attrs, (x, kernel) = own.attrs, as_summed(own, x, kernel)

    def axes(side: str, first: str, second: str) -> list[int]:
        pair = [attrs[f"{side}_{name}_dimension"] for name in (first, second)]
        return [*pair, *attrs[f"{side}_spatial_dimensions"]]

    x = x.transpose(axes("input", "batch", "feature"))
    kernel = kernel.transpose(axes("kernel", "input_feature", "output_feature"))
    reversed_axes = [2 + n for n, flips in enumerate(attrs.get("window_reversal", ())) if flips]
    kernel, sizes = np.flip(kernel, tuple(reversed_axes)), kernel.shape[2:]
    by_batch, by_feature = attrs["batch_group_count"], attrs["feature_group_count"]
    groups, depth = by_batch * by_feature, len(kernel)
    batch, width = len(x) // by_batch, kernel.shape[1] // groups
    x = x.reshape(by_batch, batch, by_feature, depth, *x.shape[2:]).swapaxes(1, 2)
    x = x.reshape(groups, batch, depth, *x.shape[4:])
    kernel = kernel.reshape(depth, groups, width, *sizes).swapaxes(0, 1)
    keys = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
    view = _windows(x, 0, sizes, *map(attrs.get, keys))
    places = view.shape[3 : 3 + len(sizes)]
    result = np.zeros((groups, batch, *places, width), x.dtype)
    # The gradient of a filter has a window as large as the image, at a few places.
    if math.prod(sizes) <= math.prod(places):
        for at in np.ndindex(*sizes):
            rows = np.moveaxis(view[(..., *at)], 2, -1)
            rows = rows.reshape(groups, batch * math.prod(places), depth)
            result += (rows @ np.ascontiguousarray(kernel[(..., *at)])).reshape(result.shape)
    else:
        terms = depth * math.prod(sizes)
        columns = np.moveaxis(kernel, 2, -1).reshape(groups, terms, width)
        for at in np.ndindex(*places):
            rows = view[(*[slice(None)] * 3, *at)].reshape(groups, batch, terms)
            result[(*[slice(None)] * 2, *at)] = rows @ columns
    result = np.moveaxis(result, (0, -1), (1, 2)).reshape(batch, groups * width, *places)
    return result.transpose(np.argsort(axes("output", "batch", "feature")))
