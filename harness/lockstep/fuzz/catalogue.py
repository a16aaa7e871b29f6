"""The ops that the fuzzer offers, and the random choices that their calls leave open.

It reads `ops.toml` and `fuzzing.toml`, and needs no TensorFlow.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from lockstep.corpus.ops import BENCH, FIXED_TYPES, INPUTS, CorpusOp, all_ops, ops_of, read_data

Shape = tuple[int, ...]

DTYPES = {
    **{"float32": 110, "float16": 12, "bfloat16": 7, "float64": 7, "complex64": 4, "complex128": 1},
    **{"int8": 9, "int16": 4, "int32": 16, "int64": 6, "bool": 4},
    **{"uint8": 8, "uint16": 3, "uint32": 4, "uint64": 3},
}
"""How often a program is mainly of each type."""

_SIZES = (1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 5, 6, 7, 8, 8, 9, 12, 16, 17, 32, 33)
_LONG_SIZES = (31, 64, 65, 100, 128, 257)

MAX_VALUES = 20_000
"""In one generated tensor."""


def kind_of(dtype: str) -> str:
    """`float`, `int`, `complex`, `bool` or `string`."""
    return dtype.rstrip("0123456789").replace("bfloat", "float").removeprefix("u")


@dataclass(frozen=True, eq=False)
class FuzzOp:
    op: CorpusOp
    forms: tuple[str, ...]
    """f-strings that give other calls of it."""

    @functools.cached_property
    def is_common(self) -> bool:
        return self.op.name in _additions()["common"].split()

    @functools.cached_property
    def weight(self) -> float:
        """How often it is drawn. The long expressions of some groups are slow to compile."""
        if self.is_common:
            return 7.0
        return 0.5 if self.op.group in ("FFT", "image", "gradients", "control flow") else 1.0

    @functools.cached_property
    def examples(self) -> list[dict[str, Shape]]:
        """The shapes of its inputs, in each case of the corpus that is not empty."""
        names = [name for name in self.op.shapes if name != BENCH]
        found = [{n: tuple(s) for n, s in self.op.input_shapes(name).items()} for name in names]
        return [own for own in found if all(map(all, own.values()))] or found

    @functools.cached_property
    def is_elementwise(self) -> bool:
        """Whether its inputs all have one shape, which may be any."""
        return any(not any(example.values()) for example in self.examples) and any(
            len(shapes) == 1 and shapes[0] for shapes in self.op.shapes.values()
        )

    @property
    def has_windows(self) -> bool:
        """Such kernels take ranks and windows that TensorFlow refuses when it traces them."""
        return self.op.group == "convolution and pooling"

    @functools.cached_property
    def _kinds(self) -> set[str]:
        kinds = {*map(kind_of, self.op.dtypes)}
        return {*map(kind_of, DTYPES)} if self.op.group == "shape" and "bool" in kinds else kinds

    def inputs_for(self, dtype: str) -> list[str]:
        """The inputs that a value of this type may be. TensorFlow has the last word."""
        return [
            name
            for name in self.op.inputs
            if (
                dtype == FIXED_TYPES[name] if name in FIXED_TYPES else kind_of(dtype) in self._kinds
            )
            and self.op.ranges.get(name) != "sorted"
        ]

    def call(self, random: Random, shapes: Mapping[str, Shape]) -> str:
        """Its text for inputs of these shapes. Raises `ValueError` if the form does not fit."""
        if not self.forms or (self.op.name in all_ops() and random.random() < 0.15):
            return self.op.call
        choices = Choices(random)
        names = {name: getattr(choices, name) for name in dir(choices) if name[0] != "_"}
        try:
            # The text is this package's own, from fuzzing.toml.
            return str(eval(_compiled(random.choice(self.forms)), {**names, **shapes}))
        except IndexError:
            raise ValueError from None

    def shapes_around(self, random: Random, name: str, shape: Shape) -> dict[str, Shape] | None:
        """Shapes for all inputs, given one's. `None` if it takes no input of that rank there."""
        examples = [own for own in self.examples if len(own[name]) == len(shape)]
        if self.is_elementwise:
            has_broadcast = "broadcast" in self.op.shapes
            others = (_broadcast(random, shape) if has_broadcast else shape for _ in INPUTS)
            return {**dict(zip(self.op.inputs, others, strict=False)), name: shape}
        if not (examples or ((self.forms or self.is_common) and not self.has_windows)):
            return None
        # For a rank that no example has, the last axes are matched, and TensorFlow decides.
        examples = examples or self.examples
        example = random.choice([own for own in examples if 1 not in own[name]] or examples)
        if len({*example.values()}) == 1:
            return dict.fromkeys(self.op.inputs, shape)
        sizes = dict(zip(example[name][::-1], shape[::-1], strict=False))
        return {**_resized(random, example, sizes, small=True), name: shape}

    def new_shape(self, random: Random, name: str) -> Shape:
        """A shape that this input can have."""
        if self.is_elementwise:
            return random_shape(random)
        return _resized(random, random.choice(self.examples), {}, small=False)[name]


@functools.cache
def _compiled(form: str) -> Any:
    return compile(f'f"""{form}"""', "<form>", "eval")


def random_shape(random: Random) -> Shape:
    while True:
        shape = [
            random.choice(_SIZES) for _ in range(random.choice((0, 1, 2, 2, 2, 3, 3, 4, 4, 5)))
        ]
        if shape and random.random() < 0.1:
            shape[random.randrange(len(shape))] = random.choice(_LONG_SIZES)
        if math.prod(shape) <= MAX_VALUES // 10:
            return tuple(shape)


def _broadcast(random: Random, shape: Shape) -> Shape:
    """The same shape, or one that broadcasts with it."""
    if random.random() < 0.45:
        return shape
    if random.random() < 0.2:
        return (random.choice((1, 2, 3)), *(random.choice((1, size)) for size in shape))
    kept = shape[random.randint(0, len(shape)) :]
    return tuple(size if random.random() < 0.7 else 3 if size == 1 else 1 for size in kept)


def _resized(
    random: Random, example: Mapping[str, Shape], sizes: dict[int, int], small: bool
) -> dict[str, Shape]:
    """Sizes that are equal in the example stay equal. Those that `sizes` lacks may change."""
    for size in (size for shape in example.values() for size in shape):
        if size not in sizes:
            other = random.randint(1, size + 1) if small and size < 5 else random.choice(_SIZES)
            sizes[size] = size if size < 2 or random.random() < 0.4 else other
    return {name: tuple(sizes[size] for size in shape) for name, shape in example.items()}


class Choices:
    """What a form may call between its braces."""

    def __init__(self, random: Random) -> None:
        self._random = random

    def pick(self, *options: object) -> object:
        return self._random.choice(options)

    def number(self, low: int, high: int) -> int:
        return self._random.randint(low, high)

    def flag(self) -> bool:
        return self._random.random() < 0.5

    def padding(self) -> object:
        return self.pick('"SAME"', '"VALID"')

    def direction(self) -> object:
        return self.pick('"ASCENDING"', '"DESCENDING"')

    def sizes(self, count: int, most: int) -> list[int]:
        return [self.number(1, most) for _ in range(count)]

    def margins(self, count: int) -> list[list[int]]:
        return [[self._random.choice((0, 0, 1, 2)) for _ in range(2)] for _ in range(count)]

    def axis(self, shape: Shape) -> int:
        return self._random.randrange(-len(shape), len(shape))

    def axes(self, shape: Shape) -> list[int]:
        count = 1 if self._random.random() < 0.6 else self.number(1, len(shape))
        chosen = self._random.sample(range(len(shape)), count)
        return [axis - len(shape) * self.flag() for axis in chosen]

    def shuffled(self, shape: Shape) -> list[int]:
        return self._random.sample(range(len(shape)), len(shape))

    def broadened(self, shape: Shape) -> list[int]:
        leading = self.sizes(self.number(0, 1), 3)
        return [*leading, *(self.number(1, 4) if size == 1 else size for size in shape)]

    def regrouped(self, shape: Shape, rank: int | None = None) -> list[int]:
        """Another shape with as many values."""
        sizes = list(shape)
        rank = self.number(1, 4) if rank is None else rank
        while len(sizes) > rank > 0 or (len(sizes) > 1 and self._random.random() < 0.3):
            at = self._random.randrange(len(sizes) - 1)
            sizes[at : at + 2] = [sizes[at] * sizes[at + 1]]
        sizes = sizes or [1]
        while len(sizes) < rank:
            at = self._random.randrange(len(sizes))
            part = self._random.choice([n for n in range(1, 9) if sizes[at] % n == 0])
            sizes[at : at + 1] = self._random.sample([part, sizes[at] // part], 2)
        return sizes[:rank]

    def subscript(self, shape: Shape) -> str:
        """What goes between the brackets of a strided slice."""

        def one(size: int) -> object:
            index, step = self.number(-size, max(size - 1, 0)), self.pick(1, 2, 3, -1, -2)
            return self.pick(
                ":", index, f"{index}:", f":{index or ''}", f"::{step}", f"{index}::{step}"
            )

        count = self.number(1, len(shape))
        parts = [*map(one, shape[:count])] if self.flag() else ["...", *map(one, shape[-count:])]
        if self._random.random() < 0.25:
            parts.insert(self.number(0, len(parts)), None)
        return ", ".join(map(str, parts))


@functools.cache
def _additions() -> dict[str, Any]:
    return read_data("fuzzing.toml")


@functools.cache
def fuzz_ops() -> Mapping[str, FuzzOp]:
    data, found = _additions(), {}
    for name, op in all_ops().items():
        changes = data["changes"].get(name, {})
        fields = {key: value for key, value in changes.items() if key not in INPUTS}
        ranges = {**op.ranges, **{key: value for key, value in changes.items() if key in INPUTS}}
        changed = dataclasses.replace(op, ranges=ranges, **fields)
        found[name] = FuzzOp(changed, tuple(data["forms"].get(name, ())))
    for name, op in ops_of(data["family"], read_data("ops.toml")).items():
        # A form's inputs may stand in quotes, as the choices of `pick`.
        plain = dataclasses.replace(op, call=op.call.replace("'", " "))
        found[name] = FuzzOp(plain, (op.call,))
    return found


@functools.cache
def common_ops() -> Sequence[FuzzOp]:
    return [op for op in fuzz_ops().values() if op.is_common]


@functools.cache
def _ops_taking(dtype: str) -> tuple[Sequence[FuzzOp], Sequence[float]]:
    ops = [op for op in fuzz_ops().values() if op.inputs_for(dtype)]
    return ops, list(itertools.accumulate(op.weight for op in ops))


def draw_ops(random: Random, dtype: str, count: int) -> list[FuzzOp]:
    """At most this many different ops that take the type."""
    ops, weights = _ops_taking(dtype)
    return list(dict.fromkeys(random.choices(ops, cum_weights=weights, k=count)))


@functools.cache
def chains() -> Sequence[Sequence[Sequence[FuzzOp]]]:
    """For each chain, the choices at each of its steps."""
    return [
        [[fuzz_ops()[name] for name in step.split("|")] for step in chain.split()]
        for chain in _additions()["chains"]
    ]
