"""What several commands share: flags, and loading a framework quietly."""

import argparse
import contextlib
import gc
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lockstep import console
from lockstep.backends import process
from lockstep.backends.client import start_workers
from lockstep.backends.registry import CONVERTERS, BackendSpec
from lockstep.report.outputs import FILES


def number(kind: type, low: float, high: float) -> Callable[[str], float]:
    """The type of a flag that takes a number within bounds."""

    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is not between {low:g} and {high:g}")
        return kind(text)  # type: ignore[no-any-return]

    return number


BACKEND_OPTIONS = (
    "target_backends",
    "reference_backend",
    "iree_compile",
    "iree_compile_flags",
    "iree_weights",
    "iree_shapes",
    "vulkan_device",
    "backend_timeout",
    "referee_timeout",
    "memory_limit",
    "cache_dir",
)


def add_results_files(parser: argparse.ArgumentParser) -> None:
    for name, meaning in FILES.items():
        parser.add_argument(f"--{name}", metavar="FILE", help=meaning)


def load_engine(
    arguments: argparse.Namespace,
    specs: Mapping[str, BackendSpec],
    sources: Iterable[str] = ("tensorflow",),
) -> None:
    """Imports these sources' frameworks, which takes seconds, so a command first checks its input.

    The workers start meanwhile. A framework's start-up noise is shown only with `--verbose`.
    """
    from lockstep.engine import source_worker
    from lockstep.sources import opening

    sources = list(sources)
    known = [own for own in map(opening.formats().get, sources) if own and own.is_installed]
    formats = [own for own in known if own.preload]
    if known and not formats and arguments.owns_process:
        for own in known:
            own.import_framework()
        process.fork_server([process.OWN_SERVER], may_copy=True)
    later = CONVERTERS if "tensorflow" in sources else ()
    start_workers({name: spec for name, spec in specs.items() if spec.family not in later})
    for own in formats:
        is_first = not own.is_imported
        with contextlib.nullcontext() if arguments.verbose else console.without_native_output():
            console.progress(f"loading {own.title}")
            own.import_framework()
        if is_first:
            gc.freeze()  # Otherwise each collection, and the exit, goes through all its modules.
    console.progress.clear()  # Its thread would keep this process from being forked.
    source_worker.start_servers(formats)
    if not arguments.verbose:
        console.hide_repeated_warnings()


def print_json(**fields: Any) -> None:
    console.progress.clear()
    print(json.dumps({"format_version": 1, **fields}, indent=2))
