"""Contractions written as einsum."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class Einsum(tf.Module):
    @tf.function
    def einsum(self, equation, *operands):
        return tf.einsum(equation, *operands)


@tf_test_utils.compile_modules(module=Einsum)
class EinsumTest(tf_test_utils.SavedModelTestCase):
    def check(self, equation, *shapes):
        operands = [np.random.standard_normal(shape).astype(np.float32) for shape in shapes]
        self.modules.module.all.einsum(equation, *operands).assert_all_close()

    def test_attention_scores(self):
        self.check("bqhd,bkhd->bhqk", [2, 5, 3, 8], [2, 6, 3, 8])

    def test_outer_product(self):
        self.check("i,j->ij", [4], [7])

    @tf_test_utils.expect_failure(
        ["tflite", "tflite_arm64"], "compile", "See docs/evidence/bugs.md."
    )
    def test_transposed_sum(self):
        self.check("ijk->kj", [3, 4, 5])


if __name__ == "__main__":
    tf.test.main()
