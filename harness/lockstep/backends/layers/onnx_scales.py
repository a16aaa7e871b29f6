"""Reads the scales and zero points of a quantised `.onnx` file, and writes its nodes in float.

ONNX keeps them as inputs of the nodes that use them, where a `.tflite` file has them on the tensor.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from lockstep.arrays import Array

MOVES_VALUES = frozenset(
    """Concat DepthToSpace Expand Flatten Gather Identity MaxPool Reshape Slice SpaceToDepth Split
    Squeeze Tile Transpose Unsqueeze""".split()
)
"""These take integers or floats alike, and their results keep the first input's scale."""

_ONE, _TWO = ((0,), 3), ((0, 3), 6)
_INTEGER_NODES: Mapping[str, tuple[str, tuple[int, ...], int | None]] = {
    "QuantizeLinear": ("Identity", (), 1),
    "DequantizeLinear": ("Identity", (0,), None),
    "QGemm": ("Gemm", (0, 3), 7),
    **{f"QLinear{name}": (name, *_TWO) for name in ("Add", "Conv", "MatMul", "Mul")},
    **{
        f"QLinear{name}": (name, *_ONE)
        for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
}
"""The float op, the places of the integer inputs, and the place of the result's scale. A scale
and a zero point follow each integer input."""

_BIAS_PLACES = {"QLinearConv": 8, "QGemm": 6}
_NOT_IN_FLOAT = "channels_last", "opset", "saturate", "output_dtype", "block_size"


@dataclass(frozen=True)
class Scale:
    step: Array
    zero: Array
    """Its type is that of the integers. Both broadcast to the tensor."""

    def real(self, stored: Array) -> Array:
        if stored.dtype.kind == "f":
            return stored
        return np.asarray((stored.astype(np.float32) - self.zero.astype(np.float32)) * self.step)

    def stored(self, real: Array) -> Array:
        limits = np.iinfo(self.zero.dtype)
        steps = np.clip(np.round(real / self.step) + self.zero, limits.min, limits.max)
        return np.asarray(steps).astype(self.zero.dtype)


@dataclass(frozen=True)
class Blocks:
    """A weight that has a scale for each block of its values, or fewer than 8 bits for each."""

    steps: Array
    """Its whole numbers, one for each value."""
    limits: tuple[int, int]
    scale: Scale
    store: Callable[[Array], Array]
    """Gives such numbers the form that they have in the file."""


def _unpacked(stored: Array, bits: int) -> Array:
    parts = stored[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return np.asarray(parts.reshape(len(stored), -1))


def _of_matmul(node: Any, stored: Array, step: Array, zero: Array | None) -> Blocks:
    """For `MatMulNBits`, which has a row for each result, and several numbers in each byte."""
    bits, rows, depth = (_attribute(node, *own) for own in (("bits", 4), ("N", 1), ("K", 1)))
    whole, block = (
        _unpacked(stored.reshape(rows, -1), bits),
        np.arange(depth) // _attribute(node, "block_size", 1),
    )
    step = step.reshape(rows, -1)
    zero = np.full(step.shape, 2 ** (bits - 1)) if zero is None else zero.reshape(rows, -1)
    zero = _unpacked(zero, bits) if zero.dtype == np.uint8 else zero

    def store(steps: Array) -> Array:
        parts = np.hstack([steps.T, whole[:, depth:]]).reshape(*stored.shape, -1)
        return np.asarray((parts << np.arange(0, 8, bits)).sum(-1), np.uint8)

    scale = Scale(step[:, block].T, zero[:, block].T)
    return Blocks(whole[:, :depth].T.astype(np.int16), (0, 2**bits - 1), scale, store)


def _of_dequantise(node: Any, stored: Array, step: Array, zero: Array | None) -> Blocks:
    axis, block = _attribute(node, "axis", 1), _attribute(node, "block_size", 0)

    def spread(value: Array) -> Array:
        if block:
            return np.asarray(value.take(np.arange(stored.shape[axis]) // block, axis))
        return value.reshape(() if value.size == 1 else (-1, *[1] * (~axis % stored.ndim)))

    limits = ml_dtypes.iinfo(stored.dtype)
    scale = Scale(spread(step), np.zeros(()) if zero is None else spread(zero.astype(np.int16)))
    ends = int(limits.min), int(limits.max)
    return Blocks(stored.astype(np.int16), ends, scale, lambda steps: steps.astype(stored.dtype))


def _layout(node: Any) -> tuple[str, Sequence[int], int | None] | None:
    if node.op_type == "QLinearConcat":
        return "Concat", range(2, len(node.input), 3), 0
    return _INTEGER_NODES.get(node.op_type)


def _attribute(node: Any, name: str, default: int) -> int:
    return int(next((own.i for own in node.attribute if own.name == name), default))


class Scales:
    """`value_of` gives a constant's value, or `None` for a tensor that is no constant."""

    def __init__(
        self, graph: Any, computed: Collection[str], value_of: Callable[[str], Array | None]
    ) -> None:
        self._value_of = value_of
        self.activations: dict[str, Scale] = {}
        self.weights: dict[str, Scale] = {}
        self.steps: set[str] = set()
        """The constants that are scales or zero points."""
        self._in_blocks: dict[str, Any] = {}
        """The node that reads each weight that is `Blocks`."""
        self._makers = {name: node for node in graph.node for name in node.output}
        self._users = {name: node for node in graph.node for name in node.input}
        edges = {value.name for value in graph.output}
        for node in (node for node in graph.node if node.output):
            if self._has_blocks(node):
                self._in_blocks[node.input[node.op_type == "MatMulNBits"]] = node
                self.steps.update(node.input[1 + (node.op_type == "MatMulNBits") :][:2])
                continue
            _, places, result = _layout(node) or ("", (), None)
            for place in places:
                self._add_weight(node, place)
            if node.op_type in ("MatMulInteger", "ConvInteger"):
                self._add_dynamic_weight(node)
            scale = self._scale(node.input[result : result + 2]) if result is not None else None
            if node.op_type in MOVES_VALUES:
                scale = self.activations.get(node.input[0])
            if scale and scale.step.size == 1 and node.output[0] in computed:
                names = node.output if node.op_type == "Split" else node.output[:1]
                self.activations.update({name: scale for name in names if name not in edges})

    def _has_blocks(self, node: Any) -> bool:
        if node.op_type != "DequantizeLinear" or (stored := self._value_of(node.input[0])) is None:
            return bool(node.op_type == "MatMulNBits")
        is_narrow = stored.dtype.kind == "V"
        return "int" in stored.dtype.name and bool(is_narrow or _attribute(node, "block_size", 0))

    def blocks_of(self, name: str) -> Blocks | None:
        """They are unpacked on each use, as they take several times the file's memory."""
        if not (node := self._in_blocks.get(name)):
            return None
        is_matmul = node.op_type == "MatMulNBits"
        stored, step, zero = map(self._value_of, [*node.input[is_matmul:], ""][:3])
        if stored is None or step is None:
            return None
        return (_of_matmul if is_matmul else _of_dequantise)(
            node, stored, step.astype(np.float32), zero
        )

    def _scale(
        self, names: Sequence[str], like: Array | None = None, axis: int = 0
    ) -> Scale | None:
        step, zero, *_ = *(self._value_of(name) for name in names), None, None
        if step is None or step.ndim > 1 or (zero is None and any(names[1:])):
            return None
        self.steps.update(names)
        zero = np.zeros(step.shape, np.uint8) if zero is None else zero
        if zero.dtype.kind not in "iu":
            return None
        shape = [1] * like.ndim if like is not None and step.size > 1 else []
        if like is not None and shape:
            shape[axis % like.ndim] = -1
        elif step.size > 1:
            return None
        return Scale(step.reshape(shape), np.resize(zero, step.size).reshape(shape))

    def _add_weight(self, node: Any, place: int) -> None:
        name = node.input[place]
        if (maker := self._makers.get(name)) and maker.op_type == "Gather":
            name = maker.input[0]  # An embedding table's rows are dequantised after the lookup.
        axes = {"QLinearConv": 0, "QGemm": 1 - _attribute(node, "transB", 0)}
        axis = _attribute(node, "axis", 1) if node.op_type == "DequantizeLinear" else -1
        if (stored := self._value_of(name)) is not None and stored.dtype.kind in "iu":
            names = node.input[place + 1 : place + 3]
            if scale := self._scale(names, stored, axes.get(node.op_type, axis)):
                self.weights[name] = scale

    def _add_dynamic_weight(self, node: Any) -> None:
        """The integer product is cast, and multiplied by the product of both sides' scales."""
        cast = self._users.get(node.output[0])
        product = cast and self._users.get(cast.output[0])
        factors = (self._makers.get(name) for name in (product.input if product else ()))
        names = (name for own in factors if own and own.op_type == "Mul" for name in own.input)
        name = next((name for name in names if self._value_of(name) is not None), None)
        if name and (stored := self._value_of(node.input[1])) is not None:
            axis = 0 if node.op_type == "ConvInteger" else -1
            if scale := self._scale([name, *node.input[3:4]], stored, axis):
                self.weights[node.input[1]] = scale

    def in_float(
        self, node: Any, stored: Callable[[str], Array | None]
    ) -> tuple[str, list[str], list[Any], dict[str, Array]] | None:
        """The op, inputs, attributes and constants of a node's float form, if it has one."""
        if not (layout := _layout(node)) or _attribute(node, "channels_last", 0):
            return None
        op, places, result = layout
        names = [node.input[place] for place in places or [0]]
        is_known = all(name in self.activations or name in self.weights for name in names)
        if (places and not is_known) or (
            result is not None and node.output[0] not in self.activations
        ):
            return None
        values = {name: stored(name) for name in names if name in self.weights}
        constants = {n: self.weights[n].real(v) for n, v in values.items() if v is not None}
        bias = "".join(node.input[_BIAS_PLACES.get(node.op_type, len(node.input)) :][:1])
        if bias and (value := stored(bias)) is not None:
            first, second = ((self.activations | self.weights)[n].step.reshape(-1) for n in names)
            constants[bias] = np.asarray(value * first * second, np.float32)
        attributes = [a for a in node.attribute if op != "Identity" and a.name not in _NOT_IN_FLOAT]
        return op, [*names, *filter(None, [bias])], attributes, constants
