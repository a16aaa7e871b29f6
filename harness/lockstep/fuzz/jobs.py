"""Keeps the processes that run a campaign's programs, here or on a Dask cluster's workers."""

import contextlib
import json
import os
import socket
import struct
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep import forkserver
from lockstep.backends.process import describe_exit, scratch_folder
from lockstep.backends.remote import arm64
from lockstep.backends.wire import Channel, Message
from lockstep.errors import UsageError
from lockstep.settings import resolve
from lockstep.suite import dask_cluster
from lockstep.suite.launching import PRELOAD_FOR_WORKERS

RESULTS = "agreed", "failed", "undecided", "refused", "invalid", "lost"
AGREED, FAILED, UNDECIDED, REFUSED, INVALID, LOST = RESULTS
"""What becomes of a program. It is undecided if its result could not be judged, invalid if
TensorFlow gives no result for it, and lost if its job died or met a bug of Lockstep's."""

TRIAL = struct.Struct("<q")
"""A job writes down the number of the expression that TensorFlow is running, or else zero."""

MAX_PROGRAMS = 300
"""TensorFlow keeps a little of every graph, so a job is replaced after this many programs."""

MAX_FATAL_TRIALS = 8
TIMEOUTS_PER_PROGRAM = 60
"""A job that gives no answer within this many times --backend_timeout is taken to hang."""

CACHE_MEGABYTES = 8
"""Jobs have a small compile cache of their own, so that they do not flush the user's."""

Answer = tuple[Message, bytes]
"""What became of a program, and an archive of its findings' bundles."""


class _Process:
    def __init__(self, servers: Sequence[forkserver.Server], setup: Message) -> None:
        self.programs = 0
        self._files = contextlib.ExitStack()
        self._log, self._trial = map(
            self._files.enter_context, map(tempfile.TemporaryFile, ("a+b", "w+b"))
        )
        ours, theirs = socket.socketpair()
        self.channel = Channel(self._files.enter_context(ours))
        with theirs:
            lent = [theirs.fileno(), self._trial.fileno(), *(s.control.fileno() for s in servers)]
            target, log = "lockstep.fuzz.job:serve", self._log.fileno()
            self.child = forkserver.Child(
                servers[0].control, target, [setup], _environment(), log, lent
            )

    @property
    def trial(self) -> int:
        data = os.pread(self._trial.fileno(), TRIAL.size, 0)
        return int(TRIAL.unpack(data)[0]) if data else 0

    def ask(self, task: Message, timeout: float) -> Answer:
        """Raises `TimeoutError` if one expression, or the whole program, takes too long."""
        self.programs += 1
        self._log.truncate(0)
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
        self.child.kill()
        code, size = self.child.wait(), os.fstat(self._log.fileno()).st_size
        printed = os.pread(self._log.fileno(), 4000, max(0, size - 4000)).decode(errors="replace")
        self._files.close()
        return f"The job {describe_exit(code)}.\n{printed}"


def _environment() -> dict[str, str]:
    # oneDNN's kernels take other types and shapes on each CPU, which would change the programs.
    own = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"}
    return {**own, "MESA_SHADER_CACHE_DISABLE": "true", **os.environ}


class JobPool:
    """Any number of threads may share it. Each gets a process of its own."""

    def __init__(self, setup: Message) -> None:
        # The emulator of the arm64 backends is in the user's cache folder.
        own, users = scratch_folder("cache"), setup.get("cache_dir") or resolve().cache_dir
        arm64.folder_in(own).parent.symlink_to(arm64.folder_in(Path(users)).parent)
        cache = {"cache_dir": str(own), "cache_megabytes": CACHE_MEGABYTES}
        self._setup = {**setup, "flags": {**setup["flags"], **cache}}
        self._servers: list[forkserver.Server] = []
        self._idle: list[_Process] = []
        self._lock, self._closed = threading.Lock(), False

    def _take(self) -> _Process:
        with self._lock:
            if self._closed:
                raise forkserver.ServerLost
            if not (self._servers and all(server.alive for server in self._servers)):
                self._close_all()
                preloads = ["lockstep.fuzz.job"], PRELOAD_FOR_WORKERS
                folder = Path(self._setup["folder"])
                self._servers = [forkserver.Server(p, _environment(), folder) for p in preloads]
            return self._idle.pop() if self._idle else _Process(self._servers, self._setup)

    def perform(self, task: Message) -> Answer:
        """A job that TensorFlow ends while it generates is told to leave that expression out."""
        fatal: list[int] = []
        losses = 0
        while True:
            job = self._take()
            try:
                answer = job.ask({**task, "fatal": fatal}, self._setup["flags"]["backend_timeout"])
            except (EOFError, OSError):
                trial, ending = job.trial, job.close()
                fatal, losses = [*fatal, *[trial] * bool(trial)], losses + (not trial)
                if losses > 1 or len(fatal) > MAX_FATAL_TRIALS:
                    return {"bug": ending}, b""
                continue
            with self._lock:
                is_kept = (
                    job.programs < MAX_PROGRAMS and "bug" not in answer[0] and not self._closed
                )
                self._idle += [job] * is_kept
            if not is_kept:
                job.close()
            return answer

    def _close_all(self) -> None:
        while self._idle:
            self._idle.pop().close()
        while self._servers:
            self._servers.pop().close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._close_all()


@dataclass(frozen=True)
class Runner:
    submit: Callable[[Message], Any]
    """Starts a task, and gives the future of its `Answer`."""
    slots: Callable[[], int]
    """How many tasks to keep going."""


@contextlib.contextmanager
def local_runner(setup: Message, count: int) -> Iterator[Runner]:
    pool, threads = JobPool({**setup, "root": ""}), ThreadPoolExecutor(count)
    try:
        yield Runner(lambda task: threads.submit(pool.perform, task), lambda: count)
    finally:
        pool.close()
        threads.shutdown(cancel_futures=True)


@contextlib.contextmanager
def cluster_runner(
    setup: Message, address: str, files: Sequence[Path], backends: Sequence[str]
) -> Iterator[Runner]:
    """Dask runs a lost worker's task again on another."""
    with dask_cluster.shipping(address, files, Path(setup["folder"])) as run:
        for backend in backends:
            if not any(backend in offer for offer in run.offers()):
                raise UsageError(
                    f"No worker at {address} has {backend}. Start one where it can run: "
                    f"dask worker {address} --resources={backend}=1"
                )

        def submit(task: Message) -> Any:
            return run.client.submit(
                perform_remotely,
                run.facts,
                json.dumps([setup, task]),
                run.files,
                key=f"lockstep-fuzz-{uuid.uuid4().hex}",
                resources={task["backend"]: 1},
            )

        yield Runner(submit, lambda: max(1, sum(run.client.nthreads().values())) + 1)


def perform_remotely(run_text: str, text: str, files: bytes) -> Answer:
    setup, task = json.loads(text)
    with dask_cluster.site_of(run_text, files) as site:
        moved: Mapping[str, Any] = {
            "root": str(site.root),
            "cache_dir": "",
            "folder": f"{site.root}{setup['folder']}",
            "sources": [f"{site.root}{source}" for source in setup["sources"]],
        }
        return site.runner(lambda: JobPool({**setup, **moved})).perform(task)
