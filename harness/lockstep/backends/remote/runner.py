"""The part of a backend that runs programs: in the worker itself, or at the end of a launcher.

A backend hands its runner a function of one of Lockstep's modules, with its arguments. So the same
code loads and runs a program in both places.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import re
import shlex
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array, Spec, dtype_name, is_native, to_bytes
from lockstep.backends import litert
from lockstep.backends.interface import Executable, Info, StageError
from lockstep.backends.remote import machine, replies
from lockstep.backends.remote.link import Link
from lockstep.backends.remote.machine import Machine
from lockstep.backends.remote.replies import Pattern, checked
from lockstep.backends.wire import Channel, InvalidMessage, Message
from lockstep.errors import LockstepError
from lockstep.outcome import Stage

OPTIONS: Mapping[str, Any] = {
    "launcher": [],
    "launcher_python": "python3",
    "launcher_timeout": 60.0,
    "runtime_version": "",
    "emulated": False,
}

STORED_FROM_BYTES = 256
"""A smaller array is sent each time, as its name would be about as long."""
MAX_SPARE_BYTES = 1 << 30
"""The runner keeps arrays that no program here uses up to this size, or an eighth of its memory."""


def is_stored(array: Array) -> bool:
    """Whether the runner keeps it for later requests. Both ends of the link must decide alike."""
    return array.nbytes >= STORED_FROM_BYTES and array.dtype.kind not in "OSU"


class Runner:
    """Runs programs in this process."""

    machine: Machine | None = None
    """`None` for this one."""
    spins = False
    """Whether the runtime has threads that wait in a busy loop."""

    def ask(self, function: Callable[..., Any], *args: Any, reply: Pattern) -> Any:
        """What a function returns where the programs run. It must be JSON like `reply`."""
        return function(*args)

    def load(self, function: Callable[..., Executable], *args: Any) -> Executable:
        return function(*args)

    def check_version(self, package: str, found: str, wanted: str) -> None:
        """Refuses a runtime that is not of the release that the programs are built for."""

    def placed(self, info: Info) -> Info:
        """The same, with what is known of the machine."""
        architecture = self.machine.architecture if self.machine else os.uname().machine
        return dataclasses.replace(info, may_flush_float16=architecture == "aarch64")


def runner_for(options: Mapping[str, Any]) -> Runner:
    if options.get("launcher"):
        return RemoteRunner({**OPTIONS, **options})
    if given := [key for key, default in OPTIONS.items() if options.get(key, default) != default]:
        raise LockstepError(f"The option {given[0]} is for a `launcher`. Give the variant one.")
    return Runner()


class _Store:
    """Knows which arrays the runner has, by their contents, so that none is sent twice."""

    def __init__(self) -> None:
        self.spare_bytes = 0
        self.held: OrderedDict[bytes, tuple[str, int]] = OrderedDict()
        """For a digest, the array's key there and its size. The last used comes last."""
        self.surplus: list[str] = []
        self._digests: dict[int, bytes] = {}
        """Of the read-only arrays that are alive here."""

    def digest(self, array: Array) -> bytes:
        if not (found := self._digests.get(id(array))):
            digest = hashlib.sha256(f"{dtype_name(array.dtype)}{array.shape}".encode())
            digest.update(to_bytes(array).data)
            found = digest.digest()
            if not array.flags.writeable:
                self._digests[id(array)] = found
                weakref.finalize(array, self._digests.pop, id(array))
        return found

    def add(self, array: Array, key: str) -> None:
        if self.held.setdefault(self.digest(array), (key, array.nbytes))[0] != key:
            self.surplus.append(key)

    def to_drop(self) -> list[str]:
        alive, dropped, self.surplus = set(self._digests.copy().values()), self.surplus, []
        spare = [digest for digest in self.held if digest not in alive]
        size = sum(self.held[digest][1] for digest in spare)
        for digest in spare:
            if size <= self.spare_bytes:
                break
            key, length = self.held.pop(digest)
            dropped.append(key)
            size -= length
        return dropped


class RemoteRunner(Runner):
    machine: Machine

    def __init__(self, options: Mapping[str, Any], title: str = "", fix: str = "") -> None:
        """`title` is the link's name in messages, and `fix` is the cure for a wrong version."""
        if not options["launcher_timeout"] > 0:
            raise LockstepError("The option launcher_timeout is a number of seconds above zero.")
        self._options, self._fix, self._store = options, fix, _Store()
        self._numbers, self._forget = itertools.count(), list[int]()
        launcher, python = options["launcher"], options["launcher_python"]
        if len(shown := shlex.join(launcher)) > 50:
            shown = f"{os.path.basename(launcher[0])} ... {launcher[-1][-30:]}"
        title = title or f"The link `{shown}`"
        self._link = Link(launcher, python, options["launcher_timeout"], title)
        self._channel = Channel(self._link, replies.LIMITS)
        self._is_starting = True
        self.machine = Machine.from_json(self.ask(machine.describe, reply=replies.MACHINE))
        self._store.spare_bytes = min(self.machine.memory_bytes // 8, MAX_SPARE_BYTES)

    def ask(self, function: Callable[..., Any], *args: Any, reply: Pattern) -> Any:
        stage = Stage.UNAVAILABLE if self._is_starting else Stage.COMPILE
        request = {"do": "ask", "stage": str(stage)}
        doing = "starting" if self._is_starting else "reading a file"
        return self.exchange(request, [function, *args], {"answer": reply}, doing)[0]["answer"]

    def load(self, function: Callable[..., Executable], *args: Any) -> Executable:
        request = {"do": "load", "key": (key := next(self._numbers))}
        facts, _ = self.exchange(request, [function, *args], replies.FACTS, "loading a program")
        executable = RemoteExecutable(self, key, facts)
        weakref.finalize(executable, self._forget.append, key)
        return executable

    def check_version(self, package: str, found: str, wanted: str) -> None:
        wanted = self._options["runtime_version"] or wanted
        releases = [re.match(r"\d+\.\d+", version) for version in (found, wanted)]
        if len({release[0] for release in releases if release}) > 1:
            release = re.sub(r"rc.*", "", wanted)
            fix = self._fix or f"Run there: pip install {package}=={release}"
            raise self._link.error(
                f"has {package} {found}, and needs {release}. To test that one anyway, use a "
                f'variant with runtime_version = "{found}". Or else change it. {fix}'
            )

    def placed(self, info: Info) -> Info:
        self._is_starting, machine, info = False, self.machine, super().placed(info)
        emulator = machine.emulator or "an emulator" * self._options["emulated"]
        kind = f"{machine.architecture} {machine.cpu}".strip()[:200]
        is_here = machine.emulator and machine.host == os.uname().nodename
        place = kind if is_here else f"{machine.host[:100]} ({kind})"
        device = f"{info.device} on {place}" + f", under {emulator}" * bool(emulator)
        return dataclasses.replace(info, device=device, is_remote=True, is_emulated=bool(emulator))

    def exchange(
        self, request: Message, values: Sequence[Any], reply: Pattern, doing: str
    ) -> tuple[Message, list[Array]]:
        arrays, store = list[Array](), list[tuple[str, int]]()
        number = next(self._numbers)
        message = {
            "stage": str(Stage.RUN),
            **request,
            "number": number,
            "operands": [self._encode(value, arrays, store) for value in values],
            "store": store,
            "drop": self._store.to_drop(),
            "forget": [self._forget.pop() for _ in range(len(self._forget))],
            "spins": self.spins,
        }
        size = sum(array.nbytes for array in arrays)
        self._link.begin(f"sending {size / 1e6:,.0f} MB" if size > 1e6 else doing)
        self._channel.send(message, arrays)
        self._link.doing = doing
        try:
            answer, results = self._channel.receive()
            if "failure" in answer:
                raise self._failure(checked(answer["failure"], replies.FAILURE))
            answer = checked(answer, reply)
        except InvalidMessage as error:
            raise self._link.error(f"carried a reply that is not valid: {error}.") from None
        for index, result in enumerate(results if request["do"] == "run" else ()):
            if is_stored(result):
                self._store.add(result, f"{number}.{index}")
        return answer, results

    def _failure(self, fields: Message) -> StageError:
        if self._is_starting:
            return self._link.error(f"opened, but there: {fields['summary']}")
        return StageError(Stage(fields["stage"]), fields["summary"], fields["log"], op=fields["op"])

    def _encode(self, value: Any, arrays: list[Array], store: list[tuple[str, int]]) -> Any:
        """As JSON. New arrays are added to `arrays`, and those to keep are listed in `store`."""
        if isinstance(value, np.ndarray | Spec):
            dtype = value.dtype if isinstance(value, Spec) else dtype_name(value.dtype)
            if not (is_native(dtype) or dtype == "string" or self.machine.has_ml_dtypes):
                raise self._link.error(f"cannot carry {dtype}. Run there: pip install ml_dtypes")
        if isinstance(value, np.ndarray):
            if not is_stored(value):
                arrays.append(value)
                return ["array", len(arrays) - 1]
            if (digest := self._store.digest(value)) not in self._store.held:
                self._store.held[digest] = (key := str(next(self._numbers))), value.nbytes
                store.append((key, len(arrays)))
                arrays.append(value)
            self._store.held.move_to_end(digest)
            return ["array", self._store.held[digest][0]]
        parts: Sequence[Any]
        if callable(value):
            return ["name", value.__module__, value.__name__]
        if isinstance(value, bytes):
            kind, parts = "bytes", _pieces(value)
        elif dataclasses.is_dataclass(value):
            fields = (getattr(value, field.name) for field in dataclasses.fields(value))
            kind, parts = "dataclass", [type(value), *fields]
        elif isinstance(value, Mapping):
            kind, parts = "dict", list(value.items())
        elif isinstance(value, list | tuple):
            kind, parts = "list" if isinstance(value, list) else "tuple", value
        else:
            return value
        return [kind, *(self._encode(part, arrays, store) for part in parts)]


def _pieces(file: bytes) -> list[Array]:
    """A `.tflite` file for other shapes has the same weights, so each is a piece of its own."""
    cuts: list[int] = []
    with contextlib.suppress(Exception):  # A file that cannot be read is the runtime's to refuse.
        cuts = litert.weight_edges(file, STORED_FROM_BYTES) if file[4:8] == b"TFL3" else []
    return np.split(np.frombuffer(file, np.uint8), cuts)


class RemoteExecutable(Executable):
    def __init__(self, runner: RemoteRunner, key: int, facts: Message) -> None:
        self._runner, self._key = runner, key
        self._last: list[Callable[[], Array | None]] = []
        self._reported: Message = {}
        self._adopt(facts)

    def _adopt(self, facts: Message) -> None:
        """What a backend has set here stays, unless the runner has something to say."""
        for name, value in facts.items():
            if value or self._reported.get(name):
                setattr(self, name, value if isinstance(value, str) else tuple(value))
        self._reported = facts

    def _request(
        self, request: Message, inputs: Sequence[Array], reply: Pattern
    ) -> tuple[Message, list[Array]]:
        last, self._last = self._last, [weakref.ref(value) for value in inputs]
        sent = [i for i, value in enumerate(inputs) if not last or last[i]() is not value]
        request = {**request, "key": self._key, "sent": sent, "hold": list(range(len(inputs)))}
        return self._runner.exchange(request, [inputs[i] for i in sent], reply, "running")

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        facts, outputs = self._request({"do": "run"}, [*map(np.asarray, inputs)], replies.FACTS)
        self._adopt(facts)
        return outputs

    def restart(self) -> None:
        self._runner.exchange({"do": "restart", "key": self._key}, (), {}, "running")

    def forward(self, request: Message, inputs: Sequence[Array]) -> tuple[Message, list[Array]]:
        """Has the runner time the program."""
        return self._request(request, inputs, replies.SECONDS)
