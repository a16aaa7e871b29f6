"""A failure counts, and leaves a bundle, only if the test does not catch it.

So an error carries that work with it, and the test case has it done when the error escapes.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from lockstep.diagnose.filing import failure_facts, file_bundle
from lockstep.errors import LockstepError
from lockstep.outcome import Stage
from lockstep.record import bundle as bundles
from lockstep.testing.selection import Selection
from lockstep.testing.summary import Record

Error = TypeVar("Error", bound=BaseException)

_SETTLE = "_lockstep_settle"


def attach(
    error: Error,
    count: Callable[[], None],
    folder: Path,
    bundle: bundles.Bundle,
    selection: Selection,
    record: Record,
) -> Error:
    def settle(with_bundle: bool) -> None:
        count()
        if with_bundle:
            _record(error, folder, bundle, selection)
        if bundle.failed.keys() - record.failures.keys():
            record.failures = {**failure_facts(folder, bundle), **record.failures}

    vars(error)[_SETTLE] = settle
    return error


def charge(error: BaseException | None, with_bundle: bool = True) -> None:
    """Charges for an error that ended a test, and for those that the test raised it from."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if settle := vars(error).pop(_SETTLE, None):
            settle(with_bundle)
        error = error.__cause__ or error.__context__


def _record(
    error: BaseException, folder: Path, bundle: bundles.Bundle, selection: Selection
) -> None:
    """Writes the bundle, and ends the error's message with what to do next."""
    if all(stage is Stage.UNAVAILABLE for stage in bundle.failed.values()):
        return
    ending = file_bundle(folder, bundle, selection.settings)
    if isinstance(error, LockstepError):
        error.args = ("\n".join([str(error), "", *ending]),)
    else:
        error.add_note("\n".join(ending))
