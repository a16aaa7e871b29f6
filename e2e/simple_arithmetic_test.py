"""The smallest useful test, in each of the ways that a backend can be called."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class SimpleArithmetic(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([4]), tf.TensorSpec([4])])
    def simple_mul(self, a, b):
        return a * b

    @tf.function(input_signature=[tf.TensorSpec([128, 3072]), tf.TensorSpec([3072, 256])])
    def simple_matmul(self, a, b):
        return tf.matmul(a, b)


A = np.array([1.0, 2.0, 3.0, 4.0], np.float32)
B = np.array([400.0, 5.0, 6.0, 7.0], np.float32)


@tf_test_utils.compile_modules(arithmetic=SimpleArithmetic)
class SimpleArithmeticTest(tf_test_utils.SavedModelTestCase):
    def test_all_backends(self):
        results = self.modules.arithmetic.all.simple_mul(A, B).print().assert_all_close()
        self.assertAllEqual(results.tf, [400.0, 10.0, 18.0, 28.0])

    def test_one_backend_at_a_time(self):
        expected = self.modules.arithmetic.tf.simple_mul(A, B)
        self.assertAllEqual(self.modules.arithmetic.iree_interpreter.simple_mul(A, B), expected)

    def test_backends_by_regex(self):
        self.modules.arithmetic.multi("iree").simple_mul(A, B).assert_all_equal()

    def test_long_matmul(self):
        a = np.random.standard_normal([128, 3072]).astype(np.float32)
        b = np.random.standard_normal([3072, 256]).astype(np.float32)
        self.modules.arithmetic.all.simple_matmul(a, b).assert_all_close()


if __name__ == "__main__":
    tf.test.main()
