"""Compares two tensors, value by value, in bounded memory."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lockstep.arrays import Array, dtype_name, is_inexact, same_bits, type_of, widen
from lockstep.compare.precision import Scale, chunks, precision, ulps_between
from lockstep.compare.tolerance import Tolerance
from lockstep.compare.verdict import Difference, Finding

WORST_SHOWN = 4

Bound = Callable[[slice, Array, Array], Array]
"""Given a range of the flat tensor and both sides' values there, widened: which values agree."""


@dataclass
class _Tally:
    differing: int = 0
    misplaced: int = 0
    max_abs: float = 0.0
    max_rel: float = 0.0
    worst: list[tuple[float, int]] = field(default_factory=list)
    wrong_bits: dict[int, bytes] = field(default_factory=dict)

    def add(self, start: int, bad: Array, error: Array) -> None:
        where = np.flatnonzero(bad)
        self.differing += where.size
        if where.size:
            self.wrong_bits[start] = np.packbits(bad).tobytes()
        if len(self.worst) == WORST_SHOWN:
            where = where[error[where] > -self.worst[-1][0]]
        top = where[np.argsort(-error[where], kind="stable")[:WORST_SHOWN]]
        self.worst += [(-float(error[i]), start + int(i)) for i in top]
        self.worst = sorted(self.worst)[:WORST_SHOWN]


def check_type(path: str, expected: Array, actual: Array) -> Finding | None:
    """A finding if shape or dtype differ. Nothing is broadcast, and nothing is cast."""
    wrong = [
        what
        for what, same in (
            ("shape", expected.shape == actual.shape),
            ("dtype", dtype_name(expected.dtype) == dtype_name(actual.dtype)),
        )
        if not same
    ]
    if not wrong:
        return None
    problem = f"has the wrong {' and '.join(wrong)}: {type_of(actual)}"
    return Finding(path, type_of(expected), agrees=False, problem=problem, wrong_type=wrong[0])


def tight_bound(expected: Array) -> Bound:
    """A few units in the last place of each value itself, or of each part of a complex one."""
    limits = precision(expected.dtype)

    def bound(part: slice, a: Array, b: Array) -> Array:
        if a.dtype.kind == "c":
            return np.asarray(bound(part, a.real, b.real) & bound(part, a.imag, b.imag))
        return np.asarray(np.abs(a - b) <= limits.tight * np.abs(a) + limits.floor)

    return bound


def agrees_tightly(expected: Array, actual: Array) -> bool:
    """What `compare_values` says with the `tight_bound`. It stops at the first difference."""
    if not is_inexact(expected.dtype):
        return bool(np.all(expected == actual))
    bound, sides = tight_bound(expected), (expected.reshape(-1), actual.reshape(-1))
    with np.errstate(all="ignore"):
        for part in chunks(expected.size):
            if not same_bits(sides[0][part], sides[1][part]):
                a, b = (widen(side[part]) for side in sides)
                if not (fits := bound(part, a, b) & np.isfinite(a) & np.isfinite(b)).all():
                    if not _same_special(a[~fits], b[~fits]).all():
                        return False
    return True


def has_misplaced(expected: Array, actual: Array) -> bool:
    """Whether NaN or an infinity is on one side only."""
    sides = expected.reshape(-1), actual.reshape(-1)
    for part in chunks(expected.size if is_inexact(expected.dtype) else 0):
        a, b = (side[part] for side in sides)
        if not (finite := np.isfinite(a) & np.isfinite(b)).all():
            if not _same_special(widen(a[~finite]), widen(b[~finite])).all():
                return True
    return False


def zero_signs_differ(a: Array, b: Array) -> Array:
    if a.dtype.kind == "c":
        return np.asarray(zero_signs_differ(a.real, b.real) | zero_signs_differ(a.imag, b.imag))
    differ = np.asarray(np.signbit(a) != np.signbit(b))
    return np.asarray(differ & (a == 0) & (b == 0)) if differ.any() else differ


def stated_bound(expected: Array, tolerance: Tolerance) -> Bound:
    """The user's limits. Of `rtol` and `atol`, one that is left out keeps its default."""
    limits = precision(expected.dtype)
    rtol = limits.rtol if tolerance.rtol is None else tolerance.rtol
    scale = functools.cache(lambda: Scale(expected))
    only_ulps = tolerance.bounds_values and tolerance.rtol is None and tolerance.atol is None

    def bound(part: slice, a: Array, b: Array) -> Array:
        size, error = np.abs(a), np.abs(a - b)
        if only_ulps:
            ok = error == 0
        elif tolerance.atol is None:
            ok = error <= rtol * size + limits.rtol * scale().of(size) + limits.floor
        else:
            ok = error <= rtol * size + tolerance.atol
        if tolerance.max_ulps is not None:
            ulps = ulps_between(a.astype(expected.dtype), b.astype(expected.dtype))
            ok |= ulps <= tolerance.max_ulps
        return np.asarray(ok)

    return bound


def compare_values(
    path: str, expected: Array, actual: Array, tolerance: Tolerance, bound: Bound | None
) -> Finding:
    """Compares tensors of one type. Values agree if they are equal, or if `bound` says so."""
    tally, inexact = _Tally(), is_inexact(expected.dtype)
    flat_expected, flat_actual = expected.reshape(-1), actual.reshape(-1)
    # Old tests pass a negative atol to see the failure message, and rely on it always failing.
    impossible = tolerance.atol is not None and tolerance.atol < 0
    with np.errstate(all="ignore"):
        for part in chunks(expected.size):
            a, b = flat_expected[part], flat_actual[part]
            same = np.asarray(a == b)
            signs = zero_signs_differ(a, b) if inexact and tolerance.signed_zeros else np.False_
            if same.all() and not impossible and not signs.any():
                continue
            if bound is not None and inexact:
                bad, error = _float_error(part, widen(a), widen(b), bound, tally)
                bad |= signs
            else:
                bad, error = ~same, _exact_error(a, b, tally)
                bad = bad & ~bound(part, a, b) if bound else bad
            tally.add(part.start, bad | impossible, error)
    permitted = (tolerance.mismatch_fraction or 0) * expected.size
    return Finding(
        path,
        type_of(expected),
        agrees=tally.differing <= permitted and not tally.misplaced and not impossible,
        tolerance=tolerance,
        total=expected.size,
        differing=tally.differing,
        misplaced=tally.misplaced,
        worst=tuple(
            Difference(index_of(i, expected.shape), flat_expected[i], flat_actual[i])
            for _, i in tally.worst
        ),
        max_abs=tally.max_abs,
        max_rel=tally.max_rel,
        inexact=inexact,
        wrong_bits=tally.wrong_bits,
    )


def index_of(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(flat, shape))


def _exact_error(a: Array, b: Array, tally: _Tally) -> Array:
    if a.dtype.kind not in "iu":
        return np.ones(a.size)
    # Subtracting as uint64 is exact even where the values are too large for a float64.
    error = (np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)).astype(float)
    _note_largest(error, np.abs(widen(a)), tally)
    return np.asarray(error)


def _note_largest(error: Array, size: Array, tally: _Tally) -> None:
    tally.max_abs = max(tally.max_abs, float(error.max()))
    tally.max_rel = max(tally.max_rel, float(np.where(error == 0, 0, error / size).max()))


def _same_special(a: Array, b: Array) -> Array:
    if a.dtype.kind == "c":
        return np.asarray(_same_special(a.real, b.real) & _same_special(a.imag, b.imag))
    return np.asarray((a == b) | (np.isnan(a) & np.isnan(b)))


def _float_error(part: slice, a: Array, b: Array, bound: Bound, tally: _Tally) -> tuple[Array, ...]:
    finite = np.isfinite(a) & np.isfinite(b)
    misplaced = ~finite & ~_same_special(a, b)
    tally.misplaced += int(misplaced.sum())
    error = np.where(finite, np.abs(a - b), 0)
    _note_largest(error, np.abs(a), tally)
    bad = misplaced | ((error > 0) & ~bound(part, a, b))
    return bad, np.where(misplaced, np.inf, error)


def compare_top_k(path: str, expected: Array, actual: Array, tolerance: Tolerance) -> Finding:
    """Compares which indices hold the k largest values of each row, in any order.

    Ties in the reference may be broken either way. A tie that only the backend has counts against
    it, or a row of zeros would agree with everything.
    """
    whole = compare_values(path, expected, actual, tolerance, lambda _, a, b: np.ones(a.size, bool))
    width = expected.shape[-1]
    k = min(tolerance.top_k or 1, width)
    rows_expected, rows_actual = expected.reshape(-1, width), actual.reshape(-1, width)
    rows = len(rows_expected)
    differing, worst = 0, list(whole.worst)
    step = max(1, (1 << 18) // width)
    for start in range(0, rows, step):
        a, b = (
            np.nan_to_num(widen(side[start : start + step]).real, nan=-np.inf)
            for side in (rows_expected, rows_actual)
        )
        in_a, in_b = (x >= np.partition(x, -k, axis=1)[:, -k, None] for x in (a, b))
        must = a > np.partition(a, -k, axis=1)[:, -k, None]
        bad = np.flatnonzero(((in_b & ~in_a) | (must & ~in_b)).any(axis=1))
        differing += bad.size
        for row in bad[: max(0, WORST_SHOWN - len(worst))]:
            tops = (np.argsort(-x[row], kind="stable")[:k].tolist() for x in (a, b))
            worst.append(Difference(index_of(start + row, expected.shape[:-1]), *tops))
    return dataclasses.replace(
        whole,
        agrees=whole.agrees and differing <= (tolerance.mismatch_fraction or 0) * rows,
        total=rows,
        differing=differing,
        unit=f"rows' top {k}",
        worst=tuple(worst),
        wrong_bits=None,
        vacuous=f"top_k={tolerance.top_k} takes all of {path}" if k == width else "",
    )
