"""Warns where a check's inputs could not have shown a fault in most of a table or an output."""

from collections.abc import Mapping, Sequence

import numpy as np

from lockstep.arrays import Array, is_inexact
from lockstep.model.input_roles import Indices, Part
from lockstep.record.call import Call

PARTS = 16
"""A table is judged in this many equal parts. A few samples cannot reach all of its rows."""

_LEAST_CHANNELS = 4


class Coverage:
    """Of one function, over all its samples. Its memory does not grow with their number."""

    def __init__(self, indices: Mapping[Part, Indices]) -> None:
        self._indices = indices
        self._parts: dict[Part, set[int]] = {part: set() for part in indices}
        self._ends: dict[Part, tuple[int, int]] = {}
        self._channels: dict[str, tuple[Array, Array, int] | None] = {}
        """For each output: its first row, which places in a row have changed, and how many rows
        there were. `None` once rows differ in length."""

    def add(self, call: Call, outputs: Sequence[Array]) -> None:
        args = dict(zip((spec.name for spec in call.graph.arguments), call.args, strict=True))
        for part, table in self._indices.items():
            value = args.get(part[0], np.empty(0))
            value = value if part[1] is None else value[..., part[1] : part[1] + 1]
            if value.size and np.isfinite(value).all():
                rows, count = value.astype(np.float64) - table.low, table.high + 1 - table.low
                parts = np.clip(rows, 0, count - 1) * min(PARTS, count) // count
                self._parts[part].update(np.unique(parts).tolist())
                ends = int(value.min()), int(value.max()), *self._ends.get(part, ())
                self._ends[part] = min(ends), max(ends)
        for path, value in zip(call.graph.outputs, outputs if call.args else (), strict=False):
            if is_inexact(value.dtype) and value.ndim and value.size:
                rows = value.reshape(-1, value.shape[-1])
                fresh = rows[0].copy(), np.zeros(rows.shape[1], bool), 0
                if (seen := self._channels.get(path, fresh)) and seen[0].shape == rows[0].shape:
                    seen = seen[0], seen[1] | (rows != seen[0]).any(0), seen[2] + len(rows)
                    self._channels[path] = seen
                else:
                    self._channels[path] = None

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
        for path, seen in self._channels.items():
            if seen and seen[1].size >= _LEAST_CHANNELS and seen[2] > 1:
                # Half of a ReLU's results are zero in each row, by chance.
                size, same = seen[1].size, int((~seen[1]).sum())
                if same > size * (0.5 + 0.5 ** min(seen[2], 10)):
                    found.append(
                        f"the inputs leave most of {path} untouched: {same} of the {size} places "
                        "on its last axis never change. Use more varied inputs"
                    )
        return found
