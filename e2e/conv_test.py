"""Convolutions and pooling."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class Convolutions(tf.Module):
    @tf.function
    def conv(self, image, kernel, stride, padding):
        return tf.nn.conv2d(image, kernel, stride, padding)

    @tf.function
    def depthwise(self, image, kernel):
        return tf.nn.depthwise_conv2d(image, kernel, [1, 1, 1, 1], "SAME")

    @tf.function
    def pools(self, image):
        return tf.nn.max_pool2d(image, 2, 2, "VALID"), tf.nn.avg_pool2d(image, 3, 1, "VALID")


def normal(*shape):
    return np.random.standard_normal(shape).astype(np.float32)


@tf_test_utils.compile_modules(conv=Convolutions)
class ConvTest(tf_test_utils.SavedModelTestCase):
    def test_same_padding(self):
        self.modules.conv.all.conv(
            normal(2, 9, 9, 3), normal(3, 3, 3, 4), 1, "SAME"
        ).assert_all_close()

    def test_strided(self):
        self.modules.conv.all.conv(
            normal(1, 11, 8, 2), normal(3, 2, 2, 5), 2, "VALID"
        ).assert_all_close()

    def test_depthwise(self):
        self.modules.conv.all.depthwise(normal(1, 8, 8, 4), normal(3, 3, 4, 1)).assert_all_close()

    def test_pooling(self):
        self.modules.conv.all.pools(normal(1, 8, 8, 3)).assert_all_close()


if __name__ == "__main__":
    tf.test.main()
