"""Starts the launcher, and carries bytes over its standard streams.

Every way in which the link can fail ends in one `LinkError`.
"""

import binascii
import contextlib
import json
import os
import re
import select
import shlex
import struct
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from lockstep.backends.interface import StageError
from lockstep.backends.process import LOG_BYTES, describe_exit, signal_name
from lockstep.backends.remote import supervisor
from lockstep.backends.remote.supervisor import HEADER
from lockstep.outcome import Stage

MAX_BANNER_BYTES = 1 << 20
"""What a login may print before Python starts."""

_NEEDS = "The device needs Python 3.11 or later, with NumPy. Name it with `python`."
_RECONNECTS = "The next call connects again."

# ssh joins its words for a shell, and docker does not. These words mean the same either way.
_PYTHON_FLAGS = "-B", "-q", "-i"
_PLAIN_WORD = re.compile(r"[\w./+@][\w./+@-]*", re.ASCII)

# The one line that the device's Python reads from its prompt. Any Python 3 can run it. The marker
# is in two parts, so that a terminal's echo of this text is not taken for the answer.
_FIRST_LINE = """
import json, os, sys
def read(size):
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or os._exit(1)
    return data
try:
    facts = sys.version_info[:2] + (os.isatty(0) or os.isatty(1),)
    os.write(1, ("lockstep" + "-TOKEN %d %d %d;" % facts).encode())
    sources, interval = json.loads(read(int(read(12))))
    exec(compile(sources["lockstep.backends.remote.supervisor"], "supervisor", "exec"), globals())
    main(sources, interval)
except Exception:
    sys.excepthook(*sys.exc_info())
finally:
    os._exit(1)
"""


class LinkError(StageError):
    """The link cannot be used again, so its worker is replaced."""

    ends_worker = True


def printable(text: str) -> str:
    """The device's text, without the characters that would control a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", text)


def _sources() -> dict[str, str]:
    """The modules that a runner may import. A package gets no text, as none is needed there."""
    root = Path(__file__).parents[2]
    files = [*root.glob("*.py"), *root.glob("backends/**/*.py")]
    names = (
        ".".join(("lockstep", *file.relative_to(root).with_suffix("").parts)) for file in files
    )
    return {
        name.removesuffix(".__init__"): "" if file.stem == "__init__" else file.read_text("utf-8")
        for name, file in zip(names, files, strict=True)
    }


class Link:
    """Has the methods of a socket that a `Channel` uses."""

    def __init__(self, launcher: Sequence[str], python: str, timeout: float, title: str) -> None:
        """`timeout` is the longest silence in seconds, and `title` is its name in messages."""
        self.title, self.doing = title, "starting"
        self._timeout, self._heard = timeout, time.monotonic()
        self._raw, self._data, self._said = bytearray(), bytearray(), bytearray()
        self._has_frames = False
        first = b""
        if not _PLAIN_WORD.fullmatch(python):
            # No quoting suits both kinds of launcher, so a shell there reads it from the stream.
            # The device's shell expands a `~/` or a `~user/` that is not quoted.
            home = "".join(re.findall(r"\A~[\w.-]*/", python, re.ASCII))
            path = python.removeprefix(home)
            first = f"echo lockstep-'shell;'; exec {home}{shlex.quote(path)} ".encode()
            first += f"{' '.join(_PYTHON_FLAGS)}\n".encode()
        self._spawn([*launcher, *(["sh"] if first else [python, *_PYTHON_FLAGS])])
        if first:
            self.sendall(first)
            self._skip_to(rb"lockstep-shell;")
        self._greet()

    def _spawn(self, command: Sequence[str]) -> None:
        pipe = subprocess.PIPE
        try:
            self._process = subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=pipe)
        except OSError as error:
            fix = "Give each word its own item." if " " in command[0] else "Check `launcher`."
            summary = f"Cannot start the launcher {command[0]!r}: {error.strerror}. {fix}"
            raise LinkError(Stage.UNAVAILABLE, summary) from None
        streams = self._process.stdin, self._process.stdout, self._process.stderr
        self._in, self._out, self._errors = (stream.fileno() for stream in streams if stream)
        self._open = {self._out, self._errors}
        for descriptor in (self._in, *self._open):
            os.set_blocking(descriptor, False)

    def _greet(self) -> None:
        token = os.urandom(8).hex()
        self.sendall(f"exec({_FIRST_LINE.replace('TOKEN', token)!r})\n".encode())
        pattern = rb"lockstep-%b (\d{1,3}) (\d{1,3}) (\d);" % token.encode()
        major, minor, is_terminal = map(int, self._skip_to(pattern))
        if is_terminal:
            raise self.error("gives a terminal, which changes the bytes. Take -t out of it.")
        if (major, minor) < (3, 11):
            raise self.error(f"starts Python {major}.{minor}. {_NEEDS}")
        self._has_frames = True
        payload = json.dumps([_sources(), min(self._timeout / 4, 5)]).encode()
        self.sendall(b"%12d%b" % (len(payload), payload))

    def _skip_to(self, pattern: bytes) -> Sequence[bytes]:
        """Drops a login's banner."""
        while not (found := re.search(pattern, self._raw)):
            if len(self._raw) > MAX_BANNER_BYTES:
                limit = f"{MAX_BANNER_BYTES >> 20} MiB"
                raise self.error(
                    f"printed over {limit} before Python started. Make the login quiet."
                )
            self._wait()
        groups = [bytes(group) for group in found.groups()]
        del self._raw[: found.end()]
        return groups

    def error(self, what: str, stage: Stage = Stage.UNAVAILABLE, signal: str = "") -> LinkError:
        """Ends the launcher, which ends the runner. `what` follows the link's name."""
        self._process.kill()
        self._process.wait()
        return LinkError(stage, f"{self.title} {what}", signal=signal)

    def _last_words(self) -> str:
        text = (self._said or self._raw * (not self._has_frames)).decode(errors="replace")
        lines = [line.strip(" >") for line in printable(text).splitlines() if line.strip(" >")]
        return f" It said: {lines[-1][:300].rstrip('.')}." if lines else ""

    def _closed(self) -> LinkError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        with contextlib.suppress(BlockingIOError):
            self._note(os.read(self._errors, LOG_BYTES))
        code = self._process.poll()
        how = "closed its output" if code is None else describe_exit(code)
        if self._has_frames:
            return self.error(
                f"was lost while {self.doing}: the launcher {how}.{self._last_words()} "
                f"Check the device and the connection. {_RECONNECTS}"
            )
        return self.error(
            f"did not open: the launcher {how}.{self._last_words()} It must run a command without "
            f"asking anything, and pass on its standard input. {_NEEDS}"
        )

    def _note(self, printed: bytes) -> None:
        self._said = (self._said + printed)[-LOG_BYTES:]
        if text := printable(printed.decode(errors="replace")).replace(">>> ", ""):
            print(text, end="", file=sys.stderr, flush=True)

    def _wait(self, to_write: bool = False) -> bool:
        """Reads what has arrived. Returns whether the launcher can take more."""
        if self._out not in self._open:
            raise self._closed()
        watcher = select.poll()
        for descriptor in self._open:
            watcher.register(descriptor, select.POLLIN)
        if to_write:
            watcher.register(self._in, select.POLLOUT)
        left = self._heard + self._timeout - time.monotonic()
        events = dict(watcher.poll(min(max(left, 0), 1e6) * 1000))
        if self._errors in events:
            self._note(printed := os.read(self._errors, LOG_BYTES))
            self._open -= set() if printed else {self._errors}
        if self._out in events:
            self._raw += (data := os.read(self._out, supervisor.MAX_FRAME_BYTES))
            self._open -= set() if data else {self._out}
            self._take_frames()
        if self._in in events or (self._out in events and self._has_frames):
            self._heard = time.monotonic()
        elif left <= 0:
            raise self.error(
                f"was silent for {self._timeout:g} s while {self.doing}.{self._last_words()} The "
                "device may have hung, rebooted or lost its network. If it is only slow, raise "
                f"`launcher_timeout`. {_RECONNECTS}"
            )
        return self._in in events

    def _take_frames(self) -> None:
        while self._has_frames and len(self._raw) >= HEADER.size:
            magic, kind, size, checksum = HEADER.unpack_from(self._raw)
            if magic != supervisor.MAGIC or size > supervisor.MAX_FRAME_BYTES:
                raise self._damaged(bytes(self._raw[:60]).partition(supervisor.MAGIC)[0])
            if len(self._raw) < HEADER.size + size:
                return
            data = bytes(self._raw[HEADER.size : HEADER.size + size])
            del self._raw[: HEADER.size + size]
            if binascii.crc32(data) != checksum:
                raise self._damaged(b"")
            if kind == supervisor.DATA:
                self._data += data
            elif kind == supervisor.PRINTED:
                self._note(data)
            elif kind == supervisor.EXITED and size == 2:
                raise self._runner_ended(*struct.unpack("<h", data))

    def _damaged(self, start: bytes) -> LinkError:
        shown = f" ({start.decode(errors='replace')!r})" * bool(start)
        return self.error(
            f"carried bytes that the runner did not send{shown}. Nothing else may print to the "
            f"launcher's output once Python has started. {_RECONNECTS}"
        )

    def _runner_ended(self, code: int) -> LinkError:
        how = describe_exit(code if code > -64 else 255)
        if self.doing == "starting":
            return self.error(f"opened, but the runner {how}.{self._last_words()} {_NEEDS}")
        error = self.error("", Stage.CRASH, signal_name(code))
        error.args = (f"The runner on the device {how} while {self.doing}.",)
        return error

    def begin(self, doing: str) -> None:
        """Starts a request. Time in which nobody listened does not count as silence."""
        self.doing, self._heard, self._said = doing, time.monotonic(), bytearray()

    def sendall(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            if self._wait(to_write=True):
                try:
                    rest = rest[os.write(self._in, rest[: supervisor.MAX_FRAME_BYTES]) :]
                except BlockingIOError:
                    continue
                except OSError:
                    while True:  # The cause is in what is left to read.
                        self._wait()
            if self._data:
                raise self.error("carried a reply that nothing asked for.")

    def recv_into(self, buffer: memoryview) -> int:
        while not self._data:
            self._wait()
        count = min(len(buffer), len(self._data))
        buffer[:count] = self._data[:count]
        del self._data[:count]
        return count
