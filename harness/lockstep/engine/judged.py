"""A run with a verdict for each backend."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from lockstep.compare.tolerance import Tolerance
from lockstep.compare.verdict import Verdict
from lockstep.engine import judging
from lockstep.engine.runners import Run
from lockstep.errors import UsageError, unknown
from lockstep.outcome import Signature, Stage


@dataclass(frozen=True, eq=False, repr=False)
class Judged(Run):
    """Making one judges the run, so `dataclasses.replace` judges again. Reading one runs nothing.

    A backend's outcome becomes a failure if its device is lost while that is being judged.
    """

    expected: Collection[str] = ()
    """The backends whose failure a test's marker expects."""
    uncounted: Collection[str] = ()
    """Those that disagree so far, in a test that ended before it could state a tolerance."""
    _verdicts: Mapping[str, Verdict] = field(init=False)

    def __post_init__(self) -> None:
        vars(self)["outcomes"] = dict(self.outcomes)
        vars(self)["_verdicts"] = verdicts = judging.judge(self)
        self.status.unverified.difference_update(verdicts)
        self.status.unverified.update(n for n, verdict in verdicts.items() if not verdict.agrees)

    @functools.cached_property
    def verdicts(self) -> Mapping[str, Verdict]:
        """One for each backend that gave a result, if the reference gave one too."""
        return self._verdicts

    def with_tolerances(self, tolerances: Sequence[Tolerance], inherit: bool = True) -> Self:
        """The same outcomes, judged by these tolerances on top of its own, or in their place."""
        rules = self.rules_with(tolerances, inherit)
        return self if rules == list(self.rules) else dataclasses.replace(self, rules=rules)

    def excusing(self, expected: Collection[str], uncounted: Collection[str] = ()) -> Self:
        """The same verdicts, with these backends left out of `failed`."""
        vars(other := copy.copy(self)).update(expected=expected, uncounted=uncounted)
        return other

    def of_one(self, backend: str) -> Self:
        """The same verdict, with every other backend left out."""
        other, kept = copy.copy(self), (self.reference, backend)
        vars(other).pop("verdicts", None)
        vars(other)["outcomes"] = {name: self.outcomes[name] for name in kept}
        vars(other)["_verdicts"] = {n: own for n, own in self._verdicts.items() if n == backend}
        return other

    def stage(self, backend: str) -> Stage | None:
        """Where the backend failed, or `None` if it did not."""
        if backend not in self.outcomes:
            raise UsageError(unknown("backend", backend, self.outcomes))
        if failure := self.outcomes[backend].failure:
            return failure.stage
        return Stage.MISMATCH if (own := self.verdicts.get(backend)) and own.fails else None

    @property
    def failed(self) -> dict[str, str]:
        """For each backend that failed, the stage at which it did."""
        left_out = {*self.expected, *self.uncounted}
        stages = ((name, self.stage(name)) for name in self.outcomes if name not in left_out)
        return {name: str(stage) for name, stage in stages if stage}

    @property
    def undecided(self) -> dict[str, str]:
        """For each backend that could not be judged: why, and what would settle it."""
        verdicts = ((n, v) for n, v in self.verdicts.items() if n not in self.uncounted)
        return {name: verdict.unknown for name, verdict in verdicts if verdict.unknown}

    def signature(self, backend: str) -> Signature | None:
        if not (stage := self.stage(backend)):
            return None
        if stage is not Stage.MISMATCH:
            return self.failure_signature(backend)
        return Signature(stage, backend, judging.mismatch_kind(self.verdicts[backend]))

    @property
    def warnings(self) -> list[str]:
        """Why an agreement proves little, such as an output that is all zeros."""
        agreeing = (verdict for verdict in self.verdicts.values() if verdict.agrees)
        return list(dict.fromkeys(text for verdict in agreeing for text in verdict.warnings))

    @property
    def agrees(self) -> bool:
        """Whether every backend was judged and passed. With `strict`, a warning fails too."""
        vacuous = self.runners.settings.strict and self.warnings
        return bool(self.verdicts) and not (self.failed or self.undecided or vacuous)

    def __bool__(self) -> bool:
        """`assert result` would otherwise always pass."""
        return self.agrees
