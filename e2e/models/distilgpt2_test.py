"""A language model's cached step, and greedy generation."""

import pretrained
import tensorflow as tf

from lockstep import tf_test_utils

PROMPT = "God bless the United States of"


def setUpModule():
    pretrained.download(pretrained.GPT2)


@tf_test_utils.compile_modules(model=lambda: pretrained.gpt2("float32"))
class Float32Test(tf_test_utils.SavedModelTestCase):
    def test_cached_step(self):
        ids, _ = pretrained.tokens(pretrained.GPT2, PROMPT)
        cache = self.modules.model.tf.start(ids[:, :-1])["cache"]
        result = self.modules.model.all.step(ids[:, -1:], cache).assert_all_close().tf
        self.assertEqual(
            pretrained.tokenizer(pretrained.GPT2).decode(result["logits"].argmax()), " America"
        )

    def test_greedy_generation(self):
        ids, _ = pretrained.tokens(pretrained.GPT2, PROMPT)
        (chosen,) = self.modules.model.all.generate(ids).assert_all_close().tf
        self.assertStartsWith(pretrained.tokenizer(pretrained.GPT2).decode(chosen), " America")


@tf_test_utils.expect_failure(["tflite"], "compile", "TFLite has no bfloat16 kernels")
@tf_test_utils.compile_modules(model=lambda: pretrained.gpt2("mixed_bfloat16"))
class Bfloat16Test(Float32Test):
    pass


if __name__ == "__main__":
    tf.test.main()
