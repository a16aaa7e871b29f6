"""JUnit XML: one suite for each file, and one case for each cell."""

import itertools
import re
from xml.etree import ElementTree

from lockstep.record.results import Cell, Results, Status
from lockstep.report.text import gist
from lockstep.report.timings import change

# XML 1.0 cannot hold these, even escaped.
_ILLEGAL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def to_xml(results: Results) -> str:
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
