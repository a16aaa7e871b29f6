"""Rewrites a quantised graph so that its ops take and give the real numbers that it stands for.

ONNX keeps a scale and a zero point as inputs of each node that uses a tensor. Here they become the
`grids` of float ops. A node that is not understood stays as it is, and gets its integers.
"""

from __future__ import annotations

import copy
import functools
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
from onnx import helper

from lockstep.arrays import Array, DType
from lockstep.errors import first_line
from lockstep.ir import grids, rules
from lockstep.ir.grids import Grid
from lockstep.ir.ops import Block, Constant, Node, Op, ProgramError, Role, Trait
from lockstep.sources import windows
from lockstep.sources.onnx import kernels, microsoft, nodes
from lockstep.sources.onnx.definitions import FLOAT
from lockstep.sources.onnx.ops import Builder, NodeOp

_MOVES = frozenset(
    """DepthToSpace Expand Flatten Gather Identity MaxPool Reshape Slice SpaceToDepth Split Squeeze
    Tile Transpose Unsqueeze""".split()
)
"""These take integers or floats alike, and their results keep the first input's scale."""

_INTEGER_OPS: Mapping[str, tuple[str, tuple[int, ...], int]] = {
    "QGemm": ("Gemm", (0, 3), 7),
    "QLinearConv": ("Conv", (0, 3), 6),
    "QLinearMatMul": ("MatMul", (0, 3), 6),
    **microsoft.IN_FLOAT,
    "QLinearSoftmax": ("Softmax", (0,), 3),
}
_BIAS_PLACES = {"QLinearConv": 8, "QGemm": 6}


class Real(Op):
    """It stands for a node, and has its name. `function` gives its one result with no rounding."""

    def __init__(self, like: Op, function: Callable[..., Any], count: int, dtype: DType) -> None:
        self.type, self.name, self.site, self._function = like.type, like.name, like.site, function
        self.rule, self.result_names = rules.UNLISTED, like.result_names
        self.input_types, self.output_types = [FLOAT] * count, [dtype]
        self.quantises_input, self._rounds = False, True

    def unrounded(self) -> Op:
        other = copy.copy(self)
        other._rounds = False
        return other

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        given = [x.astype(np.float32, copy=False) for x in inputs]
        if self.quantises_input and self._rounds:
            given[0] = grids.rounded_to_8_bits(given[0], None)
        try:
            result = np.asarray(self._function(*given))
        except (ValueError, IndexError) as error:
            raise ProgramError(
                f'{self.type} "{self.name}": {first_line(error)}', self.name
            ) from None
        if grid := self.grids.get(0):
            low, high = (grid.real(np.array(end)) for end in grid.limits)
            if self._rounds:
                result = grid.rounded(result)
            elif not low:  # ONNX Runtime's quantiser drops a Relu or a Relu6, as the range does it.
                result = np.clip(result, 0, 6 if abs(high - 6) < grid.step else np.inf)
        return [result.astype(self.output_types[0], copy=False)]


def rewritten(block: Block, constants: Mapping[str, Array]) -> Block:
    own = _Rewriter(ChainMap({}, dict(constants)))
    for node in block.nodes:
        own.add(node)
    wanted, kept = set(block.results), []
    for node in reversed(own.nodes):
        if not wanted.isdisjoint(node.outputs):
            kept.append(node)
            wanted.update(node.inputs)
    return Block(block.arguments, kept[::-1], block.results)


class _Rewriter:
    def __init__(self, known: MutableMapping[str, Array]) -> None:
        self.nodes, self._known = list[Node](), known
        self._makers: dict[str, Node] = {}
        self._reals: dict[str, tuple[str, Grid]] = {}
        """For an integer value: the name of the real one, and the grid that it was written with."""

    def add(self, node: Node) -> None:
        op = node.op
        self._makers.update(dict.fromkeys(node.outputs, node))
        if isinstance(op, Constant):
            self._known[node.outputs[0]] = op.value
        elif op.regions:
            op = copy.copy(op)
            op.regions = [
                rewritten(own, {n: v for n, v in self._known.items() if n in node.inputs})
                for own in op.regions
            ]
        elif isinstance(op, NodeOp) and self._rewrite(
            op, op.facts.placed(node.inputs), node.outputs
        ):
            return
        self.nodes.append(node._replace(op=op))

    def _rewrite(self, op: NodeOp, names: list[Any], outputs: Sequence[str]) -> bool:
        kind, names = op.facts.node.op_type, [*names, *[None] * 9]
        if kind == "QuantizeLinear" and all(own in self._known for own in filter(None, names)):
            self._known[outputs[0]] = op.run([self._known[own] for own in filter(None, names)])[0]
        elif kind == "QuantizeLinear":
            grid = self._grid(names[1], names[2], op.output_types[0])
            return bool(grid) and self._emit(op, lambda x: x, [(names[0], None)], outputs[0], grid)
        elif kind == "DequantizeLinear":
            own = op.facts.attrs
            if real := self._read(op, names[:3], own.get("axis", 1), own.get("block_size", 0)):
                self._emit(op, lambda x: x, [real], outputs[0])
                made = self.nodes[-1].op
                made.rule = rules.MOVE
                made.role = made.role if real[1] else Role.FORWARD
                return True
        elif kind in _MOVES and names[0] in self._reals and len({*op.output_types}) == 1:
            return self._move(op, [*filter(None, names)], outputs)
        elif kind == "Mul":
            return self._scaled_product(op, names[:2], outputs[0])
        elif kind == "DynamicQuantizeMatMul":
            return self._dynamic(op, names[0], names[1:4], names[4], outputs[0])
        elif kind == "MatMulIntegerToFloat" and (
            x := self._quantised_now(names[0], names[2], names[4])
        ):
            return self._dynamic(op, x, names[1:6:2], names[6], outputs[0])
        elif kind == "MatMulNBits":
            return self._few_bits(op, names, outputs[0])
        elif kind in _INTEGER_OPS or kind == "QLinearConcat":
            return self._integer_op(op, names, outputs[0])
        return False

    def _grid(self, scale: str, zero: str | None, dtype: DType, *spreading: Any) -> Grid | None:
        """`spreading` are the shape, the axis and the block of a weight that has several scales."""
        if "int" not in dtype.name or not all(own in self._known for own in (scale, zero or scale)):
            return None
        step, point = self._known[scale], self._known[zero] if zero else np.zeros(())
        if not spreading:
            return Grid.of(step.reshape(()), point.reshape(()), dtype) if step.size == 1 else None
        point = np.broadcast_to(point, step.shape) if point.size == 1 < step.size else point
        return Grid.of(grids.spread(step, *spreading), grids.spread(point, *spreading), dtype)

    def _weight(self, name: str, real: Array) -> str:
        op = Constant(name, real)
        op.traits = Trait.WEIGHT
        self.nodes.append(Node(op, (), [own := f"real {len(self.nodes)} {name}"]))
        return own

    def _read(
        self, op: Op, names: Sequence[Any], axis: int, block: int = 0
    ) -> tuple[str, Grid | None] | None:
        """The real value that a node takes with this scale and zero point, and a weight's grid."""
        name, scale, zero = names
        if (stored := self._known.get(name)) is not None:
            grid = self._grid(scale, zero, stored.dtype, stored.shape, axis, block)
            return (self._weight(name, grid.real(stored)), grid) if grid else None
        if not (maker := self._makers.get(name)):
            return None
        if not (
            grid := self._grid(scale, zero, maker.op.output_types[list(maker.outputs).index(name)])
        ):
            return None
        if name not in self._reals and maker.op.type == "Gather" and maker.inputs[0] in self._known:
            table = maker.inputs[0]  # An embedding table's rows are dequantised after the lookup.
            self._reals[table] = self._weight(table, grid.real(self._known[table])), grid
            self._move(maker.op, maker.inputs, maker.outputs, is_lookup=True)
        if name not in self._reals:
            return None
        real, written = self._reals[name]
        if not written.is_like(grid):
            factor, shift = grid.step / written.step, (written.zero - grid.zero) * grid.step
            self._emit(
                op, lambda x: x * factor + shift, [(real, None)], real := f"{real} for {op.name}"
            )
        return real, None

    def _emit(
        self,
        like: Op,
        function: Callable[..., Any],
        inputs: Sequence[tuple[str, Grid | None]],
        output: str,
        grid: Grid | None = None,
        quantises_input: bool = False,
    ) -> bool:
        dtype = like.output_types[0]
        op = Real(like, function, len(inputs), FLOAT if "int" in dtype.name else dtype)
        op.input_grids = {at: own for at, (_, own) in enumerate(inputs) if own}
        op.grids, op.quantises_input = {0: grid} if grid else {}, quantises_input
        self.nodes.append(
            Node(op, [name for name, _ in inputs], [f"real {output}" if grid else output])
        )
        if grid:
            self._store(like, output, grid, dtype)
        return True

    def _store(self, like: Op, name: str, grid: Grid, dtype: DType) -> None:
        """Makes the integers too. That is dropped again if nothing takes them."""
        self._reals[name] = f"real {name}", grid
        self.nodes.append(Node(Real(like, grid.whole, 1, dtype), [f"real {name}"], [name]))

    def _move(
        self, op: Op, names: Sequence[str], outputs: Sequence[str], is_lookup: bool = False
    ) -> bool:
        (real, grid), moved = self._reals[names[0]], copy.copy(op)
        moved.input_types, moved.output_types = [FLOAT, *op.input_types[1:]], [FLOAT] * len(outputs)
        moved.input_grids = {0: grid} if is_lookup else {}
        moved.grids = {} if is_lookup else dict.fromkeys(range(len(outputs)), grid)
        self.nodes.append(Node(moved, [real, *names[1:]], [f"real {name}" for name in outputs]))
        for name in outputs:
            if is_lookup:
                self._reals[name] = f"real {name}", grid
            else:
                self._store(op, name, grid, op.output_types[0])
        return True

    def _integer_op(self, op: NodeOp, names: list[Any], output: str) -> bool:
        kind, own = op.facts.node.op_type, op.facts.attrs
        count = len(op.facts.node.input)
        name, places, result = _INTEGER_OPS.get(kind, ("Concat", tuple(range(2, count, 3)), 0))
        axis = {"QLinearConv": 0, "QGemm": 1 - own.get("transB", 0)}.get(kind, -1)
        grid = (
            self._grid(names[result], names[result + 1], op.output_types[0])
            if names[result]
            else None
        )
        read = [self._read(op, names[at : at + 3], axis) for at in places]
        inputs = [found for found in read if found]
        if own.get("channels_last") or len(inputs) < len(read) or (names[result] and not grid):
            return False
        if bias := names[_BIAS_PLACES.get(kind, -1)]:
            if bias not in self._known:
                return False
            first, second = (self._known[names[at + 1]].reshape(-1) for at in places)
            step = first * second * np.float32(own.get("alpha", 1))
            units = Grid.of(step, None, self._known[bias].dtype)
            inputs.append((self._weight(bias, units.real(self._known[bias])), units))
        node = helper.make_node(name, [str(at) for at in range(len(inputs))], ["y"], op.name)
        node.attribute.extend(microsoft.float_attributes(op.facts))
        opset = own.get("opset", 19) if name == "Softmax" else 19
        builder = Builder({"": opset}, dict.fromkeys(node.input, nodes.tensor_type(FLOAT)))
        builder.add(node)
        return self._emit(op, lambda *x: builder.nodes[0].op.run(x)[0], inputs, output, grid)

    def _quantised_now(self, *names: str | None) -> str | None:
        """The float that one `DynamicQuantizeLinear` has made these three values of."""
        maker = self._makers.get(names[0] or "")
        is_dynamic = maker and maker.op.type == "DynamicQuantizeLinear"
        return maker.inputs[0] if maker and is_dynamic and tuple(maker.outputs) == names else None

    def _scaled_product(self, op: Op, names: Sequence[str], output: str) -> bool:
        """For an integer product that is cast, and multiplied by the product of its two scales."""
        makers = {own.op.type: own for own in map(self._makers.get, names) if own}
        if makers.keys() != {"Cast", "Mul"}:
            return False
        product = self._makers.get(makers["Cast"].inputs[0])
        if not product or product.op.type not in ("MatMulInteger", "ConvInteger"):
            return False
        assert isinstance(product.op, NodeOp)
        x, weights, x_zero, zero = [*product.op.facts.placed(product.inputs), None, None][:4]
        x_scale, scale = sorted(makers["Mul"].inputs, key=self._known.__contains__)
        like = copy.copy(product.op)
        like.output_types, like.result_names = op.output_types, op.result_names
        if real := self._quantised_now(x, x_scale, x_zero):
            return self._dynamic(like, real, [weights, scale, zero], None, output)
        # The rows of a quantised table go straight into a product.
        rows = self._read(like, [x, x_scale, x_zero], -1) if x not in self._known else None
        return bool(
            rows and self._dynamic(like, rows[0], [weights, scale, zero], None, output, False)
        )

    def _dynamic(
        self,
        op: NodeOp,
        x: str,
        weights: Sequence[Any],
        bias: str | None,
        output: str,
        quantises_input: bool = True,
    ) -> bool:
        is_conv = op.type == "ConvInteger"
        scale = self._known.get(weights[1], np.zeros(()))
        if weights[0] not in self._known or (is_conv and scale.size > 1 == scale.ndim):
            return False  # Such a scale is for the last axis of the result.
        if not (real := self._read(op, weights, 0 if is_conv else -1)):
            return False
        function = functools.partial(windows.convolve, op.facts.attrs) if is_conv else _product
        inputs = [(x, None), real, *([(bias, None)] if bias else [])]
        return self._emit(op, function, inputs, output, None, quantises_input)

    def _few_bits(self, op: NodeOp, names: list[Any], output: str) -> bool:
        """`MatMulNBits` has a row for each result, and several numbers in each byte."""
        if names[4] or not all(own in self._known for own in filter(None, names[1:4])):
            return False
        grid, whole = microsoft.few_bits(op.facts, *(self._known.get(own) for own in names[1:4]))
        inputs = [(names[0], None), (self._weight(names[1], grid.real(whole)), grid)]
        inputs += [(names[5], None)] if names[5] else []
        return self._emit(op, _product, inputs, output)


def _product(x: Array, weights: Array, bias: Array | None = None) -> Any:
    found = kernels.matmul(x, weights)
    return found if bias is None else found + bias
