"""The result of comparing one backend's values with the reference's, and its text."""

import enum
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lockstep import console
from lockstep.compare.tolerance import ANY_FINITE, Tolerance

WITHIN_QUANTISATION = "within quantisation error"


@dataclass(frozen=True)
class Difference:
    """One value that differs."""

    index: tuple[int, ...]
    expected: Any
    actual: Any


class Answer(enum.Enum):
    PASS = "pass"
    FAIL = "fail"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Ruling:
    """The referee's decision on one output."""

    answer: Answer
    """Whether rounding and ties explain every difference."""
    reason: str = ""
    """Why that is unknown and what would settle it, or the lines that follow a failure."""
    reference_error: float | None = None
    backend_error: float | None = None
    allowance: float | None = None
    reference_is_off: bool = False
    index: tuple[int, ...] | None = None
    """The value that the three figures are for. Without one, they are for the whole tensor,
    relative to its size."""
    notes: tuple[str, ...] = ()
    """For an agreement: its ties, or what makes the backend less precise."""
    sharpness: float = 0.0
    wrong: Any = field(default=None, compare=False, repr=False)
    """For a mismatch: a flat mask of the values at fault. `None` means every value that differs."""
    check: str = ""
    """The name of the check that gave the answer."""
    at_fault: tuple[str, ...] = field(default=(), compare=False)
    """The ops that an audit found wrong."""


@dataclass(frozen=True)
class Finding:
    """The comparison of one output, or of one updated variable."""

    path: str
    type: str
    agrees: bool
    problem: str = ""
    """What is wrong, where that is not a matter of single values: its shape, say."""
    unknown: str = ""
    """Why it could not be judged, and then what would settle it. `agrees` is then false."""
    wrong_type: str = ""
    """`shape` or `dtype`, with a `problem`."""
    is_constant: bool = False
    """The reference's output is all zeros or all infinite."""
    tolerance: Tolerance = Tolerance()  # noqa: RUF009 - it is frozen
    total: int = 0
    differing: int = 0
    unit: str = "values"
    misplaced: int = 0
    """How many differences involve NaN or an infinity. No tolerance forgives those."""
    worst: tuple[Difference, ...] = ()
    max_abs: float = 0.0
    max_rel: float = 0.0
    inexact: bool = False
    ruling: Ruling | None = None
    sharpness: float = 0.0
    """For an agreement: the smallest relative fault that would have been caught."""
    by_quality: bool = False
    """It is a quantised program's output, which its signal-to-noise ratio decides."""
    vacuous: str = ""
    """The warning for a comparison that almost any result would have passed."""
    wrong_bits: dict[int, bytes] | None = field(default=None, compare=False, repr=False)
    """One bit for each value, set where its error is more than was allowed. The key is the flat
    index at which a chunk starts, and chunks with no wrong value are left out. It is `None` where
    values were not judged one by one."""

    @property
    def fails(self) -> bool:
        """It was judged, and is wrong."""
        return not (self.agrees or self.unknown)


@dataclass(frozen=True)
class Verdict:
    """One backend against the reference, on one call."""

    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def agrees(self) -> bool:
        return all(finding.agrees for finding in self.findings)

    @property
    def fails(self) -> bool:
        return any(finding.fails for finding in self.findings)

    @property
    def unknown(self) -> str:
        """Why it neither agrees nor fails, and what would settle it. Empty if it does either."""
        reasons = (finding.unknown for finding in self.findings if finding.unknown)
        return "" if self.fails else next(reasons, "")

    @property
    def by_rounding(self) -> bool:
        """It agrees, and the referee was needed to decide that."""
        return self.agrees and any(finding.ruling for finding in self.findings)

    @property
    def agreement(self) -> str:
        """What to call it if it agrees."""
        is_quantised = any(finding.by_quality for finding in self.findings)
        return WITHIN_QUANTISATION if is_quantised else "agrees"

    @property
    def sharpness(self) -> float:
        """Of its least sharp output."""
        return max((finding.sharpness for finding in self.findings), default=0.0)

    def add_sharpness(self, known: dict[str, float], prefix: str = "") -> None:
        """Keeps, for each float output that agrees, the least sharp verdict so far."""
        for finding in (f for f in self.findings if f.agrees and f.inexact):
            key = prefix + finding.path
            known[key] = max(known.get(key, 0.0), float(f"{finding.sharpness:.2g}"))

    @property
    def max_abs(self) -> float:
        return max((finding.max_abs for finding in self.findings), default=0.0)


FINDINGS_SHOWN = 4


def verdict_lines(backend: str, reference: str, verdict: Verdict, width: int = 0) -> list[str]:
    """One backend's part of a message."""
    label = f"  {backend:<{width}}   "
    wrong = sorted((f for f in verdict.findings if not f.agrees), key=lambda f: not f.fails)
    lines = []
    if not wrong:
        rounding = f" (rounding, up to {verdict.max_abs:.1e})" if verdict.by_rounding else ""
        lines.append(f"{label}{verdict.agreement}{rounding}")
    for finding in wrong[:FINDINGS_SHOWN]:
        lines.append(f"{label}{finding.path}  {finding.type}   {headline(finding)}")
        lines += _details(finding, backend, reference)
        lines += [f"    Undecided: {finding.unknown}"] * bool(finding.unknown)
    if rest := [finding.path for finding in wrong[FINDINGS_SHOWN:]]:
        names = ", ".join(rest[:8]) + (", ..." if len(rest) > 8 else "")
        lines.append(f"{label}and {len(rest)} more: {names}")
    return lines + [f"    Note: {note}" for note in verdict.notes]


def headline(finding: Finding) -> str:
    return finding.problem or f"{finding.differing} of {finding.total} {finding.unit} differ"


def _details(finding: Finding, backend: str, reference: str) -> list[str]:
    if finding.problem:
        ruling = finding.ruling if finding.fails else None
        return [f"    {line}" for line in ruling.reason.splitlines()] if ruling else []
    rows = [("index", reference, backend)] + [
        (str(list(sample.index)), show_value(sample.expected), show_value(sample.actual))
        for sample in finding.worst
    ]
    lines = console.table(rows, indent=6)
    if finding.max_abs > 0:
        lines.append(
            f"    Largest error: {finding.max_abs:.2e} absolute, {finding.max_rel:.2e} relative."
        )
    lines.append(f"    {_what_would_pass(finding)}")
    if finding.ruling and finding.fails:
        lines += [f"    {line}" for line in ruling_lines(finding.ruling, reference)]
    return lines


def _what_would_pass(finding: Finding) -> str:
    given = (
        f"Given {finding.tolerance}. "
        if str(finding.tolerance) and finding.tolerance != ANY_FINITE
        else ""
    )
    if finding.tolerance.signed_zeros and not finding.max_abs and not finding.misplaced:
        return "They differ only in the sign of zero, which assert_all_close() ignores."
    if (finding.tolerance.atol or 0) < 0:
        return f"{given}A negative atol never passes."
    if finding.misplaced:
        return f"{given}No tolerance would pass: NaN or an infinity is in a different place."
    if finding.unit != "values":
        fraction = _round_up(finding.differing / finding.total)
        return f"{given}It would pass with mismatch_fraction={fraction}."
    if not finding.inexact:
        return f"{given}Values of this type must be equal."
    relative = f" or rtol={_round_up(finding.max_rel)}" if math.isfinite(finding.max_rel) else ""
    return (
        f"{given}Smallest tolerance that would pass: atol={_round_up(finding.max_abs)}{relative}."
    )


def ruling_lines(ruling: Ruling, reference: str) -> list[str]:
    errors = ""
    if ruling.reference_error is not None:
        where = "relative to the whole" if ruling.index is None else f"at {list(ruling.index)}"
        errors = (
            f"against float64 and {where}, {reference} is off by {ruling.reference_error:.1e} "
            f"and this backend by {ruling.backend_error:.1e}"
        )
    if ruling.answer is Answer.UNKNOWN:
        lines = [f"The referee cannot tell whether this is rounding: {ruling.reason}"]
    elif ruling.answer is Answer.PASS:
        lines = [
            f"This is rounding: {errors}." if errors else "Rounding explains this.",
            *ruling.notes,
        ]
    else:
        allowed = "" if ruling.allowance is None else f" (allowed: {ruling.allowance:.1e})"
        lines = [f"Not rounding: {errors}{allowed}."] if errors else []
        lines += ruling.reason.splitlines()
    if ruling.reference_is_off:
        lines.append(f"The reference, {reference}, is the side that is off.")
    return lines


def _round_up(value: float) -> str:
    """Two significant digits, never below the value, so that the advice really passes."""
    shown = float(f"{value:.1e}")
    if math.isfinite(value) and shown <= value:
        shown += 10.0 ** (int(f"{shown:.1e}".partition("e")[2]) - 1)
    return f"{shown:.2g}"


def show_value(value: Any) -> str:
    """A value with all the digits that tell it from its neighbours, and no more."""
    text = str(value) if isinstance(value, np.generic | list) else repr(value)
    return text if len(text) <= 48 else text[:45] + "..."
