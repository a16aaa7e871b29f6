"""Holds one test to its `expect_failure` markers."""

from collections.abc import Iterable, Mapping

from lockstep.errors import VerdictError
from lockstep.outcome import Stage
from lockstep.testing.declarations import Marker
from lockstep.testing.selection import Selection
from lockstep.testing.summary import Record


class ExpectedStop(BaseException):
    """Ends a test whose next step needs a result that is missing, as expected.

    It is no `Exception`, so that the test's own handlers let it through.
    """


class Expectations:
    def __init__(self, selection: Selection) -> None:
        self._reference = selection.reference
        self._markers: dict[tuple[str, Stage], Marker] = {
            (name, marker.stage): marker
            for marker in selection.markers
            for name in marker.backends
            if marker.stage and name in selection.specs
        }
        self._met: set[tuple[str, Stage]] = set()
        self._ran: set[str] = set()

    @property
    def compile_failures(self) -> list[str]:
        return [name for name, stage in self._markers if stage is Stage.COMPILE]

    @property
    def any_met(self) -> bool:
        return bool(self._met)

    def sort(self, ran: Iterable[str], failed: Mapping[str, Stage]) -> list[str]:
        """Takes note of a call, and returns the backends that failed as expected."""
        self._ran.update(ran)
        met = [pair for pair in failed.items() if pair in self._markers]
        self._met.update(met)
        return [name for name, _ in met]

    def remarks(self, failed: Mapping[str, Stage]) -> str:
        """Lines for a message, on backends that were expected to fail in another way."""
        return "".join(
            f"\n  {name} is expected to fail at the {stage} stage, not at {failed[name]}."
            for name, stage in self._markers
            if name in failed
        )

    def check_all_failed(self, record: Record) -> None:
        stale = {
            name: f"  {name} did not fail at the {stage} stage ({marker.reason})"
            for (name, stage), marker in self._markers.items()
            if (name, stage) not in self._met
            and (name in self._ran or not marker.on_class)
            and (name, stage) != (self._reference, Stage.MISMATCH)
        }
        if stale:
            record.failures.update({name: {"stage": "unexpected pass"} for name in stale})
            advice = "If the bug is fixed, take the backend out of expect_failure."
            raise VerdictError("\n".join(["Unexpected pass:", *stale.values(), advice]))
