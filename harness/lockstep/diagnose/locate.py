"""Finds the smallest slice of a call that fails when it is fed the reference's own values.

That definition is what keeps the blame right. An op that only passes on an earlier error gets
right inputs in its slice, and so gives right outputs. Rounding is never a failure, because each
slice is judged by the referee.
"""

import copy
import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from lockstep.backends.registry import RECORDED
from lockstep.diagnose import layers
from lockstep.diagnose.layers import LayerReport
from lockstep.diagnose.probes import Probe, Prober, Progress
from lockstep.engine.judged import Judged
from lockstep.engine.referee import EXPORT, Referee
from lockstep.engine.runners import Run
from lockstep.errors import UnavailableError
from lockstep.ir import slicing
from lockstep.ir.interpreter import OutOfSteps
from lockstep.ir.ops import Site
from lockstep.ir.trace import Inside, Step, Trace, trace_call
from lockstep.judge import limits
from lockstep.judge.evidence import CannotJudge
from lockstep.outcome import Stage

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
    unavailable: bool = False
    undecided: bool = False
    """The call could not be judged, so it is not known whether it fails. `why_not` says why."""
    named_op: tuple[str, str, Site | None] | None = None
    """Where no slice fails: the type, name and source line of the op that the error names."""
    layers: LayerReport | None = None
    """For a file that is compared layer by layer, as it cannot be cut into slices."""


def locate(failed: Run, backend: str, progress: Progress = lambda _: None) -> Location:
    """Runs the call of this comparison again on one backend, and narrows its failure down."""
    runners, call, reference = failed.runners, failed.call, failed.reference
    progress(f"running {call.title} again on {backend}")
    for tries in range(1, REPEATS + 1):  # noqa: B007
        run = runners.run(call, [reference, backend])
        again = Judged.of(run, rules=failed.rules, quality=failed.quality)
        if failure := again.failures.get(reference):
            op = failure.op and call.program.describe_op(failure.op)
            where = f" The op is {op}." if op else ""
            why = f"The reference itself fails: {failure.summary.rstrip('.')}.{where}"
            return Location(backend, True, why)
        if again.signature(backend):
            break
        if why := again.undecided.get(backend, ""):
            return Location(backend, False, f"Cannot tell whether it fails: {why}", undecided=True)
    else:
        why = f"The failure no longer reproduces: {REPEATS} runs agree with {reference}."
        if (outcome := again.outcomes[backend]).stands_in:
            why = (
                f"The converted file cannot be run again, as {outcome.notes[-1]}. That copy agrees "
                f"with {reference}. Run lockstep check again to see whether the file still fails."
            )
            return Location(backend, False, why, undecided=True)
        return Location(backend, False, why)
    failure = again.failures.get(backend)
    if failure and failure.stage is Stage.UNAVAILABLE:
        return Location(backend, False, f"It is unavailable: {failure.summary}", unavailable=True)
    if not failure and again.rules and not (refereed := replace(again, rules=())).stage(backend):
        why = "No op is at fault. The difference is rounding, which the test's tolerance forbids."
        if unknown := refereed.undecided.get(backend):
            why = f"It fails the test's tolerance. Cannot tell whether that is rounding: {unknown}"
        return Location(backend, True, why)
    rulings = (own.ruling for own in again.verdicts[backend].findings) if not failure else ()
    if ruling := next((own for own in rulings if own and own.check == EXPORT), None):
        return Location(backend, True, ruling.reason)
    if runners.backends[backend].factory == RECORDED:
        why = "The outputs were recorded on a device, where Lockstep cannot run single ops."
        return Location(backend, True, why)
    if (scheme := again.outcomes[backend].scheme) or runners.backends[backend].is_shipped_file:
        if failure:
            return Location(backend, True, f"The file fails at {failure.stage}: {failure.summary}")
        progress(f"comparing the layers of {backend}")
        findings = again.verdicts[backend].findings
        bars = [
            -20 * math.log10(f.sharpness or 1) for f in findings if f.by_quality and not f.agrees
        ]
        report = layers.analyse([again], backend, True, max(bars, default=0) if scheme else None)
        return Location(backend, True, report.why_not, layers=None if report.why_not else report)
    try:
        return search(
            again, backend, progress, tries, functools.partial(_blamed_by_audit, again, backend)
        )
    except UnavailableError as error:
        return Location(backend, False, str(error), unavailable=True)


def _blamed_by_audit(again: Judged, backend: str, trace: Trace) -> list[list[Step]]:
    """In a large call, an audit finds the first wrong op far sooner than a search does."""
    if len(trace.steps) < limits.LARGE_GRAPH or again.stage(backend) is not Stage.MISMATCH:
        return []
    rulings = [own.ruling for own in again.verdicts[backend].findings if own.ruling]
    blamed = {op for ruling in rulings for op in ruling.at_fault}
    if not any(ruling.check == "audit" for ruling in rulings) or again.audits:
        (referee := Referee(again)).budget.begin(f"looking for the op at fault on {backend}")
        try:
            reports = referee.audit(backend).reports.items()
            blamed = {str(step) for step, own in reports if any(report.fault for report in own)}
        except CannotJudge:
            return []
        finally:
            referee.budget.end()
    return [[step] for step in trace.steps if str(step) in blamed][:1]


def search(
    again: Judged,
    backend: str,
    progress: Progress = lambda _: None,
    tries: int = 1,
    suspects: Callable[[Trace], Iterable[Sequence[Step]]] = lambda _: (),
) -> Location:
    """Narrows down a failure that has just been seen, on try number `tries`.

    The backend may be the reference, if the source is known to run the call op by op. `suspects`
    gives groups of steps to try first. The search then keeps to the first group that fails.
    """
    call, signature, failure = again.call, again.signature(backend), again.failures.get(backend)
    assert signature
    prober = Prober(again.runners, signature, progress)
    try:
        trace = trace_call(call.program, call.values(again.reference))
        whole = _Search(prober, trace, tries > 1)
        found = next(filter(None, map(whole.find_among, suspects(trace))), None) or whole.find()
    except OutOfSteps:
        return Location(backend, True, "The call runs too many ops to trace.")
    if not found and prober.undecided:
        why = f"No slice is known to fail, and some could not be judged: {prober.undecided}"
        return Location(backend, True, why, prober=prober)
    if not found:
        name = (failure and failure.op) or ""
        known = call.program.find_op(name) if name else None
        named = known and (known[0], name, next(iter(known[1]), None))
        return Location(backend, True, _why_no_slice(again, backend), prober=prober, named_op=named)
    trace, probe = found
    # A hang is repeated once: each try costs the whole timeout.
    repeats = 1 if signature.stage is Stage.TIMEOUT else REPEATS
    repeated = sum(bool(prober.failing(probe.piece)) for _ in range(repeats))
    note = ""
    if tries > 1 or repeated < repeats:
        note = (
            f"The failure is flaky: the call failed on try {tries}, and this slice in "
            f"{repeated} of {repeats} more runs. Treat the op as a lead, not as proof."
        )
    elif prober.undecided and probe.piece.steps[1:]:
        note = f"Some slices could not be judged, so fewer ops may fail too: {prober.undecided}"
    return Location(backend, True, "", trace, probe, prober, note)


def _why_no_slice(comparison: Judged, backend: str) -> str:
    call, reference, outcome = comparison.call, comparison.reference, comparison.outcomes[backend]
    error = ""
    if failure := outcome.failure:
        op = failure.op and call.program.describe_op(failure.op)
        error = f" The error names {op}: " if op else " The error: "
        error += failure.summary
    if outcome.route == "dynamic":
        return f"Slices have fixed shapes, and none fails: it takes the open dimensions.{error}"
    if call.program.source and comparison.runners.converts_files(backend):
        return (
            "The file that is converted from the model on disk fails, and no slice of its ops "
            f"does. Look at how the converter treats its variables or its open dimensions.{error}"
        )
    if failure and failure.stage in (Stage.IMPORT, Stage.COMPILE):
        return f"The function is refused as a whole, and no slice of it is.{error}"
    if not (call.in_step(backend, reference) and call.same_args(backend, reference)):
        return "Its variables or arguments already differed, so look at the calls before this one."
    return (
        "It fails as a whole, but no slice of it does. The fault may be flaky, or lie in how "
        f"arguments, variables or results are passed.{error}"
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

    def find_among(self, steps: Sequence[Step]) -> tuple[Trace, Probe] | None:
        part = copy.copy(self)
        part._steps = slicing.closure(step for step in steps if step.cuttable)
        is_smaller = 0 < len(part._steps) < len(self._steps)
        return part.find() if is_smaller and self._fails(part._steps) else None

    def find(self) -> tuple[Trace, Probe] | None:
        steps = self._from_first_wrong_value() or self._from_cuts()
        if not steps:
            return None
        probe = self._try(self._without_spares(steps))
        assert probe
        for step in probe.piece.steps:
            if step.op.is_control_flow and (inside := self._inside(step)):
                return inside
        return self._trace, probe

    def _without_spares(self, steps: list[Step]) -> list[Step]:
        """The search starts from the step whose value is wrong, but even that step may be spare:
        a fault that damages memory can spoil any value."""
        singles = ([step] for step in steps)
        others = ([other for other in steps if other is not step] for step in steps)
        fewer = (
            next(filter(self._fails, itertools.chain(singles, others)), None) if steps[1:] else None
        )
        return self._without_spares(fewer) if fewer else steps

    def _from_first_wrong_value(self) -> list[Step] | None:
        """One program that returns every intermediate usually shows where things first go wrong."""
        if self._prober.signature.stage is not Stage.MISMATCH:
            return None
        values = slicing.intermediates(self._trace, self._steps)
        probe = self._probe(slicing.cut(self._trace, self._steps, values))
        if not probe:
            return None
        findings = probe.comparison.verdicts[probe.signature.backend].findings
        wrong = {finding.path for finding in findings if finding.fails}
        first = next((value.producer for value in values if value.name in wrong), None)
        return self._around(first) if first else None

    def _from_cuts(self) -> list[Step] | None:
        """Returning everything can hide a fault of fusion, and says nothing about a crash."""
        if not self._fails(self._steps):
            return None
        index = last_of_failing_prefix(self._steps, self._fails)
        last, earlier = self._steps[index], self._steps[:index]
        return self._around(last) or shrink([last], earlier[::-1], self._fails)

    def _around(self, last: Step) -> list[Step] | None:
        """A smallest failing slice that ends at this step."""
        if self._fails([last]):
            return [last]
        feeding = ancestors(last)
        for near in (feeding[:4], feeding):
            if near and self._fails([last, *near]):
                return shrink([last], near, self._fails)
        return None

    def _inside(self, step: Step) -> tuple[Trace, Probe] | None:
        for trace in itertools.islice(Inside(self._trace, step), 2 * MAX_TURNS):
            inner = _Search(self._prober, trace, self._flaky)
            if inner._fails(inner._steps) and (found := inner.find()):
                return found
        return None


def ancestors(step: Step) -> list[Step]:
    """The steps that feed this one, nearest first."""
    found: dict[Step, None] = {}
    queue = deque([step])
    while queue:
        for value in queue.popleft().inputs:
            if (producer := value.producer) and producer.cuttable and producer not in found:
                found[producer] = None
                queue.append(producer)
    return list(found)


Item = TypeVar("Item")
Fails = Callable[[Sequence[Item]], bool]


def boundary(passing: int, failing: int, fails_at: Callable[[int], bool]) -> int:
    """A count that fails while the one below it passes.

    Failure need not be monotonic: bisection still ends at such a pair, if not at the first.
    """
    while failing - passing > 1:
        middle = (passing + failing) // 2
        passing, failing = (passing, middle) if fails_at(middle) else (middle, failing)
    return failing


def last_of_failing_prefix(items: Sequence[Item], fails: Fails[Item]) -> int:
    """The index of an item whose addition makes a prefix fail. All the items together must."""
    return boundary(0, len(items), lambda count: fails(items[:count])) - 1


def shrink(kept: Sequence[Item], others: Sequence[Item], fails: Fails[Item]) -> list[Item]:
    """Adds to `kept` as few of `others` as it takes to fail. All of them together must.

    Invariant: `kept` with the remaining `others` fails. Each pass finds the farthest item still
    needed by doubling and then bisecting, so k needed items cost about k * log(n) tests, and far
    fewer if the likeliest come first.
    """
    kept = list(kept)
    while others and not fails(kept):

        def fails_with(count: int, others: Sequence[Item] = others) -> bool:
            return fails([*kept, *others[:count]])

        low, high = 0, 1
        while high < len(others) and not fails_with(high):
            low, high = high, min(2 * high, len(others))
        count = boundary(low, high, fails_with)
        kept.append(others[count - 1])
        others = others[: count - 1]
    return kept
