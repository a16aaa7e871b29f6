"""One result of one backend as the checks see it, and the rulings that they can give on it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.arrays import Array, is_inexact, widen
from lockstep.compare.values import has_misplaced, index_of
from lockstep.compare.verdict import Answer, Ruling
from lockstep.console import plural
from lockstep.judge import limits, residuals
from lockstep.judge.evidence import (
    STATE_A_TOLERANCE,
    CannotAudit,
    CannotJudge,
    Cause,
    Evidence,
    Fit,
)
from lockstep.judge.op_checks import OpReport
from lockstep.judge.quirks import Quirk


@dataclass(frozen=True)
class Audited:
    """What an audit found on the way to one result."""

    result: Array
    """As the program that returns every intermediate gave it."""
    reports: Sequence[tuple[str, OpReport]]
    """Each with its op, in the order in which they ran."""
    last_use_of_zero_signs: Callable[[], int]
    """The index of the last report whose op may make more of a zero's sign than another zero."""
    operand_size: Callable[[], float]
    """See `Fusion.operand_size`."""
    as_a_whole: Callable[[], Audited] | None = None
    """If the backend ran the call in parts: the audit again, from one program."""


@dataclass(frozen=True)
class Case:
    """One result of one backend."""

    evidence: Evidence
    actual: Array
    reference: str
    audit: Callable[[bool], Audited]
    """With `True`, pairs of ops that a compiler may run as one kernel are left fused."""
    quirks: tuple[Quirk, ...] = ()
    is_shipped_file: bool = False

    @property
    def path(self) -> str:
        return self.evidence.path

    @property
    def is_discrete(self) -> bool:
        return not is_inexact(self.actual.dtype) or self.path in self.evidence.runs.exact.decided

    @functools.cached_property
    def misplaced(self) -> bool:
        """Whether NaN or an infinity is on one side only."""
        return has_misplaced(self.evidence.expected, self.actual)

    @property
    def has_float64_shape(self) -> bool:
        """A tie can change how many values a mask picks. Then only an audit can judge it."""
        return self.evidence.exact.shape == self.actual.shape

    @functools.cached_property
    def is_repeatable(self) -> bool:
        """Whether float64's result is one that the backend's values can be held against."""
        is_open = self.evidence.causes.keys() & {Cause.FRESH_DRAW, Cause.QUANTISED}
        if self.misplaced or not self.has_float64_shape or is_open:
            return False
        return not self.evidence.is_unchecked(self.actual, self.evidence.expected)

    @functools.cached_property
    def errors(self) -> tuple[float, float]:
        """The relative errors against float64, of the reference and of this backend."""
        sides, unit = (self.evidence.expected, self.actual), np.ones(1)
        theirs, own = residuals.measure_each(sides, self.evidence.exact, lambda *_: unit)
        return theirs.relative, own.relative

    @property
    def is_worth_simulating(self) -> bool:
        if self.is_discrete or not self.is_repeatable:
            return False
        theirs, own = self.errors
        is_poor = theirs > limits.REPEATED_ERROR and own > limits.SIMULATED_FACTOR * theirs
        return not (is_poor and self.evidence.is_large)

    @functools.cached_property
    def audited(self) -> Audited | CannotAudit:
        try:
            return self.audit(False)
        except CannotAudit as error:
            return error


def cannot_tell(reason: str, remedy: str = STATE_A_TOLERANCE) -> Ruling:
    return Ruling(Answer.UNKNOWN, f"{reason}. {remedy}")


def drew_others(op: str) -> Ruling:
    return cannot_tell(
        f"{op} is random, and backends draw different numbers even from one seed",
        "Pass the random values in as an argument, or switch the op off, as training=False does.",
    )


def ties_note(case: Case, count: int) -> str:
    return f"{case.path} has {plural(count, 'tie')} that rounding could tip either way"


def agreement(case: Case, fit: Fit, cause: str = "", always_note: bool = False) -> Ruling:
    (theirs, own), eps = case.errors, case.evidence.precision.eps
    factor, notes = own / max(theirs, eps / 8), []
    if cause and (always_note or factor >= limits.NOTED_FACTOR):
        times = f"{factor:.{0 if factor >= 10 else 1}f} times {case.reference}'s error"
        notes.append(f"{case.path} has {times}: {cause}")
    return Ruling(
        Answer.PASS,
        reference_error=theirs,
        backend_error=own,
        reference_is_off=theirs > limits.WORSE_REFERENCE * max(own, eps),
        notes=tuple(notes),
        sharpness=min(fit.sharpness, 1.0),
    )


def mismatch(
    case: Case, reason: str = "", wrong: Array | None = None, is_settled: bool = False
) -> Ruling:
    """A failure, with the figures that show it. It stands even if those cannot be had.

    If the `reason` has settled it, a large call gets no simulation only for the sake of those.
    """
    if case.misplaced:
        wrong = residuals.special_values_differ(case.actual, case.evidence.expected)
    is_open = case.evidence.random_op or Cause.QUANTISED in case.evidence.causes
    if case.misplaced or is_open or not case.has_float64_shape:
        return Ruling(Answer.FAIL, reason, wrong=wrong)
    if is_settled and case.evidence.is_large and not case.is_discrete:
        return Ruling(Answer.FAIL, reason, *case.errors)
    try:
        return (_not_a_tie if case.is_discrete else _not_rounding)(case, reason, wrong)
    except CannotJudge:
        return Ruling(Answer.FAIL, reason, wrong=wrong)


def _not_a_tie(case: Case, reason: str, wrong: Array | None) -> Ruling:
    evidence, actual = case.evidence, case.actual
    if not (margins := evidence.margins(actual)):
        return Ruling(Answer.FAIL, f"Not a tie. {reason}", wrong=wrong)
    wrong = (actual != evidence.expected).reshape(-1) & ~margins.tied
    at = int(np.where(wrong, margins.needed, -1).argmax())
    needed = "can never give it"
    if np.isfinite(margins.needed[at]):
        needed = f"would have to move by {margins.needed[at]:.1e}"
    margin = (
        f"Not a tie: for the answer at {list(index_of(at, actual.shape))}, the inputs of "
        f"{evidence.runs.exact.decided[case.path].op} {needed}. "
        f"Rounding moves them by at most {margins.allowed[at]:.1e}."
    )
    return Ruling(Answer.FAIL, f"{margin * bool(wrong.any())}\n{reason}".strip(), wrong=wrong)


def _not_rounding(case: Case, reason: str, wrong: Array | None) -> Ruling:
    evidence, actual, right = case.evidence, case.actual, case.evidence.expected
    fit = evidence.against_good_kernel(actual)
    is_off = fit.passes and evidence.reference_is_off
    wrong = evidence.beyond_good_kernel(actual) if wrong is None else wrong
    rest = np.where(wrong.reshape(actual.shape), right, actual)
    if not (wrong.any() and evidence.against_good_kernel(rest, slack=limits.COARSE_SLACK).passes):
        # The values that do not stand out are wrong too.
        return Ruling(Answer.FAIL, reason, *case.errors, fit.sharpness, is_off)
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(widen(actual) - widen(right))).reshape(-1)
    at = int(np.where(wrong, gaps, -1).argmax())
    y = evidence.exact.reshape(-1)[at : at + 1]
    parts = residuals.components(y)
    deviation = evidence.deviation(slice(at * parts.size, (at + 1) * parts.size), parts)
    allowed = limits.largest_expected(actual.size * parts.size) * float(deviation.min())
    theirs, own = (float(abs(widen(v.reshape(-1)[at : at + 1]) - y)[0]) for v in (right, actual))
    index = index_of(at, actual.shape)
    return Ruling(Answer.FAIL, reason, theirs, own, allowed, is_off, index, wrong=wrong)
