"""Finds the failures that were raised on another thread or in an asyncio task, and never caught.

Python prints such an error, or keeps it in a future that nobody reads, and carries on. A wrong
result would then end in a pass.

An error's traceback starts at the frame that last caught it. So when a test ends, that frame says
whether it was the user's code that caught the error, or the code that runs threads and tasks.
"""

import dis
import gc
import inspect
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from types import FrameType

from lockstep.errors import UndecidedError, chained, first_line

IDLE_WAIT_SECONDS = 5.0
"""How long a test's end waits for a thread that it started, while that thread makes no call."""

_THREAD_RUNNERS = ("threading", "concurrent.futures.", "multiprocessing.", "asyncio.")
_MAKES_CALLS = tuple(
    f"lockstep.{name}" for name in ("api", "session", "comparison", "engine", "testing.proxies")
)


@dataclass(eq=False)
class _Watched:
    error: BaseException
    owner: object
    frames: list[FrameType]
    """From where it was raised, out to the function that the thread or task was given to run."""
    ended_thread: bool = False

    @property
    def uncaught(self) -> bool:
        if self.ended_thread or not (last := self.error.__traceback__):
            return self.ended_thread  # `assertRaises` removes the traceback.
        if _runs_threads(frame := last.tb_frame):
            return True
        if frame in self.frames:  # It may have been caught only to raise another error from it.
            return _ended_by_raising(frame) and _ended_by_raising(self.frames[-1])
        # asyncio's tasks are written in C, so they add no frame when they catch an error.
        return bool(frame.f_code.co_flags & inspect.CO_COROUTINE) and _ended_by_raising(frame)


def _ended_by_raising(frame: FrameType) -> bool:
    """Tells `except: pass` from `except: raise Other from error` in a task that nobody reads.

    A frame's last instruction is Python's only record of how it ended. An error has no link to one
    that is raised from it, `threading.excepthook` never hears of a pool's or asyncio's errors, and
    `sys.settrace` would displace a debugger or coverage.
    """
    if dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(("RETURN_", "YIELD_")):
        return False
    return not any(frame in _stack(top) for top in current_frames().values())


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _runs_threads(frame: FrameType) -> bool:
    return _module_of(frame).startswith(_THREAD_RUNNERS)


def _stack(top: FrameType) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(top)]


_pausing_collector = threading.RLock()


def current_frames() -> dict[int, FrameType]:
    """`sys._current_frames()`, with no garbage collection inside it.

    That function holds the lock on Python's list of threads while it allocates frames. In Python
    3.11.7 an allocation may start a collection, and a finalizer may then let another thread run. If
    that thread starts a thread, it waits for the lock and keeps the GIL, so the process hangs.
    """
    with _pausing_collector:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return sys._current_frames()
        finally:
            if was_enabled:
                gc.enable()


class ThreadErrors:
    def __init__(self) -> None:
        self._watched: list[_Watched] = []
        self._others: list[str] = []
        self._lock = threading.Lock()

    def listen(self) -> None:
        """Notices each error that ends a thread. pytest or Python still reports it as usual."""
        with self._lock:
            if not isinstance(threading.excepthook, _Hook):
                threading.excepthook = _Hook(self._watched, self._others)

    def watch(self, error: BaseException, owner: object = None) -> None:
        """Call this just before raising the error. `owner` is the test that it belongs to."""
        stack = _stack(sys._getframe())
        depth = next((n for n, frame in enumerate(stack) if _runs_threads(frame)), None)
        if depth or threading.current_thread() is not threading.main_thread():
            self.listen()
            with self._lock:
                self._watched.append(_Watched(error, owner, stack[:depth]))

    def watch_misuse(self, error: BaseException) -> None:
        """Bad usage that stops a call, or an assertion, leaves that call unjudged."""
        if any(_module_of(frame).startswith(_MAKES_CALLS) for frame in _stack(sys._getframe())):
            self.watch(error)

    def take_uncaught(self, owner: object = None) -> list[BaseException]:
        """Those of this owner, or of none, that nobody caught, with the undecided ones last. The
        rest of them are forgotten."""
        with self._lock:
            own = [watched for watched in self._watched if watched.owner in (owner, None)]
            self._watched[:] = [w for w in self._watched if w.owner not in (owner, None)]
        # Where one was raised while handling another, what became of the later one decides.
        handled = {id(link) for watched in own for link in [*chained(watched.error)][1:]}
        errors = [w.error for w in own if id(w.error) not in handled and w.uncaught]
        return sorted(errors, key=lambda error: isinstance(error, UndecidedError))

    def take_others(self) -> list[str]:
        """A line for each thread that an error other than Lockstep's has ended."""
        return [self._others.pop(0) for _ in range(len(self._others))]


class _Hook:
    def __init__(self, watched: list[_Watched], others: list[str]) -> None:
        self._watched, self._others, self._next = watched, others, threading.excepthook

    def __call__(self, arguments: threading.ExceptHookArgs) -> None:
        error, trace = arguments.exc_value, arguments.exc_traceback
        own = [watched for watched in self._watched[:] if watched.error in chained(error)]
        for watched in own:
            watched.ended_thread = True
        if trace and not own and not isinstance(error, SystemExit):
            what = first_line(traceback.format_exception_only(error)[0])
            line = traceback.extract_tb(trace)[-1]
            self._others.append(f"a thread ended at {line.filename}:{line.lineno} with {what}")
        self._next(arguments)


def working_threads(older: set[threading.Thread]) -> list[bool]:
    """For each other thread that may yet make a call for a test: whether it is in one now.

    `older` are the threads from before the test. Of those, only a pool's workers count.
    """
    frames, found = current_frames(), []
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
