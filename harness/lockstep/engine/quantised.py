"""Judges a quantised program by its quality, against a bar from its own scheme's rounding."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from lockstep.arrays import Array
from lockstep.compare.quality import FEW_VALUES, LEAST_SNR, USUAL_SNR, Quality, Thresholds
from lockstep.compare.verdict import Finding
from lockstep.console import plural
from lockstep.errors import UnavailableError
from lockstep.outcome import Failure, Stage
from lockstep.record.call import Call

if TYPE_CHECKING:
    from lockstep.engine.comparison import Comparison
    from lockstep.engine.session import Session

CALIBRATION_SAMPLES = 100
"""The fewest that TensorFlow's guide recommends."""

_STATE_FACTOR = 4.0
"""The noise is predicted for one call. Variables carry it on, to about this many times as much."""


def set_fair_bars(
    quality: Quality,
    session: Session,
    backend: str,
    calls: Mapping[Call, float],
    generated: bool = False,
) -> list[str]:
    """Sets the bar of each output from some of the calls that it pooled. Returns any notes.

    Each call comes with how many samples it stands for.
    """
    if quality.thresholds.min_snr is not None or not calls:
        return []
    bars = dict.fromkeys(quality.paths, LEAST_SNR)
    if all(quality.snr_of(path) >= bar for path, bar in bars.items()):
        graph = next(iter(calls)).graph
        alike = {call: weight for call, weight in calls.items() if call.graph is graph}
        question = {"question": "noise", "generated": generated, "weights": list(alike.values())}
        answer = session.inspect(list(alike), backend, question)
        if isinstance(answer, Failure):
            if answer.stage is Stage.UNAVAILABLE:
                raise UnavailableError.of(backend, answer)
            why = answer.summary.rstrip(".")
            return [f"its bar is {USUAL_SNR:g} dB, as no fair one could be worked out ({why})"]
        for path, (signal, noise) in zip(graph.outputs, answer[0]["powers"], strict=False):
            if path in bars and graph.written:
                noise *= _STATE_FACTOR * max(1, quality.signal(path) / (signal or 1))
            if path in bars:
                bars[path] = quality.fair_bar(path, noise)
        bars = {path: bar for path, bar in bars.items() if path in graph.outputs}
    quality.thresholds = dataclasses.replace(quality.thresholds, bars=bars)
    return []


def summary(quality: Quality, scheme: str) -> str:
    path = quality.weakest
    kind = f"The file is quantised ({scheme}). " if scheme else ""
    needs = f"It needs an SNR of {quality.thresholds.bar(path):g} dB in {path}"
    return f"{kind}{needs}, and has {quality.snr_of(path):.1f}"


def sharpness(quality: Quality, path: str) -> float:
    """The error, as a share of the signal, that would just fail."""
    return float(f"{min(10 ** (-quality.thresholds.bar(path) / 20), 1.0):.2g}")


def is_poor(quality: Quality) -> bool:
    return quality.thresholds.min_snr is None and quality.snr < USUAL_SNR


def warnings_of(quality: Quality) -> list[str]:
    found = ["the error is larger than the effect that the inputs have"]
    found = found * quality.error_exceeds_input_effect
    for path in (path for path in quality.paths if 0 < quality.count(path) < FEW_VALUES):
        values = plural(quality.count(path), "value")
        found.append(f"{path} has only {values} in all, which say little of its SNR. Add samples")
    if is_poor(quality) and not quality.shortfalls():
        found.append(
            f"quantisation itself leaves this model only {quality.snr:.1f} dB. If that is enough, "
            "say so with --min_snr"
        )
    return found


def for_calibration(samples: Sequence[tuple[Array, ...]]) -> list[tuple[Array, ...]]:
    """TensorFlow 2.22's calibrator resizes one input at a time, and fails while they do not fit
    each other. So several inputs must keep their shapes, and the most common ones are taken."""
    shapes = [tuple(value.shape for value in args) for args in samples]
    ((common, _),) = Counter(shapes).most_common(1)
    return [
        args for args, own in zip(samples, shapes, strict=True) if own == common or len(own) < 2
    ]


def calibration_warnings(count: int) -> list[str]:
    if count >= CALIBRATION_SAMPLES:
        return []
    return [
        f"it was calibrated on only {plural(count, 'sample')}, so its ranges fit those alone. "
        f"Calibration needs {CALIBRATION_SAMPLES} or more"
    ]


def judge_one_call(
    comparison: Comparison, backend: str, findings: Sequence[Finding]
) -> tuple[list[Finding], list[str], list[str]]:
    """Takes the findings of float outputs whose types agree. Returns them judged by quality, and
    then notes and warnings."""
    thresholds, scheme = comparison.quality.get(backend), comparison.outcomes[backend].scheme
    quality = Quality(thresholds or Thresholds())
    expected, actual = map(comparison.results, (comparison.reference, backend))
    for finding in findings:
        quality.add(finding.path, expected[finding.path], actual[finding.path])
    calls = {} if thresholds else {comparison.call: 1.0}
    notes = set_fair_bars(quality, comparison.session, backend, calls)
    problems = {s.path: s.text for s in reversed(quality.shortfalls(scheme))}
    judged = [
        dataclasses.replace(
            finding,
            agrees=finding.path not in problems,
            problem=problems.get(finding.path, ""),
            by_quality=True,
            wrong_bits=None,
            sharpness=sharpness(quality, finding.path),
        )
        for finding in findings
    ]
    return judged, notes + [summary(quality, scheme)] * (not problems), warnings_of(quality)
