"""Runs a campaign: hands programs to jobs, here or on a Dask cluster, and records each answer."""

import contextlib
import json
import math
import os
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.backends import arm64
from lockstep.backends.process import describe_exit, scratch_folder
from lockstep.backends.wire import Channel, Message
from lockstep.errors import UsageError, first_line
from lockstep.forkserver import ServerLost
from lockstep.fuzz.campaign import Campaign, Stream
from lockstep.fuzz.findings import Finding
from lockstep.fuzz.steering import Experience
from lockstep.settings import resolve
from lockstep.suite import dask_cluster
from lockstep.suite.launching import Launcher, Origin

TRIAL_FILE, TRIAL = "trial", struct.Struct("<q")
"""A job writes down the number of the expression that TensorFlow is running, or else zero."""

MAX_PROGRAMS = 300
"""TensorFlow keeps a little of every graph, so a job is replaced after this many programs."""

MAX_FATAL_TRIALS = 8
MAX_LOSSES_IN_A_ROW = 10
TIMEOUTS_PER_PROGRAM = 60
"""A job that gives no answer within this many times --backend_timeout is taken to hang."""

CACHE_MEGABYTES = 8
"""Jobs have a small compile cache of their own, so that they do not flush the user's."""

Answer = tuple[Message, bytes]
"""What became of a program, and an archive of its findings' bundles."""


class _Job:
    """A process that takes one task at a time."""

    def __init__(self, launcher: Launcher, setup: Message) -> None:
        # oneDNN's kernels take other types and shapes on each CPU, which would change the programs.
        env = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}
        env = {**env, "MESA_SHADER_CACHE_DISABLE": "true", **os.environ}
        origin = Origin("lockstep.fuzz.job:serve", ("lockstep.fuzz.job",), tuple(env.items()))
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = setup, str(launcher.folder)
            self._process = launcher.start(origin, arguments, {}, theirs.fileno())
        self.channel, self.programs = Channel(ours), 0

    @property
    def trial(self) -> int:
        with contextlib.suppress(OSError, struct.error):  # It has not written one yet.
            return int(TRIAL.unpack((self._process.folder / TRIAL_FILE).read_bytes())[0])
        return 0

    def ask(self, task: Message, timeout: float) -> Answer:
        """Raises `TimeoutError` if one expression, or the whole program, takes too long."""
        self.programs += 1
        os.truncate(self._process.log, 0)
        self.channel.deadline = time.monotonic() + timeout * TIMEOUTS_PER_PROGRAM
        self.channel.send(task)
        trial = 0
        while not self.channel.is_readable(timeout):
            if (trial and trial == self.trial) or time.monotonic() > self.channel.deadline:
                raise TimeoutError
            trial = self.trial
        answer, arrays = self.channel.receive()
        return answer, b"".join(array.tobytes() for array in arrays)

    def close(self) -> str:
        """Returns how it ended, and the last of what it printed."""
        output, code = self._process.finish()
        self.channel.connection.close()
        return f"The job {describe_exit(code)}.\n{output[-4000:]}"


class JobPool:
    """Any number of threads may share it. Each gets a process, which lasts until the launcher is
    closed."""

    def __init__(self, launcher: Launcher, setup: Message) -> None:
        # The emulator of the arm64 backends is in the user's cache folder.
        own, users = scratch_folder("cache"), setup.get("cache_dir") or resolve().cache_dir
        arm64.folder_in(own).parent.symlink_to(arm64.folder_in(Path(users)).parent)
        cache = {"cache_dir": str(own), "cache_megabytes": CACHE_MEGABYTES}
        self._launcher, self._setup = launcher, {**setup, "flags": {**setup["flags"], **cache}}
        self._idle: list[_Job] = []

    def _take(self) -> _Job:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        return _Job(self._launcher, self._setup)

    def perform(self, task: Message) -> Answer:
        """A job that TensorFlow ends while it generates is told to leave that expression out."""
        fatal: list[int] = []
        losses = 0
        while True:
            try:
                job = self._take()
            except ServerLost as error:
                return {"bug": str(error)}, b""
            try:
                answer = job.ask({**task, "fatal": fatal}, self._setup["flags"]["backend_timeout"])
            except (EOFError, OSError):
                trial, ending = job.trial, job.close()
                fatal, losses = [*fatal, *[trial] * bool(trial)], losses + (not trial)
                if losses > 1 or len(fatal) > MAX_FATAL_TRIALS:
                    return {"bug": ending}, b""
                continue
            if job.programs < MAX_PROGRAMS and "bug" not in answer[0]:
                self._idle.append(job)
            else:
                job.close()
            return answer


@dataclass(frozen=True)
class Runner:
    submit: Callable[[Message], Any]
    """Starts a task, and gives the future of its `Answer`."""
    slots: Callable[[], int]
    """How many tasks to keep going."""


@contextlib.contextmanager
def local_runner(setup: Message, count: int) -> Iterator[Runner]:
    launcher, threads = Launcher(), ThreadPoolExecutor(count)
    pool = JobPool(launcher, {**setup, "root": ""})
    try:
        yield Runner(lambda task: threads.submit(pool.perform, task), lambda: count)
    finally:
        launcher.close()
        threads.shutdown(cancel_futures=True)


@contextlib.contextmanager
def cluster_runner(
    setup: Message, address: str, files: Sequence[Path], backends: Sequence[str]
) -> Iterator[Runner]:
    """Dask runs a lost worker's task again on another."""
    with dask_cluster.shipping(address, files, Path.cwd()) as run:
        for backend in backends:
            if not any(backend in offer for offer in run.offers()):
                raise UsageError(
                    f"No worker at {address} has {backend}. Start one where it can run: "
                    f"dask worker {address} --resources={backend}=1"
                )
        yield Runner(
            lambda task: run.submit(perform_remotely, [setup, task], [task["backend"]]),
            lambda: max(1, sum(run.client.nthreads().values())) + 1,
        )


def perform_remotely(run_text: str, text: str, files: bytes) -> Answer:
    setup, task = json.loads(text)
    with dask_cluster.site_of(run_text, files) as site:
        sources = [f"{site.root}{source}" for source in setup["sources"]]
        setup.update(root=str(site.root), cache_dir="", sources=sources)
        pool: JobPool = site.pool or JobPool(site.launcher, setup)
        site.pool = pool
        return pool.perform(task)


def _answer(future: Any) -> Answer:
    try:
        answer, archive = future.result()
    except Exception as error:  # Dask raises whatever its worker met.
        return {"bug": f"{type(error).__name__}: {first_line(error)}"}, b""
    if "usage_error" in answer:
        raise UsageError(answer["usage_error"])
    return answer, archive


def start_backends(campaign: Campaign, runner: Runner, backends: Sequence[str]) -> None:
    """Checks that each can run, and gives a new one what the corpus knows of it."""
    futures = {name: runner.submit({"backend": name, "index": 0}) for name in backends}
    for name, future in futures.items():
        if "bug" in (answer := _answer(future)[0]):
            raise UsageError(f"Cannot start a job for {name}. {answer['bug']}")
        if name not in campaign.streams:
            campaign.streams[name] = Stream("", Experience.from_corpus(answer["built_in"]))
        campaign.streams[name].version = answer["version"]
    campaign.save()


@dataclass
class Loop:
    campaign: Campaign
    runner: Runner
    backends: Sequence[str]
    seconds: float
    programs: float
    """Of the whole campaign, counting those of its earlier runs. The backends share them evenly."""
    on_answer: Callable[[str, int, Message, Sequence[Finding]], None]
    _running: dict[Any, tuple[str, int]] = field(default_factory=dict)

    def run(self) -> None:
        """When the time is up, the programs that have started are still seen to their end."""
        deadline, finished, losses = time.monotonic() + self.seconds, threading.Event(), 0
        self.campaign.start_clock()
        while True:
            while len(self._running) < self.runner.slots() and time.monotonic() < deadline:
                if not (task := self._next_task()):
                    break
                future = self.runner.submit(task)
                self._running[future] = task["backend"], task["index"]
                future.add_done_callback(lambda _: finished.set())
            if not self._running:
                return
            finished.wait(1)
            finished.clear()
            for future in [future for future in self._running if future.done()]:
                (backend, index), (answer, archive) = self._running.pop(future), _answer(future)
                losses = losses + 1 if "bug" in answer else 0
                if losses > MAX_LOSSES_IN_A_ROW:
                    raise UsageError(f"The last {losses} jobs were all lost. {answer['bug']}")
                first = self.campaign.record(backend, index, answer, archive)
                self.on_answer(backend, index, answer, first)

    def _next_task(self) -> Message | None:
        """For the backend that has had the least time, of those that have a program ready."""
        campaign, running = self.campaign, set(self._running.values())
        order = {name: place for place, name in enumerate(self.backends)}
        for name in sorted(order, key=lambda name: campaign.streams[name].seconds.total()):
            stream = campaign.streams[name]
            index = stream.learned
            while stream.is_done(index) or (name, index) in running:
                index += 1
            is_within = (
                math.isinf(self.programs) or index * len(order) + order[name] < self.programs
            )
            if is_within and (experience := stream.experience_for(index)):
                return {
                    "seed": campaign.seed,
                    "backend": name,
                    "index": index,
                    "experience": experience.to_json(blamed_only=True),
                    "held": {key: f.rank for key, f in campaign.findings.items() if f.bundle},
                    "has_room": campaign.has_room,
                }
        return None
