"""What changed between two runs."""

from dataclasses import dataclass
from typing import Any

from lockstep.record.results import RED, Cell, Results, Status


@dataclass(frozen=True)
class Changes:
    baseline: str
    """The baseline's file and start time, for a reader."""
    newly_failing: list[Cell]
    """Cells that fail now, and that ran without failing in the baseline."""
    failing_not_in_baseline: list[Cell]
    """Cells that fail now, and that have no verdict in the baseline to compare with."""
    newly_undecided: list[Cell]
    newly_passing: list[Cell]
    no_longer_run: list[Cell]
    """The baseline's cells that had a verdict, and now have none. They do not count as fixed."""

    def to_json(self) -> dict[str, Any]:
        lists = {kind: own for kind, own in vars(self).items() if kind != "baseline"}
        return {**vars(self), **{kind: [cell.key for cell in own] for kind, own in lists.items()}}


def changes(results: Results, baseline: Results, name: str) -> Changes:
    passed, (failed, undecided) = Status.PASSED, RED
    verdicts = passed, Status.EXPECTED, failed, undecided
    before = {cell.key: cell.status for cell in baseline.with_status(*verdicts)}
    now = {cell.key for cell in results.with_status(*verdicts)}
    started = baseline.started and f", started {baseline.started}"
    return Changes(
        name + started + ("" if baseline.complete else " (did not finish)"),
        [c for c in results.with_status(failed) if before.get(c.key) not in (failed, None)],
        [c for c in results.with_status(failed) if c.key not in before],
        [c for c in results.with_status(undecided) if before.get(c.key) is not undecided],
        [c for c in results.with_status(passed) if before.get(c.key) not in (passed, None)],
        [c for c in baseline.with_status(*verdicts) if c.key not in now],
    )
