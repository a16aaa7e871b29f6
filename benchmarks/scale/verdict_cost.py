"""Measures what the referee and `--audit` add to `lockstep check`, on published models.

    python benchmarks/scale/verdict_cost.py [--match="onnx minilm float32"] [--folder=DIR]

Each row is one command with `--audit` and empty caches, and clocks on the referee and the audit.
Less the audit, its time is that of a plain check. Less both, it is that of a stated tolerance.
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

    seconds = {"rule": 0.0, "rule_on_every_op": 0.0}
    for name in seconds:

        def timed(*args, name=name, method=getattr(Referee, name)):  # noqa: B008
            start = time.monotonic()
            ruling = method(*args)
            seconds[name] += time.monotonic() - start
            return ruling

        setattr(Referee, name, timed)
    sys.argv[1:] = words
    status = main()
    print(json.dumps([*seconds.values()]))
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
            flags = f"--inputs={model}.npz", f"--target_backends={backend}", "--audit"
            run = measure(Path(__file__).absolute(), "check", model, *flags, watches_memory=False)
            print(run.output * bool(run.status), end="", file=sys.stderr)
            referee, audit = json.loads(re.findall(r"^\[.*\]$", run.output, re.MULTILINE)[-1])
            plain = run.seconds - audit
            print(
                f"| {source} | {name} | {dtype} | {run.status} | {plain - referee:.1f} | "
                f"{plain / (plain - referee):.2f}x | {run.seconds / plain:.1f}x |",
                flush=True,
            )


if __name__ == "__main__":
    if sys.argv[1:2] == ["check"]:
        sys.exit(check_with_clocks(sys.argv[1:]))
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
