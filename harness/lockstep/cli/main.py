"""Parses the command line, and turns errors into exit codes."""

import argparse
import contextlib
import gc
import importlib
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lockstep.cli.arguments import BACKEND_OPTIONS
from lockstep.console import progress
from lockstep.errors import UsageError
from lockstep.record.overwriting import check_outputs
from lockstep.settings import Settings, resolve
from lockstep.settings.options import OPTIONS
from lockstep.version import __version__

_COMMANDS = """backends check pack test report replay locate reduce bisect bench gate fuzz ops dump
    device setup cache""".split()


def _command(name: str) -> tuple[Any, ...]:
    """Its description, what adds its flags, the settings that it takes, and what runs it.

    Importing all the commands would take longer than checking a small file.
    """
    is_on_bundle = name in ("replay", "locate", "reduce")
    module = importlib.import_module(f"lockstep.cli.{'debugging' if is_on_bundle else name}")
    if not is_on_bundle:
        return module.__doc__, module.add_arguments, module.OPTIONS, module.run
    add_arguments = module.add_reduce_arguments if name == "reduce" else module.add_bundle
    return (run := getattr(module, name)).__doc__, add_arguments, BACKEND_OPTIONS, run


_REPORTS = "--results", "--junit_xml"

# The arguments that a command writes to, and those that it reads. `check` and `pack` have more,
# which their `CheckRequest` looks after, as it does for the Python API.
_PATHS = {
    "check": (_REPORTS, ("model", "--inputs", "--candidate", "--labels")),
    "test": (_REPORTS, ()),
    "gate": (_REPORTS, ("--changed_files",)),
    "report": (("--output", "--markdown", "--junit_xml"), ("results", "--baseline")),
    "bench": (("--results",), ("target", "--inputs", "--candidate")),
    "fuzz": (("--out",), ("source", "--inputs", "--baseline")),
}

_TAKE_DASHES = (
    "--range",
    "--image_scale",
    "--iree_compile_flags",
    "--test_tag_filters",
    "--test_arg",
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="lockstep",
        description="Tests whether a model computes the same thing on every backend.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    words = sys.argv[1:] if argv is None else argv
    for name in [word for word in words[:1] if word in _COMMANDS] or _COMMANDS:
        text, add_arguments, options, run = _command(name)
        command = commands.add_parser(name, help=text, description=text)
        command.set_defaults(run=run)
        command.add_argument("--json", action="store_true", help="Print the result as JSON.")
        command.add_argument(
            "--verbose", action="store_true", help="Show all that TensorFlow prints."
        )
        add_arguments(command)
        for option in options:
            action = "store_true" if OPTIONS[option].is_switch else "store"
            command.add_argument(
                f"--{option}", action=action, default=None, help=OPTIONS[option].help
            )
    if argv is None:
        gc.freeze()  # Otherwise each collection, and the exit, goes through all the modules.
    arguments = parser.parse_args(_join_values(words))
    arguments.owns_process = argv is None
    arguments.typed = shlex.join(["lockstep", *words])
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0" if arguments.verbose else "3")
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(progress.clear)
            settings = resolve(vars(arguments))
            _check_paths(arguments, settings)
            return int(arguments.run(arguments, settings))
    except UsageError as error:
        print(f"lockstep: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # As in `lockstep bench --list_ops | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130


def _check_paths(arguments: argparse.Namespace, settings: Settings) -> None:
    """Expands the `~` that a shell leaves in `--results=~/r.json`, and guards the inputs."""
    given = vars(arguments)
    written, read = _PATHS.get(arguments.command, ((), ()))
    named = {flag.lstrip("-") for flag in (*written, *read)}
    for name, value in given.items():
        if isinstance(value, Path) or (name in named and isinstance(value, str)):
            given[name] = type(value)(os.path.expanduser(value))
    files = {flag: given[flag.lstrip("-")] for flag in written}
    if any(files.values()):
        values = ((flag, given[flag.lstrip("-")]) for flag in read)
        inputs = [(flag, x) for flag, v in values for x in (v if isinstance(v, list) else [v])]
        check_outputs(files, inputs, settings, runs_code=arguments.command == "test")


def _join_values(words: Sequence[str]) -> list[str]:
    """argparse would take the value in `--range -1,1` for a flag of its own."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in _TAKE_DASHES:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined
