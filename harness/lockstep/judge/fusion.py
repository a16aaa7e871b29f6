"""Decides whether fusion explains how a result differs from one whose every op was audited."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from lockstep.arrays import Array, is_inexact, widen
from lockstep.compare.verdict import Answer
from lockstep.ir.rules import Decision
from lockstep.judge import limits, quirks, residuals
from lockstep.judge.evidence import Evidence, Fit
from lockstep.judge.quirks import Quirk

TOO_MANY_TIES = "it hangs on ties, and no choice of them that was tried gives it"
RESHAPED = "one rounding can change its shape"
UNSTABLE = "the program makes so much of one rounding that a wrong result would look the same"


@dataclass(frozen=True)
class Gap:
    """The answer on the difference between the two results."""

    answer: Answer
    sharpness: float = 0.0
    wrong: Array | None = None
    """For a failure: a flat mask of the values that fusion does not explain."""
    reason: str = ""
    """Why it is unknown, or what a pass needed."""
    ties: int = 0


@dataclass(frozen=True)
class Fusion:
    evidence: Evidence
    audited: Array
    quirks: tuple[Quirk, ...]
    is_imprecise: bool = False
    """The audit found an honest kernel that is poorer than a good one."""
    operand_size: float = 0.0
    """The typical size of the largest value that the result was computed from."""

    def judge(self, actual: Array) -> Gap:
        evidence, audited = self.evidence, self.audited
        if not audited.shape == evidence.exact.shape == actual.shape:
            return Gap(Answer.UNKNOWN, reason=RESHAPED) if evidence.decides else Gap(Answer.FAIL)
        wrong = ((actual != audited) & (actual != evidence.expected)).reshape(-1)
        if not is_inexact(actual.dtype) or evidence.path in evidence.runs.exact.decided:
            return self._discrete(actual, wrong)
        special = residuals.special_values_differ(actual, audited)
        if (special := special & residuals.special_values_differ(actual, evidence.expected)).any():
            return Gap(Answer.FAIL, wrong=special)
        if evidence.is_unchecked(actual, audited, evidence.expected):
            return Gap(Answer.UNKNOWN, reason=UNSTABLE)
        if gap := self._by_yardstick(actual) or self._by_simulation(evidence, actual, audited):
            return gap
        if gap := self._after_losses(actual):
            return gap
        wrong = evidence.beyond_good_kernel(actual)
        if not evidence.decides:
            return Gap(Answer.FAIL, wrong=wrong)
        return self._after_ties(actual, wrong)

    def _after_losses(self, actual: Array) -> Gap | None:
        """A quirk's loss changes with the last bit of an op's input, and so with fusion. The result
        is judged again, once each value has moved back by as much as the losses can move it."""
        evidence, exact = self.evidence, self.evidence.exact
        found = quirks.with_losses(self.quirks, evidence.runs.exact.ops)
        if not found or actual.dtype.kind == "c":
            return None
        lost = evidence.lost_to(found).reshape(actual.shape)
        with np.errstate(all="ignore"):
            share = np.linalg.norm(lost) / np.linalg.norm(exact[np.isfinite(exact)])
        nearer = residuals.moved_back(actual, exact, lost)
        fit = evidence.against_good_kernel(nearer, slack=limits.OP_SLACK)
        if not fit.passes:
            return None
        sharpness, note = (
            max(fit.sharpness, float(share)),
            f"an op of it {', or '.join(dict.fromkeys(q.habit for q in found))}",
        )
        return self._unless_blunt(evidence, actual, self.audited, sharpness, note)

    def _variants(self, evidence: Evidence) -> list[tuple[Evidence, str]]:
        """Ways to simulate a fused program, each with the note that a pass by it gets."""
        found = [(evidence, ""), (evidence.replace(fused=True), "")]
        if (quirk := quirks.REGROUPED_ADDITIONS) in self.quirks:
            found.append((evidence.replace(fused=True, quirks=(quirk,)), f"it {quirk.habit}"))
        return found

    def _discrete(self, actual: Array, wrong: Array) -> Gap:
        # Fused ops may skip a rounding, and decide as float64 does.
        evidence, note = self.evidence, ""
        wrong = wrong & (actual != evidence.exact).reshape(-1)
        for variant, own_note in self._variants(evidence):
            if wrong.any() and (margins := variant.margins(actual)):
                wrong, note = wrong & ~margins.tied, own_note
        # Each value may be some honest result's, and the whole still be none that ties allow.
        is_mixed = not any(np.array_equal(actual, v) for v in (evidence.exact, evidence.expected))
        decided = evidence.runs.exact.decided.get(evidence.path)
        if decided and decided.rule.decision is Decision.RANKING and is_mixed:
            ranks = np.sort(actual.reshape(decided.shape), -1)
            repeats = (ranks[..., 1:] == ranks[..., :-1]).any(-1, keepdims=True)
            if repeats.any():
                return Gap(Answer.FAIL, wrong=np.broadcast_to(repeats, ranks.shape).reshape(-1))
        if evidence.decides and (wrong.any() or (is_mixed and not decided)):
            return self._follow(actual, wrong)[0]
        return Gap(Answer.FAIL, wrong=wrong) if wrong.any() else Gap(Answer.PASS, reason=note)

    def _follow(self, actual: Array, suspects: Array) -> tuple[Gap, Array]:
        """Whether ties explain these values, and the float64 result with those ties tipped."""
        evidence = self._variants(self.evidence)[-1][0]
        may_be_poor = self.is_imprecise or evidence.runs.exact.is_wide
        followed = evidence.explain_by_ties(actual, suspects, may_be_poor)
        if followed.wrong.any():
            return Gap(Answer.FAIL, wrong=followed.wrong), followed.values
        if followed.doubtful.any():
            return Gap(Answer.UNKNOWN, reason=TOO_MANY_TIES), followed.values
        return Gap(Answer.PASS, ties=int(suspects.sum())), followed.values

    def _after_ties(self, actual: Array, off: Array) -> Gap:
        """`off` are the values that are far from float64. Each needs a tie, or the audit's word."""
        evidence = self.evidence
        suspects = off & evidence.beyond_good_kernel(actual, self.audited)
        base, gap = evidence.exact.reshape(-1).copy(), Gap(Answer.PASS)
        base[off] = widen(self.audited).reshape(-1)[off]
        if off.any():
            gap, values = self._follow(actual, suspects)
            base[suspects] = values[suspects]
        if gap.answer is not Answer.PASS:
            return gap
        tipped = evidence.replace(tipped=base.reshape(actual.shape))
        if found := self._by_simulation(tipped, actual, tipped.exact):
            return Gap(found.answer, found.sharpness, None, found.reason, gap.ties)
        if self.is_imprecise and off.any():
            return Gap(Answer.UNKNOWN, reason=TOO_MANY_TIES)
        return Gap(Answer.FAIL, wrong=tipped.beyond_good_kernel(actual))

    def _by_yardstick(self, actual: Array) -> Gap | None:
        evidence = self.evidence
        fit = evidence.against_yardstick(actual, self.audited, limits.LIKE_AUDITED)
        fit = fit if fit.passes else self._has_same_error(actual)
        if not fit.passes or fit.sharpness > limits.BLUNT:
            return None
        # A simulation may show that the result was held to more than this, but it takes time.
        other = None if evidence.is_large else self._by_simulation(evidence, actual, self.audited)
        is_sharper = other and other.answer is Answer.PASS and other.sharpness < fit.sharpness
        return other if is_sharper else Gap(Answer.PASS, fit.sharpness)

    def _has_same_error(self, actual: Array) -> Fit:
        """Whether most of the result's error is the audited one's, which honest kernels made.

        A narrow sum can be off by percents, too much for a yardstick, however it is fused.
        """
        evidence = self.evidence
        own = residuals.measure(actual, self.audited, evidence.size)
        theirs = residuals.measure(self.audited, evidence.exact, evidence.size)
        is_near = own.rms <= theirs.rms / 2 and own.largest <= theirs.largest
        passes = is_near and own.relative <= theirs.relative / 2
        return Fit(passes, max(theirs.relative, evidence.precision.eps) / 2, own)

    def _by_simulation(self, evidence: Evidence, actual: Array, audited: Array) -> Gap | None:
        is_wide = actual.itemsize > 2
        slack = limits.slack(is_wide)
        if self.is_imprecise:  # Its kernels are that much poorer in any program, fused or not.
            poorer = residuals.measure(audited, evidence.exact, evidence.deviation).rms
            slack = max(slack, limits.OP_SLACK * min(poorer, limits.COARSE_SLACK))
        for variant, note in self._variants(evidence)[: None if is_wide else 1]:
            fits = (
                variant.against_good_kernel(actual, slack=slack),
                variant.against_good_kernel(actual, audited, limits.OP_SLACK),
            )
            if sharpness := [fit.sharpness for fit in fits if fit.passes]:
                return self._unless_blunt(evidence, actual, audited, min(sharpness), note)
        return None

    def _unless_blunt(
        self, evidence: Evidence, actual: Array, audited: Array, sharpness: float, note: str
    ) -> Gap:
        """A wide allowance proves nothing. But a result that has cancelled to almost nothing may
        differ by as much as it likes, if that is nothing beside the values that it came from."""
        least = max(limits.HARMLESS, evidence.precision.eps) * self.operand_size
        if sharpness <= limits.BLUNT:
            if evidence.errs_like(actual, audited):
                return Gap(Answer.PASS, sharpness, reason=note)
            if share := evidence.errs_like_as_a_whole(actual, audited):
                return Gap(Answer.PASS, max(sharpness, share), reason=note)
        for base in (audited, evidence.exact):
            if not evidence.is_visibly_off(actual, base, least):
                is_near = residuals.relative_error(actual, base) <= limits.BLUNT / 2
                with np.errstate(all="ignore"):
                    is_tiny = not (np.abs(widen(actual) - widen(base)) > least).any()
                if sharpness <= limits.BLUNT or is_near or is_tiny:
                    return Gap(
                        Answer.PASS, min(sharpness, 1 if is_tiny else limits.BLUNT), reason=note
                    )
        # In 16 bits, a deep model's small probabilities are visibly off in the reference too.
        own, theirs = (
            residuals.measure(side, evidence.exact, evidence.size)
            for side in (actual, evidence.expected)
        )
        is_better = own.rms <= min(theirs.rms, limits.BLUNT / 2) and own.largest <= theirs.largest
        if is_better and own.relative <= limits.YARDSTICK_ERROR:
            return Gap(Answer.PASS, limits.BLUNT, reason=note)
        return Gap(Answer.UNKNOWN, reason=UNSTABLE)
