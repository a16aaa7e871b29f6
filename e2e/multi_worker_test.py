"""A training step on two cooperating processes, against the same step in one piece.

Run it with `lockstep test --run_distributed_tests`, which gives each process its TF_CONFIG.
"""

import os

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils

BATCH = 8
RANDOM = np.random.default_rng(0)
X, Y, WEIGHTS = (RANDOM.standard_normal(s).astype(np.float32) for s in ([8, 4], [8, 2], [4, 2]))

# TensorFlow joins a cluster only before it has run any op.
STRATEGY = tf.distribute.MultiWorkerMirroredStrategy() if "TF_CONFIG" in os.environ else None


def gradient(weights, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.square(tf.tanh(x @ weights) - y)) / BATCH
    return tape.gradient(loss, weights)


class Trainer(tf.Module):
    def __init__(self):
        self.weights = tf.Variable(WEIGHTS)

    @tf.function(input_signature=[tf.TensorSpec([BATCH, 4]), tf.TensorSpec([BATCH, 2])])
    def step(self, x, y):
        return self.weights.assign_sub(0.5 * gradient(self.weights, x, y))


def step_on_the_cluster():
    """Each process sees only its own half of the batch."""
    rank = STRATEGY.cluster_resolver.task_id
    with STRATEGY.scope():
        weights = tf.Variable(WEIGHTS)

    @tf.function
    def step():
        own = STRATEGY.run(gradient, (weights, X[rank::2], Y[rank::2]))
        weights.assign_sub(0.5 * STRATEGY.reduce("SUM", own, axis=None))

    step()
    return weights.numpy()


@tf_test_utils.compile_modules(trainer=Trainer)
class MultiWorkerTest(tf_test_utils.SavedModelTestCase):
    def test_two_workers_match_one_process(self):
        if STRATEGY is None:
            self.skipTest("It needs a cluster. Run: lockstep test --run_distributed_tests")
        self.assertEqual(STRATEGY.num_replicas_in_sync, 2)
        distributed = step_on_the_cluster()
        self.assertNotAllClose(distributed, WEIGHTS)
        for weights in self.modules.trainer.all.step(X, Y).assert_all_close():
            self.assertAllClose(distributed, weights)


if __name__ == "__main__":
    tf.test.main()
