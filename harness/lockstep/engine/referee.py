"""Gathers the float64 evidence on one call, as late and as little as possible."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from lockstep.arrays import Array
from lockstep.compare.rounding import Evidence
from lockstep.model import float64, suspects
from lockstep.outcome import Failure
from lockstep.record.call import results_by_path

if TYPE_CHECKING:
    from lockstep.engine.comparison import Comparison

ROUNDS = (2, 6, 16)
"""The number of simulated runs by the end of each round. Most differences need only the first."""

MIN_SECONDS = 3600
"""The referee's runs are far slower than a backend's, so a short timeout is not for them."""


class Referee:
    """All backends and outputs of a call share its float64 runs."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._call = comparison, comparison.call
        self._reference = comparison.reference
        self._spreads: list[dict[str, Array]] = []
        self._drifted: dict[str, dict[str, Array]] = {}

    def _perform(self, task: Callable[..., Any], backend: str, *args: Any) -> Any:
        """The task's result on this backend's values, or the reason why there is none."""
        result = self._comparison.session.in_tensorflow(
            task, self._call, backend, self._call.values(backend), *args, seconds=MIN_SECONDS
        )
        failed = isinstance(result, Failure)
        return f"TensorFlow cannot run it in float64 ({result.summary})" if failed else result

    @functools.cached_property
    def likely_causes(self) -> list[str]:
        """Reasons other than a bug why backends may differ on this call."""
        graph = self._call.graph
        undefined = self._perform(suspects.undefined_behaviour, self._reference)
        return suspects.describe_causes(graph, [] if isinstance(undefined, str) else undefined)

    @functools.cached_property
    def _exact(self) -> float64.Exact | str:
        return float64.obstacle(self._call.graph) or self._perform(float64.exact, self._reference)

    @functools.cached_property
    def _tf_results(self) -> dict[str, Array]:
        """What `tf` makes of the reference's arguments and variables."""
        session, outcome = self._comparison.session, self._comparison.outcomes[self._reference]
        if not session.backends[self._reference].is_tf:
            outcome = session.run_on_tf(self._call, self._reference)
        return {} if outcome.failure else results_by_path(self._call.graph, outcome)

    def inquire(self, backend: str, path: str, shape: tuple[int, ...]) -> Iterator[Evidence | str]:
        """Yields ever fuller evidence on one output, or the reason why there is none."""
        if isinstance(run := self._exact, str):
            yield run
            return
        exact, tf_result = run.results[path], self._tf_results.get(path)
        if tf_result is None or not shape == tf_result.shape == exact.shape:
            yield "tf gives no result of this shape to check the float64 run against"
            return
        drift = self._drift(backend, path, exact)
        for index, end in enumerate(ROUNDS):
            # Each round is kept, so that no verdict depends on what was judged before.
            if index == len(self._spreads):
                runs = range(ROUNDS[index - 1] if index else 0, end)
                if isinstance(
                    new := self._perform(float64.spread, self._reference, run, runs), str
                ):
                    yield new
                    return
                old = self._spreads[-1] if index else new
                self._spreads.append({key: np.maximum(old[key], new[key]) for key in new})
            yield Evidence(exact, self._spreads[index][path], tf_result, run.operand_size, drift)

    def _drift(self, backend: str, path: str, exact: Array) -> Array | None:
        """Rounding that earlier calls left in state or arguments is not this call's fault."""
        call = self._call
        if not call.in_step(backend, self._reference):
            return None
        if backend not in self._drifted:
            pairs = zip(call.values(backend), call.values(self._reference), strict=True)
            same = all(a is b or np.array_equal(np.asarray(a), np.asarray(b)) for a, b in pairs)
            run = "" if same else self._perform(float64.exact, backend)
            self._drifted[backend] = {} if isinstance(run, str) else run.results
        drifted = self._drifted[backend].get(path)
        return None if drifted is None else float64.distance(drifted, exact)
