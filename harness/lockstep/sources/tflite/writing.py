"""Writes ops as a `.tflite` file. Also runs an op that has no reference, as a file of its own."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from lockstep.arrays import Array, dtype_named
from lockstep.ir import rules
from lockstep.ir.ops import Block, Constant, Node, Op, Role
from lockstep.ir.program import ExportError
from lockstep.sources.tflite import tensors
from lockstep.sources.tflite.ops import Facts, LiteRtOp
from lockstep.sources.tflite.tensors import Storage, listed

SIGNATURE = "serving_default"

_LARGEST_FILE = 1 << 30
"""Larger weights go after the flatbuffer, which holds at most 2 GB."""


def subgraph_fields(options: Any) -> list[str]:
    """The names of the options that hold a subgraph's number, or several. A condition is first."""
    return [name for name in vars(options or schema.BufferT()) if "SubgraphInd" in name]


def _operator(name: str, options: Any = None, version: int = 1) -> tuple[Any, Any]:
    code, operator = schema.OperatorCodeT(version=version), schema.OperatorT()
    code.builtinCode = getattr(schema.BuiltinOperator, name)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    if options:
        kind = type(options).__name__.removesuffix("T")
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
        operator.builtinOptions = options
    return code, operator


def file_of(
    block: Block, arguments: Sequence[Storage], held: Mapping[int, Array], fits: bool = True
) -> bytes:
    """It holds these values of its arguments, and takes the others as `input_0` and so on.

    `arguments` give their shapes. Without `fits`, each keeps the shape that its file gave it.
    """
    file = _File()
    main = file.add(block, arguments, held, fits)
    if file.imports:
        first = _Subgraph(file)
        for number, own in enumerate(file.imports):
            first.add_operator(
                "HASHTABLE_IMPORT", [first.table(number), *(first.tensor(*x) for x in own)], []
            )
        main.add_operator("CALL_ONCE", [], [], schema.CallOnceOptionsT(first.index))
        main.graph.operators.insert(0, main.graph.operators.pop())
    inputs, outputs = (
        [schema.TensorMapT(f"{side}_{at}", index) for at, index in enumerate(own)]
        for side, own in (("input", main.graph.inputs), ("output", main.graph.outputs))
    )
    file.model.signatureDefs = [schema.SignatureDefT(inputs, outputs, SIGNATURE, 0)]
    return file.packed()


class _File:
    def __init__(self) -> None:
        self.model = schema.ModelT(3, [], [], buffers=[schema.BufferT()])
        self.imports: list[Sequence[tuple[Storage, Array]]] = []
        """The keys and the values of each hash table."""

    def add(
        self, block: Block, arguments: Sequence[Storage], held: Mapping[int, Array], fits: bool
    ) -> _Subgraph:
        own, places = _Subgraph(self), dict[str, int]()
        users: dict[str, Storage] = {}
        for name, storage in _uses(block):
            users.setdefault(name, storage)
        values = {block.arguments[at]: value for at, value in held.items()}
        for at, (name, stated) in enumerate(zip(block.arguments, arguments, strict=True)):
            if at not in held:
                storage = users.get(name, stated)
                if fits:
                    storage = dataclasses.replace(storage, shape=stated.shape, signature=())
                own.graph.inputs.append(own.tensor(storage))
                places[name] = own.widened(storage, own.graph.inputs[-1])

        def place(name: str, storage: Storage | None = None) -> int:
            if name not in places or (storage and storage.is_state):
                value = values[name]
                places[name] = own.constant(
                    storage or Storage.of_array(name, value.dtype, ()), value
                )
            return places[name]

        for op, inputs, outputs in block.nodes:
            if isinstance(op, Constant):
                values[outputs[0]] = op.value
                continue
            assert isinstance(op, LiteRtOp)
            facts, names = op.facts, iter(inputs)
            pairs = [(next(names) if storage else "", storage) for storage in facts.taken]
            given = []
            if op.type.startswith("HASHTABLE_"):
                if not all(name in values for name in inputs[:2]):
                    raise ExportError(f'The table of "{op.name}" is no constant.')
                self.imports.append([(s, values[name]) for name, s in pairs[:2] if s])
                given, pairs = [own.table(len(self.imports) - 1)], pairs[2:]
            given += [place(name, storage) if storage else -1 for name, storage in pairs]
            places.update(zip(outputs, map(own.tensor, facts.made), strict=True))
            own.add(facts.code, self._with_subgraphs(op), given, [places[n] for n in outputs])
            own.graph.operators[-1].intermediates = [*map(own.tensor, facts.intermediates)] or None
        own.graph.outputs = [place(name) for name in block.results]
        return own

    def _with_subgraphs(self, op: LiteRtOp) -> Any:
        operator = copy.copy(op.facts.operator)
        operator.debugMetadataIndex = -1
        if not op.regions:
            return operator
        taken = [own for own in op.facts.taken if own][op.role in (Role.IF, Role.CASE) :]
        numbers = []
        for region in op.regions:
            given = taken if op.role is not Role.COMPUTE else taken[:1] * len(region.arguments)
            numbers.append(self.add(region, given, {}, False).index)
        options = copy.copy(op.facts.options)
        for name in subgraph_fields(options):
            setattr(options, name, numbers if name.endswith("Indices") else numbers.pop(0))
        setattr(operator, "builtinOptions" + "2" * (not operator.builtinOptions), options)
        return operator

    def packed(self) -> bytes:
        large = [own for own in self.model.buffers if own.data is not None and len(own.data) > 1024]
        if sum(len(own.data) for own in large) < _LARGEST_FILE:
            return self._flatbuffer()
        parts = [own.data for own in large]
        for own in large:
            own.data, own.offset, own.size = None, 1, len(own.data)
        end = len(self._flatbuffer())
        for own in large:
            own.offset = end + -end % 64
            end = own.offset + own.size
        found = bytearray(self._flatbuffer().ljust(end, b"\0"))
        for own, data in zip(large, parts, strict=True):
            found[own.offset : own.offset + own.size] = data.data
        return bytes(found)

    def _flatbuffer(self) -> bytes:
        builder = _AligningBuilder(1024)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())


class _AligningBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """The schema aligns a buffer to 16 bytes, and its Python code forgets to."""

    def CreateNumpyVector(self, x: Array) -> Any:  # noqa: N802
        self.Prep(16 if x.itemsize == 1 else 4, x.nbytes)
        return super().CreateNumpyVector(x)


def _uses(block: Block) -> Iterator[tuple[str, Storage]]:
    for op, inputs, _ in block.nodes:
        if isinstance(op, LiteRtOp):
            yield from zip(inputs, filter(None, op.facts.taken), strict=True)


class _Subgraph:
    def __init__(self, file: _File) -> None:
        self._file, self._model, self.index = file, file.model, len(file.model.subgraphs)
        self._model.subgraphs.append(graph := schema.SubGraphT([], [], [], []))
        self.graph = graph

    def tensor(self, storage: Storage, stored: Array | None = None) -> int:
        tensor = schema.TensorT(list(storage.shape), storage.code, name=storage.name)
        tensor.isVariable, tensor.hasRank = storage.is_state, True
        tensor.shapeSignature = list(storage.signature) or None
        if stored is not None:
            tensor.shape, tensor.shapeSignature = list(stored.shape), None
        if stored is not None and not storage.is_state:
            tensor.buffer = len(self._model.buffers)
            self._model.buffers.append(schema.BufferT(tensors.to_buffer(storage, stored)))
        if storage.scales is not None and storage.zeros is not None:
            own = tensor.quantization = schema.QuantizationParametersT()
            if storage.block:
                scales = self.tensor(Storage("scales", "float16", ()), storage.scales.astype("f2"))
                zeros = storage.zeros.astype(np.int32)
                points = self.tensor(Storage("zeros", "int32", ()), zeros) if zeros.any() else -1
                own.detailsType = schema.QuantizationDetails.BlockwiseQuantization
                own.details = schema.BlockwiseQuantizationT(scales, points, storage.block)
            else:
                own.scale, own.zeroPoint = storage.scales, storage.zeros.astype(np.int64)
                own.quantizedDimension = storage.axis
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def constant(self, storage: Storage, real: Array) -> int:
        if (stored := storage.stored(real)) is not None:
            return self.widened(storage, self.tensor(storage, stored))
        if not storage.is_widened:
            raise ExportError(f'"{storage.name}" cannot hold these values.')
        return self.tensor(Storage.of_array(storage.name, real.dtype, ()), real)

    def widened(self, storage: Storage, index: int) -> int:
        if not storage.is_widened:
            return index
        wide = self.tensor(Storage(storage.name, "float32", tuple(self.graph.tensors[index].shape)))
        self.add_operator("DEQUANTIZE", [index], [wide], version=3)
        return wide

    def table(self, number: int) -> int:
        options = schema.HashtableOptionsT(
            number, *(own.code for own, _ in self._file.imports[number])
        )
        handle = self.tensor(Storage(f"table{number}", "resource", (1,)))
        self.add_operator("HASHTABLE", [], [handle], options)
        return handle

    def add_operator(
        self,
        name: str,
        inputs: list[int],
        outputs: list[int],
        options: Any = None,
        version: int = 1,
    ) -> None:
        self.add(*_operator(name, options, version), inputs, outputs)

    def add(self, code: Any, operator: Any, inputs: list[int], outputs: list[int]) -> None:
        codes = self._model.operatorCodes
        codes += [code] * (code not in codes)
        operator.opcodeIndex, operator.inputs, operator.outputs = codes.index(code), inputs, outputs
        self.graph.operators.append(operator)


class Borrowed(LiteRtOp):
    """An op that the reference has no kernel for. LiteRT's own built-in kernel runs it."""

    borrowed_from = "tflite"

    def __init__(self, name: str, facts: Facts, regions: Sequence[Block]) -> None:
        super().__init__(name, facts, regions)
        self.rule = rules.FRESH_DRAW if self.type == "MULTINOMIAL" else rules.OPAQUE

    def widened(self) -> Op:
        return self

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        taken, made = [own for own in self.facts.taken if own], self.facts.made
        names, results = (
            [f"{side}{n}" for n in range(len(own))] for side, own in (("x", taken), ("y", made))
        )
        held = {at: x for at, x in enumerate(inputs) if taken[at].is_weight or taken[at].is_state}
        shapes = [Storage.of_array("", x.dtype, x.shape) for x in inputs]
        # XNNPACK has the only kernel for some custom ops.
        kinds, is_custom = OpResolverType, self.facts.code.customCode
        resolver = kinds.AUTO if is_custom else kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        try:
            file = Interpreter(
                model_content=file_of(
                    Block(names, [Node(self, names, results)], results), shapes, held
                ),
                experimental_op_resolver_type=resolver,
            )
            file.allocate_tensors()
            fed = (at for at in range(len(inputs)) if at not in held)
            for at, details in zip(fed, file.get_input_details(), strict=True):
                grid, x = taken[at].grid, inputs[at]
                stored = (grid.whole(x) if grid else x).astype(dtype_named(taken[at].type))
                file.set_tensor(details["index"], stored)
            file.invoke()
            found = (file.get_tensor(details["index"]) for details in file.get_output_details())
            return [own.real(x) for own, x in zip(made, found, strict=True)]
        except (RuntimeError, ValueError, TypeError, ExportError) as error:
            raise self.failure(error) from None


def regions_of(options: Any) -> list[int]:
    numbers = (getattr(options, name) for name in subgraph_fields(options))
    return [number for own in numbers for number in listed(np.ravel(own))]
