"""Fail if a candidate gives new wrong results, newly fails to compile, or is slower."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lockstep import console
from lockstep.backends.cache import Cache
from lockstep.bench import dependents, picking, sides
from lockstep.bench.sides import BASELINE, CANDIDATE
from lockstep.bench.statistics import Speed
from lockstep.cli.arguments import (
    BACKEND_OPTIONS,
    add_results_files,
    load_engine,
    number,
    print_json,
)
from lockstep.console import plural
from lockstep.corpus import ops
from lockstep.errors import UsageError
from lockstep.record import folders
from lockstep.record.results import RED, Status
from lockstep.report import tables
from lockstep.report.outputs import Outputs
from lockstep.settings import Settings, resolve

if TYPE_CHECKING:
    from lockstep.bench.gate import Gate

OPTIONS = (
    *(name for name in BACKEND_OPTIONS if name != "target_backends"),
    "artifacts_dir",
    "locate",
)

_MESSAGES_SHOWN = 5


def _share(typed: str) -> float:
    """`5%` and `0.05` are the same. So is `5`, since nobody allows a slowdown of 500%."""
    with contextlib.suppress(ValueError):
        value = float(typed.strip().removesuffix("%"))
        if 0 <= value < 1e6:
            return value / 100 if typed.strip().endswith("%") or value >= 1 else value
    raise argparse.ArgumentTypeError(f"{typed} is not a share such as 5%")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, side = parser.add_argument, "A backend or variant, python:PATH, or pip:REQUIREMENTS."
    add("--baseline", help=side)
    add("--candidate", help=side)
    add(
        "--backend",
        help="What a python: or pip: side runs (default: the other's, or iree_llvmcpu).",
    )
    add("--changed_since", metavar="REF", help="Pick ops by what has changed since this git ref.")
    add("--changed_files", nargs="*", action="extend", help="Pick ops by these changed files.")
    add("--source_dir", type=Path, help="The source tree (default: this git repository).")
    add("--ops", help="Ops of the corpus, separated by commas, or `quick` or `all`.")
    add("--list", action="store_true", help="Say what would run, and why.")
    add("--threshold", type=_share, default=0.05, help="The slowdown to allow (default 5%%).")
    add(
        "--retries",
        type=number(int, 0, 100),
        default=3,
        help="More tries for suspects (default 3).",
    )
    add(
        "--seconds",
        type=number(float, 0, 3600),
        default=2.0,
        help="Time for a first try (default 2).",
    )
    add_results_files(parser)


def _changed_files(words: list[str], root: Path) -> list[str]:
    """Paths from here or from the root. Deleted files have changed too."""
    names = [
        name
        for word in words
        for part in ([word] if os.path.exists(word) else re.split(r"[,\n]", word))
        for name in (
            [part] if os.path.exists(part) or os.path.exists(root / part) else part.split()
        )
    ]
    files = []
    for name in filter(None, map(str.strip, names)):
        here = Path(name).absolute()
        path = here if here.exists() and not (root / name).exists() else root / name
        if path.is_dir():
            raise UsageError(f"--changed_files: {name} is a folder. Name its files.")
        files.append(os.path.relpath(path.parent.resolve() / path.name, root))
    return files


def _pick(arguments: argparse.Namespace, settings: Settings) -> picking.Picks:
    picks, rules = picking.Picks(), picking.Rules.read(settings.config)
    for op in ops.named(arguments.ops) if arguments.ops is not None else ():
        picks.add(op, "--ops names it")
    if arguments.changed_since is not None or arguments.changed_files is not None:
        root = (arguments.source_dir or dependents.root_of(Path.cwd())).resolve()
        changed = _changed_files(arguments.changed_files or [], root)
        if arguments.changed_since is not None:
            changed += dependents.changed_since(root, arguments.changed_since)
        picking.pick_for_changes(list(dict.fromkeys(changed)), root, rules, picks)
    elif not picks.ops:
        picks.quick.append("no --ops, --changed_since or --changed_files was given")
    return picks


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    if arguments.source_dir:
        if not arguments.source_dir.is_dir():
            raise UsageError(f"--source_dir: there is no folder {arguments.source_dir}.")
        theirs = resolve(vars(arguments), arguments.source_dir.absolute())
        settings = theirs if theirs.config.path else settings
    typed = {side: getattr(arguments, side) for side in (BASELINE, CANDIDATE)}
    if not (arguments.list or all(typed.values())):
        raise UsageError("Give --baseline and --candidate: a backend, python:PATH or pip:PACKAGES.")
    picks = _pick(arguments, settings)
    if arguments.list and arguments.json:
        names = [op.name for op in picks.cases]
        print_json(ops=names, picked=picks.lines())
    else:
        print(
            *picks.lines(), sep="\n", file=sys.stderr if arguments.json else sys.stdout, flush=True
        )
    if arguments.list:
        return 0
    said = len(picks.warnings)
    folders.check_writable(settings.artifacts_dir)
    Cache(settings.cache_dir, settings.cache_megabytes).check_writable()
    with contextlib.ExitStack() as stack:
        specs = sides.resolve_sides(typed, arguments.backend, settings, stack, console.progress)
        outputs = Outputs(arguments.typed, vars(arguments))
        load_engine(arguments, {spec.name: spec for spec in specs})
        from lockstep.bench.gate import Gate
        from lockstep.engine.runners import Runners

        runners = Runners(settings, specs)
        for side in (spec.name for spec in specs if not spec.is_source):
            stack.callback(runners.backend(side).client.stop)
            if problem := runners[side].problem_starting():
                raise UsageError(f"--{side}={typed[side]} is unavailable: {problem.summary}")
        builds = {spec.name: sides.build_of(spec, settings) for spec in specs}
        for side, version in runners.versions.items():
            compiler = builds[side][0] if side in builds else ""
            outputs.results.backends[side] = "; ".join(filter(None, [version, compiler]))
        if builds[BASELINE][1] == builds[CANDIDATE][1]:
            picks.warnings.append("The two sides have the same compiler, runtime and options.")
        limits = arguments.threshold, arguments.retries, arguments.seconds
        gate = Gate(runners, *limits, console.progress, outputs.results)
        gate.run(picks.cases)
    console.progress.clear()
    for benchmark in gate.benchmarks:
        if benchmark.op.benchmark and not benchmark.attempts:
            picks.warnings.append(f"{benchmark.op.name} was not timed. {benchmark.note}")
    base = sides.base_backend(typed, arguments.backend, settings)
    picked = {"picked": picks.lines(with_warnings=False), "warnings": picks.warnings}
    outputs.results.gate = facts = {**typed, "backend": base, **picked, **_facts(gate)}
    outputs.save(complete=True)
    status = gate.status or (0 if outputs.written else 2)
    if arguments.json:
        print(outputs.results.to_text(), end="")
        return status
    new = outputs.results.with_status(*RED)
    for message in tables.listed([cell.message for cell in new], _MESSAGES_SHOWN):
        print(f"\n{message}")
    about = [
        line
        for side, version in ((side, outputs.results.backends.get(side, "")) for side in typed)
        for line in (
            f"{side}: {typed[side]}",
            *(f"  {part}" for part in version.split("; ") if part),
        )
    ]
    table = console.table(tables.gate_table(facts["benchmarks"]))
    warnings = [f"Warning: {warning}" for warning in picks.warnings[said:]]
    print("", *about, "", *table, "", *warnings, f"The {facts['headline']}.", sep="\n")
    return status


def _facts(gate: Gate) -> dict[str, Any]:
    counts: dict[str, Counter[Status]] = {}
    for cell in gate.results.cells.values():
        if cell.backend == CANDIDATE:
            counts.setdefault(cell.file, Counter())[cell.status] += 1
    words = {
        Status.FAILED: "NEWLY FAIL",
        Status.UNDECIDED: "UNDECIDED",
        Status.PASSED: "agree",
        Status.EXPECTED: "failed before too",
    }
    rows = [
        {"results": ", ".join(f"{own[s]} {w}" for s, w in words.items() if own[s]), **b.to_json()}
        for b in gate.benchmarks
        for own in [counts[b.op.name]]
    ]
    total = sum(counts.values(), Counter())
    speeds = Counter(benchmark.verdict for benchmark in gate.benchmarks)
    undecided = len(gate.results.with_status(Status.UNDECIDED))
    found = [
        (total[Status.FAILED], plural(total[Status.FAILED], "new failure")),
        (speeds[Speed.SLOWER], plural(speeds[Speed.SLOWER], "slowdown")),
        (speeds[Speed.NOISY], f"{plural(speeds[Speed.NOISY], 'benchmark')} too noisy"),
        (undecided, plural(undecided, "undecided result")),
        (not gate.proved, "no case gave a right result"),
    ]
    problems = ", ".join(phrase for count, phrase in found if count)
    passes = (
        f"{plural(total[Status.PASSED], 'case')} right, {speeds[Speed.OK]} timed and none slower"
    )
    verdict = {0: "passes", 1: "fails", 3: "cannot tell"}[gate.status]
    return {
        "exit_status": gate.status,
        "headline": f"gate {verdict}: {problems or passes} (threshold {100 * gate.threshold:g}%)",
        "threshold": gate.threshold,
        "benchmarks": rows,
    }
