"""The result of comparing one backend's values with the reference's."""

from dataclasses import dataclass, field
from typing import Any

from lockstep.compare.tolerance import Tolerance


@dataclass(frozen=True)
class Sample:
    """One value that differs."""

    index: tuple[int, ...]
    expected: Any
    actual: Any


@dataclass(frozen=True)
class Ruling:
    """What the float64 referee made of one output."""

    rounding: bool | None
    """Whether rounding explains every difference. `None` where the referee could not say."""
    reason: str = ""
    """Why it could not say, or what is unusual about its answer."""
    reference_error: float | None = None
    backend_error: float | None = None
    allowance: float | None = None
    """The three figures are for the value that is worst against its allowance."""
    reference_is_off: bool = False


@dataclass(frozen=True)
class Finding:
    """The comparison of one output, or of one updated variable."""

    path: str
    type: str
    agrees: bool
    problem: str = ""
    """A difference of shape or dtype, which leaves no values to compare."""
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
    worst: tuple[Sample, ...] = ()
    max_abs: float = 0.0
    max_rel: float = 0.0
    inexact: bool = False
    ruling: Ruling | None = None
    vacuous: str = ""
    """Why this comparison could hardly have failed."""
    wrong_bits: dict[int, bytes] | None = field(default=None, compare=False, repr=False)
    """One bit for each value, set where its error is more than was allowed. The key is the flat
    index at which a chunk starts, and chunks with no wrong value are left out. It is `None` where
    values were not judged one by one."""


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
    def by_rounding(self) -> bool:
        """It agrees, and it took the referee to say so."""
        return self.agrees and any(f.ruling and f.ruling.rounding for f in self.findings)

    @property
    def max_abs(self) -> float:
        return max((finding.max_abs for finding in self.findings), default=0.0)
