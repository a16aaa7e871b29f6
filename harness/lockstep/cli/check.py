"""Compare a model on disk on every selected backend, or with the file that you ship."""

import argparse
import dataclasses
from pathlib import Path

from lockstep.check.media import RESIZINGS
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


def add_model_and_inputs(parser: argparse.ArgumentParser, needs_model: bool = True) -> None:
    add = parser.add_argument
    add(
        "model",
        nargs=None if needs_model else "?",
        help="A SavedModel folder, a .keras, .h5, .onnx, .tflite, .mlir or frozen .pb file, "
        "or file.py:Class.",
    )
    add("--functions", help="The functions to compare, with commas (default: those it serves).")
    add("--tags", help="The tags of a TF1 SavedModel that has several graphs.")
    add("--input_names", help="A frozen graph's inputs (default: its placeholders).")
    add("--output_names", help="A frozen graph's outputs (default: the nodes that nothing uses).")
    add("--allow_code", action="store_true", help="Load pickled arrays and Keras Lambda layers.")
    add(
        "--inputs",
        help="A .npz, .npy, .json or .csv file, an image, a .wav file, a folder of them, or "
        "file.py:function for a generator.",
    )
    add("--image_size", help="The height and width for images (default: the model's).")
    add("--image_resize", choices=RESIZINGS, help="How an image gets that size (default stretch).")
    add(
        "--image_scale", help="The values of black and white, like -1,1 (default 0,1), or imagenet."
    )
    add("--columns", help="The columns of a CSV file to use, in order, separated by commas.")
    add("--seed", type=number(*LIMITS["seed"]), help="The seed of the generated inputs.")
    add(
        "--samples",
        type=number(*LIMITS["samples"]),
        help="How many samples to generate (default 2, or 16 for a quantised file), "
        "or to take from --inputs (default: all).",
    )
    add("--shape", action="append", default=[], help="An input's shape: x=8,784. Repeatable.")
    add("--range", action="append", default=[], help="An input's range: x=0,255. Repeatable.")
    add("--edge_values", action="store_true", help="Add zeros, signs, huge, tiny, NaN and inf.")
    add(
        "--candidate",
        type=Path,
        action="append",
        help="A .tflite, .onnx or .vmfb file, or another model, to compare with it. Repeatable.",
    )
    add("--candidate_function", default="", help="The candidate's entry point or signature.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_and_inputs(parser, needs_model=False)
    add = parser.add_argument
    add("--rtol", type=float, help="A relative tolerance, in place of the referee.")
    add("--atol", type=float, help="An absolute tolerance, in place of the referee.")
    add("--write_test", type=Path, help="Write this run as a test file.")
    add("--candidate_on", metavar="BACKEND", help="Run the candidate where this backend runs.")
    add("--recorded", type=Path, metavar="PACK", help="Judge the outputs that a device wrote.")
    add("--min_snr", type=number(*LIMITS["min_snr"]), help="Least SNR in dB (default: a fair one).")
    add("--top_k", type=number(*LIMITS["top_k"]), help="The k of top-k agreement (default 1).")
    add("--min_top_k", type=number(*LIMITS["min_top_k"]), help="Least top-k agreement (default 0).")
    for name, meaning in (
        ("min_cosine", "Least mean cosine similarity of the output's rows, for embeddings."),
        ("min_worst_cosine", "Least cosine similarity of any one row."),
        ("min_worst_snr", "Least SNR of any one sample, in dB."),
        ("min_overlap", "Least share of each embedding's nearest neighbours that stay the same."),
        ("neighbours", "How many nearest neighbours that counts (default 10)."),
        ("min_match", "Least share of the text or integers from --after that stay the same."),
        ("max_kl", "Largest mean KL divergence in nats, for logits or probabilities."),
        ("min_accuracy", "Least share of --labels that the candidate gets right."),
        ("max_accuracy_drop", "How far that share may be below the reference's."),
    ):
        add(f"--{name}", type=number(*LIMITS[name]), help=meaning)
    add("--labels", help="A text, CSV, .json or .npy file of class numbers, or `folders`.")
    add(
        "--metrics_on",
        help="The output that top-k, cosine, KL and accuracy are for (default: all).",
    )
    add("--mask", help="The input whose zeros mark padding (default: attention_mask), or none.")
    add("--after", help="file.py:function. It takes the outputs, and its result is judged.")
    add(
        "--transpose",
        action="append",
        default=[],
        help="Transposes an input of the candidate's, or an output: x=0,3,1,2. Repeatable.",
    )
    add("--layers", action="store_true", help="Give each layer's error, and name those at fault.")
    add("--remedy", type=Path, metavar="FILE", help="Write a quantised file that is good enough.")
    add("--remedy_seconds", type=number(*LIMITS["remedy_seconds"]), help="Its time (default 600).")
    add_results_files(parser)


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    given = vars(arguments)
    request = CheckRequest(**{f.name: given[f.name] for f in dataclasses.fields(CheckRequest)})
    settings = request.adjust(settings, {f"--{name}": given[name] for name in FILES})
    specs = request.backends(settings, named=bool(arguments.target_backends))
    outputs = Outputs(arguments.typed, given)
    load_engine(arguments, specs, request.likely_sources)
    from lockstep.check.checking import check
    from lockstep.check.result import CheckResult

    def is_generated(result: CheckResult) -> bool:
        return result.seed is not None and not request.recorded

    def keep(result: CheckResult) -> None:
        """After each function, so that an interrupted check keeps those that it finished."""
        outputs.results.backends.update(result.session.runners.versions)
        seed = f" --seed={result.seed}" * (is_generated(result) and request.seed is None)
        outputs.results.add(result.to_cells(str(request.model), arguments.typed + seed))
        outputs.save()

    keep(result := check(request, settings, specs, progress, keep))
    outputs.save(complete=True)
    progress.clear()
    if arguments.json:
        print_json(**result.to_json())
    else:
        if is_generated(result):
            print(f"Inputs are generated with --seed={result.seed}")
        print(f"\n{result}")
        if request.write_test:
            print(f"Wrote {request.write_test} and {request.inputs_of_test}")
    if result.undecided and not result.failed:
        return 3
    return 1 if not result.agrees else 0 if outputs.written else 2
