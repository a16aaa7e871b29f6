"""What an audit has found, and what it can tell about an op from the trace and the values alone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from lockstep.arrays import Array, dtype_name, is_inexact, same_bits, widen
from lockstep.compare.precision import precision
from lockstep.ir import rules, slicing
from lockstep.ir.ops import Trait
from lockstep.ir.rules import Kind
from lockstep.ir.trace import Step, Trace, Value
from lockstep.judge import choices, limits, quirks
from lockstep.judge.case import Audited
from lockstep.judge.op_checks import OpCase, OpReport, typical_size


@dataclass
class Audit:
    trace: Trace
    own: Mapping[Value, Array]
    """The backend's own intermediates."""
    reports: dict[Step, list[OpReport]] = field(default_factory=dict)
    joined: Mapping[Step, Sequence[Step]] = field(default_factory=dict)
    """For an op that is judged together with some before it, those ops."""
    is_in_parts: bool = False
    """Whether its values come from several programs, each fed by those before it."""

    @property
    def every_report(self) -> list[OpReport]:
        return [report for own in self.reports.values() for report in own]

    def array(self, value: Value) -> Array:
        return self.own.get(value, value.array)

    def leading_to(self, path: str) -> Audited:
        found, pending = set[Step](), [result := self.trace.named[path]]
        while pending:
            if (step := pending.pop().producer) and step not in found:
                found.add(step)
                pending += step.inputs
        reports = [(s, report) for s, own in self.reports.items() if s in found for report in own]

        def last_use_of_zero_signs() -> int:
            uses = (n for n, (step, _) in enumerate(reports) if self._may_use_zero_signs(step))
            return max(uses, default=-1)

        def operand_size() -> float:
            inputs = {v for step in found for v in step.inputs if v.origin == "computed"}
            floats = (v.array for v in inputs if not v.opaque and is_inexact(v.array.dtype))
            return max(map(typical_size, floats), default=0.0)

        named = [(str(step), report) for step, report in reports]
        return Audited(self.array(result), named, last_use_of_zero_signs, operand_size)

    def _may_use_zero_signs(self, step: Step) -> bool:
        if step.op.is_control_flow or step.op.rule.uses_zero_sign:
            return True
        arrays = (self.array(value) for value in (*step.inputs, *step.results) if not value.opaque)
        return any(
            a.dtype.kind == "c" or (is_inexact(a.dtype) and np.isinf(a).any()) for a in arrays
        )


def fused_pairs(trace: Trace) -> dict[Step, list[Step]]:
    """For an op that a compiler may fuse with those before it, those ops.

    They are a 16-bit sum that only a transpose takes, and products that only an addition takes.
    """
    uses = Counter([*trace.results, *(value for step in trace.steps for value in step.inputs)])
    pairs: dict[Step, list[Step]] = {}
    for step in trace.steps:
        for value in step.inputs:
            if value.producer and uses[value] == 1 and not (value.opaque or step.op.input_grids):
                first, second, dtype = (
                    value.producer.op.rule,
                    step.op.rule,
                    value.array.dtype,
                )
                is_narrow_sum = first.is_sum and second is rules.TRANSPOSE and dtype.itemsize == 2
                if is_inexact(dtype) and (is_narrow_sum or (first.fusable and second.adds)):
                    pairs.setdefault(step, []).append(value.producer)
    return pairs


def last_steps_before(values: Sequence[Value]) -> list[Step]:
    """Those that a compiler may fuse with an op that takes these values."""
    steps, pending = list[Step](), list(values)
    while pending and len(steps) < limits.MAX_CHAIN:
        step = pending.pop(0).producer
        if step and step not in steps and not step.variables:
            is_plain = not step.op.is_control_flow and not any(v.opaque for v in step.inputs)
            if is_plain and step.op.rule.kind not in (Kind.RANDOM, Kind.OPAQUE):
                steps.append(step)
                pending += step.inputs
    return steps


def only_rearranges(step: Step) -> bool:
    is_plain = step.op.rule in (rules.RESHAPE, rules.TRANSPOSE) and len(step.inputs) == 1
    return Trait.BROADCASTS in step.op.traits or (is_plain and not step.inputs[0].opaque)


def widens(step: Step) -> bool:
    """As a product of bfloat16 matrices with a float32 result does."""
    return bool(step.op.input_types[0].itemsize < step.op.output_types[0].itemsize)


def is_another_right_order(step: Step, cases: Sequence[OpCase], actual: Sequence[Array]) -> bool:
    """For a sort: it has the right items, and a stable sort would leave them where they are."""
    held, right = step.op.attrs["held"], [case.evidence.expected for case in cases]
    if all(map(same_bits, right, actual)) or len(step.inputs) + len(held) > len(actual):
        return False
    given = [index for index in range(len(actual)) if index not in held]
    again = step.op.run([actual[index] for index in given])
    is_sorted = all(same_bits(again[index], actual[index]) for index in given)
    return is_sorted and choices.holds_same_items(right, actual, step.op.attrs["sort_axis"])


def has_folded_constants(step: Step, audit: Audit) -> bool:
    """Whether a result is that of a chain of additions whose constants were added up first."""
    result = step.results[0]
    if not quirks.FOLDED_CONSTANTS.covers(step.op.rule, dtype_name(result.array.dtype)):
        return False
    pending, terms = [(1, result)], list[tuple[Value, Array]]()
    while pending and len(terms) < limits.MAX_CHAIN:
        sign, value = pending.pop()
        if (adder := value.producer) and (adds := adder.op.rule.adds):
            pending += [(sign, adder.inputs[0]), (sign * adds, adder.inputs[1])]
        else:
            terms.append((value, sign * widen(audit.array(value))))
    constants = [array for value, array in terms if value.origin in ("literal", "weight")]
    if pending or len(constants) < 2:
        return False
    total, size = sum(array for _, array in terms), sum(map(np.abs, constants))
    allowed = precision(result.array.dtype).eps / 2 * (len(terms) - 2) * (size + np.abs(total))
    return bool((np.abs(widen(audit.own[result]) - total) <= allowed).all())


def judged_results(trace: Trace, step: Step) -> list[Value]:
    """The parts of a decomposition or a sort can be checked only together, so unused ones count."""
    live, rule = slicing.intermediates(trace, [step]), step.op.rule
    if rule not in rules.DECOMPOSITIONS | rules.UNSTABLE_SORTS or not live:
        return live
    has_vectors = step.op.attrs.get("compute_uv", step.op.attrs.get("compute_v", True))
    return step.results if has_vectors else step.results[:1]
