"""Judges a call: each backend against the reference."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from lockstep.arrays import dtype_name, is_inexact, widen
from lockstep.backends.registry import JAX
from lockstep.compare.precision import flushing_float16
from lockstep.compare.tolerance import ANY_FINITE, Tolerance, governing
from lockstep.compare.verdict import Answer, Finding, Verdict
from lockstep.console import plural
from lockstep.engine import quantised
from lockstep.engine.referee import Referee
from lockstep.errors import UnavailableError
from lockstep.judge import limits, quirks, residuals
from lockstep.judge.outputs import compare_output
from lockstep.model import stablehlo_ops
from lockstep.outcome import Outcome

if TYPE_CHECKING:
    from lockstep.comparison import Comparison

AUDIT = "--audit:"
"""Stands for the path in the finding that lists the ops at fault."""
AUDIT_FAULTS_SHOWN = 10

EMPTY_RESULT = "the result is empty"
NOTHING_TO_COMPUTE = (
    "its arguments are baked in as constants, so the backend has nothing to compute"
)
NO_REFEREE = "with no source model, the float64 referee is absent"
_ALL_XLA = (
    "it holds an XlaCallModule op that cannot be opened, so the reference runs that op on XLA too, "
    "and XLA is compared with itself. {why}. Compare it on a backend that is not XLA."
)
_OP_ON_XLA = (
    "the reference has no kernel for {ops} and gives it to XLA, so XLA is compared with itself. "
    "Compare it on a backend that is not XLA."
)
_NOT_COMPILED = "stablehlo.custom_call lapack_", "stablehlo.rng"
"""Ops whose results XLA's compiler cannot get wrong: a library's, and any random numbers."""
_OTHER_ARGUMENTS = (
    "its arguments differ from the reference's. They come from its own earlier results, or from "
    "random numbers that set_random_seed does not reset."
)


def judge(comparison: Comparison) -> dict[str, Verdict]:
    """A verdict for each backend that gave a result. None if the reference gave no result."""
    reference = comparison.reference
    if reference not in comparison.outcomes or reference in comparison.failures:
        return {}
    referee = Referee(comparison)
    try:
        return _judge_all(comparison, referee)
    finally:
        referee.budget.end()


def _judge_all(comparison: Comparison, referee: Referee) -> dict[str, Verdict]:
    verdicts = {}
    for name in (name for name in comparison.targets if name not in comparison.failures):
        try:
            verdicts[name] = _judge_backend(comparison, referee, name)
            if _may_be_flushing(referee, name, verdicts[name]):
                verdicts[name] = _allow_for_flushing(comparison, referee, name, verdicts[name])
        except UnavailableError as error:
            # A result that could not be judged is no result. A weaker test must not pass it.
            comparison.outcomes[error.backend] = Outcome(failure=error.failure)
            if error.backend == comparison.reference:
                return {}
    return verdicts


def _may_be_flushing(referee: Referee, backend: str, verdict: Verdict) -> bool:
    comparison = referee.comparison
    if not any(finding.ruling and not finding.agrees for finding in verdict.findings):
        return False
    sides = backend, comparison.reference
    if not any(quirks.FLUSHED_FLOAT16 in referee.quirks_of(name) for name in sides):
        return False
    values = *comparison.call.values(backend), *comparison.results(backend).values()
    has_float16 = any(value is not None and value.dtype == np.float16 for value in values)
    return has_float16 or "Cast" in stablehlo_ops.kinds_of(comparison.call.program)


def _allow_for_flushing(
    comparison: Comparison, referee: Referee, backend: str, first: Verdict
) -> Verdict:
    """Judges again, with float16's subnormals as underflow. So a result that needs no such
    allowance gets none, and one that flushing has ruined still fails."""
    again = Referee(comparison)
    again.budget = referee.budget
    with flushing_float16():
        second = _judge_backend(comparison, again, backend)
    if not second.agrees:
        return first
    expected, actual = comparison.results(comparison.reference), comparison.results(backend)
    paths = (f.path for f in first.findings if not f.agrees and f.path in expected)
    pairs = ((actual[path], expected[path]) for path in paths if is_inexact(actual[path].dtype))
    errors = (residuals.relative_error(a, widen(b)) for a, b in pairs)
    habit = quirks.FLUSHED_FLOAT16.habit
    if (error := max(errors, default=0.0)) <= limits.MOST_FLUSHED:
        note = f"it agrees only as a device that {habit}. Its error is {error:.1e}"
        return replace(second, notes=(*second.notes, note))
    note = "This device may flush tiny float16 values to zero. Use larger values, or float32."
    return replace(first, notes=(*first.notes, note))


def _judge_backend(comparison: Comparison, referee: Referee, backend: str) -> Verdict:
    reference, outputs = comparison.reference, comparison.call.program.outputs
    outcome, findings = comparison.outcomes[backend], []
    expected, actual = comparison.results(reference), comparison.results(backend)
    # Without input values, there are no better ones that a warning could ask for.
    has_inputs = any(value.size for value in comparison.call.args)
    judges_quality, by_quality = bool(outcome.scheme or backend in comparison.quality), set()
    for path in outputs if outcome.hides_variables else expected:
        value, is_output = expected[path], path in outputs
        stated = governing(comparison.rules, path, backend, dtype_name(value.dtype), is_output)
        if judges_quality and stated == Tolerance() and (outcome.scheme or is_inexact(value.dtype)):
            stated = ANY_FINITE
            by_quality.add(path)
        inquire = functools.partial(referee.rule, backend, path)
        findings.append(
            compare_output(path, value, actual[path], stated, inquire, is_output and has_inputs)
        )
    notes, warnings = _ranked_only(comparison, findings)
    if judges_quality:
        findings, own_notes, own_warnings = quantised.judge_findings(
            comparison, backend, findings, by_quality
        )
        notes, warnings = notes + own_notes, warnings + own_warnings
    warnings += _warnings(comparison, backend, findings)
    findings += _untested(comparison, backend)
    if comparison.audits and not comparison.session.backends[backend].is_source:
        findings += _of_every_op(referee, backend)
    agreed = (finding.ruling for finding in findings if finding.agrees and finding.ruling)
    notes += [NO_REFEREE] * comparison.call.program.has_no_ops
    notes = [*outcome.notes, *(note for ruling in agreed for note in ruling.notes), *notes]
    if any(finding.fails for finding in findings):
        notes += [*_earlier_differences(comparison, backend), *referee.likely_causes]
        notes += outcome.known_limits
    notes += _reference_notes(reference, findings)
    return Verdict(tuple(findings), tuple(dict.fromkeys(notes)), tuple(warnings))


def _untested(comparison: Comparison, backend: str) -> list[Finding]:
    """Equal values prove nothing where the thing under test did not compute them, or did both."""
    specs, why = comparison.session.backends, comparison.outcomes[backend].untested
    if specs[backend].family in ("tf_xla", JAX) and specs[comparison.reference].is_source:
        if closed := stablehlo_ops.why_closed(comparison.call.program):
            why = _ALL_XLA.format(why=closed.rstrip("."))
        on_xla = comparison.outcomes[comparison.reference].ops_on_xla
        if compiled := [op for op in on_xla if not op.startswith(_NOT_COMPILED)]:
            why = _OP_ON_XLA.format(ops=", ".join(compiled))
    return [Finding("the call", "", False, "was not tested", unknown=why)] * bool(why)


def _of_every_op(referee: Referee, backend: str) -> list[Finding]:
    ruling = referee.rule_on_every_op(backend)
    if ruling.answer is Answer.UNKNOWN:
        return [Finding(AUDIT, "", False, "could not judge every op", unknown=ruling.reason)]
    faults = ruling.reason.splitlines()
    ruling = replace(ruling, reason="\n".join(faults[:AUDIT_FAULTS_SHOWN]))
    problem = f"{plural(len(faults), 'op')} at fault"
    return [Finding(AUDIT, "", False, problem, ruling=ruling)] * bool(faults)


def mismatch_kind(verdict: Verdict) -> str:
    """The gravest way in which a backend disagrees: `shape`, `dtype`, `nan` or `value`."""
    wrong = [finding for finding in verdict.findings if finding.fails]
    kinds = {f.wrong_type or ("nan" if f.misplaced else "value") for f in wrong}
    return next(kind for kind in ("shape", "dtype", "nan", "value") if kind in kinds)


def _earlier_differences(comparison: Comparison, backend: str) -> list[str]:
    call, reference = comparison.call, comparison.reference
    notes = [] if call.same_args(backend, reference) else [_OTHER_ARGUMENTS]
    own, theirs = call.state_on(backend), call.state_on(reference)
    if not call.in_step(backend, reference):
        if differing := [name for name in own if not np.array_equal(own[name], theirs[name])]:
            notes.append(
                f"{', '.join(differing[:4])} already differed before this call. An earlier call "
                "failed, was ignored, or did not run on both backends."
            )
    return notes


def _reference_notes(reference: str, findings: Sequence[Finding]) -> list[str]:
    return [
        f"{f.path} is nearer to float64 here (off by {f.ruling.backend_error:.1e} of its size). "
        f"The reference, {reference}, is the side that is off, by {f.ruling.reference_error:.1e}."
        for f in findings
        if f.agrees and f.ruling and f.ruling.reference_is_off
    ][:1]


def _ranked_only(
    comparison: Comparison, findings: Sequence[Finding]
) -> tuple[list[str], list[str]]:
    """A note for each output whose values `top_k` leaves unchecked.

    It is a warning instead where a rule that names no output does that to several.
    """
    paths = [f.path for f in findings if f.unit != "values" and not f.tolerance.bounds_values]
    naming = [r for level in comparison.rules for r in level if r.top_k and r.output is not None]
    notes, warnings = [], []
    for path in paths:
        text = f"top_k compares the order of {path} and leaves its values unchecked"
        if len(paths) > 1 and not any(rule.covers(path) for rule in naming):
            warnings.append(f"{text}. Name the outputs to rank with Tolerance(output=...)")
        else:
            notes.append(text)
    return notes, warnings


def _warnings(comparison: Comparison, backend: str, findings: Sequence[Finding]) -> list[str]:
    specs, reference = comparison.session.backends, comparison.reference
    warnings = [finding.vacuous for finding in findings if finding.vacuous]
    if not any(finding.total or finding.problem for finding in findings):
        warnings.append(EMPTY_RESULT if findings else "it returns and updates nothing")
    if comparison.outcomes[backend].precomputed:
        warnings.append(NOTHING_TO_COMPUTE)
    if why := stablehlo_ops.why_closed(comparison.call.program):
        closed = (
            "it holds an XlaCallModule op that cannot be opened, where the reference is XLA too"
        )
        warnings.append(f"{closed}. {why.rstrip('.')}")
    on_xla = comparison.outcomes[reference].ops_on_xla
    if on_xla and specs[backend].family in ("tf_xla", JAX):
        warnings.append(f"both sides take {', '.join(on_xla)} from the same library")
    if comparison.session.calibrates(backend):
        warnings += quantised.calibration_warnings(len(comparison.call.calibration) or 1)
    if specs[backend].computes_like(specs[reference]):
        warnings.append(f"{backend} is the reference, {reference}, under another name")
    return warnings
