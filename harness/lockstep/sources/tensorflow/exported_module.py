"""Reads and repairs the StableHLO that TensorFlow exports, and runs it on XLA.

It works on the text, in the one layout that TensorFlow prints. MLIR's bindings come with jaxlib,
which a user of TensorFlow alone does not have, and IREE's cannot parse the ops that need repair.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from lockstep.arrays import Array, Spec
from lockstep.sources.tensorflow.modules import CALLING_CONVENTION
from lockstep.sources.tensorflow.runtime import running, to_array, to_tensor

_DTYPES = {
    "i1": "bool",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
    "f8E4M3FN": "float8_e4m3fn",
    "f8E5M2": "float8_e5m2",
}
_PREFIXES = {"f": "float", "i": "int", "ui": "uint"}
_TENSOR = r"tensor<(?:[^<>]|<[^<>]*>)*>"
_MAIN = re.compile(r"^ *func\.func (?:public )?@main\(.*\{$", re.MULTILINE)

# TensorFlow 2.22 leaves these in MHLO, a dialect that IREE 3.14 cannot parse.
_CHLO_UNARY = "erf|acos|acosh|asin|asinh|atanh|cosh|sinh"


@dataclass(frozen=True)
class ExportedModule:
    """An exported module. `main` has the parameters `%arg0`, `%arg1`, ... on one line."""

    text: str
    parameters: tuple[str, ...]
    results: tuple[str, ...]
    aliases: dict[int, int]
    """For each result that is a variable's new value, the parameter that held the old one."""

    @property
    def is_dynamic(self) -> bool:
        return "#stablehlo.bounds" in self.text

    @property
    def uses_parameters(self) -> bool:
        body = _MAIN.split(self.text)[1].partition("\n  }")[0]
        return any(int(n) < len(self.parameters) for n in re.findall(r"%arg(\d+)", body))


def _types(text: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    header = _MAIN.search(text)
    assert header, "TensorFlow's export has no main function"
    inputs, _, outputs = header.group().partition(") -> ")
    return tuple(re.findall(rf"%arg\d+: ({_TENSOR})", inputs)), tuple(re.findall(_TENSOR, outputs))


def with_plain_header(text: str) -> str:
    """With no attribute and no location on the parameters and results of `main`."""
    parameters, results = _types(text)
    typed = ", ".join(f"%arg{index}: {type_}" for index, type_ in enumerate(parameters))
    return _MAIN.sub(f"  func.func @main({typed}) -> ({', '.join(results)}) {{", text, 1)


def parse(text: str) -> ExportedModule:
    parameters, results = _types(text)
    attributes = re.search(r"^module .*\{$", text, re.MULTILINE)
    assert attributes, "TensorFlow's export has no module"
    aliases = {
        int(result or 0): int(parameter)
        for parameter, result in re.findall(
            r"parameter_number = (\d+)[^}]*\}, output_index = array<i64(?:: (\d+))?>",
            attributes.group(),
        )
    }
    text = with_plain_header(text).replace(attributes.group(), "module @module {", 1)
    return ExportedModule(_number_symbols(_repair(text)), parameters, results, aliases)


def _repair(text: str) -> str:
    text = re.sub(r"\bmhlo\.copy ", "stablehlo.convert ", text)
    text = re.sub(
        rf"\bmhlo\.({_CHLO_UNARY}) (%[\w#]+)(?: \{{[^}}]*\}})? : ({_TENSOR})",
        r"chlo.\1 \2 : \3 -> \3",
        text,
    )
    # top_k sets a dimension to the size that it already has, with an op that IREE lacks.
    text = re.sub(
        rf"stablehlo\.set_dimension_size (%[\w#]+), .* : \(({_TENSOR}), tensor<i32>\) -> \2",
        r"stablehlo.convert \1 : \2",
        text,
    )
    # Locations name the op, and the TensorFlow file that created it. The file differs between
    # machines, and would only distract in a compiler's error.
    text = re.sub(r"^(#loc\d+ = loc\()fused\[(#loc\d+), #loc\d+\]\)$", r"\1\2)", text, flags=re.M)
    return re.sub(r'^(#loc\d+ = loc\()"[^"\n]*\.py":[^\n]*$', r"\1unknown)", text, flags=re.M)


def _number_symbols(text: str) -> str:
    """Symbols carry counters that differ between exports, which would defeat the compile cache."""
    defined = re.findall(r"func\.func private (@[\w.$-]+)", text)
    names = {name: f"@function{index}" for index, name in enumerate(defined)}
    return re.sub(r"@[\w.$-]+", lambda match: names.get(match.group(), match.group()), text)


def read_type(type_: str) -> tuple[str, tuple[int | None, ...]]:
    """The dtype and shape of `tensor<2x?xf32>`."""
    match = re.fullmatch(r"tensor<((?:(?:\d+|\?)x)*)(complex<\w+>|\w+).*>", type_)
    assert match, type_
    shape = tuple(None if size == "?" else int(size) for size in match[1].split("x")[:-1])
    kind = match[2].rstrip("0123456789")
    return _DTYPES.get(match[2]) or _PREFIXES[kind] + match[2][len(kind) :], shape


def run_on_xla(text: str, inputs: Sequence[Array], outputs: Sequence[Spec]) -> list[Array]:
    """A second opinion on an exported program."""

    def call(*args: object) -> object:
        return xla.call_module(
            args,
            version=CALLING_CONVENTION,
            module=text,
            Tout=[tf.as_dtype(spec.dtype) for spec in outputs],
            Sout=[spec.shape for spec in outputs],
            platforms=["CPU"],
        )

    with running():
        results = tf.function(call, jit_compile=True, autograph=False)(*map(to_tensor, inputs))
    return [to_array(result) for result in results]
