"""A failure counts, and leaves a bundle, only if the test does not catch it.

So an error carries that work with it, and the test case has it done when the error escapes.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from lockstep.diagnose.filing import file_bundle
from lockstep.errors import LockstepError
from lockstep.outcome import Stage
from lockstep.record import bundle as bundles
from lockstep.testing.selection import Selection

Error = TypeVar("Error", bound=BaseException)

_COUNT, _RECORD = "_lockstep_count", "_lockstep_record"


def attach(
    error: Error,
    count: Callable[[], None],
    folder: Path,
    bundle: bundles.Bundle,
    selection: Selection,
) -> Error:
    vars(error).update({_COUNT: count, _RECORD: lambda: _record(error, folder, bundle, selection)})
    return error


def charge(error: BaseException | None, with_bundle: bool = True) -> None:
    """Charges for an error that ended a test, and for those that the test raised it from."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if count := vars(error).pop(_COUNT, None):
            count()
            record = vars(error).pop(_RECORD)
            if with_bundle:
                record()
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
