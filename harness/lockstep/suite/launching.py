"""Starts and ends the jobs of `lockstep test` and `lockstep fuzz`, each a fork of a server."""

import contextlib
import shutil
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep import forkserver
from lockstep.backends.process import scratch_folder

MAX_OUTPUT_BYTES = 1 << 20
MAX_IDLE_SERVERS = 2
"""Each holds a TensorFlow, about 600 MB."""

# IREE's workers come from a server without TensorFlow, whose LLVM may clash with a driver's. They
# load IREE for themselves, since it may be rebuilt during --watch.
_PRELOAD_FOR_WORKERS = "lockstep.backends.worker", "lockstep.backends.iree", "ml_dtypes"


@dataclass(frozen=True)
class Origin:
    """What a process is forked from. Processes with equal origins share their fork servers.

    Modules are given by name because only those other processes may import them.
    """

    target: str
    """`module:function`. It gets the process's own folder, its arguments, and its descriptors."""
    preload: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    lends_servers: bool = True
    """Whether the target also gets the sockets of two servers to fork its workers from."""


class Process:
    """A job's process, and a folder that holds its log and any files that it writes to us."""

    def __init__(
        self,
        server: forkserver.Server,
        origin: Origin,
        arguments: Sequence[Any],
        env: Mapping[str, str],
        descriptors: Sequence[int],
    ) -> None:
        self.folder = scratch_folder("job")
        self.log, self._lines_end = self.folder / "log", 0
        (temporary := self.folder / "tmp").mkdir()
        env = {**dict(origin.env), **env, "TEST_TMPDIR": str(temporary)}
        arguments = str(self.folder), *arguments
        with self.log.open("ab") as log:
            self.child = forkserver.Child(
                server.control, origin.target, arguments, env, log.fileno(), descriptors
            )

    def new_lines(self) -> list[str]:
        """The whole lines that it has printed since the last call."""
        with self.log.open("rb") as file:
            file.seek(self._lines_end)
            data = file.read()
        if self.child.returncode is None:
            data = data[: data.rfind(b"\n") + 1]
        self._lines_end += len(data)
        return data.decode(errors="replace").splitlines()

    def kill(self) -> int:
        """Returns its exit code, which is its own if it had ended already."""
        self.child.kill()
        return self.child.wait()

    def finish(self) -> tuple[str, int]:
        """Kills it, and removes its folder. Returns the end of its output, and its exit code."""
        code = self.kill()
        with self.log.open("rb") as file:
            cut = file.seek(max(0, self.log.stat().st_size - MAX_OUTPUT_BYTES))
            output = f"[{cut} bytes left out]\n" * bool(cut) + file.read().decode(errors="replace")
        shutil.rmtree(self.folder, ignore_errors=True)
        return output, code


class Launcher:
    """Keeps the fork servers of each origin. Any number of threads may share it."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or Path.cwd()
        self._servers: dict[Origin, Sequence[forkserver.Server]] = {}
        self._children: list[tuple[Origin, forkserver.Child]] = []
        self._lock = threading.Lock()
        self._closed = False

    def start(
        self, origin: Origin, arguments: Sequence[Any], env: Mapping[str, str], *descriptors: int
    ) -> Process:
        """Returns once the process runs, so after any import of TensorFlow. `env` is for this
        process alone. Raises `ServerLost`, with the server's output, if it cannot start."""
        process = None
        with self._lock:
            servers = self._servers_for(origin)
            lent = [server.control.fileno() for server in servers if origin.lends_servers]
            with contextlib.suppress(forkserver.ServerLost):
                process = Process(servers[0], origin, arguments, env, [*descriptors, *lent])
                self._children.append((origin, process.child))
        if not (process and process.child.pid):
            raise forkserver.ServerLost(f"The jobs' fork server has ended.\n{servers[0].log}")
        return process

    def _servers_for(self, origin: Origin) -> Sequence[forkserver.Server]:
        if self._closed:
            raise forkserver.ServerLost("The run has ended.")
        servers = self._servers.pop(origin, ())
        self._children = [pair for pair in self._children if pair[1].returncode is None]
        busy = {used for used, _ in self._children}
        for idle in [other for other in self._servers if other not in busy][:-MAX_IDLE_SERVERS]:
            _close(self._servers.pop(idle))
        if not (servers and all(server.alive for server in servers)):
            _close(servers)
            preloads = [origin.preload, *[_PRELOAD_FOR_WORKERS] * origin.lends_servers]
            servers = [forkserver.Server(own, dict(origin.env), self.folder) for own in preloads]
        self._servers[origin] = servers
        return servers

    def close(self) -> None:
        """Ends every process that is still running."""
        with self._lock:
            self._closed = True
            while self._servers:
                _close(self._servers.popitem()[1])


def _close(servers: Sequence[forkserver.Server]) -> None:
    for server in servers:
        server.close()
