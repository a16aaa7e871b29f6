"""A suite that tells how each of its tests ended, whatever runner and result class it meets."""

import functools
import time
import unittest
import unittest.util
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from lockstep.record.results import Status

_SUFFIX = "_lockstep_suffix"


def name_of(test: Any) -> str:
    """`Class.method`. An error in a class's fixture comes with a stand-in that has no method."""
    test = getattr(test, "test_case", test) if type(test).__name__ == "_SubTest" else test
    method = getattr(test, "_testMethodName", None)
    name = f"{type(test).__name__}.{method}" if method else str(test).replace("__main__.", "")
    return name + getattr(test, _SUFFIX, "")


def number_namesakes(tests: Sequence[unittest.TestCase]) -> None:
    """Classes that one function makes all have one name."""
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
        def failed(test: Any, error: Any) -> None:
            self._see(test, Status.FAILED, result._exc_info_to_string(error, test))

        def subtest(test: Any, part: Any, error: Any) -> None:
            if error:
                self._see(test, Status.FAILED, f"{part}\n{result._exc_info_to_string(error, test)}")

        def skipped(test: Any, reason: str) -> None:
            # One skipped subtest does not make a skipped test.
            is_part = type(test).__name__ == "_SubTest"
            self._see(test, Status.PASSED if is_part else Status.SKIPPED, reason)

        listeners: dict[str, Callable[..., None]] = {
            "startTest": self._start,
            "stopTest": self._stop,
            "addSuccess": lambda test: self._see(test, Status.PASSED, ""),
            "addError": failed,
            "addFailure": failed,
            "addSubTest": subtest,
            "addSkip": skipped,
            "addExpectedFailure": lambda test, _: self._see(test, Status.EXPECTED, ""),
            "addUnexpectedSuccess": lambda test: self._see(test, Status.FAILED, "Unexpected pass."),
        }
        for name, listener in listeners.items():
            setattr(result, name, functools.partial(_both, listener, getattr(result, name)))
        return super().run(result, debug)

    def _start(self, test: Any) -> None:
        self._started = time.monotonic()
        self._waiting = [other for other in self._waiting if other is not test]
        self._journal(started=name_of(test))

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
