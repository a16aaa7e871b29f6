"""What a call on one backend yields: values, or a failure with a stage."""

from __future__ import annotations

import enum
import re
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
class Signature:
    """What makes two failures the same one. It holds nothing that changes as a program shrinks."""

    stage: Stage
    backend: str = ""
    kind: str = ""
    """For a mismatch: `shape`, `dtype`, `nan` or `value`. For an error: its opening words."""
    signal: str = ""
    compiler_pass: str = ""
    frames: tuple[str, ...] = ()
    """The innermost functions on the stack of a crash."""

    @classmethod
    def of_error(cls, stage: Stage, text: str) -> Signature:
        """From a compiler's or a runtime's own error, less its numbers, types and names."""
        return cls(stage, kind=re.sub(r"\d+|<.*", "", re.split(r": |\(", text)[0])[:70])

    @classmethod
    def of_crash(cls, signal: str, log: str) -> Signature:
        """From what a process printed as it died: LLVM's stack dump, or else Python's."""
        native = re.findall(r"^ *#\d+ 0x[0-9a-f]+ (?:\w+ )?([A-Za-z_][\w:]*)", log, re.MULTILINE)
        frames = [name for name in native if not re.match("llvm::sys::|SignalHandler", name)]
        dump = "".join(re.split(r"Current thread|Stack \(most recent", log, maxsplit=1)[1:])
        frames = frames or re.findall(r'^  File ".*", line \d+ in (\S+)', dump, re.MULTILINE)
        running = re.search(r"(\w+Pass)(?:::runOnOperation|` on )", log)
        return cls(Stage.CRASH, "", "", signal, running[1] if running else "", tuple(frames[:3]))


@dataclass(frozen=True)
class Failure:
    """Why a backend produced no result."""

    stage: Stage
    summary: str
    log: str = ""
    op: str | None = None
    """The name of the op that the error blames, if it blames one."""
    evidence: Path | None = None
    """A scratch folder of files that explain the failure. A bundle takes a copy."""
    reproduce: tuple[str, ...] = ()
    """A command that shows the failure again when it is run in a copy of `evidence`."""
    signature: Signature | None = None
    """`None` where the stage says all that is known."""
    error: BaseException | None = field(default=None, compare=False, repr=False)
    """The exception of the model's own source, if that does not take the inputs."""
    lacks_memory: bool = False
    """Lockstep stopped the worker before the system would have."""


@dataclass(frozen=True)
class Outcome:
    """One call on one backend."""

    outputs: tuple[Array, ...] = ()
    updates: State = field(default_factory=dict)
    """The new values of the variables that the function may write."""
    failure: Failure | None = None
    notes: tuple[str, ...] = ()
    """How it ran, where a backend can run in more than one way."""
    known_limits: tuple[str, ...] = ()
    """Limits of the device that could explain a wrong result."""
    cautions: tuple[str, ...] = ()
    """Warnings for whoever ships the file. They cast no doubt on the verdict."""
    scheme: str = ""
    """How the program is quantised, if it is."""
    untested: str = ""
    """Why the result says nothing about the backend, and what would change that."""
    precomputed: bool = False
    """All its arguments became constants, which left the backend nothing to compute."""
    hides_variables: bool = False
    """A shipped file does not expose its variables, so only its outputs can be compared."""
    earlier_calls: int | None = None
    """For a file that holds its variables: how many calls in a row it had had before this one."""
    route: str = ""
    """For IREE: `static` or `dynamic` shapes."""
    route_text: str = ""
    """How the function reached the backend, and where that differs from a deployment."""
    places: tuple[tuple[int, tuple[int, ...] | None], ...] = ()
    """For each output: which of a shipped file's results that is, and how it was transposed."""
    stands_in: bool = False
    """The backend would convert the model's own files, but got Lockstep's copy of the function."""
    ops_on_xla: tuple[str, ...] = ()
    """The types of the StableHLO ops that the reference has no kernel for, and gave to XLA."""
