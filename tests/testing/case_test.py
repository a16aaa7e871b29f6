import gc
import re

import numpy as np
import pytest
import tensorflow as tf

from lockstep import tf_test_utils
from lockstep.record.call import Call
from lockstep.testing.active_test import MAX_WAITING_CALLS
from lockstep.tf_test_utils import Tolerance, expect_failure, skip_on

GOOD, BAD = np.float32([1, 2]), np.float32([13, 2])


class Net(tf.Module):
    def __init__(self):
        self.total = tf.Variable([0.0, 0.0])

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def double(self, x):
        return {"twice": 2 * x}

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def add(self, x):
        self.total.assign_add(x)

    @tf.function
    def scale(self, x):
        return x * (self.total + 1)

    @tf.function
    def constant(self, a):
        return tf.exp(a)

    def plain(self):
        pass


def asserted(m, _):
    m.all.double(BAD).assert_all_close()


def test_a_mismatch_shows_every_backend_and_ends_at_the_users_line(run_body):
    report = run_body(Net, asserted, "scales,reshapes,iree_interpreter")
    assert report.result.failures
    for part in (
        "Disagreements with tf in m.double(x: f32[2])",
        'out["twice"]  f32[2]   2 of 2 values differ',
        "Not rounding: against float64",
        "has the wrong shape: f32[1,2]",
        "iree_interpreter   agrees",
    ):
        assert part in report.text
    assert re.findall(r'File ".*", line \d+, in (\w+)', report.text)[-1] == "asserted"
    assert re.search(r"scales +1 call compared, 0 agreed, 1 failed", report.summary)


def test_an_updated_variable_is_compared(run_body):
    report = run_body(Net, lambda m, _: m.all.add(BAD).assert_all_close(), "scales")
    assert "variable total" in report.text


@pytest.mark.parametrize("keep", [True, False])
def test_a_result_that_is_never_asserted_on_is_judged(run_body, keep):
    def body(m, test):
        test.kept = [m.all.double(BAD)][: int(keep)]
        m.all.double(GOOD)

    text = run_body(Net, body, "scales").text
    assert "never asserted" in text
    assert "m.all.double(BAD)" in text


def test_a_skip_does_not_hide_an_earlier_mismatch(run_body):
    report = run_body(Net, lambda m, _: (m.all.double(BAD), m.tflite), "scales")
    assert "Disagreements" in report.text


def test_an_ignored_result_is_not_judged(run_body):
    report = run_body(Net, lambda m, _: m.all.double(BAD).ignore(), "scales").assert_green()
    assert "Nothing was compared" in report.summary


def test_state_left_by_an_ignored_call_is_not_excused(run_body):
    report = run_body(Net, lambda m, _: (m.all.add(BAD).ignore(), m.all.scale(GOOD)), "scales")
    assert "total already differed before this call" in report.text


def test_a_caught_failure_is_not_counted_and_leaves_nothing(run_body):
    def body(m, test):
        with test.assertRaises(tf_test_utils.BackendError):
            m.all.double(BAD)
        results = m.all.double(GOOD)
        with test.assertRaisesRegex(AssertionError, "Disagreements.+"):
            results.assert_all_close(atol=-1)
        results.assert_all_close().assert_all_equal()

    report = run_body(Net, body, "segfaults").assert_green()
    assert "1 call compared, 1 agreed, 0 failed" in report.summary
    assert not report.folders


def test_a_failure_in_a_subtest_counts(run_body):
    def body(m, test):
        with test.subTest():
            m.all.double(BAD)

    assert run_body(Net, body, "segfaults").folders


def test_multi_is_judged_against_the_reference(run_body):
    def body(m, test):
        test.assertEqual(m.multi("vmvx").double(BAD)._fields, ("iree_interpreter",))
        m.multi("^sc").double(BAD).assert_all_close()

    assert "Disagreements with tf" in run_body(Net, body, "scales,iree_interpreter").text


def test_each_backend_has_its_own_variables(run_body):
    def body(m, test):
        m.iree_interpreter.add(GOOD)
        m.iree_vmvx.scale(GOOD)[:] = 0
        test.assertAllEqual(m.iree_interpreter.scale(GOOD), [2, 6])
        test.assertAllEqual(m.tf.scale(GOOD), [1, 2])

    run_body(Net, body).assert_green()


def test_embedded_weights_are_never_stale(run_body):
    def body(m, test):
        m.all.scale(GOOD).assert_all_equal()
        m.all.add(GOOD)
        test.assertAllEqual(m.all.scale(GOOD).assert_all_equal().iree_interpreter, [2, 6])

    run_body(Net, body, iree_weights="constant").assert_green()


def test_a_second_run_compiles_nothing(run_body):
    for _ in range(2):
        report = run_body(Net, asserted).assert_green()
    assert "(0 compiled, 1 from the cache)" in report.summary


def test_calls_are_not_kept(run_body):
    def body(m, test):
        for _ in range(100):
            m.all.add(GOOD)
            m.all.double(GOOD).assert_all_close()
        test.assertLess(
            sum(type(item) is Call for item in gc.get_objects()) - before, 2 * MAX_WAITING_CALLS
        )

    gc.collect()
    before = sum(type(item) is Call for item in gc.get_objects())
    assert "200 calls compared, 200 agreed" in run_body(Net, body).assert_green().summary


def test_backends_limits_a_class(run_body):
    limit = {"backends": ["iree_interpreter", "absent"]}
    alone = run_body(Net, asserted, declare=limit).assert_green().summary
    assert re.search("iree_interpreter +1 call compared", alone)
    assert "absent was left out" in alone
    assert "scales" not in run_body(Net, asserted, "scales,iree_vmvx", declare=limit).summary
    assert "unavailable" in run_body(Net, asserted, "absent", declare=limit).text


def test_a_selected_backend_that_cannot_run_is_never_a_skip(run_body):
    assert "--iree_compile" in run_body(Net, lambda m, _: m.tf.double(GOOD), "absent").text


def test_naming_an_unselected_backend_skips(run_body):
    ((_, reason),) = run_body(Net, lambda m, _: m.iree_interpreter, "tf").result.skipped
    assert "iree_interpreter is not selected" in reason


@pytest.mark.parametrize(
    "backends, marked, stage, complaint",
    [
        ("scales,iree_interpreter", "scales", "mismatch", None),
        ("segfaults,iree_interpreter", "segfaults", "crash", None),
        ("scales", "scales", "compile", "expected to fail at the compile stage, not at mismatch"),
        ("iree_interpreter", "iree_vmvx", "mismatch", "Unexpected pass"),
        ("segfaults,scales", "segfaults", "crash", "Disagreements"),
    ],
)
def test_expect_failure_is_strict(run_body, backends, marked, stage, complaint):
    report = run_body(Net, asserted, backends, expect_failure([marked], stage, "planted"))
    if complaint:
        assert complaint in report.text
    else:
        assert "1 expected failure" in report.assert_green().summary
        assert re.search("iree_interpreter +1 call compared, 1 agreed", report.summary)


def test_skip_on(run_body):
    report = run_body(Net, asserted, "hangs,iree_interpreter", skip_on(["hangs"], "never returns"))
    assert "1 test skipped" in report.assert_green().summary
    assert run_body(Net, asserted, "hangs", skip_on(["hangs"], "never returns")).result.skipped


def test_tolerances_of_a_class_yield_to_the_calls(run_body):
    declare = {"tolerances": [Tolerance(rtol=0.01, backend="scales", output="twice")]}
    run_body(Net, asserted, "scales", declare=declare).assert_green()
    for method in (lambda r: r.assert_all_close(rtol=1e-4), lambda r: r.assert_all_equal()):
        body = lambda m, _, method=method: method(m.all.double(BAD))  # noqa: E731
        assert "Disagreements" in run_body(Net, body, "scales", declare=declare).text


@pytest.mark.parametrize(
    "body, backends, warning",
    [
        (asserted, "tf", "only the reference ran"),
        (asserted, "tf_again", "under another name"),
        (lambda m, _: m.all.double(GOOD).assert_all_close(atol=10), None, "all zeros would pass"),
        (lambda m, _: m.all.double(GOOD * np.nan), None, "all NaN"),
        (lambda m, _: m.all.constant(np.float32([])), None, "the result is empty"),
        (lambda m, _: m.all.constant(2.0), None, "nothing to compute"),
    ],
)
def test_a_comparison_that_cannot_fail_is_flagged(run_body, body, backends, warning):
    assert warning in run_body(Net, body, backends).assert_green().summary
    assert warning in run_body(Net, body, backends, strict=True).text


def test_any_backend_can_be_the_reference(run_body):
    text = run_body(Net, asserted, "tf,iree_interpreter", reference_backend="scales").text
    assert "Disagreements with scales" in text
    assert "The reference, scales, is the side that is off" in text


def broken():
    raise KeyError("no such weights")


@pytest.mark.parametrize(
    "constructor, body, given, complaint",
    [
        (broken, asserted, {}, r"constructor of module 'm' \(broken\) raised KeyError at .*py:\d+"),
        (dict, asserted, {}, "returned a dict, not a tf.Module"),
        ((Net, ["duble"]), asserted, {}, "exported names of 'm'.*Did you mean 'double'"),
        (Net, lambda _, test: test.modules.mm, {}, "Did you mean 'm'"),
        (Net, lambda m, _: m.all.duble, {}, "Did you mean 'double'"),
        (Net, lambda m, _: m.all.plain, {}, "Decorate it with @tf.function"),
        (Net, lambda m, _: m.iree_interpeter, {}, "Did you mean 'iree_interpreter'"),
        (Net, lambda m, _: m.double, {}, "Name a backend first"),
        (Net, lambda m, _: m.multi("cuda"), {}, "matches no backend"),
        (Net, lambda m, _: m.multi("("), {}, "needs a regular expression"),
        (Net, lambda m, _: m.all.double(np.ones(3)), {}, r"signature of m.double\(x: f32\[2\]\)"),
        (Net, lambda m, _: m.all.double(), {}, "do not fit the signature"),
        (Net, lambda m, _: m.all.scale(np.ones(5)), {}, r"cannot trace m.scale at .*py:\d+"),
        (
            Net,
            lambda m, _: m.all.double(GOOD).assert_all_close(
                tolerances=[Tolerance(output="twise")]
            ),
            {},
            "Unknown output 'twise'",
        ),
        (Net, asserted, {"backends": "tf,iree_vulcan"}, "Did you mean 'iree_vulkan'"),
        (Net, asserted, {"backends": "misconfigured"}, r"misconfigured\]: .*Did you mean 'device'"),
        (Net, asserted, {"cache_dir": "/proc/nowhere"}, "LOCKSTEP_CACHE_DIR"),
        (Net, asserted, {"artifacts_dir": "/proc/nowhere"}, "--artifacts_dir"),
    ],
)
def test_bad_input_gets_one_clear_message(run_body, constructor, body, given, complaint):
    text = run_body(constructor, body, **given).text
    assert re.search(complaint, text), text
    assert text.count("Traceback") <= 1
    assert not re.search(r'File ".*(lockstep/(model|execution|backends)|tensorflow/)', text)


def test_a_class_needs_the_decorator_and_a_test(run_case):
    class Bare(tf_test_utils.SavedModelTestCase):
        def test_it(self):
            self.modules.m.all.double(GOOD)

    @tf_test_utils.compile_modules(m=Net)
    class Empty(tf_test_utils.SavedModelTestCase):
        def check_it(self):
            pass

    assert "compile_modules" in run_case(Bare).text
    assert "Empty has no tests" in run_case(Empty).text
    with pytest.raises(tf_test_utils.UsageError, match="two modules named 'm'"):
        tf_test_utils.compile_modules(m=Net)(Empty)
    with pytest.raises(tf_test_utils.UsageError, match="needs reason="):
        expect_failure(["tf"], "run")
