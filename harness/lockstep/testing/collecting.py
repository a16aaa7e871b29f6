"""Runs a test file in this process, to learn which calls it makes."""

import contextlib
import dataclasses
import io
import sys
import unittest
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lockstep.bench.workloads import Workload
from lockstep.compare.tolerance import Rules
from lockstep.errors import UsageError, first_line
from lockstep.execution.call import Call, Receipt
from lockstep.testing import flags, summary
from lockstep.testing.scripts import run_as_main
from lockstep.testing.trial import Trial


def workloads_of(
    file: Path, given: Mapping[str, Any], backends: list[str]
) -> tuple[list[Workload], list[str]]:
    """One workload for each function and shapes, with the tolerances that its test states.

    The second value has the message of each test that failed.
    """
    found: dict[tuple[object, str], Workload] = {}
    receipts: dict[tuple[object, str], Receipt] = {}

    def listen(trial: Trial, module: str, call: Call, rules: Rules) -> None:
        key, selection = (call.graph.fingerprint, call.title), trial.selection
        first = found.get(key)
        if first and not (first.args is call.args and rules):
            return
        excused = {
            name: selection.why_not(name) for name in backends if name not in selection.specs
        }
        excused.update((name, m.reason) for m in selection.markers for name in m.backends)
        state, initial = next(iter(call.states.values())), trial.instances[module].model.initial
        receipts[key] = call.receipt
        found[key] = Workload(call.title, call.graph, call.args, state, initial, rules, excused)

    results: list[unittest.TestResult] = []
    original = unittest.TextTestRunner.run

    def quietly(_: object, suite: Any) -> unittest.TestResult:
        results.append(original(unittest.TextTestRunner(io.StringIO(), buffer=True), suite))
        return results[-1]

    saved = sys.argv, sys.path[:], sys.modules["__main__"], flags.from_runner
    flags.from_runner, Trial.listener = dict(given), listen
    unittest.TextTestRunner.run = quietly  # type: ignore[method-assign,assignment]
    try:
        with contextlib.redirect_stdout(sys.stderr):
            code = run_as_main(str(file), (), lambda: bool(results))
    except Exception as error:
        raise UsageError(f"{file} raised {type(error).__name__}: {first_line(error)}") from None
    finally:
        unittest.TextTestRunner.run = original  # type: ignore[method-assign]
        sys.argv, sys.path[:], sys.modules["__main__"], flags.from_runner = saved
        Trial.listener = None
        summary.drain()
    problems = [f"{test}\n{text}" for r in results for test, text in (*r.errors, *r.failures)]
    if code and not problems:
        raise UsageError(f"{file} exited with {code}, though no test failed.")
    for key, receipt in receipts.items() if not problems else ():
        ignored = dict.fromkeys(receipt.doubted, "the test ignores its result")
        found[key] = dataclasses.replace(found[key], excused={**ignored, **found[key].excused})
    return list(found.values()), problems
