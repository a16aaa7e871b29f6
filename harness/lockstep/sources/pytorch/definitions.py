"""Defines an op by simpler ones, so that the referee knows how it may round.

Most definitions are PyTorch's own decompositions. Each goes one level down.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.fx.experimental.proxy_tensor import make_fx

from lockstep.arrays import Array, is_inexact
from lockstep.sources.pytorch import graphs, op_rules, tensors
from lockstep.sources.pytorch.graphs import Graph, Node

aten = torch.ops.aten

_MOST_KEPT = 4096


def _with_index(pick: Any, place: Any) -> Callable[..., Any]:
    return lambda x, dim, keepdim=False: (pick(x, dim, keepdim), place(x, dim, keepdim))


def _leaky(x: Any, slope: Any = 0.01) -> Any:
    """PyTorch's own compares with zero, which would make each value a possible tie."""
    return x.clamp_min(0) + x.clamp_max(0) * slope


def _variance(x: Any, dims: Any, correction: Any = 1, **_: Any) -> Any:
    squares = (x - x.mean(dims, keepdim=True)).abs().square()
    total = squares.sum(dims)
    return total / max(squares.numel() // max(total.numel(), 1) - (correction or 0), 0)


def _norm(x: Any, order: Any = 2, dim: Any = None, keepdim: bool = False, **rest: Any) -> Any:
    """PyTorch's own takes a power of 0.5, for which the referee would allow far more."""
    if order == 2 and rest.get("dtype") is None and not x.is_complex():
        return x.square().sum(dim, keepdim).sqrt()
    return decomposition_table[aten.linalg_vector_norm.default](x, order, dim, keepdim, **rest)


def _scaled(sign: int) -> Callable[..., Any]:
    return lambda x, y, alpha=1: x + y * (sign * alpha)


def _each_gradient(*args: Any) -> list[Any]:
    masks = ([at == own for at in range(3)] for own in range(3))
    pairs = enumerate(zip(args[-1], masks, strict=True))
    return [
        aten.convolution_backward(*args[:-1], m)[n] if is_on else None for n, (is_on, m) in pairs
    ]


_OWN: dict[str, Callable[..., Any]] = {
    "aten.add.Tensor": _scaled(1),
    "aten.sub.Tensor": _scaled(-1),
    "aten.max.dim": _with_index(torch.amax, torch.argmax),
    "aten.min.dim": _with_index(torch.amin, torch.argmin),
    "aten.linalg_vector_norm.default": _norm,
    "aten.leaky_relu.default": _leaky,
    "aten._prelu_kernel.default": _leaky,
    "aten.convolution_backward.default": _each_gradient,
    "prims.var.default": _variance,
}

_known: dict[str, Graph | None] = {}


def definition_of(node: Node, inputs: Sequence[Array], is_wide: bool) -> Graph | None:
    """For inputs of these shapes. It takes the node's inputs, and gives its outputs.

    Its floats are float64 if it `is_wide`, and otherwise float32.
    """
    numbers = {own["number"] for own in graphs.references_of(node) if "number" in own}
    given = [x.item() if at in numbers else _example(x, is_wide) for at, x in enumerate(inputs)]
    seen = [repr(x) if at in numbers else f"{x.dtype}{x.shape}" for at, x in enumerate(given)]
    key = json.dumps([*map(node.get, ("op", "args", "kwargs", "picks")), seen])
    if key not in _known:
        if len(_known) >= _MOST_KEPT:
            del _known[next(iter(_known))]
        try:
            _known[key] = _traced(node, given)
        except Exception:  # A decomposition refuses what it does not cover, with any error.
            _known[key] = None
    return _known[key]


def _example(value: Array, is_wide: bool) -> torch.Tensor:
    dtype = tensors.torch_type(value.dtype)
    if is_inexact(value.dtype):
        dtype = torch.float64 if is_wide else torch.float32
    return torch.empty(value.shape, dtype=dtype.to_complex() if value.dtype.kind == "c" else dtype)


def _traced(node: Node, given: Sequence[Any]) -> Graph | None:
    target: Any = graphs.target_of(node["op"])
    define = _OWN.get(node["op"]) or decomposition_table.get(target) or target.decompose

    def function(*flat: Any) -> list[Any]:
        def refer(kind: str, at: int) -> Any:
            return flat[at] if kind == "tensor" else given[at]

        kwargs = {key: graphs.decoded(own, refer) for key, own in node["kwargs"].items()}
        found = define(*graphs.decoded(node["args"], refer), **kwargs)
        return [picked(found, place) for place in node["picks"]]

    examples = [x if isinstance(x, torch.Tensor) else torch.empty(()) for x in given]
    with (
        warnings.catch_warnings(action="ignore"),
        torch.no_grad(),
        torch.backends.mkldnn.flags(False),
    ):
        module = make_fx(function, tracing_mode="fake")(*examples)
        if any(_mutates(own.target) for own in module.graph.nodes):
            module = make_fx(torch.func.functionalize(module), tracing_mode="fake")(*examples)
    module.graph.eliminate_dead_code()
    graph = graphs.Reader().graph(module)
    is_circular = any(
        own["op"] == node["op"] and not op_rules.rule_of(own, graphs.named_arguments(own))
        for own in graph["nodes"]
    )
    return None if is_circular or len(graph["results"]) != len(node["picks"]) else graph


def _mutates(target: Any) -> bool:
    return isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable


def picked(result: Any, place: Sequence[int]) -> Any:
    for at in place:
        result = result[at]
    return result
