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
from lockstep.compare.verdict import Answer, Finding, Ruling
from lockstep.judge import limits, residuals

Inquiry = Callable[[], Ruling]
"""Asks the referee about the output."""

TOO_SMALL_TO_MATTER = "too small to matter"
"""The name of the last check, which needs no evidence. It gets what the others leave unknown."""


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
        finding = dataclasses.replace(finding, sharpness=tight_sharpness(expected))
        return _warn_if_zeros_pass(finding, expected, bound)
    return _apply(inquire(), finding, expected, actual)


def _apply(ruling: Ruling, strict: Finding, expected: Array, actual: Array) -> Finding:
    """The finding that follows from the referee's ruling. `strict` is the one without it."""
    path, tolerance, finding = strict.path, strict.tolerance, strict
    if ruling.answer is Answer.PASS:
        agreed = {"agrees": True, "differing": 0, "misplaced": 0, "worst": ()}
        finding = dataclasses.replace(strict, sharpness=ruling.sharpness, **agreed)  # type: ignore[arg-type]
    elif ruling.answer is Answer.UNKNOWN:
        bound = _harmless_bound(expected) if strict.inexact else None
        finding = compare_values(path, expected, actual, tolerance, bound)
        if finding.agrees:
            sharpness = 2 * _harmless(expected) if strict.inexact else 0.0
            finding = dataclasses.replace(finding, sharpness=sharpness)
            ruling = Ruling(Answer.PASS, sharpness=sharpness, check=TOO_SMALL_TO_MATTER)
        else:
            finding = dataclasses.replace(finding, unknown=ruling.reason or "it was not judged.")
    elif ruling.wrong is not None:
        masked = compare_values(
            path, expected, actual, tolerance, lambda part, *_: ~ruling.wrong[part]
        )
        finding = masked if masked.differing else strict
    return dataclasses.replace(finding, ruling=ruling)


def compare_tightly(expected: Array, actual: Array) -> Finding:
    bound = tight_bound(expected) if is_inexact(expected.dtype) else None
    return compare_values("", expected, actual, Tolerance(), bound)


def tight_sharpness(value: Array) -> float:
    own = precision(value.dtype) if is_inexact(value.dtype) else None
    return max(own.tight, own.eps / 2) if own else 0.0


def _harmless(value: Array) -> float:
    eps = precision(value.dtype).eps
    return max(
        eps, limits.HARMLESS if eps > limits.HARMLESS_IN_FLOAT64 else limits.HARMLESS_IN_FLOAT64
    )


def _harmless_bound(expected: Array) -> Bound:
    """What cannot matter: one unit in the last place of a narrow type, and else a tiny share."""
    if (share := _harmless(expected)) > limits.HARMLESS:
        return stated_bound(expected, Tolerance(max_ulps=1))
    return _share_bound(expected, share)


def _share_bound(expected: Array, share: float) -> Bound:
    size = residuals.own_size(expected, expected.dtype)
    return lambda part, a, b: np.asarray(np.abs(a - b) <= share * size(part, np.nan_to_num(a)))


def without_referee(expected: Array, actual: Array) -> Answer:
    """For values that no float64 run can explain: too near to matter, or too far for rounding?"""
    if not is_inexact(expected.dtype):
        differing = compare_tightly(expected, actual).differing
        is_gross = differing > max(1, limits.GROSS_SHARE * expected.size)
        return Answer.FAIL if is_gross else Answer.UNKNOWN if differing else Answer.PASS
    if compare_values("", expected, actual, Tolerance(), _harmless_bound(expected)).agrees:
        return Answer.PASS
    is_wide = _harmless(expected) <= limits.HARMLESS
    bound = _share_bound(expected, limits.GROSS_VALUE[is_wide])
    is_near = compare_values("", expected, actual, Tolerance(), bound).agrees
    is_near = is_near and residuals.relative_error(actual, expected) <= limits.GROSS_WHOLE[is_wide]
    return Answer.UNKNOWN if is_near else Answer.FAIL


def _stated_sharpness(expected: Array, tolerance: Tolerance) -> float:
    """The relative fault that the largest value would just show."""
    own, sample = precision(expected.dtype), np.abs(widen(residuals.sampled(expected.reshape(-1))))
    largest = float(sample[np.isfinite(sample)].max(initial=0))
    steps = (tolerance.max_ulps or 0) * own.eps
    if tolerance.rtol is None and tolerance.atol is None:
        return steps
    relative = own.rtol if tolerance.rtol is None else tolerance.rtol
    absolute = own.rtol if tolerance.atol is None else tolerance.atol / largest if largest else 1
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
