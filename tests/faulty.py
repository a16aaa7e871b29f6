"""IREE's interpreter, with faults in programs that have certain StableHLO ops.

The faults come from an option, from the JSON file of a build, or from an installed release.
"""

import contextlib
import json
import os
import time
from pathlib import Path

from lockstep.backends import Executable, Stage, StageError
from lockstep.backends.iree import Interpreter


class Faulty(Interpreter):
    defaults = {**Interpreter.defaults, "faults": {}, "build": ""}  # noqa: RUF012

    def variations(self):
        return []

    def faults(self):
        with contextlib.suppress(ImportError):
            from planted_release import FAULTS

            return FAULTS
        build = self.options["build"]
        return json.loads(Path(build).read_text()) if build else self.options["faults"]

    def compile(self, program):
        def has(fault):
            ops = self.faults().get(fault)
            return ops and all(f"stablehlo.{op} " in program.stablehlo for op in ops)

        if has("refuses"):
            raise StageError(Stage.COMPILE, "no such kernel")
        if has("crashes"):
            os.abort()
        if has("hangs"):
            time.sleep(600)
        honest = super().compile(program)
        return _Wrong(honest) if has("wrong") else honest


class _Wrong(Executable):
    def __init__(self, honest):
        self.honest = honest

    def run(self, inputs):
        return [value + value.dtype.type(1) for value in self.honest.run(inputs)]
