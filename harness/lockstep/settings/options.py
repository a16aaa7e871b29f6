"""The options, as one table. absl flags, pytest options, the command line, environment variables
and `lockstep.toml` are all derived from it, so they cannot drift apart."""

import math
import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.errors import UsageError, unknown

BACKENDS_VARIABLE = "IREE_TEST_BACKENDS"

Parser = Callable[[Any, Path], Any]
"""Turns what the user typed into a value. Relative paths start from the given folder."""


def text(value: Any, base: Path) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike):
        raise UsageError(f"Expected text, not {value!r}.")
    if "\0" in str(value):
        raise UsageError(f"{value!r} holds a NUL character. Take it out.")
    return str(value).strip()


def name(value: Any, base: Path) -> str:
    return text(value, base).lower()


def words(typed: str | Sequence[str] | None) -> list[str]:
    """A list as people type it, with commas or spaces. Repeats are dropped."""
    return list(
        dict.fromkeys(typed.replace(",", " ").split() if isinstance(typed, str) else typed or ())
    )


def names(value: Any, base: Path) -> tuple[str, ...]:
    """Backend names. Spaces, letter case, repeats and stray commas do not matter."""
    items = value if isinstance(value, list | tuple) else [value]
    found = [part for item in items for part in words(name(item, base))]
    if not found:
        raise UsageError("It names no backend. Write, for example, tf,iree_interpreter.")
    return tuple(dict.fromkeys(found))


def tag(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[^\W_][\w.-]*", value):
        raise UsageError(f"A tag is a word of letters, digits, _, . and -, not {value!r}.")
    return value


def path(value: Any, base: Path) -> Path:
    return Path(os.path.abspath(base / os.path.expanduser(text(value, base))))


def program(value: Any, base: Path) -> str:
    """A path to an executable, or a bare name to look up on PATH."""
    typed = text(value, base)
    return str(path(typed, base)) if os.sep in typed or (base / typed).is_file() else typed


def shell_words(typed: str, origin: str = "") -> list[str]:
    try:
        return shlex.split(typed)
    except ValueError as error:
        raise UsageError(f"{origin}{error}. Quote it as in a shell.") from None


def read_sizes(typed: str) -> tuple[int, ...] | None:
    """`8,784`, `8x784` or `(8, 784)`. `None` for anything else."""
    parts = [part for part in re.split(r"[\sx,()\[\]]+", typed.lower()) if part]
    return tuple(map(int, parts)) if all(re.fullmatch("[0-9]{1,10}", n) for n in parts) else None


def read_ends(typed: str) -> tuple[float, float] | None:
    """`0,255`, `0:255`, `0..255` or `(0, 255)`. `None` for anything but a finite range."""
    try:
        low, high = map(float, re.split(r"[,:]|\.\.", typed.strip("()[] ")))
    except ValueError:
        return None
    return (low, high) if low <= high and math.isfinite(high - low) else None


def arguments(value: Any, base: Path) -> tuple[str, ...]:
    if isinstance(value, list | tuple):
        return tuple(text(item, base) for item in value)
    split = shell_words(text(value, base))
    # absl's list flags are comma-separated, so people write these that way too.
    return tuple(part for word in split for part in re.split(r",(?=--|$)", word) if part)


def command(value: Any, base: Path) -> list[str]:
    """A program and its arguments, as a list or as a shell would split them."""
    typed = shell_words(value) if isinstance(value, str) else value
    if not (isinstance(typed, list | tuple) and typed and text(typed[0], base)):
        raise UsageError(f'Expected a command such as ["ssh", "board"], not {value!r}.')
    for word in typed:
        text(word, base)
    first = program(typed[0], base) if os.sep in str(typed[0]) else text(typed[0], base)
    return [first, *map(str, typed[1:])]


def positive(value: Any, base: Path) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 < number < math.inf:
        raise UsageError(f"Expected a number above zero, not {value!r}.")
    return number


_UNITS = {"m": 1e6, "g": 1e9, "t": 1e12, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def memory_size(value: Any, base: Path) -> float:
    """In bytes. A bare number could be in any unit, so it is refused."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) *([mgt]i?)b?", str(value).strip().lower())
    if not (found and float(found[1])):
        raise UsageError(f"Expected a size with its unit, such as 16GB or 500MB, not {value!r}.")
    return float(found[1]) * _UNITS[found[2]]


def boolean(value: Any, base: Path) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "1", "yes", "on", "false", "0", "no", "off"):
        raise UsageError(f"Expected true or false, not {value!r}.")
    return word in ("true", "1", "yes", "on")


def one_of(*choices: str) -> Parser:
    def parse(value: Any, base: Path) -> str:
        if name(value, base) not in choices:
            raise UsageError(unknown("value", str(value), choices))
        return name(value, base)

    return parse


@dataclass(frozen=True)
class Option:
    name: str
    parse: Parser
    help: str

    @property
    def variable(self) -> str:
        if self.name == "target_backends":
            return BACKENDS_VARIABLE
        return f"LOCKSTEP_{self.name.upper()}"

    @property
    def is_switch(self) -> bool:
        return self.parse is boolean

    def read(self, value: Any, base: Path, origin: str) -> Any:
        try:
            return self.parse(value, base)
        except UsageError as error:
            raise UsageError(f"{origin}: {error}") from None


OPTIONS = {
    option.name: option
    for option in (
        Option("target_backends", names, "Backends to run, separated by commas."),
        Option("reference_backend", name, "The backend that the others are compared with."),
        Option("backend_timeout", positive, "Seconds that one compile or one run may take."),
        Option("memory_limit", memory_size, "The memory that a run may use, such as 16GB."),
        Option("artifacts_dir", path, "The folder that receives failures/."),
        Option("cache_dir", path, "The folder that holds compiled programs."),
        Option("cache_megabytes", positive, "The size that the compile cache is kept within."),
        Option("iree_compile", program, "The iree-compile to use instead of the installed one."),
        Option("iree_compile_flags", arguments, "More flags for iree-compile, as in a shell."),
        Option(
            "iree_weights",
            one_of("argument", "constant"),
            "argument: pass weights at run time. constant: embed them in the program.",
        ),
        Option(
            "iree_shapes",
            one_of("static", "dynamic"),
            "static: compile for each call's shapes. dynamic: compile once, from the signature.",
        ),
        Option("vulkan_device", text, "The Vulkan device: its number, or part of its name."),
        Option("locate", boolean, "Find the op at fault as soon as a test fails."),
        Option("dump_config", path, "A JSON file that switches tensor dumps on."),
        Option("capture_crash_reproducer", boolean, "Write MLIR's reproducer of a compile error."),
        Option("log_all_traces", boolean, "Print every call that compare_backends compares."),
        Option("summarize", boolean, "Abbreviate large arrays in those logs."),
        Option("strict", boolean, "Fail comparisons that cannot fail, instead of warning."),
        Option("audit", boolean, "Also judge every op on the backend's own inputs to it."),
        Option("referee_timeout", positive, "Seconds that the referee may take for one call."),
        Option("full_tests", boolean, "Add the slow tests, and all of the op corpus."),
    )
}


def peek(typed: Sequence[str]) -> dict[str, str]:
    """The options among a script's arguments, read as absl will read them."""
    found = {}
    for word, following in zip(typed, [*typed[1:], ""], strict=False):
        key, equals, value = word.lstrip("-").partition("=")
        if word.startswith("-") and key in OPTIONS:
            found[key] = value if equals else "true" if OPTIONS[key].is_switch else following
    return found
