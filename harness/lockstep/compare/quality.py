"""How good a quantised model is, where agreeing up to rounding is not the question."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from lockstep.arrays import Array, widen
from lockstep.compare.tolerance import Tolerance
from lockstep.compare.values import compare_top_k


@dataclass(frozen=True)
class Thresholds:
    min_snr: float = 20.0
    top_k: int = 1
    min_top_k: float = 0.0


class Quality:
    """Pools each float output over all samples. The worst output gives the figures.

    The signal is the reference's variance, not its power. Otherwise any two classifiers whose
    probabilities are all near 1/n would seem to agree.
    """

    def __init__(self, thresholds: Thresholds) -> None:
        self.thresholds = thresholds
        self._sums: defaultdict[str, Array] = defaultdict(lambda: np.zeros(4))
        self._ranks: defaultdict[str, Array] = defaultdict(lambda: np.zeros(2))
        self._columns: dict[tuple[str, int], Array] = {}

    def add(self, path: str, expected: Array, actual: Array) -> None:
        """Takes two arrays of one type, with NaN and infinities in the same places."""
        finite = np.isfinite(expected)
        a, b = widen(expected[finite]), widen(actual[finite])
        self._sums[path] += [
            a.size,
            a.sum().real,
            np.sum(np.abs(a) ** 2),
            np.sum(np.abs(a - b) ** 2),
        ]
        if expected.size and finite.all():
            rows = widen(expected).real.reshape(-1, expected.shape[-1] if expected.ndim else 1)
            sums = np.stack([np.full(rows.shape[1], len(rows)), rows.sum(0), (rows**2).sum(0)])
            key = path, rows.shape[1]
            self._columns[key] = self._columns.get(key, 0) + sums
        if expected.ndim and expected.size and expected.shape[-1] > self.thresholds.top_k:
            ranks = compare_top_k(path, expected, actual, Tolerance(top_k=self.thresholds.top_k))
            self._ranks[path] += [ranks.total - ranks.differing, ranks.total]

    @property
    def snr(self) -> float:
        """In decibels."""
        return min(map(_decibels, self._sums.values()), default=math.inf)

    @property
    def top_k_agreement(self) -> float | None:
        return min((float(same / rows) for same, rows in self._ranks.values()), default=None)

    @property
    def error_exceeds_input_effect(self) -> bool:
        """A large bias counts as signal, and can earn a high ratio for a model that ignores its
        inputs. So this compares the noise with how much each column varies from row to row."""
        return any(
            count[0] > 1 and np.sum(power - total**2 / count) < self._sums[path][3]
            for (path, _), (count, total, power) in self._columns.items()
        )

    @property
    def passes(self) -> bool:
        agreement = self.top_k_agreement
        ranks_pass = agreement is None or agreement >= self.thresholds.min_top_k
        return self.snr >= self.thresholds.min_snr and ranks_pass

    def __str__(self) -> str:
        text = f"SNR {self.snr:.1f} dB"
        if self.top_k_agreement is not None:
            text += f", top-{self.thresholds.top_k} agreement {self.top_k_agreement:.0%}"
        return text


def _decibels(sums: Array) -> float:
    count, total, power, noise = map(float, sums)
    if not noise:
        return math.inf
    variance = power - total**2 / count
    signal = variance if variance > 1e-12 * power else power
    return 10 * math.log10(signal / noise) if signal else -math.inf
