"""A backend with planted faults: IREE's native CPU code, wrong in one chosen way."""

import dataclasses
import re

import numpy as np

from lockstep.backends import Executable
from lockstep.backends.iree import LlvmCpu

_SWAPS = {"maximum": "minimum", "subtract": "add", "tanh": "sine", "add": "subtract"}
_SWAPS |= {"multiply": "add", "exponential": "exponential_minus_one", "divide": "multiply"}


def wrong_op(text):
    """The last float op of the first kind that the program has becomes another."""
    for old, new in _SWAPS.items():
        if found := list(re.finditer(rf"= stablehlo\.({old}) .*f\d\d>", text)):
            return text[: found[-1].start(1)] + new + text[found[-1].end(1) :]
    return text


def dropped_bias(text):
    """The last addition of two tensors returns its first operand."""
    found = list(re.finditer(r"stablehlo\.add (%\w+), %\w+( : tensor<\d+x.*f\d\d>)", text))
    if not found:
        return text
    last = found[-1]
    return f"{text[: last.start()]}stablehlo.convert {last[1]}{last[2]}{text[last.end() :]}"


def half_arithmetic(text):
    """Each float32 matmul, convolution and transcendental op is rounded to float16's precision."""
    return re.sub(
        r"(%\w+) = (stablehlo\.(?:dot\w*|convolution|exponential|tanh|divide|power|sine|sqrt)\b"
        r".*(tensor<[\dx]*f32>)) loc.*",
        r"%wide_\g<1> = \2\n\1 = stablehlo.reduce_precision %wide_\g<1>, format = e8m10 : \3",
        text,
    ).replace("%wide_%", "%wide_")


def _first(change):
    return lambda outputs, *_: [change(outputs[0].copy()), *outputs[1:]]


def _one_element(value):
    flat = value.reshape(-1)
    index = np.random.default_rng(flat.size).integers(flat.size)
    flat[index] = flat[index] * 1.25 if flat[index] else np.abs(flat).max() / 100
    return value


def _swapped(outputs, *_):
    alike = len(outputs) > 1 and outputs[0].shape == outputs[1].shape
    return [outputs[1], outputs[0], *outputs[2:]] if alike else outputs


def _stale(outputs, inputs, program):
    given = {spec.name: value for spec, value in zip(program.inputs, inputs, strict=True)}
    return [given.get(s.name, value) for s, value in zip(program.outputs, outputs, strict=True)]


IN_THE_PROGRAM = {
    "a wrong op": wrong_op,
    "a dropped bias": dropped_bias,
    "float16 arithmetic": half_arithmetic,
}
IN_THE_RESULTS = {
    "one wrong element": _first(_one_element),
    "an off-by-one index": _first(lambda value: np.roll(value, 1) if value.ndim else value),
    "swapped outputs": _swapped,
    "a 0.1% scale error": _first(lambda v: np.asarray(v.astype(float) * 1.001).astype(v.dtype)),
    "a stale variable": _stale,
}
FAULTS = [*IN_THE_PROGRAM, *IN_THE_RESULTS]


class Faulty(LlvmCpu):
    defaults = {**LlvmCpu.defaults, "fault": ""}  # noqa: RUF012

    def compile(self, program):
        fault = self.options["fault"]
        if fault in IN_THE_PROGRAM:
            edited = IN_THE_PROGRAM[fault](program.template)
            return super().compile(dataclasses.replace(program, template=edited))
        return _Tampered(super().compile(program), IN_THE_RESULTS[fault], program)


class _Tampered(Executable):
    def __init__(self, honest, tamper, program):
        self.honest, self.tamper, self.program = honest, tamper, program

    def run(self, inputs):
        return self.tamper(list(self.honest.run(inputs)), inputs, self.program)
