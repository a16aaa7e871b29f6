"""Reads the small text files that users type, however their editor saved them."""

import codecs
import json
import sys
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lockstep.errors import UsageError

MAX_CONFIG_BYTES = 16 << 20


def read_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    """The file's text with `\\n` line ends. UTF-8 and UTF-16 may start with a byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:  # The second is for a name that no file can have.
        cause = getattr(error, "strerror", error)
        raise UsageError(f"Cannot read {path}: {cause}. Check the path.") from None
    if len(data) > limit:
        raise UsageError(f"{path} is larger than the limit of {limit >> 20} MiB.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a file of any size, in the same encodings, each with its own line end."""
    try:
        with path.open("rb") as start:
            wide = start.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if wide else "utf-8-sig", newline="") as file:
            while line := file.readline(MAX_CONFIG_BYTES + 1):
                if len(line) > MAX_CONFIG_BYTES:
                    raise UsageError(f"{path} has a line of over {MAX_CONFIG_BYTES >> 20} MiB.")
                yield line
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8. Save it as UTF-8.") from None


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
