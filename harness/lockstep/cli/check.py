"""Compare a model on disk on every selected backend, or with the file that you ship."""

import argparse
import dataclasses
import os
import tempfile
from pathlib import Path

from lockstep.backends import registry
from lockstep.backends.cache import Cache
from lockstep.backends.client import client_for
from lockstep.backends.registry import BackendSpec
from lockstep.cli import bundles
from lockstep.cli.numbers import number
from lockstep.errors import UsageError
from lockstep.record import folders
from lockstep.report.outputs import FILES, Outputs
from lockstep.settings import Settings

OPTIONS = (*bundles.OPTIONS, "artifacts_dir", "locate", "strict")

_CANDIDATES = {".tflite": "TfLiteFile", ".vmfb": "VmfbFile"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="A SavedModel folder, a .keras or .h5 file, or file.py:Class.")
    add("--functions", help="The functions to compare, separated by commas (default: all).")
    add("--tags", help="The tags of a TF1 SavedModel that has several graphs.")
    add("--allow_code", action="store_true", help="Load pickled arrays and Keras Lambda layers.")
    add("--inputs", type=Path, help="A .npz, .npy or .json file, or a folder of them.")
    add("--seed", type=number(int, 0, 2**63), help="The seed of the generated inputs.")
    add("--samples", type=number(int, 1, 10**5), help="How many inputs to generate (default 2).")
    add("--shape", action="append", default=[], help="An input's shape: x=8,784. Repeatable.")
    add("--range", action="append", default=[], help="An input's range: x=0,255. Repeatable.")
    add("--edge_values", action="store_true", help="Add zeros, signs, huge, tiny, NaN and inf.")
    add("--rtol", type=float, help="A relative tolerance, in place of the referee.")
    add("--atol", type=float, help="An absolute tolerance, in place of the referee.")
    add("--write_test", type=Path, help="Write this run as a test file.")
    add("--candidate", type=Path, help="A .tflite or .vmfb file to compare with the model.")
    add("--candidate_function", default="", help="The candidate's entry point or signature.")
    add("--min_snr", type=number(float, -1000, 1000), help="Least SNR in dB (default 20).")
    add("--top_k", type=number(int, 1, 10**9), help="The k of top-k agreement (default 1).")
    add("--min_top_k", type=number(float, 0, 1), help="Least top-k agreement (default 0).")
    for name, text in FILES.items():
        add(f"--{name}", metavar="FILE", help=text)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    if "iree_weights" not in settings.origins:
        settings = dataclasses.replace(settings, iree_weights="constant")
    settings = _keep_out_of_model(arguments, settings)
    _refuse_conflicts(arguments)
    specs = _backends(arguments, settings)
    folders.check_writable(settings.artifacts_dir)
    Cache(settings.cache_dir, settings.cache_megabytes).check_writable()
    outputs = Outputs(arguments.typed, vars(arguments))
    for spec in specs:
        if spec.factory:
            client_for(spec).start()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from lockstep.check import command

    return command.run(arguments, settings, specs, bundles.progress, outputs)


def _refuse_conflicts(arguments: argparse.Namespace) -> None:
    def given(*names: str) -> list[str]:
        return [f"--{n}" for n in names if getattr(arguments, n) not in (None, False, [], "")]

    if arguments.inputs and (flags := given("shape", "range", "samples", "edge_values")):
        raise UsageError(
            f"{flags[0]} is for generated inputs. Leave it out, or leave out --inputs."
        )
    if not arguments.candidate and (
        flags := given("candidate_function", "min_snr", "top_k", "min_top_k")
    ):
        raise UsageError(f"{flags[0]} is for a shipped file. Name one with --candidate.")
    if arguments.write_test and arguments.candidate:
        raise UsageError("--write_test cannot include a --candidate. Leave one of them out.")
    if arguments.write_test and arguments.write_test.exists():
        raise UsageError(
            f"{arguments.write_test} exists. Delete it, or give --write_test another name."
        )


def _keep_out_of_model(arguments: argparse.Namespace, settings: Settings) -> Settings:
    model = Path(arguments.model).resolve()
    model = model.parent if model.name == "saved_model.pb" else model
    if (
        settings.artifacts_dir.resolve().is_relative_to(model)
        and "artifacts_dir" not in settings.origins
    ):
        elsewhere = Path(tempfile.gettempdir(), f"lockstep-{os.getuid()}")
        settings = dataclasses.replace(settings, artifacts_dir=elsewhere)
    files = [Path(path) for name in FILES if (path := getattr(arguments, name))]
    for path in (settings.artifacts_dir, settings.cache_dir, arguments.write_test, *files):
        if path and path.resolve().is_relative_to(model):
            raise UsageError(f"{path} is inside the model's folder, where Lockstep never writes.")
    return settings


def _backends(arguments: argparse.Namespace, settings: Settings) -> list[BackendSpec]:
    """The reference first. A candidate replaces the selection, unless the flag gives one too."""
    names = (
        registry.selected_names(settings)
        if arguments.target_backends or not arguments.candidate
        else ()
    )
    specs = [
        registry.spec_of(n, settings)
        for n in dict.fromkeys([registry.reference_name(settings), *names])
    ]
    if file := arguments.candidate:
        if file.suffix.lower() not in _CANDIDATES or not file.is_file():
            raise UsageError(f"--candidate takes a .tflite or .vmfb file. {file} is none.")
        options = {"file": str(file.absolute()), "function": arguments.candidate_function}
        # A file that is rebuilt under the same name must get a worker of its own.
        shared = {**registry.shared_options(settings), "built": file.stat().st_ctime_ns}
        setup = registry.worker_setup(options, shared, settings)
        factory = f"lockstep.backends.shipped:{_CANDIDATES[file.suffix.lower()]}"
        specs.append(BackendSpec("candidate", factory, None, setup, "--candidate"))
    if len(specs) < 2:
        raise UsageError(f"{specs[0].name} is the reference. Select a backend to compare with it.")
    return specs
