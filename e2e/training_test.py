"""Training steps: gradients, an optimizer, and weights that change between calls."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class Regression(tf.Module):
    def __init__(self):
        layers = [tf.keras.layers.Dense(16, "tanh"), tf.keras.layers.Dense(1)]
        self.model = tf.keras.Sequential([tf.keras.Input([4]), *layers])
        self.optimizer = tf.keras.optimizers.SGD(0.05, momentum=0.9)

    @tf.function(input_signature=[tf.TensorSpec([8, 4]), tf.TensorSpec([8, 1])])
    def train(self, x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self.model(x) - y))
        weights = self.model.trainable_variables
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return loss

    @tf.function(input_signature=[tf.TensorSpec([8, 4])])
    def predict(self, x):
        return self.model(x)


@tf_test_utils.compile_modules(regression=Regression)
class TrainingTest(tf_test_utils.SavedModelTestCase):
    def test_training_lowers_the_loss(self):
        regression = self.modules.regression.all
        x = np.random.standard_normal([8, 4]).astype(np.float32)
        y = x.sum(axis=1, keepdims=True)
        regression.predict(x).assert_all_close()
        losses = [regression.train(x, y).assert_all_close().tf for _ in range(10)]
        regression.predict(x).assert_all_close()
        self.assertLess(losses[-1], losses[0] / 2)


if __name__ == "__main__":
    tf.test.main()
