"""A process that imports slow modules once, and then forks a child for each request.

No child outlives whoever asked for it, or the server's owner, however either of them ends.
`multiprocessing` has such a server, but only one for each process, and with one environment.
"""

import atexit
import contextlib
import gc
import importlib
import io
import json
import os
import select
import selectors
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NoReturn

_NUMBER = struct.Struct("<i")
_MAX_DESCRIPTORS = 8

BLAS_SETTINGS = {
    "OPENBLAS_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // 2, 1)),
    "OPENBLAS_THREAD_TIMEOUT": "16",
}
"""For Lockstep's own processes, which run side by side. By default NumPy's BLAS takes every core,
spins on each while idle, and is several times slower when another process has one of them."""


class ServerLost(OSError):
    pass


class Child:
    """A child in a process group of its own. It has the part of `Popen` that its users need."""

    def __init__(
        self,
        server: socket.socket,
        target: str,
        arguments: Sequence[Any],
        environment: Mapping[str, str],
        log: int,
        descriptors: Sequence[int] = (),
    ) -> None:
        """Runs `module:function(*arguments, *descriptors)`, once the server has imported all."""
        self.returncode: int | None = None
        self._status, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, tempfile.TemporaryFile() as request:
            request.write(json.dumps([target, arguments, dict(environment), os.getcwd()]).encode())
            request.seek(0)
            try:
                passed = [theirs.fileno(), request.fileno(), log, *descriptors]
                socket.send_fds(server, [b"fork"], passed)
            except OSError:
                self._status.close()
                raise ServerLost(0, "the process that it is forked from has ended") from None
        self._pid: int | None = None

    @property
    def pid(self) -> int:
        """Waits for the fork. It is 0 if the server ended first."""
        if self._pid is None:
            self._pid = self._read() or 0
        return self._pid

    def _read(self) -> int | None:
        with contextlib.suppress(OSError, struct.error):
            return int(_NUMBER.unpack(self._status.recv(_NUMBER.size))[0])
        return None

    def fileno(self) -> int:
        """Readable once the child has ended."""
        return self._status.fileno()

    def poll(self) -> int | None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        if self.returncode is None:
            pid, watcher = self.pid, select.poll()
            watcher.register(self._status, select.POLLIN)
            if not watcher.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired("child", timeout or 0)
            if (code := self._read()) is None and pid:
                _kill_group(pid)
            self.returncode = -signal.SIGKILL if code is None else code
            self._status.close()
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        if self.poll() is None:
            _kill_group(self.pid)


class Server:
    def __init__(
        self, preload: Sequence[str], environment: Mapping[str, str], folder: Path | None = None
    ) -> None:
        self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the server
        code = "from lockstep import forkserver; forkserver.serve()"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", code, str(theirs.fileno()), *preload],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                env=environment,
                cwd=folder,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def log(self) -> str:
        return os.pread(self._log.fileno(), 1 << 16, 0).decode(errors="replace")

    @property
    def pipe(self) -> IO[bytes]:
        """The server ends when every copy of this is closed."""
        assert self._process.stdin
        return self._process.stdin

    def close(self) -> None:
        self._process.terminate()
        self._process.communicate()
        self.control.close()


def serve_from_copy() -> tuple[socket.socket, IO[bytes]]:
    """Forks this process as a server, which then has all its modules without importing them.

    The caller must have no other thread. Returns the server's socket, and a pipe that keeps it
    alive for as long as it is open.
    """
    control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    watched, kept_open = os.pipe()
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()  # type: ignore[union-attr]
    with warnings.catch_warnings(action="ignore"):  # Python 3.12 counts OpenBLAS's idle threads.
        first = os.fork()
    if not first:
        try:
            os.setsid()
            if not os.fork():  # A grandchild, which the user's own os.wait() cannot meet.
                null = os.open(os.devnull, os.O_RDWR)
                # Python objects still own these numbers, so they are replaced and not closed.
                for descriptor in map(int, os.listdir("/proc/self/fd")):
                    if descriptor not in (theirs.fileno(), watched, null):
                        os.dup2(null, descriptor, inheritable=descriptor < 3)
                sys.stdout, sys.stderr = (open(n, "w", 1, closefd=False) for n in (1, 2))  # noqa: SIM115
                sys.settrace(None)
                atexit._clear()
                _serve(theirs, watched)
        finally:
            os._exit(0)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(first, 0)
    theirs.close()
    os.close(watched)
    return control, open(kept_open, "wb", 0)


def _kill_group(pid: int) -> None:
    # The second call is for a child that is too young to have a group yet.
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(OSError):
            kill(pid, signal.SIGKILL)
            return


def serve() -> NoReturn:
    gc.disable()  # Importing makes no garbage worth the search.
    for name in sys.argv[2:]:
        importlib.import_module(name)
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.stdin.fileno())


def _serve(requests: socket.socket, owner: int) -> NoReturn:
    """Answers requests until the `owner` pipe closes."""
    gc.freeze()
    gc.enable()
    signals, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno())
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    children: dict[int, socket.socket] = {}
    while True:
        with selectors.PollSelector() as selector:
            selector.register(owner, selectors.EVENT_READ)
            for source in (requests, signals, *children.values()):
                selector.register(source, selectors.EVENT_READ)
            ready = [key.fileobj for key, _ in selector.select()]
        if owner in ready or (signals in ready and signal.SIGTERM in signals.recv(4096)):
            for pid in children:
                _kill_group(pid)
            os._exit(0)
        for pid, status in list(children.items()):
            if status in ready:  # Whoever asked for it is gone.
                _kill_group(pid)
            if status in ready or os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                _kill_group(pid)  # Until it is reaped, nobody else can have its group's number.
                _tell(status, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                children.pop(pid).close()
        if requests in ready:
            first, *rest = socket.recv_fds(requests, 16, _MAX_DESCRIPTORS)[1]
            status = socket.socket(fileno=first)
            if not (pid := os.fork()):
                signal.set_wakeup_fd(-1)
                for other in (requests, signals, wakeup, status, *children.values()):
                    other.close()
                _be_child(*rest)
            for descriptor in rest:
                os.close(descriptor)
            children[pid] = status
            _tell(status, pid)


def _tell(status: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        status.send(_NUMBER.pack(number))


def _be_child(request: int, log: int, *descriptors: int) -> NoReturn:
    code: object = 1
    try:
        os.setsid()
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, signal.SIG_DFL)
        null = os.open(os.devnull, os.O_RDONLY)
        for source, standard in ((null, 0), (log, 1), (log, 2)):
            os.dup2(source, standard)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        os.close(null)
        os.close(log)
        with open(request, "rb") as file:
            target, arguments, environment, folder = json.load(file)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        tempfile.tempdir = None
        if numbers := sys.modules.get("numpy.random"):
            numbers.seed()  # Every child would draw the same ones.
        module, _, function = target.partition(":")
        code = getattr(importlib.import_module(module), function)(*arguments, *descriptors)
    except SystemExit as stop:
        code = stop.code
    except BaseException:
        traceback.print_exc()
    finally:
        _leave(code)


def _leave(code: object) -> NoReturn:
    """What Python does at exit, less taking every module apart, which takes a second."""
    try:
        if not isinstance(code, int | None):
            print(code, file=sys.stderr)
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        for item in [sys.stdout, sys.stderr, *gc.get_objects()]:
            if type(item) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
                with contextlib.suppress(OSError, ValueError):
                    item.flush()
    finally:
        os._exit(int(code or 0) if isinstance(code, int | None) else 1)
