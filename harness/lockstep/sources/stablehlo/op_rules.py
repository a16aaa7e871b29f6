"""For each StableHLO op, the TensorFlow op that rounds and decides as it does.

So the referee needs only one set of tables. An op that is not listed counts as any function does.
Two kinds have no TensorFlow op: `RoundAway`, and `Choose`, which picks values by comparing others.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lockstep.arrays import dtype_named, is_inexact
from lockstep.sources.stablehlo import kernels, reducing
from lockstep.sources.stablehlo.modules import sizes_of
from lockstep.sources.stablehlo.instructions import IOTA, Instruction

_LEAST_WEIGHTS = 64
"""A constant with more values than this, which are not all equal, is handled as a weight."""

_PLAIN = dict(
    pair.split(":")
    for pair in """add:AddV2 batch_norm_inference:FusedBatchNorm batch_norm_training:FusedBatchNorm
    bitcast_convert:Bitcast broadcast:BroadcastTo case:Case ceil:Ceil clamp:ClipByValue
    complex:Complex concatenate:ConcatV2 conj:Conj constant:Const convert:Cast convolution:Conv2D
    cosine:Cos divide:RealDiv dot:Einsum dot_general:Einsum dynamic_slice:XlaDynamicSlice
    dynamic_update_slice:XlaDynamicUpdateSlice exponential:Exp exponential_minus_one:Expm1
    floor:Floor gather:XlaGather get_dimension_size:Size if:If imag:Imag iota:Fill
    log_plus_one:Log1p logistic:Sigmoid maximum:Maximum minimum:Minimum multiply:Mul negate:Neg
    next_after:Bitcast pad:PadV2 power:Pow real:Real reduce_precision:XlaReducePrecision
    remainder:TruncateMod reshape:Reshape reverse:ReverseV2 round_nearest_afz:RoundAway
    round_nearest_even:Rint select:SelectV2 select_and_scatter:MaxPoolGrad sine:Sin slice:Slice
    subtract:Sub top_k:TopKV2 transpose:Transpose while:While""".split()
)
_SAME_NAME = frozenset(
    """abs acos acosh asin asinh atan atan2 atanh cosh digamma erf erfc lgamma log polygamma rsqrt
    sign sinh sqrt square tan tanh zeta""".split()
)
_COMPARISONS = {
    "EQ": "Equal",
    "NE": "NotEqual",
    "GE": "GreaterEqual",
    "GT": "Greater",
    "LE": "LessEqual",
    "LT": "Less",
}
_BY_COMBINER = {
    "reduce": {"add": "Sum", "maximum": "Max", "minimum": "Min", "multiply": "Prod"},
    "reduce_window": {
        "add": "Cumsum",
        "maximum": "MaxPool",
        "minimum": "MaxPool",
        "multiply": "Cumprod",
    },
    "scatter": {
        "add": "TensorScatterAdd",
        "maximum": "TensorScatterMax",
        "minimum": "TensorScatterMin",
        reducing.REPLACE: "TensorScatterUpdate",
    },
}
_PICKING = frozenset(
    f"stablehlo.{name}" for name in "and compare constant maximum minimum not or select".split()
)


def kind_of(own: Instruction) -> tuple[str, dict[str, Any]]:
    """The kind, and the attributes that Lockstep reads from an op of that kind."""
    name, attrs = own.type.partition(".")[2], own.attrs
    first = own.operands[0].spec if own.operands else None
    if first and first.dtype.startswith("complex") and name in ("abs", "sign"):
        return f"Complex{name.title()}", {}
    if name == "constant":
        value = attrs["value"]
        is_varied = value.size > _LEAST_WEIGHTS and (value != value.flat[0]).any()
        return "Const", {"is_weight": bool(is_varied and is_inexact(value.dtype))}
    if name == "compare":
        return _COMPARISONS[attrs["comparison_direction"]], {}
    if name == "broadcast_in_dim":
        before, after = (math.prod(sizes_of(x.spec)) for x in (*own.operands, *own.results))
        axes = attrs["broadcast_dimensions"]
        keeps_order = axes == sorted(axes) and before == after
        return "Reshape" if keeps_order else "BroadcastTo", {}
    if name == "sort":
        return _sort(own)
    if name in _BY_COMBINER:
        return _combining(own, name)
    kind = name.title() if name in _SAME_NAME else _PLAIN.get(name, own.type)
    if name == "select_and_scatter":
        return kind, {"axes": [a for a, n in enumerate(attrs["window_dimensions"]) if n > 1]}
    if name == "gather":
        return kind, _last_start(own, attrs["start_index_map"], attrs["slice_sizes"])
    if name == "batch_norm_inference":
        return kind, {key: attrs[key] for key in ("epsilon", "feature_index")}
    return kind, {"is_training": name == "batch_norm_training"}


def _last_start(own: Instruction, axes: list[int], sizes: list[int]) -> dict[str, Any]:
    """The largest index that is in range on each of the indexed axes."""
    shape = own.operands[0].spec.shape or ()
    return {"last_start": min(((shape[axis] or 1) - sizes[axis] for axis in axes), default=0)}


def _combining(own: Instruction, name: str) -> tuple[str, dict[str, Any]]:
    kind = _BY_COMBINER[name].get(reducing.combiner(own))
    if name == "scatter":
        axes = own.attrs["scattered_dims_to_operand_dims"]
        return kind or own.type, _last_start(own, axes, [1] * (max(axes, default=0) + 1))
    if kind or not all(inner.type in _PICKING for inner in own.regions[0].instructions):
        return kind or _BY_COMBINER[name]["multiply"], {}
    axes = own.attrs.get("dimensions", ())
    if len(axes) == 1 and _counts_along(own, axes[0]):
        picked = [int(_on_samples(own, *pair)[1]) for pair in ((1, 0, 2, 1), (2, 0, 1, 1))]
        if picked in ([1, 0], [0, 1]):
            return "ArgMax" if picked[0] else "ArgMin", {"axis": axes[0]}
    return "Choose", {}


def _sort(own: Instruction) -> tuple[str, dict[str, Any]]:
    """An argsort is a `top_k` of all the values, or of their negatives."""
    if len(own.results) == 1:
        return "XlaSort", {}
    last = len(own.results[0].spec.shape or ()) - 1
    if own.attrs.get("dimension", -1) in (-1, last) and _counts_along(own, last):
        is_first = [bool(_on_samples(own, *pair)[0]) for pair in ((1, 2, 0, 1), (2, 1, 0, 1))]
        is_by_value = _on_samples(own, -2, 1, 1, 0)[0] == is_first[0] != is_first[1]
        if is_by_value:
            return "TopKV2", {"is_ascending": is_first[0]}
    return "Choose", {}


def _counts_along(own: Instruction, axis: int) -> bool:
    """Whether its second operand holds each value's index on this axis."""
    second = own.held.get(1)
    is_iota = second and second.type == IOTA and second.attrs["iota_dimension"] == axis
    return bool(is_iota and len(own.results) == 2 and not own.captured and kernels.has_kernel(own))


def _on_samples(own: Instruction, *numbers: int) -> list[Any]:
    region = own.regions[0]
    pairs = zip(numbers, region.arguments, strict=True)
    return kernels.run_body(
        region, [np.array(n).astype(dtype_named(x.spec.dtype)) for n, x in pairs]
    )
