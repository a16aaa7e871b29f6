"""Opens a frozen graph, and guesses its inputs and outputs where the user names none."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import message, text_format
from tensorflow.python.framework import op_def_registry

from lockstep.errors import UsageError, unknown
from lockstep.model_source import Source, stamp_of
from lockstep.sources.tensorflow import session_graphs
from lockstep.sources.tensorflow.functions import NodeDef
from lockstep.sources.tensorflow.ops import TfOp
from lockstep.sources.tensorflow.session_graphs import GraphDef, full_name, node_of
from lockstep.textfile import read_text

MAX_BYTES = (2 << 30) - 1
"""No protocol buffer can be larger."""

_NO_RESULT = frozenset(
    """Assert Const HashTable HashTableV2 MergeV2Checkpoints NoOp Placeholder PlaceholderWithDefault
    PrintV2 RestoreV2 SaveV2 Switch""".split()
)


def read_frozen_graph(
    path: Path, input_names: Sequence[str], output_names: Sequence[str]
) -> tuple[Any, Source]:
    """The graph's function. Its tensors go by their names, without a `:0`."""
    graph = _parse(path)
    nodes = {node.name: node for node in graph.node}
    for flag, names in (("--input_names", input_names), ("--output_names", output_names)):
        for name in (node_of(name) for name in names if node_of(name) not in nodes):
            raise UsageError(f"{flag}: {unknown('node', name, nodes)}")
    placeholders = [node.name for node in graph.node if node.op == "Placeholder"]
    outputs = sorted(
        {n.removesuffix(":0") for n in output_names or _guess_outputs(graph, placeholders)}
    )
    if not outputs:
        raise UsageError(f"Nothing in {path} is computed from a placeholder. Pass --output_names.")
    whole = session_graphs.pruned(graph, [*outputs, *input_names])
    needed = session_graphs.pruned(whole, outputs, input_names).node
    for node in (node for node in needed if node.op in session_graphs.VARIABLES):
        raise UsageError(
            f'{path} is not frozen: it has no value for the variable "{node.name}". '
            "Freeze it with its checkpoint, or check a SavedModel."
        )
    fed = [node.name for node in needed if node.op == "Placeholder"]
    inputs = sorted({name.removesuffix(":0") for name in (*input_names, *fed)})
    specs = _specs(whole, inputs, outputs)
    function = session_graphs.as_function(
        session_graphs.pruned(whole, outputs, inputs),
        {name: (name, specs[name]) for name in inputs},
        {name: name for name in outputs},
        {},
    )
    place = str(path.absolute()), stamp_of(path)
    return function, Source("frozen_graph", *place, tuple(inputs), tuple(outputs))


def _parse(path: Path) -> GraphDef:
    graph = tf.compat.v1.GraphDef()
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is over 2 GiB, which no frozen graph can be. Check a SavedModel.")
    try:
        if path.suffix.lower() == ".pbtxt":
            text_format.Parse(read_text(path, MAX_BYTES), graph)
        else:
            graph.ParseFromString(path.read_bytes())
    except (message.DecodeError, text_format.ParseError):
        graph.Clear()
    if not graph.node or not all(node.op and node.name for node in graph.node):
        raise UsageError(
            f"Cannot load {path}. It is no whole GraphDef. If it was cut short, copy it again. If "
            "it is part of a SavedModel, give that folder, with this file named saved_model.pb."
        )
    return graph


def _guess_outputs(graph: GraphDef, placeholders: Sequence[str]) -> list[str]:
    """The nodes that depend on a placeholder, and whose values nothing uses."""
    users: dict[str, list[Any]] = {}
    for node in graph.node:
        for name in (n for n in node.input if n[0] != "^" and "Summary" not in node.op):
            users.setdefault(node_of(name), []).append(node)
    reached, pending = {}, list(placeholders)
    while pending:
        for node in users.get(pending.pop(), ()):
            if node.name not in reached:
                reached[node.name] = node
                pending.append(node.name)
    ends = (node for name, node in reached.items() if name not in users)
    # An untaken side of a cond, and a loop's spare results, end in these two.
    spare = ("/switch_t", "/switch_f")
    return [
        f"{node.name}:{index}"
        for node in ends
        if node.op not in _NO_RESULT | {"Exit"}
        if not node.name.endswith(spare) and not node.name.startswith("save/")
        for index in range(_result_count(node))
    ]


def _result_count(node: NodeDef) -> int:
    """A batch norm's other results are scratch space."""
    if node.op.startswith(("FusedBatchNorm", "Merge")) or not op_def_registry.get(node.op):
        return 1
    return len(TfOp("", node).output_types)


def _specs(graph: GraphDef, inputs: Sequence[str], outputs: Sequence[str]) -> dict[str, Any]:
    """The inputs' types, as TensorFlow infers them."""
    with tf.Graph().as_default() as imported:
        tf.import_graph_def(graph, name="")
    specs = {}
    for name in (*inputs, *outputs):
        try:
            tensor = imported.get_tensor_by_name(full_name(name))
        except (KeyError, ValueError):
            raise UsageError(f'The node "{node_of(name)}" has no output {name}.') from None
        specs[name] = tf.TensorSpec(tensor.shape, tensor.dtype)
    return specs
