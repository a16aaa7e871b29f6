"""Divides a trace's steps into parts that run one after another: its layers, where they repeat."""

import itertools
from collections.abc import Sequence

import numpy as np

from lockstep.ir.ops import Trait
from lockstep.ir.trace import Step, Value

_PERIODS = range(4, 2000)
"""How many steps a layer may have."""

_LEAST_SAVED = 0.4
"""Each program has a fixed cost, so layers are cut apart only if this share of the steps repeat."""


def sizes_in(steps: Sequence[Step]) -> set[Value]:
    """The whole numbers that follow from shapes alone. A part takes those as literals."""
    found = set[Value]()
    for step in steps:
        is_fixed = all(value.origin == "literal" or value in found for value in step.inputs)
        if Trait.IGNORES_VALUES in step.op.traits or (is_fixed and found.intersection(step.inputs)):
            found.update(v for v in step.results if v.array.dtype.kind in "iu" and v.array.ndim < 2)
    return found


def by_layer(steps: Sequence[Step]) -> list[Sequence[Step]]:
    """What comes before the layers, each layer, and the rest. Only one part if too few repeat."""
    kinds: dict[object, int] = {}
    looks = (
        (step.op.type, *((v.array.shape, v.array.dtype) for v in (*step.inputs, *step.results)))
        for step in steps
    )
    keys = np.array([kinds.setdefault(look, len(kinds)) for look in looks])
    saved = first = period = spare = 0
    for tried in _PERIODS[: len(steps) // 2]:
        breaks = np.flatnonzero(np.r_[True, keys[tried:] != keys[:-tried], True])
        at = int(np.diff(breaks).argmax())
        length = int(breaks[at + 1] - breaks[at] - 1)
        if (own := length - length % tried) > saved:
            saved, first, period, spare = own, int(breaks[at]), tried, length % tried
    if saved < max(_LEAST_SAVED * len(steps), 1):
        return [steps]
    first = min(
        range(first, first + spare + 1), key=lambda at: _crossing(steps, at + period, period)
    )
    ends = [0, *range(first, first + saved + period + 1, period), len(steps)]
    return [steps[start:end] for start, end in itertools.pairwise(ends) if end > start]


def _crossing(steps: Sequence[Step], at: int, period: int) -> int:
    """How many values one layer would hand to the next, if it were cut here."""
    made = {value for step in steps[at - period : at] for value in step.results}
    return len(made.intersection(v for step in steps[at : at + period] for v in step.inputs))


def by_size(steps: Sequence[Step], most_bytes: int) -> list[Sequence[Step]]:
    """Parts whose results each take at most this much, or that are one step."""
    parts, room = list[list[Step]](), -1
    for step in steps:
        if (size := sum(value.array.nbytes for value in step.results)) > room:
            parts.append([])
            room = most_bytes
        parts[-1].append(step)
        room -= size
    return [*parts]
