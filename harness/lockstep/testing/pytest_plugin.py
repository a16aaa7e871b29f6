"""Lockstep's flags, tags and summary under pytest.

Every pytest run in the environment loads this, so it imports neither TensorFlow nor NumPy.
"""

import contextlib
import functools
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from lockstep.errors import UsageError
from lockstep.report.outputs import FILES
from lockstep.report.summary import lines
from lockstep.settings import config_file, resolve
from lockstep.settings.options import BACKENDS_VARIABLE, OPTIONS
from lockstep.testing import file_scope, flags, summary, tagging
from lockstep.testing.pytest_results import ResultsPlugin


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
    for name, text in FILES.items():
        with contextlib.suppress(ValueError):
            group.addoption(f"--{name}", dest=f"lockstep_{name}", metavar="FILE", help=text)


def pytest_configure(config: pytest.Config) -> None:
    given = {name: config.getoption(f"lockstep_{name}", None) for name in OPTIONS}
    if "--strict" in config.invocation_params.args:
        given["strict"] = True
    flags.from_runner.update({name: value for name, value in given.items() if value is not None})
    if given["dump_config"] or os.environ.get(OPTIONS["dump_config"].variable):
        try:
            flags.check_dump_config(flags.settings_for(None))
        except UsageError as error:
            pytest.exit(str(error), returncode=2)
    config.pluginmanager.register(_Summary(), "lockstep-summary")
    paths = {name: config.getoption(f"lockstep_{name}", None) for name in FILES}
    if any(paths.values()) and not hasattr(config, "workerinput"):
        try:
            config.pluginmanager.register(ResultsPlugin(config, paths), "lockstep-results")
        except UsageError as error:
            pytest.exit(str(error), returncode=2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Turns tags, from decorators and from lockstep.toml, into marks that `-m` can pick."""
    matrix_at = functools.cache(_matrix_at)
    registered: set[str] = set()
    for item in items:
        try:
            matrix = matrix_at(item.path.parent)
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        entries = matrix.entries_of(item.path) if matrix else ()
        classes = getattr(getattr(item, "cls", None), "__mro__", ())
        tags = tagging.own_tags(*classes, getattr(item, "function", None))
        tags.update(tag for entry in entries for tag in entry.tags(""))
        for tag in sorted(tags - {"skip", "skipif", "xfail", "parametrize"}):
            if tag not in registered:
                registered.add(tag)
                config.addinivalue_line("markers", f"{tag}: a Lockstep tag")
            item.add_marker(tag)
        if entries and all(entry.setup("").clients > 1 for entry in entries):
            reason = "It has several clients. Run: lockstep test --run_distributed_tests"
            item.add_marker(pytest.mark.skip(reason))


def _matrix_at(folder: Path) -> Any:
    """`None` where there is no matrix, which spares an unrelated run the import of NumPy."""
    tables = config_file.find(folder).tables
    if not (tables["defaults"] or tables["tests"]):
        return None
    from lockstep.suite import matrix

    return matrix.load(resolve(flags.from_runner, folder))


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
            for line in lines(self._records):
                terminalreporter.line(line)
