"""Saves a small text classifier, and an int8 file of it that is bad. See docs/guides/quantised.md.

Its weights are random, so it classifies nothing. It has a real model's trouble: the mask adds
-10000 to some attention scores, and in int8 that leaves no precision for the others.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf

WORDS, LENGTH, WIDTH = 500, 16, 64


class Classifier(tf.Module):
    def __init__(self):
        random = np.random.default_rng(0)

        def weights(name, rows, columns):
            values = random.standard_normal([rows, columns], np.float32)
            return tf.Variable(values / (1 if name == "table" else rows**0.5), name=name)

        self.table = weights("table", WORDS, WIDTH)
        self.query, self.key, self.value = (weights(n, WIDTH, WIDTH) for n in ("q", "k", "v"))
        self.head = weights("head", WIDTH, 10)

    @tf.function(input_signature=[tf.TensorSpec([1, LENGTH], tf.int32)])
    def classify(self, ids):
        x = tf.gather(self.table, ids[0])
        with tf.name_scope("attention"):
            scores = tf.matmul(x @ self.query, x @ self.key, transpose_b=True, name="scores")
            padding = tf.cast(ids == 0, tf.float32)
            masked = tf.add(scores / 4, padding * -10000, name="masked")
            x = tf.nn.softmax(masked) @ (x @ self.value)
        return tf.matmul(x, self.head, name="head")


def samples():
    """Sentences of word ids, padded with zeros."""
    random = np.random.default_rng(1)
    for _ in range(200):
        ids = random.integers(1, WORDS, [1, LENGTH], np.int32)
        ids[0, random.integers(8, LENGTH) :] = 0
        yield [ids]


if __name__ == "__main__":
    model = Classifier()
    tf.saved_model.save(model, "classifier", model.classify)
    converter = tf.lite.TFLiteConverter.from_saved_model("classifier")
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = samples
    Path("bad.tflite").write_bytes(converter.convert())
