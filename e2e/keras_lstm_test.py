"""Keras LSTMs, with and without state between calls."""

import numpy as np
import tensorflow as tf

from lockstep import tf_test_utils


class Lstm(tf.Module):
    def __init__(self, stateful=False):
        self.layer = tf.keras.layers.LSTM(16, return_sequences=True, stateful=stateful)

    @tf.function
    def predict(self, x):
        return self.layer(x)


@tf_test_utils.compile_modules(lstm=Lstm, stream=lambda: Lstm(stateful=True))
class KerasLstmTest(tf_test_utils.SavedModelTestCase):
    def test_sequence(self):
        x = np.random.standard_normal([2, 7, 8]).astype(np.float32)
        self.modules.lstm.all.predict(x).assert_all_close()

    def test_state_between_calls(self):
        x = np.random.standard_normal([2, 3, 8]).astype(np.float32)
        first, second = (self.modules.stream.all.predict(x).assert_all_close() for _ in range(2))
        self.assertNotAllClose(first.tf, second.tf)


if __name__ == "__main__":
    tf.test.main()
