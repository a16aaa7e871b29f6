"""Functions that every backend approximates in its own way. None needs a tolerance."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class Math(tf.Module):
    @tf.function
    def apply(self, names, x):
        return {name: getattr(tf.math, name)(x) for name in names}


def tflite_lacks(op):
    return tf_test_utils.expect_failure(
        ["tflite", "tflite_arm64"], "compile", f"TFLite has no {op}"
    )


@tf_test_utils.compile_modules(math=Math)
class MathTest(tf_test_utils.SavedModelTestCase):
    def check(self, names, low, high):
        x = np.random.uniform(low, high, 300).astype(np.float32)
        self.modules.math.all.apply(names, x).assert_all_close()

    def test_trigonometry(self):
        self.check(("sin", "cos"), -10, 10)

    @tf_test_utils.expect_failure(["iree_interpreter"], stage="compile", reason="VMVX has no tan")
    @tflite_lacks("tan")
    def test_tan(self):
        self.check(("tan",), -1.4, 1.4)

    @tflite_lacks("acos")
    def test_inverse_trigonometry(self):
        self.check(("asin", "acos", "atan"), -0.99, 0.99)

    @tflite_lacks("erf")
    def test_activations(self):
        self.check(("tanh", "sigmoid", "softplus", "erf"), -6, 6)

    def test_lgamma(self):
        self.check(("lgamma",), 0.1, 9)


if __name__ == "__main__":
    tf.test.main()
