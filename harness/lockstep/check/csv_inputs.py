"""Reads a CSV file as the inputs of a function, one row at a time."""

import csv
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.arrays import Spec
from lockstep.errors import UsageError, unknown
from lockstep.textfile import read_lines

SUFFIXES = ".csv", ".tsv"

_LOOKED_AT = 200
"""How many lines decide the delimiter and the decimal mark."""

_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?")
_MAY_BE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")
_NUMBER = re.compile(
    r"[-+]?(?:(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?|nan|inf|infinity)|true|false", re.IGNORECASE
)

_FILLS = 2

Row = tuple[int, list[str]]


class CsvReader:
    """Each row is a call. `columns` names those to use, in order."""

    def __init__(self, path: Path, specs: Sequence[Spec], columns: Sequence[str]) -> None:
        self._path, self._specs, self._has_columns = path, specs, bool(columns)
        rows = self._read()
        start = list(itertools.islice(rows, _LOOKED_AT))
        # A title above the table has fewer cells than the table, and no number.
        width = max((len(cells) for _, cells in start), default=0)
        while width > 1 and len(start[0][1]) == 1 and not _NUMBER.fullmatch(start[0][1][0]):
            start.pop(0)
        self._header = start.pop(0)[1] if start and self._is_header(start[0][1], columns) else []
        if not start:
            raise UsageError(f"{path} has no row of values.")
        self._width = len(self._header or start[0][1])
        cells = (cell for _, own in start for cell in own)
        self._has_commas = any(
            _DECIMAL_COMMA.fullmatch(c) and not _MAY_BE_THOUSANDS.fullmatch(c) for c in cells
        )
        self._columns = self._assign(columns)
        self._rows = itertools.chain(start, rows)

    def _read(self) -> Iterator[Row]:
        lines = read_lines(self._path)
        start = list(itertools.islice(lines, _LOOKED_AT))
        if start and (told := re.fullmatch(r'"?sep=(.)"?\s*', start[0])):  # As Excel writes it.
            delimiter, start[0] = told[1], ""
        else:
            text = "".join(re.sub('"[^"]*"', "", line) for line in start if line[:1] != "#")
            has_text = any(spec.dtype == "string" for spec in self._specs)
            marks = "\t,;|" if has_text else "\t;|, "
            delimiter = next((mark for mark in marks if mark in text), ",")
            has_columns = self._has_columns or re.search(",.*,|[.]|[^\\W\\d].*,|,.*[^\\W\\d]", text)
            if delimiter == "," and self._is_one_value and not has_columns:
                delimiter = ";"  # The commas of a single column are decimal marks.
        reader = csv.reader(
            itertools.chain(start, lines), delimiter=delimiter, skipinitialspace=True
        )
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                while cells and not cells[-1]:
                    cells.pop()
                # NumPy's savetxt writes the header as a comment.
                if cells and cells[0].startswith("#") and self._specs[0].dtype != "string":
                    is_header = reader.line_num == 1 and len(cells) > 1 and delimiter != " "
                    cells = [cells[0].lstrip("# "), *cells[1:]] if is_header else []
                if cells:
                    yield reader.line_num, cells
        except csv.Error as error:
            raise UsageError(
                f"{self._path}, line {reader.line_num}: {error}. Check its quotes."
            ) from None

    @property
    def _is_one_value(self) -> bool:
        first, *others = self._specs
        return not others and "float" in first.dtype and _fits(1, first) == _FILLS

    def _is_header(self, cells: Sequence[str], columns: Sequence[str]) -> bool:
        if any(spec.dtype == "string" for spec in self._specs):
            return bool(columns) or len(cells) > 1 or _same_name(cells[0], self._specs[0].name)
        numbered = [cell for cell in cells if cell] == [str(n) for n in range(len(cells) - 1)]
        words = [cell for cell in cells if cell and not _NUMBER.fullmatch(cell)]
        return 2 * len(words) >= len(cells) or (numbered and not cells[0])

    def _assign(self, wanted: Sequence[str]) -> list[list[int]]:
        """The columns of each input."""
        header, path = self._header, self._path
        # Pandas writes its index first, under no name.
        usable = [
            n for n in range(self._width) if not header or header[n] not in ("", "Unnamed: 0")
        ]
        if wanted:
            names = [name.lower() for name in header] or [str(n + 1) for n in usable]
            for name in (name for name in wanted if names.count(name.lower()) != 1):
                twice = name.lower() in names and f"Two columns are named {name!r}. Rename one."
                raise UsageError(f"In {path}: {twice or unknown('column', name, header or names)}")
            usable = [names.index(name.lower()) for name in wanted]
        named = [
            [n for n in usable if header and _same_name(header[n], spec.name)]
            for spec in self._specs
        ]
        for own in named:
            own.sort(key=lambda n: int(re.findall(r"\d{1,9}", f"0 {header[n]}")[-1]))
        if len(named) == 1:
            is_whole = len(named[0]) < len(usable) and _fits(len(usable), self._specs[0]) == _FILLS
            return [usable] if wanted or is_whole or not named[0] else named
        if all(named):
            return named
        lacking = next(spec.name for spec, own in zip(self._specs, named, strict=True) if not own)
        raise UsageError(
            f"{path} has no column for the input {lacking}. In its first row, name each column for "
            f"its input. For an input of several values, number them: {lacking}_0, {lacking}_1."
        )

    def describe(self, index: int) -> str:
        names = [self._header[n] if self._header else str(n + 1) for n in self._columns[index]]
        shown = ", ".join(names if len(names) <= 6 else [*names[:3], "...", names[-1]])
        return f"column{'s' * (len(names) > 1)} {shown} of {self._path}"

    def __iter__(self) -> Iterator[tuple[str, list[Any]]]:
        for number, cells in self._rows:
            place = f"{self._path}, line {number}"
            if len(cells) > self._width:
                raise UsageError(
                    f"{place} has {len(cells)} cells, and the first row has {self._width}. "
                    "Give every row the same columns."
                )
            cells += [""] * (self._width - len(cells))
            pairs = zip(self._specs, self._columns, strict=True)
            yield place, [self._value(place, spec, [cells[n] for n in own]) for spec, own in pairs]

    def _value(self, place: str, spec: Spec, cells: Sequence[str]) -> Any:
        if not _fits(len(cells), spec):
            raise UsageError(
                f"{place} has {len(cells)} values for {spec.name}, which is {spec.type}. "
                "Name the columns to use with --columns."
            )
        values = cells if spec.dtype == "string" else [self._number(place, c) for c in cells]
        shape = (1, -1) if spec.shape is None else [size or 1 for size in spec.shape]
        if spec.shape and None in spec.shape:  # The last open dimension takes what is left.
            shape[len(shape) - 1 - spec.shape[::-1].index(None)] = -1  # type: ignore[index]
        return np.array(values, object if spec.dtype == "string" else None).reshape(shape)

    def _number(self, place: str, cell: str) -> float:
        text = cell.replace("\N{MINUS SIGN}", "-").lower()
        if not _NUMBER.fullmatch(text) or len(text) > 400:
            what = f"{cell[:40]!r} is no number" if cell else "a cell is empty"
            raise UsageError(f"{place}: {what}. Correct it, or leave its column out of --columns.")
        if ("." if self._has_commas else ",") in text and _MAY_BE_THOUSANDS.fullmatch(text):
            raise UsageError(
                f"{place}: {cell} may have a decimal mark or a thousands separator. Save the "
                "numbers with a decimal point and no separator."
            )
        if text in ("true", "false"):
            return text == "true"
        return int(text) if text.lstrip("+-").isdigit() else float(text.replace(",", "."))


def _same_name(column: str, name: str) -> bool:
    """`ids`, `ids_0` and `IDs[1]` are all columns of `batch["ids"]`."""
    own = re.escape(re.findall(r"\w+", name.lower())[-1])
    return bool(re.fullmatch(rf"{own}(?:[_\[. ]?\d+\]?)?", re.sub(r"[\s-]+", "_", column.lower())))


def _fits(count: int, spec: Spec) -> int:
    """`_FILLS` if a row of this many values fills the input exactly, 1 if it can, and else 0."""
    if spec.shape is None:
        return 1
    fixed, inner = math.prod(size or 1 for size in spec.shape), spec.shape[1:] or spec.shape
    return int(count % fixed == 0) if None in inner else _FILLS * (count == fixed)
