"""The referee's evidence on one call, and its tests of one result against that evidence.

Each piece of evidence is computed in TensorFlow's worker, when a test first needs it.
"""

from __future__ import annotations

import copy
import functools
import math
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from lockstep import console
from lockstep.arrays import Array, widen
from lockstep.compare import residuals, ties
from lockstep.compare.precision import chunks, precision
from lockstep.compare.residuals import Deviation, Residual, components
from lockstep.model import error_model, float64, repeats
from lockstep.model.stablehlo_ops import kinds_of
from lockstep.outcome import Failure, Outcome
from lockstep.record.call import Call, results_by_path

if TYPE_CHECKING:
    from lockstep.engine.session import Session

TYPICAL_RUNS, FEW_RUNS = 6, 2
"""Simulated runs of a good kernel: as a rule, and for one sum or softmax of a large tensor. Most of
that error is added to the op's result, in draws of nearly one size, so more runs add little."""

WORST_RUNS = 2, 16
"""Simulated runs of the poorest kernels: for a first look, and at most."""

HOPELESS = 60.0
"""An error this many times the poorest kernel's is a mismatch with no need for an audit."""

TIE_DEVIATIONS = 6.0
"""A decision's input may be this many standard deviations from its float64 value."""

LARGE_OUTPUT, LARGE_GRAPH = 100_000, 100
"""The values in a result, and the ops in a call, from which a simulation takes minutes."""

LARGE_FACTOR = 8.0
"""How many times TensorFlow's error a large float32 model may have. IREE has five times."""

SPREAD = 25
"""In a real kernel's result, the largest error is at most this many times the typical one."""

FEW_VALUES = 16
"""With fewer, the size of an error says little: by luck alone, honest sums differ tenfold."""

HARMLESS = 1e-5
"""A relative error below this is far below any fault that matters."""

SILENT_SECONDS = 3.0


class CannotDecide(Exception):
    def __init__(self, reason: str, gave_up: bool = False) -> None:
        super().__init__(reason)
        self.gave_up = gave_up


class Budget:
    """The referee's time for one call. Once that runs long, it says what it is doing."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._deadline = seconds, math.inf
        self._timer: threading.Timer | None = None
        self._lines: list[str] = []
        self._speaking = False

    def begin(self, subject: str) -> None:
        """`subject` says how far off a result is, which is the first thing to print."""
        self._lines = [subject]
        if not self._timer:
            self._deadline = time.monotonic() + self._seconds
            self._timer = threading.Timer(SILENT_SECONDS, self._speak)
            self._timer.name, self._timer.daemon = "lockstep", True
            self._timer.start()

    def _speak(self) -> None:
        self._speaking, lines, self._lines = True, self._lines, []
        for line in lines:
            console.progress(f"lockstep: {line}")

    def left(self, doing: str = "") -> float:
        """The seconds that are left for the next step."""
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise CannotDecide(f"it used up --referee_timeout={self._seconds:g}", gave_up=True)
        if doing:
            self._lines = [*self._lines[:1], f"the referee is {doing}"]
            if self._speaking:
                self._speak()
        return seconds

    def end(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer.join()
        if self._speaking:
            console.progress.clear()


@dataclass(frozen=True)
class Fit:
    """How one result fares in one test."""

    passes: bool
    sharpness: float = 0.0
    residual: Residual | None = None

    @property
    def needs_experiment(self) -> bool:
        """Whether the error is large enough to matter, in too few values to judge by its size."""
        found = self.residual
        return bool(found and found.count < FEW_VALUES and found.relative > HARMLESS)


class Evaluation:
    """A call in float64, from one backend's own arguments and variables."""

    def __init__(
        self,
        session: Session,
        call: Call,
        backend: str,
        budget: Budget,
        tf_outcome: Outcome | None = None,
        rounded: Collection[int] | None = None,
    ) -> None:
        """`rounded` is given for one op of an audit: the slots that hold an earlier op's result."""
        self.session, self.call, self.backend, self.budget = session, call, backend, budget
        self._tf_outcome, self._rounded, self._quiet = (
            tf_outcome,
            rounded or (),
            rounded is not None,
        )
        self._worst: dict[int, dict[str, Array]] = {}
        self._deviations: dict[str, Deviation] = {}
        self._regroups = False
        self._exact: float64.Exact | CannotDecide | None = None

    def _perform(self, doing: str, task: Callable[..., Any], *args: Any) -> Any:
        seconds = self.budget.left("" if self._quiet else doing)
        kept = self._exact.results.values() if isinstance(self._exact, float64.Exact) else ()
        values = self.call.values(self.backend)
        result = self.session.in_tensorflow(
            task, self.call, self.backend, values, *args, seconds=seconds, keep=kept
        )
        if isinstance(result, Failure):
            self.budget.left()
            reason = f"TensorFlow cannot run it in float64 ({result.summary})"
            raise CannotDecide(reason, gave_up=not result.error)
        if isinstance(result, str):
            raise CannotDecide(result)
        return result

    @property
    def run(self) -> float64.Exact:
        if self._exact is None:
            try:
                self._exact = self._perform("running the call in float64", float64.exact)
            except CannotDecide as error:
                self._exact = error
        if isinstance(self._exact, CannotDecide):
            raise self._exact
        return self._exact

    @functools.cached_property
    def tf_results(self) -> dict[str, Array]:
        outcome = self._tf_outcome or self.session.run_on_tf(self.call, self.backend)
        if outcome.failure:
            raise CannotDecide(
                f"tf gives no result to check float64 against ({outcome.failure.summary})"
            )
        return results_by_path(self.call.graph, outcome)

    @functools.cached_property
    def _typical(self) -> tuple[dict[str, Array], dict[str, float]]:
        graph, values = self.call.graph, self.call.values(self.backend)
        sizes = (v.size for v in (*values, *self.run.results.values()) if v is not None)
        is_sum = self.run.steps <= 2 and kinds_of(graph) & (error_model.SUMS | {"Softmax"})
        runs = FEW_RUNS if is_sum and max(sizes) >= 10 * LARGE_OUTPUT else TYPICAL_RUNS
        arguments = self.run, self._rounded, runs, self._regroups
        return self._perform("simulating a good kernel", float64.typical_errors, *arguments)  # type: ignore[no-any-return]

    @functools.cached_property
    def regrouped(self) -> Evaluation:
        """The same call, where a good kernel may also do a chain of additions in another order,
        or add a product before it is rounded."""
        other = copy.copy(self)
        other._regroups, other._deviations = True, {}
        vars(other).pop("_typical", None)
        return other

    @functools.cached_property
    def _shares(self) -> dict[str, Array]:
        doing = "measuring TensorFlow's own rounding"
        return self._perform(doing, repeats.rounding_shares, self.tf_results)  # type: ignore[no-any-return]

    def is_large(self, path: str) -> bool:
        return self.run.results[path].size >= LARGE_OUTPUT and self.run.steps >= LARGE_GRAPH

    def deviation(self, path: str) -> Deviation:
        if path not in self._deviations:
            dtype = self.tf_results[path].dtype
            self._deviations[path] = Deviation(
                self.run.results[path], self._typical[0][path], dtype
            )
        return self._deviations[path]

    def worst(self, path: str, runs: int) -> Array:
        """For each value, the furthest that the poorest honest kernels moved it. Flat."""
        if runs not in self._worst:
            arguments = self.run, self._rounded, range(runs)
            self._worst[runs] = self._perform(
                "simulating the poorest kernels", float64.worst_errors, *arguments
            )
        return self._worst[runs][path].reshape(-1)

    def against_yardstick(
        self, path: str, actual: Array, yardstick: Array, factor: float = 0
    ) -> Fit:
        """Whether a result is about as near to float64 as another that is known to be honest.

        The other must itself look like rounding: small, and spread over its values.
        """
        exact, eps = self.run.results[path], precision(actual.dtype).eps
        unit = residuals.own_size(exact, actual.dtype)
        own, theirs = (residuals.measure(side, exact, unit) for side in (actual, yardstick))
        # Far below any fault that matters, kernels differ by more: IREE's matmul by three times.
        # In a large model that grows to five times, and some values are far worse than the rest.
        is_large = self.is_large(path)
        factor = factor or (1.5 if theirs.rms >= HARMLESS else LARGE_FACTOR if is_large else 4.0)
        spread = 4 * SPREAD if is_large else SPREAD
        usable = theirs.rms < 0.01 and theirs.largest < max(spread * theirs.rms, 8 * eps)
        near = own.rms <= factor * theirs.rms and own.largest <= 1.5 * factor * theirs.largest
        # One value that cancels to almost nothing can be most of the RMS, in its own small unit.
        whole = 1.5 * factor * theirs.relative
        near = near and own.relative <= whole
        sharpness = min(factor * theirs.rms / max(own.signal, 1e-300), whole)
        return Fit(usable and near, max(sharpness, eps / 2), own)

    def against_repeats(self, path: str, actual: Array) -> Fit:
        """For a large model: the same test, with each value's error measured against how much
        TensorFlow's own rounding moves that value."""
        exact, eps = self.run.results[path], precision(actual.dtype).eps
        if actual.itemsize < 4 or (shares := self._shares.get(path)) is None:
            return Fit(False)
        typical = max(float(np.median(shares[:: shares.size // 4096 + 1])), eps / 4)
        if not (typical < HARMLESS and shares.max() < 0.01):
            return Fit(False)
        size = residuals.own_size(exact, actual.dtype)
        own = residuals.measure(
            actual, exact, lambda part, y: np.maximum(shares[part], typical) * size(part, y)
        )
        passes = max(own.rms, own.largest / SPREAD) <= LARGE_FACTOR
        return Fit(passes, max(LARGE_FACTOR / max(own.signal, 1e-300), eps / 2), own)

    def against_good_kernel(
        self, path: str, actual: Array, base: Array | None = None, slack: float = 1
    ) -> Fit:
        """Whether the error is no larger than a good kernel's: as a whole, in each value, and in
        how much of it goes along with the result. `base` stands in for the float64 result."""
        base = self.run.results[path] if base is None else base
        own, eps = (
            residuals.measure(actual, base, self.deviation(path)),
            precision(actual.dtype).eps,
        )
        limit = slack * (1.35 + 1.5 / math.sqrt(own.count))
        # A few runs may have been lucky. Errors that are independent give at least this slope.
        least = 1 / (own.signal * math.sqrt(own.count)) if own.signal else 0.0
        slope_limit = slack * (4 * max(self._typical[1][path], least) + eps / 4)
        passes = own.rms <= limit and own.largest <= slack * residuals.largest_expected(own.count)
        sharpness = min(limit / max(own.signal, 1e-300), slope_limit if own.signal else math.inf)
        return Fit(passes and abs(own.slope) <= slope_limit, max(sharpness, eps / 2), own)

    def beyond_good_kernel(self, path: str, actual: Array, base: Array, slack: float = 1) -> Array:
        """A flat mask of the values that are too far from `base` on their own."""
        flat, base, deviation = components(actual), components(base), self.deviation(path)
        limit, mask = (
            slack * residuals.largest_expected(max(flat.size, 1)),
            np.empty(flat.size, bool),
        )
        with np.errstate(all="ignore"):
            for part in chunks(flat.size):
                e, y = residuals.errors(flat, base, part)
                mask[part] = np.abs(e) > limit * deviation(part, y)
        return np.asarray(mask.reshape(actual.size, -1).any(1)) if flat.size > actual.size else mask

    def beyond_poorest_kernel(
        self, path: str, actual: Array, runs: int, factor: float = 2
    ) -> Array:
        """A flat mask of the values that are further from float64, and from `tf`, than this many
        times what the poorest kernels did."""
        if runs > WORST_RUNS[0] and actual.size >= LARGE_OUTPUT and runs not in self._worst:
            # More runs only clear more values, and on a large tensor they are slow.
            mask = self.beyond_poorest_kernel(path, actual, WORST_RUNS[0], factor)
            if not mask.any():
                return mask
        flat, worst, mask = actual.reshape(-1), self.worst(path, runs), np.empty(actual.size, bool)
        exact, from_tf = (v.reshape(-1) for v in (self.run.results[path], self.tf_results[path]))
        limits = precision(actual.dtype) if exact.dtype.kind in "fc" else None
        with np.errstate(all="ignore"):
            for part in chunks(flat.size):
                b, y, a = widen(flat[part]), widen(exact[part]), widen(from_tf[part])
                least = max(limits.tight, limits.eps) * np.abs(y) + limits.floor if limits else 0
                allowed = factor * (worst[part] + least / 2)
                # A backend may share an unstable formula with tf, and round it the same way.
                near = (np.abs(b - y) <= allowed) | (
                    (np.abs(b - a) <= allowed) & (np.abs(a - y) <= allowed)
                )
                mask[part] = ~near & (b != a) & np.isfinite(b) & np.isfinite(a)
        return mask

    def is_hopeless(self, path: str, actual: Array) -> bool:
        """A first look at the poorest kernels moves a few of many values hardly at all, by luck.

        So either many values must be far beyond it, or one beyond what it does to most values.
        """
        worst = self.worst(path, WORST_RUNS[0])
        beyond = self.beyond_poorest_kernel(path, actual, WORST_RUNS[0], HOPELESS) & (worst > 0)
        if 4 * beyond.sum() > beyond.size:
            return True
        gaps = np.abs(
            widen(actual.reshape(-1)[beyond]) - self.run.results[path].reshape(-1)[beyond]
        )
        return bool((gaps > HOPELESS * np.median(worst[:: worst.size // 4096 + 1])).any())

    def slope_deviation(self, path: str) -> float:
        return self._typical[1][path]

    @property
    def has_tf_results(self) -> bool:
        try:
            return bool(self.tf_results)
        except CannotDecide:
            return False

    def reference_is_off(self, path: str, result: Array) -> bool:
        """Whether tf's result is further from float64 than even the poorest kernel's could be."""
        exact = self.run.results[path]
        if self.against_good_kernel(path, result, slack=4).passes:
            return False
        limits, worst = precision(result.dtype), self.worst(path, WORST_RUNS[1])
        with np.errstate(all="ignore"):
            gaps, size = (np.abs(v).reshape(-1) for v in (widen(result) - exact, exact))
            return bool(
                (gaps > 2 * worst + max(limits.tight, limits.eps) * size + limits.floor).any()
            )

    def hangs_on_tie(self, path: str) -> Array:
        """A flat mask of the values that a simulated run moved by far more than rounding does."""
        worst, result = self.worst(path, WORST_RUNS[1]), self.tf_results[path]
        if result.dtype.kind in "biu":
            return np.asarray(worst > 0)
        size = residuals.own_size(self.run.results[path], result.dtype)(
            slice(None), self.run.results[path].reshape(-1)
        )
        return np.asarray(worst > 8 * np.median(worst / size) * size)

    def margins(self, path: str, actual: Array) -> ties.Margins | None:
        """For a result that is a decision's answer: how near each one is to being right. Flat."""
        if not (decided := self.run.decided.get(path)):
            return None
        inputs = [self.run.results[key] for key in decided.inputs]
        deviations = self._typical[0]
        allowances = [
            TIE_DEVIATIONS * deviations[key].reshape(value.shape)
            if key in deviations
            else np.zeros(())
            for key, value in zip(decided.inputs, inputs, strict=True)
        ]
        found = ties.margins(decided.op, actual.reshape(decided.shape), inputs, allowances)
        return ties.Margins(found.needed.reshape(-1), found.allowed.reshape(-1))


def special_values_differ(a: Array, b: Array) -> Array:
    """A flat mask of where NaN or an infinity is on one side only."""
    a, b = a.reshape(-1), b.reshape(-1)
    mask = np.empty(a.size, bool)
    for part in chunks(a.size):
        x, y = (components(widen(side[part])).reshape(mask[part].size, -1) for side in (a, b))
        same = (x == y) | (np.isnan(x) & np.isnan(y)) | (np.isfinite(x) & np.isfinite(y))
        mask[part] = ~same.all(1)
    return mask
