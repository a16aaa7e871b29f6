"""Gets a backend's own value of every intermediate of a call, for an audit.

A small call is one program that returns them all. A large one runs in parts, each on the backend's
own values from those before it. That bounds the memory, and a repeated layer is compiled once.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Mapping, Sequence

from lockstep import console
from lockstep.arrays import LARGE_WEIGHTS_BYTES, Array
from lockstep.compare.values import check_type
from lockstep.engine.evaluation import Budget, cannot_judge
from lockstep.engine.runners import Runners
from lockstep.ir import parts, slicing
from lockstep.ir.ops import Tensor
from lockstep.ir.program import IMPORTED_MLIR, STABLEHLO, TORCH_MODULE, Program
from lockstep.ir.trace import Step, Trace, Value
from lockstep.judge import audits, limits
from lockstep.judge.evidence import CannotAudit
from lockstep.record.call import Call
from lockstep.store import release

_SAME_KERNELS = STABLEHLO, *IMPORTED_MLIR, TORCH_MODULE
"""In these forms, large weights are no constants to the compiler, so its kernels stay the same if
they are passed in. A runtime such as XNNPACK has other kernels for those that it holds."""


class Pieces:
    """Cuts slices of one call, and runs them on one backend. Equal ones are compiled once."""

    def __init__(self, runners: Runners, backend: str, budget: Budget) -> None:
        self._runners, self._backend, self._budget = runners, backend, budget
        self._programs: dict[str, Program] = {}
        self._lock = threading.Lock()
        self.is_large = self._passes_weights = False
        self.ran_in_parts = False

    def share_programs(self, call: Call) -> None:
        """For a large call. From now on, the same ops of two layers are the same program."""
        self.is_large, plan = True, self._runners[self._backend].made_plan(call)
        weights = sum(value.nbytes for value in call.state_on(self._backend).values())
        if plan and plan.program.form in _SAME_KERNELS and plan.program.arguments is None:
            self._passes_weights = weights >= LARGE_WEIGHTS_BYTES

    def cut(
        self,
        trace: Trace,
        steps: Sequence[Step],
        outputs: Sequence[Value],
        own: Mapping[Value, Array] | None = None,
        as_weights: Sequence[Value] = (),
        as_literals: Collection[Value] = (),
        is_named: bool = False,
    ) -> slicing.Slice:
        steps = slicing.closure(steps)
        is_anonymous = self.is_large and not (is_named or any(s.op.is_control_flow for s in steps))
        with self._lock:
            piece = slicing.cut(trace, steps, outputs, own, as_weights, as_literals, is_anonymous)
            return slicing.reuse(piece, self._programs)

    def run(self, call: Call) -> Sequence[Array]:
        return self._run(
            Call(call.program, call.args, call.state, {}) if self._passes_weights else call
        )

    def _run(self, call: Call) -> Sequence[Array]:
        self._budget.left()
        outcome = self._runners.run_again(call, [self._backend]).outcomes[self._backend]
        if failure := outcome.failure:
            raise cannot_judge("a program that the audit needs fails", failure, CannotAudit)
        return outcome.outputs

    def intermediates(
        self, trace: Trace, steps: Sequence[Step], values: Sequence[Value]
    ) -> dict[Value, Array]:
        """StableHLO's broadcasts are ops of their own, which LiteRT can only fold into their users
        in float16. XNNPACK folds transposes. If a backend cannot return the results of such ops,
        they are made here from its values, and a fault in one then shows in the op after it."""
        try:
            return self._values(trace, steps, values)
        except CannotAudit as error:
            spreading = [step for step in steps if audits.only_rearranges(step)]
            made = {value for step in spreading for value in step.results} - {*trace.results}
            if not (error.is_final and made and (rest := [v for v in values if v not in made])):
                raise
        own = self._values(trace, steps, rest)
        for step in (step for step in spreading if step.results[0] in made):
            given = own.get(step.inputs[0], step.inputs[0].array)
            if check_type("", step.inputs[0].array, given):
                given = step.inputs[0].array  # The op before it is at fault.
            own[step.results[0]] = step.op.execute([Tensor(given)])[0].array
        return own

    def _values(
        self, trace: Trace, steps: Sequence[Step], values: Sequence[Value]
    ) -> dict[Value, Array]:
        if len(divided := self._divided(steps) if not trace.where else ()) > 1:
            with contextlib.suppress(_NeedsOneProgram):
                own, self.ran_in_parts = self._in_parts(trace, divided, values), True
                return own
        results = self._run(Call.of(self.cut(trace, steps, values, is_named=True)))
        return dict(zip(values, map(trace.store.add, results), strict=True))

    def _divided(self, steps: Sequence[Step]) -> list[Sequence[Step]]:
        if not self.is_large or any(v.opaque for s in steps for v in (*s.inputs, *s.results)):
            return [steps]
        layers = parts.by_layer(steps) if self._passes_weights else [steps]
        return [part for layer in layers for part in parts.by_size(layer, limits.PART_BYTES)]

    def _in_parts(
        self, trace: Trace, divided: Sequence[Sequence[Step]], values: Sequence[Value]
    ) -> dict[Value, Array]:
        """A value that the backend is not asked for, and that a later part takes, is asked for."""
        own, sizes = dict[Value, Array](), parts.sizes_in([s for part in divided for s in part])
        number = {step: at for at, part in enumerate(divided) for step in part}
        handed = (
            v
            for s in number
            for v in s.inputs
            if v.producer in number and number[v.producer] < number[s]
        )
        asked, wanted = set(values), {*values, *handed}
        with console.counting(
            f"{self._backend} is running the audit's parts", len(divided)
        ) as count:
            for part in divided:
                if outputs := [v for step in part for v in step.results if v in wanted]:
                    piece = self.cut(trace, part, outputs, own, as_literals=sizes)
                    try:
                        results = self.run(Call.of(piece))
                    except CannotAudit as error:
                        raise _NeedsOneProgram if error.is_final else error from None
                    if any(
                        check_type("", v.array, x) for v, x in zip(outputs, results, strict=True)
                    ):
                        raise _NeedsOneProgram
                    own.update(zip(outputs, map(trace.store.add, results), strict=True))
                    del results
                    release()
                count(1)
        return {value: array for value, array in own.items() if value in asked}


class _NeedsOneProgram(Exception):
    """A part was refused, or gave a value that the next one cannot take."""
