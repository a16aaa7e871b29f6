"""Variables keep their values from call to call, on each backend, until the test ends."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class Counter(tf.Module):
    def __init__(self):
        self.count = tf.Variable(0.0)

    @tf.function(input_signature=[tf.TensorSpec([])])
    def add(self, step):
        self.count.assign_add(step)

    @tf.function(input_signature=[])
    def get(self):
        return self.count


class Window(tf.Module):
    """Its fill level is a `range` bound, which XLA needs as a constant."""

    def __init__(self):
        self.values = tf.Variable(tf.zeros([4]))
        self.filled = tf.Variable(0)

    @tf.function(input_signature=[tf.TensorSpec([])])
    def push(self, value):
        self.values.assign(self.values + value * tf.one_hot(self.filled, 4))
        self.filled.assign_add(1)
        return tf.gather(self.values, tf.range(self.filled))


@tf_test_utils.compile_modules(counter=Counter, window=Window)
class StatefulTest(tf_test_utils.SavedModelTestCase):
    def test_state_carries_over(self):
        counter = self.modules.counter.all
        for step in (1.0, 2.5, -0.5):
            counter.add(step).assert_all_equal()
        self.assertEqual(counter.get().assert_all_equal().tf, 3.0)

    def test_each_test_starts_afresh(self):
        self.assertEqual(self.modules.counter.all.get().assert_all_equal().tf, 0.0)

    def test_variable_decides_a_shape(self):
        for value in (5.0, 6.0, 7.0):
            results = self.modules.window.all.push(np.float32(value)).assert_all_equal()
        self.assertAllEqual(results.tf, [5.0, 6.0, 7.0])


if __name__ == "__main__":
    tf.test.main()
