"""Makes inputs from a function's signature."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from lockstep.arrays import Array, Spec, dtype_named, is_inexact
from lockstep.check.input_files import find_name
from lockstep.errors import UsageError

MAX_VALUES = 1 << 30

INTEGER_LIMITS = (1000, 100, 10, 4, 2, 1)
"""Integers are drawn below the first of these that the reference accepts, as indices must be."""

ANY = ""
"""The key of a `--shape` or `--range` that names no input."""


@dataclass(frozen=True)
class Recipe:
    seed: int
    samples: int = 2
    shapes: Mapping[str, Sequence[tuple[int, ...]]] = field(default_factory=dict)
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    edge_values: bool = False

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
        sizes = [size for size in re.split(r"[\sx,()\[\]]+", value) if size]
        if not all(re.fullmatch(r"[0-9]{1,10}", size) for size in sizes):
            raise UsageError(f"--shape={text} is no shape. Write it like --shape=x=8,784.")
        shapes.setdefault(name, []).append(tuple(map(int, sizes)))
    return shapes


def parse_ranges(texts: Any) -> dict[str, tuple[float, float]]:
    ranges = {}
    for text in _as_flags(texts):
        name, value = _split(text)
        try:
            low, high = map(float, re.split(r"[,:]|\.\.", value.strip("()[] ")))
        except ValueError:
            low = high = math.nan
        if not (low <= high and math.isfinite(high - low)):
            raise UsageError(f"--range={text} is no range. Write it like --range=x=0,255.")
        ranges[name] = low, high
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
        (inner if axis else (2, 3))[sample % 2] if size is None else size
        for axis, size in enumerate(spec.shape)
    )


def _draw(recipe: Recipe, spec: Spec, specs: Sequence[Spec], sample: int, limit: int) -> Array:
    shape, dtype = _shape(recipe, spec, specs, sample), dtype_named(spec.dtype)
    if math.prod(shape) > MAX_VALUES:
        raise UsageError(f"{spec.name} would have more than {MAX_VALUES:,} values. Lower --shape.")
    if spec.dtype == "string":
        raise UsageError(f"Strings cannot be generated for {spec.name}. Give them with --inputs.")
    random = np.random.default_rng([recipe.seed, sample, specs.index(spec)])
    key = recipe.key_for(spec, specs, recipe.ranges)
    if is_inexact(dtype):
        low, high = (-1.0, 1.0) if key is None else recipe.ranges[key]
        imaginary = 1j * random.uniform(low, high, shape) if dtype.kind == "c" else 0
        return np.asarray(random.uniform(low, high, shape) + imaginary).astype(dtype)
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low, high = (0, limit - 1) if key is None else recipe.ranges[key]
    low, high = max(math.ceil(low), least), min(math.floor(high), most)
    if low > high:
        raise UsageError(f"--range leaves no {spec.dtype} value for {spec.name}.")
    return np.asarray(random.integers(low, high, shape, dtype, endpoint=True))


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


def generate(
    recipe: Recipe, specs: Sequence[Spec], rejection: Callable[[Sequence[Array]], str | None]
) -> Iterator[tuple[str, tuple[Array, ...]]]:
    """Labelled samples. `rejection` says why the reference refuses some inputs, if it does."""
    integers = [spec for spec in specs if dtype_named(spec.dtype).kind in "iu"]
    free = [spec for spec in integers if recipe.key_for(spec, specs, recipe.ranges) is None]
    limits, args = list(INTEGER_LIMITS if free else INTEGER_LIMITS[:1]), ()
    for sample in range(recipe.samples):
        while True:
            drawn = tuple(_draw(recipe, spec, specs, sample, limits[0]) for spec in specs)
            if not (why := rejection(drawn)):
                break
            limits.pop(0)
            if not limits:
                fixes = [f"--range={spec.name}=LOW,HIGH" for spec in integers[:1]]
                fixes += [f"--shape={s.name}=..." for s in specs if not s.shape or None in s.shape][
                    :1
                ]
                fix = " or ".join([*fixes, "--inputs"])
                raise UsageError(f"TensorFlow rejects the generated inputs. {why}\nSet {fix}.")
        yield f"sample {sample + 1}", drawn
        args = args or drawn  # type: ignore[assignment]
    if recipe.edge_values:
        for edges in zip(*map(_edges, args), strict=True):
            values = tuple(array for _, array in edges)
            if not rejection(values):
                yield f"edge values: {edges[0][0]}", values
