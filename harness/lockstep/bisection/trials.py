"""The question that every bisection asks: does this build of the backend have the fault?"""

import dataclasses
import enum
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep import console
from lockstep.backends.registry import BackendSpec
from lockstep.bench.gate import Gate
from lockstep.bench.sides import BASELINE, CANDIDATE
from lockstep.bench.statistics import Speed
from lockstep.bench.timing import Workload
from lockstep.corpus.ops import CorpusOp, all_ops
from lockstep.engine import messages
from lockstep.engine.judged import Judged
from lockstep.engine.runners import Run, Runners
from lockstep.errors import UsageError, first_line
from lockstep.outcome import Failure, Signature, Stage
from lockstep.record.results import Results
from lockstep.report.tables import change
from lockstep.settings import Settings

REPEATS = 3
"""A build is good only if it agrees this many times, as damaged memory does not always show."""


class Answer(enum.StrEnum):
    GOOD = "good"
    BAD = "bad"
    SKIPPED = "skipped"
    """It gives no evidence: it cannot start, fails in another way, or cannot be judged."""


@dataclass(frozen=True)
class Trial:
    answer: Answer
    why: str = ""
    signature: Signature | None = None
    is_undecided: bool = False

    def to_json(self, name: str) -> dict[str, Any]:
        return {"name": name, "answer": str(self.answer), "why": self.why}


Test = Callable[[BackendSpec], Trial]


@dataclass(frozen=True)
class RecordedFailure:
    """A bundle's call, and how one backend failed it."""

    recorded: Run
    backend: str
    stage: Stage

    @property
    def spec(self) -> BackendSpec:
        return self.recorded.runners.backends[self.backend]

    def runners_with(self, spec: BackendSpec) -> Runners:
        own = self.recorded.runners
        runners = Runners(own.settings, [own.backends[own.reference], spec])
        runners.rules, runners.quality = own.rules, own.quality
        return runners

    def test(self, spec: BackendSpec, checks_itself: bool = False) -> Trial:
        """Runs it in a new worker. With `checks_itself`, a build must first add two tensors right,
        so that one which Lockstep cannot drive is not taken for one that has the fault."""
        runners = self.runners_with(spec)
        try:
            if checks_itself and (problem := _fails_to_add(runners, spec.name)):
                return Trial(Answer.SKIPPED, problem)
            for _ in range(REPEATS):
                comparison = Judged.of(runners.run(self.recorded.call))
                if failure := comparison.failures.get(comparison.reference):
                    raise UsageError(
                        f"The reference, {comparison.reference}, gives no result for this call, so "
                        f"there is nothing to compare with: {failure.summary}"
                    )
                if signature := comparison.signature(spec.name):
                    why = f"{signature.stage}: {messages.one_line(comparison, spec.name)}"
                    is_same = self._is_same(signature, comparison.failures.get(spec.name))
                    return Trial(Answer.BAD if is_same else Answer.SKIPPED, why, signature)
                if why := comparison.undecided.get(spec.name, ""):
                    return Trial(Answer.SKIPPED, f"undecided: {why}", is_undecided=True)
            return Trial(Answer.GOOD)
        finally:
            runners.backend(spec.name).client.stop()

    def _is_same(self, signature: Signature, now: Failure | None) -> bool:
        """Frames and passes get new names between releases, and damaged memory can raise any
        signal. So only a refusal's words count, and which process crashed while doing what."""
        failure = self.recorded.failures.get(self.backend)
        if signature.stage is not self.stage or not failure:
            return signature.stage is self.stage
        if self.stage is Stage.CRASH and now:
            return len({re.sub(r"SIG\w+ \(.*?\)", "", f.summary) for f in (failure, now)}) == 1
        is_refusal = self.stage in (Stage.IMPORT, Stage.COMPILE, Stage.RUN)
        return (
            not is_refusal or signature.kind == Signature.of_error(self.stage, failure.summary).kind
        )


def _fails_to_add(runners: Runners, backend: str) -> str:
    if problem := runners[backend].problem_starting():
        return f"it cannot start: {problem.summary}"
    if runners.backends[backend].is_shipped_file:
        return ""
    comparison = Judged.of(runners.run(Workload.of_case(all_ops()["add"].cases[0]).call), rules=())
    if stage := comparison.stage(backend):
        return f"it cannot even add two tensors ({stage}: {messages.one_line(comparison, backend)})"
    return ""


@dataclass(frozen=True)
class Slowdown:
    """One of a gate's benchmarks. A build is bad if the gate would call it slower."""

    op: CorpusOp
    baseline: BackendSpec
    threshold: float
    settings: Settings

    def test(self, spec: BackendSpec) -> Trial:
        sides = {BASELINE: self.baseline, CANDIDATE: spec}
        specs = [dataclasses.replace(own, name=side) for side, own in sides.items()]
        runners = Runners(self.settings, specs)
        try:
            for side in sides:
                if problem := runners[side].problem_starting():
                    return Trial(Answer.SKIPPED, f"the {side} cannot start: {problem.summary}")
            gate = Gate(runners, self.threshold, 3, 2.0, lambda *_: None, Results(""), files=False)
            gate.run({self.op: []})
        finally:
            for side in sides:
                runners.backend(side).client.stop()
        (benchmark,) = gate.benchmarks
        row = benchmark.to_json()
        why = f"{change(row['ratio'])} against the baseline" if "ratio" in row else benchmark.note
        answers: dict[str, Answer] = {Speed.OK: Answer.GOOD, Speed.SLOWER: Answer.BAD}
        answer = answers.get(benchmark.verdict, Answer.SKIPPED)
        return Trial(answer, f"{benchmark.verdict}: {why}")


def table_of(tried: Sequence[Mapping[str, Any]]) -> list[str]:
    rows, last = [], ""
    for entry in tried:
        why = entry["why"] and first_line(entry["why"], 200)
        rows.append((entry["name"], entry["answer"], "the same" if why and why == last else why))
        last = why
    return console.table(rows, indent=2)
