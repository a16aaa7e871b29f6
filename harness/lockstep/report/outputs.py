"""The files that `--results` and `--junit_xml` ask for, kept up to date during a run."""

import contextlib
import itertools
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from lockstep.errors import UsageError
from lockstep.record.folders import replace_bytes, replace_text, write_or_warn
from lockstep.record.results import RED, Cell, Results, Status
from lockstep.report.tables import change, reason_of

FILES = {
    "results": "Write every verdict to this JSON file, for `lockstep report`.",
    "junit_xml": "Write them as JUnit XML.",
}

EARLIER_SUFFIX = ".before-unfinished-run"


class Outputs:
    def __init__(self, command: str, paths: Mapping[str, Any]) -> None:
        """Writes both at once, so that a bad path is found now and no older run's file can pass
        for this one's. A copy of each older file stays beside it until a run is complete."""
        self._paths = {name: Path(paths[name]).absolute() for name in FILES if paths.get(name)}
        self.results = Results(command)
        self._copies = {name: _keep_copy(path) for name, path in self._paths.items()}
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
        copy = None if complete else self._copies.get("results")
        self.results.earlier_results = copy.name if copy else ""
        if path := self._paths.get("results"):
            done.append(write(path, self.results.to_text()))
        if (complete or with_junit) and (path := self._paths.get("junit_xml")):
            done.append(write(path, to_junit_xml(self.results)))
        self.written = False not in done
        for copy in filter(None, self._copies.values() if complete and self.written else ()):
            with contextlib.suppress(OSError):
                copy.unlink()

    def save_if_cheap(self) -> None:
        """For a runner that reports every test: writing takes at most a fiftieth of the time."""
        if (started := time.monotonic()) >= self._next:
            self.save()
            self._next = started + 50 * (time.monotonic() - started)


def _keep_copy(path: Path) -> Path | None:
    """A copy that is there already is from before a run that did not finish, so it stays."""
    copy = path.with_name(path.name[:200] + EARLIER_SUFFIX)
    is_stream = path.is_symlink() and path.parts[1] in ("dev", "proc")  # Such as /dev/stdout.
    if not os.path.exists(copy) and os.path.isfile(path) and not is_stream:
        try:
            replace_bytes(copy, path.read_bytes())
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}. Give another path.") from None
    return copy if os.path.exists(copy) else None


_JUNIT_TAGS = {Status.PASSED: "", Status.FAILED: "failure", Status.UNDECIDED: "error"}
"""Any other status is `skipped`."""

# XML 1.0 cannot hold these, even escaped.
_ILLEGAL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def to_junit_xml(results: Results) -> str:
    cells = results.with_status(*Status)
    if not results.complete:
        why = "The run did not finish."
        cells.append(Cell(results.command, "(run)", "lockstep", Status.FAILED, "error", why))
    for row in results.gate.get("benchmarks", ()):
        statuses = {"ok": Status.PASSED, "not timed": Status.SKIPPED, "slower": Status.FAILED}
        status = statuses.get(row["verdict"], Status.UNDECIDED)
        said = f"{row['verdict']}: {change(row['ratio'])}" if "ratio" in row else row["note"]
        cells.append(Cell("speed", row["op"], "candidate", status, row["verdict"], said))
    if results.gate.get("exit_status") and all(c.status not in RED for c in cells):
        cells.append(
            Cell("gate", "(run)", "candidate", Status.FAILED, "error", results.gate["headline"])
        )
    root = ElementTree.Element("testsuites", _counts("lockstep", cells))
    del root.attrib["skipped"]  # The schema of Jenkins's xUnit plugin refuses it here.
    for file, group in itertools.groupby(cells, lambda cell: cell.file):
        own = list(group)
        suite = ElementTree.SubElement(root, "testsuite", _counts(file, own))
        for cell in own:
            name, seconds = f"{cell.test}[{cell.backend}]", f"{cell.seconds:.3f}"
            case = ElementTree.SubElement(
                suite, "testcase", classname=file, name=name, time=seconds
            )
            if tag := _JUNIT_TAGS.get(cell.status, "skipped"):
                expected = cell.status is Status.EXPECTED
                kind = str(cell.status if expected else cell.stage or cell.status)
                detail = ElementTree.SubElement(case, tag, type=kind, message=reason_of(cell))
                detail.text = cell.message
                if expected and cell.error:
                    detail.text += f"\n{cell.stage}: {cell.error}"
    ElementTree.indent(root)
    text = ElementTree.tostring(root, "unicode")
    text = _ILLEGAL.sub(lambda found: ascii(found[0])[1:-1], text)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'


def _counts(name: str, cells: list[Cell]) -> dict[str, str]:
    tags = Counter(_JUNIT_TAGS.get(cell.status, "skipped") for cell in cells)
    return {
        "name": name,
        "tests": str(len(cells)),
        "failures": str(tags["failure"]),
        "errors": str(tags["error"]),
        "skipped": str(tags["skipped"]),
        "time": f"{sum(cell.seconds for cell in cells):.3f}",
    }
