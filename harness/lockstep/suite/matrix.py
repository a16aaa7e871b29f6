"""The test matrix: `[defaults]` and `[tests."name"]` in lockstep.toml, or a Bazel target's."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.backends import registry
from lockstep.errors import UsageError, unknown
from lockstep.settings import Settings, config_file, options
from lockstep.suite.jobs import DISTRIBUTED

TIMEOUTS = {"small": 60, "medium": 300, "large": 900, "enormous": 3600}
"""Seconds for each size, as in Bazel."""
_NAMED_TIMEOUTS = dict(
    zip(("short", "moderate", "long", "eternal"), TIMEOUTS.values(), strict=True)
)

MAX_SHARDS = 1000
MAX_CLIENTS = 64

ALL = "all"
_OTHERS = "default"

Table = Mapping[str, Any]
"""A checked table. A setting that may differ by backend maps backends, or `default`, to values."""


@dataclass(frozen=True)
class Setup:
    """How an entry runs on one backend."""

    shard_count: int
    env: tuple[tuple[str, str], ...]
    args: tuple[str, ...]
    timeout: float
    clients: int
    private_network: bool


@dataclass(frozen=True, eq=False)
class Entry:
    """One test file with one table of settings."""

    name: str
    file: Path
    tables: Sequence[Table] = ()
    """The defaults, then its own."""

    def _gather(self, key: str) -> list[Any]:
        return [table[key] for table in self.tables if key in table]

    def _on(self, key: str, backend: str) -> list[Any]:
        """From the most general value to the most particular."""
        return [by[n] for by in self._gather(key) for n in (_OTHERS, backend) if n in by]

    @property
    def additional(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(n for ns in self._gather("additional_backends") for n in ns))

    @property
    def singled_out(self) -> list[str]:
        """The backends that have a setting of their own."""
        keys = "shard_count", "env", "args", "tags", "timeout"
        names = [name for key in keys for by in self._gather(key) for name in by]
        return [name for name in names if name != _OTHERS]

    def why_disabled(self, backend: str, by_name_only: bool = False) -> str | None:
        if any(backend in names for names in self._gather("enable")):
            return None
        keys = (backend,) if by_name_only else (ALL, backend)
        reasons = [by[key] for key in keys for by in self._gather("disable") if key in by]
        if not reasons:
            return None
        return f"disabled: {reasons[-1]}" if reasons[-1] else "disabled"

    @property
    def tier(self) -> str:
        """A tag that a run must ask for, or else leave this file out."""
        return str(["", *self._gather("tier")][-1])

    def tags(self, backend: str) -> frozenset[str]:
        tags = frozenset(tag for tags in self._on("tags", backend) for tag in tags)
        tags |= {self.tier} - {""}
        return tags | {DISTRIBUTED} if self.setup(backend).clients > 1 else tags

    def setup(self, backend: str) -> Setup:
        timeout = TIMEOUTS["medium"]
        for table in self.tables:
            by = table.get("timeout", {})
            timeout = by.get(backend, by.get(_OTHERS, TIMEOUTS.get(table.get("size", ""), timeout)))
        env = {name: value for env in self._on("env", backend) for name, value in env.items()}
        return Setup(
            [1, *self._on("shard_count", backend)][-1],
            tuple(sorted(env.items())),
            tuple(word for words in self._on("args", backend) for word in words),
            timeout,
            [1, *self._gather("clients")][-1],
            [False, *self._gather("private_network")][-1],
        )


@dataclass(frozen=True)
class Matrix:
    defaults: Table
    entries: Mapping[Path, Sequence[Entry]]

    def entries_of(self, file: Path) -> Sequence[Entry]:
        """A file that is the `main` of some entries runs only as those."""
        return self.entries.get(file) or [Entry(shown(file), file, [self.defaults])]


def absolute(path: Path | str) -> Path:
    return Path(os.path.abspath(path))


def shown(path: Path) -> str:
    return str(path).removeprefix(os.path.join(os.getcwd(), ""))


def load(settings: Settings) -> Matrix:
    config = settings.config
    if not config.path:
        return Matrix({}, {})
    defaults = read_table(config.tables["defaults"], f"{config.path}: [defaults]", settings)
    if "main" in defaults:
        raise UsageError(f"{config.path}: [defaults] main: only a test's own table can have it.")
    entries: dict[Path, list[Entry]] = {}
    for key, raw in config.tables["tests"].items():
        origin = f'{config.path}: [tests."{key}"]'
        if not isinstance(raw, dict):
            raise UsageError(
                f"{config.path}: [tests] {key}: each test has a table, such as "
                '[tests."conv_test.py"]. Settings for all of them go in [defaults].'
            )
        if isinstance(raw.get("py"), dict):
            raise UsageError(f'{config.path}: [tests.{key}.py] needs quotes: [tests."{key}.py"]')
        table = read_table(raw, origin, settings)
        file = absolute(config.path.parent / table.get("main", key))
        _check_file(file, f"{origin} main" if "main" in table else origin, config.path)
        entry = Entry(shown(absolute(config.path.parent / key)), file, [defaults, table])
        if any(other.name == entry.name for other in entries.get(file, ())):
            raise UsageError(f"{origin}: another table names the same file. Merge them.")
        entries.setdefault(file, []).append(entry)
    return Matrix(defaults, entries)


def _check_file(file: Path, origin: str, config: Path) -> None:
    if not os.path.isfile(file):
        there = sorted(path.name for path in file.parent.glob("*.py"))
        raise UsageError(f"{origin}: {file} does not exist. {unknown('file', file.name, there)}")
    if (nearest := config_file.find(file.parent).path) != config:
        where = f"belongs to {nearest}" if nearest else f"is outside {config.parent}"
        raise UsageError(f"{origin}: {file} {where}, so this table would never apply. Move it.")


def read_table(raw: Mapping[str, Any], origin: str, settings: Settings) -> Table:
    def backend(name: str) -> str:
        return registry.canonical(name, settings, "")

    def backends(value: Any) -> tuple[str, ...]:
        return tuple(map(backend, options.names(value, Path()))) if value != [] else ()

    def by_backend(read: Callable[[Any], Any]) -> Callable[[Any], dict[str, Any]]:
        def read_all(value: Any) -> dict[str, Any]:
            table = value if isinstance(value, dict) else {_OTHERS: value}
            return {n if n == _OTHERS else backend(n): read(item) for n, item in table.items()}

        return read_all

    def env(value: Any) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise UsageError(f'Expected a table such as {{ NAME = "value" }}, not {value!r}.')
        own = {name: item for name, item in value.items() if isinstance(item, dict)}
        shared = {name: item for name, item in value.items() if name not in own}
        return by_backend(_variables)({**own, _OTHERS: {**shared, **own.get(_OTHERS, {})}})

    def disable(value: Any) -> dict[str, str]:
        reasons = {}
        for item in value if isinstance(value, list) else [value]:
            if not isinstance(item, dict):
                item = dict.fromkeys(options.names(item, Path()), "")
            elif "backend" in item and item.keys() <= {"backend", "reason"}:
                item = {_text(item["backend"]): item.get("reason", "")}
            reasons.update({n if n == ALL else backend(n): _text(r) for n, r in item.items()})
        return reasons

    readers: dict[str, Callable[[Any], Any]] = {
        "additional_backends": backends,
        "disable": disable,
        "enable": backends,
        "shard_count": by_backend(lambda value: _count(value, MAX_SHARDS)),
        "env": env,
        "tier": options.tag,
        "args": by_backend(_arguments),
        "tags": by_backend(_tags),
        "timeout": by_backend(_timeout),
        "size": lambda value: options.one_of(*TIMEOUTS)(value, Path()),
        "main": _text,
        "clients": lambda value: _count(value, MAX_CLIENTS),
        "private_network": lambda value: options.boolean(value, Path()),
    }
    table = {}
    for key, value in raw.items():
        if key not in readers:
            raise UsageError(f"{origin}: {unknown('key', key, readers)}")
        try:
            table[key] = readers[key](value)
        except UsageError as error:
            raise UsageError(f"{origin} {key}: {str(error).removeprefix(': ')}") from None
    return table


def _text(value: Any) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise UsageError(f"Expected text in quotes, not {value!r}.")
    return value


def _count(value: Any, most: int) -> int:
    if type(value) is not int or not 1 <= value <= most:
        raise UsageError(f"Expected a whole number from 1 to {most}, not {value!r}.")
    return value


def _timeout(value: Any) -> float:
    if isinstance(value, str):
        if value not in _NAMED_TIMEOUTS:
            raise UsageError(f"Expected seconds, or {', '.join(_NAMED_TIMEOUTS)}; not {value!r}.")
        return _NAMED_TIMEOUTS[value]
    return options.positive(value, Path())


def _variables(table: Any) -> dict[str, str]:
    for name in table:
        if not re.fullmatch(r"[^=\0]+", name):
            raise UsageError(f"{name!r} cannot be the name of a variable.")
    return {n: str(value) if type(value) is int else _text(value) for n, value in table.items()}


def _arguments(value: Any) -> tuple[str, ...]:
    words = value if isinstance(value, list) else options.shell_words(_text(value))
    return tuple(map(_text, words))


def _tags(value: Any) -> tuple[str, ...]:
    return tuple(options.tag(item) for item in (value if isinstance(value, list) else [value]))
