"""Lockstep's flags and summary under pytest.

Every pytest run in the environment loads this, so it imports neither TensorFlow nor NumPy.
"""

import contextlib
import os
from collections.abc import Generator
from typing import Any

import pytest

from lockstep.errors import UsageError
from lockstep.settings.options import BACKENDS_VARIABLE, OPTIONS
from lockstep.testing import file_scope, flags, summary


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("lockstep")
    for name, option in OPTIONS.items():
        # pytest has a --strict of its own, which is read below.
        flag = f"--lockstep_{name}" if name == "strict" else f"--{name}"
        action = "store_true" if option.is_switch else "store"
        with contextlib.suppress(ValueError):  # Another plugin has the name.
            group.addoption(
                flag, dest=f"lockstep_{name}", action=action, default=None, help=option.help
            )


def pytest_configure(config: pytest.Config) -> None:
    given = {name: config.getoption(f"lockstep_{name}", None) for name in OPTIONS}
    if "--strict" in config.invocation_params.args:
        given["strict"] = True
    flags.from_pytest.update({name: value for name, value in given.items() if value is not None})
    if given["dump_config"] or os.environ.get(OPTIONS["dump_config"].variable):
        try:
            flags.check_dump_config(flags.settings_for(None))
        except UsageError as error:
            pytest.exit(str(error), returncode=2)
    config.pluginmanager.register(_Summary(), "lockstep-summary")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    if not isinstance(collector, pytest.Module):
        return (yield)
    file_scope.before_import()
    try:
        return (yield)
    finally:
        file_scope.after_import(collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(
    item: pytest.Item, nextitem: pytest.Item | None
) -> Generator[None, Any, Any]:
    """A file may also set the variable while its tests run, as in `setUpClass`."""
    stash = item.config.stash
    before = stash.setdefault(_BEFORE_FILE, [os.environ.get(BACKENDS_VARIABLE)])[0]
    try:
        return (yield)
    finally:
        if nextitem is None or nextitem.path != item.path:
            file_scope.set_variable(before)


_BEFORE_FILE = pytest.StashKey[list[str | None]]()


class _Summary:
    def __init__(self) -> None:
        self._records: list[dict[str, Any]] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        report = yield
        if records := summary.drain():
            report.lockstep_records = records
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._records += getattr(report, "lockstep_records", ())

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._records:
            terminalreporter.section("Lockstep summary")
            for line in summary.lines(self._records):
                terminalreporter.line(line)
