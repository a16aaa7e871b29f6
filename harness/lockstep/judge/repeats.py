"""Measures how much the reference's own rounding moves each result, by running a call again.

In a large model a few rows of a result are often a hundred times more sensitive than the rest. Real
runs find those rows in a twentieth of the time that simulated ones take.
"""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from lockstep.arrays import Array
from lockstep.compare.precision import chunks
from lockstep.ir.interpreter import runner_for
from lockstep.ir.program import Program, Slot, Values, variable_path
from lockstep.judge.limits import HELD_WEIGHTS, REPEATS
from lockstep.judge.residuals import errors, own_size


def rounding_shares(
    program: Program, values: Values, first: Mapping[str, Array]
) -> dict[str, Array]:
    """The standard deviation of each value of the `first` results, as a share of its size.

    Each run changes the last bit of some inputs, so that every op rounds differently. The runs are
    compared with each other, never with float64, so the reference's faults add nothing. Flat.
    """
    runner, random = runner_for(program), np.random.default_rng(0)
    first = {path: value for path, value in first.items() if _is_wide_float(value) and value.size}
    sums = {path: np.zeros((2, value.size), np.float32) for path, value in first.items()}
    sizes = {path: own_size(value, value.dtype) for path, value in first.items()}
    pairs = [
        (s, value) for s, value in zip(program.slots, values, strict=True) if value is not None
    ]
    changed = _worth_changing(pairs)
    for _ in range(REPEATS):
        given = [(s, _nudged(x, random) if at in changed else x) for at, (s, x) in enumerate(pairs)]
        again = runner.run(
            [value for slot, value in given if slot.kind == "argument"],
            {slot.name: value for slot, value in given if slot.kind != "argument"},
        )
        results = dict(zip(program.outputs, again.outputs, strict=True))
        results.update((variable_path(name), value) for name, value in again.updates.items())
        for path, total in sums.items():
            if results[path].shape != first[path].shape:
                return {}
            for part in chunks(first[path].size):
                e, y = errors(results[path].reshape(-1), first[path].reshape(-1), part)
                share = e / sizes[path](part, y)
                total[:, part] += share, share * share
    shares = {}
    for path, (total, squares) in sums.items():
        variance = np.maximum(squares - total * total / (REPEATS + 1), 0) / REPEATS
        # So few runs say little about one value, and the values of a row are about as sensitive.
        rows = variance.reshape(-1, *first[path].shape[-1:])
        shares[path] = np.sqrt(np.maximum(rows, rows.mean(-1, keepdims=True))).reshape(-1)
    return shares


def _worth_changing(pairs: Sequence[tuple[Slot, Array]]) -> set[int]:
    """The arguments, and the smallest weights. A few in each layer change how all of it rounds."""
    weights = sorted((x.size, at) for at, (slot, x) in enumerate(pairs) if slot.kind != "argument")
    totals = itertools.accumulate(size for size, _ in weights)
    left_out = {at for (_, at), total in zip(weights, totals, strict=True) if total > HELD_WEIGHTS}
    return set(range(len(pairs))) - left_out


def _is_wide_float(value: Array) -> bool:
    return value.dtype in (np.float32, np.float64)


def _nudged(value: Array, random: np.random.Generator) -> Array:
    """Whole numbers stay as they are: they are masks and counts, which no backend rounds."""
    if not _is_wide_float(value):
        return value
    flips = random.integers(0, 2, value.shape, np.uint8) & (value != np.rint(value))
    return np.asarray(value.view(f"u{value.itemsize}") ^ flips).view(value.dtype)
