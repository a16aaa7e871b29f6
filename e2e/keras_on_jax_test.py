"""A Keras 3 model on Keras's JAX backend.

A process has one Keras backend. `lockstep test` gives this file a process of its own.
"""

import os
import unittest

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


def classifier():
    layers = [
        keras.layers.Conv2D(8, 3, activation="relu"),
        keras.layers.BatchNormalization(),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
        keras.layers.Dense(10, activation="softmax"),
    ]
    return keras.Sequential([keras.Input([12, 12, 3]), *layers])


@unittest.skipIf(keras.backend.backend() != "jax", "another file imported Keras first")
@tf_test_utils.compile_modules(classifier=classifier)
class KerasOnJaxTest(tf_test_utils.SavedModelTestCase):
    def test_batches_of_two_sizes(self):
        for size in (1, 4):
            images = np.random.uniform(0, 1, [size, 12, 12, 3]).astype(np.float32)
            self.modules.classifier.all.predict(images).assert_all_close()


if __name__ == "__main__":
    tf.test.main()
