"""Finds the line of the user's code that created each op."""

import functools
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

from lockstep.ir.ops import Site

_FRAMEWORKS = tuple(
    f"{os.sep}{name}{os.sep}"
    for name in """_pytest absl equinox flax haiku jax jaxlib keras optax optree pluggy tensorflow
    tf_keras torch""".split()
)
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep

_SOURCES = ".py", ".mlir"
_MAX_SOURCE_BYTES, _MAX_CODE_LENGTH = 64 << 20, 200


@functools.cache
def is_users(file: str) -> bool:
    if (
        file.startswith(("<frozen", "<eval_with_key", "<lockstep>", _PACKAGE))
        or "__autograph_generated_file" in file
    ):
        return False
    _, installed, rest = file.rpartition("-packages")
    if installed:
        return not rest.startswith(_FRAMEWORKS)
    return not file.startswith(_STDLIB)


def site_among(frames: Iterable[tuple[str, int]]) -> Site | None:
    """The innermost line outside the frameworks, of those that an op was made from.

    A program may come from anyone, and name any file. So only source files are read.
    """
    for file, line in frames:
        if file.startswith(_PACKAGE):
            break
        if is_users(file):
            is_source = file.lower().endswith(_SOURCES) and os.path.isfile(file)
            is_source = is_source and os.path.getsize(file) <= _MAX_SOURCE_BYTES
            code = linecache.getline(file, line) if is_source or file in linecache.cache else ""
            return Site(_shorten(file), line, code.strip()[:_MAX_CODE_LENGTH])
    return None


def calling_file() -> Path | None:
    """The file of the user's that called into Lockstep. `None` in a notebook or at a prompt."""
    frames = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    file = next((name for name in frames if not name.startswith(_PACKAGE)), "")
    return Path(file).absolute() if os.path.isfile(file) and "ipykernel" not in file else None


def raised_at(error: BaseException) -> str:
    """` at file:line`, for the innermost line of the user's that an error came through."""
    stack = traceback.extract_tb(error.__traceback__)  # A tracer may make a lambda with `eval`.
    frames = [
        (f.filename, f.lineno) for f in stack if (f.filename, f.name) != ("<string>", "<lambda>")
    ]
    # AutoGraph gives the lines of the code that it converted in the message instead.
    frames += re.findall(r'File "([^"]+)", line (\d+)', str(error))
    users = [f" at {_shorten(file)}:{line}" for file, line in frames if is_users(file)]
    return users[-1] if users else ""


def _shorten(file: str) -> str:
    return file.removeprefix(os.getcwd() + os.sep)
