"""Seeds every generator that a model may draw its weights from."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from lockstep.ir.models import seeded_python


def set_random_seed(seed: int = 0) -> None:
    """Seeds Python, NumPy, TensorFlow and Keras."""
    random.seed(seed)
    np.random.seed(seed)
    tf.random.set_seed(seed)
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(seed)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """As `seeded_python`, for TensorFlow and Keras too."""
    eager = context.context()
    saved = eager._seed, getattr(eager, "_rng", None)
    with seeded_python(seed):
        set_random_seed(seed)
        try:
            yield
        finally:
            eager._seed, eager._rng = saved
