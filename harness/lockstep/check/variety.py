"""Finds the outputs that generated inputs have not tested: those that never change."""

from collections.abc import Collection, Sequence

import numpy as np

from lockstep.arrays import Array, is_inexact, widen


def differ(first: Array, second: Array) -> bool:
    """Whether a finite value differs, in the corner that both shapes have."""
    if first.ndim != second.ndim or not (first.size and second.size):
        return bool(first.size or second.size)
    corner = (*map(slice, map(min, first.shape, second.shape)), ...)
    first, second = first[corner], second[corner]
    if not is_inexact(first.dtype):
        return bool(np.any(first != second))
    first, second = widen(first), widen(second)
    return bool(np.any((first != second) & np.isfinite(first) & np.isfinite(second)))


class Variety:
    """Watches the reference's outputs of one function. It keeps one value of each at most."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths, self.count = paths, 0
        self.unchanged: dict[int, Array | None] = dict.fromkeys(range(len(paths)))
        """By its number, each output that has not changed so far, and its value."""

    def add(self, outputs: Sequence[Array]) -> bool:
        """Returns whether they show anything new: a first change, or more finite values."""
        self.count, is_new = self.count + 1, False
        for number, kept in list(self.unchanged.items()):
            if kept is not None and differ(kept, outputs[number]):
                del self.unchanged[number]
                is_new = True
            elif kept is None or _finite_share(outputs[number]) > _finite_share(kept):
                self.unchanged[number], is_new = outputs[number], True
        return is_new

    def leave_out(self, numbers: Collection[int]) -> None:
        """For outputs that no input could change."""
        self.unchanged = {n: value for n, value in self.unchanged.items() if n not in numbers}

    def describe(self) -> str:
        """The first output that has not changed, if there is one."""
        for number, value in self.unchanged.items():
            if value is not None:
                state = "constant" if _finite_share(value) else "NaN or infinite"
                return f"{self._paths[number]} {state if value.size else 'empty'}"
        return ""


def _finite_share(value: Array) -> float:
    if not value.size or not is_inexact(value.dtype):
        return float(bool(value.size))
    return float(np.mean(np.isfinite(widen(value))))
