"""Arguments that XLA needs as compile-time constants."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class Constants(tf.Module):
    @tf.function(
        input_signature=[tf.TensorSpec([]), tf.TensorSpec([]), tf.TensorSpec([], tf.int32)]
    )
    def linspace(self, start, stop, count):
        return tf.linspace(start, stop, count)

    @tf.function(input_signature=[tf.TensorSpec([2, 3]), tf.TensorSpec([], tf.int32)])
    def total(self, x, axis):
        return tf.reduce_sum(x, axis)


@tf_test_utils.compile_modules(constants=Constants)
class LinspaceTest(tf_test_utils.SavedModelTestCase):
    def test_count(self):
        for count in (3, 8):
            results = self.modules.constants.all.linspace(10.0, 12.0, count).assert_all_close()
            self.assertLen(results.tf, count)

    def test_axis(self):
        for axis in (0, 1):
            self.modules.constants.all.total(np.random.rand(2, 3), axis).assert_all_close()


if __name__ == "__main__":
    tf.test.main()
