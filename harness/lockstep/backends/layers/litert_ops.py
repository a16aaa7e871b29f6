"""Runs the ops of a `.tflite` file one at a time, each as a small file of its own."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Collection, Sequence
from typing import Any, Literal

import numpy as np

from lockstep.arrays import Array
from lockstep.backends import litert
from lockstep.backends.layers.file_graph import (
    FileGraph,
    FileOp,
    FileTensor,
    Key,
    Weight,
    half_steps,
    moved_by_rounding,
)

Mode = Literal["as it is", "plain", "float", "rounded again"]

_CONVERSIONS = "QUANTIZE", "DEQUANTIZE"
_SUBGRAPH_FIELDS = [f"{part}SubgraphIndex" for part in ("cond", "body", "then", "else", "init")]


class _File:
    """The flatbuffer as objects. Its weights are views of `data`."""

    def __init__(self, data: bytes, entry: int) -> None:
        self.schema = schema = litert.schema()
        self.data, self.model = data, schema.ModelT.InitFromPackedBuf(data)
        self.main = self.model.subgraphs[entry]
        self.types = {code: name.lower() for name, code in vars(schema.TensorType).items()}
        names = {code: name for name, code in vars(schema.BuiltinOperator).items()}
        self.op_names = [
            code.customCode.decode()
            if code.customCode
            else names[max(code.builtinCode, code.deprecatedBuiltinCode)]
            for code in self.model.operatorCodes
        ]

    def bytes_of(self, tensor: Any) -> Array | None:
        buffer = self.model.buffers[tensor.buffer]
        data = None if buffer.data is None else np.asarray(buffer.data)
        if buffer.offset > 1:  # Large files keep their weights after the flatbuffer.
            data = np.frombuffer(self.data, np.uint8, buffer.size, buffer.offset)
        return data if data is not None and len(data) else None

    def stored(self, tensor: Any) -> Array | None:
        """A constant's values, unless they are strings, sparse or packed into less than a byte."""
        data, kind = self.bytes_of(tensor), self.types[tensor.type]
        if data is None or tensor.sparsity or kind not in np.sctypeDict:
            return None
        return np.asarray(data.view(kind)).reshape(_listed(tensor.shape))

    def scale_of(self, tensor: Any) -> tuple[Array, Array] | None:
        """The scale and the zero point, which broadcast to the tensor."""
        found = tensor.quantization
        if not found or found.scale is None or not len(found.scale):
            return None
        if "int" not in self.types[tensor.type]:
            return None
        shape: list[int] = []
        if len(found.scale) > 1:
            shape = [1] * len(tensor.shape)
            shape[min(found.quantizedDimension, len(shape) - 1)] = -1
        zero = np.zeros(len(found.scale)) if found.zeroPoint is None else found.zeroPoint
        return np.reshape(found.scale, shape), np.resize(zero, len(found.scale)).reshape(shape)

    def real(self, tensor: Any, stored: Array) -> Array:
        if not (found := self.scale_of(tensor)):
            return stored.astype(np.float32) if stored.dtype == np.float16 else stored
        return np.asarray((stored.astype(np.float32) - found[1].astype(np.float32)) * found[0])

    def called(self, op: Any) -> list[int]:
        """The subgraphs that an op runs, directly or not."""
        options = op.builtinOptions
        own = [getattr(options, name) for name in _SUBGRAPH_FIELDS if hasattr(options, name)]
        inner = (other for n in own for other in self.model.subgraphs[n].operators or ())
        return own + [n for other in inner for n in self.called(other)]


def _listed(indices: Any) -> list[int]:
    return [] if indices is None else [int(index) for index in indices]


class LiteRtGraph(FileGraph):
    accelerator = "XNNPACK"

    def __init__(self, executable: litert.LiteRtExecutable) -> None:
        self._file = file = _File(executable.model, executable.contents.entry)
        self._mode: Mode = "as it is" if executable.xnnpack or executable.delegate else "plain"
        if executable.delegate:
            self.accelerator = executable.delegate.name + " or XNNPACK" * executable.xnnpack
        self._executable, self._seed = executable, 0
        self._corrected: Collection[Key] = ()
        self._loaded: dict[Any, Any] = {}
        self.inputs = [int(executable.inputs[n]["index"]) for n in executable.input_names]
        self.outputs = [int(executable.outputs[n]["index"]) for n in executable.output_names]
        self.tensors = {n: self._describe(tensor) for n, tensor in enumerate(file.main.tensors)}
        self._fixed: dict[int, Any] = {}
        """The op that makes each tensor that no input changes."""
        self.ops = ops = list[FileOp]()
        computed, assigned = set(self.inputs), {}
        for index, op in enumerate(file.main.operators or ()):
            name, inputs = file.op_names[op.opcodeIndex], _listed(op.inputs)
            given = tuple(dict.fromkeys(n for n in inputs if n in computed))
            if name == "ASSIGN_VARIABLE" and inputs[1] in computed:
                assigned[inputs[0]] = inputs[1]
            elif name == "READ_VARIABLE" and inputs[0] in assigned:
                given = (assigned[inputs[0]],)
            if given and (outputs := _listed(op.outputs)):
                ops.append(FileOp(name, given, tuple(outputs), index))
                computed.update(outputs)
            else:
                self._fixed.update(dict.fromkeys(_listed(op.outputs), op))

    def _describe(self, tensor: Any) -> FileTensor:
        name, kind = (tensor.name or b"").decode(errors="replace"), self._file.types[tensor.type]
        found = self._file.scale_of(tensor)
        if not found or found[0].size > 1 or kind not in np.sctypeDict:
            return FileTensor(name)
        step, zero, limits = float(found[0]), int(found[1]), np.iinfo(kind)
        return FileTensor(name, step, (limits.min - zero) * step, (limits.max - zero) * step)

    def _in_mode(self, mode: Mode) -> LiteRtGraph:
        other = copy.copy(self)
        other._mode, other._loaded = mode, {}
        return other

    def plain(self) -> FileGraph:
        return self._in_mode("plain")

    def run_plain(self, inputs: Sequence[Array]) -> Sequence[Array]:
        whole = copy.copy(self._executable)
        whole.xnnpack, whole.delegate = False, None
        whole.restart()
        return whole.run(inputs)

    def in_float(self) -> FileGraph:
        return self._in_mode("float")

    def rounded_again(self, seed: int, corrected: Collection[Key]) -> FileGraph:
        other = self._in_mode("rounded again")
        other._seed, other._corrected = seed, corrected
        return other

    @property
    def hides_ranges(self) -> bool:
        file, ops = self._file, self._file.main.operators or ()
        inner = [t for op in ops for n in file.called(op) for t in file.model.subgraphs[n].tensors]
        tensors = *inner, *(tensor for tensor in file.main.tensors if tensor.isVariable)
        return any(file.scale_of(own) and file.bytes_of(own) is None for own in tensors)

    def _with_preparation(self, op: FileOp) -> list[Any]:
        """The op, after those that prepare its weights and its variables."""
        every = self._file.main.operators
        found = [every[op.index]]
        for own in found:
            makers = (self._fixed.get(index) for index in _listed(own.inputs))
            found += [maker for maker in dict.fromkeys(makers) if maker and maker not in found]
        names = self._file.op_names
        if any(names[own.opcodeIndex] == "VAR_HANDLE" for own in found):
            found += [own for own in every if names[own.opcodeIndex] == "CALL_ONCE"]
        return sorted(found, key=every.index)

    def _tensors_of(self, op: FileOp) -> list[Any]:
        file, ops = self._file, self._with_preparation(op)
        own = [file.main.tensors[n] for o in ops for n in _listed(o.inputs) if n >= 0]
        inner = dict.fromkeys(n for o in ops for n in file.called(o))
        return own + [tensor for n in inner for tensor in file.model.subgraphs[n].tensors]

    def weights_of(self, op: FileOp) -> Sequence[Weight]:
        weights = []
        for tensor in self._tensors_of(op):
            if (stored := self._file.stored(tensor)) is None:
                continue
            scale, value = self._file.scale_of(tensor), self._file.real(tensor, stored)
            step = scale[0] if scale else half_steps(stored) if stored.dtype == "f2" else 0
            if value.dtype.kind == "f":
                weights.append(Weight(self._describe(tensor).name, value, np.asarray(step)))
        return weights

    def table_rows(self, op: FileOp) -> int:
        own = self._file.main.operators[op.index]
        place = {"GATHER": 0, "EMBEDDING_LOOKUP": 1}.get(op.type)
        if place is None or own.inputs[place] in op.inputs:
            return 0
        shape = self._file.main.tensors[own.inputs[place]].shape
        return int(shape[getattr(own.builtinOptions, "axis", 0)])

    def _is_float(self, op: FileOp) -> bool:
        """Whether this op is to run with all its tensors in float32."""
        if self._mode != "rounded again":
            return self._mode == "float"
        if any(key in self._corrected for key in (*op.inputs, *op.outputs)):
            return True
        own, tensors = self._file.main.operators[op.index], self._tensors_of(op)
        has_state = self._file.called(own) or any(tensor.isVariable for tensor in tensors)
        return not has_state and any(self.tensors[key].step for key in op.outputs)

    def run_op(self, op: FileOp, inputs: Sequence[Array]) -> Sequence[Array]:
        if op.type == "READ_VARIABLE" or (op.type in _CONVERSIONS and self._mode == "float"):
            return inputs
        key = op, *(value.shape for value in inputs)
        if key not in self._loaded:
            self._loaded[key] = self._load(op, inputs)
        interpreter, given, made, has_state = self._loaded[key]
        for details, value in zip(given, inputs, strict=True):
            value = litert.quantised(value, details)
            interpreter.set_tensor(details["index"], np.asarray(value, details["dtype"], "C"))
        interpreter.invoke()
        results = [litert.dequantised(litert.read(interpreter, d["index"]), d) for d in made]
        if has_state:
            interpreter.reset_all_variables()
        return results

    def _load(self, op: FileOp, inputs: Sequence[Array]) -> tuple[Any, ...]:
        random = np.random.default_rng([self._seed, op.index])
        piece = _Piece(self._file, self._is_float(op), random if self._mode[0] == "r" else None)
        data = piece.build(self._with_preparation(op), dict(zip(op.inputs, inputs, strict=True)))
        # A fault of XNNPACK's in a quantised op must not pass for rounding.
        is_plain = self._mode == "plain" or (self._mode == "rounded again" and not piece.is_float)
        own = self._executable
        # The user's delegate is what is measured, so it never stands in for float arithmetic.
        delegate = own.delegate if self._mode == "as it is" else None
        xnnpack = own.xnnpack if delegate else not is_plain
        interpreter = litert.new_interpreter(data, xnnpack, delegate)
        interpreter.allocate_tensors()
        has_state = any(tensor.isVariable for tensor in self._tensors_of(op))
        details = interpreter.get_input_details(), interpreter.get_output_details()
        return interpreter, *details, has_state


class _Piece:
    """Writes a file that holds some of another's ops. With `random`, it moves the weights."""

    def __init__(self, file: _File, is_float: bool, random: np.random.Generator | None) -> None:
        self._file, self.is_float, self._random = file, is_float, random
        self._model = model = file.schema.ModelT()
        model.version, model.buffers = file.model.version, [file.schema.BufferT()]
        model.operatorCodes, model.subgraphs = [], [None]
        self._subgraphs: dict[int, int] = {}

    def build(self, ops: Sequence[Any], inputs: dict[Key, Array]) -> bytes:
        graph = self._subgraph(self._file.main, ops, list(inputs), _listed(ops[-1].outputs))
        for index, value in zip(graph.inputs, inputs.values(), strict=True):
            graph.tensors[index].shape = list(value.shape)
            graph.tensors[index].shapeSignature = None
        self._model.subgraphs[0] = graph
        builder = importlib.import_module("flatbuffers").Builder(1024)
        builder.Finish(self._model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _subgraph(self, source: Any, ops: Sequence[Any], inputs: Any, outputs: Any) -> Any:
        graph, places = self._file.schema.SubGraphT(), {-1: -1}
        graph.tensors, graph.operators = [], []

        def placed(indices: Any) -> list[int]:
            for index in _listed(indices):
                if index not in places:
                    places[index] = len(graph.tensors)
                    graph.tensors.append(self._tensor(source.tensors[index]))
            return [places[index] for index in _listed(indices)]

        graph.inputs, graph.outputs = placed(inputs), placed(outputs)
        for original in ops:
            graph.operators.append(op := self._op(original))
            op.inputs, op.outputs = placed(op.inputs), placed(op.outputs)
            op.intermediates = placed(op.intermediates) or None
        return graph

    def _op(self, original: Any) -> Any:
        file, op = self._file, copy.copy(original)
        code = file.model.operatorCodes[op.opcodeIndex]
        if self.is_float and file.op_names[op.opcodeIndex] in _CONVERSIONS:
            code = file.schema.OperatorCodeT()
            code.builtinCode = code.deprecatedBuiltinCode = file.schema.BuiltinOperator.CAST
            op.builtinOptions, op.builtinOptionsType = None, 0
        op.opcodeIndex, op.builtinOptions = (
            len(self._model.operatorCodes),
            copy.copy(op.builtinOptions),
        )
        self._model.operatorCodes.append(code)
        for name in (name for name in _SUBGRAPH_FIELDS if hasattr(op.builtinOptions, name)):
            if (index := getattr(op.builtinOptions, name)) not in self._subgraphs:
                self._subgraphs[index], source = (
                    len(self._model.subgraphs),
                    file.model.subgraphs[index],
                )
                self._model.subgraphs.append(None)
                inner = self._subgraph(
                    source, source.operators or (), source.inputs, source.outputs
                )
                self._model.subgraphs[self._subgraphs[index]] = inner
            setattr(op.builtinOptions, name, self._subgraphs[index])
        return op

    def _tensor(self, original: Any) -> Any:
        file, tensor = self._file, copy.copy(original)
        data, stored = file.bytes_of(original), file.stored(original)
        is_narrow = bool(file.scale_of(original)) or file.types[original.type] == "float16"
        if is_narrow and (self.is_float or self._random) and data is not None:
            if stored is None:
                raise ValueError(f"its {file.types[original.type]} weights are packed")
            if self._random and stored.itemsize <= 2:
                stored = moved_by_rounding(stored, self._random)
            value = file.real(original, stored) if self.is_float else stored
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        if is_narrow and self.is_float:
            tensor.type, tensor.quantization = file.schema.TensorType.FLOAT32, None
        tensor.buffer = 0 if data is None else len(self._model.buffers)
        if data is not None:
            self._model.buffers.append(buffer := file.schema.BufferT())
            buffer.data = data
        return tensor
