"""What a test adds to its sessions: markers, counts, and judging unasserted results."""

from __future__ import annotations

import dis
import itertools
import sys
import threading
import types
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from lockstep import thread_errors
from lockstep.compare.tolerance import Tolerance
from lockstep.comparison import Comparison
from lockstep.engine import messages
from lockstep.engine.runners import Run, Runners
from lockstep.errors import BackendError, UndecidedError, UsageError, VerdictError
from lockstep.ir.models import Binding, Model
from lockstep.outcome import Stage
from lockstep.record.call import CallStatus
from lockstep.run_state import Record, run_state
from lockstep.session import Session
from lockstep.testing.selection import Expectations, Selection

MAX_WARNINGS = 20

MAX_WAITING_CALLS, MAX_WAITING_BYTES = 32, 256 << 20
"""Beyond these, the oldest result that has not been asserted on is judged, to free its memory."""

MAX_KEPT_FAILURES = 8
"""How many of those that fail keep their values, so that a bundle can be written."""

_UNCAUGHT = (
    "This was raised on another thread or task, and nothing caught it. If the test expects it, "
    "call the future's result(), or await the task, inside assertRaises."
)


class ExpectedStop(BaseException):
    """Ends a test whose next step needs a result that is missing, as a marker expects.

    It is no `Exception`, so that the test's own handlers let it through.
    """


@dataclass(frozen=True)
class _Waiting:
    comparison: Run
    line: types.TracebackType | None
    size: int


@dataclass(frozen=True)
class _Judged:
    error: BaseException | None
    failed: Mapping[str, str]
    warnings: Sequence[str]


class TestRun:
    __test__ = False

    def __init__(self, selection: Selection, tolerances: Sequence[Tolerance], record: Record):
        self.selection, self.record, self._tolerances = selection, record, tolerances
        self.sessions: dict[str, Session] = {}
        self.allowed_warnings: Collection[str] = ()
        """Warnings that this test expects, and that `--strict` therefore ignores."""
        self._expectations = Expectations(selection)
        # With a marker, a test is about one known result, which may well be zero or infinite.
        self.allows_constant_outputs = any(marker.stage for marker in selection.markers)
        self._backends = Runners(selection.settings, selection.specs.values(), tolerances)
        self._lock = threading.RLock()
        self._waiting: dict[CallStatus, _Waiting] = {}
        self._early: dict[CallStatus, _Judged] = {}
        """These count only if the test goes on to neither assert on them nor ignore them."""
        self._older_threads = set(threading.enumerate())
        self._notes: dict[object, str] = {note: note for note in record.notes}
        self._undecided: set[str] = set()
        """The backends that have had a result which could not be judged."""
        self._ended = False
        run_state.thread_errors.listen()
        run_state.thread_errors.take_others()  # They are from before this test.
        self._count_compiles(-1)

    def add_model(self, name: str, model: Model) -> Session:
        specs, settings = self.selection.specs.values(), self.selection.settings
        self.sessions[name] = Session(model, specs, tolerances=self._tolerances, settings=settings)
        return self.sessions[name]

    def _count_compiles(self, sign: int) -> None:
        for name in (name for name, spec in self.selection.specs.items() if not spec.is_source):
            self.record.count(name, "compiled", sign * self._backends.backend(name).client.compiled)
            self.record.count(name, "cached", sign * self._backends.backend(name).client.cached)

    def advance(self, session: Session, binding: Binding, backends: Collection[str]) -> Run:
        if self._ended:
            text = f"{self.record.test} had ended when a thread called {binding.program.name}."
            run_state.problems.append(f"{text} Join the thread before the test ends.")
            raise UsageError(run_state.problems[-1])
        self._judge_oldest()
        # A compile error that a marker expects needs no reproducer.
        explain = [
            name for name in backends if (name, Stage.COMPILE) not in self._expectations.markers
        ]
        return session.advance(binding, backends, explain)

    def admit(
        self, comparison: Run, module: str, tolerances: Sequence[Tolerance] | None = None
    ) -> None:
        """Takes in a call that has just run, and raises if a backend gave no result.

        `tolerances` are the call's own, where the test states them with the call.
        """
        if run_state.listener:
            run_state.listener(self, comparison)
        for problem in self.sessions[module].dump(comparison, module):
            self._note(problem)
        failed = {name: failure.stage for name, failure in comparison.failures.items()}
        expected = self._note_expected(comparison, failed)
        caller = _users_frame()
        if failed.keys() - set(expected):
            # The backends that did give a result must be judged by this call's tolerance.
            following = "" if tolerances is not None else _next_step(caller)
            if following != "assert" or len(comparison.outcomes) - len(failed) < 2:
                self.check(comparison, tolerances or (), final=following != "other")
        elif expected and (len(comparison.outcomes) == 1 or comparison.reference in expected):
            raise ExpectedStop
        for name, outcome in comparison.outcomes.items():
            for note in outcome.notes:
                self._note(f"{name}: {note} in some calls.")
        if comparison.reference in comparison.outcomes:
            line = caller and types.TracebackType(None, caller, caller.f_lasti, caller.f_lineno)
            arrays = [
                v
                for name in comparison.outcomes
                if name not in failed
                for v in comparison.results(name).values()
            ]
            size = sum(value.nbytes for value in (*arrays, *comparison.call.args))
            with self._lock:
                self._waiting[comparison.status] = _Waiting(comparison, line, size)

    def _note_expected(self, comparison: Run, failed: Mapping[str, Stage]) -> list[str]:
        expected = self._expectations.note_call(comparison.outcomes, failed)
        for name in expected:
            self.record.count_call(comparison.status.counted, name, "expected")
            if name not in self.record.expected:
                reason = self._expectations.markers[name, failed[name]].reason
                self.record.expected[name] = {
                    **messages.cell_fields(comparison, name),
                    "message": reason,
                }
        return expected

    def release(self, comparison: Run) -> None:
        """Takes a result off the list of those to judge when the test ends."""
        with self._lock:
            self._waiting.pop(comparison.status, None)
            self._early.pop(comparison.status, None)

    def ignore(self, comparison: Run) -> None:
        self.release(comparison)
        comparison.status.unverified.update(comparison.targets)
        for name in comparison.targets:
            self.record.count_call(comparison.status.counted, name, "ignored")

    def check(
        self,
        comparison: Run,
        tolerances: Sequence[Tolerance],
        inherit: bool = True,
        final: bool = True,
    ) -> None:
        """Judges a call, and raises if a backend has failed. See `_judge` for `final`."""
        comparison = replace(comparison, rules=comparison.rules_with(tolerances, inherit))
        if run_state.listener:
            run_state.listener(self, comparison)
        self.release(comparison)
        self._report(self._judge(comparison, final))

    def _report(self, judged: _Judged) -> None:
        self._keep_warnings(judged.warnings)
        if judged.error:
            run_state.thread_errors.watch(judged.error, None if self._ended else self)
            raise judged.error

    def _judge(self, run: Run, final: bool = True) -> _Judged:
        """Unless `final`, a looser tolerance may have been coming, so differing values are shown
        and not counted."""
        comparison = Comparison.of(run)
        stages = {name: stage for name in comparison.outcomes if (stage := comparison.stage(name))}
        expected, name_of_call = (
            self._note_expected(comparison, stages),
            comparison.call.program.name,
        )
        signatures = (comparison.signature(name) for name in stages if name not in expected)
        unsure = list(comparison.undecided)
        uncounted = [s.backend for s in signatures if s and s.kind == "value" and not final]
        comparison = comparison.excusing(expected, [*uncounted, *unsure * (not final)])
        for name in comparison.undecided:
            self.record.count_call(comparison.status.counted, name, "undecided")
            self._undecided.add(name)
        agreeing = {n: verdict for n, verdict in comparison.verdicts.items() if verdict.agrees}
        for name, verdict in agreeing.items():
            self.record.count_call(comparison.status.counted, name, "agreed")
            self.record.note_sharpness(name, name_of_call, verdict)
            for note in [n for n in verdict.notes if n not in comparison.outcomes[name].notes][:1]:
                self._note(f"{name}, {name_of_call}: {note}", key=(name, name_of_call))
        if (failed := comparison.failed) or comparison.undecided:
            return _Judged(comparison.error(self._expectations.remarks(failed)), failed, ())
        allowed = {*self.allowed_warnings}
        if self.allows_constant_outputs:
            allowed |= {f.vacuous for v in agreeing.values() for f in v.findings if f.is_constant}
        reasons = [text for text in comparison.warnings if text not in allowed]
        if not comparison.targets and not self._expectations.met:
            return self._warn("", ["only the reference ran"])
        return self._warn(name_of_call, reasons)

    def warn(self, reason: str) -> None:
        """Warns that the test proves nothing. With `--strict`, raises."""
        self._report(self._warn("", [reason]))

    def _warn(self, subject: str, reasons: Sequence[str]) -> _Judged:
        if reasons and self.selection.settings.strict:
            text = f"--strict: {subject or 'this call'} proves nothing: {'; '.join(reasons)}."
            return _Judged(VerdictError(text), {}, ())
        return _Judged(None, {}, [f"{subject}: {r}" if subject else r for r in reasons])

    def _keep_warnings(self, warnings: Sequence[str]) -> None:
        with self._lock:
            self.record.warnings[:] = [*dict.fromkeys([*self.record.warnings, *warnings])][
                :MAX_WARNINGS
            ]

    def _note(self, note: str, key: object = None) -> None:
        """Adds a note to the summary, once for each key."""
        with self._lock:
            self._notes.setdefault(key or note, note)
            self.record.notes[:] = self._notes.values()

    def _judge_oldest(self, everything: bool = False) -> None:
        while True:
            with self._lock:
                size = sum(waiting.size for waiting in self._waiting.values())
                fits = len(self._waiting) < MAX_WAITING_CALLS and size < MAX_WAITING_BYTES
                if not self._waiting or (fits and not everything):
                    return
                status, waiting = next(iter(self._waiting.items()))
            early = self._judge(waiting.comparison)
            with self._lock:
                if self._waiting.pop(status, None):  # Another thread may have asserted meanwhile.
                    if early.error and self._has_enough_like(early):
                        vars(early.error)["comparison"] = None
                    if early.error:
                        early.error.__traceback__ = waiting.line
                    if early.error or early.warnings:
                        self._early[status] = early

    def _has_enough_like(self, judged: _Judged) -> bool:
        """Undecided results are counted apart, so that they cannot crowd out a failure."""
        alike = (
            e for e in self._early.values() if e.error and bool(e.failed) == bool(judged.failed)
        )
        return len([*itertools.islice(alike, MAX_KEPT_FAILURES)]) == MAX_KEPT_FAILURES

    @property
    def has_working_threads(self) -> bool:
        return bool(thread_errors.working_threads(self._older_threads))

    def settle(self) -> None:
        """Raises a failure that the test let pass: on another thread, or by never asserting."""
        if uncaught := run_state.thread_errors.take_uncaught(self):
            for other in uncaught[1:]:
                self.record.add_failure(other, write_bundle=False)
            self.forget_unasserted()
            uncaught[0].add_note(_UNCAUGHT)
            raise uncaught[0]
        self._judge_oldest(everything=True)
        early, self._early = self._early, {}
        self._keep_warnings([text for judged in early.values() for text in judged.warnings])
        errors = [judged.error for judged in early.values() if judged.error]
        for status, judged in early.items():
            for name, stage in judged.failed.items():
                total = "mismatched" if stage == Stage.MISMATCH else "failed"
                self.record.count_call(status.counted, name, total)
        failures = [error for error in errors if not isinstance(error, UndecidedError)]
        if errors := failures or errors:
            ending, verb = ("failed", "did") if failures else ("is undecided", "are")
            more = f" So {verb} {len(errors) - 1} more." if errors[1:] else ""
            errors[0].args = (
                f"The test never asserted on this result, so it was judged anyway, and {ending}."
                f"{more} To leave a result out, call .ignore() on it.\n\n{errors[0]}",
            )
            raise errors[0]
        for text in run_state.thread_errors.take_others():
            self.warn(text)

    def conclude(self, ran_to_end: bool) -> None:
        """The checks that end a test that has not failed."""
        self.settle()
        for name in self.selection.specs:
            stage = (problem := self._backends[name].problem_starting()) and problem.stage
            if problem and stage and not self._expectations.note_call((), {name: stage}):
                self.record.count(name, "failed")
                self.record.failures[name] = {"stage": str(stage), "error": problem.summary}
                state = (
                    "unavailable" if stage is Stage.UNAVAILABLE else f"failed to start ({stage})"
                )
                raise BackendError(f"{name} is selected, but {state}: {problem.summary}")
        stale = self._expectations.unexpected_passes()
        for name in self._undecided:  # Its result may well be the mismatch that is expected.
            if (name, Stage.MISMATCH) in self._expectations.markers:
                stale.pop(name, None)
        if ran_to_end and stale:
            self.record.failures.update({name: {"stage": "unexpected pass"} for name in stale})
            advice = "If the bug is fixed, take the backend out of expect_failure."
            raise VerdictError("\n".join(["Unexpected pass:", *stale.values(), advice]))

    def wait_for_threads(self) -> None:
        thread_errors.wait_for_threads(self._older_threads)

    def forget_unasserted(self) -> None:
        """The test has failed already, perhaps before it could state a tolerance for these."""
        with self._lock:
            self._waiting.clear()
            self._early.clear()
        run_state.thread_errors.take_uncaught(self)

    def close(self) -> None:
        self._ended = True
        self._count_compiles(1)
        self.record.versions.update(self._backends.versions)
        self.forget_unasserted()
        for session in self.sessions.values():
            session.close()


def _is_ours(frame: types.FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("lockstep.")


def _users_frame() -> types.FrameType | None:
    """The frame that called into Lockstep."""
    frame: types.FrameType | None = sys._getframe()
    while frame and _is_ours(frame):
        frame = frame.f_back
    return frame


def _next_step(frame: types.FrameType | None) -> str:
    """What the user's code does next with a call's result: `assert`, `discard` or `other`.

    A backend that gives no result raises at the call, before `.assert_all_close(rtol=...)` can say
    how to judge the others. If that assertion is the very next step, it can raise in the call's
    place, and the test cannot tell the difference. To put off every such error would let it escape
    from an `assertRaises` around the call. The instructions are read because the source text may
    be missing, or may have been edited since.
    """
    steps = dis.get_instructions(frame.f_code) if frame else ()
    for step in (step for step in steps if frame and step.offset > frame.f_lasti):
        if step.argval in ("assert_all_close", "assert_all_equal"):
            return "assert"
        is_variable = step.opname.startswith(("STORE_FAST", "LOAD_FAST")) or "DEREF" in step.opname
        is_print = step.argval == "print" or (step.opname in ("PRECALL", "CALL") and not step.arg)
        if not (is_variable or is_print or step.opname == "EXTENDED_ARG"):
            return "discard" if step.opname == "POP_TOP" else "other"
    return "other"


def trim_traceback(traceback: types.TracebackType | None) -> None:
    """Drops Lockstep's frames, in place. The first entry stays, as the interpreter holds it."""
    while traceback:
        following = traceback.tb_next
        while following and _is_ours(following.tb_frame):
            following = following.tb_next
        traceback.tb_next = following
        traceback = following
