"""Shrinks a located slice's shapes and then its values, while it fails the same way."""

import time
from collections.abc import Iterator, Mapping

import numpy as np

from lockstep.arrays import Array, is_inexact
from lockstep.diagnose.probes import Probe, Prober
from lockstep.model import slicing
from lockstep.model.op_recording import Trace, Value

Leaves = Mapping[Value, Array]

MAX_VALUES_TRIED_SINGLY = 16


def smaller_probes(trace: Trace, start: Probe, prober: Prober, deadline: float) -> Iterator[Probe]:
    """Yields each smaller slice that has the same signature, until none does or time is up."""
    leaves: Leaves = start.piece.leaves
    for propose in (_smaller_shapes, _simpler_values):
        improved = True
        while improved:
            improved = False
            for candidate in propose(leaves):
                if time.monotonic() > deadline:
                    return
                piece = slicing.cut(trace, start.piece.steps, start.piece.outputs, candidate)
                if probe := prober.failing(piece, exactly=start.signature):
                    leaves, improved = candidate, True
                    yield probe
                    break


def _smaller_shapes(leaves: Leaves) -> Iterator[Leaves]:
    """Axes of one size usually have to stay equal, so they are first cut together, then singly.

    Either end may hold the values that matter. A cut that the ops do not allow makes the
    reference raise, and so is no failure.
    """
    axes = [(value, axis) for value, array in leaves.items() for axis in range(array.ndim)]
    axes = [(v, axis) for v, axis in axes if v.origin != "literal" or is_inexact(leaves[v].dtype)]
    for size in sorted({leaves[value].shape[axis] for value, axis in axes} - {0, 1}, reverse=True):
        alike = [(value, axis) for value, axis in axes if leaves[value].shape[axis] == size]
        half = (size + 1) // 2
        parts = dict.fromkeys([(0, 1), (0, half), (size - half, size), (size - 1, size)])
        for group in [alike, *([one] for one in alike if len(alike) > 1)]:
            for start, stop in parts:
                smaller = dict(leaves)
                for value, axis in group:
                    smaller[value] = smaller[value].take(range(start, stop), axis)
                yield smaller


def _simpler_values(leaves: Leaves) -> Iterator[Leaves]:
    """Every proposal makes some values ones, or whole, and undoes neither, so the pass ends."""
    for value, array in leaves.items():
        if value.origin == "literal" or array.dtype.kind in "OSUb":
            continue
        ones = np.ones_like(array)
        options = [ones, *([np.round(array)] if array.dtype.kind == "f" else [])]
        if 1 < array.size <= MAX_VALUES_TRIED_SINGLY:
            positions = np.arange(array.size).reshape(array.shape)
            options += [np.where(positions == index, ones, array) for index in range(array.size)]
        for option in options:
            if np.asarray(option).tobytes() != array.tobytes():
                yield {**leaves, value: np.asarray(option)}
