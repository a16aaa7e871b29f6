"""Finds, for each tensor of a file, the reference's value that it stands for.

A name proposes a match, and so does a likeness of values, in any layout. Either can mislead,
because converters rename and reorder ops. So each doubtful match is put to a test: the right one is
the one that, fed to the next layers, makes them right.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.arrays import Array, dot
from lockstep.ir.ops import ProgramError, Trait
from lockstep.ir.trace import TURN, Value
from lockstep.layers.network import Network
from lockstep.layers.reference_values import ReferenceValue
from lockstep.store import Arrays

EXACT_DB = 200.0
"""The signal-to-noise ratio that is reported where there is no error at all."""

_CERTAIN_DB, _ALIKE_DB, _CLEARLY_BETTER_DB = 90.0, 6.0, 6.0
_ROUNDING_DB = 110.0
"""Above this, float32 results differ only by chance."""

_SAME_DB = 60.0
_SAMPLED, _ALTERNATIVES = 512, 3


@dataclass(frozen=True)
class Match:
    index: int
    axes: tuple[int, ...] | None = None
    """How to transpose the reference's value. It is then reshaped."""

    def laid_out(self, references: Sequence[ReferenceValue], like: Array) -> Array:
        array = references[self.index].array
        array = array if self.axes is None else array.transpose(self.axes)
        return np.asarray(array.reshape(like.shape), like.dtype, "C")


def powers(expected: Array, actual: Array) -> Array:
    """The signal's variance and the mean squared error. NaN on one side is an infinite error."""
    a, b = (np.asarray(side, float).reshape(-1) for side in (expected, actual))
    finite = np.isfinite(a)
    lacks_nan = False
    if not finite.all():
        lacks_nan = not np.isnan(b[np.isnan(a)]).all()
        a, b = a[finite], b[finite]
    if not a.size:
        return np.array([0, np.inf if lacks_nan else 0])
    variance, power, noise = (dot(x, x) / a.size for x in (a - a.mean(), a, a - b))
    signal = variance if variance > 1e-12 * power else power
    return np.array([signal, noise if np.isfinite(noise) and not lacks_nan else np.inf])


def decibels(signal: float, noise: float) -> float:
    if not noise or not signal or noise == math.inf:
        return -EXACT_DB if noise else EXACT_DB
    return float(np.clip(10 * (math.log10(signal) - math.log10(noise)), -EXACT_DB, EXACT_DB))


def plain_name(name: str) -> str:
    """Without the calls that it is inside, its output's number, or its turn of a loop."""
    name = re.sub(r"(?:^|(?<=/))(?:Stateful)?PartitionedCall(?:_\d+)?/", "", name)
    return re.sub(rf"(?<=.)(?:{TURN}\d+)?(?::\d+)?$", "", name)


def without_turn(name: str) -> str:
    """Of a step's name, or a value's."""
    return re.sub(rf"{TURN}\d+(?=(?::\d+)?$)", "", name)


def _turn(name: str) -> str:
    return "".join(re.findall(rf"{TURN}\d+$", name))


def layouts(shape: Sequence[int], wanted: Sequence[int]) -> Iterator[tuple[int, ...] | None]:
    """No transpose, and then each other that gives the wanted shape, axes of size 1 aside."""
    yield None
    long, ones = ([n for n, size in enumerate(shape) if (size > 1) == b] for b in (True, False))
    sizes = [size for size in wanted if size > 1]
    for axes in itertools.permutations(long) if len(long) == len(sizes) <= 5 else ():
        if list(axes) != long and [shape[axis] for axis in axes] == sizes:
            yield (*axes, *ones)


class Matcher:
    """`given` are the file's inputs, and `outputs` has the match of each output."""

    def __init__(
        self,
        file: Network,
        references: Sequence[ReferenceValue],
        given: dict[Value, Array],
        outputs: Mapping[Value, Match],
    ) -> None:
        self._file, self._references, self._given = file, references, given
        self._outputs = outputs
        self.matches: dict[Value, Match] = {}
        self.known = Arrays(given.items())
        """The right value of each input and each matched tensor, as the file lays it out."""
        self._options: dict[Value, list[Match]] = {}
        self._by_size: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
        self._by_name: defaultdict[str, list[int]] = defaultdict(list)
        self._samples: dict[tuple[int, ...], tuple[list[Match], Array, Array]] = {}
        for index, value in enumerate(references):
            if not value.is_weight and value.array.dtype.kind in "fiub" and value.array.size:
                self._by_size[value.array.size, value.array.dtype.kind == "f"].append(index)
                for name in self._spellings(value.name.partition(";")[0]):
                    self._by_name[name + _turn(value.name)].append(index)
        self._sizes: set[Value] = set()
        """The values that are worked out from shapes alone."""
        for step in file.steps:
            if Trait.IGNORES_VALUES in step.op.traits or self._sizes.issuperset(file.takes[step]):
                self._sizes.update(step.results)

    def match(self, built_up: dict[Value, Array], is_quick: bool) -> None:
        """`built_up` are the tensors when the file runs from its inputs. If it `is_quick`, it does
        not test a match on which the name and the values agree."""
        values = self._propose()
        self._drop_steps_within_ops(built_up)
        # A misleading name goes first, or the layers after it would be tested on wrong inputs.
        renamed = [key for key, options in self._options.items() if self._has_better(key, options)]
        changed = [self._test(key, values[key]) for key in renamed]
        # Backwards, so that blame that moves to an earlier tensor can move on from there.
        keys = (key for key in reversed(self._file.producers) if key not in self._outputs)
        keys = (key for key in keys if not (is_quick and self._is_plain(key)))
        changed += [
            self._test(key, values[key]) for key in keys if self._is_layer(key, values[key])
        ]
        if any(changed):
            self._propose()  # Tensors after a wrong match could not be recognised.

    def _is_plain(self, key: Value) -> bool:
        match = self.matches.get(key)
        return bool(match and self._options.get(key) == [match] and match.index in self._named(key))

    def _is_layer(self, key: Value, value: Array) -> bool:
        return value.dtype.kind in ("f" if key in self._sizes else "fiub") and bool(value.size)

    def _has_better(self, key: Value, options: Sequence[Match]) -> bool:
        """Whether the likest value, which comes last, fits far better than the named one."""
        if len(options) < 2 or key not in self.matches:
            return False
        value = self._file.compute(key, self.known)
        named, likest = (
            powers(options[n].laid_out(self._references, value), value) for n in (0, -1)
        )
        return bool(4 * likest[1] < named[1])

    def _propose(self) -> dict[Value, Array]:
        values = Arrays(self._given.items())
        for step in self._file.steps:
            for key, value in self._file.results(step, values).items():
                if key in self._outputs:
                    if self._references[self._outputs[key].index].array.size == value.size:
                        self._choose(key, self._outputs[key], value)
                elif (
                    key not in self._options
                    and key not in self.matches
                    and self._is_layer(key, value)
                ):
                    if options := self._candidates(key, value):
                        self._options[key] = options
                        self._choose(key, options[0], value)
                values[key] = self.known.get(key, value)
        return values

    def _drop_steps_within_ops(self, built_up: dict[Value, Array]) -> None:
        """A converter may split one op into many, and name each after it. Only the last of them
        has its result, so an earlier one that holds other numbers is no match."""
        last = Arrays[int]()
        for key in (key for key in reversed(self._file.producers) if key in self.matches):
            own = np.sort(built_up[key], None)
            if (index := self.matches[key].index) not in last:
                last[index] = own
            later = last[index]
            is_same = later.shape == own.shape and decibels(*powers(later, own)) > _SAME_DB
            if not is_same and key not in self._outputs:
                self._choose(key, None, own)
                self._options[key] = []

    def _choose(self, key: Value, match: Match | None, like: Array) -> None:
        if match:
            self.matches[key], self.known[key] = match, match.laid_out(self._references, like)
        elif self.matches.pop(key, None):
            del self.known[key]

    @staticmethod
    def _spellings(name: str) -> list[str]:
        """tf2onnx appends a number, and a converter may trace the model under another name."""
        stem = re.sub(r"(?<=[^_])__\d+$", "", name := plain_name(name))
        return [name, stem, *([f"*/{stem.partition('/')[2]}"] if stem.count("/") > 1 else [])]

    def _named(self, key: Value) -> set[int]:
        """TFLite joins the names of fused ops with `;`, and adds digits to make one unique."""
        found: set[int] = set()
        step = self._file.producers[key]
        for part in f"{self._file.name_of(key)};{step.op.name.removesuffix('_quant')}".split(";"):
            stems = (
                part[: len(part) - cut]
                for cut in range(len(part) - len(part.rstrip("0123456789")) + 1)
            )
            names = (own + _turn(step.name) for stem in stems for own in self._spellings(stem))
            found.update(next((self._by_name[own] for own in names if own in self._by_name), ()))
        return found

    def _sampled(self, shape: tuple[int, ...], is_float: bool) -> tuple[list[Match], Array, Array]:
        """Every match that a tensor of this shape can have, some places, and their values there."""
        if (key := (is_float, *shape)) not in self._samples:
            size, matches, rows = math.prod(shape), [], []
            random = np.random.default_rng(0)
            places = random.integers(0, size, _SAMPLED) if size > _SAMPLED else np.arange(size)
            for index in self._by_size[size, is_float]:
                array = self._references[index].array
                for axes in layouts(array.shape, shape):
                    matches.append(Match(index, axes))
                    rows.append((array if axes is None else array.transpose(axes)).flat[places])
            table = np.nan_to_num(np.array(rows, float).reshape(len(rows), len(places)))
            self._samples[key] = matches, places, table
        return self._samples[key]

    def _candidates(self, key: Value, value: Array) -> list[Match]:
        """The last op in its name comes first. Without one, the likest value does."""
        matches, places, table = self._sampled(value.shape, value.dtype.kind == "f")
        own = np.nan_to_num(value.reshape(-1)[places].astype(float))
        scores = dict(zip(matches, np.square(table - own).sum(1).tolist(), strict=True))
        named = self._named(key)
        latest = max(
            (
                self.matches[k].index
                for k in self._file.takes[self._file.producers[key]]
                if k in self.matches
            ),
            default=0,
        )
        ranked = sorted(scores, key=lambda m: (scores[m], m.index not in named, m.index < latest))
        by_name = {m.index: m for m in reversed(ranked) if m.index in named}
        # A few values can be alike by chance.
        least = _ALIKE_DB if value.size >= 16 else 30.0
        alike = [m for m in ranked[:1] if decibels(*powers(table[matches.index(m)], own)) > least]
        options = []
        for index in sorted(by_name, reverse=True)[:_ALTERNATIVES]:
            best, shape = by_name[index], self._references[index].array.squeeze().shape
            # For a tensor that is far off, some transpose always fits best by chance.
            is_clear = decibels(*powers(table[matches.index(best)], own)) > least
            is_clear = is_clear and 2 * scores[best] < scores[Match(index)]
            options += [Match(index)] * (shape == value.squeeze().shape and not is_clear) + [best]
        return list(dict.fromkeys(options + alike))

    def local_snr(self, key: Value) -> float:
        try:
            value = self._file.compute(key, self.known)
        except ProgramError:  # A wrong match gave it inputs that it refuses.
            return -EXACT_DB
        right = self.known[key]
        return decibels(*powers(right, value)) if value.shape == right.shape else -EXACT_DB

    def _next_matched(self, key: Value) -> list[Value]:
        found, pending = dict[Value, None](), [key]
        for name in pending:
            for output in (o for step in self._file.consumers[name] for o in step.results):
                if output in self.matches:
                    found[output] = None
                elif output not in pending:
                    pending.append(output)
        return list(found)[:_ALTERNATIVES]

    def _values_before(self, following: Sequence[Value], like: Array) -> list[Match]:
        """The unmatched values of this size that the reference computes on its way to these.

        A tensor may be too wrong to be recognised, or the file may lack an op after it. The fault
        then lies here, and not in the next layer.
        """
        taken = {match.index for match in self.matches.values()}
        found = [self.matches[name].index for name in following]
        for index in found:
            parents = self._references[index].parents
            found += [parent for parent in parents if parent not in taken and parent not in found]
        alike = set(found[len(following) :]) & set(self._by_size[like.size, like.dtype.kind == "f"])
        return [
            Match(index, axes)
            for index in sorted(alike)[-3 * _ALTERNATIVES :]
            for axes in layouts(self._references[index].array.shape, like.shape)
        ]

    def _test(self, key: Value, like: Array) -> bool:
        """Takes another match, or none, if that makes the next layers clearly better."""
        first, following = self.matches.get(key), self._next_matched(key)
        if not following or all(
            self.local_snr(name) >= _CERTAIN_DB for name in (*following, *[key] * bool(first))
        ):
            return False
        options = *self._options.get(key, ()), *self._values_before(following, like), None
        scores: dict[Match | None, list[float]] = {}
        own = {}
        for option in dict.fromkeys([first, *options]):
            self._choose(key, option, like)
            own[option] = self.local_snr(key) if option else EXACT_DB
            scores[option] = [min(self.local_snr(name), _ROUNDING_DB) for name in following]
        gains = {m: np.subtract(own, scores[first]) for m, own in scores.items()}
        # A quantised layer's range can hide a wrong input, so no other layer may get much worse.
        better = [m for m, g in gains.items() if g.max() > _CLEARLY_BETTER_DB > -g.min()]
        if first:  # A match may move a fault here from the next layers, but may not make one up.
            better = [m for m in better if own[m] > min(own[first], *scores[first]) - 15]
        best = max(better, key=lambda m: round(gains[m].max() - 3 * (m is None)), default=first)
        if first and best == first:
            # The next layers may not care: a norm gives the same for its own result. Then the
            # match that makes this layer right is the one.
            equal = (m for m, g in gains.items() if m and g.min() > -1 and own[m] > own[first] + 10)
            best = max(equal, key=own.__getitem__, default=first)
        self._choose(key, best, like)
        return best != first
