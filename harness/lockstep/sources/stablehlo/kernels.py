"""Evaluates one StableHLO op in NumPy, as its specification defines it. No compiler is involved.

Each op rounds its result to its type. A 16-bit op works in float32, and a function such as `exp` in
float64. Where the specification leaves a result open, such as for a division by zero, it is XLA's.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import scipy.linalg

from lockstep.arrays import Array, dtype_named, is_inexact, wide_type, widen
from lockstep.sources.stablehlo import gathering, reducing
from lockstep.sources.stablehlo.elementwise import ELEMENTWISE, Kernel, total_order
from lockstep.sources.stablehlo.instructions import (
    CONSTANT,
    CONTROL_FLOW,
    IOTA,
    Instruction,
    Region,
)


def has_kernel(own: Instruction) -> bool:
    """An op that has none runs on XLA."""
    is_known = own.type in _KERNELS or own.type in CONTROL_FLOW
    inside = (inner for region in own.regions for inner in region.instructions)
    return is_known and "algorithm" not in own.attrs and all(map(has_kernel, inside))


def run(own: Instruction, inputs: Sequence[Array], wide: bool = False) -> list[Array]:
    """With `wide`, every float is float64."""
    if own.type in CONTROL_FLOW:
        return _control_flow(own, inputs, wide)
    count = len(inputs) - len(own.captured)
    operands, captured = list(inputs[:count]), inputs[count:]
    for at, part in sorted(own.held.items()):
        value = _iota(part, inputs[0].shape) if part.type == IOTA else part.attrs["value"]
        operands.insert(at, widen(value) if wide and is_inexact(value.dtype) else value)
    dtypes = [dtype_named(result.spec.dtype) for result in own.results]
    dtypes = [*map(wide_type, dtypes)] if wide else dtypes
    computes = own.type not in _MOVES
    if computes:
        least = np.float64 if any(d == np.float64 for d in dtypes) else np.float32
        operands = [
            x.astype(least) if is_inexact(x.dtype) and x.itemsize < 4 else x for x in operands
        ]
    if computes and not wide and own.type in ELEMENTWISE:
        operands = [*map(flushed, operands)]
    bodies = [
        functools.partial(run_body, region, captured=captured, wide=wide) for region in own.regions
    ]
    with np.errstate(all="ignore"):
        found = _KERNELS[own.type](own, *bodies, *operands)
        pairs = zip(found if isinstance(found, list) else [found], dtypes, strict=True)
        results = [_convert(np.asarray(value), dtype) for value, dtype in pairs]
        return [*map(flushed, results)] if computes and not wide else results


def _run_block(block: Region, inputs: Sequence[Array], wide: bool) -> list[Array]:
    values = dict(zip(block.arguments, inputs, strict=True))
    for own in block.instructions:
        values.update(
            zip(own.results, run(own, [values[x] for x in own.operands], wide), strict=True)
        )
    return [values[result] for result in block.results]


def run_body(
    body: Region, inputs: Sequence[Array], captured: Sequence[Array] = (), wide: bool = False
) -> list[Array]:
    """Runs the body of a reduction, a scatter or a sort. It is written for scalars, and gets whole
    arrays. If it has a branch, a loop or an array inside, it runs once for each value."""
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    values = (x for own in body.instructions for x in (*own.operands, *own.results))
    kinds = {own.type for own in body.instructions} - {CONSTANT}
    if kinds <= ELEMENTWISE.keys() and not any(x.spec.shape for x in values):
        return [np.broadcast_to(x, shape) for x in _run_block(body, [*inputs, *captured], wide)]
    inputs = np.broadcast_arrays(*inputs)
    dtypes = (dtype_named(result.spec.dtype) for result in body.results)
    results = [np.empty(shape, wide_type(dtype) if wide else dtype) for dtype in dtypes]
    for at in np.ndindex(shape):
        found = _run_block(body, [*(np.asarray(x[at]) for x in inputs), *captured], wide)
        for result, value in zip(results, found, strict=True):
            result[at] = value
    return results


def _control_flow(own: Instruction, inputs: Sequence[Array], wide: bool) -> list[Array]:
    """For a loop or a branch inside a body. The interpreter follows all others itself."""
    if own.type == "stablehlo.while":
        while _run_block(own.regions[0], inputs, wide)[0]:
            inputs = _run_block(own.regions[1], inputs, wide)
        return list(inputs)
    index = int(not inputs[0] if own.type == "stablehlo.if" else inputs[0])
    return _run_block(own.regions[index if 0 <= index < len(own.regions) else -1], inputs[1:], wide)


def flushed(x: Array) -> Array:
    """XLA, IREE and TensorFlow take and give zero for a subnormal float32 on a CPU."""
    if x.dtype not in (np.float32, np.float64, ml_dtypes.bfloat16):
        return x
    is_small = (np.abs(x) < ml_dtypes.finfo(x.dtype).tiny) & (x != 0)
    return np.where(is_small, x * x.dtype.type(0), x) if is_small.any() else x


def _convert(x: Array, dtype: np.dtype[Any]) -> Array:
    x = np.asarray(x.real) if x.dtype.kind == "c" and dtype.kind != "c" else x
    if x.dtype == dtype or dtype.kind == "b":
        return np.asarray(x if x.dtype == dtype else x != 0)
    if is_inexact(x.dtype) and dtype.kind in "iu":
        whole, limits = np.trunc(np.nan_to_num(widen(x))), np.iinfo(dtype)
        is_over = whole >= float(limits.max + 1)
        inside = np.where(is_over, 0, np.maximum(whole, limits.min)).astype(dtype)
        return np.where(is_over, dtype.type(limits.max), inside)
    return x.astype(dtype)


def _shape(own: Instruction) -> Any:
    return own.results[0].spec.shape


def _top_k(own: Instruction, x: Array) -> list[Array]:
    keys = total_order(widen(x)) if is_inexact(x.dtype) else x
    order = np.argsort(~keys, -1, kind="stable")[..., : own.attrs["k"]]
    return [np.take_along_axis(x, order, -1), order]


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
    **ELEMENTWISE,
    **_REARRANGING,
    "stablehlo.batch_norm_inference": _batch_norm,
    "stablehlo.batch_norm_training": _batch_norm,
    "stablehlo.cholesky": _cholesky,
    "stablehlo.convolution": reducing.convolution,
    "stablehlo.dot": _dot_general,
    "stablehlo.dot_general": _dot_general,
    "stablehlo.fft": _fft,
    "stablehlo.map": lambda _, body, *inputs: body(inputs),
    "stablehlo.reduce": reducing.reduce,
    "stablehlo.reduce_window": reducing.reduce_window,
    "stablehlo.scatter": gathering.scatter,
    "stablehlo.select_and_scatter": reducing.select_and_scatter,
    "stablehlo.triangular_solve": _triangular_solve,
}
