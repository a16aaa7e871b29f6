"""One run of one test: its calls, their verdicts, and the failures that it expects."""

from __future__ import annotations

import functools
import sys
import types
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from lockstep.backends import registry
from lockstep.backends.client import client_for
from lockstep.compare.tolerance import Rules, Tolerance
from lockstep.compare.verdict import Verdict
from lockstep.errors import BackendError, LockstepError, MismatchError, VerdictError
from lockstep.execution import messages
from lockstep.execution.call import Call
from lockstep.execution.instances import Instances
from lockstep.execution.judging import check_paths, configured_tolerances, judge
from lockstep.model.tracing import Binding, Model
from lockstep.outcome import Failure, Stage
from lockstep.record import folders
from lockstep.record.bundle import Bundle
from lockstep.record.dumping import dumper_for
from lockstep.settings import dump_config
from lockstep.testing import charges, summary, tracebacks
from lockstep.testing.expectations import Expectations, ExpectedStop
from lockstep.testing.selection import Selection

MAX_WARNINGS = 20


@dataclass(eq=False)
class Entry:
    """A compared call, and how it stands in the summary."""

    call: Call
    module: str
    where: types.TracebackType | None
    standing: dict[str, str] = field(default_factory=dict)


class Trial:
    listener: ClassVar[Callable[[Trial, str, Call, Rules], None] | None] = None
    """Hears of each call, and again with its tolerances when it is judged."""

    def __init__(
        self,
        test: str,
        selection: Selection,
        models: Mapping[str, Model],
        tolerances: Sequence[Tolerance],
        record: summary.Record,
    ) -> None:
        self.selection, self.record, self._test = selection, record, test
        settings = selection.settings
        self.intended: Collection[str] = ()
        """The warnings that this test means to earn."""
        self.instances: dict[str, Instances] = {}
        for name, model in models.items():
            self.add_model(name, model)
        self._rules = [
            self._canonical(configured_tolerances(settings)),
            self._canonical(tolerances),
        ]
        config = settings.dump_config
        self._dumper = dumper_for(dump_config.load(config)) if config else None
        self._expectations = Expectations(selection)
        self._unasserted: dict[Entry, None] = {}
        self._dropped: list[Entry] = []
        self._late: list[LockstepError] = []
        self._late_count = 0
        self._clients = {n: client_for(s) for n, s in selection.specs.items() if s.factory}
        for name, client in self._clients.items():
            record.count(name, "compiled", -client.compiled)
            record.count(name, "cached", -client.cached)

    def _canonical(self, rules: Sequence[Tolerance]) -> list[Tolerance]:
        name = functools.partial(
            registry.canonical, settings=self.selection.settings, origin="Tolerance"
        )
        return [
            Tolerance(**{**rule.to_json(), "backend": name(rule.backend)}) if rule.backend else rule
            for rule in rules
        ]

    @property
    def unexplained(self) -> Collection[str]:
        """The backends whose compile errors need no reproducer."""
        wanted = self.selection.settings.capture_crash_reproducer
        return self._expectations.compile_failures if wanted else self.selection.specs

    def add_model(self, name: str, model: Model) -> None:
        selection = self.selection
        self.instances[name] = Instances(
            model, selection.reference, selection.settings.backend_timeout
        )

    def _run(self, module: str, binding: Binding, backends: Sequence[str]) -> Call:
        self._judge_dropped()
        specs = [spec for name, spec in self.selection.specs.items() if name in backends]
        return self.instances[module].call(binding, specs, self.unexplained)

    def admit(self, module: str, call: Call) -> Entry:
        """Takes in a call, and raises if a backend failed in an unexpected way."""
        backends = list(call.outcomes)
        if Trial.listener:
            Trial.listener(self, module, call, self._rules)
        if self._dumper:
            timeout = self.selection.settings.backend_timeout
            for problem in self._dumper.dump(call, module, self.selection.specs, timeout):
                self._note(problem)
        failed = {name: out.failure for name, out in call.outcomes.items() if out.failure}
        expected = self._expectations.sort(backends, {n: f.stage for n, f in failed.items()})
        for name in expected:
            self.record.count(name, "expected")
        if unexpected := {name: f for name, f in failed.items() if name not in expected}:
            raise self._backend_error(module, call, unexpected, expected)
        if expected and (len(backends) == 1 or call.reference in expected):
            raise ExpectedStop
        for name, outcome in call.outcomes.items():
            for note in outcome.notes:
                self._note(f"{name}: {note} in some calls.")
        return Entry(call, module, tracebacks.users_line(sys._getframe()))

    def call_one(self, module: str, binding: Binding, backend: str) -> Call:
        entry = self.admit(module, self._run(module, binding, [backend]))
        self.record.count(backend, "alone")
        return entry.call

    def call_many(self, module: str, binding: Binding, backends: Sequence[str]) -> Entry:
        entry = self.admit(
            module, self._run(module, binding, [self.selection.reference, *backends])
        )
        self._unasserted[entry] = None
        return entry

    def watch(self, entry: Entry, handle: object) -> None:
        """Once the test has let go of a result it cannot assert on it, so it is judged early.
        That keeps memory flat over any number of calls."""
        weakref.finalize(handle, _drop, self._dropped, weakref.ref(entry))

    def ignore(self, entry: Entry) -> None:
        if entry in self._unasserted:
            del self._unasserted[entry]
            entry.call.receipt.doubted.update(entry.call.targets)
            for name in entry.call.targets:
                self._stand(entry, name, "ignored")

    def check(self, entry: Entry, rules: Rules = (), inherit: bool = True) -> None:
        """Judges a call, and raises if a backend disagrees."""
        call, rules = entry.call, [self._canonical(level) for level in rules]
        check_paths(call, rules)
        levels = [*self._rules, *rules] if inherit else rules
        if Trial.listener:
            Trial.listener(self, entry.module, call, levels)
        verdicts = judge(call, levels, self.selection.twins)
        self._unasserted.pop(entry, None)
        wrong = {name: Stage.MISMATCH for name, verdict in verdicts.items() if not verdict.agrees}
        expected = self._expectations.sort((), wrong)
        call.receipt.doubted.difference_update(verdicts)
        call.receipt.doubted.update(wrong)
        for name, verdict in verdicts.items():
            if verdict.agrees or name in expected:
                self._stand(entry, name, "agreed" if verdict.agrees else "expected")
            if verdict.agrees:
                for note in set(verdict.notes) - set(call.outcomes[name].notes):
                    self._note(
                        f"{name}, {call.graph.name}: {note}", once_for=f"{name}, {call.graph.name}:"
                    )
        if unexpected := [name for name in wrong if name not in expected]:
            absent = [name for name in call.targets if name not in verdicts]
            text = messages.mismatch_message(call, verdicts, [*expected, *absent])
            text += self._expectations.remarks({name: wrong[name] for name in unexpected})
            failed = {name: wrong[name] for name in unexpected}
            wrongs = {name: verdicts[name] for name in unexpected}
            error = MismatchError(text)
            raise self._charged(error, self._new_folder(), entry, failed, wrongs, levels)
        warnings = [w for verdict in verdicts.values() if verdict.agrees for w in verdict.warnings]
        self.warn(call.graph.name, warnings)
        if not call.targets and not self._expectations.any_met:
            self.warn(None, ["only the reference ran"])

    def _stand(self, entry: Entry, backend: str, standing: str) -> None:
        """A call counts once for each backend, however often it is asserted on."""
        before = entry.standing.get(backend)
        if before in (standing, "mismatched"):
            return
        if before:
            self.record.count(backend, before, -1)
        entry.standing[backend] = standing
        self.record.count(backend, standing)
        if standing in ("agreed", "mismatched"):
            self._stand(entry, entry.call.reference, "reference")

    def _note(self, note: str, once_for: str | None = None) -> None:
        if not any(other.startswith(once_for or note) for other in self.record.notes):
            self.record.notes.append(note)

    def warn(self, subject: str | None, warnings: Sequence[str]) -> None:
        warnings = [warning for warning in warnings if warning not in self.intended]
        if warnings and self.selection.settings.strict:
            reasons = "; ".join(dict.fromkeys(warnings))
            raise VerdictError(f"--strict: {subject or 'this call'} proves nothing: {reasons}.")
        for warning in warnings:
            text = f"{subject}: {warning}" if subject else warning
            if text not in self.record.warnings and len(self.record.warnings) < MAX_WARNINGS:
                self.record.warnings.append(text)

    def _backend_error(
        self, module: str, call: Call, failed: Mapping[str, Failure], expected: Sequence[str]
    ) -> BaseException:
        verdicts = judge(call, self._rules) if call.reference in call.outcomes else {}
        folder = self._new_folder()
        text = messages.failure_message(call, failed, verdicts, expected, folder)
        text += self._expectations.remarks({name: f.stage for name, f in failed.items()})
        stages = {name: failure.stage for name, failure in failed.items()}
        stages.update((n, Stage.MISMATCH) for n, verdict in verdicts.items() if not verdict.agrees)
        # A call on `tf` alone raises what TensorFlow raised, as calling the module would.
        own = next(iter(failed.values())).error if len(call.outcomes) == 1 else None
        error = own or BackendError(text)
        return self._charged(
            error, folder, Entry(call, module, None), stages, verdicts, self._rules
        )

    def _new_folder(self) -> Path:
        return folders.new_bundle_path(self.selection.settings.artifacts_dir, self._test)

    def _charged(
        self,
        error: BaseException,
        folder: Path,
        entry: Entry,
        failed: Mapping[str, Stage],
        verdicts: Mapping[str, Verdict],
        rules: Rules,
    ) -> BaseException:
        def count() -> None:
            for name in verdicts.keys() - failed.keys():
                self._stand(entry, name, "agreed")
            for name, stage in failed.items():
                self._stand(entry, name, "mismatched" if stage is Stage.MISMATCH else "failed")

        initial = self.instances[entry.module].model.initial
        specs, stated = self.selection.specs, [level for level in rules if any(map(str, level))]
        bundle = Bundle(
            self._test, entry.call, initial, specs, failed, stated, str(error), verdicts
        )
        return charges.attach(error, count, folder, bundle, self.selection, self.record)

    def _judge_dropped(self) -> None:
        while self._dropped:
            entry = self._dropped.pop(0)
            if entry not in self._unasserted:
                continue
            try:
                self.check(entry)
            except LockstepError as error:
                charges.charge(error, with_bundle=not self._late)
                self._late_count += 1
                if not self._late:
                    self._late.append(type(error)(str(error)).with_traceback(entry.where))

    def settle(self) -> None:
        """Judges every result that the test did not assert on."""
        self._dropped += self._unasserted
        self._judge_dropped()
        if self._late:
            error, others, self._late_count = self._late.pop(), self._late_count - 1, 0
            more = f" So did {others} more." if others else ""
            error.args = (
                f"The test never asserted on this result, so it was judged anyway, and failed."
                f"{more} To leave a result out, call .ignore() on it.\n\n{error}",
            )
            raise error

    def conclude(self, ran_to_end: bool) -> None:
        """The checks that end a test that has not failed."""
        self.settle()
        timeout = self.selection.settings.backend_timeout
        for name, client in self._clients.items():
            if isinstance(status := client.status(timeout), Failure):
                self.record.count(name, "failed")
                self.record.failures[name] = {"stage": str(Stage.UNAVAILABLE)}
                raise BackendError(f"{name} is selected, but unavailable: {status.summary}")
        if ran_to_end:
            self._expectations.check_all_failed(self.record)

    def close(self) -> None:
        for name, client in self._clients.items():
            self.record.count(name, "compiled", client.compiled)
            self.record.count(name, "cached", client.cached)
            self.record.versions.update({name: client.version} if client.version else {})
        self.forget_unasserted()
        self.instances.clear()

    def forget_unasserted(self) -> None:
        """The test has failed already, perhaps before it could state a tolerance for these."""
        self._unasserted.clear()
        self._dropped.clear()
        self._late.clear()


def _drop(dropped: list[Entry], reference: weakref.ref[Entry]) -> None:
    if entry := reference():
        dropped.append(entry)
