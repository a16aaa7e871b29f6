"""Finds the ops of a call whose inputs leave their result undefined, or beyond its type."""

import contextlib
from collections.abc import Sequence

import numpy as np

from lockstep.compare.precision import FLOAT16_LEAST_NORMAL
from lockstep.ir import rules
from lockstep.ir.interpreter import Interpreter, OutOfSteps
from lockstep.ir.ops import Op, ProgramError, Site, Tensor
from lockstep.ir.program import Program, Values
from lockstep.ir.rules import Kind
from lockstep.judge.float64 import Evaluator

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


_LARGEST_FLOAT16 = float(np.finfo(np.float16).max)
_LEAST_FLOAT16 = float(np.finfo(np.float16).smallest_subnormal)

OPS_SHOWN = 8

KEEP_WIDE = (
    "A CPU runtime may hide that by computing in float32, and a device that computes in float16 "
    "will not. Keep these ops in float32."
)


def beyond_float16(program: Program, values: Values) -> list[tuple[str, float]]:
    """Each float16 op whose result does not fit that type, with the size of its largest value.

    The run is in float64, so one op that overflows hides none of those after it.
    """
    found: dict[str, float] = {}

    def look(op: Op, outputs: list[Tensor]) -> None:
        for tensor, dtype in zip(outputs, op.output_types, strict=False):
            if dtype == np.float16 and tensor.is_array and op.rule.kind is not Kind.MOVEMENT:
                size = float(np.abs(tensor.array[np.isfinite(tensor.array)]).max(initial=0))
                # One number that is cast, such as a norm's epsilon, only has to stay above zero.
                is_number = op.rule is rules.CAST and tensor.array.size == 1
                least = _LEAST_FLOAT16 if is_number else FLOAT16_LEAST_NORMAL
                if size > _LARGEST_FLOAT16 or 0 < size < least:
                    found.setdefault(op.name, size)

    if computes_in_float16(program):
        Evaluator(program, values).watch(look)
    return list(found.items())


def computes_in_float16(program: Program) -> bool:
    return any(dtype == np.float16 for op in program.ops() for dtype in op.output_types)


def describe_ranges(program: Program, found: Sequence[tuple[str, float]]) -> list[str]:
    """Sentences for `beyond_float16`'s answer."""
    sentences = []
    for name, size in found[:OPS_SHOWN]:
        op = program.describe_op(name) or f'The op "{name}"'
        if size > 1:
            problem = f"overflows float16: it reaches {size:.1e}, and the limit is 65504"
        else:
            problem = f"underflows float16: its largest value is {size:.1e}, which is subnormal"
        sentences.append(f"{op} {problem}.")
    if rest := [name for name, _ in found[OPS_SHOWN:]]:
        sentences.append(f"Also out of range: {', '.join(rest)}.")
    return sentences + [KEEP_WIDE] * bool(found)
