import numpy as np
import pytest
import tensorflow as tf

from lockstep import tf_test_utils, tf_utils


class Net(tf_test_utils.TestModule):
    @tf_test_utils.tf_function_unit_test(
        input_signature=[tf.TensorSpec([2])], input_args=[np.float32([13, 1])], name="unlucky"
    )
    def double(self, x):
        return 2 * x


def case(trace, modules=lambda: tf_test_utils.compile_tf_module(Net)):
    class Case(tf_test_utils.TracedModuleTestCase):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self._modules = modules()

        def test_trace(self):
            self.compare_backends(trace, self._modules)

    return Case


def test_the_first_bad_call_is_blamed_and_can_be_replayed(run_case, cli):
    report = run_case(case(lambda m: m.double(m.double(m.double([6.5, 1])))), "scales")
    assert "26.026" in report.text
    assert "2 calls compared, 1 agreed, 1 failed" in report.summary
    assert cli("replay", report.folders[0])[0] == 1


def test_a_call_may_state_a_tolerance_and_each_backend_gets_the_same_numbers(run_case):
    drawn = []

    def trace(module):
        drawn.append(tf_utils.uniform([2]).tolist())
        module.double(module.double([13, 1], rtol=0.01))

    run_case(case(trace), "scales").assert_green()
    assert drawn[0] == drawn[1]


def test_a_crash_does_not_hide_the_other_backends(run_case):
    text = run_case(case(lambda m: m.double([13, 1])), "segfaults,iree_interpreter").text
    assert "crash" in text and "iree_interpreter   agrees" in text


def test_traces_that_make_different_calls_disagree(run_case):
    counts = iter([2, 1])
    trace = lambda m: [m.double([1, 1]) for _ in range(next(counts))]  # noqa: E731
    assert "it makes 2 calls, and iree_interpreter makes 1" in run_case(case(trace)).text


def test_a_trace_with_no_calls_is_flagged(run_case):
    assert "makes no calls" in run_case(case(lambda m: None)).assert_green().summary
    assert "makes no calls" in run_case(case(lambda m: None), strict=True).text


def test_generated_tests(run_case):
    cls = case(lambda m: m.double([1, 1]))
    cls.generate_unit_tests(Net)
    assert list(run_case(cls, "scales").problems) == ["test_unlucky"]


def test_a_tf1_signature(run_case, tf1_model):
    def modules():
        return tf_test_utils.compile_tf_signature_def_saved_model(
            tf1_model, {"serve"}, "old", "serving_default", ["b", "a"], ["y"]
        )

    def trace(module):
        assert module.serving_default([[1, 1]], [[5, 5]])["y"].tolist() == [[9, 14]]
        module.serving_default(a=[[1, 1]], b=[[5, 5]])

    assert "2 agreed" in run_case(case(trace, modules)).assert_green().summary


@pytest.mark.parametrize("dtype", [bool, np.uint8, tf.int32, np.float16, np.complex64])
def test_generators(dtype):
    wanted = getattr(dtype, "as_numpy_dtype", dtype)
    values = tf_utils.uniform([100], dtype)
    assert values.dtype == wanted and len(set(values)) > 1 and np.abs(values.real).max() <= 1
    assert tf_utils.ndarange([1, 2], dtype).tolist() == [[0, 1]]
