"""Predicts the error that a quantised file's own rounding gives its outputs.

The file's ops run in float twice: as they are, and with the weights and each quantised tensor
rounded afresh. A wrong weight is in both runs, so it adds nothing to their difference. Nor does a
range that is far too narrow or too wide for the values, because it is corrected first.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array
from lockstep.backends.layers import pieces
from lockstep.backends.layers.file_graph import FileGraph, FileTensor, Key


@dataclasses.dataclass(frozen=True)
class _Limits:
    """How badly a range may fit these inputs, having been calibrated on others."""

    clipped: float
    """The share of the values that lie outside it."""
    beyond: float
    """How far outside, as a share of the range."""
    waste: float
    """How many times too wide it is."""


_REAL, _GENERATED = _Limits(0.03, 0.5, 4.0), _Limits(1.0, 1.0, 8.0)

_FEW_VALUES = 64
"""Fewer say too little about the range that a tensor needs."""

_FIXED_RANGE = "LOGISTIC", "TANH", "SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION"

DRAWS, _MANY_WEIGHTS = 4, 1 << 20


class Simulation:
    """A file's float runs on some samples: `exact` ones, and ones that round afresh."""

    def __init__(self, file: FileGraph, generated: bool) -> None:
        self._file, self.exact = file, file.in_float()
        self._limits, self._seen = _GENERATED if generated else _REAL, dict[Key, Array]()

    def run_exact(self, inputs: Sequence[Array], share: float = 1.0) -> dict[Key, Array]:
        """Also notes the range that each tensor needs. The sample stands for `share` samples."""
        values = self.exact.run_all(inputs)
        for key, value in values.items():
            if (tensor := self._file.tensors[key]).step and value.size:
                clipped = np.sum(
                    (value < tensor.low - tensor.step) | (value > tensor.high + tensor.step)
                )
                low, high, *counts = self._seen.get(key, np.zeros(6))
                ends = np.fmin(low, value.min()), np.fmax(high, value.max())
                own = np.array([clipped, value.size, share * clipped, share * value.size])
                self._seen[key] = np.array([*ends, *(own + counts)])
        return values

    def run_rounded(
        self, samples: Sequence[Sequence[Array]], seed: int
    ) -> Iterator[dict[Key, Array]]:
        file = self._file
        fixed = {file.tensors[op.outputs[0]].step for op in file.ops if op.type in _FIXED_RANGE}
        ranges = {
            key: file.tensors[key]
            if file.tensors[key].step in fixed
            else _fair_range(file.tensors[key], facts, self._limits)
            for key, facts in self._seen.items()
        }
        noisy = file.rounded_again(seed, {k for k, own in ranges.items() if own != file.tensors[k]})
        for inputs in samples:
            values = _rounded(dict(zip(file.inputs, inputs, strict=True)), ranges)
            for op in file.ops:
                values.update(_rounded(noisy.results(op, values), ranges))
            yield values


def expected_noise(
    file: FileGraph, samples: Sequence[Sequence[Array]], shares: Sequence[float], generated: bool
) -> dict[str, Any]:
    """As JSON. `shares` weigh the samples.

    `powers` has each output's variance and mean squared error. `axes` has that error for each
    place on each axis of an output, and the piece that the place belongs to.
    """
    simulation, clean, axes = Simulation(file, generated), [], dict[tuple[int, ...], Any]()
    for inputs, share in zip(samples, shares, strict=True):
        values = simulation.run_exact(inputs, share)
        clean.append([values.get(key, np.zeros(0)) for key in file.outputs])
        for number, (key, value) in enumerate(zip(file.outputs, clean[-1], strict=True)):
            new = [own for own in enumerate(value.shape) if (number, *own) not in axes]
            if new and value.dtype.kind == "f" and value.size:
                found = pieces.along_axes(file, simulation.exact, values, key)
                axes.update({(number, *own): found[own[0]] for own in new})
    weights = sum(weight.value.size for op in file.ops for weight in file.weights_of(op))
    totals, sums = np.zeros((len(file.outputs), 3)), {at: np.zeros((2, at[2])) for at in axes}
    for seed in range(1 if weights > _MANY_WEIGHTS else DRAWS):
        runs = simulation.run_rounded(samples, seed)
        for values, wanted, share in zip(runs, clean, shares, strict=True):
            for number, (key, right) in enumerate(zip(file.outputs, wanted, strict=True)):
                if right.dtype.kind == "f" and right.size and key in values:
                    if values[key].shape != right.shape:
                        continue
                    error = np.subtract(values[key], right, dtype=float)
                    squares = np.where(np.isfinite(error), error, 0) ** 2
                    own = right.var() * right.size, squares.sum(), error.size
                    totals[number] += share * np.array(own)
                    for axis, size in enumerate(error.shape):
                        others = tuple(n for n in range(error.ndim) if n != axis)
                        sums[number, axis, size][0] += share * squares.mean(others)
                        sums[number, axis, size][1] += share
    return {
        "powers": [(a / (count or 1), b / (count or 1)) for a, b, count in totals.tolist()],
        "hides_ranges": file.hides_ranges,
        "axes": [
            {"output": at[0], "axis": at[1], "noise": (noise / count).tolist(), **axes[at]}
            for at, (noise, count) in sums.items()
            if count.all()
        ],
    }


def _rounded(values: dict[Key, Array], ranges: dict[Key, FileTensor]) -> dict[Key, Array]:
    return {key: ranges[key].rounded(v) if key in ranges else v for key, v in values.items()}


def _fair_range(tensor: FileTensor, seen: Array, limits: _Limits) -> FileTensor:
    low, high, clipped, count, clipped_in_all, count_in_all = map(float, seen)
    span, beyond = tensor.high - tensor.low, max(tensor.low - low, high - tensor.high)
    is_often = clipped > 2 and clipped_in_all > limits.clipped * count_in_all
    if is_often or beyond > limits.beyond * span:
        tensor = dataclasses.replace(tensor, low=-np.inf, high=np.inf)
    if count >= _FEW_VALUES and 0 < limits.waste * (high - low) < span:
        tensor = dataclasses.replace(tensor, step=tensor.step * limits.waste * (high - low) / span)
    return tensor
