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
Axes = frozenset[tuple[str, int]]
"""Each is an input's name, and the number of one of its axes."""

MAX_TRIES, MAX_VALUES = 400, 1 << 22
"""How many runs a search may take, and how large one of its inputs may be."""

_USUAL_SIZES = 64, 48, 96, 128, 224, 256, 512, 1024, 16_000, 16
_LARGE_ROW = 100_000
"""A sample whose rows have more values than this gets a batch of one, if the model takes that."""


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


def batch_axes(specs: Sequence[Spec], names: Mapping[tuple[str, int], str]) -> Axes:
    """The open first axes, and any others that have the name of one, as an RNN's state has."""
    first = {(spec.name, 0) for spec in specs if spec.shape and spec.shape[0] is None}
    own = {names[axis] for axis in first if axis in names}
    return frozenset(first | {axis for axis, name in names.items() if name in own})


def _groups(specs: Sequence[Spec], batch: Axes) -> list[Axes]:
    """Sets of open axes that may have to change together, such as the lengths of two inputs."""
    axes = [(s.name, at) for s in specs for at, size in enumerate(s.shape or ()) if size is None]
    inner = [own for own in axes if own not in batch]
    alike = ([own for own in inner if own[1] == at] for _, at in inner)
    groups = *alike, inner, *([own] for own in inner), batch, axes
    return list(dict.fromkeys(frozenset(own) for own in groups if own))


def _resized(shapes: Shapes, axes: Axes, times: int = 0, plus: int = 0) -> Shapes:
    return {
        name: tuple(n * times + plus if (name, at) in axes else n for at, n in enumerate(shape))
        for name, shape in shapes.items()
    }


def _largest(shapes: Shapes) -> int:
    return max(map(math.prod, shapes.values()))


def _changes(
    shapes: Shapes, groups: Sequence[Axes], batch: Axes, why: Rejection
) -> Iterator[Shapes]:
    """The smallest sizes come last, as an op may take those only by broadcasting them."""
    rows = [shapes[name][at] for name, at in sorted(batch) if name in shapes][:1]
    for size in dict.fromkeys([*why.hints, *_USUAL_SIZES, *rows, 1]):
        for axes in groups if size == 1 else (own for own in groups if own != batch):
            changed = _resized(shapes, axes, plus=size)
            if _largest(single := _resized(changed, batch, plus=1)) > _LARGE_ROW:
                changed = single
            if changed != shapes and _largest(changed) <= MAX_VALUES:
                yield changed


def accepted_shapes(
    specs: Sequence[Spec],
    first: Shapes,
    batch: Axes,
    rejection: Callable[[Shapes], Rejection | None],
) -> tuple[Shapes, Shapes] | None:
    """Those of two samples, which differ if they can. `first` are the usual ones of the first."""
    shapes, why, tries, groups = first, rejection(first), 0, _groups(specs, batch)
    while why:
        for changed in _changes(shapes, groups, batch, why):
            if (tries := tries + 1) > MAX_TRIES:
                return None
            if not (other := rejection(changed)) or other.place > why.place:
                shapes, why = changed, other
                break
        else:
            return None
    more = _resized(shapes, batch, 1, 1)
    others = *(_resized(more, axes - batch, 2) for axes in groups if axes - batch), more
    small = (own for own in others if own != shapes and _largest(own) <= 2 * _LARGE_ROW)
    return shapes, next((own for own in small if not rejection(own)), shapes)
