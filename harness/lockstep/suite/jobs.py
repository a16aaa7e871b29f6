"""A job, and what comes of it. Both are plain data, so they cross processes and machines."""

from __future__ import annotations

import dataclasses
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.record.results import Cell, Status
from lockstep.suite.policy import Policy, Scope

TIMEOUT_SIGNAL = signal.SIGUSR2
"""Asks a job where it is, before it is killed."""

WHOLE_FILE = "(file)"
"""Stands for the test's name in a failure that belongs to no test."""


@dataclass(frozen=True)
class Job:
    """One shard of one entry, on the backends that can share a process."""

    name: str
    file: str
    backends: tuple[str, ...]
    reference: str
    scope: Scope
    policy: Policy
    flags: Mapping[str, Any]
    timeout: float
    shard: int = 0
    shard_count: int = 1
    env: tuple[tuple[str, str], ...] = ()
    args: tuple[str, ...] = ()
    repeat: tuple[str, ...] = ()
    """The flags of `lockstep test`, besides the settings, that running it again needs."""
    clients: int = 1
    private_network: bool = False
    fresh: bool = False
    """Its process imports TensorFlow for itself."""
    alone: bool = False
    """Each test gets a process, and nothing runs beside it."""
    tests: tuple[str, ...] | None = None
    """In a sequel to a process that left work undone: the tests to run."""

    @property
    def label(self) -> str:
        shard = f", shard {self.shard + 1} of {self.shard_count}" if self.shard_count > 1 else ""
        return f"{self.name} ({', '.join(self.backends)}{shard})"

    def on(self, backends: Sequence[str]) -> Job:
        """The same job on some of its backends. With the first, it keeps the unforeseen ones."""
        unforeseen = [name for name in self.scope.only or () if name not in self.backends]
        only = *backends, *(unforeseen if self.backends[0] in backends else ())
        scope = dataclasses.replace(self.scope, only=only)
        return dataclasses.replace(self, backends=tuple(backends), scope=scope)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Job:
        parts = {
            "scope": Scope(**_tuples(data["scope"])),
            "policy": Policy(**_tuples(data["policy"])),
        }
        return cls(**{**_tuples(data), **parts})


def _tuples(value: Any) -> Any:
    """Undoes what JSON does to tuples."""
    if isinstance(value, dict):
        return {key: _tuples(item) for key, item in value.items()}
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


@dataclass
class JobResult:
    job: Job
    cells: list[Cell] = field(default_factory=list)
    records: list[dict[str, Any]] = field(default_factory=list)
    """What each test did, for the closing summary."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The tests that their own tags left out, and why."""
    output: str = ""
    seconds: float = 0.0
    modules: list[str] = field(default_factory=list)
    """The user's files that it imported."""
    worker: str = ""

    @classmethod
    def not_run(cls, job: Job, stage: str, message: str) -> JobResult:
        cells = [Cell(job.name, WHOLE_FILE, b, Status.FAILED, stage, message) for b in job.backends]
        return cls(job, cells, output=message)

    @property
    def failed(self) -> list[str]:
        return list(dict.fromkeys(c.backend for c in self.cells if c.status is Status.FAILED))
