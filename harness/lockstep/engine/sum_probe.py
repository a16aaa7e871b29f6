"""Experiments that run one sum of an audit on the backend again, with other inputs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.arrays import Array, is_inexact, widen
from lockstep.compare.precision import precision
from lockstep.engine.evaluation import Evaluation
from lockstep.ir import rules
from lockstep.ir.rules import Rule
from lockstep.judge import limits
from lockstep.judge.evidence import CannotAudit
from lockstep.record.call import Call


@dataclass(frozen=True)
class SumProbe:
    """The `SumExperiments` that tell a sum that is only imprecise from one that is wrong."""

    evaluation: Evaluation
    """Of the sum alone, on the backend's own inputs to it."""
    rule: Rule
    run: Callable[[Call], Sequence[Array]]
    exact_sums: dict[str, bool]
    """By each program's fingerprint, what `adds_exactly` has found on this backend so far."""

    def _run(self, call: Call) -> Array:
        result = self.run(call)[0]
        if result.shape != self.evaluation.exact.results[call.program.outputs[0]].shape:
            raise CannotAudit("a sum has another shape when it runs alone")
        return result

    def _in_float64(self, call: Call) -> Array:
        own = self.evaluation
        evaluation = Evaluation(own.runners, call, own.backend, own.budget, rounded={})
        return evaluation.exact.results[call.program.outputs[0]]

    def alone(self) -> Array:
        return self._run(self.evaluation.call)

    def in_parts(self, actual: Array, doubted: Array) -> Array | None:
        """The sum as the total of several, each of a random part of its terms.

        Real data can round far worse than a random walk: small terms vanish beside a large running
        total, and terms with the same last bits all round the same way. Shorter sums lose most of
        that error, while a wrong term or a wrong scale stays. `None` if this proves nothing, as the
        op alone does not give the `doubted` values again.
        """
        call, count = self.evaluation.call, limits.SUM_PARTS
        floats = [n for n, value in enumerate(call.args) if is_inexact(value.dtype)]
        if not floats:
            return None
        args, total = list(call.args), np.zeros_like(widen(actual))
        parts = np.random.default_rng(0).integers(0, count, args[floats[0]].shape, np.uint8)
        for part in range(count):
            args[floats[0]] = call.args[floats[0]] * (parts == part).astype(args[floats[0]].dtype)
            total += widen(self._run(dataclasses.replace(call, args=tuple(args))))
        own, alone, split = (widen(v.reshape(-1)[doubted]) for v in (actual, self.alone(), total))
        is_repeated = np.linalg.norm(own - alone) <= np.linalg.norm(own - split) / 2
        return total.astype(actual.dtype) if is_repeated else None

    def adds_exactly(self) -> bool:
        """On small whole numbers no order of adding can round, even in 16 bits. So an honest kernel
        gives exactly the right answer there, and one that drops, scales or narrows does not."""
        if (key := self.evaluation.call.program.fingerprint) not in self.exact_sums:
            probe = _with_whole_numbers(self.evaluation.call, terms := self.term_count())
            right, given = self._in_float64(probe), self._run(probe)
            # An average divides, which rounds unless its count is a power of two.
            divides = math.frexp(terms)[0] != 0.5 if self.rule is rules.MEAN else self.rule.averages
            own = precision(given.dtype)
            allowed = bool(divides) * (2 * own.eps * np.abs(right) + own.floor)
            self.exact_sums[key] = bool(np.all(np.abs(widen(given) - right) <= allowed))
        return self.exact_sums[key]

    def on_ones(self) -> Array:
        """The sum with 1 for each of its terms, which counts them."""
        call = self.evaluation.call
        values = *call.args, *call.state.values()
        ones = [np.ones_like(v) if is_inexact(v.dtype) else v for v in values]
        state = dict(zip(call.state, ones[len(call.args) :], strict=True))
        return self._in_float64(Call(call.program, tuple(ones[: len(call.args)]), state, state))

    def term_count(self) -> float:
        """The most terms in any one of its results. For an average it is an upper bound."""
        call, counts = self.evaluation.call, self.on_ones()
        largest = max(value.size for value in (*call.args, *call.state.values()))
        return max(float(np.abs(counts).max()), largest / counts.size)


def _with_whole_numbers(call: Call, terms: float) -> Call:
    """The same call on whole numbers, so small and sparse that no running total needs rounding."""
    random, first = np.random.default_rng(0), True

    def fill(value: Array) -> Array:
        nonlocal first
        if not is_inexact(value.dtype):
            return value
        # A running total wanders about the root of its number of terms from zero.
        room = 2 / precision(value.dtype).eps / 8 / math.sqrt(terms) if first else 1
        first = False
        # Where there is room, the totals get more digits than a narrower type would keep.
        largest = int(np.clip(room, 1, 127 if value.itemsize > 2 else 1))
        sizes = random.integers(1, largest + 1, value.shape) * (
            random.random(value.shape) < room**2
        )
        return np.asarray(sizes * (random.integers(0, 2, value.shape) * 2 - 1)).astype(value.dtype)

    args, state = tuple(map(fill, call.args)), {name: fill(v) for name, v in call.state.items()}
    return Call(call.program, args, state, state)
