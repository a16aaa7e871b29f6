"""Runs a test file in this process, to learn which calls it makes."""

import contextlib
import io
import sys
import unittest
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.bench.timing import Workload
from lockstep.engine.runners import Run
from lockstep.errors import UsageError, first_line
from lockstep.record.call import Call, CallStatus
from lockstep.run_state import run_state
from lockstep.testing.active_test import TestRun
from lockstep.testing.job import run_as_main


def workloads_of(
    file: Path, given: Mapping[str, Any], backends: list[str]
) -> tuple[list[Workload], list[str], bool]:
    """One workload for each function and shapes, with the tolerances that its test states.

    The second value has the message of each test that did not pass, and the third says
    whether any of those failed. The others are undecided.
    """
    found: dict[tuple[object, str], tuple[Workload, CallStatus]] = {}

    def listen(run: TestRun, comparison: Run) -> None:
        call, selection = comparison.call, run.selection
        key = call.program.fingerprint, call.title
        if key not in found or found[key][1] is comparison.status:
            excused = {n: selection.why_not(n) for n in backends if n not in selection.specs}
            excused.update((name, m.reason) for m in selection.markers for name in m.backends)
            alike = Call(call.program, call.args, call.state, call.initial)
            found[key] = Workload(call.title, alike, comparison.rules, excused), comparison.status

    results: list[unittest.TestResult] = []
    original = unittest.TextTestRunner.run

    def quietly(_: object, suite: Any) -> unittest.TestResult:
        results.append(original(unittest.TextTestRunner(io.StringIO(), buffer=True), suite))
        return results[-1]

    saved = sys.argv, sys.path[:], sys.modules["__main__"], run_state.flags
    run_state.flags, run_state.listener, run_state.has_runner = dict(given), listen, True
    unittest.TextTestRunner.run = quietly  # type: ignore[method-assign,assignment]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            code = run_as_main(str(file), (), lambda: bool(results))
    except Exception as error:
        raise UsageError(f"{file} raised {type(error).__name__}: {first_line(error)}") from None
    finally:
        unittest.TextTestRunner.run = original  # type: ignore[method-assign]
        sys.argv, sys.path[:], sys.modules["__main__"], run_state.flags = saved
        run_state.listener = None
        records = run_state.drain()
    problems = [f"{test}\n{text}" for r in results for test, text in (*r.errors, *r.failures)]
    if code and not problems:
        raise UsageError(f"{file} exited with {code}, though no test failed.")
    for workload, status in found.values() if not problems else ():
        for name in status.unverified:
            workload.excused.setdefault(name, "the test ignores its result")
    undecided = {r["test"] for r in records if r["undecided"] and not r["failures"]}
    return [workload for workload, _ in found.values()], problems, len(problems) > len(undecided)
