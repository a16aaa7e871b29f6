"""The cases of docs/evidence/bugs.md that need IREE's O3, set by this folder's lockstep.toml."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils
from lockstep.tf_test_utils import expect_failure

VMVX, CPU, VULKAN = "iree_interpreter", "iree_llvmcpu", "iree_vulkan"
REASON = "See docs/evidence/bugs.md."


def counting(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


class Cases(tf.Module):
    @tf.function
    def product_of_booleans(self, x, y):
        return tf.cast(x, tf.float32) @ y

    @tf.function
    def tiled_pool(self, x):
        return tf.tile(tf.nn.avg_pool2d(x, [1, 2], [1, 3], "SAME"), [1, 2, 1, 1])

    @tf.function
    def choice_and_its_maximum(self, condition, x):
        chosen = tf.where(condition, x, counting(64, 8))
        return chosen, tf.reduce_max(chosen, 0)


@tf_test_utils.compile_modules(cases=Cases)
class OptimiserBugsTest(tf_test_utils.SavedModelTestCase):
    @expect_failure([VMVX, CPU, "iree_llvmcpu_arm64"], "mismatch", REASON)
    @expect_failure([VULKAN], "compile", REASON)
    def test_product_of_booleans(self):
        x, y = np.ones((2, 3), bool), np.ones((3, 2), np.float32)
        self.modules.cases.all.product_of_booleans(x, y).assert_all_close()

    @expect_failure([VULKAN], "mismatch", REASON)
    def test_tiled_pool(self):
        self.modules.cases.all.tiled_pool(counting(1, 9, 9, 3)).assert_all_close()

    @expect_failure([VULKAN], "mismatch", REASON)
    def test_choice_and_its_maximum(self):
        x = np.ones(8, np.float32)
        self.modules.cases.all.choice_and_its_maximum(np.True_, x).assert_all_close()


if __name__ == "__main__":
    tf.test.main()
