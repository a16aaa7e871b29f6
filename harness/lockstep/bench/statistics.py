"""Medians with intervals, and the rule that tells a slowdown from noise.

Timings have long tails and no known distribution, so the intervals come from order statistics.
"""

import enum
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

MIN_SAMPLES = 8
"""With fewer, even the smallest and the largest do not bound the median with 99% confidence."""


@dataclass(frozen=True)
class Estimate:
    median: float
    low: float
    high: float


def estimate(samples: Sequence[float], confidence: float) -> Estimate:
    """Each sample is below the true median with probability 1/2, which gives the ranks to use."""
    ordered, count = sorted(samples), len(samples)
    rank, ways, allowed = 0, 1, (1 - confidence) / 2
    while (ways := ways + math.comb(count, rank + 1)) / 2**count <= allowed:
        rank += 1
    return Estimate(statistics.median(ordered), ordered[rank], ordered[-1 - rank])


class Speed(enum.StrEnum):
    OK = "ok"
    SLOWER = "slower"
    NOISY = "too noisy"


def ratio_of(ratios: Sequence[float]) -> Estimate:
    return estimate(ratios, 0.99)


def judge_attempt(ratios: Sequence[float], threshold: float) -> Speed:
    """`ratios` holds the candidate's time over the baseline's, for runs made back to back."""
    ratio = ratio_of(ratios)
    if ratio.high <= 1 + threshold:
        return Speed.OK
    return Speed.SLOWER if ratio.low > 1 + threshold else Speed.NOISY


def judge_attempts(
    attempts: Sequence[Sequence[float]], threshold: float, last: bool
) -> Speed | None:
    """`None` asks for another attempt.

    Where a process happens to put its memory can slow it by more than the threshold, steadily,
    which no interval within one attempt shows. So each attempt has new processes, and a slowdown
    counts only when the attempts that measured it outnumber the others by two.
    """
    verdicts = [judge_attempt(ratios, threshold) for ratios in attempts]
    lead = verdicts.count(Speed.SLOWER) - verdicts.count(Speed.OK)
    if lead >= 2 or lead <= -1:
        return Speed.SLOWER if lead > 0 else Speed.OK
    if not last:
        return None
    medians = [statistics.median(ratios) for ratios in attempts]
    pooled = judge_attempt([ratio for ratios in attempts for ratio in ratios], threshold)
    agree = sum((median > 1 + threshold) == (pooled is Speed.SLOWER) for median in medians)
    return pooled if 4 * agree >= 3 * len(medians) else Speed.NOISY
