"""Print the op corpus's cases, its scoreboard, or known-failure entries for a run's failures."""

import argparse
from pathlib import Path

from lockstep import console
from lockstep.cli.arguments import print_json
from lockstep.corpus import known, ops
from lockstep.errors import UsageError
from lockstep.record import results
from lockstep.record.results import Status
from lockstep.settings import Settings

OPTIONS = ()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", help="The ops whose cases to list (default: all).")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--scoreboard", action="store_true", help="Print the op-by-backend scoreboard as Markdown.")
    add("--propose_failures", type=Path, metavar="RESULTS", help="Print entries for its failures.")


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    if arguments.json and (arguments.scoreboard or arguments.propose_failures):
        raise UsageError("--json is for the list of cases. Leave it out.")
    if arguments.scoreboard:
        print(known.to_markdown(), end="")
    elif arguments.propose_failures:
        found = results.read(arguments.propose_failures)
        print(known.propose(found) or "# No case failed.\n", end="")
        if found.with_status(Status.UNDECIDED) and not found.with_status(Status.FAILED):
            return 3
    else:
        cases = [case for op in ops.named(" ".join(arguments.names) or "all") for case in op.cases]
        failing = {
            c.name: {b: e.stage for b, e in known.by_case().get(c.name, {}).items()} for c in cases
        }
        if arguments.json:
            listed = [{"name": c.name, "call": c.op.call, "fails": failing[c.name]} for c in cases]
            print_json(cases=listed)
        else:
            rows = [
                [n, ", ".join(f"{b}: {s}" for b, s in own.items())] for n, own in failing.items()
            ]
            print(*console.table([["case", "known failures"], *rows]), sep="\n")
    return 0
