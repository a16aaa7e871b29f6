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
from lockstep.outcome import Stage
from lockstep.record import manifest
from lockstep.settings import Settings, options

if TYPE_CHECKING:
    from lockstep.engine.runners import Run


def add_bundle(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, help="A folder under failures/.")
    parser.add_argument("--candidate", type=Path, help="A file to run in place of the bundle's.")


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
) -> tuple[Run, list[str]]:
    """The bundle's run on new runners, and the backends that had failed.

    They are the backends of the flag, or else those that failed, or else all.
    """
    data = manifest.read(arguments.bundle)
    load_engine(arguments, {}, [data["function"]["format"]])
    from lockstep.diagnose.replay import runners_for
    from lockstep.engine.runners import Run
    from lockstep.record import bundle as bundles

    bundle = bundles.read(arguments.bundle, data)
    named = arguments.target_backends and settings.target_backends
    names = [*(named or (not every_backend and bundle.failed) or bundle.outcomes)]
    runners = runners_for(bundle, names, settings, getattr(arguments, "candidate", None))
    problem = runners[runners.reference].problem_starting()
    if problem and problem.stage is Stage.UNAVAILABLE:
        raise UsageError(f"The reference, {runners.reference}, is unavailable: {problem.summary}")
    recorded = Run(
        runners, bundle.call, dict(bundle.outcomes), bundle.rules, quality=bundle.quality
    )
    return recorded, list(bundle.failed)


def _suspects(recorded: Run, failed: list[str]) -> list[str]:
    reference, *others = recorded.runners.backends
    if not others and reference not in failed:
        raise UsageError(f"{reference} is the reference. Name another backend to look at.")
    return others or [reference]


def replay(arguments: argparse.Namespace, settings: Settings) -> int:
    """Run a bundle's call again, on the same or other backends, or with another compiler."""
    recorded, failed = open_bundle(arguments, settings, every_backend=True)
    from lockstep.comparison import Comparison

    progress(f"running {recorded.call.title}")
    again = Comparison.of(recorded.runners.run(recorded.call))
    stages, text = {name: again.stage(name) for name in again.outcomes}, again.message()
    undecided = dict(again.undecided)
    for name in (name for name in failed if name in again.verdicts and not stages[name]):
        if again.outcomes[name].stands_in and name not in undecided:
            undecided[name] = (
                f"The converted file cannot be run again, as {again.outcomes[name].notes[-1]}. "
                "Run lockstep check again to see whether it still fails."
            )
            text += f"\n\nCannot tell for {name}. {undecided[name]}"
    passed = [name for name in again.outcomes if not stages[name] and name not in undecided]
    if gone := [n for n in failed if n in passed and (n in again.verdicts or n == again.reference)]:
        text += f"\n\nThe failure no longer reproduces on {', '.join(gone)}."
    progress.clear()
    if arguments.json:
        print_json(call=again.call.title, stages=stages, undecided=undecided, message=text)
    else:
        print(text)
    if set(again.failed.values()) - {Stage.UNAVAILABLE}:
        return 1
    return 2 if again.failed or not again.targets else 3 if undecided else 0


def locate(arguments: argparse.Namespace, settings: Settings) -> int:
    """Name the op, and the source line, at fault in a bundle."""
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
    """A backend that cannot run, or cannot be judged, does not show that its failure is gone."""
    for key, status in (("reproduced", 1), ("unavailable", 2), ("undecided", 3)):
        if any(answer.get(key) for answer in answers):
            return status
    return 0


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

    # In a bundle with no failure, any of the backends may be the one that was undecided.
    for backend in _suspects(recorded, failed):
        best = locate(recorded, backend, progress)
        if failed or best.reproduced or _status([explanation.summarise(best)]):
            break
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
            proof = "There is no script for the backend's own tools. Let reduce finish to get one."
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
