"""Finds sizes for a signature's open dimensions, where the model rejects the usual ones.

A file often leaves a size open that its weights fix: Whisper's encoder declares three open sizes,
and takes only 80 bands by 3,000 frames. The search changes sizes for as long as the reference gets
further through the program before it fails.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from lockstep.arrays import Spec
from lockstep.ir.program import Program
from lockstep.outcome import Failure

Shapes = Mapping[str, tuple[int, ...]]

MAX_TRIES, MAX_VALUES = 400, 1 << 22
"""How many runs a search may take, and how large one of its inputs may be."""

_USUAL_SIZES = 64, 48, 96, 128, 224, 256, 512, 1024, 16_000, 16, 1
_LARGE_ROW = 100_000
"""Samples whose rows have more values than this get batches of one and two."""


@dataclass(frozen=True)
class Rejection:
    """Why the reference refuses some inputs."""

    text: str
    place: int
    """How many of the program's ops come before the one that failed."""
    hints: Sequence[int]
    """Sizes that the op may have wanted."""

    @classmethod
    def of(cls, function: str, program: Program, failure: Failure) -> "Rejection":
        place = next((at for at, op in enumerate(program.ops()) if op.name == failure.op), 0)
        weights = dict(zip(program.main.arguments, program.slots, strict=True))
        names = (
            n for node in program.main.nodes if node.op.name == failure.op for n in node.inputs
        )
        slots = (weights[name] for name in names if name in weights)
        sizes = [n for s in slots if s.kind != "argument" for n in s.spec.shape or () if n]
        said = failure.summary.replace(failure.op or "", "")
        sizes += map(int, re.findall(r"(?<![\w.])\d{1,6}(?![\w])", said))
        # A strided layer before it may have halved a size.
        hints = sorted({n * times for n in sizes if n > 2 for times in (1, 2)}, reverse=True)
        return cls(f"In {function}: {failure.summary}", place, hints)


def _groups(specs: Sequence[Spec]) -> list[frozenset[tuple[str, int]]]:
    """Sets of open axes that may have to change together, such as the lengths of two inputs."""
    axes = [(s.name, at) for s in specs for at, size in enumerate(s.shape or ()) if size is None]
    inner = [own for own in axes if own[1]]
    alike = ([own for own in axes if own[1] == at] for _, at in inner)
    groups = *alike, inner, *([own] for own in inner), {*axes} - {*inner}, axes
    return list(dict.fromkeys(frozenset(own) for own in groups if own))


def _resized(
    shapes: Shapes, axes: frozenset[tuple[str, int]], size: Callable[[int], int]
) -> Shapes:
    return {
        name: tuple(size(n) if (name, at) in axes else n for at, n in enumerate(shape))
        for name, shape in shapes.items()
    }


def _changes(specs: Sequence[Spec], shapes: Shapes, why: Rejection) -> Iterator[Shapes]:
    own = (size for shape in shapes.values() for size in shape[:1])
    for size in dict.fromkeys([*why.hints, *_USUAL_SIZES, *own]):
        for axes in _groups(specs):
            changed = _resized(shapes, axes, lambda _: size)  # noqa: B023
            if changed != shapes and max(map(math.prod, changed.values())) <= MAX_VALUES:
                yield changed


def accepted_shapes(
    specs: Sequence[Spec], first: Shapes, rejection: Callable[[Shapes], Rejection | None]
) -> tuple[Shapes, Shapes] | None:
    """Those of two samples, which differ if they can. `first` are the usual ones of the first."""
    shapes, why, tries = first, rejection(first), 0
    while why:
        for changed in _changes(specs, shapes, why):
            if (tries := tries + 1) > MAX_TRIES:
                return None
            if not (other := rejection(changed)) or other.place > why.place:
                shapes, why = changed, other
                break
        else:
            return None
    batch = frozenset(own for axes in _groups(specs) for own in axes if not own[1])
    if max(math.prod(shape[1:]) for shape in shapes.values()) > _LARGE_ROW:
        single = _resized(shapes, batch, lambda _: 1)
        if single != shapes and not rejection(single):
            return single, shapes
    more = _resized(shapes, batch, lambda size: size + 1)
    longer = (_resized(more, own - batch, lambda size: 2 * size) for own in _groups(specs))
    others = (own for own in (*longer, more) if max(map(math.prod, own.values())) <= MAX_VALUES)
    return shapes, next((own for own in others if own != shapes and not rejection(own)), shapes)
