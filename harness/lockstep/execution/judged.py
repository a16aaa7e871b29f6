"""A call with its verdicts, for the commands that run one outside a test."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lockstep.arrays import Array
from lockstep.backends.registry import BackendSpec
from lockstep.compare.tolerance import Rules
from lockstep.compare.verdict import Verdict
from lockstep.execution import messages
from lockstep.execution.call import Call
from lockstep.execution.judging import judge
from lockstep.execution.running import run_everywhere
from lockstep.model.graph import Graph
from lockstep.outcome import Stage, State


@dataclass(frozen=True)
class Judged:
    call: Call
    verdicts: Mapping[str, Verdict]

    def stage(self, backend: str) -> Stage | None:
        """Where the backend failed, or `None` if it did not."""
        if failure := self.call.outcomes[backend].failure:
            return failure.stage
        verdict = self.verdicts.get(backend)
        return Stage.MISMATCH if verdict and not verdict.agrees else None

    @property
    def failed(self) -> dict[str, Stage]:
        return {name: stage for name in self.call.outcomes if (stage := self.stage(name))}

    def message(self, bundle: Path | None = None) -> str:
        call = self.call
        if failures := {name: out.failure for name, out in call.outcomes.items() if out.failure}:
            return messages.failure_message(call, failures, self.verdicts, (), bundle)
        if self.failed:
            return messages.mismatch_message(call, self.verdicts, ())
        return messages.agreement_message(call, self.verdicts)


def run_and_judge(
    graph: Graph,
    args: tuple[Array, ...],
    specs: Sequence[BackendSpec],
    state: State,
    initial: State,
    timeout: float,
    rules: Rules = (),
    explained: Collection[str] = (),
) -> Judged:
    """`specs` starts with the reference, and all start from one state."""
    states = {spec.name: state for spec in specs}
    quiet = states.keys() - set(explained)
    outcomes = run_everywhere(graph, args, specs, states, initial, timeout, quiet)
    call = Call(graph, args, specs[0].name, states, outcomes)
    return Judged(call, judge(call, rules))
