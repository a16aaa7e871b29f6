"""Finds the failures that were raised on another thread or in an asyncio task, and never caught.

Python prints such an error, or keeps it in a future that nobody reads, and carries on. A wrong
result would then end in a pass.
"""

import concurrent.futures
import contextlib
import gc
import sys
import threading
import time
import traceback
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

from lockstep.errors import chained

IDLE_WAIT_SECONDS = 5.0
"""How long a test's end waits for a thread that it started, while that thread makes no call."""

# When an error's traceback ends in one of these, no code of the user's caught it.
_THREAD_RUNNERS = ("threading", "concurrent.futures.", "multiprocessing.", "asyncio.")
_MAKES_CALLS = ("lockstep.api", "lockstep.engine", "lockstep.testing.proxies")
_RUN_CALLBACKS = ("Future._invoke_callbacks", "Future.add_done_callback")


@dataclass(eq=False)
class _Watched:
    error: BaseException
    owner: object
    in_event_loop: bool
    future: Any = None
    """That of the pool's task which was running."""
    was_read: bool = False
    was_logged: bool = False
    """Whether asyncio has reported that nothing caught it."""

    @property
    def uncaught(self) -> bool:
        if self.in_event_loop and (self.was_logged or _is_in_unread_asyncio_future(self.error)):
            return True
        future, final = self.future, self.error
        if future is not None:
            if not future.done() or self.was_read:
                return False
            final = future._exception
        last = final.__traceback__ if self.error in chained(final) else None
        if not last or (self.in_event_loop and _module_of(last.tb_frame).startswith("asyncio.")):
            return False
        return _runs_threads(last.tb_frame)


def _is_in_unread_asyncio_future(error: BaseException) -> bool:
    """An error moves on from its task to any `gather` or other task that waits for that one."""
    kind = sys.modules["asyncio"].Future
    futures = [item for item in gc.get_objects() if issubclass(type(item), kind)]
    # asyncio clears `_log_traceback` when somebody awaits a future or asks for its exception.
    return any(f._log_traceback and error in chained(f._exception) for f in futures)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _runs_threads(frame: FrameType) -> bool:
    return _module_of(frame).startswith(_THREAD_RUNNERS)


class ThreadErrors:
    def __init__(self) -> None:
        self._watched: list[_Watched] = []
        self._lock = threading.Lock()

    def watch(self, error: BaseException, owner: object = None) -> None:
        """Call this just before raising the error. `owner` is the test that it belongs to."""
        stack = _stack(sys._getframe())
        if threading.current_thread() is threading.main_thread() and not any(
            map(_runs_threads, stack)
        ):
            return
        asyncio = sys.modules.get("asyncio")
        loop = asyncio and asyncio._get_running_loop()
        watched = _Watched(error, owner, in_event_loop=bool(loop))
        if loop:
            _notice_logs(watched, loop)
        for frame in stack:
            if frame.f_code.co_qualname in _RUN_CALLBACKS:
                break  # A callback's error never reaches the future.
            if frame.f_code.co_qualname == "_WorkItem.run":
                _notice_reads(watched, frame.f_locals["self"].future)
        with self._lock:
            self._watched.append(watched)
            if not isinstance(threading.excepthook, _Hook):
                threading.excepthook = _Hook(self._watched)

    def watch_misuse(self, error: BaseException) -> None:
        """Bad usage that stops a call, or an assertion, leaves that call unjudged."""
        if any(_module_of(frame).startswith(_MAKES_CALLS) for frame in _stack(sys._getframe())):
            self.watch(error)

    def take_uncaught(self, owner: object = None) -> list[BaseException]:
        """Those of this owner, or of none, that nobody caught. The rest of them are forgotten."""
        with self._lock:
            own = [watched for watched in self._watched if watched.owner in (owner, None)]
            self._watched[:] = [w for w in self._watched if w.owner not in (owner, None)]
        return [watched.error for watched in own if watched.uncaught]


def _stack(top: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(top)]


def _notice_logs(watched: _Watched, loop: Any) -> None:
    original = loop.call_exception_handler

    waiting: Any = getattr(original, "watched", None)

    def call_exception_handler(context: dict[str, Any]) -> None:
        for each in waiting:
            each.was_logged |= each.error in chained(context.get("exception"))
        original(context)

    if waiting is None:
        vars(call_exception_handler)["watched"] = waiting = weakref.WeakSet()
        with contextlib.suppress(AttributeError):  # A loop that is written in C.
            loop.call_exception_handler = call_exception_handler
    waiting.add(watched)


def _notice_reads(watched: _Watched, future: concurrent.futures.Future[Any]) -> None:
    """A test that asks a future for its exception has caught it."""
    watched.future, original = future, future.exception

    def exception(timeout: float | None = None) -> BaseException | None:
        watched.was_read |= not _runs_threads(sys._getframe(1))
        return original(timeout)

    future.exception = exception  # type: ignore[method-assign]
    for top in sys._current_frames().values():  # A thread may be waiting in that method already.
        for frame in _stack(top):
            if frame.f_code.co_qualname == "Future.exception" and frame.f_locals["self"] is future:
                watched.was_read = True


class _Hook:
    """Notices a thread that catches a watched error, and ends with another raised from it."""

    def __init__(self, watched: list[_Watched]) -> None:
        self._watched, self._next = watched, threading.excepthook

    def __call__(self, arguments: threading.ExceptHookArgs) -> None:
        for watched in self._watched[:]:
            if arguments.exc_value and watched.error in chained(arguments.exc_value):
                watched.error = arguments.exc_value
        self._next(arguments)


def working_threads(older: set[threading.Thread]) -> list[bool]:
    """For each other thread that may yet make a call for a test: whether it is in one now.

    `older` are the threads from before the test. Of those, only a pool's workers count.
    """
    frames, found = sys._current_frames(), []
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        top = frames.get(thread.ident or 0)
        if top and thread.name != "lockstep":
            modules = {*map(_module_of, _stack(top))}
            in_call = any(name.startswith(_MAKES_CALLS) for name in modules)
            if top.f_code.co_name == "_worker" and _runs_threads(top):
                working = not top.f_locals["work_queue"].empty()
            elif thread in older:
                in_call &= "unittest.case" not in modules  # It runs a test of its own.
                working = "concurrent.futures.thread" in modules and "unittest.case" not in modules
            else:
                working = not thread.daemon
            found += [in_call] * (working or in_call)
    return found


def wait_for_threads(older: set[threading.Thread]) -> None:
    """Waits for a thread's call to end, and a few seconds for a thread that is not in one."""
    deadline = time.monotonic() + IDLE_WAIT_SECONDS
    while threading.active_count() > 1 and time.monotonic() < deadline:
        time.sleep(0.002)  # A pool's worker may be just about to start on its task.
        if not (working := working_threads(older)):
            return
        deadline = time.monotonic() + IDLE_WAIT_SECONDS if any(working) else deadline
