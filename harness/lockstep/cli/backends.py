"""List each backend with its version and device, or why it cannot run."""

import argparse
import importlib.metadata
import json
from typing import Any

from lockstep.backends import registry
from lockstep.backends.client import client_for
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
    specs = [registry.spec_of(name, settings) for name in names]
    for spec in specs:
        if spec.factory:
            client_for(spec).start()
    rows, width = [], max(map(len, names))
    for spec in specs:
        rows.append(row := {"name": spec.name, **_status(spec, settings)})
        if not (arguments.json or arguments.dask_resources):
            ready = f"{row['version']}; {row['device']}" if row["available"] else None
            print(f"{spec.name:<{width}}   {ready or 'unavailable: ' + row['reason']}", flush=True)
    if count := arguments.dask_resources:
        print(",".join(f"{row['name']}={count}" for row in rows if row["available"]))
    elif arguments.json:
        print(json.dumps({"format_version": 1, "backends": rows}, indent=2))
    return int(asked and not all(row["available"] for row in rows))


def _status(spec: registry.BackendSpec, settings: Settings) -> dict[str, Any]:
    if not spec.factory:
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
