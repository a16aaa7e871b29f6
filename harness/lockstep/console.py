"""What Lockstep shows in a terminal or a log: progress, tables, and less of TensorFlow's noise.

`rich` is imported only when something is drawn, so that workers and test jobs start without it.
"""

import contextlib
import io
import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

_UNLIMITED_WIDTH = 1 << 20

QUIET_SECONDS = 3.0
"""A job that takes less shows no progress."""

SILENT_SECONDS = 6.0
"""After this long with no line of progress, a log gets one that says what is going on."""


def table(rows: Sequence[Sequence[str]], indent: int = 0) -> list[str]:
    """The rows as lines with aligned columns. Nothing is wrapped, cut or read as markup."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 3, 0, 0))
    for row in rows:
        grid.add_row(*map(Text, row))
    text = io.StringIO()
    Console(file=text, width=_UNLIMITED_WIDTH, color_system=None, force_jupyter=False).print(grid)
    return [" " * indent + line.rstrip() for line in text.getvalue().splitlines()]


def size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f} GB"
    if count >= 1e6:
        return f"{count / 1e6:.1f} MB"
    return f"{count / 1e3:.{0 if count >= 1e4 else 1}f} kB"


def duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds > 100 else f"{max(seconds, 1):.0f} s"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


class _Progress:
    """One live line on a terminal, and plain lines in a log. Both go to standard error."""

    def __init__(self) -> None:
        self._live: Any = None
        self.stream: IO[str] | None = None
        """Takes the place of standard error while that is discarded."""
        self.waiting_for: dict[object, str] = {}
        """What each busy worker is doing."""
        self._latest = "", 0.0
        self._reminder: tuple[threading.Thread, threading.Event] | None = None

    @property
    def is_live(self) -> bool:
        return (self.stream or sys.stderr).isatty() and os.environ.get("TERM") != "dumb"

    @property
    def is_shown(self) -> bool:
        return bool(self._live or self._reminder)

    def _log(self, text: str) -> None:
        print(f"{text}\n", end="", file=self.stream or sys.stderr, flush=True)

    def _remind(self, stop: threading.Event) -> None:
        said = 0.0
        while not stop.wait(0.5):
            (text, start), now = self._latest, time.monotonic()
            if now - max(start, said) >= SILENT_SECONDS:
                said, doing = now, ", ".join(dict.fromkeys(list(self.waiting_for.values()))) or text
                with contextlib.suppress(OSError, ValueError):
                    self._log(f"  {now - start:.0f} s: {doing}")

    def __call__(
        self,
        text: str,
        done: int = 0,
        total: int | None = None,
        in_logs: bool = True,
        reminds: bool = True,
    ) -> None:
        """With `reminds`, a log that then stays silent gets a line on what is going on."""
        if not self.is_live:
            if in_logs:
                self._latest = text, time.monotonic()
                self._log(text)
            if in_logs and reminds and not self._reminder:
                stop = threading.Event()
                thread = threading.Thread(None, self._remind, "lockstep", [stop], daemon=True)
                thread.start()
                self._reminder = thread, stop
            return
        from rich import progress as bars
        from rich.console import Console

        if not self._live:
            self._live = bars.Progress(
                bars.SpinnerColumn(),
                bars.TextColumn("{task.description}", markup=False),
                bars.BarColumn(20),
                bars.TimeElapsedColumn(),
                console=Console(file=self.stream or sys.stderr),
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._live.add_task("", total=None)
            self._live.start()
        self._live.update(0, description=text, completed=done, total=total, refresh=True)

    def clear(self) -> None:
        """Removes the live line. Call it before printing anything else, and when work ends."""
        if reminder := self._reminder:
            self._reminder = None
            reminder[1].set()
            reminder[0].join()
        if self._live:
            self._live, live = None, self._live
            live.stop()


progress = _Progress()
os.register_at_fork(after_in_child=progress.__init__)  # type: ignore[misc]


class Estimate:
    """How long a job will still take, going by its pace so far."""

    def __init__(self) -> None:
        self.start = time.monotonic()

    def text(self, done: float, total: float | None) -> str:
        """To end a line of progress with. Empty for the first seconds."""
        spent = time.monotonic() - self.start
        if spent < QUIET_SECONDS or not (total and 0 < done < total):
            return ""
        return f", about {duration(spent * (total - done) / done)} left"


@contextlib.contextmanager
def counting(doing: str, total: float) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with each amount of work that is done. A quick job stays silent."""
    estimate, done, had_line = Estimate(), 0.0, progress.is_shown
    due = estimate.start + QUIET_SECONDS

    def advance(amount: float) -> None:
        nonlocal done, due
        done += amount
        if (now := time.monotonic()) >= due and done < total:
            due, share = (
                now + (0.2 if progress.is_live else SILENT_SECONDS - 1),
                int(100 * done / total),
            )
            progress(f"lockstep: {doing}: {share}%{estimate.text(done, total)}", share, 100)

    try:
        yield advance
    finally:
        if not had_line:
            progress.clear()


@contextlib.contextmanager
def without_native_output() -> Iterator[None]:
    """Discards standard error, where TensorFlow's C++ code writes before it reads its log level."""
    sys.stderr.flush()
    with open(os.dup(2), "w") as saved, open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 2)
        progress.stream = saved if sys.stderr is sys.__stderr__ else None
        try:
            yield
        finally:
            progress.clear()
            progress.stream = None
            os.dup2(saved.fileno(), 2)


def hide_repeated_warnings() -> None:
    """Shows each of TensorFlow's and absl's messages once, whatever its arguments are."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        place = f"{record.pathname}:{record.lineno}"
        known = place in seen and record.levelno <= logging.WARNING
        seen.add(place)
        return not known

    for name in ("tensorflow", "absl"):
        logging.getLogger(name).addFilter(is_new)
    warnings.filterwarnings("once", module="tensorflow|keras", append=True)
