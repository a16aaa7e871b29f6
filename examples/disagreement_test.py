"""This test fails: IREE's interpreter takes an int8 square to be positive, though it can wrap."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class Energy(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([4], tf.int8)])
    def energy(self, x):
        return tf.abs(x * x)


@tf_test_utils.compile_modules(net=Energy)
class DisagreementTest(tf_test_utils.SavedModelTestCase):
    def test_energy(self):
        self.modules.net.all.energy(np.int8([3, 14, -2, 10])).assert_all_close()


if __name__ == "__main__":
    tf.test.main()
