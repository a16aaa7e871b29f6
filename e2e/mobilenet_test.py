"""Keras MobileNetV2, with random weights."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils

SIZE = 32


class MobileNet(tf.Module):
    def __init__(self):
        self.model = tf.keras.applications.MobileNetV2(
            (SIZE, SIZE, 3), alpha=0.35, weights=None, classes=10, classifier_activation=None
        )
        # Fresh batch statistics shrink the outputs to 1e-11. Those of one real batch keep every
        # layer's values of order 1.
        for layer in self.model.layers:
            if isinstance(layer, tf.keras.layers.BatchNormalization):
                layer.momentum = 0.0
        self.model(np.random.uniform(-1, 1, [32, SIZE, SIZE, 3]), training=True)

    @tf.function(input_signature=[tf.TensorSpec([1, SIZE, SIZE, 3])])
    def predict(self, image):
        return self.model(image, training=False)


@tf_test_utils.compile_modules(net=MobileNet)
class MobileNetTest(tf_test_utils.SavedModelTestCase):
    def test_predict(self):
        image = np.random.uniform(-1, 1, [1, SIZE, SIZE, 3]).astype(np.float32)
        logits = self.modules.net.all.predict(image).assert_all_close().tf
        self.assertBetween(np.abs(logits).max(), 0.1, 10)


if __name__ == "__main__":
    tf.test.main()
