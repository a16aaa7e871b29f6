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

FORMAT_VERSION = 1

CONFIDENCE = 0.95
MAX_SAMPLES = 1000
_TRANSFER_SAMPLES = 9


def measure_all(
    workloads: Iterable[Workload],
    specs: Sequence[BackendSpec],
    seconds: float,
    timeout: float,
    progress: Callable[[str], None],
) -> list[dict[str, Any]]:
    """A row for each workload on each backend. `specs` starts with the reference."""
    rows = []
    for workload in workloads:
        progress(f"{workload.name}: compiling and checking")
        own = [spec for spec in specs if spec.name not in workload.excused or spec is specs[0]]
        judged = workload.check(own, timeout)
        for spec in specs:
            row = {"name": workload.name, "call": judged.call.title, "backend": spec.name}
            if spec not in own:
                rows.append({**row, "status": "skipped", "message": workload.excused[spec.name]})
                continue
            stage, message = problem(judged, spec.name)
            if stage is Stage.UNAVAILABLE:
                raise UsageError(f"{spec.name} is unavailable: {message}")
            if stage:
                rows.append({**row, "status": str(stage), "message": message})
            else:
                progress(f"{workload.name}: timing on {spec.name}")
                rows.append({**row, **_measure(workload, spec, seconds, timeout)})
    return rows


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
        "compile_seconds": timer.compile_seconds,
        "compile_cached": timer.cached,
    }
