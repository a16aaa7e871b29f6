"""Installs packages with pip into folders that a backend's worker then runs from."""

import contextlib
import dataclasses
import fcntl
import glob
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from lockstep.backends.process import scratch_folder
from lockstep.backends.registry import BackendSpec
from lockstep.errors import UsageError
from lockstep.settings.options import shell_words

FOLDER, RELEASES = "environments", "releases"
"""In the cache folder: the gate's virtual environments, and the releases that bisect tries."""
KEPT = 4
"""How many stay in the cache folder. One with IREE takes about 500 MB."""

PIP = sys.executable, "-m", "pip", "--disable-pip-version-check"

_IREE = "iree-base-compiler", "iree-base-runtime"
_FOR_THE_WORKER = "numpy", "ml_dtypes"
# These would send an install somewhere other than the environment.
_REDIRECTS = "PIP_TARGET", "PIP_PREFIX", "PIP_USER", "PIP_ROOT", "PYTHONPATH", "PYTHONHOME"


def split(text: str) -> list[str]:
    """Spaces or commas separate requirements, but `a>=1,<2` and `a[x,y]` are one each."""
    if os.path.exists(text):
        words = [text]
    else:
        typed = shell_words(re.sub(r"\s*(==|>=|<=|~=|!=)\s*", r"\1", text), f"pip:{text}: ")
        words = [w for word in typed for w in re.split(r",(?![<>=!]|~=|[^\[]*\])", word) if w]
    if not words:
        raise UsageError("pip: names nothing to install. Write pip:iree-base-compiler==3.14.0")
    arguments: list[str] = []
    patterns = map(os.path.expanduser, words)
    for word in (w for p in patterns for w in (p.endswith(".whl") and sorted(glob.glob(p))) or [p]):
        if word.endswith((".whl", ".txt")) and "://" not in word and not os.path.isfile(word):
            raise UsageError(f"pip:{text}: there is no file {word}.")
        is_list = word.endswith(".txt") and not "".join(arguments[-1:]).startswith("-")
        arguments += ["-r", word] if is_list else [word]
    return arguments


def identity(arguments: Sequence[str], python: str = "") -> str | None:
    """Only exact versions and wheel files mean the same build next time."""
    digest = hashlib.sha256(f"{sys.base_prefix} {sys.version}{python}".encode())
    for word in arguments:
        if word.endswith(".whl") and os.path.isfile(word):
            with open(word, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        elif not re.fullmatch(r"[\w.-]+==[\w.+!-]+", word):
            return None
        digest.update(f"{word}\n".encode())
    return digest.hexdigest()[:24]


def with_python(spec: BackendSpec, python: str, origin: str) -> BackendSpec:
    """The backend in another Python, with the compiler that is installed there."""
    own, shared = (options.without("iree_compile") for options in (spec.options, spec.shared))
    return dataclasses.replace(spec, python=python, options=own, shared=shared, origin=origin)


@contextlib.contextmanager
def held(folder: Path, build: Callable[[Path], None], kept: int) -> Iterator[str]:
    """The interpreter in a folder, which is built if need be, and which nobody removes meanwhile.

    Of the folders beside it, only the `kept` that were used last stay.
    """
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        if not (ready := folder / "ready").exists():
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not ready.exists():
                shutil.rmtree(folder, ignore_errors=True)
                try:
                    build(folder)
                except UsageError:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise
        ready.touch()
        fcntl.flock(lock, fcntl.LOCK_SH)
        trim(folder.parent, kept)
        yield str(folder / "bin" / "python")


def python_with(
    requirements: str, is_iree: bool, cache_dir: Path, progress: Callable[[str], None]
) -> contextlib.AbstractContextManager[str]:
    """The interpreter of a virtual environment with these requirements."""
    arguments = split(requirements)
    name = identity(arguments)

    def build(folder: Path) -> None:
        progress(f"Installing {requirements}")
        _build(folder, arguments, is_iree)

    return held(
        cache_dir / FOLDER / name if name else scratch_folder("environment") / "own", build, KEPT
    )


def run_tool(command: Sequence[str | Path], headline: str) -> str:
    """Returns what it printed. If it fails, the error has the headline and its last words."""
    environment = {name: value for name, value in os.environ.items() if name not in _REDIRECTS}
    done = subprocess.run(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        said = (done.stderr or done.stdout).strip().splitlines()[-4:]
        raise UsageError("\n".join([headline, *(f"  {line[:300]}" for line in said)]))
    return done.stdout


def _build(folder: Path, arguments: Sequence[str], is_iree: bool) -> None:
    def run(*command: str | Path, advice: str = "Check the requirements.") -> None:
        run_tool(command, f"Cannot install {shlex.join(arguments)}. {advice}")

    run(sys.executable, "-m", "venv", folder)
    pip = folder / "bin" / "python", *PIP[1:], "install"
    run(*pip, *arguments, *_FOR_THE_WORKER)
    # A compiler needs the runtime of its own release, and the other way round.
    versions = {
        name: info.name.removesuffix(".dist-info").partition("-")[2]
        for name in _IREE
        for info in folder.glob(f"lib/*/site-packages/{name.replace('-', '_')}-*.dist-info")
    }
    if is_iree and len(versions) == 1:
        run(
            *pip,
            *(f"{name}=={next(iter(versions.values()))}" for name in _IREE),
            advice="Give both the compiler and the runtime: no index has the other half.",
        )


def trim(root: Path, kept: int) -> None:
    """Removes the least recently used, unless they are held."""
    marks = sorted(root.glob("*/ready"), key=os.path.getmtime, reverse=True)
    for mark in marks[kept:]:
        with contextlib.suppress(OSError), mark.parent.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            mark.unlink()
            shutil.rmtree(mark.parent)
