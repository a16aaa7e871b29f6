"""The rule by which each StableHLO op rounds, and its traits."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from lockstep.arrays import dtype_named, is_inexact
from lockstep.ir import rules as r
from lockstep.ir.ops import Trait, traits_by_op
from lockstep.ir.rules import Rule
from lockstep.sources.stablehlo import kernels, reducing
from lockstep.sources.stablehlo.instructions import IOTA, Instruction
from lockstep.sources.stablehlo.modules import sizes_of

_LEAST_WEIGHTS = 64
"""A constant with more values than this, which are not all equal, is handled as a weight."""

_OPS = {
    r.MOVE: """abs broadcast broadcast_in_dim complex concatenate conj constant dynamic_slice
        dynamic_update_slice gather get_dimension_size imag iota negate pad real reverse select
        slice""",
    r.RESHAPE: "reshape",
    r.TRANSPOSE: "transpose",
    r.PICK: "clamp maximum minimum",
    r.BITCAST: "bitcast_convert next_after",
    r.ADD: "add",
    r.SUBTRACT: "subtract",
    r.MULTIPLY: "multiply",
    r.SQUARE: "square",
    r.CAST: "convert",
    r.DIVIDE: "divide",
    r.ROOT: "rsqrt sqrt",
    r.FUNCTION: "acosh case cosh if while",
    r.ELEMENTWISE: "erf log tanh",
    r.EXP: "exponential",
    r.POWER: "power",
    r.SIGMOID: "logistic",
    r.ERFC: "erfc",
    r.SINE: "sine",
    r.COSINE: "cosine",
    r.TANGENT: "tan",
    r.LOG1P: "exponential_minus_one log_plus_one",
    r.HYPERBOLIC: "asinh atanh sinh",
    r.ANGLE: "acos asin atan",
    r.ATAN2: "atan2",
    r.SPECIAL: "polygamma zeta",
    r.LOG_GAMMA: "digamma lgamma",
    r.BATCH_NORM: "batch_norm_inference batch_norm_training",
    r.CONTRACTION: "convolution dot dot_general",
    r.COMPARE: "compare",
    r.FLOOR: "floor",
    r.CEIL: "ceil",
    r.ROUND: "round_nearest_even",
    r.ROUND_AWAY: "round_nearest_afz",
    r.SIGN: "sign",
    r.TOP_K: "top_k",
    r.TRUNCATE_REMAINDER: "remainder",
    r.NARROW: "reduce_precision",
    r.POOL_GRADIENT: "select_and_scatter",
    r.FRESH_DRAW: "rng",
    r.SEEDED_DRAW: "rng_bit_generator",
}
_RULES = {op: rule for rule, ops in _OPS.items() for op in ops.split()}

_REDUCING = {"add": r.SUM_IN_OWN_TYPE, "maximum": r.PICK, "minimum": r.PICK}
_BY_COMBINER = {
    "reduce": {**_REDUCING, "multiply": r.REDUCTION},
    "reduce_window": {**_REDUCING, "multiply": r.RUNNING_PRODUCT},
    "scatter": {
        "add": r.SCATTER_ADD,
        **dict.fromkeys(["maximum", "minimum", reducing.REPLACE], r.MOVE),
    },
}
_PICKING = frozenset(
    f"stablehlo.{name}" for name in "and compare constant maximum minimum not or select".split()
)

_TRAITS = {
    Trait.CONVERTS | Trait.FOLDS: "convert",
    Trait.SPREADS: "broadcast_in_dim reshape",
    Trait.BROADCASTS: "broadcast_in_dim",
    Trait.MAY_ADD_WIDER: "reduce",
    Trait.PASSES_FIRST: """broadcast broadcast_in_dim clamp convert dynamic_slice gather pad reshape
        reverse slice transpose""",
    Trait.PASSES_ALL: "concatenate maximum minimum select",
    Trait.PICKS: "slice",
    Trait.INDEXES: "gather",
    Trait.IGNORES_VALUES: "get_dimension_size",
}
_TRAITS_OF = traits_by_op(_TRAITS)


def traits_of(own: Instruction) -> Trait:
    name, traits = own.type.partition(".")[2], Trait.IS_STABLEHLO
    if name == "constant":
        value = own.attrs["value"]
        if value.size > _LEAST_WEIGHTS and is_inexact(value.dtype):
            traits |= Trait.WEIGHT if (value != value.flat[0]).any() else traits
    elif name == "compare" and own.attrs["comparison_direction"] == "NE":
        traits |= Trait.NOT_EQUAL
    elif name == "scatter" and reducing.combiner(own) in ("add", reducing.REPLACE):
        traits |= Trait.INDEXES
    return traits | _TRAITS_OF.get(name, traits)


def rule_of(own: Instruction) -> tuple[Rule | None, dict[str, Any]]:
    """The rule, if the op is listed, and the attributes that the rule reads."""
    name, attrs = own.type.partition(".")[2], own.attrs
    if name in ("abs", "sign") and own.operands[0].spec.dtype.startswith("complex"):
        return r.FUNCTION, {}
    if name == "compare" and attrs["comparison_direction"] in ("EQ", "NE"):
        return r.EQUAL, {}
    if name == "broadcast_in_dim":
        before, after = (math.prod(sizes_of(x.spec)) for x in (*own.operands, *own.results))
        axes = attrs["broadcast_dimensions"]
        return r.RESHAPE if axes == sorted(axes) and before == after else r.MOVE, {}
    if name == "sort":
        rule, found = _sort(own)
        if _leaves_order_open(own):
            rule = r.UNSTABLE_ARGSORT if rule is r.TOP_K else r.UNSTABLE_SORT
        return rule, {**found, "sort_axis": attrs.get("dimension", -1), "held": tuple(own.held)}
    if name in _BY_COMBINER:
        return _combining(own, name)
    if name == "select_and_scatter":
        return _RULES[name], {
            "axes": [a for a, n in enumerate(attrs["window_dimensions"]) if n > 1]
        }
    if name == "batch_norm_inference":
        return _RULES[name], {key: attrs[key] for key in ("epsilon", "feature_index")}
    return _RULES.get(name), {"is_training": name == "batch_norm_training"}


def _combining(own: Instruction, name: str) -> tuple[Rule | None, dict[str, Any]]:
    if (rule := _BY_COMBINER[name].get(reducing.combiner(own))) or name == "scatter":
        return rule, {}
    if not all(inner.type in _PICKING for inner in own.regions[0].instructions):
        return _BY_COMBINER[name]["multiply"], {}
    axes = own.attrs.get("dimensions", ())
    if len(axes) == 1 and _counts_along(own, axes[0]):
        picked = [int(_on_samples(own, *pair)[1]) for pair in ((1, 0, 2, 1), (2, 0, 1, 1))]
        if picked in ([1, 0], [0, 1]):
            return r.ARGMAX if picked[0] else r.ARGMIN, {"axis": axes[0]}
    return r.CHOOSE, {}


def _sort(own: Instruction) -> tuple[Rule, dict[str, Any]]:
    """An argsort is a `top_k` of all the values, or of their negatives."""
    if len(own.results) == 1:
        return r.PICK, {}
    last = len(own.results[0].spec.shape or ()) - 1
    if own.attrs.get("dimension", -1) in (-1, last) and _counts_along(own, last):
        is_first = [bool(_on_samples(own, *pair)[0]) for pair in ((1, 2, 0, 1), (2, 1, 0, 1))]
        if _on_samples(own, -2, 1, 1, 0)[0] == is_first[0] != is_first[1]:
            return r.TOP_K, {"is_ascending": is_first[0]}
    return r.CHOOSE, {}


def _leaves_order_open(sort: Instruction) -> bool:
    """For a sort that is not stable, and that has a payload which it does not compare."""
    region = sort.regions[0]
    used = {operand for inner in region.instructions for operand in inner.operands}
    compares_all = used.issuperset(region.arguments[: 2 * len(sort.results)])
    return not (sort.attrs.get("is_stable") or compares_all)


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
