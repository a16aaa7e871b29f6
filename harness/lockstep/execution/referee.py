"""Gathers the float64 evidence on one call, as late and as little as possible."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np

from lockstep.arrays import Array, is_inexact
from lockstep.compare.rounding import Evidence
from lockstep.execution.call import Call, results_by_path
from lockstep.execution.running import run_on_tf
from lockstep.model.float64 import CannotWiden, Float64

ROUNDS = (2, 6, 16)
"""The number of simulated runs by the end of each round. Most differences need only the first."""


class Referee:
    """All backends and outputs of a call share its float64 runs."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._spreads: list[dict[str, Array]] = []
        self._drifted: dict[str, dict[str, Array]] = {}

    @functools.cached_property
    def _evaluator(self) -> Float64:
        return Float64(self._call.graph)

    @functools.cached_property
    def _values(self) -> list[Array | None]:
        return Float64.widen_all(self._call.values(self._call.reference))

    @functools.cached_property
    def _exact(self) -> tuple[dict[str, Array], float, int] | str:
        try:
            return self._evaluator.exact(self._values)
        except CannotWiden as error:
            return str(error)

    @functools.cached_property
    def _witness(self) -> dict[str, Array]:
        """What `tf` makes of the reference's inputs and state."""
        call = self._call
        outcome = call.outcomes[call.reference]
        if call.reference != "tf":
            outcome = run_on_tf(call.graph, call.args, call.states[call.reference])
        return {} if outcome.failure else results_by_path(call.graph, outcome)

    def inquire(self, backend: str, path: str, shape: tuple[int, ...]) -> Iterator[Evidence | str]:
        if isinstance(self._exact, str):
            yield self._exact
            return
        results, operand_size, steps = self._exact
        exact, witness = results[path], self._witness.get(path)
        if witness is None or not shape == witness.shape == exact.shape:
            yield "tf gives no result of this shape to check the float64 run against"
            return
        drift = self._drift(backend, path, exact)
        for index in range(len(ROUNDS)):
            if index == len(self._spreads):
                self._simulate(results, steps)
            yield Evidence(exact, self._spreads[index][path], witness, operand_size, drift)

    def _simulate(self, exact: dict[str, Array], steps: int) -> None:
        """Runs the next round. Each is kept, so no verdict depends on what was judged before."""
        done = len(self._spreads)
        spread = dict(self._spreads[-1]) if done else {}
        for run in range(ROUNDS[done - 1] if done else 0, ROUNDS[done]):
            rounded = self._evaluator.rounded(self._values, run, steps)
            for path, value in exact.items():
                if is_inexact(value.dtype):
                    moved = _distance(rounded.get(path), value)
                    spread[path] = np.maximum(spread.get(path, 0), moved)
        self._spreads.append(spread)

    def _drift(self, backend: str, path: str, exact: Array) -> Array | None:
        """Rounding that earlier calls left in state or arguments is not this call's fault."""
        call = self._call
        pairs = zip(call.values(backend), call.values(call.reference), strict=True)
        if not call.in_step(backend):
            return None
        if backend not in self._drifted:
            self._drifted[backend] = {}
            if any(
                a is not b and not np.array_equal(np.asarray(a), np.asarray(b)) for a, b in pairs
            ):
                with contextlib.suppress(CannotWiden):
                    values = Float64.widen_all(call.values(backend))
                    self._drifted[backend] = self._evaluator.exact(values)[0]
        drifted = self._drifted[backend].get(path)
        return None if drifted is None else _distance(drifted, exact)


def _distance(value: Array | None, exact: Array) -> Array:
    if value is None or value.shape != exact.shape:
        return np.zeros(exact.shape)
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.abs(value - exact), nan=0, posinf=0))
