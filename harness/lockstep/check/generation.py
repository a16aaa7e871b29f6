"""Makes inputs from a function's signature, and from what the function does with each."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np

from lockstep.arrays import Array, Spec, dtype_named, is_inexact
from lockstep.check.input_files import find_name
from lockstep.check.input_roles import Roles
from lockstep.check.open_sizes import Axes, Rejection, Shapes, accepted_shapes
from lockstep.errors import UsageError
from lockstep.settings.options import read_ends, read_sizes

MAX_VALUES = 1 << 30

INTEGER_LIMITS = (1000, 100, 10, 4, 2, 1)
"""An integer with no known range is drawn below the first of these that the reference accepts."""

_MASK = "a mask, with ones and then zeros in each row"

ANY = ""
"""The key of a `--shape` or `--range` that names no input."""


Ranges = Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class Recipe:
    seed: int
    samples: int = 2
    shapes: Mapping[str, Sequence[tuple[int, ...]]] = field(default_factory=dict)
    ranges: Ranges = field(default_factory=dict)
    edge_values: bool = False
    batch: Axes = frozenset()
    """The open axes that hold a batch."""

    def key_for(self, spec: Spec, specs: Sequence[Spec], table: Mapping[str, object]) -> str | None:
        names = [other.name for other in specs]
        return next(
            (k for k in table if k and find_name(k, names) == spec.name),
            ANY if ANY in table else None,
        )


def _as_flags(given: Any) -> Sequence[str]:
    """`check_model` also takes one flag's text, or a dict from an input's name to its numbers."""
    if isinstance(given, Mapping):
        return [f"{name}={numbers}" for name, numbers in given.items()]
    return (
        given
        if all(isinstance(item, str) for item in given) and not isinstance(given, str)
        else [str(given)]
    )


def _split(text: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    if not name and (found := re.fullmatch(r"([A-Za-z_]\w*):(.*)", text)):
        return found[1], found[2]
    return name.strip(), value


def parse_shapes(texts: Any) -> dict[str, list[tuple[int, ...]]]:
    """`x=8,784` or `8x784`. Several for one input are used in turn."""
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for text in _as_flags(texts):
        name, value = _split(text)
        if (sizes := read_sizes(value)) is None:
            raise UsageError(f"--shape={text} is no shape. Write it like --shape=x=8,784.")
        shapes.setdefault(name, []).append(sizes)
    return shapes


def parse_ranges(texts: Any) -> dict[str, tuple[float, float]]:
    ranges = {}
    for text in _as_flags(texts):
        name, value = _split(text)
        if not (ends := read_ends(value)):
            raise UsageError(f"--range={text} is no range. Write it like --range=x=0,255.")
        ranges[name] = ends
    return ranges


def _shape(recipe: Recipe, spec: Spec, specs: Sequence[Spec], sample: int) -> tuple[int, ...]:
    key = recipe.key_for(spec, specs, recipe.shapes)
    is_open = spec.shape is None or None in spec.shape
    if key is not None and (key or is_open or len(specs) == 1):
        sizes = recipe.shapes[key][sample % len(recipe.shapes[key])]
        if spec.shape and len(sizes) == spec.shape.count(None):  # Only the open dimensions.
            rest = iter(sizes)
            sizes = tuple(next(rest) if size is None else size for size in spec.shape)
        if not spec.admits(sizes):
            raise UsageError(f"--shape gives {list(sizes)} for {spec.name}, which is {spec.type}.")
        return sizes
    if spec.shape is None:
        raise UsageError(f"{spec.name} has no known rank. Give it one with --shape={spec.name}=...")
    # Images must outlast a few strides. The other sizes only have to differ.
    inner = (32, 48) if len(spec.shape) > 3 else (8, 11)
    return tuple(
        size
        if size is not None
        else (inner if axis and (spec.name, axis) not in recipe.batch else (2, 3))[sample % 2]
        for axis, size in enumerate(spec.shape)
    )


@dataclass(frozen=True)
class Choice:
    """How one input's values are drawn."""

    low: float
    high: float
    why: str = ""
    covers: bool = False
    """Whole numbers are spread evenly over the range, and not drawn independently."""
    columns: Mapping[int, "Choice"] = field(default_factory=dict)
    """The places on the last axis that are drawn in another way."""
    is_bell: bool = False
    """The ends are the extremes of centred data. Even draws would overdrive every later layer."""
    is_guess: bool = False
    """Nothing is known of the input, so other ranges may be tried."""
    shapes: str = ""

    def __str__(self) -> str:
        numbers = (str(n) if isinstance(n, int) else f"{n:.6g}" for n in (self.low, self.high))
        text = self.why if self.why == _MASK else f"{' to '.join(numbers)}{self.why}"
        return "; ".join(
            [text + self.shapes, *(f"in column {n}, {own}" for n, own in self.columns.items())]
        )


def _choose(
    recipe: Recipe, spec: Spec, specs: Sequence[Spec], roles: Roles, stated: Ranges, limit: int
) -> Choice:
    if spec.dtype == "string":
        raise UsageError(f"Strings cannot be generated for {spec.name}. Give them with --inputs.")
    dtype, key = dtype_named(spec.dtype), recipe.key_for(spec, specs, recipe.ranges)
    inexact, rank = is_inexact(dtype), len(_shape(recipe, spec, specs, 0))
    least, most = (
        (0, 1) if inexact or dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    if key is not None:
        low, high = recipe.ranges[key]
        if not inexact:
            low, high = max(math.ceil(low), least), min(math.floor(high), most)
        if low > high:
            raise UsageError(f"--range leaves no {spec.dtype} value for {spec.name}.")
        return Choice(low, high, ", from --range")
    # A float holds every whole number only up to here.
    largest = int(2 / ml_dtypes.finfo(dtype).eps) if inexact else most
    columns = {
        column: Choice(found.low, min(found.high, largest), f", the indices of {found.table}", True)
        for (name, column), found in roles.indices.items()
        if name == spec.name
    }
    if None in columns:
        return columns[None]
    acts_as_mask = dtype.kind == "b" or (spec.name in roles.masks and not inexact)
    if (rank and re.search("mask(?!ed)", spec.name.lower())) or (rank > 1 and acts_as_mask):
        return Choice(0, 1, _MASK)
    if inexact and spec.name in stated:
        low, high = stated[spec.name]
        is_bell = low < -high / 4 and high > -low / 4
        why = ", the range that the candidate is quantised for" + ", mostly its middle" * is_bell
        return Choice(low, high, why, is_bell=is_bell)
    low, high = (-1.0, 1.0) if inexact else (0, min(limit - 1, most))
    own = {column: choice for column, choice in columns.items() if column is not None}
    return Choice(low, high, columns=own, is_guess=dtype.kind != "b")


def _draw(recipe: Recipe, spec: Spec, specs: Sequence[Spec], sample: int, choice: Choice) -> Array:
    shape, dtype = _shape(recipe, spec, specs, sample), dtype_named(spec.dtype)
    if math.prod(shape) > MAX_VALUES:
        raise UsageError(f"{spec.name} would have more than {MAX_VALUES:,} values. Lower --shape.")
    random = np.random.default_rng([recipe.seed, sample, specs.index(spec)])
    array = _values(choice, shape, dtype, (sample, recipe.samples), random)
    for column, own in choice.columns.items():
        array[..., column] = _values(own, shape[:-1], dtype, (sample, recipe.samples), random)
    return array


def _values(
    choice: Choice,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    place: tuple[int, int],
    random: np.random.Generator,
) -> Array:
    """`place` is the sample's number, and how many there are."""
    low, high, (sample, samples) = choice.low, choice.high, place
    if choice.why == _MASK:
        return _mask(shape, sample + (samples == 1), random).astype(dtype)
    if choice.covers:
        # Each value has an equal part of the range to itself, and the samples take turns in it.
        count, turns = math.prod(shape), min(samples, 16)
        parts = np.arange(count) * turns + sample % turns + random.random(count)
        values = np.floor(low + parts / max(count * turns, 1) * (high + 1 - low)).clip(low, high)
        if count >= 4 and sample in (0, turns - 1):
            values[-bool(sample)] = high if sample else low
        return random.permutation(values).reshape(shape).astype(dtype)
    if choice.is_bell:
        values = random.normal((low + high) / 2, (high - low) / 7, shape)
        return np.asarray(np.clip(values, low, high)).astype(dtype)
    if is_inexact(dtype):
        imaginary = 1j * random.uniform(low, high, shape) if dtype.kind == "c" else 0
        return np.asarray(random.uniform(low, high, shape) + imaginary).astype(dtype)
    return np.asarray(random.integers(int(low), int(high), shape, dtype, endpoint=True))


def _mask(shape: tuple[int, ...], sample: int, random: np.random.Generator) -> Array:
    """Like padded sequences. Every other row is whole, and the rest keep at least half."""
    length = next((size for size in reversed(shape) if size != 1), 1)
    rows = math.prod(shape) // max(length, 1)
    kept = random.integers((length + 1) // 2, max(length, (length + 1) // 2 + 1), rows)
    kept[sample % 2 :: 2] = length
    return np.asarray(np.arange(length) < kept[:, None]).reshape(shape)


def _edges(array: Array) -> Iterator[tuple[str, Array]]:
    """Integers keep their values, because they are often indices."""
    inexact = is_inexact(array.dtype)
    info = ml_dtypes.finfo(array.dtype if inexact else np.float32)
    first = np.arange(array.size).reshape(array.shape) == 0
    changes: dict[str, Callable[[], Array]] = {
        "zeros": lambda: np.zeros_like(array),
        "signs": lambda: np.where(first, -0.0, np.sign(array)),
        "huge": lambda: np.sign(array) * float(info.max) ** 0.4,
        "tiny": lambda: np.sign(array) * float(info.tiny) ** 0.4,
        "NaN": lambda: np.where(first, np.nan, array),
        "inf": lambda: np.where(first, np.inf, array),
    }
    for label, change in changes.items():
        yield label, np.asarray(change()).astype(array.dtype) if inexact else array


class Generator:
    """The samples of one function.

    `rejection` says why the reference refuses some inputs, if it does. `find_roles` gives `None`
    for those. `stated` are the ranges that a quantised candidate has for its inputs.
    """

    def __init__(
        self,
        recipe: Recipe,
        specs: Sequence[Spec],
        rejection: Callable[[Sequence[Array]], Rejection | None],
        find_roles: Callable[[Sequence[Array]], Roles | None],
        stated: Ranges,
    ) -> None:
        self.recipe, self._specs, self._rejection, self._stated = recipe, specs, rejection, stated
        self.choices: dict[str, Choice] = {}
        self._find_roles, self._found_shapes = find_roles, dict[str, list[tuple[int, ...]]]()
        self._fitting: set[tuple[tuple[int, ...], ...]] = set()
        """The shapes of the samples that the reference has accepted."""
        self._choose_ways()

    def _probes(self, recipe: Recipe) -> Iterator[list[Array]]:
        """Any table has a row 0. Where that is no valid index, counting starts at 1."""
        specs = self._specs
        choices = (_choose(recipe, s, specs, Roles(), self._stated, 1) for s in specs)
        zeros = [_draw(recipe, s, specs, 0, own) for s, own in zip(specs, choices, strict=True)]
        yield zeros
        if any(a.dtype.kind in "iu" for a in zeros):
            yield [a + a.dtype.type(1) if a.dtype.kind in "iu" else a for a in zeros]

    def _choose_ways(self) -> None:
        self.roles = next(filter(None, map(self._find_roles, self._probes(self.recipe))), Roles())
        ways = [self.roles, Roles()] if self.roles != Roles() else [Roles()]
        self._ways = [(roles, limit) for roles in ways for limit in INTEGER_LIMITS]

    def _find_shapes(self) -> bool:
        """For the open dimensions that the user has not set. Returns whether it found any."""
        recipe, specs = self.recipe, self._specs
        free = [
            s
            for s in specs
            if None in (s.shape or ()) and recipe.key_for(s, specs, recipe.shapes) is None
        ]

        def rejection(shapes: Shapes) -> Rejection | None:
            own = {**recipe.shapes, **{name: [shape] for name, shape in shapes.items()}}
            found = []
            for probe in self._probes(replace(recipe, shapes=own)):
                if not (why := self._rejection(probe)):
                    return None
                found.append(why)
            return max(found, key=lambda why: why.place)

        first = {spec.name: _shape(recipe, spec, specs, 0) for spec in free}
        if not (free and (found := accepted_shapes(free, first, recipe.batch, rejection))):
            return False
        self._found_shapes = {name: [shapes[name] for shapes in found] for name in first}
        self.recipe = replace(recipe, shapes={**recipe.shapes, **self._found_shapes})
        self._choose_ways()
        return True

    @property
    def described(self) -> Mapping[str, Choice]:
        """The choices, with any shapes that had to be searched for."""
        found = dict(self.choices)
        for name, shapes in self._found_shapes.items():
            listed = " and ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            found[name] = replace(found[name], shapes=f", as {listed}, which the model accepts")
        return found

    def _draw(self, sample: int, roles: Roles, limit: int) -> tuple[Array, ...]:
        recipe, specs = self.recipe, self._specs
        self.choices = {
            s.name: _choose(recipe, s, specs, roles, self._stated, limit) for s in specs
        }
        return tuple(_draw(recipe, s, specs, sample, self.choices[s.name]) for s in specs)

    def reach_all_of_each_table(self) -> None:
        """Adds samples until each index input has 16 values, or one for each row of its table."""
        recipe, specs = self.recipe, {spec.name: spec for spec in self._specs}
        for (name, column), table in self.roles.indices.items():
            shape = _shape(recipe, specs[name], self._specs, 0)
            count = max(math.prod(shape if column is None else shape[:-1]), 1)
            wanted = math.ceil(min(16, table.high + 1 - table.low) / count)
            self.recipe = replace(recipe, samples=max(self.recipe.samples, wanted))

    def count_rows_as_samples(
        self, run: Callable[[Sequence[Array]], Sequence[Array] | None]
    ) -> None:
        """Where every input and output has a batch, each of its rows tells as much as a sample."""
        recipe, specs = self.recipe, self._specs
        if specs and not recipe.shapes and all((s.shape or (0,))[0] is None for s in specs):
            outputs = run(first := self._accepted(0)) or ()
            if {value.shape[:1] for value in (*first, *outputs)} == {(2,)}:
                self.recipe = replace(self.recipe, samples=math.ceil(recipe.samples / 2))

    def redraw(self, number: int, choices: Sequence[Choice]) -> tuple[Array, ...]:
        """A further sample, with the shapes of the first."""
        recipe = replace(self.recipe, seed=self.recipe.seed + number + 1)
        pairs = zip(self._specs, choices, strict=True)
        return tuple(_draw(recipe, spec, self._specs, 0, choice) for spec, choice in pairs)

    def _accepted(self, sample: int) -> tuple[Array, ...]:
        tried, why = [], None
        while self._ways:
            drawn = self._draw(sample, *self._ways[0])
            shapes = tuple(value.shape for value in drawn)
            # With floats alone, no other way would draw other values.
            if shapes in self._fitting and all(is_inexact(value.dtype) for value in drawn):
                return drawn
            if self.choices not in tried and not (why := self._rejection(drawn)):
                self._fitting.add(shapes)
                return drawn
            tried.append(self.choices)
            self._ways.pop(0)
        if self._find_shapes():
            return self._accepted(sample)
        specs = self._specs
        ranges = [f"--range={s.name}=LOW,HIGH" for s in specs if dtype_named(s.dtype).kind in "iu"]
        sizes = [f"--shape={s.name}=..." for s in specs if not s.shape or None in s.shape]
        fix = " or ".join([*ranges[:1], *sizes[:1], "--inputs"])
        raise UsageError(
            f"The reference rejects the generated inputs. {why and why.text}\nSet {fix}."
        )

    def __iter__(self) -> Iterator[tuple[str, tuple[Array, ...]]]:
        yield "sample 1", (first := self._accepted(0))
        for sample in range(1, self.recipe.samples):
            yield f"sample {sample + 1}", self._accepted(sample)
        for edges in zip(*map(_edges, first), strict=True) if self.recipe.edge_values else ():
            values = tuple(array for _, array in edges)
            if not self._rejection(values):
                yield f"edge values: {edges[0][0]}", values
