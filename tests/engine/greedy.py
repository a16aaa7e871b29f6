"""ONNX Runtime, as a backend that takes much memory, or says that it will."""

import dataclasses
import time
from typing import ClassVar

import numpy as np

from lockstep.backends.onnx_runtime import OnnxRuntime


class Greedy(OnnxRuntime):
    defaults: ClassVar = {**OnnxRuntime.defaults, "copies": 1.0, "megabytes": 0}

    def probe(self):
        return dataclasses.replace(super().probe(), weight_copies={"onnx": self.options["copies"]})

    def compile(self, program):
        self.taken = np.ones(self.options["megabytes"] * 10**6, np.uint8)
        time.sleep(1.5 * bool(self.taken.size))
        return super().compile(program)
