"""Where a function is on disk, in the terms that a converter is given."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

SHAPES = " (shapes)"
"""With this after its name, an output gives the shapes of the items of a file's sequence."""


@dataclass(frozen=True)
class Source:
    kind: Literal["saved_model", "keras", "tf_keras", "frozen_graph", "onnx", "tflite", "converted"]
    path: str
    stamp: str
    """What `stamp_of` gave when the model was loaded."""
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    """The file's own names for the function's flat arguments and results, in order."""
    signature: str = ""
    tags: tuple[str, ...] = ()
    allow_code: bool = False

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Source:
        lists = {key: tuple(data[key]) for key in ("inputs", "outputs", "tags")}
        return cls(**{**data, **lists})

    @property
    def is_unchanged(self) -> bool:
        return stamp_of(Path(self.path)) == self.stamp


def files_of(path: Path) -> list[Path]:
    """The model's own files. A SavedModel's folder may hold others, such as logs."""
    if not path.is_dir():
        return [path]
    patterns = "saved_model.pb*", "variables/*", "assets/**/*", "config.json", "model.weights.*"
    return sorted(file for pattern in patterns for file in path.glob(pattern) if file.is_file())


def start_of(file: Path) -> bytes:
    """Enough of a file to tell what kind it is."""
    with file.open("rb") as opened:
        return opened.read(200)


_OTHER_FILES = {
    rb"$": "empty. Write it again",
    rb"....TFL3": "a TFLite model. Name it .tflite",
    rb"\x08.\x12": "an ONNX model. Name it .onnx",
    rb"\x89HDF|PK\x03\x04": "a Keras file or an archive. Convert or unpack it first",
    rb"version https://git-lfs": "only a Git LFS pointer. Run: git lfs pull",
    rb"\s*<(?:!doctype )?html": "a web page. Download the file that the page links to",
}


def why_unreadable(file: Path | str, kind: str, error: str, start: bytes | None = None) -> str:
    """The message for a file that cannot be parsed as this kind of model."""
    start = start_of(Path(file)) if start is None else start
    cause = f"{error.rstrip('.')}. It may be damaged or cut short: copy it again."
    for pattern, other in _OTHER_FILES.items():
        if re.match(pattern, start, re.DOTALL | re.IGNORECASE) and kind not in other:
            cause = f"it is {other}."
    return f"{file} is no whole {kind} model: {cause}"


def stamp_of(path: Path) -> str:
    """Changes when the model is saved again. Empty if it is gone."""
    try:
        found = [os.stat(file) for file in files_of(path)]
    except OSError:
        return ""
    return f"{sum(s.st_size for s in found)} {max((s.st_mtime_ns for s in found), default=0)}"
