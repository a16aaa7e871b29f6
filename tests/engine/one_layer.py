"""IREE on the CPU, with a fault in one layer: it scales the weight that starts with some value."""

from typing import ClassVar

import numpy as np

from lockstep.backends.iree import LlvmCpu


class OneLayer(LlvmCpu):
    defaults: ClassVar = {**LlvmCpu.defaults, "first": 0.0, "factor": 1.0}

    def spoiled(self, value):
        is_marked = value.flat[0] == self.options["first"]
        return value * np.float32(self.options["factor"]) if is_marked else value

    def compile(self, program):
        executable = super().compile(program)
        honest = executable.run
        executable.run = lambda inputs: honest([*map(self.spoiled, inputs)])
        return executable
