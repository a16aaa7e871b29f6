"""What can be read from ONNX's nodes and graphs: attributes, types, order and captured values."""

from __future__ import annotations

import functools
import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, helper
from onnx.defs import OpSchema

from lockstep.arrays import Array, DType, frozen
from lockstep.ir.ops import HANDLE

Opsets = Mapping[str, int]

OWN_DOMAIN = "lockstep"
"""For steps of a definition that ONNX has no op for. No backend ever gets these."""


class Invalid(Exception):
    """The graph breaks ONNX's rules."""


class Unsupported(Exception):
    """The graph may be valid, and the reference cannot run it."""


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def full_type(node: NodeProto) -> str:
    """`Add`, or `com.microsoft.Attention`."""
    return f"{_domain(node.domain)}.{node.op_type}".removeprefix(".")


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [own.g for own in node.attribute if own.type == AttributeProto.GRAPH]


def all_nodes(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    """With those inside branches and loops."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def captures(node: NodeProto) -> list[str]:
    """The values from outside that a node's branches or body use."""
    found: dict[str, None] = {}
    for graph in subgraphs(node):
        own = {value.name for values in (graph.input, graph.initializer) for value in values}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)]
        used += [value.name for value in graph.output]
        found.update(dict.fromkeys(name for name in used if name not in own))
    return list(found)


def reads(node: NodeProto) -> list[str]:
    return [*filter(None, node.input), *captures(node)]


def rename_captures(node: NodeProto, names: Mapping[str, str]) -> None:
    for graph in subgraphs(node):
        hidden = {value.name for values in (graph.input, graph.initializer) for value in values}
        own = {old: new for old, new in names.items() if old not in hidden}
        for inner in graph.node:
            inner.input[:] = [own.get(name, name) for name in inner.input]
            rename_captures(inner, own)
        for value in (*graph.output, *graph.value_info):
            value.name = own.get(value.name, value.name)


def sort_nodes(graph: GraphProto) -> None:
    """Puts each node after those that it reads. Runtimes accept files that are out of order."""
    nodes = list(graph.node)
    makers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    if len(makers) < sum(bool(name) for node in nodes for name in node.output):
        raise Invalid("Two nodes make a value of the same name.")
    waiting = [{makers[name] for name in reads(node) if name in makers} for node in nodes]
    readers = defaultdict[int, list[int]](list)
    for at, earlier in enumerate(waiting):
        for maker in earlier:
            readers[maker].append(at)
    ready, order = [at for at, earlier in enumerate(waiting) if not earlier], []
    while ready:
        order.append(at := heapq.heappop(ready))
        for reader in readers[at]:
            waiting[reader].remove(at)
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if stuck := next((node for node, left in zip(nodes, waiting, strict=True) if left), None):
        raise Invalid(f'{stuck.op_type} "{stuck.name}" depends on a circle of nodes.')
    if order != sorted(order):
        del graph.node[:]
        graph.node.extend(nodes[at] for at in order)
    for node in graph.node:
        for inner in subgraphs(node):
            sort_nodes(inner)


def to_array(tensor: TensorProto) -> Array:
    return frozen(encoded(onnx.numpy_helper.to_array(tensor)))


def to_tensor(name: str, array: Array) -> TensorProto:
    return onnx.numpy_helper.from_array(array, name)


def encoded(array: Array) -> Array:
    """Lockstep holds strings as bytes, and the `onnx` package holds them as text."""
    if array.dtype.kind not in "OSU":
        return array
    items = [item.encode() if isinstance(item, str) else item for item in array.flat]
    return np.array(items, object).reshape(array.shape)


def decoded(array: Array) -> Array:
    if array.dtype != object:
        return array
    return np.array([item.decode() for item in array.flat], object).reshape(array.shape)


def element_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def tensor_type(dtype: DType, shape: Sequence[int | None] | None = None) -> TypeProto:
    return helper.make_tensor_type_proto(element_type(dtype), shape)


def dtype_of(own: TypeProto) -> DType:
    """`HANDLE` for a sequence, a map or an optional value."""
    if not own.HasField("tensor_type"):
        return HANDLE
    dtype: DType = helper.tensor_dtype_to_np_dtype(own.tensor_type.elem_type)
    return dtype


def without_shape(own: TypeProto) -> TypeProto:
    inner = found = TypeProto.FromString(own.SerializeToString())
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type":
        inner.tensor_type.ClearField("shape")
    return found


@functools.cache
def _schema(op_type: str, version: int, domain: str) -> OpSchema | None:
    is_known = onnx.defs.has(op_type, version, domain)
    return onnx.defs.get_schema(op_type, version, domain) if is_known else None


@functools.cache
def _defaults(schema: OpSchema) -> dict[str, AttributeProto]:
    given = {name: own.default_value for name, own in schema.attributes.items()}
    return {name: value for name, value in given.items() if value.type}


@dataclass(frozen=True, eq=False)
class Facts:
    """One node, in the version that its model imports."""

    node: NodeProto
    opsets: Opsets

    @functools.cached_property
    def type(self) -> str:
        return full_type(self.node)

    @functools.cached_property
    def schema(self) -> OpSchema | None:
        """Only ONNX's own ops have one."""
        domain = _domain(self.node.domain)
        return _schema(self.node.op_type, self.opsets.get(domain, 0), domain)

    @property
    def version(self) -> int:
        return self.schema.since_version if self.schema else 1

    @property
    def attributes(self) -> dict[str, AttributeProto]:
        """With the defaults."""
        defaults = _defaults(self.schema) if self.schema else {}
        return {**defaults, **{own.name: own for own in self.node.attribute}}

    @functools.cached_property
    def attrs(self) -> dict[str, Any]:
        """As Python values."""
        values = ((name, helper.get_attribute_value(own)) for name, own in self.attributes.items())
        return {n: v.decode(errors="replace") if isinstance(v, bytes) else v for n, v in values}

    def has_input(self, place: int) -> bool:
        return any(self.node.input[place : place + 1])

    def has_output(self, place: int) -> bool:
        return any(self.node.output[place : place + 1])

    def placed(self, given: Sequence[Any]) -> list[Any]:
        """The values of its inputs, with `None` for each that is left out before another."""
        values = iter(given)
        return [next(values) if is_given else None for is_given in self._given]

    @functools.cached_property
    def _given(self) -> list[bool]:
        found = [*map(bool, self.node.input)]
        while found and not found[-1]:
            found.pop()
        return found

    def __str__(self) -> str:
        return f'{self.type} "{self.node.name}"'


def result_types(facts: Facts, given: Sequence[TypeProto]) -> list[TypeProto]:
    """For one of ONNX's own ops. Raises `Invalid` if it does not take these types."""
    node, schema = facts.node, facts.schema
    assert schema
    types = dict(zip(filter(None, node.input), given, strict=True))
    imports = [helper.make_opsetid(*item) for item in facts.opsets.items()]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, opset_imports=imports)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        if "[ShapeInferenceError]" not in str(error):
            raise Invalid(f"{facts}: {error}") from None
        found = {}  # It was given no shapes.
    results = [found.get(name, TypeProto()) for name in node.output if name]
    # ONNX infers nothing for a few ops. Their results have the type of their first input.
    return [without_shape(own) if own.ByteSize() else given[0] for own in results]
