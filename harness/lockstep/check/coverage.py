"""Warns where a check's inputs could not have shown a fault in most of a table or an output."""

from collections.abc import Mapping, Sequence

import numpy as np

from lockstep.arrays import Array
from lockstep.check.variety import Channels
from lockstep.check.input_roles import Indices, Part
from lockstep.record.call import Call

PARTS = 16
"""A table is judged in this many equal parts. A few samples cannot reach all of its rows."""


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
