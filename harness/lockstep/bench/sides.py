"""The two sides of the gate: a backend by name, `python:PATH`, or `pip:REQUIREMENTS`."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Callable

from lockstep.backends import registry
from lockstep.backends.client import client_for
from lockstep.backends.interface import Program
from lockstep.backends.registry import BackendSpec, Options
from lockstep.bench import environments
from lockstep.errors import UsageError
from lockstep.settings import Settings

DEFAULT_BACKEND = "iree_llvmcpu"

BASELINE, CANDIDATE = "baseline", "candidate"

_KINDS = "python:", "pip:"


def base_backend(typed: dict[str, str], backend: str | None, settings: Settings) -> str:
    """The backend that a `python:` or `pip:` side runs."""
    named = (text for text in typed.values() if not text.startswith(_KINDS))
    return registry.canonical(backend or next(named, DEFAULT_BACKEND), settings, "--backend")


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
    base = base_backend(typed, backend, settings)
    specs = []
    for side, text in typed.items():
        spec = registry.spec_of(named.get(side, base), settings)
        if side not in named:
            if spec.is_source:
                raise UsageError(f"--{side}: tf always uses this Python. Pick another --backend.")
            kind, _, rest = text.partition(":")
            if kind == "pip":
                is_iree = "iree" in spec.factory.lower() or "iree" in rest
                made = environments.python_with(rest, is_iree, settings.cache_dir, progress)
                python = stack.enter_context(made)
            elif not (python := _interpreter(rest)):
                raise UsageError(f"--{side}: {rest} is not a Python, or a virtual environment.")
            spec = environments.with_python(spec, python, f"--{side}")
        specs.append(dataclasses.replace(spec, name=side))
    return specs


def for_timing(spec: BackendSpec) -> BackendSpec:
    """The same side on one thread, unless its own options say otherwise.

    In IREE 3.14, two processes that run one program on local-task's threads can steadily differ by
    a factor of four. On one thread they are within a few percent.
    """
    shared = Options({**spec.shared, "one_thread": True})
    return spec if spec.is_source else dataclasses.replace(spec, shared=shared)


def build_of(spec: BackendSpec, settings: Settings) -> tuple[str, object]:
    """The path of a side's compiler, and something that is equal for two sides that are alike.

    Versions do not tell, since a rebuilt compiler reports the same one.
    """
    if spec.is_source:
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
