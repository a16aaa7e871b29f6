"""A backend with planted faults: IREE's native CPU code, wrong in one chosen way.

A fault in the program belongs to one op, wherever that op is compiled. The benchmark
says which op in the function's name: `f@{"a dropped mask": "SelectV2"}`.
"""

import dataclasses
import functools
import json
import re

import numpy as np

from lockstep.backends import Executable
from lockstep.backends.iree import LlvmCpu

_FLOATS = r"tensor<(?:\d+x)*(?:f\d\d|bf16)>"
_SWAPS = {"maximum": "minimum", "subtract": "add", "tanh": "sine", "add": "subtract"}
_SWAPS |= {"multiply": "add", "exponential": "exponential_minus_one", "divide": "multiply"}

SUMS = {"MatMul", "BatchMatMulV2", "Conv2D", "Einsum", "Mean", "Sum"}
ARITHMETIC = SUMS | {"AddV2", "BiasAdd", "Exp", "Mul", "RealDiv", "Rsqrt", "Softmax", "Sub", "Tanh"}


def lines_of(op, text):
    """The numbers of the lines that begin a StableHLO op which came from this TensorFlow op."""
    name = rf'^(#loc\d*) = loc\("(?:[^"]*/)?{re.escape(op)}"\)$'
    aliases = set(re.findall(name, text, re.MULTILINE))
    links = re.findall(r"^(#loc\d*) = loc\((#loc\d*)\)$", text, re.MULTILINE)
    aliases |= {alias for alias, target in links if target in aliases}
    found, opened = [], []
    for number, line in enumerate(text.splitlines()):
        place = re.search(r"loc\((#loc\d*)\)$", line)
        if line.lstrip().startswith("reducer("):
            opened.append(number - 1)
        elif opened and line.lstrip().startswith("}"):
            start = opened.pop()
            found += [start] * bool(place and place[1] in aliases)
        elif place and place[1] in aliases and not opened and " = " in line:
            found.append(number)
    return found


def edit_op(text, op, edit):
    """The text with the last of an op's lines that `edit` can change, changed. Or else `None`."""
    lines = text.splitlines()
    for number in reversed(lines_of(op, text)):
        if edited := edit(lines[number]):
            return "\n".join([*lines[:number], edited, *lines[number + 1 :], ""])
    return None


def mark(op):
    return f"planted {op.replace('/', ' ')}"


def with_ops_marked(program, ops):
    """For a program from JAX: the same, with the `mark` of each of these ops as its location."""
    from jaxlib.mlir import ir

    from lockstep.sources.stablehlo import modules
    from lockstep.sources.stablehlo.instructions import main_of

    module = modules.read(program.stablehlo.encode())
    with modules.editing(module):
        for own in main_of(module).every_instruction():
            if own.name in ops:
                own.operation.location = ir.Location.name(mark(own.name))
    return dataclasses.replace(program, template=modules.text_of(module), weights={})


def _after(line, make):
    """The op's result goes through `make(name, type)`, which gives the lines that redefine it."""
    found = re.match(rf" *(%\w+) = (?:stablehlo|chlo)\.(?!constant).*({_FLOATS}) loc\S+$", line)
    return found and f"{line.replace(found[1], '%honest', 1)}\n{make(found[1], found[2])}"


def scaled(factor, line):
    return _after(
        line,
        lambda name, type_: (
            f"%factor = stablehlo.constant dense<{factor}> : {type_}\n"
            f"{name} = stablehlo.multiply %honest, %factor : {type_}"
        ),
    )


def half_precision(line):
    return "f32> loc" in line and _after(
        line, lambda name, t: f"{name} = stablehlo.reduce_precision %honest, format = e8m10 : {t}"
    )


def wrong_op(line):
    found = re.search(rf"= stablehlo\.({'|'.join(_SWAPS)}) .*{_FLOATS}", line)
    return found and line[: found.start(1)] + _SWAPS[found[1]] + line[found.end(1) :]


def dropped_operand(line):
    pattern = rf"stablehlo\.add (%\w+), %\w+ : ({_FLOATS})"
    return re.search(pattern, line) and re.sub(pattern, r"stablehlo.convert \1 : \2", line)


def dropped_mask(line):
    pattern = rf"stablehlo\.select %\w+, (%\w+), %\w+ : \S+, ({_FLOATS})"
    return re.search(pattern, line) and re.sub(pattern, r"stablehlo.convert \1 : \2", line)


def dropped_terms(share, line):
    """The end of the first operand's last axis becomes zeros."""
    op = r"stablehlo\.(?:dot|dot_general|convolution|reduce)[ (](%\w+)"
    found = re.search(rf"{op}.* : \(tensor<((?:\d+x)+)(f\d\d|bf16)>", line)
    if not found:
        return None
    *others, width = sizes = [int(size) for size in found[2].split("x")[:-1]]
    kept, kind, zeros = width - max(1, width // share), found[3], [0] * len(sizes)
    whole, part = (f"tensor<{'x'.join(map(str, [*others, n]))}x{kind}>" for n in (width, kept))
    ranges = ", ".join(f"0:{size}" for size in [*others, kept])
    return (
        f"%kept = stablehlo.slice {found[1]} [{ranges}] : ({whole}) -> {part}\n"
        f"%nothing = stablehlo.constant dense<0.0> : tensor<{kind}>\n"
        f"%padded = stablehlo.pad %kept, %nothing, low = {zeros}, "
        f"high = {[*zeros[1:], width - kept]}, interior = {zeros} "
        f": ({part}, tensor<{kind}>) -> {whole}\n"
        f"{line[: found.start(1)]}%padded{line[found.end(1) :]}"
    )


IN_AN_OP = {
    "an eighth of the terms dropped": (SUMS, functools.partial(dropped_terms, 8)),
    "1 term in 64 dropped": (SUMS, functools.partial(dropped_terms, 64)),
    "a dropped mask": ({"SelectV2"}, dropped_mask),
    "a dropped operand": ({"AddV2", "BiasAdd"}, dropped_operand),
    "a wrong op": ({"AddV2", "Exp", "Maximum", "Mul", "RealDiv", "Sub", "Tanh"}, wrong_op),
    "an op in half precision": (ARITHMETIC, half_precision),
    "an op scaled by 0.1%": (ARITHMETIC, functools.partial(scaled, 1.001)),
    "an op scaled by 3%": (ARITHMETIC, functools.partial(scaled, 1.03)),
}
"""For each: the op types that it can be planted in, and the edit of one line of StableHLO."""


def _is_float(value):
    return "float" in value.dtype.name


def _first(wanted, change):
    def tamper(outputs, *_):
        for index, value in enumerate(outputs):
            if wanted(value):
                return [*outputs[:index], change(np.array(value)), *outputs[index + 1 :]]
        return outputs

    return tamper


def _one_element(value):
    flat = value.reshape(-1)
    index = np.random.default_rng(flat.size).integers(flat.size)
    if _is_float(value):
        flat[index] = flat[index] * 1.25 if flat[index] else np.abs(flat).max() / 100
    else:
        flat[index] = flat[index] == 0 if flat[index] < 3 else flat[index] // 2
    return value


def _scale(factor):
    return _first(
        _is_float, lambda value: np.asarray(value.astype(float) * factor).astype(value.dtype)
    )


def _stale(outputs, inputs, program):
    given = {spec.name: value for spec, value in zip(program.inputs, inputs, strict=True)}
    return [given.get(s.name, value) for s, value in zip(program.outputs, outputs, strict=True)]


WRONG_INDEX, STALE = "a wrong index", "a stale variable"
IN_THE_RESULTS = {
    "one wrong element": _first(_is_float, _one_element),
    "shifted by one place": _first(np.ndim, lambda value: np.roll(value, 1)),
    WRONG_INDEX: _first(lambda value: not _is_float(value), _one_element),
    STALE: _stale,
    **{f"scaled by {share:g}%": _scale(1 + share / 100) for share in (0.01, 0.1, 1, 5, 20)},
}
FAULTS = [*IN_AN_OP, *IN_THE_RESULTS]


class Faulty(LlvmCpu):
    defaults = {**LlvmCpu.defaults, "fault": "", "from_jax": False}  # noqa: RUF012

    def compile(self, program):
        fault = self.options["fault"]
        if fault in IN_THE_RESULTS:
            return _Tampered(super().compile(program), IN_THE_RESULTS[fault], program)
        op = json.loads(program.name.partition("@")[2] or "{}").get(fault)
        if op and self.options["from_jax"]:
            program, op = with_ops_marked(program, [op]), mark(op)
        text = op and edit_op(program.template, op, IN_AN_OP[fault][1])
        return super().compile(dataclasses.replace(program, template=text or program.template))


class _Tampered(Executable):
    def __init__(self, honest, tamper, program):
        self.honest, self.tamper, self.program = honest, tamper, program

    def run(self, inputs):
        return self.tamper(list(self.honest.run(inputs)), inputs, self.program)
