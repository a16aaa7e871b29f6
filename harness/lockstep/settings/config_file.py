"""Finds and reads `lockstep.toml`."""

import functools
import keyword
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.errors import UsageError, unknown
from lockstep.settings import options
from lockstep.settings.options import OPTIONS
from lockstep.textfile import parse_toml, read_text

FILE_NAME = "lockstep.toml"

# A backend's name is an attribute of a module and a field of the result tuple.
_RESERVED_NAMES = frozenset(
    "all multi print ignore notes routes count index assert_all_close assert_all_equal".split()
)
TABLES = ("defaults", "tests", "gate")
SHARED_KEYS = ("iree_compile", "iree_compile_flags", "iree_weights", "iree_shapes", "vulkan_device")
LAUNCHER_KEYS = ("launcher", "launcher_python", "launcher_timeout", "runtime_version", "emulated")


@dataclass(frozen=True)
class Variant:
    """A `[backends.NAME]` table: a base backend, or a class, with its own options."""

    origin: str
    base: str | None
    factory: str | None
    python: str | None
    options: Mapping[str, Any]
    on_device: Mapping[str, str] = field(default_factory=dict)
    """Paths as they were typed, which are the options if the variant has a launcher."""


@dataclass(frozen=True)
class ConfigFile:
    path: Path | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    variants: Mapping[str, Variant] = field(default_factory=dict)
    tolerances: tuple[Mapping[str, Any], ...] = ()
    tables: Mapping[str, Mapping[str, Any]] = field(
        default_factory=lambda: {key: {} for key in TABLES}
    )
    """Each of `TABLES` as it was written. Those who use them check them."""


def find(start: Path) -> ConfigFile:
    """The nearest config file in or above `start`, or an empty one."""
    for folder in (start, *start.parents):
        path = folder / FILE_NAME
        if path.is_file():
            return _parse(path, read_text(path))
    return ConfigFile()


@functools.lru_cache(maxsize=16)
def _parse(path: Path, text: str) -> ConfigFile:
    data = parse_toml(path, text)
    tables = data.pop("backends", {})
    if not isinstance(tables, dict):
        raise UsageError(
            f"{path}: `backends` holds tables such as [backends.my_variant]. "
            "To select backends, write `target_backends`."
        )
    rules = data.pop("tolerances", [])
    if not isinstance(rules, list) or not all(isinstance(rule, dict) for rule in rules):
        raise UsageError(f"{path}: write each tolerance as a [[tolerances]] table.")
    others = {key: data.pop(key, {}) for key in TABLES}
    for key, table in others.items():
        if not isinstance(table, dict):
            raise UsageError(f"{path}: `{key}` must be a table. Write it as [{key}].")
    values = {}
    for key, value in data.items():
        if key not in OPTIONS:
            known = [*TABLES, "backends", "tolerances", *OPTIONS]
            raise UsageError(f"{path}: {unknown('key', key, known)}")
        values[key] = OPTIONS[key].read(value, path.parent, f"{path}: {key}")
    variants = {name.lower(): _variant(path, name, table) for name, table in tables.items()}
    if len(variants) < len(tables):
        raise UsageError(f"{path}: two backends have names that differ only in letter case.")
    return ConfigFile(path, values, variants, tuple(rules), others)


def _variant(path: Path, name: str, table: Any) -> Variant:
    origin = f"{path}: [backends.{name}]"
    name = name.lower()
    usable = re.fullmatch(r"[a-z][a-z0-9_]*", name) and not keyword.iskeyword(name)
    if not usable or name in _RESERVED_NAMES:
        raise UsageError(
            f"{origin}: tests use this name as an attribute. Start it with a letter, use only "
            f"letters, digits and _, and avoid {', '.join(sorted(_RESERVED_NAMES))}."
        )
    kinds = [table[key] for key in ("base", "class") if key in table] if type(table) is dict else []
    if len(kinds) != 1 or not str(kinds[0]).strip():
        raise UsageError(
            f'{origin}: give either base = "iree_llvmcpu" (or another backend), '
            'or class = "my_backend.py:MyBackend".'
        )
    rest = dict(table)

    def take(key: str, parse: options.Parser) -> Any:
        if key not in rest:
            return None
        return options.Option(key, parse, "").read(rest.pop(key), path.parent, f"{origin} {key}")

    base, python = take("base", options.name), take("python", options.program)
    if "launcher" in rest:
        rest["launcher"] = take("launcher", options.command)
    # With a launcher, which a base may give, these two are paths on the device.
    on_device = {"launcher_python": str(table["python"])} if python else {}
    if base and isinstance(delegate := rest.get("delegate"), str) and delegate:
        on_device["delegate"], rest["delegate"] = delegate, take("delegate", options.program)
    factory = take("class", options.text)
    if factory and factory.partition(":")[0].endswith(".py"):
        factory = str(path.parent / factory)
    shared = {key: take(key, OPTIONS[key].parse) for key in SHARED_KEYS if key in rest}
    return Variant(origin, base, factory, python, {**rest, **shared}, on_device)
