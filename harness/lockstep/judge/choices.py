"""Checks the answer of an op that has several right ones, even with no rounding at all."""

from collections.abc import Sequence

import numpy as np

from lockstep.arrays import Array, widen
from lockstep.compare.precision import precision
from lockstep.ir import rules
from lockstep.ir.rules import Rule


def decomposition_error(rule: Rule, matrix: Array, parts: Sequence[Array], ordered: Array) -> float:
    """How far these parts are from being a decomposition of the matrix, relative to its size.

    `ordered` are the right singular values or eigenvalues. Any right set of vectors gives about 0.
    """

    def adjoint(m: Array) -> Array:
        return np.conj(np.swapaxes(m, -1, -2))

    a, (first, *bases) = widen(matrix), map(widen, parts)
    count = min(a.shape[-2:])
    if rule is rules.QR:
        (r,), bases = bases, [first]
        gaps = [first @ r - a, np.tril(r, -1)]
    else:
        gaps = [(first - ordered)[..., None]]
        if bases:
            lower = np.tril(a) + adjoint(np.tril(a, -1))  # eigh reads only this triangle.
            left, right = (basis[..., :count] for basis in (bases[0], bases[-1]))
            gaps.append(
                (left * first[..., None, :]) @ adjoint(right) - (a if rule is rules.SVD else lower)
            )
    size = np.maximum(np.linalg.norm(a, axis=(-2, -1), keepdims=True), 1e-300)
    gaps = [gap / size for gap in gaps] + [adjoint(q) @ q - np.eye(q.shape[-1]) for q in bases]
    return float(np.nan_to_num(np.max([np.abs(gap).max(initial=0) for gap in gaps]), nan=np.inf))


def moves_between_equals(
    pooled: Array, first: Array, second: Array, pooled_axes: Sequence[int] | None = None
) -> bool:
    """Whether two gradients of a max pool differ only in which of some equal inputs got them.

    That is so if, within each image and channel, each input value gets the same total in both.
    """
    axes = range(1, pooled.ndim - 1) if pooled_axes is None else pooled_axes
    shape = [1 if axis in axes else size for axis, size in enumerate(pooled.shape)]
    planes = np.arange(np.prod(shape)).reshape(shape)
    ranks = np.unique(widen(pooled), return_inverse=True)[1].reshape(pooled.shape)
    groups = np.unique(planes * pooled.size + ranks, return_inverse=True)[1].reshape(-1)
    a, b = (widen(side).reshape(-1) for side in (first, second))
    allowed = 2 * precision(first.dtype).eps * np.bincount(groups, np.abs(a) + np.abs(b))
    return bool((np.abs(np.bincount(groups, a - b)) <= allowed).all())


def holds_same_items(first: Sequence[Array], second: Sequence[Array], axis: int) -> bool:
    """Whether two results of a sort hold the same items along its axis, in any order.

    An item is one value of each of the sort's results.
    """

    def in_one_order(results: Sequence[Array]) -> list[Array]:
        rows = [np.ascontiguousarray(np.moveaxis(x, axis, -1)) for x in results]
        bits = [row.view(np.uint8).reshape(*row.shape, -1) for row in rows]
        order = np.lexsort([byte for own in bits for byte in np.moveaxis(own, -1, 0)])
        return [np.take_along_axis(own, order[..., None], -2) for own in bits]

    return all(map(np.array_equal, in_one_order(first), in_one_order(second)))
