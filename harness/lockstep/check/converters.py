"""What `--remedy` needs to know of each format's converter: its schemes, options and code."""

import abc
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from lockstep.backends import litert, onnx_quantising, onnx_runtime
from lockstep.backends.tflite import INT16_OPS
from lockstep.diagnose.layers import Layer
from lockstep.engine.own_file import OwnFile
from lockstep.errors import UsageError
from lockstep.ir.program import Program
from lockstep.layers.matching import without_turn
from lockstep.model_source import Source
from lockstep.record.folders import replace_bytes
from lockstep.record.shipped_files import parts_of

EdgeTypes = tuple[list[str], list[str]]


class Converter(abc.ABC):
    backend: ClassVar[str]
    """The built-in backend that calls it, given the options `quantize` and `keep_float`."""
    ladders: ClassVar[Mapping[str, Sequence[str]]]
    """For a candidate's scheme: that scheme's option, and then those that round less."""
    keeps_layers: ClassVar[Collection[str]]
    """The schemes in which it can keep some layers in float."""

    def __init__(self, source: Source) -> None:
        self.source = source

    @abc.abstractmethod
    def names(self, scheme: str, layer: Layer) -> Sequence[str]:
        """What `keep_float` needs for a layer to stay in float."""

    @abc.abstractmethod
    def options(self, candidate: OwnFile | None) -> Mapping[str, Any]:
        """Those that give a file the candidate's types of inputs and outputs."""

    @abc.abstractmethod
    def contents(self, path: Path) -> tuple[float, EdgeTypes]:
        """The share of a file's weights in int8, and the integer types that its floats have at its
        inputs and outputs."""

    @abc.abstractmethod
    def code(self, scheme: str, file: OwnFile, path: Path) -> str:
        """The lines that make this file, and write it to `path`."""

    def write(self, file: Path, path: Path) -> None:
        """Its external data keeps its name."""
        for part in parts_of(file)[1:]:
            if (path.parent / part).exists():
                raise UsageError(f"The remedy's weights go to {path.parent / part}, which exists.")
            shutil.copyfile(file.parent / part, path.parent / part)
        replace_bytes(path, file.read_bytes())


class _TfLite(Converter):
    backend, keeps_layers = "tflite", ("int8",)
    ladders: ClassVar[Mapping[str, Sequence[str]]] = {
        "int8": ("int8", "dynamic", "float16"),
        "int16 activations": ("int16", "dynamic", "float16"),
        "dynamic range": ("dynamic", "float16"),
        "float16 weights": ("float16",),
    }

    def names(self, scheme: str, layer: Layer) -> Sequence[str]:
        return layer.keep_float

    def options(self, candidate: OwnFile | None) -> Mapping[str, Any]:
        return _edge_options(candidate.path) if candidate else {}

    def contents(self, path: Path) -> tuple[float, EdgeTypes]:
        found = litert.Contents(path.read_bytes(), None)
        return found.int8_share, found.edge_types

    def code(self, scheme: str, file: OwnFile, path: Path) -> str:
        return _tflite_code(self.source, scheme, file, path)


class _Onnx(Converter):
    backend, keeps_layers = "onnxruntime", onnx_quantising.SCHEMES
    ladders: ClassVar[Mapping[str, Sequence[str]]] = {
        "int8": ("int8", "dynamic", "float16"),
        "dynamic range": ("dynamic", "float16"),
        "integer weights": ("dynamic", "float16"),
        "float16": ("float16",),
        "float16 weights": ("float16",),
    }

    def names(self, scheme: str, layer: Layer) -> Sequence[str]:
        """In int8 a tensor stays in float only if the nodes that take it do too."""
        return [*map(without_turn, (*layer.steps, *(layer.users if scheme == "int8" else ())))]

    def options(self, candidate: OwnFile | None) -> Mapping[str, Any]:
        casts = (fit.cast_to for fit in candidate.fits if fit) if candidate else ()
        return {"input_type": "float16"} if "float16" in casts else {}

    def contents(self, path: Path) -> tuple[float, EdgeTypes]:
        return onnx_runtime.int8_share(str(path)), ([], [])

    def code(self, scheme: str, file: OwnFile, path: Path) -> str:
        keeps_types, model = file.spec.options.get("input_type") != "float16", self.source.path
        how = scheme, file.keep_float, keeps_types, onnx_runtime.is_large(model)
        return onnx_quantising.lines(model, str(path), *how)


def converter_for(program: Program, candidate: Path) -> Converter | None:
    source, suffix = program.source, candidate.suffix.lower()
    if not source or program.written:
        return None
    if source.kind == "onnx":
        return (
            _Onnx(source)
            if suffix == ".onnx" and not onnx_runtime.scheme_of(source.path, True)
            else None
        )
    return _TfLite(source) if suffix == ".tflite" and source.kind != "tflite" else None


def _edge_options(path: Path) -> dict[str, str]:
    types = litert.Contents(path.read_bytes(), None).edge_types
    return {
        f"{side}_type": own[0] for side, own in zip(("input", "output"), types, strict=True) if own
    }


def _tflite_code(source: Source, scheme: str, file: OwnFile, path: Path) -> str:
    if source.kind == "saved_model":
        call = f"from_saved_model({source.path!r}, [{source.signature!r}], {set(source.tags)!r})"
        lines = [f"converter = tf.lite.TFLiteConverter.{call}"]
    elif source.kind == "frozen_graph":
        call = f"from_frozen_graph({source.path!r}, {[*source.inputs]}, {[*source.outputs]})"
        lines = [f"converter = tf.compat.v1.lite.TFLiteConverter.{call}"]
    else:
        lines = [f"model = {source.kind}.models.load_model({source.path!r})"]
        lines.append("converter = tf.lite.TFLiteConverter.from_keras_model(model)")
    lines.append("converter.optimizations = [tf.lite.Optimize.DEFAULT]")
    if scheme == "float16":
        lines.append("converter.target_spec.supported_types = [tf.float16]")
    if scheme == "int16":
        lines.append(f"converter.target_spec.supported_ops |= {{tf.lite.OpsSet.{INT16_OPS}}}")
    if scheme in ("int8", "int16"):
        lines.append("converter.representative_dataset = samples  # Your generator of inputs.")
    made, edges = "converter.convert()", _edge_options(file.path).items()
    if file.keep_float:
        lines += ["keep_float = [", *(f"    {name!r}," for name in file.keep_float), "]"]
    if not file.keep_float:
        lines += [f"converter.inference_{name} = tf.{kind}" for name, kind in edges]
    elif edges:  # QuantizationDebugger can only write a file with float inputs and outputs.
        types = "".join(f", {name.replace('_', '_data_')}=tf.{kind}" for name, kind in edges)
        lines.insert(0, "from tensorflow.lite.python.convert import mlir_quantize")
        lines.append("converter._experimental_calibrate_only = True")
        made = f"mlir_quantize(converter.convert(), denylisted_nodes=keep_float{types})"
    else:
        lines += [
            "options = tf.lite.experimental.QuantizationDebugOptions(denylisted_nodes=keep_float)",
            "debugger = tf.lite.experimental.QuantizationDebugger(",
            "    converter=converter, debug_dataset=samples, debug_options=options",
            ")",
        ]
        made = "debugger.get_nondebug_quantized_model()"
    return "\n".join([*lines, f"open({str(path)!r}, 'wb').write({made})"])
