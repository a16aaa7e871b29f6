"""Opens a SavedModel, and tells the functions that it serves from those that it merely holds."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.saved_model import loader_impl

from lockstep import store
from lockstep.arrays import Array, same_bits
from lockstep.errors import UsageError
from lockstep.model_source import Source, stamp_of
from lockstep.sources.tensorflow import session_graphs
from lockstep.sources.tensorflow.functions import FunctionDef
from lockstep.sources.tensorflow.runtime import to_array, to_tensor


@dataclass
class Opened:
    """A model's concrete functions, by name."""

    owner: Any
    """What holds their variables and tables."""
    functions: dict[str, Any]
    sources: dict[str, Source] = field(default_factory=dict)
    by_name_only: set[str] = field(default_factory=set)
    """Those that are not compared by default: wrappers of others, and Keras's own traces."""
    signatures: dict[str, Any] = field(default_factory=dict)
    _as_loaded: dict[int, Array] = field(default_factory=dict)

    def remember_variables(self) -> None:
        """Large ones give up their own memory for the stored copy. TensorFlow never writes to
        memory that is in use or that it does not own, so they can still be assigned to."""
        for name in self.sources:
            for variable in self.functions[name].variables:
                value = store.weight(to_array(variable.read_value()))
                if store.place_of(value):
                    variable.assign(to_tensor(value, variable.dtype))
                self._as_loaded[id(variable)] = value

    def source_of(self, name: str) -> Source | None:
        """`None` once the user has changed a variable, as the files are then another model."""
        variables = self.functions[name].variables if name in self.sources else ()
        pairs = ((to_array(v.read_value()), self._as_loaded[id(v)]) for v in variables)
        return self.sources.get(name) if all(same_bits(*pair) for pair in pairs) else None


def read_saved_model(folder: Path, tags: Collection[str] | None, served_only: bool) -> Opened:
    """With `served_only`, functions that are `by_name_only` may be left out."""
    meta = _meta_graph(folder, tags)
    tags = tuple(meta.meta_info_def.tags)
    signatures = {key: s for key, s in sorted(meta.signature_def.items()) if key[:2] != "__"}
    source = Source("saved_model", str(folder.absolute()), stamp_of(folder), tags=tags)
    objects = meta.object_graph_def.nodes
    is_keras = bool(objects) and objects[0].user_object.identifier.startswith("_tf_keras")
    tensors = [t for s in signatures.values() for t in (*s.inputs.values(), *s.outputs.values())]
    is_plain = bool(signatures) and all(tensor.name for tensor in tensors)  # Not sparse or ragged.
    if is_plain and (not objects or (is_keras and served_only)):
        return _signatures_alone(folder, meta, signatures, source)
    try:
        loaded = tf.saved_model.load(str(folder), tags=list(tags))
    except (AttributeError, ValueError, TypeError, KeyError, AssertionError):
        # Such as an old optimizer's slots, which only the Keras of that time can put back.
        if not is_plain:
            raise
        return _signatures_alone(folder, meta, signatures, source)
    opened = _with_objects(loaded, source, is_keras)
    if not opened.functions:
        raise UsageError(
            f"{folder} has no signature and no traced function, so there is nothing to call. "
            "Save it again with signatures=."
        )
    return opened


def _meta_graph(folder: Path, tags: Collection[str] | None) -> Any:
    graphs = loader_impl.parse_saved_model(str(folder)).meta_graphs
    by_tags = {frozenset(graph.meta_info_def.tags): graph for graph in graphs}
    if not graphs:
        raise UsageError(f"Cannot load {folder}. Its saved_model.pb holds no graph. Copy it again.")
    if not tags and len(graphs) == 1:
        return graphs[0]
    if (wanted := frozenset(tags or ["serve"])) not in by_tags:
        choices = " or ".join(f"--tags={','.join(sorted(own))}" for own in by_tags)
        raise UsageError(
            f"{folder} has no graph tagged {','.join(sorted(wanted))}. Pass {choices}."
        )
    return by_tags[wanted]


def _signatures_alone(
    folder: Path, meta: Any, signatures: Mapping[str, Any], source: Source
) -> Opened:
    graphs = {
        key: session_graphs.pruned(
            meta.graph_def, *([t.name for t in part.values()] for part in (s.outputs, s.inputs))
        )
        for key, s in signatures.items()
    }
    nodes = {node.name: node for graph in graphs.values() for node in graph.node}
    held = session_graphs.restore(folder, meta, nodes.values())
    opened = Opened(held, {})
    for key, signature in signatures.items():
        inputs = {
            name: (
                tensor.name,
                tf.TensorSpec(tensor.tensor_shape, tf.as_dtype(tensor.dtype).base_dtype),
            )
            for name, tensor in sorted(signature.inputs.items())
        }
        outputs = {name: tensor.name for name, tensor in sorted(signature.outputs.items())}
        function = session_graphs.as_function(graphs[key], inputs, outputs, held)
        opened.functions[key] = opened.signatures[key] = function
        opened.sources[key] = _source_of(function, key, source)
    return opened


def _source_of(signature: Any, key: str, source: Source) -> Source:
    inputs, outputs = tuple(signature._arg_keywords), tuple(sorted(signature.structured_outputs))
    return dataclasses.replace(source, signature=key, inputs=inputs, outputs=outputs)


def _with_objects(loaded: Any, source: Source, is_keras: bool) -> Opened:
    opened = Opened(loaded, {}, signatures=dict(loaded.signatures))
    for name, value in vars(loaded).items():
        if not name.startswith("_") or name == "__call__":
            for count, concrete in enumerate(getattr(value, "concrete_functions", ()), 1):
                opened.functions[name if count == 1 else f"{name}_{count}"] = concrete
    if is_keras:
        opened.by_name_only = {
            name
            for name, concrete in opened.functions.items()
            if opened.signatures or _is_keras_trace(name, concrete)
        }
    names = {
        c.name.decode(): n for n, c in opened.functions.items() if n not in opened.by_name_only
    }
    # Converters take the default signature, so where several wrap a function, it is that one.
    for key in sorted(opened.signatures, key=lambda key: key != "serving_default"):
        concrete, name = (
            opened.signatures[key],
            f"signature_{key}" if key in opened.functions else key,
        )
        opened.functions[name] = concrete
        opened.sources[name] = own = _source_of(concrete, key, source)
        wrapped = _wrapped(concrete.function_def, names, own)
        inner = wrapped and opened.functions[names[wrapped[0]]]
        # One that supplies some of the function's arguments itself is more than a wrapper.
        if wrapped and inner and len(inner.inputs) - len(inner.captured_inputs) == len(own.inputs):
            opened.by_name_only.add(name)
            opened.sources.setdefault(names[wrapped[0]], wrapped[1])
    return opened


def _is_keras_trace(name: str, concrete: Any) -> bool:
    """Of a Keras model with no signature, only calls with `training=False` count as served."""
    trains = any(leaf is True for leaf in tf.nest.flatten(concrete.structured_input_signature))
    return trains or name.startswith(("call_and_return", "activity_regularizer"))


def _wrapped(
    function: FunctionDef, known: Collection[str], source: Source
) -> tuple[str, Source] | None:
    """The `known` function that this one only passes its arguments to, if there is one.

    It comes with the source, whose names are then in that function's order.
    """
    nodes = [node for node in function.node_def if node.op not in ("Identity", "NoOp")]
    if len(nodes) != 1 or not nodes[0].op.endswith("PartitionedCall"):
        return None
    copies = {node.name: node.input[0] for node in function.node_def if node.op == "Identity"}

    def origin(tensor: str) -> str:
        name = tensor.partition(":")[0]
        return origin(copies[name]) if name in copies else tensor

    (call,), signature = nodes, function.signature
    inputs = dict(zip((a.name for a in signature.input_arg), source.inputs, strict=False))
    returned = (origin(function.ret[argument.name]) for argument in signature.output_arg)
    outputs = dict(zip(returned, source.outputs, strict=False))
    passed = [inputs[name] for name in map(origin, call.input) if name in inputs]
    results = [f"{call.name}:output:{n}" for n in range(len(call.attr["Tout"].list.type))]
    if sorted(passed) != sorted(source.inputs) or set(results) != set(outputs):
        return None
    source = dataclasses.replace(
        source, inputs=tuple(passed), outputs=tuple(map(outputs.__getitem__, results))
    )
    if (callee := call.attr["f"].func.name) in known:
        return callee, source
    return _wrapped(context.get_function_def(callee), known, source)
