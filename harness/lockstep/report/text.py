"""Results as plain text."""

import re
from collections import Counter
from collections.abc import Sequence

from lockstep import console
from lockstep.console import plural
from lockstep.errors import first_line
from lockstep.record.results import Results, Status

LISTED = 20
"""How many tests a list names before it only counts the rest."""

_WORDS = {Status.EXPECTED: "expected to fail"}


def gist(message: str) -> str:
    """The line of a message, or of a traceback, that says what happened."""
    found = re.findall(r"^(?:E {3})?(?:[\w.]+\.)?(\w*(?:Error|Exception)\b.*)", message, re.M)
    is_traceback = message.startswith("Traceback") or "\nE   " in message
    return first_line(found[-1] if found and is_traceback else message) if message.strip() else ""


def listed(lines: Sequence[str], most: int = LISTED) -> list[str]:
    return [*lines[:most], *([f"... and {len(lines) - most} more"] if lines[most:] else [])]


def tally(counts: Counter[Status]) -> str:
    order = Status.FAILED, Status.INCOMPLETE, Status.PASSED, Status.EXPECTED, Status.SKIPPED
    parts = [f"{counts[s]} {_WORDS.get(s, s)}" for s in order if counts[s]]
    return ", ".join(parts).replace(" failed", " FAILED")


def table(results: Results) -> list[str]:
    """A row for each file and a column for each backend, then the tests that need a look."""
    counts: dict[str, dict[str, Counter[Status]]] = {}
    for cell in results.with_status(*Status):
        counts.setdefault(cell.file, {}).setdefault(cell.backend, Counter())[cell.status] += 1
    backends = list(results.totals())
    rows = [
        [f, *(tally(row.get(b, Counter())) or "-" for b in backends)] for f, row in counts.items()
    ]
    lines = console.table([["", *backends], *rows]) if rows else []
    if never := results.never_run():
        lines += ["", f"Skipped in every job, so never run ({plural(len(never), 'test')}):"]
        named = [f"{cell.file} {cell.test}: {gist(cell.message)}" for cell in never]
        lines += [f"  {line}" for line in listed(named)]
    if failed := results.with_status(Status.FAILED):
        named = [f"{cell.file} {cell.test} on {cell.backend}: {cell.stage}" for cell in failed]
        lines += ["", "Failed:", *(f"  {line}" for line in listed(named))]
    return lines
