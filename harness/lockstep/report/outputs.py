"""The files that `--results` and `--junit_xml` ask for, kept up to date during a run."""

import itertools
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from lockstep.record.folders import replace_text, write_or_warn
from lockstep.record.results import Cell, Results, Status
from lockstep.report.tables import change, gist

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
            done.append(write(path, to_junit_xml(self.results)))
        self.written = False not in done

    def save_if_cheap(self) -> None:
        """For a runner that reports every test: writing takes at most a fiftieth of the time."""
        if (started := time.monotonic()) >= self._next:
            self.save()
            self._next = started + 50 * (time.monotonic() - started)


# XML 1.0 cannot hold these, even escaped.
_ILLEGAL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def to_junit_xml(results: Results) -> str:
    cells = results.with_status(*Status)
    if not results.complete:
        why = "The run did not finish."
        cells.append(Cell(results.command, "(run)", "lockstep", Status.FAILED, "error", why))
    for row in results.gate.get("benchmarks", ()):
        status = {"ok": Status.PASSED, "not timed": Status.SKIPPED}.get(
            row["verdict"], Status.FAILED
        )
        said = f"{row['verdict']}: {change(row['ratio'])}" if "ratio" in row else row["note"]
        cells.append(Cell("speed", row["op"], "candidate", status, row["verdict"], said))
    if results.gate.get("exit_status") and all(c.status is not Status.FAILED for c in cells):
        cells.append(
            Cell("gate", "(run)", "candidate", Status.FAILED, "error", results.gate["headline"])
        )
    root = ElementTree.Element("testsuites", _counts("lockstep", cells))
    for file, group in itertools.groupby(cells, lambda cell: cell.file):
        own = list(group)
        suite = ElementTree.SubElement(root, "testsuite", _counts(file, own))
        for cell in own:
            name, seconds = f"{cell.test}[{cell.backend}]", f"{cell.seconds:.3f}"
            case = ElementTree.SubElement(
                suite, "testcase", classname=file, name=name, time=seconds
            )
            if cell.status is not Status.PASSED:
                tag = "failure" if cell.status is Status.FAILED else "skipped"
                expected = cell.status is Status.EXPECTED
                kind = str(cell.status if expected else cell.stage or cell.status)
                detail = ElementTree.SubElement(case, tag, type=kind, message=gist(cell.message))
                detail.text = cell.message
                if expected and cell.error:
                    detail.text += f"\n{cell.stage}: {cell.error}"
    ElementTree.indent(root)
    text = ElementTree.tostring(root, "unicode")
    text = _ILLEGAL.sub(lambda found: ascii(found[0])[1:-1], text)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{text}\n'


def _counts(name: str, cells: list[Cell]) -> dict[str, str]:
    failures, passes = (sum(c.status is s for c in cells) for s in (Status.FAILED, Status.PASSED))
    return {
        "name": name,
        "tests": str(len(cells)),
        "failures": str(failures),
        "errors": "0",
        "skipped": str(len(cells) - failures - passes),
        "time": f"{sum(cell.seconds for cell in cells):.3f}",
    }
