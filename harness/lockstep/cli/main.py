"""Parses the command line, and turns errors into exit codes."""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence

import lockstep
from lockstep.cli import (
    backends,
    bench,
    cache,
    check,
    dump,
    gate,
    locate,
    ops,
    reduce,
    replay,
    report,
    test,
)
from lockstep.errors import UsageError
from lockstep.settings import resolve
from lockstep.settings.options import OPTIONS

_COMMANDS = {
    "backends": backends,
    "check": check,
    "test": test,
    "report": report,
    "replay": replay,
    "locate": locate,
    "reduce": reduce,
    "bench": bench,
    "gate": gate,
    "ops": ops,
    "dump": dump,
    "cache": cache,
}

_TAKE_DASHES = ("--range", "--iree_compile_flags", "--test_tag_filters", "--test_arg")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lockstep",
        description="Tests whether a TensorFlow model computes the same thing on every backend.",
    )
    parser.add_argument("--version", action="version", version=lockstep.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.add_argument("--json", action="store_true", help="Print the result as JSON.")
        module.add_arguments(command)
        for option in module.OPTIONS:
            action = "store_true" if OPTIONS[option].is_switch else "store"
            command.add_argument(
                f"--{option}", action=action, default=None, help=OPTIONS[option].help
            )
    words = sys.argv[1:] if argv is None else argv
    arguments = parser.parse_args(_join_values(words))
    arguments.typed = shlex.join(["lockstep", *words])
    try:
        return int(_COMMANDS[arguments.command].run(arguments, resolve(vars(arguments))))
    except UsageError as error:
        print(f"lockstep: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As in `lockstep bench --list_ops | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130


def _join_values(words: Sequence[str]) -> list[str]:
    """argparse would take the value in `--range -1,1` for a flag of its own."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in _TAKE_DASHES:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined
