"""`lockstep bench`: checks each workload on each backend, and then times it."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from lockstep.backends.registry import BackendSpec
from lockstep.bench.statistics import MIN_SAMPLES, estimate
from lockstep.bench.timers import CannotTime, Timer
from lockstep.bench.workloads import Workload, problem
from lockstep.errors import UsageError
from lockstep.outcome import Stage
from lockstep.settings import Settings

FORMAT_VERSION = 1

CONFIDENCE = 0.95
MAX_SAMPLES = 1000
_TRANSFER_SAMPLES = 9


def measure_all(
    workloads: Iterable[Workload],
    specs: Sequence[BackendSpec],
    seconds: float,
    settings: Settings,
    progress: Callable[[str], None],
) -> list[dict[str, Any]]:
    """A row for each workload on each backend. `specs` starts with the reference.

    Backends take turns, so that one's compile does not slow another's.
    """
    rows = []
    for workload in workloads:
        for spec in specs:
            progress(f"{workload.name} on {spec.name}")
            if spec.name in workload.excused:
                facts = {"status": "skipped", "message": workload.excused[spec.name]}
            else:
                pair = list(dict.fromkeys([specs[0], spec]))
                facts = _fault(workload, pair, settings)
                if not facts:
                    # A program may go wrong only once it has run before.
                    facts = _measure(workload, spec, seconds, settings.backend_timeout)
                    facts = _fault(workload, pair, settings) or facts
            rows.append({"name": workload.name, "backend": spec.name, **facts})
    return rows


def _fault(workload: Workload, pair: Sequence[BackendSpec], settings: Settings) -> dict[str, Any]:
    stage, message = problem(workload.check(pair, settings), pair[-1].name)
    if stage is Stage.UNAVAILABLE:
        raise UsageError(f"{pair[-1].name} is unavailable: {message}")
    return {"status": str(stage), "message": message} if stage else {}


def _measure(
    workload: Workload, spec: BackendSpec, seconds: float, timeout: float
) -> dict[str, Any]:
    try:
        timer = Timer(workload, spec, timeout)
        samples: list[float] = []
        deadline = time.monotonic() + seconds
        while len(samples) < MIN_SAMPLES or (
            time.monotonic() < deadline and len(samples) < MAX_SAMPLES
        ):
            samples.append(timer.sample())
        # Transfers of a slow call are lost in its noise, however many samples there are.
        count = _TRANSFER_SAMPLES if samples[-1] < seconds / _TRANSFER_SAMPLES else 1
        extras = [timer.sample(with_transfers=True) - timer.sample() for _ in range(count)]
    except CannotTime as error:
        return {"status": str(error.stage), "message": str(error)}
    found = estimate(samples, CONFIDENCE)
    return {
        "status": "ok",
        "median_seconds": found.median,
        "interval_seconds": [found.low, found.high],
        "samples": len(samples),
        "calls_per_sample": timer.calls,
        "transfer_seconds": max(0.0, statistics.median(extras)),
        "compile_seconds": None if timer.cached else timer.compile_seconds,
        "compile_cached": timer.cached,
    }
