"""Pools one backend's quality over a function's samples, and remembers the worst of them."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lockstep.arrays import Array, is_inexact
from lockstep.check.labels import Labels
from lockstep.compare.quality import (
    ACCURACY,
    COSINE,
    KL,
    MATCH,
    OVERLAP,
    SNR,
    TOP_K,
    WORST_COSINE,
    WORST_SNR,
    Quality,
    Thresholds,
    decibels,
)
from lockstep.comparison import Comparison
from lockstep.engine.runners import Run
from lockstep.engine.views import View
from lockstep.errors import UsageError, unknown
from lockstep.judge.residuals import special_values_differ

WORST_KEPT, WORST_LISTED = 8, 5


class _Scored(NamedTuple):
    score: float
    lateness: int
    label: str
    comparison: Comparison
    noise: float


class PooledQuality:
    def __init__(
        self,
        backend: str,
        thresholds: Thresholds,
        labels: Labels | None,
        after: Callable[..., Any] | None = None,
    ) -> None:
        self.backend, self.quality, self.labels = backend, Quality(thresholds), labels
        self.after, self._count = after, 0
        self.notes: dict[str, None] = {}
        self._worst: defaultdict[tuple[str, str], list[_Scored]] = defaultdict(list)
        """For a metric and an output, a heap of the worst samples."""

    def view(self, run: Run) -> View:
        return View(run, self.quality.thresholds, self.after)

    def labels_for(self, expected: Mapping[str, Array], label: str) -> Array | None:
        """Those of the next sample, whose outputs are these."""
        paths = [path for path, value in expected.items() if is_inexact(value.dtype)]
        measured = [path for path in paths if self.quality.has_metrics(path)]
        if (name := self.quality.thresholds.metrics_on) and not measured:
            raise UsageError(f"--metrics_on: {unknown('float output', name, paths)}")
        if not self.labels:
            return None
        if not paths:
            raise UsageError("--labels needs a float output, with a score for each class.")
        if len(measured) != 1:
            raise UsageError(
                f"--labels is for one float output. Name it with --metrics_on: {', '.join(paths)}."
            )
        value = expected[measured[0]]
        classes = value.shape[-1] if value.ndim else 1
        return self.labels.take(label, value.size // max(classes, 1), classes)

    def add(self, comparison: Comparison, label: str) -> Array | None:
        """Returns the sample's labels."""
        view, self._count = self.view(comparison), self._count + 1
        expected, actual = map(view.on, (comparison.reference, self.backend))
        labels = self.labels_for(
            {path: expected[path] for path in actual if path in expected}, label
        )
        self.notes.update(dict.fromkeys(view.notes(self.backend)))
        for path, scores in add_sample(
            self.quality, expected, actual, labels, bool(self.after)
        ).items():
            for metric, score in scores.items():
                heap = self._worst[metric, path]
                push = heapq.heappush if len(heap) < WORST_KEPT else heapq.heappushpop
                push(heap, _Scored(score, -self._count, label, comparison, scores.get(SNR, 0)))
        return labels

    def check_measured(self, is_whole: bool) -> None:
        """A threshold that nothing was measured for must not pass. Nor may labels be left over,
        if the run took all of the inputs."""
        if self.labels and is_whole:
            self.labels.check_all_used()
        for flag, metric in (
            ("min_cosine", COSINE),
            ("min_worst_cosine", WORST_COSINE),
            ("max_kl", KL),
        ):
            is_stated = getattr(self.quality.thresholds, flag) is not None
            if is_stated and self.quality.mean(metric) is None:
                raise UsageError(f"--{flag} needs a float output whose last axis is longer than 1.")
        limits = self.quality.thresholds
        if limits.min_overlap is not None and self.quality.mean(OVERLAP) is None:
            raise UsageError(
                f"--min_overlap needs {2 * limits.neighbours} embeddings or more, each one row of "
                "an output. Add samples, lower --neighbours, or pool the output with --after."
            )
        if limits.min_match is not None and self.quality.mean(MATCH) is None:
            raise UsageError("--min_match needs a function, --after, that gives text or integers.")
        if limits.min_top_k and self.quality.mean(TOP_K) is None:
            raise UsageError(
                f"--min_top_k needs a float output whose last axis is longer than {limits.top_k}."
            )

    def for_bars(self, first: Sequence[Comparison]) -> dict[View, float]:
        """The first samples and then the worst, each with how many samples it stands for."""
        worst = [own.comparison for own in self._ranked()[2][:4]]
        usual = [own for own in first if own not in worst and self.backend in own.verdicts]
        share = (self._count - len(worst)) / max(len(usual), 1)
        return {self.view(own): 1.0 if own in worst else share for own in (*usual, *worst[::-1])}

    def _ranked(self) -> tuple[str, str, list[_Scored]]:
        """By the first metric that falls short, or else by the noise."""
        missed, discrete = self.quality.shortfalls(), self.quality.worst(MATCH)
        metric, path = (missed[0].metric, missed[0].path) if missed else (SNR, self.quality.weakest)
        if not path and discrete:
            metric, path = MATCH, discrete[1]
        metric = {WORST_SNR: SNR, OVERLAP: COSINE}.get(metric, metric)
        return metric, path, sorted(self._worst[metric, path], reverse=True)

    def worst_samples(self) -> list[tuple[str, Run]]:
        """Each is to be judged alone by the thresholds of all."""
        limits = {self.backend: self.quality.for_one_sample()}
        found = []
        for _, _, label, own, _ in self._ranked()[2]:
            outcomes = {name: own.outcomes[name] for name in (own.reference, self.backend)}
            found.append((label, Run.of(own, outcomes=outcomes, quality=limits, rules=())))
        return found

    def listing(self) -> list[dict[str, object]]:
        metric, path, worst = self._ranked()
        rows: list[dict[str, object]] = []
        for own in worst[:WORST_LISTED]:
            row: dict[str, object] = {"name": own.label}
            if metric != MATCH:
                snr = decibels(self.quality.signal(path), own.noise)
                row["snr_db"] = round(min(max(snr, -200), 200), 1)
            if metric not in (SNR, ACCURACY):
                row[metric] = round(own.score if metric == KL else -own.score, 5)
            rows.append(row)
        return rows


def add_sample(
    quality: Quality,
    expected: Mapping[str, Array],
    actual: Mapping[str, Array],
    labels: Array | None,
    is_users: bool,
) -> dict[str, dict[str, float]]:
    """Returns each output's scores. With `is_users`, they come from the user's own function, whose
    results nothing else has compared."""
    scores = {}
    for path, right in expected.items():
        own = actual.get(path)
        if own is not None and is_inexact(right.dtype) and right.shape == own.shape:
            if not (is_users and special_values_differ(own, right).any()):
                scores[path] = quality.add(
                    path, right, own, labels if quality.has_metrics(path) else None
                )
                continue
        if is_users:
            scores[path] = quality.add_discrete(path, right, np.array([[]]) if own is None else own)
    return scores
