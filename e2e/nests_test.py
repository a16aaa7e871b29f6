"""Nests, keywords, defaults, unused arguments and empty tensors."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class Nests(tf.Module):
    @tf.function(input_signature=[{"b": tf.TensorSpec([2]), "a": [tf.TensorSpec([2])] * 2}])
    def nested(self, batch):
        low, high = batch["a"]
        return {"range": high - low, "parts": (batch["b"] * low, None, [high + 1])}

    @tf.function(input_signature=[tf.TensorSpec([2]), tf.TensorSpec([2]), tf.TensorSpec([])])
    def keywords(self, unused, x, scale=2.0):
        return x * scale

    @tf.function(input_signature=[tf.TensorSpec([None, 3]), tf.TensorSpec([3])])
    def maybe_empty(self, rows, bias):
        return rows + bias, tf.reduce_sum(rows, 0) + bias


@tf_test_utils.compile_modules(nests=Nests)
class NestsTest(tf_test_utils.SavedModelTestCase):
    def test_nested(self):
        batch = {"a": [np.float32([1, 2]), np.float32([5, 9])], "b": np.float32([3, 4])}
        for result in self.modules.nests.all.nested(batch).assert_all_equal():
            self.assertAllEqual(result["range"], [4, 7])
            self.assertIsNone(result["parts"][1])

    def test_keywords_and_defaults(self):
        nests, x = self.modules.nests.all, tf.constant([1.0, 2.0])
        self.assertAllEqual(nests.keywords(scale=3, x=x, unused=-x).assert_all_equal().tf, [3, 6])
        self.assertAllEqual(nests.keywords(-x, x).assert_all_equal().tf, [2, 4])

    def test_empty_tensor(self):
        results = self.modules.nests.all.maybe_empty(np.zeros([0, 3]), [1, 2, 3]).assert_all_equal()
        self.assertEqual(results.tf[0].shape, (0, 3))


if __name__ == "__main__":
    tf.test.main()
