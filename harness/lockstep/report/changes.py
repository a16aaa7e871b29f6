"""What changed between two runs."""

from dataclasses import dataclass
from typing import Any

from lockstep.record.results import Cell, Results, Status


@dataclass(frozen=True)
class Changes:
    baseline: str
    """The baseline's file and start time, for a reader."""
    newly_failing: list[Cell]
    """Cells that fail now, and that passed or failed as expected in the baseline."""
    failing_not_in_baseline: list[Cell]
    """Cells that fail now, and that have no verdict in the baseline to compare with."""
    newly_passing: list[Cell]
    no_longer_run: list[Cell]
    """The baseline's cells that had a verdict, and now have none. They do not count as fixed."""

    def to_json(self) -> dict[str, Any]:
        lists = {kind: own for kind, own in vars(self).items() if kind != "baseline"}
        return {**vars(self), **{kind: [cell.key for cell in own] for kind, own in lists.items()}}


def changes(results: Results, baseline: Results, name: str) -> Changes:
    passed, expected, failed = verdicts = Status.PASSED, Status.EXPECTED, Status.FAILED
    before = {cell.key: cell.status for cell in baseline.with_status(*verdicts)}
    now = {cell.key for cell in results.with_status(*verdicts)}
    started = baseline.started and f", started {baseline.started}"
    return Changes(
        name + started + ("" if baseline.complete else " (did not finish)"),
        [c for c in results.with_status(failed) if before.get(c.key) in (passed, expected)],
        [c for c in results.with_status(failed) if c.key not in before],
        [c for c in results.with_status(passed) if before.get(c.key) in (expected, failed)],
        [c for c in baseline.with_status(*verdicts) if c.key not in now],
    )
