"""A bundle's `bundle.json`: its version, and a checksum of every file that belongs to it."""

import contextlib
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from lockstep.errors import UsageError
from lockstep.record import folders
from lockstep.textfile import read_text

FORMAT_VERSION = 3
"""Versions 1 and 2 hold every program as a TensorFlow graph. Version 1 has no `shipped/`: it names
a candidate only by its path."""

FILE_NAME = "bundle.json"

_NOTES_VERSION = 1
"""Of `located.json` and `bisected.json`."""

_MAX_BYTES = 256 << 20

_SHARED_FROM_BYTES = 16 << 10
_NEIGHBOURS = 50
"""How many of the newest bundles beside it a new one may share arrays with."""


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def damaged(folder: Path, what: str) -> UsageError:
    return UsageError(
        f"The bundle {folder} is damaged: {what}. Copy it again, or rerun the test for a new one."
    )


def check_replaceable(folder: Path) -> None:
    """A bundle takes the place of an empty folder or of another bundle, and of nothing else."""
    if os.path.lexists(folder):
        is_free = folder.is_dir() and (_is_bundle(folder) or not any(folder.iterdir()))
        if not is_free or folder.is_symlink() or Path.cwd().is_relative_to(folder):
            raise UsageError(f"{folder} is in use. Save the bundle to a new folder.")


def _is_bundle(folder: Path) -> bool:
    """Other tools have a `bundle.json` too."""
    with contextlib.suppress(UsageError, ValueError, AttributeError, RecursionError):
        keys = json.loads(read_text(folder / FILE_NAME, _MAX_BYTES)).keys()
        return bool(keys >= {"format_version", "backends", "files"})
    return False


class Writer:
    """Checksums what replaying depends on. Logs and MLIR are the user's to edit.

    Each large array or candidate is a hard link to an equal one in a bundle beside it, if there is
    one. So the failures of one model take its weights' room once, and each can be copied alone.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._checksums = folder, dict[str, str]()

    @functools.cached_property
    def _neighbours(self) -> dict[str, Path]:
        """The files of the bundles beside it, by their checksums."""
        found, folder = dict[str, Path](), self._folder
        with contextlib.suppress(OSError):
            others = (p for p in folder.parent.glob(f"*/{FILE_NAME}") if p.parent != folder)
            for other in sorted(others, key=os.path.getmtime)[-_NEIGHBOURS:]:
                with contextlib.suppress(
                    UsageError, ValueError, LookupError, TypeError, AttributeError
                ):
                    files = json.loads(read_text(other, _MAX_BYTES))["files"].items()
                    found.update((digest, other.parent / name) for name, digest in files)
        return found

    def _link(self, name: str, size: int) -> bool:
        digest, path = self._checksums[name], self._folder / name
        with contextlib.suppress(OSError):
            if size >= _SHARED_FROM_BYTES and (equal := self._neighbours.get(digest)):
                if equal.is_file() and not equal.is_symlink() and _digest(equal) == digest:
                    os.link(equal, link := path.with_name(".link"))
                    link.replace(path)
                    return True
        return False

    def add(self, name: str, header: bytes, data: memoryview) -> None:
        """Writes a file, unless it can be linked."""
        (digest := hashlib.sha256(header)).update(data)
        self._checksums[name] = digest.hexdigest()
        if not self._link(name, len(header) + data.nbytes):
            with (self._folder / name).open("wb") as file:
                file.writelines([header, data])

    def finish(self, contents: dict[str, Any], program_folder: str) -> None:
        folder = self._folder
        for path in (
            p for own in (program_folder, "shipped") for p in sorted((folder / own).rglob("*"))
        ):
            if path.is_file():
                self._checksums[name := str(path.relative_to(folder))] = _digest(path)
                self._link(name, path.stat().st_size * name.startswith("shipped"))
        data = {"format_version": FORMAT_VERSION, **contents, "files": self._checksums}
        (folder / FILE_NAME).write_text(json.dumps(data, indent=1), "utf-8")


def write_location(folder: Path, facts: dict[str, Any]) -> None:
    """Keeps `locate`'s answer for the report, if the bundle can be written to."""
    with contextlib.suppress(UsageError):
        text = json.dumps({"format_version": _NOTES_VERSION, **facts}, indent=1)
        folders.replace_text(_location_path(folder, facts["backend"]), text)


def read_location(folder: Path, backend: str) -> dict[str, Any]:
    with contextlib.suppress(UsageError, ValueError, TypeError, RecursionError):
        return dict(json.loads(read_text(_location_path(folder, backend))))
    return {}


def write_bisection(folder: Path, mode: str, facts: dict[str, Any]) -> None:
    """Keeps one of `bisect`'s answers, beside those of its other modes."""
    answers = {**read_bisections(folder, facts["backend"]), mode: facts}
    text = json.dumps({"format_version": _NOTES_VERSION, "answers": answers}, indent=1)
    folders.replace_text(_location_path(folder, facts["backend"]).with_name("bisected.json"), text)


def read_bisections(folder: Path, backend: str) -> dict[str, Any]:
    """For each mode that has been run, its answer, whose `text` is a list of lines."""
    with contextlib.suppress(
        UsageError, ValueError, LookupError, TypeError, AttributeError, RecursionError
    ):
        answers = json.loads(read_text(_location_path(folder, backend).with_name("bisected.json")))
        return {
            mode: {**a, "text": [*map(str, a["text"])]} for mode, a in answers["answers"].items()
        }
    return {}


def _location_path(folder: Path, backend: str) -> Path:
    return folder / folders.safe_name(backend) / "located.json"


def read(folder: Path) -> dict[str, Any]:
    """Imports neither TensorFlow nor NumPy, so that a wrong path is refused at once."""
    if not (folder / FILE_NAME).is_file():
        if not folder.exists():
            raise UsageError(f"There is no bundle at {folder}. A failed test prints its path.")
        inside = sorted(folder.glob(f"*/{FILE_NAME}")) + sorted(folder.glob(f"*/*/{FILE_NAME}"))
        hint = f" Did you mean {inside[0].parent}?" if inside else " Give a folder under failures/."
        raise UsageError(f"{folder} is not a bundle: it has no {FILE_NAME}.{hint}")
    try:
        data = json.loads(read_text(folder / FILE_NAME, _MAX_BYTES))
        version = data["format_version"]
        if version > FORMAT_VERSION:
            raise UsageError(
                f"The bundle {folder} has format version {version}, and this Lockstep reads up to "
                f"{FORMAT_VERSION}. Upgrade Lockstep."
            )
        for name, digest in data["files"].items():
            if os.path.isabs(name) or ".." in Path(name).parts or not (folder / name).is_file():
                raise damaged(folder, f"{name} is missing")
            if _digest(folder / name) != digest:
                raise damaged(folder, f"{name} does not match its checksum")
        for entry in data["backends"].values() if version < 3 else ():
            entry.setdefault("shipped", {})
            entry["class"] = entry["class"].replace("backends.remote.arm64:", "backends.arm64:")
        data["function"]["format"] = (
            "tensorflow" if version < 3 else str(data["function"]["format"])
        )
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OSError) as error:
        raise damaged(folder, f"{FILE_NAME} cannot be read ({error})") from None
    return dict(data)
