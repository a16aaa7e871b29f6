"""What a call returns: one backend's values, or the named tuple of several."""

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from lockstep.arrays import Array
from lockstep.backends.registry import ALIASES
from lockstep.compare.tolerance import EXACT, Tolerance, as_tolerances
from lockstep.errors import UnknownNameError, unknown
from lockstep.execution.judging import NOTHING_TO_COMPUTE
from lockstep.model import nests
from lockstep.outcome import Outcome
from lockstep.testing.trial import Entry, Trial

MAX_COPIED_BYTES = 16 << 20


@dataclass(frozen=True)
class NoResult:
    """Stands in the tuple for a backend that failed as expected."""

    stage: str
    summary: str


def _for_user(value: Array) -> Any:
    """The test gets a copy, so that changing it alters no verdict and no variable. A large array
    is shared instead, read-only. Scalars are NumPy scalars, as from `Tensor.numpy()`."""
    if not value.ndim:
        return value[()]
    return value.copy() if value.nbytes <= MAX_COPIED_BYTES else value


def values_of(outcome: Outcome, structure: Any) -> Any:
    if outcome.failure:
        return NoResult(str(outcome.failure.stage), outcome.failure.summary)
    return nests.pack(structure, [_for_user(value) for value in outcome.outputs])


@dataclass(eq=False)
class _Handle:
    trial: Trial
    entry: Entry


class Results:
    """The methods of the tuple that `.all` and `.multi()` return. Each returns the tuple."""

    _fields: tuple[str, ...]
    _handle: _Handle

    def __getattr__(self, name: str) -> Any:
        if ALIASES.get(name) in self._fields:
            return getattr(self, ALIASES[name])
        if not name.startswith("_"):
            self._handle.trial.selection.skip_if_unselected(name)
        raise UnknownNameError(f"In this result: {unknown('backend', name, self._fields)}")

    @property
    def notes(self) -> dict[str, tuple[str, ...]]:
        """How each backend ran, where that varies: whether XNNPACK did, for instance."""
        return {
            name: outcome.notes + ((NOTHING_TO_COMPUTE,) if outcome.precomputed else ())
            for name, outcome in self._handle.entry.call.outcomes.items()
        }

    @property
    def routes(self) -> dict[str, str]:
        """For each IREE backend, whether it compiled for `static` or `dynamic` shapes."""
        return {n: out.route for n, out in self._handle.entry.call.outcomes.items() if out.route}

    def print(self) -> Self:
        print(self._handle.entry.call.title)
        for name in self._fields:
            label = f"  {name}: "
            print(label + str(getattr(self, name)).replace("\n", "\n" + " " * len(label)))
            for note in self.notes[name]:
                print(f"    Note: {note}")
        return self

    def assert_all_close(
        self,
        rtol: float | None = None,
        atol: float | None = None,
        *,
        max_ulps: int | None = None,
        mismatch_fraction: float | None = None,
        top_k: int | None = None,
        tolerances: Tolerance | Sequence[Tolerance] | None = None,
    ) -> Self:
        """Asserts that every backend agrees with the reference.

        With no limit given, the float64 referee tells rounding from bugs. `Tolerance` describes
        the limits; `tolerances` takes those for one output, backend or dtype.
        """
        whole = Tolerance(
            rtol=rtol,
            atol=atol,
            max_ulps=max_ulps,
            mismatch_fraction=mismatch_fraction,
            top_k=top_k,
        )
        self._handle.trial.check(self._handle.entry, [[whole, *as_tolerances(tolerances)]])
        return self

    def assert_all_equal(self) -> Self:
        """Asserts that every value equals the reference's, whatever tolerances the class has."""
        self._handle.trial.check(self._handle.entry, [[EXACT]], inherit=False)
        return self

    def ignore(self) -> Self:
        """Keeps this result from being judged when the test ends."""
        self._handle.trial.ignore(self._handle.entry)
        return self


@functools.cache
def _tuple_type(fields: tuple[str, ...]) -> Any:
    return type("Results", (collections.namedtuple("Results", fields), Results), {})


def results_of(trial: Trial, entry: Entry, backends: Sequence[str], structure: Any) -> Any:
    values = [values_of(entry.call.outcomes[name], structure) for name in backends]
    results = _tuple_type(tuple(backends))(*values)
    results._handle = _Handle(trial, entry)
    trial.watch(entry, results._handle)
    return results
