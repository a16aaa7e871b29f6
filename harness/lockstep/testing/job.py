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
import time
import traceback
import unittest
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lockstep import settings
from lockstep.record.results import Status
from lockstep.suite.jobs import TIMEOUT_SIGNAL, WHOLE_FILE, Job
from lockstep.testing import flags, summary, tagging
from lockstep.testing.observer import Observer, name_of, number_namesakes
from lockstep.testing.scripts import run_as_main


class _Journal:
    """Lines of JSON, each on disk before the next step, so that a crash loses none."""

    def __init__(self, path: str) -> None:
        self._file, self._owner = open(path, "a", buffering=1), os.getpid()  # noqa: SIM115

    def __call__(self, **event: Any) -> None:
        if os.getpid() == self._owner:
            self._file.write(f"{json.dumps(event)}\n")


def main(described: Mapping[str, Any], journal_path: str, folder: str, *servers: int) -> object:
    job, journal = Job.from_json(described), _Journal(journal_path)
    journal(begun=time.monotonic())
    os.chdir(folder)
    settings.start_here()
    flags.from_runner.update(job.flags)
    flags.scope = job.scope
    if servers:
        _lend_to_workers(*(socket.socket(fileno=server) for server in servers))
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
    journal(ended=True, modules=interceptor.users_files())
    return code


def _lend_to_workers(with_tensorflow: socket.socket, without: socket.socket) -> None:
    from lockstep.backends.process import fork_servers

    for module, server in (
        ("xla", with_tensorflow),
        ("tflite", with_tensorflow),
        ("iree", without),
    ):
        fork_servers[f"lockstep.backends.{module}"] = server


def _run_file(job: Job, interceptor: "_Interceptor") -> object:
    # A cached module is checked by its size and whole seconds, which a quick edit may not change.
    sys.dont_write_bytecode = sys.dont_write_bytecode or "tensorflow" in sys.modules
    try:
        code = run_as_main(job.file, job.args, lambda: interceptor.found is not None)
    except _skips() as skip:
        interceptor.report(WHOLE_FILE, Status.SKIPPED, str(skip), 0)
        return 0
    return interceptor.exit_code(code)


def _skips() -> tuple[type[BaseException], ...]:
    pytest = sys.modules.get("pytest")
    return unittest.SkipTest, *([pytest.skip.Exception] if pytest else [])


class _Interceptor:
    """Stands where every `main` hands its tests to a runner, picks the job's, and observes them."""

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
        number_namesakes(tests)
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
        self._account_for_the_rest(bool(tests))
        self._chosen += len(chosen)
        return Observer(chosen[:1] if job.alone else chosen, self.report, self.journal)

    def _account_for_the_rest(self, has_tests: bool) -> None:
        """What pytest would collect and unittest does not must not vanish without a word."""
        loose = [name for name in _pytests_own() if self._job.policy.matches(name)]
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
        records, message = summary.drain(), message.replace(f'File "{self._folder}/', 'File "')
        self.journal(test=test, outcome=outcome, message=message, seconds=seconds, records=records)


def _flatten(suite: Any) -> Iterator[unittest.TestCase]:
    if isinstance(suite, unittest.BaseTestSuite):
        for item in suite:
            yield from _flatten(item)
    else:
        yield suite


def _busy_backends() -> list[str]:
    client = sys.modules.get("lockstep.backends.client")
    return list(client.busy_backends()) if client else []


def _pytests_own() -> Iterator[str]:
    for name, item in vars(sys.modules["__main__"]).items():
        if inspect.isfunction(item) and name.startswith("test_") and item.__module__ == "__main__":
            yield name
        elif isinstance(item, type) and name.startswith("Test") and item.__module__ == "__main__":
            if not (issubclass(item, unittest.TestCase) or item.__subclasses__()):
                yield from (f"{name}.{key}" for key in vars(item) if key.startswith("test"))
