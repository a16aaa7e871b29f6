"""What a call on one backend yields: values, or a failure with a stage."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from lockstep.arrays import Array

State = Mapping[str, Array]
"""A module's variables by name. The arrays are read-only, so identity means "unchanged"."""


class Stage(enum.StrEnum):
    UNAVAILABLE = "unavailable"
    IMPORT = "import"
    COMPILE = "compile"
    RUN = "run"
    CRASH = "crash"
    TIMEOUT = "timeout"
    MISMATCH = "mismatch"


@dataclass(frozen=True)
class Failure:
    """Why a backend produced no result."""

    stage: Stage
    summary: str
    log: str = ""
    op: str | None = None
    """The TensorFlow op at fault, with its type and source line, where the error names one."""
    evidence: Path | None = None
    """A scratch folder of files that explain the failure. A bundle takes a copy."""
    reproduce: tuple[str, ...] = ()
    """A command that shows the failure again when it is run in a copy of `evidence`."""
    error: BaseException | None = field(default=None, compare=False, repr=False)
    """TensorFlow's own exception, when it raised in this process."""


@dataclass(frozen=True)
class Outcome:
    """One call on one backend."""

    outputs: tuple[Array, ...] = ()
    updates: State = field(default_factory=dict)
    """The new values of the variables that the function may write."""
    failure: Failure | None = None
    notes: tuple[str, ...] = ()
    """How it ran, where a backend can run in more than one way."""
    precomputed: bool = False
    """Baked-in arguments left the backend nothing to compute."""
    hides_variables: bool = False
    """A shipped file keeps its variables to itself, so only its outputs can be compared."""
    route: str = ""
    """For IREE: `static` or `dynamic` shapes."""
