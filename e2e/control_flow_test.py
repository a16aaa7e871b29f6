"""Loops and branches that depend on the data."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class ControlFlow(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([], tf.int32)])
    def collatz_steps(self, n):
        steps = 0
        while n > 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            steps += 1
        return steps

    @tf.function(input_signature=[tf.TensorSpec([], tf.int32), tf.TensorSpec([3])])
    def switch(self, index, x):
        return tf.switch_case(index, [lambda: x + 1, lambda: x * x, lambda: -x])

    @tf.function(input_signature=[tf.TensorSpec([6, 2])])
    def moving_average(self, x):
        return tf.scan(lambda average, row: 0.9 * average + 0.1 * row, x)


@tf_test_utils.compile_modules(flow=ControlFlow)
class ControlFlowTest(tf_test_utils.SavedModelTestCase):
    def test_while_and_if(self):
        self.assertEqual(self.modules.flow.all.collatz_steps(27).assert_all_equal().tf, 111)

    @tf_test_utils.expect_failure(["tflite", "tflite_arm64"], "compile", "TFLite has no Case")
    def test_switch(self):
        for index in (0, 1, 2, 7):
            self.modules.flow.all.switch(index, [1.0, -2.0, 3.0]).assert_all_equal()

    def test_scan(self):
        self.modules.flow.all.moving_average(np.random.rand(6, 2)).assert_all_close()


if __name__ == "__main__":
    tf.test.main()
