"""Shrink a bundle's failure, and write a bug report under reduced/ in it."""

import argparse
import dataclasses
import json
import time
from pathlib import Path

from lockstep.cli import bundles
from lockstep.settings import Settings, options

OPTIONS = bundles.OPTIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    bundles.add_arguments(parser)
    parser.add_argument(
        "--time_budget",
        default="300",
        help="Seconds after which it stops shrinking shapes and values (default 300).",
    )
    parser.epilog = "It reduces the first backend that failed. --target_backends picks another."


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    budget = options.Option("", options.positive, "").read(
        arguments.time_budget, Path(), "--time_budget"
    )
    deadline = time.monotonic() + budget
    bundle = bundles.open_bundle(arguments.bundle)
    from lockstep.diagnose import blame, bug_report
    from lockstep.diagnose.locate import locate
    from lockstep.diagnose.probes import Probe
    from lockstep.diagnose.reduce import reduce

    specs = bundles.pairs(arguments, settings, bundle)[0]
    location = locate(bundle, specs, settings.backend_timeout, bundles.progress)
    folder, kept, ending = arguments.bundle / bug_report.FOLDER, [], "done"

    def keep(probe: Probe) -> None:
        bug_report.write(folder, location, probe)
        kept.append(probe)

    if location.trace and location.probe and location.prober:
        keep(location.probe)
        try:
            reduce(location.trace, location.probe, location.prober, deadline, keep)
            ending = "out of time" if time.monotonic() > deadline else ending
        except KeyboardInterrupt:
            ending = "interrupted"
    bundles.progress("")
    facts = blame.summarise(dataclasses.replace(location, probe=kept[-1] if kept else None))
    if arguments.json:
        result = {"format_version": 1, **facts, "folder": kept and str(folder), "ending": ending}
        print(json.dumps(result, indent=2))
    else:
        print(*blame.lines(facts), sep="\n")
        if kept:
            best = "" if ending == "done" else f" ({ending}, so this is the best so far)"
            print(f"\nWrote {folder}{best}: {', '.join(sorted(p.name for p in folder.iterdir()))}")
    return int(location.reproduced)
