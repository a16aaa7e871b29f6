"""How good a quantised model is, where agreeing up to rounding is not the question."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lockstep.arrays import Array, widen
from lockstep.compare.parts import Axis, chance_margin
from lockstep.compare.tolerance import Tolerance
from lockstep.compare.values import compare_top_k

USUAL_SNR = 20.0
"""The bar of a float file that is judged by its quality, and the least that a remedy reaches."""

LEAST_SNR, MOST_SNR = 6.0, 80.0
"""The limits of a fair bar. Below the first, the error is half as large as the signal."""

NO_BAR = -200.0
"""That of an output for which the user's own metric decides."""

MOST_NEIGHBOURS = 4000
"""How many of the first rows the neighbours are looked for among."""

FEW_VALUES = 16
"""An output with fewer, over all samples, has no variance to speak of."""

_FEW_MARGIN = 6.0
"""In dB. With so few values, the expected error is itself a rough guess."""

_CLEAR_SNR = 40.0
"""Even a few values pass above this: their error is under 1% of how they vary."""

STATE_A_METRIC = "state the quality that you need, such as --min_snr or --min_top_k"

SNR, TOP_K, COSINE, KL, ACCURACY = "snr", "top_k", "cosine", "kl", "accuracy"
WORST_SNR, WORST_COSINE, OVERLAP, MATCH = "worst_snr", "worst_cosine", "overlap", "match"

_SCORES = re.compile("logit|score|prob|class", re.IGNORECASE)
_FEATURES = re.compile("hidden|embed|feature|pool|state", re.IGNORECASE)


@dataclass(frozen=True)
class Thresholds:
    """Each of the first fields is the flag of `lockstep check` that has its name."""

    min_snr: float | None = None
    top_k: int = 1
    min_top_k: float = 0.0
    min_cosine: float | None = None
    max_kl: float | None = None
    min_accuracy: float | None = None
    max_accuracy_drop: float | None = None
    min_worst_snr: float | None = None
    min_worst_cosine: float | None = None
    neighbours: int = 10
    min_overlap: float | None = None
    min_match: float | None = None
    metrics_on: str | None = None
    mask: str | None = None
    bars: Mapping[str, float] = field(default_factory=dict)
    """For each output, the fair signal-to-noise ratio. A stated `min_snr` replaces them."""
    signals: Mapping[str, float] = field(default_factory=dict)
    """For one sample of many: each output's variance over all of them."""

    @property
    def stated(self) -> set[str]:
        """The metrics for which the user has said what is good enough."""
        pairs = (
            (SNR, self.min_snr),
            (TOP_K, self.min_top_k or None),
            (COSINE, self.min_cosine),
            (KL, self.max_kl),
            (ACCURACY, self.min_accuracy),
            (ACCURACY, self.max_accuracy_drop),
            (WORST_COSINE, self.min_worst_cosine),
            (OVERLAP, self.min_overlap),
            (MATCH, self.min_match),
        )
        return {metric for metric, limit in pairs if limit is not None}


@dataclass(frozen=True)
class Shortfall:
    path: str
    metric: str
    text: str


class _Spread:
    """How much each value of an output changes from one input to the next, by Welford's method."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.mean, self.count, self.squares = np.zeros(shape), 0, 0.0

    def add(self, rows: Array) -> None:
        """`rows` has a leading axis of inputs."""
        if rows.shape[1:] == self.mean.shape:
            before, self.count = self.mean, self.count + len(rows)
            self.mean = before + (rows - before).sum(0) / self.count
            self.squares += float(np.sum((rows - before) * (rows - self.mean)))

    @property
    def variance(self) -> float:
        variance = self.squares / max((self.count - 1) * self.mean.size, 1)
        return variance if variance > 1e-12 * np.mean(self.mean**2) else 0.0


class Quality:
    """Pools each float output over all samples. The worst output gives the figures.

    The signal is the reference's variance, not its power. Otherwise any two classifiers whose
    probabilities are all near 1/n would seem to agree.
    """

    def __init__(self, thresholds: Thresholds) -> None:
        self.thresholds = thresholds
        self.expected: dict[str, float] = {}
        """For each output, the ratio that honest rounding gives on average."""
        self._sums: defaultdict[str, Array] = defaultdict(lambda: np.zeros(4))
        self._means: defaultdict[tuple[str, str], Array] = defaultdict(lambda: np.zeros(2))
        """For a metric and an output: the sum over its rows, and their number."""
        self.axes: dict[tuple[str, int, int], Axis] = {}
        """For an output, the number of an axis, and its size."""
        self.unknown = ""
        """Why no fair bar could be worked out."""
        self._worst: dict[tuple[str, str], float] = {}
        """For a metric and an output: its score on the worst sample."""
        self._rows: defaultdict[str, list[tuple[Array, Array]]] = defaultdict(list)
        self._overlaps: dict[tuple[str, int], float] = {}
        self._are_scores: dict[str, bool] = {}
        self._widths: dict[str, int] = {}
        self._spreads: dict[str, _Spread] = {}

    def add(
        self, path: str, expected: Array, actual: Array, labels: Array | None = None
    ) -> dict[str, float]:
        """Takes two arrays of one type, with NaN and infinities in the same places.

        Returns how bad this sample is by each metric: the larger, the worse.
        """
        finite = np.isfinite(expected)
        a, b = widen(expected[finite]), widen(actual[finite])
        noise = float(np.sum(np.abs(a - b) ** 2))
        self._sums[path] += [a.size, a.sum().real, np.sum(np.abs(a) ** 2), noise]
        scores, width = {SNR: noise / max(a.size, 1)}, expected.shape[-1] if expected.ndim else 1
        if not expected.size:
            return scores
        self._note_worst(WORST_SNR, path, scores[SNR])
        rows, theirs = (widen(side).real.reshape(-1, width) for side in (expected, actual))
        self._widths[path] = max(width, self._widths.get(path, 1))
        self._add_parts(path, rows.reshape(finite.shape), theirs.reshape(finite.shape), finite)
        if not self.has_metrics(path):
            return scores
        values = {}
        if expected.ndim and width > self.thresholds.top_k:
            ranks = compare_top_k(path, expected, actual, Tolerance(top_k=self.thresholds.top_k))
            values[TOP_K] = 1 - ranks.differing / ranks.total
        if width > 1:
            cosines = _cosines(rows, theirs)
            values[COSINE], values[KL] = float(cosines.mean()), divergence(rows, theirs)
            scores[WORST_COSINE] = self._note_worst(WORST_COSINE, path, -float(cosines.min()))
            is_named = _SCORES.search(path) or not (_FEATURES.search(path) or expected.ndim > 2)
            is_named = is_named and self.thresholds.stated.isdisjoint({OVERLAP, WORST_COSINE})
            self._are_scores[path] = bool(is_named or _are_probabilities(rows))
            room = MOST_NEIGHBOURS - sum(len(own) for own, _ in self._rows.get(path, ()))
            is_wanted = self.thresholds.min_overlap is not None or not self._are_scores[path]
            if room > 0 and is_wanted and expected.ndim <= 2:
                self._rows[path].append((rows[:room].astype("f"), theirs[:room].astype("f")))
        if labels is not None:
            values[ACCURACY] = float(np.mean(_classes(theirs, rows) == labels))
            values["reference"] = float(np.mean(_classes(rows, rows) == labels))
        for metric, value in values.items():
            self._means[metric, path] += value * len(rows), len(rows)
            scores[metric] = value if metric == KL else -value
        if labels is not None:
            scores[ACCURACY] -= scores.pop("reference") / 2  # Its own mistakes come first.
        return scores

    def _note_worst(self, metric: str, path: str, score: float) -> float:
        self._worst[metric, path] = max(score, self._worst.get((metric, path), -math.inf))
        return score

    def add_discrete(self, path: str, expected: Array, actual: Array) -> dict[str, float]:
        """For text or whole numbers from the user's function. Another shape is no match."""
        share = float(
            expected.shape == actual.shape and (not expected.size or np.mean(expected == actual))
        )
        self._means[MATCH, path] += share, 1
        return {MATCH: -share}

    def _add_parts(self, path: str, expected: Array, actual: Array, finite: Array) -> None:
        expected, actual = (np.where(finite, side, 0) for side in (expected, actual))
        for axis, size in enumerate(expected.shape):
            if size > 1:
                if (path, axis, size) not in self.axes:
                    self.axes[path, axis, size] = Axis(axis, size, axis == 0 < expected.ndim - 1)
                self.axes[path, axis, size].add(expected, actual, finite)
        rows = expected if expected.ndim > 1 else expected[None]
        if path not in self._spreads:
            self._spreads[path] = _Spread(rows.shape[1:])
        self._spreads[path].add(rows)

    def has_metrics(self, path: str) -> bool:
        name = self.thresholds.metrics_on
        return name is None or Tolerance(output=name).covers(path)

    def is_settled(self, path: str) -> bool:
        """Whether the user has stated a metric other than the SNR that is measured on it."""
        measured = {metric for metric, own in (*self._means, *self._worst) if own == path}
        return not self.thresholds.stated.isdisjoint({*measured, *[OVERLAP] * (path in self._rows)})

    def bar(self, path: str) -> float:
        """The least SNR that passes."""
        if (stated := self.thresholds.min_snr) is not None:
            return stated
        return self.thresholds.bars.get(path, NO_BAR if self.is_settled(path) else USUAL_SNR)

    @property
    def paths(self) -> list[str]:
        return list(self._sums)

    def signal(self, path: str) -> float:
        count, total, power, _ = map(float, self._sums[path])
        variance = power - total**2 / max(count, 1)
        own = (variance if variance > 1e-12 * power else power) / max(count, 1)
        return self.thresholds.signals.get(path, own)

    def snr_of(self, path: str) -> float:
        count, *_, noise = self._sums[path]
        return decibels(self.signal(path), noise / max(count, 1))

    @property
    def snr(self) -> float:
        """In decibels."""
        return min(map(self.snr_of, self._sums), default=math.inf)

    @property
    def weakest(self) -> str:
        """The output that is nearest to its bar, or furthest below it."""
        return min(self._sums, key=lambda p: self.snr_of(p) - self.bar(p), default="")

    def count(self, path: str) -> int:
        return int(self._sums[path][0])

    def fair_bar(self, path: str, expected_noise: float) -> float:
        """The ratio that honest rounding gives, less a margin for chance.

        Rounded weights give each column of an output one error, however many rows there are. So the
        fewer the columns, the more an honest file's error can exceed what is expected.
        """
        margin = chance_margin(max(min(self._sums[path][0], 4 * self._widths.get(path, 1)), 1))
        margin += _FEW_MARGIN * (self.count(path) < FEW_VALUES)
        self.expected[path] = min(decibels(self.signal(path), expected_noise), MOST_SNR)
        bar = decibels(self.signal(path), expected_noise) - margin
        return round(min(max(bar, NO_BAR if self.is_settled(path) else LEAST_SNR), MOST_SNR), 1)

    def worst(self, metric: str) -> tuple[float, str] | None:
        """A metric's mean on the output where that is worst, and that output."""
        pairs = self._means.items()
        means = [(float(total / rows), path) for (m, path), (total, rows) in pairs if m == metric]
        worst = ((path, score) for (m, path), score in self._worst.items() if m == metric)
        means += [(decibels(self.signal(p), s) if metric == WORST_SNR else -s, p) for p, s in worst]
        if metric == OVERLAP:
            found = ((self._overlap(path), path) for path in self._rows)
            means = [(share, path) for share, path in found if share is not None]
        return (max if metric == KL else min)(means, default=None)

    def _overlap(self, path: str) -> float | None:
        """The share of each row's nearest rows, by their cosine, that both sides agree on."""
        sides, k = list(zip(*self._rows[path], strict=True)), self.thresholds.neighbours
        count = sum(map(len, sides[0]))
        if count < 2 * k or len({rows.shape[1] for rows in sides[0]}) > 1:
            return None
        if (path, count) not in self._overlaps:
            right, own = (_similarities(np.concatenate(side)) for side in sides)
            least = np.partition(right, -k, 1)[:, -k, None]
            chosen = np.take_along_axis(right, np.argpartition(own, -k, 1)[:, -k:], 1)
            self._overlaps[path, count] = float(np.mean(chosen >= least - 1e-6))
        return self._overlaps[path, count]

    def mean(self, metric: str) -> float | None:
        return found[0] if (found := self.worst(metric)) else None

    @property
    def top_k_agreement(self) -> float | None:
        return self.mean(TOP_K)

    def _part_problems(self, is_certain: bool) -> dict[str, str]:
        """For each output, its first problem. A piece comes before a channel."""
        found = [
            (problem, path)
            for (path, *_), axis in self.axes.items()
            for problem in axis.problems(self.thresholds.min_snr)
            if problem.is_certain == is_certain
        ]
        found.sort(key=lambda pair: pair[0].is_piece)
        return {path: problem.text for problem, path in found}

    def doubts(self) -> dict[str, str]:
        """For each output that a good ratio does not settle: why, and what would settle it."""
        found = {path: f"in {path}, {text}" for path, text in self._part_problems(False).items()}
        is_stuck = all(own.count > 1 and not own.variance for own in self._spreads.values())
        for path, (count, *_, errors) in self._sums.items():
            # A stated ratio is for the whole output, so it settles no doubt about a part.
            if not errors or self.thresholds.min_snr is not None:
                continue
            # A large bias counts as signal, so a file that ignores its inputs can have a high SNR.
            if is_stuck or 0 < self._spreads[path].variance < errors / count:
                found[path] = (
                    f"the error in {path} is larger than its change from one input to the next, so "
                    f"a file that ignored its inputs would do as well. Use more varied inputs, or "
                    f"{STATE_A_METRIC}."
                )
            if count < FEW_VALUES and (count == 1 or self.snr_of(path) < _CLEAR_SNR):
                found[path] = (
                    f"{path} has only {count:.0f} of the {FEW_VALUES} values that it takes to "
                    f"judge a quantised output. Add samples, or {STATE_A_METRIC}."
                )
            if self.unknown:
                found[path] = f"{self.unknown}. To settle it, {STATE_A_METRIC}."
        for (metric, path), (total, count) in self._means.items():
            if metric == MATCH and total < count:
                found[path] = (
                    f"{path} is the same for only {total / count:.1%} of its values. Say what is "
                    "enough with --min_match."
                )
        return {path: text for path, text in found.items() if not self.is_settled(path)}

    def shortfalls(self, scheme: str = "") -> list[Shortfall]:
        limits, found = self.thresholds, []
        for path in self._sums:
            if not (snr := self.snr_of(path)) >= (bar := self.bar(path)):
                why = f"--min_snr={bar:g}"
                if limits.min_snr is None and path in limits.bars:
                    fair = f"the {bar:g} dB that rounding to {scheme or 'its types'} explains"
                    why = fair if bar != LEAST_SNR else f"{bar:g} dB, the least for any file"
                elif limits.min_snr is None:
                    why = f"{bar:g} dB, the least where no metric of yours applies"
                found.append(Shortfall(path, SNR, f"SNR {snr:.1f} dB is below {why}"))
        found += [Shortfall(path, SNR, text) for path, text in self._part_problems(True).items()]
        drop, own = limits.max_accuracy_drop, self.mean("reference")
        least = None if drop is None or own is None else own - drop - 1e-12
        for metric, name, flag, limit in (
            (TOP_K, f"top-{limits.top_k} agreement", "min_top_k", limits.min_top_k),
            (COSINE, "cosine similarity", "min_cosine", limits.min_cosine),
            (KL, "KL divergence", "max_kl", limits.max_kl),
            (ACCURACY, "accuracy", "min_accuracy", limits.min_accuracy),
            (ACCURACY, f"against {own or 0:.4g}, accuracy", "max_accuracy_drop", least),
            (WORST_SNR, "the worst sample's SNR", "min_worst_snr", limits.min_worst_snr),
            (WORST_COSINE, "the worst row's cosine", "min_worst_cosine", limits.min_worst_cosine),
            (OVERLAP, "neighbour overlap", "min_overlap", limits.min_overlap),
            (MATCH, "the share that is the same", "min_match", limits.min_match),
        ):
            if limit is not None and (worst := self.worst(metric)):
                if not (worst[0] <= limit if metric == KL else worst[0] >= limit):
                    text = f"{name} {worst[0]:.5g} misses --{flag}={getattr(limits, flag):g}"
                    found.append(Shortfall(worst[1], metric, text))
        return found

    def for_one_sample(self) -> Thresholds:
        """The thresholds that the worst sample misses if all of them together do."""
        limits = self.thresholds
        misses_labels = any(s.metric == ACCURACY for s in self.shortfalls())
        ranks: dict[str, Any] = {"top_k": 1, "min_top_k": 1.0} if misses_labels else {}
        signals = {path: self.signal(path) for path in self._sums}
        pooled: dict[str, Any] = dict.fromkeys(["min_accuracy", "max_accuracy_drop", "min_overlap"])
        bars = {**dict.fromkeys(filter(self.is_settled, self._sums), NO_BAR), **limits.bars}
        return dataclasses.replace(limits, bars=bars, signals=signals, **pooled, **ranks)

    def to_json(self) -> dict[str, Any]:
        return {
            "snr_db": self.snr if math.isfinite(self.snr) else None,
            "top_k": self.thresholds.top_k,
            "top_k_agreement": self.top_k_agreement,
            "cosine": self.mean(COSINE),
            "kl": self.mean(KL),
            "worst_snr_db": worst
            if math.isfinite(worst := self.mean(WORST_SNR) or math.inf)
            else None,
            **{metric: self.mean(metric) for metric in (WORST_COSINE, OVERLAP, MATCH)},
            "accuracy": self.mean(ACCURACY),
            "reference_accuracy": self.mean("reference"),
        }

    def figures(self) -> dict[str, str]:
        """Each metric that means something for these outputs, by its name."""
        limits, found = self.thresholds, dict[str, str]()
        has_scores = any(self._are_scores.values())
        for metric, name, form, is_shown in (
            (TOP_K, f"top-{limits.top_k} agreement", ".0%", has_scores),
            (WORST_SNR, "worst SNR", ".1f", limits.min_worst_snr is not None),
            (COSINE, "cosine similarity", ".5f", True),
            (WORST_COSINE, "worst cosine", ".5f", not has_scores),
            (OVERLAP, f"overlap of {limits.neighbours} neighbours", ".1%", True),
            (KL, "KL divergence", ".2g", has_scores),
            (MATCH, "the same", ".1%", True),
            (ACCURACY, "accuracy", ".1%", True),
            ("reference", "the reference's", ".1%", True),
        ):
            if (is_shown or metric in limits.stated) and (value := self.mean(metric)) is not None:
                found[name] = format(value, form)
        return found

    def details(self) -> str:
        """The metrics that `str` leaves out."""
        return ", ".join(f"{k} {v}" for k, v in self.figures().items() if not k.startswith("top-"))

    def __str__(self) -> str:
        ranks = [f"{name} {text}" for name, text in self.figures().items() if name[:4] == "top-"]
        return ", ".join([f"SNR {self.snr:.1f} dB", *ranks])


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * (math.log10(signal) - math.log10(noise)) if signal else -math.inf


def _cosines(a: Array, b: Array) -> Array:
    """Of each pair of rows. Two rows of zeros are alike."""
    a, b = (np.nan_to_num(side, posinf=0, neginf=0) for side in (a, b))
    sizes = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    cosines = np.sum(a * b, 1) / np.where(sizes > 0, sizes, 1)
    return np.where((a == b).all(1), 1, cosines)


def _similarities(rows: Array) -> Array:
    """The cosine of each row with each other."""
    rows = np.nan_to_num(rows, posinf=0, neginf=0)
    rows = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    np.fill_diagonal(found := rows @ rows.T, -np.inf)
    return np.asarray(found)


def _are_probabilities(rows: Array) -> bool:
    within = bool(rows.min() >= 0 and rows.max() <= 1)
    return within and (rows.shape[1] == 1 or bool(np.allclose(rows.sum(1), 1, atol=0.02)))


def divergence(a: Array, b: Array) -> float:
    """The mean over rows, in nats. Rows that are not probabilities are taken for logits."""
    if _are_probabilities(a):
        # A quantised softmax gives zero below half a step, which is 1/512 in int8.
        a, b = np.log(np.maximum(a, 1e-30)), np.log(np.maximum(b, np.clip(a, 1e-30, 1 / 512)))
    a, b = (np.nan_to_num(side, posinf=1e30, neginf=-1e30) for side in (a, b))
    p, q = (side - side.max(1, keepdims=True) for side in (a, b))
    p, q = (side - np.log(np.exp(side).sum(1, keepdims=True)) for side in (p, q))
    return max(float(np.sum(np.exp(p) * (p - q), 1).mean()), 0.0)


def _classes(rows: Array, reference: Array) -> Array:
    """One column is the probability, or the logit, of class 1."""
    if rows.shape[1] > 1:
        return np.asarray(rows.argmax(1))
    return np.asarray(rows[:, 0] > (0.5 if _are_probabilities(reference) else 0))
