"""A network whose batch size is open."""

import itertools

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class Mlp(tf.Module):
    def __init__(self):
        sizes = [784, 64, 32, 10]
        self.weights = [
            tf.Variable(tf.random.normal([rows, columns], stddev=rows**-0.5))
            for rows, columns in itertools.pairwise(sizes)
        ]
        self.biases = [tf.Variable(tf.random.normal([size], stddev=0.1)) for size in sizes[1:]]

    @tf.function(input_signature=[tf.TensorSpec([None, 784])])
    def predict(self, x):
        for weights, bias in zip(self.weights, self.biases, strict=True):
            logits = tf.matmul(x, weights) + bias
            x = tf.nn.relu(logits)
        return {"logits": logits, "probabilities": tf.nn.softmax(logits)}


@tf_test_utils.compile_modules(mlp=Mlp)
class DynamicMlpTest(tf_test_utils.SavedModelTestCase):
    def test_batch_sizes(self):
        for batch in (1, 5):
            x = np.random.standard_normal([batch, 784]).astype(np.float32)
            results = self.modules.mlp.all.predict(x).assert_all_close()
            self.assertEqual(results.tf["logits"].shape, (batch, 10))


if __name__ == "__main__":
    tf.test.main()
