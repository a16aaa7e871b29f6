"""Predicts the error that a quantised file's own rounding gives its outputs.

The file's ops run in float twice: as they are, and with the weights and each quantised tensor
rounded afresh. A wrong weight is in both runs, so it adds nothing to their difference. Nor does a
range that is far too narrow or too wide for the values, because it is corrected first.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from lockstep.arrays import Array
from lockstep.compare.parts import AxisFacts
from lockstep.ir.trace import Value
from lockstep.layers import pieces
from lockstep.layers.matching import without_turn
from lockstep.layers.network import Network, Range, held
from lockstep.store import Arrays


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

DRAWS, _MANY_WEIGHTS, _MANY_STEPS = 4, 1 << 20, 100
"""The weights are rounded afresh several times, unless they are many. In a file with many steps or
values, the draws share the samples out between them."""

_MANY_VALUES, _FEWEST = 50_000_000, 2
"""It takes samples until their layers hold this many values, and at least this many of the first
and of the worst."""


@dataclasses.dataclass(frozen=True)
class Sample:
    network: Callable[[], Network]
    """Traces the file for these inputs."""
    inputs: Sequence[Array]
    view: Callable[[Sequence[Array]], Mapping[str, Array]]
    """From the file's outputs, those that are judged, by their paths."""
    places: Mapping[str, int]
    """For each of those that is one of the file's outputs, its number."""
    share: float = 1.0
    """How many samples it stands for."""


@dataclasses.dataclass
class Prediction:
    powers: dict[str, tuple[float, float]]
    """For each output, its variance and its mean squared error."""
    axes: dict[tuple[str, int, int], AxisFacts]
    """For an output, the number of an axis, and its size."""
    hides_ranges: bool
    worst: dict[str, float]
    """For each output, its mean squared error in the unluckiest draw."""


class Simulation:
    """A file's float runs on some samples: exact ones, and ones that round afresh."""

    def __init__(self, generated: bool) -> None:
        self._limits, self._seen = _GENERATED if generated else _REAL, dict[str, Array]()

    def run_exact(
        self, file: Network, inputs: Sequence[Array], share: float = 1.0
    ) -> dict[Value, Array]:
        """Also notes the range that each tensor needs. The sample stands for `share` samples."""
        values = file.in_float().run_all(inputs)
        for key in values:
            if (tensor := file.ranges[key]).step and (value := values[key]).size:
                clipped = np.sum(
                    (value < tensor.low - tensor.step) | (value > tensor.high + tensor.step)
                )
                low, high, *counts = self._seen.get(without_turn(key.name), np.zeros(6))
                ends = np.fmin(low, value.min()), np.fmax(high, value.max())
                own = np.array([clipped, value.size, share * clipped, share * value.size])
                self._seen[without_turn(key.name)] = np.array([*ends, *(own + counts)])
        return values

    def rounding(self, file: Network, seed: int) -> Callable[[Sequence[Array]], dict[Value, Array]]:
        """A function that runs the file on some inputs, with every rounding made afresh."""
        fixed = {file.ranges[s.results[0]].step for s in file.steps if s.op.type in _FIXED_RANGE}
        ranges = {
            key: own if own.step in fixed else _fair_range(own, facts, self._limits)
            for key, own in file.ranges.items()
            if own.step and (facts := self._seen.get(without_turn(key.name))) is not None
        }
        noisy = file.rounded_again(
            seed, {k.name for k, own in ranges.items() if own != file.ranges[k]}
        )

        def run(inputs: Sequence[Array]) -> dict[Value, Array]:
            given = dict(zip(file.inputs, map(held, inputs), strict=True))
            values = Arrays(_rounded(given, ranges).items())
            for step in file.steps:
                values.update(_rounded(noisy.results(step, values), ranges).items())
            return values

        return run


def expected_noise(samples: Sequence[Sample], generated: bool, full_draws: int = 0) -> Prediction:
    """With `full_draws`, it makes that many, each on every sample."""
    simulation, first, clean = Simulation(generated), samples[0].network(), []
    axes: dict[tuple[str, int, int], AxisFacts] = {}

    def network(sample: Sample) -> Network:
        return first if first.is_fixed or sample.network is samples[0].network else sample.network()

    size = sum(value.array.size for value in first.producers if not value.opaque)
    samples = _fewer(samples, max(_MANY_VALUES // max(size, 1), 2 * _FEWEST))
    for sample in samples:
        values = simulation.run_exact(file := network(sample), sample.inputs, sample.share)
        clean.append(sample.view(outputs := file.outputs_in(values)))
        for path, value in clean[-1].items():
            new = [own for own in enumerate(value.shape) if (path, *own) not in axes]
            if new and value.dtype.kind == "f" and value.size:
                found = _pieces(file, values, outputs, sample, path)
                axes.update({(path, *own): found[own[0]] for own in new})
    totals, sums = dict[str, Array](), {at: np.zeros((2, at[2])) for at in axes}
    draws, pairs = (
        1 if first.weight_count > _MANY_WEIGHTS else DRAWS,
        [*zip(samples, clean, strict=True)],
    )
    is_long = len(first.steps) > _MANY_STEPS or size > _MANY_WEIGHTS
    is_shared, worst = is_long and len(samples) >= draws and not full_draws, dict[str, float]()
    for seed in range(full_draws or draws):
        before = dict(totals)
        rounding = functools.lru_cache(1)(functools.partial(simulation.rounding, seed=seed))
        for sample, wanted in pairs[seed::draws] if is_shared else pairs:
            file, share = network(sample), sample.share
            for path, own in sample.view(file.outputs_in(rounding(file)(sample.inputs))).items():
                right = wanted[path]
                if right.dtype.kind != "f" or not right.size or own.shape != right.shape:
                    continue
                error = np.subtract(own, right, dtype=float)
                squares = np.where(np.isfinite(error), error, 0) ** 2
                found_here = right.var() * right.size, squares.sum(), error.size
                totals[path] = totals.get(path, 0) + share * np.array(found_here)
                for axis, size in enumerate(error.shape):
                    others = tuple(n for n in range(error.ndim) if n != axis)
                    sums[path, axis, size][0] += share * squares.mean(others)
                    sums[path, axis, size][1] += share
        for path, total in totals.items():
            _, noise, count = total - before.get(path, 0)
            worst[path] = max(worst.get(path, 0), noise / count if count else 0)
    powers = dict.fromkeys(clean[0], (0.0, 0.0))
    powers |= {path: (a / count, b / count) for path, (a, b, count) in totals.items() if count}
    noisy = {
        at: dataclasses.replace(axes[at], noise=(noise / count).tolist())
        for at, (noise, count) in sums.items()
        if count.all()
    }
    return Prediction(powers, noisy, first.hides_ranges, worst)


def _fewer(samples: Sequence[Sample], count: int) -> Sequence[Sample]:
    """The worst samples come last. The first then stand for those that are left out."""
    if len(samples) <= count:
        return samples
    first = samples[: count - _FEWEST]
    share = sum(own.share for own in samples[:-_FEWEST]) / len(first)
    return [*(dataclasses.replace(own, share=share) for own in first), *samples[-_FEWEST:]]


def _pieces(
    file: Network, values: Mapping[Value, Array], outputs: list[Array], sample: Sample, path: str
) -> list[AxisFacts]:
    """An output that the user's own function makes has no pieces."""
    if (at := sample.places.get(path)) is None or file.outputs[at] not in values:
        shape = sample.view(outputs)[path].shape
        return [AxisFacts((), [0] * size, [""], 0.0) for size in shape]

    def view(value: Array) -> Array:
        return sample.view([*outputs[:at], value, *outputs[at + 1 :]])[path]

    return pieces.along_axes(file, file.in_float(), values, file.outputs[at], view)


def _rounded(values: dict[Value, Array], ranges: dict[Value, Range]) -> dict[Value, Array]:
    return {key: ranges[key].rounded(v) if key in ranges else v for key, v in values.items()}


def _fair_range(tensor: Range, seen: Array, limits: _Limits) -> Range:
    low, high, clipped, count, clipped_in_all, count_in_all = map(float, seen)
    span, beyond = tensor.high - tensor.low, max(tensor.low - low, high - tensor.high)
    is_often = clipped > 2 and clipped_in_all > limits.clipped * count_in_all
    if is_often or beyond > limits.beyond * span:
        tensor = dataclasses.replace(tensor, low=-np.inf, high=np.inf)
    if count >= _FEW_VALUES and 0 < limits.waste * (high - low) < span:
        tensor = dataclasses.replace(tensor, step=tensor.step * limits.waste * (high - low) / span)
    return tensor
