"""Counts the gate's answers for a build against itself, and against a planted 20% slowdown.

Usage: python benchmarks/gate/run.py [RUNS]

Each run is the command with its default settings, and new workers. Against itself every run has
all of OPS, so any one can raise a false alarm. With the slowdown a run has one, each in turn, so no
other can catch it.
"""

import collections
import contextlib
import io
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from lockstep.cli.main import main as lockstep

OPS = ["matmul", "add", "conv2d", "softmax", "reduce_sum"]
ANSWERS = {0: "passes", 1: "fails", 3: "cannot tell"}


def gate(candidate, ops):
    arguments = "--baseline=iree_llvmcpu", f"--candidate={candidate}", f"--ops={ops}", "--json"
    with (
        contextlib.redirect_stdout(out := io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        status = lockstep(["gate", *arguments, f"--source_dir={Path.cwd()}"])
    rows = json.loads(out.getvalue())["gate"]["benchmarks"]
    tries = (f"{r['op']} {' '.join(f'{a - 1:+.1%}' for a in r['attempts'])}" for r in rows)
    print(f"{candidate} {ANSWERS[status]}: {', '.join(tries)}", file=sys.stderr)
    return status


def main(runs):
    plugin = json.dumps(f"{Path(__file__).absolute().with_name('slowed.py')}:Slowed")
    table = [
        "| Candidate | Passes | Fails | Cannot tell | Seconds a run |",
        "|---|---|---|---|---|",
    ]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("lockstep.toml").write_text(f"[backends.slowed]\nclass = {plugin}\n")
        for title, candidate, ops in (
            ("The same build", "iree_llvmcpu", [",".join(OPS)] * runs),
            ("20% slower", "slowed", [OPS[run % len(OPS)] for run in range(runs)]),
        ):
            started = time.monotonic()
            counts = collections.Counter(gate(candidate, own) for own in ops)
            cells = [
                *(counts[status] for status in ANSWERS),
                f"{(time.monotonic() - started) / runs:.1f}",
            ]
            table.append(f"| {title} | {' | '.join(map(str, cells))} |")
    print(*table, sep="\n")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
