"""Judges a quantised program by its quality, against a bar from its own scheme's rounding."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array
from lockstep.compare.parts import AxisFacts
from lockstep.compare.quality import LEAST_SNR, STATE_A_METRIC, USUAL_SNR, Quality, Thresholds
from lockstep.compare.tolerance import ANY_FINITE
from lockstep.compare.verdict import Finding
from lockstep.console import plural
from lockstep.engine.runners import Run, Runners
from lockstep.errors import UnavailableError
from lockstep.outcome import Failure, Stage
from lockstep.record.call import Call

CALIBRATION_SAMPLES = 100
"""The fewest that TensorFlow's guide recommends."""

_STATE_FACTOR = 4.0
"""The noise is predicted for one call. Variables carry it on, to about this many times as much."""


_MOST_TIES = 1 / 3
"""Of an integer output's values. If more of them flip, the scores behind them say too little."""


def _ask(
    runners: Runners,
    calls: Sequence[Call],
    backend: str,
    question: Mapping[str, Any],
    more: Sequence[Array] = (),
) -> Mapping[str, Any] | str:
    """The file's answer, or why there is none."""
    answer = runners.backend(backend).inspect(calls, dict(question), more)
    if isinstance(answer, Failure) and answer.stage is Stage.UNAVAILABLE:
        raise UnavailableError.of(backend, answer)
    return answer.summary.rstrip(".") if isinstance(answer, Failure) else answer[0]


def set_fair_bars(
    quality: Quality,
    runners: Runners,
    backend: str,
    calls: Mapping[Call, float],
    generated: bool = False,
) -> None:
    """Sets the bar of each output and each of its parts, from some of the calls that it pooled.

    Each call comes with how many samples it stands for. Bars that are stated or set already stay.
    """
    limits, program = quality.thresholds, next(iter(calls)).program
    has_bars = limits.min_snr is not None or bool(limits.signals)
    if not has_bars:
        bars = dict.fromkeys(quality.paths, LEAST_SNR)
        quality.thresholds = dataclasses.replace(limits, bars=bars)
    if any(quality.snr_of(path) < quality.thresholds.bar(path) for path in quality.paths):
        return
    alike = {call: weight for call, weight in calls.items() if call.program is program}
    question = {"question": "noise", "generated": generated, "weights": list(alike.values())}
    if isinstance(answer := _ask(runners, list(alike), backend, question), str):
        quality.unknown = f"no fair bar could be worked out ({answer})"
        quality.thresholds = limits if limits.stated else quality.thresholds
        return
    if answer.get("hides_ranges") and is_poor(quality):
        quality.unknown = (
            f"its SNR is only {quality.snr:.1f} dB, and it has ranges inside a loop or a fused "
            "LSTM, where a wrong one cannot be told from rounding"
        )
    for own in answer.get("axes", ()):
        paths = dict(enumerate(program.outputs))
        if axis := quality.axes.get(
            (paths.get(own["output"], ""), own["axis"], len(own["pieces"]))
        ):
            # The noise is predicted from the first values of the variables.
            noise = () if program.written else own["noise"]
            axis.facts = AxisFacts(noise, own["pieces"], own["names"], own["step"])
    if not has_bars:
        bars = {}
        for path, (signal, noise) in zip(program.outputs, answer["powers"], strict=False):
            if path in quality.paths:
                carried = _STATE_FACTOR * max(1, quality.signal(path) / (signal or 1))
                bars[path] = quality.fair_bar(path, noise * (carried if program.written else 1))
        quality.thresholds = dataclasses.replace(limits, bars=bars)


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
    if not is_poor(quality) or quality.shortfalls() or quality.doubts():
        return []
    return [
        f"quantisation itself leaves this model only {quality.snr:.1f} dB. If that is enough, say "
        "so with --min_snr"
    ]


class Flips:
    """How many values of each integer output differ from the reference's, over all samples."""

    def __init__(self) -> None:
        self._sums: dict[str, Array] = {}

    def add(self, run: Run, backend: str) -> None:
        expected = run.results(run.reference)
        for path, value in run.results(backend).items():
            if value.dtype.kind in "biu" and value.shape == expected[path].shape:
                a, b = expected[path].astype(float), value.astype(float)
                sums = [a.size, np.sum(a != b), a.sum(), np.sum(a**2), np.sum((a - b) ** 2)]
                self._sums[path] = self._sums.get(path, 0) + np.array(sums)

    def doubts(self) -> dict[str, str]:
        """A count or a rounded amount may be a little off in every value, and still be right."""
        return {
            path: f"{flips:.0f} of the {count:.0f} values of {path} differ. Rounding can flip "
            "each, so the scores behind them say too little. Check the scores instead."
            for path, (count, flips, total, squares, errors) in self._sums.items()
            if flips > max(_MOST_TIES * count, 3) and 4 * errors > squares - total**2 / count
        }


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


def judge_findings(
    run: Run, backend: str, findings: Sequence[Finding], by_quality: Collection[str]
) -> tuple[list[Finding], list[str], list[str]]:
    """Judges the outputs in `by_quality`, whose findings are so far only for `ANY_FINITE`, and the
    ties in integer outputs. Returns all the findings, and then notes and warnings."""
    judged, notes, warnings = {f.path: f for f in findings}, list[str](), list[str]()
    if floats := [f for f in findings if f.path in by_quality and f.inexact and f.agrees]:
        own, notes, warnings = _judge_floats(run, backend, floats)
        judged.update({finding.path: finding for finding in own})
    results, outputs = run.results(backend), run.call.program.outputs
    differing = [
        f
        for f in findings
        if f.differing and not (f.agrees or f.problem) and f.tolerance == ANY_FINITE
        if f.path in outputs and results[f.path].dtype.kind in "biu"
    ]
    if differing and run.outcomes[backend].scheme:
        own = _judge_ties(run, backend, differing)
        judged.update({finding.path: finding for finding in own})
        notes += tie_notes(own)
    return list(judged.values()), notes, warnings


def tie_notes(findings: Sequence[Finding]) -> list[str]:
    tied = (f.path for f in findings if f.agrees and f.by_quality and not f.inexact)
    return [f"{path} differs only where rounding flips a near-tie" for path in tied]


def _judge_floats(
    run: Run, backend: str, findings: Sequence[Finding]
) -> tuple[list[Finding], list[str], list[str]]:
    thresholds, scheme = run.quality.get(backend), run.outcomes[backend].scheme
    quality = Quality(thresholds or Thresholds())
    expected, actual = map(run.results, (run.reference, backend))
    for finding in findings:
        quality.add(finding.path, expected[finding.path], actual[finding.path])
    if scheme:
        set_fair_bars(quality, run.runners, backend, {run.call: 1.0})
    problems = {s.path: s.text for s in reversed(quality.shortfalls(scheme))}
    # One sample of many has been judged with the others already.
    doubts = {} if thresholds else {p: t for p, t in quality.doubts().items() if p not in problems}
    judged = [
        dataclasses.replace(
            finding,
            agrees=finding.path not in problems and finding.path not in doubts,
            problem=problems.get(finding.path, f"SNR {quality.snr_of(finding.path):.1f} dB")
            * (finding.path in problems or finding.path in doubts),
            unknown=doubts.get(finding.path, "").replace(STATE_A_METRIC, "state a tolerance"),
            by_quality=True,
            wrong_bits=None,
            sharpness=sharpness(quality, finding.path),
        )
        for finding in findings
    ]
    return judged, [summary(quality, scheme)] * (not problems and not doubts), warnings_of(quality)


def _judge_ties(run: Run, backend: str, findings: Sequence[Finding]) -> list[Finding]:
    call, sides = run.call, [*map(run.results, (run.reference, backend))]
    numbers = [list(call.program.outputs).index(finding.path) for finding in findings]
    arrays = [side[finding.path] for finding in findings for side in sides]
    answer = _ask(run.runners, [call], backend, {"question": "ties", "outputs": numbers}, arrays)
    if call.program.written and not isinstance(answer, str) and any(answer["unexplained"]):
        is_first = all(
            call.state_on(run.reference)[n] is call.initial[n] for n in call.program.written
        )
        answer = answer if is_first else "its ops can be run only from its first variables"
    if isinstance(answer, str):
        why = f"a near-tie may explain it, which could not be checked ({answer}). Check the scores."
        return [dataclasses.replace(finding, unknown=why) for finding in findings]
    (flips := Flips()).add(run, backend)
    doubts, judged = flips.doubts(), list(findings)
    for number, (finding, count) in enumerate(zip(findings, answer["unexplained"], strict=False)):
        if not count and finding.path in doubts:
            judged[number] = dataclasses.replace(finding, unknown=doubts[finding.path])
        elif not count:
            tied: dict[str, Any] = {"differing": 0, "worst": (), "wrong_bits": None, "ruling": None}
            judged[number] = dataclasses.replace(
                finding, agrees=True, unknown="", by_quality=True, **tied
            )
    return judged
