"""Judges a call: each backend against the reference."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from lockstep.arrays import dtype_name, is_inexact, widen
from lockstep.compare import residuals
from lockstep.compare.outputs import compare_output
from lockstep.compare.precision import FLOAT16_LEAST_NORMAL, flushing_float16
from lockstep.compare.tolerance import ANY_FINITE, Tolerance, governing
from lockstep.compare.verdict import Finding, Ruling, Verdict
from lockstep.console import plural
from lockstep.engine import quantised
from lockstep.engine.evaluation import CannotDecide
from lockstep.engine.referee import Referee
from lockstep.engine.sum_probe import CannotAudit
from lockstep.errors import UnavailableError
from lockstep.model import stablehlo_ops
from lockstep.outcome import Outcome

if TYPE_CHECKING:
    from lockstep.engine.comparison import Comparison

AUDIT = "--audit:"
"""Stands for the path in the finding that lists the ops at fault."""
AUDIT_FAULTS_SHOWN = 10

MOST_FLUSHED = 0.01
"""The error, relative to a whole result, up to which flushed float16 subnormals are no fault."""

EMPTY_RESULT = "the result is empty"
NOTHING_TO_COMPUTE = (
    "its arguments are baked in as constants, so the backend has nothing to compute"
)
NO_REFEREE = "with no source model, the float64 referee is absent"
_ALL_XLA = (
    "it holds an XlaCallModule op that cannot be opened. TensorFlow runs that op on XLA, so the "
    "reference is XLA too, and neither the referee nor locate can see inside it"
)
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
            if _may_be_flushing(comparison, name, verdicts[name]):
                verdicts[name] = _allow_for_flushing(comparison, referee, name, verdicts[name])
        except UnavailableError as error:
            # A result that could not be judged is no result. A weaker test must not pass it.
            comparison.outcomes[error.backend] = Outcome(failure=error.failure)
            if error.backend == comparison.reference:
                return {}
    return verdicts


def _may_be_flushing(comparison: Comparison, backend: str, verdict: Verdict) -> bool:
    session = comparison.session
    if not any(finding.ruling and not finding.agrees for finding in verdict.findings):
        return False
    names = (name for name in (backend, session.reference) if not session.backends[name].is_tf)
    started = (session.client(name).ready for name in names)
    if not any(ready and ready.info.may_flush_float16 for ready in started):
        return False
    values = *comparison.call.values(backend), *comparison.results(backend).values()
    has_float16 = any(value is not None and value.dtype == np.float16 for value in values)
    return has_float16 or "Cast" in stablehlo_ops.kinds_of(comparison.call.graph)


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
    errors = (residuals.measure(a, widen(b), lambda _, y: np.ones(1)).relative for a, b in pairs)
    cause = f"float16 values below {FLOAT16_LEAST_NORMAL:.1e} to zero"
    if (error := max(errors, default=0.0)) <= MOST_FLUSHED:
        note = f"it agrees only as a device that flushes {cause}. Its error is {error:.1e}"
        return replace(second, notes=(*second.notes, note))
    note = f"This device may flush {cause}, which would explain it. Use larger values, or float32."
    return replace(first, notes=(*first.notes, note))


def _judge_backend(comparison: Comparison, referee: Referee, backend: str) -> Verdict:
    reference, outputs = comparison.reference, comparison.call.graph.outputs
    outcome, findings = comparison.outcomes[backend], []
    expected, actual = comparison.results(reference), comparison.results(backend)
    # Without input values, there are no better ones that a warning could ask for.
    has_inputs = any(value.size for value in comparison.call.args)
    judges_quality, by_quality = bool(outcome.scheme or backend in comparison.quality), set()
    for path in outputs if outcome.hides_variables else expected:
        value, is_output = expected[path], path in outputs
        limits = governing(comparison.rules, path, backend, dtype_name(value.dtype), is_output)
        if judges_quality and limits == Tolerance() and is_inexact(value.dtype):
            limits = ANY_FINITE
            by_quality.add(path)
        inquire = functools.partial(referee.rule, backend, path)
        findings.append(
            compare_output(path, value, actual[path], limits, inquire, is_output and has_inputs)
        )
    notes, warnings = _ranked_only(comparison, findings)
    if pooled := [finding for finding in findings if finding.path in by_quality and finding.agrees]:
        judged, own_notes, own_warnings = quantised.judge_one_call(comparison, backend, pooled)
        findings = [next((own for own in judged if own.path == f.path), f) for f in findings]
        notes, warnings = notes + own_notes, warnings + own_warnings
    warnings += _warnings(comparison, backend, findings)
    if comparison.audits and not comparison.session.backends[backend].is_tf:
        try:
            referee.budget.begin(f"--audit of {comparison.call.title}")
            if faults := referee.audit(backend).faults:
                problem, reason = (
                    f"{plural(len(faults), 'op')} at fault",
                    "\n".join(faults[:AUDIT_FAULTS_SHOWN]),
                )
                findings.append(Finding(AUDIT, "", False, problem, ruling=Ruling(False, reason)))
        except (CannotAudit, CannotDecide) as error:
            warnings.append(f"--audit could not judge the ops: {error}")
    agreed = (finding.ruling for finding in findings if finding.agrees and finding.ruling)
    notes += [NO_REFEREE] * comparison.call.graph.has_no_ops
    notes = [*outcome.notes, *(note for ruling in agreed for note in ruling.notes), *notes]
    if not all(finding.agrees for finding in findings):
        notes += [*_earlier_differences(comparison, backend), *referee.likely_causes]
        notes += outcome.known_limits
    notes += _reference_notes(reference, findings)
    return Verdict(tuple(findings), tuple(dict.fromkeys(notes)), tuple(warnings))


def mismatch_kind(verdict: Verdict) -> str:
    """The gravest way in which a backend disagrees: `shape`, `dtype`, `nan` or `value`."""
    wrong = [finding for finding in verdict.findings if not finding.agrees]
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
    if why := stablehlo_ops.why_closed(comparison.call.graph):
        warnings.append(f"{_ALL_XLA}. {why.rstrip('.')}")
    on_xla = comparison.outcomes[reference].ops_on_xla
    if on_xla and specs[backend].family == "tf_xla":
        warnings.append(
            f"XLA is compared with itself in {', '.join(on_xla)}, as the reference has no kernel"
        )
    if comparison.session.calibrates(backend):
        warnings += quantised.calibration_warnings(len(comparison.call.calibration) or 1)
    if specs[backend].computes_like(specs[reference]):
        warnings.append(f"{backend} is the reference, {reference}, under another name")
    return warnings
