"""Batch normalisation: the plain op, and a Keras layer that updates its statistics."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class BatchNorm(tf.Module):
    def __init__(self):
        self.layer = tf.keras.layers.BatchNormalization(momentum=0.5)

    @tf.function(input_signature=[tf.TensorSpec([4, 16])] + [tf.TensorSpec([16])] * 4)
    def inference(self, x, mean, variance, offset, scale):
        return tf.nn.batch_normalization(x, mean, variance, offset, scale, 1e-4)

    @tf.function
    def keras_layer(self, x, training):
        return self.layer(x, training=training)


@tf_test_utils.compile_modules(norm=BatchNorm)
class BatchNormTest(tf_test_utils.SavedModelTestCase):
    def test_inference(self):
        statistics = np.random.uniform(0.5, 2, [4, 16])
        self.modules.norm.all.inference(np.random.randn(4, 16), *statistics).assert_all_close()

    def test_training_then_inference(self):
        for training in (True, True, False):
            x = np.random.normal(3, 2, [8, 5]).astype(np.float32)
            self.modules.norm.all.keras_layer(x, training=training).assert_all_close()


if __name__ == "__main__":
    tf.test.main()
