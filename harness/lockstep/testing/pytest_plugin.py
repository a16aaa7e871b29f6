"""Lockstep's flags, tags, summary and results under pytest.

Every pytest run in the environment loads this, so it imports neither TensorFlow nor NumPy.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import shlex
import threading
import unittest
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import pytest

from lockstep.errors import UndecidedError, UsageError
from lockstep.record.overwriting import check_outputs
from lockstep.record.results import RED, Status, cells_of
from lockstep.report.outputs import FILES, Outputs
from lockstep.run_state import NOTHING_COMPARED, proves_something, run_state, summary_lines
from lockstep.settings import config_file, dump_config, file_scope, resolve
from lockstep.settings.options import BACKENDS_VARIABLE, OPTIONS
from lockstep.suite.jobs import WHOLE_FILE
from lockstep.testing import tagging

NO_BACKEND = "python"
"""The column of tests that use no backend."""

_SHORT_FLAGS = {f"--{name}": name for name in (*OPTIONS, *FILES)}
_BEFORE_FILE = pytest.StashKey[list[str | None]]()
_RUNNING = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup(
        "lockstep", "Lockstep (a short name works unless a plugin or conftest.py has it)"
    )
    for name, text in {**{name: option.help for name, option in OPTIONS.items()}, **FILES}.items():
        action = "store_true" if name in OPTIONS and OPTIONS[name].is_switch else "store"
        group.addoption(
            f"--lockstep_{name}", action=action, default=None, help=f"{text} Short: --{name}"
        )


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, Any, Any]:
    """Spells out the short flags that nobody else has taken.

    They are not registered, because pytest dies when a conftest.py registers a name again.
    """
    paths = early_config.known_args_namespace.file_or_dir
    for flag, value in itertools.pairwise(args):
        name = _SHORT_FLAGS.get(flag)
        if name and value in paths and not (name in OPTIONS and OPTIONS[name].is_switch):
            paths.remove(value)  # pytest has taken the flag's value for a path.
    result = yield
    taken = {
        name
        for group in (*parser._groups, parser._anonymous)
        for option in group.options
        for name in option.names()
    }
    for index, word in enumerate(args[: args.index("--")] if "--" in args else args):
        if (flag := word.partition("=")[0]) in _SHORT_FLAGS and flag not in taken:
            args[index] = f"--lockstep_{word[2:]}"
    return result


def pytest_configure(config: pytest.Config) -> None:
    given = {name: config.getoption(f"lockstep_{name}", None) for name in OPTIONS}
    asked_for_strict = bool(given["strict"])
    if "--strict" in config.invocation_params.args:  # pytest has a flag of this name too.
        given["strict"] = True
    run_state.flags.update({name: value for name, value in given.items() if value is not None})
    run_state.has_runner = True
    config.pluginmanager.register(_Summary(config, asked_for_strict), "lockstep-summary")
    paths = {name: config.getoption(f"lockstep_{name}", None) for name in FILES}
    try:
        if given["dump_config"] or os.environ.get(OPTIONS["dump_config"].variable):
            if path := run_state.settings_for(None).dump_config:
                dump_config.load(path)
        if any(paths.values()) and not hasattr(config, "workerinput"):
            paths = {name: path and os.path.expanduser(path) for name, path in paths.items()}
            files = {f"--{name}": path for name, path in paths.items()}
            files["--junitxml"] = config.getoption("xmlpath", None)
            check_outputs(files, settings=run_state.settings_for(None), runs_code=True)
            config.pluginmanager.register(_ResultsFiles(config, paths), "lockstep-results")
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

    return matrix.load(resolve(run_state.flags, folder))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    if not isinstance(collector, pytest.Module):
        return (yield)
    run_state.files.before_import()
    try:
        return (yield)
    finally:
        run_state.files.after_import(collector.path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(
    item: pytest.Item, nextitem: pytest.Item | None
) -> Generator[None, Any, Any]:
    """A file may also set the variable while its tests run, as in `setUpClass`."""
    before = item.config.stash.setdefault(_BEFORE_FILE, [os.environ.get(BACKENDS_VARIABLE)])[0]
    try:
        return (yield)
    finally:
        if nextitem is None or nextitem.path != item.path:
            file_scope.set_variable(before)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    __tracebackhide__ = True
    older = set(threading.enumerate())
    item.stash[_RUNNING], has_failed = True, False
    try:
        return (yield)
    except (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest):
        raise
    except BaseException:
        has_failed = True
        raise
    finally:
        item.stash[_RUNNING] = False
        if (uncaught := run_state.uncaught_in_plain_test(item.name, older)) and not has_failed:
            raise uncaught from None


class _Summary:
    """Sends each test's records to the process that reports. Fails a run that proves nothing."""

    def __init__(self, config: pytest.Config, strict: bool) -> None:
        self._config, self._strict = config, strict
        self._records: list[dict[str, Any]] = []
        self._problems: list[str] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: Any) -> Generator[None, Any, Any]:
        infos = filter(None, [call.excinfo, *(getattr(item, "_excinfo", None) or ())])
        undecided = [i.value for i in infos if run_state.add_plain_failure(i.value, item.name)]
        report = yield
        if call.excinfo and call.excinfo.value in undecided:
            report.lockstep_undecided = True
            named = (mark.kwargs.get("raises") for mark in item.iter_markers("xfail"))
            if hasattr(report, "wasxfail") and UndecidedError not in named:
                report.outcome = "failed"  # Nothing shows that the expected failure happened.
                del report.wasxfail
        # A subtest is reported while its test still adds to the record.
        if not item.stash.get(_RUNNING, False) and (records := run_state.drain()):
            report.lockstep_records = records
        if run_state.has_strict_session:
            report.lockstep_strict = True
        if call.when == "setup" and getattr(
            getattr(item, "cls", None), "_lockstep_declarations", ()
        ):
            with contextlib.suppress(UsageError):  # The test reports it.
                if run_state.settings_for(item.path).strict:
                    report.lockstep_strict = True
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._records += getattr(report, "lockstep_records", ())
        self._strict |= getattr(report, "lockstep_strict", False)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._problems += getattr(node, "workeroutput", {}).get("lockstep_problems", ())

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._problems += run_state.problems
        run_state.problems.clear()
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["lockstep_problems"] = self._problems
        elif session.exitstatus == pytest.ExitCode.OK and not self._config.option.collectonly:
            self._problems += [NOTHING_COMPARED] * (
                self._strict and not proves_something(self._records)
            )
            session.exitstatus = pytest.ExitCode(bool(self._problems))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._records or self._problems:
            terminalreporter.section("Lockstep summary")
            for line in summary_lines(self._records):
                terminalreporter.line(line)
            for problem in self._problems:
                terminalreporter.line(f"FAILED: {problem}", red=True)


class _ResultsFiles:
    """`--results` and `--junit_xml`."""

    def __init__(self, config: pytest.Config, paths: Mapping[str, Any]) -> None:
        self._config = config
        self._outputs = Outputs(shlex.join(["pytest", *config.invocation_params.args]), paths)
        self._phases: dict[str, list[Any]] = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._add([report])

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "setup" or report.outcome == "rerun":
            self._phases[report.nodeid] = []  # pytest-rerunfailures: only the last try counts.
        if report.outcome != "rerun":
            self._phases.setdefault(report.nodeid, []).append(report)
            # xdist reports a test whose process died with no teardown, and under no known phase.
            if report.when not in ("setup", "call"):
                self._add(self._phases.pop(report.nodeid))

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        for phases in filter(None, self._phases.values()):
            self._add(phases)
        finished = pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED
        self._outputs.save(complete=exitstatus in finished, with_junit=True)
        if not self._outputs.written and not session.exitstatus:
            session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _add(self, phases: list[Any]) -> None:
        path, *names = phases[0].nodeid.split("::")
        file = os.path.relpath(self._config.rootpath / path, self._config.invocation_params.dir)
        outcome = max(map(_status, phases), key=lambda status: status.severity)
        message = "\n".join(_message(p) for p in phases if _status(p) is outcome).strip()
        records = [r for phase in phases for r in getattr(phase, "lockstep_records", ())]
        if outcome is Status.PASSED and any(_skips_all(phase) for phase in phases):
            outcome, message = Status.SKIPPED, "\n".join(map(_message, phases)).strip()
        elif outcome is Status.PASSED and not any(phase.when == "call" for phase in phases):
            if phases[-1].when == "teardown":
                return  # A try that is run again, or --setup-only.
            outcome, message = Status.INCOMPLETE, "It was interrupted."
            records += run_state.drain()
        seconds = sum(getattr(phase, "duration", 0) for phase in phases)
        report = {
            "test": ".".join(names) or WHOLE_FILE,
            "outcome": outcome,
            "message": message,
            "seconds": seconds,
            "records": records,
        }
        results = self._outputs.results
        backends = [name for record in records for name in record["counts"]]
        for cell in cells_of(file, report, () if backends else [NO_BACKEND]):
            words = ["pytest", "::".join([file, *names])]
            words += [f"--lockstep_target_backends={cell.backend}"] if backends else []
            rerun = shlex.join(words) if cell.status in RED else ""
            results.add([dataclasses.replace(cell, rerun=rerun)])
        for record in records:
            results.backends.update(record["versions"])
        self._outputs.save_if_cheap()


def _status(phase: Any) -> Status:
    if phase.failed and hasattr(phase, "lockstep_undecided"):
        return Status.UNDECIDED
    return (
        Status.EXPECTED if hasattr(phase, "wasxfail") and phase.skipped else Status(phase.outcome)
    )


def _skips_all(phase: Any) -> bool:
    return _status(phase) is Status.SKIPPED and not hasattr(phase, "context")


def _message(phase: Any) -> str:
    if phase.skipped and isinstance(phase.longrepr, tuple | list):
        return str(phase.longrepr[2]).removeprefix("Skipped: ")
    return str(getattr(phase, "wasxfail", None) or phase.longreprtext)
