"""A backend that computes each op in float64 and rounds once, and may then spoil one op's result.

The program's name says which op and how, so that one worker serves every fault.
"""

import json

import numpy as np

from lockstep.arrays import is_inexact, widen
from lockstep.backends import Backend, Executable, Info, from_torch
from lockstep.ir.interpreter import Interpreter
from lockstep.ir.ops import Role, Tensor


def _last_eighth_zeroed(x):
    return x * (np.arange(x.size).reshape(x.shape) < 7 * x.size / 8)


def _one_value_off(x):
    return x + (np.arange(x.size).reshape(x.shape) == x.size // 3) * np.abs(x).mean()


FAULTS = {
    **{
        f"scaled by {size:g}": lambda x, own=size: x * (1 + own)
        for size in (1e-5, 1e-3, 1e-2, 0.05)
    },
    "noise of 3%": lambda x: x * (1 + 0.03 * np.random.default_rng(0).normal(size=x.shape)),
    "an offset of 1%": lambda x: x + 0.01 * np.abs(x).mean(),
    "a part left at zero": _last_eighth_zeroed,
    "one value off": _one_value_off,
}


def _in_float64(op, inputs):
    return op.widened().execute(inputs)


class _Planting(Interpreter):
    def __init__(self, name, fault):
        super().__init__()
        self._name, self._fault = name, fault

    def step(self, op, inputs):
        if op.role not in (Role.COMPUTE, Role.COMPOSITE):
            return super().step(op, inputs)
        wide = [Tensor(widen(x.array)) if x.is_inexact else x for x in inputs]
        found = [own.array for own in Interpreter(_in_float64).step(op, wide)]
        if op.name == self._name and is_inexact(found[0].dtype):
            found[0] = FAULTS[self._fault](found[0])
        return [
            Tensor(np.asarray(x).astype(t)) for x, t in zip(found, op.output_types, strict=True)
        ]


class _Run(Executable):
    def __init__(self, callee):
        self._callee = callee

    def run(self, inputs):
        program, values = self._callee.program, list(self._callee.values)
        for at, value in zip(self._callee.fed, inputs, strict=True):
            values[at] = value
        with np.errstate(all="ignore"):
            found = _Planting(*json.loads(program.name.partition("@")[2] or '["", ""]')).run(
                program, values
            )
        return [own.array for own in found.values()]


class Planted(Backend):
    form = "torch module"

    def probe(self):
        return Info("1", "CPU")

    def compile(self, program):
        return _Run(from_torch.callee_of(program))
