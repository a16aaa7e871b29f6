"""Compare a model on disk on every selected backend, or with the file that you ship."""

import argparse
import dataclasses
from pathlib import Path

from lockstep.check.request import LIMITS, CheckRequest
from lockstep.cli.arguments import (
    BACKEND_OPTIONS,
    add_results_files,
    load_engine,
    number,
    print_json,
)
from lockstep.console import progress
from lockstep.report.outputs import FILES, Outputs
from lockstep.settings import Settings

OPTIONS = (*BACKEND_OPTIONS, "artifacts_dir", "locate", "strict", "audit")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="A SavedModel folder, a .keras or .h5 file, or file.py:Class.")
    add("--functions", help="The functions to compare, separated by commas (default: all).")
    add("--tags", help="The tags of a TF1 SavedModel that has several graphs.")
    add("--allow_code", action="store_true", help="Load pickled arrays and Keras Lambda layers.")
    add("--inputs", type=Path, help="A .npz, .npy or .json file, or a folder of them.")
    add("--seed", type=number(*LIMITS["seed"]), help="The seed of the generated inputs.")
    add(
        "--samples",
        type=number(*LIMITS["samples"]),
        help="How many inputs to generate (default 2).",
    )
    add("--shape", action="append", default=[], help="An input's shape: x=8,784. Repeatable.")
    add("--range", action="append", default=[], help="An input's range: x=0,255. Repeatable.")
    add("--edge_values", action="store_true", help="Add zeros, signs, huge, tiny, NaN and inf.")
    add("--rtol", type=float, help="A relative tolerance, in place of the referee.")
    add("--atol", type=float, help="An absolute tolerance, in place of the referee.")
    add("--write_test", type=Path, help="Write this run as a test file.")
    add("--candidate", type=Path, help="A .tflite or .vmfb file to compare with the model.")
    add("--candidate_function", default="", help="The candidate's entry point or signature.")
    add("--min_snr", type=number(*LIMITS["min_snr"]), help="Least SNR in dB (default 20).")
    add("--top_k", type=number(*LIMITS["top_k"]), help="The k of top-k agreement (default 1).")
    add("--min_top_k", type=number(*LIMITS["min_top_k"]), help="Least top-k agreement (default 0).")
    add_results_files(parser)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    given = vars(arguments)
    request = CheckRequest(**{f.name: given[f.name] for f in dataclasses.fields(CheckRequest)})
    settings = request.adjust(settings, (given[name] for name in FILES))
    specs = request.backends(settings, named=bool(arguments.target_backends))
    outputs = Outputs(arguments.typed, given)
    load_engine(arguments, specs)
    from lockstep.check.checking import check

    result = check(request, settings, specs, progress)
    outputs.results.backends.update(result.session.versions)
    seed = f" --seed={result.seed}" * (request.seed is None and result.seed is not None)
    outputs.results.add(result.to_cells(arguments.model, arguments.typed + seed))
    outputs.save(complete=True)
    progress.clear()
    if arguments.json:
        print_json(**result.to_json())
    else:
        if result.seed is not None:
            print(f"Inputs are generated with --seed={result.seed}")
        print(f"\n{result}")
        if request.write_test:
            print(f"Wrote {request.write_test} and {request.inputs_of_test}")
    return 1 if not result.agrees else 0 if outputs.written else 2
