"""Write a model's inputs, and for IREE its module, for a device that has no Python."""

import argparse
import dataclasses
import os
import secrets
import shlex
import sys
from pathlib import Path

from lockstep.backends import registry
from lockstep.backends.registry import BackendSpec
from lockstep.check.candidates import CANDIDATE, FILE_CLASSES
from lockstep.check.request import CheckRequest
from lockstep.cli import check
from lockstep.cli.arguments import BACKEND_OPTIONS, load_engine, print_json
from lockstep.console import plural, progress
from lockstep.errors import BackendError, UsageError
from lockstep.record import folders
from lockstep.settings import Settings

OPTIONS = tuple(name for name in BACKEND_OPTIONS if not name.startswith("refer"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "With an IREE backend in --target_backends, the pack has its module and a script."
    )
    check.add_model_and_inputs(parser)
    parser.add_argument("--out", type=Path, default=Path("pack"), help="A new folder.")


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    given, folder = vars(arguments), Path(os.path.abspath(arguments.out))
    fields = {f.name: given[f.name] for f in dataclasses.fields(CheckRequest) if f.name in given}
    suffix = Path(arguments.model).suffix.lower()
    if suffix == ".tflite" or (suffix == ".onnx" and not arguments.target_backends):
        fields["candidate"] = arguments.candidate or arguments.model
    request = CheckRequest(**fields)
    if os.path.lexists(folder) and not (folder.is_dir() and not any(folder.iterdir())):
        raise UsageError(f"{arguments.out} exists. Delete it, or give --out another name.")
    if Path.cwd() == folder or folder.is_symlink():
        raise UsageError(f"--out={arguments.out} is in use. Name a new folder.")
    settings = dataclasses.replace(settings, reference_backend="tf")
    settings = request.adjust(settings, {"--out": folder})
    folders.check_writable(folder.parent, "Give --out")
    specs = _backends(request, settings, bool(arguments.target_backends))
    load_engine(arguments, specs, request.likely_sources)
    from lockstep.device import pack

    seed = secrets.randbelow(10**6) if request.seed is None else request.seed
    try:
        manifest = pack.write_pack(folder, request, settings, specs, seed, progress)
    except BackendError as error:
        progress.clear()
        print(f"lockstep: no pack was written. {error}", file=sys.stderr)
        return 1
    progress.clear()
    count, iree = len(manifest["samples"]), manifest["iree"]
    if arguments.json:
        facts = {key: manifest[key] for key in ("id", "seed", "iree", "left_out")}
        print_json(path=str(folder), samples=count, **facts)
        return 0
    for name, why in manifest["left_out"].items():
        print(f"Not packed: {name}. {why}")
    print(f"Wrote {arguments.out}: pack {manifest['id']}, with {plural(count, 'sample')}.")
    if iree and "flags" in iree:
        print(f"Compiled with: {shlex.join(iree['flags'])}")
    step = f"run: sh {pack.SCRIPT}" if iree else "write the outputs that its pack.json lists."
    print(f"\n  1. Copy it to the device, and there {step}")
    print(f"  2. Copy its outputs/ back into {arguments.out}")
    print(f"  3. lockstep check {shlex.quote(f'--recorded={arguments.out}')}")
    return 0


def _backends(request: CheckRequest, settings: Settings, named: bool) -> dict[str, BackendSpec]:
    if request.candidate:
        if named or CANDIDATE not in request.candidates:
            raise UsageError("A pack is for one file. Give one --candidate, or --target_backends.")
        if request.candidates[CANDIDATE].suffix.lower() not in FILE_CLASSES:
            raise UsageError("A pack's --candidate is a .tflite, .onnx or .vmfb file.")
        specs = request.backends(settings, named=False)
        return {**specs, CANDIDATE: specs[CANDIDATE].with_options(only_read=True)}
    specs = registry.specs_of(settings, None if named else ())
    targets = [spec for spec in specs.values() if not spec.is_source]
    if len(targets) > 1 or any(spec.family in registry.CONVERTERS for spec in targets):
        raise UsageError(
            "--target_backends takes one IREE backend here. For a .tflite or an .onnx file, "
            "give the file as --candidate."
        )
    return {spec.name: spec for spec in (specs["tf"], *targets)}
