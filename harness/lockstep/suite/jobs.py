"""A job: which tests and backends it covers, and its result. All of it is plain data, so that it
can be sent to another process or machine."""

from __future__ import annotations

import dataclasses
import fnmatch
import signal
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.record.results import Cell, Status
from lockstep.settings import options

SLOW = "slow"
DISTRIBUTED = "distributed"

_NEEDS_FULL = "slow, so it needs --full_tests"


@dataclass(frozen=True)
class Policy:
    needs: tuple[tuple[str, ...], ...] = ()
    """A test must have one tag of each group."""
    refuses: tuple[tuple[str, str], ...] = ()
    """Each tag that leaves a test out, and the reason to give."""
    patterns: tuple[str, ...] = ()

    @classmethod
    def of_flags(cls, distributed: bool, tag_filters: str, test_filter: str) -> Policy:
        words = options.words(tag_filters)
        wanted = tuple(word.removeprefix("+") for word in words if not word.startswith("-"))
        refuses = {w[1:]: f"--test_tag_filters has {w}" for w in words if w.startswith("-")}
        if SLOW not in wanted:
            refuses.setdefault(SLOW, _NEEDS_FULL)
        if not distributed:
            refuses.setdefault(DISTRIBUTED, "distributed, so it needs --run_distributed_tests")
        typed = options.shell_words(test_filter, "--test_filter: ")
        patterns = [part for word in typed for part in word.split(",") if part]
        needs = [wanted, (DISTRIBUTED,) if distributed else ()]
        return cls(tuple(filter(None, needs)), tuple(refuses.items()), tuple(patterns))

    @property
    def takes_slow_tests(self) -> bool:
        return all(tag != SLOW for tag, _ in self.refuses)

    def with_slow_tests(self) -> Policy:
        return dataclasses.replace(
            self, refuses=tuple(r for r in self.refuses if r[1] != _NEEDS_FULL)
        )

    def given(self, tags: Collection[str]) -> Policy:
        """What is left to ask of each test in a file that has these tags."""
        needs = tuple(group for group in self.needs if not any(tag in tags for tag in group))
        return dataclasses.replace(self, needs=needs)

    def why_not(self, tags: Collection[str], possible: Iterable[str] = ()) -> str | None:
        """`possible` are tags that some of a file's tests may turn out to have."""
        for tag, reason in self.refuses:
            if tag in tags:
                return reason
        missing = self.given({*tags, *possible}).needs
        return f"not tagged {' or '.join(missing[0])}" if missing else None

    def matches(self, test: str) -> bool:
        """As unittest's `-k`: a part of `Class.method`, or a pattern with `*`."""
        return not self.patterns or any(
            pattern in name or fnmatch.fnmatchcase(name, pattern)
            for pattern in self.patterns
            for name in (f"__main__.{test}", test, test.partition(".")[2])
        )


@dataclass(frozen=True)
class Scope:
    """How a job changes the backends that its file would choose when run alone.

    The file still chooses, so a backend that planning could not foresee is compared too.
    """

    add: tuple[str, ...] = ()
    only: tuple[str, ...] | None = None

    def covers(self, backend: str) -> bool:
        return self.only is None or backend in self.only


TIMEOUT_SIGNAL = signal.SIGUSR2
"""Asks a job where it is, before it is killed."""

JOURNAL = "journal"
"""The file in a job's own folder that has a line of JSON for each event."""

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
    """In a follow-up to a process that left work undone: the tests to run."""

    @property
    def label(self) -> str:
        shard = f", shard {self.shard + 1} of {self.shard_count}" if self.shard_count > 1 else ""
        return f"{self.name} ({', '.join(self.backends)}{shard})"

    def on(self, backends: Sequence[str]) -> Job:
        """The same job on some of its backends. Backends that planning missed go with the first."""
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
    remarks: list[str] = field(default_factory=list)
    """What went wrong that is not in its own output, such as how its process died."""
    strict: bool = False
    """Whether its file ran with `--strict`."""

    @classmethod
    def not_run(cls, job: Job, stage: str, message: str) -> JobResult:
        cells = [Cell(job.name, WHOLE_FILE, b, Status.FAILED, stage, message) for b in job.backends]
        return cls(job, cells, output=message)

    def backends_with(self, *statuses: Status) -> list[str]:
        return list(dict.fromkeys(c.backend for c in self.cells if c.status in statuses))
