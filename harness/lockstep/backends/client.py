"""The test process's side of the protocol. Whatever befalls a worker comes back as a `Failure`."""

import itertools
import json
import sys
import time
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from lockstep.arrays import Array
from lockstep.backends.interface import Form, Info, Program
from lockstep.backends.process import WorkerProcess
from lockstep.backends.registry import BackendSpec
from lockstep.backends.wire import PROTOCOL_VERSION, Message
from lockstep.errors import first_line
from lockstep.outcome import Failure, Stage

MIN_START_SECONDS = 180
"""Starting may mean importing TensorFlow, which a short --backend_timeout is not meant for."""

MAX_LOADED_PROGRAMS = 64
MAX_LOADED_BYTES = 2 << 30
"""A worker drops its least recently run programs beyond these. The cache brings them back."""

_keys = itertools.count()


class _Failed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass
class _Loaded:
    key: int
    size: int
    held: dict[int, Array] = field(default_factory=dict)
    """The inputs that the worker still has, which need not be sent again."""
    compile_seconds: float = 0.0
    cached: bool = False


@dataclass(frozen=True)
class Ready:
    form: Form
    info: Info


class Client:
    """One backend's worker, started when needed and replaced when it dies."""

    def __init__(self, spec: BackendSpec) -> None:
        self.spec = spec
        self.compiled = self.cached = 0
        self.busy = False
        self._process: WorkerProcess | None = None
        self._status: Ready | Failure | None = None
        self._greeted = False
        self._loaded: OrderedDict[int, _Loaded] = OrderedDict()
        self._forget: list[int] = []
        self._dropped: list[int] = []

    @property
    def version(self) -> str:
        """With the device. Empty until the worker has said."""
        ready = self._status
        return f"{ready.info.version}; {ready.info.device}" if isinstance(ready, Ready) else ""

    def start(self) -> None:
        """Starts the worker and does not wait for it."""
        if isinstance(self._status, Failure) or (self._process and self._process.alive):
            return
        self.stop()
        try:
            self._process = WorkerProcess(self.spec.python, self.spec.factory)
        except OSError as error:
            summary = f"Cannot start {self.spec.python or sys.executable}: {error.strerror}."
            self._status = Failure(Stage.UNAVAILABLE, f"{summary} Check {self.spec.origin} python.")
            return
        request = {
            "do": "start",
            "protocol": PROTOCOL_VERSION,
            "factory": self.spec.factory,
            "origin": self.spec.origin,
            "scratch": str(self._process.scratch),
            "path": [] if self.spec.python else [str(entry) for entry in sys.path],
            **json.loads(self.spec.setup),
        }
        try:
            self._process.channel.send(request)
        except OSError:
            return  # It died at once. Waiting for its answer reports how.

    def stop(self) -> None:
        if self._process:
            self._process.close()
        self._process, self._greeted = None, False
        self._loaded.clear()

    def interrupt(self) -> None:
        """Kills the worker from another thread, which ends a wait for it."""
        if process := self._process:
            process.kill()

    def status(self, timeout: float) -> Ready | Failure:
        """Whether the backend can run here. Waits for the worker to start."""
        if self._greeted or not self._process:
            self.start()
        if self._process and not self._greeted:
            try:
                reply, _ = self._exchange(None, (), max(timeout, MIN_START_SECONDS), "starting")
                self._status, self._greeted = Ready(reply["form"], Info(**reply["info"])), True
            except _Failed as failed:
                self.stop()
                summary, log = failed.failure.summary, failed.failure.log
                if failed.failure.stage is not Stage.UNAVAILABLE and log.strip():
                    summary += f" {first_line(log.strip().splitlines()[-1])}"
                if self.spec.python and failed.failure.stage is not Stage.UNAVAILABLE:
                    summary += f" {self.spec.python} must be Python 3.11 or later, with NumPy."
                self._status = Failure(Stage.UNAVAILABLE, summary, log)
        assert self._status
        return self._status

    def run(
        self,
        program: Program,
        inputs: Sequence[Array],
        hold: Sequence[int],
        timeout: float,
        explain: bool,
    ) -> tuple[list[Array], tuple[str, ...]] | Failure:
        """Compiles the program if this worker has not, and runs it.

        `hold` lists the inputs that are likely to be the same objects next time.
        """
        answer = self._call({"do": "run"}, program, inputs, hold, timeout, explain)
        return answer if isinstance(answer, Failure) else (answer[1], tuple(answer[0]["notes"]))

    def time(
        self,
        program: Program,
        inputs: Sequence[Array],
        calls: int,
        moving: Sequence[int] | None,
        timeout: float,
    ) -> tuple[float, float, bool] | Failure:
        """The mean seconds of some calls, those of the compile, and whether that was cached.

        With `moving`, each call includes the transfer of those inputs and of the outputs.
        """
        request = {"do": "time", "calls": calls, "moving": moving}
        answer = self._call(request, program, inputs, range(len(inputs)), timeout, False)
        if isinstance(answer, Failure):
            return answer
        loaded = self._loaded[id(program)]
        return answer[0]["seconds"], loaded.compile_seconds, loaded.cached

    def _call(
        self,
        request: Message,
        program: Program,
        inputs: Sequence[Array],
        hold: Sequence[int],
        timeout: float,
        explain: bool,
    ) -> tuple[Message, list[Array]] | Failure:
        if isinstance(status := self.status(timeout), Failure):
            return status
        try:
            held_bytes = sum(inputs[index].nbytes for index in hold)
            loaded = self._load(program, held_bytes, timeout, explain)
            sent = [i for i, value in enumerate(inputs) if loaded.held.get(i) is not value]
            request = {**request, "key": loaded.key, "sent": sent, "hold": list(hold)}
            loaded.held = {index: inputs[index] for index in hold}
            return self._exchange(request, [inputs[i] for i in sent], timeout, "running")
        except _Failed as failed:
            if failed.failure.stage is Stage.RUN:
                self.stop()  # A device that has failed once cannot be trusted with the next test.
            return failed.failure

    def describe(self, program: Program, timeout: float) -> Message:
        """The backend's account of how it builds a program. Empty if it can give none."""
        if isinstance(self.status(timeout), Failure):
            return {}
        try:
            request = {"do": "describe", **_fields(program, False)}
            return dict(self._exchange(request, (), timeout, "describing")[0]["facts"])
        except _Failed:
            return {}

    def _load(self, program: Program, held_bytes: int, timeout: float, explain: bool) -> _Loaded:
        while self._dropped:
            if gone := self._loaded.pop(self._dropped.pop(), None):
                self._forget.append(gone.key)
        if id(program) in self._loaded:
            self._loaded.move_to_end(id(program))
            return self._loaded[id(program)]
        loaded = _Loaded(next(_keys), held_bytes + sum(w.nbytes for w in program.weights.values()))
        while self._loaded and (
            len(self._loaded) >= MAX_LOADED_PROGRAMS
            or loaded.size + sum(other.size for other in self._loaded.values()) > MAX_LOADED_BYTES
        ):
            self._forget.append(self._loaded.popitem(last=False)[1].key)
        request = {"do": "compile", "key": loaded.key, **_fields(program, explain)}
        started = time.monotonic()
        reply, _ = self._exchange(request, list(program.weights.values()), timeout, "compiling")
        loaded.compile_seconds, loaded.cached = time.monotonic() - started, reply["cached"]
        self.cached += reply["cached"]
        self.compiled += not reply["cached"]
        self._loaded[id(program)] = loaded
        # This runs before the id can be reused, and is acted on before any id is looked up.
        weakref.finalize(program, self._dropped.append, id(program))
        return loaded

    def _exchange(
        self, request: Message | None, arrays: Sequence[Array], timeout: float, doing: str
    ) -> tuple[Message, list[Array]]:
        process = self._process
        assert process
        process.channel.deadline = time.monotonic() + timeout
        self.busy = True
        try:
            if request:
                forget, self._forget = self._forget, []
                process.channel.send({**request, "forget": forget}, arrays)
            reply, results = process.channel.receive()
        except TimeoutError:
            process.abort()
            summary = (
                f"No answer within {timeout:g} s while {doing}, so the worker was stopped. "
                "If it is only slow, raise --backend_timeout."
            )
            raise self._lost(Stage.TIMEOUT, summary, process) from None
        except (EOFError, OSError):
            summary = f"The worker {process.how_it_ended()} while {doing}."
            raise self._lost(Stage.CRASH, summary, process) from None
        except BaseException:
            self.stop()  # The answer may still come, and must not be taken for the next one's.
            raise
        finally:
            self.busy = False
        printed = process.take_log()
        if failure := reply.get("failure"):
            raise _Failed(
                Failure(
                    Stage(failure["stage"]),
                    failure["summary"],
                    printed + failure["log"],
                    failure["op"],
                    failure["evidence"] and Path(failure["evidence"]),
                    tuple(failure["reproduce"]),
                )
            )
        return reply, results

    def _lost(self, stage: Stage, summary: str, process: WorkerProcess) -> _Failed:
        log = process.take_log()
        self.stop()
        return _Failed(Failure(stage, summary, log))


def _fields(program: Program, explain: bool) -> Message:
    return {
        "name": program.name,
        "inputs": [asdict(spec) for spec in program.inputs],
        "outputs": [asdict(spec) for spec in program.outputs],
        "template": program.template,
        "weights": list(program.weights),
        "saved_model": program.saved_model and str(program.saved_model),
        "arguments": program.arguments,
        "results": program.results,
        "explain": explain,
    }


_clients: dict[BackendSpec, Client] = {}


def client_for(spec: BackendSpec) -> Client:
    """The process-wide client of a backend, so that tests share its worker."""
    if spec not in _clients:
        _clients[spec] = Client(spec)
    return _clients[spec]


def busy_backends() -> list[str]:
    """Those that this process is waiting for."""
    return [spec.name for spec, client in _clients.items() if client.busy]
