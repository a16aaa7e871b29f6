"""Holds a candidate to a baseline: the same results, and no slower."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.backends.client import client_for
from lockstep.backends.registry import BackendSpec
from lockstep.bench import statistics, workloads
from lockstep.bench.sides import BASELINE, CANDIDATE
from lockstep.bench.statistics import MIN_SAMPLES, Speed
from lockstep.bench.timers import CannotTime, Timer
from lockstep.bench.workloads import Workload, problem
from lockstep.corpus.ops import Case, Op
from lockstep.diagnose import filing
from lockstep.errors import UsageError, first_line
from lockstep.execution.judged import Judged
from lockstep.outcome import Stage
from lockstep.record import folders
from lockstep.record.bundle import Bundle
from lockstep.record.results import Cell, Status
from lockstep.settings import Settings

NOT_TIMED = "not timed"

_FIRST_LOOK = 32
"""Pairs before an attempt may end early. It looks again each time their number has doubled."""


@dataclass
class Benchmark:
    op: Op
    workload: Workload | None = None
    verdict: str = NOT_TIMED
    note: str = ""
    attempts: list[list[tuple[float, float]]] = field(default_factory=list)
    """For each attempt, pairs of the baseline's seconds and the candidate's."""

    @property
    def ratios(self) -> list[list[float]]:
        return [[b / a for a, b in pairs] for pairs in self.attempts]

    def to_json(self) -> dict[str, Any]:
        row: dict[str, Any] = {"op": self.op.name, "verdict": self.verdict, "note": self.note}
        if pairs := [pair for attempt in self.attempts for pair in attempt]:
            ratio = statistics.ratio_of([b / a for a, b in pairs])
            sides = (statistics.estimate(times, 0.5).median for times in zip(*pairs, strict=True))
            row.update(zip(("baseline_seconds", "candidate_seconds"), sides, strict=True))
            row.update(ratio=ratio.median, interval=[ratio.low, ratio.high], pairs=len(pairs))
            row["attempts"] = [statistics.ratio_of(ratios).median for ratios in self.ratios]
        return row


@dataclass
class Gate:
    reference: BackendSpec
    sides: Sequence[BackendSpec]
    settings: Settings
    threshold: float
    retries: int
    seconds: float
    """The most that a first attempt measures one benchmark for."""
    progress: Callable[[str], None]
    cells: list[Cell] = field(default_factory=list)
    benchmarks: list[Benchmark] = field(default_factory=list)

    def run(self, cases: Mapping[Op, Sequence[Case]]) -> None:
        for count, (op, own) in enumerate(cases.items(), 1):
            self.progress(f"Checking {op.name} ({count} of {len(cases)})")
            for case in own:
                self._check(case, workloads.of_case(case))
            self.benchmarks.append(benchmark := Benchmark(op, note="It has no benchmark."))
            if op.benchmark:
                workload = workloads.of_case(op.benchmark)
                benchmark.note = self._check(op.benchmark, workload)
                benchmark.workload = None if benchmark.note else workload
        self.time([benchmark for benchmark in self.benchmarks if benchmark.workload])

    def _check(self, case: Case, workload: Workload) -> str:
        """Adds the case's cells. Returns why it cannot be timed, if it cannot."""
        specs, timeout = [self.reference, *self.sides], self.settings.backend_timeout
        judged = workload.check(specs, timeout)
        problems = {side: problem(judged, side) for side in (BASELINE, CANDIDATE)}
        before, after = (stage for stage, _ in problems.values())
        for side, (stage, message) in problems.items():
            if stage is Stage.UNAVAILABLE:
                raise UsageError(f"The {side} is unavailable: {message}")
            facts: dict[str, Any] = {"stage": str(stage or ""), "message": message}
            status = Status.EXPECTED if stage else Status.PASSED
            if side == CANDIDATE and after and _is_new(before, after):
                status, facts = Status.FAILED, self._file(workload, judged, after)
            compared = int(side in judged.verdicts)
            self.cells.append(
                Cell(case.op.name, case.name, side, status, compared=compared, **facts)
            )
        side = BASELINE if before else CANDIDATE
        return f"The {side} fails it: {before or after}." if before or after else ""

    def _file(self, workload: Workload, judged: Judged, stage: Stage) -> dict[str, Any]:
        specs = [self.reference, *self.sides]
        if stage in (Stage.COMPILE, Stage.CRASH):
            # Only now is a reproducer worth its time.
            again = workload.check(specs, self.settings.backend_timeout, [CANDIDATE])
            judged = again if again.stage(CANDIDATE) is stage else judged
        folder = folders.new_bundle_path(self.settings.artifacts_dir, f"gate.{workload.name}")
        named, text = {spec.name: spec for spec in specs}, judged.message(folder)
        facts = workload.initial, named, {CANDIDATE: stage}, (), text, judged.verdicts
        bundle = Bundle(workload.name, judged.call, *facts)
        text = "\n".join([text, "", *filing.file_bundle(folder, bundle, self.settings)])
        return {**filing.failure_facts(folder, bundle)[CANDIDATE], "message": text}

    def time(self, suspects: Sequence[Benchmark]) -> None:
        """Measures them all, and then those that are not yet cleared or convicted, again."""
        for attempt in range(self.retries + 1):
            if attempt and suspects:
                for side in self.sides:
                    client_for(side).stop()
            for benchmark in suspects:
                again = f" again ({attempt} of {self.retries})" if attempt else ""
                self.progress(f"Timing {benchmark.op.name}{again}")
                self._attempt(benchmark, attempt)
            suspects = [benchmark for benchmark in suspects if not benchmark.verdict]

    def _attempt(self, benchmark: Benchmark, attempt: int) -> None:
        assert benchmark.workload
        try:
            # Whichever is set up last starts with the warmer caches, so they take turns at that.
            order = -1 if attempt % 2 else 1
            timeout = self.settings.backend_timeout
            timers = [Timer(benchmark.workload, side, timeout) for side in self.sides[::order]]
            benchmark.attempts.append(self._pairs(timers[::order], self.seconds * (1 + attempt)))
        except CannotTime as error:
            benchmark.verdict, benchmark.note = Speed.NOISY, f"{error.stage}: {first_line(error)}"
            return
        last = attempt == self.retries
        benchmark.verdict = statistics.judge_attempts(benchmark.ratios, self.threshold, last) or ""

    def _pairs(self, timers: Sequence[Timer], seconds: float) -> list[tuple[float, float]]:
        """The sides run as ABBA, so that a drift in the machine's speed favours neither."""
        first, second = timers
        first.calls = second.calls = min(first.calls, second.calls)
        pairs: list[tuple[float, float]] = []
        deadline, look = time.monotonic() + seconds, _FIRST_LOOK
        while len(pairs) < MIN_SAMPLES or time.monotonic() < deadline:
            a, b, c, d = first.sample(), second.sample(), second.sample(), first.sample()
            pairs.append(((a + d) / 2, (b + c) / 2))
            if len(pairs) == look:
                look *= 2
                ratios = [b / a for a, b in pairs]
                if statistics.judge_attempt(ratios, self.threshold) is not Speed.NOISY:
                    break
        return pairs

    @property
    def status(self) -> int:
        """The exit status."""
        verdicts = [benchmark.verdict for benchmark in self.benchmarks]
        if Speed.SLOWER in verdicts or any(cell.status is Status.FAILED for cell in self.cells):
            return 1
        agreed = any(c.backend == CANDIDATE and c.status is Status.PASSED for c in self.cells)
        return 3 if Speed.NOISY in verdicts or not agreed else 0


def _is_new(before: Stage | None, after: Stage | None) -> bool:
    """One refusal may turn into another. Any other change to a failure is news."""
    refusals = Stage.IMPORT, Stage.COMPILE
    if before in (Stage.CRASH, Stage.TIMEOUT) or before in refusals:
        return after not in (None, before, *refusals)
    return after not in (None, before)
