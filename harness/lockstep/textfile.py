"""Reads the small text files that users type, however their editor saved them."""

import codecs
from pathlib import Path

from lockstep.errors import UsageError

MAX_CONFIG_BYTES = 16 << 20


def read_text(path: Path, limit: int = MAX_CONFIG_BYTES) -> str:
    """The file's text with `\\n` line ends. UTF-8 and UTF-16 may start with a byte-order mark."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise UsageError(f"{path} is larger than the limit of {limit >> 20} MiB.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
