"""Judges a quantised program by its quality, against a bar from its own scheme's rounding."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array
from lockstep.compare.quality import (
    LEAST_SNR,
    NO_BAR,
    STATE_A_METRIC,
    USUAL_SNR,
    Quality,
    Thresholds,
    decibels,
)
from lockstep.compare.tolerance import ANY_FINITE
from lockstep.compare.verdict import Finding
from lockstep.console import plural
from lockstep.engine import own_file
from lockstep.engine.runners import Run
from lockstep.engine.views import View
from lockstep.layers import scheme_noise, ties

CALIBRATION_SAMPLES = 100
"""The fewest that TensorFlow's guide recommends."""

_STATE_FACTOR = 4.0
"""The noise is predicted for one call. Variables carry it on, to about this many times as much."""

_NEAR_DB, _MORE_DRAWS, _UNLUCKY_DB = 6.0, 10, 2.0
"""A file that misses its bar by less than the first gets more draws. It may then be below the worst
of those by the last."""

_MOST_TIES = 1 / 3
"""Of an integer output's values. If more of them flip, the scores behind them say too little."""


def _predict(
    views: Mapping[View, float], backend: str, generated: bool, full_draws: int = 0
) -> scheme_noise.Prediction | str:
    first = next(iter(views)).run
    if isinstance(file := own_file.own_file(first.runners, first.call, backend), str):
        return file.rstrip(".")

    def sample(view: View, share: float) -> scheme_noise.Sample:
        run = view.run
        numbers = (at for at, _ in file.places(run.outcomes[backend]))
        return scheme_noise.Sample(
            functools.partial(file.network, run.call),
            file.unrounded_args(run.call),
            lambda outputs: view.of(file.as_models(run, outputs)),
            {} if view.after else dict(zip(run.call.program.outputs, numbers, strict=False)),
            share,
        )

    alike = (pair for pair in views.items() if pair[0].run.call.program is first.call.program)
    try:
        return scheme_noise.expected_noise([sample(*pair) for pair in alike], generated, full_draws)
    except own_file.CANNOT_RUN as error:
        return own_file.why(error)


def set_fair_bars(
    quality: Quality, backend: str, views: Mapping[View, float], generated: bool = False
) -> None:
    """Sets the bar of each output and each of its parts, from some of the calls that it pooled.

    Each call comes with how many samples it stands for. Bars that are stated or set already stay.
    """
    limits, program = quality.thresholds, next(iter(views)).run.call.program
    has_bars = limits.min_snr is not None or bool(limits.signals)
    if not has_bars:
        bars = {path: LEAST_SNR for path in quality.paths if not quality.is_settled(path)}
        quality.thresholds = dataclasses.replace(limits, bars=bars)
    if any(quality.snr_of(path) < quality.bar(path) for path in quality.paths):
        return
    if isinstance(found := _predict(views, backend, generated), str):
        quality.unknown = f"no fair bar could be worked out ({found})"
        quality.thresholds = limits if limits.stated else quality.thresholds
        return
    if found.hides_ranges and is_poor(quality):
        quality.unknown = (
            f"its SNR is only {quality.snr:.1f} dB, and it has ranges inside a fused LSTM or a "
            "long loop, where a wrong one cannot be told from rounding"
        )
    for key, facts in found.axes.items():
        if axis := quality.axes.get(key):
            # The noise is predicted from the first values of the variables.
            axis.facts = dataclasses.replace(facts, noise=()) if program.written else facts
    if not has_bars:
        bars = {}
        for path, (signal, noise) in found.powers.items():
            if path in quality.paths:
                carried = _STATE_FACTOR * max(1, quality.signal(path) / (signal or 1))
                bars[path] = quality.fair_bar(path, noise * (carried if program.written else 1))
        is_near = any(0 < bar - quality.snr_of(path) < _NEAR_DB for path, bar in bars.items())
        if is_near and not program.written:
            bars = _after_more_draws(
                quality, bars, _predict(views, backend, generated, _MORE_DRAWS)
            )
        quality.thresholds = dataclasses.replace(limits, bars=bars)


def _after_more_draws(
    quality: Quality, bars: dict[str, float], found: scheme_noise.Prediction | str
) -> dict[str, float]:
    """A file's weights were rounded once. In some models, that draw decides much of the error."""
    lowered = dict(bars)
    for path, noise in () if isinstance(found, str) else found.worst.items():
        if path in bars and noise:
            unlucky = decibels(quality.signal(path), noise) - _UNLUCKY_DB
            lowered[path] = min(bars[path], round(max(unlucky, LEAST_SNR), 1))
    return lowered


def summary(quality: Quality, scheme: str) -> str:
    path = quality.weakest
    kind = f"The file is quantised ({scheme}). " if scheme else ""
    if quality.bar(path) == NO_BAR:
        return f"{kind}It is judged by the metrics that you stated"
    needs = f"It needs an SNR of {quality.bar(path):g} dB in {path}"
    return f"{kind}{needs}, and has {quality.snr_of(path):.1f}"


def sharpness(quality: Quality, path: str) -> float:
    """The error, as a share of the signal, that would just fail."""
    return float(f"{min(10 ** (-quality.bar(path) / 20), 1.0):.2g}")


def is_poor(quality: Quality) -> bool:
    unsettled = (path for path in quality.paths if not quality.is_settled(path))
    return quality.thresholds.min_snr is None and any(
        quality.snr_of(p) < USUAL_SNR for p in unsettled
    )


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
    view = View(run, quality.thresholds)
    expected, actual = map(view.on, (run.reference, backend))
    for finding in findings:
        quality.add(finding.path, expected[finding.path], actual[finding.path])
    if scheme:
        set_fair_bars(quality, backend, {view: 1.0})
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
    notes = [summary(quality, scheme)] * (not problems and not doubts)
    return judged, notes + view.notes(backend), warnings_of(quality)


def _unexplained(run: Run, backend: str, paths: Sequence[str]) -> list[int] | str:
    """For each of these outputs, how many of its differences are no ties."""
    if isinstance(file := own_file.own_file(run.runners, run.call, backend), str):
        return file.rstrip(".")
    places = dict(zip(run.call.program.outputs, file.places(run.outcomes[backend]), strict=False))
    outputs = []
    for path in paths:
        (at, axes), sides = places[path], (run.results(n)[path] for n in (run.reference, backend))
        outputs.append((at, *(x.transpose(np.argsort(axes)) if axes else x for x in sides)))
    try:
        return ties.unexplained(file.network(run.call), file.unrounded_args(run.call), outputs)
    except own_file.CANNOT_RUN as error:
        return own_file.why(error)


def _judge_ties(run: Run, backend: str, findings: Sequence[Finding]) -> list[Finding]:
    call, answer = run.call, _unexplained(run, backend, [finding.path for finding in findings])
    if call.program.written and not isinstance(answer, str) and any(answer):
        is_first = all(
            call.state_on(run.reference)[n] is call.initial[n] for n in call.program.written
        )
        answer = answer if is_first else "its ops can be run only from its first variables"
    if isinstance(answer, str):
        why = f"a near-tie may explain it, which could not be checked ({answer}). Check the scores."
        return [dataclasses.replace(finding, unknown=why) for finding in findings]
    (flips := Flips()).add(run, backend)
    doubts, judged = flips.doubts(), list(findings)
    for number, (finding, count) in enumerate(zip(findings, answer, strict=False)):
        if not count and finding.path in doubts:
            judged[number] = dataclasses.replace(finding, unknown=doubts[finding.path])
        elif not count:
            tied: dict[str, Any] = {"differing": 0, "worst": (), "wrong_bits": None, "ruling": None}
            judged[number] = dataclasses.replace(
                finding, agrees=True, unknown="", by_quality=True, **tied
            )
    return judged
