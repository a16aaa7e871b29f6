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

HONEST_CLIPPING = 0.01, 0.5
"""Calibration on other inputs may clip this share of the values, by this share of the range."""

_FEW_VALUES = 64
"""Fewer say too little about the range that a tensor needs."""

_FIXED_RANGE = "LOGISTIC", "TANH", "SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION"

_DRAWS, _MANY_WEIGHTS = 4, 1 << 20


def expected_noise(
    file: FileGraph, samples: Sequence[Sequence[Array]], waste: float
) -> list[float]:
    """The mean squared error of each output. A range may be `waste` times too wide."""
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
        else _fair_range(file.tensors[key], facts, waste)
        for key, facts in seen.items()
    }
    weights = sum(weight.value.size for op in file.ops for weight in file.weights_of(op))
    totals = np.zeros((len(file.outputs), 2))
    for seed in range(1 if weights > _MANY_WEIGHTS else _DRAWS):
        noisy = file.rounded_again(seed, {k for k, own in ranges.items() if own != file.tensors[k]})
        for inputs, wanted in zip(samples, clean, strict=True):
            values = _rounded(dict(zip(file.inputs, inputs, strict=True)), ranges)
            for op in file.ops:
                values.update(_rounded(noisy.results(op, values), ranges))
            for total, key, right in zip(totals, file.outputs, wanted, strict=True):
                if right.dtype.kind == "f" and right.size and values[key].shape == right.shape:
                    error = np.subtract(values[key], right, dtype=float)
                    total += np.sum(error[np.isfinite(error)] ** 2), error.size
    return [float(noise / max(count, 1)) for noise, count in totals]


def _rounded(values: dict[Key, Array], ranges: dict[Key, FileTensor]) -> dict[Key, Array]:
    return {key: ranges[key].rounded(v) if key in ranges else v for key, v in values.items()}


def _fair_range(tensor: FileTensor, seen: Array, waste: float) -> FileTensor:
    low, high, clipped, count = map(float, seen)
    span, beyond = tensor.high - tensor.low, max(tensor.low - low, high - tensor.high)
    if clipped > max(2, HONEST_CLIPPING[0] * count) or beyond > HONEST_CLIPPING[1] * span:
        tensor = dataclasses.replace(tensor, low=-np.inf, high=np.inf)
    if count >= _FEW_VALUES and 0 < waste * (high - low) < span:
        tensor = dataclasses.replace(tensor, step=tensor.step * waste * (high - low) / span)
    return tensor
