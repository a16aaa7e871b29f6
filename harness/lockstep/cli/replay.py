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

    names = (arguments.target_backends and settings.target_backends) or bundle.specs
    specs = specs_for(bundle, list(names), settings)
    again = rerun(bundle, specs, settings.backend_timeout)
    call = again.call
    stages = {name: again.stage(name) for name in call.outcomes}
    text = again.message()
    if gone := [name for name in bundle.failed if name in stages and not stages[name]]:
        text += f"\n\nThe failure no longer reproduces on {', '.join(gone)}."
    result = {"format_version": 1, "call": call.title, "stages": stages, "message": text}
    print(json.dumps(result, indent=2) if arguments.json else text)
    if not call.targets and not again.failed:
        return 2
    return int(any(stages.values()))
