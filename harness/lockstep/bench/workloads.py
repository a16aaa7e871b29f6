"""The calls that are checked and timed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from lockstep.arrays import Array
from lockstep.backends.registry import BackendSpec
from lockstep.compare.tolerance import Rules
from lockstep.corpus.inputs import inputs_of
from lockstep.corpus.models import FUNCTION, model_of
from lockstep.corpus.ops import Case
from lockstep.execution.judged import Judged, run_and_judge
from lockstep.execution.judging import configured_tolerances
from lockstep.model.graph import Graph
from lockstep.outcome import Stage, State
from lockstep.settings import Settings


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

    def check(
        self, specs: Sequence[BackendSpec], settings: Settings, explained: Collection[str] = ()
    ) -> Judged:
        call = self.graph, self.args, specs, self.state, self.initial
        rules = [configured_tolerances(settings), *self.rules]
        return run_and_judge(*call, settings.backend_timeout, rules, explained)


def of_case(case: Case, name: str = "") -> Workload:
    model = model_of(case.op)
    binding = model.bind(FUNCTION, inputs_of(case), {})
    return Workload(name or case.name, binding.graph, binding.args, model.initial, model.initial)


def problem(judged: Judged, backend: str) -> tuple[Stage | None, str]:
    """Where and how the backend went wrong. Without the reference's result, none is right."""
    outcomes = judged.call.outcomes
    if failure := outcomes[backend].failure:
        return failure.stage, failure.summary
    if failure := outcomes[judged.call.reference].failure:
        return failure.stage, f"The reference gave no result: {failure.summary}"
    return (stage, judged.message()) if (stage := judged.stage(backend)) else (None, "")
