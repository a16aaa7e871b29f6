"""What a campaign finds, and when two failures are the same finding. It needs no TensorFlow."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep.backends.registry import family_of
from lockstep.corpus.ops import read_data
from lockstep.outcome import Signature, Stage
from lockstep.record.folders import safe_name

RESULTS = "agreed", "failed", "undecided", "refused", "invalid", "lost"
AGREED, FAILED, UNDECIDED, REFUSED, INVALID, LOST = RESULTS
"""What becomes of a program. It is undecided if its result could not be judged, invalid if
TensorFlow gives no result for it, and lost if its job died or met a bug of Lockstep's."""

WRONG, CRASH, HANG, UNSUPPORTED = KINDS = "wrong result", "crash", "hang", "unsupported"
"""In the order in which they are listed."""

FLAKY, NARROW = "flaky", "narrow integers between ops"
"""Traits that say more than a failure's ops do. One comes and goes, as a race does. The other needs
8-bit or 16-bit integers to pass from op to op in IREE's interpreter, whose registers are wider."""

_ALIKE = (
    "MatMul BatchMatMulV2 BatchMatMulV3 Einsum",
    "Max Min",
    "Sum Mean",
    "Maximum Minimum",
    "ArgMax ArgMin",
    "Less LessEqual Greater GreaterEqual",
    "Equal NotEqual",
    "Pad PadV2",
    "SelectV2 Select",
    "Split SplitV",
    "While StatelessWhile",
    "If StatelessIf",
    "Case StatelessCase",
    "MaxPool MaxPool3D",
    "AvgPool AvgPool3D",
    "RFFT RFFT2D",
    "TensorScatterMax TensorScatterMin",
    "UnsortedSegmentMax UnsortedSegmentMin",
    "AssignAddVariableOp AssignSubVariableOp",
)
_FAMILIES = {op: family.split()[0] for family in _ALIKE for op in family.split()}
"""Ops that backends implement with the same code count as the first of their family."""


def kind_of(stage: Stage) -> str:
    return {Stage.MISMATCH: WRONG, Stage.CRASH: CRASH, Stage.TIMEOUT: HANG}.get(stage, UNSUPPORTED)


def key_of(compiler: str, signature: Signature, ops: Sequence[str], trait: str) -> str:
    """Equal for failures that are taken to be one bug.

    `compiler` is shared by backends that share their code, and `trait` is the kind of values that
    the failure needs. A crash's stack, or a refusal's words, says more than the ops that reach it.
    """
    kept = [op for op in ops if op != "StopGradient" and not op.startswith("TensorList")] or ops
    families = "+".join(sorted({_FAMILIES.get(op, op) for op in kept}))
    if signature.compiler_pass:
        parts = [signature.signal, *signature.frames[:1], signature.compiler_pass]
    elif kind_of(signature.stage) == UNSUPPORTED:
        parts = [signature.kind, families]
    else:
        parts = [trait] if trait in (FLAKY, NARROW) else [trait, families]
    return " | ".join([compiler, str(signature.stage), *filter(None, parts)])


@dataclass
class Finding:
    key: str
    backend: str
    stage: str
    index: int
    """Of the backend's program that the bundle comes from."""
    ops: list[str]
    """The types of the TensorFlow ops that are left after reducing."""
    error: str = ""
    """The backend's error, or the mismatch, in one line."""
    options: dict[str, Any] = field(default_factory=dict)
    """Options other than the backend's own that it needs."""
    cell: dict[str, Any] = field(default_factory=dict)
    """What the report page shows of it."""
    bundle: str = ""
    """Its folder, inside the campaign's. Empty if there was no room for it."""
    seen: dict[str, int] = field(default_factory=dict)
    """How many programs showed it, on each backend."""
    other_ops: list[list[str]] = field(default_factory=list)
    """The ops of the first few other failures that were put with it."""

    @property
    def kind(self) -> str:
        return kind_of(Stage(self.stage))

    @property
    def rank(self) -> tuple[int, int, str]:
        """The lowest is kept: the fewest ops, and then the earliest. One with no slice is last."""
        return len(self.ops) or 1 << 30, self.index, self.backend

    @property
    def name(self) -> str:
        """It depends on the key alone, so it is the same in every campaign."""
        compiler, *_, last = self.key.split(" | ")
        digest = hashlib.sha256(self.key.encode()).hexdigest()[:6]
        return safe_name(f"{compiler[:24]}-{self.kind.split()[0]}-{last[-40:]}") + f"-{digest}"

    @property
    def known_as(self) -> str:
        """What docs/evidence/bugs.md says of it, if it has it on every backend that showed it."""
        entry = known_bugs().get(self.key)
        listed = entry["backends"] if entry else ()
        is_known = all(name in listed or family_of(name) in listed for name in self.seen)
        return entry["bug"] if entry and is_known else ""


@functools.cache
def known_bugs() -> Mapping[str, Mapping[str, Any]]:
    """For each key, its entry in known_findings.toml."""
    entries = read_data("known_findings.toml").get("finding", ())
    return {key: entry for entry in entries for key in entry["keys"]}
