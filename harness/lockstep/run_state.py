"""What belongs to a whole run in this process: its flags, what its tests did, and how it ends.

The pytest plugin imports this in every project, so it needs neither NumPy nor TensorFlow.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from lockstep import console
from lockstep.console import plural
from lockstep.errors import (
    LockstepError,
    UndecidedError,
    UsageError,
    VerdictError,
    chained,
    unknown,
)
from lockstep.settings import Settings, resolve
from lockstep.settings.file_scope import FileScopes
from lockstep.settings.options import OPTIONS
from lockstep.thread_errors import ThreadErrors, wait_for_threads

Error = TypeVar("Error", bound=BaseException)

WARNINGS_SHOWN = 10
NOTHING_COMPARED = "--strict: nothing was compared in this run, so it proves nothing."

_COMPARED = "agreed", "mismatched", "disagreed", "undecided"
"""The totals of calls whose result was compared with the reference's."""

_ONCE_THE_TEST_FAILS = {"disagreed": "mismatched", "returned_failure": "failed"}
"""The plain API returns a failure and does not raise it, so it starts in a total of its own."""


@dataclass
class Record:
    """What one test did. It is plain data, so that it can be sent to the process that reports."""

    test: str
    counts: dict[str, dict[str, int]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    reference: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    failures: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each backend that failed the test, the fields of its cell."""
    expected: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The same for each backend that failed as a marker says."""
    undecided: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The same for each backend whose result could not be judged. Its `error` says why."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why a backend was skipped."""
    sharpness: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each backend and each output that agreed: the smallest relative fault that would have
    been caught, in the least sharp call."""

    def note_sharpness(self, backend: str, function: str, verdict: Any) -> None:
        with _counting:
            verdict.add_sharpness(self.sharpness.setdefault(backend, {}), f"{function}: ")

    def count(self, backend: str, total: str, change: int = 1) -> None:
        with _counting:
            counts = self.counts.setdefault(backend, {})
            counts[total] = counts.get(total, 0) + change

    def count_call(self, counted: dict[str, str], backend: str, total: str) -> None:
        """Counts a call once for each backend, however often it is asserted on.

        `counted` is the call's own note of the totals that it is in.
        """
        with _counting:
            if (before := counted.get(backend)) in (total, "mismatched"):
                return
            if before:
                self.count(backend, before, -1)
            counted[backend] = total
            self.count(backend, total)
            if total in _COMPARED:
                self.count_call(counted, self.reference, "reference")

    def add_failure(self, error: BaseException, write_bundle: bool = True) -> None:
        """Counts a failure that the test did not catch, writes its bundle, and adds the bundle's
        path to its message. Does the same for each error that it was raised from."""
        for link in chained(error):
            if (comparison := vars(link).get("comparison")) is None:
                continue
            vars(link)["comparison"] = None
            before, filed = comparison.message(), comparison.file(self.test, write_bundle)
            failed, counted = comparison.failed, comparison.status.counted
            for name in {*comparison.verdicts, *failed} - {
                *comparison.expected,
                *comparison.uncounted,
            }:
                no_failure = "undecided" if name in comparison.undecided else "agreed"
                totals = {None: no_failure, "mismatch": "mismatched"}
                self.count_call(counted, name, totals.get(failed.get(name), "failed"))
            self.failures = {**filed.cells, **self.failures}
            for name, why in comparison.undecided.items():
                self.undecided.setdefault(name, {"error": why, "bundle": str(filed.bundle or "")})
            if isinstance(link, LockstepError):
                text = str(link).replace(before, filed.message)
                link.args = (f"{text}\n\n{filed.ending}".rstrip(),)
            else:  # TensorFlow's own error.
                link.add_note(filed.ending)


_counting = threading.RLock()


class RunState:
    def __init__(self) -> None:
        self.flags: dict[str, Any] = {}
        """Those of pytest or of `lockstep test`. A file's own arguments beat them."""
        self.scope: Any = None
        """In a job of `lockstep test`: how it changes the backends that its file would choose."""
        self.has_runner = False
        """Whether pytest or `lockstep test` collects the records, and decides the exit status."""
        self.listener: Callable[..., None] | None = None
        """Is told of each test's calls, for `lockstep bench`."""
        self.files = FileScopes()
        self.thread_errors = ThreadErrors()
        self.records: list[Record] = []
        self.strict = False
        """Whether a test class was loaded with `--strict`."""
        self.has_strict_session = False
        """Whether the plain API was used with `--strict`."""
        self.problems: list[str] = []
        """Why the run fails, though no test did."""
        self._plain: Record | None = None
        self._returned = Record("")
        """Has the `failures` and `undecided` that the plain API has returned to this test."""

    def settings_for(
        self,
        file: Path | None,
        keywords: Mapping[str, Any] | None = None,
        others: Iterable[str] = (),
    ) -> Settings:
        """The settings for the tests or calls in this file.

        `others` are the caller's other keywords, to suggest for one that is misspelt.
        """
        for name in set(keywords or ()) - OPTIONS.keys():
            raise UsageError(unknown("keyword", name, ["backends", *others, *OPTIONS]))
        absl = sys.modules.get("absl.flags")
        defined = [absl.FLAGS[name] for name in OPTIONS if name in absl.FLAGS] if absl else []
        typed = {f.name: f.value for f in defined if not f.using_default_value or f.present}
        start = file.parent if file else Path.cwd()
        return resolve({**self.flags, **typed}, start, self.files.environment_for(file), keywords)

    def in_this_job(self, backends: Sequence[str]) -> list[str]:
        scope = self.scope
        return [n for n in (*backends, *scope.add) if scope.covers(n)] if scope else [*backends]

    def new_record(self, test: str) -> Record:
        self.records.append(record := Record(test))
        return record

    def drain(self) -> list[dict[str, Any]]:
        """Takes the records so far. What nobody takes is summarised when the process exits."""
        taken, self.records, self._plain = self.records, [], None
        self._returned = Record("")
        return [asdict(record) for record in taken]

    def plain_record(self, reference: str) -> Record:
        """The record of what the current test does through the plain API."""
        self._plain = self._plain or self.new_record("call")
        self._plain.reference = reference
        return self._plain

    @property
    def _is_test_run(self) -> bool:
        return bool(self.has_runner or self.records or self.strict)

    def count_plain_call(self, comparison: Any, verdicts: Mapping[str, Any]) -> None:
        """In a test run, the plain API's comparisons are in the summary and the results too."""
        if not self._is_test_run:
            return
        record, counted = self.plain_record(comparison.reference), comparison.status.counted
        record.versions.update(comparison.runners.versions)
        for name, failure in comparison.failures.items():
            record.count_call(counted, name, "returned_failure")
            self._returned.failures[name] = {"stage": str(failure.stage), "error": failure.summary}
        for name, verdict in verdicts.items():
            total = "agreed" if verdict.agrees else "disagreed" if verdict.fails else "undecided"
            record.count_call(counted, name, total)
            record.note_sharpness(name, comparison.call.program.name, verdict)
            if verdict.fails:
                self._returned.failures[name] = {"stage": "mismatch"}
            elif verdict.unknown:
                self._returned.undecided[name] = {"error": verdict.unknown}

    def count_check(self, result: Any) -> None:
        """Adds what `check_model` found over all its samples, and in no single call."""
        for cell in result.to_cells("", "") if self._is_test_run else ():
            record, name = self.plain_record(result.session.reference), cell.backend
            if cell.status == "failed":
                record.count(name, "returned_failure", name not in self._returned.failures)
                kept = "stage", "error", "signature", "bundle", "picture", "location", "layers"
                self._returned.failures[name] = {key: getattr(cell, key) for key in kept}
            elif cell.status == "undecided":
                record.count(name, "undecided", name not in self._returned.undecided)
                self._returned.undecided[name] = {"error": cell.message}

    def add_plain_failure(self, error: BaseException, test: str) -> bool:
        """Counts an error that ended a test. Returns whether it only says "cannot tell"."""
        links = [link for link in chained(error) if "comparison" in vars(link)]
        for link in links:
            if (comparison := vars(link)["comparison"]) is not None:
                record = self.plain_record(comparison.reference)
                record.test = test
                record.add_failure(link)
        if links or not (self._plain and isinstance(error, AssertionError | LockstepError)):
            return isinstance(error, UndecidedError)
        # An error that names no call, as from `assert result.agrees`, is put down to every call
        # that did not agree.
        record, returned = self._plain, self._returned
        record.test = test
        for name, counts in record.counts.items():
            for before, after in _ONCE_THE_TEST_FAILS.items():
                record.count(name, after, counts.pop(before, 0))
        record.failures = {**returned.failures, **record.failures}
        record.undecided = {**returned.undecided, **record.undecided}
        is_assertion = type(error) is AssertionError and bool(record.undecided)
        return isinstance(error, UndecidedError) or (is_assertion and not record.failures)

    def raising(self, error: Error) -> Error:
        self.thread_errors.watch(error)
        return error

    def uncaught_in_plain_test(
        self, test: str, older_threads: set[threading.Thread]
    ) -> LockstepError | None:
        """An error for the gravest failure of the plain API that a test left on another thread."""
        if "lockstep.session" in sys.modules:
            wait_for_threads(older_threads)
        if not (errors := self.thread_errors.take_uncaught()):
            return None
        kind = UndecidedError if self.add_plain_failure(errors[0], test) else VerdictError
        text = "".join(traceback.format_exception_only(errors[0])).rstrip()
        error = kind(f"Nothing caught this failure on another thread or task.\n{text}")
        error.comparison = None  # It has been counted.
        return error

    def finish(self) -> None:
        """At exit: prints the summary, and changes the exit status if a pass would be false."""
        if uncaught := self.uncaught_in_plain_test("script", set()):
            self.problems.append(str(uncaught))
        status = 3 if isinstance(uncaught, UndecidedError) and len(self.problems) == 1 else 1
        records = self.drain()
        if records:
            print("\nLockstep summary", *summary_lines(records), sep="\n", file=sys.stderr)
        if self.strict and not self.has_runner and not proves_something(records):
            self.problems.append(NOTHING_COMPARED)
        if self.problems:
            print(*(f"lockstep: {text}" for text in self.problems), sep="\n", file=sys.stderr)
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            # Python ignores `sys.exit` in an exit handler. This skips the handlers that were
            # registered before this module was loaded, but only in a run that must not pass.
            os._exit(status)


run_state = RunState()
atexit.register(run_state.finish)
UsageError.observers.append(run_state.thread_errors.watch_misuse)


def _totals(records: Iterable[Mapping[str, Any]]) -> dict[str, Counter[str]]:
    totals: dict[str, Counter[str]] = {}
    for record in records:
        for backend, counts in record["counts"].items():
            totals.setdefault(backend, Counter()).update(counts)
    return totals


def proves_something(records: Iterable[Mapping[str, Any]]) -> bool:
    """Whether any call was compared, or failed as its marker says."""
    kinds = "agreed", "mismatched", "disagreed", "expected"
    return any(counts[kind] for counts in _totals(records).values() for kind in kinds)


def _backend_line(counts: Counter[str]) -> str:
    compared = sum(counts[total] for total in _COMPARED)
    if "reference" in counts and not compared:
        parts = [f"{plural(counts['reference'], 'call')} compared, as the reference"]
        parts += [f"{counts['failed']} failed"] if counts["failed"] else []
    else:
        failed = counts["mismatched"] + counts["failed"]
        parts = [f"{plural(compared, 'call')} compared, {counts['agreed']} agreed, {failed} failed"]
    extras = (
        ("undecided", f"{counts['undecided']} undecided"),
        ("disagreed", f"{counts['disagreed']} disagreed without failing a test"),
        ("returned_failure", f"{counts['returned_failure']} failed without failing a test"),
        ("expected", plural(counts["expected"], "expected failure")),
        ("skipped", f"{plural(counts['skipped'], 'test')} skipped"),
        ("alone", f"{plural(counts['alone'], 'call')} run alone"),
        ("ignored", f"{counts['ignored']} ignored"),
    )
    line = ", ".join(parts + [text for key, text in extras if counts[key]])
    if counts["compiled"] or counts["cached"]:
        line += f" ({counts['compiled']} compiled, {counts['cached']} from the cache)"
    return line


def summary_lines(records: Sequence[Mapping[str, Any]]) -> list[str]:
    """The lines that end every run: one for each backend, then notes and warnings."""
    totals = _totals(records)
    warnings: dict[str, list[str]] = {}
    for record in records:
        for warning in record["warnings"]:
            warnings.setdefault(warning, []).append(record["test"])
    text = console.table([(name, _backend_line(counts)) for name, counts in totals.items()], 2)
    if not any(counts[total] for counts in totals.values() for total in _COMPARED):
        text.append("  Nothing was compared in this run.")
    undecided = [
        f"  Undecided: {record['test']} on {name}: {fields['error']}"
        for record in records
        for name, fields in record["undecided"].items()
    ]
    text += list(dict.fromkeys(undecided))[:WARNINGS_SHOWN]
    text += dict.fromkeys(f"  {note}" for record in records for note in record["notes"])
    for warning, tests in list(warnings.items())[:WARNINGS_SHOWN]:
        more = f" and {len(tests) - 1} more" if len(tests) > 1 else ""
        text.append(f"  Warning: {warning} ({tests[0]}{more})")
    if len(warnings) > WARNINGS_SHOWN:
        text.append(f"  ... and {len(warnings) - WARNINGS_SHOWN} more warnings.")
    if warnings:
        text.append("  --strict turns warnings into failures.")
    return text
