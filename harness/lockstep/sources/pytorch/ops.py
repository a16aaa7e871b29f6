"""The nodes of a graph, as a block that the interpreter can run and cut."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from lockstep.arrays import Array, DType, dtype_name, dtype_named, is_inexact, wide_type
from lockstep.errors import first_line
from lockstep.ir import ops, rules
from lockstep.ir.interpreter import Interpreter
from lockstep.ir.ops import Block, Constant, Indexing, NoKernel, Op, ProgramError, Role, Site
from lockstep.ir.rules import Decision, Kind
from lockstep.sources.pytorch import code, definitions, graphs, op_rules, tensors
from lockstep.sources.pytorch.graphs import Graph, Node

_MAX_SHAPES, _MAX_DEPTH = 16, 8
"""How many sets of shapes an op's definition is remembered for, and how far definitions nest."""

_FLOAT32 = np.dtype(np.float32)

_QUANTISED = (
    "a backend runs quantised ops in integers, and rounds their biases too. Give the float module, "
    "with the quantised file as its candidate"
)

_KEEP_THEIR_INPUTS = rules.CAST, rules.SCATTER_ADD, rules.UNLISTED, rules.COMPOSITE


class AtenOp(Op):
    """Its inputs are the node's, in the order that its rule reads them. For a two-sided rule, a
    Python number among the node's arguments is an input too."""

    def __init__(
        self, node: Node, types: Sequence[DType], made: Sequence[DType], depth: int
    ) -> None:
        self.node, self.type, self.name = node, node["op"], node["name"]
        self.input_types, self.output_types, self._stated = list(types), list(made), list(made)
        self.site = Site(*node["site"]) if node["site"] else None
        self.traits, self.own = op_rules.traits_of(node), graphs.named_arguments(node)
        self.short_name, self._depth = op_rules.short_name(node), depth
        has_complex = any(dtype.kind == "c" for dtype in types)
        self.listed = op_rules.rule_of(node, {**self.own, "is_complex": has_complex})
        self.places: list[int | None] = [*range(len(types))]
        """For each input: its place among the node's, or `None` for a number."""
        self.numbers: dict[int, int] = {}
        """For each of the node's arguments that is such a number, the input that it is."""
        if self.short_name == "copy":
            self._put_first([1, 0])
        self.rule = ops.rule_for(self.listed, self.input_types, made)
        self.attrs = op_rules.attrs_of(node, self.rule, self.own)
        self._blocks: dict[object, Block] = {}

    def _put_first(self, order: Sequence[int]) -> None:
        self.places = list(order)
        self.input_types = [self.input_types[at] for at in order]

    def lift_numbers(self) -> dict[int, Array]:
        """Makes its two sides its inputs. Returns each number, rounded as PyTorch rounds it."""
        sides, types, found = self.node["args"][:2], list[DType](), dict[int, Array]()
        if self.rule not in op_rules.TWO_SIDED or len(sides) < 2:
            return found
        given, self.places = self.input_types, []
        for side in (1, 0) if self.short_name == "rsub" else (0, 1):
            own = sides[side] if isinstance(sides[side], dict) else {}
            self.places.append(at := own.get("tensor", own.get("number")))
            if at is None:
                self.numbers[side] = len(types)
                found[len(types)] = self._rounded(graphs.decoded(sides[side], max), given)
            types.append(found[len(types)].dtype if at is None else given[at])
        self.input_types = types
        return found

    def _rounded(self, number: complex, given: Sequence[DType]) -> Array:
        """Arithmetic on 16-bit tensors takes a number in float32."""
        floats = [*filter(is_inexact, [*self.output_types, *given])]
        if not (floats or isinstance(number, float)):
            return np.asarray(number)
        dtype = next(iter(floats), _FLOAT32)
        with np.errstate(all="ignore"):
            value = np.asarray(number).astype(complex if isinstance(number, complex) else float)
            own = value.astype(
                dtype if dtype.kind == value.dtype.kind or value.dtype.kind == "f" else complex
            )
            is_cast = self.rule.decision not in (None, Decision.QUOTIENT)
            is_kept = dtype.itemsize > 2 or is_cast or own == value
            return own if is_kept else value.astype(_FLOAT32)

    @functools.cached_property
    def common_type(self) -> DType | None:
        """The float type that it computes in, if it first casts some input that may round."""
        rule, types = self.rule, self.input_types
        is_plain = rule.kind in (Kind.MOVEMENT, Kind.RANDOM, Kind.OPAQUE)
        if (is_plain and rule not in op_rules.TWO_SIDED) or rule in _KEEP_THEIR_INPUTS:
            return None
        if not (floats := [*filter(is_inexact, [*self.output_types[:1], *types])]):
            return None
        if rule not in op_rules.TWO_SIDED:
            return None if not types or is_inexact(types[0]) else floats[0]
        common = max(floats, key=lambda own: own.itemsize) if is_plain else floats[0]
        rounds = any(not is_inexact(own) or own.itemsize > common.itemsize for own in types)
        return common if rounds else None

    def as_composite(self) -> None:
        self.inner_rule, self.rule, self.role = self.rule, rules.COMPOSITE, Role.COMPOSITE

    def _whole(self) -> AtenOp:
        other = copy.copy(self)
        other.role, other.rule = Role.COMPUTE, self.inner_rule
        return other

    def callee(self, inputs: Sequence[Array]) -> Block:
        """In its own types it runs as one kernel, as it does in the user's module."""
        is_narrow = any(is_inexact(x.dtype) and x.dtype != wide_type(x.dtype) for x in inputs)
        small = [x.item() if x.size == 1 and not is_inexact(x.dtype) else x.shape for x in inputs]
        floats = [inputs[n].item() for n in self._number_inputs if is_inexact(inputs[n].dtype)]
        if (key := is_narrow or (*small, *floats)) not in self._blocks:
            if len(self._blocks) >= _MAX_SHAPES:
                del self._blocks[next(iter(self._blocks))]
            define = self._with_casts if self.listed else functools.partial(self._defined, inputs)
            self._blocks[key] = (not is_narrow and define()) or _alone(self._whole())
        return self._blocks[key]

    @functools.cached_property
    def _number_inputs(self) -> list[int]:
        taken = {own["number"] for own in graphs.references_of(self.node) if "number" in own}
        return [at for at, place in enumerate(self.places) if place in taken]

    def _with_casts(self) -> Block:
        op, common = self._whole(), self.common_type
        assert common is not None
        given, nodes = [f"in{at}" for at in range(len(self.input_types))], []
        taken, op.input_types = list(given), list(self.input_types)
        for at, dtype in enumerate(self.input_types[: 2 if op.rule in op_rules.TWO_SIDED else 1]):
            if dtype != common:
                taken[at], op.input_types[at] = f"cast{at}", common
                made = graphs.plain_node(
                    "aten._to_copy.default", self.name, [{"tensor": 0}], [""], dtype_name(common)
                )
                nodes.append(ops.Node(AtenOp(made, [dtype], [common], 0), [given[at]], [taken[at]]))
        results = [f"out{at}" for at in range(len(self.output_types))]
        return Block(given, [*nodes, ops.Node(op, taken, results)], results)

    def _defined(self, inputs: Sequence[Array]) -> Block | None:
        """Every op inside rounds to this op's own type, as on a backend that has no such op."""
        own = next(filter(is_inexact, [*self.output_types, *self.input_types]))
        is_wide = own == wide_type(own)
        graph = self._depth < _MAX_DEPTH and definitions.definition_of(self.node, inputs, is_wide)
        if not graph:
            return None
        narrow = {"float32": own} if own.itemsize == 2 else {}
        nodes = [{**node, "name": self.name} for node in graph["nodes"]]
        return block_of({**graph, "nodes": nodes}, self.input_types, narrow, self._depth + 1)[0]

    def widened(self) -> Op:
        if self.type.startswith("quantized_decomposed.quantize"):
            raise ProgramError(_QUANTISED, self.name)
        is_fixed = self.rule is rules.BITCAST or self.short_name == "nan_to_num"
        return self if is_fixed or self.rule.kind is Kind.OPAQUE else super().widened()

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        if self.role is not Role.COMPUTE:
            return [own.value for own in Interpreter().step(self, [*map(ops.Tensor, inputs)])]
        node, by_place = self.node, dict(zip(self.places, inputs, strict=True))

        def refer(kind: str, own: Any) -> Any:
            if kind == "graph":
                return code.function_of(own)
            return by_place[own].item() if kind == "number" else tensors.to_tensor(by_place[own])

        args = [self._as_typed(graphs.decoded(own, refer)) for own in node["args"]]
        kwargs = {
            k: self._as_typed(graphs.decoded(own, refer)) for k, own in node["kwargs"].items()
        }
        target: Any = graphs.target_of(node["op"])
        for side, at in self.numbers.items():
            if inputs[at].dtype != wide_type(inputs[at].dtype):
                continue  # Only the referee changes a number.
            args[side] = tensors.to_tensor(inputs[at]) if inputs[at].ndim else inputs[at].item()
            target = getattr(target, "overloadpacket", target) if inputs[at].ndim else target
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                found = target(*args, **kwargs)
            results = [definitions.picked(found, place) for place in node["picks"]]
        except Exception as error:
            kind = NoKernel if isinstance(error, NotImplementedError) else ProgramError
            raise kind(f"{self.type}: {first_line(error)}", self.name) from None
        is_empty = op_rules.is_uninitialised(node)
        with np.errstate(all="ignore"):
            arrays = (tensors.to_array(x) if torch.is_tensor(x) else np.asarray(x) for x in results)
            pairs = zip(arrays, self.output_types, strict=True)
            return [np.zeros(x.shape, t) if is_empty else x.astype(t, copy=False) for x, t in pairs]

    def _as_typed(self, value: Any) -> Any:
        """An argument, for the types that the op has now."""
        if not self.output_types or not is_inexact(own := self.output_types[0]):
            return value
        if isinstance(value, torch.dtype) and self.rule is not rules.BITCAST:
            is_alike = value.is_complex if own.kind == "c" else value.is_floating_point
            return tensors.torch_type(own) if is_alike else value
        if isinstance(value, float) and op_rules.FILLS.search(self.short_name):
            with np.errstate(all="ignore"):
                rounded = np.asarray(value).astype(self._stated[0]).real.astype(float).item()
            return rounded if np.isfinite(rounded) else value
        return value

    def decision_inputs(self, inputs: Sequence[Array]) -> Sequence[Array]:
        if self.rule in (rules.ARGMAX, rules.ARGMIN):
            is_flat = self.own["dim"] is None or not inputs[0].ndim
            axis = np.asarray(0 if is_flat else self.own["dim"], np.int32)
            return [inputs[0].reshape(-1) if is_flat else inputs[0], axis]
        is_rising = self.rule is rules.TOP_K and not self.own.get(
            "largest", self.own.get("descending")
        )
        return [-inputs[0]] if is_rising else inputs

    def indexing(self, inputs: Sequence[Array]) -> Indexing:
        if self.short_name == "one_hot":
            return Indexing(0, self.own["num_classes"], None)
        return Indexing(1, (inputs[0].shape or (1,))[self.own.get("dim", 0)], 0)

    def undefined(self, inputs: Sequence[Any]) -> str | None:
        name, own = self.short_name, self.own
        if name in ("topk", "sort", "argsort", "kthvalue", "median", "mode") and not own.get(
            "stable"
        ):
            if not own.get("sorted", True):
                return "may give its values in any order"
            if self.rule is not rules.PICK and _has_equals(inputs[0], own.get("dim", -1)):
                return "may give the indices of equal values in any order"
        if name in ("scatter", "index_put", "index_copy", "put") and self.rule is rules.MOVE:
            if self._writes_twice(inputs):
                return "writes to one index twice"
        if name.removeprefix("_").removeprefix("linalg_") in ("svd", "eigh", "eig", "qr"):
            return "leaves the signs of its vectors open"
        return super().undefined(inputs)

    def _writes_twice(self, inputs: Sequence[Array]) -> bool:
        indices = [x for x in inputs[1:-1] or inputs[1:] if x.dtype.kind in "iu"]
        if self.short_name == "scatter":
            return _has_equals(indices[0], self.own["dim"])
        places = np.stack(np.broadcast_arrays(*indices, 0), -1).reshape(-1, len(indices) + 1)
        return len(np.unique(places, axis=0)) < len(places)


def _has_equals(values: Array, axis: int) -> bool:
    ordered = np.sort(np.moveaxis(np.atleast_1d(values).astype(float), axis, -1))
    return bool((ordered[..., 1:] == ordered[..., :-1]).any())


def _alone(op: AtenOp) -> Block:
    taken = [f"in{at}" for at in range(len(op.input_types))]
    made = [f"out{at}" for at in range(len(op.output_types))]
    return Block(taken, [ops.Node(op, taken, made)], made)


def _only_used(node: Node) -> Node:
    """A result that nothing takes may be anything, such as a statistic that only training needs."""
    if len(node["picks"]) < 2 or node["op"].startswith("higher_order"):
        return node
    kept = [at for at, pick in enumerate(node["picks"]) if pick in node["used"]]
    if op_rules.rule_of(node, graphs.named_arguments(node)) is rules.TOP_K:
        kept = [0, 1]
    return {
        **node,
        **{key: [node[key][at] for at in kept] for key in ("outputs", "picks", "types")},
    }


def block_of(
    graph: Graph, types: Sequence[DType], renamed: Mapping[str, DType] | None = None, depth: int = 0
) -> tuple[Block, list[DType]]:
    """For arguments of these types. Also gives those of its results.

    `renamed` has the type that some of the graph's types stand for.
    """
    known, nodes = dict(zip(graph["arguments"], types, strict=True)), list[ops.Node]()
    for node in map(_only_used, graph["nodes"]):
        given = [known[name] for name in node["inputs"]]
        made = [(renamed or {}).get(name) or dtype_named(name) for name in node["types"]]
        op, outputs = AtenOp(node, given, made, depth), list(node["outputs"])
        numbers = op.lift_numbers()
        inputs = [
            f"{outputs[0]}.number{at}" if place is None else node["inputs"][place]
            for at, place in enumerate(op.places)
        ]
        for at, value in numbers.items():
            nodes.append(ops.Node(Constant(f"{op.name}:number", value), (), [inputs[at]]))
        is_unlisted = op.rule is rules.UNLISTED and not op.listed and op.short_name
        if op.common_type is not None or (is_unlisted and any(map(is_inexact, made))):
            op.as_composite()
        _open_regions(op, outputs)
        nodes.append(ops.Node(op, inputs, outputs))
        known.update(zip(outputs, op.output_types, strict=True))
    return Block(graph["arguments"], nodes, graph["results"]), [known[n] for n in graph["results"]]


def _open_regions(op: AtenOp, outputs: list[str]) -> None:
    """For a branch or a loop whose operands are all inputs. Any other runs whole."""
    args, types = op.node["args"], op.input_types
    inner = [own["graph"] for own in graphs.references(args) if "graph" in own]
    if op.type == "higher_order.cond" and len(types) == len(args[3]) + 1:
        op.role, op.regions = Role.IF, [block_of(own, types[1:])[0] for own in inner]
    elif op.type == "higher_order.while_loop" and len(types) == len(args[2]) + len(args[3]):
        # The interpreter hands every operand from turn to turn.
        body = {**inner[1], "results": inner[1]["results"] + inner[1]["arguments"][len(args[2]) :]}
        op.role, op.regions = Role.LOOP, [block_of(own, types)[0] for own in (inner[0], body)]
        outputs += [f"{op.name}.operand{at}" for at in range(len(args[3]))]
        op.output_types = list(types)
    else:
        return
    op.rule = rules.FUNCTION


def graph_of(block: Block) -> Graph:
    """The inverse of `block_of`, for a block that was cut from one."""
    nodes, same = [], dict[str, str]()
    for op, inputs, outputs in block.nodes:
        if isinstance(op, AtenOp):
            given = {at: same.get(name, name) for at, name in zip(op.places, inputs, strict=True)}
            count, site = len(op.node["picks"]), op.site
            same.update(zip(outputs[count:], inputs[count:], strict=False))
            node = {**op.node, "name": op.name, "outputs": list(outputs[:count])}
            node["inputs"] = [given[at] for at in range(len(op.node["inputs"]))]
            nodes.append(node | {"site": site and [site.file, site.line, site.code]})
    results = [same.get(name, name) for name in block.results]
    return {"arguments": list(block.arguments), "nodes": nodes, "results": results}
