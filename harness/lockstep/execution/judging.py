"""Judges a call: each backend against the reference."""

import functools
from collections.abc import Collection

import numpy as np

from lockstep.arrays import dtype_name
from lockstep.compare.outputs import compare_output
from lockstep.compare.tolerance import Rules, Tolerance, governing
from lockstep.compare.verdict import Finding, Verdict
from lockstep.errors import UsageError, unknown
from lockstep.execution.call import Call, results_by_path
from lockstep.execution.referee import Referee
from lockstep.model.suspects import likely_causes
from lockstep.settings import Settings

EMPTY_RESULT = "the result is empty"
NOTHING_TO_COMPUTE = (
    "its arguments are baked in as constants, so the backend has nothing to compute"
)
_OTHER_ARGUMENTS = (
    "its arguments differ from the reference's. They come from its own earlier results, or from "
    "random numbers that set_random_seed does not reset."
)


def configured_tolerances(settings: Settings) -> list[Tolerance]:
    origin = f"{settings.config.path}: [[tolerances]]"
    return [Tolerance.from_json(rule, origin) for rule in settings.config.tolerances]


def judge(call: Call, rules: Rules = (), twins: Collection[str] = ()) -> dict[str, Verdict]:
    """A verdict for each backend that gave a result. `twins` are the reference by other names."""
    if call.outcomes[call.reference].failure:
        return {}
    expected = results_by_path(call.graph, call.outcomes[call.reference])
    referee = Referee(call)
    causes = functools.cache(lambda: likely_causes(call.graph, call.values(call.reference)))
    verdicts = {}
    for backend in call.targets:
        outcome = call.outcomes[backend]
        if outcome.failure:
            continue
        actual, findings = results_by_path(call.graph, outcome), []
        for path, value in expected.items():
            is_output = path in call.graph.outputs
            if outcome.hides_variables and not is_output:
                continue
            tolerance = governing(rules, path, backend, dtype_name(value.dtype), is_output)
            inquire = functools.partial(referee.inquire, backend, path, value.shape)
            findings.append(compare_output(path, value, actual[path], tolerance, inquire))
        notes = [*outcome.notes]
        if not all(finding.agrees for finding in findings):
            notes += [*_stale_state(call, backend), *causes()]
            notes += [] if call.same_args(backend) else [_OTHER_ARGUMENTS]
        notes += _reference_notes(call, findings)
        warnings = _warnings(call, backend, findings, twins)
        verdicts[backend] = Verdict(tuple(findings), tuple(notes), tuple(warnings))
    return verdicts


def check_paths(call: Call, rules: Rules) -> None:
    """A misspelt path would leave its output to another tolerance than the user meant."""
    paths = list(results_by_path(call.graph, call.outcomes[call.reference]))
    for rule in (rule for level in rules for rule in level):
        if rule.output is not None and not any(map(rule.covers, paths)):
            raise UsageError(
                f"In a tolerance for {call.title}: {unknown('output', rule.output, paths)}"
            )


def _stale_state(call: Call, backend: str) -> list[str]:
    own, theirs = call.states[backend], call.states[call.reference]
    if call.in_step(backend):
        return []
    differing = [name for name in own if not np.array_equal(own[name], theirs[name])]
    if not differing:
        return []
    return [
        f"{', '.join(differing[:4])} already differed before this call. An earlier call failed, "
        "was ignored, or did not run on both backends."
    ]


def _reference_notes(call: Call, findings: list[Finding]) -> list[str]:
    return [
        f"{f.path} is nearer to float64 here (off by {f.ruling.backend_error:.1e}). The reference, "
        f"{call.reference}, is the side that is off, by {f.ruling.reference_error:.1e}."
        for f in findings
        if f.agrees and f.ruling and f.ruling.reference_is_off
    ][:1]


def _warnings(
    call: Call, backend: str, findings: list[Finding], twins: Collection[str]
) -> list[str]:
    warnings = [finding.vacuous for finding in findings if finding.vacuous]
    if not any(finding.total or finding.problem for finding in findings):
        warnings.append(EMPTY_RESULT if findings else "it returns and updates nothing")
    if call.outcomes[backend].precomputed:
        warnings.append(NOTHING_TO_COMPUTE)
    if backend in twins:
        warnings.append(f"{backend} is the reference, {call.reference}, under another name")
    return warnings
