"""Defines the ops that ONNX Runtime's optimiser and quantiser write into a file.

Their specification is the page ContribOperators in ONNX Runtime's repository.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, TypeProto, helper

from lockstep.arrays import Array
from lockstep.ir import grids
from lockstep.ir.grids import Grid
from lockstep.sources.onnx.definitions import (
    DEFINITIONS as STANDARD,
)
from lockstep.sources.onnx.definitions import (
    FLOAT,
    INTEGER,
    WINDOW,
    Define,
    Input,
    Writer,
    quantise,
    requantised,
)
from lockstep.sources.onnx.nodes import OWN_DOMAIN, Facts, tensor_type

Optional = Input | None


def _padded(inputs: Sequence[Input], count: int) -> list[Any]:
    return [*inputs, *[None] * (count - len(inputs))]


def _activated(w: Writer, x: str, settings: Sequence[float]) -> Any:
    kind = w.attrs.get("activation", "Identity")
    if kind == "Clip":
        return w.Clip(x, *map(w.number, settings))
    return getattr(w, kind)(x, **dict(zip(("alpha", "beta"), settings, strict=False)))


def _fused_conv(w: Writer, x: Input, weights: Input, bias: Optional, other: Optional) -> Any:
    total = w.plus(w.Conv(x, weights, bias, **w.picked(*WINDOW)), other)
    return _activated(w, total, w.attrs.get("activation_params", ()))


def _fused_gemm(w: Writer, x: Input, y: Input, bias: Optional) -> Any:
    w.refuse(activation_gamma="activation_gamma" in w.attrs)
    settings = w.picked("activation_alpha", "activation_beta")
    return _activated(w, STANDARD["Gemm"](w, x, y, bias), list(settings.values()))


def _fused_matmul(w: Writer, x: Input, y: Input) -> Any:
    def side(value: Input, letter: str) -> Any:
        order = list(range(len(value.shape)))
        if w.attrs.get(f"transBatch{letter}"):
            order = [*order[1:-1], 0, order[-1]]
        if w.attrs.get(f"trans{letter}"):
            order[-2:] = order[:-3:-1]
        return w.Transpose(value, perm=order)

    return w.scaled(w.MatMul(side(x, "A"), side(y, "B")), w.attrs.get("alpha", 1))


def _skip_norm(w: Writer, x: Input, skip: Input, scale: Input, *others: Optional) -> Any:
    centres = "Simplified" not in w.facts.type
    offset, bias = (*[None] * (not centres), *others, None, None)[:2]
    total, epsilon = w.plus(x, skip, bias), w.attrs.get("epsilon", 1e-12)
    result, mean, inverse = w.normalised(total, [-1], x.dtype, epsilon, centres)
    return w.plus(w.Mul(result, scale), offset), mean, inverse, total


def _embed_norm(w: Writer, *inputs: Any) -> Any:
    ids, kinds, words, places, segments, scale, offset, mask, at = _padded(inputs, 9)
    found = w.Gather(words, ids), w.Gather(places, at or list(range(ids.shape[1])))
    total = w.plus(*found, kinds and w.Gather(segments, kinds))
    result = w.normalised(total, [-1], words.dtype, w.attrs.get("epsilon", 1e-12))[0]
    if mask:
        counts = w.ReduceSum(w.cast(w.Equal(mask, np.int32(1)), mask.dtype), [1], keepdims=0)
    else:
        counts = w.Expand(np.int32(0), ids.shape[:1])
    return w.Add(w.Mul(result, scale), offset), counts, total


def _attend(
    w: Writer, sides: Sequence[str], sizes: Sequence[int], mask: Optional, bias: Optional
) -> Any:
    """`sides` are the queries, keys and values, by head. `sizes` are the batch, the numbers of
    queries and of keys, and the size of a head."""
    (query, key, value), (batch, queries, keys, size) = sides, sizes
    scores = w.MatMul(query, w.Transpose(key, perm=[0, 1, 3, 2]))
    scores = w.plus(w.scaled(scores, w.attrs.get("scale") or 1 / math.sqrt(size)), bias)
    if mask:
        w.refuse(**{"this shape of mask": mask.shape[0] != batch or len(mask.shape) > 3})
        if len(mask.shape) == 1:
            kept = w.Less(np.arange(keys, dtype=np.int32), w.Unsqueeze(mask, [1]))
        else:
            kept = w.Greater(mask, np.int32(0))
        penalty = w.Where(kept, w.number(0), w.number(w.attrs.get("mask_filter_value", -10000)))
        scores = w.Add(scores, w.Reshape(penalty, [batch, 1, -1, keys]))
    if w.attrs.get("unidirectional"):
        scores = w.Where(np.tri(queries, keys, keys - queries, bool), scores, w.number(-np.inf))
    result = w.MatMul(w.Softmax(scores), value)
    return w.Reshape(w.Transpose(result, perm=[0, 2, 1, 3]), [0, 0, -1])


def _by_head(w: Writer, x: str) -> Any:
    return w.Transpose(w.Reshape(x, [0, 0, w.attrs["num_heads"], -1]), perm=[0, 2, 1, 3])


def _attention(
    w: Writer,
    x: Input,
    weights: Input,
    bias: Optional,
    mask: Optional,
    past: Optional,
    score_bias: Optional,
) -> Any:
    projected = w.plus(w.MatMul(x, weights), bias)
    return _from_projected(w, x, projected, weights.shape[1] // 3, mask, past, score_bias)


def _quantised_attention(w: Writer, *inputs: Any) -> Any:
    x, weights, bias, x_scale, scale, mask, x_zero, zero, past = _padded(inputs, 9)
    projected = _integer_matmul(w, x, weights, x_scale, scale, x_zero, zero, bias)
    return _from_projected(w, x, projected, weights.shape[1] // 3, mask, past, None)


def _from_projected(
    w: Writer,
    x: Input,
    all_three: str,
    width: int,
    mask: Optional,
    past: Optional,
    score_bias: Optional,
) -> Any:
    w.refuse(**w.picked("do_rotary", "past_present_share_buffer"))
    widths = w.attrs.get("qkv_hidden_sizes", [width] * 3)
    parts = w.Split(all_three, widths, count=3, axis=2)
    query, *others = (_by_head(w, part) for part in parts)
    if past:
        others = [w.Concat(w.Gather(past, np.int64(at)), others[at], axis=2) for at in (0, 1)]
    keys = x.shape[1] + (past.shape[3] if past else 0)
    sizes = *x.shape[:2], keys, widths[0] // w.attrs["num_heads"]
    result = _attend(w, [query, *others], sizes, mask, score_bias)
    if not w.facts.has_output(1):
        return result
    return result, w.Concat(*(w.Unsqueeze(own, [0]) for own in others), axis=0)


def _multi_head_attention(
    w: Writer,
    query: Input,
    key: Optional,
    value: Optional,
    bias: Optional,
    mask: Optional,
    score_bias: Optional,
    past_key: Optional,
    past_value: Optional,
) -> Any:
    w.refuse(**{"packed inputs": not (key and value)})
    assert key and value
    is_by_head, width = len(key.shape) == 4, query.shape[2]
    biases = (
        w.Split(bias, [width, width, bias.shape[0] - 2 * width], count=3) if bias else [None] * 3
    )
    sides = [
        x if len(x.shape) == 4 else _by_head(w, w.plus(x, own))
        for x, own in zip((query, key, value), biases, strict=True)
    ]
    keys = key.shape[1 + is_by_head]
    if past_key:
        keys += past_key.shape[2]
        sides[1:] = w.Concat(past_key, sides[1], axis=2), w.Concat(past_value, sides[2], axis=2)
    sizes = *query.shape[:2], keys, width // w.attrs["num_heads"]
    return _attend(w, sides, sizes, mask, score_bias), *sides[1:]


def _rotated(w: Writer, x: str, places: str, cosines: Input, sines: Input, is_paired: int) -> Any:
    """`x` is by head. The tables say how many of a head's values turn."""
    own = {"interleaved": is_paired, "rotary_embedding_dim": 2 * cosines.shape[1]}
    return w.RotaryEmbedding(x, cosines, sines, places, **own)


def _rotary(w: Writer, x: Input, places: Input, cosines: Input, sines: Input) -> Any:
    w.refuse(scale=w.attrs.get("scale", 1) != 1, **w.picked("is_packed_batching"))
    batch, count, at = x.shape[0], x.shape[-2], places
    if math.prod(places.shape) == 1:  # It is the position of the first token.
        at = w.Add(w.Reshape(places, [1, 1]), np.tile(np.arange(count), (batch, 1)))
    if len(x.shape) == 4:
        return _rotated(w, x, at, cosines, sines, w.attrs.get("interleaved", 0))
    heads = w.attrs.get("num_heads") or x.shape[2] // (2 * cosines.shape[1])
    by_head = w.Transpose(w.Reshape(x, [0, 0, heads, -1]), perm=[0, 2, 1, 3])
    found = _rotated(w, by_head, at, cosines, sines, w.attrs.get("interleaved", 0))
    return w.Reshape(w.Transpose(found, perm=[0, 2, 1, 3]), x.shape)


def _grouped_attention(w: Writer, *inputs: Any) -> Any:
    """Row `b` has `lengths[b] + 1` keys. A first prompt may have padding after those, and any other
    call puts its new keys last among them. The rest of the cache that it returns is zero."""
    x, key, value, *past, lengths, total, cosines, sines, places, bias = _padded(inputs, 11)[:11]
    w.refuse(
        **{"these inputs": any(inputs[11:])}, smooth_softmax=w.attrs.get("smooth_softmax", 0) > 0
    )
    w.refuse(**w.picked("qk_output"))
    heads, groups, (batch, count) = w.attrs["num_heads"], w.attrs["kv_num_heads"], x.shape[:2]
    size = x.shape[2] // (heads if key else heads + 2 * groups)
    sides = (
        (x, key, value)
        if key
        else w.Split(x, [n * size for n in (heads, groups, groups)], count=3, axis=2)
    )
    query, *new = (
        w.Transpose(w.Reshape(own, [0, 0, -1, size]), perm=[0, 2, 1, 3]) for own in sides
    )
    ends, total = w.Add(w.Reshape(w.cast(lengths, INTEGER), [-1, 1]), [1]), w.cast(total, INTEGER)
    total = w.Reshape(total, [1])
    starts = w.Mul(w.Sub(ends, [count]), w.cast(w.Greater(total, [count]), INTEGER))
    own_places = w.Add(starts, np.arange(count))
    if w.attrs.get("do_rotary"):
        how = places or own_places, cosines, sines, w.attrs.get("rotary_interleaved", 0)
        query, new[0] = (_rotated(w, own, *how) for own in (query, new[0]))
    before = past[0].shape[2] if past[0] else 0
    every = w.Range(np.int64(0), w.Squeeze(w.Max(total, [before])), np.int64(1))
    is_old, is_used = w.Less(every, starts), w.Less(every, w.Add(starts, [count]))
    index = w.Min(
        w.Where(is_old, every, w.Add(w.Sub(every, starts), [before])), [before + count - 1]
    )
    index = w.Expand(w.Unsqueeze(index, [1, 3]), [batch, groups, 1, size])
    joined = (
        w.Concat(old, own, axis=2) if old else own for old, own in zip(past, new, strict=True)
    )
    present = [
        w.Where(w.Unsqueeze(is_used, [1, 3]), w.GatherElements(own, index, axis=2), w.number(0))
        for own in joined
    ]
    keys, values = (w.Gather(own, np.arange(heads) // (heads // groups), axis=1) for own in present)
    scores = w.MatMul(query, w.Transpose(keys, perm=[0, 1, 3, 2]))
    scores = w.scaled(scores, w.attrs.get("scale") or 1 / math.sqrt(size))
    if cap := w.attrs.get("softcap"):
        scores = w.scaled(w.Tanh(w.scaled(scores, 1 / cap)), cap)
    behind = w.Unsqueeze(w.Sub(w.Unsqueeze(own_places, [2]), every), [1])
    seen = w.And(w.GreaterOrEqual(behind, [0]), w.Unsqueeze(w.Less(every, ends), [1, 2]))
    if (window := w.attrs.get("local_window_size", -1)) > 0:
        seen = w.And(seen, w.Less(behind, [window]))
    result = w.MatMul(w.Softmax(w.Where(seen, w.plus(scores, bias), w.number(-np.inf))), values)
    return w.Reshape(w.Transpose(result, perm=[0, 2, 1, 3]), [0, 0, -1]), *present


def _gather_blocks(w: Writer, table: Input, ids: Input, scales: Input, zeros: Optional) -> Any:
    """A table of `uint8` has several numbers in each byte. By default its zero is the middle."""
    rank, bits, is_packed = len(table.shape), w.attrs.get("bits", 4), table.dtype == np.uint8
    is_usual = (
        w.attrs.get("gather_axis", 0) % rank
        == 0
        < w.attrs.get("quantize_axis", 1) % rank
        == rank - 1
    )
    w.refuse(**{"these axes": not is_usual})

    def rows(own: str) -> Any:
        found = w.Gather(own, ids)
        return w.cast(
            w.Unpack(found, domain=OWN_DOMAIN, bits=bits) if is_packed else found, w.dtype
        )

    steps, how = (
        rows(table),
        {"domain": OWN_DOMAIN, "axis": -1, "block_size": w.attrs.get("block_size", 128)},
    )
    zero = w.Spread(steps, rows(zeros), **how) if zeros else w.number(2 ** (bits - 1) * is_packed)
    return w.Mul(w.Sub(steps, zero), w.Spread(steps, w.Gather(scales, ids), **how))


def few_bits(facts: Facts, packed: Any, scales: Any, zeros: Any) -> tuple[Grid, Array]:
    """The weights of `MatMulNBits`, with a column for each result."""
    bits, rows, depth = facts.attrs.get("bits", 4), facts.attrs["N"], facts.attrs["K"]
    step, block = scales.reshape(rows, -1), np.arange(depth) // facts.attrs["block_size"]
    zero = np.full(step.shape, 2 ** (bits - 1)) if zeros is None else zeros.reshape(rows, -1)
    zero = grids.unpacked(zero, bits) if zero.dtype == np.uint8 else zero
    step, zero = (own[:, block].T.astype(np.float32) for own in (step, zero))
    whole = grids.unpacked(packed.reshape(rows, -1), bits)[:, :depth].T
    return Grid(step, zero, (0, 2**bits - 1)), whole


def _matmul_bits(
    w: Writer,
    x: Input,
    packed: Input,
    scales: Input,
    zeros: Optional,
    groups: Optional,
    bias: Optional,
) -> Any:
    w.refuse(g_idx=groups)
    rows, depth, block = w.attrs["N"], w.attrs["K"], w.attrs["block_size"]
    own, blocks = {"domain": OWN_DOMAIN, "bits": w.attrs.get("bits", 4)}, -(-depth // block)
    steps = w.cast(w.Unpack(w.Reshape(packed, [rows, blocks, -1]), **own), x.dtype)
    zero = w.number(2 ** (own["bits"] - 1))
    if zeros:
        zero = w.Reshape(zeros, [rows, -1])
        zero = (
            w.Slice(w.Unpack(zero, **own), [0], [blocks], [1]) if zeros.dtype.kind == "u" else zero
        )
        zero = w.Unsqueeze(w.cast(zero, x.dtype), [2])
    weights = w.Mul(w.Sub(steps, zero), w.Reshape(scales, [rows, blocks, 1]))
    weights = w.Slice(w.Reshape(weights, [rows, -1]), [0], [depth], [1])
    return w.plus(w.MatMul(x, w.Transpose(weights)), bias)


def _integer_matmul(w: Writer, *inputs: Any) -> Any:
    x, y, x_scale, y_scale, x_zero, y_zero, bias = _padded(inputs, 7)
    total = w.cast(w.MatMulInteger(x, y, x_zero, y_zero), w.dtype)
    return w.plus(w.Mul(total, w.Mul(x_scale, y_scale)), bias)


def _dynamic_matmul(
    w: Writer, x: Input, y: Input, scale: Input, zero: Optional, bias: Optional
) -> Any:
    steps, x_scale, x_zero = w.DynamicQuantizeLinear(x, count=3)
    return _integer_matmul(w, steps, y, x_scale, scale, x_zero, zero, bias)


IN_FLOAT: dict[str, tuple[str, tuple[int, ...], int]] = {
    **{f"QLinear{name}": (name, (0, 3), 6) for name in ("Add", "Mul")},
    **{
        f"QLinear{name}": (name, (0,), 3)
        for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")
    },
}
"""For an op on integers: the float op, the places of the integer inputs, and the place of the
result's scale. A scale and a zero point follow each integer input."""


def float_attributes(facts: Facts) -> list[AttributeProto]:
    return [own for own in facts.node.attribute if own.name not in ("channels_last", "opset")]


def _in_float(w: Writer, *inputs: Any) -> Any:
    own, kind = [*inputs, None], w.facts.node.op_type
    name, places, result = IN_FLOAT.get(kind, ("Concat", range(2, len(inputs), 3), 0))
    reals = [w.DequantizeLinear(*own[at : at + 3]) for at in places]
    attrs = {own.name: helper.get_attribute_value(own) for own in float_attributes(w.facts)}
    if w.attrs.get("channels_last"):
        last = len(inputs[0].shape) - 1
        found = getattr(w, name)(w.Transpose(reals[0], perm=[0, last, *range(1, last)]), **attrs)
        found = w.Transpose(found, perm=[0, *range(2, last + 1), 1])
    else:
        found = getattr(w, name)(*reals, **attrs)
    return w.quantised(w.Div(found, own[result]), own[result + 1])


def _quantised_gemm(w: Writer, *inputs: Any) -> Any:
    x, x_scale, x_zero, y, y_scale, y_zero, bias, scale, zero = _padded(inputs, 9)
    x, y = (w.Transpose(v) if w.attrs.get(f"trans{n}") else v for v, n in ((x, "A"), (y, "B")))
    total = w.plus(w.MatMulInteger(x, y, x_zero, y_zero), bias)
    scales = w.Mul(x_scale, np.float32(w.attrs.get("alpha", 1))), y_scale
    if not scale:
        return w.Mul(w.cast(total, FLOAT), w.Mul(*scales))
    return requantised(w, total, scales, scale, zero)


_DEFINITIONS: dict[str, Define] = {
    "Attention": _attention,
    "BiasGelu": lambda w, x, bias: w.Gelu(w.Add(x, bias)),
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "EmbedLayerNormalization": _embed_norm,
    "FastGelu": lambda w, x, bias: w.Gelu(w.plus(x, bias), approximate="tanh"),
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "Gelu": lambda w, x: w.Gelu(x),
    "GatherBlockQuantized": _gather_blocks,
    "GroupQueryAttention": _grouped_attention,
    "QAttention": _quantised_attention,
    "RotaryEmbedding": _rotary,
    "MatMulIntegerToFloat": _integer_matmul,
    "MatMulNBits": _matmul_bits,
    "MultiHeadAttention": _multi_head_attention,
    "QGemm": _quantised_gemm,
    **dict.fromkeys([*IN_FLOAT, "QLinearConcat"], _in_float),
    "QuantizeLinear": quantise,
    "QuickGelu": lambda w, x: w.Mul(x, w.Sigmoid(w.scaled(x, w.attrs.get("alpha", 1.702)))),
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
}
DEFINITIONS = {f"com.microsoft.{name}": define for name, define in _DEFINITIONS.items()}

_RESULTS: dict[str, Sequence[int | type]] = {
    "DequantizeLinear": [1],
    "EmbedLayerNormalization": [2, np.int32, 2],
    "MatMulIntegerToFloat": [2],
    "GatherBlockQuantized": [2],
    "QAttention": [2, 2],
    "QGemm": [8],
    "QLinearConcat": [1],
    "QuantizeLinear": [2],
    "SimplifiedLayerNormalization": [1, np.float32],
    "SkipLayerNormalization": [0, np.float32, np.float32, 0],
    "SkipSimplifiedLayerNormalization": [0, np.float32, np.float32, 0],
}
"""For each result, its type or the input whose type it has. Without a row it is the first."""

_WITHOUT_ZERO_POINT = {"QGemm": np.float32, "QuantizeLinear": np.uint8}


def result_types(facts: Facts, given: Sequence[TypeProto]) -> list[TypeProto]:
    name, inputs = facts.node.op_type, facts.placed(given)

    def type_of(row: Any) -> Any:
        if isinstance(row, int) and facts.has_input(row):
            return inputs[row]
        return tensor_type(np.dtype(_WITHOUT_ZERO_POINT[name] if isinstance(row, int) else row))

    rows = _RESULTS.get(name, [0] * len(facts.node.output))
    return [type_of(row) for row, own in zip(rows, facts.node.output, strict=False) if own]


def may_quantise_inputs(facts: Facts) -> bool:
    """An `accuracy_level` lets the runtime narrow the input to as little as 8 bits, or not."""
    return bool(facts.attrs.get("accuracy_level", 0) > 1)
