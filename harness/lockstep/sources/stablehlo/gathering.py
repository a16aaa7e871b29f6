"""The NumPy kernels of the ops that move values by index: gather, scatter and sort."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array
from lockstep.sources.stablehlo.instructions import Instruction
from lockstep.sources.stablehlo.reducing import Body, combine_at

_FAR = 1 << 62


def _along(count: int, axis: int, rank: int) -> Array:
    return np.arange(count).reshape(-1, *[1] * (rank - axis - 1))


def _starts(
    indices: Array,
    vector_axis: int,
    window_axes: Sequence[int],
    indexed: Sequence[int],
    batched: Sequence[tuple[int, int]],
) -> dict[int, Array]:
    """Where each window starts, by the operand's axis. They broadcast to the shape of the windows.

    `batched` pairs an axis of the operand with the axis of `indices` that runs along with it.
    """
    has_vectors = vector_axis < indices.ndim
    vectors = np.moveaxis(indices, vector_axis, 0) if has_vectors else indices[None]
    vectors = np.minimum(vectors, _FAR) if vectors.dtype == np.uint64 else vectors
    starts = dict(zip(indexed, vectors.astype(np.int64), strict=True))
    shape = vectors.shape[1:]
    for axis, own in batched:
        own -= own > vector_axis
        starts[axis] = _along(shape[own], own, len(shape))
    return {
        axis: np.expand_dims(np.broadcast_to(start, shape), tuple(window_axes))
        for axis, start in starts.items()
    }


def _places(
    rank: int,
    starts: dict[int, Array],
    shape: Sequence[int],
    window_axes: Sequence[int],
    dropped: Sequence[int],
) -> list[Array]:
    """For each axis of the operand, the index on it of every value in the windows."""
    kept = (axis for axis in range(rank) if axis not in dropped)
    offsets = {a: _along(shape[w], w, len(shape)) for a, w in zip(kept, window_axes, strict=True)}
    return [
        np.broadcast_to(starts.get(axis, 0) + offsets.get(axis, 0), shape) for axis in range(rank)
    ]


def gather(own: Instruction, x: Array, indices: Array) -> Array:
    attrs = own.attrs
    window_axes, sizes = attrs["offset_dims"], attrs["slice_sizes"]
    batched = [
        *zip(attrs["operand_batching_dims"], attrs["start_indices_batching_dims"], strict=True)
    ]
    dropped = attrs["collapsed_slice_dims"] + attrs["operand_batching_dims"]
    vector_axis = attrs["index_vector_dim"]
    starts = _starts(indices, vector_axis, window_axes, attrs["start_index_map"], batched)
    starts = {axis: np.clip(s, 0, x.shape[axis] - sizes[axis]) for axis, s in starts.items()}
    shape = [size for axis, size in enumerate(indices.shape) if axis != vector_axis]
    widths = (size for axis, size in enumerate(sizes) if axis not in dropped)
    for axis, size in zip(window_axes, widths, strict=True):
        shape.insert(axis, size)
    places = _places(x.ndim, starts, shape, window_axes, dropped)
    return np.broadcast_to(x[tuple(places)], shape)


def _targets(own: Instruction, *operands: Array) -> tuple[Array, ...]:
    """For each update: its flat index, whether it is in `x`, and whether its whole window is."""
    attrs, count = own.attrs, len(own.results)
    x, indices, updates = operands[0], operands[count], operands[count + 1]
    window_axes, indexed = attrs["update_window_dims"], attrs["scattered_dims_to_operand_dims"]
    batched = [
        *zip(attrs["input_batching_dims"], attrs["scatter_indices_batching_dims"], strict=True)
    ]
    dropped = attrs["inserted_window_dims"] + attrs["input_batching_dims"]
    starts = _starts(indices, attrs["index_vector_dim"], window_axes, indexed, batched)
    flat, is_inside = np.zeros(updates.shape, np.int64), np.ones(updates.shape, bool)
    places = _places(x.ndim, starts, updates.shape, window_axes, dropped)
    for place, size in zip(places, x.shape, strict=True):
        flat, is_inside = flat * size + place, is_inside & (place >= 0) & (place < size)
    is_whole = np.broadcast_to(is_inside.all(tuple(window_axes), keepdims=True), updates.shape)
    return np.asarray(flat), is_inside, is_whole


def scatter_places(own: Instruction, *operands: Array) -> tuple[Array, list[Array]]:
    """The flat index of each update, and its value for each result.

    As in XLA and JAX, a window that is partly outside is left out whole. The specification leaves
    out only the part.
    """
    flat, _, is_whole = _targets(own, *operands)
    count = len(own.results)
    return flat[is_whole], [updates[is_whole] for updates in operands[count + 1 : 2 * count + 1]]


def cuts_a_window(own: Instruction, *operands: Array) -> bool:
    _, is_inside, is_whole = _targets(own, *operands)
    return bool((is_inside != is_whole).any())


def scatter(own: Instruction, body: Body, *operands: Array) -> list[Array]:
    results = [x.flatten() for x in operands[: len(own.results)]]
    combine_at(own, body, results, *scatter_places(own, *operands))
    return [result.reshape(operands[0].shape) for result in results]


def sort(own: Instruction, comes_first: Body, *operands: Array) -> list[Any]:
    """Batcher's odd-even merge sort, which runs the comparator on many pairs at once. Stable."""
    axis = own.attrs.get("dimension", -1)
    rows = [np.moveaxis(x, axis, -1) for x in operands]
    count = rows[0].shape[-1]
    order = np.array(np.broadcast_to(np.arange(count), rows[0].shape))
    for run in (2**power for power in range(max(count - 1, 0).bit_length())):
        for gap in (run >> power for power in range(run.bit_length())):
            low, first = np.arange(count - gap), gap % run
            low = low[((low - first) % (2 * gap) < gap) & (low >= first)]
            low = low[low // (2 * run) == (low + gap) // (2 * run)]
            a, b = order[..., low], order[..., low + gap]
            # Of two equal values the earlier one comes first, so one comparison settles it.
            early, late = np.minimum(a, b), np.maximum(a, b)
            pairs = [np.take_along_axis(row, side, -1) for row in rows for side in (late, early)]
            (swaps,) = comes_first(pairs)
            order[..., low] = np.where(swaps, late, early)
            order[..., low + gap] = np.where(swaps, early, late)
    return [np.moveaxis(np.take_along_axis(row, order, -1), -1, axis) for row in rows]
