"""Files a failure: writes its bundle, and says what to do next."""

from pathlib import Path

from lockstep.diagnose import blame
from lockstep.diagnose.locate import locate
from lockstep.errors import UsageError
from lockstep.execution import messages
from lockstep.record import bundle as bundles
from lockstep.settings import Settings


def file_bundle(folder: Path, bundle: bundles.Bundle, settings: Settings) -> list[str]:
    """Returns the last lines of the failure's message, with `locate`'s answer if it is wanted."""
    timeout, reference = settings.backend_timeout, bundle.call.reference
    try:
        bundles.write(folder, bundle, timeout)
    except UsageError as problem:
        return [f"  No bundle was written. {problem}"]
    if reference in bundle.failed:
        return [messages.next_command("replay", folder)]
    lines, step = [], "replay" if settings.locate else "locate"
    for name in bundle.failed if settings.locate else ():
        specs = [bundle.specs[reference], bundle.specs[name]]
        location = locate(bundle, specs, timeout, lambda _: None)
        lines += [*blame.lines(blame.summarise(location)), ""]
        step = "reduce" if location.probe else step
    return [*lines, messages.next_command(step, folder)]
