"""The files that are compared with a model: their names, their backends, their sizes and times."""

import dataclasses
import os
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep.backends import registry
from lockstep.backends.registry import BackendSpec
from lockstep.engine.own_file import OF_PLACE
from lockstep.engine.runners import Runner
from lockstep.errors import UsageError
from lockstep.model_source import files_of
from lockstep.outcome import Failure
from lockstep.record.call import Call
from lockstep.settings import Settings
from lockstep.sources import opening

CANDIDATE = "candidate"
"""The name of the only candidate. Several are named after their files."""

FILE_CLASSES = {
    ".tflite": "TfLiteFile",
    ".onnx": "OnnxFile",
    ".vmfb": "VmfbFile",
    ".pte": "PteFile",
}

_ROUNDS, _ROUND_SECONDS = 7, 0.03


def named(given: Any) -> dict[str, Path]:
    listed = [given] if isinstance(given, str | os.PathLike) else list(given or ())
    if not all(isinstance(own, str | os.PathLike) for own in listed):
        raise UsageError(f"A candidate is a path, or a list of paths, not {given!r:.60}.")
    files = list(dict.fromkeys(Path(own).expanduser() for own in listed if own))
    if len(files) == 1:
        return {CANDIDATE: files[0]}
    found: dict[str, Path] = {}
    for file in files:
        is_shared = sum(own.name == file.name for own in files) > 1 or "." not in file.name
        name = re.sub(r"[^\w.-]+", "_", f"{file.absolute().parent.name}." * is_shared + file.name)
        found[name + f".{len(found) + 1}" * (name in found)] = file
    return found


def transposes(given: Any) -> dict[str, Any]:
    """The option of a file's backend, from `--transpose` or from a dict."""
    found = {}
    for item in (
        given.items()
        if isinstance(given, Mapping)
        else [given]
        if isinstance(given, str)
        else given
    ):
        name, axes = item.rpartition("=")[::2] if isinstance(item, str) else item
        try:
            found[name] = [int(n) for n in (axes.split(",") if isinstance(axes, str) else axes)]
        except (TypeError, ValueError):
            name = ""
        if not name:
            raise UsageError(
                f"--transpose takes a name and its axes, as in x=0,3,1,2, not {item!r}."
            )
    return {"transpose": found} if found else {}


def backend_for(name: str, file: Path, settings: Settings) -> BackendSpec:
    kind = FILE_CLASSES.get(file.suffix.lower()) if file.is_file() else None
    if not (kind or (file.exists() and opening.likely_formats(file))):
        raise UsageError(
            f"--candidate takes a .tflite, .onnx, .pte or .vmfb file, or a saved model. "
            f"{file} is none."
        )
    factory = f"lockstep.backends.shipped:{kind or 'ModelFile'}"
    # A file that is rebuilt under the same name must get a worker of its own.
    built = registry.Options(
        {"built": max(own.stat().st_ctime_ns for own in files_of(file) or [file])}
    )
    spec = BackendSpec(name, factory, shared=built, origin="--candidate")
    return spec.with_options(file=str(file.absolute())).with_settings(settings)


def placed(candidate: BackendSpec, name: str, settings: Settings) -> BackendSpec:
    """The candidate, with another backend's launcher and delegate."""
    other = registry.spec_of(registry.canonical(name, settings, "--candidate_on"), settings)
    options = {
        key: value for key, value in other.options.items() if key in (*OF_PLACE, "vulkan_device")
    }
    is_arm64 = registry.built_in_among([other.factory]) != other.family
    if not (options or is_arm64 or other.python):
        raise UsageError(
            f"--candidate_on: {other.name} has no launcher and no delegate, so it would change "
            "nothing. Name an arm64 backend, or a variant that has one."
        )
    if options.get("delegate") and not candidate.factory.endswith("TfLiteFile"):
        raise UsageError(
            f"--candidate_on: {other.name} has a delegate, which is for .tflite files."
        )
    if candidate.factory.endswith("ModelFile"):
        raise UsageError("--candidate_on is for a .tflite, .onnx or .vmfb file.")
    there = candidate.with_options(**options, arm64=is_arm64)
    return dataclasses.replace(there, python=other.python, origin=other.origin)


def latencies(runners: Sequence[Runner], call: Call) -> list[float | None]:
    """The median seconds of one call on each. They take turns, so that they share any noise."""

    def timed(runner: Runner, calls: int) -> float | None:
        is_emulated = runner.ready and runner.ready.info.is_emulated
        found = None if is_emulated else runner.time(call, calls, False)
        return None if found is None or isinstance(found, Failure) else float(found["seconds"])

    counts = [(first := timed(own, 1)) and max(int(_ROUND_SECONDS / first), 1) for own in runners]
    rounds = [
        [n and timed(own, int(n)) for own, n in zip(runners, counts, strict=True)]
        for _ in range(_ROUNDS)
    ]
    times = ([*filter(None, own)] for own in zip(*rounds, strict=True))
    return [statistics.median(own) if own else None for own in times]
