"""List each backend with its version and device, or why it cannot run."""

import argparse
import importlib.metadata
from typing import Any

from lockstep import console
from lockstep.backends import registry
from lockstep.backends.client import client_for, start_workers
from lockstep.cli.arguments import print_json
from lockstep.outcome import Failure
from lockstep.settings import Settings

OPTIONS = ("target_backends", "iree_compile", "vulkan_device", "backend_timeout", "cache_dir")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With --target_backends it lists those alone, and exits 1 if one cannot run."
    parser.add_argument(
        "--dask_resources",
        type=int,
        metavar="JOBS",
        help="Print a Dask worker's --resources, for this many jobs at once on each backend.",
    )


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    asked = bool(arguments.target_backends)
    names = registry.selected_names(settings) if asked else registry.known_names(settings)
    specs = {name: registry.spec_of(name, settings) for name in names}
    start_workers(specs)
    rows: list[dict[str, Any]] = []
    for name, spec in specs.items():
        console.progress(f"starting {name}", len(rows), len(specs), in_logs=False)
        rows.append({"name": name, **_status(spec, settings)})
    console.progress.clear()
    if count := arguments.dask_resources:
        print(",".join(f"{row['name']}={count}" for row in rows if row["available"]))
    elif arguments.json:
        print_json(backends=rows)
    else:
        print(*console.table([(row["name"], _state(row)) for row in rows]), sep="\n")
    return int(asked and not all(row["available"] for row in rows))


def _state(row: dict[str, Any]) -> str:
    return (
        f"{row['version']}; {row['device']}"
        if row["available"]
        else f"unavailable: {row['reason']}"
    )


def _status(spec: registry.BackendSpec, settings: Settings) -> dict[str, Any]:
    if spec.is_source:
        # Its metadata is read, because importing TensorFlow takes seconds.
        for package in ("tensorflow", "tensorflow-cpu", "tf-nightly"):
            for found in importlib.metadata.distributions(name=package):
                return {
                    "available": True,
                    "version": f"TensorFlow {found.version}",
                    "device": "CPU",
                }
        return {"available": False, "reason": "TensorFlow is missing. Run: pip install tensorflow"}
    status = client_for(spec).status(settings.backend_timeout)
    if isinstance(status, Failure):
        return {"available": False, "reason": status.summary}
    return {"available": True, "version": status.info.version, "device": status.info.device}
