"""Wrong results that a generous referee would take for rounding."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import lockstep
from lockstep.engine.referee import Referee
from lockstep.judge.evidence import Evidence
from lockstep.outcome import Outcome

X = np.random.default_rng(0).standard_normal([8, 8]).astype(np.float32)
KEEP = np.tril(np.ones([8, 8], np.float32))


def agrees(function, args, spoil):
    honest = lockstep.compare_backends(function, *args, backends=["tf_again"])
    wrong = Outcome((np.asarray(spoil(honest.outputs["tf"]), np.float32),))
    return dataclasses.replace(honest, outcomes={**honest.outcomes, "tf_again": wrong}).agrees


def off_by(error):
    return lambda y: y + error * (np.abs(y) < 1e6) * (y != 0)


@pytest.mark.parametrize(
    "function, args, spoil",
    [
        (lambda x: tf.nn.softmax(x + (1 - tf.cumsum(tf.eye(8))) * -1e9), [X], off_by(1e-3)),
        (lambda x, m: x + (1 - m / 255.0) * -1e9, [X, KEEP * 255], off_by(1e-3)),
        (lambda x, m: x + (1 - m[:, :1] @ m[-1:]) * -1e9, [X, KEEP], off_by(1e-3)),
        (lambda x, m: x + tf.math.log(m + 1e-30) * 1e7, [X, KEEP], off_by(0.5)),
        (lambda x: tf.floor(x / 4.0), [np.float32([204, 208])], lambda y: y - 1),
        (tf.reduce_sum, [np.ones(100_000, np.float32)], lambda y: y - 1),
    ],
)
def test_exact_steps_earn_no_allowance(function, args, spoil):
    assert not agrees(function, args, spoil)


def test_a_result_that_cancels_to_nothing_may_be_all_rounding():
    assert agrees(lambda x: tf.reduce_mean(x - tf.reduce_mean(x, 0), 0), [X], lambda y: y + 2e-8)


def test_one_value_that_cancels_does_not_excuse_the_others():
    a = np.float32([*np.linspace(1, 2, 99), 1.1])
    b = np.float32([*np.zeros(99), 1.2099])
    assert not agrees(lambda a, b: a * a - b, [a, b], lambda y: y * 1.00002)


def test_one_wrong_value_in_a_noisy_million_fails():
    random = np.random.default_rng(0)
    args = [random.standard_normal(shape, np.float32) for shape in ([1000, 256], [256, 1000])]
    honest = args[0] @ args[1]
    assert agrees(tf.matmul, args, lambda _: honest)
    honest[123, 456] += 0.02
    assert not agrees(tf.matmul, args, lambda _: honest)


def test_gelu_far_below_zero_may_be_zero():
    """TensorFlow gives -2.4e-14 here, through erfc. The defining formula, 1 + erf, gives -0."""
    x = np.float32([-7.7, 1, 2, -1])
    result = lockstep.compare_backends(tf.nn.gelu, x, backends=["tflite", "iree_llvmcpu"])
    assert result.agrees
    assert not agrees(tf.nn.gelu, [x], lambda y: [1e-4, *y[1:]])


def test_a_reference_that_is_the_poorer_side_is_named():
    """TensorFlow adds a long bfloat16 cumulative sum in bfloat16, and stalls at 256."""
    ones = np.ones(1000, tf.bfloat16.as_numpy_dtype)
    result = lockstep.compare_backends(lambda x: tf.cumsum(x), ones, backends=["tf_again"])
    exact = Outcome((np.arange(1, 1001).astype(ones.dtype),))
    result = dataclasses.replace(result, outcomes={**result.outcomes, "tf_again": exact})
    assert result.outputs["tf"][-1] == 256
    assert result.agrees and "The reference, tf, is the side that is off" in str(result)


def test_a_few_lucky_values_among_many_are_no_proof_of_a_fault():
    def deep(x, w):
        return tf.tanh(tf.tanh(x @ w) @ w)

    random = np.random.default_rng(0)
    args = [random.standard_normal(shape, np.float32) / 4 for shape in ([512, 64], [64, 64])]
    result = lockstep.compare_backends(deep, *args, backends=["tf_again"])
    evidence, y = Evidence(Referee(result).evaluation("tf"), "out"), result.outputs["tf"]
    spread = np.median(evidence.worst(2))
    assert not evidence.is_far_off(np.float32(y + 2 * spread))
    assert evidence.is_far_off(np.float32(y + 200 * spread))
