"""Finds what inputs have not tested: outputs that never change, and most of a table."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array, is_inexact, widen
from lockstep.check.input_roles import Indices, Part
from lockstep.record.call import Call

PARTS = 16
"""A table is judged in this many equal parts. A few samples cannot reach all of its rows."""


_LEAST_CHANNELS = 4


def differ(first: Array, second: Array) -> bool:
    """Whether a finite value differs, in the corner that both shapes have."""
    if first.ndim != second.ndim or not (first.size and second.size):
        return bool(first.size or second.size)
    corner: Any = (*map(slice, map(min, first.shape, second.shape)), ...)
    first, second = first[corner], second[corner]
    if not is_inexact(first.dtype):
        return bool(np.any(first != second))
    first, second = widen(first), widen(second)
    return bool(np.any((first != second) & np.isfinite(first) & np.isfinite(second)))


class Channels:
    """Notes which places on the last axis of each float output have had two finite values."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[Array, Array, int] | None] = {}
        """For each output: each place's least and largest value, and how many rows there were.
        `None` once rows differ in length."""

    def add(self, outputs: Mapping[str, Array]) -> None:
        for path, value in outputs.items():
            if is_inexact(value.dtype) and value.ndim and value.size:
                rows = widen(value).real.reshape(-1, value.shape[-1])
                finite = np.isfinite(rows)
                least = rows.min(0, initial=np.inf, where=finite)
                most = rows.max(0, initial=-np.inf, where=finite)
                if (seen := self._seen.get(path, (least, most, 0))) and seen[0].size == least.size:
                    seen = (
                        np.minimum(seen[0], least),
                        np.maximum(seen[1], most),
                        seen[2] + len(rows),
                    )
                    self._seen[path] = seen
                else:
                    self._seen[path] = None

    def mostly_unchanged(self) -> dict[str, tuple[int, int]]:
        """For each such output, how many places have not changed, and how many it has."""
        found = {}
        for path, seen in self._seen.items():
            if seen and seen[0].size >= _LEAST_CHANNELS and seen[2] > 1:
                # Half of a ReLU's results are zero in each row, by chance.
                size, same = seen[0].size, int((seen[0] >= seen[1]).sum())
                if same > size * (0.5 + 0.5 ** min(seen[2], 10)):
                    found[path] = same, size
        return found


class Variety:
    """Watches the reference's outputs of one function. It keeps one value of each at most."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths, self.count = paths, 0
        self.unchanged: dict[int, Array | None] = dict.fromkeys(range(len(paths)))
        """By its number, each output that has not changed so far, and its value."""
        self._channels, self._fixed = Channels(), set[str]()

    @property
    def _idle_channels(self) -> int:
        found = self._channels.mostly_unchanged().items()
        return sum(same for path, (same, _) in found if path not in self._fixed)

    @property
    def wants_more(self) -> bool:
        """Whether an output, or most of one, has not changed."""
        return bool(self.unchanged or self._idle_channels)

    def add(self, outputs: Sequence[Array]) -> bool:
        """Returns whether they show anything new: a first change, or more finite values."""
        before = self._idle_channels
        self._channels.add(dict(zip(self._paths, outputs, strict=True)))
        self.count, is_new = self.count + 1, self._idle_channels < before
        for number, kept in list(self.unchanged.items()):
            if kept is not None and differ(kept, outputs[number]):
                del self.unchanged[number]
                is_new = True
            elif kept is None or _finite_share(outputs[number]) > _finite_share(kept):
                self.unchanged[number], is_new = outputs[number], True
        return is_new

    def leave_out(self, numbers: Collection[int]) -> None:
        """For outputs that no input could change."""
        self._fixed = {self._paths[number] for number in numbers}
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


class Coverage:
    """Of one function, over all its samples. Its memory does not grow with their number."""

    def __init__(self, indices: Mapping[Part, Indices]) -> None:
        self._indices = indices
        self._parts: dict[Part, set[int]] = {part: set() for part in indices}
        self._ends: dict[Part, tuple[int, int]] = {}
        self._channels = Channels()

    def add(self, call: Call, outputs: Sequence[Array]) -> None:
        args = dict(zip((spec.name for spec in call.program.arguments), call.args, strict=True))
        for part, table in self._indices.items():
            value = args.get(part[0], np.empty(0))
            value = value if part[1] is None else value[..., part[1] : part[1] + 1]
            if value.size and np.isfinite(value).all():
                rows, count = value.astype(np.float64) - table.low, table.high + 1 - table.low
                parts = np.clip(rows, 0, count - 1) * min(PARTS, count) // count
                self._parts[part].update(np.unique(parts).tolist())
                ends = int(value.min()), int(value.max()), *self._ends.get(part, ())
                self._ends[part] = min(ends), max(ends)
        if call.args:
            self._channels.add(dict(zip(call.program.outputs, outputs, strict=False)))

    def warnings(self) -> list[str]:
        found = []
        for part, (low, high) in self._ends.items():
            table, reached = self._indices[part], len(self._parts[part])
            name = part[0] if part[1] is None else f"column {part[1]} of {part[0]}"
            parts = min(PARTS, table.high + 1 - table.low)
            if 2 * reached < parts:
                found.append(
                    f"{name} leaves most of {table.table} untouched: its values, from {low} to "
                    f"{high}, are in {reached} of {parts} equal parts of {table.low} to "
                    f"{table.high}. Use more samples, or more varied ones"
                )
        return found + [
            f"the inputs leave most of {path} untouched: {same} of the {size} places on its last "
            "axis never change. Use more varied inputs"
            for path, (same, size) in self._channels.mostly_unchanged().items()
        ]
