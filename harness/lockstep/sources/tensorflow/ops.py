"""One op of a graph, ready to run, and the ops of a function in the order that they run in."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry

from lockstep.sources.tensorflow.graph import Graph, NodeDef, Site
from lockstep.sources.tensorflow.runtime import to_array

Tensor = Any

Place = tuple[str, int]
"""The name of an op, or `%` and that of an argument, and which of its results is meant."""

# These depend on the width of their floats, so they run in the real type.
_WIDTH_MATTERS = ("Bitcast", "NextAfter", "StatelessRandom", "StatelessTruncated", "AsString")


def wide_type(dtype: Any) -> Any:
    return tf.complex128 if dtype.is_complex else tf.float64 if dtype.is_floating else dtype


@dataclass(frozen=True, eq=False)
class Op:
    """A node, with its attributes and types worked out.

    Everything that looks at single ops goes through this class. `stablehlo_ops` has its subclasses.
    """

    function: str
    node: NodeDef
    attrs: Mapping[str, Any]
    input_types: tuple[Any, ...]
    output_types: tuple[Any, ...]
    output_starts: Mapping[str, int]

    @classmethod
    def of(cls, function: str, node: NodeDef, retype: Callable[[Any], Any] = lambda t: t) -> Op:
        definition = op_def_registry.get(node.op)
        attrs = {}
        for attr in definition.attr:
            value = node.attr.get(attr.name, attr.default_value)
            attrs[attr.name] = _attr_value(attr.type, value, retype)

        def types(argument: Any) -> list[Any]:
            if argument.type_list_attr:
                return list(attrs[argument.type_list_attr])
            one = attrs[argument.type_attr] if argument.type_attr else tf.as_dtype(argument.type)
            return [one] * (attrs[argument.number_attr] if argument.number_attr else 1)

        inputs = [dtype for argument in definition.input_arg for dtype in types(argument)]
        outputs: list[Any] = []
        starts = {}
        for argument in definition.output_arg:
            starts[argument.name] = len(outputs)
            outputs += types(argument)
        return cls(function, node, attrs, tuple(inputs), tuple(outputs), starts)

    @property
    def type(self) -> str:
        return str(self.node.op)

    @property
    def kind(self) -> str:
        """The TensorFlow op that it behaves as. The tables of how ops round go by this.

        For TensorFlow's own ops it is the type, with `StatelessWhile` as `While` and so on.
        """
        return self.type.removeprefix("Stateless").removeprefix("Stateful")

    @property
    def input_groups(self) -> list[int | None]:
        """For each input of the op's definition, its number of tensors, or `None` for just one."""
        return [
            len(self.attrs[arg.type_list_attr])
            if arg.type_list_attr
            else self.attrs.get(arg.number_attr)
            for arg in op_def_registry.get(self.type).input_arg
        ]

    @property
    def returns_list(self) -> bool:
        outputs = op_def_registry.get(self.type).output_arg
        return any(arg.number_attr or arg.type_list_attr for arg in outputs)

    @property
    def scope(self) -> str:
        """For a call: what the names of the ops inside it start with."""
        return f"{self.node.name}/"

    def site(self, graph: Graph) -> Site | None:
        return graph.sites.get((self.function, self.node.name))

    def widened(self) -> Op:
        """The same op on float64."""
        is_narrow = self.type.startswith(_WIDTH_MATTERS)
        return self if is_narrow else Op.of(self.function, self.node, wide_type)

    def decision_inputs(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """The inputs as the TensorFlow op of its `kind` would take them."""
        return inputs

    def copy_to(self, node: NodeDef, site: Site | None, shapes: Sequence[Any]) -> list[Any]:
        """Makes an empty node this op. Returns the shapes of its results, where it can tell them.

        `shapes` are those of its inputs. Each is `None` where it is as it was traced.
        """
        node.op = self.type
        for key, attr in self.node.attr.items():
            if key != "_output_shapes":
                node.attr[key].CopyFrom(attr)
        return [None] * len(self.output_types)

    def callee(self, inputs: Sequence[Tensor]) -> Callee:
        """The function that a call runs."""
        return str(self.attrs["f"])

    def branch(self, selector: Tensor) -> Callee:
        """The function that an `If` or a `Case` takes."""
        if self.kind == "If":
            taken: Callee = self.attrs["then_branch" if truth(selector) else "else_branch"]
        else:
            index, branches = int(selector), self.attrs["branches"]
            taken = branches[index if 0 <= index < len(branches) else -1]
        return taken

    def execute(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        if self.type == "Const":
            return [tf.constant(tf.make_ndarray(self.attrs["value"]), self.node.attr["dtype"].type)]
        attrs: list[Any] = []
        for name, value in self.attrs.items():
            plain = [_enum(item) for item in value] if isinstance(value, list) else _enum(value)
            attrs += [name, plain]
        count, eager = len(self.output_types), context.context()
        return list(execute.execute(self.type, count, list(inputs), tuple(attrs), eager) or ())


def _enum(value: Any) -> Any:
    return value.as_datatype_enum if isinstance(value, tf.DType) else value


def _attr_value(kind: str, value: Any, retype: Callable[[Any], Any]) -> Any:
    single = kind.removeprefix("list(").removesuffix(")")
    field = {"string": "s", "int": "i", "float": "f", "bool": "b"}.get(single, single)

    def convert(item: Any) -> Any:
        if single == "type":
            return retype(tf.as_dtype(item))
        if single == "shape":
            return None if item.unknown_rank else [dim.size for dim in item.dim]
        return item.name if single == "func" else item

    if single != kind:
        return [convert(item) for item in getattr(value.list, field)]
    return convert(getattr(value, field))


def truth(tensor: Tensor) -> bool:
    value = to_array(tensor)
    return bool(value.size if value.ndim else value)


@dataclass(frozen=True)
class Schedule:
    arguments: list[str]
    steps: list[tuple[Op, list[Place]]]
    results: list[Place]
    last_use: dict[str, int]

    @classmethod
    def of(
        cls, arguments: list[str], steps: list[tuple[Op, list[Place]]], results: list[Place]
    ) -> Schedule:
        last_use = {node: at for at, (_, places) in enumerate(steps) for node, _ in places}
        last_use.update((node, len(steps)) for node, _ in results)
        return cls(arguments, steps, results, last_use)


Callee = str | Schedule
"""A function of the graph by its name, or one from inside a StableHLO module."""
