"""Writes a graph as a SavedModel."""

import contextlib
import logging
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python.saved_model import function_deserialization

from lockstep.arrays import LARGE_WEIGHTS_BYTES, Array
from lockstep.ir.program import ExportError, Slot
from lockstep.sources.tensorflow.functions import IMPLEMENTS, MAIN
from lockstep.sources.tensorflow.graph import Graph
from lockstep.sources.tensorflow.runtime import (
    cpu,
    error_text,
    export_error,
    keep_off_gpus,
    to_tensor,
)

SIGNATURE = "serving_default"

_OPTIONS = tf.saved_model.SaveOptions(experimental_custom_gradients=False)

# Loading a SavedModel renames its functions, which would cut ops off from their source lines.
_GRAPH_FILE = "assets.extra/lockstep_functions.pb"


def save(
    graph: Graph,
    values: Sequence[Array | None],
    fed: Sequence[int],
    updates: Sequence[str],
    folder: Path,
    left_out: Collection[int] = (),
) -> None:
    """Saves one function, whose inputs `input_0`, ... are the `fed` slots.

    The other slots are saved with their `values`. Its outputs `output_0`, ... are the graph's,
    then the new values of the variables named in `updates`. The fed variables in `left_out` are
    saved empty.
    """
    with _saving():
        module, body = _build(graph, values, fed, left_out)

        def call(*inputs: Any) -> dict[str, Any]:
            outputs = body(dict(zip(fed, inputs, strict=True)))
            outputs += [module.held[name].read_value() for name in updates]
            return {f"output_{index}": output for index, output in enumerate(outputs)}

        signature = [
            tf.TensorSpec(
                np.asarray(values[index]).shape, graph.slots[index].spec.dtype, f"input_{n}"
            )
            for n, index in enumerate(fed)
        ]
        module.call = tf.function(call, input_signature=signature, autograph=False)
        tf.saved_model.save(module, str(folder), {SIGNATURE: module.call}, _OPTIONS)


def save_stateful(
    graph: Graph, values: Sequence[Array | None], fed: Sequence[int], folder: Path
) -> list[str]:
    """Saves the functions of `lowering.import_dynamic`, and returns their names."""
    arguments = [index for index, slot in enumerate(graph.slots) if slot.kind == "argument"]
    # These are set before the first call, and zeros take no room in MLIR.
    values = [np.zeros_like(v) if i in fed else v for i, v in enumerate(values)]
    with _saving():
        module, body = _build(graph, values, held=fed)

        def main(*inputs: Any) -> Any:
            return body(dict(zip(arguments, inputs, strict=True)))

        def set_state(*inputs: Any) -> None:
            for index, value in zip(fed, inputs, strict=True):
                module.held[graph.slots[index].name].assign(value)

        def get_state() -> Any:
            return [module.held[name].read_value() for name in graph.written]

        wanted: list[tuple[Any, Sequence[int]]] = [(main, arguments)]
        wanted += [(set_state, fed)] * bool(fed) + [(get_state, ())] * bool(graph.written)
        for function, slots in wanted:
            specs = [
                tf.TensorSpec(graph.slots[i].spec.shape, graph.slots[i].spec.dtype) for i in slots
            ]
            setattr(
                module,
                function.__name__,
                tf.function(function, input_signature=specs, autograph=False),
            )
        tf.saved_model.save(module, str(folder), {}, _OPTIONS)
    return [function.__name__ for function, _ in wanted]


def _large_weights(graph: Graph, values: Sequence[Array | None]) -> list[int]:
    """The slots of all weights but the scalars, if together they are large."""
    pairs = enumerate(zip(graph.slots, values, strict=True))
    sizes = {
        i: v.nbytes for i, (s, v) in pairs if s.kind != "argument" and v is not None and v.size > 1
    }
    return list(sizes) if sum(sizes.values()) >= LARGE_WEIGHTS_BYTES else []


def save_complete(graph: Graph, values: Sequence[Array | None], folder: Path) -> list[str]:
    """Saves the function as users would load it, and beside it the graph with its own op names.

    Large weights are not saved. Returns their names: the function takes them after its arguments.
    """
    large = _large_weights(graph, values)
    arguments = [index for index, slot in enumerate(graph.slots) if slot.kind == "argument"]
    try:
        save(graph, values, arguments + large, graph.written, folder, large)
    except ExportError as error:
        # The failure that is being recorded may be exactly this one.
        folder.mkdir(exist_ok=True)
        (folder / "not_saved.txt").write_text(f"{error}\n", "utf-8")
    (folder / _GRAPH_FILE).parent.mkdir()
    (folder / _GRAPH_FILE).write_bytes(graph.library().SerializeToString())
    return [graph.slots[index].name for index in large]


def load_complete(folder: Path, slots: Sequence[Slot]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `functions` and `resources` of a graph that `save_complete` wrote."""
    keep_off_gpus()
    library = function_pb2.FunctionDefLibrary.FromString((folder / _GRAPH_FILE).read_bytes())
    names = [slot.name for slot in slots if slot.kind == "resource"]
    owners = tf.saved_model.load(str(folder)).resources if names else ()
    functions = {function.signature.name: function for function in library.function}
    return functions, dict(zip(names, owners, strict=True))


def _build(
    graph: Graph,
    values: Sequence[Array | None],
    fed: Collection[int] = (),
    left_out: Collection[int] = (),
    held: Collection[int] = (),
) -> tuple[Any, Callable[[Mapping[int, Any]], list[Any]]]:
    """A module that holds the variables, and a function that calls the graph inside a trace.

    That function takes tensors for some of the slots. The others keep their `values`.
    Constants that are large, or in `held`, become variables too, as a graph must stay below 2 GB.
    """
    library = graph.library()
    for function in (function for function in library.function if IMPLEMENTS in function.attr):
        unique = function.attr[IMPLEMENTS].s + f"_{uuid.uuid4()}".encode()
        function.attr["api_implements"].s = unique
        del function.attr[IMPLEMENTS]
    main = function_deserialization.load_function_def_library(library)[MAIN]
    held = {*held, *(index for index in _large_weights(graph, values) if index not in fed)}
    module = tf.Module()
    module.resources = list(graph.resources.values())
    module.held = {
        slot.name: tf.Variable(to_tensor(value.reshape(-1)[:0]), False, shape=tf.TensorShape(None))
        if index in left_out
        else tf.Variable(to_tensor(value), trainable=False)
        for index, (slot, value) in enumerate(zip(graph.slots, values, strict=True))
        if value is not None and (slot.kind == "variable" or index in held)
    }

    def body(given: Mapping[int, Any]) -> list[Any]:
        operands = []
        for index, slot in enumerate(graph.slots):
            if slot.kind == "resource":
                operands.append(graph.resources[slot.name].resource_handle)
            elif slot.kind == "variable":
                if index in given:
                    module.held[slot.name].assign(given[index])
                operands.append(module.held[slot.name].handle)
            elif index in held:
                operands.append(module.held[slot.name].read_value())
            else:
                operands.append(given[index] if index in given else tf.constant(values[index]))
        main.add_to_graph()
        types = [argument.type for argument in graph.functions[MAIN].signature.output_arg]
        results = tf.raw_ops.StatefulPartitionedCall(args=operands, Tout=types, f=main)
        return list(results) if types else []

    return module, body


@contextlib.contextmanager
def _saving() -> Iterator[None]:
    """Keeps to the CPU, silences the chatter that saving logs, and turns errors into
    `ExportError`s."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with tf.device(cpu()):
            yield
    except (ValueError, TypeError, AssertionError, tf.errors.OpError) as error:
        raise export_error(f"TensorFlow cannot save it: {error_text(error)}", str(error)) from None
    finally:
        logging.disable(before)
