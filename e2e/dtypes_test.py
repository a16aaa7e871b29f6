"""Each dtype, through arithmetic, a comparison and a reduction, at an odd length."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class Dtypes(tf.Module):
    @tf.function
    def arithmetic(self, a, b):
        return a * b + a, tf.equal(a, b), tf.reduce_sum(a)

    @tf.function
    def logic(self, a, b):
        return a & ~b, tf.reduce_any(a)

    @tf.function
    def tanh(self, x):
        return tf.tanh(x)


no_small_floats = tf_test_utils.expect_failure(
    backends=["iree_interpreter"], stage="compile", reason="VMVX has no 16-bit floats"
)
not_in_tflite = tf_test_utils.expect_failure(
    backends=["tflite", "tflite_arm64"],
    stage="compile",
    reason="TFLite lacks a kernel for this type",
)


@tf_test_utils.compile_modules(dtypes=Dtypes)
class DtypesTest(tf_test_utils.SavedModelTestCase):
    def check(self, dtype, scale=1):
        a = (np.array([1, 2, 3, 4, 5, 6, 7]) * scale).astype(dtype.as_numpy_dtype)
        b = np.array([1, 5, 3, 2, 0, 6, 7]).astype(dtype.as_numpy_dtype)
        results = self.modules.dtypes.all.arithmetic(a, b).assert_all_close()
        self.assertEqual(results.tf[0].dtype, a.dtype)

    def test_bool(self):
        a, b = np.array([[1, 0, 1, 1, 1], [0, 0, 1, 0, 0]], bool)
        self.modules.dtypes.all.logic(a, b).assert_all_equal()

    @not_in_tflite
    def test_int8(self):
        self.check(tf.int8, -1)

    @not_in_tflite
    def test_int16(self):
        self.check(tf.int16, 300)

    def test_int32(self):
        self.check(tf.int32, 70_000)

    def test_int64(self):
        self.check(tf.int64, 2**53 + 1)

    @not_in_tflite
    def test_uint8(self):
        self.check(tf.uint8, 4)

    @no_small_floats
    @not_in_tflite
    def test_float16(self):
        self.check(tf.float16, 0.3)

    @no_small_floats
    @not_in_tflite
    def test_bfloat16(self):
        self.check(tf.bfloat16, 0.3)

    def test_float32(self):
        self.check(tf.float32, 0.3)

    @not_in_tflite
    def test_float64(self):
        self.check(tf.float64, 1 + 1e-11)

    @tf_test_utils.expect_failure(
        backends=["iree_vulkan"], stage="compile", reason="SPIR-V's Tanh stops at 32 bits"
    )
    @not_in_tflite
    def test_float64_tanh(self):
        self.modules.dtypes.all.tanh(np.linspace(-2, 2, 7)).assert_all_close()

    @tf_test_utils.expect_failure(
        backends=["iree_interpreter"], stage="compile", reason="VMVX cannot load complex values"
    )
    @not_in_tflite
    def test_complex64(self):
        self.check(tf.complex64, 0.3 + 0.7j)


if __name__ == "__main__":
    tf.test.main()
