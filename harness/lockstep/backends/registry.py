"""Turns backend names into descriptions of what to run."""

import functools
import importlib.metadata
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from lockstep.errors import UsageError, unknown
from lockstep.settings import DEFAULT_BACKENDS, Settings
from lockstep.settings.config_file import SHARED_KEYS

ENTRY_POINTS = "lockstep.backends"
TF = "tf"

ALIASES = {"iree_vmvx": "iree_interpreter"}

BUILT_IN = {
    TF: "",
    "iree_interpreter": "lockstep.backends.iree:Interpreter",
    "iree_llvmcpu": "lockstep.backends.iree:LlvmCpu",
    "iree_vulkan": "lockstep.backends.iree:Vulkan",
    "tf_xla": "lockstep.backends.xla:Xla",
    "tflite": "lockstep.backends.tflite:TfLite",
}


@dataclass(frozen=True)
class BackendSpec:
    """All that a worker needs to host a backend. Two equal specs share one worker."""

    name: str
    factory: str
    """`module:Class`. Empty for TensorFlow itself, which runs in the test's process."""
    python: str | None = None
    setup: str = "{}"
    """The rest of the worker's first request, as JSON."""
    origin: str = field(default="", compare=False)

    @property
    def computes_like(self) -> tuple[str, str | None, str]:
        """Equal for two names of one and the same backend."""
        return self.factory, self.python, self.setup


@functools.cache
def _plugins() -> Mapping[str, str]:
    found = importlib.metadata.entry_points(group=ENTRY_POINTS)
    return {entry.name.lower(): entry.value for entry in found}


def known_names(settings: Settings) -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *_plugins(), *settings.config.variants]))


def canonical(name: str, settings: Settings, origin: str) -> str:
    """A backend's one name, however the user spelled it."""
    if not isinstance(name, str):
        raise UsageError(f"{origin}: a backend is named by text such as 'tf', not by {name!r}.")
    name = name.strip().lower()
    name = ALIASES.get(name, name)
    if name in BUILT_IN or name in settings.config.variants or name in _plugins():
        return name
    raise UsageError(f"{origin}: {unknown('backend', name, known_names(settings))}")


def canonical_names(names: Iterable[str], settings: Settings, origin: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(canonical(name, settings, origin) for name in names))


def reference_name(settings: Settings) -> str:
    origin = settings.origins.get("reference_backend", "")
    return canonical(settings.reference_backend, settings, origin)


def selected_names(settings: Settings) -> tuple[str, ...]:
    """What the user selected, or else the default."""
    origin = settings.origins.get("target_backends", "")
    return canonical_names(settings.target_backends or DEFAULT_BACKENDS, settings, origin)


def spec_of(name: str, settings: Settings) -> BackendSpec:
    options: dict[str, Any] = {}
    python = factory = None
    chain, variants = [name], settings.config.variants
    origin = variants[name].origin if name in variants else name
    while factory is None and (variant := variants.get(chain[-1])):
        if chain[-1] in BUILT_IN or chain[-1] in ALIASES:
            raise UsageError(f"{variant.origin}: that name is built in. Give the variant its own.")
        options = {**variant.options, **options}
        python, factory = python or variant.python, variant.factory
        if variant.base:
            base = canonical(variant.base, settings, f"{variant.origin} base")
            if base in chain:
                raise UsageError(f"{origin}: its bases form a loop: {' -> '.join([*chain, base])}.")
            chain.append(base)
    if factory is None:
        factory = BUILT_IN[chain[-1]] if chain[-1] in BUILT_IN else _plugins()[chain[-1]]
    if not factory:
        if options or python:
            raise UsageError(f"{origin}: tf runs in the test's own process, and has no options.")
        return BackendSpec(name, "")
    if "iree_compile_flags" in options:
        # The run's flags come first, so that the variant's own win.
        flags = options["iree_compile_flags"]
        options["iree_compile_flags"] = [*settings.iree_compile_flags, *flags]
    setup = worker_setup(options, shared_options(settings), settings)
    return BackendSpec(name, factory, python, setup, origin)


def shared_options(settings: Settings) -> dict[str, Any]:
    """The settings that reach every backend which has an option of the same name."""
    return {key: getattr(settings, key) for key in SHARED_KEYS}


def worker_setup(options: Mapping[str, Any], shared: Mapping[str, Any], settings: Settings) -> str:
    cache = {"cache_dir": settings.cache_dir, "cache_megabytes": settings.cache_megabytes}
    return json.dumps({"options": options, "shared": shared, **cache}, default=str, sort_keys=True)
