"""ONNX Runtime, with a fault in a decoder's step that has a cache of one length."""

import os
from typing import ClassVar

import numpy as np

from lockstep.backends.onnx_runtime import OnnxRuntime


class Stepping(OnnxRuntime):
    defaults: ClassVar = {**OnnxRuntime.defaults, "fault": "", "length": 0}

    def compile(self, program):
        executable, fault = super().compile(program), self.options["fault"]
        honest, seen = executable.run, []

        def run(inputs):
            logits, *cache = honest(inputs)
            if not program.source or cache[0].shape[2] != self.options["length"]:
                return [logits, *cache]
            if fault == "crash":
                os.abort()
            if fault == "cache":
                cache[0] = cache[0][:, :, ::-1].copy()
            if fault == "slight" or (fault == "once" and not seen):
                logits = logits * np.float32(1.001)
            seen.append(True)
            changed = {"flip": -logits, "shape": logits[..., 1:], "nan": logits * np.nan}
            return [changed.get(fault, logits), *cache]

        executable.run = run
        return executable
