"""A task in the user's own process cannot be stopped when it runs out of time."""

import threading

import numpy as np
import tensorflow as tf

import lockstep
from lockstep.engine.source_worker import run_program, worker_for
from lockstep.outcome import Stage


def test_no_call_uses_a_table_that_an_abandoned_task_may_still_change():
    module = tf.Module()
    module.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, -1)
    module.get = tf.function(lambda key: module.table.lookup(key), autograph=False)
    with lockstep.Session(module, backends=["tf"]) as session:
        binding, release = session.model.bind("get", [np.int64([1])], {}), threading.Event()

        def get(timeout):
            inputs = binding.args, binding.initial
            return worker_for("tensorflow").perform(
                run_program, binding.program, *inputs, timeout=timeout
            )

        def slow(_):
            release.wait()
            module.table.insert(np.int64([1]), np.int64([7]))

        try:
            assert (
                worker_for("tensorflow").perform(slow, binding.program, timeout=0.01).stage
                is Stage.TIMEOUT
            )
            assert "still using this function's tables" in get(0.01).summary
        finally:
            release.set()
        assert get(600).outputs[0].tolist() == [7]
