"""Asks whether a slice still fails the same way, and shrinks its inputs while it does."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from lockstep.arrays import Array, is_inexact
from lockstep.console import plural
from lockstep.engine.judged import Judged
from lockstep.engine.runners import Runners
from lockstep.errors import UnavailableError
from lockstep.ir import slicing
from lockstep.ir.ops import ProgramError
from lockstep.ir.program import Program
from lockstep.ir.slicing import Slice
from lockstep.ir.trace import Trace, Value
from lockstep.outcome import Signature, Stage
from lockstep.record.call import Call

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Probe:
    """A slice that failed."""

    piece: Slice
    comparison: Judged
    signature: Signature


class Prober:
    def __init__(self, runners: Runners, signature: Signature, progress: Progress) -> None:
        self.runners, self.signature, self._progress = runners, signature, progress
        self.count = 0
        self.undecided = ""
        """Why the last slice that could not be judged could not."""
        self._programs: dict[str, Program] = {}

    @property
    def programs(self) -> int:
        """How many different programs have been compiled, or taken from the cache."""
        return len(self._programs)

    def failing(self, piece: Slice, exactly: Signature | None = None) -> Probe | None:
        """Runs a slice, judged by the referee so that rounding within it is never a failure.

        Without `exactly`, any mismatch or crash counts as the call's own. A NaN in one op can be a
        wrong index by the end of the call, and damaged memory can crash in many places.
        """
        piece, runners = slicing.reuse(piece, self._programs), self.runners
        backends = [runners.reference, self.signature.backend]
        comparison = Judged.of(runners.run_again(Call.of(piece), backends), rules=(), audits=False)
        usable = runners.reference not in comparison.failures.keys() - {self.signature.backend}
        found = comparison.signature(self.signature.backend) if usable else None
        if found and found.stage is Stage.UNAVAILABLE:
            raise UnavailableError.of(found.backend, comparison.failures[found.backend])
        self.count += 1
        unknown = comparison.undecided.get(self.signature.backend, "")
        self.undecided = unknown or self.undecided
        result = found.stage if found else "undecided" if unknown else "no failure"
        self._progress(f"probe {self.count}: {plural(len(piece.steps), 'op')}: {result}")
        if not found or found.stage is not self.signature.stage:
            return None
        is_refusal = found.stage in (Stage.IMPORT, Stage.COMPILE)
        same = found == (exactly or self.signature) or not (exactly or is_refusal)
        return Probe(piece, comparison, found) if same else None


Leaves = Mapping[Value, Array]

MAX_VALUES_TRIED_SINGLY = 16


def smaller_probes(trace: Trace, start: Probe, prober: Prober, deadline: float) -> Iterator[Probe]:
    """Yields each smaller slice that has the same signature, until none does or time is up."""
    leaves: Leaves = start.piece.leaves
    for propose in (_smaller_shapes, _simpler_values):
        improved = True
        while improved:
            improved = False
            for candidate in propose(leaves):
                if time.monotonic() > deadline:
                    return
                try:
                    piece = slicing.cut(trace, start.piece.steps, start.piece.outputs, candidate)
                except ProgramError:
                    continue
                if probe := prober.failing(piece, exactly=start.signature):
                    leaves, improved = candidate, True
                    yield probe
                    break


def _smaller_shapes(leaves: Leaves) -> Iterator[Leaves]:
    """Axes of one size usually have to stay equal, so they are first cut together, then singly.

    Either end may hold the values that matter. A cut that the ops do not allow makes the
    reference raise, and so is no failure.
    """
    axes = [(value, axis) for value, array in leaves.items() for axis in range(array.ndim)]
    axes = [(v, axis) for v, axis in axes if not _is_index(v)]
    for size in sorted({leaves[value].shape[axis] for value, axis in axes} - {0, 1}, reverse=True):
        alike = [(value, axis) for value, axis in axes if leaves[value].shape[axis] == size]
        half = (size + 1) // 2
        parts = dict.fromkeys([(0, 1), (0, half), (size - half, size), (size - 1, size)])
        for group in [alike, *([one] for one in alike if len(alike) > 1)]:
            for start, stop in parts:
                smaller = dict(leaves)
                for value, axis in group:
                    smaller[value] = smaller[value].take(range(start, stop), axis)
                yield smaller


def _is_index(value: Value) -> bool:
    """Whether it may be a list of axes or sizes, which some sources' ops take as a tensor."""
    is_integer = value.origin == "literal" and not is_inexact(value.array.dtype)
    return is_integer and not value.is_broadcast


def _simpler_values(leaves: Leaves) -> Iterator[Leaves]:
    """Every proposal makes some values ones, or whole, and undoes neither, so the pass ends."""
    for value, array in leaves.items():
        if value.origin == "literal" or array.dtype.kind in "OSUb":
            continue
        ones = np.ones_like(array)
        options = [ones, *([np.round(array)] if array.dtype.kind == "f" else [])]
        if 1 < array.size <= MAX_VALUES_TRIED_SINGLY:
            positions = np.arange(array.size).reshape(array.shape)
            options += [np.where(positions == index, ones, array) for index in range(array.size)]
        for option in options:
            if np.asarray(option).tobytes() != array.tobytes():
                yield {**leaves, value: np.asarray(option)}
