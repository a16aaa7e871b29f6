"""One run of a suite: shows jobs as they finish, keeps the results, and gives the exit status."""

import dataclasses
import shlex
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from lockstep.console import plural, progress
from lockstep.record.results import RED, Cell, Status
from lockstep.report import tables
from lockstep.report.outputs import Outputs
from lockstep.run_state import NOTHING_COMPARED, proves_something, summary_lines
from lockstep.suite import matrix
from lockstep.suite.jobs import WHOLE_FILE, Job, JobResult
from lockstep.suite.planning import Plan

# What a command to run one test again leaves out, or gives its own value.
_NOT_REPEATED = ("target_backends", "artifacts_dir")


class SuiteRun:
    def __init__(
        self,
        plan: Plan,
        outputs: Outputs,
        test_output: str,
        quiet: bool = False,
        skipping_passes: bool = False,
    ) -> None:
        """`skipping_passes` is for Bazel, which takes a run with no test for a pass."""
        self._skipping_passes = skipping_passes
        self._outputs, self._test_output, self._strict = outputs, test_output, False
        self._file = sys.stderr if quiet else sys.stdout
        self._total = sum(len(job.backends) for job in plan.jobs)
        self._done = self._red = 0
        self._records: list[Mapping[str, Any]] = []
        self._left_out = dict.fromkeys(plan.left_out)
        self._started = time.monotonic()
        self._show_progress()

    def _print(self, *lines: str) -> None:
        progress.clear()
        print(*lines, sep="\n", file=self._file, flush=True)

    def _show_progress(self) -> None:
        text = f"{self._done} of {self._total} jobs done, {self._red} did not pass"
        progress(text, self._done, self._total, in_logs=False)

    def add(self, result: JobResult) -> None:
        job, results = result.job, self._outputs.results
        results.add(_with_command(cell, job) for cell in result.cells)
        for record in result.records:
            results.backends.update(record["versions"])
        self._records += result.records
        self._strict |= result.strict
        for test, why in result.left_out.items():
            self._left_out.update({(f"{job.name} {test}", b, why): None for b in job.backends})
        self._save()
        self._done += len(job.backends)
        red = result.backends_with(*RED)
        self._red += len(red)
        word = _outcome(result)
        where = f", by {result.worker}" if result.worker else ""
        line = f"[{self._done}/{self._total}] {job.label} {word} in {result.seconds:.1f} s{where}"
        shown = self._test_output == "all" or (red and self._test_output == "errors")
        remarks = dict.fromkeys(result.remarks)
        self._print(line, *([result.output.rstrip(), ""] if shown else []), *remarks)
        self._show_progress()

    def _save(self, complete: bool = False) -> None:
        keys = "name", "backend", "reason"
        self._outputs.results.left_out = [dict(zip(keys, t, strict=True)) for t in self._left_out]
        self._outputs.save(complete)

    def finish(self) -> int:
        results = self._outputs.results
        self._save(complete=True)
        total = sum(results.totals().values(), Counter())
        lines = ["", *tables.table(results)]
        if self._records:
            lines += ["", "Lockstep summary", *summary_lines(self._records)]
        lines += _left_out_lines(self._left_out, {cell.file for cell in results.cells.values()})
        ran = total.total() > total[Status.SKIPPED]
        seconds = time.monotonic() - self._started
        jobs = f"{plural(self._total, 'job')} in {seconds:.1f} s"
        self._print(*lines, "", f"{jobs}: {tables.tally(total)}." if ran else "No test ran.")
        if total[Status.UNDECIDED] and not total[Status.FAILED]:
            return 3
        failed = total[Status.FAILED] or total[Status.INCOMPLETE]
        if self._strict and total and not failed and not proves_something(self._records):
            self._print(NOTHING_COMPARED)
            return 1 if ran or self._skipping_passes else 2
        return 1 if failed else 0 if ran and self._outputs.written else 2


def _outcome(result: JobResult) -> str:
    ran = [*dict.fromkeys(c.backend for c in result.cells if c.status is not Status.SKIPPED)]
    red = ((str(status).upper(), result.backends_with(status)) for status in RED)
    word, named = next((pair for pair in red if pair[1]), ("passed", ran))
    if not named:
        return "ran no test"
    return word if set(named) == set(result.job.backends) else f"{word} on {', '.join(named)}"


def _left_out_lines(left_out: Iterable[Sequence[str]], ran: Collection[str]) -> list[str]:
    """A file that `ran` on other backends is named with the one that it was left out on."""
    names: dict[str, dict[str, None]] = {}
    for name, backend, why in left_out:
        names.setdefault(why, {})[f"{name} on {backend}" if name in ran else name] = None
    return [
        f"Left out ({why}): {', '.join(tables.listed([*own], 3))}" for why, own in names.items()
    ]


def _with_command(cell: Cell, job: Job) -> Cell:
    if cell.status not in RED:
        return cell
    is_own = matrix.absolute(job.name) == matrix.absolute(job.file)
    words = ["lockstep", "test", matrix.shown(matrix.absolute(job.file)) if is_own else job.name]
    words += [f"--target_backends={cell.backend}"]
    if cell.test != WHOLE_FILE and "." in cell.test and " (" not in cell.test:
        words += [f"--test_filter={shlex.quote(cell.test)}"]
    words += [
        f"--{name}" if value is True else f"--{name}={value}"
        for name, value in job.flags.items()
        if name not in _NOT_REPEATED
    ]
    words += job.repeat
    return dataclasses.replace(cell, rerun=shlex.join(words))
