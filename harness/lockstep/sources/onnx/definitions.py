"""Defines the ops that do several things at once, such as a layer norm, in simpler ops.

The referee simulates rounding inside a definition, and so needs no rule for the whole. Backends
always get the op itself. ONNX defines many such ops, and those definitions are used unless one
here takes its place.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import FunctionProto, NodeProto, TypeProto, helper

from lockstep.arrays import DType
from lockstep.sources.onnx.nodes import (
    OWN_DOMAIN,
    Facts,
    Opsets,
    Unsupported,
    all_nodes,
    dtype_of,
    element_type,
    opsets_of,
    to_tensor,
)

_OPSET = 25

FLOAT, INTEGER = np.dtype(np.float32), np.dtype(np.int64)


@dataclass(frozen=True)
class Definition:
    arguments: Sequence[str]
    nodes: Sequence[NodeProto]
    results: Sequence[str]
    opsets: Opsets


class Input(str):
    """The name of one of the op's own inputs."""

    dtype: DType
    shape: tuple[int, ...]


class Writer:
    """Each op's name is a method that adds such a node, and returns the name of its result.

    An input is a name, or else a literal: a list of integers, or a NumPy value.
    """

    def __init__(self, facts: Facts, types: Sequence[DType]) -> None:
        self.facts, self.attrs, self.nodes = facts, facts.attrs, list[NodeProto]()
        self.dtype = types[0]
        """That of the op's first result."""

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        def add(*inputs: Any, count: int = 1, domain: str = "", **attrs: Any) -> Any:
            names = [
                x or "" if x is None or isinstance(x, str) else self._literal(x) for x in inputs
            ]
            made = [f"{len(self.nodes)}:{at}" for at in range(count)]
            self.nodes.append(helper.make_node(op_type, names, made, domain=domain, **attrs))
            return made[0] if count == 1 else made

        return add

    def _literal(self, value: Any) -> Any:
        array = np.array(value, INTEGER if isinstance(value, list | tuple) else None)
        return self.Constant(value=to_tensor("", array))

    def number(self, value: float) -> Any:
        return np.array(value, self.dtype)

    def cast(self, x: str, dtype: DType) -> Any:
        return self.Cast(x, to=element_type(dtype))

    def plus(self, x: str, *others: str | None) -> Any:
        for other in filter(None, others):
            x = self.Add(x, other)
        return x

    def scaled(self, x: str, factor: float) -> Any:
        return x if factor == 1 else self.Mul(x, self.number(factor))

    def picked(self, *names: str) -> dict[str, Any]:
        return {name: self.attrs[name] for name in names if name in self.attrs}

    def refuse(self, **options: object) -> None:
        """Each of these that is true is something that the definition does not cover."""
        if used := [name for name, value in options.items() if value]:
            raise Unsupported(f"Lockstep has no reference for {self.facts} with {used[0]}.")

    def normalised(
        self, x: Any, axes: Sequence[int], dtype: DType, epsilon: float, centres: bool = True
    ) -> tuple[str, str, str]:
        """The result, the mean, and the inverse of the deviation. 16 bits become float32 inside."""
        wide = dtype if dtype.itemsize > 2 else FLOAT
        x, along = self.cast(x, wide), list(axes)
        mean = self.ReduceMean(x, along)
        x = self.Sub(x, mean) if centres else x
        variance = self.Add(self.ReduceMean(self.Mul(x, x), along), np.array(epsilon, wide))
        inverse = self.Reciprocal(self.Sqrt(variance))
        return self.cast(self.Mul(x, inverse), self.dtype), mean, inverse

    def quantised(self, steps: str, zero: str | None) -> Any:
        """`steps` are float32 or wider. The result has the op's own integer type."""
        whole = self.Round(steps)
        whole = self.Add(whole, self.CastLike(zero, whole)) if zero else whole
        return self.Saturate(whole, domain=OWN_DOMAIN, to=element_type(self.dtype))


Define = Callable[..., Any]
"""Takes a `Writer`, and each `Input` or `None`. Returns the name of each result, or of the one."""


def write(
    define: Define, facts: Facts, given: Sequence[TypeProto], made: Sequence[DType]
) -> Definition:
    inputs = [Input(f"input{at}") for at in range(len(given))]
    for name, own in zip(inputs, given, strict=True):
        name.dtype = dtype_of(own)
        name.shape = tuple(size.dim_value for size in own.tensor_type.shape.dim)
    writer, placed = Writer(facts, made), facts.placed(inputs)
    count = len(inspect.signature(define).parameters) - 1
    is_variadic = bool(define.__code__.co_flags & inspect.CO_VARARGS)
    writer.refuse(**{f"{len(placed)} inputs": len(placed) > count and not is_variadic})
    found = define(writer, *placed, *[None] * (count - is_variadic - len(placed)))
    found = [found] if isinstance(found, str) else found
    writer.refuse(**{f"{len(facts.node.output)} results": any(facts.node.output[len(found) :])})
    pairs = zip(found, facts.node.output, strict=False)
    wanted = [own for own, name in pairs if name]
    results = [writer.cast(own, dtype) for own, dtype in zip(wanted, made, strict=True)]
    return Definition(inputs, writer.nodes, results, {"": _OPSET})


def is_defined_by_onnx(facts: Facts) -> bool:
    schema = facts.schema
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))


def from_onnx(facts: Facts, given: Sequence[TypeProto]) -> Definition:
    """The function that ONNX's specification gives for the op."""
    schema: Any = facts.schema
    node = facts.node
    if schema.has_function:
        data = schema.get_function_with_opset_version(min(schema.function_opset_versions))
    else:
        types = [(own or TypeProto()).SerializeToString() for own in facts.placed(given)]
        types += [b""] * (len(node.input) - len(types))
        version = min(schema.context_dependent_function_opset_versions)
        data = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    if not data:
        raise Unsupported(f"ONNX does not define {facts} for these types and attributes.")
    function = FunctionProto.FromString(data)
    absent = {name for at, name in enumerate(function.input) if not facts.has_input(at)}
    for inner in all_nodes(function.node):
        inner.input[:] = ["" if name in absent else name for name in inner.input]
        for own in [own for own in inner.attribute if own.ref_attr_name]:
            if (value := facts.attributes.get(own.ref_attr_name)) is None:
                inner.attribute.remove(own)
            else:
                name = own.name
                own.CopyFrom(value)
                own.name = name
    arguments = [name for name in function.input if name not in absent]
    results = [name for at, name in enumerate(function.output) if facts.has_output(at)]
    return Definition(arguments, function.node, results, {"": _OPSET, **opsets_of(function)})


def _gemm(w: Writer, x: Input, y: Input, bias: Input | None) -> Any:
    product = w.scaled(w.Gemm(x, y, **w.picked("transA", "transB")), w.attrs.get("alpha", 1))
    beta = w.attrs.get("beta", 1)
    return w.plus(product, w.scaled(bias, beta) if bias and beta else None)


def _layer_norm(w: Writer, x: Input, scale: Input, bias: Input | None) -> Any:
    """ONNX's own definition takes the variance as a difference of two means, and loses digits."""
    axes = range(len(x.shape))[w.attrs.get("axis", -1) :]
    centres = w.facts.type == "LayerNormalization"
    result, mean, inverse = w.normalised(x, axes, x.dtype, w.attrs.get("epsilon", 1e-5), centres)
    return w.plus(w.Mul(result, scale), bias), *[mean] * centres, inverse


def _group_norm(w: Writer, x: Input, scale: Input, bias: Input) -> Any:
    """Before version 21 the scale and the bias are for each group, and then for each channel."""
    groups = w.attrs.get("num_groups", x.shape[1])
    grouped = w.Reshape(x, [x.shape[0], groups, math.prod(x.shape[1:]) // groups], allowzero=1)
    result = w.normalised(grouped, [2], x.dtype, w.attrs["epsilon"])[0]
    result = w.Reshape(
        result, [x.shape[0], *scale.shape, math.prod(x.shape[1:]) // scale.shape[0]], allowzero=1
    )
    result = w.Add(w.Mul(result, w.Unsqueeze(scale, [1])), w.Unsqueeze(bias, [1]))
    return w.Reshape(result, x.shape, allowzero=1)


def _norm(w: Writer, x: Input) -> Any:
    """`LpNormalization`. A row of zeros stays as it is."""
    kind = w.ReduceL1 if w.attrs["p"] == 1 else w.ReduceL2
    size = kind(x, [w.attrs["axis"]])
    return w.Where(w.Equal(size, w.number(0)), size, w.Div(x, size))


def _log_sum_exp(w: Writer, x: Input, axes: Input | None) -> Any:
    """ONNX's own definition overflows, as it does not take the largest value away first."""
    along, own = axes or w.attrs.get("axes"), w.picked("noop_with_empty_axes")
    wide = w.cast(x, FLOAT) if x.dtype.itemsize == 2 else x
    largest = w.ReduceMax(wide, along, **own)
    largest = w.Where(w.IsInf(largest), w.CastLike(np.float32(0), largest), largest)
    total = w.ReduceSum(w.Exp(w.Sub(wide, largest)), along, **own)
    return w.ReduceMax(w.Add(w.Log(total), largest), along, **own, **w.picked("keepdims"))


def _top_k(w: Writer, x: Input, k: Input | None) -> Any:
    order = list(range(len(x.shape)))
    order[w.attrs["axis"]], order[-1] = order[-1], order[w.attrs["axis"]]
    given = w.Transpose(x, perm=order), k or [w.attrs["k"]]
    found = w.TopK(*given, count=2, **w.picked("largest", "sorted"))
    return [w.Transpose(own, perm=order) for own in found]


def quantise(w: Writer, x: Input, scale: Input, zero: Input | None) -> Any:
    """16-bit floats are divided in their own type, unless `precision` names another."""
    dtype = dtype_of(
        helper.make_tensor_type_proto(w.attrs.get("precision") or element_type(scale.dtype), None)
    )
    own = {"domain": OWN_DOMAIN, **w.picked("axis", "block_size")}
    steps = w.Div(w.cast(x, dtype), w.cast(w.Spread(x, scale, **own), dtype))
    wide = w.cast(steps, FLOAT) if dtype.itemsize < 4 else steps
    return w.quantised(wide, zero and w.Spread(x, zero, **own))


def _quantise_dynamically(w: Writer, x: Input) -> Any:
    zero, one = np.float32(0), np.float32(1)
    low, high = w.Min(w.ReduceMin(x, keepdims=0), zero), w.Max(w.ReduceMax(x, keepdims=0), zero)
    scale = w.Where(w.Equal(low, high), one, w.Div(w.Sub(high, low), np.float32(255)))
    point = w.quantised(w.Div(w.Neg(low), scale), None)
    return w.quantised(w.Div(x, scale), point), scale, point


def requantised(w: Writer, total: str, scales: Sequence[str], scale: str, zero: str | None) -> Any:
    """For a sum of products of integers, whose two sides have these `scales`."""
    factor = w.Div(w.Mul(*(w.cast(own, FLOAT) for own in scales)), w.cast(scale, FLOAT))
    return w.quantised(w.Mul(w.cast(total, FLOAT), factor), zero)


def _quantised_matmul(w: Writer, *inputs: Input) -> Any:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    by_row = w.Unsqueeze(x_scale, [1]) if len(x_scale.shape) == 1 < x_scale.shape[0] else x_scale
    return requantised(w, w.MatMulInteger(x, y, x_zero, y_zero), [by_row, y_scale], scale, zero)


WINDOW = "auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"


def _quantised_conv(w: Writer, *inputs: Input) -> Any:
    x, x_scale, x_zero, weights, own_scale, own_zero, scale, zero, *bias = inputs
    total = w.ConvInteger(x, weights, x_zero, own_zero, **w.picked(*WINDOW))
    by_channel = [-1, *[1] * (len(x.shape) - 2)]
    total = w.plus(total, *(w.Reshape(own, by_channel) for own in bias))
    return requantised(w, total, [x_scale, w.Reshape(own_scale, by_channel)], scale, zero)


_GATES = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


class _Cell:
    """One direction of an RNN, a GRU or an LSTM."""

    def __init__(self, w: Writer, side: int, *parameters: Input | None) -> None:
        self._w, kind = w, w.facts.type
        own = (x and w.Gather(x, np.int64(side)) for x in parameters)
        self.weights, recurrent, bias, peepholes = own
        self._recurrent = w.Transpose(recurrent)
        biases: Any = w.Split(bias, count=2, num_outputs=2) if bias else (None, None)
        self.bias, self._bias = biases
        self._peepholes = w.Split(peepholes, count=3, num_outputs=3) if peepholes else [None] * 3
        named = [name.decode().capitalize() for name in w.attrs.get("activations", ())]
        self._gates = named[side * len(_GATES[kind]) :] or _GATES[kind]
        self.step: Callable[..., list[str]] = getattr(self, f"_{kind.lower()}")

    def _gate(self, number: int, x: str, clips: bool = True) -> Any:
        w, most = self._w, self._w.attrs.get("clip")
        x = w.Clip(x, w.number(-most), w.number(most)) if most and clips else x
        return getattr(w, self._gates[number])(x)

    def _from(self, hidden: str) -> Any:
        return self._w.plus(self._w.MatMul(hidden, self._recurrent), self._bias)

    def _parts(self, x: str, count: int) -> Any:
        return self._w.Split(x, count=count, num_outputs=count, axis=1)

    def _rnn(self, x: str, hidden: str) -> list[str]:
        return [self._gate(0, self._w.Add(x, self._from(hidden)))]

    def _gru(self, x: str, hidden: str) -> list[str]:
        w, given, kept = self._w, self._parts(x, 3), self._parts(self._from(hidden), 3)
        update, reset = (self._gate(0, w.Add(given[at], kept[at])) for at in (0, 1))
        if w.attrs["linear_before_reset"]:
            old = w.Mul(reset, kept[2])
        else:
            old = self._parts(self._from(w.Mul(reset, hidden)), 3)[2]
        new = w.Mul(w.Sub(w.number(1), update), self._gate(1, w.Add(given[2], old)))
        return [w.Add(new, w.Mul(update, hidden))]

    def _lstm(self, x: str, hidden: str, cell: str) -> list[str]:
        w = self._w
        parts = self._parts(w.Add(x, self._from(hidden)), 4)

        def gate(at: int, cell: str) -> Any:
            peephole = self._peepholes[at]
            return self._gate(0, w.plus(parts[at], peephole and w.Mul(peephole, cell)))

        taken = gate(0, cell)
        kept = w.Sub(w.number(1), taken) if w.attrs["input_forget"] else gate(2, cell)
        cell = w.Add(w.Mul(kept, cell), w.Mul(taken, self._gate(1, parts[3])))
        return [w.Mul(gate(1, cell), self._gate(2, cell, clips=False)), cell]


def _recurrent(w: Writer, x: Input, weights: Input, recurrent: Input, *others: Input | None) -> Any:
    bias, lengths, *first, peepholes = (*others, *[None] * 5)[:5]
    named = {name.decode().capitalize() for name in w.attrs.get("activations", ())}
    w.refuse(activations=named - {"Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"})
    is_batch_first, swap = w.attrs.get("layout", 0), {"perm": [1, 0, 2]}
    steps, batch = x.shape[1::-1] if is_batch_first else x.shape[:2]
    given, sides = w.Transpose(x, **swap) if is_batch_first else x, []
    sizes = (batch, weights.shape[0]) if is_batch_first else (weights.shape[0], batch)
    state_shape = [*sizes, recurrent.shape[2]]
    for own, shape in ((lengths, [batch]), *((own, state_shape) for own in first)):
        if own and list(own.shape) != shape:
            raise ValueError(f"It has an input of shape {list(own.shape)}, and needs {shape}.")
    lengths = lengths and w.Lengths(lengths, domain=OWN_DOMAIN, most=steps)
    for side in range(weights.shape[0]):
        cell, zeros = _Cell(w, side, weights, recurrent, bias, peepholes), w.number(0)
        state = [
            w.Gather(own, np.int64(side), axis=is_batch_first)
            if own
            else w.Expand(zeros, [batch, recurrent.shape[2]])
            for own in first[: 1 + (w.facts.type == "LSTM")]
        ]
        inputs = w.plus(w.MatMul(given, w.Transpose(cell.weights)), cell.bias)
        results = [""] * steps
        for at in range(steps)[:: -1 if side or w.attrs["direction"] == "reverse" else 1]:
            new = cell.step(w.Gather(inputs, np.int64(at)), *state)
            result = new[0]
            if lengths:
                goes_on = w.Unsqueeze(w.Greater(lengths, np.int32(at)), [1])
                new = [w.Where(goes_on, *pair) for pair in zip(new, state, strict=True)]
                result = w.Where(goes_on, result, zeros)
            state, results[at] = new, w.Unsqueeze(result, [0, 1])
        sides.append([w.Concat(*results, axis=0), *(w.Unsqueeze(own, [0]) for own in state)])
    whole, *last = (
        w.Concat(*own, axis=int(not at)) for at, own in enumerate(zip(*sides, strict=True))
    )
    if is_batch_first:
        return w.Transpose(whole, perm=[2, 0, 1, 3]), *(w.Transpose(own, **swap) for own in last)
    return whole, *last


DEFINITIONS: dict[str, Define] = {
    "DynamicQuantizeLinear": _quantise_dynamically,
    "Gemm": _gemm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "LpNormalization": _norm,
    "Mean": lambda w, *inputs: w.Div(w.Sum(*inputs), w.number(len(inputs))),
    "QLinearConv": _quantised_conv,
    "QLinearMatMul": _quantised_matmul,
    "QuantizeLinear": quantise,
    "ReduceLogSumExp": _log_sum_exp,
    "SimplifiedLayerNormalization": _layer_norm,
    "TopK": _top_k,
    **dict.fromkeys(_GATES, _recurrent),
}
