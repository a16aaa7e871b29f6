"""Measures what the referee and `--audit` add to `lockstep check`, on published models.

    python benchmarks/scale/verdict_cost.py [--match="onnx minilm float32"] [--folder=DIR]

Each model is checked with a loose tolerance, and then with none and `--audit`, with empty caches.
The audit comes last and has a clock of its own. Less that, the second run is a plain check.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from pathlib import Path

import published
from measuring import measure

ROUTES = [
    ("tensorflow", "float32", "iree_llvmcpu"),
    ("onnx", "float32", "onnxruntime"),
    ("onnx", "float16", "onnxruntime"),
    ("torch", "float32", "inductor"),
    ("torch", "bfloat16", "inductor"),
]


def check_with_clocks(words):
    from lockstep.cli.main import main
    from lockstep.engine.referee import Referee

    seconds, audit = [], Referee.rule_on_every_op

    def timed(*args):
        start = time.monotonic()
        ruling = audit(*args)
        seconds.append(time.monotonic() - start)
        return ruling

    Referee.rule_on_every_op = timed
    sys.argv[1:] = words
    status = main()
    print(json.dumps(seconds))
    return status


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--match", default="", help="A pattern for `onnx minilm float32`.")
    parser.add_argument("--folder", type=Path, default=scratch, help="Keep the models here.")
    options = parser.parse_args()
    print("| Source | Model | Type | Exit | Stated, s | No tolerance | Audit, over that |")
    print("|---" * 7 + "|")
    for source, dtype, backend in ROUTES:
        for name in (
            n for n in published.NAMES if re.search(options.match, f"{source} {n} {dtype}")
        ):
            model = published.saved(options.folder, source, name, dtype)
            words = Path(__file__).absolute(), "check", model, f"--inputs={model}.npz"
            stated, run = (
                measure(*words, f"--target_backends={backend}", flag, watches_memory=False)
                for flag in ("--atol=1e9", "--audit")
            )
            print(*(own.output for own in (stated, run) if own.status), end="", file=sys.stderr)
            audits = json.loads(re.findall(r"^\[.*\]$", run.output, re.MULTILINE)[-1])
            plain = run.seconds - sum(audits)
            if run.status == 1:  # It has also written a bundle, and looked for the cause.
                plain = measure(
                    *words, f"--target_backends={backend}", watches_memory=False
                ).seconds
            print(
                f"| {source} | {name} | {dtype} | {run.status} | {stated.seconds:.1f} | "
                f"{plain / stated.seconds:.2f}x | {1 + sum(audits) / plain:.1f}x |",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["check"]:
        sys.exit(check_with_clocks(sys.argv[1:]))
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
