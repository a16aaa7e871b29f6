"""Keeps a test file's own setting of IREE_TEST_BACKENDS from reaching other files."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from lockstep.settings.options import BACKENDS_VARIABLE


def _inherited() -> str | None:
    """The value that the process started with: a file may set it before it imports Lockstep."""
    with contextlib.suppress(OSError):
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
        pairs = (os.fsdecode(entry).partition("=") for entry in entries)
        return next((value for name, _, value in pairs if name == BACKENDS_VARIABLE), None)
    return os.environ.get(BACKENDS_VARIABLE)


_own: dict[Path, str | None] = {}
_seen: set[Path] = set()
_shared = _inherited()


def set_variable(value: str | None) -> None:
    if value is None:
        os.environ.pop(BACKENDS_VARIABLE, None)
    else:
        os.environ[BACKENDS_VARIABLE] = value


def before_import() -> None:
    """Whatever is set now belongs to the whole run."""
    global _shared
    _shared = os.environ.get(BACKENDS_VARIABLE)


def after_import(file: Path) -> None:
    """If importing the file changed the variable, keeps that for the file and undoes it."""
    _seen.add(file)
    if os.environ.get(BACKENDS_VARIABLE) != _shared:
        _own[file] = os.environ.get(BACKENDS_VARIABLE)
        set_variable(_shared)


def loaded(file: Path) -> None:
    """For unittest, which has no hook around an import: it creates a file's tests just after."""
    if file not in _seen:
        _seen.add(file)
        with contextlib.suppress(OSError):
            if BACKENDS_VARIABLE.encode() in file.read_bytes():
                after_import(file)
        before_import()


def environment_for(file: Path | None) -> Mapping[str, str]:
    if file in _own and os.environ.get(BACKENDS_VARIABLE) == _shared:
        return {**os.environ, BACKENDS_VARIABLE: _own[file] or ""}
    return os.environ
