"""Translation: the encoder, and the decoder on the words so far."""

import numpy as np
import pretrained
import tensorflow as tf

from lockstep import tf_test_utils


def setUpModule():
    pretrained.download(pretrained.T5)


@tf_test_utils.compile_modules(model=lambda: pretrained.t5("float32"))
class Float32Test(tf_test_utils.SavedModelTestCase):
    def test_translate(self):
        source = pretrained.tokens(
            pretrained.T5, "translate English to German: The house is small."
        )
        target, _ = pretrained.tokens(pretrained.T5, "Das Haus ist klein.")
        so_far = np.pad(target[:, :-1], [[0, 0], [1, 0]])
        logits = self.modules.model.all.logits(*source, so_far).assert_all_close().tf
        self.assertAllEqual(logits.argmax(-1), target)


@tf_test_utils.expect_failure(["tflite"], "compile", "TFLite has no bfloat16 kernels")
@tf_test_utils.compile_modules(model=lambda: pretrained.t5("mixed_bfloat16"))
class Bfloat16Test(Float32Test):
    pass


if __name__ == "__main__":
    tf.test.main()
