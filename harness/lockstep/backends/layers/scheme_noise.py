"""Predicts the error that a quantised file's own rounding gives its outputs.

The file's ops run in float twice: as they are, and with the weights and each quantised tensor
rounded afresh. A wrong weight is in both runs, so it adds nothing to their difference. Nor does a
range that is far too narrow or too wide for the values, because it is corrected first.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from lockstep.arrays import Array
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

_DRAWS, _MANY_WEIGHTS = 4, 1 << 20


def expected_powers(
    file: FileGraph, samples: Sequence[Sequence[Array]], shares: Sequence[float], generated: bool
) -> list[tuple[float, float]]:
    """Each output's variance and mean squared error. `shares` weigh the samples."""
    limits = _GENERATED if generated else _REAL
    exact, seen, clean = file.in_float(), dict[Key, Array](), []
    for inputs in samples:
        values = exact.run_all(inputs)
        clean.append([values.get(key, np.zeros(0)) for key in file.outputs])
        for key, value in values.items():
            if (tensor := file.tensors[key]).step and value.size:
                clipped = np.sum(
                    (value < tensor.low - tensor.step) | (value > tensor.high + tensor.step)
                )
                low, high, count, total = seen.get(key, np.zeros(4))
                ends = np.fmin(low, value.min()), np.fmax(high, value.max())
                seen[key] = np.array([*ends, count + clipped, total + value.size])
    fixed = {file.tensors[op.outputs[0]].step for op in file.ops if op.type in _FIXED_RANGE}
    ranges = {
        key: file.tensors[key]
        if file.tensors[key].step in fixed
        else _fair_range(file.tensors[key], facts, limits)
        for key, facts in seen.items()
    }
    weights = sum(weight.value.size for op in file.ops for weight in file.weights_of(op))
    totals = np.zeros((len(file.outputs), 3))
    for seed in range(1 if weights > _MANY_WEIGHTS else _DRAWS):
        noisy = file.rounded_again(seed, {k for k, own in ranges.items() if own != file.tensors[k]})
        for inputs, wanted, share in zip(samples, clean, shares, strict=True):
            values = _rounded(dict(zip(file.inputs, inputs, strict=True)), ranges)
            for op in file.ops:
                values.update(_rounded(noisy.results(op, values), ranges))
            for total, key, right in zip(totals, file.outputs, wanted, strict=True):
                if right.dtype.kind == "f" and right.size and values[key].shape == right.shape:
                    error = np.subtract(values[key], right, dtype=float)
                    noise = np.sum(error[np.isfinite(error)] ** 2)
                    total += share * np.array([right.var() * right.size, noise, error.size])
    return [
        (signal / (count or 1), noise / (count or 1)) for signal, noise, count in totals.tolist()
    ]


def _rounded(values: dict[Key, Array], ranges: dict[Key, FileTensor]) -> dict[Key, Array]:
    return {key: ranges[key].rounded(v) if key in ranges else v for key, v in values.items()}


def _fair_range(tensor: FileTensor, seen: Array, limits: _Limits) -> FileTensor:
    low, high, clipped, count = map(float, seen)
    span, beyond = tensor.high - tensor.low, max(tensor.low - low, high - tensor.high)
    if clipped > max(2, limits.clipped * count) or beyond > limits.beyond * span:
        tensor = dataclasses.replace(tensor, low=-np.inf, high=np.inf)
    if count >= _FEW_VALUES and 0 < limits.waste * (high - low) < span:
        tensor = dataclasses.replace(tensor, step=tensor.step * limits.waste * (high - low) / span)
    return tensor
