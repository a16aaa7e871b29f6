"""The tolerances that users state, and which of them governs an output."""

from __future__ import annotations

import dataclasses
import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep.arrays import dtype_name, dtype_named
from lockstep.errors import UsageError, unknown

LIMITS = ("rtol", "atol", "max_ulps", "mismatch_fraction", "top_k", "signed_zeros")
_SELECTORS = ("output", "backend", "dtype")


@dataclass(frozen=True, kw_only=True)
class Tolerance:
    """Limits, and the values that they apply to. What is `None` is not stated.

    Attributes:
        rtol, atol: A float agrees if `|backend - reference| <= atol + rtol * |reference|`.
        max_ulps: A float also agrees if it is at most this many representable values away.
        mismatch_fraction: This share of an output's values (of its rows, with `top_k`) may differ.
        top_k: The k largest values along the last axis must sit at the same indices.
        signed_zeros: +0 and -0 count as different.
        output: An output's path (`out["logits"]`, or just `logits`), or a variable's name.
            It covers everything beneath that path.
        backend, dtype: Apply only on this backend, or to values of this type.
    """

    rtol: float | None = None
    atol: float | None = None
    max_ulps: int | None = None
    mismatch_fraction: float | None = None
    top_k: int | None = None
    signed_zeros: bool | None = None
    output: str | None = None
    backend: str | None = None
    dtype: Any = None

    def __post_init__(self) -> None:
        self._check("rtol", numbers.Real, 0, math.inf, "a finite number, zero or more")
        self._check("atol", numbers.Real, -math.inf, math.inf, "a finite number")
        self._check("max_ulps", numbers.Integral, 0, 2**62, "a whole number, zero or more")
        self._check("mismatch_fraction", numbers.Real, 0, 1, "at least 0 and below 1")
        self._check("top_k", numbers.Integral, 1, math.inf, "a whole number, one or more")
        if not isinstance(self.signed_zeros, bool | None):
            raise UsageError(f"signed_zeros must be true or false, not {self.signed_zeros!r}.")
        for name in ("output", "backend"):
            if not isinstance(getattr(self, name), str | None):
                raise UsageError(f"{name} must be text, not {getattr(self, name)!r}.")
        if self.dtype is not None:
            try:
                dtype = dtype_named(getattr(self.dtype, "name", self.dtype))
            except (TypeError, ValueError):
                raise UsageError(f"dtype {self.dtype!r} is no type such as 'float16'.") from None
            object.__setattr__(self, "dtype", dtype_name(dtype))

    def _check(self, name: str, kind: type, low: float, high: float, wanted: str) -> None:
        value = getattr(self, name)
        if value is None:
            return
        number: Any = value
        if isinstance(value, bool) or not isinstance(value, kind) or not low <= number < high:
            raise UsageError(f"{name} must be {wanted}, not {value!r}.")
        object.__setattr__(self, name, int(number) if kind is numbers.Integral else float(number))

    @classmethod
    def from_json(cls, data: Mapping[str, Any], origin: str) -> Tolerance:
        try:
            for key in data:
                if key not in LIMITS + _SELECTORS:
                    raise UsageError(unknown("key", key, LIMITS + _SELECTORS))
            return cls(**data)
        except UsageError as error:
            raise UsageError(f"{origin}: {error}") from None

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in dataclasses.asdict(self).items() if value is not None}

    @property
    def bounds_values(self) -> bool:
        """Whether the user said how far a float may be off, which overrules the referee."""
        return self.rtol is not None or self.atol is not None or self.max_ulps is not None

    def covers(self, path: str) -> bool:
        if self.output is None:
            return True
        wanted = _keys(self.output)
        return _keys(path)[: len(wanted)] == wanted or _keys(path)[1 : len(wanted) + 1] == wanted

    def __str__(self) -> str:
        return ", ".join(
            f"{name}={getattr(self, name):g}"
            for name in LIMITS[:-1]
            if getattr(self, name) is not None
        )


EXACT = Tolerance(rtol=0, atol=0, signed_zeros=True)
ANY_FINITE = Tolerance(rtol=0, atol=1e300)
"""Checks only types, integers, and the places of NaN and infinities."""
_UNSTATED = Tolerance()

Rules = Sequence[Sequence[Tolerance]]
"""Tolerances by level, weakest first: the config file, the class, the call."""


def _keys(path: str) -> list[str]:
    return re.findall(r"""[^\[\]."'\s]+""", path)


def as_tolerances(value: Tolerance | Iterable[Tolerance] | None) -> tuple[Tolerance, ...]:
    if value is None:
        return ()
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    rules = tuple(item for item in items if isinstance(item, Tolerance))
    if len(rules) < len(items):
        raise UsageError(
            "tolerances takes a list of tf_test_utils.Tolerance, such as "
            f'[Tolerance(rtol=1e-3, output="logits")], not {value!r}.'
        )
    return rules


def governing(
    rules: Rules, path: str, backend: str, dtype: str, is_output: bool = True
) -> Tolerance:
    """Merges the rules that match, limit by limit.

    A stronger level wins. Within a level the rule with more selectors wins, then the later one.
    """
    limits: dict[str, Any] = {}
    for level in rules:
        for rule in sorted(level, key=_specificity):
            if rule.backend in (None, backend) and rule.dtype in (None, dtype):
                if rule.covers(path):
                    limits.update({k: v for k, v in rule.to_json().items() if k in LIMITS})
    if not is_output:
        limits.pop("top_k", None)  # Ranking a variable's values would leave them all but unchecked.
    return Tolerance(**limits) if limits else _UNSTATED


def _specificity(rule: Tolerance) -> tuple[int, int]:
    selectors = sum(getattr(rule, name) is not None for name in _SELECTORS)
    return selectors, len(_keys(rule.output or ""))
