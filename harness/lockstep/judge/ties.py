"""Ties: discrete answers that rounding could have tipped, and what follows from them.

`margins` judges a result that is itself a decision's answer. `follow` judges one that is computed
from decisions: it must match a run in which nothing changed but ties.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.arrays import Array, widen
from lockstep.ir.rules import BETWEEN_TWO, Decision, Rule
from lockstep.judge import limits

HAVE_MARGINS = (*BETWEEN_TWO, Decision.STEP, Decision.LARGEST, Decision.SMALLEST, Decision.RANKING)


@dataclass(frozen=True)
class Margins:
    """For each answer: how far its inputs are from giving it, and how far rounding moves them."""

    needed: Array
    allowed: Array
    any_order: bool = False
    """Equal inputs may come in any order, as in a sort that is not stable."""

    @property
    def tied(self) -> Array:
        """Otherwise inputs that cannot round have one right answer, even where they are equal."""
        return np.asarray((self.needed <= self.allowed) & ((self.allowed > 0) | self.any_order))


def margins(
    rule: Rule, answers: Array, inputs: Sequence[Array], allowances: Sequence[Array]
) -> tuple[Array, Array]:
    """The two arrays of `Margins`, flat. `answers` has the shape of the op's result.

    `inputs` are the op's, in float64. A quotient's one input is the quotient. A comparison has the
    difference of its two as a third, as errors that both share cannot tip it.
    """
    x, room = inputs[0], allowances[0]
    with np.errstate(all="ignore"):
        if rule.decision in BETWEEN_TWO:
            is_boolean = (answers == 0) | (answers == 1)
            needed, allowed = np.where(is_boolean, np.abs(inputs[2]), np.inf), allowances[2]
        elif rule.step:
            needed, allowed = _distance_to_step(rule.step, widen(answers), x, room), room
        elif rule.decision is Decision.RANKING:
            needed, allowed = _ranking_margins(answers, x, room)
        else:
            x, room = (np.moveaxis(v, int(inputs[1]), -1) for v in (x, room))
            x = x if rule.decision is Decision.LARGEST else -x
            named = answers.reshape(*x.shape[:-1], 1)
            needed, allowed = (v[..., 0] for v in _ranking_margins(named, x, room))
    needed, allowed = np.broadcast_arrays(np.nan_to_num(needed, nan=np.inf, posinf=np.inf), allowed)
    return needed.reshape(-1), allowed.reshape(-1)


def _distance_to_step(
    step: Callable[[Array], Array], answers: Array, x: Array, room: Array
) -> Array:
    """How far `x` is from the nearest input for which a rounding function gives this answer."""
    edges = [answers + offset for offset in (-1, -0.5, 0, 0.5, 1)] + [np.zeros_like(answers)]
    reaching = (
        np.where(
            (step(e + 0.25) == answers) | (step(e - 0.25) == answers) | (step(e) == answers),
            np.abs(e - x),
            np.inf,
        )
        for e in edges
    )
    nearest = np.minimum.reduce(list(reaching))
    # Beyond 2**52 the edges are no longer exact, but the ends of the allowance still tell.
    within = (
        (step(x - room) <= answers) & (answers <= step(x + room)) & (answers == np.rint(answers))
    )
    return np.where(
        within, np.minimum(nearest, room), np.maximum(nearest, np.nextafter(room, np.inf))
    )


def _ranking_margins(indices: Array, x: Array, room: Array) -> tuple[Array, Array]:
    """Each index must name a value that is as large as every one that no earlier index named."""
    width, k = x.shape[-1], indices.shape[-1]
    named = np.clip(indices, 0, width - 1).astype(np.int64)
    rank = np.full(x.shape, k)
    np.put_along_axis(rank, named[..., ::-1], np.arange(k)[::-1], -1)
    valid = (named == indices) & (np.take_along_axis(rank, named, -1) == np.arange(k))
    # In order of rank, the hardest rival of a place is the best of all that come after it.
    order = np.argsort(rank, -1, kind="stable")
    x_ranked, room_ranked = (np.take_along_axis(v, order, -1) for v in (x, room))
    least = np.concatenate([x_ranked - room_ranked, np.full((*x.shape[:-1], 1), -np.inf)], -1)
    rival_least = np.maximum.accumulate(least[..., ::-1], -1)[..., ::-1][..., 1 : k + 1]
    rival = np.maximum.accumulate(x_ranked[..., ::-1], -1)[..., ::-1][..., :k]
    own, own_room = x_ranked[..., :k], room_ranked[..., :k]
    needed = np.where(valid.all(-1, keepdims=True), rival - own, np.inf)
    allowed = own_room + np.maximum(rival - np.maximum(rival_least, own), 0)
    # A value that cannot round is still right if it is the first of those that are left, once its
    # rivals have rounded down. That is how a tie between others moves it to another place.
    places = np.argsort(np.argsort(room - x, -1, kind="stable"), -1)
    places = np.take_along_axis(places, order, -1)
    is_first = (places == np.minimum.accumulate(places[..., ::-1], -1)[..., ::-1])[..., :k]
    least_room = (is_first & room.any(-1, keepdims=True)) * np.finfo(float).tiny
    return needed, np.maximum(allowed, least_room)


@dataclass(frozen=True)
class Tip:
    """How one run moves the inputs of each decision, within the room that rounding has there."""

    seed: int
    up: float
    """From 0 to 1, more and more of the inputs move up, until all do."""
    is_gradual: bool
    """Whether an input may also move by only a part of its room."""

    def moved(self, rule: Rule, number: int, value: Array, room: Array) -> Array:
        """What the run's decision of this number gets, in place of `value`.

        For a comparison that is the difference of its inputs, and for a division the quotient.
        """
        order = np.random.default_rng([self.seed, number]).random(value.shape)
        share = np.clip(4 * self.up - 2 * order - 1, -1, 1)
        share = share if self.is_gradual else np.where(order < self.up, 1.0, -1.0)
        # Some answers need exactly zero, on which a move would land only by chance.
        lands = share > 0 if rule.decision is Decision.EQUALITY else np.abs(share) < 0.5
        return np.where(lands & (np.abs(value) <= room), 0, value + share * room)


@dataclass(frozen=True)
class Followed:
    """A result, against the runs that tip its ties. The arrays are flat."""

    values: Array
    """The nearest that ties can make of each value."""
    wrong: Array
    """No choice of ties gives these."""
    doubtful: Array
    """No run gave these, but ties lead to too many results to try them all."""
    mixed: Array
    """These are doubtful as some hang on one tie, and yet follow different outcomes of it."""
    reach: float = 0.0
    """How far a decision's inputs were moved, as a share of their size."""


Allowance = Callable[[Array, Array], Array]
"""Given some flat indices and float64 values for them: how far rounding may move each."""


def follow(
    actual: Array, exact: Array, run: Callable[[Tip], Array | None], allowed: Allowance
) -> Followed:
    """Looks for a choice of ties that gives each value. `run` gives the result of one choice.

    Rows often have ties of their own, and so may match different runs. But values that change in
    the very same runs hang on the same ties, and must match the same run.
    """
    search = _Search(actual, exact, run, allowed)
    for count in limits.TIE_RUNS:
        search.try_runs(count)
        unmatched = search.matches == 0
        if not search.changes.any() or not (unmatched.any() or search.mixed.any()):
            break
    inside = unmatched & search.is_in_range(0)
    for index in np.flatnonzero(inside) if inside.sum() <= limits.TIE_SEARCHES else ():
        unmatched[index] = not search.bisect(int(index))
    doubtful = unmatched & search.is_in_range(1) & search.may_have_others(unmatched)
    mixed = search.mixed
    return Followed(search.nearest, unmatched & ~doubtful, doubtful | mixed, mixed)


class _Search:
    """Each value has one bit for each run, and the first bit is the run with no tie tipped."""

    def __init__(
        self, actual: Array, exact: Array, run: Callable[[Tip], Array | None], allowed: Allowance
    ) -> None:
        self._actual, self._exact = widen(actual).reshape(-1), widen(exact).reshape(-1)
        self._shape, self._run, self._allowed = exact.shape, run, allowed
        self.nearest = self._exact.copy()
        self.matches = self._fits(np.arange(exact.size), self._exact).astype(np.uint64)
        self._fits_exact, self.changes = self.matches > 0, np.zeros(exact.size, np.uint64)
        self._low, self._high = self._exact.real.copy(), self._exact.real.copy()
        self._seen: list[Array] = []
        """For each run, its values where the untipped run does not fit."""

    def _fits(self, where: Array, values: Array) -> Array:
        actual = self._actual[where]
        with np.errstate(all="ignore"):
            is_near = np.abs(actual - values) <= self._allowed(where, values)
        return np.asarray(is_near | (actual == values) | (np.isnan(actual) & np.isnan(values)))

    def _values(self, tip: Tip) -> Array:
        result = self._run(tip)
        usable = result is not None and result.shape == self._shape
        return widen(result).reshape(-1) if result is not None and usable else self._exact

    def try_runs(self, count: int) -> None:
        for number in range(len(self._seen), count):
            # All down, all up, and then shares that fill the range between more and more finely.
            up = float(number) if number < 2 else number * (5**0.5 - 1) / 2 % 1
            values = self._values(Tip(number, up, is_gradual=number % 4 == 3))
            changed = (values != self._exact) & ~(np.isnan(values) & np.isnan(self._exact))
            where, bit = np.flatnonzero(changed), np.uint64(2 << number)
            fitting = where[self._fits(where, values[where])]
            self.changes[where] |= bit
            self.matches[~changed & self._fits_exact] |= bit
            self.matches[fitting] |= bit
            with np.errstate(all="ignore"):
                gaps = (np.abs(self._actual[where] - v[where]) for v in (values, self.nearest))
                closer = where[(next(gaps) < next(gaps)) & ~self._fits_exact[where]]
            self.nearest[closer] = values[closer]
            np.fmin(self._low, values.real, out=self._low)
            np.fmax(self._high, values.real, out=self._high)
            self._seen.append(values[~self._fits_exact])

    @property
    def mixed(self) -> Array:
        """The values that each match a run, while those on the same ties match only other runs."""
        where = np.flatnonzero((self.changes != 0) & (self.matches != 0))
        groups = np.unique(self.changes[where], return_inverse=True)[1]
        shared = np.full(where.size, np.iinfo(np.uint64).max, np.uint64)
        np.bitwise_and.at(shared, groups, self.matches[where])
        # A value with several ties can change in the same runs as another, and to other values.
        mask = np.zeros(self._exact.size, bool)
        mask[where] = (shared[groups] == 0) & self._has_one_tie(where)
        return mask

    def _has_one_tie(self, where: Array) -> Array:
        exact = self._exact.real[where]
        return np.asarray((self._low[where] == exact) | (self._high[where] == exact))

    def is_in_range(self, widths: int) -> Array:
        """Whether each value is in the range that the runs span, widened on both sides."""
        with np.errstate(all="ignore"):
            extra, value = widths * (self._high - self._low), self._actual.real
            return np.asarray((self._low - extra <= value) & (value <= self._high + extra))

    def may_have_others(self, among: Array) -> Array:
        """A result that only one run gave suggests that more runs would give still others."""
        seen = np.sort(np.stack(self._seen)[:, among[~self._fits_exact]], 0)
        is_new = np.pad(seen[1:] != seen[:-1], [(1, 1), (0, 0)], constant_values=True)
        mask = np.zeros_like(among)
        mask[among] = (is_new[1:] & is_new[:-1]).any(0)
        return mask

    def bisect(self, index: int) -> bool:
        """Tips one tie after another, from all down to all up, so a count takes every value."""
        where, wanted = np.array([index]), self._actual[index].real
        first, last = (self._values(Tip(0, up, True))[index].real for up in (0.0, 1.0))
        low, high = (0.0, 1.0) if first < last else (1.0, 0.0)
        for _ in range(limits.TIE_SEARCH_STEPS if first != last else 0):
            value = self._values(Tip(0, middle := (low + high) / 2, True))[where]
            if self._fits(where, value)[0]:
                self.nearest[index] = value[0]
                return True
            low, high = (middle, high) if value[0].real < wanted else (low, middle)
        return False
