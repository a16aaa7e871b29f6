"""The rule by which each ATen op rounds, and its traits. See `definitions` for the other ops."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from lockstep.ir import rules as r
from lockstep.ir.ops import Trait, traits_by_op
from lockstep.ir.rules import Rule
from lockstep.sources.pytorch import graphs
from lockstep.sources.pytorch.graphs import Node

_LIKE = """empty_like full_like new_empty new_empty_strided new_full new_ones new_zeros ones_like
    sym_numel sym_size sym_stride zeros_like"""

_OPS = {
    r.MOVE: f"""{_LIKE} _conj _unsafe_index _upsample_nearest_exact1d _upsample_nearest_exact2d
        _upsample_nearest_exact3d as_strided as_strided_scatter broadcast_in_dim cat channel_shuffle
        complex conj conj_physical constant_pad_nd diag_embed diagonal diagonal_scatter embedding
        expand eye fill flip full gather im2col imag index
        index_fill index_select masked_fill masked_scatter masked_select max_unpool2d max_unpool3d
        nan_to_num narrow neg ones pad pixel_shuffle pixel_unshuffle real reflection_pad1d
        reflection_pad2d reflection_pad3d repeat repeat_interleave replication_pad1d
        replication_pad2d replication_pad3d rev roll scalar_tensor select select_scatter slice
        slice_scatter split split_with_sizes stack take tril triu unbind unfold unsafe_split
        upsample_nearest1d upsample_nearest2d upsample_nearest3d view_as_complex view_as_real where
        zero zeros index_copy""",
    r.RESHAPE: """_local_scalar_dense _unsafe_view alias clone collapse_view detach item lift_fresh
        reshape split_dim squeeze unsqueeze view view_of""",
    r.TRANSPOSE: "permute t transpose",
    r.PICK: """amax amin aminmax clamp clamp_max clamp_min clip fmax fmin hardtanh max_pool1d
        max_pool2d max_pool3d maximum minimum relu relu6""",
    r.CAST: "_to_copy convert_element_type copy",
    r.ADD: "add",
    r.SUBTRACT: "rsub sub",
    r.MULTIPLY: "mul",
    r.SQUARE: "square",
    r.DIVIDE: "div true_divide",
    r.ROOT: "reciprocal sqrt",
    r.FUNCTION: "acosh cosh erfinv hypot",
    r.ELEMENTWISE: "log log10 log2 rsqrt tanh",
    r.ERF: "erf",
    r.ERFC: "erfc",
    r.EXP: "exp",
    r.POWER: "exp2 pow",
    r.SIGMOID: "sigmoid",
    r.SHIFTED: "celu elu selu softplus",
    r.SINE: "sin",
    r.COSINE: "cos",
    r.TANGENT: "tan",
    r.LOG1P: "expm1 log1p",
    r.HYPERBOLIC: "asinh atanh sinh",
    r.ANGLE: "acos asin atan",
    r.ATAN2: "atan2",
    r.SPECIAL: "i0 igamma igammac polygamma special_i0e special_i1 special_i1e special_zeta",
    r.LOG_GAMMA: "digamma lgamma",
    r.SOFTMAX: "_safe_softmax _softmax softmax",
    r.LOG_SOFTMAX: "_log_softmax log_softmax",
    r.REDUCTION: "prod",
    r.RUNNING_PRODUCT: "cumprod",
    r.RESAMPLE: """_upsample_bicubic2d_aa _upsample_bilinear2d_aa upsample_bicubic2d
        upsample_bilinear2d upsample_linear1d upsample_trilinear3d""",
    r.ELIMINATION: "linalg_det linalg_inv",
    r.SUM: "cumsum sum",
    r.SCATTER_ADD: """col2im embedding_dense_backward max_pool2d_with_indices_backward scatter_add
        unfold_backward""",
    r.MEAN: """_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
        adaptive_avg_pool3d mean""",
    r.AVERAGE_POOL: "avg_pool1d avg_pool2d avg_pool3d",
    r.MATMUL: "bmm dot linear matmul mm mv",
    r.CONTRACTION: """conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
        convolution""",
    r.COMPARE: "ge gt le lt",
    r.EQUAL: "eq ne",
    r.FLOOR: "floor",
    r.CEIL: "ceil",
    r.SIGN: "sign",
    r.TRUNCATE: "trunc",
    r.ARGMAX: "argmax",
    r.ARGMIN: "argmin",
    r.FLOOR_DIVIDE: "floor_divide",
    r.FLOOR_REMAINDER: "remainder",
    r.TRUNCATE_REMAINDER: "fmod",
    r.RELU_GRADIENT: "threshold_backward",
    r.CHOOSE: "_unique2 histc unique_consecutive unique_dim",
    r.UNLISTED: "arange linspace logspace",
}
_RULES = {op: rule for rule, ops in _OPS.items() for op in ops.split()}

_WITH_INDICES = """adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d cummax cummin
    kthvalue max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices median
    nanmedian"""

_TRAITS = traits_by_op(
    {
        Trait.CONVERTS: "_to_copy convert_element_type",
        Trait.PASSES_FIRST: """_to_copy _unsafe_view alias clamp clone constant_pad_nd expand index
            permute repeat reshape select slice split split_with_sizes squeeze transpose unbind
            unsqueeze view""",
        Trait.PASSES_ALL: "cat maximum minimum stack where",
        Trait.PICKS: "select slice split split_with_sizes unbind",
        Trait.INDEXES: "embedding gather index_select one_hot",
        Trait.IGNORES_VALUES: _LIKE,
        Trait.NOT_EQUAL: "ne",
    }
)

TWO_SIDED = frozenset(
    {r.ADD, r.SUBTRACT, r.MULTIPLY, r.DIVIDE, r.COMPARE, r.EQUAL, r.FLOOR_DIVIDE, r.TRUNCATE_DIVIDE}
    | {r.FLOOR_REMAINDER, r.TRUNCATE_REMAINDER}
)
"""Their rules take two inputs, even where one is a Python number."""

FILLS = re.compile("fill|full|where|clamp|clip|hardtanh|pad|scatter|scalar_tensor")
"""Their floats become values of the result, and so are rounded to its type."""

_REDUCERS = {
    None: r.MOVE,
    "amax": r.PICK,
    "amin": r.PICK,
    "add": r.SCATTER_ADD,
    "sum": r.SCATTER_ADD,
}


def short_name(node: Node) -> str:
    """`add` for `aten.add.Tensor`. Empty for an op that is not PyTorch's own."""
    space, name, *_ = node["op"].split(".")
    name = name if name in _RULES else name.removesuffix("_copy")
    return name if space in ("aten", "prims") else ""


def traits_of(node: Node) -> Trait:
    return _TRAITS.get(short_name(node), Trait(0))


def draws(node: Node) -> bool:
    """PyTorch's tag is also on ops that draw only in training, such as attention."""
    own, tags = graphs.named_arguments(node), getattr(graphs.target_of(node["op"]), "tags", ())
    keys = own.keys() & {"train", "training", "p", "dropout", "dropout_p"}
    return torch.Tag.nondeterministic_seeded in tags and all(own[key] != 0 for key in keys)


def is_uninitialised(node: Node) -> bool:
    """Its values may be anything, as a random op's may."""
    return short_name(node).removeprefix("new_").startswith("empty")


def _is_last(axis: Any, node: Node) -> bool:
    return axis in (-1, node["rank"] - 1)


def rule_of(node: Node, own: Mapping[str, Any]) -> Rule | None:
    """`None` if it is not listed. `own` are its arguments by name."""
    name, rule = short_name(node), _RULES.get(short_name(node))
    uses_indices, has_scale = (
        [1] in node["used"],
        own.get("alpha", 1) != 1 or own.get("beta", 1) != 1,
    )
    if draws(node) or is_uninitialised(node):
        return r.FRESH_DRAW
    if name in _WITH_INDICES.split():
        return r.CHOOSE if uses_indices else r.PICK
    match name:
        case "":
            is_plain = graphs.gives_numbers(node)
            return None if is_plain or not any("float" in t for t in node["types"]) else r.OPAQUE
        case "add" | "sub" | "rsub" | "addmm" | "addmv" | "baddbmm" | "index_add" if has_scale:
            return None
        case "addmm" | "addmv" | "baddbmm":
            return r.CONTRACTION_WITH_BIAS
        case "convolution_backward":
            return r.CONTRACTION_WITH_BIAS if sum(own["output_mask"]) == 1 else None
        case _ if rule in (r.MATMUL, r.CONTRACTION) and own.get("bias"):
            return r.CONTRACTION_WITH_BIAS
        case _ if rule is r.AVERAGE_POOL and own.get("divisor_override"):
            return r.UNLISTED
        case "abs":
            return r.FUNCTION if own.get("is_complex") else r.MOVE
        case "view" if node["op"].endswith(".dtype"):
            return r.BITCAST
        case "div" if own.get("rounding_mode"):
            return r.FLOOR_DIVIDE if own["rounding_mode"] == "floor" else r.TRUNCATE_DIVIDE
        case "pow" if own.get("exponent") == 2:
            return r.SQUARE
        case "round":
            return None if own.get("decimals") else r.ROUND
        case "max" | "min":
            return None if uses_indices else r.PICK
        case "sort" | "topk" | "argsort":
            if name != "argsort" and not uses_indices:
                return r.PICK
            return r.TOP_K if _is_last(own["dim"], node) and node["rank"] else r.CHOOSE
        case "index_add":
            return r.SCATTER_ADD
        case "index_put" | "_unsafe_index_put" | "put":
            return r.SCATTER_ADD if own["accumulate"] else r.MOVE
        case "scatter" | "scatter_reduce":
            return _REDUCERS.get(own.get("reduce"), r.UNLISTED)
        case "grid_sampler" | "grid_sampler_2d" | "grid_sampler_3d":
            return r.CHOOSE if own["interpolation_mode"] == 1 else r.RESAMPLE
        case "_native_batch_norm_legit_no_training" if own["weight"] and own["bias"]:
            return r.BATCH_NORM
        case _ if re.fullmatch(r"_?fft_(c2c|r2c|c2r)", name):
            return r.FOURIER if min(own["dim"], default=0) > 0 else r.UNLISTED
    return rule


def attrs_of(node: Node, rule: Rule, own: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that its rule reads."""
    if rule in (r.SOFTMAX, r.LOG_SOFTMAX):
        return {"along": slice(own["dim"], own["dim"] + 1 or None)}
    if rule is r.AVERAGE_POOL:
        sizes, axes = own["kernel_size"], int(short_name(node)[-2])
        return {"ksize": [math.prod(sizes) if sizes[1:] else sizes[0] ** axes]}
    return {"epsilon": own["eps"], "feature_index": 1} if rule is r.BATCH_NORM else {}
