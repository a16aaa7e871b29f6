"""What each test did. Records are plain data, so they cross to the process that reports."""

import atexit
import sys
from dataclasses import asdict, dataclass, field
from typing import Any

from lockstep.report.summary import lines


@dataclass
class Record:
    """What one test did."""

    test: str
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    reference: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    failures: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each backend that failed the test, the fields of its cell."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why a backend was skipped."""
    expectations: dict[str, str] = field(default_factory=dict)
    """Why a backend is expected to fail."""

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


@atexit.register
def _print_rest() -> None:
    if _records:
        print("\nLockstep summary", *lines(drain()), sep="\n", file=sys.stderr)
