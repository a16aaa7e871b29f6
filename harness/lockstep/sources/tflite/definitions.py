"""Defines the LiteRT ops that do several things, such as a fused activation, in simpler ops.

The referee simulates rounding inside a definition. Backends always get the op itself.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array, DType
from lockstep.ir import rules
from lockstep.ir.ops import Block, Constant, Node, Op
from lockstep.ir.rules import Rule
from lockstep.sources.tflite import kernels

_ACTIVATIONS = {1: "RELU", 2: "RELU_N1_TO_1", 3: "RELU6", 4: "TANH"}


class Part(Op):
    """One step of a definition. It has the name of the whole."""

    def __init__(
        self, whole: Op, rule: Rule, function: Callable[..., Any], types: Sequence[DType]
    ) -> None:
        self.type, self.name, self.rule, self._function = whole.type, whole.name, rule, function
        self.input_types, self.output_types = types, whole.output_types[:1]
        self.attrs = whole.attrs

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        given = (x.astype(np.float32) if x.dtype == np.float16 else x for x in inputs)
        with np.errstate(all="ignore"):
            return [np.asarray(self._function(*given), self.output_types[0])]


class Writer:
    """Each op's name is a method that adds such a step, and returns the name of its result.

    An input is a name or a number.
    """

    def __init__(self, whole: Op, options: Any, shapes: Sequence[tuple[int, ...]]) -> None:
        self._whole, self.options, self.nodes = whole, options, list[Node]()
        self.arguments = [f"input{at}" for at in range(len(shapes))]
        self.shapes = dict(zip(self.arguments, shapes, strict=True))
        self._types = dict(zip(self.arguments, whole.input_types, strict=True))
        self.rounding: Mapping[str, Callable[[Array], Array]] = {}
        """For a quantised LSTM: how it rounds a `product`'s input, the `cell` and the `hidden`."""

    def _add(self, op: Op, inputs: Sequence[str]) -> str:
        self.nodes.append(Node(op, inputs, [name := f"step{len(self.nodes)}"]))
        self._types[name] = op.output_types[0]
        return name

    def step(self, rule: Rule, function: Callable[..., Any], *inputs: Any) -> str:
        dtype, name = self._whole.output_types[0], self._whole.name
        names = [
            x if isinstance(x, str) else self._add(Constant(name, np.array(x, dtype)), ())
            for x in inputs
        ]
        return self._add(Part(self._whole, rule, function, [self._types[n] for n in names]), names)

    def __getattr__(self, op_type: str) -> Callable[..., str]:
        rule, kernel = kernels.KERNELS[op_type]
        return functools.partial(self.step, rule, functools.partial(kernel, None))

    def activated(self, x: str) -> str:
        code = getattr(self.options, "fusedActivationFunction", 0)
        return str(getattr(self, _ACTIVATIONS[code])(x)) if code else x

    def rounded(self, what: str, x: str) -> str:
        return self.step(rules.MOVE, self.rounding[what], x) if what in self.rounding else x

    def product(self, x: str, weights: str) -> str:
        return self.step(rules.MATMUL, lambda a, b: a @ b.T, self.rounded("product", x), weights)

    def plus(self, x: str, *others: str | None) -> str:
        return functools.reduce(self.ADD, filter(None, others), x)

    def mean(self, x: str) -> str:
        return self.step(rules.MEAN, lambda a: a.mean(-1, float, keepdims=True), x)

    def block(self, result: str) -> Block:
        return Block(self.arguments, self.nodes, [result])


def _gelu(w: Writer, x: str) -> Any:
    if w.options and w.options.approximate:
        inner = w.ADD(x, w.MUL(w.MUL(w.SQUARE(x), x), 0.044715))
        share = w.TANH(w.MUL(inner, math.sqrt(2 / math.pi)))
    else:
        share = w.step(rules.ERF, kernels.erf, w.MUL(x, math.sqrt(0.5)))
    return w.MUL(w.MUL(x, 0.5), w.ADD(share, 1))


def _unit_length(w: Writer, x: str) -> Any:
    total = w.step(rules.SUM, lambda a: a.sum(-1, float, keepdims=True), w.SQUARE(x))
    return w.activated(w.DIV(x, w.MAXIMUM(w.SQRT(total), 1e-6)))


def _root_of_pool(w: Writer, x: str) -> Any:
    rule, kernel = kernels.KERNELS["AVERAGE_POOL_2D"]
    return w.activated(w.SQRT(w.step(rule, functools.partial(kernel, w.options), w.SQUARE(x))))


def _over_time(w: Writer, x: str, step: Callable[[str], str]) -> str:
    """Runs `step` on each time's input in turn, and stacks its results."""
    if len(w.shapes[x]) == 2:
        return step(x)
    axis = int(not w.options.timeMajor)
    pickers = (functools.partial(np.take, indices=n, axis=axis) for n in range(w.shapes[x][axis]))
    results = [step(w.step(rules.MOVE, picker, x)) for picker in pickers]
    return w.step(rules.MOVE, lambda *parts: np.stack(parts, axis), *results)


def _rnn(w: Writer, x: str, weights: str, recurrent: str, bias: str, hidden: str) -> Any:
    def step(given: str) -> str:
        nonlocal hidden
        hidden = w.activated(w.plus(w.product(given, weights), w.product(hidden, recurrent), bias))
        return hidden

    return _over_time(w, x, step)


def _lstm(w: Writer, x: str, *others: Any) -> Any:
    """Each kind of weight is given for the input gate, the forget gate, the cell and the output."""
    own: list[Any] = [*others, *[None] * 4]
    weights, recurrent, biases, norms = own[:4], own[4:8], own[11:15], own[19:23]
    peepholes, (projection, shift) = [*own[8:10], None, own[10]], own[15:17]
    sizes = [(-1, w.shapes[recurrent[1]][axis]) for axis in (1, 0)]
    hidden, cell = (
        w.step(rules.MOVE, functools.partial(np.reshape, shape=size), state)
        for size, state in zip(sizes, own[17:19], strict=True)
    )

    def clipped(value: str, most: float) -> Any:
        return w.MINIMUM(w.MAXIMUM(value, -most), most) if most else value

    def gate(at: int, given: str) -> Any:
        terms = w.product(given, weights[at]), w.product(hidden, recurrent[at])
        total = w.plus(*terms, peepholes[at] and w.MUL(cell, peepholes[at]))
        if norms[at]:
            total = w.SUB(total, w.mean(total))
            total = w.MUL(w.MUL(total, w.RSQRT(w.ADD(w.mean(w.SQUARE(total)), 1e-8))), norms[at])
        return w.plus(total, biases[at])

    def step(given: str) -> str:
        nonlocal hidden, cell
        kept = w.LOGISTIC(gate(1, given))
        taken = w.LOGISTIC(gate(0, given)) if weights[0] else w.SUB(1, kept)
        total = w.ADD(w.MUL(kept, cell), w.MUL(taken, w.activated(gate(2, given))))
        cell = w.rounded("cell", clipped(total, w.options.cellClip))
        result = w.MUL(w.LOGISTIC(gate(3, given)), w.activated(cell))
        if projection:
            result = clipped(w.plus(w.product(result, projection), shift), w.options.projClip)
        hidden = w.rounded("hidden", result)
        return hidden

    return _over_time(w, x, step)


RECURRENT: dict[str, Callable[..., Any]] = {
    "LSTM": _lstm,
    "RNN": _rnn,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    "UNIDIRECTIONAL_SEQUENCE_RNN": _rnn,
}

DEFINITIONS: dict[str, Callable[..., Any]] = {
    "GELU": _gelu,
    "HARD_SWISH": lambda w, x: w.MUL(x, w.RELU_0_TO_1(w.ADD(w.DIV(x, 6), 0.5))),
    "L2_NORMALIZATION": _unit_length,
    "L2_POOL_2D": _root_of_pool,
    "SQUARED_DIFFERENCE": lambda w, x, y: w.SQUARE(w.SUB(x, y)),
    **RECURRENT,
}
