"""ONNX Runtime on the CPU, running an `.onnx` file or what tf2onnx makes of a function."""

import contextlib
import ctypes
import functools
import hashlib
import importlib
import importlib.metadata
import logging
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lockstep.arrays import Array, Spec, dtype_named
from lockstep.backends import from_torch, onnx_quantising
from lockstep.backends.adapting import Adapted, Fit
from lockstep.backends.from_torch import TORCH_EXPORT
from lockstep.backends.interface import (
    Backend,
    Converted,
    Executable,
    Info,
    Program,
    StageError,
    Switch,
)
from lockstep.backends.remote import runner
from lockstep.backends.xla import import_tensorflow
from lockstep.errors import LockstepError, first_line, unknown
from lockstep.model_source import SHAPES
from lockstep.outcome import Stage

_INSTALL = "It needs Lockstep's onnxruntime extra. Run: pip install onnxruntime tf2onnx"

_NO_NUMPY_TYPE = re.compile(r"complex|float\d_|u?int[24]$")
"""ONNX Runtime's Python API cannot pass these."""

_BFLOAT16 = 16
"""`onnx.TensorProto.BFLOAT16`. A device may not have that package."""


def import_extra(name: str) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise StageError(Stage.UNAVAILABLE, f"{name} does not load ({error}). {_INSTALL}") from None
    if name == "onnxruntime":
        module.disable_telemetry_events()
    return module


def version() -> str:
    return f"ONNX Runtime {import_extra('onnxruntime').__version__}"


def open_session(
    model: bytes | str,
    optimise: bool = True,
    threads: int = 0,
    disabled: Sequence[str] = (),
    severity: int = 4,
) -> Any:
    """`model` is a file's contents, or its path if it keeps weights in other files."""
    runtime = import_extra("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = severity, threads
    # By default its idle threads wait in a busy loop.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimise:
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return runtime.InferenceSession(
            model,
            options,
            ["CPUExecutionProvider"],
            enable_fallback=0,
            disabled_optimizers=set(disabled),
        )
    except Exception as error:  # Its errors have no common base of their own.
        raise _refusal(Stage.COMPILE, error) from None


def parse(model: bytes | str, with_data: bool = True) -> Any:
    onnx = import_extra("onnx")
    is_path = isinstance(model, str)
    return onnx.load(model, "protobuf", with_data) if is_path else onnx.load_from_string(model)


def whole(path: str) -> bytes:
    """A file with its external data inside, as a device gets it."""
    model = parse(path)
    if sum(len(tensor.raw_data) for tensor in _constants(model)) >= 2**31 - 2**24:
        raise StageError(Stage.UNAVAILABLE, f"{path} is over 2 GB, and a launcher sends one file.")
    return bytes(model.SerializeToString())


def _graphs(model: Any) -> list[Any]:
    """With its functions, and those inside its loops and branches."""
    found = [model.graph, *model.functions]
    for graph in found:
        found += [own.g for node in graph.node for own in node.attribute if own.HasField("g")]
    return found


def _constants(model: Any) -> Iterator[Any]:
    for graph in _graphs(model):
        yield from getattr(graph, "initializer", ())
        yield from (own.t for node in graph.node for own in node.attribute if own.HasField("t"))


def int8_share(path: str) -> float:
    """Of the numbers in a file's weights."""
    to_type = import_extra("onnx").helper.tensor_dtype_to_np_dtype
    sizes = [
        (math.prod(t.dims), to_type(t.data_type).itemsize) for t in _constants(parse(path, False))
    ]
    return sum(n for n, width in sizes if width == 1) / max(sum(n for n, _ in sizes), 1)


def scheme_of(model: bytes | str, halves_count: bool) -> str:
    """How a file is quantised, if it is. `halves_count` is off for a model that is float16."""
    parsed, kinds = parse(model, False), import_extra("onnx").TensorProto
    nodes = [node for graph in _graphs(parsed) for node in graph.node]
    ops = {node.op_type for node in nodes}
    if any(op.startswith("DynamicQuantize") for op in ops):
        return "dynamic range"
    if any(op == "QuantizeLinear" or op.startswith("QLinear") for op in ops):
        return "int8"
    if ops & {"DequantizeLinear", "GatherBlockQuantized", "MatMulBnb4", "MatMulNBits"}:
        return "integer weights"
    types = {tensor.data_type for tensor in _constants(parsed)}
    if types & {kinds.FLOAT16, kinds.BFLOAT16}:
        return "float16 weights" * halves_count
    casts = (own for node in nodes if node.op_type == "Cast" for own in node.attribute)
    return "float16" * (
        halves_count and any(c.name == "to" and c.i == kinds.FLOAT16 for c in casts)
    )


def has_weights_of(model: bytes | str, other: str) -> bool:
    """Whether each of a file's narrow weights is in the other file too, and so was not rounded."""

    def narrow(source: bytes | str) -> set[bytes]:
        arrays = map(import_extra("onnx").numpy_helper.to_array, _constants(parse(source)))
        return {hashlib.sha256(x.tobytes()).digest() for x in arrays if x.itemsize < 4}

    return narrow(model) <= narrow(other)


def labels_of(model: bytes | str) -> list[list[Any]]:
    """The keys of each map that a file returns. Only the values are compared as outputs."""
    maps = (node for node in parse(model, False).graph.node if node.op_type == "ZipMap")
    return [sorted([*own.ints, *own.strings]) for node in maps for own in node.attribute]


def _refusal(stage: Stage, error: Exception) -> StageError:
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"/onnxruntime_src/\S+ .*?\) (?:const )?(?:\[with .*?\] )?", "", text)
    text = re.sub(r"^Load model from .*? failed: ?", "", text)
    op = re.search(r"(?:with name '|Name:'|In Node, \(\"|[Nn]ode \()([^'\")]+)", text)
    if lacking := re.search(r"No Op registered for (\w+)", text):
        text = f"ONNX Runtime has no op {lacking[1]} in this opset."
    elif lacking := re.search(r"Could not find an implementation for (\w+)", text):
        text = f"ONNX Runtime has no CPU kernel for {lacking[1]} in this type."
    elif lacking := re.search(r"Type '?tensor\((\w+)\)'? .*of operator \((\w+)\)", text):
        text = f"ONNX does not define {lacking[2]} for {lacking[1]}."
    return StageError(stage, first_line(text, 400), str(error), op=op and op[1])


class OnnxExecutable(Executable):
    """Set `input_names` and `output_names` before a run."""

    def __init__(
        self, model: bytes | str, optimise: bool = True, disabled: Sequence[str] = ()
    ) -> None:
        self.model, self.optimise = model, optimise
        self.session = open_session(model, optimise, disabled=disabled)
        self.inputs = [value.name for value in self.session.get_inputs()]
        sides = *self.session.get_inputs(), *self.session.get_outputs()
        self._sequences = {value.name for value in sides if value.type.startswith("seq(tensor")}
        self.outputs = [value.name for value in self.session.get_outputs()]
        self.outputs += [name + SHAPES for name in self.outputs if name in self._sequences]
        self.input_names: Sequence[str] = ()
        self.output_names: Sequence[str] = ()

    @property
    def _asked(self) -> list[str]:
        return list(dict.fromkeys(name.removesuffix(SHAPES) for name in self.output_names))

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], Any]:
        pairs = zip(self.input_names, inputs, strict=True)
        feeds: dict[str, Any] = {n: _for_runtime(value) for n, value in pairs if n in self.inputs}
        feeds |= {n: [*map(np.asarray, feeds[n])] for n in feeds.keys() & self._sequences}
        if not any("bfloat16" in own.type for own in self.session.get_outputs()):
            return functools.partial(self.session.run, self._asked, feeds)
        wrap = import_extra("onnxruntime").OrtValue.ortvalue_from_numpy
        feeds = {n: wrap(x) if isinstance(x, np.ndarray) else x for n, x in feeds.items()}
        return functools.partial(self.session.run_with_ort_values, self._asked, feeds)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            found = dict(zip(self._asked, self.prepare(inputs)(), strict=True))
        except Exception as error:
            raise _refusal(Stage.RUN, error) from None
        for value in (own for own in self.session.get_outputs() if own.name in self._sequences):
            items, empty = (
                found.get(value.name, ()),
                np.zeros(0, dtype_named(type_named(value.type))),
            )
            found[value.name] = np.concatenate([empty, *map(np.ravel, items)])
            found[value.name + SHAPES] = np.array([n for x in items for n in x.shape], np.int64)
        return [_from_runtime(found[name]) for name in self.output_names]


def type_named(name: str) -> str:
    """Lockstep's name for the type of the values in one of ONNX Runtime's: `tensor(float)`."""
    inner = name.rpartition("(")[2].rstrip(")")
    return {"float": "float32", "double": "float64"}.get(inner, inner)


def _load(
    model: bytes | str, optimise: bool, disabled: Sequence[str], names: Any
) -> OnnxExecutable:
    """Without `names`, the inputs and outputs are in the file's own order."""
    executable = OnnxExecutable(model, optimise, disabled)
    own = names or (executable.inputs, executable.outputs)
    executable.input_names, executable.output_names = own
    return executable


def _from_runtime(value: Any) -> Array:
    """`ZipMap` gives a map from labels to scores for each row. They become rows of scores."""
    if isinstance(value, list) and all(isinstance(row, dict) for row in value):
        return np.array([[row[label] for label in sorted(row)] for row in value], np.float32)
    if hasattr(value, "data_ptr"):  # An `OrtValue`, which makes no array of bfloat16.
        data = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
        return np.frombuffer(data, dtype_named(type_named(value.data_type()))).reshape(
            value.shape()
        )
    return np.asarray(value)


def _passes_that_change(model: str) -> list[str]:
    """ONNX Runtime names its passes only in its log, which it writes to this process's stderr."""
    with tempfile.TemporaryFile() as log:
        own = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            open_session(model, severity=1)
        finally:
            os.dup2(own, 2)
            os.close(own)
        log.seek(0)
        found = re.findall(rb"GraphTransformer (\w+) modified: 1", log.read())
    return [name.decode() for name in dict.fromkeys(found)]


def _for_runtime(value: Array) -> Any:
    if value.dtype.name == "bfloat16":
        wrap = import_extra("onnxruntime").OrtValue.ortvalue_from_numpy_with_onnx_type
        return wrap(np.array(value, order="C").view(np.uint16), _BFLOAT16)
    # It takes strings as text, and would otherwise take the `repr` of each.
    return np.vectorize(bytes.decode, "O")(value) if value.dtype == object else value


class OnnxRuntime(Backend):
    form = "onnx", "saved_model", TORCH_EXPORT
    defaults: ClassVar[Mapping[str, Any]] = {
        "opset": 18,
        "graph_optimizations": True,
        "disabled_optimizers": [],
        "optimize_export": True,
        "quantize": "",
        "keep_float": [],
        "input_type": "float32",
        **runner.OPTIONS,
    }

    def probe(self) -> Info:
        if (scheme := self.options["quantize"]) not in ("", *onnx_quantising.SCHEMES):
            problem = unknown("scheme", scheme, onnx_quantising.SCHEMES)
            raise LockstepError(f"The option quantize: {problem}")
        if self.options["input_type"] not in ("float32", scheme == "float16" and scheme):
            raise LockstepError('input_type is "float32", or "float16" with that for quantize.')
        if self.options["keep_float"] and not scheme:
            raise LockstepError("keep_float is a list of nodes' names, for the option quantize.")
        here, self.runner = version(), runner.runner_for(self.options)
        runtime = self.runner.ask(version, reply=str)
        self.runner.check_version("onnxruntime", *(v.rpartition(" ")[2] for v in (runtime, here)))
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            runtime += f", tf2onnx {importlib.metadata.version('tf2onnx')}"
        how: dict[str, Any] = {"opens": ["onnx"], "through": {TORCH_EXPORT: "torch.onnx.export"}}
        how["weight_copies"] = {"saved_model": 20, TORCH_EXPORT: 2}
        return self.runner.placed(Info(runtime, "CPU", True, calibrates=scheme == "int8", **how))

    def switches(self, program: Program) -> Sequence[Switch]:
        is_plain = program.form != "saved_model" and not self.options["quantize"]
        if not is_plain or not self.options["graph_optimizations"]:
            return ()
        own = list(self.options["disabled_optimizers"])
        found = [
            Switch(
                f"the optimiser's pass {name}",
                {"disabled_optimizers": [*own, name]},
                f'give InferenceSession disabled_optimizers=["{name}"]',
            )
            for name in _passes_that_change(self._file_of(program))
        ]
        setting = "set graph_optimization_level to ORT_DISABLE_ALL in the SessionOptions"
        found.append(Switch("the optimiser", {"graph_optimizations": False}, setting))
        if program.form == TORCH_EXPORT and self.options["optimize_export"]:
            setting = "give torch.onnx.export optimize=False"
            options = {"optimize_export": False, "graph_optimizations": False}
            found.append(Switch("the optimiser of torch.onnx.export", options, setting))
        return found

    def _file_of(self, program: Program) -> str:
        """PyTorch's exporter keeps its own opset, unless the user names one."""
        if program.form == "onnx":
            return program.onnx_file
        opset = self.options["opset"] if self.options["opset"] != self.defaults["opset"] else None
        return from_torch.to_onnx(program, self.context, self.options["optimize_export"], opset)

    def variations(self) -> Sequence[Mapping[str, Any]]:
        return [{"graph_optimizations": not self.options["graph_optimizations"]}]

    def compile(self, program: Program) -> Executable:
        for spec in (*program.inputs, *program.outputs):
            if _NO_NUMPY_TYPE.match(spec.dtype):
                summary = f"ONNX Runtime's Python API cannot pass {spec.dtype} values."
                raise StageError(Stage.COMPILE, summary)
            if spec.dtype == "bfloat16" and program.form == "saved_model":
                raise StageError(Stage.COMPILE, "tf2onnx would make bfloat16 into float16.")
        how = self.options["graph_optimizations"], self.options["disabled_optimizers"]
        model: bytes | str
        if program.form == "onnx":
            model, names = (
                program.onnx_file,
                program.source and (program.source.inputs, program.source.outputs),
            )
        else:
            is_torchs = program.form == TORCH_EXPORT
            model = self._file_of(program) if is_torchs else self._convert(program)
            names = (
                tuple(_numbered("input", program.inputs)),
                tuple(_numbered("output", program.outputs)),
            )
        if self.options["quantize"]:
            model = self._quantised(model, program, names[0] if names else ())
        sent = whole(model) if self.runner.machine and isinstance(model, str) else model
        executable = self.runner.load(_load, sent, *how, names)
        if self.options["input_type"] == "float16":
            casts = ("float16" * (spec.dtype == "float32") for spec in program.inputs)
            executable = Adapted(executable, [Fit("", None, cast) for cast in casts])
        executable.converted = Converted(
            model, ".onnx", *(names or ((), ())), "", self.options["keep_float"]
        )
        executable.scheme = scheme_of(model, True) if self.options["quantize"] else ""
        return executable

    def _quantised(self, model: bytes | str, program: Program, names: Sequence[str]) -> str:
        folder = Path(tempfile.mkdtemp(dir=self.context.scratch))
        if isinstance(model, bytes):
            (folder / "float.onnx").write_bytes(model)
        source = model if isinstance(model, str) else str(folder / "float.onnx")
        names = names or [value.name for value in parse(source, False).graph.input]

        def samples() -> Iterator[dict[str, Array]]:
            with np.load(program.calibration or "") as stored:
                for start in range(0, len(stored), len(names)):
                    yield {name: stored[f"arr_{start + at}"] for at, name in enumerate(names)}

        how = (
            self.options["quantize"],
            self.options["keep_float"],
            self.options["input_type"] == "float32",
            is_large(source),
        )
        code = onnx_quantising.lines(source, target := str(folder / "quantised.onnx"), *how)
        with contextlib.chdir(folder):  # The tools leave files in the current folder.
            exec(code, {"samples": samples})
        return target

    def _convert(self, program: Program) -> bytes:
        tf, tf2onnx = import_tensorflow(), import_extra("tf2onnx")
        loaded = tf.saved_model.load(str(program.saved_model))
        graph = loaded.call.concrete_functions[0].graph.as_graph_def()
        nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
        if any(re.match("Assign.*VariableOp|Resource(?!Gather)", node.op) for node in nodes):
            # tf2onnx would freeze each variable at its saved value, without a word.
            summary = "ONNX has no variables, and this function updates one or uses an updated one."
            raise StageError(Stage.COMPILE, summary)
        if any(node.op == "XlaCallModule" for node in nodes):
            summary = "tf2onnx cannot convert StableHLO, which is what a model from JAX holds."
            raise StageError(Stage.COMPILE, summary)
        pairs = zip(_numbered("input", program.inputs), program.inputs, strict=True)
        signature = [tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in pairs]
        function = tf.function(lambda *inputs: loaded.call(*inputs), autograph=False)
        errors = _Errors()
        logging.getLogger("tf2onnx").addHandler(errors)
        try:
            model, _ = tf2onnx.convert.from_function(function, signature, self.options["opset"])
            data = bytes(model.SerializeToString())
        except Exception as error:
            errors.first = errors.first or f"{type(error).__name__}: {first_line(error)}"
        finally:
            logging.getLogger("tf2onnx").removeHandler(errors)
        if errors.first:
            raise StageError(Stage.COMPILE, f"tf2onnx fails. {errors.first}", op=errors.op)
        return data


def _numbered(stem: str, specs: Sequence[Spec]) -> list[str]:
    return [f"{stem}_{number}" for number in range(len(specs))]


class _Errors(logging.Handler):
    """For an op that it cannot convert, tf2onnx only logs an error, and writes a broken file."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.first, self.op = "", ""

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if self.first:
            return
        if found := re.match(r"Tensorflow op \[(.+): (\w+)\] is not supported", text):
            self.op, self.first = found[1], f"It has no conversion for {found[2]}."
        elif found := re.match(r"Failed to convert node '(.+?)'", text):
            cause = record.exc_info and record.exc_info[1]
            self.op, self.first = found[1], first_line(cause or text)


def is_large(path: str) -> bool:
    """Whether a copy of the file may need external data."""
    return (
        sum(4 * math.prod(tensor.dims) for tensor in _constants(parse(path, False)))
        >= 2**31 - 2**26
    )
