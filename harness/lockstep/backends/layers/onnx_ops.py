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


def _subgraphs(node: Any) -> list[Any]:
    own = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return own + [inner for graph in own for n in graph.node for inner in _subgraphs(n)]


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
        self._sessions: dict[Any, Any] = {}
        graph = self._model.graph
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs, self.outputs = executable.input_names, executable.output_names
        self._fixed: dict[str, int] = {}
        """The node that makes each tensor that no input changes."""
        self.ops = ops = list[FileOp]()
        computed = set(executable.input_names)
        for index, node in enumerate(graph.node):
            outputs = tuple(filter(None, node.output))
            if given := tuple(name for name in _reads(node) if name in computed):
                ops.append(FileOp(node.op_type, given, outputs, index))
                computed.update(outputs)
            else:
                self._fixed.update(dict.fromkeys(outputs, index))
        self.tensors = {name: FileTensor(name) for name in computed}

    def _changed(self, optimise: bool, seed: int) -> OnnxGraph:
        other = copy.copy(self)
        other._optimise, other._seed, other._sessions = optimise, seed, {}
        return other

    def plain(self) -> FileGraph:
        return self._changed(False, -1)

    def run_plain(self, inputs: Sequence[Array]) -> Sequence[Array]:
        whole = copy.copy(self._executable)
        whole.session = onnx_runtime.open_session(whole.model, optimise=False)
        return whole.run(inputs)

    def in_float(self) -> FileGraph:
        """A quantised file has ops of its own that round its tensors. They stay."""
        return self

    def rounded_again(self, seed: int, corrected: Collection[Key]) -> FileGraph:
        return self._changed(self._optimise, seed)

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
            yield from (
                a.t for a in node.attribute if node.op_type == "Constant" and a.HasField("t")
            )
            yield from (tensor for graph in _subgraphs(node) for tensor in graph.initializer)

    def weights_of(self, op: FileOp) -> Sequence[Weight]:
        if op.type in ("LSTM", "GRU"):
            return []  # ONNX has the gates in another order, so they would seem to differ.
        nodes = self._nodes_for(op)
        tensors = *self._constants_of(nodes), *self._inner_constants(nodes)
        values = ((tensor.name, self._onnx.numpy_helper.to_array(tensor)) for tensor in tensors)
        return [
            Weight(name, value, half_steps(value) if value.itemsize == 2 else np.zeros(()))
            for name, value in values
            if value.dtype.kind == "f"
        ]

    def table_rows(self, op: FileOp) -> int:
        node = self._model.graph.node[op.index]
        if op.type != "Gather" or node.input[0] not in self._constants:
            return 0
        axis = next((a.i for a in node.attribute if a.name == "axis"), 0)
        return int(self._constants[node.input[0]].dims[axis])

    def run_op(self, op: FileOp, inputs: Sequence[Array]) -> Sequence[Array]:
        if op not in self._sessions:
            self._sessions[op] = self._load(op, inputs)
        feeds = dict(zip(op.inputs, inputs, strict=True))
        return [np.asarray(value) for value in self._sessions[op].run(list(op.outputs), feeds)]

    def _load(self, op: FileOp, inputs: Sequence[Array]) -> Any:
        helper, nodes = self._onnx.helper, self._nodes_for(op)
        given = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim
            )
            for name, value in zip(op.inputs, inputs, strict=True)
        ]
        made = [helper.make_empty_tensor_value_info(name) for name in op.outputs]
        constants = [self._moved(tensor, op) for tensor in self._constants_of(nodes)]
        model = helper.make_model(
            helper.make_graph(nodes, "piece", given, made, constants),
            opset_imports=self._model.opset_import,
            ir_version=max(self._model.ir_version, 4),
            functions=self._model.functions,
        )
        return onnx_runtime.open_session(model.SerializeToString(), self._optimise, threads=1)

    def _moved(self, tensor: Any, op: FileOp) -> Any:
        """A vector of integers is a zero point or a shape, and no weight."""
        if self._seed < 0:
            return tensor
        value, random = self._onnx.numpy_helper.to_array(tensor), [self._seed, op.index]
        if value.dtype != np.float16 and (value.dtype not in ("i1", "u1") or value.ndim < 2):
            return tensor
        moved = moved_by_rounding(value, np.random.default_rng(random))
        return self._onnx.numpy_helper.from_array(moved, tensor.name)
