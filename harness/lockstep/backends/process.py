"""Starts worker processes, and makes sure that none outlives this one."""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from lockstep import forkserver, thread_errors
from lockstep.backends.wire import Channel

LOG_BYTES = 64 << 10

OWN_SERVER = "lockstep"
"""The server that a command makes of its own process, when its model needs no slow framework."""

# The janitor reads lines until its pipe closes, which happens however this process ends, SIGKILL
# included. It is a shell and not a thread in the worker, because a backend that hangs in native
# code can hold Python's lock for ever. Each line is the whole list of living process groups.
_JANITOR = """
while read -r line; do groups=$line; done
for group in $groups; do kill -9 "-$group"; done
rm -rf "$1" || { sleep 1; rm -rf "$1"; }
"""


class _Janitor:
    def __init__(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="lockstep-"))
        self.groups: set[int] = set()
        self.process = subprocess.Popen(
            ["/bin/sh", "-c", _JANITOR, "lockstep-janitor", self.scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        assert self.process.stdin
        self.pipe = self.process.stdin

    def update(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self.pipe.write(f"{' '.join(map(str, self.groups))}\n".encode())


class _Helpers:
    """The processes that this one keeps to start and to clean up its workers."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.janitor: _Janitor | None = None
        self.servers: dict[str, socket.socket] = {}
        """By the package that each imports. Only a job of `lockstep test` has one for `iree`."""
        self.pipes: list[IO[bytes]] = []
        """Closing these ends the janitor and the fork servers."""

    def release(self, wait: bool) -> None:
        for pipe in self.pipes:
            pipe.close()
        if wait and self.janitor:
            self.janitor.process.wait()
        self.__init__()  # type: ignore[misc]


_helpers = _Helpers()
atexit.register(_helpers.release, wait=True)
# A forked child must not keep its parent's workers alive.
os.register_at_fork(after_in_child=lambda: _helpers.release(wait=False))


def _janitor() -> _Janitor:
    with _helpers.lock:
        if not _helpers.janitor:
            _helpers.janitor = _Janitor()
            _helpers.pipes.append(_helpers.janitor.pipe)
        return _helpers.janitor


def use_servers(with_tensorflow: socket.socket, for_iree: socket.socket) -> None:
    """Has workers forked from servers that another process keeps."""
    _helpers.servers.update(tensorflow=with_tensorflow, iree=for_iree)


def fork_server(imports: Sequence[str], may_copy: bool = False) -> socket.socket:
    """The server that forks the workers which need the first of these. Starting it does not wait.

    With `may_copy`, this process has made the imports and started no framework, so a copy of this
    process can serve, which saves the seconds of a second import.
    """
    with _helpers.lock:
        if imports[0] not in _helpers.servers:
            if may_copy and len(thread_errors.current_frames()) == 1:
                control, pipe = forkserver.serve_from_copy()
            else:
                server = forkserver.Server(imports, _environment())
                control, pipe = server.control, server.pipe
                atexit.register(server.close)
            _helpers.servers[imports[0]] = control
            _helpers.pipes.append(pipe)
        return _helpers.servers[imports[0]]


def running_server() -> list[str]:
    """The `imports` of a server that has started, if one has."""
    return [name for name in _helpers.servers if name != "iree"][:1]


def _environment() -> dict[str, str]:
    return {"TF_CPP_MIN_LOG_LEVEL": "2", **forkserver.BLAS_SETTINGS, **os.environ}


def _fork_worker(
    imports: Sequence[str], module: str, environment: dict[str, str], log: int, channel: int
) -> forkserver.Child | None:
    """`None` if no server is worth starting for these imports. One that was killed is replaced."""
    for _ in range(2 if imports else 0):
        if imports[0] in ("iree", OWN_SERVER) and imports[0] not in _helpers.servers:
            break
        try:
            server = fork_server(imports)
            return forkserver.Child(server, f"{module}:serve", (), environment, log, [channel])
        except forkserver.ServerLost:
            _helpers.servers.pop(imports[0], None)
    return None


def scratch_folder(prefix: str) -> Path:
    """A new folder, which is removed when this process ends in any way."""
    return Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=_janitor().scratch))


@contextlib.contextmanager
def watched_group(group: int) -> Iterator[None]:
    """Kills a process group at the end of the block, or when this process ends in any way."""
    with _helpers.lock:
        (janitor := _janitor()).groups.add(group)
        janitor.update()
    try:
        yield
    finally:
        with _helpers.lock, contextlib.suppress(OSError):
            janitor.groups.discard(group)
            janitor.update()
            os.killpg(group, signal.SIGKILL)


class WorkerProcess:
    """A worker and, in its process group, any compiler that it starts."""

    def __init__(self, python: str | None, imports: Sequence[str], module: str) -> None:
        """It runs the `serve` of `module`. With `imports`, a fork server may provide it."""
        self.scratch = scratch_folder("worker")
        self._log = self.scratch / "log"
        ours, theirs = socket.socketpair()
        environment = {**_environment(), "TMPDIR": str(self.scratch)}
        if python:
            environment.pop("PYTHONPATH", None)
        with theirs, self._log.open("ab") as log:
            passed = log.fileno(), theirs.fileno()
            forked = None if python else _fork_worker(imports, module, environment, *passed)
            script = Path(__file__).with_name("worker_main.py")
            self._process: forkserver.Child | subprocess.Popen[bytes] = forked or subprocess.Popen(
                [python or sys.executable, "-u", script, str(theirs.fileno()), module],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        if not forked:  # A fork server ends its own children.
            with _helpers.lock:
                _janitor().groups.add(self._process.pid)
                _janitor().update()
        self.channel = Channel(ours, is_local=True)
        self._owner = os.getpid()
        self._killed = False

    @property
    def alive(self) -> bool:
        return self._owner == os.getpid() and not self._killed and self._process.poll() is None

    @property
    def pid(self) -> int:
        """0 once it has been killed. Any thread may ask."""
        return 0 if self._killed or self._owner != os.getpid() else self._process.pid

    def set_paused(self, paused: bool) -> None:
        with contextlib.suppress(OSError):
            self._process.send_signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def take_log(self) -> str:
        """The end of what the worker has printed since the last time."""
        try:
            if not (size := self._log.stat().st_size):
                return ""
            with self._log.open("r+b") as file:
                file.seek(max(0, size - LOG_BYTES))
                text = file.read().decode(errors="replace")
                file.truncate(0)
        except OSError:
            return ""
        return text

    def exit_code(self) -> int:
        """Waits for a worker that has closed its channel. A negative code is a signal."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.kill()
        return self._process.wait()

    def abort(self) -> None:
        """Stops a hung worker, in a way that makes it print where it was."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._process.send_signal(signal.SIGABRT)
            self._process.wait(1)
        self.kill()

    def kill(self) -> None:
        if self._killed or self._owner != os.getpid():
            return
        self._killed = True
        if pid := self._process.pid:
            with _helpers.lock:
                with contextlib.suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
                if janitor := _helpers.janitor:
                    janitor.groups.discard(pid)
                    janitor.update()
        self._process.kill()

    def close(self) -> None:
        self.kill()
        if self._owner == os.getpid():
            self._process.wait()
        self.channel.connection.close()


def signal_name(code: int) -> str:
    """The signal that an exit code stands for, or nothing for a plain exit."""
    with contextlib.suppress(ValueError):
        return signal.Signals(-code).name if code < 0 else ""
    return f"signal {-code}"


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"died of {signal_name(code)} ({signal.strsignal(-code)})"
