"""What changed between two runs."""

from dataclasses import dataclass

from lockstep.record.results import Cell, Results, Status


@dataclass(frozen=True)
class Changes:
    newly_failing: list[Cell]
    """A test that is new and fails is among them."""
    newly_passing: list[Cell]
    no_longer_run: list[Cell]
    """The baseline's cells that had a verdict, and now have none. Losing one is not a fix."""


def changes(results: Results, baseline: Results) -> Changes:
    def status(run: Results, cell: Cell) -> Status | None:
        return run.cells[cell.key].status if cell.key in run.cells else None

    verdicts = Status.PASSED, Status.EXPECTED, Status.FAILED
    return Changes(
        [c for c in results.with_status(Status.FAILED) if status(baseline, c) is not Status.FAILED],
        [c for c in results.with_status(Status.PASSED) if status(baseline, c) in verdicts[1:]],
        [c for c in baseline.with_status(*verdicts) if status(results, c) not in verdicts],
    )
