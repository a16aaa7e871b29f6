"""The test process's side of the protocol. A worker that dies or hangs becomes a `Failure`."""

import abc
import itertools
import os
import sys
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from lockstep import console
from lockstep.arrays import Array
from lockstep.backends import memory
from lockstep.backends.interface import Info, Program
from lockstep.backends.process import OWN_SERVER, WorkerProcess, describe_exit, signal_name
from lockstep.backends.registry import (
    BackendSpec,
    built_in_among,
    family_of,
    uses_tensorflow,
)
from lockstep.backends.wire import PROTOCOL_VERSION, Message
from lockstep.errors import first_line, unknown
from lockstep.judge import quirks
from lockstep.outcome import Failure, Signature, Stage
from lockstep.sources import opening

MIN_START_SECONDS = 180
"""Starting may mean importing TensorFlow, which a short --backend_timeout is not meant for."""

MAX_LOADED_PROGRAMS = 64
MAX_LOADED_BYTES = 2 << 30
"""A worker drops its least recently run programs beyond these. The cache brings them back."""

MAX_WORKERS = 16
"""Beyond this many, the idle worker that was used longest ago is stopped."""


_WATCH_SECONDS = 0.1
"""How often the memory is looked at while a worker is busy."""


class WorkerFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Connection(abc.ABC):
    """One worker, started when it is needed and replaced when it dies.

    A worker answers one request at a time, so a thread holds `lock` until it has its answer.
    """

    subject = "The worker"
    """What messages call the process."""
    name = "the worker"
    """What lines of progress call it."""
    module = "lockstep.backends.worker"
    """The module whose `serve` the process runs."""
    memory_limit: ClassVar[float | None] = None
    """For this process and all its workers together. The latest run sets it."""

    def __init__(self, python: str | None, imports: Sequence[str]) -> None:
        self.lock = threading.RLock()
        self.busy = False
        self._python, self._imports = python, imports
        self._process: WorkerProcess | None = None
        self._greeting: Message | None = None
        self._forget: list[int] = []
        """The keys of what the worker may drop. They go out with the next request."""
        self._keys = itertools.count()
        _connections.add(self)

    @abc.abstractmethod
    def _first_request(self) -> Message: ...

    def start(self) -> None:
        """Starts the worker, and does not wait for it."""
        if not self.lock.acquire(blocking=False):
            return  # Another thread is using it.
        try:
            if self._greeting and self._process and not self._process.alive:
                self.stop()
            if not self._process:
                self._process = process = WorkerProcess(self._python, self._imports, self.module)
                path = [] if self._python else [str(entry) for entry in sys.path]
                common = {"protocol": PROTOCOL_VERSION, "scratch": str(process.scratch)}
                process.channel.send({**common, "path": path, **self._first_request()})
        except OSError as error:
            self._start_error = error.strerror  # `_greet` reports it.
        finally:
            self.lock.release()

    def stop(self) -> None:
        with self.lock:
            if self._process:
                self._process.close()
            self._process = self._greeting = None

    def interrupt(self) -> None:
        """Kills the worker from another thread, which ends a wait for it."""
        if self.busy and (process := self._process):
            process.kill()

    @property
    def pid(self) -> int:
        """0 if no worker is running."""
        return process.pid if (process := self._process) else 0

    @property
    def held_bytes(self) -> int:
        return memory.held_by(pid) if (pid := self.pid) else 0

    def stop_if_idle(self) -> None:
        if self.lock.acquire(blocking=False):
            try:
                if not self.busy:
                    self.stop()
            finally:
                self.lock.release()

    def _watch_memory(self, process: WorkerProcess, doing: str) -> None:
        """Until the answer starts. Past the limit, idle workers go, and then the largest one."""
        link = process.channel
        while not link.is_readable(_WATCH_SECONDS) and time.monotonic() < (link.deadline or 0):
            if not (short := _shortage()):
                continue
            if (held := self.held_bytes) < memory.SPARE_BYTES and not short.is_stated:
                continue  # Other programs have taken the memory.
            others = [own for own in list(_connections) if own is not self and own.pid]
            for other in others:
                other.stop_if_idle()
            if (short := _shortage()) and all(own.held_bytes <= held for own in others):
                limit = (
                    "--memory_limit" if short.is_stated else "the memory that this machine has free"
                )
                summary = (
                    f"It was stopped while {doing}, as the run went past {limit}, with "
                    f"{console.size(short.used)} in use. Use smaller inputs, or allow more memory."
                )
                is_crash = not short.is_stated and held > memory.installed() / 2
                stage = Stage.CRASH if is_crash else Stage.UNAVAILABLE
                raise WorkerFailed(Failure(stage, summary, lacks_memory=True))

    def _greet(self, timeout: float) -> Message:
        """The worker's answer to its first request. Waits for it to start."""
        self.start()
        if not self._process:
            summary = f"Cannot start {self._python or sys.executable}: {self._start_error}."
            raise WorkerFailed(Failure(Stage.UNAVAILABLE, summary))
        if not self._greeting:
            try:
                seconds = max(timeout, MIN_START_SECONDS)
                self._greeting = self._exchange(None, (), seconds, "starting")[0]
            except WorkerFailed:
                self.stop()
                raise
        return self._greeting

    def _exchange(
        self, request: Message | None, arrays: Sequence[Array], timeout: float, doing: str
    ) -> tuple[Message, list[Array]]:
        """Sends a request and waits for its answer, whose `printed` is what the worker printed."""
        process = self._process
        assert process
        process.channel.deadline = time.monotonic() + timeout
        self.busy, spins = True, bool(self._greeting and self._greeting.get("spins"))
        console.progress.waiting_for[self] = f"{self.name} is {doing}"
        try:
            if spins:
                process.set_paused(False)
            if request:
                forget = [self._forget.pop() for _ in range(len(self._forget))]
                process.channel.send({**request, "forget": forget}, arrays)
                self._watch_memory(process, doing)
            reply, results = process.channel.receive()
        except TimeoutError:
            process.abort()
            summary = (
                f"No answer within {timeout:g} s while {doing}, so the worker was stopped. "
                "If it is only slow, raise --backend_timeout."
            )
            failure = Failure(Stage.TIMEOUT, summary, process.take_log())
        except (EOFError, OSError):
            code, log = process.exit_code(), process.take_log()
            summary = f"{self.subject} {describe_exit(code)} while {doing}."
            signature = Signature.of_crash(signal_name(code), log)
            failure = Failure(Stage.CRASH, summary, log, signature=signature)
        except BaseException:
            self.stop()  # The answer may still come, and must not be taken for the next one's.
            raise
        else:
            if spins or reply.get("spins"):
                process.set_paused(True)
            printed = process.take_log()
            if "failure" in reply:
                if reply["failure"]["ends_worker"]:
                    self.stop()
                raise WorkerFailed(_failure_from(reply["failure"], printed))
            return {**reply, "printed": printed}, results
        finally:
            self.busy = False
            console.progress.waiting_for.pop(self, None)
        self.stop()
        raise WorkerFailed(failure)


_connections: weakref.WeakSet[Connection] = weakref.WeakSet()
os.register_at_fork(after_in_child=_connections.clear)


def room(limit: float | None) -> memory.Room:
    return memory.room(limit, filter(None, [own.pid for own in list(_connections)]))


def _shortage() -> memory.Room | None:
    if memory.is_running_out():
        return room(None)
    found = room(Connection.memory_limit) if Connection.memory_limit else None
    return found if found and found.free < 0 else None


def _failure_from(fields: Message, printed: str) -> Failure:
    stage, summary, log = Stage(fields["stage"]), fields["summary"], printed + fields["log"]
    signature = (
        Signature.of_crash(fields["signal"], log)
        if stage is Stage.CRASH
        else Signature.of_error(stage, summary)
    )
    evidence = fields["evidence"] and Path(fields["evidence"])
    return Failure(
        stage, summary, log, fields["op"], evidence, tuple(fields["reproduce"]), signature
    )


@dataclass
class _Loaded:
    """A program that the worker has compiled."""

    key: int
    size: int
    held: dict[int, Array] = field(default_factory=dict)
    """The inputs that the worker still has, which need not be sent again."""
    compile_seconds: float = 0.0
    cached: bool = False


@dataclass(frozen=True)
class Ready:
    forms: Sequence[str]
    info: Info
    variations: Sequence[Mapping[str, Any]] = ()
    built_in: str = ""
    """The built-in backend that it is, or that its class derives from."""


class Client(Connection):
    """The connection to one backend."""

    def __init__(self, spec: BackendSpec) -> None:
        source = opening.formats().get(spec.server)
        super().__init__(spec.python, source.preload if source else [spec.server or OWN_SERVER])
        self.spec, self.name = spec, spec.name
        self.compiled = self.cached = 0
        self.ready: Ready | None = None
        """What the worker said of itself when it last started."""
        self._start_failure: Failure | None = None
        self._loaded: OrderedDict[int, _Loaded] = OrderedDict()
        self._dropped: list[int] = []
        self._weights: dict[int, int] = {}
        """For the id of each weight that the worker has, its key there. Programs share them."""

    @property
    def version(self) -> str:
        """With the device. Empty until the worker has started."""
        return f"{self.ready.info.version}; {self.ready.info.device}" if self.ready else ""

    def _first_request(self) -> Message:
        return {"do": "start", **self.spec.to_request()}

    def start(self) -> None:
        if not self._start_failure:
            super().start()

    def stop(self) -> None:
        with self.lock:
            super().stop()
            self._loaded.clear()
            self._weights.clear()

    def status(self, timeout: float, peek: bool = False) -> Ready | Failure:
        """Whether the backend can run here. Waits for the worker to start.

        A backend that is unavailable stays so, unless it has a launcher: a device may come back.
        Any other failure at the start is reported once, and the next caller starts a new worker,
        unless this one only wanted to `peek`.
        """
        with self.lock:
            try:
                if not (failure := self._start_failure):
                    greeting = self._greet(timeout)
                    info, base = Info(**greeting["info"]), built_in_among(greeting["classes"])
                    if wrong := [name for name in info.quirks if name not in quirks.NAMES]:
                        text = unknown("quirk", wrong[0], quirks.NAMES)
                        raise WorkerFailed(Failure(Stage.UNAVAILABLE, f"In Info.quirks: {text}"))
                    self.ready = Ready(tuple(greeting["forms"]), info, greeting["variations"], base)
                    if uses_tensorflow(family_of(base)):
                        # A subclass then restarts as fast as its base.
                        self._imports = ["tensorflow"]
                    return self.ready
            except WorkerFailed as failed:
                failure = self._explain_start(failed.failure)
            is_final = failure.stage is Stage.UNAVAILABLE and "launcher" not in self.spec.options
            self._start_failure = failure if peek or is_final else None
            return failure

    def _explain_start(self, failure: Failure) -> Failure:
        signature, python = failure.signature, self.spec.python
        if failure.stage is Stage.CRASH and python and signature and not signature.signal:
            last = "".join(failure.log.strip().splitlines()[-1:])
            advice = f"{python} must be Python 3.11 or later, with NumPy."
            summary = f"{failure.summary} {first_line(last) if last else ''} {advice}"
            return Failure(Stage.UNAVAILABLE, summary, failure.log)
        if python and not signature:
            return replace(failure, summary=f"{failure.summary} Check {self.spec.origin} python.")
        return failure

    def request(
        self,
        request: Message,
        program: Program,
        inputs: Sequence[Array],
        hold: Sequence[int],
        timeout: float,
        explain: bool = False,
        more: Sequence[Array] = (),
    ) -> tuple[Message, list[Array]] | Failure:
        """Compiles the program if this worker has not, and then runs, times or inspects it.

        `hold` lists the inputs that are likely to be the same objects next time. The answer also
        says how long the compile took, and whether it came from the cache. `more` are the
        arrays of a question about the file.
        """
        with self.lock:
            if isinstance(status := self.status(timeout), Failure):
                return status
            try:
                held_bytes = sum(inputs[index].nbytes for index in hold)
                loaded = self._load(program, held_bytes, timeout, explain)
                sent = [i for i, value in enumerate(inputs) if loaded.held.get(i) is not value]
                request = {**request, "key": loaded.key, "sent": sent, "hold": list(hold)}
                loaded.held = {index: inputs[index] for index in hold}
                arrays = [*(inputs[index] for index in sent), *more]
                doing = "running op by op" if "question" in request else "running"
                reply, results = self._exchange(request, arrays, timeout, doing)
            except WorkerFailed as failed:
                if failed.failure.stage is Stage.RUN:
                    self.stop()  # A device that has failed once cannot be trusted again.
                return failed.failure
        compile_facts = {"compile_seconds": loaded.compile_seconds, "cached": loaded.cached}
        return {**reply, **compile_facts}, results

    def describe(self, program: Program, timeout: float, question: str = "describe") -> Message:
        """The backend's account of how it builds a program. Empty if it can give none."""
        with self.lock:
            if isinstance(self.status(timeout), Failure):
                return {}
            try:
                request = {"do": question, **_fields(program, False)}
                return dict(self._exchange(request, (), timeout, "describing")[0]["facts"])
            except WorkerFailed:
                return {}

    def export(self, program: Program, timeout: float) -> Array | Failure:
        """The bytes of the module that an IREE backend compiles. It is not loaded."""
        with self.lock:
            if isinstance(status := self.status(timeout), Failure):
                return status
            request = {"do": "export", **_fields(program, False), "weights": [*program.weights]}
            try:
                weights = list(program.weights.values())
                return self._exchange(request, weights, timeout, "compiling")[1][0]
            except WorkerFailed as failed:
                return failed.failure

    def _load(self, program: Program, held_bytes: int, timeout: float, explain: bool) -> _Loaded:
        while self._dropped:
            if gone := self._loaded.pop(self._dropped.pop(), None):
                self._forget.append(gone.key)
        if id(program) in self._loaded:
            self._loaded.move_to_end(id(program))
            return self._loaded[id(program)]
        size = held_bytes + sum(weight.nbytes for weight in program.weights.values())
        loaded = _Loaded(next(self._keys), size)
        while self._loaded and (
            len(self._loaded) >= MAX_LOADED_PROGRAMS
            or size + sum(other.size for other in self._loaded.values()) > MAX_LOADED_BYTES
        ):
            self._forget.append(self._loaded.popitem(last=False)[1].key)
        new = {id(w): w for w in program.weights.values() if id(w) not in self._weights}
        for number, weight in new.items():
            self._weights[number] = key = next(self._keys)
            weakref.finalize(weight, self._drop_weight, number, key).atexit = False
        request = {
            "do": "compile",
            "key": loaded.key,
            **_fields(program, explain),
            "weights": [(at, self._weights[id(w)]) for at, w in program.weights.items()],
            "sent": [self._weights[number] for number in new],
        }
        started = time.monotonic()
        reply, _ = self._exchange(request, list(new.values()), timeout, "compiling")
        loaded.compile_seconds, loaded.cached = time.monotonic() - started, reply["cached"]
        self.cached += reply["cached"]
        self.compiled += not reply["cached"]
        self._loaded[id(program)] = loaded
        # This runs before the id can be reused, and is acted on before any id is looked up.
        weakref.finalize(program, self._dropped.append, id(program))
        return loaded

    def _drop_weight(self, number: int, key: int) -> None:
        self._weights.pop(number, None)
        self._forget.append(key)


def _fields(program: Program, explain: bool) -> Message:
    return {
        "name": program.name,
        "inputs": [asdict(spec) for spec in program.inputs],
        "outputs": [asdict(spec) for spec in program.outputs],
        "template": program.template,
        "saved_model": program.saved_model and str(program.saved_model),
        "folder": program.folder and str(program.folder),
        "form": program.form,
        "arguments": program.arguments,
        "results": program.results,
        "explain": explain,
        "source": program.source and asdict(program.source),
        "keeps_state": program.keeps_state,
        "calibration": program.calibration and str(program.calibration),
        "compiler_options": program.compiler_options,
    }


_clients: dict[BackendSpec, Client] = {}
"""The most recently asked for comes last."""
_clients_lock = threading.Lock()
os.register_at_fork(after_in_child=_clients.clear)


def client_for(spec: BackendSpec) -> Client:
    """The process-wide client of a backend, so that all sessions share its worker."""
    with _clients_lock:
        client = _clients[spec] = _clients.pop(spec) if spec in _clients else Client(spec)
        surplus = [other for other in _clients.values() if other._process][:-MAX_WORKERS]
    for other in surplus:
        if not other.busy:
            other.stop()
    return client


def start_workers(specs: Mapping[str, BackendSpec]) -> None:
    """Starts them side by side, and does not wait."""
    for spec in specs.values():
        if not spec.is_source:
            client_for(spec).start()


def busy_backends() -> list[str]:
    """Those that this process is waiting for."""
    return [spec.name for spec, client in list(_clients.items()) if client.busy]
