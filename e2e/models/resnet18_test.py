"""Classifying photographs."""

import pretrained
import tensorflow as tf

from lockstep import tf_test_utils

EGYPTIAN_CAT, ESPRESSO = 285, 967


def setUpModule():
    pretrained.download(pretrained.RESNET)


@tf_test_utils.compile_modules(model=lambda: pretrained.resnet("float32"))
class Float32Test(tf_test_utils.SavedModelTestCase):
    def test_classify(self):
        logits = self.modules.model.all.classify(pretrained.photos()).assert_all_close().tf
        self.assertAllEqual(logits.argmax(1), [EGYPTIAN_CAT, ESPRESSO])


@tf_test_utils.expect_failure(["tflite"], "compile", "TFLite has no float16 kernels")
@tf_test_utils.compile_modules(model=lambda: pretrained.resnet("mixed_float16"))
class Float16Test(Float32Test):
    pass


if __name__ == "__main__":
    tf.test.main()
