"""Refuses an output that would overwrite, or change, one of the same run's inputs or outputs."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lockstep.errors import UsageError
from lockstep.model_source import start_of
from lockstep.settings import Settings, dump_config

_REPORT_SUFFIXES = ".json", ".xml", ".html", ".htm", ".md"
_REPORT_START = re.compile(rb'\{\s*"format_version"|<\?xml|<!doctype html|## Lockstep')
_STREAMS = re.compile(r"/dev/(stdout|stderr|fd/\d+)")


def check_outputs(
    files: Mapping[str, Any],
    inputs: Iterable[tuple[str, Any]] = (),
    settings: Settings | None = None,
    runs_code: bool = False,
) -> None:
    """Call this before anything is written. Each path comes with its name in messages, such as
    `--results`. A value that is no path is passed over, and `file.py:name` stands for the file.

    Args:
        files: What the run creates or replaces.
        inputs: What it reads. A folder stands for all that is in it.
        settings: They name more inputs, and the folders that the run only adds new names to.
        runs_code: Whether it runs the user's Python code, which may read any file.
    """
    read = [(name, _file_of(path)) for name, path in _paths(inputs)]
    runs_code = runs_code or any(path.suffix == ".py" for _, path in read)
    written = [(name, path) for name, path in _paths(files.items()) if not _is_stream(path)]
    added_to = []
    if settings:
        read += _paths([("the settings", settings.config.path)])
        read += _paths([("--dump_config", settings.dump_config)])
        added_to = [
            ("--artifacts_dir", settings.artifacts_dir),
            ("--cache_dir", settings.cache_dir),
        ]
        if settings.dump_config:
            added_to.append(("the dump", dump_config.load(settings.dump_config).path))
    for name, path in (*written, *added_to):
        for other, source in read:
            # Nothing reads a new folder inside an input folder, unless that is the model.
            if (name in files or other == "the model") and _is_inside(path, source):
                raise UsageError(
                    f"{name}: {path} is inside {source}, the folder of {other}, where Lockstep "
                    "never writes. Give a path outside it."
                )
            if name in files and (same := _input_at(source, path)):
                raise UsageError(
                    f"{name}: writing {path} would overwrite {same}, which is an input ({other}). "
                    "Give another path."
                )
    for index, (name, path) in enumerate(written):
        # `--out` is a folder, which the artifacts may share.
        for other, second in written[index + 1 :] + added_to * (name != "--out"):
            is_nested = _is_inside(second, path) or (other in files and _is_inside(path, second))
            if is_nested or _identity(path) == _identity(second):
                raise UsageError(
                    f"{name} ({path}) and {other} ({second}) would overwrite each other. Give "
                    "each its own path."
                )
        if not _may_replace(path, runs_code):
            raise UsageError(
                f"{name}: writing {path} would overwrite a file that is no report of Lockstep's, "
                "and may be an input. Delete it, or give another path."
            )


def _paths(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Path]]:
    for name, value in named:
        if isinstance(value, str | os.PathLike) and value:
            if "\0" in str(value):
                raise UsageError(f"{name}: {str(value)!r} holds a NUL character. Take it out.")
            yield name, Path(value)


def _file_of(path: Path) -> Path:
    file = str(path).rpartition(":")[0]
    is_in_saved_model = path.name in ("saved_model.pb", "saved_model.pbtxt")
    return Path(file) if file.endswith(".py") else path.parent if is_in_saved_model else path


def _is_stream(path: Path) -> bool:
    real = os.path.realpath(path)
    is_device = os.path.exists(real) and not (os.path.isfile(real) or os.path.isdir(real))
    return is_device or bool(_STREAMS.fullmatch(str(path)))


def _identity(path: Path) -> object:
    """Equal for all names of one file, through links of both kinds, even if it does not exist."""
    real = os.path.realpath(path)
    try:
        status = os.stat(real)
    except OSError:
        return real
    return status.st_dev, status.st_ino


def _is_inside(path: Path, folder: Path) -> bool:
    """Also true of the folder itself, if it exists."""
    real = Path(os.path.realpath(path))
    above = (real, *real.parents) if os.path.isdir(folder) else real.parents
    return _identity(folder) in map(_identity, above)


def _input_at(source: Path, path: Path) -> Path | None:
    """The input that goes if `path` is replaced. One in a folder may be a link to `path`."""
    if not os.path.isfile(os.path.realpath(path)):  # Writing to `new/../file` creates `new`.
        return source if os.path.exists(source) and _is_inside(source, path) else None
    inside = (Path(folder, name) for folder, _, names in os.walk(source) for name in names)
    wanted = _identity(path)
    return next((file for file in (source, *inside) if _identity(file) == wanted), None)


def _may_replace(path: Path, runs_code: bool) -> bool:
    """Some inputs are never named: an ONNX file's weights, or what the user's code opens."""
    path = Path(os.path.realpath(path))
    try:
        start = start_of(path).strip()
    except OSError:  # There is no file, or writing will say what is wrong with it.
        return True
    may_be_data = runs_code and start.startswith((b"{", b"["))
    is_named_as_report = path.suffix.lower() in _REPORT_SUFFIXES and not may_be_data
    return not start or is_named_as_report or bool(_REPORT_START.match(start))
