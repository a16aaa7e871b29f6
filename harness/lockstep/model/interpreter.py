"""Runs a graph one op at a time, so that a caller can watch or change each op."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry

from lockstep.arrays import Array
from lockstep.model.graph import MAIN, Graph, NodeDef
from lockstep.model.runtime import cpu, new_variable, to_array, to_tensor

Tensor = Any


class OutOfSteps(Exception):
    """The graph ran more ops than its budget."""


@dataclass(frozen=True, eq=False)
class Op:
    """A node, with its attributes and types worked out."""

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
        """The type, with `StatelessWhile` as `While` and so on."""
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

    def branch(self, selector: Tensor) -> str:
        """The function that an `If` or a `Case` takes."""
        if self.kind == "If":
            return str(self.attrs["then_branch" if truth(selector) else "else_branch"])
        index, branches = int(selector), self.attrs["branches"]
        return str(branches[index if 0 <= index < len(branches) else -1])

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


Apply = Callable[[Op, list[Tensor]], list[Tensor]]

_Place = tuple[str, int]


@dataclass(frozen=True)
class _Schedule:
    steps: list[tuple[Op, list[_Place]]]
    results: list[_Place]
    last_use: dict[str, int]


class GraphInterpreter:
    """Follows calls, loops and branches itself, and hands every other op to `apply`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.steps = 0
        self._schedules: dict[str, _Schedule] = {}

    def run(self, values: Sequence[Array | None], apply: Apply, budget: int) -> dict[str, Tensor]:
        """Takes one value for each slot. Returns the outputs and the written variables, by name."""
        self.begin(apply, budget)
        graph, inputs, written = self.graph, [], {}
        with tf.device(cpu()):
            for slot, value in zip(graph.slots, values, strict=True):
                if value is None:
                    inputs.append(graph.resources[slot.name].resource_handle)
                    continue
                tensor = to_tensor(value)
                inputs.append(new_variable(tensor) if slot.kind == "variable" else tensor)
                if slot.kind == "variable":
                    inputs[-1].lockstep_dtype = tensor.dtype
                if graph.writes(slot):
                    written[variable_path(slot.name)] = inputs[-1], tensor.dtype
            results = dict(zip(graph.outputs, self.call(MAIN, inputs), strict=True))
            for path, (handle, dtype) in written.items():
                results[path] = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
                self.written[path] = handle
        return results

    def begin(self, apply: Apply, budget: int) -> None:
        self.steps, self._budget, self._apply = 0, budget, apply
        self.written: dict[str, Tensor] = {}
        """The handle of each variable among the results."""
        self.selectors: list[Tensor] = []
        """The tensors that chose a branch, or whether a loop went on."""

    def call(self, name: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        if name not in self._schedules:
            self._schedules[name] = _schedule(name, self.graph.functions[name])
        schedule = self._schedules[name]
        arguments = self.graph.functions[name].signature.input_arg
        values = {f"%{a.name}": [tensor] for a, tensor in zip(arguments, inputs, strict=True)}
        for position, (op, places) in enumerate(schedule.steps):
            self.steps += 1
            if self.steps > self._budget:
                raise OutOfSteps
            values[op.node.name] = self.step(op, [values[node][i] for node, i in places])
            for node, _ in places:
                if schedule.last_use[node] == position:
                    values.pop(node, None)
        return [values[node][index] for node, index in schedule.results]

    def step(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        kind, attrs = op.kind, op.attrs
        if kind == "PartitionedCall":
            return self.call(attrs["f"], inputs)
        if kind in ("If", "Case"):
            self.selectors.append(inputs[0])
            return self.call(op.branch(inputs[0]), inputs[1:])
        if kind == "While":
            while True:
                self.selectors.append(proceed := self.call(attrs["cond"], inputs)[0])
                if not truth(proceed):
                    return inputs
                inputs = self.call(attrs["body"], inputs)
        if kind in ("Identity", "IdentityN", "NoOp", "PrintV2"):
            return [] if kind == "PrintV2" else inputs
        return self._apply(op, inputs)


def variable_path(name: str) -> str:
    """How results name a variable, beside outputs such as `out[0]`."""
    return f"variable {name}"


def truth(tensor: Tensor) -> bool:
    value = to_array(tensor)
    return bool(value.size if value.ndim else value)


def _schedule(name: str, function: Any) -> _Schedule:
    ops = {node.name: Op.of(name, node) for node in function.node_def}

    def place(reference: str) -> _Place:
        if ":" not in reference:
            return f"%{reference}", 0
        node, output, index = reference.split(":")
        return node, ops[node].output_starts[output] + int(index)

    needs = {
        key: [n for text in op.node.input if (n := text.lstrip("^").partition(":")[0]) in ops]
        for key, op in ops.items()
    }
    # A variable is read just before it is needed, so a caller's copies are not all held at once.
    order: dict[str, None] = {}
    reads = {key: None for key, op in ops.items() if op.type == "ReadVariableOp" and not needs[key]}
    for key in graphlib.TopologicalSorter(needs).static_order():
        if key not in reads:
            order.update(dict.fromkeys([*needs[key], key]))
    steps = [
        (ops[key], [place(text) for text in ops[key].node.input if not text.startswith("^")])
        for key in {**order, **reads}
    ]
    results = [place(function.ret[output.name]) for output in function.signature.output_arg]
    last_use = {node: at for at, (_, places) in enumerate(steps) for node, _ in places}
    last_use.update((node, len(steps)) for node, _ in results)
    return _Schedule(steps, results, last_use)
