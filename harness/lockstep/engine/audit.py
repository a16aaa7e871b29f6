"""Runs the programs of an audit, and has each op judged on the backend's own inputs to it.

Errors then cannot pile up, cancel or hide, so this settles deep and chaotic programs, and tells a
tie or a less precise kernel from a fault. The values come from a second program that returns every
intermediate. That one is fused differently, so an audit adds to a verdict and never replaces it.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lockstep import console
from lockstep.arrays import Array, dtype_name, dtype_named, is_inexact, same_bits, widen
from lockstep.compare.precision import precision
from lockstep.compare.values import check_type
from lockstep.compare.verdict import Answer
from lockstep.engine import source_worker
from lockstep.engine.evaluation import Budget, Evaluation, plain_runner
from lockstep.engine.intermediates import Pieces
from lockstep.engine.runners import Runners
from lockstep.engine.sum_probe import SumProbe
from lockstep.ir import rules, slicing
from lockstep.ir.interpreter import OutOfSteps
from lockstep.ir.ops import ProgramError, Role, Tensor, Trait
from lockstep.ir.rules import Kind, Use
from lockstep.ir.trace import (
    Inside,
    Step,
    TooLarge,
    Trace,
    Value,
    trace_call,
)
from lockstep.judge import audits, limits, quirks
from lockstep.judge.audits import Audit
from lockstep.judge.evidence import STATE_A_TOLERANCE, CannotAudit, CannotJudge, Cause, Evidence
from lockstep.judge.op_checks import OpCase, OpReport
from lockstep.judge.outputs import without_referee
from lockstep.judge.quirks import Quirk
from lockstep.judge.simulation import Rounded
from lockstep.record.call import Call
from lockstep.store import release

_NOT_OP_BY_OP = "the reference cannot run it op by op"

_WORK_OF_AN_OP = 50_000
"""For estimates of time: any op takes as long as this many of its values do."""


class Auditor:
    def __init__(
        self, runners: Runners, backend: str, budget: Budget, own: tuple[Quirk, ...], thorough: bool
    ) -> None:
        """A `thorough` audit also looks inside a loop or a branch whose results are right."""
        self._runners, self._backend, self._budget = runners, backend, budget
        self._quirks, self._thorough = own, thorough
        self._pieces = Pieces(runners, backend, budget)
        self._exact_sums: dict[str, bool] = {}

    def audit(
        self,
        call: Call,
        results: Mapping[str, Array],
        joins: bool = False,
        as_a_whole: bool = False,
    ) -> Audit:
        """`results` are the backend's for the plain program, which are all that one op needs.

        With `joins`, the `audits.fused_pairs` stay fused. A large call is run in parts, unless
        that or `as_a_whole` is set.
        """
        if self._runners.backends[self._backend].is_shipped_file:
            raise CannotAudit(
                "a shipped file runs no other program",
                "Check the model itself on the same backend, or state a tolerance, such as "
                "--rtol=1e-3.",
            )
        if call.program.writes_a_table:
            raise CannotAudit("running the call again would change its lookup table")
        self._budget.left(f"auditing {self._backend} op by op")
        trace = self._trace(call)
        known = {value: results[path] for path, value in trace.named.items() if path in results}
        if not (joined := audits.fused_pairs(trace) if joins else {}) and joins:
            raise CannotAudit("it has no ops to leave fused")
        if len(trace.steps) >= limits.LARGE_GRAPH and not (joins or as_a_whole):
            self._pieces.share_programs(call)
        audit = self._audit(trace, known if len(trace.steps) == 1 else {}, joined)
        return dataclasses.replace(audit, is_in_parts=self._pieces.ran_in_parts)

    def _trace(self, call: Call) -> Trace:
        try:
            return trace_call(call.program, call.values(self._backend), limits.MAX_AUDIT_BYTES)
        except TooLarge:
            raise CannotAudit(
                f"its intermediates take more than {limits.MAX_AUDIT_BYTES >> 30} GiB",
                "Use smaller inputs, or state a tolerance.",
            ) from None
        except (OutOfSteps, ProgramError):
            raise CannotAudit(_NOT_OP_BY_OP) from None

    def _audit(
        self, trace: Trace, known: Mapping[Value, Array], joined: Mapping[Step, Sequence[Step]]
    ) -> Audit:
        steps = [step for step in trace.steps if step.cuttable]
        hidden = {step for before in joined.values() for step in before}
        values = [
            v for step in steps if step not in hidden for v in audits.judged_results(trace, step)
        ]
        # The call's own results come first, where the plain program has them.
        values = list(dict.fromkeys([*filter(set(values).__contains__, trace.results), *values]))
        # A result that no op makes, such as an argument that is handed back, is the reference's.
        own = {value: known[value] for value in values if value in known}
        if any(value not in own for value in values):
            own = self._pieces.intermediates(trace, steps, values)
        audit, rounded = Audit(trace, own, joined=joined), set[Value]()
        for step in steps:
            rule = step.op.rule
            if not (step.op.decides and rule.decision is not rules.Decision.RANKING):
                if rule.kind is not Kind.MOVEMENT or not rounded.isdisjoint(step.inputs):
                    rounded.update(step.results)
        judged = [
            step for step in steps if step not in hidden and audits.judged_results(trace, step)
        ]
        audit.reports.update(self._judge_steps(audit, judged, rounded))
        return audit

    def _judge_steps(
        self, audit: Audit, steps: Sequence[Step], rounded: set[Value]
    ) -> dict[Step, list[OpReport]]:
        """In a large call two ops are judged at once, each with a worker of its own."""
        trace, found, pending = audit.trace, dict[Step, list[OpReport]](), iter(steps)
        work = {
            s: _WORK_OF_AN_OP + sum(v.array.size for v in s.results if not v.opaque) for s in steps
        }
        stop, doing = threading.Event(), f"the referee is judging {self._backend}'s ops"

        def judge(count: Callable[[float], None]) -> None:
            for step in itertools.takewhile(lambda _: not stop.is_set(), pending):
                results = audits.judged_results(trace, step)
                found[step] = self._judge_step(audit, step, results, rounded)
                release()
                count(work[step])

        with console.counting(doing, sum(work.values()) * (not trace.where)) as count:
            helpers = []
            if self._pieces.is_large and not trace.where:
                helpers.append(source_worker.on_second_worker(functools.partial(judge, count)))
            try:
                judge(count)
                for helper in helpers:
                    helper.result()
            finally:
                stop.set()
        return {step: found[step] for step in steps}

    def _judge_step(
        self, audit: Audit, step: Step, results: Sequence[Value], rounded: set[Value]
    ) -> list[OpReport]:
        """An op that cannot be judged is unknown. The audit goes on, as another may be at fault."""
        try:
            self._budget.left()
            reports = self._judge_results(audit, step, results, rounded)
            is_clean = not any(report.fault for report in reports)
            if self._thorough and step.op.is_control_flow and is_clean:
                reports += self._look_inside(audit.trace, step)
            return reports
        except CannotJudge as error:
            return [OpReport(unknown=f"at {step}, {error}. {error.remedy}")]
        except (OutOfSteps, ProgramError):
            return [OpReport(unknown=f"at {step}, {_NOT_OP_BY_OP}. {STATE_A_TOLERANCE}")]

    def _look_inside(self, trace: Trace, step: Step) -> list[OpReport]:
        """At the first turns. A decision there hides most faults from the loop's results."""
        found: list[OpReport] = []
        for turn in itertools.islice(Inside(trace, step), 2 * limits.FIRST_TURNS):
            found += [r for r in self._audit(turn, {}, {}).every_report if r.fault or r.unknown]
            if any(report.fault for report in found):
                break
        return found

    def _cases(
        self, piece: slicing.Slice, step: Step, name: str, rounded: Rounded, is_fused: bool
    ) -> list[OpCase]:
        """One for each of the slice's outputs."""
        rule, call = step.op.rule, Call.of(piece)
        evaluation = Evaluation(self._runners, call, self._backend, self._budget, rounded=rounded)
        sums = SumProbe(evaluation, rule, self._pieces.run, self._exact_sums)

        def case(path: str) -> OpCase:
            def use() -> Use:
                leaves = (piece.leaves.get(value) for value in step.inputs)
                floats = [widen(x) for x in leaves if x is not None and is_inexact(x.dtype)]
                attrs = {**step.op.attrs, **({"terms": sums.on_ones()} if rule.is_sum else {})}
                return Use(floats, evaluation.exact.results[path], attrs)

            facts = use, sums, self._quirks, plain_runner(self._runners), is_fused
            return OpCase(name, rule, Evidence(evaluation, path), *facts, self._pieces.is_large)

        return [*map(case, piece.program.outputs)]

    def _judge_results(
        self, audit: Audit, step: Step, results: Sequence[Value], rounded: set[Value]
    ) -> list[OpReport]:
        trace, own, last = audit.trace, audit.own, step
        before = audit.joined.get(last, ())
        step = next((one for one in before if one.op.rule.is_sum), last)
        rule, name = step.op.rule, f"{step} in {trace.where}" if trace.where else str(step)
        unit = slicing.closure([*before, last])
        leaves = [value for part in unit for value in part.inputs if value in own]
        has_same_inputs = all(same_bits(own[value], value.array) for value in leaves)
        if any(own[value].dtype != value.array.dtype for value in leaves):
            return []  # The op before it is at fault.
        # A tie can change how many values a mask picks, and so every shape after that.
        is_resized = any(own[value].shape != value.array.shape for value in leaves)
        may_resize = is_resized or (rule.kind is Kind.MOVEMENT and not has_same_inputs)
        for value in results if not may_resize else ():
            if wrong := check_type("", value.array, own[value]):
                return [OpReport(f"{name} {wrong.problem}")]
        if rule.kind is Kind.RANDOM:
            answers = (without_referee(value.array, own[value]) for value in results)
            is_same = not is_resized and all(answer is Answer.PASS for answer in answers)
            return [OpReport(drew="" if is_same else name)]
        if has_same_inputs and all(same_bits(own[value], value.array) for value in results):
            return [OpReport()]
        # The experiments on a sum replace all of its terms, even those that are literals.
        terms = [value for value in step.inputs if rule.is_sum and is_inexact(value.array.dtype)]
        piece = self._pieces.cut(trace, unit, results, own, terms)
        sources = [value for value in piece.leaves if value.origin != "literal" or value in terms]
        slots = {index: True for index, value in enumerate(sources) if value in rounded}
        # The body of StableHLO's reduce asks for 16-bit additions. A compiler may or may not obey.
        is_fused = step is not last or Trait.MAY_ADD_WIDER in step.op.traits
        cases, actual = self._cases(piece, step, name, slots, is_fused), [own[v] for v in results]
        if Trait.QUANTISES in step.op.traits:
            exact, leeway = step.op.leeway([*map(audit.array, step.inputs)])
            is_bound = Trait.HIDES_GRIDS not in step.op.traits
            return [cases[0].within_leeway(actual[0], exact, leeway, is_bound)]
        if any(part.op.is_control_flow for part in unit):
            return self._judge_loop(piece, unit, trace, cases, actual)
        if slots and step.op.decides and not same_bits(cases[-1].evidence.expected, actual[-1]):
            where = {index: self._did_round(audit, sources[index]) for index in slots}
            cases = self._cases(piece, step, name, where, is_fused)
        if rule in rules.DECOMPOSITIONS:
            return [cases[0].decomposition(actual)]
        if rule in rules.UNSTABLE_SORTS and audits.is_another_right_order(step, cases, actual):
            return [OpReport(choice=f"{name} may put equal keys in any order")]
        reports = [case.judge(value) for case, value in zip(cases, actual, strict=True)]
        if rule.is_sum and slots and not reports[0].fault and audits.widens(step):
            # Its inputs' rounding is allowed for above, and is far more than its own.
            alone = self._cases(piece, step, name, {}, is_fused)[0]
            if (strict := alone.judge(alone.sums.alone())).fault or strict.unknown:
                return [strict]
        if slots and not before and any(report.fault for report in reports):
            reports = self._with_inputs_recomputed(audit, step, piece, cases) or reports
        quirk = quirks.FOLDED_CONSTANTS
        if (
            reports[0].fault
            and quirk in self._quirks
            and not before
            and audits.has_folded_constants(step, audit)
        ):
            eps = precision(actual[0].dtype).eps
            return [OpReport(imprecise=(eps, f"{name} {quirk.habit}"), sharpness=eps)]
        if step.op.decides and (rule.step or not is_inexact(actual[-1].dtype)):
            if rule.decision is not rules.Decision.REMAINDER and not is_resized:
                changed = int(np.sum(actual[-1] != results[-1].array))
                reports[-1] = dataclasses.replace(reports[-1], ties=changed)
        return reports

    def _with_inputs_recomputed(
        self, audit: Audit, step: Step, piece: slicing.Slice, cases: Sequence[OpCase]
    ) -> list[OpReport] | None:
        """A pass, if the op is right alone, and right as the end of the last few ops before it."""
        quirk, rule = quirks.RECOMPUTED_INPUTS, step.op.rule
        types = {dtype_name(value.array.dtype) for value in step.inputs if not value.opaque}
        if quirk not in self._quirks or rule.is_sum or types.isdisjoint(quirk.types):
            return None
        chain = self._pieces.cut(
            audit.trace, [*audits.last_steps_before(step.inputs), step], piece.outputs, audit.own
        )
        together = self._cases(chain, step, cases[0].name, {}, False)
        reports = [c.judge(audit.own[v]) for c, v in zip(together, piece.outputs, strict=True)]
        alone = map(OpCase.judge, cases, self._pieces.run(Call.of(piece)))
        if any(r.fault or r.unknown or r.sharpness > limits.BLUNT for r in (*reports, *alone)):
            return None
        note = precision(dtype_named(min(types & {*quirk.types}))).eps, f"{step} {quirk.habit}"
        return [dataclasses.replace(report, imprecise=note) for report in reports]

    def _did_round(self, audit: Audit, value: Value) -> Array | bool:
        """Where the last few ops before a value rounded it. Elsewhere it can make no tie."""
        steps = audits.last_steps_before([value])
        if not steps or value not in audit.own:
            return True
        call = Call.of(self._pieces.cut(audit.trace, steps, [value], audit.own))
        run = Evaluation(self._runners, call, self._backend, self._budget, rounded={}).exact
        exact, own = run.results[call.program.outputs[0]], audit.own[value]
        return exact.shape != own.shape or np.asarray(exact != widen(own))

    def _judge_loop(
        self,
        piece: slicing.Slice,
        unit: Sequence[Step],
        trace: Trace,
        cases: Sequence[OpCase],
        actual: Sequence[Array],
    ) -> list[OpReport]:
        """For a loop or a branch. If it is not plainly right as a whole, it is judged inside."""
        draws = next(filter(None, (case.evidence.random_op for case in cases)), "")
        if not any(c.evidence.causes.keys() & {Cause.FRESH_DRAW, Cause.QUANTISED} for c in cases):
            reports = [case.judge(value) for case, value in zip(cases, actual, strict=True)]
            if not any(
                r.fault or r.unknown or r.imprecise or r.sharpness > limits.BLUNT for r in reports
            ):
                if not any(c.is_hidden_by_allowance(v) for c, v in zip(cases, actual, strict=True)):
                    return reports
        if not draws:
            return self._follow(Call.of(piece), cases, actual)
        loops = (step for step in unit if step.op.is_control_flow)
        inside = [report for step in loops for report in self._look_inside(trace, step)]
        return [*inside, OpReport(drew=draws)]

    def _run_fused(
        self, audit: Audit, loop: Step, returned: Sequence[Value]
    ) -> tuple[Mapping[Value, Array], list[OpReport]]:
        """Runs an audited turn again with no intermediate returned, so fused as in the real loop.

        The next turn starts from these values. So even a chaotic loop can end on the same bits.
        """
        values = [value for value in dict.fromkeys(returned) if value in audit.own]
        if not any(is_inexact(value.array.dtype) for value in values):
            return audit.own, []
        piece = self._pieces.cut(audit.trace, [s for s in audit.trace.steps if s.cuttable], values)
        plain = dict(zip(values, self._pieces.run(Call.of(piece)), strict=True))
        is_imprecise = any(report.imprecise for report in audit.every_report)
        cases = zip(self._cases(piece, loop, audit.trace.where, {}, False), values, strict=True)
        reports = [c.against_turns(plain[v], audit.own[v], is_imprecise) for c, v in cases]
        return {**audit.own, **plain}, reports

    def _follow(
        self, call: Call, cases: Sequence[OpCase], actual: Sequence[Array]
    ) -> list[OpReport]:
        """Audits a loop or a branch from inside, turn by turn on the backend's own values."""
        trace = self._trace(call)
        reports: list[OpReport] = []
        final: dict[Value, Tensor] = {}
        for step in trace.steps:
            if not step.op.is_control_flow:
                tensors = step.op.execute([final.get(value, value.tensor) for value in step.inputs])
            else:
                inside = Inside(trace, step)
                for count, turn in enumerate(inside):
                    if count > 2 * limits.MAX_TURNS:
                        raise CannotAudit(f"the loop has more than {limits.MAX_TURNS:,} turns")
                    reports += (audit := self._audit(turn, {}, {})).every_report
                    if any(report.fault for report in audit.every_report):
                        return reports
                    inside.own, fused = self._run_fused(audit, step, inside.returned)
                    reports += fused
                tensors = inside.current
                if step.op.role is Role.LOOP:
                    final.update(
                        {value: tensors[i] for i, value in step.variables.items() if value}
                    )
            final.update({value: tensors[index] for index, value in step.outputs.items()})
        is_imprecise = any(report.imprecise for report in reports)
        for case, result in zip(cases, actual, strict=True):
            value = trace.named[case.evidence.path]
            followed = final.get(value, value.tensor).array
            reports.append(case.against_turns(result, followed, is_imprecise))
        return reports
