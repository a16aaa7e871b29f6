"""Pools one backend's quality over a function's samples, and remembers the worst of them."""

import heapq
from collections import defaultdict
from collections.abc import Sequence

from lockstep.arrays import Array, is_inexact
from lockstep.check.labels import Labels
from lockstep.compare.quality import ACCURACY, COSINE, KL, SNR, TOP_K, Quality, Thresholds, decibels
from lockstep.comparison import Comparison
from lockstep.engine.runners import Run
from lockstep.errors import UsageError, unknown
from lockstep.record.call import Call

WORST_KEPT, WORST_LISTED = 8, 5


class PooledQuality:
    def __init__(self, backend: str, thresholds: Thresholds, labels: Labels | None) -> None:
        self.backend, self.quality, self.labels = backend, Quality(thresholds), labels
        self._worst: defaultdict[tuple[str, str], list[tuple[float, int, str, Comparison]]]
        self._worst = defaultdict(list)
        """For a metric and an output, a heap of the worst samples."""
        self._count = 0

    def add(self, comparison: Comparison, label: str) -> Array | None:
        """Returns the sample's labels."""
        expected, actual = map(comparison.results, (comparison.reference, self.backend))
        paths = [path for path in actual if is_inexact(expected[path].dtype)]
        measured = [path for path in paths if self.quality.has_metrics(path)]
        if (name := self.quality.thresholds.metrics_on) and not measured:
            raise UsageError(f"--metrics_on: {unknown('float output', name, paths)}")
        if self.labels and not paths:
            raise UsageError("--labels needs a float output, with a score for each class.")
        if self.labels and len(measured) != 1:
            raise UsageError(
                f"--labels is for one float output. Name it with --metrics_on: {', '.join(paths)}."
            )
        self._count, taken = self._count + 1, None
        for path in paths:
            value, labels = expected[path], None
            if self.labels and path in measured:
                classes = value.shape[-1] if value.ndim else 1
                labels = taken = self.labels.take(label, value.size // max(classes, 1), classes)
            for metric, score in self.quality.add(path, value, actual[path], labels).items():
                heap = self._worst[metric, path]
                push = heapq.heappush if len(heap) < WORST_KEPT else heapq.heappushpop
                push(heap, (score, -self._count, label, comparison))
        return taken

    def check_measured(self, is_whole: bool) -> None:
        """A threshold that nothing was measured for must not pass. Nor may labels be left over,
        if the run took all of the inputs."""
        if self.labels and is_whole:
            self.labels.check_all_used()
        for flag, metric in (("min_cosine", COSINE), ("max_kl", KL)):
            is_stated = getattr(self.quality.thresholds, flag) is not None
            if is_stated and self.quality.mean(metric) is None:
                raise UsageError(f"--{flag} needs a float output whose last axis is longer than 1.")
        limits = self.quality.thresholds
        if limits.min_top_k and self.quality.mean(TOP_K) is None:
            raise UsageError(
                f"--min_top_k needs a float output whose last axis is longer than {limits.top_k}."
            )

    def for_bars(self, first: Sequence[Comparison]) -> dict[Call, float]:
        """The first samples and the worst, each with how many samples it stands for."""
        worst = [own.call for *_, own in self._ranked()[2][:4]]
        usual = [own.call for own in first if own.call not in worst]
        share = (self._count - len(worst)) / max(len(usual), 1)
        return {**dict.fromkeys(usual, share), **dict.fromkeys(worst, 1.0)}

    def _ranked(self) -> tuple[str, str, list[tuple[float, int, str, Comparison]]]:
        """By the first metric that falls short, or else by the noise."""
        missed = self.quality.shortfalls()
        metric, path = (missed[0].metric, missed[0].path) if missed else (SNR, self.quality.weakest)
        return metric, path, sorted(self._worst[metric, path], reverse=True)

    def worst_samples(self) -> list[tuple[str, Run]]:
        """Each is to be judged alone by the thresholds of all."""
        limits = {self.backend: self.quality.for_one_sample()}
        found = []
        for _, _, label, own in self._ranked()[2]:
            outcomes = {name: own.outcomes[name] for name in (own.reference, self.backend)}
            found.append((label, Run.of(own, outcomes=outcomes, quality=limits, rules=())))
        return found

    def listing(self) -> list[dict[str, object]]:
        metric, path, worst = self._ranked()
        rows: list[dict[str, object]] = []
        for score, _, label, comparison in worst[:WORST_LISTED]:
            own = Quality(self.quality.for_one_sample())
            sides = (
                comparison.results(name)[path] for name in (comparison.reference, self.backend)
            )
            snr = decibels(own.signal(path), own.add(path, next(sides), next(sides))[SNR])
            figure = (
                {}
                if metric in (SNR, ACCURACY)
                else {metric: round(score if metric == KL else -score, 5)}
            )
            rows.append({"name": label, "snr_db": round(min(max(snr, -200), 200), 1), **figure})
        return rows
