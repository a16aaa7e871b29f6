"""Reduces the wrong results that `op_samples.py` left in a folder, and prints their scoreboard.

python benchmarks/pytorch/scoreboard.py FOLDER >docs/evidence/pytorch-scoreboard.md
"""

import collections
import contextlib
import io
import json
import re
import shutil
import sys
from pathlib import Path

import op_samples
from op_samples import BACKENDS

from lockstep.cli.main import main as lockstep

INTRODUCTION = """# PyTorch scoreboard

[`scoreboard.py`](../../benchmarks/pytorch/scoreboard.py) writes this page from
[PyTorch's op samples](pytorch.md#op-samples), for the versions in `constraints.txt`. An entry is
for three samples of one op:

- **agrees:** rounding explains each difference from eager PyTorch;
- **unsupported:** the export, the converter or the runtime refuses some sample;
- **wrong:** a result differs by more than rounding, or has another shape or type;
- **crash:** the backend crashes or hangs;
- **undefined:** a result differs where PyTorch leaves it open, such as the order of equal values;
- **undecided:** the result is random, or the referee cannot tell;
- **not compared:** the op has no defined result, or Lockstep does not take its arguments.
"""
KINDS = re.findall(r"\*\*(.*):\*\*", INTRODUCTION)
FAULTS = "wrong", "crash"


def reduced(folder, op, backend):
    """What `lockstep reduce --json` says. It is kept, with the script that shows the fault."""
    if not (answer := folder / "reduced" / f"{op}-{backend}" / "answer.json").exists():
        shutil.copytree(folder / "bundles" / op, answer.parent, dirs_exist_ok=True)
        flags = f"--target_backends={backend}", "--time_budget=1", "--backend_timeout=60", "--json"
        with contextlib.redirect_stdout(printed := io.StringIO()):
            lockstep(["reduce", str(answer.parent), *flags])
        answer.write_text(printed.getvalue() or "{}")
    return json.loads(answer.read_text())


def symptom(text):
    if found := re.search(r"(?<=has the )wrong \w+: \S+|SIG\w+|No answer", text):
        return found[0]
    found = re.search(r"^ +\[[\d, ]*\] +(\S+) +(\S+)", text, re.MULTILINE)
    return f"{found[2]} for {found[1]}" if found else ""


def described(answer):
    ops = [
        own["type"].removeprefix("aten.").removesuffix(".default") for own in answer.get("ops", ())
    ]
    step = re.search(r"[Tt]he ([\w' ]+) is at fault", answer.get("whose_bug", ""))
    return (
        (", ".join(ops) if len(ops) <= 3 else f"{len(ops)} ops") or "not reduced",
        symptom("\n".join(answer.get("details", ()))),
        step[1] if step else "",
        "yes" if "shows the fault" in answer.get("script", "") else "no",
    )


def table(head, rows):
    print(f"| {' | '.join(head)} |", "|---" * len(head) + "|", sep="\n")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")


def main():
    folder = Path(sys.argv[1])
    rows = op_samples.rows_of(folder)
    kinds = {op: [rows[name][op]["kind"] for name in BACKENDS] for op in sorted(rows[BACKENDS[-1]])}
    counts = [collections.Counter(own) for own in zip(*kinds.values(), strict=True)]
    print(INTRODUCTION)
    table([f"Of {len(kinds)} ops", *BACKENDS], ([k, *(own[k] for own in counts)] for k in KINDS))
    for at, backend in enumerate(BACKENDS):
        if ops := [op for op, own in kinds.items() if own[at] in FAULTS]:
            print(f"\n## Wrong results and crashes on `{backend}`\n")
            head = "Op", "Reduced to", "It gives", "Step at fault", "A script shows it alone"
            table(head, ([op, *described(reduced(folder, op, backend))] for op in ops))
    print("\n## Every op\n")
    shown = {op: [f"**{k}**" if k in FAULTS else k for k in own] for op, own in kinds.items()}
    table(["Op", *BACKENDS], ([f"`{op}`", *own] for op, own in shown.items()))


if __name__ == "__main__":
    main()
