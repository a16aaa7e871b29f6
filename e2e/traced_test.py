"""IREE's current test API: traces, and functions that carry their own test."""

import tensorflow as tf

from lockstep import tf_test_utils, tf_utils


class Arithmetic(tf_test_utils.TestModule):
    def __init__(self):
        self.total = tf.Variable(tf.zeros([4]))

    @tf.function(input_signature=[tf.TensorSpec([4])])
    def accumulate(self, x):
        return self.total.assign_add(tf.tanh(x))

    @tf_test_utils.tf_function_unit_test(
        input_signature=[tf.TensorSpec([None, 3])], static_signature=[tf.TensorSpec([5, 3])]
    )
    def softmax(self, x):
        return tf.nn.softmax(x)

    @tf_test_utils.tf_function_unit_test(
        input_signature=[tf.TensorSpec([2, 3], tf.int32)], input_generator=tf_utils.ndarange
    )
    def transpose(self, x):
        return tf.transpose(x)


class TracedTest(tf_test_utils.TracedModuleTestCase):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self._modules = tf_test_utils.compile_tf_module(Arithmetic)

    def test_feeding_on_results(self):
        def trace(module):
            x = tf_utils.uniform([4])
            for _ in range(5):
                x = module.accumulate(x)

        self.compare_backends(trace, self._modules)


TracedTest.generate_unit_tests(Arithmetic)

if __name__ == "__main__":
    tf.test.main()
