"""Waits for test files, or the modules that they import, to be saved."""

import contextlib
import os
import time
from collections.abc import Iterable
from pathlib import Path

from lockstep.settings.config_file import FILE_NAME
from lockstep.suite.survey import is_test_file, source_files

_POLL_SECONDS = 0.05

Stamp = tuple[int, int, int] | None


def _stamp(path: Path) -> Stamp:
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_ctime_ns, status.st_size
    return None


class Watcher:
    """A file that is saved during a run counts as changed after it."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = [Path(os.path.abspath(path)) for path in paths]
        self._looked = time.time_ns()
        self._stamps = {path: _stamp(path) for path in self._listed()}

    def _listed(self) -> set[Path]:
        files = {file for path in self._paths for file in source_files(path) if is_test_file(file)}
        files |= {path for path in self._paths if not path.is_dir()}
        return files | {folder / FILE_NAME for file in files for folder in file.parents}

    def add(self, files: Iterable[str]) -> None:
        for path in map(Path, files):
            if path not in self._stamps:
                stamp = _stamp(path)
                self._stamps[path] = None if stamp and stamp[1] > self._looked else stamp

    def wait(self) -> set[Path]:
        """The files that changed, once they have stopped changing."""
        changed: set[Path] = set()
        while True:
            started, self._looked = time.monotonic(), time.time_ns()
            stamps = {path: _stamp(path) for path in self._listed() | self._stamps.keys()}
            new = {path for path, stamp in stamps.items() if stamp != self._stamps.get(path)}
            self._stamps = stamps
            if changed and not new:
                return changed
            changed |= new
            # In a large tree, looking takes at most a tenth of the time.
            time.sleep(max(_POLL_SECONDS, 10 * (time.monotonic() - started)))
