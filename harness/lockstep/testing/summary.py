"""The lines that end every run. Records are plain data, so they cross to pytest-xdist's parent."""

import atexit
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

WARNINGS_SHOWN = 10


@dataclass
class Record:
    """What one test did."""

    test: str
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def count(self, backend: str, what: str, change: int = 1) -> None:
        counts = self.counts.setdefault(backend, {})
        counts[what] = counts.get(what, 0) + change


_records: list[Record] = []


def add(record: Record) -> None:
    _records.append(record)


def drain() -> list[dict[str, Any]]:
    """Takes the records so far. What nobody takes is summarised when the process exits."""
    taken = [asdict(record) for record in _records]
    _records.clear()
    return taken


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _backend_line(counts: Counter[str]) -> str:
    compared = counts["agreed"] + counts["mismatched"]
    if "reference" in counts and not compared:
        parts = [f"{_plural(counts['reference'], 'call')} compared, as the reference"]
        parts += [f"{counts['failed']} failed"] if counts["failed"] else []
    else:
        failed = counts["mismatched"] + counts["failed"]
        parts = [
            f"{_plural(compared, 'call')} compared, {counts['agreed']} agreed, {failed} failed"
        ]
    extras = (
        ("expected", _plural(counts["expected"], "expected failure")),
        ("skipped", f"{_plural(counts['skipped'], 'test')} skipped"),
        ("alone", f"{_plural(counts['alone'], 'call')} run alone"),
        ("ignored", f"{counts['ignored']} ignored"),
    )
    line = ", ".join(parts + [text for key, text in extras if counts[key]])
    if counts["compiled"] or counts["cached"]:
        line += f" ({counts['compiled']} compiled, {counts['cached']} from the cache)"
    return line


def lines(records: Iterable[Mapping[str, Any]]) -> list[str]:
    totals: dict[str, Counter[str]] = {}
    notes: dict[str, None] = {}
    warnings: dict[str, list[str]] = {}
    for record in records:
        for backend, counts in record["counts"].items():
            totals.setdefault(backend, Counter()).update(counts)
        notes.update(dict.fromkeys(record["notes"]))
        for warning in record["warnings"]:
            warnings.setdefault(warning, []).append(record["test"])
    width = max(map(len, totals), default=0)
    text = [f"  {name:<{width}}   {_backend_line(counts)}" for name, counts in totals.items()]
    if not any(counts["agreed"] or counts["mismatched"] for counts in totals.values()):
        text.append("  Nothing was compared in this run.")
    text += [f"  {note}" for note in notes]
    for warning, tests in list(warnings.items())[:WARNINGS_SHOWN]:
        more = f" and {len(tests) - 1} more" if len(tests) > 1 else ""
        text.append(f"  Warning: {warning} ({tests[0]}{more})")
    if len(warnings) > WARNINGS_SHOWN:
        text.append(f"  ... and {len(warnings) - WARNINGS_SHOWN} more warnings.")
    if warnings:
        text.append("  --strict turns warnings into failures.")
    return text


@atexit.register
def _print_rest() -> None:
    if _records:
        print("\nLockstep summary", *lines(drain()), sep="\n", file=sys.stderr)
