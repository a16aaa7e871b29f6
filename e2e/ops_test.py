"""The op corpus: a quick sample, or all of it with --full_tests. See docs/contributing/ops.md."""

import tensorflow as tf

from lockstep import tf_test_utils


class OpsTest(tf_test_utils.OpCorpusTestCase):
    pass


if __name__ == "__main__":
    tf.test.main()
