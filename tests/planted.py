"""IREE's interpreter with a planted fault, which fires when a call's first value is 13."""

import ctypes
import itertools
import os
from pathlib import Path

from lockstep.backends import Executable
from lockstep.backends.iree import Interpreter

_runs = itertools.count()


class Planted(Interpreter):
    defaults = {**Interpreter.defaults, "fault": ""}  # noqa: RUF012

    def compile(self, program):
        return _Executable(super().compile(program), self.options["fault"])


class _Executable(Executable):
    def __init__(self, honest, fault):
        self.honest, self.fault = honest, fault

    def run(self, inputs):
        *others, last = self.honest.run(inputs)
        if inputs[0].flat[0] != 13:
            return [*others, last]
        if self.fault == "flicker" and next(_runs) % 2:
            return [*others, last]
        print("last words", flush=True)
        if self.fault == "segfault":
            ctypes.string_at(0)
        if self.fault == "hang":
            if marker := os.environ.get("HANG_MARKER"):
                Path(marker).write_text(str(os.getpid()))
            ctypes.PyDLL(None).sleep(600)  # Holds Python's lock, as a native hang may.
        return [*others, last[None] if self.fault == "reshape" else last * last.dtype.type(1.001)]
