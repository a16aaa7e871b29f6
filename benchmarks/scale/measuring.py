"""Runs a command, and measures its time and the memory of all its processes. Linux only."""

import contextlib
import ctypes
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER, so that detached workers are counted.


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak: int
    """In bytes, with the pages that processes share counted once, mapped files included."""
    status: int
    output: str


def _memory():
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError, IndexError):
            text = Path(f"/proc/{child.pid}/smaps_rollup").read_text()
            total += 1024 * int(text.partition("Pss:")[2].split()[0])
    return total


def measure(*words, folder=None, watches_memory=True):
    """Runs Python with these arguments, and with empty caches. Watching takes some of a core."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        caches = {
            "LOCKSTEP_CACHE_DIR": f"{scratch}/cache",
            "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/inductor",
        }
        start, peak = time.monotonic(), 0
        process = subprocess.Popen(
            [sys.executable, *map(str, words)],
            cwd=folder or scratch,
            env={**os.environ, **caches},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        while watches_memory and process.poll() is None:
            peak = max(peak, _memory())
            time.sleep(0.15)
        status, seconds = process.wait(), time.monotonic() - start
        with contextlib.suppress(ChildProcessError):
            while os.wait():
                pass
        output.seek(0)
        return Measured(seconds, peak, status, output.read())
