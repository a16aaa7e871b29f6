"""Runs one ONNX op in NumPy.

The `onnx` package's evaluator runs most. The kernels here take its place where it is slow, keeps
only float32's digits, or departs from the specification. The commonest ops are here
too, as importing the evaluator takes longer than checking a small model.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from onnx import helper

from lockstep.arrays import Array, DType, is_real_float
from lockstep.ir import grids
from lockstep.sources import windows
from lockstep.sources.onnx import resizing
from lockstep.sources.onnx.evaluator import Kernel, by_evaluator
from lockstep.sources.onnx.nodes import OWN_DOMAIN, Facts, Unsupported, encoded, to_array


def _plain(function: Callable[..., Any]) -> Kernel:
    return lambda _, *inputs: function(*inputs)


def _with_attrs(function: Callable[..., Any]) -> Kernel:
    return lambda facts, *inputs: function(facts.attrs, *inputs)


def _folding(function: Callable[[Array, Array], Any]) -> Kernel:
    return lambda _, *inputs: functools.reduce(function, inputs)


def _erf(x: Array) -> Any:
    import scipy.special

    return scipy.special.erf(x)


def _sigmoid(x: Array) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _divide(x: Array, y: Array) -> Any:
    return x / y if is_real_float(x.dtype) else (x - np.fmod(x, y)) // y


def _power(x: Array, y: Array) -> Any:
    if not is_real_float(x.dtype):
        return np.power(x, y) if y.dtype.kind in "iu" and (y >= 0).all() else np.float_power(x, y)
    return x * x if y.ndim <= x.ndim and y.size == 1 and y == 2 else np.float_power(x, y)


def matmul(x: Array, y: Array) -> Any:
    """With a matrix on the right, one product of all the rows is several times faster."""
    if x.ndim > 2 and y.ndim == 2 and x.size:
        return (x.reshape(-1, x.shape[-1]) @ y).reshape(*x.shape[:-1], y.shape[1])
    return x @ y


def _gemm(facts: Facts, x: Array, y: Array, bias: Array | None = None) -> Any:
    own = facts.attrs
    product = (x.mT if own["transA"] else x) @ (y.T if own["transB"] else y) * own["alpha"]
    return product if bias is None or not own["beta"] else product + bias * own["beta"]


def _matmul_integer(_: Facts, x: Array, y: Array, *zeros: Array | None) -> Any:
    """Float64 holds these sums exactly, and NumPy has no fast product of integers."""
    x_zero, y_zero = (np.zeros(()) if zero is None else zero for zero in (*zeros, None, None)[:2])
    x_zero = x_zero[:, None] if x_zero.ndim == 1 and x_zero.size > 1 else x_zero
    return matmul(x.astype(float) - x_zero, y.astype(float) - y_zero).astype(np.int64)


def softmax_axes(facts: Facts) -> slice:
    """Before version 13 it works on all the axes from `axis` on, as if they were one."""
    axis = facts.attrs["axis"]
    return slice(axis, None if facts.version < 13 else axis + 1 or None)


def _softmax(facts: Facts, x: Array) -> Any:
    if not (axes := tuple(range(x.ndim)[softmax_axes(facts)])):
        raise ValueError(f"It has no axis {facts.attrs['axis']}.")
    shifted = x - x.max(axes, keepdims=True, initial=-np.inf)
    if facts.type == "Softmax":
        powers = np.exp(shifted, out=shifted)
        return np.divide(powers, _sum(powers, axes, True).astype(x.dtype), out=powers)
    powers = np.exp(shifted)
    # The largest term is 1, beside which the others would lose their digits.
    others = _sum(np.where(shifted == 0, 0, powers), axes, True)
    return shifted - np.log1p(others + (np.sum(shifted == 0, axes, keepdims=True) - 1))


def _hardmax(facts: Facts, x: Array) -> Any:
    axes = range(x.ndim)[softmax_axes(facts)]
    flat = x.reshape(
        math.prod(x.shape[: axes[0]]),
        math.prod(x.shape[a] for a in axes),
        math.prod(x.shape[axes[-1] + 1 :]),
    )
    return (np.arange(flat.shape[1])[:, None] == flat.argmax(1, keepdims=True)).reshape(x.shape)


def _axes(facts: Facts, given: Array | None) -> tuple[int, ...]:
    """Older versions have them as an attribute."""
    return tuple(map(int, facts.attrs.get("axes", ()) if given is None else given.flat))


def _reducing(function: Callable[..., Any]) -> Kernel:
    def kernel(facts: Facts, x: Array, axes: Array | None = None) -> Any:
        named = _axes(facts, axes)
        along = named if named or facts.attrs.get("noop_with_empty_axes") else None
        return function(x, along, keepdims=bool(facts.attrs["keepdims"]))

    return kernel


def _mean(x: Array, axes: tuple[int, ...] | None, keepdims: bool) -> Any:
    """NumPy adds pairwise only along the last axis. Float64 is as good along any."""
    total = np.sum(x, axes, float, keepdims=keepdims)
    return total / math.prod(x.shape if axes is None else (x.shape[axis] for axis in axes))


def _sum(x: Array, axes: tuple[int, ...] | None, keepdims: bool) -> Any:
    return np.sum(x, axes, float if is_real_float(x.dtype) else x.dtype, keepdims=keepdims)


def _reshape(facts: Facts, x: Array, shape: Array) -> Any:
    keeps = not facts.attrs.get("allowzero")
    return x.reshape([x.shape[at] if keeps and not n else n for at, n in enumerate(shape.flat)])


def _flatten(facts: Facts, x: Array) -> Any:
    axis = facts.attrs["axis"]
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _batch_norm(facts: Facts, x: Array, *others: Array) -> Any:
    scale, offset, mean, variance = (
        v.reshape(v.shape + (1,) * (x.ndim - 1 - v.ndim)) for v in others
    )
    return (x - mean) / np.sqrt(variance + facts.attrs["epsilon"]) * scale + offset


def _local_norm(facts: Facts, x: Array) -> Any:
    size, own = facts.attrs["size"], facts.attrs
    squares = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    total = sum(squares[:, start : start + x.shape[1]] for start in range(size))
    return x / (own["bias"] + own["alpha"] / size * total) ** own["beta"]


def _spread(facts: Facts, x: Array, value: Array) -> Any:
    return grids.spread(
        value, x.shape, facts.attrs.get("axis", 1), facts.attrs.get("block_size", 0)
    )


def _dequantise(facts: Facts, x: Array, scale: Array, zero: Array | None = None) -> Any:
    wide = np.float64 if x.dtype == np.int32 else scale.dtype
    shift = 0 if zero is None else _spread(facts, x, zero.astype(wide))
    return (x.astype(wide) - shift) * _spread(facts, x, scale)


def _saturate(facts: Facts, x: Array) -> Any:
    """Whole numbers as an integer type. Those that it cannot hold become its nearest end."""
    limits = ml_dtypes.iinfo(helper.tensor_dtype_to_np_dtype(facts.attrs["to"]))
    return np.clip(np.nan_to_num(x), limits.min, limits.max).astype(np.int64)


def _zip_map(facts: Facts, x: Array) -> Any:
    """Its maps from labels to scores are compared as rows of scores, in the order of the labels."""
    labels = facts.attrs.get("classlabels_int64s") or facts.attrs["classlabels_strings"]
    return np.atleast_2d(x)[:, np.argsort(labels)]


@dataclass(frozen=True)
class Present:
    """An optional value that is there. One that is not is `None`."""

    value: Any


def _slice(facts: Facts, x: Array, *given: Array | None) -> Any:
    """It differs from Python's: going backwards, a start before the first value is the first."""
    older = [facts.attrs.get(name) for name in ("starts", "ends", "axes")]
    padded: list[Any] = [*(given or older), None, None]
    starts, ends, axes, steps = padded[:4]
    parts = [slice(None)] * x.ndim
    for at, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis, step = at if axes is None else axes[at], 1 if steps is None else steps[at]
        parts[axis] = slice(max(int(start), -x.shape[axis]), int(end), int(step))
    return x[tuple(parts)]


def _clip(facts: Facts, x: Array, low: Any = None, high: Any = None) -> Any:
    """A limit that is left out is the type's largest number, and not an infinity."""
    ends = ml_dtypes.finfo(x.dtype) if is_real_float(x.dtype) else np.iinfo(x.dtype)
    low = facts.attrs.get("min", ends.min) if low is None else low
    high = facts.attrs.get("max", ends.max) if high is None else high
    return np.minimum(np.maximum(x, low), high).reshape(x.shape)


def _range(start: Array, limit: Array, step: Array) -> Any:
    first, size = start.item(), step.item()
    return first + np.arange(max(-int((first - limit.item()) // size), 0)) * size


def _insert(items: list[Array], new: Array, position: Array | None = None) -> Any:
    at = len(items) if position is None else position.item()
    if not -len(items) <= at <= len(items):
        raise IndexError(f"Position {at} is not in a sequence of {len(items)}.")
    return [*items[:at], new, *items[at:]]


def _checked_lengths(lengths: Array, most: int) -> Array:
    if ((lengths < 0) | (lengths > most)).any():
        raise ValueError(f"Its lengths must be from 0 to {most}, and reach {lengths.max()}.")
    return lengths


def _reverse_sequence(facts: Facts, x: Array, lengths: Array) -> Any:
    lengths = _checked_lengths(lengths, x.shape[facts.attrs["time_axis"]])
    return by_evaluator(facts)(facts, x, lengths)


def _to_text(x: Array) -> Any:
    names = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
    texts = (f"{float(v):.8g}" if is_real_float(x.dtype) else str(int(v)) for v in x.flat)
    return np.array([names.get(text, text) for text in texts], object).reshape(x.shape)


def _scale(facts: Facts, x: Array) -> Any:
    return (x - np.float32(facts.attrs["offset"])) * np.float32(facts.attrs["scale"])


def _normalise(facts: Facts, x: Array) -> Any:
    x, kind = x.astype(float), facts.attrs["norm"]
    size = x.max(-1) if kind == "MAX" else np.linalg.norm(x, int(kind[1]), -1)
    return x / np.where(size == 0, 1, size)[..., None]


def _with_scalar(place: int) -> Kernel:
    """For an input that may be a list of one number, which the evaluator does not take."""

    def kernel(facts: Facts, *inputs: Array) -> Any:
        given = [x.reshape(()) if at == place else x for at, x in enumerate(inputs)]
        return by_evaluator(facts)(facts, *given)

    return kernel


def _like(facts: Facts, op_type: str, opset: int, **attrs: Any) -> Kernel:
    """The kernel of another op, or another version, that does the same with these attributes."""
    node = helper.make_node(op_type, facts.node.input, facts.node.output, **facts.attrs, **attrs)
    return by_evaluator(Facts(node, {"": opset}))


def constant_of(facts: Facts) -> Array:
    ((name, value),) = facts.attrs.items()
    if name == "sparse_value":
        raise Unsupported(f"Lockstep has no reference for {facts}, which is sparse.")
    if name == "value":
        return to_array(value)
    kinds = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    return encoded(np.array(value, kinds[name.removesuffix("s")]))


KERNELS: dict[str, Kernel] = {
    "Abs": _plain(np.abs),
    "Add": _plain(np.add),
    "AveragePool": _with_attrs(windows.average_pool),
    "Clip": _clip,
    "Concat": lambda facts, *inputs: np.concatenate(inputs, facts.attrs["axis"]),
    "Conv": _with_attrs(windows.convolve),
    "ConvInteger": _with_attrs(windows.convolve_integers),
    "ConvTranspose": _with_attrs(windows.convolve_transposed),
    "CumSum": _with_scalar(1),
    "DequantizeLinear": _dequantise,
    "Div": _plain(_divide),
    "Erf": _plain(_erf),
    "Exp": _plain(np.exp),
    "Flatten": _flatten,
    "Gather": lambda facts, x, indices: np.take(x, indices, facts.attrs["axis"]),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda _, x: _mean(x, tuple(range(2, x.ndim)), True),
    "GlobalMaxPool": lambda _, x: x.max(tuple(range(2, x.ndim)), keepdims=True),
    "Hardmax": _hardmax,
    "Identity": lambda _, x: x,
    "LRN": _local_norm,
    "LogSoftmax": _softmax,
    "MatMul": _plain(matmul),
    "MatMulInteger": _matmul_integer,
    "Max": _folding(np.maximum),
    "MaxPool": lambda facts, x: windows.max_pool(facts.attrs, x, facts.has_output(1)),
    "Min": _folding(np.minimum),
    "Mul": _plain(np.multiply),
    "Neg": _plain(np.negative),
    "OneHot": _with_scalar(1),
    "Optional": lambda _, x=None: x if x is None else Present(x),
    "OptionalGetElement": lambda _, x: x.value if isinstance(x, Present) else x,
    "Pow": _plain(_power),
    "Range": _plain(_range),
    "ReduceMean": _reducing(_mean),
    "ReduceSum": _reducing(_sum),
    "Relu": lambda _, x: np.maximum(x, 0),
    "Reshape": _reshape,
    "Resize": resizing.resize,
    "ReverseSequence": _reverse_sequence,
    "Round": _plain(np.rint),
    "SequenceInsert": _plain(_insert),
    "Sigmoid": _plain(_sigmoid),
    "Slice": _slice,
    "Softmax": _softmax,
    "Softplus": lambda _, x: np.logaddexp(x, 0),
    "Softsign": lambda _, x: x / (1 + np.abs(x)),
    "Sqrt": _plain(np.sqrt),
    "Squeeze": lambda facts, x, axes=None: x.squeeze(_axes(facts, axes) or None),
    "Sub": _plain(np.subtract),
    "Tanh": _plain(np.tanh),
    "Transpose": lambda facts, x: x.transpose(facts.attrs.get("perm")),
    "Unsqueeze": lambda facts, x, axes=None: np.expand_dims(x, _axes(facts, axes)),
    "Upsample": resizing.resize,
    "Where": _plain(np.where),
    "ai.onnx.ml.Normalizer": _normalise,
    "ai.onnx.ml.Scaler": _scale,
    "ai.onnx.ml.ZipMap": _zip_map,
    "com.microsoft.DequantizeLinear": _dequantise,
    f"{OWN_DOMAIN}.Lengths": lambda facts, x: _checked_lengths(x, facts.attrs["most"]),
    f"{OWN_DOMAIN}.Saturate": _saturate,
    f"{OWN_DOMAIN}.Spread": _spread,
    f"{OWN_DOMAIN}.Unpack": lambda facts, x: grids.unpacked(x, facts.attrs["bits"]),
}


def is_tiny(dtype: DType) -> bool:
    """A float of 8 bits or fewer."""
    return is_real_float(dtype) and dtype.itemsize == 1


def kernel_for(facts: Facts, types: Sequence[DType]) -> Kernel:
    """`types` are those of its inputs and results."""
    if facts.type in ("Cast", "CastLike") and not any(is_tiny(t) or t.kind == "O" for t in types):
        return lambda _, x, *like: x  # The caller gives each result its type.
    if facts.type == "Cast" and types[0].kind != "O" == types[1].kind:
        return _plain(_to_text)
    if facts.type == "Scatter":
        return _like(facts, "ScatterElements", 11)
    if facts.type == "RoiAlign" and facts.version < 16:
        return _like(facts, "RoiAlign", 16, coordinate_transformation_mode="output_half_pixel")
    if facts.type == "BatchNormalization" and not facts.attrs.get("training_mode"):
        return _batch_norm
    return KERNELS.get(facts.type) or by_evaluator(facts)
