"""Decides whether one output agrees, by the user's tolerance or else by the referee."""

import dataclasses
from collections.abc import Callable

import numpy as np

from lockstep.arrays import Array, is_inexact, widen
from lockstep.compare.precision import chunks, precision
from lockstep.compare.tolerance import ANY_FINITE, Tolerance
from lockstep.compare.values import (
    Bound,
    check_type,
    compare_top_k,
    compare_values,
    stated_bound,
    tight_bound,
)
from lockstep.compare.verdict import Finding, Ruling

Inquiry = Callable[[], Ruling]
"""Asks the referee about the output."""

LEAST_SHARP = 0.05
"""A verdict that would have missed a larger relative fault than this gets a warning."""


def compare_output(
    path: str,
    expected: Array,
    actual: Array,
    tolerance: Tolerance,
    inquire: Inquiry,
    flag_constant: bool = True,
) -> Finding:
    """Compares one output, or one variable.

    `inquire` is called only if a value differs past the tight bound. With `flag_constant`, an
    agreement on nothing but zeros, or infinities, gets a warning.
    """
    finding = check_type(path, expected, actual) or _compare(
        path, expected, actual, tolerance, inquire
    )
    what = _constant_value(expected) if finding.agrees else ""
    if what == "NaN" or (what and flag_constant):
        text = f"{path} is all {what}, so a backend that computed nothing could agree"
        return dataclasses.replace(finding, vacuous=text, is_constant=what != "NaN")
    return finding


def _compare(
    path: str, expected: Array, actual: Array, tolerance: Tolerance, inquire: Inquiry
) -> Finding:
    if tolerance.top_k and expected.ndim and expected.size and is_inexact(expected.dtype):
        ranks = compare_top_k(path, expected, actual, tolerance)
        if not ranks.agrees or not tolerance.bounds_values:
            return ranks
    inexact = is_inexact(expected.dtype)
    if tolerance.bounds_values:
        bound = stated_bound(expected, tolerance) if inexact else None
        finding = compare_values(path, expected, actual, tolerance, bound)
        if not finding.agrees and finding.max_abs > 0 and inexact and not finding.misplaced:
            finding = dataclasses.replace(finding, ruling=inquire())
        elif finding.agrees and inexact:
            finding = dataclasses.replace(finding, sharpness=_stated_sharpness(expected, tolerance))
        return finding if tolerance == ANY_FINITE else _warn_if_zeros_pass(finding, expected, bound)
    bound = tight_bound(expected) if inexact else None
    finding = compare_values(path, expected, actual, tolerance, bound)
    if finding.agrees or expected.dtype.kind in "OSU":
        sharpness = (
            max(precision(expected.dtype).tight, precision(expected.dtype).eps / 2)
            if inexact
            else 0
        )
        return _warn_if_zeros_pass(
            dataclasses.replace(finding, sharpness=sharpness), expected, bound
        )
    return _apply(inquire(), finding, expected, actual)


def _apply(ruling: Ruling, strict: Finding, expected: Array, actual: Array) -> Finding:
    """The finding that follows from the referee's ruling. `strict` is the one without it."""
    path, tolerance = strict.path, strict.tolerance
    if ruling.rounding:
        agreed = {"agrees": True, "differing": 0, "misplaced": 0, "worst": ()}
        finding = dataclasses.replace(strict, sharpness=ruling.sharpness, **agreed)  # type: ignore[arg-type]
        if ruling.sharpness > LEAST_SHARP:
            size = f"of {ruling.sharpness:.0%}" if ruling.sharpness < 1 else "of any size"
            finding = dataclasses.replace(
                finding, vacuous=f"rounding could hide a fault {size} in {path}"
            )
    elif ruling.rounding is None:
        bound = stated_bound(expected, Tolerance()) if strict.inexact else None
        finding = compare_values(path, expected, actual, tolerance, bound)
        if finding.agrees and strict.inexact:
            finding = dataclasses.replace(finding, sharpness=2 * precision(expected.dtype).rtol)
        if finding.agrees and ruling.gave_up:
            text = f"{path} was judged by the default tolerance: {ruling.reason}"
            finding = dataclasses.replace(finding, vacuous=text)
    else:
        finding = strict
        if ruling.wrong is not None:
            masked = compare_values(
                path, expected, actual, tolerance, lambda part, *_: ~ruling.wrong[part]
            )
            finding = masked if masked.differing else strict
    return dataclasses.replace(finding, ruling=ruling)


def _stated_sharpness(expected: Array, tolerance: Tolerance) -> float:
    """The relative fault that the largest value would just show."""
    limits, flat = precision(expected.dtype), expected.reshape(-1)
    sample = np.abs(widen(flat[:: flat.size // 4096 + 1]))
    largest = float(sample[np.isfinite(sample)].max(initial=0))
    steps = (tolerance.max_ulps or 0) * limits.eps
    if tolerance.rtol is None and tolerance.atol is None:
        return steps
    relative = limits.rtol if tolerance.rtol is None else tolerance.rtol
    absolute = limits.rtol if tolerance.atol is None else tolerance.atol / largest if largest else 1
    return min(max(steps, relative + absolute), 1.0)


def _warn_if_zeros_pass(finding: Finding, expected: Array, bound: Bound | None) -> Finding:
    """Warns where a backend that returned nothing but zeros would have passed too."""
    if not finding.agrees or finding.tolerance == Tolerance() or expected.dtype.kind in "OSU":
        return finding
    permitted = (finding.tolerance.mismatch_fraction or 0) * expected.size
    floor = 0 if bound is None else precision(expected.dtype).floor
    flat, caught, informative = expected.reshape(-1), 0, False
    with np.errstate(all="ignore"):
        for part in chunks(flat.size):
            a = widen(flat[part])
            matters = np.isfinite(a) & (np.abs(a) > floor)
            informative |= bool(matters.any())
            if bound is not None:
                matters &= ~bound(part, a, np.zeros_like(a))
            caught += int(matters.sum())
            if caught > permitted:
                return finding
    if not informative:
        return finding
    cause = f"with {finding.tolerance}"
    return dataclasses.replace(finding, vacuous=f"all zeros would pass for {finding.path}, {cause}")


def _constant_value(expected: Array) -> str:
    """`zeros`, `infinite` or `NaN` if the tensor holds nothing else.

    A predicate is often rightly false, and so is a single integer zero, as an index or a count.
    """
    flat, inexact = expected.reshape(-1), is_inexact(expected.dtype)
    tests: dict[str, Callable[[Array], Array]] = {"zeros": lambda values: values == 0}
    if inexact:
        tests.update(
            {"NaN": np.isnan, "infinite": np.isinf, "infinite or NaN": lambda v: ~np.isfinite(v)}
        )
    for name, test in (
        tests.items() if flat.size > (not inexact) and flat.dtype.kind not in "OSUb" else ()
    ):
        if test(flat[:1]).all() and all(test(flat[part]).all() for part in chunks(flat.size)):
            return name
    return ""
