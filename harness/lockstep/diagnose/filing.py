"""Files a failure: writes its bundle, and says what to do next."""

from pathlib import Path
from typing import Any

from lockstep.compare.picture import picture
from lockstep.diagnose import blame
from lockstep.diagnose.locate import locate
from lockstep.errors import UsageError
from lockstep.execution import messages
from lockstep.execution.call import results_by_path
from lockstep.record import bundle as bundles
from lockstep.record import manifest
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
        facts = blame.summarise(location)
        manifest.write_location(folder, facts)
        lines += [*blame.lines(facts), ""]
        step = "reduce" if location.probe else step
    return [*lines, messages.next_command(step, folder)]


def failure_facts(folder: Path, bundle: bundles.Bundle) -> dict[str, dict[str, Any]]:
    """For each backend that failed, the fields of its cell in a results file."""
    call, facts = bundle.call, {}
    for name, stage in bundle.failed.items():
        own: dict[str, Any] = {"stage": str(stage)}
        if folder.exists():
            own.update(bundle=str(folder), location=manifest.read_location(folder, name))
        if path := bundle.wrong_outputs.get(name):
            sides = (results_by_path(call.graph, call.outcomes[n]) for n in (call.reference, name))
            finding = next(f for f in bundle.verdicts[name].findings if not f.agrees)
            expected, actual = (side[path] for side in sides)
            own["picture"] = picture(path, expected, actual, finding)
        facts[name] = own
    return facts
