"""Decides whether an answer that differs is one of several right ones.

That is so for a discrete answer that rounding could have tipped, which is a tie, and for the signs
and order that a matrix decomposition leaves open.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.arrays import Array, widen
from lockstep.compare.precision import precision

_COMPARISONS = {"Greater", "GreaterEqual", "Less", "LessEqual", "Equal", "NotEqual"}
STEPS: dict[str, Callable[[Array], Array]] = {
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Round": np.rint,
    "Rint": np.rint,
    "RoundAway": lambda x: np.trunc(x + np.copysign(0.5, x)),
    "Sign": np.sign,
    "Cast": np.trunc,
}
DIRECT = frozenset({*_COMPARISONS, *STEPS, "ArgMax", "ArgMin", "TopKV2"})
"""The ops whose answers `margins` can check."""

QUOTIENTS = {"FloorDiv": "Floor", "TruncateDiv": "Cast"}
"""On floats, each is a division and then this op of `DIRECT`."""

DECOMPOSITIONS = frozenset({"Svd", "Qr", "SelfAdjointEigV2"})


@dataclass(frozen=True)
class Margins:
    """For each answer: how far its inputs are from giving it, and how far rounding moves them."""

    needed: Array
    allowed: Array

    @property
    def tied(self) -> Array:
        """Inputs that cannot round have one right answer, even where they are equal."""
        return np.asarray((self.needed <= self.allowed) & (self.allowed > 0))


def margins(
    op: str, answers: Array, inputs: Sequence[Array], allowances: Sequence[Array]
) -> Margins:
    """`answers` has the shape of the op's result. `inputs` are the op's, in float64."""
    x, room = inputs[0], allowances[0]
    with np.errstate(all="ignore"):
        if op in _COMPARISONS:
            needed, allowed = np.abs(x - inputs[1]), room + allowances[1]
        elif op in STEPS:
            needed, allowed = _distance_to_step(STEPS[op], widen(answers), x, room), room
        elif op == "TopKV2":
            needed, allowed = _ranking_margins(answers, x, room)
        else:
            x, room = (np.moveaxis(v, int(inputs[1]), -1) for v in (x, room))
            found = _ranking_margins(answers[..., None], x if op == "ArgMax" else -x, room)
            needed, allowed = (v[..., 0] for v in found)
    return Margins(*np.broadcast_arrays(np.nan_to_num(needed, nan=np.inf, posinf=np.inf), allowed))


def _distance_to_step(
    step: Callable[[Array], Array], answers: Array, x: Array, room: Array
) -> Array:
    """How far `x` is from the nearest input for which a rounding function gives this answer."""
    edges = [answers + offset for offset in (-1, -0.5, 0, 0.5, 1)] + [np.zeros_like(answers)]
    reaching = (
        np.where(
            (step(e + 0.25) == answers) | (step(e - 0.25) == answers) | (step(e) == answers),
            np.abs(e - x),
            np.inf,
        )
        for e in edges
    )
    nearest = np.minimum.reduce(list(reaching))
    # Beyond 2**52 the edges are no longer exact, but the ends of the allowance still tell.
    within = (
        (step(x - room) <= answers) & (answers <= step(x + room)) & (answers == np.rint(answers))
    )
    return np.where(
        within, np.minimum(nearest, room), np.maximum(nearest, np.nextafter(room, np.inf))
    )


def _ranking_margins(indices: Array, x: Array, room: Array) -> tuple[Array, Array]:
    """Each index must name a value that is as large as every one that no earlier index named."""
    width, k = x.shape[-1], indices.shape[-1]
    named = np.clip(indices, 0, width - 1).astype(np.int64)
    rank = np.full(x.shape, k)
    np.put_along_axis(rank, named[..., ::-1], np.arange(k)[::-1], -1)
    valid = (named == indices) & (np.take_along_axis(rank, named, -1) == np.arange(k))
    # In order of rank, the hardest rival of a place is the best of all that come after it.
    order = np.argsort(rank, -1, kind="stable")
    x_ranked, room_ranked = (np.take_along_axis(v, order, -1) for v in (x, room))
    least = np.concatenate([x_ranked - room_ranked, np.full((*x.shape[:-1], 1), -np.inf)], -1)
    rival_least = np.maximum.accumulate(least[..., ::-1], -1)[..., ::-1][..., 1 : k + 1]
    rival = np.maximum.accumulate(x_ranked[..., ::-1], -1)[..., ::-1][..., :k]
    own, own_room = x_ranked[..., :k], room_ranked[..., :k]
    needed = np.where(valid.all(-1, keepdims=True), rival - own, np.inf)
    return needed, own_room + np.maximum(rival - np.maximum(rival_least, own), 0)


def decomposition_error(op: str, matrix: Array, parts: Sequence[Array], ordered: Array) -> float:
    """How far these parts are from being a decomposition of the matrix, relative to its size.

    `ordered` are the right singular values or eigenvalues. Any right set of vectors gives about 0.
    """

    def adjoint(m: Array) -> Array:
        return np.conj(np.swapaxes(m, -1, -2))

    a, (first, *bases) = widen(matrix), map(widen, parts)
    count = min(a.shape[-2:])
    if op == "Qr":
        (r,), bases = bases, [first]
        gaps = [first @ r - a, np.tril(r, -1)]
    else:
        gaps = [(first - ordered)[..., None]]
        if bases:
            lower = np.tril(a) + adjoint(np.tril(a, -1))  # eigh reads only this triangle.
            left, right = (basis[..., :count] for basis in (bases[0], bases[-1]))
            gaps.append(
                (left * first[..., None, :]) @ adjoint(right) - (a if op == "Svd" else lower)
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
