"""Streams what `--inputs` names, one call at a time: files, a generator, or values in memory."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.arrays import Spec
from lockstep.check import csv_inputs, input_files, media
from lockstep.check.input_files import Given
from lockstep.check.request import CheckRequest
from lockstep.console import plural
from lockstep.errors import UsageError, first_line
from lockstep.ir.sites import raised_at
from lockstep.settings.options import words
from lockstep.sources.opening import import_named

_KINDS = (
    "a .npy, .npz, .json or .csv file, an image, a .wav file, a folder of one of these, or "
    "file.py:function"
)


@dataclass(frozen=True)
class Stream:
    calls: Iterator[Given]
    count: int | None = None
    describe: Callable[[], Mapping[str, str]] = dict
    """What was made of the files, by input. Call it once the first call has been read."""


class Dataset:
    """With `is_shared`, it is streamed once for each of several functions."""

    def __init__(self, request: CheckRequest, is_shared: bool) -> None:
        self._request, inputs = request, request.inputs
        self._files: list[Path] = []
        self._label = "inputs"
        if isinstance(inputs, str | os.PathLike):
            file, _, name = str(inputs).rpartition(":")
            if file.endswith(".py"):
                self._label = str(inputs)
                inputs = self._guarded(lambda: import_named(Path(file), name))
            else:
                self._files = _files_in(Path(inputs))
        suffix = self._files[0].suffix.lower() if self._files else ""
        for flags, suffixes, what in (
            (("image_size", "image_resize", "image_scale"), media.IMAGES, "images"),
            (("columns",), csv_inputs.SUFFIXES, "a CSV file"),
        ):
            if suffix not in suffixes and (given := request.given(*flags)):
                raise UsageError(f"--{given[0]} is for --inputs that are {what}. Leave it out.")
        # An iterator can be read only once.
        self._items = list(inputs) if is_shared and isinstance(inputs, Iterator) else inputs

    def _guarded(self, step: Callable[[], Any]) -> Any:
        """Runs the user's code."""
        try:
            return step()
        except UsageError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}{raised_at(error)}: {first_line(error)}"
            raise UsageError(f"{self._label} raised {cause}") from None

    def stream(self, specs: Sequence[Spec], stated: Mapping[str, tuple[float, float]]) -> Stream:
        """`stated` are the ranges that a quantised candidate has for its inputs."""
        request, files = self._request, self._files
        if not files:
            count = len(self._items) if isinstance(self._items, list) else None
            return Stream(self._in_memory(len(specs)), count)
        suffix, names = files[0].suffix.lower(), [spec.name for spec in specs]
        if suffix in input_files.SUFFIXES:
            count = (
                None if len(names) > 1 and any(f.suffix == ".npy" for f in files) else len(files)
            )
            return Stream(input_files.read(files, names, request.allow_code), count)
        if suffix in csv_inputs.SUFFIXES and specs:
            columns = request.columns
            columns = (
                [c.strip() for c in columns.split(",")]
                if isinstance(columns, str)
                else words(columns)
            )
            first = csv_inputs.CsvReader(files[0], specs, columns)
            tables = (
                csv_inputs.CsvReader(f, specs, columns) if n else first for n, f in enumerate(files)
            )
            calls = (Given(place, {}, values) for table in tables for place, values in table)
            return Stream(calls, None, lambda: {k: first.describe(n) for n, k in enumerate(names)})
        if len(specs) != 1:
            raise UsageError(
                f"{files[0]} gives one input, and the function takes {len(specs)} "
                f"({', '.join(names)}). Give all of them with --inputs=file.py:function."
            )
        reader: media.ImageReader | media.SoundReader
        if is_image := suffix in media.IMAGES:
            reader = media.ImageReader(specs[0], request.image_options, stated.get(names[0]))
        else:
            reader = media.SoundReader(specs[0])
        calls = (Given(str(file), {}, [reader.read(file)]) for file in files)
        kind = plural(len(files), "image" if is_image else "sound")
        return Stream(calls, len(files), lambda: {names[0]: f"{kind}, {reader}"})

    def _in_memory(self, count: int) -> Iterator[Given]:
        """Each item is a call: an array, a tuple of them, or a dict by input name.

        `count` is the function's number of inputs.
        """
        items = self._guarded(self._items) if callable(self._items) else self._items
        if isinstance(items, Mapping | tuple) or hasattr(items, "__array__"):
            items = [items]
        if not isinstance(items, Iterable):
            raise UsageError(
                f"{self._label} must give a path, an array, a dict, a list or a generator, not "
                f"{items!r:.60}."
            )
        pending, end, number = self._guarded(lambda: iter(items)), object(), 0
        while (item := self._guarded(lambda: next(pending, end))) is not end:
            label = f"sample {(number := number + 1)}"
            if isinstance(item, Mapping):
                yield Given(label, item)
            else:
                is_several = isinstance(item, list) and all(hasattr(x, "ndim") for x in item)
                is_several = is_several and (len(item) == count > 1 or all(x.ndim for x in item))
                yield Given(label, {}, item if is_several or isinstance(item, tuple) else [item])
        if not number:
            raise UsageError(f"{self._label} holds no sample.")


def _natural(path: Path) -> list[Any]:
    return [int(part) if part.isdigit() else part for part in re.split(r"([0-9]+)", str(path))]


def _files_in(path: Path) -> list[Path]:
    """The files of one kind, in order. Images and sounds may be in folders of their own."""
    kinds = input_files.SUFFIXES, media.IMAGES, media.SOUNDS, csv_inputs.SUFFIXES
    if not path.is_dir():
        if not path.is_file() or not any(path.suffix.lower() in kind for kind in kinds):
            raise UsageError(f"--inputs takes {_KINDS}. {path} is none.")
        return [path]
    found = []
    for folder, inner, names in os.walk(path):
        inner[:] = [name for name in inner if not name.startswith((".", "__"))]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
        if Path(folder) == path and any(f.suffix.lower() in (".npy", ".npz") for f in found):
            return sorted((f for f in found if f.suffix.lower() in kinds[0]), key=_natural)
    groups = [
        [f for f in found if f.suffix.lower() in kind and (f.parent == path or kind in kinds[1:3])]
        for kind in kinds
    ]
    if groups[1] and groups[2]:
        raise UsageError(f"The folder {path} holds both images and sounds. Keep one kind in it.")
    # Beside images or sounds, a few JSON or CSV files are their labels.
    recordings, texts = groups[1] or groups[2], groups[0] or groups[3]
    if not (files := recordings if len(recordings) >= len(texts) else texts):
        raise UsageError(f"The folder {path} holds no input. --inputs takes {_KINDS}.")
    return sorted(files, key=_natural)
