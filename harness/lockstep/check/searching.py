"""Adds samples to the generated ones, until they test every output and every mask."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lockstep.arrays import Array, Spec, dtype_named, is_inexact
from lockstep.check.coverage import Variety, differ
from lockstep.check.generation import Choice, Generator

Args = tuple[Array, ...]
Labelled = Iterator[tuple[str, Args]]

FLOAT_RANGES = (
    *((0.0, 1.0), (0.5, 2.0), (-10.0, 10.0), (1.0, 10.0), (0.0, 255.0), (-0.01, 0.01)),
    *((-1.0, 0.0), (-1000.0, 1000.0), (1000.0, 100_000.0)),
)
INTEGER_RANGES = (0, 1), (1, 9), (-9, 9), (0, 99), (0, 1_000_000)
"""These are tried in turn, for inputs with no known range, while an output has not changed."""

_MORE_DRAWS = 8
"""Of the first ranges. An argmax or a comparison may have stayed the same by chance."""

_LENGTHS, _SEQUENCES = 4, 3
"""How many consecutive lengths are tried, and for how many sizes of the other inputs. Four lengths
have every remainder of the usual strides."""


_OTHER_RANGE = "a further sample with "


def doubt_about(label: str, seed: int | None) -> str:
    """A copy with fewer bits is made for some range of inputs. So if this sample has a range that
    was only tried, this says why the copy's failure on it proves nothing."""
    if seed is None or not label.startswith(_OTHER_RANGE):
        return ""
    return (
        f"it is far off on {label}. That range was tried only because the usual one left an output "
        "constant. State the real one with --range, or give --inputs."
    )


class Search:
    """`run` gives the reference's outputs, or `None` if it rejects the inputs. `dependence` gives
    the inputs that each output is computed from. `has_padding` says that zeros may mark padding."""

    def __init__(
        self,
        generator: Generator,
        specs: Sequence[Spec],
        variety: Variety,
        run: Callable[[Args], Sequence[Array] | None],
        dependence: Callable[[Args], Sequence[Sequence[int]] | None],
        has_padding: bool,
    ) -> None:
        self._generator, self._specs, self._variety = generator, specs, variety
        self._run, self._dependence, self._has_padding = run, dependence, has_padding
        self.untested = ""
        """After the last sample: what the inputs failed to test, and what would settle it."""

    def __iter__(self) -> Labelled:
        """Whoever runs a sample adds its outputs to the variety, before asking for the next."""
        samples = iter(self._generator)
        label, first = next(samples)
        yield label, first
        yield from samples
        choices = [self._generator.choices[spec.name] for spec in self._specs]
        lengths = [n for n, own in enumerate(choices) if _may_be_length(first[n], own)]
        added = [*self._short_lengths(first, choices, lengths), *self._padded(first, choices)]
        for n in (n for n in lengths if choices[n].is_guess):
            for value in self._settings(n):
                args = *first[:n], np.full_like(first[n], value), *first[n + 1 :]
                added.append((f"a sample with {self._specs[n].name}={value}", args))
        yield from ((label, args) for label, args in added if self._run(args) is not None)
        if not self._variety.count:  # The samples are being collected, and none has run yet.
            self._is_new(first)
        # The dependence takes a run op by op, so a second draw is tried first.
        if self._variety.unchanged and self._variety.count < 2:
            self._is_new(self._generator.redraw(0, choices))
        idle = [n for n in lengths if not self._has_effect(first, n, choices[n])]
        if not (self._variety.wants_more or idle):
            return
        if (sources := self._dependence(first)) is not None:
            self._variety.leave_out([n for n, own in enumerate(sources) if not own])
            idle = [n for n in idle if any(n in own for own in sources)]
        for number, own in enumerate(self._other_choices(choices), 1):
            for turn in range(2 * self._variety.wants_more):
                if self._is_new(args := self._generator.redraw(2 * number + turn, own)):
                    changed = zip(self._specs, own, choices, strict=True)
                    ranges = ", ".join(f"{s.name} from {a}" for s, a, b in changed if a != b)
                    yield f"{_OTHER_RANGE}{ranges}" if ranges else "a further sample", args
        if unchanged := self._variety.describe():
            self.untested = (
                f"the generated inputs leave {unchanged}, in every range that was tried, so a "
                "wrong backend could agree. Give inputs that change it, with --inputs or --range."
            )
        elif idle:
            name = self._specs[idle[0]].name
            self.untested = (
                f"no generated value of {name} changes any output, as with a length past the end "
                f"of its sequence. Give values that do, with --inputs or --range={name}=LOW,HIGH."
            )

    def _settings(self, number: int) -> list[int]:
        spec = self._specs[number]
        ends, found = np.iinfo(spec.dtype), self._generator.roles.settings.get(spec.name, ())
        return [value for value in dict.fromkeys(found) if ends.min <= value <= ends.max]

    def _is_new(self, args: Args) -> bool:
        return (outputs := self._run(args)) is not None and self._variety.add(outputs)

    def _short_lengths(
        self, first: Args, choices: Sequence[Choice], lengths: list[int]
    ) -> Labelled:
        """A length past the end of its sequence makes a mask of all ones."""
        free = [n for n in lengths if choices[n].is_guess]
        sizes = {size for value in first for size in value.shape if size > _LENGTHS}
        for size in (sorted(sizes)[-_SEQUENCES:] or [8, 64]) if free else ():
            random = np.random.default_rng([self._generator.recipe.seed, size])
            starts = {n: random.integers(size // 4, size - 2, first[n].shape) for n in free}
            for step in range(_LENGTHS):
                own = {
                    n: np.asarray(start + step).astype(first[n].dtype)
                    for n, start in starts.items()
                }
                names = ", ".join(self._specs[n].name for n in free)
                args = tuple(own.get(n, value) for n, value in enumerate(first))
                yield f"sample {step + 1} with {names} up to {size}", args

    def _padded(self, first: Args, choices: Sequence[Choice]) -> Labelled:
        """A model may take its mask from the steps that are all zero, as Keras's `Masking` does."""
        args = [np.array(value) for value in first]
        pairs = zip(args, choices, strict=True)
        sequences = [a for a, own in pairs if own.is_guess and a.ndim in (2, 3) and a.shape[1] > 1]
        for value in sequences:
            value[:1, (value.shape[1] + 1) // 2 :] = 0
        if sequences and self._has_padding:
            yield "a sample that is padded with zeros", tuple(args)

    def _has_effect(self, first: Args, number: int, choice: Choice) -> bool:
        """Whether any output changes with this one input, over the values that it was given."""
        usual = (1, 2, 4, *self._settings(number)) if choice.is_guess else ()
        ends = *usual, choice.low, choice.high
        before = self._run(first)
        for end in ends if choice.low < choice.high or choice.is_guess else ():
            args = *first[:number], np.full_like(first[number], end), *first[number + 1 :]
            if before is None or (after := self._run(args)) is None:
                continue
            if any(a.shape != b.shape or differ(a, b) for a, b in zip(before, after, strict=True)):
                return True
        return choice.low == choice.high  # The user has asked for this one value.

    def _other_choices(self, choices: Sequence[Choice]) -> Iterator[Sequence[Choice]]:
        """The same again. Then other ranges: for all inputs at once, and for one at a time."""
        yield from [choices] * (_MORE_DRAWS // 2)
        free = [n for n, own in enumerate(choices) if own.is_guess]
        for group in [free, *([n] for n in free if len(free) > 1)] if free else ():
            for turn in range(len(FLOAT_RANGES)):
                own = list(choices)
                for n in group:
                    low, high = _range_for(dtype_named(self._specs[n].dtype), turn)
                    own[n] = dataclasses.replace(choices[n], low=low, high=high)
                yield own


def _may_be_length(value: Array, choice: Choice) -> bool:
    """An integer with one value for each row of the batch, that is not known to be an index."""
    return value.dtype.kind in "iu" and math.prod(value.shape[1:]) == 1 and not choice.covers


def _range_for(dtype: np.dtype, turn: int) -> tuple[float, float]:
    if is_inexact(dtype):
        most = 6e4 if dtype == np.float16 else math.inf
        return FLOAT_RANGES[turn][0], min(FLOAT_RANGES[turn][1], most)
    low, high = INTEGER_RANGES[turn % len(INTEGER_RANGES)]
    return max(low, int(np.iinfo(dtype).min)), min(high, int(np.iinfo(dtype).max))
