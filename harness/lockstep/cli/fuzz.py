"""Run random programs on backends, and reduce each distinct failure to a bug report."""

import argparse
import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lockstep import console
from lockstep.backends import registry
from lockstep.backends.cache import Cache, file_digest
from lockstep.check.request import CheckRequest
from lockstep.cli.arguments import BACKEND_OPTIONS, load_engine, number, print_json
from lockstep.errors import UsageError
from lockstep.fuzz import campaign as campaigns
from lockstep.fuzz import loop, summary
from lockstep.fuzz.campaign import SOURCES, Campaign
from lockstep.fuzz.findings import AGREED, FAILED, LOST, UNDECIDED, Finding
from lockstep.record import manifest
from lockstep.settings import Settings
from lockstep.suite.dask_cluster import files_for

OPTIONS = (*BACKEND_OPTIONS, "artifacts_dir", "audit")

DEFAULT_SECONDS = 600
TIMEOUT = 30.0
"""Takes the place of the usual --backend_timeout and --referee_timeout, as programs are small."""

_PAGE_SECONDS = _LOG_SECONDS = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        nargs="?",
        type=Path,
        help="A model or a bundle to change, in place of new programs.",
    )
    add(
        "--out",
        type=Path,
        help="The campaign's folder (default .lockstep/fuzz-SEED). One there goes on.",
    )
    add("--seed", type=number(int, 0, 2**63), help="It decides the programs (default 0).")
    add(
        "--seconds",
        type=number(float, 0, 1e9),
        help=f"How long to run now (default {DEFAULT_SECONDS}, or no limit with --programs).",
    )
    add("--programs", type=number(int, 1, 1e12), help="Stop once the campaign has this many.")
    add("--jobs", "-j", type=number(int, 1, 1024), help="Programs at a time (default: one a core).")
    add("--scheduler", help="The address of a Dask scheduler to run the programs on.")
    add("--baseline", type=Path, help="An earlier campaign's folder. Its findings are not new.")
    add(
        "--megabytes",
        type=number(float, 0.001, 1e9),
        default=1024,
        help="The most that bundles may take (default 1024).",
    )
    add("--inputs", type=Path, help="A model's inputs, as for `lockstep check`.")
    add("--shape", action="append", default=[], help="An input's shape: x=8,784. Repeatable.")
    add("--range", action="append", default=[], help="An input's range: x=0,255. Repeatable.")
    parser.epilog = (
        "It exits 1 if it has a new finding, or else 3 if a program could not be judged. "
        "With --verbose it prints each program."
    )


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    reference, *backends = specs = registry.specs_of(settings)
    if not (backends := [name for name in backends if not specs[name].is_source]):
        raise UsageError(f"{reference} is the reference. Name a backend with --target_backends.")
    if not arguments.source and (arguments.inputs or arguments.shape or arguments.range):
        raise UsageError("--inputs, --shape and --range are for a model. Give the model too.")
    baseline = arguments.baseline and Campaign.read(arguments.baseline)
    folder = arguments.out or settings.artifacts_dir / f"fuzz-{arguments.seed or 0}"
    mutates = _identity(arguments.source, settings) if arguments.source else ""
    with campaigns.opened(folder, arguments.seed, mutates) as campaign:
        campaign.limit = arguments.megabytes * 2**20
        if baseline:
            campaign.inherit(baseline)
        setup = {
            "flags": _flags(settings),
            "cache_dir": str(settings.cache_dir),
            "sources": [str(path.absolute()) for path in _sources(arguments, settings, folder)],
        }
        is_complete = _run(arguments, settings, campaign, backends, setup)
    if arguments.json:
        print_json(**summary.to_json(campaign))
    else:
        print(*summary.lines(campaign), sep="\n")
    if any(map(campaign.is_new, campaign.findings.values())):
        return 1
    streams = [campaign.streams[name] for name in backends if name in campaign.streams]
    if is_complete and not all(s.counts[AGREED] + s.counts[FAILED] for s in streams):
        print("lockstep: on some backend, no program was compared.", file=sys.stderr)
        return 3
    return 130 if not is_complete else 3 if campaign.losses or campaign.count(UNDECIDED) else 0


def _run(
    arguments: argparse.Namespace,
    settings: Settings,
    campaign: Campaign,
    backends: Sequence[str],
    setup: dict[str, Any],
) -> bool:
    """Returns whether it reached its limit. Ctrl-C and SIGTERM stop it, and it still reports."""
    if arguments.scheduler:
        own = settings.config.path
        files = files_for([own.parent] if own else [], campaign.folder.absolute())
        files += [f for source in setup["sources"] for f in Path(source).rglob("*") if f.is_file()]
        running = loop.cluster_runner(setup, arguments.scheduler, files, backends)
    else:
        running = loop.local_runner(setup, arguments.jobs or len(os.sched_getaffinity(0)))
    seconds = arguments.seconds
    seconds = (math.inf if arguments.programs else DEFAULT_SECONDS) if seconds is None else seconds
    due = {"page": 0.0, "log": 0.0}

    def is_due(what: str, every: float) -> bool:
        if is_time := time.monotonic() >= due[what]:
            due[what] = time.monotonic() + every
        return is_time

    def show(backend: str, index: int, answer: dict[str, Any], first: Sequence[Finding]) -> None:
        said = [f"{f.kind} on {f.backend}: {summary.ops_text(f)}" for f in first]
        if arguments.verbose:
            result = answer.get("result", LOST)
            title = f"# Program {index} of {backend}: {result} {answer.get('why', '')}"
            said.insert(0, f"{title.rstrip()}\n{answer.get('source', answer.get('bug'))}")
        if said:
            console.progress.clear()
            print(*said, sep="\n", file=sys.stderr, flush=True)
        console.progress(
            summary.headline(campaign), in_logs=is_due("log", _LOG_SECONDS), reminds=False
        )
        if is_due("page", _PAGE_SECONDS):
            summary.write_page(campaign, arguments.typed, complete=False)

    is_complete = False
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, before)
        runner = stack.enter_context(running)
        console.progress(f"starting {', '.join(backends)}")
        loop.start_backends(campaign, runner, backends)
        console.progress.clear()
        loop.Loop(campaign, runner, backends, seconds, arguments.programs or math.inf, show).run()
        is_complete = True
        campaign.save()  # After an interrupt the journal is right, and this process may not be.
    console.progress.clear()
    summary.write_page(campaign, arguments.typed, is_complete)
    return is_complete


def _flags(settings: Settings) -> dict[str, Any]:
    """What a job needs besides lockstep.toml, which it reads itself."""
    flags = {name: getattr(settings, name) for name in settings.given & set(OPTIONS)}
    for name in ("backend_timeout", "referee_timeout"):
        flags[name] = getattr(settings, name) if name in settings.origins else TIMEOUT
    return {name: str(value) if isinstance(value, Path) else value for name, value in flags.items()}


def _identity(source: Path, settings: Settings) -> str:
    if not source.exists():
        raise UsageError(f"There is no model or bundle at {source}.")
    main = [source / name for name in (manifest.FILE_NAME, "saved_model.pb")] + [source]
    file = next((path for path in main if path.is_file()), source)
    digest = file_digest(file, Cache(settings.cache_dir, settings.cache_megabytes))
    return f"{source.absolute().name} ({digest[:12]})"


def _sources(arguments: argparse.Namespace, settings: Settings, folder: Path) -> list[Path]:
    """The bundles that programs come from. A model gives one for each function that it serves."""
    if not (source := arguments.source):
        return []
    if (source / manifest.FILE_NAME).is_file():
        manifest.read(source)
        return [source]
    if not (folder / SOURCES).exists():
        request = CheckRequest(
            source, inputs=arguments.inputs, shape=arguments.shape, range=arguments.range
        )
        load_engine(arguments, {})
        from lockstep.fuzz.mutation import save_calls

        save_calls(request, settings, folder / SOURCES)
    return sorted((folder / SOURCES).iterdir())
