import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.ir import rules
from lockstep.judge import choices, ties

F32 = np.float32


def tied(rule, answers, inputs, room, any_order=False):
    inputs = [np.asarray(x, float) for x in inputs]
    inputs += [inputs[0] - inputs[1]] if rule is rules.COMPARE else []
    rooms = [np.full(inputs[0].shape, room)] * len(inputs)
    return ties.Margins(
        *ties.margins(rule, np.asarray(answers), inputs, rooms), any_order
    ).tied.tolist()


def test_an_answer_is_a_tie_only_within_the_room_that_rounding_has():
    assert tied(rules.COMPARE, [True, True], [[0.99, 0.9], [1, 1]], 0.02) == [True, False]
    assert tied(rules.COMPARE, [-1, 255], [[1, 1], [1, 1]], 0.02) == [False, False]
    assert tied(rules.FLOOR, [2, 2, 3], [[1.99, 1.9, 1.99]], 0.02) == [True, False, False]
    assert tied(rules.ARGMAX, [1, 2], [[[5, 4.99, 4], [5, 4.99, 4]], -1], 0.02) == [True, False]


def test_equal_inputs_that_cannot_round_have_one_answer_unless_the_order_is_open():
    assert tied(rules.TOP_K, [1, 0], [[3, 3]], 0) == [False, False]
    assert tied(rules.TOP_K, [1, 0], [[3, 3]], 0, any_order=True) == [True, True]
    assert tied(rules.TOP_K, [1, 1], [[3, 3]], 0, any_order=True) == [False, False]


def follow(program, x, actual):
    """`program` takes whether each of `x` is above zero, where rounding can move `x` by 0.01."""
    x = np.asarray(x, float)

    def run(tip):
        return np.asarray(program(tip.moved(rules.COMPARE, 0, x, np.full(x.shape, 0.01)) > 0))

    return ties.follow(np.asarray(actual), np.asarray(program(x > 0)), run, lambda *_: np.zeros(()))


def explains(*arguments):
    followed = follow(*arguments)
    return not (followed.wrong.any() or followed.doubtful.any())


@given(st.integers(1, 400), st.data())
def test_a_count_may_be_off_by_its_ties_and_no_more(count, data):
    x = [1, 1, -1, *np.linspace(-0.009, 0.009, count)]
    assert explains(np.sum, x, 2 + data.draw(st.integers(0, count)))
    assert not explains(np.sum, x, 1)
    assert not explains(np.sum, x, 3 + count)
    assert follow(np.sum, x, 1000 + 2 * count).wrong.all()


@pytest.mark.parametrize("actual, is_wrong", [(0, False), (1000, False), (1, True), (500, True)])
def test_nothing_between_the_two_results_of_a_tie_follows_from_it(actual, is_wrong):
    followed = follow(lambda above: 1000 * above, [0.001], [actual])
    assert followed.wrong.tolist() == [is_wrong] and not followed.doubtful.any()


def test_rows_tip_apart_but_values_on_one_tie_tip_together():
    def one_hot(above):
        return np.stack([above, ~above], 1).astype(int)

    x = [0.001, 0.001, 1]
    assert explains(one_hot, x, [[0, 1], [1, 0], [1, 0]])
    assert not explains(one_hot, x, [[0, 0], [1, 0], [1, 0]])
    assert follow(one_hot, x, [[1, 0], [1, 0], [0, 1]]).wrong.sum() == 2


def test_too_many_results_to_try_are_doubtful_and_not_wrong():
    followed = follow(lambda above: above @ 3.0 ** np.arange(30), np.zeros(30), 2.0 * 3**20)
    assert followed.doubtful.all() and not followed.wrong.any()


def test_a_pools_gradient_may_move_only_between_equal_inputs():
    pooled, right = F32([4, 4, 1, 0]).reshape(1, 2, 2, 1), F32([3, 0, 0, 0])
    answers = [0, 3, 0, 0], [0, 0, 3, 0], [3, 3, 0, 0], [0, 2.9, 0, 0]
    allowed = [choices.moves_between_equals(pooled, F32(answer), right) for answer in answers]
    assert allowed == [True, False, False, False]


def test_a_sort_must_keep_each_key_with_its_own_payload():
    keys, right = F32([1, 1, 2]), np.int32([0, 2, 1])
    payloads = [2, 0, 1], [0, 1, 2], [0, 0, 1]
    kept = [choices.holds_same_items([keys, right], [keys, np.int32(p)], 0) for p in payloads]
    assert kept == [True, False, False]


@pytest.mark.parametrize(
    ("answers", "room", "expected"),
    [
        ([0, 2, 1], [0, 0, 0.1], [True, True, True]),
        ([0, 2, 1], [0, 0.1, 0], [True, True, True]),
        ([0, 2, 1], [0.1, 0, 0], [True, False, True]),
    ],
)
def test_a_tie_moves_an_equal_value_that_cannot_round_to_another_place(answers, room, expected):
    found = ties.margins(rules.TOP_K, np.array(answers), [np.array([5.0, 3, 3])], [np.array(room)])
    assert ties.Margins(*found).tied.tolist() == expected
