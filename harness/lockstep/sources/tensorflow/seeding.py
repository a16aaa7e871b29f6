"""Seeds every generator that a model may draw its weights from."""

import contextlib
import sys
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.eager import context

from lockstep.ir.models import seeded_python


def seed_all(seed: int) -> None:
    tf.random.set_seed(seed)
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(seed)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """As `seeded_python`, for TensorFlow and Keras too."""
    eager = context.context()
    saved = eager._seed, getattr(eager, "_rng", None)
    with seeded_python(seed):
        seed_all(seed)
        try:
            yield
        finally:
            eager._seed, eager._rng = saved
