"""Speech to text: the encoder, and the decoder on the words so far."""

import numpy as np
import pretrained
import tensorflow as tf

from lockstep import tf_test_utils


def setUpModule():
    pretrained.download(pretrained.WHISPER)


@tf_test_utils.compile_modules(model=lambda: pretrained.whisper("float32"))
class Float32Test(tf_test_utils.SavedModelTestCase):
    def test_encoder(self):
        self.modules.model.all.encode(pretrained.speech()).assert_all_close()

    def test_decoder(self):
        states = self.modules.model.tf.encode(pretrained.speech())
        tokenizer = pretrained.tokenizer(pretrained.WHISPER)
        start = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|> He was not"
        so_far = np.int32([tokenizer.encode(start, add_special_tokens=False)])
        logits = self.modules.model.all.decode(states, so_far).assert_all_close().tf
        self.assertEqual(tokenizer.decode(logits[0, -3:].argmax(-1)), " was not an")


@tf_test_utils.expect_failure(["tflite"], "compile", "TFLite has no float16 kernels")
@tf_test_utils.compile_modules(model=lambda: pretrained.whisper("mixed_float16"))
class Float16Test(Float32Test):
    pass


if __name__ == "__main__":
    tf.test.main()
