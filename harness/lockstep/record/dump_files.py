"""The files of a tensor dump. See docs/reference/formats.md for the layout."""

import atexit
import csv
import fcntl
import hashlib
import json
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lockstep.arrays import Array, dtype_name, is_inexact, widen
from lockstep.compare.precision import chunks
from lockstep.errors import UsageError
from lockstep.record.folders import safe_name
from lockstep.settings.dump_config import DumpConfig

FORMAT_VERSION = 1
VERSION_FILE = "format.json"
ORDER_FOLDER = "execution_order"
STATISTICS_FILE = "statistic.csv"

MAX_QUEUED_CALLS = 4
"""A test that gets this far ahead of the background writer waits for it, which bounds memory."""

_COLUMNS = "op_name op_type io slot dtype shape min max mean nan_count inf_count zero_count".split()


@dataclass(frozen=True)
class Tensor:
    op_name: str
    op_type: str
    io: str
    slot: int
    array: Array


def file_stem(op_name: str, op_type: str) -> str:
    """Names that had to be changed to fit a file name get a hash, so that no two collide."""
    plain = op_name.replace("/", ".")
    if safe_name(plain) != plain or "." in op_name:
        plain = f"{safe_name(plain)}-{hashlib.sha256(op_name.encode()).hexdigest()[:8]}"
    return f"{op_type}.{plain}"


def _statistics(array: Array) -> list[object]:
    """min, max and mean are of the finite values, and of magnitudes for complex ones."""
    if array.dtype.kind in "OSU":
        return [""] * 6
    flat, lows, highs = array.reshape(-1), [], []
    total, finite_count, nans, zeros = 0.0, 0, 0, 0
    for part in chunks(flat.size):
        values = widen(flat[part]) if is_inexact(flat.dtype) else flat[part]
        values = np.abs(values) if values.dtype.kind == "c" else values
        finite = values[np.isfinite(values)]
        nans, zeros = nans + int(np.isnan(values).sum()), zeros + int((values == 0).sum())
        if finite.size:
            lows.append(finite.min().item())
            highs.append(finite.max().item())
            total, finite_count = total + float(widen(finite).sum()), finite_count + finite.size
    extent = [min(lows), max(highs), total / finite_count] if finite_count else [""] * 3
    return [*extent, nans, flat.size - finite_count - nans, zeros]


def _storable(array: Array) -> Array:
    """As a type that plain NumPy loads without pickle. bfloat16 fits float32 exactly."""
    if array.dtype.kind == "O":
        return array.astype(bytes)
    return array.astype(np.float32) if array.dtype.kind == "V" else array


def _write_rows(path: Path, rows: Iterable[Sequence[object]], mode: str = "w") -> None:
    """A cell that a spreadsheet would run as a formula is quoted as text."""
    with path.open(mode, newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [
                f"'{c}" if isinstance(c, str) and c.startswith(("=", "+", "-", "@")) else c
                for c in row
            ]
            for row in rows
        )


class DumpWriter:
    """Writes one process's dump, as one rank."""

    def __init__(self, config: DumpConfig, first_backend: str) -> None:
        self._config = config
        self._jobs: queue.Queue[Callable[[], None]] | None = None
        self._error: OSError | None = None
        try:
            self._rank = self._claim_rank(first_backend)
        except OSError as error:
            raise self._unwritable(error) from None
        if config.mode == "async":
            self._jobs = queue.Queue(MAX_QUEUED_CALLS)
            threading.Thread(target=self._work, args=[self._jobs], daemon=True).start()
            atexit.register(self._flush_at_exit)

    def _unwritable(self, error: OSError) -> UsageError:
        return UsageError(
            f"Cannot write the dump to {self._config.path}: {error.strerror}. Change `path` in "
            "the dump config."
        )

    def _claim_rank(self, backend: str) -> str:
        """Takes the lowest free rank, so that no process overwrites another's dump."""
        root = self._config.path
        root.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(root, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            taken = {path.name for path in root.glob("*/rank_*")}
            rank = next(f"rank_{n}" for n in range(len(taken) + 1) if f"rank_{n}" not in taken)
            (root / backend / rank).mkdir(parents=True)
        finally:
            os.close(descriptor)
        return rank

    def _work(self, jobs: queue.Queue[Callable[[], None]]) -> None:
        while True:
            try:
                jobs.get()()
            except OSError as error:
                self._error = error
            finally:
                jobs.task_done()

    def _submit(self, job: Callable[[], None]) -> None:
        if self._jobs:
            self._jobs.put(job)
        else:
            try:
                job()
            except OSError as error:
                self._error = error
        if self._error:
            self.flush()

    def flush(self) -> None:
        if self._jobs:
            self._jobs.join()
        error, self._error = self._error, None
        if error:
            raise self._unwritable(error)

    def _flush_at_exit(self) -> None:
        try:
            self.flush()
        except UsageError as error:
            print(f"lockstep: {error}", file=sys.stderr)

    def add_order(
        self, backend: str, graph: int, iteration: int, ops: Sequence[tuple[str, str, str]]
    ) -> None:
        """Notes that a graph ran as this iteration. `ops` are its names, types and source lines."""

        def job() -> None:
            folder = self._config.path / backend / self._rank / ORDER_FOLDER
            order = folder / f"execution_order_graph_{graph}.csv"
            if not order.exists():
                folder.mkdir(parents=True, exist_ok=True)
                (folder.parent / VERSION_FILE).write_text(
                    json.dumps({"format_version": FORMAT_VERSION})
                )
                _write_rows(order, [("op_name", "op_type", "source"), *ops])
            _write_rows(folder / f"global_execution_order_graph_{graph}.csv", [[iteration]], "a")

        self._submit(job)

    def add_tensors(
        self, backend: str, net: str, graph: int, iteration: int, tensors: Sequence[Tensor]
    ) -> None:
        def job() -> None:
            folder = (
                self._config.path
                / backend
                / self._rank
                / safe_name(net)
                / str(graph)
                / str(iteration)
            )
            folder.mkdir(parents=True, exist_ok=True)
            for t in tensors if self._config.saved_data != "statistic" else ():
                name = f"{file_stem(t.op_name, t.op_type)}.{t.io}.{t.slot}.npy"
                np.save(folder / name, _storable(t.array), allow_pickle=False)
            if self._config.saved_data != "tensor":
                rows = [
                    [
                        t.op_name,
                        t.op_type,
                        t.io,
                        t.slot,
                        dtype_name(t.array.dtype),
                        list(t.array.shape),
                        *_statistics(t.array),
                    ]
                    for t in tensors
                ]
                _write_rows(folder / STATISTICS_FILE, [_COLUMNS, *rows])

        self._submit(job)
