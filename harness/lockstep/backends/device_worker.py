"""The runner's side of the link: it loads programs, and answers as a worker does."""

import faulthandler
import importlib
import os
import resource
from collections.abc import Callable
from typing import Any

import numpy as np

from lockstep.arrays import Array, frozen
from lockstep.backends.remote.runner import is_stored
from lockstep.backends.wire import Channel, Message
from lockstep.backends.worker import Host, Reply
from lockstep.outcome import Stage


class _Pipes:
    def __init__(self, requests: int, replies: int) -> None:
        self._requests, self._replies = requests, os.fdopen(replies, "wb")

    def recv_into(self, buffer: memoryview) -> int:
        return os.readv(self._requests, [buffer])

    def sendall(self, data: bytes | memoryview) -> None:
        self._replies.write(data)
        self._replies.flush()


def serve(requests: int, replies: int, pause: int) -> None:
    """A byte written to `pause` has the supervisor stop this process until the next request."""
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    channel, host = Channel(_Pipes(requests, replies)), _RunnerHost()
    try:
        while True:
            request, arrays = channel.receive()
            channel.send(*host.answer(request, arrays))
            if request["spins"]:
                os.write(pause, b".")
                os.read(pause, 1)
    except (EOFError, ConnectionError):
        os._exit(0)


class _RunnerHost(Host):
    def __init__(self) -> None:
        super().__init__()
        self._stored: dict[str, Array] = {}

    def handlers(self, request: Message) -> dict[str, tuple[Callable[..., Reply], Stage]]:
        return {
            **super().handlers(request),
            "ask": (self._ask, Stage(request["stage"])),
            "load": (self._load, Stage.COMPILE),
            "restart": (self._restart, Stage.RUN),
        }

    def answer(self, request: Message, arrays: list[Array]) -> Reply:
        self._stored.update((key, arrays[index]) for key, index in request["store"])
        values = [self._decode(value, arrays) for value in request["operands"]]
        for key in request["drop"]:
            del self._stored[key]
        reply, results = super().answer(request, values)
        for index, result in enumerate(results if request["do"] == "run" else ()):
            if is_stored(result):
                self._stored[f"{request['number']}.{index}"] = frozen(np.array(result))
        return reply, results

    def _decode(self, value: Any, arrays: list[Array]) -> Any:
        """The inverse of `RemoteRunner._encode`."""
        if not isinstance(value, list):
            return value
        kind, *parts = value
        if kind == "array":
            # A view is another object, so that no device copy of an earlier input is used for it.
            return self._stored[parts[0]].view() if isinstance(parts[0], str) else arrays[parts[0]]
        if kind == "name":
            return getattr(importlib.import_module(parts[0]), parts[1])
        items = [self._decode(part, arrays) for part in parts]
        if kind == "dataclass":
            return items[0](*items[1:])
        return {"tuple": tuple, "list": list, "dict": dict, "bytes": b"".join}[kind](items)  # type: ignore[operator]

    def _ask(self, request: Message, values: list[Any]) -> Reply:
        return {"answer": values[0](*values[1:])}, ()

    def _load(self, request: Message, values: list[Any]) -> Reply:
        executable = values[0](*values[1:])
        self._programs[request["key"]] = executable, {}
        return self.facts_of(executable), ()

    def _restart(self, request: Message, values: list[Any]) -> Reply:
        self._programs[request["key"]][0].restart()
        return {}, ()
