import numpy as np
import pytest

from lockstep.bench.statistics import Estimate, Speed, estimate, judge_attempts


def test_the_interval_has_the_ranks_of_the_sign_test():
    assert estimate(range(1, 101), 0.95) == Estimate(50.5, 40, 61)
    assert estimate(range(1, 21), 0.99) == Estimate(10.5, 4, 17)
    assert estimate(range(1, 9), 0.99) == Estimate(4.5, 1, 8)


def test_the_interval_covers_the_median_of_skewed_timings():
    random = np.random.default_rng(0)
    found = [estimate(random.lognormal(0, 2, 30).tolist(), 0.95) for _ in range(500)]
    assert 0.93 < np.mean([own.low <= 1 <= own.high for own in found]) < 0.99


SAME, SLOW, WILD = np.linspace(0.99, 1.01, 32), np.linspace(1.1, 1.3, 32), np.linspace(0.5, 1.6, 32)


@pytest.mark.parametrize(
    ("attempts", "last", "expected"),
    [
        ([SAME], False, Speed.OK),
        ([SLOW], False, None),
        ([SLOW], True, Speed.SLOWER),
        ([SLOW, SLOW], False, Speed.SLOWER),
        ([SLOW, SAME], False, None),
        ([SLOW, SAME, SAME], False, Speed.OK),
        ([SLOW, SAME, SLOW, SAME], True, Speed.NOISY),
        ([WILD, SAME], False, Speed.OK),
        ([WILD], False, None),
        ([WILD] * 4, True, Speed.NOISY),
    ],
)
def test_attempts(attempts, last, expected):
    assert judge_attempts([list(ratios) for ratios in attempts], 0.05, last) == expected
