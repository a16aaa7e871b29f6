"""Find the release, the commit or the compiler option that brought a bundle's failure."""

import argparse
import functools
from pathlib import Path
from typing import Any

from lockstep.backends import registry
from lockstep.bench import sides
from lockstep.bench.sides import BASELINE, CANDIDATE
from lockstep.bench.statistics import Speed
from lockstep.cli.arguments import BACKEND_OPTIONS, load_engine, print_json
from lockstep.cli.debugging import open_bundle
from lockstep.console import progress
from lockstep.corpus import ops
from lockstep.errors import UndecidedError, UsageError
from lockstep.outcome import Stage
from lockstep.record import manifest
from lockstep.record import results as stored
from lockstep.settings import Settings

OPTIONS = (*BACKEND_OPTIONS, "cache_megabytes")

_STATUSES = {"regression": 1, "always failed": 1, "fails": 1, "unknown": 3}
"""As for `locate`, 1 means that the failure is still there. Any other status exits with 0."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", type=Path, help="A bundle, or the results file of a gate that found a slowdown.")
    mode = parser.add_mutually_exclusive_group(required=True).add_argument
    mode("--releases", action="store_true", help="Search the published releases of its runtime.")
    mode("--commits", metavar="GOOD..BAD", help="Search these commits with git bisect.")
    mode("--flags", action="store_true", help="Search the compiler's options, phases and passes.")
    add("--build_command", help="For --commits: the shell command that builds a checkout.")
    add(
        "--source_dir",
        type=Path,
        default=Path(),
        help="For --commits: the repository (default: here).",
    )
    add("--ops", help="For a gate: the slower op to search for (default: the slowest).")
    parser.epilog = "It takes the first backend that failed. --target_backends picks another."


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    if (arguments.commits is None) != (arguments.build_command is None):
        raise UsageError(
            "--commits and --build_command go together. If there is nothing to build, give "
            "--build_command=true."
        )
    is_gate = arguments.bundle.is_file() and arguments.bundle.name != manifest.FILE_NAME
    if arguments.ops and not is_gate:
        raise UsageError("--ops is for a gate's results file. A bundle has only one call.")
    try:
        facts = _of_gate(arguments, settings) if is_gate else _of_bundle(arguments, settings)
    except UndecidedError as error:
        facts = {"status": "unknown", "text": [f"Cannot tell. {error}"]}
    progress.clear()
    if arguments.json:
        print_json(**facts)
    else:
        print(*facts["text"], sep="\n")
        if facts.get("report"):
            print(f"\nAdded to {facts['report']}")
    return _STATUSES.get(facts["status"], 0)


def _of_bundle(arguments: argparse.Namespace, settings: Settings) -> dict[str, Any]:
    data = manifest.read(arguments.bundle)
    recorded, _ = open_bundle(arguments, settings, every_backend=False)
    from lockstep.bisection import commits, options, releases
    from lockstep.bisection.trials import Answer, RecordedFailure
    from lockstep.comparison import Comparison
    from lockstep.diagnose import bug_report

    names = [name for name, spec in recorded.runners.backends.items() if not spec.is_source]
    stages = data["failed"]
    if not stages:  # It may have been undecided, and a longer --referee_timeout may settle it.
        recorded = again = Comparison.of(recorded.runners.run(recorded.call))
        stages = {name: s for name, s in again.failed.items() if s != Stage.UNAVAILABLE}
        if not stages and again.undecided:
            raise UndecidedError(again.message())
        names = [name for name in names if name in stages]
    if not (failed := [name for name in stages if name != recorded.reference]) or not names:
        raise UsageError(f"In {arguments.bundle}, no backend fails against the reference.")
    backend = next((name for name in names if name != recorded.reference), names[0])
    # Another backend than the one that failed is searched for the same kind of failure.
    as_recorded = backend if backend in failed else failed[0]
    stage = Stage(stages[as_recorded])
    if stage in (Stage.IMPORT, Stage.UNAVAILABLE):
        raise UsageError(
            f"{as_recorded} fails at {stage}, before its compiler runs. No build can differ."
        )
    failure, source = RecordedFailure(recorded, backend, stage), recorded.call.program.source
    recorded.runners[backend].problem_starting()
    if source and not source.is_unchanged and recorded.runners.converts_files(backend):
        if failure.test(failure.spec).answer is Answer.GOOD:
            raise UndecidedError(
                f"{backend} converted {source.path}, which has changed or is gone, and the "
                "bundle's copy of the function does not show the fault. Run lockstep check again."
            )
    if arguments.flags:
        mode, facts = "flags", options.search(failure, progress)
    elif arguments.releases:
        ready = recorded.runners[backend].ready
        built_in = ready.built_in if ready else registry.built_in_among([failure.spec.factory])
        project = releases.project_of(failure.spec, built_in)
        seen_on = str(data["backends"].get(as_recorded, {}).get("version", ""))
        test = functools.partial(failure.test, checks_itself=True)
        mode = "releases"
        facts = releases.search(failure.spec, project, test, seen_on, settings, progress)
    else:
        span = commits.CommitRange.of(arguments.commits, arguments.source_dir)
        mode, build = "commits", arguments.build_command
        facts = commits.search(failure.spec, span, build, failure.test, progress, arguments.verbose)
    facts = {"backend": backend, **facts}
    return {**facts, "report": bug_report.add_bisection(arguments.bundle, mode, facts)}


def _of_gate(arguments: argparse.Namespace, settings: Settings) -> dict[str, Any]:
    results, path = stored.read(arguments.bundle), arguments.bundle
    try:
        gate, rows = results.gate, results.gate["benchmarks"]
        slower = {row["op"]: float(row["ratio"]) for row in rows if row["verdict"] == Speed.SLOWER}
        typed = {side: str(gate[side]) for side in (BASELINE, CANDIDATE)}
        threshold = float(gate["threshold"])
    except (LookupError, TypeError, ValueError):
        raise UsageError(
            f"{path} has no timings. Give a bundle, or what lockstep gate --results wrote."
        ) from None
    if not arguments.releases:
        raise UsageError("A gate's slowdown is searched for with --releases.")
    if not slower:
        raise UsageError(f"{path} has no slowdown. For a wrong result, give its bundle.")
    op, *others = ops.named(arguments.ops or max(slower, key=slower.__getitem__))
    if others or op.name not in slower:
        raise UsageError(f"--ops: name one of the slower ops, which are {', '.join(slower)}.")
    named = arguments.target_backends and settings.target_backends
    name = sides.base_backend(typed, named[0] if named else gate.get("backend"), settings)
    spec = registry.spec_of(name, settings)
    load_engine(arguments, {})
    from lockstep.bisection import releases
    from lockstep.bisection.trials import Slowdown

    project = releases.project_of(spec, registry.built_in_among([spec.factory]))
    good, bad = (releases.release_in(str(results.backends.get(side, ""))) for side in typed)
    if good == bad or good not in releases.published(project.package):
        raise UsageError(
            f"The gate's two sides must be of two releases of {project.name}, and the baseline's "
            f"must be published. They are {good or 'unknown'} and {bad or 'unknown'}."
        )
    with releases.installed(spec, project, good, settings, progress) as baseline:
        test = Slowdown(op, baseline, threshold, settings).test
        seen_on = str(results.backends.get(CANDIDATE, ""))
        facts = releases.search(spec, project, test, seen_on, settings, progress, good)
    title = f"{op.name} on {name}, against {project.name} {good} (threshold {100 * threshold:g}%)"
    return {"backend": name, "op": op.name, **facts, "text": [title, *facts["text"]]}
