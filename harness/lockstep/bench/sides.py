"""The two sides of the gate: a backend by name, `python:PATH`, or `pip:REQUIREMENTS`."""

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
from collections.abc import Callable, Sequence
from pathlib import Path

from lockstep.backends import registry
from lockstep.backends.client import client_for
from lockstep.backends.interface import Program
from lockstep.backends.process import scratch_folder
from lockstep.backends.registry import BackendSpec, Options
from lockstep.errors import UsageError
from lockstep.settings import Settings

DEFAULT_BACKEND = "iree_llvmcpu"

BASELINE, CANDIDATE = "baseline", "candidate"

_KINDS = "python:", "pip:"


def resolve_sides(
    typed: dict[str, str],
    backend: str | None,
    settings: Settings,
    stack: contextlib.ExitStack,
    progress: Callable[[str], None],
) -> list[BackendSpec]:
    """Each gets the name of its side, and so a worker of its own even if the two are alike."""
    named = {
        side: registry.canonical(text, settings, f"--{side}")
        for side, text in typed.items()
        if not text.startswith(_KINDS)
    }
    if backend and len(named) == len(typed):
        raise UsageError("--backend is for a python: or pip: side. Both sides name their own.")
    base = registry.canonical(
        backend or [*named.values(), DEFAULT_BACKEND][0], settings, "--backend"
    )
    specs = []
    for side, text in typed.items():
        spec = registry.spec_of(named.get(side, base), settings)
        if side not in named:
            if spec.is_tf:
                raise UsageError(f"--{side}: tf always uses this Python. Pick another --backend.")
            kind, _, rest = text.partition(":")
            if kind == "pip":
                is_iree = "iree" in spec.factory.lower() or "iree" in rest
                cache_dir = settings.cache_dir
                python = python_with(rest, is_iree, cache_dir, stack, progress)
            elif not (python := _interpreter(rest)):
                raise UsageError(f"--{side}: {rest} is not a Python, or a virtual environment.")
            # That Python's own compiler is the point.
            own, shared = (o.without("iree_compile") for o in (spec.options, spec.shared))
            spec = dataclasses.replace(
                spec, python=python, options=own, shared=shared, origin=f"--{side}"
            )
        specs.append(dataclasses.replace(spec, name=side))
    return specs


def for_timing(spec: BackendSpec) -> BackendSpec:
    """The same side on one thread, unless its own options say otherwise.

    In IREE 3.14, two processes that run one program on local-task's threads can steadily differ by
    a factor of four. On one thread they are within a few percent.
    """
    shared = Options({**spec.shared, "one_thread": True})
    return spec if spec.is_tf else dataclasses.replace(spec, shared=shared)


def build_of(spec: BackendSpec, settings: Settings) -> tuple[str, object]:
    """The path of a side's compiler, and something that is equal for two sides that are alike.

    Versions do not tell, since a rebuilt compiler reports the same one.
    """
    if spec.is_tf:
        return "", None
    client = client_for(spec)
    facts = client.describe(Program("", (), ()), settings.backend_timeout)
    options = spec.options.without("iree_compile")
    identity = spec.factory, client.version, options, facts.get("iree_compiler_digest", spec.python)
    return facts.get("iree_compiler", ""), identity


def _interpreter(path: str) -> str:
    """Links are not followed: that would lead out of a virtual environment."""
    path = os.path.expanduser(path)
    found = shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)
    return os.path.abspath(found) if found else ""


FOLDER = "environments"
KEPT = 4
"""How many stay in the cache folder. One with IREE takes about 500 MB."""

_IREE = "iree-base-compiler", "iree-base-runtime"
_FOR_THE_WORKER = "numpy", "ml_dtypes"
# These would send an install somewhere other than the environment.
_REDIRECTS = "PIP_TARGET", "PIP_PREFIX", "PIP_USER", "PIP_ROOT", "PYTHONPATH", "PYTHONHOME"


def split(text: str) -> list[str]:
    """Spaces or commas separate requirements, but `a>=1,<2` and `a[x,y]` are one each."""
    if os.path.exists(text):
        words = [text]
    else:
        try:
            typed = shlex.split(re.sub(r"\s*(==|>=|<=|~=|!=)\s*", r"\1", text))
        except ValueError as error:
            raise UsageError(f"pip:{text}: {error}. Quote it as in a shell.") from None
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


def _identity(arguments: Sequence[str]) -> str | None:
    """Only exact versions and wheel files mean the same build next time."""
    digest = hashlib.sha256(f"{sys.base_prefix} {sys.version}".encode())
    for word in arguments:
        if word.endswith(".whl") and os.path.isfile(word):
            with open(word, "rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        elif not re.fullmatch(r"[\w.-]+==[\w.+!-]+", word):
            return None
        digest.update(f"{word}\n".encode())
    return digest.hexdigest()[:24]


def python_with(
    requirements: str,
    is_iree: bool,
    cache_dir: Path,
    stack: contextlib.ExitStack,
    progress: Callable[[str], None],
) -> str:
    """The interpreter of an environment, which nobody removes until `stack` closes."""
    arguments = split(requirements)
    if identity := _identity(arguments):
        (root := cache_dir / FOLDER).mkdir(parents=True, exist_ok=True)
        folder = root / identity
    else:
        folder = scratch_folder("environment") / "own"
    lock = stack.enter_context(folder.with_suffix(".lock").open("w"))
    fcntl.flock(lock, fcntl.LOCK_SH)
    if not (ready := folder / "ready").exists():
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not ready.exists():
            progress(f"Installing {requirements}")
            shutil.rmtree(folder, ignore_errors=True)
            _build(folder, arguments, is_iree)
    ready.touch()
    fcntl.flock(lock, fcntl.LOCK_SH)
    trim(cache_dir, KEPT)
    return str(folder / "bin" / "python")


def _build(folder: Path, arguments: Sequence[str], is_iree: bool) -> None:
    def run(*command: str | Path, advice: str = "Check the requirements.") -> None:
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
            shutil.rmtree(folder, ignore_errors=True)
            said = (done.stderr or done.stdout).strip().splitlines()[-4:]
            headline = f"Cannot install {shlex.join(arguments)}. {advice}"
            raise UsageError("\n".join([headline, *(f"  {line[:300]}" for line in said)]))

    run(sys.executable, "-m", "venv", folder)
    pip = folder / "bin" / "python", "-m", "pip", "--disable-pip-version-check", "install"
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


def trim(cache_dir: Path, kept: int) -> None:
    """Removes the least recently used, unless a gate is using them."""
    marks = sorted((cache_dir / FOLDER).glob("*/ready"), key=os.path.getmtime, reverse=True)
    for mark in marks[kept:]:
        with contextlib.suppress(OSError), mark.parent.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            mark.unlink()
            shutil.rmtree(mark.parent)
