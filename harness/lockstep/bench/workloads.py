"""The calls that are checked and timed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from lockstep.arrays import Array
from lockstep.backends.registry import BackendSpec
from lockstep.compare.tolerance import Rules
from lockstep.compare.verdict import Verdict
from lockstep.corpus.inputs import inputs_of
from lockstep.corpus.models import FUNCTION, model_of
from lockstep.corpus.ops import Case
from lockstep.execution import messages
from lockstep.execution.call import Call
from lockstep.execution.judging import judge
from lockstep.execution.running import run_everywhere
from lockstep.model.graph import Graph
from lockstep.outcome import Stage, State


@dataclass(frozen=True, eq=False)
class Workload:
    name: str
    graph: Graph
    args: tuple[Array, ...]
    state: State
    """The variables before the call, on every backend."""
    initial: State
    rules: Rules = ()
    excused: Mapping[str, str] = field(default_factory=dict)
    """The backends that it is not for, and why."""


def of_case(case: Case, name: str = "") -> Workload:
    model = model_of(case.op)
    binding = model.bind(FUNCTION, inputs_of(case), {})
    return Workload(name or case.name, binding.graph, binding.args, model.initial, model.initial)


@dataclass(frozen=True)
class Checked:
    call: Call
    verdicts: Mapping[str, Verdict]

    def stage(self, backend: str) -> Stage | None:
        """Where the backend went wrong. Without the reference's result, none is right."""
        for name in (backend, self.call.reference):
            if failure := self.call.outcomes[name].failure:
                return failure.stage
        agrees = backend == self.call.reference or self.verdicts[backend].agrees
        return None if agrees else Stage.MISMATCH

    def summary(self, backend: str) -> str:
        if failure := self.call.outcomes[backend].failure:
            return failure.summary
        if failure := self.call.outcomes[self.call.reference].failure:
            return f"The reference gave no result: {failure.summary}"
        return (
            messages.mismatch_message(self.call, self.verdicts, ()) if self.stage(backend) else ""
        )


def check(
    workload: Workload, specs: Sequence[BackendSpec], timeout: float, quiet: Collection[str]
) -> Checked:
    """Runs and judges the call. `specs` starts with the reference."""
    states = {spec.name: workload.state for spec in specs}
    graph, args = workload.graph, workload.args
    outcomes = run_everywhere(graph, args, specs, states, workload.initial, timeout, quiet)
    call = Call(graph, args, specs[0].name, states, outcomes)
    return Checked(call, judge(call, workload.rules))
