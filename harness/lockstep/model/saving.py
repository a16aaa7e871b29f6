"""Writes a graph as a SavedModel."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python.saved_model import function_deserialization

from lockstep.arrays import Array
from lockstep.model.graph import MAIN, Graph, Slot
from lockstep.model.lowering import LoweringError
from lockstep.model.runtime import CPU, error_text, keep_off_gpus

SIGNATURE = "serving_default"

# Loading a SavedModel renames its functions, which would cut ops off from their source lines.
_GRAPH_FILE = "assets.extra/lockstep_functions.pb"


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


def save_complete(graph: Graph, values: Sequence[Array | None], folder: Path) -> None:
    """Saves the function as users would load it, and beside it the graph with its own op names."""
    arguments = [index for index, slot in enumerate(graph.slots) if slot.kind == "argument"]
    try:
        save(graph, values, arguments, graph.written, folder)
    except LoweringError as error:
        # The failure that is being recorded may be exactly this one.
        folder.mkdir(exist_ok=True)
        (folder / "not_saved.txt").write_text(f"{error}\n", "utf-8")
    (folder / _GRAPH_FILE).parent.mkdir()
    (folder / _GRAPH_FILE).write_bytes(graph.library().SerializeToString())


def load_complete(folder: Path, slots: Sequence[Slot]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `functions` and `resources` of a graph that `save_complete` wrote."""
    keep_off_gpus()
    library = function_pb2.FunctionDefLibrary.FromString((folder / _GRAPH_FILE).read_bytes())
    names = [slot.name for slot in slots if slot.kind == "resource"]
    owners = tf.saved_model.load(str(folder)).resources if names else ()
    functions = {function.signature.name: function for function in library.function}
    return functions, dict(zip(names, owners, strict=True))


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
