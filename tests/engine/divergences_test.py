"""Real disagreements between backends, each with the right verdict and no tolerance given."""

import numpy as np
import pytest
import tensorflow as tf

from lockstep.judge.suspects import undefined_behaviour
from lockstep.record.call import Call
from lockstep.sources import opening
from lockstep.tf_test_utils import expect_failure

f32, i32, NAN, INF = np.float32, np.int32, np.nan, np.inf
VMVX, CPU, VULKAN, XLA, LITE = "iree_interpreter", "iree_llvmcpu", "iree_vulkan", "tf_xla", "tflite"


def differ(*backends, stage="mismatch"):
    return dict.fromkeys(backends, stage)


CASES = {
    "abs of a wrapped square": (
        lambda x: tf.abs(x * x),
        [np.int8([3, 14, -2, 10])],
        {VMVX: "mismatch", LITE: "compile"},
    ),
    "negative base": (tf.pow, [f32([-3, -2, 4]), f32([2, 4, 2])], differ(CPU, VULKAN)),
    "top_k": (
        lambda x: tf.math.top_k(x, 2).values,
        [f32([10, 30, 20, NAN])],
        differ(XLA, VMVX, CPU, VULKAN),
    ),
    "argmax": (
        lambda x: tf.argmax(x, output_type=tf.int32),
        [f32([1, 6, NAN])],
        differ(XLA, CPU, VULKAN),
    ),
    "reduce_max": (tf.reduce_max, [f32([2, NAN, 8, 5])], differ(XLA, LITE)),
    "l2_normalize": (tf.math.l2_normalize, [f32([[3], [4]])], differ(LITE)),
    "exp": (tf.exp, [f32([0, NAN, 1])], differ(LITE)),
    "log1p": (tf.math.log1p, [f32([1e-9, 3e-9])], differ(LITE)),
    "negative segment": (
        lambda x, ids: tf.math.unsorted_segment_sum(x, ids, 2),
        [f32([1, 20, 300]), i32([0, -1, 1])],
        differ(VMVX, CPU, stage="crash"),
    ),
    "rfft": (
        lambda x: tf.abs(tf.signal.rfft(x)),
        [f32([1, 2, 3, 5, 8, 13])],
        {**differ(VMVX, CPU, VULKAN, stage="compile"), LITE: "run"},
    ),
    "bool result": (tf.greater, [f32([1, 5, 3]), f32([2, 4, 3])], {}),
    "NaN": (tf.subtract, [f32([1, NAN, 3]), f32([4, 5, 6])], {}),
    "infinities": (tf.multiply, [f32([INF, -INF, 3]), f32([2, 2, 2])], {}),
    "long sum": (tf.reduce_sum, [np.random.default_rng(0).random(10**6, f32)], {}),
}

# The stage at which a case fails with some Vulkan drivers only.
ON_SOME_DRIVERS = {"reduce_max": "mismatch", "negative segment": "crash"}


def module_of(function):
    def build():
        module = tf.Module()
        module.f = tf.function(lambda *args: function(*args), autograph=False)
        return module

    return build


def check(run_body, name, backends):
    function, args, failures = CASES[name]

    def decorate(cls):
        for backend, stage in failures.items():
            cls = expect_failure([backend], stage, name)(cls)
        if stage := ON_SOME_DRIVERS.get(name):
            cls = expect_failure([VULKAN], stage, name, depends_on_hardware=True)(cls)
        return cls

    body = lambda m, _: m.all.f(*args).assert_all_close()  # noqa: E731
    summary = run_body(module_of(function), body, backends, decorate).assert_green().summary
    assert summary.count("1 agreed") + summary.count("1 expected failure") == len(backends)


@pytest.mark.parametrize("name", CASES)
def test_on_the_cpu(run_body, name):
    check(run_body, name, [VMVX, CPU, XLA, LITE])


@pytest.mark.parametrize("name", CASES)
def test_on_vulkan(run_body, vulkan, name):
    check(run_body, name, [VULKAN])


def test_a_reference_that_raises_is_neither_a_pass_nor_a_mismatch(run_body):
    body = lambda m, _: m.all.f(f32([5, 6, 7]), i32([1, 3]))  # noqa: E731
    report = run_body(module_of(tf.gather), body, [VMVX, XLA, LITE])
    assert "The reference, tf, gave no result" in report.text
    assert "not in [0, 3)" in report.text
    assert "Disagreements" not in report.text


def test_a_result_records_whether_xnnpack_ran(run_body):
    def body(m, test):
        results = m.all.f(f32([0, NAN, 1]))
        test.assertEqual(results.notes[LITE], ("XNNPACK ran",))
        test.assertEqual(results.notes["tflite_plain"], ("XNNPACK did not run",))

    marker = expect_failure([LITE], "mismatch", "XNNPACK's exp drops NaN")
    run_body(module_of(tf.exp), body, [LITE, "tflite_plain"], marker).assert_green()


def test_many_inputs_and_outputs_keep_their_order(run_body):
    args = [f32([index, 1]) for index in range(12)]
    module = module_of(lambda *xs: [x * (index + 2.0) for index, x in enumerate(xs)])
    run_body(
        module, lambda m, _: m.all.f(*args).assert_all_equal(), [LITE, XLA, "llvm_o3"]
    ).assert_green()


def test_a_likely_cause_is_named(run_body):
    module = module_of(lambda x: tf.cast(x * 1e30, tf.int32))
    text = run_body(module, lambda m, _: m.all.f(f32([1, 2])), [XLA]).text
    assert "Disagreements" in text
    assert "out-of-range value to int32" in text


def fake_quant(x):
    return tf.quantization.fake_quant_with_min_max_args(x, -6, 6)


@pytest.mark.parametrize(
    "function, undefined, defined",
    [
        (lambda x: tf.raw_ops.SqrtGrad(y=x, dy=x), f32([0]), f32([1])),
        (lambda x: tf.bitwise.left_shift(x, x), np.int8([8]), np.int8([7])),
        (lambda i: tf.tensor_scatter_nd_update([0, 0], i, [1, 2]), [[1], [1]], [[1], [0]]),
        (lambda i: tf.math.in_top_k(i, [[1.0, 2.0]], 1), [2], [1]),
        (lambda x: tf.reduce_mean(x, 1), np.ones((1, 0), np.int32), np.ones((0, 1), np.int32)),
        (fake_quant, f32([1]), None),
    ],
    ids=["root at zero", "shift", "one index twice", "no such class", "empty mean", "zero point"],
)
def test_undefined_behaviour_is_told_from_defined(function, undefined, defined):
    def deeds(value):
        module = module_of(function)()
        binding = opening.model_of(module).bind("f", [np.asarray(value)], {})
        return undefined_behaviour(
            binding.program, Call(binding.program, binding.args, {}, {}).values("tf")
        )

    assert len(deeds(undefined)) == 1
    assert defined is None or not deeds(defined)
