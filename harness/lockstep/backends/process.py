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
from pathlib import Path

from lockstep import forkserver
from lockstep.backends.wire import Channel

LOG_BYTES = 64 << 10

fork_servers: dict[str, socket.socket] = {}
"""In a job: for the module of a built-in backend, a server that has made its slow imports."""

# The guard reads lines until its pipe closes, which happens however this process ends, SIGKILL
# included. It is a shell and not a thread in the worker, because a backend that hangs in native
# code can hold Python's lock for ever. Each line is the whole list of living process groups.
_GUARD = """
while read -r line; do groups=$line; done
for group in $groups; do kill -9 "-$group"; done
rm -rf "$1" || { sleep 1; rm -rf "$1"; }
"""


class _Guard:
    def __init__(self) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="lockstep-"))
        self.groups: set[int] = set()
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "lockstep-guard", self.scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        assert self._process.stdin
        self.pipe = self._process.stdin

    def update(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self.pipe.write(f"{' '.join(map(str, self.groups))}\n".encode())

    def finish(self) -> None:
        self.pipe.close()
        self._process.wait()


_guards: list[_Guard] = []
_lock = threading.RLock()


def _guard() -> _Guard:
    with _lock:
        if not _guards:
            _guards.append(_Guard())
        return _guards[0]


def _disown() -> None:
    """A forked child must not keep its parent's workers alive."""
    while _guards:
        _guards.pop().pipe.close()


@atexit.register
def stop_all() -> None:
    while _guards:
        _guards.pop().finish()


os.register_at_fork(after_in_child=_disown)


def scratch_folder(prefix: str) -> Path:
    """A new folder, which is removed when this process ends in any way."""
    return Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=_guard().scratch))


class WorkerProcess:
    """A worker and, in its process group, any compiler that it starts."""

    def __init__(self, python: str | None, factory: str) -> None:
        self.scratch = scratch_folder("worker")
        self._log = self.scratch / "log"
        ours, theirs = socket.socketpair()
        environment = {"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ, "TMPDIR": str(self.scratch)}
        if python:
            environment.pop("PYTHONPATH", None)
        server = None if python else fork_servers.get(factory.partition(":")[0])
        with theirs, self._log.open("ab") as log:
            self._process: subprocess.Popen[bytes] | forkserver.Child
            if server:
                serve, passed = "lockstep.backends.worker:serve", [theirs.fileno()]
                self._process = forkserver.Child(
                    server, serve, (), environment, log.fileno(), passed
                )
            else:
                script = Path(__file__).with_name("worker_main.py")
                self._process = subprocess.Popen(
                    [python or sys.executable, "-u", script, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
        with _lock:
            _guard().groups.add(self._process.pid)
            _guard().update()
        self.channel = Channel(ours)
        self._owner = os.getpid()
        self._killed = False

    @property
    def alive(self) -> bool:
        return self._owner == os.getpid() and not self._killed and self._process.poll() is None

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

    def how_it_ended(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.kill()
        return describe_exit(self._process.wait())

    def abort(self) -> None:
        """Stops a hung worker, in a way that makes it print where it was."""
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._process.send_signal(signal.SIGABRT)
            self._process.wait(1)
        self.kill()

    def kill(self) -> None:
        with _lock:
            if self._killed or self._owner != os.getpid():
                return
            self._killed = True
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
            for guard in _guards:
                guard.groups.discard(self._process.pid)
                guard.update()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        self.channel.connection.close()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    with contextlib.suppress(ValueError):
        return f"died of {signal.Signals(-code).name} ({signal.strsignal(-code)})"
    return f"died of signal {-code}"
