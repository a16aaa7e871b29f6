"""Reading and writing by index."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class Indexing(tf.Module):
    @tf.function
    def gather(self, table, rows):
        return tf.gather(table, rows)

    @tf.function
    def gather_nd(self, table, cells):
        return tf.gather_nd(table, cells)

    @tf.function
    def scatter_update(self, table, rows, values):
        return tf.tensor_scatter_nd_update(table, rows, values)

    @tf.function
    def scatter_add(self, table, rows, values):
        return tf.tensor_scatter_nd_add(table, rows, values)


TABLE = np.arange(15, dtype=np.float32).reshape(5, 3)
VALUES = np.array([[-1, -2, -3], [10, 20, 30]], np.float32)


@tf_test_utils.compile_modules(indexing=Indexing)
class GatherScatterTest(tf_test_utils.SavedModelTestCase):
    def test_gather(self):
        self.modules.indexing.all.gather(TABLE, np.int32([4, 0, 4])).assert_all_equal()

    def test_gather_nd(self):
        self.modules.indexing.all.gather_nd(TABLE, np.int32([[0, 2], [3, 1]])).assert_all_equal()

    def test_scatter_update(self):
        self.modules.indexing.all.scatter_update(
            TABLE, np.int32([[3], [1]]), VALUES
        ).assert_all_equal()

    def test_scatter_add(self):
        self.modules.indexing.all.scatter_add(
            TABLE, np.int32([[2], [0]]), VALUES
        ).assert_all_equal()


if __name__ == "__main__":
    tf.test.main()
