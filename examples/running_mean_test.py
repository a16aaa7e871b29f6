"""A stateful module. Its variables are compared after every call, along with its outputs."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class RunningMean(tf.Module):
    def __init__(self):
        self.total = tf.Variable(tf.zeros([3]))
        self.count = tf.Variable(0.0)

    @tf.function(input_signature=[tf.TensorSpec([3])])
    def update(self, x):
        return self.total.assign_add(x) / self.count.assign_add(1.0)


@tf_test_utils.compile_modules(mean=RunningMean)
class RunningMeanTest(tf_test_utils.SavedModelTestCase):
    def test_three_updates(self):
        for x in np.arange(9).reshape(3, 3):
            results = self.modules.mean.all.update(x).print().assert_all_close()
        self.assertAllClose(results.tf, [3, 4, 5])


if __name__ == "__main__":
    tf.test.main()
