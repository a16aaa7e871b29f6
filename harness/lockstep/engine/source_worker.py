"""Runs and lowers graphs in a worker process, so that a crash or a hang of TensorFlow is a failure
of one call.

A task is a module-level function whose first argument is a `Graph`. The task, its arguments and its
result cross a private socket as a pickle, with arrays beside it as raw bytes. The worker keeps each
graph and each variable's value until this process drops it, so they are sent once.
"""

import contextlib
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
import tensorflow as tf

from lockstep.arrays import Array
from lockstep.backends import process
from lockstep.backends.client import Connection, WorkerFailed
from lockstep.backends.wire import Message
from lockstep.backends.worker import seconds_each
from lockstep.errors import first_line
from lockstep.model import interpreter, lowering, runtime, simulation  # noqa: F401 - for forks
from lockstep.sources.tensorflow.graph import Graph
from lockstep.sources.tensorflow.runtime import ExportError
from lockstep.outcome import Failure, Outcome, Signature, Stage, State

Result = TypeVar("Result")

_CALL_BACK_INTO_PYTHON = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})


def start_server() -> None:
    """Call this before TensorFlow runs anything here, when starting the server costs least."""
    process.tensorflow_server(may_copy=not runtime.has_started())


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


class TensorFlowWorker(Connection):
    subject = "TensorFlow"

    def __init__(self) -> None:
        super().__init__(None, "tensorflow")
        self._kept: dict[int, int] = {}
        """For the id of each object that the worker has, its key there."""
        self._local: weakref.WeakSet[Graph] = weakref.WeakSet()
        self._seeding: object = None

    def _first_request(self) -> Message:
        self._kept.clear()
        return {"do": "task", "configuration": vars(runtime.Configuration.current())}

    def perform(
        self,
        task: Callable[..., Result],
        graph: Graph,
        *args: Any,
        timeout: float,
        doing: str = "running",
        stage: Stage = Stage.RUN,
        keep: Iterable[Array | None] = (),
    ) -> Result | Failure:
        """Returns `task(graph, *args)`, or why there is no result.

        `stage` is the one that an exception fails. `keep` are arrays that will be sent again.
        """
        if graph.resources or graph.op_types & _CALL_BACK_INTO_PYTHON or graph in self._local:
            work = functools.partial(_attempt, stage, task, graph, *args)
            return _perform_here(work, graph, timeout)
        with self.lock:
            try:
                self._greet(timeout)
                keys, arrays = self._pack((stage, task, graph, *args), graph, keep)
                reseeded, self._seeding = self._seeding is not (now := runtime.last_seeding()), now
                request = {
                    "do": "task",
                    "stage": stage,
                    "keys": keys,
                    "configuration": vars(runtime.Configuration.current()),
                    "reseeded": reseeded,
                    "folder": _current_folder(),
                }
                reply, arrays = self._exchange(request, arrays, timeout, doing)
            except WorkerFailed as failed:
                self.stop()
                return failed.failure
        if reply["unknown_ops"]:
            self._local.add(graph)
            return self.perform(task, graph, *args, timeout=timeout, stage=stage)
        _show_prints(graph, reply["printed"])
        return _unpack(arrays, {})  # type: ignore[no-any-return]

    def _pack(
        self, work: object, graph: Graph, keep: Iterable[Array | None]
    ) -> tuple[list[int], list[Array]]:
        """The keys of the objects that the worker gets to keep now, and the arrays to send."""
        lasting = {id(item): item for item in (graph, *keep) if item is not None}
        new = [item for number, item in lasting.items() if number not in self._kept]
        plain = [dataclasses.replace(x, find_sites=dict) if x is graph else x for x in new]
        arrays = _pack(plain, {})
        for item in new:
            self._kept[id(item)] = key = next(self._keys)
            weakref.finalize(item, self._drop, id(item), key).atexit = False
        keys = [self._kept[id(item)] for item in new]
        return [len(arrays), *keys], arrays + _pack(work, self._kept)

    def _drop(self, number: int, key: int) -> None:
        self._kept.pop(number, None)
        self._forget.append(key)


worker = TensorFlowWorker()
os.register_at_fork(after_in_child=worker.__init__)  # type: ignore[misc]


def _current_folder() -> str:
    """A graph may read a file by a relative path."""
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
    except tf.errors.OpError as error:
        kind = type(error).__name__
        summary, op = f"{kind}: {runtime.error_text(error)}", runtime.failing_op(error)
        return Failure(stage, summary, op=op, signature=Signature(stage, kind=kind), error=error)
    except Exception as error:
        summary = f"{type(error).__name__}: {first_line(error)}"
        signature = Signature.of_error(stage, summary)
        return Failure(stage, summary, traceback.format_exc(), signature=signature)


_here = threading.Lock()
_abandoned: dict[Future[Any], set[int]] = {}
"""The tasks that ran out of time here, each with the ids of its graph's tables."""


def _perform_here(work: Callable[[], Result], graph: Graph, timeout: float) -> Result | Failure:
    """For a graph that needs a table, a Python function or a custom op of this process.

    A thread cannot be stopped, so a task that runs out of time goes on. Its result is never read,
    and no later task shares its runner, or uses its tables before it has ended.
    """
    seconds, tables = min(timeout, threading.TIMEOUT_MAX), set(map(id, graph.resources.values()))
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
                _runners.pop(graph, None)
                _abandoned.update({future: tables} if tables else {})


def _show_prints(graph: Graph, printed: str) -> None:
    """Passes on what `tf.print` wrote in the worker."""
    if printed and "PrintV2" in graph.op_types:
        nodes = (node for function in graph.functions.values() for node in function.node_def)
        node = next(node for node in nodes if node.op == "PrintV2")
        to_stdout = "output_stream" in node.attr and node.attr["output_stream"].s == b"stdout"
        print(printed, end="", file=sys.stdout if to_stdout else sys.stderr, flush=True)


# What follows runs in the worker.

_kept_here: dict[int, Any] = {}
_runners: weakref.WeakKeyDictionary[Graph, dict[object, Any]] = weakref.WeakKeyDictionary()


def answer(request: Message, arrays: list[Array]) -> tuple[Message, Sequence[Array]]:
    runtime.Configuration(**request["configuration"]).apply()
    if "keys" not in request:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        runtime.cpu()
        return {"started": True}, ()
    with contextlib.suppress(OSError):
        os.chdir(request["folder"])
    count, *keys = request["keys"]
    _kept_here.update(zip(keys, _unpack(arrays[:count], {}), strict=True))
    for key in request["forget"]:
        _kept_here.pop(key, None)
    stage, task, graph, *args = _unpack(arrays[count:], _kept_here)
    if not runtime.knows_ops(graph):
        return {"unknown_ops": True}, ()
    if request["reseeded"]:
        _runners.clear()  # A seeded random op starts its sequence again in a new runner.
    return {"unknown_ops": False}, _pack(_attempt(stage, task, graph, *args), {})


def _runner(graph: Graph, make: Callable[[Graph], Result]) -> Result:
    known = _runners.setdefault(graph, {})
    runner: Result = known.get(make) or known.setdefault(make, make(graph))
    return runner


def run_graph(graph: Graph, args: Sequence[Array], state: State) -> Outcome:
    runner = _runner(graph, interpreter.runner_for)
    return Outcome(*runner.run(args, state), ops_on_xla=tuple(getattr(runner, "on_xla", ())))


def time_graph(
    graph: Graph, args: Sequence[Array], state: State, calls: int, with_transfers: bool
) -> float:
    """The mean seconds of one call, as TensorFlow itself runs it."""
    runner = _runner(graph, runtime.Runner)
    whole = functools.partial(runner.run, args, state)
    return seconds_each(whole if with_transfers else runner.prepare(args, state), calls)
