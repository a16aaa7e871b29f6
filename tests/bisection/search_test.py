"""The search over releases, on lists of answers. Nothing here runs a program."""

import math

from hypothesis import given
from hypothesis import strategies as st

from lockstep.bisection.releases import Search
from lockstep.bisection.trials import Answer, Trial

ANSWERS = {"g": Answer.GOOD, "b": Answer.BAD, "s": Answer.SKIPPED}


def searched(history, seen_in):
    names = [str(number) for number in range(len(history))]
    return Search(names, lambda name: Trial(ANSWERS[history[int(name)]])).run(str(seen_in))


@given(st.integers(0, 40), st.integers(1, 40), st.integers(0, 20), st.data())
def test_both_ends_of_a_fault_are_found_in_few_tries(before, lasting, after, data):
    history = "g" * before + "b" * lasting + "g" * after
    facts = searched(history, before + data.draw(st.integers(0, lasting - 1)))
    assert facts["first_bad"] == (str(before) if before else None)
    assert facts["oldest_bad"] == (None if before else "0")
    assert facts["fixed_in"] == (str(before + lasting) if after else None)
    assert facts["status"] == ("fixed" if after else "regression" if before else "always failed")
    assert len(facts["tried"]) <= 3 * math.log2(len(history)) + 3


@given(st.text("gbs", min_size=1, max_size=25), st.data())
def test_each_answer_rests_on_releases_that_ran(history, data):
    facts = searched(history, data.draw(st.integers(0, len(history) - 1)))
    tried = {int(entry["name"]) for entry in facts["tried"]}
    assert facts["skipped"] == [str(at) for at in sorted(tried) if history[at] == "s"]
    assert (facts["status"] == "unknown") == ({*history} == {"s"})
    if facts["first_bad"]:
        low, high = int(facts["last_good"]), int(facts["first_bad"])
        assert history[low : high + 1] == "g" + "s" * (high - low - 1) + "b"
        assert tried >= {*range(low, high + 1)}
    if facts["oldest_bad"]:
        assert history[: int(facts["oldest_bad"]) + 1].lstrip("s") == "b"
    if facts["fixed_in"]:
        assert history[: int(facts["fixed_in"]) + 1].replace("s", "").endswith("bg")
