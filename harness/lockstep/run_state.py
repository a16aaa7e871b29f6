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
from lockstep.errors import UsageError, chained, unknown
from lockstep.settings import Settings, resolve
from lockstep.settings.file_scope import FileScopes
from lockstep.settings.options import OPTIONS
from lockstep.thread_errors import ThreadErrors, wait_for_threads

Error = TypeVar("Error", bound=BaseException)

WARNINGS_SHOWN = 10
NOTHING_COMPARED = "--strict: nothing was compared in this run, so it proves nothing."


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
            if total in ("agreed", "mismatched", "disagreed"):
                self.count_call(counted, self.reference, "reference")

    def add_failure(self, error: BaseException, write_bundle: bool = True) -> None:
        """Counts a failure that the test did not catch, writes its bundle, and adds the bundle's
        path to its message. Does the same for each error that it was raised from."""
        for link in chained(error):
            if (comparison := vars(link).pop("comparison", None)) is None:
                continue
            before, filed = comparison.message(), comparison.file(self.test, write_bundle)
            failed, counted = comparison.failed, comparison.status.counted
            for name in {*comparison.verdicts, *failed} - {
                *comparison.expected,
                *comparison.uncounted,
            }:
                totals = {None: "agreed", "mismatch": "mismatched"}
                self.count_call(counted, name, totals.get(failed.get(name), "failed"))
            self.failures = {**filed.cells, **self.failures}
            if hasattr(link, "comparison"):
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
        return [asdict(record) for record in taken]

    def plain_record(self, reference: str) -> Record:
        """The record of what the current test does through the plain API."""
        self._plain = self._plain or self.new_record("call")
        self._plain.reference = reference
        return self._plain

    def count_plain_call(self, comparison: Any, verdicts: Mapping[str, Any]) -> None:
        """In a test run, the plain API's comparisons are in the summary and the results too."""
        if self.has_runner or self.records or self.strict:
            record = self.plain_record(comparison.reference)
            record.versions.update(comparison.session.versions)
            for name, verdict in verdicts.items():
                total = "agreed" if verdict.agrees else "disagreed"
                record.count_call(comparison.status.counted, name, total)
                record.note_sharpness(name, comparison.call.graph.name, verdict)

    def add_plain_failure(self, error: BaseException, test: str) -> None:
        """For an error that ended a test which is no `SavedModelTestCase`."""
        for link in chained(error):
            if (comparison := vars(link).get("comparison")) is not None:
                record = self.plain_record(comparison.reference)
                record.test = test
                record.add_failure(link)

    def raising(self, error: Error) -> Error:
        self.thread_errors.watch(error)
        return error

    def uncaught_in_plain_test(self, test: str, older_threads: set[threading.Thread]) -> str:
        """The failures of the plain API that a test left on other threads, as one message."""
        if "lockstep.engine.session" in sys.modules:
            wait_for_threads(older_threads)
        errors = self.thread_errors.take_uncaught()
        for error in errors[:1]:
            self.add_plain_failure(error, test)
        texts = ["".join(traceback.format_exception_only(error)).rstrip() for error in errors[:1]]
        return "".join(
            f"Nothing caught this failure on another thread or task.\n{t}" for t in texts
        )

    def finish(self) -> None:
        """At exit: prints the summary, and makes the exit status 1 if a pass would be false."""
        atexit.unregister(self.finish)
        if uncaught := self.uncaught_in_plain_test("script", set()):
            self.problems.append(uncaught)
        records = self.drain()
        if records:
            print("\nLockstep summary", *summary_lines(records), sep="\n", file=sys.stderr)
        if self.strict and not self.has_runner and not proves_something(records):
            self.problems.append(NOTHING_COMPARED)
        if self.problems:
            print(*(f"lockstep: {text}" for text in self.problems), sep="\n", file=sys.stderr)
            atexit.register(_FailLast())


class _FailLast:
    """Makes the exit status 1, once every other exit handler has run.

    Python has no way to change the status this late, or to add a handler that runs last. It does
    release all handlers after the last has run, and that ends the process here.
    """

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)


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
    compared = counts["agreed"] + counts["mismatched"] + counts["disagreed"]
    if "reference" in counts and not compared:
        parts = [f"{plural(counts['reference'], 'call')} compared, as the reference"]
        parts += [f"{counts['failed']} failed"] if counts["failed"] else []
    else:
        failed = counts["mismatched"] + counts["failed"]
        parts = [f"{plural(compared, 'call')} compared, {counts['agreed']} agreed, {failed} failed"]
    extras = (
        ("disagreed", f"{counts['disagreed']} disagreed without failing a test"),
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
    if not any(c["agreed"] or c["mismatched"] or c["disagreed"] for c in totals.values()):
        text.append("  Nothing was compared in this run.")
    text += dict.fromkeys(f"  {note}" for record in records for note in record["notes"])
    for warning, tests in list(warnings.items())[:WARNINGS_SHOWN]:
        more = f" and {len(tests) - 1} more" if len(tests) > 1 else ""
        text.append(f"  Warning: {warning} ({tests[0]}{more})")
    if len(warnings) > WARNINGS_SHOWN:
        text.append(f"  ... and {len(warnings) - WARNINGS_SHOWN} more warnings.")
    if warnings:
        text.append("  --strict turns warnings into failures.")
    return text
