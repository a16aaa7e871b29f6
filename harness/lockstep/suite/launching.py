"""Starts the process of a job, or its cooperating processes, and sees them to their end."""

import contextlib
import json
import os
import select
import shutil
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from lockstep import forkserver
from lockstep.backends.process import describe_exit, scratch_folder
from lockstep.suite.jobs import TIMEOUT_SIGNAL, Job

MAX_OUTPUT_BYTES = 1 << 20
MAX_IDLE_SERVERS = 2
"""Each holds a TensorFlow, about 600 MB."""

_PRELOAD = "lockstep.testing.preload"
_PRIVATE_NETWORK = "lockstep.suite.private_network"
# IREE's workers come from a server without TensorFlow, whose LLVM may clash with a driver's. They
# load IREE for themselves, since it may be rebuilt during --watch.
PRELOAD_FOR_WORKERS = "lockstep.backends.worker", "lockstep.backends.iree", "ml_dtypes"
_TARGET = "lockstep.testing.job:main"
_ANSWER_SECONDS = 10
"""How long a job that has timed out gets to say which backend hangs, so that only it is blamed."""

# Each job is sharded, filtered and reported here. absl must not do it a second time.
_BAZELS = (
    "TEST_TOTAL_SHARDS TEST_SHARD_INDEX TEST_SHARD_STATUS_FILE TESTBRIDGE_TEST_ONLY "
    "XML_OUTPUT_FILE TEST_PREMATURE_EXIT_FILE"
).split()

Servers = Sequence[forkserver.Server]
"""The one that forks jobs. Then, unless they are fresh, the one that forks IREE's workers."""

Stream = Callable[[Job, str], None]


@dataclass
class Ending:
    """How one process ended."""

    journal: list[dict[str, Any]] = field(default_factory=list)
    output: str = ""
    code: int = 0
    timed_out: bool = False
    stopped: bool = False
    """It was killed because another client had failed."""

    @property
    def how(self) -> str:
        return describe_exit(self.code)


class _Process:
    def __init__(self, servers: Servers, job: Job, env: dict[str, str], cwd: Path) -> None:
        self._folder = scratch_folder("job")
        self._log, self._journal = self._folder / "log", self._folder / "journal"
        self._streamed = 0
        self.ending = Ending()
        (temporary := self._folder / "tmp").mkdir()
        arguments = asdict(job), str(self._journal), str(cwd)
        with self._log.open("ab") as log:
            env = {**env, "TEST_TMPDIR": str(temporary)}
            lent = [] if job.fresh else [server.control.fileno() for server in servers]
            own = servers[0].control
            self.child = forkserver.Child(own, _TARGET, arguments, env, log.fileno(), lent)
        if not self.child.pid:
            raise forkserver.ServerLost

    @property
    def has_answered(self) -> bool:
        """Whether it has said which backends it waits for, or never will."""
        said = self._journal.exists() and '\n{"busy": ' in self._journal.read_text()
        return said or self.child.poll() is not None

    def new_lines(self) -> list[str]:
        with self._log.open("rb") as file:
            file.seek(self._streamed)
            data = file.read()
        if self.child.returncode is None:
            data = data[: data.rfind(b"\n") + 1]
        self._streamed += len(data)
        return data.decode(errors="replace").splitlines()

    def finish(self) -> Ending:
        self.ending.code = self.child.wait()
        with self._log.open("rb") as file:
            cut = file.seek(max(0, self._log.stat().st_size - MAX_OUTPUT_BYTES))
            self.ending.output = f"[{cut} bytes left out]\n" * bool(cut)
            self.ending.output += file.read().decode(errors="replace")
        with contextlib.suppress(OSError):
            # The last line is empty, or was cut short by a kill.
            self.ending.journal = list(map(json.loads, self._journal.read_text().split("\n")[:-1]))
        shutil.rmtree(self._folder, ignore_errors=True)
        return self.ending


class Launcher:
    """Keeps one fork server for each distinct `env`. Any number of threads may share it."""

    def __init__(self, folder: Path | None = None, stream: Stream | None = None) -> None:
        self._folder, self._stream = folder or Path.cwd(), stream
        self._servers: dict[object, Servers] = {}
        self._users: Counter[object] = Counter()
        self._lock = threading.Lock()
        self._closed = False

    @staticmethod
    def _environment(job: Job) -> dict[str, str]:
        own = {name: value for name, value in os.environ.items() if name not in _BAZELS}
        return {"TF_CPP_MIN_LOG_LEVEL": "2", **own, **dict(job.env)}

    @contextlib.contextmanager
    def _servers_for(self, job: Job) -> Iterator[Servers]:
        key = job.fresh, job.private_network, job.env
        with self._lock:
            if self._closed:
                raise forkserver.ServerLost
            servers = self._servers.pop(key, ())
            for other in [k for k in self._servers if not self._users[k]][:-MAX_IDLE_SERVERS]:
                _close(self._servers.pop(other))
            if not (servers and all(server.alive for server in servers)):
                _close(servers)
                first = [_PRIVATE_NETWORK] * job.private_network
                preloads = [first] if job.fresh else [[*first, _PRELOAD], PRELOAD_FOR_WORKERS]
                environment = self._environment(job)
                servers = [forkserver.Server(own, environment, self._folder) for own in preloads]
            self._servers[key] = servers
            self._users[key] += 1
        try:
            yield servers
        finally:
            with self._lock:
                self._users[key] -= 1

    def launch(self, job: Job) -> list[Ending]:
        """One ending for each client. The timeout starts once TensorFlow has been imported."""
        with self._servers_for(job) as servers:
            try:
                processes = [
                    _Process(servers, job, {**self._environment(job), **own}, self._folder)
                    for own in _clients_variables(job.clients)
                ]
            except forkserver.ServerLost:
                return [
                    Ending(
                        output=f"The jobs' fork server has ended.\n{servers[0].log}",
                        code=1,
                    )
                ]
            self._wait(job, processes)
            return [process.finish() for process in processes]

    def _wait(self, job: Job, processes: Sequence[_Process]) -> None:
        deadline = time.monotonic() + job.timeout
        while running := [p for p in processes if p.child.poll() is None]:
            self._forward(job, processes)
            if any(process.child.returncode for process in processes):
                for process in running:
                    process.ending.stopped = True
                break
            if time.monotonic() > deadline:
                for process in running:
                    process.ending.timed_out = True
                    process.child.send_signal(TIMEOUT_SIGNAL)
                deadline = time.monotonic() + _ANSWER_SECONDS
                while time.monotonic() < deadline and not all(p.has_answered for p in running):
                    time.sleep(0.05)
                break
            select.select([process.child for process in running], [], [], 0.2)
        for process in processes:
            process.child.kill()
            process.child.wait()
        self._forward(job, processes)

    def _forward(self, job: Job, processes: Sequence[_Process]) -> None:
        for rank, process in enumerate(processes):
            for line in process.new_lines() if self._stream else ():
                assert self._stream
                self._stream(job, f"[client {rank}] {line}" if job.clients > 1 else line)

    def close(self) -> None:
        """Ends every job that is still running."""
        with self._lock:
            self._closed = True
            while self._servers:
                _close(self._servers.popitem()[1])


def _close(servers: Servers) -> None:
    for server in servers:
        server.close()


def _clients_variables(count: int) -> list[dict[str, str]]:
    if count == 1:
        return [{}]
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        cluster = {"worker": [f"127.0.0.1:{item.getsockname()[1]}" for item in held]}
    return [
        {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})}
        for rank in range(count)
    ]
