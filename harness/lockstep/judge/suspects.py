"""Finds the ops of a call whose inputs leave their result undefined."""

import contextlib
from collections.abc import Sequence

from lockstep.ir.interpreter import Interpreter, OutOfSteps
from lockstep.ir.ops import Op, ProgramError, Site, Tensor
from lockstep.ir.program import Program, Values

_MAX_STEPS = 100_000

Deed = tuple[str, str, str, Site | None, str]
"""An op's function, name, type and the line that it keeps itself, and then what it does."""


def undefined_behaviour(program: Program, values: Values) -> list[Deed]:
    """For the first op of each type that does any."""
    found: dict[str, Deed] = {}

    def watch(op: Op, inputs: list[Tensor]) -> list[Tensor]:
        if what := op.undefined([tensor.value for tensor in inputs]):
            found.setdefault(op.type, (op.function, op.name, op.type, op.site, what))
        return op.execute(inputs)

    with contextlib.suppress(OutOfSteps, ProgramError, TypeError, ValueError):
        Interpreter(watch, _MAX_STEPS).run(program, values)
    return list(found.values())


def describe(program: Program, undefined: Sequence[Deed]) -> list[str]:
    """One sentence for each of `undefined_behaviour`'s answers."""
    sentences = []
    for function, name, op_type, own, what in undefined:
        site = own or program.sites.get((function, name))
        op = f'{op_type} "{name}"' + (f" at {site}" if site else "")
        sentences.append(f"{op} {what}. The result of that is undefined.")
    return sentences
