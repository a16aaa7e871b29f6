"""Only the exported functions of a module are traced and compiled."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class Scaler(tf.Module):
    def __init__(self):
        self.factor = tf.Variable(3.0)

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def scale(self, x):
        return self.factor * x

    @tf.function(input_signature=[tf.TensorSpec([], tf.string)])
    def parse(self, text):
        return tf.strings.to_number(text)


@tf_test_utils.compile_modules(scaler=(Scaler, ["scale"]))
class ExportedNamesTest(tf_test_utils.SavedModelTestCase):
    def test_exported(self):
        self.modules.scaler.all.scale(np.array([1, 2], np.float32)).assert_all_equal()

    def test_not_exported(self):
        with self.assertRaisesRegex(AttributeError, "scaler.parse is not exported"):
            self.modules.scaler.all.parse("1.5")


if __name__ == "__main__":
    tf.test.main()
