"""The results file: one cell for each test on each backend. See docs/reference/formats.md."""

from __future__ import annotations

import datetime
import enum
import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.errors import UsageError
from lockstep.record.folders import replace_text, versions
from lockstep.textfile import read_text

FORMAT_VERSION = 2
"""Version 1 had no `undecided` status and no `earlier_results`."""

MAX_FILE_BYTES = 1 << 30


class Status(enum.StrEnum):
    SKIPPED = "skipped"
    PASSED = "passed"
    EXPECTED = "expected"
    INCOMPLETE = "incomplete"
    """Something else's failure ended the test before this backend had a verdict."""
    UNDECIDED = "undecided"
    """The backend gave a result that could not be judged."""
    FAILED = "failed"

    @property
    def severity(self) -> int:
        return list(Status).index(self)


RED = Status.FAILED, Status.UNDECIDED
"""The statuses of a backend that keeps its test from passing."""

Key = tuple[str, str, str]


@dataclass(frozen=True)
class Cell:
    file: str
    test: str
    backend: str
    status: Status
    stage: str = ""
    message: str = ""
    seconds: float = 0.0
    compared: int = 0
    warnings: list[str] = field(default_factory=list)
    sharpness: dict[str, float] = field(default_factory=dict)
    """For each output that agreed, the smallest relative fault that would have been caught."""
    rerun: str = ""
    """The command that runs it again."""
    bundle: str = ""
    picture: dict[str, Any] = field(default_factory=dict)
    """What `compare.picture` makes of the first wrong output."""
    location: dict[str, Any] = field(default_factory=dict)
    """What `locate` found."""
    layers: dict[str, Any] = field(default_factory=dict)
    """What `lockstep check --layers` found."""
    error: str = ""
    """The backend's own error, or an account of the mismatch, in one line."""
    signature: dict[str, Any] = field(default_factory=dict)
    """The facts that tell this failure from another."""

    @property
    def key(self) -> Key:
        return self.file, self.test, self.backend

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value or name in _NAMING}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Cell:
        fields = {name: data[name] for name in _TYPES if name in data}
        for name, value in fields.items():
            if not isinstance(value, _TYPES[name]):
                raise TypeError(f"a cell's {name} is {value!r:.40}")
        return cls(**{**fields, "status": Status(data["status"])})


_NAMING = ("file", "test", "backend")
_TYPES: dict[str, Any] = {
    **{name: type(value) for name, value in vars(Cell("", "", "", Status.PASSED)).items()},
    "status": str,
    "seconds": int | float,
}


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def checkout_root() -> str:
    """The top folder of the git checkout that the current folder is in, or else empty text."""
    folders = Path.cwd(), *Path.cwd().parents
    return next((str(folder) for folder in folders if os.path.exists(folder / ".git")), "")


@dataclass
class Results:
    command: str
    started: str = field(default_factory=_now)
    complete: bool = False
    """False in a file that a killed run left."""
    earlier_results: str = ""
    """Until the run is complete: the name of the copy, beside this file, of what it replaced."""
    directory: str = field(default_factory=os.getcwd)
    """Where the run started. With `checkout`, it lets the report make paths relative."""
    checkout: str = field(default_factory=checkout_root)
    versions: dict[str, str] = field(default_factory=versions)
    backends: dict[str, str] = field(default_factory=dict)
    """Each one's version and device."""
    left_out: list[dict[str, str]] = field(default_factory=list)
    gate: dict[str, Any] = field(default_factory=dict)
    campaign: dict[str, Any] = field(default_factory=dict)
    """For `lockstep fuzz`, whose cells are findings: its `headline`, and a `table` of programs."""
    cells: dict[Key, Cell] = field(default_factory=dict)
    _encoded: dict[Key, str] = field(default_factory=dict, repr=False, compare=False)

    def add(self, cells: Iterable[Cell]) -> None:
        """Where two jobs report on one cell, the worse status is kept."""
        for cell in cells:
            other = self.cells.get(cell.key)
            if not other or cell.status.severity > other.status.severity:
                self.cells[cell.key] = cell
                self._encoded[cell.key] = json.dumps(cell.to_json())

    def totals(self) -> dict[str, Counter[Status]]:
        totals: dict[str, Counter[Status]] = {}
        for cell in self.cells.values():
            totals.setdefault(cell.backend, Counter())[cell.status] += 1
        return dict(sorted(totals.items()))

    def with_status(self, *statuses: Status) -> list[Cell]:
        return [cell for _, cell in sorted(self.cells.items()) if cell.status in statuses]

    def never_run(self) -> list[Cell]:
        """One cell of each test that was skipped wherever it was tried."""
        ran = {key[:2] for key, cell in self.cells.items() if cell.status is not Status.SKIPPED}
        skipped = reversed(self.with_status(Status.SKIPPED))
        return list({c.key[:2]: c for c in skipped if c.key[:2] not in ran}.values())[::-1]

    def header(self) -> dict[str, Any]:
        facts = {name: v for name, v in vars(self).items() if name not in ("cells", "_encoded")}
        return {"format_version": FORMAT_VERSION, **facts}

    def to_text(self) -> str:
        """Each cell is encoded once, since the file is written again after every job."""
        cells = ",\n  ".join(text for _, text in sorted(self._encoded.items()))
        return f'{json.dumps(self.header(), indent=1)[:-2]},\n "cells": [\n  {cells}\n ]\n}}\n'

    def write(self, path: Path) -> None:
        replace_text(path, self.to_text())


def read_versioned(path: Path, what: str, newest: int) -> dict[str, Any]:
    try:
        data = json.loads(read_text(path, MAX_FILE_BYTES))
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is no {what}: it is not valid JSON ({error}).") from None
    if not isinstance(data, dict) or type(data.get("format_version")) is not int:
        raise UsageError(f"{path} is no {what}: it has no format_version.")
    if data["format_version"] > newest:
        raise UsageError(
            f"{path} has format version {data['format_version']}, and this Lockstep reads up to "
            f"{newest}. Upgrade Lockstep."
        )
    return data


def read(path: Path) -> Results:
    data = read_versioned(path, "results file", FORMAT_VERSION)
    results = Results("", started="", directory="", checkout="", versions={})
    try:
        for name, default in results.header().items():
            if name != "format_version" and name in data:
                if not isinstance(data[name], type(default)):
                    raise TypeError(f"its {name} is {data[name]!r:.40}")
                setattr(results, name, data[name])
        results.add(map(Cell.from_json, data["cells"]))
    except (KeyError, TypeError, ValueError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UsageError(
            f"{path} is no results file: {problem}. Write one with --results."
        ) from None
    return results


ERROR = "error"
"""The stage of a failure that is no backend's: the test's own assertion or exception."""

MAX_MESSAGE_CHARACTERS = 20_000


def cells_of(file: str, report: Mapping[str, Any], backends: Sequence[str]) -> list[Cell]:
    """`report` has the `test`, its `outcome`, `message` and `seconds`, and Lockstep's `records`.

    Each of `backends` gets a cell even if the test did not use it.
    """
    outcome, message = Status(report["outcome"]), shorten(report["message"])
    counts: dict[str, Counter[str]] = {}
    failures: dict[str, dict[str, Any]] = {}
    expected: dict[str, dict[str, Any]] = {}
    reasons: dict[str, str] = {}
    undecided: dict[str, dict[str, Any]] = {}
    warnings: list[str] = []
    sharpness: dict[str, dict[str, float]] = {}
    reference = ""
    for record in report["records"]:
        for name, counted in record["counts"].items():
            counts.setdefault(name, Counter()).update(counted)
        failures.update(record["failures"])
        expected.update(record["expected"])
        reasons.update(record["reasons"])
        undecided.update(record["undecided"])
        warnings += record["warnings"]
        for name, outputs in record.get("sharpness", {}).items():
            sharpness.setdefault(name, {}).update(outputs)
        reference = record["reference"] or reference
    tried = [name for name in counts if name != reference and not counts[name]["skipped"]]
    if not tried and not (outcome is Status.SKIPPED and backends):
        tried = list(counts)[:1] or list(backends)
    kinds = "agreed", "alone", "expected", "disagreed", "undecided"
    used = [name for name in counts if any(counts[name][kind] for kind in kinds)]
    if (used == [reference] or reference in expected) and outcome is Status.PASSED:
        tried.append(reference)

    def judge(name: str, count: Counter[str]) -> tuple[Status, str]:
        if name in reasons or outcome is Status.SKIPPED:
            return Status.SKIPPED, reasons.get(name, message)
        if name not in tried:
            return Status.SKIPPED, "It is not among this test's backends."
        if outcome in RED:
            is_tests_own = outcome is Status.FAILED and not failures
            if name in failures or reference in failures or is_tests_own:
                return Status.FAILED, message
            if name in undecided or not (failures or undecided):
                return Status.UNDECIDED, message
            what = "the failure of" if failures else "an undecided result of"
            why = f"{count['agreed']} agreed before {what} {', '.join(failures or undecided)}"
            return Status.INCOMPLETE, f"Of the test's calls, {why} ended it."
        if outcome is Status.INCOMPLETE:
            return outcome, message
        if name in expected or outcome is Status.EXPECTED:
            return Status.EXPECTED, message
        if reference in expected and name not in used:
            return Status.SKIPPED, f"The reference, {reference}, fails as expected."
        if used and name not in used:
            return Status.SKIPPED, "The test made no call on it."
        return Status.PASSED, ""

    cells = []
    for name in dict.fromkeys([*backends, *tried, *reasons]):
        count = counts.get(name, Counter())
        status, text = judge(name, count)
        failure = failures.get(name) or failures.get(reference) or {"stage": ERROR}
        facts = {
            Status.FAILED: failure,
            Status.UNDECIDED: undecided.get(name, {}),
            Status.EXPECTED: expected.get(name, {}),
        }.get(status, {})
        cells.append(
            Cell(
                file,
                report["test"],
                name,
                status,
                seconds=round(report["seconds"], 3),
                compared=count["agreed"] + count["mismatched"],
                warnings=warnings if status is Status.PASSED else [],
                sharpness=sharpness.get(name, {}),
                **{"message": text, **facts},
            )
        )
    return cells


def shorten(message: str) -> str:
    if len(message) <= MAX_MESSAGE_CHARACTERS:
        return message
    half = MAX_MESSAGE_CHARACTERS // 2
    return f"{message[:half]}\n[{len(message) - 2 * half} characters left out]\n{message[-half:]}"
