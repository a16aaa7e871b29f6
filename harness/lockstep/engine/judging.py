"""Judges a call: each backend against the reference."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lockstep.arrays import dtype_name, is_inexact, widen
from lockstep.backends.registry import JAX, family_of
from lockstep.compare.precision import flushing_float16
from lockstep.compare.tolerance import ANY_FINITE, Tolerance, governing
from lockstep.compare.verdict import Answer, Finding, Verdict
from lockstep.console import plural
from lockstep.engine import quantised
from lockstep.engine.referee import Referee
from lockstep.engine.runners import Run
from lockstep.errors import UnavailableError
from lockstep.ir.ops import Trait
from lockstep.judge import limits, quirks, residuals
from lockstep.judge.outputs import compare_output
from lockstep.outcome import Outcome

AUDIT = "--audit:"
"""Stands for the path in the finding that lists the ops at fault."""
AUDIT_FAULTS_SHOWN = 10

EMPTY_RESULT = "the result is empty"
NOTHING_TO_COMPUTE = (
    "its arguments are baked in as constants, so the backend has nothing to compute"
)
_ALL_XLA = (
    "it holds a StableHLO module that cannot be opened, so the reference runs that on XLA too, "
    "and XLA is compared with itself. {why}. Compare it on a backend that is not XLA."
)
_OP_ON_XLA = (
    "the reference has no kernel for {ops} and gives it to XLA, so XLA is compared with itself. "
    "Compare it on a backend that is not XLA."
)
_BORROWED = (
    "the reference has no kernel for {ops} and runs that on this same runtime, which is thus "
    "compared with itself. Check the file as a --candidate, after the model that it was made from."
)
_NOT_COMPILED = "stablehlo.custom_call lapack_", "stablehlo.rng"
"""Ops whose results XLA's compiler cannot get wrong: a library's, and any random numbers."""
_OTHER_ARGUMENTS = (
    "its arguments differ from the reference's. They come from its own earlier results, or from "
    "random numbers that set_random_seed does not reset."
)


def judge(run: Run) -> dict[str, Verdict]:
    """A verdict for each backend that gave a result. None if the reference gave no result."""
    reference = run.reference
    if reference not in run.outcomes or reference in run.failures:
        return {}
    referee = Referee(run)
    try:
        return _judge_all(run, referee)
    finally:
        referee.budget.end()


def _judge_all(run: Run, referee: Referee) -> dict[str, Verdict]:
    verdicts = {}
    for name in (name for name in run.targets if name not in run.failures):
        try:
            verdicts[name] = _judge_backend(run, referee, name)
            if _may_be_flushing(referee, name, verdicts[name]):
                verdicts[name] = _allow_for_flushing(run, referee, name, verdicts[name])
        except UnavailableError as error:
            # A result that could not be judged is no result. A weaker test must not pass it.
            run.outcomes[error.backend] = Outcome(failure=error.failure)
            if error.backend == run.reference:
                return {}
    return verdicts


def _may_be_flushing(referee: Referee, backend: str, verdict: Verdict) -> bool:
    run = referee.run
    if not any(finding.ruling and not finding.agrees for finding in verdict.findings):
        return False
    sides = backend, run.reference
    if not any(quirks.FLUSHED_FLOAT16 in referee.quirks_of(name) for name in sides):
        return False
    values = *run.call.values(backend), *run.results(backend).values()
    has_float16 = any(value is not None and value.dtype == np.float16 for value in values)
    return has_float16 or Trait.CONVERTS in run.call.program.traits


def _allow_for_flushing(run: Run, referee: Referee, backend: str, first: Verdict) -> Verdict:
    """Judges again, with float16's subnormals as underflow. So a result that needs no such
    allowance gets none, and one that flushing has ruined still fails."""
    again = Referee(run)
    again.budget = referee.budget
    with flushing_float16():
        second = _judge_backend(run, again, backend)
    if not second.agrees:
        return first
    expected, actual = run.results(run.reference), run.results(backend)
    paths = (f.path for f in first.findings if not f.agrees and f.path in expected)
    pairs = ((actual[path], expected[path]) for path in paths if is_inexact(actual[path].dtype))
    errors = (residuals.relative_error(a, widen(b)) for a, b in pairs)
    habit = quirks.FLUSHED_FLOAT16.habit
    if (error := max(errors, default=0.0)) <= limits.MOST_FLUSHED:
        note = f"it agrees only as a device that {habit}. Its error is {error:.1e}"
        return replace(second, notes=(*second.notes, note))
    note = "This device may flush tiny float16 values to zero. Use larger values, or float32."
    return replace(first, notes=(*first.notes, note))


def _judge_backend(run: Run, referee: Referee, backend: str) -> Verdict:
    reference, outputs = run.reference, run.call.program.outputs
    outcome, findings = run.outcomes[backend], []
    expected, actual = run.results(reference), run.results(backend)
    # Without input values, there are no better ones that a warning could ask for.
    has_inputs = any(value.size for value in run.call.args)
    judges_quality, by_quality = bool(outcome.scheme or backend in run.quality), set()
    for path in outputs if outcome.hides_variables else expected:
        value, is_output = expected[path], path in outputs
        stated = governing(run.rules, path, backend, dtype_name(value.dtype), is_output)
        if judges_quality and stated == Tolerance() and (outcome.scheme or is_inexact(value.dtype)):
            stated = ANY_FINITE
            by_quality.add(path)
        inquire = functools.partial(referee.rule, backend, path)
        finding = compare_output(
            path, value, actual[path], stated, inquire, is_output and has_inputs
        )
        if finding.wrong_type == "shape":
            finding = replace(finding, unknown=referee.why_shape_is_open(path))
        findings.append(finding)
    notes, warnings = _ranked_only(run, findings)
    if judges_quality:
        findings, own_notes, own_warnings = quantised.judge_findings(
            run, backend, findings, by_quality
        )
        notes, warnings = notes + own_notes, warnings + own_warnings
    warnings += _warnings(run, backend, findings)
    findings += _untested(run, backend)
    if run.audits and not run.runners.backends[backend].is_source:
        findings += _of_every_op(referee, backend)
    agreed = (finding.ruling for finding in findings if finding.agrees and finding.ruling)
    notes = [*outcome.notes, *(note for ruling in agreed for note in ruling.notes), *notes]
    if any(finding.fails for finding in findings):
        notes += [
            *_earlier_differences(run, backend),
            *referee.likely_causes,
            *referee.out_of_range,
        ]
        notes += outcome.known_limits
    notes += [*_reference_notes(reference, findings), *run.call.program.remarks]
    return Verdict(tuple(findings), tuple(dict.fromkeys(notes)), tuple(warnings))


def _untested(run: Run, backend: str) -> list[Finding]:
    """Equal values prove nothing where the thing under test did not compute them, or did both."""
    specs, why = run.runners.backends, run.outcomes[backend].untested
    if specs[backend].family in ("tf_xla", JAX) and specs[run.reference].is_source:
        if closed := run.call.program.why_closed:
            why = _ALL_XLA.format(why=closed.rstrip("."))
        on_xla = run.outcomes[run.reference].ops_on_xla
        if compiled := [op for op in on_xla if not op.startswith(_NOT_COMPILED)]:
            why = _OP_ON_XLA.format(ops=", ".join(compiled))
    if not specs[backend].is_shipped_file and specs[run.reference].is_source:
        ready = run.runners[backend].ready
        if ops := run.call.program.borrowed.get(family_of(ready.built_in if ready else "")):
            why = _BORROWED.format(ops=", ".join(ops))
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


def _earlier_differences(run: Run, backend: str) -> list[str]:
    call, reference = run.call, run.reference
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


def _ranked_only(run: Run, findings: Sequence[Finding]) -> tuple[list[str], list[str]]:
    """A note for each output whose values `top_k` leaves unchecked.

    It is a warning instead where a rule that names no output does that to several.
    """
    paths = [f.path for f in findings if f.unit != "values" and not f.tolerance.bounds_values]
    naming = [r for level in run.rules for r in level if r.top_k and r.output is not None]
    notes, warnings = [], []
    for path in paths:
        text = f"top_k compares the order of {path} and leaves its values unchecked"
        if len(paths) > 1 and not any(rule.covers(path) for rule in naming):
            warnings.append(f"{text}. Name the outputs to rank with Tolerance(output=...)")
        else:
            notes.append(text)
    return notes, warnings


def _warnings(run: Run, backend: str, findings: Sequence[Finding]) -> list[str]:
    specs, reference = run.runners.backends, run.reference
    warnings = [finding.vacuous for finding in findings if finding.vacuous]
    if not any(finding.total or finding.problem for finding in findings):
        warnings.append(EMPTY_RESULT if findings else "it returns and updates nothing")
    if run.outcomes[backend].precomputed:
        warnings.append(NOTHING_TO_COMPUTE)
    if why := run.call.program.why_closed:
        closed = "it holds a StableHLO module that cannot be opened, where the reference is XLA too"
        warnings.append(f"{closed}. {why.rstrip('.')}")
    on_xla = run.outcomes[reference].ops_on_xla
    if on_xla and specs[backend].family in ("tf_xla", JAX):
        warnings.append(f"both sides take {', '.join(on_xla)} from the same library")
    if run.runners.calibrates(backend):
        warnings += quantised.calibration_warnings(len(run.call.calibration) or 1)
    if specs[backend].computes_like(specs[reference]):
        warnings.append(f"{backend} is the reference, {reference}, under another name")
    return warnings
