"""Judges generation: every step of every backend, on the tokens that the reference chooses.

A decoder gives the same logits for all its steps at once as it does one step at a time. So one call
on all the tokens, and one run of it in float64, is the measure for every step. A backend that does
not pass that way is run again, and each step is then judged as a call of its own.
"""

from __future__ import annotations

import contextlib
import numbers
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lockstep import console
from lockstep.arrays import Array, same_bits, type_of, widen
from lockstep.backends.registry import TF
from lockstep.check.candidates import CANDIDATE
from lockstep.compare.precision import precision
from lockstep.compare.quality import divergence
from lockstep.compare.tolerance import Tolerance
from lockstep.compare.verdict import Answer
from lockstep.comparison import Comparison
from lockstep.engine.evaluation import Budget, Evaluation
from lockstep.engine.runners import Run
from lockstep.errors import UsageError
from lockstep.generation.decoding import Decoding, open_decoder
from lockstep.generation.result import Generation, Steps
from lockstep.judge import limits
from lockstep.judge.evidence import CannotJudge
from lockstep.judge.outputs import without_referee
from lockstep.outcome import Outcome, Stage
from lockstep.run_state import run_state
from lockstep.settings import Settings

MAX_STEPS, MAX_PROMPT = 4096, 1 << 17

_NO_LIMIT = "no limit says what is good enough. State min_top_k or max_kl."
_NOT_CAUSAL = (
    ". The reference's own steps are far from one call on all the tokens, so this may not be the "
    "text that the model gives elsewhere"
)
_FLAKY = "its steps gave other logits when they were run again, and only those could be judged."


def _tokens_of(prompt: Any) -> list[int]:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        given = np.asarray(prompt)
        is_one = given.ndim == 1 or (given.ndim == 2 and len(given) == 1)
        if (
            is_one
            and given.dtype.kind in "iu"
            and 0 < given.size <= MAX_PROMPT
            and given.min() >= 0
        ):
            return [*map(int, given.flat)]
    raise UsageError(
        f"The prompt is one row of 1 to {MAX_PROMPT:,} token numbers, such as "
        f"tokenizer(text).input_ids, not {prompt!r:.60}."
    )


def _choose(logits: Array, reference: str, step: int) -> int:
    if not np.isfinite((scores := widen(logits)).max()):
        raise UsageError(
            f"{reference} gives NaN or an infinity at step {step + 1}, so it chooses no token. "
            "The model may overflow its type: try it in float32."
        )
    return int(scores.argmax())


@dataclass
class Generator:
    """The arguments of `compare_generation`."""

    model: Any
    prompt: Any
    steps: int
    settings: Settings
    backends: Iterable[str] | None = None
    tolerances: Sequence[Tolerance] = ()
    candidate: Any = None
    min_top_k: float | None = None
    max_kl: float | None = None

    def __post_init__(self) -> None:
        if type(self.steps) is not int or not 1 <= self.steps <= MAX_STEPS:
            raise UsageError(f"steps is a number from 1 to {MAX_STEPS}, not {self.steps!r}.")
        for name, most in (("min_top_k", 1), ("max_kl", 1e9)):
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, numbers.Real) and 0 <= float(value) <= most
            ):
                raise UsageError(f"{name} is a number from 0 to {most:g}, not {value!r}.")
        self._tokens = _tokens_of(self.prompt)
        self._first = len(self._tokens)
        self._logits: dict[str, list[Array]] = {}
        self._found: dict[str, Steps] = {}
        self._by_quality: set[str] = set()

    def run(self) -> Generation:
        start, prompt = time.monotonic(), self._tokens[: self._first]
        only_candidate = self.candidate is not None and self.backends is None
        backends = [self.settings.reference_backend] if only_candidate else self.backends
        decoder = open_decoder(self.model, self.steps)
        self._own = Decoding(decoder, prompt, self.steps, self.settings, backends, self.tolerances)
        self._reference, *names = self._own.session.backends
        if not (names or self.candidate is not None):
            raise UsageError(f"{self._reference} is the reference. Select a backend to compare.")
        if not names and any(t != Tolerance() for t in self.tolerances):
            raise UsageError(
                "rtol and atol are for backends. A candidate takes min_top_k or max_kl."
            )
        quantises = any(s.options.get("quantize") for s in self._own.session.backends.values())
        if (
            (self.min_top_k, self.max_kl) != (None, None)
            and self.candidate is None
            and not quantises
        ):
            raise UsageError(
                "min_top_k and max_kl are for a candidate, or a backend that quantises."
            )
        other = self.candidate is not None and open_decoder(self.candidate, self.steps)
        self._found = {name: Steps() for name in names}
        self._generate(names, judges_each=bool(self._own.session.runners.rules))
        if other:
            settings = replace(self.settings, target_backends=None, reference_backend=TF)
            own = None if isinstance(self.candidate, str | os.PathLike) else [TF]
            self._feed_candidate(Decoding(other, prompt, self.steps, settings, own))
        generated = time.monotonic()
        self._judge()
        seconds = {"generating": generated - start, "judging": time.monotonic() - generated}
        tokens = self._tokens[self._first :]
        route = self._own.route + _NOT_CAUSAL * self._steps_differ
        return Generation(self._reference, tokens, self._found, route, seconds)

    def _generate(self, names: Sequence[str], judges_each: bool) -> None:
        """The first time, the reference chooses the tokens. A backend stops once it fails."""
        decoding, reference, running = self._own, self._reference, list(names)
        self._logits |= {name: [] for name in (reference, *names)}
        doing = "judging each step" if len(self._tokens) > self._first else "generating"
        with console.counting(doing, self.steps) as count:
            for step in range(self.steps):
                tokens = self._tokens[: self._first + step]
                run = decoding.step(tokens, [reference, *running])
                if failure := run.failures.get(reference):
                    raise UsageError(f"{reference} fails at step {step + 1}. {failure.summary}")
                self._by_quality |= {name for name in running if run.outcomes[name].scheme}
                kinds = {name: [*map(type_of, own.outputs)] for name, own in run.outcomes.items()}
                fitting = [name for name in run.outcomes if kinds[name] == kinds[reference]]
                for name in fitting:
                    self._logits[name].append(decoding.keep(run, name, tokens))
                if len(self._tokens) == len(tokens):
                    self._tokens.append(_choose(self._logits[reference][-1], reference, step))
                judged = [
                    n
                    for n in running
                    if n not in fitting or (judges_each and n not in self._by_quality)
                ]
                for name in judged:
                    self._note(name, _only(run, name), step + 1)
                running = [
                    n for n in running if not (self._found[n].failed or self._found[n].undecided)
                ]
                if not running and len(self._tokens) == self._first + self.steps:
                    break
                count(1)

    def _note(self, name: str, comparison: Comparison, step: int | None) -> None:
        own = self._found[name]
        own.failed, own.undecided = (
            comparison.failed.get(name, ""),
            comparison.undecided.get(name, ""),
        )
        own.comparison, own.step = comparison, step if own.failed or own.undecided else None

    def _feed_candidate(self, decoding: Decoding) -> None:
        """An ONNX file runs on ONNX Runtime, and a module in PyTorch."""
        name = [*decoding.session.backends][-1]
        own = self._found[CANDIDATE] = Steps()
        logits = self._logits[CANDIDATE] = []
        self._by_quality.add(CANDIDATE)
        with console.counting("feeding the candidate", self.steps) as count:
            for step, right in enumerate(self._logits[self._reference]):
                run = decoding.step(tokens := self._tokens[: self._first + step], [name])
                if failure := run.failures.get(name):
                    own.failed, own.step, own.shortfall = failure.stage, step + 1, failure.summary
                    return
                if (row := decoding.keep(run, name, tokens)).size != right.size:
                    raise UsageError(
                        f"The candidate scores {row.size} tokens, and the model {right.size}."
                    )
                logits.append(row)
                count(1)

    def _judge(self) -> None:
        open_ = [
            n
            for n, own in self._found.items()
            if not (n in self._by_quality or own.comparison is not None)
        ]
        self._whole: Run | None = None
        whole = self._all_at_once(bool(open_) and not self.settings.audit).outcomes[self._reference]
        steps = not whole.failure and self._own.as_one_call(self._reference, whole)
        self._steps_differ = bool(steps and _is_far(whole, steps))
        if again := self._not_cleared_together(open_):
            before = dict(self._logits)
            self._own.restart()
            self._generate(again, judges_each=True)
            for name in (
                n for n in again if not (self._found[n].failed or self._found[n].undecided)
            ):
                if not all(map(same_bits, before[name], self._logits[name])):
                    self._found[name].undecided = _FLAKY
            self._logits |= before
        for name, own in self._found.items():
            self._measure(name, own)
            if name in self._by_quality and not own.failed:
                self._judge_quality(name, own)
            if own.comparison is not None:
                run_state.count_plain_call(own.comparison, own.comparison.verdicts)

    def _all_at_once(self, is_refereed: bool = False) -> Run:
        if self._whole is None:
            self._own.session.reset()
            self._whole = self._own.session.advance(
                self._own.all_at_once(self._tokens[:-1]), [self._reference], is_refereed=is_refereed
            )
        return self._whole

    def _not_cleared_together(self, names: Sequence[str]) -> list[str]:
        run, reference = self._all_at_once(), self._reference
        if self.settings.audit or run.failures or self._steps_differ:
            return list(names)
        whole = run.outcomes[reference]
        joined = ((name, self._own.as_one_call(name, whole)) for name in names)
        if near := {name: own for name, own in joined if own and not _is_far(whole, own)}:
            call = replace(run.call, own_states={}, writers={})
            together = Comparison.of(run, call=call, outcomes={reference: whole, **near})
            for name in (name for name, own in together.verdicts.items() if own.agrees):
                self._found[name].comparison = together.of_one(name)
        return [name for name in names if self._found[name].comparison is None]

    def _measure(self, name: str, own: Steps) -> None:
        if not (rows := self._logits[name]):
            return
        right = self._logits[self._reference][: len(rows)]
        chosen = [int(widen(row).argmax()) for row in rows]
        differing = [
            at for at, token in enumerate(chosen) if token != self._tokens[self._first + at]
        ]
        own.top_1_agreement = 1 - len(differing) / len(rows)
        own.kl_divergence = float(
            np.mean(
                [
                    divergence(widen(a)[None], widen(b)[None])
                    for a, b in zip(right, rows, strict=True)
                ]
            )
        )
        for at in differing[:1]:
            own.first_difference, own.token = at + 1, chosen[at]
            by_referee = own.comparison is not None and not (
                own.comparison.rules or name in self._by_quality
            )
            is_cleared = by_referee and (at + 1 < own.step if own.step else not own.undecided)
            own.is_tie = is_cleared or self._is_tie(at, right[at], chosen[at])

    def _is_tie(self, step: int, right: Array, token: int) -> bool:
        """Whether the reference's own rounding could have put this token first."""
        scores, best = widen(right), self._tokens[self._first + step]
        room = precision(right.dtype).eps * abs(scores[best])
        if not (run := self._all_at_once()).failures:
            budget, exact = Budget(self.settings.referee_timeout), None
            budget.begin(f"another token comes first at step {step + 1}")
            with contextlib.suppress(CannotJudge):
                found = Evaluation(run.runners, run.call, self._reference, budget).exact.results
                exact = self._own.logits_in([found[p] for p in run.call.program.outputs], step)
            budget.end()
            if (
                exact is not None
                and without_referee(right, exact.astype(right.dtype)) is not Answer.FAIL
            ):
                errors = scores - exact  # An error that all the scores share changes no choice.
                room = max(room, limits.TIE_DEVIATIONS * float(errors[np.isfinite(errors)].std()))
        return bool(scores[best] - scores[token] <= room)

    def _judge_quality(self, name: str, own: Steps) -> None:
        pairs = zip(self._logits[self._reference], self._logits[name], strict=True)
        if any((np.isfinite(a) & ~np.isfinite(b)).any() for a, b in pairs):
            own.shortfall = "it gives NaN or an infinity where the reference does not."
        elif own.top_1_agreement < (self.min_top_k or 0):
            own.shortfall = f"its top-1 agreement is below min_top_k={self.min_top_k}."
        elif self.max_kl is not None and not own.kl_divergence <= self.max_kl:
            own.shortfall = f"its KL divergence is above max_kl={self.max_kl}."
        elif not self.min_top_k and self.max_kl is None:
            own.undecided = _NO_LIMIT
        own.failed = Stage.MISMATCH * bool(own.shortfall)


def _only(run: Run, name: str) -> Comparison:
    return Comparison.of(run, outcomes={key: run.outcomes[key] for key in (run.reference, name)})


def _is_far(first: Outcome, second: Outcome) -> bool:
    return Answer.FAIL in map(without_referee, first.outputs, second.outputs)
