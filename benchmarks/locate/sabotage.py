"""IREE's backends, with one op miscompiled wherever it appears."""

import dataclasses
import functools
import os
import sys
from pathlib import Path

from lockstep.backends import StageError
from lockstep.backends.iree import Interpreter, IreeBackend, LlvmCpu
from lockstep.outcome import Stage

sys.path.append(str(Path(__file__).parents[1] / "verdicts"))
import faults

EDITS = {
    "scaled by 5%": functools.partial(faults.scaled, 1.05),
    "scaled by 0.1%": functools.partial(faults.scaled, 1.001),
    "NaN": functools.partial(faults.scaled, "0x7FC00000"),
    "a wrong op": faults.wrong_op,
    "dropped terms": functools.partial(faults.dropped_terms, 8),
}
REFUSAL, CRASH = "a compile error", "a compiler crash"


def edited(text, op, kind):
    """The StableHLO with the fault in it, or `None` if no line of the op can take that fault."""
    if kind in (REFUSAL, CRASH):
        return text if faults.edit_op(text, op, EDITS["NaN"]) else None
    return faults.edit_op(text, op, EDITS[kind])


class _Sabotage(IreeBackend):
    """With `fused_with`, the fault needs that op too, and goes once its result is returned."""

    defaults = {**LlvmCpu.defaults, "op": "", "fused_with": "", "kind": "scaled by 5%"}  # noqa: RUF012
    defaults["from_jax"] = False

    def compile(self, program):
        op, partner, kind = (self.options[key] for key in ("op", "fused_with", "kind"))
        if self.options["from_jax"]:
            program = faults.with_ops_marked(program, [op, partner])
        text, name = program.template, faults.mark if self.options["from_jax"] else str
        exposed = any(spec.name == f"{partner}:0" for spec in program.outputs)
        fires = not partner or (not exposed and edited(text, name(partner), "NaN"))
        if fires and (planted := edited(text, name(op), kind)):
            if kind == CRASH:
                os.abort()
            if kind == REFUSAL:
                raise StageError(Stage.COMPILE, "failed to legalize an operation")
            text = planted
        return super().compile(dataclasses.replace(program, template=text))


class Sabotaged(_Sabotage, Interpreter):
    pass


class SabotagedCpu(_Sabotage, LlvmCpu):
    pass
