"""The worker's side of the protocol: it hosts one backend and answers one request at a time."""

import contextlib
import faulthandler
import gc
import hashlib
import importlib
import importlib.util
import os
import resource
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from lockstep import store
from lockstep.arrays import Array, Spec
from lockstep.backends.cache import Cache
from lockstep.backends.interface import Backend, Context, Executable, Program, StageError
from lockstep.backends.remote.runner import RemoteExecutable
from lockstep.backends.wire import PROTOCOL_VERSION, Channel, Message
from lockstep.errors import LockstepError, first_line, unknown
from lockstep.model_source import Source
from lockstep.outcome import Stage

Reply = tuple[Message, Sequence[Array]]


def serve(descriptor: int, make_host: "Callable[[], Host] | None" = None) -> None:
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    with contextlib.suppress(OSError):  # If memory runs out, the system should end a worker first.
        Path("/proc/self/oom_score_adj").write_text("500")
    # A compiler that inherited the socket would keep it open, and so hide this process's death.
    os.set_inheritable(descriptor, False)
    channel, host = Channel(socket.socket(fileno=descriptor), is_local=True), (make_host or Host)()
    mapped: list[Array] = []
    try:
        while True:
            request = channel.receive()
            # Until now, the other side may have had to open the last reply's stored arrays.
            mapped.clear()
            reply, arrays = host.answer(*request)
            channel.send(reply, arrays)
            mapped += filter(store.place_of, arrays)
            del request, arrays
    except (EOFError, ConnectionError):
        os._exit(0)


class Host:
    backend: Backend

    def __init__(self) -> None:
        self._programs: dict[int, tuple[Executable, dict[int, Array]]] = {}
        self._weights: dict[int, Array] = {}
        self._calls: dict[int, int] = {}
        """For each program that keeps state, how often it has run since it was restarted."""
        self._prepared: tuple[int, Callable[[], object]] | None = None

    def handlers(self, request: Message) -> dict[str, tuple[Callable[..., Reply], Stage]]:
        """For each kind of request, what answers it, and the stage at which it can fail."""
        return {
            "start": (self._start, Stage.UNAVAILABLE),
            "compile": (self._compile, Stage.COMPILE),
            "describe": (self._describe, Stage.COMPILE),
            "switches": (self._switches, Stage.COMPILE),
            "export": (self._export, Stage.COMPILE),
            "run": (self._run, Stage.RUN),
            "file": (self._file, Stage.RUN),
            "time": (self._time, Stage.RUN),
        }

    def answer(self, request: Message, arrays: list[Array]) -> Reply:
        if "protocol" in request:
            sys.path += [entry for entry in request["path"] if entry not in sys.path]
        handler, stage = self.handlers(request)[request["do"]]
        for key in request.get("forget", ()):
            for table in (self._programs, self._weights, self._calls):
                table.pop(key, None)
        try:
            return handler(request, arrays)
        except StageError as error:
            failure = error
        except LockstepError as error:
            failure = StageError(stage, str(error))
        except Exception as error:
            summary = f"{type(error).__name__}: {first_line(error)}"
            failure = StageError(stage, summary, traceback.format_exc())
        described = {
            "stage": str(failure.stage),
            "summary": str(failure),
            "log": failure.log,
            "op": failure.op,
            "evidence": failure.evidence and str(failure.evidence),
            "reproduce": failure.reproduce,
            "signal": failure.signal,
            "ends_worker": failure.ends_worker,
        }
        return {"failure": described}, ()

    def _start(self, request: Message, arrays: list[Array]) -> Reply:
        if request["protocol"] != PROTOCOL_VERSION:
            raise LockstepError("Lockstep was upgraded during this run. Start the run again.")
        cls = _load_class(request["factory"])
        for key, value in request["options"].items():
            _check_option(cls, key, value, request["origin"])
        shared = {key: value for key, value in request["shared"].items() if key in cls.defaults}
        cache = Cache(Path(request["cache_dir"]), request["cache_megabytes"])
        context = Context(cache, Path(request["scratch"]))
        self.backend = cls({**shared, **request["options"]}, context)
        info = asdict(self.backend.probe())
        return {
            "forms": [cls.form] if isinstance(cls.form, str) else cls.form,
            "info": info,
            "spins": self.backend.spins_when_idle,
            "variations": [dict(options) for options in self.backend.variations()],
            "classes": [f"{base.__module__}:{base.__name__}" for base in cls.__mro__],
        }, ()

    def _compile(self, request: Message, arrays: list[Array]) -> Reply:
        self._weights.update(zip(request["sent"], arrays, strict=True))
        program = _program(request, {at: self._weights[key] for at, key in request["weights"]})
        cache = self.backend.context.cache
        hits = cache.hits
        self._programs[request["key"]] = self.backend.compile(program), {}
        return {"cached": cache.hits > hits}, ()

    def _describe(self, request: Message, arrays: list[Array]) -> Reply:
        return {"facts": dict(self.backend.describe(_program(request, {})))}, ()

    def _switches(self, request: Message, arrays: list[Array]) -> Reply:
        return {"facts": {"all": [*map(asdict, self.backend.switches(_program(request, {})))]}}, ()

    def _export(self, request: Message, arrays: list[Array]) -> Reply:
        from lockstep.backends.iree import IreeBackend

        if not isinstance(self.backend, IreeBackend):
            raise LockstepError("Only a backend that derives from IREE's can go into a pack.")
        program = _program(request, dict(zip(request["weights"], arrays, strict=True)))
        return {}, [np.frombuffer(self.backend.build(program).binary, np.uint8)]

    def _take_inputs(self, request: Message, arrays: list[Array]) -> tuple[Executable, list[Array]]:
        executable, held = self._programs[request["key"]]
        given = {**held, **dict(zip(request["sent"], arrays, strict=True))}
        held.update((index, given[index]) for index in request["hold"])
        return executable, [given[index] for index in range(len(given))]

    def _run(self, request: Message, arrays: list[Array]) -> Reply:
        self._prepared = None
        executable, inputs = self._take_inputs(request, arrays)
        if (earlier := request.get("earlier_calls")) is not None:
            had, self._calls[request["key"]] = self._calls.get(request["key"], 0), earlier + 1
            if had and not earlier:
                executable.restart()
            elif had != earlier:
                raise LockstepError("The file's variables were lost with its worker. Run it again.")
        outputs = [np.asarray(value) for value in executable.run(inputs)]
        return self.facts_of(executable), outputs

    @staticmethod
    def facts_of(executable: Executable) -> Message:
        names = "notes", "known_limits", "cautions", "scheme", "untested"
        return {name: getattr(executable, name) for name in names}

    def _file(self, request: Message, arrays: list[Array]) -> Reply:
        executable, inputs = self._take_inputs(request, arrays)
        if not (file := executable.current_file(inputs).converted):
            raise LockstepError("Only a .tflite or an .onnx file can be opened layer by layer.")
        if isinstance(data := file.contents, bytes):
            path = self.backend.context.scratch / f"{hashlib.sha256(data).hexdigest()}{file.suffix}"
            if not path.exists():
                path.write_bytes(data)
            file = replace(file, contents=str(path))
        return asdict(file), ()

    def _time(self, request: Message, arrays: list[Array]) -> Reply:
        """With `moving`, each call also transfers those inputs and its outputs."""
        executable, inputs = self._take_inputs(request, arrays)
        if isinstance(file := executable.current_file(inputs), RemoteExecutable):
            return file.forward(request, inputs)
        if (moving := request["moving"]) is not None:

            def call() -> object:
                # A view is another object, so no device copy of it is kept.
                return executable.run(
                    [v.view() if i in moving else v for i, v in enumerate(inputs)]
                )

            self._prepared = None
            return {"seconds": seconds_each(call, request["calls"])}, ()
        if arrays or not self._prepared or self._prepared[0] != request["key"]:
            self._prepared = request["key"], executable.prepare(inputs)
            self._prepared[1]()
        return {"seconds": seconds_each(self._prepared[1], request["calls"])}, ()


def _program(request: Message, weights: dict[int, Array]) -> Program:
    return Program(
        request["name"],
        tuple(map(Spec.from_json, request["inputs"])),
        tuple(map(Spec.from_json, request["outputs"])),
        request["template"],
        weights,
        request["saved_model"] and Path(request["saved_model"]),
        request["arguments"],
        request["results"],
        request["explain"],
        request["source"] and Source.from_json(request["source"]),
        request["keeps_state"],
        request["calibration"] and Path(request["calibration"]),
        request["compiler_options"],
        request["form"],
        request["folder"] and Path(request["folder"]),
    )


def _load_class(factory: str) -> type[Backend]:
    where, _, name = factory.rpartition(":")
    try:
        if where.endswith(".py"):
            spec = importlib.util.spec_from_file_location(Path(where).stem, where)
            assert spec and spec.loader
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(where)
        cls = getattr(module, name)
    except (ImportError, OSError, AttributeError, ValueError) as error:
        raise LockstepError(
            f"Cannot load the backend class {factory!r} with {sys.executable}: {error}. "
            "Write it as module:Class or file.py:Class, and install what it imports."
        ) from None
    if not (isinstance(cls, type) and issubclass(cls, Backend)):
        raise LockstepError(f"{factory} must be a subclass of lockstep.backends.Backend.")
    return cls


def _check_option(cls: type[Backend], key: str, value: Any, origin: str) -> None:
    if key == "launcher" and key not in cls.defaults:
        raise LockstepError(
            f"{origin}: this backend cannot run through a launcher. The IREE backends, tflite and "
            "onnxruntime can."
        )
    if key not in cls.defaults:
        raise LockstepError(f"{origin}: {unknown('option', key, cls.defaults)}")
    default = cls.defaults[key]
    fits = type(value) is type(default) or (type(value), type(default)) == (int, float)
    if default is not None and not fits:
        raise LockstepError(f"{origin}: {key} must be like {default!r}, not {value!r}.")


def seconds_each(call: Callable[[], object], count: int) -> float:
    """The one clock that every backend is timed with."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        started = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - started) / count
    finally:
        if collecting:
            gc.enable()
