"""Reads the small text files that users type, however their editor saved them."""

import contextlib
import io
import json
import sys
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from lockstep.errors import UsageError

MAX_CONFIG_BYTES = 16 << 20


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    """UTF-8 or UTF-16, with or without a byte-order mark. Every line end is read as `\\n`."""
    try:
        with path.open("rb") as file:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end].decode(errors="replace")
        raise UsageError(f"{path} is not UTF-8, at {near!r}. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:  # The second is for a name that no file can have.
        cause = getattr(error, "strerror", error)
        raise UsageError(f"Cannot read {path}: {cause}. Check the path.") from None


def read_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    with _opened(path) as file:
        text = file.read(limit + 1)
    if len(text) > limit:
        raise UsageError(f"{path} is larger than the limit of {limit >> 20} MiB.")
    return text


def read_lines(path: Path) -> Iterator[str]:
    """For a file of any size."""
    with _opened(path) as file:
        while 0 < len(line := file.readline(MAX_CONFIG_BYTES + 1)) <= MAX_CONFIG_BYTES:
            yield line
    if line:
        raise UsageError(f"{path} has a line of over {MAX_CONFIG_BYTES >> 20} MiB.")


def read_json(path: Path, limit: int = MAX_CONFIG_BYTES) -> Any:
    """A repeated key is an error, where `json` would keep its last value."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(table := dict(pairs)) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise UsageError(f"{path} gives the key {key!r} twice. Keep one of them.")
        return table

    text = read_text(path, limit)
    return _parse(path, "JSON", lambda: json.loads(text, object_pairs_hook=unique))


def parse_toml(path: Path, text: str) -> Any:
    def load() -> Any:
        data = tomllib.loads(text)
        # Python reads a hexadecimal integer of any length, and raises only when it is printed.
        repr(data)
        return data

    return _parse(path, "TOML", load)


def _parse(path: Path, language: str, load: Callable[[], Any]) -> Any:
    try:
        return load()
    except UsageError:
        raise
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        problem = f"is not valid {language}: {error}."
    except RecursionError:
        problem = "nests its values too deeply. Remove the extra brackets."
    except ValueError:
        problem = f"has a number of more than {sys.get_int_max_str_digits()} digits. Shorten it."
    raise UsageError(f"{path} {problem}")
