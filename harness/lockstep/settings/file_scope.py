"""Keeps a test file's own setting of IREE_TEST_BACKENDS from reaching other files."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from lockstep.settings.options import BACKENDS_VARIABLE


def set_variable(value: str | None) -> None:
    if value is None:
        os.environ.pop(BACKENDS_VARIABLE, None)
    else:
        os.environ[BACKENDS_VARIABLE] = value


def _value_at_start() -> str | None:
    """The value that the process started with: a file may set it before it imports Lockstep."""
    with contextlib.suppress(OSError):
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
        pairs = (os.fsdecode(entry).partition("=") for entry in entries)
        return next((value for name, _, value in pairs if name == BACKENDS_VARIABLE), None)
    return os.environ.get(BACKENDS_VARIABLE)


class FileScopes:
    def __init__(self) -> None:
        self._own: dict[Path, str | None] = {}
        self._seen: set[Path] = set()
        self._shared = _value_at_start()

    def before_import(self) -> None:
        """Whatever is set now belongs to the whole run."""
        self._shared = os.environ.get(BACKENDS_VARIABLE)

    def after_import(self, file: Path) -> None:
        """If importing the file changed the variable, keeps that for the file and undoes it."""
        self._seen.add(file)
        if os.environ.get(BACKENDS_VARIABLE) != self._shared:
            self._own[file] = os.environ.get(BACKENDS_VARIABLE)
            set_variable(self._shared)

    def loaded(self, file: Path) -> None:
        """For unittest, which has no hook around an import, and creates its tests just after."""
        if file not in self._seen:
            self._seen.add(file)
            with contextlib.suppress(OSError):
                if BACKENDS_VARIABLE.encode() in file.read_bytes():
                    self.after_import(file)
            self.before_import()

    def environment_for(self, file: Path | None) -> Mapping[str, str]:
        if file in self._own and os.environ.get(BACKENDS_VARIABLE) == self._shared:
            return {**os.environ, BACKENDS_VARIABLE: self._own[file] or ""}
        return os.environ
