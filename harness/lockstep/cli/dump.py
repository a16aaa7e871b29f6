"""Compare two tensor dumps op by op, and mark where the error first jumps."""

import argparse
import dataclasses
import math
from pathlib import Path

from lockstep import console
from lockstep.cli.arguments import print_json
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
        print_json(ops=ops)
        return int(bool(jump))
    table = [("iteration", "graph", "op", "max error", "relative", "")]
    for r in rows:
        errors = f"{r.max_abs:.1e}", f"{r.relative:.1e}", "<- first jump" * r.first_jump
        table.append((str(r.iteration), str(r.graph), f"{r.op_type} {r.op_name}:{r.slot}", *errors))
    print(*console.table(table), sep="\n")
    if jump:
        where = f" at {jump.source}" if jump.source else ""
        op = f'{jump.op_type} "{jump.op_name}"{where}'
        print(f"\nThe error first jumps in iteration {jump.iteration}, in {op}.")
    else:
        print("\nThe error never jumps.")
    return int(bool(jump))
