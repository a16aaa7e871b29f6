"""Reads an `.onnx` file, with the weights that it keeps in files beside it."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data

from lockstep import store
from lockstep.arrays import Array, Spec, dtype_name
from lockstep.errors import UsageError, first_line
from lockstep.ir.models import FixedFunction, pack_by_name
from lockstep.ir.ops import HANDLE
from lockstep.ir.program import Slot, key_path
from lockstep.model_source import Source, stamp_of, why_unreadable
from lockstep.sources.onnx import nodes, sequences
from lockstep.sources.onnx.nodes import Invalid, Unsupported
from lockstep.sources.onnx.ops import LEAST_WEIGHTS
from lockstep.sources.onnx.program import OnnxProgram

FUNCTION = "predict"
OLDEST_OPSET = 7

MAX_BYTES = 2**31
"""No protocol buffer is larger. External data does not count."""

MAX_SPARSE_VALUES = 2**28

MAX_NODES, MAX_CALL_DEPTH = 1_000_000, 100
"""The nodes are counted with each call of a function replaced by the function's own."""


def read_file(path: Path) -> FixedFunction:
    stamp = stamp_of(path)
    if path.stat().st_size >= MAX_BYTES:
        raise UsageError(f"{path} is over 2 GB, which no ONNX file is. Save it with external data.")
    try:
        model = ModelProto.FromString(path.read_bytes())
        if not model.graph.output:
            raise DecodeError
    except DecodeError:
        raise UsageError(why_unreadable(path, "ONNX", "it cannot be parsed")) from None
    try:
        program, weights = program_of(model, path, stamp)
        _ = program.main
    except Invalid as error:
        raise UsageError(f"{path} is not valid ONNX. {first_line(error, 400)}") from None
    except LookupError as error:
        cause = f"It lacks an attribute or an input, or has an unknown type ({error})."
        raise UsageError(f"{path} is not valid ONNX. {cause}") from None
    except Unsupported as error:
        raise UsageError(f"Cannot check {path}. {error}") from None
    names = program.source.outputs if program.source else ()
    return FixedFunction(program, weights, functools.partial(pack_by_name, names))


def program_of(model: ModelProto, path: Path, stamp: str) -> tuple[OnnxProgram, dict[str, Array]]:
    """It takes the model apart."""
    _check_versions(model)
    sequences.pass_as_tensors(model)
    _make_dense(model.graph, path.parent)
    graph = model.graph
    held = {tensor.name for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in held]
    slots = [Slot("argument", _spec(value, "input")) for value in inputs]
    weights = _take_weights(model, path.parent)
    slots += [Slot("constant", Spec.of(name, value)) for name, value in weights.items()]
    del graph.input[:]
    graph.input.extend(inputs)
    for name, value in weights.items():
        graph.input.append(
            helper.make_value_info(name, nodes.tensor_type(value.dtype, value.shape))
        )
    # Before version 4, each initializer had to be an input too.
    model.ir_version = max(model.ir_version, 4)
    graph = (model := _inlined(model)).graph
    _name_nodes(graph.node)
    nodes.sort_nodes(graph)
    maps = {name for node in graph.node if node.op_type == "ZipMap" for name in node.output}
    for value in (v for v in graph.output if v.type.ByteSize() and v.name not in maps):
        _spec(value, "output")
    graph.output.sort(key=lambda value: value.name)  # As in packs, and as for any dict.
    taken, given = (tuple(value.name for value in side) for side in (inputs, graph.output))
    if len(set(given)) < len(given):
        raise Invalid("Two of its outputs have the same name.")
    program = OnnxProgram(
        FUNCTION,
        tuple(slots),
        tuple(f"out{key_path(name)}" for name in given),
        model.SerializeToString(),
        source=Source("onnx", str(path.absolute()), stamp, taken, given),
    )
    return program, weights


def _check_versions(model: ModelProto) -> None:
    version, newest = nodes.opsets_of(model).get(""), onnx.defs.onnx_opset_version()
    if version is not None and not OLDEST_OPSET <= version <= newest:
        raise Unsupported(
            f"It has opset {version}, and with onnx {onnx.__version__} Lockstep reads "
            f"{OLDEST_OPSET} to {newest}."
        )


def _spec(value: ValueInfoProto, what: str) -> Spec:
    if (dtype := nodes.dtype_of(value.type)) == HANDLE:
        raise Unsupported(
            f'Its {what} "{value.name}" is neither a tensor nor a sequence of tensors.'
        )
    own = value.type.tensor_type
    sizes = (
        n.dim_value if n.HasField("dim_value") and n.dim_value >= 0 else None for n in own.shape.dim
    )
    return Spec(value.name, dtype_name(dtype), tuple(sizes) if own.HasField("shape") else None)


def _tensors(given: Sequence[NodeProto]) -> Iterator[TensorProto]:
    for node in nodes.all_nodes(given):
        yield from (own.t for own in node.attribute if own.HasField("t"))
        yield from (tensor for graph in nodes.subgraphs(node) for tensor in graph.initializer)


def _load(tensor: TensorProto, folder: Path) -> TensorProto:
    """The `onnx` package refuses a path or a link that leads out of the folder."""
    try:
        if uses_external_data(tensor):
            load_external_data_for_tensor(tensor, str(folder))
    except (onnx.checker.ValidationError, OSError, ValueError) as error:
        raise UsageError(
            f'Cannot read the external data of "{tensor.name}": {first_line(error).rstrip(".")}. '
            f"It must be a plain file in {folder.absolute()}: copy it there."
        ) from None
    return tensor


def _make_dense(graph: GraphProto, folder: Path) -> None:
    for own in graph.sparse_initializer:
        if not 0 <= math.prod(own.dims) <= MAX_SPARSE_VALUES:
            raise Unsupported(f'"{own.values.name}" has more than {MAX_SPARSE_VALUES:,} values.')
        values, places = (nodes.to_array(_load(part, folder)) for part in (own.values, own.indices))
        dense = np.zeros(own.dims, values.dtype)
        (dense if places.ndim > 1 else dense.reshape(-1))[tuple(np.atleast_2d(places.T))] = values
        graph.initializer.append(nodes.to_tensor(own.values.name, dense))
    del graph.sparse_initializer[:]


def _take_weights(model: ModelProto, folder: Path) -> dict[str, Array]:
    """Takes the large initializers out of the graph, and loads every other tensor into it."""
    graph, weights, small = model.graph, {}, []
    for owner in (graph, *model.functions):
        for tensor in _tensors(owner.node):
            _load(tensor, folder)
    for tensor in graph.initializer:
        if math.prod(tensor.dims) <= LEAST_WEIGHTS:
            small.append(_load(tensor, folder))
            continue
        # A copy is loaded, as a message frees nothing until all of it is dropped.
        own = TensorProto.FromString(tensor.SerializeToString()) if tensor.external_data else tensor
        _load(own, folder)
        try:
            weights[tensor.name] = store.weight(nodes.to_array(own))
        except (ValueError, KeyError, TypeError):
            raise Invalid(f'The data of "{tensor.name}" does not fit its type and shape.') from None
    del graph.initializer[:]
    graph.initializer.extend(small)
    return weights


def _inlined(model: ModelProto) -> ModelProto:
    functions = {(own.domain, own.name, own.overload): own for own in model.functions}

    @functools.cache
    def size(key: tuple[str, str, str] | None, depth: int) -> int:
        if depth > MAX_CALL_DEPTH:
            raise Invalid(
                f"Its functions call themselves, or nest more than {MAX_CALL_DEPTH} deep."
            )
        inside = nodes.all_nodes((functions[key] if key else model.graph).node)
        keys = ((node.domain, node.op_type, node.overload) for node in inside)
        return sum(size(own, depth + 1) if own in functions else 1 for own in keys)

    if size(None, 0) > MAX_NODES:
        raise UsageError(f"The model has more than {MAX_NODES:,} nodes. Check it in parts.")
    if not functions:
        return model
    from onnx.inliner import inline_local_functions

    # The inliner forgets the default values of a function's attributes.
    for node in nodes.all_nodes(
        [node for own in (model.graph, *model.functions) for node in own.node]
    ):
        if called := functions.get((node.domain, node.op_type, node.overload)):
            given = {own.name for own in node.attribute}
            node.attribute.extend(own for own in called.attribute_proto if own.name not in given)
    return inline_local_functions(model, convert_version=True)


def _name_nodes(given: Sequence[NodeProto]) -> None:
    """A node with no name takes that of its result. A repeated name gets a number."""
    used = Counter[str]()
    for node in nodes.all_nodes(given):
        name = stem = node.name or next(filter(None, node.output), node.op_type)
        while used[name]:
            used[stem] += 1
            name = f"{stem}_{used[stem]}"
        node.name, used[name] = name, 1
