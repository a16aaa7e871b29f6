"""Checks a float16 candidate as a device computes it, where its runtime here computes wider."""

import contextlib
import functools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lockstep.arrays import is_inexact, widen
from lockstep.check.request import CANDIDATE
from lockstep.engine.runners import Run
from lockstep.errors import UsageError
from lockstep.ir.models import Binding
from lockstep.judge import residuals, suspects
from lockstep.outcome import Failure
from lockstep.record.call import Call
from lockstep.sources import opening

SAMPLES = 16
"""How many of the first samples are checked in this way."""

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


class Float16Range:
    def __init__(self, candidate: str | Path | None) -> None:
        self._path, self._count = Path(candidate or ""), 0

    @functools.cached_property
    def _file(self) -> Binding | None:
        """The candidate as a program, if it is one that has float16 ops."""
        with contextlib.suppress(UsageError):
            if self._path.suffix.lower() == ".onnx":
                binding: Binding = opening.load_model(self._path).signature(CANDIDATE)
                return binding if suspects.computes_in_float16(binding.program) else None
        return None

    def look_at(self, run: Run) -> OutOfRange | str | None:
        """`run` is of one sample, which the candidate has given a result for.

        Returns text if the check broke off, which leaves the candidate undecided.
        """
        self._count += 1
        if self._count > SAMPLES or not (file := self._file):
            return None
        runner, program = run.runners.backend(CANDIDATE), file.program
        plan = runner.plan(run.call)
        if isinstance(plan, Failure) or not (facts := runner.describe(plan)) or not program.source:
            return None
        taken, given = (
            [own["name_in_file"] for own in facts[key]] for key in ("inputs", "outputs")
        )
        args = dict(zip(taken, run.call.args, strict=True))
        call = Call.of(replace(file, args=tuple(args[name] for name in program.source.inputs)))
        source = run.runners.source(run.reference)
        found = source.on_values(suspects.beyond_float16, call)
        if isinstance(found, Failure):
            return _undecided(found)
        if not found:
            return None
        if (outcome := source.run(call)).failure:
            return _undecided(outcome.failure)
        narrow = dict(zip(program.source.outputs, outcome.outputs, strict=True))
        sides = (run.outcomes[name].outputs for name in (run.reference, CANDIDATE))
        spoiled = []
        for path, name, right, own in zip(run.call.program.outputs, given, *sides, strict=True):
            if not narrow[name].shape == own.shape == right.shape:
                continue
            if is_inexact(right.dtype):
                error, usual = (
                    residuals.relative_error(x, widen(right)) for x in (narrow[name], own)
                )
                is_lost = bool(residuals.special_values_differ(narrow[name], right).any())
            else:
                error, usual = (float(np.mean(x != right)) for x in (narrow[name], own))
                is_lost = False
            if is_lost or error > max(HARMLESS_ERROR, TIMES_WORSE * usual):
                spoiled.append(path)
        return OutOfRange(suspects.describe_ranges(program, found), spoiled)
