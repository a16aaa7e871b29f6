"""A first test."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class Dense(tf.Module):
    def __init__(self):
        self.weights = tf.Variable(tf.random.normal([16, 4]))

    @tf.function(input_signature=[tf.TensorSpec([None, 16])])
    def predict(self, x):
        return tf.nn.softmax(x @ self.weights)


@tf_test_utils.compile_modules(dense=Dense)
class DenseTest(tf_test_utils.SavedModelTestCase):
    def test_predict(self):
        self.modules.dense.all.predict(np.random.rand(8, 16)).assert_all_close()


if __name__ == "__main__":
    tf.test.main()
