"""Collects each backend's own intermediate values, for a tensor dump.

They come from a second program that returns them all. Its state is thrown away and its results are
never compared, so dumping changes no verdict.
"""

from __future__ import annotations

import functools
import itertools
import threading
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from lockstep.arrays import Array
from lockstep.engine.runners import Run, Runners
from lockstep.errors import UnavailableError
from lockstep.ir import slicing
from lockstep.ir.interpreter import OutOfSteps
from lockstep.ir.ops import ProgramError
from lockstep.ir.program import Program
from lockstep.ir.trace import Trace, Value, trace_call
from lockstep.outcome import Outcome
from lockstep.record.call import Call
from lockstep.record.dump_files import DumpWriter, Tensor
from lockstep.settings.dump_config import DumpConfig

MAX_PROGRAMS = 32


@dataclass
class Dumper:
    config: DumpConfig
    writer: DumpWriter | None = None
    _iterations: Iterator[int] = field(default_factory=itertools.count)
    _ids: dict[tuple[str, str], int] = field(default_factory=dict)
    _ops: dict[int, list[tuple[str, str, str]]] = field(default_factory=dict)
    _programs: OrderedDict[str, Program] = field(default_factory=OrderedDict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def dump(self, run: Run, module: str) -> list[str]:
        """Dumps one call. Returns a line for each backend whose values could not be had."""
        with self._lock:
            return self._dump(run, module)

    def _dump(self, run: Run, module: str) -> list[str]:
        call, outcomes = run.call, run.outcomes
        graph, iteration = call.program, next(self._iterations)
        number = self._ids.setdefault((graph.name, graph.fingerprint), len(self._ids))
        writer = self.writer = self.writer or DumpWriter(self.config, next(iter(outcomes)))
        wanted, problems = self.config.wants_iteration(iteration), []
        traces: dict[tuple[int, ...], Trace | str] = {}
        for name, outcome in outcomes.items():
            trace: Trace | str = "the call failed"
            if not outcome.failure and (wanted or number not in self._ops):
                key = tuple(map(id, call.values(name)))
                trace = traces[key] = traces.get(key) or _trace(call, name)
            if isinstance(trace, Trace) and number not in self._ops:
                self._ops[number] = [(s.name, s.op.type, str(s.site or "")) for s in trace.steps]
            writer.add_order(name, number, iteration, self._ops.get(number, []))
            if not wanted:
                continue
            tensors = self._tensors(trace, run.runners, name) if isinstance(trace, Trace) else trace
            if isinstance(tensors, str):
                problems.append(f"{graph.name} was not dumped on {name}: {tensors}")
            else:
                writer.add_tensors(name, self.config.net_name or module, number, iteration, tensors)
        return problems

    def _tensors(self, trace: Trace, runners: Runners, backend: str) -> list[Tensor] | str:
        sides = {"both": ("input", "output")}.get(
            self.config.input_output, (self.config.input_output,)
        )
        places = [
            (step, side, slot, value)
            for step in trace.steps
            if self.config.wants_op(step.name, step.op.type)
            for side in sides
            for slot, value in enumerate(step.inputs if side == "input" else step.results)
            if not value.opaque
        ]
        if not places:
            return "`kernels` matches none of its ops" if trace.steps else []
        computed = list(dict.fromkeys(value for *_, value in places if value.producer))
        own: dict[Value, Array] = {}
        if not runners.backends[backend].is_source and computed:
            piece = slicing.reuse(slicing.cut(trace, trace.steps, computed), self._programs)
            while len(self._programs) > MAX_PROGRAMS:
                self._programs.popitem(last=False)
            # A variable is fed, so that a call which changes it does not compile again.
            is_fixed = all(slot.kind != "variable" for slot in trace.program.slots)
            call = Call(piece.program, piece.args, piece.state, piece.state if is_fixed else {})
            try:
                outcome = runners.run_again(call, [backend]).outcomes[backend]
            except UnavailableError as error:
                warnings.warn(f"A dump is not whole, because {error}", stacklevel=1)
                outcome = Outcome(failure=error.failure)
            if outcome.failure:
                return f"{outcome.failure.stage}: {outcome.failure.summary}"
            own = dict(zip(computed, outcome.outputs, strict=True))
        return [
            Tensor(step.name, step.op.type, side, slot, own.get(value, value.array))
            for step, side, slot, value in places
        ]


def _trace(call: Call, backend: str) -> Trace | str:
    if call.program.resources:
        return "it uses a table, which running it twice could change"
    try:
        return trace_call(call.program, call.values(backend))
    except (OutOfSteps, ProgramError):
        return "the reference cannot run it op by op"


@functools.cache
def dumper_for(config: DumpConfig) -> Dumper:
    """Graphs and iterations are counted over the whole process."""
    return Dumper(config)
