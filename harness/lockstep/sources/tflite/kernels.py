"""Runs one LiteRT op in NumPy, on real numbers, and gives the rule by which it rounds.

A kernel takes the op's options and then its inputs, with `None` for one that is left out.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lockstep.arrays import Array
from lockstep.ir import rules as r
from lockstep.ir.rules import Rule
from lockstep.sources import windows

Kernel = Callable[..., Any]


def _plain(function: Callable[..., Any]) -> Kernel:
    return lambda _, *inputs: function(*inputs)


def _window(o: Any, axes: str = "HW", **more: Any) -> dict[str, Any]:
    return {
        "auto_pad": "VALID" if o.padding else "SAME_UPPER",
        "strides": [getattr(o, f"stride{axis}") for axis in axes],
        "dilations": [getattr(o, f"dilation{axis}Factor", 1) for axis in axes],
        **more,
    }


def _channels_first(function: Callable[..., Any], attrs: Any, x: Array, *others: Any) -> Any:
    return np.moveaxis(function(attrs, np.moveaxis(x, -1, 1), *others), 1, -1)


def _with_bias(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + bias


def _convolve(o: Any, x: Array, weights: Array, bias: Array | None = None) -> Any:
    attrs = _window(o, group=x.shape[3] // weights.shape[3])
    if weights.shape[1:] == (1, 1, x.shape[3]):
        return _with_bias(_matmul(x[:, :: o.strideH, :: o.strideW], weights[:, 0, 0].T), bias)
    return _channels_first(windows.convolve, attrs, x, weights.transpose(0, 3, 1, 2), bias)


def _convolve_by_channel(o: Any, x: Array, weights: Array, bias: Array | None = None) -> Any:
    attrs = _window(o, group=x.shape[3])
    return _channels_first(windows.convolve, attrs, x, weights.transpose(3, 0, 1, 2), bias)


def _convolve_3d(o: Any, x: Array, weights: Array, bias: Array | None = None) -> Any:
    attrs = _window(o, "DHW", group=1)
    return _channels_first(windows.convolve, attrs, x, weights.transpose(4, 3, 0, 1, 2), bias)


def _transposed(o: Any, shape: Array, weights: Array, x: Array, bias: Array | None = None) -> Any:
    attrs = _window(o, "DHW"[5 - x.ndim :], group=1, output_shape=shape[1:-1].tolist())
    attrs["auto_pad"] = (
        "SAME_UPPER"  # With a stated shape, this only says how to split the padding.
    )
    order = (3, 0, 1, 2) if x.ndim == 4 else (4, 3, 0, 1, 2)
    return _channels_first(windows.convolve_transposed, attrs, x, weights.transpose(order), bias)


def _transposed_with_bias(o: Any, x: Array, weights: Array, bias: Array) -> Any:
    """MediaPipe's custom op, which XNNPACK has a kernel for."""
    sides = zip(x.shape[1:3], (o.strideH, o.strideW), weights.shape[1:3], strict=True)
    sizes = [(n - 1) * step + size - o.is_same * max(size - step, 0) for n, step, size in sides]
    return _transposed(o, np.array([0, *sizes, 0]), weights, x, bias)


def _pooling(function: Callable[..., Any]) -> Kernel:
    def kernel(o: Any, x: Array) -> Any:
        attrs = _window(o, kernel_shape=[o.filterHeight, o.filterWidth], count_include_pad=0)
        return _channels_first(function, attrs, x)

    return kernel


def _matmul(x: Array, y: Array) -> Any:
    """With a matrix on the right, one product of all the rows is several times faster."""
    if y.ndim == 2 and x.size:
        return (x.reshape(-1, x.shape[-1]) @ y).reshape(*x.shape[:-1], y.shape[1])
    return x @ y


def _dense(o: Any, x: Array, weights: Array, bias: Array | None = None) -> Any:
    count = -1 if weights.shape[1] else math.prod(x.shape[:-1])
    rows = x if o and o.keepNumDims else x.reshape(count, weights.shape[1])
    return _with_bias(_matmul(rows, weights.T), bias)


def _reducing(function: Callable[..., Any]) -> Kernel:
    def kernel(o: Any, x: Array, axes: Array) -> Any:
        along = {range(x.ndim)[axis] for axis in axes.flat} if x.ndim else ()
        return function(x, tuple(along), keepdims=bool(o and o.keepDims))

    return kernel


def _sum(x: Array, axes: tuple[int, ...], keepdims: bool) -> Any:
    """NumPy adds pairwise only along the last axis. Float64 is as good along any."""
    return np.sum(x, axes, float if x.dtype.kind == "f" else x.dtype, keepdims=keepdims)


def _mean(x: Array, axes: tuple[int, ...], keepdims: bool) -> Any:
    return np.sum(x, axes, float, keepdims=keepdims) / math.prod(x.shape[axis] for axis in axes)


def _lowest(x: Array) -> Any:
    return -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min


def _highest(x: Array) -> Any:
    return np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).max


def _softmax(o: Any, x: Array) -> Any:
    powers = np.exp((x - x.max(-1, keepdims=True, initial=-np.inf)) * o.beta)
    return powers / _sum(powers, (-1,), True)


def _log_softmax(x: Array) -> Any:
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    return shifted - np.log(_sum(np.exp(shifted), (-1,), True))


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def erf(x: Array) -> Any:
    import scipy.special

    return scipy.special.erf(x)


def _divide(x: Array, y: Array) -> Any:
    return x / y if x.dtype.kind in "fc" else (x - np.fmod(x, y)) // y


def _floor_divide(x: Array, y: Array) -> Any:
    return np.floor(x / y) if x.dtype.kind == "f" else x // y


def _local_norm(o: Any, x: Array) -> Any:
    reach, size = min(o.radius, x.shape[-1]), x.shape[-1]
    squares = np.pad(x * x, [*[(0, 0)] * (x.ndim - 1), (reach, reach)])
    total = sum(squares[..., start : start + size] for start in range(2 * reach + 1))
    return x / (o.bias + o.alpha * total) ** o.beta


def _cumulative_sum(o: Any, x: Array, axis: Array) -> Any:
    way = slice(None, None, -1 if o and o.reverse else 1)
    rows = np.moveaxis(x, axis.item(), 0)[way]
    if o and o.exclusive:
        rows = np.concatenate([np.zeros_like(rows[:1]), rows[:-1]])
    return np.moveaxis(rows.cumsum(0, float if x.dtype.kind == "f" else None)[way], 0, axis.item())


def _reshape(o: Any, x: Array, shape: Array | None = None) -> Any:
    if shape is not None and shape.ndim == 1:
        return x.reshape(shape)
    sizes = [] if o.newShape is None else list(o.newShape)
    return x.reshape(() if sizes == [0] else sizes)


def _strided_slice(o: Any, x: Array, starts: Array, ends: Array, steps: Array) -> Any:
    index: list[Any] = []
    for at, (start, end, step) in enumerate(zip(starts, ends, steps, strict=True)):
        if o.ellipsisMask >> at & 1:
            index.append(...)
        elif o.newAxisMask >> at & 1:
            index.append(None)
        elif o.shrinkAxisMask >> at & 1:
            index.append(0 if o.beginMask >> at & 1 else start)
        else:
            last = None if o.endMask >> at & 1 else end + start * o.offset
            index.append(slice(None if o.beginMask >> at & 1 else start, last, step))
    return x[tuple(index)]


def _slice(x: Array, starts: Array, sizes: Array) -> Any:
    ends = np.where(sizes < 0, x.shape, starts + sizes)
    if (starts < 0).any() or (ends > x.shape).any():
        raise IndexError(f"It takes {starts} to {ends} of the shape {list(x.shape)}.")
    return x[tuple(map(slice, starts, ends))]


def _checked(indices: Array) -> Array:
    if (indices < 0).any():
        raise IndexError(f"Its index {indices.min()} is negative.")
    return indices


def _gather(o: Any, x: Array, indices: Array) -> Any:
    axis, count = (o.axis % x.ndim, o.batchDims) if o else (0, 0)
    if not (count := count + indices.ndim * (count < 0)):
        return np.take(x, _checked(indices), axis)
    places = np.ndindex(x.shape[:count])
    parts = [np.take(x[at], _checked(indices[at]), axis - count) for at in places]
    return np.reshape(parts, (*x.shape[:axis], *indices.shape[count:], *x.shape[axis + 1 :]))


def _by_axis(indices: Array) -> tuple[Array, ...]:
    return tuple(np.moveaxis(_checked(indices), -1, 0))


def _scatter(indices: Array, updates: Array, shape: Array) -> Any:
    np.add.at(found := np.zeros(shape, updates.dtype), _by_axis(indices), updates)
    return found


def _sparse_to_dense(indices: Array, shape: Array, values: Array, default: Array) -> Any:
    found = np.full(shape, default)
    found[_by_axis(indices.reshape(-1, len(shape)))] = values
    return found


def _segments(function: np.ufunc, first: Callable[[Any], Any]) -> Kernel:
    """`first` gives an empty segment's value, from the limits of the type."""

    def kernel(_: Any, x: Array, ids: Array, count: Array | None = None) -> Any:
        rows = ids.max(initial=-1) + 1 if count is None else count.item()
        ends = np.finfo(np.float32) if x.dtype.kind == "f" else np.iinfo(x.dtype)
        found = np.full((rows, *x.shape[ids.ndim :]), first(ends), x.dtype)
        function.at(found, ids[ids >= 0], x[ids >= 0])
        return found

    return kernel


def _pad(x: Array, pads: Array, value: Array | None = None) -> Any:
    return np.pad(x, pads, constant_values=0 if value is None else value.item()) if x.ndim else x


def _split_sizes(x: Array, sizes: Array, axis: Array) -> Any:
    rest = x.shape[axis.item()] - sizes[sizes >= 0].sum()
    return tuple(np.split(x, np.where(sizes < 0, rest, sizes).cumsum()[:-1], axis.item()))


def _select(choice: Array, x: Array, y: Array) -> Any:
    return np.where(choice.reshape(choice.shape + (1,) * (x.ndim - choice.ndim)), x, y)


def _one_hot(o: Any, indices: Array, depth: Array, on: Array, off: Array) -> Any:
    return np.moveaxis(np.where(indices[..., None] == np.arange(depth.item()), on, off), -1, o.axis)


def _top_k(x: Array, k: Array) -> Any:
    """Of equal values, the first comes first."""
    if not 0 <= k.item() <= x.shape[-1]:
        raise ValueError(f"It takes {k.item()} of {x.shape[-1]} values.")
    order = np.argsort(-x if x.dtype.kind == "f" else ~x, -1, "stable")[..., : k.item()]
    return np.take_along_axis(x, order, -1), order


def _unique(x: Array) -> Any:
    _, first, places = np.unique(x, return_index=True, return_inverse=True)
    return x[np.sort(first)], np.argsort(np.argsort(first))[places]


def _space_to_batch(x: Array, block: Array, pads: Array) -> Any:
    count, x = len(block), np.pad(x, [(0, 0), *pads, (0, 0)])
    starts = itertools.product(*map(range, block))
    if any(np.mod(x.shape[1 : count + 1], block)):
        raise ValueError(f"Blocks of {block} do not fill the shape {list(x.shape)}.")
    return np.concatenate([x[:, *map(slice, at, [None] * count, block)] for at in starts])


def _batch_to_space(x: Array, block: Array, crops: Array) -> Any:
    count, parts = len(block), np.split(x, math.prod(block))
    found = np.empty((len(parts[0]), *x.shape[1 : count + 1] * block, x.shape[-1]), x.dtype)
    for at, part in zip(itertools.product(*map(range, block)), parts, strict=True):
        found[:, *map(slice, at, [None] * count, block)] = part
    return found[:, *map(slice, crops[:, 0], found.shape[1 : count + 1] - crops[:, 1])]


def _space_to_depth(o: Any, x: Array) -> Any:
    (n, h, w, c), size = x.shape, o.blockSize
    blocks = x.reshape(n, h // size, size, w // size, size, c).swapaxes(2, 3)
    return blocks.reshape(n, h // size, w // size, size * size * c)


def _depth_to_space(o: Any, x: Array) -> Any:
    (n, h, w, c), size = x.shape, o.blockSize
    blocks = x.reshape(n, h, w, size, size, c // size**2).swapaxes(2, 3)
    return blocks.reshape(n, h * size, w * size, c // size**2)


def _positions(o: Any, old: int, new: int, dtype: Any) -> Any:
    """For each new pixel, the place of its centre among the old ones."""
    is_aligned = o.alignCorners and new > 1
    scale = dtype(old - is_aligned) / dtype(new - is_aligned)
    return (np.arange(new, dtype=dtype) + dtype(0.5 * o.halfPixelCenters)) * scale


def _resize_nearest(o: Any, x: Array, size: Array) -> Any:
    """The format works out which pixel is nearest in float32."""
    for axis, new in zip((1, 2), size.flat, strict=True):
        places = _positions(o, x.shape[axis], new, np.float32) + 0.5 * o.alignCorners
        x = x.take(np.floor(places).astype(int), axis, mode="clip")
    return x


def _resize_linear(o: Any, x: Array, size: Array) -> Any:
    for axis, new in zip((1, 2), size.flat, strict=True):
        places = _positions(o, x.shape[axis], new, np.float64) - 0.5 * o.halfPixelCenters
        ends = (way(places).astype(int) for way in (np.floor, np.ceil))
        before, after = (x.take(end, axis, mode="clip") for end in ends)
        x = before + (after - before) * (places % 1).reshape(-1, *[1] * (3 - axis))
    return x


def _reverse_sequence(o: Any, x: Array, lengths: Array) -> Any:
    rows = np.moveaxis(x, (o.batchDim, o.seqDim), (0, 1)).copy()
    for row, length in zip(rows, lengths, strict=True):
        row[:length] = row[:length][::-1].copy()
    return np.moveaxis(rows, (0, 1), (o.batchDim, o.seqDim))


def _set_diagonal(x: Array, diagonal: Array) -> Any:
    found, places = x.copy(), np.arange(diagonal.shape[-1])
    found[..., places, places] = diagonal
    return found


def _update_slice(x: Array, update: Array, starts: Array) -> Any:
    found, starts = x.copy(), np.clip(starts, 0, np.subtract(x.shape, update.shape))
    found[tuple(map(slice, starts, starts + update.shape))] = update
    return found


def _range(start: Array, limit: Array, step: Array) -> Any:
    first, size = start.item(), step.item()
    return first + np.arange(max(-int((first - limit.item()) // size), 0)) * size


def _fake_quantise(o: Any, x: Array) -> Any:
    most = 2**o.numBits - 1
    step = (o.max - o.min) / most
    zero = np.clip(np.floor(0.5 - o.min / step), 0, most)
    return (np.clip(np.floor(x / step + zero + 0.5), 0, most) - zero) * step


def _find(keys: Array, values: Array, wanted: Array, default: Array) -> Any:
    table = dict(zip(keys.flat[::-1], values.flat[::-1], strict=True))
    found = [table.get(key, default.flat[0]) for key in wanted.flat]
    return np.array(found, values.dtype).reshape(wanted.shape)


def _clipping(low: float, high: float) -> Kernel:
    return lambda _, x: (
        np.minimum(np.maximum(x, low), high) if high < np.inf else np.maximum(x, low)
    )


_TABLE: dict[Rule, dict[str, Kernel]] = {
    r.MOVE: {
        "ABS": _plain(np.abs),
        "BATCH_TO_SPACE_ND": _plain(_batch_to_space),
        "BITWISE_XOR": _plain(np.bitwise_xor),
        "BROADCAST_ARGS": lambda _, x, y: np.array(np.broadcast_shapes(x, y)),
        "BROADCAST_TO": _plain(np.broadcast_to),
        "CONCATENATION": lambda o, *inputs: np.concatenate(inputs, o.axis),
        "DEPTH_TO_SPACE": _depth_to_space,
        "DEQUANTIZE": lambda _, x: x,
        "DYNAMIC_UPDATE_SLICE": _plain(_update_slice),
        "EMBEDDING_LOOKUP": lambda _, indices, table: table[_checked(indices)],
        "FILL": _plain(np.full),
        "GATHER": _gather,
        "GATHER_ND": lambda _, x, indices: x[_by_axis(indices)],
        "HASHTABLE_FIND": _plain(_find),
        "HASHTABLE_SIZE": lambda _, keys, values: [len(set(keys.flat))],
        "IMAG": _plain(np.imag),
        "LOGICAL_AND": _plain(np.logical_and),
        "LOGICAL_NOT": _plain(np.logical_not),
        "LOGICAL_OR": _plain(np.logical_or),
        "MATRIX_DIAG": lambda _, x: _set_diagonal(np.zeros((*x.shape, x.shape[-1]), x.dtype), x),
        "MATRIX_SET_DIAG": _plain(_set_diagonal),
        "MIRROR_PAD": lambda o, x, pads: np.pad(x, pads, "symmetric" if o.mode else "reflect"),
        "NEG": _plain(np.negative),
        "ONE_HOT": _one_hot,
        "PACK": lambda o, *inputs: np.stack(inputs, o.axis),
        "PAD": _plain(_pad),
        "PADV2": _plain(_pad),
        "QUANTIZE": lambda _, x: x,
        "RANK": _plain(np.ndim),
        "REAL": _plain(np.real),
        "REDUCE_ALL": _reducing(np.all),
        "REDUCE_ANY": _reducing(np.any),
        "RESIZE_NEAREST_NEIGHBOR": _resize_nearest,
        "REVERSE_SEQUENCE": _reverse_sequence,
        "REVERSE_V2": lambda _, x, axes: np.flip(x, tuple(axes.flat)),
        "RIGHT_SHIFT": lambda _, x, y: x >> np.clip(y, 0, 8 * x.itemsize - 1),
        "SELECT": _plain(_select),
        "SELECT_V2": _plain(np.where),
        "SHAPE": lambda _, x: np.array(x.shape),
        "SLICE": _plain(_slice),
        "SPACE_TO_BATCH_ND": _plain(_space_to_batch),
        "SPACE_TO_DEPTH": _space_to_depth,
        "SPARSE_TO_DENSE": _plain(_sparse_to_dense),
        "SPLIT": lambda o, axis, x: tuple(np.split(x, o.numSplits, axis.item())),
        "SPLIT_V": _plain(_split_sizes),
        "STRIDED_SLICE": _strided_slice,
        "TILE": _plain(np.tile),
        "UNPACK": lambda o, x: tuple(np.moveaxis(x, o.axis, 0)),
        "ZEROS_LIKE": _plain(np.zeros_like),
    },
    r.RESHAPE: {
        "EXPAND_DIMS": lambda _, x, axis: np.expand_dims(x, axis.item()),
        "RESHAPE": _reshape,
        "SQUEEZE": lambda o, x: x.squeeze(tuple(getattr(o.squeezeDims, "flat", ())) or None),
    },
    r.TRANSPOSE: {"TRANSPOSE": _plain(np.transpose)},
    r.PICK: {
        "MAXIMUM": _plain(np.maximum),
        "MAX_POOL_2D": _pooling(windows.max_pool),
        "MINIMUM": _plain(np.minimum),
        "REDUCE_MAX": _reducing(lambda x, axes, **how: x.max(axes, initial=_lowest(x), **how)),
        "REDUCE_MIN": _reducing(lambda x, axes, **how: x.min(axes, initial=_highest(x), **how)),
        "RELU": _clipping(0, np.inf),
        "RELU6": _clipping(0, 6),
        "RELU_0_TO_1": _clipping(0, 1),
        "RELU_N1_TO_1": _clipping(-1, 1),
        "UNSORTED_SEGMENT_MAX": _segments(np.maximum, lambda ends: ends.min),
        "UNSORTED_SEGMENT_MIN": _segments(np.minimum, lambda ends: ends.max),
    },
    r.ADD: {"ADD": _plain(np.add)},
    r.SUBTRACT: {"SUB": _plain(np.subtract)},
    r.MULTIPLY: {"MUL": _plain(np.multiply)},
    r.SQUARE: {"SQUARE": _plain(np.square)},
    r.ARITHMETIC: {
        "LEAKY_RELU": lambda o, x: np.where(x > 0, x, x * o.alpha),
        "PRELU": lambda _, x, slope: np.where(x >= 0, x, x * slope),
    },
    r.CAST: {"CAST": lambda _, x: x},
    r.DIVIDE: {"DIV": _plain(_divide)},
    r.ROOT: {"RSQRT": lambda _, x: 1 / np.sqrt(x), "SQRT": _plain(np.sqrt)},
    r.FUNCTION: {"COMPLEX_ABS": _plain(np.abs)},
    r.ELEMENTWISE: {"LOG": _plain(np.log), "TANH": _plain(np.tanh)},
    r.EXP: {"EXP": _plain(np.exp)},
    r.POWER: {"POW": _plain(np.power)},
    r.SIGMOID: {"LOGISTIC": _plain(_sigmoid)},
    r.SHIFTED: {"ELU": lambda _, x: np.where(x > 0, x, np.expm1(x))},
    r.SINE: {"SIN": _plain(np.sin)},
    r.COSINE: {"COS": _plain(np.cos)},
    r.ATAN2: {"ATAN2": _plain(np.arctan2)},
    r.SOFTMAX: {"SOFTMAX": _softmax},
    r.LOG_SOFTMAX: {"LOG_SOFTMAX": _plain(_log_softmax)},
    r.REDUCTION: {"REDUCE_PROD": _reducing(np.prod)},
    r.LOCAL_NORM: {"LOCAL_RESPONSE_NORMALIZATION": _local_norm},
    r.RESIZE: {"RESIZE_BILINEAR": _resize_linear},
    r.FOURIER: {"RFFT2D": lambda _, x, sizes: np.fft.rfft2(x.astype(float), tuple(sizes))},
    r.SUM: {"SUM": _reducing(_sum)},
    r.SUM_IN_OWN_TYPE: {
        "CUMSUM": _cumulative_sum,
        "SCATTER_ND": _plain(_scatter),
        "SEGMENT_SUM": _segments(np.add, lambda _: 0),
        "UNSORTED_SEGMENT_SUM": _segments(np.add, lambda _: 0),
    },
    r.SUM_OF_TENSORS: {"ADD_N": lambda _, *inputs: functools.reduce(np.add, inputs)},
    r.MEAN: {"MEAN": _reducing(_mean)},
    r.AVERAGE_POOL: {"AVERAGE_POOL_2D": _pooling(windows.average_pool)},
    r.MATMUL: {
        "BATCH_MATMUL": lambda o, x, y: _matmul(x.mT if o.adjX else x, y.mT if o.adjY else y)
    },
    r.CONTRACTION: {
        "CONV_2D": _convolve,
        "CONV_3D": _convolve_3d,
        "CONV_3D_TRANSPOSE": _transposed,
        "Convolution2DTransposeBias": _transposed_with_bias,
        "DEPTHWISE_CONV_2D": _convolve_by_channel,
        "FULLY_CONNECTED": _dense,
        "TRANSPOSE_CONV": _transposed,
    },
    r.COMPARE: {
        "GREATER": _plain(np.greater),
        "GREATER_EQUAL": _plain(np.greater_equal),
        "LESS": _plain(np.less),
        "LESS_EQUAL": _plain(np.less_equal),
    },
    r.EQUAL: {"EQUAL": _plain(np.equal), "NOT_EQUAL": _plain(np.not_equal)},
    r.FLOOR: {"FLOOR": _plain(np.floor)},
    r.CEIL: {"CEIL": _plain(np.ceil)},
    r.ROUND: {"ROUND": _plain(np.rint)},
    r.SIGN: {"SIGN": _plain(np.sign)},
    r.ARGMAX: {"ARG_MAX": lambda _, x, axis: x.argmax(axis.item())},
    r.ARGMIN: {"ARG_MIN": lambda _, x, axis: x.argmin(axis.item())},
    r.TOP_K: {"TOPK_V2": _plain(_top_k)},
    r.CHOOSE: {"UNIQUE": _plain(_unique)},
    r.TEST: {
        "BUCKETIZE": lambda o, x: np.searchsorted(o.boundaries, x, "right"),
        "WHERE": _plain(np.argwhere),
    },
    r.FLOOR_DIVIDE: {"FLOOR_DIV": _plain(_floor_divide)},
    r.FLOOR_REMAINDER: {"FLOOR_MOD": _plain(np.mod)},
    r.FAKE_QUANTISE: {"FAKE_QUANT": _fake_quantise},
    r.UNLISTED: {
        "RANGE": _plain(_range),
        "UNSORTED_SEGMENT_PROD": _segments(np.multiply, lambda _: 1),
    },
    r.FRESH_DRAW: {
        "RANDOM_STANDARD_NORMAL": lambda _, shape: np.random.default_rng().standard_normal(shape),
        "RANDOM_UNIFORM": lambda _, shape: np.random.default_rng().random(shape, np.float32),
    },
}

KERNELS = {name: (rule, own) for rule, ops in _TABLE.items() for name, own in ops.items()}

_STABLEHLO = """ABS ADD COSINE=COS DIVIDE=DIV EXPONENTIAL=EXP FLOOR LOG LOGISTIC MAXIMUM MINIMUM
    MULTIPLY=MUL NEGATE=NEG POWER=POW RSQRT SELECT=SELECT_V2 SUBTRACT=SUB TANH"""
KERNELS |= {
    f"STABLEHLO_{own.partition('=')[0]}": KERNELS[own.rpartition("=")[2]]
    for own in _STABLEHLO.split()
}
