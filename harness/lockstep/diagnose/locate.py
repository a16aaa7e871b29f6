"""Finds the smallest slice of a call that fails when it is fed the reference's own values.

That definition is what keeps the blame right. An op that only passes on an earlier error gets
right inputs in its slice, and so gives right outputs. Rounding is never a failure, because each
slice is judged by the referee.
"""

import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.backends import shipped
from lockstep.backends.registry import BackendSpec
from lockstep.diagnose import search
from lockstep.diagnose.probes import Probe, Prober, Progress, Symptom
from lockstep.diagnose.replay import rerun
from lockstep.execution.call import Call
from lockstep.model import slicing
from lockstep.model.interpreter import OutOfSteps
from lockstep.model.trace import CONTROL_FLOW, Step, Trace, trace_call, traces_inside
from lockstep.outcome import Stage
from lockstep.record.bundle import Bundle

REPEATS = 3
"""Tries before a call counts as passing, and reruns of the answer to notice flakiness."""

MAX_TURNS = 1000
"""How many turns of a loop are tried, before the loop as a whole is blamed."""

MAX_RETRIES_WHEN_FLAKY = 8


@dataclass(frozen=True)
class Location:
    backend: str
    reproduced: bool
    why_not: str = ""
    """Why no op is named."""
    trace: Trace | None = None
    probe: Probe | None = None
    prober: Prober | None = None
    flaky: str = ""


def locate(
    bundle: Bundle, specs: Sequence[BackendSpec], timeout: float, progress: Progress
) -> Location:
    """`specs` are the reference and one other backend."""
    reference, name = specs[0].name, specs[-1].name
    progress(f"running {bundle.call.title} again on {name}")
    stages = []
    for _ in range(REPEATS):
        again = rerun(bundle, specs, timeout)
        if failure := again.call.outcomes[reference].failure:
            where = f" The op is {failure.op}." if failure.op else ""
            return Location(name, True, f"The reference itself fails: {failure.summary}.{where}")
        stages.append(again.stage(name))
        if stages[-1]:
            break
    else:
        return Location(
            name, False, f"The failure no longer reproduces: {REPEATS} runs agree with {reference}."
        )
    failure = again.call.outcomes[name].failure
    if failure and failure.stage is Stage.UNAVAILABLE:
        return Location(name, False, f"It is unavailable: {failure.summary}")
    if not failure and bundle.rules and not rerun(bundle, specs, timeout, ()).stage(name):
        return Location(
            name,
            True,
            "No op is at fault. The difference is rounding, which the test's tolerance forbids.",
        )
    if specs[-1].factory.startswith(shipped.__name__):
        return Location(name, True, "A shipped file cannot be cut into slices, so no op is named.")
    symptom = Symptom.of(failure) if failure else Symptom(Stage.MISMATCH)
    prober = Prober(specs, symptom, timeout, progress)
    flaky = len(stages) > 1
    try:
        trace = trace_call(again.call.graph, again.call.values(reference))
        found = _Search(prober, trace, flaky).find()
    except OutOfSteps:
        return Location(name, True, "The call runs too many ops to trace.")
    if not found:
        why = _why_no_slice(again.call, name)
        return Location(name, True, why, prober=prober)
    trace, probe = found
    # A hang is repeated once: each try costs the whole timeout.
    repeats = 1 if symptom.stage is Stage.TIMEOUT else REPEATS
    failed = sum(bool(prober.failing(probe.piece)) for _ in range(repeats))
    note = ""
    if flaky or failed < repeats:
        note = (
            f"The failure is flaky: the call failed on try {len(stages)}, and this slice in "
            f"{failed} of {repeats} more runs. Treat the op as a lead, not as proof."
        )
    return Location(name, True, "", trace, probe, prober, note)


def _why_no_slice(call: Call, backend: str) -> str:
    outcome = call.outcomes[backend]
    if outcome.route == "dynamic":
        error = f" The error: {outcome.failure.summary}" if outcome.failure else ""
        return f"Slices have fixed shapes, and none fails: it takes the open dimensions.{error}"
    if not (call.in_step(backend) and call.same_args(backend)):
        return "Its variables or arguments already differed, so look at the calls before this one."
    return (
        "It fails as a whole, but no slice of it does. The fault may be flaky, or lie in how "
        "arguments, variables or results are passed."
    )


class _Search:
    def __init__(self, prober: Prober, trace: Trace, flaky: bool) -> None:
        self._prober, self._trace, self._flaky = prober, trace, flaky
        self._steps = [step for step in trace.steps if step.cuttable]
        self._known: dict[tuple[Step, ...], Probe | None] = {}

    def _probe(self, piece: slicing.Slice) -> Probe | None:
        tries = (
            self._prober.failing(piece) for _ in range(MAX_RETRIES_WHEN_FLAKY if self._flaky else 1)
        )
        return next(filter(None, tries), None) if piece.outputs else None

    def _try(self, steps: Sequence[Step]) -> Probe | None:
        whole = tuple(slicing.closure(steps))
        if whole not in self._known:
            piece = slicing.cut(self._trace, whole, slicing.ends(self._trace, whole))
            self._known[whole] = self._probe(piece)
        return self._known[whole]

    def _fails(self, steps: Sequence[Step]) -> bool:
        return self._try(steps) is not None

    def find(self) -> tuple[Trace, Probe] | None:
        steps = self._from_first_wrong_value() or self._from_cuts()
        if not steps:
            return None
        steps = next(([step] for step in steps if len(steps) > 1 and self._fails([step])), steps)
        probe = self._try(steps)
        assert probe
        for step in probe.piece.steps:
            if step.op.kind in CONTROL_FLOW and (inside := self._inside(step)):
                return inside
        return self._trace, probe

    def _from_first_wrong_value(self) -> list[Step] | None:
        """One program that returns every intermediate usually shows where things first go wrong."""
        if self._prober.symptom.stage is not Stage.MISMATCH:
            return None
        values = slicing.intermediates(self._trace, self._steps)
        probe = self._probe(slicing.cut(self._trace, self._steps, values))
        if not (probe and probe.verdict):
            return None
        wrong = {finding.path for finding in probe.verdict.findings if not finding.agrees}
        first = next((value.producer for value in values if value.name in wrong), None)
        return self._around(first) if first else None

    def _from_cuts(self) -> list[Step] | None:
        """Returning everything can hide a fault of fusion, and says nothing about a crash."""
        if not self._fails(self._steps):
            return None
        index = search.last_of_failing_prefix(self._steps, self._fails)
        last, earlier = self._steps[index], self._steps[:index]
        return self._around(last) or search.shrink([last], earlier[::-1], self._fails)

    def _around(self, last: Step) -> list[Step] | None:
        """A smallest failing slice that ends at this step."""
        if self._fails([last]):
            return [last]
        feeding = _ancestors(last)
        for near in (feeding[:4], feeding):
            if near and self._fails([last, *near]):
                return search.shrink([last], near, self._fails)
        return None

    def _inside(self, step: Step) -> tuple[Trace, Probe] | None:
        for trace in itertools.islice(traces_inside(self._trace, step), 2 * MAX_TURNS):
            inner = _Search(self._prober, trace, self._flaky)
            if inner._fails(inner._steps) and (found := inner.find()):
                return found
        return None


def _ancestors(step: Step) -> list[Step]:
    """The steps that feed this one, nearest first."""
    found: dict[Step, None] = {}
    queue = deque([step])
    while queue:
        for value in queue.popleft().inputs:
            if (producer := value.producer) and producer.cuttable and producer not in found:
                found[producer] = None
                queue.append(producer)
    return list(found)
