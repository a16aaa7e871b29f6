"""Compares a candidate with a baseline: the same results, and no slower."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.bench import statistics
from lockstep.bench.sides import BASELINE, CANDIDATE, for_timing
from lockstep.bench.statistics import MIN_SAMPLES, Speed
from lockstep.bench.timing import CannotTime, Timer, Workload, problem, refuse_emulators
from lockstep.compare.verdict import Finding
from lockstep.comparison import Comparison
from lockstep.corpus.ops import Case, CorpusOp
from lockstep.engine.messages import one_line
from lockstep.engine.runners import Runners
from lockstep.errors import first_line
from lockstep.outcome import Stage
from lockstep.record.results import Cell, Results, Status

NOT_TIMED = "not timed"

_LARGER_ERROR = 2
"""Where both sides are wrong, an error that is this many times the baseline's is a new failure."""

_FIRST_LOOK = 32
"""Pairs before an attempt may end early. It looks again each time their number has doubled."""


@dataclass
class Benchmark:
    op: CorpusOp
    timed: tuple[Case, Workload] | None = None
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
    runners: Runners
    """Of the reference, the baseline and the candidate."""
    threshold: float
    retries: int
    seconds: float
    """The most that a first attempt measures one benchmark for."""
    progress: Callable[..., None]
    results: Results
    files: bool = True
    """Whether a new failure leaves a bundle."""
    proved: bool = False
    """Whether the candidate has given any right value."""
    benchmarks: list[Benchmark] = field(default_factory=list)

    def run(self, cases: Mapping[CorpusOp, Sequence[Case]]) -> None:
        refuse_emulators(self.runners)
        for count, (op, own) in enumerate(cases.items(), 1):
            self.progress(f"Checking {op.name} ({count} of {len(cases)})", count - 1, len(cases))
            for case in own:
                self._check(case, Workload.of_case(case), self.runners)
            self.benchmarks.append(benchmark := Benchmark(op, note="It has no benchmark."))
            if op.benchmark:
                timed = op.benchmark, Workload.of_case(op.benchmark)
                benchmark.note = self._check(*timed, self.runners)
                benchmark.timed = None if benchmark.note else timed
        self._time([benchmark for benchmark in self.benchmarks if benchmark.timed])

    def _check(self, case: Case, workload: Workload, runners: Runners) -> str:
        """Sets the case's cells. Returns why it cannot be timed, if it cannot."""
        comparison = workload.check(runners)
        why = ""
        for side in (BASELINE, CANDIDATE):
            stage, message = problem(comparison, side)
            facts: dict[str, Any] = {"stage": str(stage or ""), "message": message}
            status = Status.EXPECTED if stage else Status.PASSED
            if side == CANDIDATE and stage and _is_worse(comparison):
                status, facts = Status.FAILED, self._file(workload, comparison, stage)
            elif reason := _why_undecided(comparison, side):
                status, facts = Status.UNDECIDED, {"message": comparison.message(), "error": reason}
                why = why or f"The {side}'s result could not be judged."
            elif stage:
                is_wrong = side in comparison.verdicts
                facts["error"] = one_line(comparison, side) if is_wrong else first_line(message)
                facts["message"] = _why_expected(comparison, side) + f"\n\n{message}" * is_wrong
            self._set(case, side, status, compared=int(side in comparison.verdicts), **facts)
            why = why or (f"The {side} fails it: {stage}." if stage else "")
            if side == CANDIDATE and status is Status.PASSED:
                self.proved |= any(finding.total for finding in comparison.verdicts[side].findings)
        return why

    def _set(self, case: Case, side: str, status: Status, **facts: Any) -> None:
        self.results.add([Cell(case.op.name, case.name, side, status, **facts)])

    def _file(self, workload: Workload, comparison: Comparison, stage: Stage) -> dict[str, Any]:
        if stage in (Stage.COMPILE, Stage.CRASH):
            # Only now is a reproducer worth its time.
            again = workload.check(self.runners, explain=[CANDIDATE])
            comparison = again if again.stage(CANDIDATE) is stage else comparison
        filed = comparison.excusing(comparison.failed.keys() & {BASELINE}).file(
            f"gate.{workload.name}", self.files
        )
        return {**filed.cells[CANDIDATE], "message": filed.text}

    def _time(self, suspects: Sequence[Benchmark]) -> None:
        """Measures them all, and then again those that have no verdict yet, in new workers."""
        sides = [for_timing(self.runners.backends[side]) for side in (BASELINE, CANDIDATE)]
        for attempt in range(self.retries + 1):
            if not suspects:
                break
            runners = Runners(self.runners.settings, sides)
            try:
                for done, benchmark in enumerate(suspects):
                    again = f" again ({attempt} of {self.retries})" if attempt else ""
                    self.progress(f"Timing {benchmark.op.name}{again}", done, len(suspects))
                    self._attempt(benchmark, runners, attempt)
            finally:
                for side in (side for side in sides if not side.is_source):
                    runners.backend(side.name).client.stop()
            suspects = [benchmark for benchmark in suspects if not benchmark.verdict]

    def _attempt(self, benchmark: Benchmark, runners: Runners, attempt: int) -> None:
        assert benchmark.timed
        case, workload = benchmark.timed
        try:
            # Whichever is set up last starts with the warmer caches, so they take turns at that.
            order = -1 if attempt % 2 else 1
            timers = [
                Timer(runners, workload.call, side) for side in (BASELINE, CANDIDATE)[::order]
            ]
            benchmark.attempts.append(self._pairs(timers[::order], self.seconds * (1 + attempt)))
        except CannotTime as error:
            is_new = error.backend == CANDIDATE
            benchmark.note = f"The {error.backend} failed while it was timed: {first_line(error)}"
            benchmark.verdict = NOT_TIMED if is_new else Speed.NOISY
            status = Status.FAILED if is_new else Status.EXPECTED
            self._set(case, error.backend, status, stage=str(error.stage), message=benchmark.note)
            return
        # What was timed is checked too: a program may go wrong only once it has run before.
        benchmark.note = "" if attempt else self._check(case, workload, runners)
        verdict = statistics.judge_attempts(
            benchmark.ratios, self.threshold, attempt == self.retries
        )
        benchmark.verdict = NOT_TIMED if benchmark.note else verdict or ""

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
        if Speed.SLOWER in verdicts or self.results.with_status(Status.FAILED):
            return 1
        undecided = self.results.with_status(Status.UNDECIDED)
        return 3 if undecided or Speed.NOISY in verdicts or not self.proved else 0


def _is_worse(comparison: Comparison) -> bool:
    """Whether the candidate fails in a way that the baseline does not."""
    before, after = comparison.stage(BASELINE), comparison.stage(CANDIDATE)
    if before is after is Stage.MISMATCH:
        pairs = zip(*(comparison.verdicts[s].findings for s in (BASELINE, CANDIDATE)), strict=True)
        return any(_is_further_off(new, old) for old, new in pairs)
    # A clean refusal is no worse than another, or than a crash or a hang.
    refusals = Stage.IMPORT, Stage.COMPILE
    if before in (*refusals, Stage.CRASH, Stage.TIMEOUT) and after in refusals:
        return False
    return after not in (None, before)


def _is_further_off(new: Finding, old: Finding) -> bool:
    if _wrong_values(new) > _wrong_values(old):
        return True
    is_larger = new.max_abs > _LARGER_ERROR * old.max_abs or new.misplaced > old.misplaced
    return new.fails and not old.problem and is_larger


def _wrong_values(finding: Finding) -> float:
    return 0 if not finding.fails else math.inf if finding.problem else finding.differing


def _why_undecided(comparison: Comparison, side: str) -> str:
    """One output that is wrong on both sides does not excuse another that was not judged."""
    findings = comparison.verdicts[side].findings if side in comparison.verdicts else ()
    return next((finding.unknown for finding in findings if finding.unknown), "")


def _why_expected(comparison: Comparison, side: str) -> str:
    if comparison.reference in comparison.failures:
        return "The reference gives no result for this case, so the gate does not count it."
    if side == BASELINE:
        return "The baseline fails this case. The gate counts only the candidate's new failures."
    return f"The baseline fails too ({comparison.stage(BASELINE)}), so this failure is not new."
