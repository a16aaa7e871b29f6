"""The NumPy kernels of the ops that work on each value alone, with their results at the edges."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import scipy.special

from lockstep.arrays import Array, dtype_named, is_inexact, widen
from lockstep.sources.stablehlo import reducing
from lockstep.sources.stablehlo.instructions import Instruction
from lockstep.sources.stablehlo.modules import sizes_of

Kernel = Callable[..., Any]
"""Takes the instruction and then its operands. Returns an array, or a list of them."""


def _as_declared(own: Instruction, *inputs: Array) -> list[Array]:
    """For an op that depends on the width of its floats."""
    pairs = zip(inputs, own.operands, strict=True)
    return [x.astype(dtype_named(operand.spec.dtype)) for x, operand in pairs]


def _unsigned(x: Array) -> Array:
    return np.asarray(x).view(f"u{x.itemsize}")


def _complex(x: Array, y: Array) -> Array:
    return np.stack(np.broadcast_arrays(x, y), -1).view(f"c{2 * x.itemsize}")[..., 0]


def _divide_complex(x: Array, y: Array) -> Any:
    """As C does. NumPy ignores the sign of a zero divisor, and gives NaN for some infinities."""
    plain = np.where((y == 0) & np.signbit(y.real), -x, x) / y
    parts = (np.copysign(np.isinf(part), part) for part in (x.real, x.imag))
    direction = _complex(*parts) * np.conj(y)
    is_lost = np.isnan(plain.real) & np.isnan(plain.imag) & np.isinf(x) & np.isfinite(y)
    found = np.where(is_lost, _complex(np.inf * direction.real, np.inf * direction.imag), plain)
    return np.where(np.isfinite(x) & np.isinf(y), 0, found)


def _divide(x: Array, y: Array) -> Any:
    if y.dtype.kind == "c":
        return _divide_complex(x, y)
    if is_inexact(x.dtype):
        return x / y
    safe = np.where(y == 0, 1, y).astype(y.dtype)
    return np.where(y == 0, ~np.zeros_like(x), (x - _remainder(x, safe)) // safe)


def _remainder(x: Array, y: Array) -> Any:
    if is_inexact(x.dtype):
        return np.fmod(x, y)
    # The least integer over -1 overflows.
    return np.where(y == 0, x, np.fmod(x, np.where((y == 0) | (y == -1), 1, y).astype(y.dtype)))


def _power(x: Array, y: Array) -> Any:
    if is_inexact(x.dtype):
        return np.power(widen(x), widen(y))
    inverse = np.where(np.abs(x) == 1, np.where(y % 2, x, 1), 0).astype(x.dtype)
    return np.where(y < 0, inverse, np.power(x, np.maximum(y, 0)))


def _extreme(pick: np.ufunc, sign: int) -> Callable[..., Any]:
    """Of two zeros, +0 is the larger. NumPy gives either."""

    def kernel(x: Array, y: Array) -> Any:
        if x.dtype.kind != "f":
            return pick(x, y)
        return np.where((x == 0) & (y == 0), sign * (sign * x + sign * y), pick(x, y))

    return kernel


_maximum, _minimum = _extreme(np.maximum, 1), _extreme(np.minimum, -1)


def _odd(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """SciPy gives +0 for -0."""
    return lambda x: np.where(x == 0, x, function(x))


def _on_one_side(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """On a branch cut, NumPy takes the side that a zero's sign gives. CHLO takes that of +0."""
    return lambda x: function(x + 0 if x.dtype.kind == "c" else x)


def _digamma(x: Array) -> Any:
    return np.where(x == 0, np.nan, scipy.special.digamma(x))


def _zeta(x: Array, q: Array) -> Any:
    """At a pole, CHLO gives infinity only if both sides rise. SciPy always does."""
    at_pole = np.where((x % 2 == 0) | (x == 1), np.inf, np.nan)
    return np.where((q <= 0) & (q == np.floor(q)), at_pole, scipy.special.zeta(x, q))


def _polygamma(n: Array, x: Array) -> Any:
    higher = (2 * (n % 2) - 1) * scipy.special.gamma(n + 1) * _zeta(n + 1, x)
    return np.where((n < 0) | (n != np.floor(n)), np.nan, np.where(n == 0, _digamma(x), higher))


def _atan2(y: Array, x: Array) -> Any:
    if x.dtype.kind != "c":
        return np.arctan2(y, x)
    return -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y))


def _sign(x: Array) -> Any:
    return np.where(x == 0, x, x / np.abs(x) if x.dtype.kind == "c" else np.sign(x))


def _round_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _shift(shift: Callable[[Array, Array], Any], keeps_sign: bool = False) -> Kernel:
    def kernel(x: Array, y: Array) -> Any:
        width, amount = 8 * x.itemsize, _unsigned(y)
        bits = np.asarray(x).view(f"i{x.itemsize}") if keeps_sign else _unsigned(x)
        shifted = shift(bits, np.minimum(amount, width - 1).astype(bits.dtype))
        return np.where(keeps_sign | (amount < width), shifted, 0).astype(x.dtype)

    return kernel


def _leading_zeros(x: Array) -> Any:
    bits = _unsigned(x)
    for step in range(x.itemsize.bit_length() + 2):
        bits = bits | bits >> 2**step
    return 8 * x.itemsize - np.bitwise_count(bits).astype(np.int32)


_DIRECTIONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "GE": np.greater_equal,
    "GT": np.greater,
    "LE": np.less_equal,
    "LT": np.less,
}


def _compare(own: Instruction, x: Array, y: Array) -> Any:
    if own.attrs.get("compare_type") == "TOTALORDER" and x.dtype.kind == "f":
        x, y = total_order(x), total_order(y)
    return _DIRECTIONS[own.attrs["comparison_direction"]](x, y)


def total_order(x: Array) -> Array:
    """Integers that are ordered as -NaN < -inf < -0 < +0 < inf < NaN."""
    bits = np.asarray(x).view(f"i{x.itemsize}")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _bitcast(own: Instruction, x: Array) -> Any:
    (x,), dtype = _as_declared(own, x), dtype_named(own.results[0].spec.dtype)
    shape = x.shape if dtype.itemsize == x.itemsize else sizes_of(own.results[0].spec)
    return np.ascontiguousarray(x).reshape(-1).view(dtype).reshape(shape)


def _reduce_precision(own: Instruction, x: Array) -> Any:
    digits, most = own.attrs["mantissa_bits"] + 1, 2 ** (min(own.attrs["exponent_bits"], 11) - 1)
    fraction, exponent = np.frexp(widen(x))
    if digits == 1:  # With no mantissa, the last bit that a tie makes even is the exponent's.
        fraction = np.where(
            (np.abs(fraction) == 0.75) & (exponent % 2 == 0), fraction / 1.5, fraction
        )
    y = np.ldexp(np.rint(np.ldexp(fraction, min(digits, 53))), exponent - min(digits, 53))
    if own.attrs["exponent_bits"] >= ml_dtypes.finfo(own.results[0].spec.dtype).nexp:
        return y
    y = np.where(np.abs(y) >= np.ldexp(1.0, most), np.copysign(np.inf, y), y)
    return np.where(np.abs(y) < np.ldexp(1.0, 2 - most), np.copysign(0.0, y), y)


def _plain(function: Callable[..., Any]) -> Kernel:
    return lambda _, *inputs: function(*inputs)


def _in_float64(function: Callable[..., Any]) -> Kernel:
    return lambda _, *inputs: function(*map(widen, inputs))


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **reducing.UFUNCS,
    "abs": np.abs,
    "ceil": np.ceil,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    "complex": _complex,
    "convert": lambda x: x,
    "count_leading_zeros": _leading_zeros,
    "divide": _divide,
    "floor": np.floor,
    "imag": np.imag,
    "is_finite": np.isfinite,
    "maximum": _maximum,
    "minimum": _minimum,
    "negate": np.negative,
    "not": np.invert,
    "popcnt": lambda x: np.bitwise_count(_unsigned(x)),
    "power": _power,
    "real": np.real,
    "remainder": _remainder,
    "round_nearest_afz": _round_away,
    "round_nearest_even": np.rint,
    "select": np.where,
    "shift_left": _shift(np.left_shift),
    "shift_right_arithmetic": _shift(np.right_shift, keeps_sign=True),
    "shift_right_logical": _shift(np.right_shift),
    "sign": _sign,
    "subtract": np.subtract,
}


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "stablehlo.atan2": _atan2,
    "stablehlo.cbrt": lambda x: x ** (1 / 3) if x.dtype.kind == "c" else np.cbrt(x),
    "stablehlo.cosine": np.cos,
    "stablehlo.exponential": np.exp,
    "stablehlo.exponential_minus_one": np.expm1,
    "stablehlo.log": np.log,
    "stablehlo.log_plus_one": np.log1p,
    "stablehlo.logistic": lambda x: 1 / (1 + np.exp(-x)),
    "stablehlo.rsqrt": lambda x: _divide(np.ones_like(x), np.sqrt(x)),
    "stablehlo.sine": np.sin,
    **{f"stablehlo.{name}": getattr(np, name) for name in ("sqrt", "tan", "tanh")},
    **{
        f"chlo.{name}": getattr(np, name) for name in "atan atanh conj cosh sinh square tan".split()
    },
    **{f"chlo.{name}": _on_one_side(getattr(np, name)) for name in "acos acosh asin asinh".split()},
    "chlo.bessel_i1e": _odd(scipy.special.i1e),
    "chlo.digamma": _digamma,
    "chlo.erf": scipy.special.erf,
    "chlo.erf_inv": _odd(scipy.special.erfinv),
    "chlo.erfc": scipy.special.erfc,
    "chlo.lgamma": lambda x: np.where(np.isinf(x), np.inf, scipy.special.gammaln(x)),
    "chlo.zeta": _zeta,
    "chlo.polygamma": _polygamma,
    "chlo.is_inf": np.isinf,
    "chlo.is_neg_inf": np.isneginf,
    "chlo.is_pos_inf": np.isposinf,
}


ELEMENTWISE: dict[str, Kernel] = {
    **{f"stablehlo.{name}": _plain(function) for name, function in _ARITHMETIC.items()},
    **{name: _in_float64(function) for name, function in _FUNCTIONS.items()},
    "chlo.next_after": lambda own, x, y: np.nextafter(*_as_declared(own, x, y)),
    "stablehlo.bitcast_convert": _bitcast,
    "stablehlo.compare": _compare,
    "stablehlo.reduce_precision": _reduce_precision,
}
