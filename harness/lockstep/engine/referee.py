"""The referee: decides whether rounding and ties explain how a result differs from the reference's.

It takes the cheapest test that can say yes, and says no only after an experiment:

1. Is the result about as near to float64 as TensorFlow's own?
2. Is it as near as a simulated good kernel's? For a decision's answer: is each difference a tie?
3. Is every op honest on the backend's own inputs, and does that account for the result?
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import TYPE_CHECKING

import numpy as np

from lockstep.arrays import Array, is_inexact, same_bits, widen
from lockstep.compare import residuals
from lockstep.compare.outputs import LEAST_SHARP
from lockstep.compare.precision import precision
from lockstep.compare.tolerance import Tolerance
from lockstep.compare.values import compare_values, index_of, stated_bound, tight_bound
from lockstep.compare.verdict import Ruling
from lockstep.console import plural
from lockstep.engine.audit import Audit, Auditor, transposed_sums
from lockstep.engine.evaluation import (
    HARMLESS,
    LARGE_GRAPH,
    WORST_RUNS,
    Budget,
    CannotDecide,
    Evaluation,
    Fit,
    special_values_differ,
)
from lockstep.engine.op_judge import near_audited
from lockstep.engine.sum_probe import CannotAudit
from lockstep.errors import UnavailableError, first_line
from lockstep.model import error_model, float64, suspects
from lockstep.model.stablehlo_ops import kinds_of
from lockstep.outcome import Failure

if TYPE_CHECKING:
    from lockstep.engine.comparison import Comparison

NOTED_FACTOR = 8.0
"""A backend whose error is this many times tf's gets a note."""

FAULTS_SHOWN = 3


class Referee:
    """All backends and outputs of a call share its evidence, where their inputs are the same."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self._session, self._call = comparison, comparison.session, comparison.call
        self.budget = Budget(self._session.settings.referee_timeout)
        self._evaluations: dict[str, Evaluation] = {}
        self._audits: dict[tuple[str, bool], Audit | CannotAudit] = {}

    @functools.cached_property
    def likely_causes(self) -> list[str]:
        """Reasons other than a bug why backends may differ on this call."""
        call, reference = self._call, self.comparison.reference
        task = suspects.undefined_behaviour
        found = self._session.in_tensorflow(task, call, reference, call.values(reference))
        return suspects.describe_causes(call.graph, [] if isinstance(found, Failure) else found)

    def evaluation(self, backend: str) -> Evaluation:
        """A backend is judged from its own variables and arguments, if the calls that made them
        agreed, so no allowance grows from call to call. Otherwise it gets the reference's."""
        call, reference = self._call, self.comparison.reference
        if backend not in self._evaluations:
            pairs = zip(call.values(backend), call.values(reference), strict=True)
            same = all(a is b or same_bits(a, b) for a, b in pairs)  # type: ignore[arg-type]
            if backend != reference and (same or not call.in_step(backend, reference)):
                return self._evaluations.setdefault(backend, self.evaluation(reference))
            outcome = (
                self.comparison.outcomes[backend] if self._session.backends[backend].is_tf else None
            )
            self._evaluations[backend] = Evaluation(
                self._session, call, backend, self.budget, outcome
            )
        return self._evaluations[backend]

    def audit(self, backend: str, joins: bool = False) -> Audit:
        if (key := (backend, joins)) not in self._audits:
            # The values are those that the backend is judged from.
            source = self.evaluation(backend).backend
            own = {
                "own_states": {backend: self._call.state_on(source)},
                "own_args": {backend: self._call.args_on(source)},
            }
            call = dataclasses.replace(self._call, **own)  # type: ignore[arg-type]
            try:
                auditor = Auditor(self._session, backend, self.budget, self.comparison.audits)
                self._audits[key] = auditor.audit(call, self.comparison.results(backend), joins)
            except CannotAudit as error:
                self._audits[key] = error
        if isinstance(found := self._audits[key], CannotAudit):
            raise found
        return found

    def rule(self, backend: str, path: str) -> Ruling:
        """Raises only if a device is gone. A bug of the referee's own means it cannot decide."""
        comparison, reference = self.comparison, self.comparison.reference
        if self._call.graph.has_no_ops:
            return Ruling(None, "there is no source model to run in float64")
        expected, actual = (comparison.results(name)[path] for name in (reference, backend))
        raw = compare_values(
            path,
            expected,
            actual,
            Tolerance(),
            tight_bound(expected) if is_inexact(actual.dtype) else None,
        )
        size = f", by up to {raw.max_abs:.1e}" if raw.max_abs else ""
        self.budget.begin(
            f"{raw.differing} of {raw.total} values of {path} differ on {backend}{size}"
        )
        try:
            ruling = _Case(self, backend, path).rule()
            if ruling.rounding and not (other := _Case(self, reference, path).rule()).rounding:
                figures = {
                    "reference_error": other.backend_error,
                    "backend_error": other.reference_error,
                }
                return dataclasses.replace(other, reference_is_off=True, **figures)  # type: ignore[arg-type]
            return ruling
        except CannotDecide as error:
            return Ruling(None, str(error), gave_up=error.gave_up)
        except UnavailableError:
            raise
        except Exception as error:
            bug = f"{type(error).__name__}: {first_line(error)}"
            return Ruling(
                None, f"it met a bug in Lockstep, which is worth reporting ({bug})", gave_up=True
            )


class _Case:
    """One result of one backend."""

    def __init__(self, referee: Referee, backend: str, path: str) -> None:
        self._referee, self._backend, self._path = referee, backend, path
        self._evaluation = referee.evaluation(backend)
        self._actual = referee.comparison.results(backend)[path]

    def rule(self) -> Ruling:
        evaluation, path, actual = self._evaluation, self._path, self._actual
        right, inexact = evaluation.tf_results[path], is_inexact(actual.dtype)
        if right.shape != actual.shape:
            raise CannotDecide(
                "tf gives a result of another shape from this backend's own variables"
            )
        strict = compare_values(
            path, right, actual, Tolerance(), tight_bound(right) if inexact else None
        )
        if strict.agrees:
            limits = precision(actual.dtype) if inexact else None
            return Ruling(True, sharpness=max(limits.tight, limits.eps / 2) if limits else 0.0)
        marks = evaluation.run.marks[path]
        if random := sorted(marks - {float64.DECISION}):
            op = evaluation.call.graph.describe_op(random[0]) or random[0]
            raise CannotDecide(f"this output depends on {op}, which draws other numbers each time")
        decides = float64.DECISION in marks
        if evaluation.run.results[path].shape != actual.shape:
            raise CannotDecide("its shape in float64 is another")
        if not (inexact or decides):
            return Ruling(False)
        if not strict.misplaced and (ruling := self._without_audit(decides)):
            return ruling
        try:
            return self._by_audit(self._referee.audit(self._backend), bool(strict.misplaced))
        except CannotAudit as error:
            return Ruling(False) if strict.misplaced else self._by_poorest_kernel(str(error))

    def _without_audit(self, decides: bool) -> Ruling | None:
        evaluation, path, actual = self._evaluation, self._path, self._actual
        right = evaluation.tf_results[path]
        if margins := evaluation.margins(path, actual):
            differs, theirs = (actual != right).reshape(-1), evaluation.margins(path, right)
            assert theirs
            # One of the two may be float64's own answer, with inputs that need not move at all.
            exact = evaluation.run.results[path].reshape(-1)
            fine = [
                m.tied | (side.reshape(-1) == exact)
                for m, side in ((margins, actual), (theirs, right))
            ]
            if (fine[0] & fine[1])[differs].all():
                return Ruling(True, notes=(self._ties_note(int(differs.sum())),))
            return None
        if not is_inexact(actual.dtype):
            return None
        if (fit := evaluation.against_yardstick(path, actual, right)).passes:
            return self._agreement(fit)
        if evaluation.is_large(path):
            of_tf, own = self._relative_errors()
            if of_tf < 10 * HARMLESS and (fit := evaluation.against_repeats(path, actual)).passes:
                return self._agreement(fit)
            if own > 3 * of_tf > 30 * HARMLESS:
                return (
                    None  # In 16 bits tf is a good kernel, so a slow simulation would say no too.
                )
        fit = evaluation.against_good_kernel(path, actual)
        is_clear = (
            4 * evaluation.deviation(path).typical_share < LEAST_SHARP
            and fit.sharpness < LEAST_SHARP
        )
        summed = not kinds_of(evaluation.call.graph).isdisjoint(error_model.SUMS)
        if summed and fit.needs_experiment and evaluation.run.steps < LARGE_GRAPH:
            is_clear = False
        if fit.passes and is_clear and not evaluation.reference_is_off(path, right):
            return self._agreement(fit, "sums that are added in order explain that" * summed)
        # The sign of a zero, which some ops leave open, moves an angle by a whole turn.
        may_jump = decides or "Atan2" in kinds_of(evaluation.call.graph)
        if not (may_jump or fit.passes) and evaluation.is_hopeless(path, actual):
            return None if evaluation.reference_is_off(path, right) else self._mismatch()
        return None

    def _by_audit(self, audit: Audit, misplaced: bool) -> Ruling:
        evaluation, path, actual = self._evaluation, self._path, self._actual
        reports = audit.leading_to(path)
        # A zero's sign matters if it moves an infinity, unless a later op leaves that sign open.
        last_choice = max((n for n, (_, r) in enumerate(reports) if r.choice), default=-1)
        depends = [misplaced and audit.may_depend_on_zero_signs(step) for step, _ in reports]
        last_use = max((n for n, does in enumerate(depends) if does), default=-1)
        faults = [
            r.fault or (r.wrong_zero if last_choice < n <= last_use else "")
            for n, (_, r) in enumerate(reports)
        ]
        if faults := list(dict.fromkeys(filter(None, faults))):
            lines = [f"On its own inputs, {text}" for text in faults[:FAULTS_SHOWN]]
            return self._mismatch("\n".join(lines), with_figures=not misplaced)
        audited = audit.result(path)
        if same_bits(actual, audited):
            last = [report.sharpness for _, report in reports if report.sharpness][-1:]
            least = precision(actual.dtype).eps / 2 if is_inexact(actual.dtype) else 0.0
            fit = Fit(True, max([least, *last]))
        else:
            fit, wrong = near_audited(evaluation, path, actual, audited)
            if not fit.passes:
                if ruling := self._by_joined_audit(audit, misplaced):
                    return ruling
                reason = (
                    "Each op is right when its result is returned too, so the fault is in fusing "
                    "them, or in how results are passed."
                )
                return self._mismatch(reason, wrong, with_figures=not misplaced)
        notes = list(
            dict.fromkeys(
                f"{r.choice}, and this backend chose differently" for _, r in reports if r.choice
            )
        )
        if misplaced:
            notes.append(
                f"{path} has NaN or an infinity in other places than tf, although each op is right "
                "on its own inputs. The program is unstable there"
            )
        if tied := [(step, report.ties) for step, report in reports if report.ties]:
            notes.append(
                f"{self._ties_note(sum(count for _, count in tied))}, first at {tied[0][0]}"
            )
        elif not is_inexact(actual.dtype) and not notes:
            notes.append(self._ties_note(int(np.sum(actual != evaluation.tf_results[path]))))
        cause = max((r.imprecise for _, r in reports if r.imprecise), default=(0, ""))[1]
        if notes or not is_inexact(actual.dtype):
            return Ruling(True, notes=(*notes, *[cause] * bool(cause)), sharpness=fit.sharpness)
        return self._agreement(
            fit,
            cause or "each op is within its own rounding",
            always_note=bool(cause),
        )

    def _by_joined_audit(self, first: Audit, misplaced: bool) -> Ruling | None:
        """An agreement, if the first audit split up ops whose fused kernel is honest too."""
        with contextlib.suppress(CannotAudit):
            if not first.joined and transposed_sums(first.trace):
                ruling = self._by_audit(self._referee.audit(self._backend, joins=True), misplaced)
                return ruling if ruling.rounding else None
        return None

    def _by_poorest_kernel(self, why: str) -> Ruling:
        """With no audit, a value passes if the poorest honest kernels could have given it."""
        evaluation, path, actual = self._evaluation, self._path, self._actual
        reason, right = f"No audit could settle it: {why}.", evaluation.tf_results[path]
        if not is_inexact(actual.dtype) or path in evaluation.run.decided:
            run, worst = evaluation.run, evaluation.worst(path, WORST_RUNS[1])
            tied = worst > 0
            if margins := evaluation.margins(path, actual):
                # The margins are of the last decision alone. An earlier one may have been the tie.
                tied &= any(float64.DECISION in run.marks[key] for key in run.decided[path].inputs)
                tied &= np.abs(widen(actual) - widen(run.results[path])).reshape(-1) <= worst
                tied |= margins.needed < 8 * margins.allowed
            wrong = (actual != right).reshape(-1) & ~tied
            notes = (self._ties_note(int(np.sum(actual != right))),)
            return self._mismatch(reason, wrong) if wrong.any() else Ruling(True, notes=notes)
        if evaluation.reference_is_off(path, right):
            if evaluation.against_good_kernel(path, actual, slack=4).passes:
                agrees = compare_values(
                    path, right, actual, Tolerance(), stated_bound(right, Tolerance())
                ).agrees
                if not agrees:
                    return dataclasses.replace(
                        self._mismatch(reason, np.zeros(actual.size, bool)), reference_is_off=True
                    )
            raise CannotDecide("tf is further from float64 than rounding explains")
        if (wrong := evaluation.beyond_poorest_kernel(path, actual, WORST_RUNS[1])).any():
            return self._mismatch(reason, wrong)
        if (fit := evaluation.against_good_kernel(path, actual)).passes:
            return self._agreement(fit)
        worst, limits = evaluation.worst(path, WORST_RUNS[1]), precision(actual.dtype)
        size = np.abs(evaluation.run.results[path]).reshape(-1)
        shares = 2 * worst[size > 0] / size[size > 0]
        sharpness = max(float(np.quantile(shares, 0.1)) if shares.size else 1.0, limits.eps)
        return self._agreement(
            Fit(True, sharpness), "the poorest honest kernels could explain that"
        )

    def _ties_note(self, count: int) -> str:
        return f"{self._path} has {plural(count, 'tie')} that rounding could tip either way"

    def _relative_errors(self) -> tuple[float, float]:
        """Of tf's result and of this one."""
        exact, sides = (
            self._evaluation.run.results[self._path],
            (self._evaluation.tf_results[self._path], self._actual),
        )
        theirs, own = (
            residuals.measure(side, exact, lambda _, y: np.ones(1)).relative for side in sides
        )
        return theirs, own

    def _agreement(self, fit: Fit, cause: str = "", always_note: bool = False) -> Ruling:
        theirs, own = self._relative_errors()
        factor = own / max(theirs, precision(self._actual.dtype).eps / 8)
        notes = []
        if cause and (always_note or factor >= NOTED_FACTOR):
            notes.append(
                f"{self._path} has {factor:.{0 if factor >= 10 else 1}f} times tf's error: {cause}"
            )
        tf_is_worse = theirs > 16 * max(own, precision(self._actual.dtype).eps)
        return Ruling(
            True,
            "",
            theirs,
            own,
            None,
            tf_is_worse,
            notes=tuple(notes),
            sharpness=min(fit.sharpness, 1.0),
        )

    def _mismatch(
        self, reason: str = "", wrong: Array | None = None, with_figures: bool = True
    ) -> Ruling:
        evaluation, path, actual = self._evaluation, self._path, self._actual
        right, exact = evaluation.tf_results[path], evaluation.run.results[path]
        if not with_figures:
            return Ruling(False, reason, wrong=special_values_differ(actual, right))
        if margins := evaluation.margins(path, actual):
            wrong = (actual != right).reshape(-1) & ~margins.tied
            at = int(np.where(wrong, margins.needed, -1).argmax())
            needed = (
                f"would have to move by {margins.needed[at]:.1e}"
                if np.isfinite(margins.needed[at])
                else "can never give it"
            )
            margin = (
                f"Not a tie: for the answer at {list(index_of(at, actual.shape))}, the inputs of "
                f"{evaluation.run.decided[path].op} {needed}. "
                f"Rounding moves them by at most {margins.allowed[at]:.1e}."
            )
            return Ruling(False, f"{margin * bool(wrong.any())}\n{reason}".strip(), wrong=wrong)
        if not is_inexact(actual.dtype):
            return Ruling(False, f"Not a tie. {reason}", wrong=wrong)
        fit = evaluation.against_good_kernel(path, actual)
        assert fit.residual
        tf_is_off = fit.passes and evaluation.reference_is_off(path, right)
        wrong = evaluation.beyond_good_kernel(path, actual, exact) if wrong is None else wrong
        rest = np.where(wrong.reshape(actual.shape), right, actual)
        if not wrong.any() or not evaluation.against_good_kernel(path, rest, slack=3).passes:
            # The values that do not stand out are wrong too.
            return Ruling(False, reason, *self._relative_errors(), fit.sharpness, tf_is_off)
        with np.errstate(all="ignore"):
            at = int(
                np.where(
                    wrong, np.nan_to_num(np.abs(widen(actual) - widen(right))).reshape(-1), -1
                ).argmax()
            )
        y = exact.reshape(-1)[at : at + 1]
        parts = residuals.components(y)
        place = slice(at * parts.size, (at + 1) * parts.size)
        allowed = residuals.largest_expected(fit.residual.count) * float(
            evaluation.deviation(path)(place, parts).min()
        )
        theirs, own = (
            float(np.abs(widen(side.reshape(-1)[at : at + 1]) - y)[0]) for side in (right, actual)
        )
        return Ruling(
            False, reason, theirs, own, allowed, tf_is_off, index_of(at, actual.shape), wrong=wrong
        )
