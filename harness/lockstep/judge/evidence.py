"""What the referee knows about one result of a call, and how a backend's values compare."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np

from lockstep.arrays import Array, is_inexact, widen
from lockstep.compare.precision import Precision, chunks, precision
from lockstep.ir import rules
from lockstep.ir.rules import Rule
from lockstep.judge import limits, residuals, ties
from lockstep.judge.noise import Kernels
from lockstep.judge.quirks import NARROW, Quirk
from lockstep.judge.residuals import Deviation, Residual, components

STATE_A_TOLERANCE = "State a tolerance, such as rtol=1e-3, to judge it without the referee."

Found = TypeVar("Found")


def found_once(find: Callable[[Any], Found]) -> functools.cached_property[Found]:
    """A cached property. Python 3.11's has one lock for all objects, so two threads that each
    judge an op of their own would take turns."""
    unlocked = functools.cached_property(find)
    vars(unlocked)["lock"] = contextlib.nullcontext()
    return unlocked


class CannotJudge(Exception):
    """A piece of evidence cannot be had."""

    def __init__(self, reason: str, remedy: str = STATE_A_TOLERANCE, is_final: bool = True) -> None:
        """It is not `is_final` after a timeout, a crash or a bug, as another try could succeed."""
        super().__init__(reason)
        self.remedy, self.is_final = remedy, is_final


class CannotAudit(CannotJudge):
    """The backend cannot run a program that an audit needs."""


class Cause(enum.Enum):
    """Something other than rounding that can change a value."""

    DECISION = enum.auto()
    OPEN_DECISION = enum.auto()
    """One whose ties cannot be tipped, and so cannot be followed."""
    SEEDED_DRAW = enum.auto()
    FRESH_DRAW = enum.auto()
    RARE_DRAW = enum.auto()
    """A fresh draw that changed nothing in the runs that were tried, though it may in another."""
    CHANGED_TABLE = enum.auto()
    NO_BOUND = enum.auto()
    """An op whose error no rule bounds."""
    QUANTISED = enum.auto()
    """An op whose kernels may each round to another step, so that only an audit can judge it."""


@dataclass(frozen=True)
class Decided:
    """The decision whose answer a result is."""

    op: str
    rule: Rule
    shape: tuple[int, ...]
    inputs: tuple[str, ...]
    """The keys of its inputs in `Exact.results`."""


@dataclass(frozen=True)
class Exact:
    """A call's run in float64."""

    results: dict[str, Array]
    causes: dict[str, dict[Cause, str]]
    """For each result, what it depends on, with the name of the first op of each such kind."""
    decided: dict[str, Decided]
    steps: int
    ops: frozenset[tuple[Rule, str]]
    """The rule and the type of each op that ran."""
    seconds: float = 0.0

    @property
    def has_sums(self) -> bool:
        return any(rule.is_sum for rule, _ in self.ops)

    @property
    def is_wide(self) -> bool:
        """Whether nothing in the call rounds to 16 bits."""
        return all(rule.kind is rules.Kind.MOVEMENT or t not in NARROW for rule, t in self.ops)


class Runs(Protocol):
    """Runs one call in several ways, each at most once. Any of them may raise `CannotJudge`.

    In a simulation every decision gets float64's own inputs, so a tie widens no allowance.
    """

    @property
    def expected(self) -> Mapping[str, Array]:
        """The reference's results, from the same arguments and variables."""

    @property
    def exact(self) -> Exact: ...

    def typical(self, kernels: Kernels) -> tuple[Mapping[str, Array], Mapping[str, float]]:
        """With good kernels: the standard deviation of each value, and of each result's slope."""

    def worst(self, kernels: Kernels, runs: int) -> Mapping[str, Array]:
        """For each value, the furthest that the poorest kernels moved it."""

    def repeated(self) -> Mapping[str, Array]:
        """How much the reference's own rounding moves each value, as a share of its size."""

    def follow_ties(
        self, kernels: Kernels, path: str, actual: Array, allowed: Array, share: float
    ) -> ties.Followed:
        """A value matches within `allowed`, plus this share of its own size."""

    def describe(self, op: str) -> str:
        """The type and the source line of the op with this name."""


@dataclass(frozen=True)
class Fit:
    """How one result fares in one measure."""

    passes: bool
    sharpness: float = 0.0
    """The smallest relative fault that would not have passed."""
    residual: Residual | None = None

    @property
    def needs_experiment(self) -> bool:
        """Whether the error is large enough to matter, in too few values to judge by its size."""
        found = self.residual
        return bool(found and found.count < limits.FEW_VALUES and found.relative > limits.HARMLESS)


def _is_like_audited(own: Residual, theirs: Residual) -> bool:
    is_near = own.largest <= limits.PEAK_MARGIN * limits.LIKE_AUDITED * theirs.largest
    return is_near and own.rms <= limits.LIKE_AUDITED * theirs.rms


@dataclass(frozen=True, eq=False)
class Evidence:
    runs: Runs
    path: str
    quirks: tuple[Quirk, ...] = ()
    """Those that its simulations allow for."""
    fused: bool = False
    tipped: Array | None = None
    """Takes the place of the float64 result, once the backend's ties are known."""
    simulations: int = 0
    """See `Kernels.runs`."""

    def replace(self, **changes: Any) -> Evidence:
        return dataclasses.replace(self, **changes)

    @property
    def expected(self) -> Array:
        return self.runs.expected[self.path]

    @property
    def exact(self) -> Array:
        return self.runs.exact.results[self.path] if self.tipped is None else self.tipped

    @property
    def precision(self) -> Precision:
        return precision(self.expected.dtype)

    @property
    def causes(self) -> Mapping[Cause, str]:
        return self.runs.exact.causes[self.path]

    @property
    def decides(self) -> bool:
        return Cause.DECISION in self.causes or Cause.OPEN_DECISION in self.causes

    @property
    def random_op(self) -> str:
        """The first that the result depends on, with its source line."""
        draws = Cause.FRESH_DRAW, Cause.RARE_DRAW, Cause.SEEDED_DRAW
        return next((self.runs.describe(self.causes[d]) for d in draws if d in self.causes), "")

    @property
    def is_large(self) -> bool:
        is_deep = self.runs.exact.steps >= limits.LARGE_GRAPH
        return is_deep and self.exact.size >= limits.LARGE_OUTPUT

    def _kernels(self, poorest: bool) -> Kernels:
        return Kernels(poorest, self.fused, self.quirks, self.simulations)

    @found_once
    def size(self) -> residuals.Unit:
        return residuals.own_size(self.exact, self.expected.dtype)

    def _where_tipped(self, errors: Array) -> Array:
        """A value that a tie changed rounds as the others do, even if float64's own did not."""
        if self.tipped is None:
            return errors
        before, after = (v.reshape(-1) for v in (self.runs.exact.results[self.path], self.tipped))
        if before.size != errors.size:  # Of complex values, by their parts.
            before, after = components(before), components(after)
        with np.errstate(all="ignore"):
            shares = errors / self.size(slice(None), np.nan_to_num(before))
            share = np.median(shares[shares > 0]) if (shares > 0).any() else 0
            least = share * self.size(slice(None), np.nan_to_num(after))
        return np.where(before == after, errors, np.maximum(errors, least))

    @found_once
    def deviation(self) -> Deviation:
        simulated = self.runs.typical(self._kernels(False))[0][self.path]
        return Deviation(self.exact, self._where_tipped(simulated), self.expected.dtype)

    @property
    def slope_deviation(self) -> float:
        return self.runs.typical(self._kernels(False))[1][self.path]

    def worst(self, runs: int = limits.WORST_RUNS[1]) -> Array:
        """For each value, the furthest that the poorest honest kernels moved it. Flat."""
        return self._where_tipped(self.runs.worst(self._kernels(True), runs)[self.path].reshape(-1))

    def _fit(self, passes: bool, sharpness: float, residual: Residual) -> Fit:
        return Fit(passes, max(sharpness, self.precision.eps / 2), residual)

    def against_yardstick(self, actual: Array, yardstick: Array, factor: float = 0) -> Fit:
        """Whether a result is about as near to float64 as another that is known to be honest.

        The other must itself look like rounding: small, and spread over its values.
        """
        own, theirs = residuals.measure_each([actual, yardstick], self.exact, self.size)
        if not factor:
            factor = limits.LIKE_LARGE_REFERENCE if self.is_large else limits.LIKE_EXACT_REFERENCE
            factor = limits.LIKE_REFERENCE if theirs.rms >= limits.HARMLESS else factor
        spread = limits.LARGE_SPREAD if self.is_large else limits.SPREAD
        peak = max(spread * theirs.rms, limits.YARDSTICK_EPS * self.precision.eps)
        usable = theirs.rms < limits.YARDSTICK_ERROR and theirs.largest < peak
        most = limits.PEAK_MARGIN * factor
        near = own.rms <= factor * theirs.rms and own.largest <= most * theirs.largest
        # One value that cancels to almost nothing can be most of the RMS, in its own small unit.
        near = near and own.relative <= most * theirs.relative
        near = near and self._is_typically_near(actual, yardstick)
        sharpness = min(factor * theirs.rms / max(own.signal, 1e-300), most * theirs.relative)
        return self._fit(usable and near, sharpness, own)

    def _is_typically_near(self, actual: Array, yardstick: Array) -> bool:
        """One ill-conditioned value can be most of the yardstick's error, and excuses no other."""
        exact = residuals.sampled(components(self.exact))
        quartiles = []
        for side in (actual, yardstick):
            e, y = residuals.errors(residuals.sampled(components(side)), exact, slice(None))
            quartiles.append(np.quantile(np.abs(e) / self.size(slice(None), y), (0.25, 0.5, 0.75)))
        most = limits.PEAK_MARGIN * limits.LIKE_LARGE_REFERENCE * quartiles[1]
        return bool(
            (quartiles[0] <= np.maximum(most, limits.YARDSTICK_EPS * self.precision.eps)).all()
        )

    def is_unchecked(self, actual: Array, *honest: Array) -> bool:
        """Whether it has a value of its own where float64 has NaN or an infinity, and so no say."""
        if not is_inexact(actual.dtype) or (known := np.isfinite(self.exact)).all():
            return False
        own, room = widen(actual[~known]), max(limits.HARMLESS, self.precision.eps)
        near = (np.isclose(own, widen(other[~known]), room, 0) for other in honest)
        return not functools.reduce(np.logical_or, near, ~np.isfinite(own)).all()

    def against_repeats(self, actual: Array) -> Fit:
        """For a large model: the same, with each value's error measured against how much the
        reference's own rounding moves that value."""
        if actual.itemsize < 4 or (shares := self.runs.repeated().get(self.path)) is None:
            return Fit(False)
        typical = max(float(np.median(residuals.sampled(shares))), self.precision.eps / 4)
        if not (typical < limits.HARMLESS and shares.max() < limits.YARDSTICK_ERROR):
            return Fit(False)
        own = residuals.measure(
            actual, self.exact, lambda at, y: np.maximum(shares[at], typical) * self.size(at, y)
        )
        factor = limits.LIKE_LARGE_REFERENCE
        passes = max(own.rms, own.largest / limits.SPREAD) <= factor
        return self._fit(passes, factor / max(own.signal, 1e-300), own)

    def against_good_kernel(
        self, actual: Array, base: Array | None = None, slack: float = 1
    ) -> Fit:
        """Whether the error is no larger than a good kernel's: as a whole, in each value, and in
        how much of it goes along with the result. `base` stands in for the float64 result."""
        own = residuals.measure(actual, self.exact if base is None else base, self.deviation)
        limit = slack * limits.rms_expected(own.count)
        # A few runs may have been lucky. Errors that are independent give at least this slope.
        least = 1 / (own.signal * math.sqrt(own.count)) if own.signal else 0.0
        slope = limits.DEVIATIONS * max(self.slope_deviation, least) + self.precision.eps / 4
        passes = own.rms <= limit and own.largest <= slack * limits.largest_expected(own.count)
        sharpness = min(limit / max(own.signal, 1e-300), slack * slope if own.signal else math.inf)
        return self._fit(passes and abs(own.slope) <= slack * slope, sharpness, own)

    def _beyond(self, actual: Array, base: Array, allowed: residuals.Unit) -> Array:
        flat, base = components(actual), components(base)
        mask = np.empty(flat.size, bool)
        with np.errstate(all="ignore"):
            for part in chunks(flat.size):
                e, y = residuals.errors(flat, base, part)
                mask[part] = np.abs(e) > allowed(part, y)
        return np.asarray(mask.reshape(actual.size, -1).any(1)) if flat.size > actual.size else mask

    def beyond_good_kernel(self, actual: Array, base: Array | None = None) -> Array:
        """A flat mask of the values that are too far from `base`, or float64, on their own."""
        limit = limits.largest_expected(components(actual).size)
        base = self.exact if base is None else base
        return self._beyond(actual, base, lambda part, y: limit * self.deviation(part, y))

    def errs_like(self, actual: Array, honest: Array) -> bool:
        """Whether its errors are no larger than those of an honest result, which are mostly small.

        In a deep 16-bit model a few values near zero are visibly off on every backend.
        """
        own, theirs = residuals.measure_each([actual, honest], self.exact, self.size)
        return _is_like_audited(own, theirs) and limits.LIKE_AUDITED * theirs.rms <= limits.BLUNT

    def errs_like_as_a_whole(self, actual: Array, honest: Array) -> float:
        """The same for a large model, whose errors need only be small beside its whole result.

        In bfloat16, Whisper's encoder is off by 5% in a typical value and by 3% as a whole, in
        PyTorch too. Returns the share of the result that this allows, or 0 if it does not pass.
        """
        if not self.is_large:
            return 0
        own, theirs = residuals.measure_each([actual, honest], self.exact, self.size)
        most = min(limits.LIKE_AUDITED * theirs.relative, limits.BLUNT)
        return most * (_is_like_audited(own, theirs) and own.relative <= most)

    def is_visibly_off(self, actual: Array, base: Array, least: float = 0) -> bool:
        """Whether any value is off by a share that no allowance may hide, and by over `least`.

        One near zero is measured against its neighbours, of which it is often a difference. An
        error that is harmless beside the largest value does not count, unless that may be a mask.
        """
        sizes = np.abs(residuals.sampled(components(self.exact)))
        least = max(least, limits.HARMLESS * min(sizes[np.isfinite(sizes)].max(initial=0), 1))

        def allowed(part: slice, y: Array) -> Array:
            neighbours = self.size(part, y) - np.abs(y)
            size = np.abs(y) + limits.DEVIATIONS * neighbours
            return np.asarray(np.maximum(limits.BLUNT * size, least))

        return bool(self._beyond(actual, base, allowed).any())

    def lost_to(self, quirks: tuple[Quirk, ...]) -> Array:
        """How much further these quirks can move each value than the poorest kernels can."""
        more = self.replace(quirks=quirks).worst() - self.worst()
        return np.asarray(limits.POOREST_MARGIN * np.maximum(more, 0))

    def beyond_poorest_kernel(
        self, actual: Array, runs: int = limits.WORST_RUNS[1], factor: float = limits.POOREST_MARGIN
    ) -> Array:
        """A flat mask of the values that are further from float64, and from the reference, than
        this many times what the poorest kernels did."""
        if runs > limits.WORST_RUNS[0]:
            # More runs only clear more values, and in a large call they are slow.
            if not (mask := self.beyond_poorest_kernel(actual, limits.WORST_RUNS[0], factor)).any():
                return mask
        flat, worst, mask = actual.reshape(-1), self.worst(runs), np.empty(actual.size, bool)
        exact, expected, own = self.exact.reshape(-1), self.expected.reshape(-1), self.precision
        with np.errstate(all="ignore"):
            for part in chunks(flat.size):
                b, y, a = widen(flat[part]), widen(exact[part]), widen(expected[part])
                least = max(own.tight, own.eps) * np.abs(y) + own.floor
                allowed = factor * (worst[part] + least / 2)
                # A backend may share an unstable formula with the reference, and round alike.
                near = (np.abs(b - y) <= allowed) | (
                    (np.abs(b - a) <= allowed) & (np.abs(a - y) <= allowed)
                )
                mask[part] = ~near & (b != a) & np.isfinite(b) & np.isfinite(a)
        return mask

    def is_far_off(self, actual: Array) -> bool:
        """A first look at the poorest kernels moves a few of many values hardly at all, by luck.

        So either many values must be far beyond it, or one beyond what it does to most values.
        """
        worst = self.worst(runs := limits.WORST_RUNS[0])
        beyond = self.beyond_poorest_kernel(actual, runs, limits.FAR_OFF) & (worst > 0)
        if beyond.mean() > limits.FAR_OFF_SHARE:
            return True
        gaps = np.abs(widen(actual.reshape(-1)[beyond]) - self.exact.reshape(-1)[beyond])
        return bool((gaps > limits.FAR_OFF * np.median(residuals.sampled(worst))).any())

    @found_once
    def reference_is_off(self) -> bool:
        """Whether its result is further from float64 than even the poorest kernel's could be."""
        plain, own = self.replace(tipped=None, quirks=()), self.precision
        if plain.against_good_kernel(self.expected, slack=limits.DEVIATIONS).passes:
            return False
        with np.errstate(all="ignore"):
            gaps = np.abs(widen(self.expected) - plain.exact).reshape(-1)
            least = max(own.tight, own.eps) * np.abs(plain.exact).reshape(-1) + own.floor
            beyond = gaps > limits.POOREST_MARGIN * plain.worst() + least
        if beyond.any() and Cause.DECISION in self.causes:
            beyond &= plain.follow_ties(self.expected, poorest=True).wrong
        return bool(beyond.any())

    def margins(self, actual: Array) -> ties.Margins | None:
        """For a result that is a decision's answer: how near each one is to being right. Flat."""
        if not (decided := self.runs.exact.decided.get(self.path)):
            return None
        inputs = [self.runs.exact.results[key] for key in decided.inputs]
        deviations = self.runs.typical(self._kernels(False))[0]
        allowances = [
            limits.TIE_DEVIATIONS * deviations[key].reshape(value.shape)
            if key in deviations
            else np.zeros(())
            for key, value in zip(decided.inputs, inputs, strict=True)
        ]
        found = ties.margins(decided.rule, actual.reshape(decided.shape), inputs, allowances)
        return ties.Margins(*found, any_order=decided.rule in rules.UNSTABLE_SORTS)

    def explain_by_ties(self, actual: Array, suspects: Array, may_be_poor: bool) -> ties.Followed:
        """Whether ties give the `suspects`. No other value is wrong, or doubtful unless mixed.

        Ties that only the poorest kernels have count if the backend `may_be_poor`. Otherwise they
        leave doubt, and so do ties so wide that almost any answer is one.
        """
        for poorest in (False, True):
            followed = self.follow_ties(actual, poorest)
            wrong = followed.wrong & suspects
            doubtful = (followed.doubtful & suspects) | followed.mixed
            if not (wrong.any() or doubtful.any()):
                is_fair = followed.reach <= limits.BLUNT and (may_be_poor or not poorest)
                return dataclasses.replace(followed, wrong=wrong, doubtful=suspects & (not is_fair))
        if Cause.OPEN_DECISION in self.causes and not is_inexact(actual.dtype):
            # A simulation cannot reorder equal keys, but it does tip the other open decisions.
            sorts = any(rule in rules.UNSTABLE_SORTS for rule, _ in self.runs.exact.ops)
            is_open = wrong & (sorts or self.worst() > 0)
            wrong, doubtful = wrong & ~is_open, doubtful | is_open
        return dataclasses.replace(followed, wrong=wrong, doubtful=doubtful)

    def follow_ties(self, actual: Array, poorest: bool) -> ties.Followed:
        """What the call's ties can make of the result, with good kernels or the poorest ones."""
        allowed, share = np.zeros(()), 0.0
        if is_inexact(actual.dtype):
            limit = limits.largest_expected(actual.size)
            with np.errstate(all="ignore"):
                y = np.nan_to_num(components(self.exact))
                allowed = limit * self.deviation(slice(None), y).reshape(actual.size, -1).max(1)
                share = limit * self.deviation.typical_share
                if poorest:
                    worst = limits.POOREST_MARGIN * self.worst()
                    shares = worst / self.size(slice(None), np.nan_to_num(self.exact.reshape(-1)))
                    allowed, share = np.maximum(allowed, worst), max(share, np.median(shares))
        return self.runs.follow_ties(self._kernels(poorest), self.path, actual, allowed, share)
