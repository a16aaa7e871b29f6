"""A job's process: runs a test file as `__main__`, and keeps a journal of what happens.

A fresh process must leave TensorFlow and NumPy for the file to import, so this imports neither.
"""

import contextlib
import faulthandler
import functools
import inspect
import json
import os
import signal
import socket
import sys
import sysconfig
import threading
import time
import traceback
import types
import unittest
import unittest.util
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep import settings
from lockstep.errors import UndecidedError, UsageError
from lockstep.record.results import Status
from lockstep.run_state import run_state
from lockstep.suite.jobs import JOURNAL, TIMEOUT_SIGNAL, WHOLE_FILE, Job
from lockstep.suite.survey import why_tests_were_missed
from lockstep.testing import tagging


class _Journal:
    """Lines of JSON, each on disk before the next step, so that a crash loses none."""

    def __init__(self, path: Path) -> None:
        self._file, self._owner = open(path, "a", buffering=1), os.getpid()  # noqa: SIM115

    def __call__(self, **event: Any) -> None:
        if os.getpid() == self._owner:
            self._file.write(f"{json.dumps(event)}\n")


def main(own_folder: str, described: Mapping[str, Any], folder: str, *servers: int) -> object:
    job, journal = Job.from_json(described), _Journal(Path(own_folder, JOURNAL))
    os.chdir(folder)
    settings.start_here()
    run_state.flags, run_state.scope, run_state.has_runner = dict(job.flags), job.scope, True
    if servers:
        from lockstep.backends import process  # The fork server has imported it.

        process.use_servers(*(socket.socket(fileno=server) for server in servers))
    if absl := sys.modules.get("absl.flags"):
        absl.FLAGS.set_default("test_tmpdir", os.environ["TEST_TMPDIR"])
    signal.signal(TIMEOUT_SIGNAL, lambda *_: journal(busy=_busy_backends()))
    faulthandler.register(TIMEOUT_SIGNAL, all_threads=False, chain=True)
    interceptor = _Interceptor(job, journal)
    code: object = 1
    try:
        code = _run_file(job, interceptor)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals["__name__"].startswith("lockstep."):
            frames = frames.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames))
        print(text, end="", file=sys.stderr)
        journal(error=text)
    with contextlib.suppress(UsageError):  # A test has reported it.
        journal(strict=run_state.settings_for(Path(job.file)).strict)
    journal(ended=True, modules=interceptor.users_files())
    return code


def _run_file(job: Job, interceptor: "_Interceptor") -> object:
    # A cached module is checked by its size and whole seconds, which a quick edit may not change.
    sys.dont_write_bytecode = sys.dont_write_bytecode or "tensorflow" in sys.modules
    try:
        code = run_as_main(job.file, job.args, lambda: interceptor.found is not None)
    except _skips() as skip:
        interceptor.report(WHOLE_FILE, Status.SKIPPED, str(skip), 0)
        return 0
    if why := why_tests_were_missed(sys.modules["__main__"]):
        interceptor.report(WHOLE_FILE, Status.FAILED, why, 0)
        interceptor.journal(remarks=[why])
    return interceptor.exit_code(code)


def _skips() -> tuple[type[BaseException], ...]:
    pytest = sys.modules.get("pytest")
    return unittest.SkipTest, *([pytest.skip.Exception] if pytest else [])


class _Interceptor:
    """Replaces the method through which every `main` runs its tests, to pick this job's."""

    def __init__(self, job: Job, journal: _Journal) -> None:
        self._job, self.journal, self._folder = job, journal, os.getcwd()
        self.found: int | None = None
        self._chosen, self._running, self._preloaded = 0, False, set(sys.modules)
        original = unittest.TextTestRunner.run

        @functools.wraps(original)
        def run(runner: unittest.TextTestRunner, suite: Any) -> Any:
            if self._running:  # A test may run a suite of its own.
                return original(runner, suite)
            self._running = True
            try:
                return original(runner, self._observed(list(_flatten(suite))))
            finally:
                self._running = False

        unittest.TextTestRunner.run = run  # type: ignore[method-assign,assignment]

    def exit_code(self, code: object) -> object:
        """From Python 3.12 a runner exits with 5 if it has no tests, as a spare shard does."""
        return 0 if code == 5 and self.found is not None and not self._chosen else code

    def _observed(self, tests: list[unittest.TestCase]) -> unittest.TestSuite:
        job, left_out = self._job, {}
        self.found = len(tests)
        number_same_names(tests)
        if job.tests is not None:
            chosen = [test for test in tests if name_of(test) in job.tests]
        else:
            for test in tests:
                if why := job.policy.why_not(tagging.tags_of(test)):
                    left_out[name_of(test)] = why
            wanted = {name for name in map(name_of, tests) if job.policy.matches(name)}
            left_out = {name: why for name, why in left_out.items() if name in wanted}
            # Sorted, so that shards agree even if the order is shuffled in each.
            own = set(sorted(wanted - left_out.keys())[job.shard :: job.shard_count])
            chosen = [test for test in tests if name_of(test) in own]
        self.journal(tests=[*map(name_of, chosen)], left_out=left_out, modules=self.users_files())
        self._report_uncollected(bool(tests))
        self._chosen += len(chosen)
        return Observer(chosen[:1] if job.alone else chosen, self.report, self.journal)

    def _report_uncollected(self, has_tests: bool) -> None:
        """Reports the tests that pytest would collect and unittest does not."""
        loose = [name for name in _pytest_only_tests() if self._job.policy.matches(name)]
        why = "It is outside a TestCase, so only pytest runs it."
        if loose and not has_tests:
            self.journal(error=f"{loose[0]}: {why}")
        elif not has_tests and not self._job.policy.patterns:
            self.report(WHOLE_FILE, Status.SKIPPED, "It has no tests.", 0)
        elif self._job.tests is None:
            for name in loose:
                self.report(name, Status.SKIPPED, why, 0)

    def users_files(self) -> list[str]:
        files, installed = [], (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]))
        for name in set(sys.modules) - self._preloaded:
            with contextlib.suppress(KeyError, TypeError):
                file = vars(sys.modules[name])["__file__"]
                if "-packages" not in file and not file.startswith(installed):
                    files.append(file)
        return files

    def report(self, test: str, outcome: Status, message: str, seconds: float) -> None:
        records, message = run_state.drain(), message.replace(f'File "{self._folder}/', 'File "')
        self.journal(test=test, outcome=outcome, message=message, seconds=seconds, records=records)


def _flatten(suite: Any) -> Iterator[unittest.TestCase]:
    if isinstance(suite, unittest.BaseTestSuite):
        for item in suite:
            yield from _flatten(item)
    else:
        yield suite


def _busy_backends() -> list[str]:
    from lockstep.backends.client import busy_backends

    return list(busy_backends())


def _pytest_only_tests() -> Iterator[str]:
    for name, item in vars(sys.modules["__main__"]).items():
        if inspect.isfunction(item) and name.startswith("test_") and item.__module__ == "__main__":
            yield name
        elif isinstance(item, type) and name.startswith("Test") and item.__module__ == "__main__":
            if not (issubclass(item, unittest.TestCase) or item.__subclasses__()):
                yield from (f"{name}.{key}" for key in vars(item) if key.startswith("test"))


_SUFFIX = "_lockstep_suffix"


def name_of(test: Any) -> str:
    """`Class.method`. An error in a class's fixture comes with a stand-in that has no method."""
    test = getattr(test, "test_case", test) if type(test).__name__ == "_SubTest" else test
    method = getattr(test, "_testMethodName", None)
    name = f"{type(test).__name__}.{method}" if method else str(test).replace("__main__.", "")
    return name + getattr(test, _SUFFIX, "")


def number_same_names(tests: Sequence[unittest.TestCase]) -> None:
    """Classes that one function makes all have one name, so later tests get `#2`, `#3`..."""
    seen: Counter[str] = Counter()
    for test in tests:
        seen[name := name_of(test)] += 1
        if seen[name] > 1:
            setattr(test, _SUFFIX, f"#{seen[name]}")


class Observer(unittest.TestSuite):
    def __init__(
        self,
        tests: Sequence[unittest.TestCase],
        report: Callable[[str, Status, str, float], None],
        journal: Callable[..., None],
    ) -> None:
        super().__init__(tests)
        self._report, self._journal = report, journal
        self._waiting = list(tests)
        self._seen: list[tuple[Status, str]] = []
        self._started: float | None = None

    def run(self, result: Any, debug: bool = False) -> Any:
        def failed(test: Any, error: Any, title: str = "") -> None:
            is_undecided = run_state.add_plain_failure(error[1], name_of(test))
            status = Status.UNDECIDED if is_undecided else Status.FAILED
            self._see(test, status, title + result._exc_info_to_string(error, test))

        def subtest(test: Any, part: Any, error: Any) -> None:
            if error:
                failed(test, error, f"{part}\n")

        def failed_as_expected(test: Any, error: Any) -> None:
            if isinstance(error[1], UndecidedError):
                failed(test, error)
            else:
                self._see(test, Status.EXPECTED, "")

        def skipped(test: Any, reason: str) -> None:
            # One skipped subtest does not make a skipped test.
            is_part = type(test).__name__ == "_SubTest"
            self._see(test, Status.PASSED if is_part else Status.SKIPPED, reason)

        listeners: dict[str, Callable[..., None]] = {
            "startTest": self._start,
            "stopTest": self._stop,
            "addSuccess": self._succeed,
            "addError": failed,
            "addFailure": failed,
            "addSubTest": subtest,
            "addSkip": skipped,
            "addExpectedFailure": failed_as_expected,
            "addUnexpectedSuccess": lambda test: self._see(test, Status.FAILED, "Unexpected pass."),
        }
        for name, listener in listeners.items():
            setattr(result, name, functools.partial(_both, listener, getattr(result, name)))
        return super().run(result, debug)

    def _start(self, test: Any) -> None:
        self._started, self._older_threads = time.monotonic(), set(threading.enumerate())
        self._waiting = [other for other in self._waiting if other is not test]
        self._journal(started=name_of(test))
        run_state.thread_errors.listen()

    def _succeed(self, test: Any) -> None:
        """unittest also passes a body that never ran, and a failure on another thread."""
        method = getattr(test, test._testMethodName, None)
        unawaited = not isinstance(test, unittest.IsolatedAsyncioTestCase)
        if (
            inspect.isgeneratorfunction(method)
            or inspect.isasyncgenfunction(method)
            or (unawaited and inspect.iscoroutinefunction(method))
        ):
            problem: object = "Its body never ran: it is `async def`, or has a `yield`."
        else:
            problem = run_state.uncaught_in_plain_test(name_of(test), self._older_threads)
        status = Status.UNDECIDED if isinstance(problem, UndecidedError) else Status.FAILED
        self._see(test, status if problem else Status.PASSED, str(problem or ""))
        # unittest prints these, but the output of a job that passes is not shown.
        remarks = [f"Warning: {text}" for text in run_state.thread_errors.take_others()]
        for remark in filter(None, [problem, *remarks]):
            self._journal(remarks=[f"{name_of(test)}: {remark}"])

    def _see(self, test: Any, status: Status, message: str) -> None:
        if self._started is not None:
            self._seen.append((status, message))
            return
        # A fixture that fails or skips decides for every test that needed it.
        name = name_of(test)
        fixture, _, owner = str(test).removesuffix(")").partition(" (")
        needing = [
            name_of(other)
            for other in self._waiting
            if fixture == "setUpModule"
            or (fixture == "setUpClass" and owner == unittest.util.strclass(type(other)))
        ]
        for each in needing or [name]:
            self._report(each, status, message, 0.0)

    def _stop(self, test: Any) -> None:
        if self._started is not None:
            seen = self._seen or [(Status.INCOMPLETE, "It was interrupted.")]
            worst = max((status for status, _ in seen), key=lambda status: status.severity)
            message = "\n".join(dict.fromkeys(text for status, text in seen if status is worst))
            self._report(name_of(test), worst, message, time.monotonic() - self._started)
        self._seen, self._started = [], None


def _both(listener: Callable[..., None], method: Callable[..., Any], *args: Any) -> Any:
    listener(*args)
    return method(*args)


def run_as_main(file: str, args: Sequence[str], ran_tests: Callable[[], bool]) -> object:
    """Returns its exit code. If the file does not run its tests, absl's `main` does."""
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    module.__file__ = file
    if "__mp_main__" in sys.modules:  # The name that multiprocessing's children know it by.
        sys.modules["__mp_main__"] = module
    sys.argv = [file, *args]
    sys.path.insert(0, os.path.dirname(os.path.realpath(file)))
    try:
        exec(compile(Path(file).read_bytes(), file, "exec"), vars(module))
    except SystemExit as stop:
        if stop.code or ran_tests():
            return stop.code
    if not ran_tests():
        from absl.testing import absltest

        try:
            absltest.main()
        except SystemExit as stop:
            return stop.code
    return 0
