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
    # It imports ml_dtypes, which takes a second.
    from lockstep.record.dump_diff import NO_ROUNDING, diff

    rows = diff(arguments.a, arguments.b)
    jump = next((row for row in rows if row.first_jump), None)
    # An error can also grow large by steps that are each too small to be a jump.
    large = next((row for row in rows if row.relative > NO_ROUNDING), None)
    status = 1 if jump else 3 if large else 0
    if arguments.json:
        ops = [
            {k: None if v == math.inf else v for k, v in dataclasses.asdict(r).items()}
            for r in rows
        ]
        print_json(ops=ops)
        return status
    table = [("iteration", "graph", "op", "max error", "relative", "")]
    for r in rows:
        errors = f"{r.max_abs:.1e}", f"{r.relative:.1e}", "<- first jump" * r.first_jump
        table.append((str(r.iteration), str(r.graph), f"{r.op_type} {r.op_name}:{r.slot}", *errors))
    print(*console.table(table), sep="\n")
    if jump:
        where = f" at {jump.source}" if jump.source else ""
        op = f'{jump.op_type} "{jump.op_name}"{where}'
        print(f"\nThe error first jumps in iteration {jump.iteration}, in {op}.")
    elif large:
        print(
            f"\nCannot tell: the error never jumps, but grows to {large.relative:.0%} by "
            f'{large.op_type} "{large.op_name}". Run the test with --audit to judge each op.'
        )
    else:
        print("\nThe error never jumps.")
    return status
