"""Reads `--labels`: the right class for each row of each sample."""

import io
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.arrays import Array
from lockstep.check.csv_inputs import is_comment, is_text, read_rows, without_titles
from lockstep.errors import UsageError, first_line
from lockstep.textfile import read_json, read_text

FOLDERS = "folders"
MAX_BYTES = 256 << 20

_NUMBER = re.compile(r"\+?[0-9]{1,9}(?:\.[0-9]*)?(?:[eE][-+]?0?[0-9])?")
_COLUMNS = (
    "(?:file|image|img|sample)?.?(?:name|path|id)?",
    "(?:label|class|target|y).?(?:id|index)?",
)
"""The headers of the two columns that are read."""


def _is_whole(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text)) and float(text).is_integer()


def _composed(name: str) -> str:
    """macOS writes the é of a file's name as two characters, and editors write it as one."""
    return unicodedata.normalize("NFC", name)


class Labels:
    """They are either in the samples' order, or by the name of each sample's file."""

    def __init__(self, given: Any, inputs: Any) -> None:
        self._origin = f"--labels={given}" if isinstance(given, str | os.PathLike) else "labels"
        self._used = 0
        self._folder = Path(inputs) if isinstance(inputs, str | os.PathLike) else None
        self._classes: dict[str, int] = {}
        if isinstance(given, str) and given == FOLDERS:
            self._classes, given = self._classes_of_folders(), {}
        elif isinstance(given, str | os.PathLike):
            given = _read(Path(given))
        self._by_name: dict[str, Array] | None = None
        if isinstance(given, Mapping):
            self._by_name = {
                _composed(str(k)).replace("\\", "/").removeprefix("./"): self._numbers(v)
                for k, v in given.items()
            }
        else:
            self._in_order = self._numbers(given)

    def _classes_of_folders(self) -> dict[str, int]:
        """As Keras numbers them, unless their names are numbers."""
        inside = self._folder.iterdir() if self._folder and self._folder.is_dir() else ()
        names = sorted(p.name for p in inside if p.is_dir() and not p.name.startswith((".", "__")))
        if not names:
            raise UsageError("--labels=folders needs --inputs with a folder for each class in it.")
        is_numbered = all(map(_is_whole, names))
        return {name: int(float(name)) if is_numbered else n for n, name in enumerate(names)}

    def _numbers(self, given: Any) -> Array:
        try:
            values = np.asarray(given)
        except ValueError:
            values = np.concatenate([self._numbers(part) for part in given])
        if values.dtype.kind not in "biuf" or not np.all(
            (values == np.rint(values)) & (values >= 0) & (values < 2**31)
        ):
            raise UsageError(f"{self._origin} must hold the numbers of classes: 0, 1, 2 and so on.")
        return values.reshape(-1).astype(np.int64)

    def take(self, sample: str, rows: int, classes: int) -> Array:
        """For the next sample, whose output has this many rows and classes."""
        if self._by_name is None:
            found, self._used = self._in_order[self._used : self._used + rows], self._used + rows
            if found.size < rows:
                raise UsageError(
                    f"{self._origin} has {self._in_order.size} labels, and {sample} needs more."
                )
        else:
            found = self._named(Path(sample))
        if found.size != rows:
            raise UsageError(f"{self._origin} gives {sample} {found.size} labels, for {rows} rows.")
        if found.max(initial=0) >= max(classes, 2):
            raise UsageError(
                f"{self._origin} gives {sample} the class {found.max()}. The output has "
                f"{max(classes, 2)} classes, which count from 0."
            )
        return found

    def _named(self, path: Path) -> Array:
        assert self._by_name is not None
        if self._classes and self._folder and path.is_relative_to(self._folder):
            if (folder := path.relative_to(self._folder).parts[0]) in self._classes:
                return np.array([self._classes[folder]])
        ends = ["/".join(path.parts[start:]) for start in range(len(path.parts))]
        for name in map(_composed, (str(path), *ends, path.stem)):
            if name in self._by_name:
                return self._by_name[name]
        raise UsageError(f"{self._origin} has no label for {path}. Add one.")

    def check_all_used(self) -> None:
        if self._by_name is None and self._used < self._in_order.size:
            raise UsageError(
                f"{self._origin} has {self._in_order.size} labels, and the samples have "
                f"{self._used} rows. Give one class number for each row, and no one-hot rows."
            )


def _read(path: Path) -> Any:
    if path.suffix.lower() == ".json":
        return read_json(path, MAX_BYTES)
    if path.suffix.lower() == ".npy":
        try:
            return np.load(path, allow_pickle=False)
        except Exception as error:  # A damaged file can raise anything.
            raise UsageError(f"Cannot read {path}: {first_line(error)}") from None
    lines = io.StringIO(read_text(path, MAX_BYTES))
    rows = [row for row in read_rows(path, lines, "\t;,|")[1] if not is_comment(row[1])]
    if rows and len(rows[-1][1]) == 1:  # A space may part the number from a name that has spaces.
        rows = [(n, " ".join(cells).rsplit(None, 1)) for n, cells in rows]
    rows = without_titles(rows)
    top = rows[0][0] if rows else 0
    if rows and is_text(rows[0][1]):
        header = [cell.lower() for cell in rows.pop(0)[1]]
        name, label = (
            [n for n, h in enumerate(header) if h and re.fullmatch(p, h)] for p in _COLUMNS
        )
        if len(label) == 1 and len(name) <= 1 and (name or len(header) > 2):
            rows = [(n, ["".join(cells[c : c + 1]) for c in name + label]) for n, cells in rows]
    if not rows:
        raise UsageError(f"{path} holds no label.")
    ((width, _),) = Counter(len(cells) for _, cells in reversed(rows)).most_common(1)
    for index, (number, cells) in enumerate(rows):
        if len(cells) != width or len(cells) > 2 or not (cells[0] and _is_whole(cells[-1])):
            title = f" If line {top} is a title, delete it." * (index < 2 and is_text(cells[:1]))
            raise UsageError(
                f"{path}, line {number} has {first_line(' '.join(cells), 40)!r}. Give every line "
                "as a class's number, like 3, or every line as a file's name and that number, like "
                f"cat.jpg,3.{title}"
            )
    if len(rows[0][1]) == 1:
        return [int(float(cells[0])) for _, cells in rows]
    repeated, count = Counter(cells[0] for _, cells in rows).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{path} labels {repeated} {count} times. Keep one of those lines.")
    return {cells[0]: int(float(cells[1])) for _, cells in rows}
