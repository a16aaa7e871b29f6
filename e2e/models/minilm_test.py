"""Sentence embeddings."""

import pretrained
import tensorflow as tf

from lockstep import tf_test_utils


def setUpModule():
    pretrained.download(pretrained.MINILM)


@tf_test_utils.compile_modules(model=lambda: pretrained.minilm("float32"))
class Float32Test(tf_test_utils.SavedModelTestCase):
    def test_embed(self):
        texts = "A cat sits on the mat.", "A kitten rests on a rug.", "Interest rates rose again."
        inputs = pretrained.tokens(pretrained.MINILM, *texts)
        cat, kitten, rates = self.modules.model.all.embed(*inputs).assert_all_close().tf
        self.assertGreater(cat @ kitten, cat @ rates + 0.3)


@tf_test_utils.expect_failure(["tflite"], "compile", "TFLite has no float16 kernels")
@tf_test_utils.compile_modules(model=lambda: pretrained.minilm("mixed_float16"))
class Float16Test(Float32Test):
    pass


if __name__ == "__main__":
    tf.test.main()
