"""Checks a call on a backend, and times it."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.bench.statistics import MIN_SAMPLES, estimate
from lockstep.compare.tolerance import Rules
from lockstep.comparison import Comparison
from lockstep.corpus.ops import Case
from lockstep.engine.runners import Runners
from lockstep.errors import UsageError
from lockstep.outcome import Failure, Stage
from lockstep.record.call import Call
from lockstep.record.results import Status

FORMAT_VERSION = 1

SAMPLE_SECONDS = 0.002
"""A sample is the mean of as many calls as fill this: enough to dwarf the clock's own cost, and
so short that most samples escape whatever else the machine does."""

WARM_UP_SECONDS = 0.05
CONFIDENCE = 0.95
MAX_SAMPLES = 1000
_TRANSFER_SAMPLES = 9


@dataclass(frozen=True, eq=False)
class Workload:
    name: str
    call: Call
    rules: Rules | None = None
    """Its test's tolerances, in place of the runners'."""
    excused: dict[str, str] = field(default_factory=dict)
    """The backends that it is not for, and why."""

    @classmethod
    def of_case(cls, case: Case, name: str = "") -> "Workload":
        from lockstep.corpus.calls import FUNCTION, inputs_of, model_of  # It needs TensorFlow.

        return cls(
            name or case.name, Call.of(model_of(case.op).bind(FUNCTION, inputs_of(case), {}))
        )

    def check(
        self, runners: Runners, backends: Iterable[str] | None = None, explain: Collection[str] = ()
    ) -> Comparison:
        run = runners.run(self.call, backends, explain)
        return Comparison.of(run, rules=run.rules if self.rules is None else self.rules)


def problem(comparison: Comparison, backend: str) -> tuple[Stage | None, str]:
    """Where and how the backend went wrong. Without the reference's result, none is right."""
    if failure := comparison.failures.get(backend):
        if failure.stage is Stage.UNAVAILABLE:
            raise UsageError(f"{backend} is unavailable: {failure.summary}")
        return failure.stage, failure.summary
    if failure := comparison.failures.get(comparison.reference):
        return failure.stage, f"The reference gave no result: {failure.summary}"
    return (stage, comparison.message()) if (stage := comparison.stage(backend)) else (None, "")


def refuse_emulators(runners: Runners) -> None:
    for name in (name for name, spec in runners.backends.items() if not spec.is_source):
        ready = not runners[name].problem_starting(peek=True) and runners[name].ready
        if ready and ready.info.is_emulated:
            raise UsageError(
                f"{name} runs on an emulator ({ready.info.device}), whose times say nothing about "
                "a real device. Time it on one, through a variant with a launcher."
            )


class CannotTime(Exception):
    def __init__(self, backend: str, failure: Failure) -> None:
        super().__init__(failure.summary)
        self.backend, self.stage = backend, failure.stage


class Timer:
    """Making one compiles the program, puts its inputs on the device, and warms it up."""

    def __init__(self, runners: Runners, call: Call, backend: str) -> None:
        self._runners, self._call, self._backend = runners, call, backend
        self.calls = 1
        spent = self.sample()
        while True:
            seconds = self.sample()
            spent += seconds * self.calls
            self.calls = math.ceil(SAMPLE_SECONDS / max(seconds, 1e-7))
            if spent > WARM_UP_SECONDS:
                break

    def sample(self, with_transfers: bool = False) -> float:
        """Seconds for one call."""
        answer = self._runners[self._backend].time(self._call, self.calls, with_transfers)
        if isinstance(answer, Failure):
            raise CannotTime(self._backend, answer)
        self.cached = answer.get("cached", False)
        self.compile_seconds = None if self.cached else answer.get("compile_seconds")
        return float(answer["seconds"])


def measure_all(
    workloads: Sequence[Workload], runners: Runners, seconds: float, progress: Callable[..., None]
) -> list[dict[str, Any]]:
    """A row for each workload on each backend. They take turns, so no compile slows another."""

    def fault(workload: Workload, backend: str) -> dict[str, Any]:
        comparison = workload.check(runners, [runners.reference, backend])
        if backend in comparison.undecided:
            return {"status": str(Status.UNDECIDED), "message": comparison.message()}
        stage, message = problem(comparison, backend)
        return {"status": str(stage), "message": message} if stage else {}

    rows: list[dict[str, Any]] = []
    for workload in workloads:
        for name in runners.backends:
            progress(
                f"{workload.name} on {name}", len(rows), len(workloads) * len(runners.backends)
            )
            if name in workload.excused:
                facts = {"status": "skipped", "message": workload.excused[name]}
            elif not (facts := fault(workload, name)):
                facts = _measure(runners, workload.call, name, seconds)
                # A program may go wrong only once it has run before.
                facts = fault(workload, name) or facts
            rows.append({"name": workload.name, "backend": name, **facts})
    return rows


def _measure(runners: Runners, call: Call, backend: str, seconds: float) -> dict[str, Any]:
    try:
        timer = Timer(runners, call, backend)
        samples: list[float] = []
        deadline = time.monotonic() + seconds
        while len(samples) < MIN_SAMPLES or (
            time.monotonic() < deadline and len(samples) < MAX_SAMPLES
        ):
            samples.append(timer.sample())
        # Transfers of a slow call are lost in its noise, however many samples there are.
        count = _TRANSFER_SAMPLES if samples[-1] < seconds / _TRANSFER_SAMPLES else 1
        extras = [timer.sample(with_transfers=True) - timer.sample() for _ in range(count)]
    except CannotTime as error:
        return {"status": str(error.stage), "message": str(error)}
    found = estimate(samples, CONFIDENCE)
    return {
        "status": "ok",
        "median_seconds": found.median,
        "interval_seconds": [found.low, found.high],
        "samples": len(samples),
        "calls_per_sample": timer.calls,
        "transfer_seconds": max(0.0, statistics.median(extras)),
        "compile_seconds": timer.compile_seconds,
        "compile_cached": timer.cached,
    }
