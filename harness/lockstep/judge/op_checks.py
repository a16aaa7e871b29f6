"""Judges one op of an audit: is it right, honest but less precise, at fault, or unknown?"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from lockstep.arrays import Array, dtype_name, is_inexact, same_bits, widen
from lockstep.compare.values import (
    agrees_tightly,
    check_type,
    has_misplaced,
    index_of,
    zero_signs_differ,
)
from lockstep.compare.verdict import Answer, show_value
from lockstep.ir import rules
from lockstep.ir.rules import Kind, Rule, Use
from lockstep.judge import choices, limits, quirks, residuals
from lockstep.judge.evidence import STATE_A_TOLERANCE, Cause, Evidence, Fit
from lockstep.judge.fusion import TOO_MANY_TIES, Fusion
from lockstep.judge.outputs import without_referee
from lockstep.judge.quirks import Quirk


@dataclass(frozen=True)
class OpReport:
    """What the audit found in one op, or in all the ops inside one loop."""

    fault: str = ""
    """The op, its source line, and how it is wrong."""
    unknown: str = ""
    """Why it could not be judged, and what would settle that."""
    drew: str = ""
    """The op, if it is random and drew other numbers than in the reference."""
    imprecise: tuple[float, str] | None = None
    """For an honest kernel that is poorer than a good one: its error in a good kernel's, times
    its type's eps, and the cause."""
    ties: int = 0
    choice: str = ""
    """Something that the op leaves open, and that the backend chose differently."""
    wrong_zero: str = ""
    """A sign of zero that the op does not leave open. It is a fault only if it changes a result."""
    sharpness: float = 0.0


class SumExperiments(Protocol):
    """Runs one sum on the backend again. Each may raise `CannotJudge`."""

    def alone(self) -> Array:
        """Its result from the same inputs, with no other op in the program."""

    def adds_exactly(self) -> bool:
        """Whether it is exact on whole numbers that are too small for any order to round."""

    def in_parts(self, actual: Array, doubted: Array) -> Array | None:
        """The total of several shorter sums, or `None` if that would prove nothing."""


@dataclass(frozen=True)
class OpCase:
    """One result of one op, whose inputs are the backend's own."""

    name: str
    rule: Rule
    evidence: Evidence
    use: Callable[[], Use]
    sums: SumExperiments
    quirks: tuple[Quirk, ...]
    reference: str
    is_fused: bool = False
    """It is a sum that was left fused with the op after it, or that a compiler may have fused."""
    is_one_of_many: bool = False
    """It is an op of a large graph, where a simulation of each would take most of the time."""

    def fault(self, actual: Array, wrong: Array | None = None, remark: str = "") -> OpReport:
        right = self.evidence.expected
        differs = (actual != right).reshape(-1)
        wrong = wrong & differs if wrong is not None and (wrong & differs).any() else differs
        at = int(wrong.argmax())
        own, theirs = (show_value(side.reshape(-1)[at]) for side in (actual, right))
        return OpReport(
            f"{self.name} is wrong in {int(wrong.sum())} of {wrong.size} values: at "
            f"{list(index_of(at, right.shape))} it gives {own} where {self.reference} gives "
            f"{theirs}.{remark}"
        )

    def without_float64(self, actual: Array, why: str) -> OpReport:
        """For an op that float64 is no guide to."""
        answer = without_referee(self.evidence.expected, actual)
        if answer is Answer.UNKNOWN:
            return OpReport(unknown=f"{self.name} differs, and {why}. {STATE_A_TOLERANCE}")
        return self.fault(actual) if answer is Answer.FAIL else OpReport()

    def judge(self, actual: Array) -> OpReport:
        evidence, right = self.evidence, self.evidence.expected
        if wrong := check_type("", right, actual):
            return OpReport(f"{self.name} {wrong.problem}")
        inexact = is_inexact(right.dtype)
        if agrees_tightly(right, actual):
            return self._zero_signs(actual) if inexact else OpReport()
        if has_misplaced(right, actual):
            return self.fault(actual, residuals.special_values_differ(actual, right))
        if right.dtype.kind in "OSU" or evidence.exact.shape != right.shape:
            return self.fault(actual)
        is_composite = self.rule is rules.COMPOSITE
        if not is_composite and (margins := evidence.margins(actual)):
            untied = (actual != right).reshape(-1) & ~margins.tied
            return self.fault(actual, untied) if untied.any() else OpReport()
        if self.rule is rules.POOL_GRADIENT:
            use = self.use()
            if choices.moves_between_equals(use.inputs[0], actual, right, use.attrs.get("axes")):
                return OpReport(choice=f"{self.name} may pick any of a window's equal maxima")
        if evidence.is_unchecked(actual, right):
            return self.without_float64(actual, "float64 gives NaN or an infinity there")
        report = self._by_rounding(actual) if inexact else self.fault(actual)
        if (
            report.fault
            and (self.rule.decision or is_composite)
            and Cause.DECISION in evidence.causes
        ):
            return self._after_ties(actual) or report
        hides_op = is_composite and Cause.NO_BOUND in evidence.causes
        if report.fault and (self.rule in rules.WITHOUT_BOUND or hides_op):
            return self.without_float64(actual, "Lockstep has no rule for how it rounds")
        return (report.fault and inexact and self._by_quirk(actual)) or report

    def within_leeway(self, actual: Array, exact: Array, leeway: Array, is_bound: bool) -> OpReport:
        """For an op that quantises. `exact` is its result with no rounding."""
        right = self.evidence.expected
        if wrong := check_type("", right, actual):
            return OpReport(f"{self.name} {wrong.problem}")
        if not np.isfinite(exact).all():
            return OpReport(
                unknown=f"{self.name} quantises NaN or an infinity. {STATE_A_TOLERANCE}"
            )
        room = leeway + limits.HARMLESS * np.abs(exact) + 1e-300
        shares = ((widen(actual) - exact) / room).reshape(-1)
        # Equal values round alike, so they count once.
        chance = limits.DEVIATIONS / 2 / math.sqrt(np.unique(residuals.sampled(exact.ravel())).size)
        if (beyond := ~(np.abs(shares) <= 1)).any():
            remark = (
                f" Its rounding explains at most {np.max(room * beyond.reshape(exact.shape)):.3g}."
            )
        elif (
            max(abs(shares.mean()), abs(np.mean(shares * np.sign(exact).ravel())))
            > limits.LEEWAY_BIAS + chance
        ):
            remark = " Each is within a rounding, but most of them err in one direction."
        elif math.sqrt(np.mean(shares**2)) > limits.LEEWAY_RMS + chance:
            remark = (
                " Each is within a rounding, but together they are further off than it explains."
            )
        else:
            size = max(float(np.linalg.norm(exact)), 1e-300)
            return OpReport(
                sharpness=min(limits.LEEWAY_RMS * float(np.linalg.norm(room)) / size, 1)
            )
        if is_bound or residuals.relative_error(actual, exact) > 2 * limits.GROSS_WHOLE[False]:
            return self.fault(actual, beyond, remark)
        why = "quantises values inside itself, and is further off than the reference"
        return OpReport(unknown=f"{self.name} {why}. {STATE_A_TOLERANCE}")

    def _after_ties(self, actual: Array) -> OpReport | None:
        followed = self.evidence.follow_ties(actual, poorest=False)
        tipped = followed.values.reshape(actual.shape)
        count = int(np.sum(tipped != self.evidence.exact))
        if self.rule is rules.COMPOSITE and not is_inexact(actual.dtype):
            # It may be the reference that has tipped a tie inside the op.
            count = int(np.sum(actual != self.evidence.expected))
        if followed.wrong.any() or not count:
            return None
        if followed.doubtful.any():
            return OpReport(unknown=f"in {self.name}, {TOO_MANY_TIES}. {STATE_A_TOLERANCE}")
        if not is_inexact(actual.dtype):
            return OpReport(ties=count)
        rest = replace(self, evidence=self.evidence.replace(tipped=tipped))
        return replace(rest._by_rounding(actual), ties=count)

    def _by_quirk(self, actual: Array) -> OpReport | None:
        dtype, evidence = dtype_name(actual.dtype), self.evidence
        inside = quirks.with_losses(self.quirks, evidence.runs.exact.ops)
        if inside and self.rule is rules.COMPOSITE:
            lost = evidence.lost_to(inside).reshape(actual.shape)
            return self._after_loss(actual, lambda *_: lost, inside[0].habit)
        for quirk in self.quirks:
            if quirk.loss and quirk.covers(self.rule, dtype):
                if report := self._after_loss(actual, quirk.loss, quirk.habit):
                    return report
        return None

    def _after_loss(self, actual: Array, loss: rules.Loss, habit: str) -> OpReport | None:
        """A pass, if the op is right once each value has moved back by as much as it may lose."""
        exact, eps = self.evidence.exact, self.evidence.precision.eps
        lost = loss(self.use(), eps / 2)
        report = self._by_rounding(residuals.moved_back(actual, exact, lost), may_absorb=False)
        if report.fault or report.unknown:
            return None
        share = float(np.linalg.norm(lost) / max(float(np.linalg.norm(exact)), 1e-300))
        rms = residuals.measure(actual, exact, self.evidence.deviation).rms
        poor = rms * eps, f"{self.name} {habit}"
        return OpReport(imprecise=poor, sharpness=max(report.sharpness, share))

    def _by_rounding(self, actual: Array, may_absorb: bool = True) -> OpReport:
        evidence, right = self.evidence, self.evidence.expected
        like_reference = evidence.against_yardstick(actual, right)
        is_like = like_reference.passes and like_reference.sharpness <= limits.BLUNT
        enough = limits.SAMPLED if self.is_one_of_many else limits.LARGE_OUTPUT
        if is_like and actual.size >= enough:  # That needed no simulation.
            return OpReport(sharpness=like_reference.sharpness)
        fit = self._against_good_kernel(actual)
        if fit.passes and evidence.reference_is_off:
            # The backend is near float64 and the reference is not. One of the two is still wrong.
            return (
                OpReport() if without_referee(right, actual) is Answer.PASS else self.fault(actual)
            )
        if fit.passes and self.rule.is_sum:
            if fit.needs_experiment or fit.sharpness > limits.BLUNT:
                if not self.sums.adds_exactly():
                    remark = " It is also wrong on small whole numbers, where no sum can round."
                    return self.fault(actual, remark=remark)
                return OpReport(sharpness=min(fit.sharpness, limits.BLUNT))
        if fit.passes or is_like:
            return OpReport(sharpness=(fit if fit.passes else like_reference).sharpness)
        if may_absorb and self.rule.absorbs and actual.dtype.kind == "f" and actual.itemsize > 2:
            if report := self._after_loss(actual, self.rule.absorbs, "adds in a poor order"):
                return report
        if (beyond := self._beyond_any_kernel(actual)).any():
            if evidence.reference_is_off:
                return self.without_float64(actual, f"{self.reference} is far from float64 too")
            return self.fault(actual, beyond)
        return self._less_precise(actual, fit)

    def _against_good_kernel(self, actual: Array) -> Fit:
        """In 16 bits, most of an op's error can be that of inputs which it took unrounded."""
        fit = self.evidence.against_good_kernel(actual, slack=limits.OP_SLACK)
        is_typical = fit.residual and fit.residual.rms <= limits.rms_expected(actual.size)
        for runs in limits.CLOSER_RUNS if is_typical and actual.itemsize <= 2 else ():
            if not fit.passes:
                closer = self.evidence.replace(simulations=runs)
                fit = closer.against_good_kernel(actual, slack=limits.OP_SLACK)
        return fit

    def _beyond_any_kernel(self, actual: Array) -> Array:
        """A flat mask of the values that no honest kernel could give."""
        if self.rule.is_sum:
            runs = limits.WORST_RUNS[actual.size < limits.LARGE_OUTPUT]
            if not (beyond := self.evidence.beyond_poorest_kernel(actual, runs)).any():
                return beyond
            split = self.sums.in_parts(actual, beyond) if self.rule.linear else None
            actual = actual if split is None else split
        return self.evidence.beyond_poorest_kernel(actual)

    def _less_precise(self, actual: Array, fit: Fit) -> OpReport:
        """The op is further off than a good kernel. It may still be an honest one."""
        evidence, residual, dtype = self.evidence, fit.residual, dtype_name(actual.dtype)
        assert residual
        if self.rule.is_sum:
            sharpness, cause = self._poor_sum(actual, residual), "adds in a poor order"
            if sharpness and actual.itemsize == 2:
                if not (self.rule.is_narrow or self._has_narrow_quirk(dtype)):
                    advice = _NAME_THE_QUIRK * quirks.NARROW_PRODUCTS.covers(self.rule, dtype)
                    return OpReport(
                        unknown=f"{self.name} seems to accumulate in {dtype}, and this backend is "
                        f"not known to do so. {advice or STATE_A_TOLERANCE}"
                    )
                cause = f"accumulates in {dtype}"
        elif self.rule.conditioned:  # One rounded pivot scales all of the result.
            size = max(float(np.linalg.norm(evidence.exact)), 1e-300)
            sharpness = limits.POOREST_MARGIN * float(np.linalg.norm(evidence.worst())) / size
            cause = "loses digits to its matrix's condition number"
        elif actual.itemsize == 2:
            sharpness = self._several_roundings(actual, residual)
            cause = f"rounds to {dtype} several times"
            if not sharpness and self._may_hide_a_narrow_sum():
                return OpReport(
                    unknown=f"{self.name} is off by {residual.relative:.1e}, and this backend may "
                    f"do the sum inside it in {dtype}. Give that op float32, or state a tolerance."
                )
        else:
            sharpness, cause = self._coarse(actual, fit), "is a coarser approximation"
        if sharpness:
            poor = residual.rms * evidence.precision.eps, f"{self.name} {cause}"
            return OpReport(imprecise=poor, sharpness=sharpness)
        remark = f" No honest kernel is off by {residual.relative:.1e} of the whole result."
        return self.fault(actual, evidence.beyond_good_kernel(actual), remark)

    def _may_hide_a_narrow_sum(self) -> bool:
        """Such a sum loses its small terms, which scales the result as a fault would."""
        inner = (rule for rule, _ in self.evidence.runs.exact.ops)
        return quirks.NARROW_SUMS in self.quirks and any(
            rule in (*quirks.NARROW_SUMS.ops, rules.SOFTMAX, rules.LOG_SOFTMAX) for rule in inner
        )

    def _has_narrow_quirk(self, dtype: str) -> bool:
        known = *quirks.ALWAYS_NARROW, *[quirks.NARROW_WHEN_FUSED] * self.is_fused
        return any(quirk in self.quirks and quirk.covers(self.rule, dtype) for quirk in known)

    # Each of the next three gives the sharpness of its pass, or 0 if the op is not honest.

    def _poor_sum(self, actual: Array, residual: residuals.Residual) -> float:
        """It must be as imprecise on its own as in the call, or something else is the cause."""
        eps, alone = self.evidence.precision.eps, self.sums.alone()
        error = residuals.relative_error(alone, self.evidence.exact)
        if limits.SAME_ERROR * error >= residual.relative:
            return eps * self.sums.adds_exactly()
        may_differ = (
            self.is_fused and actual.itemsize == 2 and quirks.NARROW_WHEN_FUSED in self.quirks
        )
        return max(eps, 2 * residual.relative) * (may_differ and self.sums.adds_exactly())

    def _several_roundings(self, actual: Array, residual: residuals.Residual) -> float:
        evidence, rule, own = self.evidence, self.rule, self.evidence.precision
        is_composite = rule is rules.COMPOSITE
        worst = evidence.worst()
        even = residuals.measure(
            actual, evidence.exact, lambda at, y: worst[at] + own.eps * np.abs(y) + own.floor
        )
        if rule.kind in (Kind.MOVEMENT, Kind.ARITHMETIC):
            return 0
        floor = limits.SHARED_FLOOR if rule.shares_error else limits.EVEN_FLOOR
        if even.largest > max(limits.EVEN_PEAK * even.rms, floor):
            return 0
        has_enough = actual.size >= (limits.SOME_VALUES if is_composite else limits.FEW_VALUES)
        if has_enough and even.largest > 1 and even.rms > limits.EVEN_RMS:
            return 0
        scatter = residual.rms
        if is_composite and has_enough:  # A scaling must not widen its own allowance.
            scatter = math.sqrt(max(scatter**2 - (residual.slope * residual.signal) ** 2, 0))
        noise = evidence.slope_deviation * min(max(scatter, 1), limits.DEVIATIONS)
        sharpness = limits.BIAS_EPS * own.eps + limits.DEVIATIONS * noise
        is_unscaled = abs(residual.slope) <= sharpness
        # Values that are computed apart from each other do not all round the same way.
        distinct = np.unique(evidence.exact.flat[: limits.SAMPLED]).size
        if rule.elementwise and distinct >= limits.FEW_VALUES:
            is_biased = abs(residual.bias) > limits.BIAS_EPS * own.eps
            # The slope of a steep function is the error of its few largest values.
            is_unscaled = is_unscaled or (rule.steep and not is_biased)
            is_unscaled = is_unscaled and not (residual.is_a_scaling and is_biased)
        return sharpness * is_unscaled

    def _coarse(self, actual: Array, fit: Fit) -> float:
        evidence, residual = self.evidence, fit.residual
        assert residual
        coarse = limits.COARSE_EPS * evidence.precision.eps
        # Even a product can be a little off: a fused kernel may compute its inputs again.
        honest = self.rule.kind is not Kind.MOVEMENT and residual.relative <= coarse
        honest = honest or evidence.against_good_kernel(actual, slack=limits.COARSE_SLACK).passes
        if self.rule.shares_error:
            most = limits.DEVIATIONS
            return most / max(residual.signal, most) * (honest or residual.rms <= most)
        return max(coarse, limits.COARSE_SLACK * fit.sharpness) * honest

    def _zero_signs(self, actual: Array) -> OpReport:
        if not zero_signs_differ(actual, self.evidence.expected).any():
            return OpReport()
        if self.rule.open_zero_sign:
            return OpReport(choice=f"{self.name} may give +0 or -0")
        return OpReport(wrong_zero=f"{self.name} gives a zero of the wrong sign.")

    def decomposition(self, parts: Sequence[Array]) -> OpReport:
        """The case is that of the first part. The parts can be checked only together."""
        (matrix,) = self.use().inputs
        if not np.isfinite(matrix).all():
            return self.without_float64(parts[0], "its matrix is not finite")
        error = choices.decomposition_error(self.rule, matrix, parts, self.evidence.exact)
        side = math.sqrt(max(matrix.shape[-2:]))
        if error > (allowed := limits.DECOMPOSITION_EPS * self.evidence.precision.eps * side):
            return OpReport(
                f"{self.name} is no decomposition of its input: "
                f"it misses by {error:.1e} of its size."
            )
        choice = f"{self.name} leaves the signs of its vectors open" * (len(parts) > 1)
        return OpReport(choice=choice, sharpness=allowed)

    def is_hidden_by_allowance(self, actual: Array) -> bool:
        """For a loop, whose many roundings can make a simulation allow almost anything."""
        if not is_inexact(actual.dtype) or agrees_tightly(self.evidence.expected, actual):
            return False
        return self.evidence.is_visibly_off(actual, self.evidence.exact)

    def against_turns(self, actual: Array, followed: Array, is_imprecise: bool) -> OpReport:
        """Compares a loop's result with that of its audited turns, which ran one by one."""
        if same_bits(actual, followed):
            return OpReport()
        if Cause.QUANTISED in self.evidence.causes:
            why = "its quantised ops give another result together than one at a time"
            return OpReport(unknown=f"in {self.name}, {why}. {STATE_A_TOLERANCE}")
        fusion = Fusion(self.evidence, followed, self.quirks, is_imprecise, self._operand_size())
        gap = fusion.judge(actual)
        if gap.answer is Answer.UNKNOWN:
            return OpReport(unknown=f"in {self.name}, {gap.reason}. {STATE_A_TOLERANCE}")
        if gap.answer is Answer.FAIL:
            return self.fault(actual, gap.wrong, " Each op inside it is right when it runs alone.")
        return OpReport(ties=gap.ties, sharpness=gap.sharpness)

    def _operand_size(self) -> float:
        return max(map(typical_size, self.use().inputs), default=0.0)


_NAME_THE_QUIRK = (
    "If it is meant to, name the quirk narrow_products in its Info.quirks, or state a tolerance."
)


def typical_size(value: Array) -> float:
    """The lower quartile of its magnitudes, which a mask of -1e9 in most places does not raise."""
    sizes = np.abs(widen(residuals.sampled(value.reshape(-1))))
    sizes = sizes[np.isfinite(sizes)]
    return float(np.quantile(sizes, 0.25)) if sizes.size else 0.0
