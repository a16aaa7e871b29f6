"""Name the TensorFlow op, and the source line, at fault in a bundle."""

import argparse
import json
import shlex

from lockstep.cli import bundles
from lockstep.record import manifest
from lockstep.settings import Settings

OPTIONS = bundles.OPTIONS
add_arguments = bundles.add_arguments


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    bundle = bundles.open_bundle(arguments.bundle)
    from lockstep.diagnose import blame
    from lockstep.diagnose.locate import locate

    answers = []
    for specs in bundles.pairs(arguments, settings, bundle):
        answers.append(
            blame.summarise(locate(bundle, specs, settings.backend_timeout, bundles.progress))
        )
        manifest.write_location(arguments.bundle, answers[-1])
        bundles.progress("")
        if not arguments.json:
            print(*blame.lines(answers[-1]), "", sep="\n", flush=True)
    if arguments.json:
        print(json.dumps({"format_version": 1, "locations": answers}, indent=2))
    elif any(answer["ops"] for answer in answers):
        print(f"Write a bug report:  lockstep reduce {shlex.quote(str(arguments.bundle))}")
    return int(any(answer["reproduced"] for answer in answers))
