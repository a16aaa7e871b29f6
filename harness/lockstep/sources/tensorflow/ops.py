"""One node of a graph as an op that runs on TensorFlow's own kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry

from lockstep.arrays import DType
from lockstep.ir.ops import Indexing, Op, Role, Trait, Variable, rule_for
from lockstep.ir.rules import Rule
from lockstep.sources.tensorflow import op_rules
from lockstep.sources.tensorflow.functions import NodeDef
from lockstep.sources.tensorflow.runtime import (
    new_variable,
    numpy_type,
    running,
    to_array,
    to_tensor,
)

# These depend on the width of their floats, so they run in the real type.
_WIDTH_MATTERS = ("Bitcast", "NextAfter", "StatelessRandom", "StatelessTruncated", "AsString")

_REGIONS = {
    Role.CALL: ("f",),
    Role.IF: ("then_branch", "else_branch"),
    Role.LOOP: ("cond", "body"),
}

_SHIFTS = ("LeftShift", "RightShift")
_FAKE_QUANT = "FakeQuantWithMinMaxArgs"
_OVERWRITES = ("TensorScatterUpdate", "ResourceScatterNdUpdate")
MAY_BE_UNDEFINED = {"Cast", "InTopKV2", "Mean", "SqrtGrad", _FAKE_QUANT, *_SHIFTS, *_OVERWRITES}


def _wide(dtype: Any) -> Any:
    return tf.complex128 if dtype.is_complex else tf.float64 if dtype.is_floating else dtype


class TfOp(Op):
    """Its attributes and types are worked out on first use, as most ops are only counted."""

    def __init__(
        self, function: str, node: NodeDef, retype: Callable[[Any], Any] = lambda dtype: dtype
    ) -> None:
        self.function, self.node, self._retype = function, node, retype
        self.type, self.name = node.op, node.name
        self.role, self.traits = op_rules.role_named(node.op), op_rules.traits_named(node.op)

    @functools.cached_property
    def own_attrs(self) -> dict[str, Any]:
        """Those of the op's definition, as Python values."""
        return {
            attr.name: _attr_value(
                attr.type, self.node.attr.get(attr.name, attr.default_value), self._retype
            )
            for attr in op_def_registry.get(self.type).attr
        }

    @functools.cached_property
    def attrs(self) -> Mapping[str, Any]:  # type: ignore[override]
        return {**self.own_attrs, "data_input": 1} if self.type == "Split" else self.own_attrs

    def _types(self, argument: Any) -> list[Any]:
        attrs = self.own_attrs
        if argument.type_list_attr:
            return list(attrs[argument.type_list_attr])
        one = attrs[argument.type_attr] if argument.type_attr else tf.as_dtype(argument.type)
        return [one] * (attrs[argument.number_attr] if argument.number_attr else 1)

    @functools.cached_property
    def tf_inputs(self) -> list[Any]:
        return [t for arg in op_def_registry.get(self.type).input_arg for t in self._types(arg)]

    @functools.cached_property
    def tf_outputs(self) -> dict[str, Any]:
        """The type of each result, by what follows the node's name in a reference to it."""
        groups = ((a.name, self._types(a)) for a in op_def_registry.get(self.type).output_arg)
        return {f"{name}:{at}": dtype for name, own in groups for at, dtype in enumerate(own)}

    @functools.cached_property
    def input_types(self) -> Sequence[DType]:  # type: ignore[override]
        return [*map(numpy_type, self.tf_inputs)]

    @functools.cached_property
    def output_types(self) -> Sequence[DType]:  # type: ignore[override]
        return [*map(numpy_type, self.tf_outputs.values())]

    @functools.cached_property
    def rule(self) -> Rule:  # type: ignore[override]
        return rule_for(op_rules.rule_named(self.type), self.input_types, self.output_types)

    @property
    def region_names(self) -> Sequence[str]:
        if self.role is Role.CASE:
            return [function.name for function in self.node.attr["branches"].list.func]
        return [self.node.attr[key].func.name for key in _REGIONS.get(self.role, ())]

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

    def widened(self) -> Op:
        is_narrow = self.type.startswith(_WIDTH_MATTERS)
        return self if is_narrow else TfOp(self.function, self.node, _wide)

    @functools.cached_property
    def _flat_attrs(self) -> tuple[Any, ...]:
        flat: list[Any] = []
        for name, value in self.own_attrs.items():
            flat += name, [*map(_enum, value)] if isinstance(value, list) else _enum(value)
        return tuple(flat)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        with running():
            if self.role is Role.CONSTANT:
                value = tf.make_ndarray(self.own_attrs["value"])
                return [to_array(tf.constant(value, self.node.attr["dtype"].type))]
            tensors, count = [*map(_to_tensor, inputs, self.tf_inputs)], len(self.tf_outputs)
            made = execute.execute(self.type, count, tensors, self._flat_attrs, context.context())
            for value in inputs if Trait.ONLY_READS not in self.traits else ():
                if isinstance(value, Variable):
                    handle, dtype = value.cached[1], value.array.dtype
                    value.array = to_array(tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype))
                    value.cached = value.array, handle
            return [x if x.dtype in (tf.variant, tf.resource) else to_array(x) for x in made or ()]

    def indexing(self, inputs: Sequence[Any]) -> Indexing:
        first, second, *rest = (x.array if isinstance(x, Variable) else x for x in inputs)
        if self.type == "OneHot":
            return Indexing(0, int(second), None)
        if self.type.startswith("UnsortedSegment"):
            return Indexing(1, int(rest[0]), None)
        if self.type == "ScatterNd":
            return Indexing(0, int(rest[0][: first.shape[-1]].min()), None)
        if self.type.endswith("Nd") or self.type.startswith("TensorScatter"):
            return Indexing(1, min(first.shape[: second.shape[-1]], default=0), 0)
        axis = int(rest[0]) if self.type == "GatherV2" else self.attrs.get("batch_dims", 0)
        return Indexing(1, first.shape[-1 if self.type.startswith("SparseSoftmax") else axis], 0)

    def undefined(self, inputs: Sequence[Any]) -> str | None:
        if self.type == _FAKE_QUANT and _zero_point_is_a_tie(self.attrs):
            return "has its zero point halfway between two steps"
        if self.type == "InTopKV2" and ((inputs[1] < 0) | (inputs[1] >= inputs[0].shape[-1])).any():
            return "has a target that is not one of the classes"
        if self.type == "Mean" and inputs[0].dtype.kind in "iu":
            if any(inputs[0].shape[axis] == 0 for axis in inputs[1].reshape(-1)):
                return "averages no integers, and so divides by zero"
        if self.type == "SqrtGrad" and ((inputs[0] == 0) & (inputs[1] == 0)).any():
            return "multiplies the infinite slope of a square root at zero by zero"
        if self.type in _SHIFTS and ((inputs[1] < 0) | (inputs[1] >= 8 * inputs[1].itemsize)).any():
            return "shifts by a negative amount, or by the type's width or more"
        if self.type in _OVERWRITES and inputs[1].size:
            rows = inputs[1].reshape(-1, inputs[1].shape[-1])
            if len(np.unique(rows, axis=0)) < len(rows):
                return "writes to one index twice"
        return super().undefined(inputs)


def _zero_point_is_a_tie(attrs: Mapping[str, Any]) -> bool:
    """Rounding then decides which end of the range loses a step."""
    low, high = attrs["min"], attrs["max"]
    steps = 2 ** attrs["num_bits"] - 1 - attrs["narrow_range"]
    return bool(low < 0 < high and abs(-low / (high - low) * steps % 1 - 0.5) < 1e-4)


def _to_tensor(value: Any, dtype: Any) -> Any:
    if not isinstance(value, Variable):
        return to_tensor(value, dtype) if isinstance(value, np.ndarray) else value
    if not value.cached or value.cached[0] is not value.array:
        value.cached = value.array, new_variable(to_tensor(value.array))
    return value.cached[1]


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
