"""Runs a job to a verdict for each of its tests on each of its backends.

Backends share a process to save time, but that must not change a verdict. So when one backend's
failure or hang cuts a test short, a follow-up runs that test on the others. Another runs the tests
after one that crashed its process.
"""

import contextlib
import dataclasses
import json
import os
import re
import select
import socket
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, dataclass, field
from typing import Any

from lockstep.backends.process import describe_exit
from lockstep.forkserver import ServerLost
from lockstep.outcome import Stage
from lockstep.record.results import ERROR, RED, Cell, Status, cells_of
from lockstep.suite.jobs import JOURNAL, TIMEOUT_SIGNAL, WHOLE_FILE, Job, JobResult
from lockstep.suite.launching import Launcher, Origin, Process

_ANSWER_SECONDS = 10
"""How long a job that has timed out gets to say which backend hangs, so that only it is blamed."""

# Each job is sharded, filtered and reported here. absl must not do it a second time.
_BAZELS = (
    "TEST_TOTAL_SHARDS TEST_SHARD_INDEX TEST_SHARD_STATUS_FILE TESTBRIDGE_TEST_ONLY "
    "XML_OUTPUT_FILE TEST_PREMATURE_EXIT_FILE"
).split()

_OUTPUT_LINES = 40
"""How much of a dead process's output goes into its cell's message."""

_FATAL = re.compile(r"Fatal Python error|F\d{4} |\*\*\* Received signal")

Stream = Callable[[Job, str], None]
"""Gets each line of a job's output as it is written."""


@dataclass
class Ending:
    """How one process ended."""

    journal: list[dict[str, Any]] = field(default_factory=list)
    output: str = ""
    code: int = 0
    timed_out: bool = False
    stopped: bool = False
    """It was killed because another client had failed."""


def run_locally(
    jobs: Sequence[Job], launcher: Launcher, count: int, stream: Stream | None
) -> Generator[JobResult, None, None]:
    """Results come as the jobs finish. Close the launcher to stop early."""
    threads = ThreadPoolExecutor(1 if any(job.alone for job in jobs) else count)
    try:
        for future in as_completed([threads.submit(run_job, j, launcher, stream) for j in jobs]):
            yield future.result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def run_job(job: Job, launcher: Launcher, stream: Stream | None = None) -> JobResult:
    result, parts = JobResult(job), [job]
    for part in parts:
        try:
            arguments = asdict(part), str(launcher.folder)
            processes = [launcher.start(_origin(part), arguments, own) for own in _clients(part)]
        except ServerLost as error:
            endings = [Ending(output=str(error), code=1)]
        else:
            started = time.monotonic()
            endings = _wait(part, processes, stream)
            result.seconds += time.monotonic() - started
        for event in (event for ending in endings for event in ending.journal):
            result.left_out.update(event.get("left_out", {}))
            result.modules += event.get("modules", ())
            result.strict |= event.get("strict", False)
            result.remarks += event.get("remarks", ())
        if part.backends != job.backends:
            result.output += f"---- What was cut short, on {', '.join(part.backends)} ----\n"
        for rank, ending in enumerate(endings):
            result.output += f"---- Client {rank} ----\n" * (job.clients > 1)
            passed = part.backends != job.backends and not ending.code
            result.output += "It passes.\n" if passed else ending.output
        parts += _collect_launch(part, endings, result)
    return result


def _origin(job: Job) -> Origin:
    own = {name: value for name, value in os.environ.items() if name not in _BAZELS}
    env = {"TF_CPP_MIN_LOG_LEVEL": "2", **own, **dict(job.env)}
    preload = ["lockstep.suite.private_network"] if job.private_network else []
    preload += [] if job.fresh else ["lockstep.testing.preload"]
    return Origin("lockstep.testing.job:main", tuple(preload), tuple(env.items()), not job.fresh)


def _clients(job: Job) -> list[dict[str, str]]:
    """The variables that each of the job's processes has of its own."""
    if job.clients == 1:
        return [{}]
    ranks = range(job.clients)
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in ranks]
        cluster = {"worker": [f"127.0.0.1:{item.getsockname()[1]}" for item in held]}
    tasks = ({"type": "worker", "index": rank} for rank in ranks)
    return [{"TF_CONFIG": json.dumps({"cluster": cluster, "task": task})} for task in tasks]


def _journal(process: Process) -> list[dict[str, Any]]:
    with contextlib.suppress(OSError):
        # The last line is empty, or was cut short by a kill.
        return list(map(json.loads, (process.folder / JOURNAL).read_text().split("\n")[:-1]))
    return []


def _wait(job: Job, processes: Sequence[Process], stream: Stream | None) -> list[Ending]:
    """Waits until all have ended, one has failed, or the job's time is up."""

    def forward() -> None:
        for rank, process in enumerate(processes):
            if stream:
                for line in process.new_lines():
                    stream(job, f"[client {rank}] {line}" if job.clients > 1 else line)

    deadline, timed_out = time.monotonic() + job.timeout, False
    while running := [process for process in processes if process.child.poll() is None]:
        forward()
        if any(process.child.returncode for process in processes):
            break
        if timed_out := time.monotonic() > deadline:
            _ask_what_hangs(running)
            break
        select.select([process.child for process in running], [], [], 0.2)
    for process in processes:
        process.kill()
    forward()
    endings = []
    for process in processes:
        ending = Ending(_journal(process), *process.finish())
        if process in running:
            ending.timed_out, ending.stopped = timed_out, not timed_out
        endings.append(ending)
    return endings


def _ask_what_hangs(processes: Sequence[Process]) -> None:
    deadline = time.monotonic() + _ANSWER_SECONDS
    for process in processes:
        process.child.send_signal(TIMEOUT_SIGNAL)
    for process in processes:
        while time.monotonic() < deadline and process.child.poll() is None:
            if any("busy" in event for event in _journal(process)):
                break
            time.sleep(0.05)


def _collect_launch(job: Job, endings: Sequence[Ending], result: JobResult) -> list[Job]:
    """Adds one launch's cells to the result, and returns the follow-up jobs that it needs."""
    events = [event for ending in endings for event in ending.journal]
    planned: list[str] = next((event["tests"] for event in events if "tests" in event), [])
    reports: dict[str, list[dict[str, Any]]] = {}
    for event in events:
        if "outcome" in event:
            reports.setdefault(event["test"], []).append(event)
    cells: dict[tuple[str, str], Cell] = {}
    undone: dict[str, list[str]] = {}
    for test, told in reports.items():
        worst = max(told, key=lambda report: Status(report["outcome"]).severity)
        records = [record for report in told for record in report["records"]]
        found = cells_of(job.name, {**worst, "records": records}, job.backends)
        if job.backends != result.job.backends and worst["outcome"] == Status.SKIPPED:
            why = "The test cannot go on without the backend that ended it."
            found = [Cell(job.name, test, n, Status.INCOMPLETE, "", why) for n in job.backends]
        cells.update(((test, cell.backend), cell) for cell in found)
        # With a client missing, or with no backend at fault, a follow-up would end the same way.
        if len(told) == len(endings) and any(c.status in RED for c in found):
            undone[test] = [cell.backend for cell in found if cell.status is Status.INCOMPLETE]
        for record in records:
            counts = record["counts"].items()
            kept = {name: count for name, count in counts if name not in undone.get(test, ())}
            result.records.append({**record, "counts": kept})
    waiting = [test for test in planned if test not in reports]
    blamed: list[str] = []
    crashed_in = ""
    for rank, ending in enumerate(endings):
        if bad_ending := _bad_ending(job, rank, ending):
            test, stage, message, busy = bad_ending
            raised = any("error" in event for event in ending.journal)  # That is in its output.
            result.remarks += [] if raised else message.splitlines()[:1]
            crashed_in = test if stage == Stage.CRASH and test in waiting else crashed_in
            blamed += [name for name in job.backends if name in busy] or job.backends
            for name in blamed:
                cells[test, name] = Cell(job.name, test, name, Status.FAILED, stage, message)
    if job.alone and len(waiting) < len(planned) + bool(blamed):
        # Only the first test was this process's to run.
        undone.update((test, list(job.backends)) for test in planned[1:] if test in waiting)
        waiting = [test for test in waiting if test == planned[0]]
    spared = [name for name in job.backends if name not in blamed] if blamed else []
    for test in waiting:
        undone[test] = list(job.backends) if crashed_in not in ("", test) else spared
        for name in job.backends:
            why = "It did not run, because its job ended early."
            cells.setdefault((test, name), Cell(job.name, test, name, Status.INCOMPLETE, "", why))
    result.cells += [c for (test, name), c in cells.items() if name not in undone.get(test, ())]
    follow_ups: dict[tuple[str, ...], list[str]] = {}
    for test, names in undone.items():
        if names:
            follow_ups.setdefault(tuple(names), []).append(test)
    return [_follow_up(job, names, tests) for names, tests in follow_ups.items()]


def _follow_up(job: Job, backends: tuple[str, ...], tests: Sequence[str]) -> Job:
    scope = job.scope if backends == job.backends else dataclasses.replace(job.scope, only=backends)
    return dataclasses.replace(job, backends=backends, scope=scope, tests=tuple(tests))


def _bad_ending(job: Job, rank: int, ending: Ending) -> tuple[str, str, str, list[str]] | None:
    """The test, the stage, the message and the busy backends, for a process that ended badly."""
    journal = ending.journal
    facts = {key: value for event in journal for key, value in event.items()}
    finished = {event["test"] for event in journal if "outcome" in event}
    test = facts["started"] if facts.get("started", "") not in {"", *finished} else WHOLE_FILE
    who = f"Client {rank}" if job.clients > 1 else "The job"
    how = describe_exit(ending.code)
    if ending.stopped:
        return None
    if ending.timed_out:
        stage = str(Stage.TIMEOUT)
        summary = f"{who} passed its timeout of {job.timeout:g} s. Raise its `timeout` or `size`."
    elif "error" in facts:
        return test, ERROR, facts["error"], []
    elif "ended" not in facts or ending.code < 0:
        stage, summary = str(Stage.CRASH), f"{who} {how} before it had finished."
    elif ending.code and not any(event.get("outcome") in RED for event in journal):
        stage, summary = ERROR, f"{who} {how}, though no test failed."
    else:
        return None
    # A crash's report starts with its cause, and goes on for hundreds of frames.
    lines = ending.output.splitlines()
    fatal = next((number for number, line in enumerate(lines) if _FATAL.match(line)), len(lines))
    tail = lines[: fatal + _OUTPUT_LINES - 5][-_OUTPUT_LINES:]
    return test, stage, "\n".join([summary, "", *tail]).strip(), facts.get("busy", [])
