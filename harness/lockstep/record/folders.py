"""What every stored file shares: where it goes, the versions that it notes, and how it is written
whole or not at all."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from lockstep import console
from lockstep.errors import UsageError
from lockstep.version import __version__

_ARTIFACTS_FIX = "Set --artifacts_dir or LOCKSTEP_ARTIFACTS_DIR to"


def _unwritable(folder: Path, error: OSError, fix: str = _ARTIFACTS_FIX) -> UsageError:
    return UsageError(
        f"Cannot write to {folder}: {error.strerror}. {fix} a folder that you can write to."
    )


def check_writable(artifacts_dir: Path, fix: str = _ARTIFACTS_FIX) -> None:
    """Finds out now, not at the first failure. It creates nothing."""
    nearest = next(p for p in (artifacts_dir, *artifacts_dir.parents) if os.path.lexists(p))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise _unwritable(artifacts_dir, error, fix) from None


def replace_text(path: Path, text: str) -> None:
    replace_bytes(path, text.encode("utf-8", "backslashreplace"))


def replace_bytes(path: Path, data: bytes) -> None:
    """Whenever this process is killed, the file is either the old one or the new one."""
    partial = path.with_name(f".{path.name[:200]}.{os.getpid()}.partial")
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):  # Such as /dev/stdout.
            path.write_bytes(data)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(data)
        partial.replace(path)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Give another path.") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_or_warn(path: Path, text: str) -> bool:
    """For a file that a run keeps up to date. A full disk must not cost the run its verdicts."""
    try:
        replace_text(path, text)
    except UsageError as error:
        _warn_once(str(error))
        return False
    return True


@functools.cache
def _warn_once(text: str) -> None:
    console.progress.clear()
    print(f"Warning: {text}", file=sys.stderr, flush=True)


def safe_name(text: str) -> str:
    """A user's text as one component of a path."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("._-")[:120] or "_"


def new_bundle_path(artifacts_dir: Path, test: str) -> Path:
    """A name for a failure's bundle, which is written only if the test does not catch it."""
    return artifacts_dir / "failures" / f"{safe_name(test)}-{os.urandom(3).hex()}"


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[Path]:
    """Gives a hidden folder to fill, which then takes the place of `folder`."""
    partial = folder.with_name(f".{folder.name}.{os.getpid()}.partial")
    old = partial.with_suffix(".old")
    try:
        partial.mkdir(parents=True)
        yield partial
        if folder.exists():
            folder.rename(old)
        partial.rename(folder)
    except OSError as error:
        raise _unwritable(folder, error) from None
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        for leftover in (partial, old):
            shutil.rmtree(leftover, ignore_errors=True)


_PACKAGES = """tensorflow keras numpy iree-base-compiler iree-base-runtime ai-edge-litert
    onnxruntime tf2onnx onnx openvino jax jaxlib torch onnxscript iree-turbine executorch""".split()


def versions() -> dict[str, str]:
    found = {"lockstep": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return {**found, "platform": platform.platform()}
