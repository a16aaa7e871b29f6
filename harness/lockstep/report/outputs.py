"""The files that `--results` and `--junit_xml` ask for, kept up to date during a run."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lockstep.record.folders import replace_text, write_or_warn
from lockstep.record.results import Results
from lockstep.report import junit

FILES = {
    "results": "Write every verdict to this JSON file, for `lockstep report`.",
    "junit_xml": "Write them as JUnit XML.",
}


class Outputs:
    def __init__(self, command: str, paths: Mapping[str, Any]) -> None:
        """Writes both at once, so that a bad path is found now and no older run's file stays."""
        self._paths = {name: Path(paths[name]).absolute() for name in FILES if paths.get(name)}
        self.results = Results(command)
        self._next = 0.0
        self.written = True
        """False if the last try to write a file failed."""
        self.save(with_junit=True, write=replace_text)

    def save(
        self,
        complete: bool = False,
        with_junit: bool = False,
        write: Callable[[Path, str], bool | None] = write_or_warn,
    ) -> None:
        self.results.complete, done = complete, []
        if path := self._paths.get("results"):
            done.append(write(path, self.results.to_text()))
        if (complete or with_junit) and (path := self._paths.get("junit_xml")):
            done.append(write(path, junit.to_xml(self.results)))
        self.written = False not in done

    def save_if_cheap(self) -> None:
        """For a runner that reports every test: writing takes at most a fiftieth of the time."""
        if (started := time.monotonic()) >= self._next:
            self.save()
            self._next = started + 50 * (time.monotonic() - started)
