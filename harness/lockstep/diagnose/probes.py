"""The one question that `locate` and `reduce` ask: does this slice still fail the same way?"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lockstep.backends.registry import BackendSpec
from lockstep.compare.verdict import Verdict
from lockstep.execution.call import Call
from lockstep.execution.judged import run_and_judge
from lockstep.model import slicing
from lockstep.model.graph import Graph
from lockstep.model.slicing import Slice
from lockstep.outcome import Failure, Stage

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Symptom:
    """What makes two failures the same one."""

    stage: Stage
    error: str = ""

    @classmethod
    def of(cls, failure: Failure) -> "Symptom":
        if failure.stage not in (Stage.COMPILE, Stage.IMPORT):
            return cls(failure.stage)
        # Shapes, numbers and names change as the program shrinks. The complaint does not.
        words = re.sub(r"\d+|<.*", "", re.split(r": |\(", failure.summary)[0])
        return cls(failure.stage, words[:70])


@dataclass(frozen=True)
class Probe:
    piece: Slice
    call: Call
    verdict: Verdict | None
    symptom: Symptom | None


class Prober:
    def __init__(
        self, specs: Sequence[BackendSpec], symptom: Symptom, timeout: float, progress: Progress
    ) -> None:
        self.reference, self.backend = specs
        self.symptom, self.timeout, self._progress = symptom, timeout, progress
        self.count = 0
        self._graphs: dict[str, Graph] = {}

    @property
    def programs(self) -> int:
        """How many different programs have been compiled, or taken from the cache."""
        return len(self._graphs)

    def run(self, piece: Slice) -> Probe:
        """Judged by the referee, so that rounding within the slice is never a failure."""
        piece = slicing.reuse(piece, self._graphs)
        specs = self.reference, self.backend
        judged = run_and_judge(
            piece.graph, piece.args, specs, piece.state, piece.state, self.timeout
        )
        call, verdict = judged.call, judged.verdicts.get(self.backend.name)
        symptom = Symptom(Stage.MISMATCH) if verdict and not verdict.agrees else None
        if (failure := call.outcomes[self.backend.name].failure) and not judged.stage(
            call.reference
        ):
            symptom = Symptom.of(failure)
        self.count += 1
        ops = f"{len(piece.steps)} op{'s' * (len(piece.steps) != 1)}"
        self._progress(f"probe {self.count}: {ops}: {symptom.stage if symptom else 'no failure'}")
        return Probe(piece, call, verdict, symptom)

    def failing(self, piece: Slice) -> Probe | None:
        probe = self.run(piece)
        return probe if probe.symptom == self.symptom else None
