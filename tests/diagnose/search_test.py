import math

from hypothesis import given
from hypothesis import strategies as st

from lockstep.diagnose import locate


@given(st.sets(st.integers(0, 999), min_size=1, max_size=3))
def test_the_needed_items_are_found_in_logarithmically_many_tests(needed):
    tests = []

    def fails(items):
        tests.append(items)
        return needed <= set(items)

    items = list(range(1000))
    last = locate.last_of_failing_prefix(items, fails)
    assert set(locate.shrink([last], items[:last][::-1], fails)) == needed
    assert len(tests) <= 2 * len(needed) * math.log2(1000)


@given(st.sets(st.integers(1, 63)))
def test_a_prefix_that_is_found_fails_even_if_failure_is_not_monotonic(failing):
    failing = failing | {64}
    last = locate.last_of_failing_prefix(range(64), lambda items: len(items) in failing)
    assert last + 1 in failing and last not in failing
