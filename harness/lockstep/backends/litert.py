"""Runs a `.tflite` file on LiteRT, and reads what is in one."""

import functools
import importlib
import importlib.metadata
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array, Spec, dtype_named
from lockstep.backends.interface import Executable, StageError
from lockstep.errors import first_line
from lockstep.outcome import Stage

QUANTISED = "The file is quantised"

_RESET = (
    "the file's fused LSTM keeps its state from call to call, and the model does not. Lockstep "
    "calls reset_all_variables() between calls, and so must your app"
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


def _root(model: bytes) -> Any:
    return _schema().Model.GetRootAs(model)


def _schema() -> Any:
    return importlib.import_module("ai_edge_litert.schema_py_generated")


def signatures_of(model: bytes) -> dict[str, int]:
    """The subgraph of each signature."""
    root = _root(model)
    entries = map(root.SignatureDefs, range(root.SignatureDefsLength()))
    return {entry.SignatureKey().decode(): entry.SubgraphIndex() for entry in entries}


class Contents:
    """The subgraphs of a file that one signature runs."""

    def __init__(self, model: bytes, signature: str | None) -> None:
        self._model = root = _root(model)
        self.entry = signatures_of(model).get(signature or "", 0)
        self._names = {code: name for name, code in vars(_schema().BuiltinOperator).items()}
        self.ops: list[str] = []
        self._tensors: list[Any] = []
        reached = [self.entry]
        for graph in map(root.Subgraphs, reached):
            self._tensors += map(graph.Tensors, range(graph.TensorsLength()))
            for op in map(graph.Operators, range(graph.OperatorsLength())):
                self.ops.append(self._name_of(op))
                reached += [n for n in self._called(op, self.ops[-1]) if n not in reached]

    def _name_of(self, op: Any) -> str:
        code = self._model.OperatorCodes(op.OpcodeIndex())
        name = self._names[max(code.BuiltinCode(), code.DeprecatedBuiltinCode())]
        return str(code.CustomCode().decode() if name == "CUSTOM" else name)

    def _called(self, op: Any, name: str) -> list[int]:
        parts = {"WHILE": ("Cond", "Body"), "IF": ("Then", "Else"), "CALL_ONCE": ("Init",)}
        if name not in parts:
            return []
        options = getattr(_schema(), f"{name.title().replace('_', '')}Options")()
        options.Init(op.BuiltinOptions().Bytes, op.BuiltinOptions().Pos)
        return [getattr(options, f"{part}SubgraphIndex")() for part in parts[name]]

    @property
    def has_fused_state(self) -> bool:
        return any(tensor.IsVariable() for tensor in self._tensors)

    def is_quantised(self, halves_count: bool) -> bool:
        return any(
            _scale_of(t) or (halves_count and t.Type() == _schema().TensorType.FLOAT16)
            for t in self._tensors
        )

    def stated_range(self, index: int) -> tuple[float, float] | None:
        """The real values that an input can stand for, if it is quantised or soon will be."""
        graph = self._model.Subgraphs(self.entry)
        for op in map(graph.Operators, range(graph.OperatorsLength())):
            if self._name_of(op) == "QUANTIZE" and op.Inputs(0) == index:
                index = index if _scale_of(graph.Tensors(index)) else op.Outputs(0)
        tensor, types = graph.Tensors(index), _schema().TensorType
        kinds: Any = {types.INT8: np.int8, types.UINT8: np.uint8, types.INT16: np.int16}
        if not (scale := _scale_of(tensor)) or tensor.Type() not in kinds:
            return None
        limits, zero = np.iinfo(kinds[tensor.Type()]), tensor.Quantization().ZeroPoint(0)
        return (limits.min - zero) * scale, (limits.max - zero) * scale


def _scale_of(tensor: Any) -> float:
    found = tensor.Quantization()
    return float(found.Scale(0)) if found and found.ScaleLength() else 0.0


def _key(name: str) -> str:
    """`out["logits"]`, `Logits:0` and `serving_default_logits:0` are all `logits`."""
    words = re.findall(r"\w+", re.sub(r":\d+$", "", name).removeprefix("serving_default_"))
    return str(words[-1]).lower() if words else ""


def match_names(wanted: Sequence[str], names: Sequence[str]) -> list[str] | None:
    """The file's name for each of the model's tensors. Position alone is never trusted."""
    if sorted(wanted) == sorted(names):
        return list(wanted)
    by_key = {_key(name): name for name in names}
    if not len(wanted) == len(names) == len(by_key):
        return None
    stems = [_key(name.partition("[")[0]) for name in wanted]
    numbered = ([f"{stem}_{n}" for n in range(len(names))] for stem in ("output", "input", "args"))
    for keys in ([*map(_key, wanted)], stems, *numbered):
        if set(keys) == set(by_key):
            return [by_key[key] for key in keys]
    return list(names) if len(names) == 1 else None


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
    ) -> None:
        self._model, self._signature, self._specs, self._xnnpack = (
            model,
            signature,
            outputs,
            xnnpack,
        )
        self.contents = Contents(model, signature)
        # A model's own state is in the file's variables if it has any, and else in its fused ops.
        own_state = keeps_state and "VAR_HANDLE" not in self.contents.ops
        self._resets = self.contents.has_fused_state and not own_state
        self.input_names: Sequence[str] = ()
        self.output_names: Sequence[str] = ()
        self.fixed_notes: tuple[str, ...] = (_RESET,) * self._resets
        self.restart()

    def restart(self) -> None:
        litert = import_litert()[0]
        kinds = litert.OpResolverType
        resolver = kinds.AUTO if self._xnnpack else kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        self._interpreter = litert.Interpreter(
            model_content=self._model, experimental_op_resolver_type=resolver
        )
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
        feeds = {name: _quantised(value, self.inputs[name]) for name, value in pairs}
        if self.contents.entry:  # The interpreter's own methods reach only the first subgraph.
            return functools.partial(self._runner, **feeds)
        for name, value in feeds.items():
            shape = np.array(value.shape, np.int32)
            self._interpreter.resize_tensor_input(self.inputs[name]["index"], shape)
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
        if self._resets:
            self.restart() if self.contents.entry else self._interpreter.reset_all_variables()
        for index, (name, spec) in enumerate(zip(self.output_names, self._specs, strict=True)):
            scale, zero = self.outputs[name]["quantization"]
            if scale and "float" in spec.dtype:
                real = (results[index].astype(np.float64) - zero) * scale
                results[index] = np.asarray(real).astype(dtype_named(spec.dtype))
        return results

    def _read(self, name: str) -> Array:
        # LiteRT 2.4 computes an empty tensor, but its Python wrapper refuses to read one.
        index = self.outputs[name]["index"]
        details = next(d for d in self._interpreter.get_output_details() if d["index"] == index)
        if 0 in details["shape"]:
            return np.empty(details["shape"], details["dtype"])
        return np.asarray(self._interpreter.get_tensor(index))

    def _how_it_ran(self) -> list[str]:
        ran = any(op["op_name"] == "DELEGATE" for op in self._interpreter._get_ops_details())
        notes = [] if self.contents.entry else ["XNNPACK ran" if ran else "XNNPACK did not run"]
        if flex := sorted({op for op in self.contents.ops if op.startswith("Flex")}):
            notes.append(f"TensorFlow's own kernels ran {', '.join(flex)}")
        return notes


def _quantised(value: Array, details: Mapping[str, Any]) -> Array:
    scale, zero = details["quantization"]
    if not scale or value.dtype.kind != "f":
        return value
    limits = np.iinfo(details["dtype"])
    steps = np.clip(np.round(value / scale) + zero, limits.min, limits.max)
    return np.asarray(steps).astype(details["dtype"])
