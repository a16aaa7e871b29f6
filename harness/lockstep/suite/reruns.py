"""What to run again: the red jobs (`--last_failed`), or the files just saved (`--watch`)."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from lockstep.errors import UsageError
from lockstep.record.folders import write_or_warn
from lockstep.record.results import RED, Status, read_versioned
from lockstep.settings.config_file import FILE_NAME
from lockstep.suite.jobs import Job, JobResult
from lockstep.suite.matrix import absolute
from lockstep.suite.survey import is_test_file, source_files

FORMAT_VERSION = 1


class _Red(NamedTuple):
    entry: str
    backend: str
    test: str
    shard: int
    shard_count: int
    full_tests: bool

    def is_in(self, job: Job) -> bool:
        """With another shard count, it may be in any shard."""
        in_shard = self.shard == job.shard or self.shard_count != job.shard_count
        return self.entry == str(absolute(job.name)) and self.backend in job.backends and in_shard


class LastFailed:
    """A job stays red until each of its failed or undecided tests has passed, or is gone."""

    def __init__(self, artifacts_dir: Path) -> None:
        self._path = artifacts_dir / "last_failed.json"
        self._red: set[_Red] = set()
        with contextlib.suppress(UsageError, KeyError, TypeError):
            tests = read_versioned(self._path, "list of failures", FORMAT_VERSION)["tests"]
            self._red = {_Red(**test) for test in tests}

    @property
    def needs_full_tests(self) -> bool:
        return any(red.full_tests for red in self._red)

    def narrow(self, jobs: Sequence[Job]) -> list[Job]:
        narrowed = []
        for job in jobs:
            if red := {red.backend for red in self._red if red.is_in(job)}:
                narrowed.append(job.on([name for name in job.backends if name in red]))
        return narrowed

    def add(self, result: JobResult) -> None:
        job, full = result.job, result.job.policy.takes_slow_tests
        unfinished = {cell.test for cell in result.cells if cell.status is Status.INCOMPLETE}

        def stays(red: _Red) -> bool:
            if red.test in result.left_out or red.test in unfinished or not red.is_in(job):
                return True
            # Without --full_tests, the op corpus does not even make its other tests.
            made = full or not red.full_tests or any(c.test == red.test for c in result.cells)
            return not (made and job.policy.matches(red.test))

        entry, shards = str(absolute(job.name)), (job.shard, job.shard_count)
        now = set(filter(stays, self._red))
        for cell in result.cells:
            if cell.status in RED:
                backend = cell.backend if cell.backend in job.backends else job.backends[0]
                now.add(_Red(entry, backend, cell.test, *shards, full))
        if now != self._red:
            self._red, tests = now, [red._asdict() for red in sorted(now)]
            write_or_warn(
                self._path, json.dumps({"format_version": FORMAT_VERSION, "tests": tests})
            )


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
