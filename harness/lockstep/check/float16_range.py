"""Checks a float16 candidate as a device computes it, where its runtime here computes wider."""

from dataclasses import dataclass

import numpy as np

from lockstep.arrays import Array, is_inexact, widen
from lockstep.engine.own_file import own_file
from lockstep.engine.runners import Run
from lockstep.judge import residuals, suspects
from lockstep.outcome import Failure, Stage

SAMPLES, GENERATED_SAMPLES = 16, 4
"""How many of the first samples are checked in this way. So is each later one that has a larger
value in some input or output than all of those before it."""

HARMLESS_ERROR, TIMES_WORSE = 0.01, 4
"""An output is spoiled if its relative error is over the first, and this many times that which the
runtime gives."""


@dataclass(frozen=True)
class OutOfRange:
    sentences: list[str]
    spoiled: list[str]
    """The outputs that go wrong as a result."""


def _undecided(failure: Failure) -> str:
    return (
        f"it could not be computed in float16 ({failure.stage}: {failure.summary.rstrip('.')}), so "
        "an overflow could be hidden. If it is only slow, raise --backend_timeout."
    )


def _largest(value: Array) -> float:
    return (
        float(np.abs(widen(value[np.isfinite(value)])).max(initial=0))
        if is_inexact(value.dtype)
        else value.size
    )


class Float16Range:
    """For one backend that runs a file."""

    def __init__(self, backend: str, is_generated: bool) -> None:
        self._first = GENERATED_SAMPLES if is_generated else SAMPLES
        self._backend, self._count, self._most = backend, 0, np.zeros(())

    def _is_checked(self, run: Run) -> bool:
        sizes = [*map(_largest, (*run.call.args, *run.outcomes[run.reference].outputs))]
        is_larger, self._count = bool((sizes > self._most).any()), self._count + 1
        self._most = np.maximum(self._most, sizes)
        return self._count <= self._first or is_larger

    def look_at(self, run: Run) -> OutOfRange | str | None:
        """`run` is of one sample, which the file has given a result for.

        Returns text if the check broke off, which leaves the file undecided.
        """
        backend, outcome = self._backend, run.outcomes[self._backend]
        if not self._is_checked(run):
            return None
        if isinstance(file := own_file(run.runners, run.call, backend), str):
            is_half = outcome.scheme.startswith("float16")
            return _undecided(Failure(Stage.IMPORT, file)) if is_half else None
        if not suspects.computes_in_float16(program := file.binding.program):
            return None
        found = run.runners.source(run.reference).on_values(
            suspects.beyond_float16, file.call(run.call)
        )
        if isinstance(found, Failure):
            return _undecided(found)
        if not found:
            return None
        if isinstance(stated := file.as_stated(run), Failure):
            return _undecided(stated)
        sides = stated, run.outcomes[run.reference].outputs, outcome.outputs
        spoiled = []
        for path, narrow, right, own in zip(run.call.program.outputs, *sides, strict=True):
            if not narrow.shape == own.shape == right.shape:
                continue
            if is_inexact(right.dtype):
                error, usual = (residuals.relative_error(x, widen(right)) for x in (narrow, own))
                is_lost = bool(residuals.special_values_differ(narrow, right).any())
            else:
                error, usual = (float(np.mean(x != right)) for x in (narrow, own))
                is_lost = False
            if is_lost or error > max(HARMLESS_ERROR, TIMES_WORSE * usual):
                spoiled.append(path)
        return OutOfRange(suspects.describe_ranges(program, found), spoiled)
