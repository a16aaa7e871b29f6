"""The one clock that every backend is timed with."""

import gc
import time
from collections.abc import Callable


def seconds_each(call: Callable[[], object], count: int) -> float:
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
