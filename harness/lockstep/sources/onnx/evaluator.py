"""Runs one node with the `onnx` package's own evaluator."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from lockstep.sources.onnx.nodes import Facts, Unsupported, decoded

Kernel = Callable[..., Any]
"""Takes the node's `Facts` and then its inputs. Returns a value, or a tuple of them."""


def _has_one_score(facts: Facts) -> bool:
    """ONNX does not say how a classifier makes two classes' scores of one. Runtimes differ."""
    own = facts.attrs
    labels = [value for name, value in own.items() if name.startswith("classlabels")]
    if not facts.type.endswith("Classifier") or max(map(len, labels), default=0) > 2:
        return False
    return max(len(set(own.get("class_ids", ()))), len(own.get("intercepts", ()))) < 2


@functools.lru_cache(1024)
def by_evaluator(facts: Facts) -> Kernel:
    from onnx.reference import ReferenceEvaluator

    if _has_one_score(facts):
        raise Unsupported(f"Lockstep has no reference for {facts}, with one score for two classes.")
    node = NodeProto()
    node.CopyFrom(facts.node)
    node.domain = facts.type.rpartition(".")[0]
    node.input[:] = [name and f"input{at}" for at, name in enumerate(node.input)]
    node.output[:] = [name and f"output{at}" for at, name in enumerate(node.output)]
    # Given a bare node, it would ignore the opsets and run the op's newest version.
    sides = (
        [helper.make_empty_tensor_value_info(n) for n in own if n]
        for own in (node.input, node.output)
    )
    try:
        evaluator = ReferenceEvaluator(helper.make_graph([node], "one", *sides), dict(facts.opsets))
    except RuntimeError:
        raise Unsupported(f"Lockstep has no reference for the op {facts}.") from None

    def kernel(_: Facts, *inputs: Any) -> Any:
        given = (decoded(x) if isinstance(x, np.ndarray) else x for x in inputs)
        feeds = {name: x for name, x in zip(node.input, given, strict=False) if name}
        return tuple(evaluator.run([*filter(None, node.output)], feeds))

    return kernel
