"""Expands paths into entries, and entries into jobs."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.backends import registry
from lockstep.compare.tolerance import Tolerance
from lockstep.errors import UsageError, unknown
from lockstep.settings import Settings, options, resolve
from lockstep.suite import matrix
from lockstep.suite.jobs import DISTRIBUTED, SLOW, Job, Policy, Scope
from lockstep.suite.matrix import Entry, Matrix, Setup
from lockstep.suite.survey import Survey, is_test_file, source_files, survey


@dataclass(frozen=True)
class Request:
    """What the command line asks of every job."""

    policy: Policy
    flags: Mapping[str, Any] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    args: tuple[str, ...] = ()
    repeat: tuple[str, ...] = ()
    inherited: Mapping[str, str] = field(default_factory=dict)
    """Variables that a job here would have anyway, and one on another machine must be given."""


@dataclass
class Plan:
    jobs: list[Job] = field(default_factory=list)
    left_out: list[tuple[str, str, str]] = field(default_factory=list)
    """The entry, the backend, and why."""


def _check_config(settings: Settings) -> None:
    """Raises for mistakes in lockstep.toml that only a job would meet, or that none would."""
    for name in settings.config.variants:
        registry.spec_of(name, settings)
    origin = f"{settings.config.path}: [[tolerances]]"
    for rule in settings.config.tolerances:
        if backend := Tolerance.from_json(rule, origin).backend:
            registry.canonical(backend, settings, origin)


def find_entries(paths: Sequence[str]) -> list[Entry]:
    """Each path is a file, a folder, or the name of a table that has a `main`."""
    matrices: dict[Path | None, Matrix] = {}

    def matrix_at(folder: Path) -> Matrix:
        settings = resolve(start=folder)
        if settings.config.path not in matrices:
            _check_config(settings)
            matrices[settings.config.path] = matrix.load(settings)
        return matrices[settings.config.path]

    entries: dict[str, Entry] = {}
    for path in map(matrix.absolute, paths):
        if os.path.isdir(path):
            matrix_at(path)
            sources = [file for file in source_files(path) if file.suffix == ".py"]
            owners = {folder: matrix_at(folder) for folder in {file.parent for file in sources}}
            found = [
                entry
                for file in sources
                if is_test_file(file) or file in owners[file.parent].entries
                for entry in owners[file.parent].entries_of(file)
            ]
        elif os.path.isfile(path):
            if path.suffix != ".py":
                raise UsageError(f"{matrix.shown(path)} is not a Python file, or a folder of them.")
            found = list(matrix_at(path.parent).entries_of(path))
        else:
            named = [entry for own in matrix_at(path.parent).entries.values() for entry in own]
            found = [entry for entry in named if entry.name == matrix.shown(path)]
            if not found:
                near = [*map(matrix.shown, sorted(path.parent.glob("*.py")))]
                near += [entry.name for entry in named]
                raise UsageError(unknown("test file", matrix.shown(path), near))
        entries.update((entry.name, entry) for entry in found)
    return list(entries.values())


def plan(entries: Sequence[Entry], request: Request) -> Plan:
    result = Plan()
    for entry in entries:
        _plan_entry(entry, request, result)
    # Neighbours share the process that they are forked from.
    result.jobs.sort(key=lambda job: (job.fresh, job.env))
    return result


def _settings(entry: Entry, request: Request, facts: Survey) -> Settings:
    shared = entry.setup("")
    environ = {**os.environ, **dict(shared.env), **request.env}
    if facts.own_selection:
        environ[options.BACKENDS_VARIABLE] = facts.own_selection
    flags = {**request.flags, **options.peek([*shared.args, *request.args])}
    settings = resolve(flags, entry.file.parent, environ)
    return dataclasses.replace(settings, has_jit=facts.may_have_jit)


def _expected_backends(entry: Entry, settings: Settings, facts: Survey) -> list[str]:
    """The backends that the file is expected to choose, then the additional ones."""
    selected = registry.selected_names(settings)
    known = registry.known_names(settings)
    names: list[str] = []
    for limit in facts.limits or [None]:
        if limit is None or settings.target_backends:
            names += selected
        else:
            spelled = (name.strip().lower() for name in limit)
            names += [name for n in spelled if (name := registry.ALIASES.get(n, n)) in known]
    return list(dict.fromkeys([*names, *entry.additional]))


def _plan_entry(entry: Entry, request: Request, result: Plan) -> None:
    facts = survey(entry.file)
    settings = _settings(entry, request, facts)
    asked = request.policy.with_slow_tests() if settings.full_tests else request.policy
    reference = registry.reference_name(settings)
    expected = [name for name in _expected_backends(entry, settings, facts) if name != reference]
    possible = [tag for group in asked.needs for tag in group if facts.mentions(tag)]

    def why_not(backend: str) -> str | None:
        if why := entry.why_disabled(reference, by_name_only=True):
            return f"its reference, {reference}, is {why}"
        if entry.tier and not any(entry.tier in group for group in asked.needs):
            return f"in a tier of its own, so it needs --test_tag_filters={entry.tier}"
        tags = {backend, *entry.tags(backend)}
        return entry.why_disabled(backend) or asked.why_not(tags, possible)

    def key_of(backend: str) -> tuple[Setup, Policy]:
        return entry.setup(backend), asked.given({backend, *entry.tags(backend)})

    groups: dict[tuple[Setup, Policy], list[str]] = {}
    for backend in expected or [reference]:
        if why := why_not(backend):
            result.left_out.append((entry.name, backend, why))
        else:
            groups.setdefault(key_of(backend), []).append(backend)
    known = [name for name in registry.known_names(settings) if name != reference]
    refused = [name for name in known if why_not(name)]
    if facts.may_choose_others and "target_backends" not in request.flags:
        # Each other way to run the file needs a job too, in case the file chooses its backends.
        for backend in (name for name in known if name not in (*expected, *refused)):
            named = backend if backend in entry.singled_out else reference
            if named not in groups.setdefault(key_of(backend), [named]) and named != reference:
                groups[key_of(backend)].append(named)
    # A job covers every backend with its settings, whether or not that was expected.
    covered = {key: [n for n in known if n not in refused and key_of(n) == key] for key in groups}
    tags_asked = [tag for group in asked.needs for tag in group]
    alone = (DISTRIBUTED,) in asked.needs
    for (setup, policy), backends in groups.items():
        scope = Scope(entry.additional, tuple(covered[setup, policy]))
        job = Job(
            entry.name,
            str(entry.file),
            tuple(backends),
            reference,
            scope,
            policy,
            request.flags,
            setup.timeout,
            shard_count=setup.shard_count,
            env=tuple(sorted({**request.inherited, **dict(setup.env), **request.env}.items())),
            args=(*setup.args, *request.args),
            repeat=(*request.repeat, *["--full_tests"] * (SLOW in tags_asked)),
            clients=setup.clients,
            private_network=setup.private_network,
            fresh=alone or setup.clients > 1 or facts.configures_tensorflow,
            alone=alone or setup.clients > 1,
        )
        result.jobs += [dataclasses.replace(job, shard=n) for n in range(setup.shard_count)]
