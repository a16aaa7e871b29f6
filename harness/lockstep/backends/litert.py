"""Runs a `.tflite` file on LiteRT, and reads what is in one."""

import contextlib
import functools
import importlib
import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array, Spec, dtype_named
from lockstep.backends.delegates import Delegate, Share, share_in
from lockstep.backends.interface import Executable, StageError, order_caution
from lockstep.errors import first_line
from lockstep.outcome import Stage

_RESET = (
    "the file's fused LSTM keeps its state from call to call, and the model does not. Lockstep "
    "calls reset_all_variables() between calls, and so must your app"
)
_UNSEEN = (
    "LiteRT shows which ops a delegate took only for a file's first signature, so it may not have "
    "been tested. Convert this function to a file of its own."
)
_NO_VALUE = (
    "The file reads a variable that it never initialises. The converter does that to Keras 3 "
    "variables that tf.saved_model.save wrote. Save the model with model.export() instead."
)


def import_litert() -> tuple[Any, str]:
    """LiteRT's interpreter module, and its version."""
    try:
        module = importlib.import_module("ai_edge_litert.interpreter")
    except ImportError as error:
        summary = f"LiteRT does not load ({error}). Run: pip install ai-edge-litert"
        raise StageError(Stage.UNAVAILABLE, summary) from None
    return module, importlib.metadata.version("ai-edge-litert")


def version() -> str:
    return import_litert()[1]


def check_runtime(delegate: Delegate | None) -> str:
    """LiteRT's version, once it and the delegate have loaded."""
    found = version()
    if delegate:
        delegate.load(_interpreter_module())
    return found


def device_name(xnnpack: bool, delegate: Delegate | None) -> str:
    return (f"{delegate.name}, then " if delegate else "") + "CPU" + " (XNNPACK)" * xnnpack


def new_interpreter(model: bytes, xnnpack: bool, delegate: Delegate | None = None) -> Any:
    litert = _interpreter_module()
    kinds = litert.OpResolverType
    resolver = kinds.AUTO if xnnpack else kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    return litert.Interpreter(
        model_content=model,
        experimental_op_resolver_type=resolver,
        experimental_delegates=delegate and [delegate.load(litert)],
    )


@functools.cache
def _interpreter_module() -> Any:
    # LiteRT asks NumPy for bfloat16 by name, and NumPy knows it only after this import.
    with contextlib.suppress(ImportError):
        importlib.import_module("ml_dtypes")
    return import_litert()[0]


def _root(model: bytes) -> Any:
    return schema().Model.GetRootAs(model)


def schema() -> Any:
    return importlib.import_module("ai_edge_litert.schema_py_generated")


def signatures_of(model: bytes) -> dict[str, int]:
    """The subgraph of each signature."""
    root = _root(model)
    entries = map(root.SignatureDefs, range(root.SignatureDefsLength()))
    return {entry.SignatureKey().decode(): entry.SubgraphIndex() for entry in entries}


def weight_edges(model: bytes, least_bytes: int) -> list[int]:
    """Where the file's constants start and end."""
    root, start, edges = _root(model), np.frombuffer(model, np.uint8).ctypes.data, set[int]()
    for buffer in map(root.Buffers, range(root.BuffersLength())):
        if (size := buffer.DataLength() or buffer.Size()) >= least_bytes:
            at = (
                buffer.DataAsNumpy().ctypes.data - start if buffer.DataLength() else buffer.Offset()
            )
            edges |= {at, at + size}
    return sorted(edges)


class Contents:
    """The subgraphs of a file that one signature runs."""

    def __init__(self, model: bytes, signature: str | None) -> None:
        self._model = root = _root(model)
        self.entry = signatures_of(model).get(signature or "", 0)
        self._names = {code: name for name, code in vars(schema().BuiltinOperator).items()}
        self.ops: list[str] = []
        self._tensors: list[Any] = []
        self._computed: list[Any] = []
        """The ops' results, less those that may only be rows of a quantised table."""
        reached = [self.entry]
        for graph in map(root.Subgraphs, reached):
            self._tensors += map(graph.Tensors, range(graph.TensorsLength()))
            for op in map(graph.Operators, range(graph.OperatorsLength())):
                self.ops.append(self._name_of(op))
                if self.ops[-1] not in ("GATHER", "EMBEDDING_LOOKUP", "RESHAPE"):
                    self._computed += map(graph.Tensors, map(op.Outputs, range(op.OutputsLength())))
                reached += [n for n in self._called(op, self.ops[-1]) if n not in reached]

    def _name_of(self, op: Any) -> str:
        code = self._model.OperatorCodes(op.OpcodeIndex())
        name = self._names[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())]
        return str(code.CustomCode().decode() if name == "CUSTOM" else name)

    def _called(self, op: Any, name: str) -> list[int]:
        parts = {"WHILE": ("Cond", "Body"), "IF": ("Then", "Else"), "CALL_ONCE": ("Init",)}
        if name not in parts:
            return []
        options = getattr(schema(), f"{name.title().replace('_', '')}Options")()
        options.Init(op.BuiltinOptions().Bytes, op.BuiltinOptions().Pos)
        return [getattr(options, f"{part}SubgraphIndex")() for part in parts[name]]

    @property
    def has_fused_state(self) -> bool:
        return any(tensor.IsVariable() for tensor in self._tensors)

    def scheme(self, halves_count: bool) -> str:
        """How it is quantised, if it is. `halves_count` is off for a model that is float16."""
        types = schema().TensorType
        quantised = [tensor for tensor in self._tensors if _scale_of(tensor)]
        computed = {tensor.Type() for tensor in self._computed if _scale_of(tensor)}
        if computed:
            return "int16 activations" if computed == {types.INT16} else "int8"
        if quantised:
            return "dynamic range"
        has_halves = any(tensor.Type() == types.FLOAT16 for tensor in self._tensors)
        return "float16 weights" * (halves_count and has_halves)

    def _size_of(self, tensor: Any) -> int:
        """The bytes of a constant. Zero for any other tensor."""
        buffer = self._model.Buffers(tensor.Buffer())
        return int(buffer.DataLength() or buffer.Size() * (buffer.Offset() > 1))

    @property
    def int8_share(self) -> float:
        """Of the numbers in its weights."""
        types = schema().TensorType
        widths = {types.INT8: 1, types.UINT8: 1, types.FLOAT16: 2, types.FLOAT32: 4}
        sizes = {t.Buffer(): (self._size_of(t), widths.get(t.Type())) for t in self._tensors}
        counts = [(size / width, width == 1) for size, width in sizes.values() if width]
        return sum(n for n, narrow in counts if narrow) / max(sum(n for n, _ in counts), 1)

    @property
    def tensor_names(self) -> list[str]:
        """Of the tensors that ops compute."""
        return [t.Name().decode() for t in self._tensors if t.Name() and not self._size_of(t)]

    @property
    def edge_types(self) -> tuple[list[str], list[str]]:
        """The types of its quantised inputs, and of its quantised outputs."""
        graph = self._model.Subgraphs(self.entry)
        names = {code: name.lower() for name, code in vars(schema().TensorType).items()}
        inputs, outputs = (
            sorted(
                names[t.Type()] for t in map(graph.Tensors, map(side, range(count))) if _scale_of(t)
            )
            for side, count in (
                (graph.Inputs, graph.InputsLength()),
                (graph.Outputs, graph.OutputsLength()),
            )
        )
        return inputs, outputs


def _scale_of(tensor: Any) -> float:
    found = tensor.Quantization()
    return float(found.Scale(0)) if found and found.ScaleLength() else 0.0


class LiteRtExecutable(Executable):
    """Takes and gives the model's own types, converting at a quantised file's edges.

    Set `input_names` and `output_names` from the keys of `inputs` and `outputs` before a run.
    """

    def __init__(
        self,
        model: bytes,
        signature: str | None,
        outputs: Sequence[Spec],
        keeps_state: bool = False,
        xnnpack: bool = True,
        delegate: Delegate | None = None,
    ) -> None:
        self.model, self._signature, self.specs = model, signature, outputs
        self.xnnpack, self.delegate = xnnpack, delegate
        self.contents = Contents(model, signature)
        # A model's own state is in the file's variables if it has any, and else in its fused ops.
        own_state = keeps_state and "VAR_HANDLE" not in self.contents.ops
        self._resets = self.contents.has_fused_state and not own_state
        self.input_names: Sequence[str] = ()
        self.output_names: Sequence[str] = ()
        self.fixed_notes: tuple[str, ...] = (_RESET,) * self._resets
        self.restart()

    def restart(self) -> None:
        self._interpreter = new_interpreter(self.model, self.xnnpack, self.delegate)
        # XNNPACK comes later, when tensors are allocated, so these are the user's delegate's.
        self._share = share_in(self._interpreter) if self.delegate else Share()
        self._resized: set[str] = set()
        self._runner: Any = self._signature and self._interpreter.get_signature_runner(
            self._signature
        )
        if self._runner:
            self.inputs: Mapping[str, Any] = self._runner.get_input_details()
            self.outputs: Mapping[str, Any] = self._runner.get_output_details()
            # While a runner exists, the interpreter refuses to allocate tensors itself.
            self._runner = self._runner if self.contents.entry else None
        else:
            self.inputs = {d["name"]: d for d in self._interpreter.get_input_details()}
            self.outputs = {d["name"]: d for d in self._interpreter.get_output_details()}

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], object]:
        pairs = zip(self.input_names, inputs, strict=True)
        feeds = {name: quantised(value, self.inputs[name]) for name, value in pairs}
        if self.contents.entry:  # The interpreter's own methods reach only the first subgraph.
            return functools.partial(self._runner, **feeds)
        for name, value in feeds.items():
            # On aarch64, LiteRT 2.4's Python wrapper crashes if it is asked to resize to a scalar.
            if value.ndim or name in self._resized or len(self.inputs[name]["shape"]):
                shape = np.array(value.shape, np.int32)
                self._interpreter.resize_tensor_input(self.inputs[name]["index"], shape)
                self._resized.add(name)
        self._interpreter.allocate_tensors()
        for name, value in feeds.items():
            self._interpreter.set_tensor(self.inputs[name]["index"], value)
        return self._interpreter.invoke  # type: ignore[no-any-return]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            given: Any = self.prepare(inputs)()
            results = [given[name] if given else self._read(name) for name in self.output_names]
        except (RuntimeError, ValueError) as error:
            summary = _NO_VALUE if "variable != nullptr" in str(error) else first_line(error)
            raise StageError(Stage.RUN, summary, str(error)) from None
        self.notes = (*self._how_it_ran(), *self.fixed_notes)
        if self.delegate:
            self.untested = _UNSEEN if self.contents.entry else self._share.untested(self.delegate)
        if self._resets:
            self.restart() if self.contents.entry else self._interpreter.reset_all_variables()
        for index, (name, spec) in enumerate(zip(self.output_names, self.specs, strict=True)):
            if self.outputs[name]["quantization"][0] and "float" in spec.dtype:
                real = dequantised(results[index], self.outputs[name])
                results[index] = real.astype(dtype_named(spec.dtype))
        return results

    def _read(self, name: str) -> Array:
        return read(self._interpreter, self.outputs[name]["index"])

    def order_cautions(self) -> tuple[str, ...]:
        """An app that binds tensors by position gets them in the file's order."""
        graph = _root(self.model).Subgraphs(self.contents.entry)
        sides = (
            ("inputs", self.input_names, self.inputs, graph.InputsAsNumpy()),
            ("outputs", self.output_names, self.outputs, graph.OutputsAsNumpy()),
        )
        return tuple(
            caution
            for what, names, details, indices in sides
            for caution in order_caution(
                what,
                names,
                sorted(names, key=lambda n: list(indices).index(details[n]["index"])),
            )
        )

    def _how_it_ran(self) -> list[str]:
        nodes = sum(op["op_name"] == "DELEGATE" for op in self._interpreter._get_ops_details())
        ran = nodes > self._share.parts
        notes = [] if self.contents.entry else ["XNNPACK ran" if ran else "XNNPACK did not run"]
        if (delegate := self.delegate) and not self.contents.entry:
            notes.insert(0, self._share.text(delegate, len(self.contents.ops)))
        if flex := sorted({op for op in self.contents.ops if op.startswith("Flex")}):
            notes.append(f"TensorFlow's own kernels ran {', '.join(flex)}")
        return notes


def read(interpreter: Any, index: int) -> Array:
    try:
        return np.asarray(interpreter.get_tensor(index))
    except ValueError:
        # LiteRT 2.4 computes an empty tensor, but its Python wrapper refuses to read one.
        details = next(d for d in interpreter.get_output_details() if d["index"] == index)
        if 0 not in details["shape"]:
            raise
        return np.empty(details["shape"], details["dtype"])


def dequantised(value: Array, details: Mapping[str, Any]) -> Array:
    scale, zero = details["quantization"]
    if not scale or value.dtype.kind == "f":
        return value
    return np.asarray((value.astype(np.float64) - zero) * scale, np.float32)


def quantised(value: Array, details: Mapping[str, Any]) -> Array:
    scale, zero = details["quantization"]
    if not scale or value.dtype.kind != "f":
        return value
    limits = np.iinfo(details["dtype"])
    steps = np.clip(np.round(value / scale) + zero, limits.min, limits.max)
    return np.asarray(steps).astype(details["dtype"])
