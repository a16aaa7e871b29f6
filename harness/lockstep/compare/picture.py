"""How large an output's errors are, and where they sit, in a few kilobytes."""

import math
from collections import Counter
from typing import Any

import numpy as np

from lockstep.arrays import Array, type_of, widen
from lockstep.compare.precision import chunks
from lockstep.compare.verdict import Finding

MAX_ROWS, MAX_COLUMNS = 32, 64


def picture(
    path: str, expected: Array, actual: Array, finding: Finding | None = None
) -> dict[str, Any]:
    """A histogram of the absolute errors by power of ten, and a map of the largest in each block.

    The map's columns are the last axis, and its rows all the others. A long vector is wrapped.
    `None` in it stands for a NaN or an infinity that only one side has. Given the comparison's
    `finding`, it also counts the errors that were allowed, and marks the blocks that hold others.
    """
    if expected.shape != actual.shape or not expected.size:
        return {}
    shape = [size for size in expected.shape if size > 1] or [1]
    width = shape[-1]
    if len(shape) == 1 and width > MAX_COLUMNS:
        width = max(MAX_COLUMNS, math.isqrt(2 * width))
    height = -(-expected.size // width)
    block = -(-height // MAX_ROWS), -(-width // MAX_COLUMNS)
    heat = np.zeros((-(-height // block[0]), -(-width // block[1])))
    wrong_blocks = np.zeros(heat.shape, int)
    wrong_bits = finding.wrong_bits if finding else None
    decades: Counter[int] = Counter()
    allowed: Counter[int] = Counter()
    misplaced = 0
    flat_expected, flat_actual = expected.reshape(-1), actual.reshape(-1)
    for part in chunks(expected.size):
        error = _error(flat_expected[part], flat_actual[part])
        where = np.flatnonzero(error)
        error = error[where]
        rows, columns = np.divmod(where + part.start, width)
        np.maximum.at(heat, (rows // block[0], columns // block[1]), error)
        misplaced += int(np.isinf(error).sum())
        bits = np.frombuffer((wrong_bits or {}).get(part.start, b"\0"), np.uint8)
        wrong = np.unpackbits(bits, count=part.stop - part.start)[where] == 1
        wrong_blocks[rows[wrong] // block[0], columns[wrong] // block[1]] = 1
        decades.update(_count_by_decade(error))
        allowed.update(_count_by_decade(error[~wrong]))
    judged = {
        "allowed": [list(pair) for pair in sorted(allowed.items())],
        "wrong_blocks": ["".join(map(str, row)) for row in wrong_blocks.tolist()],
    }
    return {
        "output": path,
        "type": type_of(expected),
        "shape": list(expected.shape),
        "equal": expected.size - misplaced - sum(decades.values()),
        "misplaced": misplaced,
        "decades": [list(pair) for pair in sorted(decades.items())],
        "extent": [height, width],
        "block": list(block),
        "heat": [[float(f"{v:.2g}") if v < 1e308 else None for v in row] for row in heat.tolist()],
        **({} if wrong_bits is None else judged),
    }


def _count_by_decade(error: Array) -> dict[int, int]:
    powers = np.floor(np.log10(error[np.isfinite(error)])).astype(int)
    found, counts = np.unique(powers, return_counts=True)
    return dict(zip(found.tolist(), counts.tolist(), strict=True))


def _error(a: Array, b: Array) -> Array:
    if "O" in (a.dtype.kind, b.dtype.kind):
        return np.asarray(a != b, float)
    with np.errstate(all="ignore"):
        x, y = widen(a), widen(b)
        same = (a == b) | (np.isnan(x) & np.isnan(y))
        error = np.nan_to_num(np.abs(x - y), nan=np.inf, posinf=np.inf)
        # Large integers that differ may be one float64.
        return np.where(same, 0, np.maximum(error, a.dtype.kind in "iu"))
