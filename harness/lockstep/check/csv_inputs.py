"""Reads the rows of a CSV file, and makes each the inputs of one call."""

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

_MISSING = re.compile(
    r"|n/?a|n\.a\.|<na>|null|none|nil|missing|\\n|[-?.*\N{EN DASH}\N{EM DASH}]+|##+|#n/?[a-z]{1,2}"
    r"|#n/a n/a|#\S+[!?]|err:\d+",
    re.IGNORECASE,
)
"""What spreadsheets, R, pandas and databases write for a value that they do not have."""
_DATE = re.compile(r"\d{4}[-/.]\d\d?[-/.]\d|\d[-/.]\d\d?[-/.]\d\d")
_HAS_COLUMNS = re.compile(r",.*,|[.]|[^\W\d].*,|,.*[^\W\d]")
"""Shows that commas are delimiters: two in a line, a decimal point, or a letter beside one."""

_FILLS = 2

Row = tuple[int, list[str]]


def _is_name(cell: str) -> bool:
    return not (_NUMBER.fullmatch(cell.replace("\N{MINUS SIGN}", "-")) or _MISSING.fullmatch(cell))


def is_comment(cells: Sequence[str]) -> bool:
    """A row that starts with `#N/A` or `#DIV/0!` is none. A line of `#` alone is one."""
    is_rule = not cells[0].strip("#") and not any(map(_NUMBER.fullmatch, cells[1:2]))
    return cells[0].startswith("#") and (is_rule or not _MISSING.fullmatch(cells[0]))


def is_text(cells: Sequence[str]) -> bool:
    return any(map(_is_name, cells)) and not any(map(_NUMBER.fullmatch, cells))


def without_titles(rows: list[Row]) -> list[Row]:
    """A title has no number, and its width or a date in it tells it from a header."""
    width = max((len(cells) for _, cells in rows[len(rows) // 2 :]), default=0)
    for index, ((_, cells), (_, below)) in enumerate(itertools.pairwise(rows)):
        signs = len(cells) > width, any(map(_DATE.search, cells)), is_text(below)
        if not (is_text(cells) and (len(cells) < width or sum(signs) > 1)):
            return rows[index:]
    return rows[-1:]


def read_rows(
    path: Path, lines: Iterator[str], marks: str, is_one_number: bool = False
) -> tuple[str, Iterator[Row]]:
    """The delimiter, which is the first of `marks` that the file has, and the rows with any text.

    `csv.Sniffer` is no help: it prefers the decimal commas of `0,5;1,5` to the semicolon, and
    fails on a single column. With `is_one_number`, a row's only comma may be a decimal mark.
    """
    start = list(itertools.islice(lines, _LOOKED_AT))
    if start and (told := re.fullmatch(r'"?sep=(.)"?\s*', start[0])):  # As Excel writes it.
        delimiter, start[0] = told[1], ""
    else:
        bare = [re.sub('"[^"]*"', "", line) for line in start if line.strip()]
        bare = [line for line in bare if line[0] != "#"] or bare
        later = "".join(bare[len(bare) // 2 :])  # A title may have any mark in it.
        delimiter = next((mark for mark in marks if mark in later), ",")
        if delimiter == "," and is_one_number and not _HAS_COLUMNS.search("".join(bare)):
            delimiter = ";"
    reader = csv.reader(itertools.chain(start, lines), delimiter=delimiter, skipinitialspace=True)

    def rows() -> Iterator[Row]:
        try:
            for cells in reader:
                cells = [cell.strip() for cell in cells]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield reader.line_num, cells
        except csv.Error as error:
            line = reader.line_num
            raise UsageError(f"{path}, line {line}: {error}. Check its quotes.") from None

    return delimiter, rows()


class CsvReader:
    """Each row is a call. `columns` names those to use, in order."""

    def __init__(self, path: Path, specs: Sequence[Spec], columns: Sequence[str]) -> None:
        self._path, self._specs = path, specs
        self._has_text = any(spec.dtype == "string" for spec in specs)
        rows = self._read(bool(columns))
        start = list(itertools.islice(rows, _LOOKED_AT))
        table = without_titles(start)
        if table and self._has_text and not self._names_a_column(table[0][1], columns):
            table = start  # Any line of text may be a sample.
        self._remark = f", from line {table[0][0]}" if len(table) < len(start) else ""
        has_header = bool(start := table) and self._is_header(start, columns)
        self._header_line, self._header = start.pop(0) if has_header else (0, [])
        if not start:
            raise UsageError(f"{path} has no row of values.")
        self._first_line, first = start[0]
        widths = {len(own) for _, own in start[1:]}
        if (
            widths
            and len(first) not in widths
            and _is_name(first[0])
            and not (has_header or self._has_text)
        ):
            raise UsageError(
                f"{path}, line {self._first_line} has {len(first)} cells, and the next row has "
                f"{len(start[1][1])}. If it is a title, delete it."
            )
        self._width = len(self._header or start[0][1])
        cells = (cell for _, own in start for cell in own)
        self._has_commas = any(
            _DECIMAL_COMMA.fullmatch(c) and not _MAY_BE_THOUSANDS.fullmatch(c) for c in cells
        )
        self._columns = self._assign(columns)
        self._rows = itertools.chain(start, rows)

    def _read(self, has_columns: bool) -> Iterator[Row]:
        """The rows that are not comments."""
        first, *others = self._specs
        is_one_number = not others and "float" in first.dtype and _fits(1, first) == _FILLS
        marks = "\t,;|" if self._has_text else "\t;|, "
        lines = read_lines(self._path)
        delimiter, rows = read_rows(self._path, lines, marks, is_one_number and not has_columns)
        for line, cells in rows:
            if not is_comment(cells) or first.dtype == "string":
                yield line, cells
            elif line == 1 and len(cells) > 1 and delimiter != " ":
                # NumPy's savetxt writes the header as a comment.
                if is_text(header := [cells[0].lstrip("# "), *cells[1:]]):
                    yield line, header

    def _names_a_column(self, cells: Sequence[str], columns: Sequence[str]) -> bool:
        """Whether the row has the name of an input, or a name that `columns` has."""
        wanted = {name.lower() for name in columns} - {str(n + 1) for n in range(len(cells))}
        return any(
            cell.lower() in wanted or any(_same_name(cell, spec.name) for spec in self._specs)
            for cell in cells
        )

    def _is_header(self, rows: Sequence[Row], columns: Sequence[str]) -> bool:
        """A first row that is no header is read as values, so a bad cell in it is named."""
        (line, cells), *below = rows
        if self._has_text:
            return bool(columns) or len(cells) > 1 or self._names_a_column(cells, columns)
        if is_text(cells) or self._names_a_column(cells, columns):
            return True
        # Pandas names columns 0, 1, 2 and so on.
        numbered = [n for n, cell in enumerate(cells) if cell and not _is_name(cell)]
        if not numbered or [cells[n] for n in numbered] != [str(n) for n in range(len(numbered))]:
            return False
        named = [n for n, cell in enumerate(cells) if _is_name(cell)]
        if not cells[0] or any(not _is_name(own[n]) for _, own in below for n in named if own[n:]):
            return True
        whole = {own[n].lstrip("+-").isdigit() for _, own in below for n in numbered if own[n:]}
        if False not in whole:
            self._remark = f", with line {line} as a sample and not as a header"
            return False
        if True in whole or len(numbered) < 3:
            raise UsageError(
                f"{self._path}, line {line} may be a sample, or the header that pandas writes. "
                "If it is a header, delete it. If it is a sample, write its 0 as 0.0."
            )
        self._remark = f", with line {line} as the header"
        return True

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
        return f"column{'s' * (len(names) > 1)} {shown} of {self._path}{self._remark}"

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
            fix = "Correct it, or leave its column out of --columns."
            if re.fullmatch(r"[-+]?\d{1,3}(?:[,.'\s]\d{3})+(?:[.,]\d+)?", text):
                fix = "Save the numbers with no thousands separator."
            elif (
                place.endswith(f", line {self._first_line}")
                and cell[:1].isalpha()
                and _is_name(cell)
            ):
                fix += (
                    f" Line {self._header_line} is read as the header. If it is a title, delete it."
                    if self._header
                    else " If this line is a title, delete it. In a header, no name is a number."
                )
            raise UsageError(f"{place}: {what}. {fix}")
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
