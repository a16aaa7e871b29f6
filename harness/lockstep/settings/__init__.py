"""Flags, the environment and `lockstep.toml` become one frozen `Settings`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from lockstep.settings import config_file
from lockstep.settings.config_file import ConfigFile
from lockstep.settings.options import OPTIONS

DEFAULT_BACKENDS = ("tf", "iree_interpreter")

# A test may change directory. Paths on the command line mean what they meant when it started.
_START = Path.cwd()


def start_here() -> None:
    """For a forked process, which starts long after it imported this."""
    global _START
    _START = Path.cwd()


@dataclass(frozen=True)
class Settings:
    artifacts_dir: Path
    cache_dir: Path
    target_backends: tuple[str, ...] | None = None
    """What the user selected, or `None` where nothing is selected."""
    reference_backend: str = "tf"
    backend_timeout: float = 600.0
    memory_limit: float | None = None
    """In bytes. Without one, a run may use what the machine or its container has free."""
    cache_megabytes: float = 4096.0
    iree_compile: str | None = None
    iree_compile_flags: tuple[str, ...] = ()
    iree_weights: str = "argument"
    vulkan_device: str | None = None
    iree_shapes: str = "static"
    capture_crash_reproducer: bool = True
    log_all_traces: bool = False
    summarize: bool = True
    strict: bool = False
    audit: bool = False
    referee_timeout: float = 600.0
    locate: bool = False
    full_tests: bool = False
    dump_config: Path | None = None
    config: ConfigFile = field(default_factory=ConfigFile)
    origins: Mapping[str, str] = field(default_factory=dict)
    """Where each option that the user set came from, for messages."""
    given: frozenset[str] = frozenset()
    """The options that a keyword, a flag or a variable set, and not the config file."""
    has_jit: bool = False
    """Whether the model has a `jax.jit` function. Known once it is open, as is the next field."""
    own_reference: str = "tf"
    """The name of the reference that its source has, such as `numpy` for StableHLO."""


def resolve(
    flags: Mapping[str, Any] | None = None,
    start: Path | None = None,
    environ: Mapping[str, str] | None = None,
    keywords: Mapping[str, Any] | None = None,
) -> Settings:
    """A keyword beats a flag, which beats the environment, which beats the config file.

    The config file is the nearest one in or above `start`.
    """
    flags, keywords, given = flags or {}, keywords or {}, set()
    environ = os.environ if environ is None else environ
    config = config_file.find(start or _START)
    values = dict(config.values)
    origins = {name: f"{config.path}: {name}" for name in values}
    if bazel_outputs := environ.get("TEST_UNDECLARED_OUTPUTS_DIR"):
        values["artifacts_dir"] = Path(bazel_outputs)
    for name, option in OPTIONS.items():
        for origin, value, base in (
            (f"{name}=", keywords.get(name), keywords and Path.cwd()),
            (f"--{name}", flags.get(name), _START),
            (option.variable, environ.get(option.variable), _START),
        ):
            if value is not None and str(value).strip():
                values[name] = option.read(value, base or _START, origin)
                origins[name] = origin
                given.add(name)
                break
    values.setdefault("artifacts_dir", _START / ".lockstep")
    values.setdefault("cache_dir", platformdirs.user_cache_path("lockstep"))
    return Settings(**values, config=config, origins=origins, given=frozenset(given))
