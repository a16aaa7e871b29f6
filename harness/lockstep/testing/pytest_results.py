"""`--results` and `--junit_xml` under pytest."""

import dataclasses
import os
import shlex
from collections.abc import Mapping
from typing import Any

import pytest

from lockstep.record.cells import cells_of
from lockstep.record.results import Status
from lockstep.report.outputs import Outputs
from lockstep.suite.jobs import WHOLE_FILE

NO_BACKEND = "python"
"""The column of tests that use no backend."""


class ResultsPlugin:
    def __init__(self, config: pytest.Config, paths: Mapping[str, Any]) -> None:
        self._config = config
        self._outputs = Outputs(shlex.join(["pytest", *config.invocation_params.args]), paths)
        self._phases: dict[str, list[Any]] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._add([report])

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._phases.setdefault(report.nodeid, []).append(report)
        # xdist reports a test whose process died with no teardown, and under no known phase.
        if report.when not in ("setup", "call"):
            self._add(self._phases.pop(report.nodeid))

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        finished = pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED
        self._outputs.save(complete=exitstatus in finished, with_junit=True)

    def _add(self, phases: list[Any]) -> None:
        path, *names = phases[0].nodeid.split("::")
        file = os.path.relpath(self._config.rootpath / path, self._config.invocation_params.dir)
        outcome = max(map(_status, phases), key=lambda status: status.severity)
        if outcome is Status.PASSED and any(_skips_all(phase) for phase in phases):
            outcome = Status.SKIPPED
        records = [r for phase in phases for r in getattr(phase, "lockstep_records", ())]
        report = {
            "test": ".".join(names) or WHOLE_FILE,
            "outcome": outcome,
            "message": "\n".join(_message(p) for p in phases if _status(p) is outcome).strip(),
            "seconds": sum(getattr(phase, "duration", 0) for phase in phases),
            "records": records,
        }
        results = self._outputs.results
        backends = [name for record in records for name in record["counts"]]
        for cell in cells_of(file, report, () if backends else [NO_BACKEND]):
            words = ["pytest", "::".join([file, *names])]
            words += [f"--target_backends={cell.backend}"] if backends else []
            rerun = shlex.join(words) if cell.status is Status.FAILED else ""
            results.add([dataclasses.replace(cell, rerun=rerun)])
        for record in records:
            results.backends.update(record["versions"])
        self._outputs.save_if_cheap()


def _status(phase: Any) -> Status:
    return (
        Status.EXPECTED if hasattr(phase, "wasxfail") and phase.skipped else Status(phase.outcome)
    )


def _skips_all(phase: Any) -> bool:
    return _status(phase) is Status.SKIPPED and not hasattr(phase, "context")


def _message(phase: Any) -> str:
    if phase.skipped and isinstance(phase.longrepr, tuple | list):
        return str(phase.longrepr[2]).removeprefix("Skipped: ")
    return str(getattr(phase, "wasxfail", None) or phase.longreprtext)
