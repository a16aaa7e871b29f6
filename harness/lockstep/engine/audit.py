"""Judges each op of a call on the backend's own inputs to it.

Errors then cannot pile up, cancel or hide, so this settles deep and chaotic programs, and tells a
tie or a less precise kernel from a fault. The values come from a second program that returns every
intermediate. That one is fused differently, so an audit adds to a verdict and never replaces it.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from lockstep.arrays import Array, is_inexact, same_bits, widen
from lockstep.compare import ties
from lockstep.compare.precision import precision
from lockstep.compare.values import (
    check_type,
)
from lockstep.engine.evaluation import (
    Budget,
    CannotDecide,
    Evaluation,
)
from lockstep.engine.op_judge import OpJudge, OpReport
from lockstep.engine.sum_probe import CannotAudit, SumProbe, refuse_shipped_file
from lockstep.model import error_model, float64, slicing
from lockstep.model.graph import Graph
from lockstep.model.interpreter import OutOfSteps
from lockstep.model.op_recording import CONTROL_FLOW, Inside, Step, Trace, Value, trace_call
from lockstep.model.ops import Tensor
from lockstep.model.runtime import to_array, to_tensor
from lockstep.model.suspects import is_random
from lockstep.record.call import Call

if TYPE_CHECKING:
    from lockstep.engine.session import Session

MAX_BYTES = 4 << 30
"""A call whose intermediates are larger than this is not audited."""

MAX_TURNS, FIRST_TURNS = 2000, 2
MAX_TERMS = 16


@dataclass
class Audit:
    trace: Trace
    own: Mapping[Value, Array]
    """The backend's own intermediates."""
    reports: dict[Step, list[OpReport]] = field(default_factory=dict)
    joined: Mapping[Step, Step] = field(default_factory=dict)
    """For a transpose, the sum before it, if the two are judged as one op."""

    @property
    def faults(self) -> list[str]:
        return list(dict.fromkeys(r.fault for own in self.reports.values() for r in own if r.fault))

    def result(self, path: str) -> Array:
        """What the instrumented program gave for one of the call's results."""
        value = self.trace.named[path]
        return self.own.get(value, value.array)

    def leading_to(self, path: str) -> list[tuple[Step, OpReport]]:
        """The reports on the ops that a result depends on, in order."""
        found, pending = set(), [self.trace.named[path]]
        while pending:
            if (step := pending.pop().producer) and step not in found:
                found.add(step)
                pending += step.inputs
        return [(s, report) for s, own in self.reports.items() if s in found for report in own]

    def may_depend_on_zero_signs(self, step: Step) -> bool:
        """Whether the sign of a zero may have changed more than the sign of another zero."""
        if step.op.kind in CONTROL_FLOW or step.op.kind in ("Atan2", "Bitcast"):
            return True
        values = (value for value in (*step.inputs, *step.results) if not value.opaque)
        arrays = (self.own.get(value, value.array) for value in values)
        return any(
            a.dtype.kind == "c" or (is_inexact(a.dtype) and np.isinf(a).any()) for a in arrays
        )


def transposed_sums(trace: Trace) -> dict[Step, Step]:
    """For each transpose that alone takes the result of a 16-bit sum, that sum.

    XLA runs such a pair with another kernel than the sum alone, and that kernel adds in 16 bits.
    """
    uses = Counter([*trace.results, *(value for step in trace.steps for value in step.inputs)])
    taken = ((step, step.inputs[0]) for step in trace.steps if step.op.kind == "Transpose")
    return {
        step: value.producer
        for step, value in taken
        if value.producer and value.producer.op.kind in error_model.SUMS
        if uses[value] == 1 and is_inexact(value.array.dtype) and value.array.itemsize == 2
    }


class Auditor:
    def __init__(self, session: Session, backend: str, budget: Budget, thorough: bool) -> None:
        """A `thorough` audit also looks inside a loop or a branch whose results are right."""
        self._thorough = thorough
        self._session, self._backend, self._budget = session, backend, budget
        self._graphs: dict[str, Graph] = {}
        self._sums = SumProbe(session, backend, budget)

    def audit(self, call: Call, results: Mapping[str, Array], joins: bool = False) -> Audit:
        """`results` are the backend's for the plain program, which are all that one op needs.

        With `joins`, each of the `transposed_sums` stays fused with its transpose.
        """
        self._budget.left(f"auditing {self._backend} op by op")
        try:
            trace = trace_call(call.graph, call.values(self._backend))
            known = {value: results[path] for path, value in trace.named.items() if path in results}
            joined = transposed_sums(trace) if joins else {}
            return self._audit(trace, known if len(trace.steps) == 1 else {}, joined)
        except (OutOfSteps, tf.errors.OpError):
            raise CannotAudit("TensorFlow cannot run it op by op") from None

    def _audit(
        self, trace: Trace, known: Mapping[Value, Array], joined: Mapping[Step, Step]
    ) -> Audit:
        steps, hidden = [step for step in trace.steps if step.cuttable], {*joined.values()}
        values = [v for step in steps if step not in hidden for v in _judged_results(trace, step)]
        # The call's own results come first, where the plain program has them.
        values = list(
            dict.fromkeys([*(value for value in trace.results if value in values), *values])
        )
        if sum(value.array.nbytes for value in values) > MAX_BYTES:
            raise CannotAudit(f"its intermediates take more than {MAX_BYTES >> 30} GiB")
        # A result that no op makes, such as an argument that is handed back, has to be tf's.
        own = {value: known[value] for value in values if value in known}
        if any(value not in own for value in values):
            own = self._intermediates(trace, steps, values)
        audit, rounded = Audit(trace, own, joined=joined), set[Value]()
        for step in steps:
            self._budget.left()
            if step not in hidden and (results := _judged_results(trace, step)):
                audit.reports[step] = self._judge_step(audit, step, results, rounded)
                is_clean = not any(report.fault for report in audit.reports[step])
                if self._thorough and step.op.kind in CONTROL_FLOW and is_clean:
                    audit.reports[step] += self._faults_inside(trace, step)
            if step.op.kind not in error_model.EXACT or not rounded.isdisjoint(step.inputs):
                rounded.update(step.results if step.op.kind not in error_model.JUMPS else ())
        return audit

    def _faults_inside(self, trace: Trace, step: Step) -> list[OpReport]:
        """In the first turns. A decision there hides most faults from the loop's results."""
        with contextlib.suppress(CannotAudit):
            for turn in itertools.islice(Inside(trace, step), 2 * FIRST_TURNS):
                reports = itertools.chain.from_iterable(self._audit(turn, {}, {}).reports.values())
                if faults := [report for report in reports if report.fault]:
                    return faults
        return []

    def _intermediates(
        self, trace: Trace, steps: Sequence[Step], values: Sequence[Value]
    ) -> dict[Value, Array]:
        """StableHLO's broadcasts are ops of their own, which LiteRT can only fold into their users
        in float16. If it cannot return them, they are made here from the backend's values."""
        try:
            return dict(zip(values, self._run(self._cut(trace, steps, values)), strict=True))
        except CannotAudit:
            spreading = [step for step in steps if step.op.type == "stablehlo.broadcast_in_dim"]
            made = {value for step in spreading for value in step.results} - {*trace.results}
            if not (made and (rest := [value for value in values if value not in made])):
                raise
        own = dict(zip(rest, self._run(self._cut(trace, steps, rest)), strict=True))
        for step in (step for step in spreading if step.results[0] in made):
            given = own.get(step.inputs[0], step.inputs[0].array)
            if check_type("", step.inputs[0].array, given):
                given = step.inputs[0].array  # The op before it is at fault.
            own[step.results[0]] = to_array(step.op.execute([to_tensor(given)])[0])
        return own

    def _cut(
        self,
        trace: Trace,
        steps: Sequence[Step],
        outputs: Sequence[Value],
        own: Mapping[Value, Array] | None = None,
        as_weights: Sequence[Value] = (),
    ) -> slicing.Slice:
        piece = slicing.cut(trace, slicing.closure(steps), outputs, own, as_weights)
        return slicing.reuse(piece, self._graphs)

    def _run(self, piece: slicing.Slice) -> Sequence[Array]:
        refuse_shipped_file(self._session, self._backend)
        call = Call(piece.graph, piece.args, piece.state, piece.state)
        outcome = self._session.run_again(call, [self._backend]).outcomes[self._backend]
        if failure := outcome.failure:
            raise CannotAudit(
                f"the program that returns its intermediates fails at {failure.stage}: "
                f"{failure.summary}"
            )
        return outcome.outputs

    def _judge_step(
        self, audit: Audit, step: Step, results: Sequence[Value], rounded: set[Value]
    ) -> list[OpReport]:
        trace, own, last = audit.trace, audit.own, step
        step = audit.joined.get(last, last)
        name = f"{step} in {trace.where}" if trace.where else str(step)
        for value in results:
            if wrong := check_type("", value.array, own[value]):
                return [OpReport(f"{name} {wrong.problem}")]
        unit = slicing.closure([step, last])
        leaves = [value for part in unit for value in part.inputs if value in own]
        changed = (
            sum(int(np.sum(own[v] != v.array)) for v in results)
            if float64.is_decision(step.op)
            else 0
        )
        if is_random(step.op.type, stateless=True) or all(
            same_bits(own[v], v.array) for v in (*leaves, *results)
        ):
            return [OpReport()]
        if any(
            own[value].dtype != value.array.dtype or own[value].shape != value.array.shape
            for value in leaves
        ):
            return []  # The op before it is at fault.
        # The experiments on a sum replace all of its terms, even those that are literals.
        is_sum = step.op.kind in error_model.SUMS
        terms = [value for value in step.inputs if is_sum and is_inexact(value.array.dtype)]
        piece = self._cut(trace, unit, results, own, terms)
        call = Call(piece.graph, piece.args, piece.state, piece.state)
        sources = [value for value in piece.leaves if value.origin != "literal" or value in terms]
        slots = [index for index, value in enumerate(sources) if value in rounded]
        evaluation = Evaluation(self._session, call, self._backend, self._budget, rounded=slots)
        judge = OpJudge(self._sums, evaluation, piece, step, name)
        try:
            if step.op.kind in ties.DECOMPOSITIONS:
                return [judge.decomposition([own[value] for value in results])]
            reports = [judge.result(value.name, own[value]) for value in results]
        except CannotDecide as error:
            if error.gave_up:
                raise
            return [judge.by_default_tolerance(value.name, own[value]) for value in results]
        if is_sum and slots and not reports[0].fault and _widens(step):
            # Its inputs' rounding is allowed for above, and is far more than its own.
            alone = Evaluation(self._session, call, self._backend, self._budget, rounded=())
            judge, given = OpJudge(self._sums, alone, piece, step, name), self._run(piece)[0]
            if (strict := judge.result(results[0].name, given)).fault:
                return [strict]
        if reports[0].fault and _has_folded_constants(step, own):
            eps = precision(results[0].array.dtype).eps
            cause = f"{name} adds its constants together first"
            return [OpReport(imprecise=(eps, cause), sharpness=eps)]
        loops = [part for part in unit if part.op.kind in CONTROL_FLOW]
        if loops and any(r.fault or r.imprecise or r.sharpness > 0.05 for r in reports):
            return self._follow(call, judge, {value.name: own[value] for value in results})
        reports[0].ties = (
            changed if not is_inexact(results[-1].array.dtype) or step.op.kind in ties.DIRECT else 0
        )
        return reports

    def _run_fused(
        self, audit: Audit, loop: Step, returned: Sequence[Value]
    ) -> tuple[Mapping[Value, Array], list[OpReport]]:
        """Runs an audited turn again with no intermediate returned, so fused as in the real loop.

        The next turn starts from these values. So even a chaotic loop can end on the same bits.
        """
        values = [value for value in dict.fromkeys(returned) if value in audit.own]
        if not any(is_inexact(value.array.dtype) for value in values):
            return audit.own, []
        piece = self._cut(audit.trace, [s for s in audit.trace.steps if s.cuttable], values)
        plain = dict(zip(values, self._run(piece), strict=True))
        call = Call(piece.graph, piece.args, piece.state, piece.state)
        evaluation = Evaluation(self._session, call, self._backend, self._budget, rounded=())
        judge = OpJudge(self._sums, evaluation, piece, loop, audit.trace.where)
        reports = [judge.against_parts(v.name, plain[v], audit.own[v]) for v in values]
        return {**audit.own, **plain}, reports

    def _follow(self, call: Call, judge: OpJudge, results: Mapping[str, Array]) -> list[OpReport]:
        """Audits a loop or a branch from inside, turn by turn on the backend's own values."""
        trace = trace_call(call.graph, call.values(self._backend))
        reports: list[OpReport] = []
        final: dict[Value, Tensor] = {}
        for step in trace.steps:
            if step.op.kind not in CONTROL_FLOW:
                tensors = step.op.execute([final.get(value, value.tensor) for value in step.inputs])
            else:
                inside = Inside(trace, step)
                for count, turn in enumerate(inside):
                    if count > 2 * MAX_TURNS:
                        raise CannotAudit(f"a loop has more than {MAX_TURNS} turns")
                    audit = self._audit(turn, {}, {})
                    reports += itertools.chain.from_iterable(audit.reports.values())
                    if audit.faults:
                        return reports
                    inside.own, fused = self._run_fused(audit, step, inside.returned)
                    reports += fused
                tensors = inside.current
                if step.op.kind == "While":
                    final.update(
                        {value: tensors[i] for i, value in step.variables.items() if value}
                    )
            final.update({value: tensors[index] for index, value in step.outputs.items()})
        for path, actual in results.items():
            value = trace.named[path]
            reports.append(
                judge.against_parts(path, actual, to_array(final.get(value, value.tensor)))
            )
        return reports


def _widens(step: Step) -> bool:
    """As a product of bfloat16 matrices with a float32 result does."""
    return bool(step.op.input_types[0].size < step.op.output_types[0].size)


def _has_folded_constants(step: Step, own: Mapping[Value, Array]) -> bool:
    """Whether a result is that of a chain of additions whose constants were added up first.

    XLA and TensorFlow turn `(x + 1) - 3` into `x + (1 - 3)`, even if they also return `x + 1`.
    """
    if step.op.kind not in error_model.ADDITIONS or not is_inexact(step.results[0].array.dtype):
        return False
    actual, pending = own[step.results[0]], [(1, step.results[0])]
    terms: list[tuple[Value, Array]] = []
    while pending and len(terms) < MAX_TERMS:
        sign, value = pending.pop()
        if (adder := value.producer) and adder.op.kind in error_model.ADDITIONS:
            first, second = adder.inputs
            pending += [(sign, first), (-sign if adder.op.kind == "Sub" else sign, second)]
        else:
            terms.append((value, sign * widen(own.get(value, value.array))))
    constants = [array for value, array in terms if value.origin in ("literal", "weight")]
    if pending or len(constants) < 2:
        return False
    total, size = sum(array for _, array in terms), sum(map(np.abs, constants))
    allowed = precision(actual.dtype).eps / 2 * (len(terms) - 2) * (size + np.abs(total))
    return bool((np.abs(widen(actual) - total) <= allowed).all())


def _judged_results(trace: Trace, step: Step) -> list[Value]:
    """A decomposition's parts can be checked only together, so its unused ones count too."""
    live = slicing.intermediates(trace, [step])
    if step.op.kind not in ties.DECOMPOSITIONS or not live:
        return live
    has_vectors = step.op.attrs.get("compute_uv", step.op.attrs.get("compute_v", True))
    return step.results if has_vectors else step.results[:1]
