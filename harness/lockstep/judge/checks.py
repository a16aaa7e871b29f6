"""The referee's checks on one result, in order. docs/verdicts.md explains each by its name.

Each check passes the result, fails it, or does not know. The first that knows decides. So nothing
passes by default: when no check knows, or one cannot get its evidence, the answer is unknown.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lockstep.arrays import Array, is_inexact, same_bits, widen
from lockstep.compare.values import index_of
from lockstep.compare.verdict import Answer, Ruling
from lockstep.console import plural
from lockstep.judge import limits, quirks, residuals, rules
from lockstep.judge.evidence import (
    STATE_A_TOLERANCE,
    CannotAudit,
    CannotJudge,
    Cause,
    Evidence,
    Fit,
)
from lockstep.judge.fusion import TOO_MANY_TIES, Fusion
from lockstep.judge.op_checks import OpReport
from lockstep.judge.outputs import compare_tightly, tight_sharpness, without_referee
from lockstep.judge.quirks import Quirk

FAULTS_SHOWN = 3
_NO_ANSWER = Ruling(Answer.UNKNOWN)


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
        return bool(compare_tightly(self.evidence.expected, self.actual).misplaced)

    @property
    def random_op(self) -> str:
        """The first that the result depends on."""
        causes = self.evidence.causes
        name = causes.get(Cause.FRESH_DRAW) or causes.get(Cause.SEEDED_DRAW)
        return self.evidence.runs.describe(name) if name else ""

    @property
    def is_repeatable(self) -> bool:
        """Whether float64's result is one that the backend's values can be held against."""
        return not self.misplaced and Cause.FRESH_DRAW not in self.evidence.causes

    @functools.cached_property
    def errors(self) -> tuple[float, float]:
        """The relative errors against float64, of the reference and of this backend."""
        sides = self.evidence.expected, self.actual
        theirs, own = (residuals.relative_error(side, self.evidence.exact) for side in sides)
        return theirs, own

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


def equal(case: Case) -> Ruling:
    """The values are those of the reference, run from this backend's own variables."""
    evidence, actual = case.evidence, case.actual
    if evidence.expected.shape != actual.shape:
        raise CannotJudge(f"{case.reference} gives another shape from this backend's own variables")
    if compare_tightly(evidence.expected, actual).agrees:
        return Ruling(Answer.PASS, sharpness=tight_sharpness(actual))
    if table := evidence.causes.get(Cause.CHANGED_TABLE):
        op = evidence.runs.describe(table)
        raise CannotJudge(f"{op} reads a table that the call changes, so it cannot be run again")
    if evidence.exact.shape != actual.shape:
        raise CannotJudge("it has another shape in float64")
    return _NO_ANSWER


def exact(case: Case) -> Ruling:
    """Integers and booleans that depend on no rounded value have one right answer."""
    is_exact = not (is_inexact(case.actual.dtype) or case.evidence.causes)
    return Ruling(Answer.FAIL) if is_exact else _NO_ANSWER


def tie(case: Case) -> Ruling:
    """The result is a decision's answer, and rounding could have tipped each one that differs."""
    evidence, actual = case.evidence, case.actual
    if not (case.is_repeatable and (margins := evidence.margins(actual))):
        return _NO_ANSWER
    differs = (actual != evidence.expected).reshape(-1)
    for side, own in ((actual, margins), (evidence.expected, evidence.margins(evidence.expected))):
        # One of the two may be float64's own answer, with inputs that need not move at all.
        if not (own and (own.tied | (side == evidence.exact).reshape(-1))[differs].all()):
            return _NO_ANSWER
    decided = evidence.runs.exact.decided[case.path]
    sizes = np.abs(widen(evidence.runs.exact.results[decided.inputs[0]]))
    if margins.allowed[differs].max() > limits.BLUNT * sizes[np.isfinite(sizes)].max(initial=0):
        return _NO_ANSWER  # Rounding moves these inputs so far that any answer would be a tie.
    return Ruling(Answer.PASS, notes=(_ties_note(case, int(differs.sum())),))


def like_the_reference(case: Case) -> Ruling:
    """The result is about as near to float64 as the reference's own."""
    evidence = case.evidence
    if case.is_discrete or not case.is_repeatable:
        return _NO_ANSWER
    fit = evidence.against_yardstick(case.actual, evidence.expected)
    if not fit.passes and evidence.is_large and case.errors[0] < limits.REPEATED_ERROR:
        fit = evidence.against_repeats(case.actual)
    return _agreement(case, fit) if fit.passes and fit.sharpness <= limits.BLUNT else _NO_ANSWER


def good_kernel(case: Case) -> Ruling:
    """The result is as near to float64 as a simulation of good kernels is."""
    if not case.is_worth_simulating:
        return _NO_ANSWER
    evidence, run = case.evidence, case.evidence.runs.exact
    fit = evidence.against_good_kernel(case.actual)
    if not _is_sharp(evidence, case.actual, fit) or evidence.reference_is_off:
        return _NO_ANSWER
    if run.has_sums and fit.needs_experiment and run.steps < limits.LARGE_GRAPH:
        return _NO_ANSWER
    return _agreement(case, fit, "sums that are added in order explain that" * run.has_sums)


def far_off(case: Case) -> Ruling:
    """The result is so much further off than the poorest kernels that no audit could clear it."""
    if not case.is_worth_simulating or case.evidence.causes:
        return _NO_ANSWER
    if any(rule is rules.ATAN2 for rule, _ in case.evidence.runs.exact.ops):
        return (
            _NO_ANSWER  # The sign of a zero, which some ops leave open, moves an angle by a turn.
        )
    evidence = _with_quirks(case)
    if case.evidence.against_good_kernel(case.actual).passes or not evidence.is_far_off(
        case.actual
    ):
        return _NO_ANSWER
    return _NO_ANSWER if case.evidence.reference_is_off else _mismatch(case)


def audit(case: Case) -> Ruling:
    """Every op is right on the backend's own inputs to it, and that accounts for the result."""
    if isinstance(case.audited, CannotAudit):
        return _NO_ANSWER
    ruling, is_of_fusion = _by_audit(case, case.audited)
    quirk, ops = quirks.NARROW_WHEN_FUSED, case.evidence.runs.exact.ops
    may_be_narrow = quirk in case.quirks and any(quirk.covers(*op) for op in ops)
    if not (is_of_fusion and (may_be_narrow or ruling.answer is Answer.UNKNOWN)):
        return ruling
    try:  # A program that is fused more like the real one may give the very same bits.
        again = _by_audit(case, case.audit(True))[0]
    except CannotAudit as error:
        return ruling if error.is_final else _unknown(str(error), error.remedy)
    return again if again.answer is Answer.PASS else ruling


def poorest_kernel(case: Case) -> Ruling:
    """With no audit: the result fails if no honest kernels and no ties could give it."""
    if not isinstance(error := case.audited, CannotAudit):
        return _NO_ANSWER
    evidence, actual = _with_quirks(case), case.actual
    reason = f"No audit could settle it: {error}."
    unknown = _unknown(f"only an audit could tell it from rounding, and {error}", error.remedy)
    if case.random_op:
        return _drew_others(case.random_op)
    if Cause.NO_BOUND in evidence.causes:
        is_gross = without_referee(evidence.expected, actual) is Answer.FAIL
        unknown = Ruling(Answer.FAIL, reason=reason) if is_gross and error.is_final else unknown
    elif case.misplaced:
        unknown = Ruling(Answer.FAIL, reason=reason) if error.is_final else unknown
    if case.misplaced:
        return unknown
    ruling = _without_audit(case, evidence, reason)
    if ruling.answer is Answer.FAIL:
        return unknown if Cause.NO_BOUND in evidence.causes else ruling
    return ruling if error.is_final and ruling != _NO_ANSWER else unknown


CHECKS: tuple[Callable[[Case], Ruling], ...] = (
    equal,
    exact,
    tie,
    like_the_reference,
    good_kernel,
    far_off,
    audit,
    poorest_kernel,
)


def rule_on(case: Case) -> Ruling:
    """The first answer that a check gives, with that check's name."""
    for check in CHECKS:
        try:
            ruling = check(case)
        except CannotJudge as error:
            ruling = _unknown(str(error), error.remedy)
        if ruling != _NO_ANSWER:
            return replace(ruling, check=check.__name__.replace("_", " "))
    return _unknown("no check could judge it")


def _unknown(reason: str, remedy: str = STATE_A_TOLERANCE) -> Ruling:
    return Ruling(Answer.UNKNOWN, f"{reason}. {remedy}")


def _drew_others(op: str) -> Ruling:
    return _unknown(
        f"{op} is random, and backends draw different numbers even from one seed",
        "Pass the random values in as an argument, or switch the op off, as training=False does.",
    )


def _with_quirks(case: Case) -> Evidence:
    found = quirks.with_losses(case.quirks, case.evidence.runs.exact.ops)
    return case.evidence.replace(quirks=found) if found else case.evidence


def _is_sharp(evidence: Evidence, actual: Array, fit: Fit) -> bool:
    """Whether it passes a simulation, and not only because that allows so much."""
    spread = limits.DEVIATIONS * evidence.deviation.typical_share
    is_sharp = fit.passes and max(spread, fit.sharpness) <= limits.BLUNT
    return is_sharp and not evidence.is_visibly_off(actual, evidence.exact)


def _by_audit(case: Case, audited: Audited) -> tuple[Ruling, bool]:
    """The ruling, and whether each op was right but fusion left the result unexplained."""
    actual, reports = case.actual, [report for _, report in audited.reports]
    # A zero's sign matters if it moves an infinity, unless a later op leaves that sign open.
    last_choice = max((n for n, report in enumerate(reports) if report.choice), default=-1)
    last_use = audited.last_use_of_zero_signs() if case.misplaced else -1
    found = (r.fault or r.wrong_zero * (last_choice < n <= last_use) for n, r in enumerate(reports))
    if faults := list(dict.fromkeys(filter(None, found))):
        lines = [f"On its own inputs, {text}" for text in faults[:FAULTS_SHOWN]]
        return _mismatch(case, "\n".join(lines)), False
    drew = next((report.drew for report in reports if report.drew), "")
    if case.random_op and (drew or Cause.FRESH_DRAW in case.evidence.causes):
        return _drew_others(drew or case.random_op), False
    if unknown := next((report.unknown for report in reports if report.unknown), ""):
        return Ruling(Answer.UNKNOWN, unknown), False
    cause = max((r.imprecise for r in reports if r.imprecise), default=(0, ""))[1]
    last = [report.sharpness for report in reports if report.sharpness][-1:]
    sharpness, tipped = max([tight_sharpness(actual), *last]), 0
    if not same_bits(actual, audited.result):
        fusion = Fusion(
            case.evidence, audited.result, case.quirks, bool(cause), audited.operand_size()
        )
        if (gap := fusion.judge(actual)).answer is Answer.UNKNOWN:
            return _unknown(f"each op is right on its own, but {gap.reason}"), True
        if gap.answer is Answer.FAIL:
            return _fault_of_fusion(case, gap.wrong), True
        sharpness, tipped, cause = gap.sharpness, gap.ties, cause or gap.reason
    notes = [f"{r.choice}, and this backend chose differently" for r in reports if r.choice]
    if case.misplaced:
        notes.append(
            f"{case.path} has NaN or an infinity in other places than {case.reference}, although "
            "each op is right on its own inputs. The program is unstable there"
        )
    if tied := [(op, report.ties) for op, report in audited.reports if report.ties]:
        notes.append(f"{_ties_note(case, sum(count for _, count in tied))}, first at {tied[0][0]}")
    elif tipped or not (is_inexact(actual.dtype) or notes):
        notes.append(_ties_note(case, tipped or int(np.sum(actual != case.evidence.expected))))
    if notes:
        notes = list(dict.fromkeys([*notes, *[cause] * bool(cause)]))
        return Ruling(Answer.PASS, notes=tuple(notes), sharpness=min(sharpness, 1.0)), False
    reason = cause or "each op is within its own rounding"
    return _agreement(case, Fit(True, sharpness), reason, always_note=bool(cause)), False


def _fault_of_fusion(case: Case, wrong: Array | None) -> Ruling:
    if op := case.evidence.causes.get(Cause.NO_BOUND):
        if without_referee(case.evidence.expected, case.actual) is not Answer.FAIL:
            name = case.evidence.runs.describe(op)
            return _unknown(f"it depends on {name}, and Lockstep has no rule for how that rounds")
    reason = (
        "Each op is right when its result is returned too, so the fault is in fusing them, or in "
        "how results are passed."
    )
    return _mismatch(case, reason, wrong)


def _without_audit(case: Case, evidence: Evidence, reason: str) -> Ruling:
    """`evidence` allows for the backend's quirks."""
    actual, ops, notes = case.actual, evidence.runs.exact.ops, []
    quirk = quirks.NARROW_PRODUCTS
    narrow = ((r, t) for r, t in ops if t in quirks.NARROW)
    narrow = ((r, t) for r, t in narrow if r.is_narrow or (quirk in case.quirks and r in quirk.ops))
    habits = sorted(quirk.habit.format(type=dtype) for _, dtype in narrow)
    is_wide = all(rule.kind is rules.Kind.MOVEMENT or t not in quirks.NARROW for rule, t in ops)
    if evidence.decides and (case.is_discrete or evidence.beyond_good_kernel(actual).any()):
        differs = (actual != evidence.expected).reshape(-1)
        for poorest in (False, True):
            followed = evidence.follow_ties(actual, poorest)
            if is_explained := not ((followed.wrong | followed.doubtful) & differs).any():
                break
        wrong = followed.wrong & differs
        if Cause.OPEN_DECISION in evidence.causes and case.is_discrete:
            wrong &= evidence.hangs_on_nothing_open()
        if wrong.any():
            return _mismatch(case, reason, wrong)
        if not is_explained:
            return _unknown(TOO_MANY_TIES)
        if followed.reach > limits.BLUNT or (poorest and not (is_wide or habits)):
            return _NO_ANSWER
        tipped = followed.values.reshape(actual.shape)
        count = int(np.sum(differs & (tipped != evidence.exact).reshape(-1)))
        if case.is_discrete:
            return Ruling(Answer.PASS, notes=(_ties_note(case, int(differs.sum())),))
        evidence, notes = evidence.replace(tipped=tipped), [_ties_note(case, count)] * bool(count)
    elif case.is_discrete:
        return _NO_ANSWER
    plain = evidence.replace(quirks=())
    if plain.reference_is_off:
        if plain.against_good_kernel(actual, slack=limits.DEVIATIONS).passes:
            if without_referee(evidence.expected, actual) is not Answer.PASS:
                return replace(_mismatch(case, reason), reference_is_off=True)
        return _unknown(f"{case.reference} is further from float64 than rounding explains")
    if not notes and (wrong := evidence.beyond_poorest_kernel(actual)).any():
        return _mismatch(case, reason, wrong)
    fit = plain.against_good_kernel(
        actual, slack=limits.COARSE_SLACK if is_wide else limits.OP_SLACK
    )
    assert fit.residual
    coarse = limits.COARSE_EPS * plain.precision.eps
    if is_wide and not fit.passes and fit.residual.relative <= min(coarse, limits.BLUNT):
        fit = Fit(True, coarse, fit.residual)
    cause = "no audit could run, and honest kernels could explain that"
    if not _is_sharp(plain, actual, fit):
        if evidence.quirks and plain.beyond_poorest_kernel(actual).any():
            habits += [quirk.habit for quirk in evidence.quirks]
        if not habits or not (fit := _against_poorest(evidence, actual)).passes:
            return _NO_ANSWER
        cause = f"no audit could run, and this backend {habits[0]}"
    elif fit.needs_experiment and evidence.runs.exact.has_sums and not case.is_shipped_file:
        return _NO_ANSWER
    ruling = _agreement(case, fit, cause, always_note=bool(habits) and habits[0] in cause)
    return replace(ruling, notes=tuple(notes)) if notes else ruling


def _against_poorest(evidence: Evidence, actual: Array) -> Fit:
    """For a backend with a quirk. Poor kernels err at random, and so do not scale a result."""
    own = residuals.measure(actual, evidence.exact, evidence.size)
    size = max(float(np.linalg.norm(np.nan_to_num(evidence.exact))), 1e-300)
    sharpness = limits.POOREST_MARGIN * float(np.linalg.norm(evidence.worst())) / size
    is_scaled = own.is_a_scaling and abs(own.bias) > evidence.precision.eps
    is_sharp = sharpness <= limits.BLUNT or own.relative <= limits.BLUNT / 2
    passes = is_sharp and not (is_scaled or evidence.is_visibly_off(actual, evidence.exact))
    return Fit(passes, min(sharpness, limits.BLUNT), own)


def _ties_note(case: Case, count: int) -> str:
    return f"{case.path} has {plural(count, 'tie')} that rounding could tip either way"


def _agreement(case: Case, fit: Fit, cause: str = "", always_note: bool = False) -> Ruling:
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


def _mismatch(case: Case, reason: str = "", wrong: Array | None = None) -> Ruling:
    """A failure, with the figures that show it. It stands even if those cannot be had."""
    if case.misplaced:
        wrong = residuals.special_values_differ(case.actual, case.evidence.expected)
    if case.misplaced or case.random_op:
        return Ruling(Answer.FAIL, reason, wrong=wrong)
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
