"""The nodes of an ONNX graph, as a block that the interpreter can run and cut."""

from __future__ import annotations

import copy
import functools
import itertools
import os
import re
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper

from lockstep.arrays import Array, DType, is_inexact, is_real_float, widen
from lockstep.errors import first_line
from lockstep.ir import grids, rules
from lockstep.ir.interpreter import Interpreter
from lockstep.ir.ops import (
    HANDLE,
    Block,
    Constant,
    Indexing,
    Node,
    Op,
    ProgramError,
    Role,
    Site,
    Tensor,
    Trait,
    Turn,
    Turns,
    rule_for,
)
from lockstep.ir.sites import site_among
from lockstep.sources.onnx import definitions, kernels, microsoft, nodes, op_rules
from lockstep.sources.onnx.evaluator import Kernel
from lockstep.sources.onnx.nodes import OWN_DOMAIN, Facts, Invalid, Opsets, Unsupported

LEAST_WEIGHTS = 64
"""A constant with more values than this is a weight, and a smaller one is a literal."""

_MAX_SHAPES = 16
"""How many sets of shapes an op's definition is remembered for."""

_COUNTS_BEYOND = "ceil_mode", "count_include_pad"

_DEFINITIONS = {**definitions.DEFINITIONS, **microsoft.DEFINITIONS}

Types = MutableMapping[str, TypeProto]


class NodeOp(Op):
    """Its inputs are those that the node has, and then the values that its subgraphs capture."""

    def __init__(self, facts: Facts, given: Sequence[TypeProto], made: Sequence[TypeProto]) -> None:
        self.facts, self.type, self.name = facts, facts.type, facts.node.name
        self.input_types = [*map(nodes.dtype_of, given)]
        self.output_types = [*map(nodes.dtype_of, made)]
        self.traits, self.result_names = (
            op_rules.traits_of(facts),
            [*filter(None, facts.node.output)],
        )

    @functools.cached_property
    def site(self) -> Site | None:  # type: ignore[override]
        """PyTorch's exporters keep each node's stack, in one of these two places."""
        node = self.facts.node
        text = "".join([node.doc_string, *(own.value for own in node.metadata_props)])
        frames = re.findall(r'File "([^"]+)", line (\d{1,9})', text)[::-1]
        frames += re.findall(r"^(\S+\.py)\((\d{1,9})\): ", text, re.MULTILINE)
        return site_among((file, int(line)) for file, line in frames)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return [tensor.value for tensor in Interpreter().step(self, [*map(Tensor, inputs)])]

    def unrounded(self) -> Op:
        if not any(map(_is_half, (*self.input_types, *self.output_types))) or self.regions:
            return self
        other = copy.copy(self)
        other.input_types, other.output_types = (
            [definitions.FLOAT if _is_half(dtype) else dtype for dtype in side]
            for side in (self.input_types, self.output_types)
        )
        return other

    def failure(self, error: Exception) -> ProgramError:
        return ProgramError(f"{self.facts}: {first_line(error.__cause__ or error)}", self.name)

    def indexing(self, inputs: Sequence[Array]) -> Indexing:
        if self.role is Role.COMPOSITE:
            table = 1 + self.facts.has_input(1)
            return Indexing(0, len(inputs[table]), table)
        if self.type == "OneHot":
            return Indexing(0, int(inputs[1].item()), None)
        if self.type == "GatherND":
            indexed = inputs[0].shape[self.facts.attrs.get("batch_dims", 0) :]
            return Indexing(1, min(indexed[: inputs[1].shape[-1]], default=0), 0)
        return Indexing(1, inputs[0].shape[self.facts.attrs["axis"]], 0)


class Simple(NodeOp):
    """An op that has a kernel."""

    @functools.cached_property
    def _kernel(self) -> Kernel:
        return kernels.kernel_for(self.facts, [*self.input_types, *self.output_types])

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        # NumPy compares float16 values several times slower than it widens them.
        is_picked = self.rule is rules.PICK and self.type != "Clip"  # Its limits go by its type.
        is_moved = self.rule.kind is rules.Kind.MOVEMENT and not is_picked
        if not is_moved and self.rule is not rules.OPAQUE:
            pairs = zip(inputs, self.input_types, strict=True)
            inputs = [x.astype(np.float32) if _is_half(dtype) else x for x, dtype in pairs]
        try:
            with np.errstate(all="ignore"):
                found = self._kernel(self.facts, *self.facts.placed(inputs))
                found = found if isinstance(found, tuple) else (found,)
                return [_typed(*pair) for pair in zip(found, self.output_types, strict=True)]
        except Exception as error:  # The evaluator raises whatever NumPy does, and asserts too.
            raise self.failure(error) from None

    def widened(self) -> Op:
        return self if self.rule is rules.BITCAST else super().widened()

    def decision_inputs(self, inputs: Sequence[Array]) -> Sequence[Array]:
        if self.rule in (rules.ARGMAX, rules.ARGMIN):
            return [inputs[0], np.asarray(self.facts.attrs["axis"], np.int32)]
        return inputs if self.facts.attrs.get("largest", True) else [-inputs[0]]

    def undefined(self, inputs: Sequence[Any]) -> str | None:
        if self.type in ("Div", "Mod") and inputs[1].dtype.kind in "iu" and not inputs[1].all():
            return "divides an integer by zero"
        if self.rule is rules.MEAN and not inputs[0].size:
            return "takes the mean of no values"
        if self.rule is rules.RESAMPLE and inputs[0].dtype.kind in "iu":
            return "interpolates integers, which it may round or truncate"
        if self.type == "Dropout" and self.facts.has_output(1) and self.facts.version < 12:
            return "returns a mask, though it drops nothing"
        if self.rule is rules.AVERAGE_POOL and all(map(self.facts.attrs.get, _COUNTS_BEYOND)):
            return "may or may not count the places of a window that lie beyond its padding"
        if self.type == "TopK" and not self.facts.attrs.get("sorted", True):
            return "may give its values in any order"
        if self.rule is rules.PICK and is_real_float(inputs[0].dtype) and np.isnan(inputs[0]).any():
            return "picks among values of which some are NaN"
        return super().undefined(inputs)


def _is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_real_float(dtype)


def _typed(value: Any, dtype: DType) -> Any:
    if dtype == HANDLE:
        return value
    if dtype == np.float16 and getattr(value, "dtype", None) == np.float32 and value.size > 4096:
        value = grids.rounded_to_float16(value)  # NumPy is very slow to round to subnormals.
    return (
        nodes.encoded(np.asarray(value))
        if dtype.kind == "O"
        else np.asarray(value).astype(dtype, copy=False)
    )


class Defined(NodeOp):
    """An op that simpler ones define, for the shapes that it is given."""

    role, rule = Role.COMPOSITE, rules.COMPOSITE

    def __init__(self, facts: Facts, given: Sequence[TypeProto], made: Sequence[TypeProto]) -> None:
        super().__init__(facts, given, made)
        self._blocks: dict[object, Block] = {}
        if microsoft.may_quantise_inputs(facts):
            self.role, self.rule, self.traits = Role.COMPUTE, rules.UNLISTED, Trait.QUANTISES

    def leeway(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        """For `MatMulNBits`, whose input may be rounded to 1/127 of each row's largest value."""
        placed, x = [*self.facts.placed(inputs), None][:4], widen(inputs[0])
        grid, whole = microsoft.few_bits(self.facts, *placed[1:])
        (exact,) = self.widened().run([widen(v) if is_inexact(v.dtype) else v for v in inputs])
        step = np.abs(x).max(-1, keepdims=True, initial=0) / 127
        deviation = step / 12**0.5 * np.linalg.norm(grid.real(whole), axis=0)
        return exact, grids.DEVIATIONS * deviation + np.abs(
            np.spacing(exact.astype(inputs[0].dtype))
        )

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        results = Interpreter().call(self.callee(inputs), [*map(Tensor, inputs)])
        return [tensor.value for tensor in results]

    def callee(self, inputs: Sequence[Array]) -> Block:
        if (key := (*self.input_types, *(x.shape for x in inputs))) not in self._blocks:
            if len(self._blocks) >= _MAX_SHAPES:
                del self._blocks[next(iter(self._blocks))]
            try:
                self._blocks[key] = self._define([x.shape for x in inputs])
            except (Invalid, Unsupported, LookupError, ValueError, ZeroDivisionError) as error:
                raise self.failure(error) from None
        return self._blocks[key]

    def _define(self, shapes: Sequence[Sequence[int]]) -> Block:
        given = [*map(nodes.tensor_type, self.input_types, shapes)]
        if define := _DEFINITIONS.get(self.type):
            own = definitions.write(define, self.facts, given, self.output_types)
        else:
            own = definitions.from_onnx(self.facts, given)
        for node in nodes.all_nodes(own.nodes):
            node.name = self.name
        types = dict(zip(own.arguments, map(nodes.without_shape, given), strict=True))
        builder = Builder(own.opsets, types)
        builder.add_nodes(own.nodes)
        return Block(own.arguments, builder.nodes, own.results)


class Borrowed(NodeOp):
    """An op that the reference has no kernel for. ONNX Runtime runs it, with its optimiser off."""

    rule, borrowed_from = rules.OPAQUE, "onnxruntime"

    def __init__(self, facts: Facts, types: Mapping[str, TypeProto]) -> None:
        """Raises `Unsupported` if ONNX Runtime lacks it too."""
        self._given = {name: types[name] for name in nodes.reads(facts.node)}
        self.facts = facts
        made = [_type_named(own.type) for own in self._session.get_outputs()]
        super().__init__(facts, [types[name] for name in nodes.reads(facts.node)], made)
        self.made = made

    @functools.cached_property
    def _session(self) -> Any:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        node = self.facts.node
        taken = [helper.make_value_info(*item) for item in self._given.items()]
        made = [*map(helper.make_empty_tensor_value_info, filter(None, node.output))]
        imports = [helper.make_opsetid(*item) for item in self.facts.opsets.items()]
        model = helper.make_model(
            helper.make_graph([node], "one", taken, made), opset_imports=imports, ir_version=10
        )
        try:
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.log_severity_level, options.intra_op_num_threads = 4, 1
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            return onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
        except Exception:  # Its errors have no common base of their own.
            raise Unsupported(
                f"Neither Lockstep nor ONNX Runtime can run the op {self.facts}."
            ) from None

    def widened(self) -> Op:
        return self

    def unrounded(self) -> Op:
        return self

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        given = (nodes.decoded(x) if isinstance(x, np.ndarray) else x for x in inputs)
        try:
            found = self._session.run(
                None, dict(zip(nodes.reads(self.facts.node), given, strict=True))
            )
        except Exception as error:
            raise self.failure(error) from None
        return [*map(_typed, found, self.output_types)]


def _type_named(name: str) -> TypeProto:
    """From ONNX Runtime's name of a type, such as `seq(tensor(float))`."""
    kind, _, inner = name.removesuffix(")").partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(_type_named(inner))
    return helper.make_tensor_type_proto(TensorProto.DataType.Value(inner.upper()), None)


class Branch(NodeOp):
    role, rule = Role.IF, rules.FUNCTION

    def is_true(self, condition: Array) -> bool:
        """It is one value, of any rank."""
        if condition.size != 1:
            raise self.failure(ValueError(f"Its condition has {condition.size} values."))
        return bool(condition.item())


class Repeat(NodeOp):
    """A `Loop` or a `Scan`. Its body takes the number of the turn first, and the captures last."""

    role, rule = Role.REPEAT, rules.FUNCTION
    empty: Sequence[Array]
    """What it gives for each result that is stacked from the turns, if there is no turn."""

    def turns(self, inputs: list[Tensor]) -> Turns:
        facts, count = self.facts, sum(map(bool, self.facts.node.input))
        carried = len(self.output_types) - len(self.empty)
        state: list[Tensor]
        if is_loop := self.type == "Loop":
            placed: list[Any] = [*facts.placed(inputs), None, None]
            most, proceed, *state = placed[: 2 + carried]
            numbers = range(most.array.item()) if most else itertools.count()
            state, fixed = [proceed or Tensor(np.True_), *state], inputs[count:]
        else:
            most, proceed, state, fixed = None, None, inputs[:carried], inputs[carried:]
            axis = facts.attrs.get("scan_input_axes", [0])[0]
            numbers = range(fixed[0].array.shape[axis])
        stacks: list[list[Tensor]] = [[] for _ in self.empty]
        for number in numbers:
            if proceed and not state[0].array.item():
                break
            given = [Tensor(np.int64(number)), *state, *fixed]
            results = yield Turn(
                self.regions[0], given, f"turn {number}", [most, proceed and state[0]]
            )
            state = results[: len(state)]
            for stack, result in zip(stacks, results[len(state) :], strict=True):
                stack.append(result)
        stacked = []
        for at, stack in enumerate(stacks):
            given = stack[::-1] if _nth(facts, "scan_output_directions", at) else stack
            if given:
                given = yield Turn(self._joining(at, len(given)), given, "the joining of the turns")
            stacked += given or [Tensor(self.empty[at])]
        yield Turn(None, [], "", [most, proceed and state[0]])
        return [*state[is_loop:], *stacked]

    def _joining(self, at: int, count: int) -> Block:
        names, axis = [f"turn{n}" for n in range(count)], _nth(self.facts, "scan_output_axes", at)
        builder = Builder(
            self.facts.opsets, dict.fromkeys(names, nodes.tensor_type(self.empty[at].dtype))
        )
        builder.add(helper.make_node("Concat", names, ["all"], f"{self.name}/all", axis=axis))
        return Block(names, builder.nodes, ["all"])


def _nth(facts: Facts, name: str, at: int) -> int:
    """An item of a list that is all zeros by default."""
    return facts.attrs[name][at] if name in facts.attrs else 0


class Builder:
    """Turns nodes into ops, and works out the type of each value on the way."""

    def __init__(self, opsets: Opsets, types: Types) -> None:
        self.nodes, self.types, self._opsets = list[Node](), types, opsets
        self._literals: dict[str, Array] = {}

    def add_graph(self, graph: GraphProto) -> list[str]:
        """Returns the names of its results."""
        if graph.sparse_initializer:
            raise Unsupported("Lockstep has no reference for sparse initializers.")
        for tensor in graph.initializer:
            self.constant(tensor.name, tensor.name, nodes.to_array(tensor))
        self.add_nodes(graph.node)
        self._known("The graph", results := [value.name for value in graph.output])
        return results

    def add_nodes(self, given: Sequence[NodeProto]) -> None:
        for node in given:
            self.add(node)

    def constant(self, name: str, output: str, value: Array) -> str:
        op = Constant(name, value)
        if value.size > LEAST_WEIGHTS and is_inexact(value.dtype):
            op.traits = Trait.WEIGHT
        self.nodes.append(Node(op, (), [output]))
        self.types[output], self._literals[output] = nodes.tensor_type(value.dtype), value
        return output

    def _known(self, reader: object, names: Sequence[str]) -> list[TypeProto]:
        if missing := [name for name in names if name not in self.types]:
            raise Invalid(f'{reader} uses "{missing[0]}", which nothing makes.')
        return [self.types[name] for name in names]

    def add(self, node: NodeProto) -> None:
        facts, outputs = Facts(node, self._opsets), [*filter(None, node.output)]
        given = self._known(facts, inputs := nodes.reads(node))
        op: NodeOp
        if facts.type == "Constant":
            self.constant(node.name, outputs[0], kernels.constant_of(facts))
            return
        if facts.type == "If":
            inner = [self._inside(facts.attrs[f"{n}_branch"], {}) for n in ("then", "else")]
            made = [inner[0][0].types[name] for name in inner[0][1]]
            op = Branch(facts, given, made)
            op.regions = [Block(inputs[1:], own.nodes, results) for own, results in inner]
        elif facts.type == "Loop" or (facts.type == "Scan" and facts.version > 8):
            op, made = self._repeat(facts, given)
        else:
            try:
                op = self._op(facts, given, made := _result_types(facts, given))
            except Unsupported:
                op = Borrowed(facts, self.types)
                made = op.made
        if len(made) != len(outputs):
            raise Invalid(f"{facts} names {len(outputs)} results, and has {len(made)}.")
        self.nodes.append(Node(op, inputs, outputs))
        self.types.update(zip(outputs, made, strict=True))

    def _op(self, facts: Facts, given: Sequence[TypeProto], made: Sequence[TypeProto]) -> NodeOp:
        op = Simple(facts, given, made)
        types = [*op.input_types, *op.output_types]
        listed = op_rules.rule_of(facts, types, self._literals)
        rounds = any(map(is_inexact, types)) and HANDLE not in types
        is_defined = facts.type in _DEFINITIONS or definitions.is_defined_by_onnx(facts)
        if not listed and is_defined and (rounds or not facts.schema):
            return Defined(facts, given, made)
        op.rule = rule_for(listed, op.input_types, op.output_types)
        op.attrs = op_rules.attrs_of(facts)
        if not listed and (rounds or facts.node.domain):
            kernels.kernel_for(facts, types)  # The evaluator lacks some of the rarer ops.
        return op

    def _inside(self, graph: GraphProto, types: Types) -> tuple[Builder, list[str]]:
        inner = Builder(self._opsets, ChainMap(types, self.types))
        return inner, inner.add_graph(graph)

    def _helper(self, op_type: str, name: str, *inputs: str, **attrs: Any) -> str:
        self.add(helper.make_node(op_type, inputs, [name], name, **attrs))
        return name

    def _repeat(self, facts: Facts, given: Sequence[TypeProto]) -> tuple[Repeat, list[TypeProto]]:
        graph, stem, is_loop = facts.attrs["body"], facts.node.name, facts.type == "Loop"
        names, placed = [value.name for value in graph.input], facts.placed(given)
        if is_loop and not (facts.has_input(0) or facts.has_input(1)):
            raise Invalid(f"{facts} has neither a count nor a condition, so it never ends.")
        scanned = 0 if is_loop else facts.attrs["num_scan_inputs"]
        state = placed[2:] if is_loop else placed[: len(placed) - scanned]
        wholes = [f"{stem}/scanned{at}" for at in range(scanned)]
        arguments = names if is_loop else [f"{stem}/turn", *names[: len(state)], *wholes]
        first = [nodes.tensor_type(np.dtype(kind)) for kind in (np.int64, bool)[: 1 + is_loop]]
        if len(arguments) != len(types := [*first, *(state if is_loop else placed)]):
            raise Invalid(f"{facts} and its body take different numbers of inputs.")
        inner = Builder(
            self._opsets, ChainMap(dict(zip(arguments, types, strict=True)), self.types)
        )
        for at, whole in enumerate(wholes):
            index = arguments[0]
            if _nth(facts, "scan_input_directions", at):
                last = inner.constant(f"{whole}/last", f"{whole}/last", np.array(-1))
                index = inner._helper("Sub", f"{whole}/index", last, index)
            axis = _nth(facts, "scan_input_axes", at)
            inner._helper("Gather", names[len(state) + at], whole, index, axis=axis)
        results, kept, empty = inner.add_graph(graph), len(state) + is_loop, []
        for at, value in enumerate(graph.output[kept:]):
            name, axes = f"{stem}/stacked{at}", [_nth(facts, "scan_output_axes", at)]
            if self._opsets[""] < 13:
                inner._helper("Unsqueeze", name, value.name, axes=axes)
            else:
                along = inner.constant(f"{name}/axes", f"{name}/axes", np.array(axes))
                inner._helper("Unsqueeze", name, value.name, along)
            sizes = [size.dim_value for size in value.type.tensor_type.shape.dim]
            results[kept + at] = name
            empty.append(np.zeros([0, *sizes], nodes.dtype_of(inner.types[name])))
        made = [inner.types[name] for name in results[is_loop:]]
        op = Repeat(facts, given, made)
        op.regions, op.empty = (
            [Block([*arguments, *nodes.captures(facts.node)], inner.nodes, results)],
            empty,
        )
        return op, made


def _result_types(facts: Facts, given: Sequence[TypeProto]) -> list[TypeProto]:
    if facts.type == "ai.onnx.ml.ZipMap":
        return [given[0]]
    if facts.node.domain == OWN_DOMAIN and facts.type in kernels.KERNELS:
        own = facts.attrs.get("to")
        return [helper.make_tensor_type_proto(own, None) if own else given[-1]]
    if facts.schema and not nodes.subgraphs(facts.node):
        return nodes.result_types(facts, given)
    if not facts.schema and (facts.type in _DEFINITIONS or facts.type in kernels.KERNELS):
        return microsoft.result_types(facts, given)
    raise Unsupported(f"Lockstep has no reference for the op {facts}.")
