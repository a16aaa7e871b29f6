"""Judges a quantised output part by part, as one ratio for all of it hides a part of small range.

A part is a piece that a Concat joined, or a channel: one place on one axis. It is wrong if its
error is far more than the file's own rounding explains. It is lost if the error drowns its signal.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lockstep.arrays import Array

LEAST_CHANNEL_SNR, LEAST_PIECE_SNR = 6.0, 12.0
"""In dB. A part below its limit is lost, if it is also clearly worse than the whole."""

_WRONG_CHANNEL, _WRONG_SMALL_CHANNEL = 25.0, 1000.0
"""A channel's error is too large at this many times the largest that rounding gives any channel of
its piece, and at this many times what rounding gives the channel itself."""

_GOOD_SNR, _USUAL_SNR = 40.0, 20.0
"""A channel above the first is never wrong, nor a small channel above the second."""

_FEW, _WIDE = 8, 16
"""With fewer values a part has no variance to speak of. From this many channels, an output is
taken for features or classes, of which a few may rightly be faint."""

SLIGHT = 0.02
"""Of a probability, or of the range of a ReLU's features: an error that a rare class or a rarely
active feature may have, though it is larger than their own values."""

_CLEAR = 0.1
"""On the same scale. A channel whose highest or lowest value is off by this much is not faint,
however rarely it is active."""

_SETTLE = "State the quality that you need, such as --min_cosine or --min_top_k, to settle it."


@dataclass(frozen=True)
class AxisFacts:
    """What a file says about one axis of an output."""

    noise: Sequence[float]
    """For each place, the mean squared error that rounding gives. Empty if that is not known."""
    pieces: Sequence[int]
    names: Sequence[str]
    """Of the pieces. A name is empty where no Concat made it."""
    step: float


@dataclass(frozen=True)
class Problem:
    text: str
    is_certain: bool = True
    is_piece: bool = False


def chance_margin(draws: float) -> float:
    """In dB: how far an honest error, made of this many draws, can exceed its mean."""
    return 4 + 10 * math.log10(1 + 4.4 / math.sqrt(draws) + 6 / draws)


class Axis:
    """Sums for each place on one axis of an output, over all samples."""

    def __init__(self, axis: int, size: int, is_batch: bool) -> None:
        self.axis, self.size, self.is_batch = axis, size, is_batch
        self.sums = np.zeros((5, size))
        """The count of values and of those that are not zero, and the sums of the values, their
        squares and their squared errors."""
        self.least, self.most = np.full((2, size), np.inf), np.full((2, size), -np.inf)
        """Of the reference, and of the file."""
        self.facts: AxisFacts | None = None

    def add(self, expected: Array, actual: Array, finite: Array) -> None:
        """Both are zero where they were not `finite`."""
        others = tuple(n for n in range(expected.ndim) if n != self.axis)
        terms = finite, expected != 0, expected, expected**2, (expected - actual) ** 2
        self.sums += [term.sum(others) for term in terms]
        self.least = np.minimum(self.least, [side.min(others) for side in (expected, actual)])
        self.most = np.maximum(self.most, [side.max(others) for side in (expected, actual)])

    def problems(self, min_snr: float | None) -> Iterator[Problem]:
        """A stated `min_snr` accepts errors beyond rounding, so only a ruined part fails then."""
        facts = self.facts or AxisFacts((), [0] * self.size, [""], 0.0)
        expected = np.array(facts.noise)
        cap = math.inf if min_snr is None else min(min_snr, LEAST_PIECE_SNR)
        for number, name in enumerate(facts.names):
            places = np.flatnonzero(np.array(facts.pieces) == number)
            own = expected[places] if expected.size else None
            if name:
                found = self._piece(places, f"{self._label(places)}, {name},", own, cap)
                yield from (replace(problem, is_piece=True) for problem in found)
            if places.size > 1 and not self.is_batch:
                yield from self._channels(places, own, cap)

    def _piece(
        self, places: Array, label: str, expected: Array | None, cap: float
    ) -> Iterator[Problem]:
        sums = self.sums[:, places].sum(1)
        count, active, *_, errors = sums
        signal, whole = _signal(sums), self.sums.sum(1)
        snr, noise = _decibels(signal, errors), errors / max(count, 1)
        is_flat = np.ptp([self.least[1, places], self.most[1, places]]) == 0
        is_worse = snr < _decibels(_signal(whole), whole[4]) - _spread(active)
        if snr < min(LEAST_PIECE_SNR, cap) and (is_worse or (is_flat and active >= 2 * _FEW)):
            step = self.facts.step if self.facts else 0
            text = f"the piece {label} {self._state(places, snr)}"
            if step and np.ptp([self.least[0, places], self.most[0, places]]) < 16 * step:
                text += f". The joined tensor has steps of {step:.3g}: make the piece an output"
            is_faint = self.least[0, places].min() >= 0 and self.most[0, places].max() < SLIGHT
            if count < _FEW and not is_flat:
                yield Problem(f"{text}. It has too few values to judge. Add samples.", False)
            elif is_faint and 0 < step < SLIGHT:
                yield Problem(f"{text}. Use inputs that make its values larger.", False)
            elif active >= _FEW or active == count:
                yield Problem(text)
        elif expected is not None and snr < min(2 * _GOOD_SNR, cap):
            margin = 3 + chance_margin(max(min(count, 4 * places.size), 1))
            if _decibels(noise, expected.mean()) > margin and active >= _FEW:
                fair = _decibels(signal, expected.mean() * count)
                yield Problem(f"the piece {label} {self._state(places, snr, fair)}")

    def _channels(self, places: Array, expected: Array | None, cap: float) -> Iterator[Problem]:
        sums, least, most = self.sums[:, places], self.least[:, places], self.most[:, places]
        count, active, *_, errors = sums
        signal, noise = _signal(sums), errors / np.maximum(count, 1)
        snr = _decibels(signal, errors)
        others = _decibels(signal.sum() - signal, errors.sum() - errors)
        is_wide, largest = places.size >= _WIDE, max(most[0].max(), -least[0].min())
        # Probabilities share one scale, and so do a ReLU's features and a saturated tanh's.
        shares_scale = ((least[0].min() >= 0) | (np.minimum(abs(least[0]), abs(most[0])) > 0.5)) & (
            largest <= 1 + 1e-6
        )
        scale = np.where(shares_scale, 1, largest)
        is_clear = np.maximum(np.ptp(least, axis=0), np.ptp(most, axis=0)) > _CLEAR * scale
        shares_scale |= is_wide & (least[0] == 0)
        has_signal = signal > count * (1e-7 * largest) ** 2
        if expected is not None:
            wrong = (noise > _WRONG_CHANNEL * expected.max()) & (snr < _GOOD_SNR)
            is_small = ~shares_scale & has_signal & (active >= _FEW) & (snr < _USUAL_SNR)
            wrong |= is_small & (noise > _WRONG_SMALL_CHANNEL * expected)
            wrong &= snr < cap
            if wrong.any():
                fair = _decibels(signal[wrong].sum(), (expected * count)[wrong].sum())
                yield Problem(self._of_channels(places[wrong], snr[wrong].min(), fair))
        is_flat = (most[1] == least[1]) & (active >= 2 * _FEW) & (others > 10)
        lost = (snr < min(LEAST_CHANNEL_SNR, cap)) & ((snr < others - _spread(active)) | is_flat)
        is_slight = shares_scale & (noise < (SLIGHT * scale) ** 2) & ~is_clear
        lost &= ~is_slight & has_signal
        if (judged := lost & (active >= _FEW)).any():
            text = self._of_channels(places[judged], snr[judged].min())
            is_certain = judged.sum() * _WIDE >= places.size or (judged & is_flat & is_clear).any()
            faint = f". So few faint channels may not matter. {_SETTLE}"
            yield Problem(text + faint * (not is_certain), bool(is_certain))
        elif (few := lost & (count < _FEW)).sum() * (4 if is_wide else _WIDE) >= places.size:
            text = self._of_channels(places[few], snr[few].min())
            yield Problem(f"{text}. There are too few values to judge. Add samples.", False)

    def _of_channels(self, places: Array, snr: float, fair: float | None = None) -> str:
        which = f"the part {self._label(places)}"
        return f"{which} {self._state(places, snr, fair)}"

    def _label(self, places: Array) -> str:
        runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
        texts = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
        return f"at {', '.join(texts[:6] + ['...'] * (len(texts) > 6))} of axis {self.axis}"

    def _state(self, places: Array, snr: float, fair: float | None = None) -> str:
        least, most = self.least[:, places].min(1), self.most[:, places].max(1)
        own = f"the reference runs from {least[0]:.3g} to {most[0]:.3g}"
        if least[1] == most[1]:
            return f"is dead: it is always {least[1]:.3g}, and {own}"
        if fair is not None:
            return f"has an SNR of {snr:.1f} dB, where rounding would leave {fair:.1f} dB"
        return f"has lost its signal: its SNR is {snr:.1f} dB, and {own}"


def _signal(sums: Array) -> Array:
    """The sum of squares about the mean. For a few values, or equal ones, it is about zero."""
    count, _, total, squares, _ = sums
    about_mean = squares - total**2 / np.maximum(count, 1)
    varies = (count >= _FEW) & (about_mean > 1e-12 * squares)
    return np.asarray(np.where(varies, about_mean, squares))


def _spread(count: Array) -> Array:
    """In dB: how far below the whole's ratio a part's can be by chance, with this many values."""
    count = np.maximum(count, 1)
    return np.asarray(6 + 10 * np.log10(1 + 8 / np.sqrt(count) + 200 / count))


def _decibels(signal: Array | float, noise: Array | float) -> Any:
    with np.errstate(all="ignore"):
        return np.where(np.equal(noise, 0), np.inf, 10 * np.log10(np.divide(signal, noise)))[()]
