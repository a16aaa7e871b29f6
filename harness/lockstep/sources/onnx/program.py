"""An ONNX graph as a program."""

from __future__ import annotations

import functools
import mmap
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper
from onnx.version_converter import convert_version

from lockstep import store
from lockstep.arrays import HUGE_WEIGHTS_BYTES, DType, Spec, dtype_named, to_bytes
from lockstep.errors import first_line
from lockstep.ir.ops import Block, Constant
from lockstep.ir.program import (
    ONNX,
    ONNX_MLIR,
    Export,
    Exported,
    ExportError,
    Program,
    Reproducer,
    Values,
)
from lockstep.sources import file_scripts
from lockstep.sources.onnx import nodes, real_numbers
from lockstep.sources.onnx.ops import Builder, NodeOp

_SAVED = "without_weights.onnx"

_IS_RAW = re.compile(r"u?int(8|16|32|64)|b?float(8_\w+|16|32|64)")

_IREE_OPSET = 17
"""IREE lacks older versions of many ops, so its users import with `--opset-version 17`."""


@dataclass(frozen=True, eq=False)
class OnnxProgram(Program):
    data: bytes
    """A model whose graph takes every slot as an input, the weights too."""

    format: ClassVar[str] = "onnx"
    forms: ClassVar[tuple[str, ...]] = ONNX, ONNX_MLIR

    @functools.cached_property
    def _model(self) -> ModelProto:
        return ModelProto.FromString(self.data)

    @functools.cached_property
    def main(self) -> Block:
        graph = self._model.graph
        types = {value.name: nodes.without_shape(value.type) for value in graph.input}
        builder = Builder(nodes.opsets_of(self._model), types)
        results = builder.add_graph(graph)
        block = Block([value.name for value in graph.input], builder.nodes, results)
        pairs = zip(block.arguments, self.slots, strict=True)
        sizes = {name: slot.spec.nbytes for name, slot in pairs if slot.kind == "constant"}
        return block.with_late_use_of(sizes) if sum(sizes.values()) > HUGE_WEIGHTS_BYTES else block

    @property
    def size_names(self) -> Mapping[tuple[str, int], str]:
        shapes = ((own.name, own.type.tensor_type.shape.dim) for own in self._model.graph.input)
        found = {(name, at): n.dim_param for name, dims in shapes for at, n in enumerate(dims)}
        return {axis: name for axis, name in found.items() if name.isidentifier()}

    def in_real_numbers(self, values: Values) -> Block:
        slots = zip(self.main.arguments, self.slots, values, strict=True)
        weights = {n: v for n, slot, v in slots if v is not None and slot.kind != "argument"}
        return real_numbers.rewritten(self.main, weights)

    def cut(self, block: Block, **fields: Any) -> Program:
        """Values get new names, which no subgraph can be using."""
        names = {name: f"lockstep_input_{at}" for at, name in enumerate(block.arguments)}
        names |= {name: f"lockstep_output_{at}" for at, name in enumerate(block.results)}
        made, literals, results = list[NodeProto](), [], dict[str, DType]()
        for op, inputs, outputs in block.nodes:
            own = [names.setdefault(name, f"lockstep_value_{len(names)}") for name in outputs]
            if isinstance(op, Constant):
                literals.append(nodes.to_tensor(own[0], op.value))
                continue
            assert isinstance(op, NodeOp)
            made.append(_wired(op, [names[name] for name in inputs], own))
            results.update(zip(own, op.output_types, strict=True))
        specs = (slot.spec for slot in fields["slots"])
        taken = [*map(_declared, (names[name] for name in block.arguments), specs)]
        given = [
            helper.make_value_info(names[name], nodes.tensor_type(results[names[name]]))
            for name in block.results
        ]
        # ZipMap's result is an array here, and a runtime knows it as a sequence of maps.
        for value in given:
            if any(node.op_type == "ZipMap" and value.name in node.output for node in made):
                value.ClearField("type")
        model = helper.make_model(
            helper.make_graph(made, "main", taken, given, literals),
            opset_imports=self._model.opset_import,
            ir_version=self._model.ir_version,
        )
        return replace(self, **fields, data=model.SerializeToString(), source=None)

    def _with_shapes(self, values: Sequence[Any]) -> ModelProto:
        model = ModelProto.FromString(self.data)
        for declared, value in zip(model.graph.input, values, strict=True):
            declared.type.CopyFrom(nodes.tensor_type(value.dtype, value.shape))
        return model

    def _embed(
        self,
        model: ModelProto,
        values: Sequence[Any],
        fed: Sequence[int],
        to_tensor: Callable[[str, Any], TensorProto] = nodes.to_tensor,
    ) -> ModelProto:
        for at in sorted(set(range(len(values))) - set(fed), reverse=True):
            model.graph.initializer.append(to_tensor(model.graph.input[at].name, values[at]))
            del model.graph.input[at]
        return model

    def write(self, path: Path, values: Sequence[Any], fed: Sequence[int]) -> None:
        """As a file that takes the slots in `fed`, and holds the others. If those are large, they
        go straight into a file beside it."""
        held = sum(value.nbytes for value in values) - sum(values[at].nbytes for at in fed)
        if held <= HUGE_WEIGHTS_BYTES:
            onnx.save(self._embed(self._with_shapes(values), values, fed), path)
            return
        with path.with_name(location := f"{path.name}.data").open("wb") as file:

            def external(name: str, value: Any) -> TensorProto:
                # ONNX packs 4-bit values, and has its own form for strings.
                if value.nbytes < store.LEAST_BYTES or not _IS_RAW.fullmatch(value.dtype.name):
                    return nodes.to_tensor(name, value)
                file.seek(offset := file.tell() + -file.tell() % mmap.ALLOCATIONGRANULARITY)
                facts = {"location": location, "offset": offset, "length": value.nbytes}
                file.write(to_bytes(value).data)
                return TensorProto(
                    name=name,
                    dims=value.shape,
                    data_type=nodes.element_type(value.dtype),
                    data_location=TensorProto.EXTERNAL,
                    external_data=[{"key": key, "value": str(own)} for key, own in facts.items()],
                )

            model = self._embed(self._with_shapes(values), values, fed, external)
        path.write_bytes(model.SerializeToString())

    def export(self, request: Export) -> Exported:
        if request.form == ONNX:
            self.write(request.folder / "model.onnx", request.values, request.fed)
            return Exported(request.fed, self.output_specs, "its ops and weights, in a new file")
        if request.form != ONNX_MLIR:
            raise ExportError(f"An ONNX model cannot become {request.form}.")
        route = "through IREE's ONNX importer, with its open dimensions set for each call"
        route += f", and upgraded to opset {_IREE_OPSET}" * self._is_old
        sizes = [value.nbytes for value in request.values]
        large = {at for at, size in enumerate(sizes) if size >= store.LEAST_BYTES} - {*request.fed}
        if sum(sizes[at] for at in large) > HUGE_WEIGHTS_BYTES:
            request = replace(request, fed=sorted({*request.fed, *large}))
            route += "; large weights are arguments"
        return Exported(request.fed, self.output_specs, route, self._imported(request))

    @property
    def _is_old(self) -> bool:
        return nodes.opsets_of(self._model).get("", _IREE_OPSET) < _IREE_OPSET

    def _imported(self, request: Export) -> str:
        """What `iree-import-onnx` makes of it."""
        from iree.compiler.extras import onnx_importer
        from iree.compiler.ir import Context

        model = self._with_shapes(request.values)
        model.graph.name = "main"
        for value in (*model.graph.output, *model.graph.value_info):
            value.type.CopyFrom(_with_numbers_only(value.type))
        try:
            model = convert_version(model, _IREE_OPSET) if self._is_old else model
            model = onnx.shape_inference.infer_shapes(model, data_prop=True)
            info = onnx_importer.ModelInfo(self._embed(model, request.values, request.fed))
            module = info.create_module(context=Context()).operation
            onnx_importer.NodeImporter.define_function(info.main_graph, module).import_all()
            return str(module.get_asm(enable_debug_info=True))
        except Exception as error:  # It raises its own errors, MLIR's and Python's.
            raise ExportError(f"IREE's ONNX importer refuses it: {first_line(error)}") from None

    def save(self, folder: Path, values: Values) -> Mapping[str, Any]:
        (folder / _SAVED).write_bytes(self.data)
        return {}

    @classmethod
    def load(cls, folder: Path, **fields: Any) -> OnnxProgram:
        program = cls(**fields, data=(folder / _SAVED).read_bytes())
        try:
            _ = program.main
        except Exception as error:
            raise ValueError(f"{_SAVED} cannot be read: {first_line(error)}") from None
        return program

    def contents(self) -> Iterable[bytes]:
        return [self.data]

    def reproducer(self, folder: Path, values: Values, embeds_weights: bool) -> Reproducer:
        fed = [n for n, s in enumerate(self.slots) if s.kind == "argument" or not embeds_weights]
        self.write(folder / "reduced.onnx", values, fed)
        return file_scripts.Script(self, values, fed)


def _declared(name: str, spec: Spec) -> onnx.ValueInfoProto:
    return helper.make_value_info(name, nodes.tensor_type(dtype_named(spec.dtype), spec.shape))


def _with_numbers_only(own: onnx.TypeProto) -> onnx.TypeProto:
    """Shape inference keeps a size's name, such as `batch`, even where it knows the number."""
    found = onnx.TypeProto.FromString(own.SerializeToString())
    for size in found.tensor_type.shape.dim:
        size.ClearField("dim_param")
    return found


def _wired(op: NodeOp, inputs: Sequence[str], outputs: Sequence[str]) -> NodeProto:
    """A copy of the op's node that takes and makes these values."""
    node, given, made = NodeProto(), iter(inputs), iter(outputs)
    node.CopyFrom(op.facts.node)
    captured = nodes.captures(node)
    node.name = op.name
    node.input[:] = [name and next(given) for name in node.input]
    node.output[:] = [name and next(made) for name in node.output]
    nodes.rename_captures(node, dict(zip(captured, given, strict=True)))
    return node
