"""What a campaign has learned about one backend, and how that steers the next programs.

Each statement of a program has features: its op, the op with its type, the op with an empty input,
the op after another, and so on. A program that agrees counts for all its features. A failure counts
against those of the statements at fault. So a backend that refuses `erf` in float16 is soon offered
no more of that, and still gets `erf` in float32 and other ops in float16.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.corpus import known
from lockstep.corpus.ops import all_cases

_TRIED_BITS = 1 << 19
"""The features that have agreed are remembered as bits, by their hashes, so memory stays flat."""

ENOUGH_TRIES = 3
"""How often a pair of common ops is tried before it is left to chance. Once is too few, as each op
has several forms and types."""

_CREDIT = {
    **{"op": 0.3, "op type": 0.004, "op shape": 0.05, "pair": 0.02},
    **{"type": 4.0, "shape": 4.0, "after": 8.0},
}
"""For each kind of feature, the successes that it starts with. A broad one takes longer to lose."""

_FIRST_USE = "first use"
"""The kind of feature that counts how often an op is refused when it first gets some type."""

_SLICE = "slice"


def features_of(op: str, dtypes: Iterable[str], shapes: Sequence[Sequence[int]]) -> list[str]:
    """Of an op with inputs of these types and shapes."""
    traits = ["empty"] * any(0 in shape for shape in shapes)
    traits += ["scalar"] * any(not shape for shape in shapes[:1])
    traits += ["many axes"] * any(len(shape) > 4 for shape in shapes)
    typed = [
        f for dtype in dict.fromkeys(dtypes) for f in (f"type:{dtype}", f"op type:{op} {dtype}")
    ]
    return [f"op:{op}", *typed, *(f for t in traits for f in (f"shape:{t}", f"op shape:{op} {t}"))]


def pair_feature(first: str, second: str, feeds: bool) -> str:
    """Of two ops in one program. With `feeds`, the second takes the first's result."""
    return f"pair:{first}>{second}" if feeds else "pair:" + "&".join(sorted([first, second]))


def feeding_features(first: str, second: str) -> list[str]:
    """Of an op that takes another's result. One is for all that follows the first op, so that a
    result which no op can take, such as one of a size that depends on data, is left alone."""
    return [pair_feature(first, second, True), f"after:{first}"]


def slice_feature(op_types: Iterable[str]) -> str:
    """Of the TensorFlow ops that a failure came down to. No statement has it. Triage tries such
    ops first, as many statements may lead to them."""
    return f"{_SLICE}:{'+'.join(sorted({*op_types}))}"


def _bit(feature: str, earlier_tries: int) -> tuple[int, int]:
    """Its byte, and its mask there."""
    byte, bit = divmod(zlib.crc32(f"{feature} {earlier_tries}".encode()) % _TRIED_BITS, 8)
    return byte, 1 << bit


@dataclass
class Experience:
    counts: dict[str, list[int]] = field(default_factory=dict)
    """For a feature: how often it was in a program that agreed, and how often it was at fault."""
    tried: bytearray = field(default_factory=lambda: bytearray(_TRIED_BITS // 8))

    @classmethod
    def from_corpus(cls, backend: str) -> Experience:
        """What the corpus's known failures say about a built-in backend."""
        experience, seen = cls(), set()
        for case in all_cases() if backend in known.BACKENDS else ():
            failing = known.by_case().get(case.name, {})
            shapes = list(case.op.input_shapes(case.shape).values())
            is_folded = backend not in failing and any(0 in shape for shape in shapes)
            if not (case.edge or is_folded or "tf" in failing):
                own = features_of(case.op.name, [case.dtype], shapes)
                own += [f"{_FIRST_USE}:{case.dtype}"] * ((case.op, case.dtype) not in seen)
                seen.add((case.op, case.dtype))
                experience.learn(*(([], own) if backend in failing else (own, [])))
        return experience

    def learn(self, agreed: Iterable[str], blamed: Iterable[str]) -> None:
        for feature in agreed:
            if (tries := self.tries(feature)) < ENOUGH_TRIES:
                byte, mask = _bit(feature, tries)
                self.tried[byte] |= mask
            if feature in self.counts or not feature.startswith("pair:"):
                self.counts.setdefault(feature, [0, 0])[0] += 1
        for feature in blamed:
            self.counts.setdefault(feature, [0, 0])[1] += 1

    def first_uses(self, features: Iterable[str]) -> list[str]:
        """One more feature for each op that has not yet agreed in its type."""
        untried = (f for f in features if f.startswith("op type:") and not self.tries(f))
        return [f"{_FIRST_USE}:{feature.rpartition(' ')[2]}" for feature in untried]

    def risk(self, features: Iterable[str]) -> float:
        """About how likely the backend is to refuse an op among these that is new to it."""
        counts = (self.counts.get(f, (0, 0)) for f in features if f.startswith(_FIRST_USE))
        return sum((blamed + 0.3) / (agreed + blamed + 2) for agreed, blamed in counts)

    def failed_slices(self) -> list[set[str]]:
        parts = (feature.partition(":") for feature in self.counts)
        return [{*ops.split("+")} for kind, _, ops in parts if kind == _SLICE]

    def tries(self, feature: str) -> int:
        """How often it has agreed, up to `ENOUGH_TRIES`."""
        for tries in range(ENOUGH_TRIES):
            byte, mask = _bit(feature, tries)
            if not self.tried[byte] & mask:
                return tries
        return ENOUGH_TRIES

    def chance(self, features: Iterable[str]) -> float:
        """How likely a statement with these features is to be kept. It is never quite zero."""
        lowest = 1.0
        for feature in features:
            agreed, blamed = self.counts.get(feature, (0, 0))
            if blamed and not feature.startswith(_FIRST_USE):
                credit = agreed + _CREDIT[feature.partition(":")[0]]
                lowest = min(lowest, credit / (credit + blamed * min(blamed + 1, 12)))
        return lowest

    def copy(self) -> Experience:
        return Experience({name: own[:] for name, own in self.counts.items()}, self.tried[:])

    def to_json(self, blamed_only: bool = False) -> dict[str, Any]:
        """A job needs no counts for the features that were never at fault."""
        counts = {
            name: own
            for name, own in self.counts.items()
            if own[1] or not blamed_only or name.startswith(_FIRST_USE)
        }
        return {"counts": counts, "tried": base64.b64encode(self.tried).decode()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Experience:
        counts = {name: [int(a), int(b)] for name, (a, b) in data["counts"].items()}
        tried = bytearray(base64.b64decode(data["tried"]))
        if len(tried) != _TRIED_BITS // 8 or any(
            n.partition(":")[0] not in (*_CREDIT, _FIRST_USE, _SLICE) for n in counts
        ):
            raise ValueError("what it learned is cut short or changed")
        return cls(counts, tried)
