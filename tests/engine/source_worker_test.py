"""TensorFlow's own crashes and hangs, and what must work as if it ran in the test's process."""

import os
import signal

import numpy as np
import pytest
import tensorflow as tf

import lockstep
from lockstep.engine.source_worker import worker_for
from lockstep.tf_test_utils import expect_failure

X = np.float32([1, 2])


class Net(tf.Module):
    @tf.function
    def fine(self, x):
        return x + 1

    @tf.function
    def hangs(self, x):
        return tf.while_loop(lambda y: y[0] > 0, lambda y: [tf.abs(y)], [x])

    @tf.function
    def crashes(self, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            centred = x - tf.reduce_mean(x, 1, True)
            y = centred * tf.math.rsqrt(tf.math.reduce_variance(x, 1, True) + 1e-3)
            loss = tf.reduce_sum(tf.square(y))
        return tape.gradient(loss, x)


EMPTY = [np.zeros([0, 4], np.float32)]


def test_a_crash_of_the_reference_is_one_failed_call(run_body, cli):
    with lockstep.Session(Net()) as session:
        crashed = session.call("crashes", *EMPTY)
        assert crashed.failed == {"tf": "crash"} and not crashed.agrees
        assert crashed.signature("tf").signal
        assert session.call("fine", X).agrees

    def body(m, _):
        m.all.crashes(*EMPTY)

    report = run_body(Net, body)
    assert "The reference, tf, gave no result" in report.text and "TensorFlow died" in report.text
    assert cli("replay", report.folders[0])[0] == 1
    summary = run_body(Net, body, None, expect_failure(["tf"], "crash", "an empty batch")).summary
    assert "1 expected failure" in summary


def test_a_hang_of_the_reference_is_one_failed_call():
    lockstep.compare_backends(Net().fine, X)
    session = lockstep.Session(Net(), ["tf"], backend_timeout=0.5)
    assert session.call("hangs", X).failed == {"tf": "timeout"}
    assert lockstep.compare_backends(Net().fine, X).agrees


@pytest.mark.parametrize("how, stage", [(signal.SIGKILL, "crash"), (signal.SIGSTOP, "timeout")])
@pytest.mark.parametrize("backend", ["iree_interpreter", "tf_xla"])
def test_a_crash_or_a_hang_while_lowering_fails_that_backend(how, stage, backend, monkeypatch):
    worker = worker_for("tensorflow")
    exchange, signals = worker._exchange, [how]

    def strike_first_lowering(request, arrays, timeout, doing):
        """The worker gets its signal before the request, so it can never answer."""
        if doing.startswith("lowering") and signals:
            os.kill(worker._process._process.pid, signals.pop())
            timeout = 0.01 if stage == "timeout" else timeout
        return exchange(request, arrays, timeout, doing)

    monkeypatch.setattr(worker, "_exchange", strike_first_lowering)
    session = lockstep.Session(Net(), [backend])
    result = session.call("fine", X)
    assert result.failed == {backend: stage} and "while lowering" in str(result)
    assert result.outputs["tf"].tolist() == [2, 3]
    assert lockstep.compare_backends(session.model.functions["fine"], X, backends=[backend]).agrees


def test_a_python_function_and_a_table_still_run():
    seen = []
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [5.0]), -1.0)

    def function(x):
        return tf.numpy_function(lambda v: seen.append(v) or v, [x], tf.float32)

    assert lockstep.compare_backends(function, X, backends=["tf"]).outputs["tf"].tolist() == [1, 2]
    assert len(seen) == 1
    result = lockstep.compare_backends(lambda i: table.lookup(i), np.int32([1, 2]))
    assert result.outputs["tf"].tolist() == [5, -1]
    assert result.failed == {"iree_interpreter": "import"}


def test_prints_errors_and_seeds_behave_as_in_this_process(capsys):
    def noisy(x):
        tf.print("seen", x)
        return tf.random.uniform([4], seed=1)

    def draw():
        return session.call(*session.model.functions, X).outputs["tf"].tolist()

    module = tf.Module()
    module.f = tf.function(noisy)
    session = lockstep.Session(module, ["tf"])
    tf.random.set_seed(0)
    first, second = draw(), draw()
    tf.random.set_seed(0)
    assert first == draw() != second
    assert capsys.readouterr().err.count("seen [1 2]") == 3
    with pytest.raises(tf.errors.InvalidArgumentError, match="not in"):
        lockstep.compare_backends(tf.gather, X, np.int32([7]), backends=["tf"]).assert_all_close()


def test_ctc_loss_which_calls_functions_by_name():
    def loss(logits, labels):
        lengths = tf.constant([2, 2]), tf.constant([5, 5])
        return tf.nn.ctc_loss(labels, logits, *lengths, logits_time_major=False, blank_index=0)

    logits = np.random.default_rng(0).standard_normal([2, 5, 4], np.float32)
    labels = np.int32([[1, 2], [3, 1]])
    result = lockstep.compare_backends(loss, logits, labels, backends=["tf_xla", "iree_llvmcpu"])
    assert result.agrees, result
    np.testing.assert_allclose(result.outputs["tf_xla"], loss(logits, labels), rtol=1e-5)
    exact = result.with_tolerances([lockstep.Tolerance(atol=0, rtol=0)])
    assert "cannot decide" not in str(exact)
