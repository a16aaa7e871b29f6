"""Times one workload on one backend, where it runs: in the worker, or here for `tf`."""

import math
from collections.abc import Callable

from lockstep.backends.client import client_for
from lockstep.backends.registry import BackendSpec
from lockstep.backends.stopwatch import seconds_each
from lockstep.bench.workloads import Workload
from lockstep.execution.call import slot_values
from lockstep.execution.plans import plan_for
from lockstep.execution.running import feed
from lockstep.model.runtime import Runner
from lockstep.outcome import Failure

SAMPLE_SECONDS = 0.002
"""A sample is the mean of as many calls as fill this: enough to dwarf the clock's own cost, and
so short that most samples escape whatever else the machine does."""

WARM_UP_SECONDS = 0.05


class CannotTime(Exception):
    def __init__(self, backend: str, failure: Failure) -> None:
        super().__init__(failure.summary)
        self.backend, self.stage = backend, failure.stage


class Timer:
    """Making one compiles the program, puts its inputs on the device, and warms it up."""

    compile_seconds: float | None = None
    cached = False

    def __init__(self, workload: Workload, spec: BackendSpec, timeout: float) -> None:
        self._time = self._in_worker(workload, spec, timeout) if spec.factory else _here(workload)
        self.calls, spent = 1, self._time(1, False)
        while True:
            seconds = self.sample()
            spent += seconds * self.calls
            self.calls = math.ceil(SAMPLE_SECONDS / max(seconds, 1e-7))
            if spent > WARM_UP_SECONDS:
                break

    def sample(self, with_transfers: bool = False) -> float:
        """Seconds for one call."""
        return self._time(self.calls, with_transfers)

    def _in_worker(
        self, workload: Workload, spec: BackendSpec, timeout: float
    ) -> Callable[[int, bool], float]:
        client, graph = client_for(spec), workload.graph
        values, ready = slot_values(graph, workload.args, workload.state), client.status(timeout)
        plan = (
            ready
            if isinstance(ready, Failure)
            else plan_for(graph, values, workload.initial, ready)
        )
        if isinstance(plan, Failure):
            raise CannotTime(spec.name, plan)
        inputs, weights = feed(graph, plan, values)

        def time(calls: int, with_transfers: bool) -> float:
            moving = [i for i in range(len(inputs)) if i not in weights] if with_transfers else None
            result = client.time(plan.program, inputs, calls, moving, timeout)
            if isinstance(result, Failure):
                raise CannotTime(spec.name, result)
            seconds, self.compile_seconds, self.cached = result
            return seconds

        return time


def _here(workload: Workload) -> Callable[[int, bool], float]:
    runner = Runner(workload.graph)
    prepared = runner.prepare(workload.args, workload.state)

    def whole() -> object:
        return runner.run(workload.args, workload.state)

    return lambda calls, with_transfers: seconds_each(whole if with_transfers else prepared, calls)
