"""Decides whether near-ties explain where a quantised file's integer output differs.

Such an output follows from decisions on floats: an argmax, a comparison, a cast. Those floats are
moved as far as the file's own rounding can move them, many times, and the rest is computed again.
A difference is a tie only if the reference's value and the file's both come out of that. So one
near-tie in a count excuses a difference of one, and no more.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array
from lockstep.ir.trace import Value
from lockstep.layers.network import Network
from lockstep.layers.scheme_noise import DRAWS, Simulation

_TRIES = 400

_GIVE_INDICES = {"ARG_MAX", "ARG_MIN", "ARGMAX", "ARGMIN", "TOPK", "TOPK_V2", "NONZERO", "WHERE"}
_COUNT = {"SUM", "CUMSUM", "REDUCESUM"}


def unexplained(
    file: Network, inputs: Sequence[Array], outputs: Sequence[tuple[Any, ...]]
) -> list[int]:
    """Takes each output's number, the reference's value and the file's. Returns for each how many
    of its differences are no ties."""
    simulation = Simulation(generated=True)  # One sample says little of the ranges.
    exact = simulation.run_exact(file, inputs)
    deciding = [_deciding(file, exact, file.outputs[number]) for number, *_ in outputs]
    squares = {key: np.zeros(exact[key].shape) for own in deciding for key in own}
    for seed in range(DRAWS):
        rounded = simulation.rounding(file, seed)(inputs)
        for key in (key for key in squares if rounded[key].shape == exact[key].shape):
            error = np.subtract(rounded[key], exact[key], dtype=float)
            squares[key] += np.where(np.isfinite(error), error, 0) ** 2 / DRAWS
    reach = {key: _reach(own, file.ranges[key].step) for key, own in squares.items()}
    return [
        _count(file.in_float(), exact, {k: reach[k] for k in keys}, file.outputs[number], sides)
        for keys, (number, *sides) in zip(deciding, outputs, strict=True)
    ]


def _deciding(file: Network, values: Mapping[Value, Array], output: Value) -> list[Value]:
    """The last tensors before the output that hold more than whole numbers."""
    pending, found = [output], []
    for key in pending:
        value = values.get(key, np.zeros(0))
        if value.dtype.kind == "f" and (value != np.round(value)).any():
            found.append(key)
        elif key in file.producers:
            pending += [name for name in file.takes[file.producers[key]] if name not in pending]
    return found


def _reach(squares: Array, step: float) -> Array:
    """How far rounding can move each value. The more values, the larger their largest error."""
    least = max(float(squares.mean()), step**2 / 12)
    return np.asarray(np.sqrt(np.maximum(squares, least)) * (3 + math.sqrt(math.log(squares.size))))


def _count(
    file: Network,
    values: Mapping[Value, Array],
    reach: Mapping[Value, Array],
    output: Value,
    sides: Sequence[Array],
) -> int:
    differ = sides[0] != sides[1]
    if not reach:
        return int(differ.sum())
    known = {key: values[key] for key in (*file.inputs, *reach)}
    kinds = {step.op.type.upper() for step in file.steps_for(output, known)}
    # A count takes every step between its extremes. An index takes only the values that it is
    # seen to take.
    is_amount = kinds.isdisjoint(_GIVE_INDICES) or not kinds.isdisjoint(_COUNT)
    wanted, random = np.array([side[differ] for side in sides], np.int64), np.random.default_rng(0)
    reached, seen = np.zeros(wanted.shape, bool), np.zeros((0, wanted.shape[1]), np.int64)
    stride = np.zeros(wanted.shape[1], np.int64)
    for turn in range(_TRIES):
        for key, most in reach.items():
            # The first tries give a count its extremes.
            share = np.clip(random.normal(0, 1, most.shape), -1, 1) * min(random.uniform(0, 2), 1)
            share = np.asarray((0, 1, -1)[turn]) if turn < 3 else share
            known[key] = np.asarray(values[key] + share * most, values[key].dtype)
        if (result := file.compute(output, known)).shape != differ.shape:
            continue
        own = result[differ].astype(np.int64)
        reached |= wanted == own
        if is_amount:
            seen = np.concatenate([seen, own[None]])
            stride, seen = np.gcd(stride, own - seen[0]), np.array([seen.min(0), seen.max(0)])
            is_step = (wanted - seen[0]) % np.maximum(stride, 1) == 0
            reached |= (seen[0] <= wanted) & (wanted <= seen[1]) & is_step
        if reached.all():
            break
    return int((~reached.all(0)).sum())
