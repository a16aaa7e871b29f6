"""Run a bundle's call again, on the same or other backends, or with another compiler."""

import argparse
import json

from lockstep.cli import bundles
from lockstep.settings import Settings

OPTIONS = bundles.OPTIONS
add_arguments = bundles.add_arguments


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    bundle = bundles.open_bundle(arguments.bundle)
    from lockstep.diagnose.replay import rerun, specs_for
    from lockstep.execution import messages

    names = (arguments.target_backends and settings.target_backends) or bundle.specs
    specs = specs_for(bundle, list(names), settings)
    again = rerun(bundle, specs, settings.backend_timeout)
    call = again.call
    stages = {name: again.stage(name) for name in call.outcomes}
    failures = {name: out.failure for name, out in call.outcomes.items() if out.failure}
    if failures:
        text = messages.failure_message(call, failures, again.verdicts, (), None)
    elif any(stages.values()):
        text = messages.mismatch_message(call, again.verdicts, ())
    else:
        text = messages.agreement_message(call, again.verdicts)
    if gone := [name for name in bundle.failed if name in stages and not stages[name]]:
        text += f"\n\nThe failure no longer reproduces on {', '.join(gone)}."
    result = {"format_version": 1, "call": call.title, "stages": stages, "message": text}
    print(json.dumps(result, indent=2) if arguments.json else text)
    if not call.targets and not failures:
        return 2
    return int(any(stages.values()))
