"""The first code that runs on the device. It needs only the standard library, and writes no file.

It forks the runner, which reads our requests from the standard input. Everything that goes back
passes through this process, in frames. So this process can still report a crash of the runner,
show that the device is alive during a long call, and kill a hung runner when the link closes.
"""

import binascii
import contextlib
import importlib
import importlib.machinery
import os
import select
import signal
import socket
import struct
import sys
import time
import traceback
from collections.abc import Mapping
from types import ModuleType

HEADER = struct.Struct("<2scII")
"""`MAGIC`, the frame's kind, and the length and the CRC-32 of what follows."""
MAGIC = b"\xf5\x4c"
DATA, PRINTED, ALIVE, EXITED = b"D", b"P", b"A", b"X"
MAX_FRAME_BYTES = 1 << 20

_PR_SET_PDEATHSIG = 1


class _Importer:
    """Imports Lockstep's modules from the text that came over the link."""

    def __init__(self, sources: Mapping[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name not in self._sources:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=not self._sources[name])  # type: ignore[arg-type]

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._sources[module.__name__], module.__name__, "exec"), vars(module))


def _become_runner(sources: Mapping[str, str], replies: int, printed: int, pause: int) -> None:
    requests = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(printed, 1)
    os.dup2(printed, 2)
    # GPU drivers would keep compiled shaders in the home folder.
    os.environ.update(MESA_SHADER_CACHE_DISABLE="true", CUDA_CACHE_DISABLE="1")
    os.environ["__GL_SHADER_DISK_CACHE"] = "0"
    sys.path[:] = filter(None, sys.path)
    sys.meta_path.insert(0, _Importer(sources))
    try:
        with contextlib.suppress(ImportError, OSError, AttributeError):
            importlib.import_module("ctypes").CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # By name, since this module must load on the device before any other of Lockstep's can.
        importlib.import_module("lockstep.backends.device_worker").serve(requests, replies, pause)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _send(kind: bytes, data: bytes = b"") -> None:
    rest = memoryview(HEADER.pack(MAGIC, kind, len(data), binascii.crc32(data)) + data)
    while rest:
        rest = rest[os.write(1, rest) :]


def _relay(runner: int, kinds: Mapping[int, bytes], pause: socket.socket, interval: float) -> bool:
    """Returns true when the runner has ended, and false when the link has closed."""
    closed = getattr(select, "POLLRDHUP", 0)
    watcher, last_sent = select.poll(), time.monotonic()
    watcher.register(0, closed)
    for descriptor in (*kinds, pause.fileno()):
        watcher.register(descriptor, select.POLLIN)
    while True:
        events = dict(watcher.poll(interval * 1000))
        if events.get(0, 0) & ~select.POLLIN:
            return False
        if 0 in events:
            watcher.register(0, closed)
            os.kill(runner, signal.SIGCONT)
            pause.send(b".")
        # What the runner printed comes first, so that it arrives before the reply that follows it.
        if ready := [descriptor for descriptor in kinds if descriptor in events]:
            for descriptor in ready:
                if data := os.read(descriptor, MAX_FRAME_BYTES):
                    _send(kinds[descriptor], data)
                    last_sent = time.monotonic()
                elif kinds[descriptor] == DATA:
                    return True
                else:
                    watcher.unregister(descriptor)
        elif pause.fileno() in events and pause.recv(1):
            os.kill(runner, signal.SIGSTOP)
            watcher.register(0, closed | select.POLLIN)
        if time.monotonic() - last_sent >= interval:
            _send(ALIVE)
            last_sent = time.monotonic()


def main(sources: Mapping[str, str], interval: float) -> None:
    """`interval` is the longest silence, in seconds."""
    (printed, their_printed), (replies, their_replies) = os.pipe(), os.pipe()
    pause, their_pause = socket.socketpair()
    if not (runner := os.fork()):
        _become_runner(sources, their_replies, their_printed, their_pause.fileno())
    for descriptor in (their_printed, their_replies, their_pause.detach()):
        os.close(descriptor)
    has_ended = False
    with contextlib.suppress(OSError):
        has_ended = _relay(runner, {printed: PRINTED, replies: DATA}, pause, interval)
    os.kill(runner, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(runner, 0)[1])
    if has_ended:
        os.set_blocking(printed, False)
        with contextlib.suppress(BlockingIOError):
            _send(PRINTED, os.read(printed, MAX_FRAME_BYTES))
        _send(EXITED, struct.pack("<h", code))
    os._exit(0)
