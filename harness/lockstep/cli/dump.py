"""Compare two tensor dumps op by op, and mark where the error first jumps."""

import argparse
import dataclasses
import json
import math
from pathlib import Path

from lockstep.settings import Settings

OPTIONS = ()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("diff",))
    parser.add_argument("a", type=Path, help="One backend's dump, such as dump/tf.")
    parser.add_argument("b", type=Path, help="The dump to compare with it.")


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    from lockstep.record.dump_diff import diff  # It imports ml_dtypes, which takes a second.

    rows = diff(arguments.a, arguments.b)
    jump = next((row for row in rows if row.first_jump), None)
    if arguments.json:
        ops = [
            {k: None if v == math.inf else v for k, v in dataclasses.asdict(r).items()}
            for r in rows
        ]
        print(json.dumps({"format_version": 1, "ops": ops}, indent=2))
        return int(bool(jump))
    labels = [f"{row.op_type} {row.op_name}:{row.slot}" for row in rows]
    width = max(map(len, labels))
    print(f"iteration  graph  {'op':<{width}}  max error  relative")
    for row, label in zip(rows, labels, strict=True):
        mark = "  <- first jump" * row.first_jump
        errors = f"{row.max_abs:9.1e}  {row.relative:8.1e}"
        print(f"{row.iteration:>9}  {row.graph:>5}  {label:<{width}}  {errors}{mark}")
    if jump:
        where = f" at {jump.source}" if jump.source else ""
        op = f'{jump.op_type} "{jump.op_name}"{where}'
        print(f"\nThe error first jumps in iteration {jump.iteration}, in {op}.")
    else:
        print("\nThe error never jumps.")
    return int(bool(jump))
