"""Runs StableHLO on TensorFlow's own XLA, for a second opinion on an exported program."""

from collections.abc import Sequence

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from lockstep.arrays import Array, Spec
from lockstep.model.runtime import cpu, to_array, to_tensor

_CALLING_CONVENTION = 9


def run_stablehlo(
    text: str, inputs: Sequence[Array], outputs: Sequence[Spec]
) -> list[Array] | None:
    """`None` if XLA cannot run it."""

    def call(*args: object) -> object:
        return xla.call_module(
            args,
            version=_CALLING_CONVENTION,
            module=text,
            Tout=[tf.as_dtype(spec.dtype) for spec in outputs],
            Sout=[spec.shape for spec in outputs],
            platforms=["CPU"],
        )

    try:
        with tf.device(cpu()):
            results = tf.function(call, jit_compile=True, autograph=False)(*map(to_tensor, inputs))
    except (tf.errors.OpError, ValueError, TypeError):
        return None
    return [to_array(result) for result in results]
