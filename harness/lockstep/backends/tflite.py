"""LiteRT, running a `.tflite` file or what TensorFlow's converter makes of a model.

A model on disk is converted from its own files, with the call that its owner would make. Any other
function is converted from the SavedModel that Lockstep writes for it.
"""

import ctypes
import functools
import importlib
import importlib.metadata
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lockstep.arrays import Array, Spec
from lockstep.backends import adapting, litert, litert_torch
from lockstep.backends.cache import file_digest
from lockstep.backends.delegates import Delegate
from lockstep.backends.from_torch import TORCH_OPS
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
from lockstep.model_source import Source, files_of
from lockstep.outcome import Stage

_SIGNATURE = "serving_default"

LARGE_FILE_BYTES = 32 << 20
"""From this size, the weights go after the flatbuffer, as they must past 2 GB. The ops are the
same, and the converter does not copy the whole file several times to add its metadata."""

SCHEMES = "float16", "dynamic", "int8", "int16"
_CALIBRATED = "int8", "int16"
_EDGE_TYPES = {"int8": ("int8", "uint8"), "int16": ("int16",)}
INT16_OPS = "EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8"

_DELEGATE = "runtime's delegate"

_UNUSUAL_TYPES = {"f16": "float16", "bf16": "bfloat16", "f64": "float64"}


class TfLite(Backend):
    form = "tflite", "saved_model", TORCH_OPS
    defaults: ClassVar[Mapping[str, Any]] = {
        "xnnpack": True,
        "float16_weights": False,
        "flex": False,
        "quantize": "",
        "keep_float": [],
        "input_type": "float32",
        "output_type": "float32",
        "delegate": "",
        "delegate_options": {},
        **runner.OPTIONS,
    }

    def new_runner(self) -> runner.Runner:
        return runner.runner_for(self.options)

    def probe(self) -> Info:
        scheme, kept = self.options["quantize"], self.options["keep_float"]
        if scheme and scheme not in SCHEMES:
            raise LockstepError(f"The option quantize: {unknown('scheme', scheme, SCHEMES)}")
        if kept and (scheme != "int8" or not all(isinstance(name, str) for name in kept)):
            raise LockstepError('keep_float is a list of tensors\' names, for quantize = "int8".')
        for name in ("input_type", "output_type"):
            if self.options[name] not in (kinds := ("float32", *_EDGE_TYPES.get(scheme, ()))):
                raise LockstepError(
                    f"With quantize = {scheme!r}, {name} is one of: {', '.join(kinds)}."
                )
        here, delegate = litert.version(), Delegate.of(self.options)
        self.runner = self.new_runner()
        version = self.runner.ask(litert.check_runtime, delegate, reply=str)
        self.runner.check_version("ai-edge-litert", version, here)
        version = f"LiteRT {version}"
        with suppress(importlib.metadata.PackageNotFoundError):
            version += f", converter {importlib.metadata.version('tensorflow')}"
        info = Info(
            version,
            litert.device_name(self.options["xnnpack"], delegate),
            embeds_weights=True,
            converts_files=True,
            weight_copies={"saved_model": 4, TORCH_OPS: 4},
            opens=["tflite"],
            through={TORCH_OPS: "litert_torch.convert"},
            calibrates=scheme in _CALIBRATED,
        )
        return self.runner.placed(info)

    def variations(self) -> Sequence[Mapping[str, Any]]:
        return [{"xnnpack": not self.options["xnnpack"]}]

    def switches(self, program: Program) -> Sequence[Switch]:
        found = []
        if program.form != "saved_model" and (delegate := Delegate.of(self.options)):
            without = {"delegate": "", "delegate_options": {}}
            found.append(
                Switch(f"the delegate {delegate.name}", without, "do not load it", _DELEGATE)
            )
        if program.form != "saved_model" and self.options["xnnpack"]:
            setting = "give the Interpreter the op resolver BUILTIN_WITHOUT_DEFAULT_DELEGATES"
            found.append(Switch("XNNPACK", {"xnnpack": False}, setting, _DELEGATE))
        return found

    @functools.cached_property
    def _of_torch(self) -> litert_torch.Converter:
        return litert_torch.Converter(self.context)

    @functools.cached_property
    def _tf(self) -> Any:
        return import_tensorflow()

    def compile(self, program: Program) -> Executable:
        if program.form != "saved_model":
            if self.options["quantize"] or self.options["float16_weights"]:
                summary = "It quantises only a TensorFlow model. Check your file as a --candidate."
                raise StageError(Stage.COMPILE, summary)
            return self.load(program)
        return _OfFile(self, program) if program.source else self.load(program)

    def describe(self, program: Program) -> Mapping[str, Any]:
        model = self._converted(program, ())
        signature = next(iter(litert.signatures_of(model)), None)
        return {"tflite_ops": litert.Contents(model, signature).ops}

    def _converted(
        self, program: Program, shapes: Sequence[Spec], calibrates_only: bool = False
    ) -> bytes:
        source = program.source or _own_source(program)
        if program.form == "tflite":
            return Path(source.path).read_bytes()
        if program.form == TORCH_OPS:
            return self._of_torch.convert(program)

        def convert() -> bytes:
            if calibrates_only or not self.options["keep_float"]:
                return self._convert(source, shapes, program.calibration, calibrates_only)
            calibrated = self._converted(program, shapes, calibrates_only=True)
            # This is what QuantizationDebugger does, less its model for debugging.
            quantise = importlib.import_module("tensorflow.lite.python.convert").mlir_quantize
            edges = dict(zip(("input_data_type", "output_data_type"), self._edges, strict=True))
            return bytes(quantise(calibrated, denylisted_nodes=self._denylist(calibrated), **edges))

        if not program.source and not calibrates_only:
            return convert()
        files = [*files_of(Path(source.path)), *filter(None, [program.calibration])]
        digests = [file_digest(file, self.context.cache) for file in files]
        options = {key: value for key, value in self.options.items() if key not in runner.OPTIONS}
        options |= {"keep_float": None} if calibrates_only else {}
        key = "tflite", digests, repr(source), repr(shapes), options, self._versions(source)
        return self.context.cache.program(key, convert)

    @property
    def _edges(self) -> list[Any]:
        return [self._tf.as_dtype(self.options[name]) for name in ("input_type", "output_type")]

    def _denylist(self, calibrated: bytes) -> list[str]:
        """The tensors that `keep_float` names. Quantising drops parts of a fused tensor's name."""
        names, found = litert.Contents(calibrated, None).tensor_names, list[str]()
        for wanted in self.options["keep_float"]:
            parts = set(wanted.rstrip("0123456789").split(";"))
            alike = [n for n in names if parts <= set(n.rstrip("0123456789").split(";"))]
            found += [wanted] if wanted in names else sorted(alike, key=len)[:1]
        return list(dict.fromkeys(found))

    def load(self, program: Program, shapes: Sequence[Spec] = ()) -> Executable:
        """`shapes` are those to convert a model on disk for, if not its own."""
        source, kept = program.source or _own_source(program), self.options["keep_float"]
        file = _Loadable(
            self._converted(program, shapes),
            source.inputs,
            source.outputs,
            program.outputs,
            program.keeps_state,
            self.options["xnnpack"],
            Delegate.of(self.options),
            is_quantised=bool(self.options["quantize"]),
            is_shipped=bool(program.source) and program.form != "tflite",
            signature=source.signature * (program.form == "tflite"),
        )
        _release_memory()
        executable = self.runner.load(_load, file)
        kept = self._denylist(self._converted(program, shapes, True)) if kept else ()
        names = source.inputs, source.outputs
        executable.converted = Converted(file.model, ".tflite", *names, file.signature, kept)
        return (
            litert_torch.Narrowed(executable, program) if program.form == TORCH_OPS else executable
        )

    def _versions(self, source: Source) -> list[str]:
        keras = [importlib.import_module(source.kind).__version__] if "keras" in source.kind else []
        return [self._tf.__version__, self._tf.__git_version__, *keras]

    def _convert(
        self, source: Source, shapes: Sequence[Spec], samples: Path | None, calibrates_only: bool
    ) -> bytes:
        lite, scheme = self._tf.lite, self.options["quantize"]
        try:
            converter = self._converter(source, shapes)
            converter.target_spec.supported_ops = {lite.OpsSet.TFLITE_BUILTINS}
            if self.options["flex"]:
                converter.target_spec.supported_ops |= {lite.OpsSet.SELECT_TF_OPS}
            if scheme or self.options["float16_weights"]:
                converter.optimizations = [lite.Optimize.DEFAULT]
            if scheme == "float16" or self.options["float16_weights"]:
                converter.target_spec.supported_types = [self._tf.float16]
            if scheme == "int16":
                converter.target_spec.supported_ops |= {getattr(lite.OpsSet, INT16_OPS)}
            size = sum(file.stat().st_size for file in files_of(Path(source.path)))
            if samples:
                converter.representative_dataset = lambda: _calibration(source, samples)
                converter._experimental_calibrate_only = calibrates_only
                if not calibrates_only:
                    converter.inference_input_type, converter.inference_output_type = self._edges
            elif size > LARGE_FILE_BYTES:
                converter._experimental_use_buffer_offset = True
            return bytes(converter.convert())
        except Exception as error:  # Its ConverterError is private, and derives from Exception.
            raise _refusal(str(error)) from None

    def _converter(self, source: Source, shapes: Sequence[Spec]) -> Any:
        tf, pairs = self._tf, list(zip(source.inputs, shapes, strict=False))
        if source.kind == "frozen_graph":
            sizes = {name: list(spec.shape or ()) for name, spec in pairs}
            return tf.compat.v1.lite.TFLiteConverter.from_frozen_graph(
                source.path, list(source.inputs), list(source.outputs), sizes or None
            )
        if source.kind != "saved_model":
            return tf.lite.TFLiteConverter.from_keras_model(_keras_model(source, dict(pairs)))
        if not shapes:
            # This is what `from_saved_model` returns, once it has loaded every Python object in
            # the model to check the signature's name. That can take longer than converting.
            lite = importlib.import_module("tensorflow.lite.python.lite")
            tags = set(source.tags)
            return lite.TFLiteSavedModelConverterV2(source.path, tags, [source.signature])
        loaded = tf.saved_model.load(source.path, list(source.tags))
        fixed = tf.function(lambda **x: loaded.signatures[source.signature](**x), autograph=False)
        specs = {name: tf.TensorSpec(spec.shape, spec.dtype, name) for name, spec in pairs}
        functions = [fixed.get_concrete_function(**specs)]
        return tf.lite.TFLiteConverter.from_concrete_functions(functions, loaded)


def _calibration(source: Source, file: Path) -> Iterator[Any]:
    """By name wherever the file has a signature: the converter's order is not the model's."""
    with np.load(file) as stored:
        count = len(source.inputs)
        for start in range(0, len(stored), count):
            values = [stored[f"arr_{start + n}"] for n in range(count)]
            is_named = count > 1 and source.kind != "frozen_graph"
            yield dict(zip(source.inputs, values, strict=True)) if is_named else values


def _own_source(program: Program) -> Source:
    taken = "args" if program.form == TORCH_OPS else "input"
    inputs, outputs = (
        tuple(f"{stem}_{number}" for number in range(len(specs)))
        for stem, specs in ((taken, program.inputs), ("output", program.outputs))
    )
    path = str(program.saved_model or f"{program.folder}/model.tflite")
    return Source("saved_model", path, "", inputs, outputs, _SIGNATURE, ("serve",))


def _keras_model(source: Source, shapes: Mapping[str, Spec]) -> Any:
    from lockstep.sources.tensorflow import keras_models

    model = keras_models.load_with(source.kind, Path(source.path), source.allow_code)
    return keras_models.with_shapes(model, source, shapes) if shapes else model


@dataclass(frozen=True)
class _Loadable:
    """What the converter made of a model, and how to run it."""

    model: bytes
    inputs: Sequence[str]
    outputs: Sequence[str]
    """The model's own names."""
    output_types: Sequence[Spec]
    keeps_state: bool
    xnnpack: bool
    delegate: Delegate | None
    is_quantised: bool
    is_shipped: bool
    """Whether an app would get this very file from the converter."""
    signature: str
    """Empty for its first."""


def _load(file: _Loadable) -> litert.LiteRtExecutable:
    signature = file.signature or next(iter(litert.signatures_of(file.model)), None)
    executable = litert.LiteRtExecutable(
        file.model, signature, file.output_types, file.keeps_state, file.xnnpack, file.delegate
    )
    inputs, outputs = list(executable.inputs), list(executable.outputs)
    # With no signature, tensors are in the order that the converter was given them in.
    found = adapting.match_names(file.inputs, inputs)
    found = inputs if found is None and not signature else found
    executable.input_names = _required(found, file.inputs, inputs)
    is_named = signature or sorted(file.outputs) == sorted(outputs)
    found = adapting.match_names(file.outputs, outputs) if is_named else outputs
    executable.output_names = _required(found, file.outputs, outputs)
    executable.scheme = executable.contents.scheme(True) if file.is_quantised else ""
    executable.cautions = executable.order_cautions() if file.is_shipped else ()
    return executable


def _required(found: list[str] | None, wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    if found is None or len(found) != len(wanted):
        summary = f"The converted file has ({', '.join(names)}) for ({', '.join(wanted)})."
        raise StageError(Stage.COMPILE, summary)
    return found


def _release_memory() -> None:
    """The converter frees several times the model's size, and glibc would keep all of it."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _refusal(log: str) -> StageError:
    found = re.search(r"error: (?:loc\(.*\): )?(.+)", log)
    summary = first_line(found[1] if found else log)
    if lacking := re.search(r"'(tf\.\w+)' op is neither a custom op nor a flex op", summary):
        operands = re.search(rf"{re.escape(lacking[1])}\(.*", log.partition("Details:")[2])
        kinds = re.findall(r"[<x](b?f\d+)>", operands[0] if operands else "")
        if unusual := next((_UNUSUAL_TYPES[k] for k in kinds if k in _UNUSUAL_TYPES), None):
            summary += (
                f". TFLite has no built-in kernel for it in {unusual}, and has few for that type. "
                "Convert a float32 copy of the model."
            )
        else:
            summary += ". TFLite has no built-in kernel for it."
    named = re.search(r'"\w+:", "([^"@]+)["@]', log)
    return StageError(Stage.COMPILE, summary, log, op=named and named[1])


class _OfFile(Executable):
    """The file for the model's own shapes. Where that fails, one for each call's shapes."""

    def __init__(self, backend: TfLite, program: Program) -> None:
        self._backend, self._program = backend, program
        self._is_open = any(spec.shape is None or None in spec.shape for spec in program.inputs)
        self._shapes: list[Spec] = []
        self._error: StageError | None = None
        """How it failed with open dimensions."""
        try:
            self._current = backend.load(program)
        except StageError as error:
            if not self._is_open or error.ends_worker:
                raise
            self._error = error

    def current_file(self, inputs: Sequence[Array]) -> Executable:
        shapes = [Spec.of("", value) for value in inputs]
        if (error := self._error) and shapes != self._shapes:
            if self._shapes and self._program.keeps_state:
                raise error  # Another file would not have the variables of this one.
            try:
                self._current, self._shapes = self._backend.load(self._program, shapes), shapes
            except StageError as again:
                raise again if again.ends_worker else error from None
        return self._current

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        try:
            outputs = self.current_file(inputs).run(inputs)
        except StageError as error:
            if self._error or error.ends_worker or not self._is_open or self._program.keeps_state:
                raise
            self._error = error
            outputs = self.current_file(inputs).run(inputs)
        current = self._current
        self.notes, self.cautions, self.scheme = current.notes, current.cautions, current.scheme
        self.untested = current.untested
        if self._error:
            self.notes += (
                f"converted for each call's shapes, because with open dimensions it fails at "
                f"{self._error.stage}: {str(self._error).rstrip('.')}",
            )
        return outputs

    def restart(self) -> None:
        if self._shapes or not self._error:
            self._current.restart()

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], object]:
        return self.current_file(inputs).prepare(inputs)
