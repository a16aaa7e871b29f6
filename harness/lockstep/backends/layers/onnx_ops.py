"""Runs the nodes of an `.onnx` file one at a time, each as a small model of its own."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array
from lockstep.backends import onnx_runtime
from lockstep.backends.layers.file_graph import (
    FileGraph,
    FileOp,
    FileTensor,
    Key,
    Weight,
    half_steps,
    moved_by_rounding,
)
from lockstep.backends.layers.onnx_scales import MOVES_VALUES, Scales


def _subgraphs(node: Any) -> list[Any]:
    own = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return own + [inner for graph in own for n in graph.node for inner in _subgraphs(n)]


def _literal(node: Any) -> list[Any]:
    return [a.t for a in node.attribute if node.op_type == "Constant" and a.HasField("t")]


def _make_initializers(graph: Any) -> None:
    """Some exporters keep weights in `Constant` nodes. This moves those among the others."""
    others = [node for node in graph.node if not _literal(node)]
    for node in graph.node:
        for tensor in _literal(node):
            tensor.name = node.output[0]
            graph.initializer.append(tensor)
    del graph.node[:]
    graph.node.extend(others)


def _reads(node: Any) -> list[str]:
    """A loop's or a branch's body may use any name from outside it."""
    inner = (name for graph in _subgraphs(node) for n in graph.node for name in n.input)
    return [name for name in dict.fromkeys([*node.input, *inner]) if name]


class OnnxGraph(FileGraph):
    accelerator = "ONNX Runtime's graph optimisations"

    def __init__(self, executable: onnx_runtime.OnnxExecutable) -> None:
        self._executable, self._onnx = executable, onnx_runtime.import_extra("onnx")
        self._model = onnx_runtime.parse(executable.model)
        self._optimise, self._seed = executable.optimise, -1
        self._is_float = False
        self._sessions: dict[Any, Any] = {}
        graph = self._model.graph
        _make_initializers(graph)
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs, self.outputs = executable.input_names, executable.output_names
        self._fixed: dict[str, int] = {}
        """The node that makes each tensor that no input changes."""
        self.ops = ops = list[FileOp]()
        computed = set(executable.input_names)
        for index, node in enumerate(graph.node):
            outputs = tuple(filter(None, node.output))
            if given := tuple(name for name in _reads(node) if name in computed):
                ops.append(FileOp(node.op_type, given, outputs, index, node.name))
                computed.update(outputs)
            else:
                self._fixed.update(dict.fromkeys(outputs, index))
        self._scales = Scales(graph, computed, self._value_of)
        self.tensors = {name: self._describe(name) for name in computed}

    def _value_of(self, name: str) -> Array | None:
        tensor = self._constants.get(name)
        return None if tensor is None else self._onnx.numpy_helper.to_array(tensor)

    def _describe(self, name: str) -> FileTensor:
        if not (scale := self._scales.activations.get(name)):
            return FileTensor(name)
        step, zero, limits = float(scale.step), int(scale.zero), np.iinfo(scale.zero.dtype)
        return FileTensor(name, step, (limits.min - zero) * step, (limits.max - zero) * step)

    def _changed(self, optimise: bool, seed: int, is_float: bool = False) -> OnnxGraph:
        other = copy.copy(self)
        other._optimise, other._seed, other._sessions = optimise, seed, {}
        other._is_float = is_float
        return other

    def plain(self) -> FileGraph:
        return self._changed(False, -1)

    def run_plain(self, inputs: Sequence[Array]) -> Sequence[Array]:
        whole = copy.copy(self._executable)
        whole.session = onnx_runtime.open_session(whole.model, optimise=False)
        return whole.run(inputs)

    def in_float(self) -> FileGraph:
        """An op that works out its own scale for each call still rounds."""
        return self._changed(self._optimise, -1, True) if self._scales.activations else self

    def rounded_again(self, seed: int, corrected: Collection[Key]) -> FileGraph:
        return self._changed(self._optimise, seed, True)

    @property
    def hides_ranges(self) -> bool:
        inner = (n for node in self._model.graph.node for g in _subgraphs(node) for n in g.node)
        return any(node.op_type == "QuantizeLinear" for node in inner)

    def _nodes_for(self, op: FileOp) -> list[Any]:
        nodes, found = self._model.graph.node, [op.index]
        for index in found:
            makers = (self._fixed[name] for name in _reads(nodes[index]) if name in self._fixed)
            found += [maker for maker in dict.fromkeys(makers) if maker not in found]
        return [nodes[index] for index in sorted(found)]

    def _constants_of(self, nodes: Sequence[Any]) -> list[Any]:
        names = dict.fromkeys(name for node in nodes for name in _reads(node))
        return [self._constants[name] for name in names if name in self._constants]

    def _inner_constants(self, nodes: Sequence[Any]) -> Iterator[Any]:
        for node in nodes:
            yield from _literal(node)
            yield from (tensor for graph in _subgraphs(node) for tensor in graph.initializer)

    def weights_of(self, op: FileOp) -> Sequence[Weight]:
        if op.type in ("LSTM", "GRU"):
            return []  # ONNX has the gates in another order, so they would seem to differ.
        nodes = self._nodes_for(op)
        tensors = *self._constants_of(nodes), *self._inner_constants(nodes)
        found = []
        for tensor in tensors:
            value = self._onnx.numpy_helper.to_array(tensor)
            if blocks := self._scales.blocks_of(tensor.name):
                found.append(
                    Weight(tensor.name, blocks.scale.real(blocks.steps), np.abs(blocks.scale.step))
                )
            elif scale := self._scales.weights.get(tensor.name):
                found.append(Weight(tensor.name, scale.real(value), scale.step))
            elif value.dtype.kind == "f" and tensor.name not in self._scales.steps:
                step = half_steps(value) if value.itemsize == 2 else np.zeros(())
                found.append(Weight(tensor.name, value, step))
        return found

    def table_rows(self, op: FileOp) -> int:
        node = self._model.graph.node[op.index]
        if op.type != "Gather" or node.input[0] not in self._constants:
            return 0
        axis = next((a.i for a in node.attribute if a.name == "axis"), 0)
        return int(self._constants[node.input[0]].dims[axis])

    def run_op(self, op: FileOp, inputs: Sequence[Array]) -> Sequence[Array]:
        node, scales = self._model.graph.node[op.index], self._scales.activations
        feeds: dict[Any, Array] = dict(zip(op.inputs, inputs, strict=True))
        if op not in self._sessions:
            self._sessions[op] = self._load(op, feeds)
        session, takes_floats = self._sessions[op]
        if not takes_floats:
            feeds = self._as_stored(feeds)
        pairs = zip(op.outputs, map(np.asarray, session.run(list(op.outputs), feeds)), strict=True)
        results = [scales[key].real(v) if key in scales else v for key, v in pairs]
        tensor = self.tensors[op.outputs[0]]
        # ONNX Runtime's quantiser drops a Relu or a Relu6, as the range does the same.
        if takes_floats and tensor.step and not tensor.low and node.op_type not in MOVES_VALUES:
            most = 6 if abs(tensor.high - 6) < tensor.step else np.inf
            results[0] = np.asarray(np.clip(results[0], 0, most))
        return results

    def _as_stored(self, feeds: dict[Any, Array]) -> dict[Any, Array]:
        scales = self._scales.activations
        return {k: scales[k].stored(v) if k in scales else v for k, v in feeds.items()}

    def _load(self, op: FileOp, feeds: dict[Any, Array]) -> tuple[Any, bool]:
        """A session for one op, and whether it takes floats for quantised tensors."""
        helper, arrays, nodes = self._onnx.helper, self._onnx.numpy_helper, self._nodes_for(op)
        node, values = self._model.graph.node[op.index], dict[str, Array]()
        constants = {own.name: self._moved(own, op) for own in self._constants_of(nodes)}
        form = self._is_float and self._scales.in_float(
            node, lambda name: arrays.to_array(constants[name]) if name in constants else None
        )
        if form:
            kind, names, attributes, values = form
            nodes[nodes.index(node)] = own = helper.make_node(kind, names, node.output)
            own.attribute.extend(attributes)
        constants.update({name: arrays.from_array(value, name) for name, value in values.items()})
        takes_floats = bool(form) or (self._is_float and node.op_type in MOVES_VALUES)
        given = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim
            )
            for name, value in (feeds if takes_floats else self._as_stored(feeds)).items()
        ]
        made = [helper.make_empty_tensor_value_info(name) for name in op.outputs]
        model = helper.make_model(
            helper.make_graph(nodes, "piece", given, made, list(constants.values())),
            opset_imports=self._model.opset_import,
            ir_version=max(self._model.ir_version, 4),
            functions=self._model.functions,
        )
        data = model.SerializeToString()
        return onnx_runtime.open_session(data, self._optimise, threads=1), takes_floats

    def _moved(self, tensor: Any, op: FileOp) -> Any:
        """A vector of integers with no scale is a zero point or a shape, and no weight."""
        if self._seed < 0 or tensor.name in self._scales.steps:
            return tensor
        value, random = self._onnx.numpy_helper.to_array(tensor), [self._seed, op.index]
        if blocks := self._scales.blocks_of(tensor.name):
            steps = moved_by_rounding(blocks.steps, np.random.default_rng(random))
            return self._onnx.numpy_helper.from_array(
                blocks.store(steps.clip(*blocks.limits)), tensor.name
            )
        is_weight = value.ndim > 1 or tensor.name in self._scales.weights
        if value.dtype != np.float16 and not (value.dtype in ("i1", "u1") and is_weight):
            return tensor
        moved = moved_by_rounding(value, np.random.default_rng(random))
        return self._onnx.numpy_helper.from_array(moved, tensor.name)
