"""The referee's decision: is a difference rounding, given a float64 evaluation of the call?"""

from dataclasses import dataclass

import numpy as np

from lockstep.arrays import Array, widen
from lockstep.compare.precision import Scale, chunks, precision
from lockstep.compare.tolerance import Tolerance
from lockstep.compare.values import stated_bound, tight_bound
from lockstep.compare.verdict import Ruling

MARGIN = 2.0
"""The allowance is this many times the furthest that simulated rounding moved a value."""

CANCELLATION_EPS = 64
"""A result that cancels to nothing has no size of its own to cap its allowance by. Its cap is
this many eps of the largest tensor computed on the way."""

DROWNED = 16.0
"""A value that simulated rounding moves by this many times its size counts as cancelled."""

HOPELESS = 300.0
"""An error this many times its allowance will not be explained by more simulated runs."""


@dataclass(frozen=True)
class Evidence:
    """What is known about one output, besides the two results under comparison."""

    exact: Array
    """Its value in float64."""
    spread: Array
    """For each value, the furthest that simulated rounding moved it."""
    tf_result: Array
    """Its value on `tf`. The float64 run counts only where rounding explains the gap to this."""
    operand_size: float
    drift: Array | None = None
    """How far the exact value moves with this backend's own, already accepted, inputs and state."""


class RoundingCheck:
    """Decides, for each value of one output, whether rounding explains its difference."""

    def __init__(self, expected: Array, evidence: Evidence) -> None:
        self._limits = precision(expected.dtype)
        self._expected = expected.reshape(-1)
        self._exact = evidence.exact.reshape(-1)
        self._spread = evidence.spread.reshape(-1)
        self._tf_result = evidence.tf_result.reshape(-1)
        self._drift = None if evidence.drift is None else evidence.drift.reshape(-1)
        self._least_cap = CANCELLATION_EPS * self._limits.eps * evidence.operand_size
        self._scale = Scale(evidence.exact)
        self._tight = tight_bound(expected)
        self._default = stated_bound(expected, Tolerance())
        self.hopeless = False

    def _allowances(self, part: slice) -> tuple[Array, Array, Array]:
        """What rounding can explain, the same within the cap, and where `tf` is within it."""
        exact, limits = self._exact[part], self._limits
        size = np.abs(exact)
        explained = MARGIN * self._spread[part] + limits.tight * size + limits.floor
        tf_error = np.abs(widen(self._tf_result[part]) - exact)
        trusted = np.isfinite(size) & (tf_error <= explained)
        # tf gets hardly a digit of a value that cancels. It may be lucky on a few of many.
        lost = tf_error > size / 100
        cancelled = lost | (size == 0) | (2 * lost.sum() > np.count_nonzero(size))
        # Or tf has a better formula than the defining one, as for GELU far below zero.
        cancelled |= self._spread[part] > DROWNED * size
        if self._drift is not None:
            explained = explained + self._drift[part]
        cap = np.maximum(
            limits.cap * np.maximum(size, self._scale.of(size)), cancelled * self._least_cap
        )
        return explained, np.minimum(explained, cap + limits.floor), trusted

    def agrees(self, part: slice, a: Array, b: Array) -> Array:
        """The referee's `Bound`. Where `tf` is far from float64, the default tolerance applies."""
        explained, allowed, trusted = self._allowances(part)
        exact = self._exact[part]
        # Being near the reference counts too: both may round an unstable formula alike.
        near = np.minimum(np.abs(b - exact), np.abs(b - a)) <= allowed
        ok = np.where(trusted, near & (np.abs(a - exact) <= explained), self._default(part, a, b))
        return np.asarray(ok | self._tight(part, a, b))

    def ruling(self, actual: Array) -> Ruling:
        flat = actual.reshape(-1)
        worst, largest = (-1.0, 0.0, 0.0, 0.0), np.zeros(3)
        is_wrong = untrusted = capped = reference_off = backend_off = False
        with np.errstate(all="ignore"):
            for part in chunks(flat.size):
                a, b, exact = widen(self._expected[part]), widen(flat[part]), self._exact[part]
                open_ = np.isfinite(a) & np.isfinite(b) & ~self._tight(part, a, b)
                if not open_.any():
                    continue
                explained, allowed, trusted = self._allowances(part)
                error_a, error_b = np.abs(a - exact), np.abs(b - exact)
                error = np.maximum(error_a, error_b)
                bad = open_ & trusted & ~self.agrees(part, a, b)
                is_wrong |= bool((bad & (error > explained)).any())
                capped |= bool(bad.any())
                untrusted |= bool((open_ & ~trusted).any())
                reference_off |= bool((open_ & (error_a > explained)).any())
                backend_off |= bool((open_ & ~(error_b <= explained)).any())
                moved = self._spread[part] > 0
                self.hopeless |= bool((bad & moved & (error > HOPELESS * explained)).any())
                excess = np.where(open_, np.nan_to_num(error / allowed), -1)
                i = int(excess.argmax())
                figures = excess[i], error_a[i], error_b[i], allowed[i]
                worst = max(worst, figures)
                sizes = error_a, error_b, self._limits.eps * np.abs(exact)
                largest = np.fmax(largest, [np.fmax.reduce(size) for size in sizes])
        _, off_a, off_b, allowance = map(float, worst)
        rounding: bool | None = not (is_wrong or capped)
        reason = ""
        if capped and not is_wrong:
            reason = (
                "Rounding alone could move this result that far, but that is past the referee's "
                "cap. If the computation is chaotic, state a tolerance or a mismatch_fraction."
            )
        elif untrusted and rounding:
            rounding, reason = None, "tf is further from float64 than rounding explains"
        # Either side is luckier on some values, so this compares their worst.
        far_worse = bool(rounding) and largest[0] > 16 * max(largest[1:])
        blames_reference = (reference_off and not backend_off) or far_worse
        return Ruling(rounding, reason, off_a, off_b, allowance, blames_reference)
