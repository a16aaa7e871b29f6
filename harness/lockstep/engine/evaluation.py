"""Gets the referee its evidence on one call, from its source's worker and within a time limit."""

from __future__ import annotations

import functools
import itertools
import math
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np

from lockstep import console
from lockstep.arrays import Array
from lockstep.engine import source_worker, turns
from lockstep.engine.runners import Runners
from lockstep.ir import rules
from lockstep.ir.program import Program
from lockstep.judge import float64, limits, repeats, simulation, ties
from lockstep.judge.evidence import CannotJudge, Exact, found_once
from lockstep.judge.noise import Kernels
from lockstep.outcome import Failure, Outcome, Stage
from lockstep.record.call import Call, results_by_path

_SIMULATED_RUN = 2
"""For estimates: it takes about this many times as long as the run in float64."""

TRY_AGAIN = "Run it again. If that does not help, report it, and state a tolerance."


class Budget:
    """The referee's time for one call. Once that runs long, it says what it is doing."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._deadline = seconds, math.inf
        self._timer: threading.Timer | None = None
        self._lines: list[str] = []
        self._speaking, self._doing = False, ""

    def begin(self, subject: str) -> None:
        """`subject` says how far off a result is, which is the first thing to print."""
        self._lines, self._doing = [subject], ""
        if not self._timer:
            self._deadline = time.monotonic() + self._seconds
            self._timer = threading.Timer(console.QUIET_SECONDS, self._speak)
            self._timer.name, self._timer.daemon = "lockstep", True
            self._timer.start()

    def _speak(self) -> None:
        self._speaking, lines, self._lines = True, self._lines, []
        for line in lines:
            console.progress(f"lockstep: {line}")

    def left(self, doing: str = "") -> float:
        """The seconds that are left for the next step."""
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise CannotJudge(
                f"the referee used up --referee_timeout={self._seconds:g}",
                "Raise that, or state a tolerance.",
                is_final=False,
            )
        if doing and doing != self._doing:
            self._doing = doing
            self._lines = [*self._lines[:1], f"the referee is {doing}"]
            if self._speaking:
                self._speak()
        return seconds

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        if self._speaking:
            console.progress.clear()


def plain_runner(runners: Runners) -> str:
    """The name of what gives `Runs.expected`: the reference, unless the user chose another."""
    is_source = runners.backends[runners.reference].is_source
    return runners.reference if is_source else runners.settings.own_reference


def cannot_judge(what: str, failure: Failure, kind: type[CannotJudge] = CannotJudge) -> CannotJudge:
    """A crash, a timeout or an error in Lockstep's own code says nothing about the program."""
    reason = f"{what} ({failure.stage}: {failure.summary.rstrip('.')})"
    if failure.lacks_memory:
        return kind(reason, "Or state a tolerance.", is_final=False)
    if failure.stage is Stage.TIMEOUT:
        return kind(reason, "Raise that timeout, or state a tolerance.", is_final=False)
    if failure.stage is Stage.CRASH or (kind is CannotJudge and not failure.error):
        return kind(reason, TRY_AGAIN, is_final=False)
    return kind(reason)


_early: weakref.WeakKeyDictionary[Program, tuple[list[Any], Future[Any]]] = (
    weakref.WeakKeyDictionary()
)
"""For a program: the values of its latest call, and that call's run in float64."""


def start_early(runners: Runners, call: Call) -> None:
    """Starts a large call's run in float64 while its backends run, as the referee will need it."""
    program, source = call.program, runners.source(runners.reference)
    if program.needs_users_process or not program.has_ops or program.written:
        return
    if turns.is_large(call) or any(itertools.islice(program.ops(), limits.LARGE_GRAPH, None)):
        if program in _early and not _early[program][1].done():
            return
        seconds = runners.settings.referee_timeout
        task = functools.partial(source.on_values, float64.exact, call, seconds=seconds)
        _early[program] = call.values(runners.reference), source_worker.on_second_worker(task)


class Evaluation:
    """The `Runs` of a call, from one backend's own arguments and variables."""

    def __init__(
        self,
        runners: Runners,
        call: Call,
        backend: str,
        budget: Budget,
        outcome: Outcome | None = None,
        rounded: simulation.Rounded | None = None,
    ) -> None:
        """`outcome` is the reference's, if it is at hand.

        `rounded` is given for one op of an audit.
        """
        self.runners, self.call, self.backend, self.budget = runners, call, backend, budget
        self._outcome, self._rounded, self._quiet = outcome, rounded or {}, rounded is not None
        self._known: dict[object, Any] = {}

    def _perform(self, doing: str, task: Callable[..., Any], *args: Any) -> Any:
        seconds = self.budget.left("" if self._quiet else doing)
        run = self._known.get(float64.exact)
        kept = run.results.values() if isinstance(run, Exact) else ()
        source = self.runners.source(self.backend)
        result = source.on_values(task, self.call, *args, seconds=seconds, keep=kept)
        if isinstance(result, Failure):
            self.budget.left()
            raise cannot_judge(f"the referee failed while {doing}", result)
        if isinstance(result, str):
            raise CannotJudge(result)
        return result

    def _once(self, key: object, find: Callable[..., Any], *args: Any) -> Any:
        """Other outputs need the same evidence, and should not wait for it to fail again."""
        if key not in self._known:
            try:
                self._known[key] = find(*args)
            except CannotJudge as error:
                self._known[key] = error
        if isinstance(found := self._known[key], CannotJudge):
            raise found
        return found

    @found_once
    def expected(self) -> Mapping[str, Array]:
        if not self._outcome and self.call.program.writes_a_table:
            raise CannotJudge("running the call again would change its lookup table")
        self._outcome = self._outcome or self.runners.source(self.backend).run(self.call)
        if failure := self._outcome.failure:
            raise cannot_judge("the reference gives no result from this backend's values", failure)
        return results_by_path(self.call.program, self._outcome)

    @property
    def op_by_op(self) -> Mapping[str, Array]:
        """The results of the program's ops, in their own types."""
        task = source_worker.run_op_by_op
        return self._once(task, self._perform, "running the call op by op", task)  # type: ignore[no-any-return]

    @property
    def exact(self) -> Exact:
        values, early = _early.get(self.call.program, ((), None))
        if early and all(
            a is b for a, b in zip(values, self.call.values(self.backend), strict=True)
        ):
            _early.pop(self.call.program, None)
            self.budget.left("running the call in float64")
            if isinstance(found := early.result(), Exact):
                self._known[float64.exact] = found
        run: Exact = self._once(
            float64.exact, self._perform, "running the call in float64", float64.exact
        )
        return run

    def typical(self, kernels: Kernels) -> tuple[Mapping[str, Array], Mapping[str, float]]:
        run, runs = self.exact, limits.TYPICAL_RUNS
        if run.steps <= 2 and any(rule.is_sum or rule is rules.SOFTMAX for rule, _ in run.ops):
            arrays = *self.call.values(self.backend), *run.results.values()
            is_huge = max(v.size for v in arrays if v is not None) >= limits.HUGE_OPERAND
            runs = limits.FEW_RUNS if is_huge else runs
        # Only the poorest kernels have the losses of a quirk.
        own = tuple(quirk for quirk in kernels.quirks if not quirk.loss)
        key = Kernels(False, kernels.fused, own, kernels.runs or runs)
        return self._once(key, self._typical, key)  # type: ignore[no-any-return]

    def _typical(self, kernels: Kernels) -> tuple[dict[str, Array], dict[str, float]]:
        """A closer look goes on from the runs of the one before it."""
        count = kernels.runs
        looks = ((n, self._known.get(replace(kernels, runs=n))) for n in range(count - 1, 0, -1))
        done, before = next(((n, own) for n, own in looks if isinstance(own, tuple)), (0, None))
        task = simulation.typical_errors
        shares = self._simulate("a good kernel", task, kernels, range(done, count))
        if before:
            shares.append([{path: done * x**2 for path, x in side.items()} for side in before])
        squares, slopes = shares[0]
        for more_squares, more_slopes in shares[1:]:
            squares = {path: own + more_squares[path] for path, own in squares.items()}
            slopes = {path: own + more_slopes[path] for path, own in slopes.items()}
        deviations = {path: np.sqrt(mean := own / count, out=mean) for path, own in squares.items()}
        return deviations, {path: math.sqrt(own / count) for path, own in slopes.items()}

    def _simulate(
        self, what: str, task: Callable[..., Any], kernels: Kernels, numbers: range
    ) -> list[Any]:
        """The results of the runs with these numbers. Those of a large call go to two workers."""
        seconds = self.exact.seconds * _SIMULATED_RUN * len(numbers) / 2
        if seconds > console.SILENT_SECONDS:
            what += f", which takes about {console.duration(seconds)}"
        work = functools.partial(
            self._perform, f"simulating {what}", task, self.exact, self._rounded, kernels
        )
        is_small = self._quiet or self.exact.steps < limits.LARGE_GRAPH
        if is_small or self.call.program.needs_users_process:
            return [work(numbers)]
        second = source_worker.on_second_worker(functools.partial(work, numbers[1::2]))
        try:
            return [work(numbers[::2]), second.result()]
        finally:
            if not second.done():
                source_worker.interrupt_second_worker(self.call.program.format)

    def worst(self, kernels: Kernels, runs: int) -> Mapping[str, Array]:
        def furthest() -> dict[str, Array]:
            shares = self._simulate(
                "the poorest kernels", simulation.worst_errors, kernels, range(runs)
            )
            return {
                path: functools.reduce(np.maximum, (own[path] for own in shares))
                for path in shares[0]
            }

        return self._once((kernels, runs), furthest)  # type: ignore[no-any-return]

    def repeated(self) -> Mapping[str, Array]:
        if self.call.program.writes_a_table:
            return {}
        task, doing = repeats.rounding_shares, "measuring the reference's own rounding"
        return self._once(task, self._perform, doing, task, self.expected)  # type: ignore[no-any-return]

    def follow_ties(
        self, kernels: Kernels, path: str, actual: Array, allowed: Array, share: float
    ) -> ties.Followed:
        arguments = self.exact, self._rounded, kernels, path, actual, allowed, share
        return self._perform("following the ties", simulation.follow_ties, *arguments)  # type: ignore[no-any-return]

    def describe(self, op: str) -> str:
        return self.call.program.describe_op(op) or f'the op "{op}"'
