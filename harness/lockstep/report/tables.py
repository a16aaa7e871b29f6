"""The tables of `lockstep test`, `bench` and `gate`, as text."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from lockstep import console
from lockstep.console import plural
from lockstep.errors import first_line
from lockstep.record.results import RED, Cell, Results, Status

LISTED = 20
"""How many tests a list names before it only counts the rest."""

_WORDS = {
    Status.EXPECTED: "expected to fail",
    Status.FAILED: "FAILED",
    Status.UNDECIDED: "UNDECIDED",
}


def gist(message: str) -> str:
    """The line of a message, or of a traceback, that says what happened."""
    found = re.findall(r"^(?:E {3})?(?:[\w.]+\.)?(\w*(?:Error|Exception)\b.*)", message, re.M)
    is_traceback = message.startswith("Traceback") or "\nE   " in message
    return first_line(found[-1] if found and is_traceback else message) if message.strip() else ""


def reason_of(cell: Cell) -> str:
    """One line on a cell. An undecided one says why, and what would settle it."""
    return (cell.status is Status.UNDECIDED and cell.error) or gist(cell.message)


def listed(lines: Sequence[str], most: int = LISTED) -> list[str]:
    return [*lines[:most], *([f"... and {len(lines) - most} more"] if lines[most:] else [])]


def tally(counts: Counter[Status]) -> str:
    order = *RED, Status.INCOMPLETE, Status.PASSED, Status.EXPECTED, Status.SKIPPED
    parts = [f"{counts[s]} {_WORDS.get(s, s)}" for s in order if counts[s]]
    return ", ".join(parts)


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
    if undecided := results.with_status(Status.UNDECIDED):
        named = [f"{c.file} {c.test} on {c.backend}: {reason_of(c)}" for c in undecided]
        lines += ["", "Undecided:", *(f"  {line}" for line in listed(named))]
    return lines


Row = Mapping[str, Any]


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= 0.9995 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def change(ratio: float) -> str:
    """A ratio of two times: a percentage, or a factor once the time has doubled or halved."""
    if 0.5 < ratio < 2:
        return f"{ratio - 1:+.1%}"
    return (f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}") + "\N{MULTIPLICATION SIGN}"


def bench_table(rows: Sequence[Row]) -> list[list[str]]:
    table = [["benchmark", "backend", "median", "95% interval", "transfers", "compile"]]
    for row in rows:
        if row["status"] != "ok":
            words = {"skipped": "skipped", "undecided": "UNDECIDED"}
            word = words.get(row["status"], f"FAILS: {row['status']}")
            table.append([row["name"], row["backend"], word, "", "", ""])
            continue
        compiling = duration(row["compile_seconds"]) if row["compile_seconds"] else "-"
        table.append(
            [
                row["name"],
                row["backend"],
                duration(row["median_seconds"]),
                " to ".join(map(duration, row["interval_seconds"])),
                duration(row["transfer_seconds"]),
                "cached" if row["compile_cached"] else compiling,
            ]
        )
    return table


def gate_table(rows: Sequence[Row]) -> list[list[str]]:
    table = [["op", "results", "baseline", "candidate", "change", "99% interval", "tries", "speed"]]
    for row in rows:
        speed = f"{row['verdict']}. {row['note']}" if row["note"] else row["verdict"]
        times = ["-"] * 5
        if "ratio" in row:
            times = [
                duration(row["baseline_seconds"]),
                duration(row["candidate_seconds"]),
                change(row["ratio"]),
                " to ".join(map(change, row["interval"])),
                str(len(row["attempts"])),
            ]
        table.append([row["op"], row["results"], *times, speed.replace("slower", "SLOWER")])
    return table
