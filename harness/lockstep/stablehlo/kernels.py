"""Evaluates one StableHLO op in NumPy, as its specification defines it. No compiler is involved.

Each op rounds its result to its type. A 16-bit op works in float32, and a function such as `exp` in
float64. Where the specification leaves a result open, such as for a division by zero, it is XLA's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import scipy.linalg
import scipy.special

from lockstep.arrays import Array, dtype_named, is_inexact, widen
from lockstep.stablehlo import gathering, reducing
from lockstep.stablehlo.program import CONSTANT, IOTA, Block, Instruction

Kernel = Callable[..., Any]
"""Takes the instruction and then its operands. Returns an array, or a list of them."""


def has_kernel(own: Instruction) -> bool:
    """An op that has none runs on XLA."""
    if own.type not in _KERNELS or own.captured or "algorithm" in own.attrs:
        return False
    if own.type == "stablehlo.scatter" and not (len(own.results) == 1 and reducing.combiner(own)):
        return False
    bodies = (inner.type for region in own.regions for inner in region.instructions)
    return all(kind in _ELEMENTWISE or kind == CONSTANT for kind in bodies)


def wide_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return widen(np.zeros((), dtype)).dtype if is_inexact(dtype) else dtype


def run(own: Instruction, inputs: Sequence[Array], wide: bool = False) -> list[Array]:
    """With `wide`, every float is float64."""
    operands = list(inputs)
    for at, part in sorted(own.held.items()):
        value = _iota(part, inputs[0].shape) if part.type == IOTA else part.attrs["value"]
        operands.insert(at, widen(value) if wide and is_inexact(value.dtype) else value)
    dtypes = [dtype_named(result.spec.dtype) for result in own.results]
    dtypes = [*map(wide_dtype, dtypes)] if wide else dtypes
    computes = own.type not in _MOVES
    if computes:
        least = np.float64 if any(d == np.float64 for d in dtypes) else np.float32
        operands = [
            x.astype(least) if is_inexact(x.dtype) and x.itemsize < 4 else x for x in operands
        ]
    if computes and not wide and own.type in _ELEMENTWISE:
        operands = [*map(_flushed, operands)]
    bodies = [functools.partial(run_block, region, wide=wide) for region in own.regions]
    with np.errstate(all="ignore"):
        found = _KERNELS[own.type](own, *bodies, *operands)
        pairs = zip(found if isinstance(found, list) else [found], dtypes, strict=True)
        results = [_convert(np.asarray(value), dtype) for value, dtype in pairs]
        return [*map(_flushed, results)] if computes and not wide else results


def run_block(block: Block, inputs: Sequence[Array], wide: bool = False) -> list[Array]:
    """Runs the body of a reduction or a sort. It is written for scalars, and gets whole arrays."""
    values = dict(zip(block.arguments, inputs, strict=True))
    for own in block.instructions:
        values.update(
            zip(own.results, run(own, [values[x] for x in own.operands], wide), strict=True)
        )
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    return [np.broadcast_to(values[result], shape) for result in block.results]


def _flushed(x: Array) -> Array:
    """XLA, IREE and TensorFlow take and give zero for a subnormal float32 on a CPU."""
    if x.dtype not in (np.float32, np.float64, ml_dtypes.bfloat16):
        return x
    is_small = (np.abs(x) < ml_dtypes.finfo(x.dtype).tiny) & (x != 0)
    return np.where(is_small, x * x.dtype.type(0), x) if is_small.any() else x


def _convert(x: Array, dtype: np.dtype[Any]) -> Array:
    if x.dtype == dtype or dtype.kind == "b":
        return np.asarray(x if x.dtype == dtype else x != 0)
    x = np.asarray(x.real) if x.dtype.kind == "c" and dtype.kind != "c" else x
    if is_inexact(x.dtype) and dtype.kind in "iu":
        whole, limits = np.trunc(np.nan_to_num(widen(x))), np.iinfo(dtype)
        is_over = whole >= float(limits.max + 1)
        inside = np.where(is_over, 0, np.maximum(whole, limits.min)).astype(dtype)
        return np.where(is_over, dtype.type(limits.max), inside)
    return x.astype(dtype)


def _as_declared(own: Instruction, *inputs: Array) -> list[Array]:
    """For an op that depends on the width of its floats."""
    pairs = zip(inputs, own.operands, strict=True)
    return [x.astype(dtype_named(operand.spec.dtype)) for x, operand in pairs]


def _shape(own: Instruction) -> Any:
    return own.results[0].spec.shape


def _unsigned(x: Array) -> Array:
    return np.asarray(x).view(f"u{x.itemsize}")


def _divide(x: Array, y: Array) -> Any:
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


def _sign(x: Array) -> Any:
    return np.where(x == 0, x, np.sign(x))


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
        x, y = _total_order(x), _total_order(y)
    return _DIRECTIONS[own.attrs["comparison_direction"]](x, y)


def _total_order(x: Array) -> Array:
    """Integers that are ordered as -NaN < -inf < -0 < +0 < inf < NaN."""
    bits = np.asarray(x).view(f"i{x.itemsize}")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _top_k(own: Instruction, x: Array) -> list[Array]:
    keys = _total_order(widen(x)) if is_inexact(x.dtype) else x
    order = np.argsort(~keys, -1, kind="stable")[..., : own.attrs["k"]]
    return [np.take_along_axis(x, order, -1), order]


def _bitcast(own: Instruction, x: Array) -> Any:
    (x,), dtype = _as_declared(own, x), dtype_named(own.results[0].spec.dtype)
    shape = x.shape if dtype.itemsize == x.itemsize else _shape(own)
    return np.ascontiguousarray(x).reshape(-1).view(dtype).reshape(shape)


def _reduce_precision(own: Instruction, x: Array) -> Any:
    digits, most = own.attrs["mantissa_bits"] + 1, 2 ** (min(own.attrs["exponent_bits"], 11) - 1)
    fraction, exponent = np.frexp(widen(x))
    y = np.ldexp(np.rint(np.ldexp(fraction, min(digits, 53))), exponent - min(digits, 53))
    if own.attrs["exponent_bits"] >= ml_dtypes.finfo(own.results[0].spec.dtype).nexp:
        return y
    y = np.where(np.abs(y) >= np.ldexp(1.0, most), np.copysign(np.inf, y), y)
    return np.where(np.abs(y) < np.ldexp(1.0, 2 - most), np.copysign(0.0, y), y)


def _iota(own: Instruction, shape: Any) -> Array:
    axis = own.attrs["iota_dimension"]
    line = np.arange(shape[axis]).astype(dtype_named(own.results[0].spec.dtype))
    return np.broadcast_to(line.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)


def _broadcast_in_dim(own: Instruction, x: Array) -> Any:
    axes, shape = own.attrs["broadcast_dimensions"], _shape(own)
    missing = tuple(axis for axis in range(len(shape)) if axis not in axes)
    return np.broadcast_to(np.expand_dims(x.transpose(np.argsort(axes)), missing), shape)


def _slice(own: Instruction, x: Array) -> Any:
    ends = (own.attrs[key] for key in ("start_indices", "limit_indices", "strides"))
    return x[tuple(map(slice, *ends))]


def _window_at(x: Array, starts: Sequence[Array], sizes: Sequence[int]) -> tuple[slice, ...]:
    each = zip(starts, sizes, x.shape, strict=True)
    firsts = (min(max(int(start), 0), whole - size) for start, size, whole in each)
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _dynamic_update_slice(_: Instruction, x: Array, update: Array, *starts: Array) -> Any:
    result = np.array(x)
    result[_window_at(x, starts, update.shape)] = update
    return result


def _pad(own: Instruction, x: Array, value: Array) -> Any:
    keys = "edge_padding_low", "edge_padding_high", "interior_padding"
    return reducing.padded(x, value, *(own.attrs[key] for key in keys))


def _dot_general(own: Instruction, x: Array, y: Array) -> Any:
    x, y = reducing.as_summed(own, x, y)
    sides, free = [], list[int]()
    for side, value in (("lhs", x), ("rhs", y)):
        batch = own.attrs.get(f"{side}_batching_dimensions", [])
        inner = own.attrs.get(
            f"{side}_contracting_dimensions", [x.ndim - 1 if side == "lhs" else 0]
        )
        rest = [axis for axis in range(value.ndim) if axis not in (*batch, *inner)]
        groups = (batch, rest, inner) if side == "lhs" else (batch, inner, rest)
        sizes = [math.prod(value.shape[axis] for axis in group) for group in groups]
        sides.append(value.transpose([axis for group in groups for axis in group]).reshape(sizes))
        free += [value.shape[axis] for axis in rest]
    return np.matmul(*sides).reshape([*(y.shape[axis] for axis in batch), *free])


def _fft(own: Instruction, x: Array) -> Any:
    lengths = own.attrs["fft_length"]
    transform = getattr(np.fft, f"{own.attrs['fft_type'].lower()}n")
    return transform(widen(x), lengths, range(-len(lengths), 0))


def _adjoint(x: Array) -> Array:
    return np.conj(np.swapaxes(x, -1, -2))


def _cholesky(own: Instruction, x: Array) -> Any:
    lower = widen(x if own.attrs.get("lower") else _adjoint(x))
    result = np.full_like(lower, np.nan)
    for index in np.ndindex(x.shape[:-2]):
        factor, failed = scipy.linalg.get_lapack_funcs("potrf", [lower])(lower[index], lower=True)
        result[index] = np.nan if failed else factor
    return result if own.attrs.get("lower") else _adjoint(result)


def _triangular_solve(own: Instruction, a: Array, b: Array) -> Any:
    a, result = widen(a), np.array(widen(b))
    solve = scipy.linalg.get_blas_funcs("trsm", [a, result])
    options = {
        "side": not own.attrs["left_side"],
        "lower": own.attrs["lower"],
        "trans_a": {"TRANSPOSE": 1, "ADJOINT": 2}.get(own.attrs["transpose_a"], 0),
        "diag": own.attrs["unit_diagonal"],
    }
    for index in np.ndindex(a.shape[:-2]) if result.size else ():
        result[index] = solve(1, a[index], result[index], **options)
    return result


def _batch_norm(own: Instruction, x: Array, *statistics: Array) -> Any:
    """In training the mean and the variance are results. In inference they are operands."""
    axes = tuple(axis for axis in range(x.ndim) if axis != own.attrs["feature_index"])
    found = [] if statistics[2:] else [widen(x).mean(axes), widen(x).var(axes)]
    scale, offset, mean, variance = (np.expand_dims(v, axes) for v in (*statistics, *found))
    return [(x - mean) / np.sqrt(variance + own.attrs["epsilon"]) * scale + offset, *found]


def _plain(function: Callable[..., Any]) -> Kernel:
    return lambda _, *inputs: function(*inputs)


def _in_float64(function: Callable[..., Any]) -> Kernel:
    return lambda _, *inputs: function(*map(widen, inputs))


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **reducing.UFUNCS,
    "abs": np.abs,
    "ceil": np.ceil,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "complex": lambda x, y: np.stack(np.broadcast_arrays(x, y), -1).view(f"c{2 * x.itemsize}")[
        ..., 0
    ],
    "convert": lambda x: x,
    "count_leading_zeros": _leading_zeros,
    "divide": _divide,
    "floor": np.floor,
    "imag": np.imag,
    "is_finite": np.isfinite,
    "maximum": _extreme(np.maximum, 1),
    "minimum": _extreme(np.minimum, -1),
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
    "stablehlo.atan2": np.arctan2,
    "stablehlo.cbrt": np.cbrt,
    "stablehlo.cosine": np.cos,
    "stablehlo.exponential": np.exp,
    "stablehlo.exponential_minus_one": np.expm1,
    "stablehlo.log": np.log,
    "stablehlo.log_plus_one": np.log1p,
    "stablehlo.logistic": lambda x: 1 / (1 + np.exp(-x)),
    "stablehlo.rsqrt": lambda x: 1 / np.sqrt(x),
    "stablehlo.sine": np.sin,
    **{f"stablehlo.{name}": getattr(np, name) for name in ("sqrt", "tan", "tanh")},
    **{
        f"chlo.{name}": getattr(np, name)
        for name in "acos acosh asin asinh atan atanh conj cosh sinh square tan".split()
    },
    "chlo.bessel_i1e": scipy.special.i1e,
    "chlo.digamma": scipy.special.digamma,
    "chlo.erf": scipy.special.erf,
    "chlo.erf_inv": scipy.special.erfinv,
    "chlo.erfc": scipy.special.erfc,
    "chlo.lgamma": scipy.special.gammaln,
    "chlo.is_inf": np.isinf,
    "chlo.is_neg_inf": np.isneginf,
    "chlo.is_pos_inf": np.isposinf,
}

_ELEMENTWISE: dict[str, Kernel] = {
    **{f"stablehlo.{name}": _plain(function) for name, function in _ARITHMETIC.items()},
    **{name: _in_float64(function) for name, function in _FUNCTIONS.items()},
    "chlo.next_after": lambda own, x, y: np.nextafter(*_as_declared(own, x, y)),
    "stablehlo.bitcast_convert": _bitcast,
    "stablehlo.compare": _compare,
    "stablehlo.reduce_precision": _reduce_precision,
}

_REARRANGING: dict[str, Kernel] = {
    CONSTANT: lambda own: own.attrs["value"],
    IOTA: lambda own: _iota(own, _shape(own)),
    "chlo.top_k": _top_k,
    "stablehlo.broadcast": lambda own, x: np.broadcast_to(x, _shape(own)),
    "stablehlo.broadcast_in_dim": _broadcast_in_dim,
    "stablehlo.concatenate": lambda own, *xs: np.concatenate(xs, own.attrs["dimension"]),
    "stablehlo.dynamic_slice": lambda own, x, *at: x[_window_at(x, at, own.attrs["slice_sizes"])],
    "stablehlo.dynamic_update_slice": _dynamic_update_slice,
    "stablehlo.gather": gathering.gather,
    "stablehlo.get_dimension_size": lambda own, x: x.shape[own.attrs["dimension"]],
    "stablehlo.pad": _pad,
    "stablehlo.reshape": lambda own, x: x.reshape(_shape(own)),
    "stablehlo.reverse": lambda own, x: np.flip(x, own.attrs["dimensions"]),
    "stablehlo.slice": _slice,
    "stablehlo.sort": gathering.sort,
    "stablehlo.transpose": lambda own, x: x.transpose(own.attrs["permutation"]),
}

_MOVES = {*_REARRANGING, "chlo.next_after", "stablehlo.bitcast_convert", "stablehlo.select"}
"""Ops that keep their operands' bits."""

_KERNELS: dict[str, Kernel] = {
    **_ELEMENTWISE,
    **_REARRANGING,
    "stablehlo.batch_norm_inference": _batch_norm,
    "stablehlo.batch_norm_training": _batch_norm,
    "stablehlo.cholesky": _cholesky,
    "stablehlo.convolution": reducing.convolution,
    "stablehlo.dot": _dot_general,
    "stablehlo.dot_general": _dot_general,
    "stablehlo.fft": _fft,
    "stablehlo.reduce": reducing.reduce,
    "stablehlo.reduce_window": reducing.reduce_window,
    "stablehlo.scatter": gathering.scatter,
    "stablehlo.select_and_scatter": reducing.select_and_scatter,
    "stablehlo.triangular_solve": _triangular_solve,
}
