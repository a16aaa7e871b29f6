"""Judges one op of an audit: is it right, honest but less precise, or at fault?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.arrays import Array, dtype_name, is_inexact, same_bits
from lockstep.compare import residuals, ties
from lockstep.compare.outputs import LEAST_SHARP
from lockstep.compare.precision import precision
from lockstep.compare.tolerance import Tolerance
from lockstep.compare.values import (
    check_type,
    compare_values,
    index_of,
    stated_bound,
    tight_bound,
    zero_signs_differ,
)
from lockstep.compare.verdict import show_value
from lockstep.engine.evaluation import (
    FEW_VALUES,
    LARGE_OUTPUT,
    WORST_RUNS,
    Evaluation,
    Fit,
    special_values_differ,
)
from lockstep.engine.sum_probe import SumProbe
from lockstep.model import error_model, float64, slicing
from lockstep.model.op_recording import Step
from lockstep.model.stablehlo_ops import kinds_of

FUSION_SLACK = 1.25, 3.0
"""How much further than a good kernel's a fused program's error may be: in 16 bits, and in more."""

DECOMPOSITION_EPS = 32
"""A decomposition may miss by this many eps, times the root of the matrix's longer side."""

HARMLESS_EPS = 256
"""A float32 or float64 function may be approximated this coarsely over a whole tensor."""


@dataclass
class OpReport:
    """What the audit found in one op, or in all the ops inside one loop."""

    fault: str = ""
    """The op, its source line, and how it is wrong."""
    imprecise: tuple[float, str] | None = None
    """For an honest kernel that is poorer than a good one: its error in a good kernel's, times
    its type's eps, and the cause."""
    ties: int = 0
    choice: str = ""
    """Something that the op leaves open, and that the backend chose differently."""
    wrong_zero: str = ""
    """A sign of zero that the op does not leave open. It is a fault only if it changes a result."""
    sharpness: float = 0.0


@dataclass(frozen=True)
class OpJudge:
    """Judges the results of one op, whose inputs are the backend's own."""

    sums: SumProbe
    evaluation: Evaluation
    piece: slicing.Slice
    step: Step
    name: str

    def _fault(self, path: str, actual: Array, wrong: Array, remark: str = "") -> OpReport:
        right = self.evaluation.tf_results[path]
        differs = (actual != right).reshape(-1)
        wrong = wrong & differs if (wrong & differs).any() else differs
        at = int(wrong.argmax())
        values = (show_value(side.reshape(-1)[at]) for side in (actual, right))
        example = "it gives {} where tf gives {}".format(*values)
        count = f"{int(wrong.sum())} of {wrong.size} values"
        return OpReport(
            f"{self.name} is wrong in {count}: "
            f"at {list(index_of(at, right.shape))} {example}.{remark}"
        )

    def by_default_tolerance(self, path: str, actual: Array) -> OpReport:
        if not self.evaluation.has_tf_results:
            return OpReport()  # An earlier op gave it inputs that TensorFlow refuses.
        right = self.evaluation.tf_results[path]
        bound = stated_bound(right, Tolerance()) if is_inexact(right.dtype) else None
        agrees = compare_values(path, right, actual, Tolerance(), bound).agrees
        return OpReport() if agrees else self._fault(path, actual, np.zeros(1, bool))

    def result(self, path: str, actual: Array) -> OpReport:
        evaluation, right = self.evaluation, self.evaluation.tf_results[path]
        if wrong := check_type(path, right, actual):
            return OpReport(f"{self.name} {wrong.problem}")
        inexact = is_inexact(right.dtype)
        finding = compare_values(
            path, right, actual, Tolerance(), tight_bound(right) if inexact else None
        )
        if finding.agrees:
            return self._zero_signs(actual, right) if inexact else OpReport()
        if finding.misplaced:
            return self._fault(path, actual, special_values_differ(actual, right))
        if right.dtype.kind in "OSU" or evaluation.run.results[path].shape != right.shape:
            return self._fault(path, actual, np.zeros(1, bool))
        differs = (actual != right).reshape(-1)
        if margins := evaluation.margins(path, actual):
            untied = differs & ~margins.tied
            return self._fault(path, actual, untied) if untied.any() else OpReport()
        if not inexact:
            return self._fault(path, actual, differs)
        if self.step.op.kind in error_model.POOL_GRADIENTS:
            pooled = self.piece.leaves[self.step.inputs[0]]
            if ties.moves_between_equals(pooled, actual, right, self.step.op.attrs.get("axes")):
                return OpReport(choice=f"{self.name} may pick any of a window's equal maxima")
        if actual.size >= LARGE_OUTPUT:  # This test needs no simulation.
            if (like_tf := evaluation.against_yardstick(path, actual, right)).passes:
                return OpReport(sharpness=like_tf.sharpness)
        fit = evaluation.against_good_kernel(path, actual, slack=1.25)
        # If tf is far from float64 where the backend is not, one of the two is still wrong.
        if fit.passes and not evaluation.reference_is_off(path, right):
            probes = fit.needs_experiment and self.step.op.kind in error_model.SUMS
            if probes and not self.sums.adds_exactly(evaluation.call, path, self.step):
                remark = " It is also wrong on small whole numbers, where no sum can round."
                return self._fault(path, actual, differs, remark)
            return OpReport(sharpness=fit.sharpness)
        if (like_tf := evaluation.against_yardstick(path, actual, right)).passes and not fit.passes:
            return OpReport(sharpness=like_tf.sharpness)
        return self._less_precise(path, actual, fit)

    def _less_precise(self, path: str, actual: Array, fit: Fit) -> OpReport:
        """The op is further off than a good kernel. It may still be an honest one."""
        evaluation, op, residual = self.evaluation, self.step.op.kind, fit.residual
        assert residual
        right, exact, eps = (
            evaluation.tf_results[path],
            evaluation.run.results[path],
            precision(actual.dtype).eps,
        )
        if fit.passes:  # So tf is the side that is far from float64.
            return self.by_default_tolerance(path, actual)
        if op in error_model.ABSORBING and actual.dtype.kind == "f" and actual.itemsize > 2:
            lost = error_model.absorbed(op, exact, eps / 2)
            nearer = exact + np.sign(actual - exact) * np.maximum(np.abs(actual - exact) - lost, 0)
            if evaluation.against_good_kernel(path, nearer.astype(actual.dtype), slack=1.25).passes:
                sharpness = max(fit.sharpness, float(np.linalg.norm(lost) / np.linalg.norm(exact)))
                poor = residual.rms * eps, f"{self.name} {error_model.ABSORBING[op]}"
                return OpReport(imprecise=poor, sharpness=sharpness)
        beyond = self._beyond_any_kernel(path, actual)
        if beyond.any():
            if evaluation.reference_is_off(path, right):  # Then float64 is no guide to this op.
                return self.by_default_tolerance(path, actual)
            return self._fault(path, actual, beyond)
        narrow = actual.dtype.itemsize == 2
        if op in error_model.SUMS:
            honest = self.sums.is_honest_sum(evaluation, path, self.step, residual.relative)
            cause = (
                f"accumulates in {dtype_name(actual.dtype)}" if narrow else "adds in a poor order"
            )
            sharpness = eps
            if not honest and narrow and self.step.op.type == "stablehlo.reduce":
                # Its body asks for 16-bit additions, and XLA makes them only in a fused kernel.
                honest = self.sums.adds_exactly(evaluation.call, path, self.step)
                sharpness = max(eps, 2 * residual.relative)
        elif op in error_model.ELIMINATIONS:  # One rounded pivot scales all of the result.
            worst = evaluation.worst(path, WORST_RUNS[1])
            sharpness = 2 * float(np.linalg.norm(worst)) / max(float(np.linalg.norm(exact)), 1e-300)
            honest, cause = True, "loses digits to its matrix's condition number"
        elif narrow:
            worst = evaluation.worst(path, WORST_RUNS[1])
            even = residuals.measure(
                actual,
                exact,
                lambda part, y: worst[part] + eps * np.abs(y) + precision(actual.dtype).floor,
            )
            sharpness = 0.6 * eps + 4 * evaluation.slope_deviation(path) * min(
                max(residual.rms, 1), 4
            )
            if op == "Softmax" and actual.dtype == np.float16:
                sharpness += float(error_model.flushed(op, exact).sum() / exact.sum())
            honest = op not in error_model.EXACT | error_model.ROUNDED_ONCE
            honest = honest and even.largest <= max(8 * even.rms, 0.25)
            is_unscaled = abs(residual.slope) <= sharpness
            # Values that are computed apart from each other do not all round the same way.
            if op in error_model.ELEMENTWISE and np.unique(exact.flat[:4096]).size >= FEW_VALUES:
                is_biased = abs(residual.bias) > 0.6 * eps
                # The slope of these is the error of their few largest values, which err the most.
                is_unscaled = is_unscaled or (op in ("Exp", "Pow") and not is_biased)
                honest = honest and not (residual.is_a_scaling and is_biased)
            honest = honest and is_unscaled
            cause = f"rounds to {dtype_name(actual.dtype)} several times"
        else:
            sharpness = max(HARMLESS_EPS * eps, 3 * fit.sharpness)
            # Even a product can be a little off: a fused kernel may compute its inputs again.
            honest = op not in error_model.EXACT and residual.relative <= HARMLESS_EPS * eps
            honest = honest or evaluation.against_good_kernel(path, actual, slack=3).passes
            if op.startswith("FusedBatchNorm"):
                # A channel's values share one variance, so its error scales them all alike.
                honest, sharpness = honest or residual.rms <= 4, 4 / max(residual.signal, 4)
            cause = "is a coarser approximation"
        if honest:
            return OpReport(
                imprecise=(residual.rms * eps, f"{self.name} {cause}"), sharpness=sharpness
            )
        remark = f" No honest kernel is off by {residual.relative:.1e} of the whole result."
        return self._fault(path, actual, evaluation.beyond_good_kernel(path, actual, exact), remark)

    def _beyond_any_kernel(self, path: str, actual: Array) -> Array:
        """A flat mask of the values that no honest kernel could give."""
        evaluation = self.evaluation
        if self.step.op.kind in error_model.SUMS:
            runs = WORST_RUNS[actual.size < LARGE_OUTPUT]
            if not (beyond := evaluation.beyond_poorest_kernel(path, actual, runs)).any():
                return beyond
            split = self.sums.in_parts(evaluation.call, self.step, actual, beyond)
            actual = actual if split is None else split
        return evaluation.beyond_poorest_kernel(path, actual, WORST_RUNS[1])

    def _zero_signs(self, actual: Array, right: Array) -> OpReport:
        if not zero_signs_differ(actual, right).any():
            return OpReport()
        if self.step.op.kind in error_model.OPEN_ZERO_SIGN:
            return OpReport(choice=f"{self.name} may give +0 or -0")
        return OpReport(wrong_zero=f"{self.name} gives a zero of the wrong sign.")

    def decomposition(self, parts: Sequence[Array]) -> OpReport:
        (matrix,) = self.piece.leaves.values()
        first = self.piece.graph.outputs[0]
        error = ties.decomposition_error(
            self.step.op.kind, matrix, parts, self.evaluation.run.results[first]
        )
        allowed = (
            DECOMPOSITION_EPS * precision(matrix.dtype).eps * math.sqrt(max(matrix.shape[-2:]))
        )
        if not np.isfinite(matrix).all():
            return self.by_default_tolerance(first, parts[0])
        if error > allowed:
            return OpReport(
                f"{self.name} is no decomposition of its input: "
                f"it misses by {error:.1e} of its size."
            )
        choice = f"{self.name} leaves the signs of its vectors open" * (len(parts) > 1)
        return OpReport(choice=choice, sharpness=allowed)

    def against_parts(self, path: str, actual: Array, followed: Array) -> OpReport:
        """Compares a loop's result with that of its audited turns, which ran one by one."""
        if same_bits(actual, followed):
            return OpReport()
        fit, wrong = near_audited(self.evaluation, path, actual, followed)
        remark = " Each op inside it is right when it runs alone."
        return (
            OpReport(sharpness=fit.sharpness)
            if fit.passes
            else self._fault(path, actual, wrong, remark)
        )


def _has_same_error(actual: Array, audited: Array, exact: Array) -> Fit:
    """Whether most of a result's error is the audited one's, which honest kernels made.

    A narrow sum can be off by percents, too much for a yardstick, and is so however it is fused.
    """
    unit = residuals.own_size(exact, actual.dtype)
    own, theirs = residuals.measure(actual, audited, unit), residuals.measure(audited, exact, unit)
    is_near = own.rms <= theirs.rms / 2 and own.largest <= theirs.largest
    passes = is_near and own.relative <= theirs.relative / 2 < LEAST_SHARP
    return Fit(passes, max(theirs.relative / 2, precision(actual.dtype).eps / 2), own)


def near_audited(
    evaluation: Evaluation, path: str, actual: Array, audited: Array
) -> tuple[Fit, Array]:
    """Whether fusion explains how a result differs from one whose every op was audited.

    Returns the fit, and a flat mask of the values that it does not explain.
    """
    exact, right = evaluation.run.results[path], evaluation.tf_results[path]
    if audited.shape != actual.shape or exact.shape != actual.shape:
        return Fit(False), np.ones(actual.size, bool)
    wrong = ((actual != audited) & (actual != right)).reshape(-1)
    if not is_inexact(actual.dtype):  # Fused ops may skip a rounding, and decide as float64 does.
        wrong &= (actual != exact).reshape(-1)
    decides = float64.DECISION in evaluation.run.marks[path]
    if margins := evaluation.margins(path, actual):
        wrong &= ~margins.tied
        if wrong.any() and (regrouped := evaluation.regrouped.margins(path, actual)):
            wrong &= ~regrouped.tied
    elif is_inexact(actual.dtype):
        if (
            special := special_values_differ(actual, audited) & special_values_differ(actual, right)
        ).any():
            return Fit(False), special
        like_audited = evaluation.against_yardstick(path, actual, audited, 1.6)
        if not like_audited.passes:
            like_audited = _has_same_error(actual, audited, exact)
        if like_audited.passes and evaluation.is_large(path):  # The others need a simulation.
            return like_audited, wrong
        fits = (
            like_audited,
            evaluation.against_good_kernel(
                path, actual, slack=FUSION_SLACK[actual.dtype.itemsize > 2]
            ),
            evaluation.against_good_kernel(path, actual, audited, slack=1.25),
        )
        if passing := [fit for fit in fits if fit.passes]:
            return min(passing, key=lambda fit: fit.sharpness), wrong
        if kinds_of(evaluation.call.graph) & error_model.ADDITIONS and actual.itemsize > 2:
            fit = evaluation.regrouped.against_good_kernel(path, actual, slack=FUSION_SLACK[1])
            if fit.passes:
                return fit, wrong
        if not decides:
            return Fit(False), evaluation.beyond_good_kernel(path, actual, exact)
        for base in (exact, audited):
            wrong &= evaluation.beyond_good_kernel(path, actual, base)
        if not wrong.any():  # No tie is involved, so the whole tensor's error is what is wrong.
            clean = np.where(
                evaluation.beyond_good_kernel(path, actual, exact).reshape(exact.shape),
                right,
                actual,
            )
            fit = evaluation.against_good_kernel(path, clean, slack=1.25)
            return fit if fit.passes else evaluation.against_good_kernel(
                path, clean, right, slack=1.25
            ), wrong
    if decides and wrong.any() and not margins:
        # Fusion may have tipped other ties. Simulated runs show which values hang on one.
        unstable = evaluation.hangs_on_tie(path)
        wrong &= ~unstable
    return Fit(not wrong.any(), 0.0), wrong
