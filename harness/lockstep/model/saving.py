"""Writes a graph as a SavedModel."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import function_deserialization

from lockstep.arrays import Array
from lockstep.model.graph import MAIN, Graph
from lockstep.model.lowering import LoweringError
from lockstep.model.runtime import CPU, error_text

SIGNATURE = "serving_default"


def save(
    graph: Graph,
    values: Sequence[Array | None],
    fed: Sequence[int],
    updates: Sequence[str],
    folder: Path,
) -> None:
    """Saves one function, whose inputs `input_0`, ... are the `fed` slots.

    The other slots are saved with their `values`. Its outputs `output_0`, ... are the graph's,
    then the new values of the variables named in `updates`.
    """
    try:
        with tf.device(CPU), _quiet():
            module, function = _build(graph, values, fed, updates)
            options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
            tf.saved_model.save(module, str(folder), {SIGNATURE: function}, options)
    except (ValueError, TypeError, AssertionError, tf.errors.OpError) as error:
        raise LoweringError(f"TensorFlow cannot save it: {error_text(error)}", str(error)) from None


def output_types(graph: Graph) -> dict[str, str]:
    pairs = zip(graph.outputs, graph.main.signature.output_arg, strict=True)
    return {path: tf.as_dtype(argument.type).name for path, argument in pairs}


def _build(
    graph: Graph, values: Sequence[Array | None], fed: Sequence[int], updates: Sequence[str]
) -> tuple[Any, Any]:
    main = function_deserialization.load_function_def_library(graph.library())[MAIN]
    module = tf.Module()
    module.resources = list(graph.resources.values())
    variables = {
        slot.name: tf.Variable(value, trainable=False)
        for slot, value in zip(graph.slots, values, strict=True)
        if slot.kind == "variable"
    }
    module.weights = list(variables.values())

    def call(*inputs: Any) -> dict[str, Any]:
        given = dict(zip(fed, inputs, strict=True))
        operands = []
        for index, slot in enumerate(graph.slots):
            if slot.kind == "resource":
                operands.append(graph.resources[slot.name].resource_handle)
            elif slot.kind == "variable":
                if index in given:
                    variables[slot.name].assign(given[index])
                operands.append(variables[slot.name].handle)
            else:
                operands.append(given[index] if index in given else tf.constant(values[index]))
        main.add_to_graph()
        types = [argument.type for argument in graph.main.signature.output_arg]
        results = tf.raw_ops.StatefulPartitionedCall(args=operands, Tout=types, f=main)
        outputs = [*(results if types else ()), *(variables[n].read_value() for n in updates)]
        return {f"output_{index}": output for index, output in enumerate(outputs)}

    signature = [
        tf.TensorSpec(np.asarray(values[index]).shape, graph.slots[index].spec.dtype, f"input_{n}")
        for n, index in enumerate(fed)
    ]
    module.call = tf.function(call, input_signature=signature, autograph=False)
    return module, module.call.get_concrete_function()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Saving logs a few lines of chatter each time."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
