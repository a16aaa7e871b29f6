"""Finds the ops of a call whose inputs leave their result undefined."""

import contextlib
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from lockstep.arrays import Array, widen
from lockstep.model import stablehlo_ops
from lockstep.model.graph import Graph, Site
from lockstep.model.interpreter import GraphInterpreter, OutOfSteps
from lockstep.model.ops import Op, Tensor
from lockstep.model.runtime import to_array

_MAX_STEPS = 100_000
_SHIFTS = ("LeftShift", "RightShift")
_FAKE_QUANT = "FakeQuantWithMinMaxArgs"
_OVERWRITES = ("TensorScatterUpdate", "ResourceScatterNdUpdate")
_WATCHED = {"Cast", "InTopKV2", "Mean", "SqrtGrad", _FAKE_QUANT, *_SHIFTS, *_OVERWRITES}


Deed = tuple[str, str, str, Site | None, str]
"""An op's function, name, type and the line that it keeps itself, and then what it does."""


def undefined_behaviour(graph: Graph, values: Sequence[Array | None]) -> list[Deed]:
    """For the first op of each type that does any."""
    found: dict[str, Deed] = {}

    def watch(op: Op, inputs: list[Tensor]) -> list[Tensor]:
        if what := _undefined(op, inputs):
            found.setdefault(op.type, (op.function, op.node.name, op.type, op.site(graph), what))
        return op.execute(inputs)

    if not graph.resources and graph.op_types & {*_WATCHED, stablehlo_ops.CALL_MODULE}:
        with contextlib.suppress(OutOfSteps, tf.errors.OpError, TypeError, ValueError):
            GraphInterpreter(graph).run(values, watch, _MAX_STEPS)
    return list(found.values())


def describe(graph: Graph, undefined: Sequence[Deed]) -> list[str]:
    """One sentence for each of `undefined_behaviour`'s answers."""
    sentences = []
    for function, name, op_type, own, what in undefined:
        site = own or graph.sites.get((function, name))
        op = f'{op_type} "{name}"' + (f" at {site}" if site else "")
        sentences.append(f"{op} {what}. The result of that is undefined.")
    return sentences


def _undefined(op: Op, inputs: list[Tensor]) -> str | None:
    if isinstance(op, stablehlo_ops.StableHloOp) and (what := op.undefined(inputs)):
        return what
    if op.kind == "Cast" and op.input_types[0].is_floating and op.output_types[0].is_integer:
        target, whole = op.output_types[0], np.trunc(widen(to_array(inputs[0])))
        if not ((whole >= float(target.min)) & (whole < float(target.max + 1))).all():
            return f"casts NaN or an out-of-range value to {target.name}"
    elif op.type == _FAKE_QUANT and _zero_point_is_a_tie(op):
        return "has its zero point halfway between two steps"
    elif op.type == "InTopKV2":
        targets = to_array(inputs[1])
        if ((targets < 0) | (targets >= to_array(inputs[0]).shape[-1])).any():
            return "has a target that is not one of the classes"
    elif op.type == "Mean" and op.input_types[0].is_integer:
        shape, axes = inputs[0].shape, to_array(inputs[1]).reshape(-1)
        if any(shape[axis] == 0 for axis in axes):
            return "averages no integers, and so divides by zero"
    elif op.type == "SqrtGrad":
        if ((to_array(inputs[0]) == 0) & (to_array(inputs[1]) == 0)).any():
            return "multiplies the infinite slope of a square root at zero by zero"
    elif op.type in _SHIFTS:
        amounts = to_array(inputs[1])
        if ((amounts < 0) | (amounts >= 8 * amounts.itemsize)).any():
            return "shifts by a negative amount, or by the type's width or more"
    elif op.type in _OVERWRITES and (indices := to_array(inputs[1])).size:
        rows = indices.reshape(-1, indices.shape[-1])
        if len(np.unique(rows, axis=0)) < len(rows):
            return "writes to one index twice"
    return None


def _zero_point_is_a_tie(op: Op) -> bool:
    """Rounding then decides which end of the range loses a step."""
    low, high = op.attrs["min"], op.attrs["max"]
    steps = 2 ** op.attrs["num_bits"] - 1 - op.attrs["narrow_range"]
    return bool(low < 0 < high and abs(-low / (high - low) * steps % 1 - 0.5) < 1e-4)
