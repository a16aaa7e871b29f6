"""The commands that take a bundle: `replay`, `locate` and `reduce`."""

from __future__ import annotations

import argparse
import dataclasses
import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep.cli.arguments import load_engine, print_json
from lockstep.console import progress
from lockstep.errors import UsageError
from lockstep.record import manifest
from lockstep.settings import Settings, options

if TYPE_CHECKING:
    from lockstep.engine.comparison import Comparison


def add_bundle(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, help="A folder under failures/.")


def add_reduce_arguments(parser: argparse.ArgumentParser) -> None:
    add_bundle(parser)
    parser.add_argument(
        "--time_budget",
        default="300",
        help="Seconds after which it stops shrinking shapes and values (default 300).",
    )
    parser.epilog = "It reduces the first backend that failed. --target_backends picks another."


def open_bundle(
    arguments: argparse.Namespace, settings: Settings, every_backend: bool
) -> tuple[Comparison, list[str]]:
    """The bundle's comparison on a new session, and the backends that had failed.

    The session has the backends of the flag, or else those that failed, or else all.
    """
    data = manifest.read(arguments.bundle)
    load_engine(arguments, {})
    from lockstep.diagnose.replay import session_for
    from lockstep.engine.comparison import Comparison
    from lockstep.record import bundle as bundles

    bundle = bundles.read(arguments.bundle, data)
    named = arguments.target_backends and settings.target_backends
    session = session_for(
        bundle, [*(named or (not every_backend and bundle.failed) or bundle.outcomes)], settings
    )
    recorded = Comparison(
        session, bundle.call, dict(bundle.outcomes), bundle.rules, quality=bundle.quality
    )
    return recorded, list(bundle.failed)


def _suspects(recorded: Comparison, failed: list[str]) -> list[str]:
    reference, *others = recorded.session.backends
    if not others and reference not in failed:
        raise UsageError(f"{reference} is the reference. Name another backend to look at.")
    return others or [reference]


def replay(arguments: argparse.Namespace, settings: Settings) -> int:
    """Run a bundle's call again, on the same or other backends, or with another compiler."""
    recorded, failed = open_bundle(arguments, settings, every_backend=True)
    progress(f"running {recorded.call.title}")
    again = recorded.session.run(recorded.call)
    stages, text = {name: again.stage(name) for name in again.outcomes}, again.message()
    if gone := [name for name in failed if name in stages and not stages[name]]:
        text += f"\n\nThe failure no longer reproduces on {', '.join(gone)}."
    progress.clear()
    if arguments.json:
        print_json(call=again.call.title, stages=stages, message=text)
    else:
        print(text)
    return 1 if again.failed else 0 if again.targets else 2


def locate(arguments: argparse.Namespace, settings: Settings) -> int:
    """Name the TensorFlow op, and the source line, at fault in a bundle."""
    recorded, failed = open_bundle(arguments, settings, every_backend=False)
    from lockstep.diagnose.explanation import explain_failures

    answers = []
    for backend in _suspects(recorded, failed):
        found = explain_failures(recorded, [backend], progress)
        answers.append(found.by_backend[backend])
        manifest.write_location(arguments.bundle, answers[-1])
        progress.clear()
        if not arguments.json:
            print(f"{found}\n", flush=True)
    if arguments.json:
        print_json(locations=answers)
    elif not all(answer["why_not"] or "layers" in answer for answer in answers):
        print(f"Write a bug report:  lockstep reduce {shlex.quote(str(arguments.bundle))}")
    return _status(answers)


def _status(answers: list[dict[str, Any]]) -> int:
    """A backend that cannot run here says nothing about whether its failure is gone."""
    reproduced, unavailable = (
        any(a[key] for a in answers) for key in ("reproduced", "unavailable")
    )
    return 1 if reproduced else 2 if unavailable else 0


def reduce(arguments: argparse.Namespace, settings: Settings) -> int:
    """Shrink a bundle's failure, and write a bug report under reduced/ in it."""
    budget = options.Option("", options.positive, "").read(
        arguments.time_budget, Path(), "--time_budget"
    )
    deadline = time.monotonic() + budget
    recorded, failed = open_bundle(arguments, settings, every_backend=False)
    from lockstep.diagnose import bug_report, explanation
    from lockstep.diagnose.locate import locate
    from lockstep.diagnose.probes import smaller_probes

    best = locate(recorded, _suspects(recorded, failed)[0], progress)
    folder, ending, proof = arguments.bundle / bug_report.FOLDER, "done", ""
    if best.trace and best.probe and best.prober:
        bug_report.write(folder, best, prove=False)
        try:
            for probe in smaller_probes(best.trace, best.probe, best.prober, deadline):
                smaller = dataclasses.replace(best, probe=probe)
                bug_report.write(folder, smaller, prove=False)
                best = smaller
            ending = "out of time" if time.monotonic() > deadline else ending
            progress("checking the bug report")
            proof = bug_report.write(folder, best, prove=True)
        except KeyboardInterrupt:
            ending = "interrupted"
    facts = explanation.summarise(best)
    progress.clear()
    if arguments.json:
        print_json(**facts, folder=str(folder) if best.probe else [], ending=ending, script=proof)
    else:
        print(*explanation.lines(facts), sep="\n")
        if best.probe:
            so_far = "" if ending == "done" else f" ({ending}, so this is the best so far)"
            files = ", ".join(sorted(path.name for path in folder.iterdir()))
            print(f"\nWrote {folder}{so_far}: {files}\n{proof}".rstrip())
    return _status([facts])
