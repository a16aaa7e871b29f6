"""The referee's checks on one result, in order. docs/concepts/verdicts.md explains each by name.

Each check passes the result, fails it, or does not know. The first that knows decides. So nothing
passes by default: when no check knows, or one cannot get its evidence, the answer is unknown.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lockstep.arrays import Array, is_inexact, same_bits, widen
from lockstep.compare.values import agrees_tightly
from lockstep.compare.verdict import Answer, Ruling
from lockstep.ir import rules
from lockstep.judge import limits, quirks, residuals
from lockstep.judge.case import (
    Audited,
    Case,
    agreement,
    cannot_tell,
    drew_others,
    mismatch,
    ties_note,
)
from lockstep.judge.evidence import (
    CannotAudit,
    CannotJudge,
    Cause,
    Evidence,
    Fit,
)
from lockstep.judge.fusion import Fusion
from lockstep.judge.outputs import tight_sharpness, without_referee

FAULTS_SHOWN = 3
_NO_ANSWER = Ruling(Answer.UNKNOWN)


def equal(case: Case) -> Ruling:
    """The values are those of the reference, run from this backend's own variables."""
    evidence, actual = case.evidence, case.actual
    if evidence.expected.shape != actual.shape:
        raise CannotJudge(f"{case.reference} gives another shape from this backend's own variables")
    if agrees_tightly(evidence.expected, actual):
        return Ruling(Answer.PASS, sharpness=tight_sharpness(actual))
    if table := evidence.causes.get(Cause.CHANGED_TABLE):
        op = evidence.runs.describe(table)
        raise CannotJudge(f"{op} reads a table that the call changes, so it cannot be run again")
    return _NO_ANSWER


def exact(case: Case) -> Ruling:
    """Integers and booleans that depend on no rounded value have one right answer."""
    is_exact = not (is_inexact(case.actual.dtype) or case.evidence.causes)
    return Ruling(Answer.FAIL) if is_exact else _NO_ANSWER


def narrowed(case: Case) -> Ruling:
    """The backend has no float64, and its error would be too small to matter in float32."""
    quirk, sides = quirks.NARROWED_FLOAT64, (case.evidence.expected, case.actual)
    if quirk not in case.quirks or not all(x.dtype == np.float64 for x in sides):
        return _NO_ANSWER
    with np.errstate(all="ignore"):
        expected, actual = (x.astype(np.float32) for x in sides)
    is_in_range = np.allclose(expected, sides[0], limits.HARMLESS, 0, equal_nan=True)
    # A value near zero is often a difference of larger ones. The largest may be a mask.
    least = limits.HARMLESS / 10 * min(np.abs(expected[np.isfinite(expected)]).max(initial=0), 1)
    is_near = np.allclose(actual, expected, limits.HARMLESS, least, equal_nan=True)
    if not (is_in_range and (is_near or without_referee(expected, actual) is Answer.PASS)):
        return _NO_ANSWER
    note = f"{case.path} has only float32's digits, as this backend {quirk.habit}"
    return Ruling(Answer.PASS, notes=(note,), sharpness=2 * limits.HARMLESS)


def tie(case: Case) -> Ruling:
    """The result is a decision's answer, and rounding could have tipped each one that differs."""
    evidence, actual = case.evidence, case.actual
    if not (case.is_repeatable and (margins := evidence.margins(actual))):
        return _NO_ANSWER
    differs = (actual != evidence.expected).reshape(-1)
    for side, own in ((actual, margins), (evidence.expected, evidence.margins(evidence.expected))):
        # One of the two may be float64's own answer, with inputs that need not move at all.
        is_exact = (side == evidence.exact).reshape(-1)
        if not (own and (own.tied | (is_exact & np.isfinite(own.needed)))[differs].all()):
            return _NO_ANSWER
    decided = evidence.runs.exact.decided[case.path]
    sizes = np.abs(widen(evidence.runs.exact.results[decided.inputs[0]]))
    if margins.allowed[differs].max() > limits.BLUNT * sizes[np.isfinite(sizes)].max(initial=0):
        return _NO_ANSWER  # Rounding moves these inputs so far that any answer would be a tie.
    return Ruling(Answer.PASS, notes=(ties_note(case, int(differs.sum())),))


def like_the_reference(case: Case) -> Ruling:
    """The result is about as near to float64 as the reference's own."""
    evidence = case.evidence
    if case.is_discrete or not case.is_repeatable:
        return _NO_ANSWER
    fit = evidence.against_yardstick(case.actual, evidence.expected)
    if not fit.passes and evidence.is_large and case.errors[0] < limits.REPEATED_ERROR:
        fit = evidence.against_repeats(case.actual)
    return agreement(case, fit) if fit.passes and fit.sharpness <= limits.BLUNT else _NO_ANSWER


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
    return agreement(case, fit, "sums that are added in order explain that" * run.has_sums)


def far_off(case: Case) -> Ruling:
    """The result is so much further off than the poorest kernels that no audit could clear it."""
    if not case.is_worth_simulating or case.evidence.causes:
        return _NO_ANSWER
    # The sign of a zero, which some ops leave open, moves an angle by a whole turn.
    if any(rule is rules.ATAN2 for rule, _ in case.evidence.runs.exact.ops):
        return _NO_ANSWER
    is_good = case.evidence.against_good_kernel(case.actual).passes
    if is_good or not _with_quirks(case).is_far_off(case.actual):
        return _NO_ANSWER
    return _NO_ANSWER if case.evidence.reference_is_off else mismatch(case)


def audit(case: Case) -> Ruling:
    """Every op is right on the backend's own inputs to it, and that accounts for the result."""
    if isinstance(case.audited, CannotAudit):
        return _NO_ANSWER
    ruling, is_of_fusion = _by_audit(case, case.audited)
    is_clean = not any(report.fault or report.unknown for _, report in case.audited.reports)
    if ruling.answer is not Answer.PASS and is_clean and case.audited.as_a_whole:
        with contextlib.suppress(CannotAudit):  # The fault may need the ops around it.
            ruling, is_of_fusion = _by_audit(case, case.audited.as_a_whole())
    quirk, ops = quirks.NARROW_WHEN_FUSED, case.evidence.runs.exact.ops
    may_be_narrow = quirk in case.quirks and any(quirk.covers(*op) for op in ops)
    if not (is_of_fusion and (may_be_narrow or ruling.answer is Answer.UNKNOWN)):
        return ruling
    try:  # A program that is fused more like the real one may give the very same bits.
        again = _by_audit(case, case.audit(True))[0]
    except CannotAudit as error:
        return ruling if error.is_final else cannot_tell(str(error), error.remedy)
    return again if again.answer is Answer.PASS else ruling


def poorest_kernel(case: Case) -> Ruling:
    """With no audit: the result fails if no honest kernels and no ties could give it."""
    if not isinstance(error := case.audited, CannotAudit):
        return _NO_ANSWER
    if case.evidence.random_op:
        return drew_others(case.evidence.random_op)
    reason = f"No audit could settle it: {error}."
    ruling = _without_audit(case, reason) if case.is_repeatable else _NO_ANSWER
    has_bound = Cause.NO_BOUND not in case.evidence.causes
    if ruling.answer is Answer.FAIL and has_bound:
        return ruling
    if error.is_final:  # Otherwise the audit broke off, and might have said the opposite.
        if ruling.answer is not Answer.FAIL and ruling != _NO_ANSWER:
            return ruling
        is_gross = without_referee(case.evidence.expected, case.actual) is Answer.FAIL
        if case.misplaced or (is_gross and not has_bound):
            return mismatch(case, reason)
    return cannot_tell(f"only an audit could tell it from rounding, and {error}", error.remedy)


CHECKS: tuple[Callable[[Case], Ruling], ...] = (
    equal,
    exact,
    narrowed,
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
            ruling = cannot_tell(str(error), error.remedy)
        if ruling != _NO_ANSWER:
            return replace(ruling, check=check.__name__.replace("_", " "))
    return cannot_tell("no check could judge it")


def _with_quirks(case: Case) -> Evidence:
    found = quirks.with_losses(case.quirks, case.evidence.runs.exact.ops)
    return case.evidence.replace(quirks=found) if found else case.evidence


def _is_sharp(evidence: Evidence, actual: Array, fit: Fit) -> bool:
    """Whether it passes a simulation, and not only because that allows so much."""
    spread = limits.DEVIATIONS * evidence.deviation.typical_share
    is_sharp = fit.passes and max(spread, fit.sharpness) <= limits.BLUNT
    if is_sharp and evidence.is_visibly_off(actual, evidence.exact):
        return evidence.errs_like(actual, evidence.expected)
    return is_sharp


def _by_audit(case: Case, audited: Audited) -> tuple[Ruling, bool]:
    """The ruling, and whether each op was right but fusion left the result unexplained."""
    actual, reports = case.actual, [report for _, report in audited.reports]
    # A zero's sign matters if it moves an infinity, unless a later op leaves that sign open.
    last_choice = max((n for n, report in enumerate(reports) if report.choice), default=-1)
    last_use = audited.last_use_of_zero_signs() if case.misplaced else -1
    found = (r.fault or r.wrong_zero * (last_choice < n <= last_use) for n, r in enumerate(reports))
    if faults := list(dict.fromkeys(filter(None, found))):
        lines = [f"On its own inputs, {text}" for text in faults[:FAULTS_SHOWN]]
        at_fault = tuple(op for op, report in audited.reports if report.fault)
        ruling = mismatch(case, "\n".join(lines), is_settled=True)
        return replace(ruling, at_fault=at_fault), False
    drew = next((report.drew for report in reports if report.drew), "")
    if case.evidence.random_op and (drew or Cause.FRESH_DRAW in case.evidence.causes):
        return drew_others(drew or case.evidence.random_op), False
    if unknown := next((report.unknown for report in reports if report.unknown), ""):
        return Ruling(Answer.UNKNOWN, unknown), False
    cause = max((r.imprecise for r in reports if r.imprecise), default=(0, ""))[1]
    last = [report.sharpness for report in reports if report.sharpness][-1:]
    sharpness, tipped = max([tight_sharpness(actual), *last]), 0
    if Cause.QUANTISED in case.evidence.causes:
        return _of_quantised(case, audited, sharpness), False
    if not same_bits(actual, audited.result):
        fusion = Fusion(
            case.evidence, audited.result, case.quirks, bool(cause), audited.operand_size()
        )
        if (gap := fusion.judge(actual)).answer is Answer.UNKNOWN:
            return cannot_tell(f"each op is right on its own, but {gap.reason}"), True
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
        notes.append(f"{ties_note(case, sum(count for _, count in tied))}, first at {tied[0][0]}")
    elif tipped or not (is_inexact(actual.dtype) or notes):
        notes.append(ties_note(case, tipped or int(np.sum(actual != case.evidence.expected))))
    if notes or not case.has_float64_shape:
        notes = list(dict.fromkeys([*notes, *[cause] * bool(cause)]))
        return Ruling(Answer.PASS, notes=tuple(notes), sharpness=min(sharpness, 1.0)), False
    reason = cause or "each op is within its own rounding"
    return agreement(case, Fit(True, sharpness), reason, always_note=bool(cause)), False


def _of_quantised(case: Case, audited: Audited, sharpness: float) -> Ruling:
    """Each op is right. If fusion changes the result, it must be as near to the audited one as the
    reference is, whose kernels also round in their own way."""
    actual, sides = case.actual, (case.actual, case.evidence.expected)
    note = "each quantised op is within a rounding of what its scales give"
    if agrees_tightly(audited.result, actual):
        return Ruling(Answer.PASS, notes=(note,), sharpness=sharpness)
    if is_inexact(actual.dtype) and audited.result.shape == actual.shape and not case.misplaced:
        own, theirs = (residuals.relative_error(x, widen(audited.result)) for x in sides)
        if own <= (most := max(limits.LIKE_AUDITED * theirs, limits.HARMLESS)) <= limits.BLUNT:
            return Ruling(Answer.PASS, notes=(note,), sharpness=max(sharpness, most))
        if own > max(limits.WORSE_REFERENCE * theirs, limits.BLUNT):
            return _fault_of_fusion(case, None)
    return cannot_tell(
        "each op is right on its own, but they give another result together, and one rounding can "
        "move a quantised value by a whole step"
    )


def _fault_of_fusion(case: Case, wrong: Array | None) -> Ruling:
    if Cause.RARE_DRAW in case.evidence.causes:
        return drew_others(case.evidence.random_op)
    if op := case.evidence.causes.get(Cause.NO_BOUND):
        if without_referee(case.evidence.expected, case.actual) is not Answer.FAIL:
            name = case.evidence.runs.describe(op)
            return cannot_tell(
                f"it depends on {name}, and Lockstep has no rule for how that rounds"
            )
    reason = (
        "Each op is right when its result is returned too, so the fault is in fusing them, or in "
        "how results are passed."
    )
    return mismatch(case, reason, wrong)


def _narrow_habits(case: Case) -> list[str]:
    """For each type in which this backend may do the call's sums, the words that say so."""
    known = [own for own in quirks.ALWAYS_NARROW if own in case.quirks]
    return sorted(
        quirks.NARROW_PRODUCTS.habit.format(type=dtype)
        for rule, dtype in case.evidence.runs.exact.ops
        if dtype in quirks.NARROW
        if rule.is_narrow or any(rule in own.ops for own in known)
    )


def _without_audit(case: Case, reason: str) -> Ruling:
    evidence, actual = _with_quirks(case), case.actual
    if not (case.is_discrete or (evidence.decides and evidence.beyond_good_kernel(actual).any())):
        return _rounding_without_audit(case, evidence, reason)
    differs = (actual != evidence.expected).reshape(-1)
    may_be_poor = evidence.runs.exact.is_wide or bool(_narrow_habits(case))
    followed = evidence.explain_by_ties(actual, differs, may_be_poor)
    if followed.wrong.any():
        return mismatch(case, reason, followed.wrong)
    if followed.doubtful.any():
        return _NO_ANSWER
    tipped = followed.values.reshape(actual.shape)
    count = int(np.sum(differs if case.is_discrete else tipped != evidence.exact))
    notes = (ties_note(case, count),) * bool(count)
    if case.is_discrete:
        return Ruling(Answer.PASS, notes=notes)
    ruling = _rounding_without_audit(case, evidence.replace(tipped=tipped), reason)
    return replace(ruling, notes=notes) if notes and ruling.answer is Answer.PASS else ruling


def _rounding_without_audit(case: Case, evidence: Evidence, reason: str) -> Ruling:
    """`evidence` allows for the backend's quirks and ties."""
    actual, plain, habits = case.actual, evidence.replace(quirks=()), _narrow_habits(case)
    if plain.reference_is_off:
        if plain.against_good_kernel(actual, slack=limits.DEVIATIONS).passes:
            if without_referee(evidence.expected, actual) is not Answer.PASS:
                return replace(mismatch(case, reason), reference_is_off=True)
        return cannot_tell(f"{case.reference} is further from float64 than rounding explains")
    if (wrong := evidence.beyond_poorest_kernel(actual)).any():
        return mismatch(case, reason, wrong)
    is_wide, coarse = plain.runs.exact.is_wide, limits.COARSE_EPS * plain.precision.eps
    fit = plain.against_good_kernel(actual, slack=limits.slack(is_wide))
    cause = "no audit could run, and honest kernels could explain that"
    if _is_sharp(plain, actual, fit):
        is_lucky = fit.needs_experiment and plain.runs.exact.has_sums and not case.is_shipped_file
        return _NO_ANSWER if is_lucky else agreement(case, fit, cause)
    if evidence.quirks and plain.beyond_poorest_kernel(actual).any():
        habits += [quirk.habit for quirk in evidence.quirks]
    elif is_wide and residuals.relative_error(actual, plain.exact) <= coarse:
        if not plain.is_visibly_off(actual, plain.exact):
            return agreement(case, Fit(True, coarse), cause)
    if habits and (fit := _against_poorest(evidence, actual)).passes:
        return agreement(case, fit, f"no audit could run, and it {habits[0]}", always_note=True)
    return _NO_ANSWER


def _against_poorest(evidence: Evidence, actual: Array) -> Fit:
    """For a backend with a quirk. Poor kernels err at random, and so do not scale a result."""
    own = residuals.measure(actual, evidence.exact, evidence.size)
    size = max(float(np.linalg.norm(np.nan_to_num(evidence.exact))), 1e-300)
    sharpness = limits.POOREST_MARGIN * float(np.linalg.norm(evidence.worst())) / size
    is_scaled = own.is_a_scaling and abs(own.bias) > evidence.precision.eps
    is_sharp = sharpness <= limits.BLUNT or own.relative <= limits.BLUNT / 2
    passes = is_sharp and not (is_scaled or evidence.is_visibly_off(actual, evidence.exact))
    return Fit(passes, min(sharpness, limits.BLUNT), own)
