"""A summary for a CI page."""

import re
from collections import Counter
from collections.abc import Sequence

from lockstep.record.results import RED, Cell, Results, Status
from lockstep.report.changes import Changes
from lockstep.report.tables import gate_table, reason_of, tally

LISTED = 50


def escape(text: str) -> str:
    """Users' text stays text, on one line: no markup, link, mention or table cell comes of it."""
    text = " ".join(text.split())
    special = r"[&<>\\`*\[\]|~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(special, lambda found: f"&#{ord(found[0])};", text)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(escape(str(item)) for item in row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _section(title: str, cells: Sequence[Cell]) -> list[str]:
    rows = [(*cell.key, cell.stage or cell.status, reason_of(cell)) for cell in cells]
    parts = [
        f"### {title} ({len(cells)})",
        table(("File", "Test", "Backend", "Result", "Message"), rows[:LISTED]),
        f"... and {len(rows) - LISTED} more." if rows[LISTED:] else "",
    ]
    return parts if cells else []


def summary(results: Results, changes: Changes | None) -> str:
    totals = results.totals()
    order = list(reversed(Status))
    headline = (results.gate or results.campaign).get("headline") or tally(
        sum(totals.values(), Counter())
    )
    unfinished = "" if results.complete else " (did not finish)"
    parts = [
        f"## Lockstep{unfinished}: {escape(headline) or 'no test ran'}",
        "" if results.complete else "**The run did not finish.** These are the jobs that did.",
        table(["Backend", *order], [[n, *(own[s] for s in order)] for n, own in totals.items()]),
    ]
    if gate := results.gate:
        header, *rows = gate_table(gate["benchmarks"])
        parts.append(table(header, rows))
    failed, undecided = map(results.with_status, RED)
    if changes:
        changed = changes.newly_failing + changes.failing_not_in_baseline + changes.newly_undecided
        new = {cell.key for cell in changed}
        parts.append(f"Baseline: {escape(changes.baseline)}")
        parts += _section("Newly failing", changes.newly_failing) or ["Nothing newly fails."]
        parts += _section("Failing, and not run in the baseline", changes.failing_not_in_baseline)
        parts += _section("Newly undecided", changes.newly_undecided)
        parts += _section("Newly passing", changes.newly_passing)
        parts += _section("No longer run", changes.no_longer_run)
        parts += _section("Still failing", [cell for cell in failed if cell.key not in new])
        parts += _section("Still undecided", [cell for cell in undecided if cell.key not in new])
    else:
        parts += _section("Failing", failed) + _section("Undecided", undecided)
    parts += _section("Skipped in every job", results.never_run())
    return "\n\n".join(filter(None, parts)) + "\n"
