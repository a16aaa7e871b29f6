import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from lockstep.compare.tolerance import Tolerance, governing
from lockstep.compare.verdict import Answer, Ruling, Verdict, verdict_lines
from lockstep.errors import UsageError
from lockstep.judge.outputs import compare_output, without_referee

f32, NAN, INF = np.float32, np.nan, np.inf


def compare(a, b, ruling=None, **limits):
    return compare_output(
        "out",
        np.asarray(a),
        np.asarray(b),
        Tolerance(**limits),
        lambda: ruling or Ruling(Answer.UNKNOWN, "none here"),
    )


def text(finding):
    return "\n".join(verdict_lines("backend", "tf", Verdict((finding,))))


@given(
    arrays.arrays(
        st.sampled_from(["f2", "f4", "f8", "c8", "i1", "u8", "?"]),
        arrays.array_shapes(min_dims=0, min_side=0),
    )
)
def test_an_array_agrees_with_its_copy_without_the_referee(value):
    assert compare_output("out", value, value.copy(), Tolerance(), pytest.fail).agrees


@pytest.mark.parametrize(
    "a, b",
    [
        (f32([1, 2, 3, 4]), f32([[1, 2, 3, 4]])),
        (f32([1]), np.float64([1])),
        (f32([1, NAN]), f32([1, 2])),
        (f32([1, 2]), f32([1, NAN])),
        (f32([INF]), f32([-INF])),
        (f32([INF]), f32([3e38])),
        (np.complex64([complex(NAN, 1)]), np.complex64([complex(1, NAN)])),
        (np.int64([2**62]), np.int64([2**62 + 1])),
        (np.array([b"a"], object), np.array([b"b"], object)),
    ],
)
def test_no_tolerance_forgives(a, b):
    finding = compare(a, b, rtol=10, atol=1e30)
    assert not finding.agrees
    assert "out" in text(finding)


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_the_default_follows_the_size_of_the_values(scale):
    a = f32(scale * np.array([1, -2, 0.01, 3, 1.5, -2.5]))
    assert compare(a, a + f32(1e-6 * scale)).agrees
    assert not compare(a, a * f32(1.001)).agrees
    assert not compare(a, np.zeros_like(a)).agrees


@pytest.mark.parametrize("small", [0.0, 1.0])
def test_a_mask_does_not_widen_the_tolerance(small):
    assert not compare(f32([-1e9] * 99 + [small]), f32([-1e9] * 99 + [small + 0.001])).agrees


def test_a_limit_that_is_left_out_keeps_its_default():
    assert compare(f32([1000]), f32([1000.01]), atol=0).agrees
    assert not compare(f32([1000]), f32([1000.01]), atol=0, rtol=0).agrees
    assert compare(f32([0, 1]), f32([1e-6, 1]), rtol=0).agrees


@pytest.mark.parametrize("value", [f32([1e9]), np.int32([1])])
def test_a_negative_atol_always_fails(value):
    assert not compare(value, value, atol=-1).agrees


@given(arrays.arrays("f4", (2, 5), elements=st.floats(0.5, 1e6, width=32)))
def test_the_tolerance_that_the_message_offers_passes(pair):
    finding = compare(*pair, rtol=0, atol=0)
    offered = re.findall(r"(?:pass: | or )(\w+)=([\d.e+-]*\d)", text(finding))
    assert len(offered) == (0 if finding.agrees else 2)
    for name, value in offered:
        assert compare(*pair, **{"rtol": 0, "atol": 0, name: float(value)}).agrees


def test_the_message_lists_the_worst_values_first():
    a = np.ones([1000, 1000], f32)
    b = a.copy()
    b[2, 7], b[999, 1], b[500, 0] = 1.5, NAN, 3
    message = text(compare(a, b))
    assert "out  f32[1000,1000]   3 of 1000000 values differ" in message
    assert re.findall(r"\[\d+, \d+\]", message) == ["[999, 1]", "[500, 0]", "[2, 7]"]
    assert "2.00e+00 absolute" in message


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, f32, np.float64])
def test_max_ulps(dtype):
    a = np.array([1, -3], dtype)
    b = (a.view(f"u{a.itemsize}") + 3).view(dtype)
    assert compare(a, b, max_ulps=3).agrees
    assert not compare(a, b, max_ulps=2).agrees


def test_mismatch_fraction_covers_exact_types_but_never_nan():
    a = np.arange(1, 11)
    assert compare(a, np.where(a > 9, 0, a), mismatch_fraction=0.1).agrees
    assert not compare(a, np.where(a > 8, 0, a), mismatch_fraction=0.1).agrees
    assert not compare(f32(a), f32(np.where(a > 9, NAN, a)), mismatch_fraction=0.5).agrees


def test_top_k():
    a = f32([[1, 5, 4, 0]])
    assert compare(a, f32([[0, 2, 3, 1]]), top_k=2).agrees
    assert not compare(a, f32([[0, 2, 3, 1]]), top_k=1).agrees
    assert not compare(a, np.zeros_like(a), top_k=2).agrees
    assert compare(f32([[5, 5, 0]]), f32([[4, 5, 0]]), top_k=1).agrees


def test_comparisons_that_cannot_fail_are_flagged():
    assert "all zeros would pass" in compare(f32([1e-11]), f32([1e-11]), atol=1e-6).vacuous
    assert "all NaN" in compare(f32([NAN]), f32([NAN])).vacuous
    assert not compare(f32([1, 1e-11]), f32([1, 1e-11]), atol=1e-6).vacuous
    assert "out is all zeros" in compare(f32([0]), f32([0]), atol=1e-6).vacuous


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_with_no_referee_16_bits_may_differ_by_one_step(dtype):
    a = np.array([1, -3, 0.01], dtype)
    assert compare(a, (a.view("u2") + 1).view(dtype)).agrees
    finding = compare(a, (a.view("u2") + np.uint16([0, 0, 2])).view(dtype))
    assert finding.unknown == "none here" and not finding.agrees and not finding.fails
    assert "Undecided: none here" in text(finding)


@pytest.mark.parametrize("dtype, fine, off", [(f32, 5e-6, 3e-5), (np.float64, 5e-13, 3e-12)])
def test_with_no_referee_only_what_cannot_matter_passes(dtype, fine, off):
    a = np.array([1, -3, 2], dtype)
    assert compare(a, a * dtype(1 + fine)).ruling.check == "too small to matter"
    assert compare(a, a * dtype(1 + off)).unknown
    assert compare(a, np.array([1, NAN, 2], dtype)).unknown
    assert compare(np.int32([5]), np.int32([6])).unknown


@pytest.mark.parametrize(
    "actual, answer",
    [
        (np.arange(100, dtype=f32), Answer.PASS),
        (np.arange(100, dtype=f32) * f32(1.0001), Answer.UNKNOWN),
        (np.arange(100, dtype=f32) * f32(1.01), Answer.FAIL),
        (np.where(np.arange(100) == 7, NAN, np.arange(100)).astype(f32), Answer.FAIL),
        (np.arange(100) + (np.arange(100) < 2), Answer.UNKNOWN),
        (np.arange(100) + 1, Answer.FAIL),
    ],
)
def test_a_gross_error_fails_even_with_no_float64_run(actual, answer):
    assert without_referee(np.arange(100, dtype=actual.dtype), actual) is answer


def test_with_a_stated_tolerance_the_referee_only_annotates():
    finding = compare(
        f32([1]), f32([1.0001]), Ruling(Answer.PASS, "", 0.0, 1e-4), rtol=1e-6, atol=0
    )
    assert not finding.agrees
    assert "This is rounding" in text(finding)
    assert compare(f32([1]), f32([1.01]), Ruling(Answer.FAIL), rtol=0.1).agrees


def test_the_most_specific_rule_of_the_strongest_level_governs():
    of_class = [Tolerance(rtol=1, dtype=np.float16), Tolerance(rtol=2, atol=2)]
    of_call = [Tolerance(atol=3, output="logits"), Tolerance(atol=4, backend="b", output="logits")]
    rules = [of_class, of_call]
    assert governing(rules, 'out["logits"][0]', "a", "float16") == Tolerance(rtol=1, atol=3)
    assert governing(rules, 'out["logits"]', "b", "float32") == Tolerance(rtol=2, atol=4)
    assert governing(rules, 'out["logits_2"]', "b", "float32") == Tolerance(rtol=2, atol=2)


@pytest.mark.parametrize(
    "bad",
    [
        {"rtol": NAN},
        {"atol": INF},
        {"rtol": "1"},
        {"mismatch_fraction": 1},
        {"top_k": 0},
        {"dtype": "flot"},
    ],
)
def test_a_senseless_tolerance_is_refused(bad):
    with pytest.raises(UsageError, match=next(iter(bad))):
        Tolerance(**bad)


def test_top_k_leaves_integers_exact():
    ids, others = np.int32([3, 7, 9]), np.int32([-5, 0, 400])
    assert not compare_output(
        "out", ids, others, Tolerance(top_k=1), lambda: Ruling(Answer.FAIL)
    ).agrees
