"""Compares two dumps, op by op in execution order."""

import csv
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lockstep.arrays import Array, is_inexact
from lockstep.compare.precision import precision
from lockstep.compare.tolerance import Tolerance
from lockstep.compare.values import check_type, compare_values, stated_bound
from lockstep.errors import UsageError
from lockstep.record import dump_files

JUMP = 100.0
"""The error jumps at an op if it is this many times the worst so far, and past rounding."""

ROUNDING_EPS = 1000.0
NO_ROUNDING = 0.05
"""A relative error above this is not taken for rounding in any type."""

EXACT = Tolerance(rtol=0, atol=0)


@dataclass(frozen=True)
class Row:
    iteration: int
    graph: int
    op_name: str
    op_type: str
    source: str
    slot: int
    max_abs: float
    relative: float
    """`max_abs` over the largest finite magnitude. Infinite for a misplaced NaN or another type."""
    first_jump: bool


def _iterations(folder: Path) -> dict[int, Path]:
    """The iteration folders in a backend's folder, a rank's, or anything below that."""
    if not folder.is_dir():
        raise UsageError(f"There is no dump at {folder}. Give a folder such as dump/tf.")
    folder = folder.absolute()
    ranks = [p for p in (folder, *folder.parents[:3]) if (p / dump_files.VERSION_FILE).is_file()]
    ranks = ranks or [p.parent for p in sorted(folder.glob(f"*/{dump_files.VERSION_FILE}"))]
    if len(ranks) != 1:
        inside = ranks or [p.parent for p in sorted(folder.glob(f"*/*/{dump_files.VERSION_FILE}"))]
        choices = f" Choose one of: {', '.join(map(str, inside[:8]))}" if inside else ""
        raise UsageError(f"{folder} is not the dump of one backend and one rank.{choices}")
    version = json.loads((ranks[0] / dump_files.VERSION_FILE).read_text())["format_version"]
    if version > dump_files.FORMAT_VERSION:
        raise UsageError(f"The dump {folder} has the newer format {version}. Upgrade Lockstep.")
    found = (p for p in ranks[0].glob("*/*/*") if p.name.isdigit() and p.is_relative_to(folder))
    return {int(path.name): path for path in found}


def _error(a: Array, b: Array) -> tuple[float, float]:
    if check_type("", a, b):
        return math.inf, math.inf
    bound = stated_bound(a, EXACT) if is_inexact(a.dtype) else None
    finding = compare_values("", a, b, EXACT, bound)
    if finding.misplaced or (finding.differing and not finding.max_abs):
        return finding.max_abs, math.inf
    if not finding.max_abs:
        return 0.0, 0.0
    size = float(np.abs(a[np.isfinite(a)].astype(complex if a.dtype.kind == "c" else float)).max())
    return finding.max_abs, finding.max_abs / size if size else math.inf


def _rows(first: Path, second: Path) -> Iterator[Row]:
    ours, theirs = _iterations(first), _iterations(second)
    if len(ours) == len(theirs) == 1:
        theirs = dict.fromkeys(ours, next(iter(theirs.values())))
    worst, jumped = 0.0, False
    for iteration in sorted(ours.keys() & theirs.keys()):
        folder, graph = ours[iteration], int(ours[iteration].parent.name)
        order = folder.parents[2] / dump_files.ORDER_FOLDER / f"execution_order_graph_{graph}.csv"
        with order.open(newline="", encoding="utf-8") as file:
            ops = list(csv.DictReader(file))
        for op in ops:
            stem, slot = dump_files.file_stem(op["op_name"], op["op_type"]), 0
            while all(
                (side / f"{stem}.output.{slot}.npy").exists()
                for side in (folder, theirs[iteration])
            ):
                a, b = (
                    np.load(side / f"{stem}.output.{slot}.npy")
                    for side in (folder, theirs[iteration])
                )
                max_abs, relative = _error(a, b)
                rounding = (
                    min(ROUNDING_EPS * precision(a.dtype).eps, NO_ROUNDING)
                    if is_inexact(a.dtype)
                    else 0
                )
                jump = not jumped and relative > max(JUMP * worst, rounding)
                worst, jumped = max(worst, relative), jumped or jump
                yield Row(
                    iteration,
                    graph,
                    op["op_name"],
                    op["op_type"],
                    op["source"],
                    slot,
                    max_abs,
                    relative,
                    jump,
                )
                slot += 1


def diff(first: Path, second: Path) -> list[Row]:
    try:
        rows = list(_rows(first, second))
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError, EOFError) as error:
        raise UsageError(
            f"A dump is damaged ({error}). Run the test again for a new one."
        ) from None
    if not rows:
        raise UsageError(
            f"{first} and {second} have no op output in common. Dump the same iterations, with "
            'saved_data "tensor" or "full" and input_output "output" or "both".'
        )
    return rows
