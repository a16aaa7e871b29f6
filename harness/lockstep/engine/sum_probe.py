"""Experiments that run one sum of an audit on the backend again, with other inputs."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np

from lockstep.arrays import Array, is_inexact, widen
from lockstep.compare import residuals
from lockstep.compare.precision import precision
from lockstep.engine.evaluation import Budget, Evaluation
from lockstep.model.op_recording import Step
from lockstep.record.call import Call

if TYPE_CHECKING:
    from lockstep.engine.session import Session

PARTS = 16

_NOT_LINEAR_IN_ONE_INPUT = "AddN", "TensorScatterAdd"


class CannotAudit(Exception):
    """The backend cannot give the call's intermediates. The text says why."""


def refuse_shipped_file(session: Session, backend: str) -> None:
    if session.backends[backend].is_shipped_file:
        raise CannotAudit("a shipped file runs no other program")


class SumProbe:
    """Tells a sum that adds in a poor order or a narrow type from one that is wrong."""

    def __init__(self, session: Session, backend: str, budget: Budget) -> None:
        self._session, self._backend, self._budget = session, backend, budget
        self._exact_sums: dict[str, bool] = {}

    def is_honest_sum(self, evaluation: Evaluation, path: str, step: Step, error: float) -> bool:
        """Whether a sum's kernel is only imprecise. `error` is its relative error in the call.

        It must be as imprecise on its own as it was in the call, or something else is the cause.
        """
        call, exact = evaluation.call, evaluation.run.results[path]
        alone = self._run(call, step, exact)
        if residuals.measure(alone, exact, lambda _, y: np.ones(1)).relative < error / 3:
            return False
        return self.adds_exactly(call, path, step)

    def _run(self, call: Call, step: Step, like: Array) -> Array:
        refuse_shipped_file(self._session, self._backend)
        self._budget.left()
        outcome = self._session.run_again(call, [self._backend]).outcomes[self._backend]
        if outcome.failure or outcome.outputs[0].shape != like.shape:
            raise CannotAudit(f"{step} cannot be run alone")
        return outcome.outputs[0]

    def in_parts(self, call: Call, step: Step, actual: Array, doubted: Array) -> Array | None:
        """The sum as the total of several, each of a random part of its terms.

        Real data can round far worse than a random walk: small terms vanish beside a large running
        total, and terms with the same last bits all round the same way. Shorter sums lose most of
        that error, while a wrong term or a wrong scale stays. `None` if this proves nothing, as the
        op alone does not give the `doubted` values again.
        """
        floats = [n for n, value in enumerate(call.args) if is_inexact(value.dtype)]
        if not floats or step.op.kind in _NOT_LINEAR_IN_ONE_INPUT:
            return None
        args, total = list(call.args), np.zeros_like(widen(actual))
        parts = np.random.default_rng(0).integers(0, PARTS, args[floats[0]].shape, np.uint8)
        for part in range(PARTS):
            args[floats[0]] = call.args[floats[0]] * (parts == part).astype(args[floats[0]].dtype)
            total += widen(self._run(dataclasses.replace(call, args=tuple(args)), step, actual))
        own, alone, split = (
            widen(side.reshape(-1)[doubted])
            for side in (actual, self._run(call, step, actual), total)
        )
        is_repeated = np.linalg.norm(own - alone) <= np.linalg.norm(own - split) / 2
        return total.astype(actual.dtype) if is_repeated else None

    def adds_exactly(self, call: Call, path: str, step: Step) -> bool:
        """On small whole numbers no order of adding can round, even in 16 bits. So an honest kernel
        gives exactly the right answer there, and one that drops, scales or narrows does not."""
        if (key := call.graph.fingerprint) not in self._exact_sums:
            terms = _term_count(self._session, call, self._backend, self._budget, path)
            probe = _with_whole_numbers(call, terms)
            right = Evaluation(
                self._session, probe, self._backend, self._budget, rounded=()
            ).run.results[path]
            given = self._run(probe, step, right)
            # An average divides, which rounds unless its count is a power of two.
            is_mean = step.op.kind == "Mean"
            divides = math.frexp(terms)[0] != 0.5 if is_mean else step.op.kind.startswith("AvgPool")
            limits = precision(given.dtype)
            allowed = divides * (2 * limits.eps * np.abs(right) + limits.floor)
            self._exact_sums[key] = bool(np.all(np.abs(widen(given) - right) <= allowed))
        return self._exact_sums[key]


def _term_count(session: Session, call: Call, backend: str, budget: Budget, path: str) -> float:
    """The most terms in any one of a sum's results. For an average it is an upper bound."""
    ones = [
        np.ones_like(v) if is_inexact(v.dtype) else v for v in (*call.args, *call.state.values())
    ]
    state = dict(zip(call.state, ones[len(call.args) :], strict=True))
    counting = Call(call.graph, tuple(ones[: len(call.args)]), state, state)
    counts = Evaluation(session, counting, backend, budget, rounded=()).run.results[path]
    return max(float(np.abs(counts).max()), max(v.size for v in ones) / counts.size)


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
    return Call(call.graph, args, state, state)
