"""Feeds a language model one token at a time, on backends that each keep their own cache."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.arrays import Array, frozen, type_of
from lockstep.compare.tolerance import Tolerance
from lockstep.engine.runners import Run
from lockstep.errors import UsageError
from lockstep.ir.models import Binding, Decoder, Model
from lockstep.outcome import Outcome
from lockstep.session import Session
from lockstep.settings import Settings
from lockstep.sources import opening


def open_decoder(model: Any, steps: int) -> Decoder:
    root = (
        opening.load_model(Path(model).expanduser())
        if isinstance(model, str | os.PathLike)
        else model
    )
    found = (own.decoder(root, steps) for own in opening.imported_formats())
    if not (decoder := next(filter(None, found), None)):
        raise UsageError(f"A decoder is a PyTorch module or an .onnx file, not {model!r:.80}.")
    return decoder


class Decoding:
    """One prompt and a number of steps. Step 0 takes the prompt, and each later step one token.

    A backend that compiles for fixed shapes would compile again for every step. So for such a one
    the prompt is padded at its end to the full length, which no earlier token can see. The cache is
    padded at its start, where the mask hides it.
    """

    def __init__(
        self,
        decoder: Decoder,
        prompt: Sequence[int],
        steps: int,
        settings: Settings,
        backends: Iterable[str] | None = None,
        tolerances: Sequence[Tolerance] = (),
    ) -> None:
        self._decoder, self._first, self._length = decoder, len(prompt), len(prompt) + steps - 1
        self._model = Model("", {"decoder": decoder.function}, ["decoder"], str)
        settings = opening.settings_for(settings, [self._model])
        settings = opening.with_own_backends(settings, [decoder.function.format])
        self.session = Session(self._model, backends, tolerances=tolerances, settings=settings)
        runners = [self.session.runners[name] for name in self.session.backends]
        started = (own.ready for own in runners if not own.problem_starting(peek=True))
        is_fixed = any(ready and ready.info.shapes == "static" for ready in started)
        self._pads = decoder.must_pad or (decoder.may_pad and is_fixed)
        self._axes: dict[int, int] = {}
        self._last: dict[str, Outcome] = {}
        self._rows: defaultdict[str, list[Array]] = defaultdict(list)
        """For each backend, the new rows of logits that each step gave."""

    @property
    def route(self) -> str:
        if self._decoder.holds_cache:
            return "the cache is in the module's own buffers"
        if not self._axes:
            return "it takes no cache, so each step runs on all the tokens"
        return f"the cache is passed in and out{f', padded to {self._length} tokens' * self._pads}"

    def restart(self) -> None:
        self.session.reset()
        self._last.clear()
        self._rows.clear()

    def _bind(
        self, tokens: Sequence[int], start: int, mask: Array, cache: Sequence[Array]
    ) -> Binding:
        given = np.array([tokens[start:]], np.int64), np.arange(start, len(tokens))[None]
        return self._model.bind("decoder", self._decoder.arguments(*given, mask[None], cache), {})

    def all_at_once(self, tokens: Sequence[int]) -> Binding:
        """The call that takes all these tokens, and no cache."""
        padded = [*tokens, *[tokens[-1]] * (self._length - len(tokens)) * self._pads]
        return self._bind(padded, 0, np.ones(len(padded), np.int64), ())

    def _next_call(self, tokens: Sequence[int], last: Outcome | None) -> Binding:
        if not (last and (self._axes or self._decoder.holds_cache)):
            return self.all_at_once(tokens)
        cache, length = [], self._length if self._pads else len(tokens)
        for at, axis in self._axes.items():
            own = last.outputs[at]
            if self._pads:
                is_prompts = len(tokens) == self._first + 1
                own = np.delete(np.roll(own, (length - self._first) * is_prompts, axis), 0, axis)
            cache.append(own)
        mask = (np.arange(length) >= length - len(tokens)).astype(np.int64)
        return self._bind(tokens, len(tokens) - 1, mask, cache)

    def step(self, tokens: Sequence[int], names: Collection[str]) -> Run:
        """`tokens` are all of them so far. Call `keep` for each backend that is to go on."""
        calls = {name: self._next_call(tokens, self._last.get(name)) for name in names}
        first = next(iter(calls.values()))
        self._axes = dict(self._decoder.cache_of(first.program))
        return self.session.advance(first, names, own_args={n: c.args for n, c in calls.items()})

    def keep(self, run: Run, name: str, tokens: Sequence[int]) -> Array:
        """Takes a backend's cache for the next step. Returns its scores for the next token."""
        logits = (outcome := run.outcomes[name]).outputs[self._decoder.logits]
        is_all = name not in self._last or not (self._axes or self._decoder.holds_cache)
        padding = (self._length - len(tokens)) * (self._pads and is_all)
        if logits.ndim < 2 or logits.size // max(logits.shape[-1], 1) <= padding:
            raise UsageError(f"The logits are {type_of(logits)}. Return a row for each token.")
        rows = logits.reshape(-1, logits.shape[-1])
        rows = rows[: len(rows) - padding]
        self._rows[name].append((rows[-1:] if name in self._last else rows).copy())
        self._last[name] = outcome
        return self._rows[name][-1][-1]  # type: ignore[no-any-return]

    def as_one_call(self, name: str, like: Outcome) -> Outcome | None:
        """A backend's steps together, as the outcome of `all_at_once`. `like` is such an outcome.

        `None` if the model gives only the last token's logits, or has other outputs that grow.
        """
        at, rows, last = self._decoder.logits, np.concatenate(self._rows[name]), self._last[name]
        if rows.size < (wanted := like.outputs[at]).size or wanted.size < rows[0].size * len(
            self._rows[name]
        ):
            return None
        outputs = list(last.outputs)
        outputs[at] = frozen(rows.reshape(-1)[-wanted.size :].reshape(wanted.shape))
        is_alike = [*map(type_of, outputs)] == [*map(type_of, like.outputs)]
        return replace(last, outputs=tuple(outputs)) if is_alike else None

    def logits_in(self, outputs: Sequence[Array], step: int) -> Array | None:
        """In the outputs of `all_at_once`, if they have that step's."""
        logits, steps = outputs[self._decoder.logits], self._length - self._first + 1
        rows = logits.reshape(-1, logits.shape[-1])
        return rows[step - steps] if len(rows) >= steps else None
