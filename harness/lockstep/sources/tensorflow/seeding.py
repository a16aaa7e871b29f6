"""Seeds every generator that a model may draw its weights from."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context


def set_random_seed(seed: int = 0) -> None:
    """Seeds Python, NumPy, TensorFlow and Keras."""
    random.seed(seed)
    np.random.seed(seed)
    tf.random.set_seed(seed)
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(seed)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds a block, then puts the test's own random streams back as they were.

    Models are built and traced on first use. Without this, a test would draw other inputs when it
    runs alone than when it runs after its neighbours.
    """
    eager = context.context()
    saved = random.getstate(), np.random.get_state(), eager._seed, getattr(eager, "_rng", None)
    set_random_seed(seed)
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        eager._seed, eager._rng = saved[2:]
