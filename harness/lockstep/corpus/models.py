"""Turns an op of the corpus into a model."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from lockstep.corpus.ops import Op
from lockstep.model.tracing import Model

FUNCTION = "call"


def _grad(function: Callable[..., Any], *inputs: Any) -> list[Any]:
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        loss = tf.reduce_sum(tf.square(function(*inputs)))
    return [tf.convert_to_tensor(gradient) for gradient in tape.gradient(loss, inputs)]


@functools.lru_cache(maxsize=4)
def model_of(op: Op) -> Model:
    def build() -> Any:
        # The text is this package's own, from ops.toml.
        code = compile(f"lambda {', '.join(op.inputs)}: {op.call}", f"<{op.name}>", "eval")
        module = tf.Module()
        function = eval(code, {"tf": tf, "grad": _grad})
        setattr(module, FUNCTION, tf.function(function, autograph=False))
        return module

    return Model.build(op.name, build, ())
