"""Runs and exports programs in a worker process, so that a crash or a hang of their framework is a
failure of one call. Each source has one such worker, and a second for a large call.

A task is a module-level function whose first argument is a `Program`. The task, its arguments and
its result cross a private socket as a pickle, with arrays beside it as raw bytes. The worker keeps
each program and each variable's value until this process drops it, so they are sent once.
"""

import contextlib
import contextvars
import dataclasses
import functools
import io
import os
import pickle
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import numpy as np

from lockstep.arrays import Array
from lockstep.backends import process, worker
from lockstep.backends.client import Connection, WorkerFailed
from lockstep.backends.wire import Message
from lockstep.errors import first_line
from lockstep.ir.interpreter import Interpreter, runner_for
from lockstep.ir.models import Format
from lockstep.ir.ops import ProgramError
from lockstep.ir.program import ExportError, Program, Runner, Values
from lockstep.outcome import Failure, Outcome, Signature, Stage, State
from lockstep.sources import opening

Result = TypeVar("Result")


def start_servers(formats: Iterable[Format] | None = None) -> None:
    """For these sources, or else for those whose framework has been imported.

    Call this before a framework runs anything here, when starting its server costs least.
    Otherwise the server starts with the first worker that needs it.
    """
    for own in opening.imported_formats() if formats is None else formats:
        if own.preload and not (own.is_imported and own.has_started()):
            own.import_framework()
            may_copy = not any(other.has_started() for other in opening.imported_formats())
            process.fork_server([*own.preload, __name__], may_copy)


def in_background(function: Callable[[], Result]) -> Future[Result]:
    """Runs it on a new thread. Python's own pools refuse work once the main thread has ended."""
    future: Future[Result] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="lockstep", daemon=True).start()
    return future


class SourceWorker(Connection):
    module = __name__

    def __init__(self, source: Format) -> None:
        # A framework that imports quickly gets no server of its own, and may share another's.
        super().__init__(
            None, [*source.preload, __name__] if source.preload else process.running_server()
        )
        self._source, self.subject, self.name = source, source.title, source.title
        self._kept: dict[int, int] = {}
        """For the id of each object that the worker has, its key there."""
        self._local: weakref.WeakSet[Program] = weakref.WeakSet()

    def _first_request(self) -> Message:
        self._kept.clear()
        source = self._source
        return {"do": "start", "format": source.name, "configuration": source.configuration()}

    def perform(
        self,
        task: Callable[..., Result],
        program: Program,
        *args: Any,
        timeout: float,
        doing: str = "running",
        stage: Stage = Stage.RUN,
        keep: Iterable[Array | None] = (),
    ) -> Result | Failure:
        """Returns `task(program, *args)`, or why there is no result.

        `stage` is the one that an exception fails. `keep` are arrays that will be sent again.
        """
        if program.needs_users_process or program in self._local:
            work = functools.partial(_attempt, stage, task, program, *args)
            return _perform_here(work, program, timeout)
        with self.lock:
            try:
                self._greet(timeout)
                keys, arrays = self._pack((stage, task, program, *args), program, keep)
                request = {
                    "do": "task",
                    "stage": stage,
                    "keys": keys,
                    "configuration": self._source.configuration(),
                    "folder": _current_folder(),
                }
                reply, arrays = self._exchange(request, arrays, timeout, doing)
            except WorkerFailed as failed:
                self.stop()
                return failed.failure
        if reply["unknown_ops"]:
            self._local.add(program)
            return self.perform(task, program, *args, timeout=timeout, stage=stage)
        if reply["printed"] and program.prints_to:
            print(reply["printed"], end="", file=getattr(sys, program.prints_to), flush=True)
        return _unpack(arrays, {})  # type: ignore[no-any-return]

    def _pack(
        self, work: object, program: Program, keep: Iterable[Array | None]
    ) -> tuple[list[int], list[Array]]:
        """The keys of the objects that the worker gets to keep now, and the arrays to send."""
        lasting = {id(item): item for item in (program, *keep) if item is not None}
        new = [item for number, item in lasting.items() if number not in self._kept]
        plain = [dataclasses.replace(x, find_sites=dict) if x is program else x for x in new]
        arrays = _pack(plain, {})
        for item in new:
            self._kept[id(item)] = key = next(self._keys)
            weakref.finalize(item, self._drop, id(item), key).atexit = False
        keys = [self._kept[id(item)] for item in new]
        return [len(arrays), *keys], arrays + _pack(work, self._kept)

    def _drop(self, number: int, key: int) -> None:
        self._kept.pop(number, None)
        self._forget.append(key)


_workers: dict[tuple[str, bool], SourceWorker] = {}
os.register_at_fork(after_in_child=_workers.clear)
_is_second = contextvars.ContextVar("is_second", default=False)


def worker_for(source: str) -> SourceWorker:
    key = source, _is_second.get()
    return _workers.get(key) or _workers.setdefault(key, SourceWorker(opening.formats()[source]))


def on_second_worker(function: Callable[[], Result]) -> Future[Result]:
    """Runs it on a new thread, whose tasks do not wait for those of this one."""
    (context := contextvars.copy_context()).run(_is_second.set, True)
    return in_background(functools.partial(context.run, function))


def interrupt_second_worker(source: str) -> None:
    if own := _workers.get((source, True)):
        own.interrupt()


def _current_folder() -> str:
    """A program may read a file by a relative path."""
    with contextlib.suppress(OSError):
        return os.getcwd()
    return ""


def _pack(value: object, kept: dict[int, int]) -> list[Array]:
    """A pickle, and then the arrays that it refers to. Kept objects are only referred to."""
    arrays: list[Array] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: object) -> tuple[str, int] | None:
            if id(item) in kept:
                return "kept", kept[id(item)]
            if type(item) is np.ndarray:
                arrays.append(item)
                return "array", len(arrays)
            return None

    Pickler(data := io.BytesIO()).dump(value)
    return [np.frombuffer(data.getvalue(), np.uint8), *arrays]


def _unpack(arrays: Sequence[Array], kept: dict[int, Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: tuple[str, int]) -> Any:
            return (kept if reference[0] == "kept" else arrays)[reference[1]]

    return Unpickler(io.BytesIO(arrays[0].data)).load()


def _attempt(stage: Stage, task: Callable[..., Result], *args: Any) -> Result | Failure:
    try:
        return task(*args)
    except ExportError as error:
        return error.failure
    except ProgramError as error:
        own = error.error or error
        signature = Signature(stage, kind=type(own).__name__)
        return Failure(stage, str(error), op=error.op, signature=signature, error=own)
    except Exception as error:
        summary = f"{type(error).__name__}: {first_line(error)}"
        signature = Signature.of_error(stage, summary)
        return Failure(stage, summary, traceback.format_exc(), signature=signature)


_here = threading.Lock()
_abandoned: dict[Future[Any], set[int]] = {}
"""The tasks that ran out of time here, each with the ids of its program's tables."""


def _perform_here(work: Callable[[], Result], program: Program, timeout: float) -> Result | Failure:
    """For a program that needs a table, a Python function or a custom op of this process.

    A thread cannot be stopped, so a task that runs out of time goes on. Its result is never read,
    and no later task shares its runner, or uses its tables before it has ended.
    """
    seconds, tables = min(timeout, threading.TIMEOUT_MAX), set(map(id, program.resources.values()))
    with _here:
        ended, running = wait([task for task, own in _abandoned.items() if own & tables], seconds)
        for task in ended:
            del _abandoned[task]
        if running:
            summary = "An earlier call ran out of time, and is still using this function's tables."
            return Failure(Stage.TIMEOUT, f"{summary} If it is only slow, raise --backend_timeout.")
        future = in_background(work)
        try:
            return future.result(seconds)
        except TimeoutError:
            summary = f"No answer within {timeout:g} s."
            return Failure(Stage.TIMEOUT, f"{summary} If it is only slow, raise --backend_timeout.")
        finally:
            if not future.done():  # Also after Ctrl-C.
                _runners.pop(program, None)
                _abandoned.update({future: tables} if tables else {})


# What follows runs in the worker.

_runners: weakref.WeakKeyDictionary[Program, dict[bool, Runner]] = weakref.WeakKeyDictionary()


class _Host(worker.Host):
    def __init__(self) -> None:
        super().__init__()
        self._kept: dict[int, Any] = {}

    def handlers(self, request: Message) -> dict[str, tuple[Callable[..., worker.Reply], Stage]]:
        stage = Stage(request.get("stage", Stage.UNAVAILABLE))
        return {"start": (self._start, stage), "task": (self._task, stage)}

    def _start(self, request: Message, arrays: list[Array]) -> worker.Reply:
        opening.formats.cache_clear()  # A source may be on the path that has just arrived.
        self._source, self._configuration = (
            opening.formats()[request["format"]],
            request["configuration"],
        )
        self._source.configure(self._configuration)
        return {"started": True}, ()

    def _task(self, request: Message, arrays: list[Array]) -> worker.Reply:
        if request["configuration"] != self._configuration:
            self._configuration = request["configuration"]
            self._source.configure(self._configuration)
            _runners.clear()  # A seeded random op starts its sequence again in a new runner.
        with contextlib.suppress(OSError):
            os.chdir(request["folder"])
        count, *keys = request["keys"]
        self._kept.update(zip(keys, _unpack(arrays[:count], {}), strict=True))
        for key in request["forget"]:
            self._kept.pop(key, None)
        stage, task, program, *args = _unpack(arrays[count:], self._kept)
        if not program.can_run_here:
            return {"unknown_ops": True}, ()
        return {"unknown_ops": False}, _pack(_attempt(stage, task, program, *args), {})


def serve(descriptor: int) -> None:
    worker.serve(descriptor, _Host)


def _runner(program: Program, is_timed: bool) -> Runner:
    known = _runners.setdefault(program, {})
    return known.get(is_timed) or known.setdefault(is_timed, runner_for(program, is_timed))


def run_program(program: Program, args: Sequence[Array], state: State) -> Outcome:
    return _runner(program, False).run(args, state)


def run_op_by_op(program: Program, values: Values) -> dict[str, Array]:
    return {path: own.array for path, own in Interpreter().run(program, values).items()}


def time_program(
    program: Program, args: Sequence[Array], state: State, calls: int, with_transfers: bool
) -> float:
    """The mean seconds of one call, as the framework itself runs it."""
    runner = _runner(program, True)
    whole = functools.partial(runner.run, args, state)
    return worker.seconds_each(whole if with_transfers else runner.prepare(args, state), calls)
