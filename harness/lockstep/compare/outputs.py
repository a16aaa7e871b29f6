"""Decides whether one output agrees, by the user's tolerance or else by the referee."""

import dataclasses
from collections.abc import Callable, Iterable

import numpy as np

from lockstep.arrays import Array, is_inexact, widen
from lockstep.compare.precision import chunks, precision
from lockstep.compare.rounding import Evidence, RoundingCheck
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

Inquiry = Callable[[], Iterable[Evidence | str]]
"""Asks the referee. It yields ever fuller evidence, or the reason why it has none."""


def compare_output(
    path: str,
    expected: Array,
    actual: Array,
    tolerance: Tolerance,
    inquire: Inquiry,
    flag_constant: bool = True,
) -> Finding:
    """Compares one output, or one variable.

    `inquire` is called only if a float differs past the tight bound. With `flag_constant`, an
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
    if not is_inexact(expected.dtype):
        finding = compare_values(path, expected, actual, tolerance, None)
        return _warn_if_zeros_pass(finding, expected, None)
    if tolerance.bounds_values:
        bound = stated_bound(expected, tolerance)
        finding = compare_values(path, expected, actual, tolerance, bound)
        if not finding.agrees and finding.max_abs > 0:
            ruling = _ask_referee(path, expected, actual, Tolerance(), inquire)[0].ruling
            finding = dataclasses.replace(finding, ruling=ruling)
    else:
        finding, bound = _ask_referee(path, expected, actual, tolerance, inquire)
    return finding if tolerance == ANY_FINITE else _warn_if_zeros_pass(finding, expected, bound)


def _ask_referee(
    path: str, expected: Array, actual: Array, tolerance: Tolerance, inquire: Inquiry
) -> tuple[Finding, Bound]:
    bound = tight_bound(expected)
    finding = compare_values(path, expected, actual, tolerance, bound)
    if finding.agrees or finding.differing == finding.misplaced:
        return finding, bound
    for evidence in inquire():
        if isinstance(evidence, str):
            bound, ruling, final = stated_bound(expected, Tolerance()), Ruling(None, evidence), True
        else:
            check = RoundingCheck(expected, evidence)
            bound, ruling = check.agrees, check.ruling(actual)
            final = bool(ruling.rounding) or check.hopeless
        finding = compare_values(path, expected, actual, tolerance, bound)
        finding = dataclasses.replace(finding, ruling=ruling)
        if final:
            break
    return finding, bound


def _warn_if_zeros_pass(finding: Finding, expected: Array, bound: Bound | None) -> Finding:
    """Warns where a backend that returned nothing but zeros would have passed too."""
    stated = finding.tolerance != Tolerance()
    if not finding.agrees or not (stated or finding.ruling) or expected.dtype.kind in "OSU":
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
    cause = f"with {finding.tolerance}" if stated else "as it is all rounding error"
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
