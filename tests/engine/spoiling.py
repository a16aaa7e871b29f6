"""IREE's native CPU code, with its first result changed by a NumPy expression of `y`."""

import dataclasses

import numpy as np

from lockstep.backends import Executable
from lockstep.backends.iree import LlvmCpu
from lockstep.backends.onnx_runtime import OnnxRuntime


class Spoiled(LlvmCpu):
    defaults = {**LlvmCpu.defaults, "result": "y", "quirks": []}  # noqa: RUF012

    def probe(self):
        return dataclasses.replace(super().probe(), quirks=self.options["quirks"])

    def compile(self, program):
        return _Changed(super().compile(program), self.options["result"])


class SpoiledOnnx(OnnxRuntime):
    """For shapes that depend on data, which IREE cannot compile."""

    def compile(self, program):
        return _Changed(super().compile(program), "y * 1.5")


class _Changed(Executable):
    def __init__(self, honest, expression):
        self.honest, self.expression = honest, expression

    def run(self, inputs):
        first, *rest = self.honest.run(inputs)
        changed = eval(self.expression, {"np": np, "y": np.array(first), "rest": rest})
        return [np.asarray(changed).astype(first.dtype), *rest]
