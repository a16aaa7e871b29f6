"""Checks what a runner sends back. A device is not trusted to send what it should."""

from collections.abc import Callable, Mapping
from typing import Any

from lockstep.backends.remote.link import printable
from lockstep.backends.wire import InvalidMessage, Limits

LIMITS = Limits(header_bytes=64 << 20, array_bytes=8 << 30)
"""Of one reply."""

MAX_TEXT = 64 << 10

Pattern = Any
"""A type, `[pattern]` for a list of any length, a tuple of patterns for a list of that length, a
dict of patterns, or a function that returns the checked value. A key that ends in `?` may be
missing, and the key `str` stands for any text."""


def checked(value: Any, pattern: Pattern, name: str = "the reply") -> Any:
    """The parts of `value` that the pattern names. Raises `InvalidMessage` if it does not fit."""
    if pattern is str and isinstance(value, str):
        return printable(value[:MAX_TEXT])
    if pattern is float and type(value) in (int, float) and not 1e308 < abs(value) < float("inf"):
        return float(value)
    if isinstance(pattern, type):
        if type(value) is pattern and pattern is not float:
            return value
    elif isinstance(pattern, list | tuple):
        if isinstance(value, list):
            own = pattern * len(value) if isinstance(pattern, list) else pattern
            if len(own) == len(value):
                return [checked(*pair, name) for pair in zip(value, own, strict=True)]
    elif not isinstance(pattern, Mapping):
        return pattern(value, name)
    elif isinstance(value, dict):
        if str in pattern:
            return {checked(k, str): checked(v, pattern[str], name) for k, v in value.items()}
        keys = ((key.rstrip("?"), own) for key, own in pattern.items())
        wanted = ((key, own) for key, own in keys if key in value or key in pattern)
        return {key: checked(value.get(key, ...), own, key) for key, own in wanted}
    raise InvalidMessage(f"{name} is missing, or of the wrong type")


def where(pattern: Pattern, holds: Callable[[Any], object]) -> Pattern:
    def check(value: Any, name: str) -> Any:
        if not holds(value := checked(value, pattern, name)):
            raise InvalidMessage(f"{name} has a value that it cannot have")
        return value

    return check


def optional(pattern: Pattern) -> Pattern:
    return lambda value, name: None if value is None else checked(value, pattern, name)


FAILURE = {
    "stage": where(str, ("unavailable", "compile", "run").__contains__),
    "summary": str,
    "log": str,
    "op": optional(str),
}
FACTS = {"notes": [str], "known_limits": [str], "cautions": [str], "scheme": str, "untested": str}
MACHINE = {
    **dict.fromkeys(["host", "architecture", "cpu", "cpuinfo", "emulator"], str),
    "features": [str],
    "memory_bytes": int,
    "has_ml_dtypes": bool,
}
SECONDS = {"seconds": where(float, lambda seconds: 0 < seconds < 1e9)}
