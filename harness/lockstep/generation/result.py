"""What `compare_generation` returns."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from lockstep import console
from lockstep.comparison import Comparison
from lockstep.diagnose.explanation import Locations
from lockstep.errors import BackendError, MismatchError, UndecidedError
from lockstep.outcome import Stage
from lockstep.run_state import run_state


@dataclass
class Steps:
    """How one backend generated. Steps are counted from 1, which is the one after the prompt."""

    first_difference: int | None = None
    """The first step at which it would have chosen another token than the reference."""
    token: int | None = None
    """That other token."""
    is_tie: bool = False
    """Whether the two tokens' scores are so near that rounding explains the choice."""
    top_1_agreement: float = 0.0
    kl_divergence: float = 0.0
    """The mean over the steps that it ran, in nats."""
    failed: str = ""
    """The stage, as in `Comparison.failed`."""
    undecided: str = ""
    step: int | None = None
    """The step that failed, or that could not be judged."""
    comparison: Comparison | None = field(default=None, repr=False)
    """Of that step, or of all the steps together if they agree. A candidate has none."""
    shortfall: str = ""
    """The limit on its quality that it misses."""

    @property
    def verdict(self) -> str:
        where = f" at step {self.step}" * bool(self.step)
        if self.failed or self.undecided:
            return f"FAILS{where}: {self.failed}" if self.failed else f"undecided{where}"
        return "passes" if self.comparison is None else "agrees"


@dataclass(frozen=True, repr=False)
class Generation:
    """The result of `compare_generation`. See docs/guides/generation.md."""

    reference: str
    tokens: Sequence[int]
    """Those that the reference chose, which every backend was then fed."""
    backends: Mapping[str, Steps]
    route: str
    seconds: Mapping[str, float]
    """Spent on `generating`, compiling included, and on `judging`."""

    @property
    def failed(self) -> dict[str, str]:
        return {name: own.failed for name, own in self.backends.items() if own.failed}

    @property
    def undecided(self) -> dict[str, str]:
        return {name: own.undecided for name, own in self.backends.items() if own.undecided}

    @property
    def agrees(self) -> bool:
        judged = (own.comparison for own in self.backends.values() if own.comparison is not None)
        return bool(self.backends) and not (self.failed or self.undecided) and all(judged)

    def __bool__(self) -> bool:
        return self.agrees

    def assert_all_close(self) -> Self:
        __tracebackhide__ = True
        if self.agrees:
            return self
        kind = MismatchError if self.failed else UndecidedError
        is_broken = set(self.failed.values()) - {Stage.MISMATCH}
        raise run_state.raising((BackendError if is_broken else kind)(str(self)))

    def locate(self) -> Locations:
        """Finds the op at fault in each backend's failing step."""
        failing = ((n, own.comparison) for n, own in self.backends.items() if own.failed)
        return Locations({n: one.locate(n).by_backend[n] for n, one in failing if one is not None})

    def _figures(self, own: Steps) -> Sequence[str]:
        if own.step == 1 and own.failed not in ("", Stage.MISMATCH):
            return "-", "-", "-"
        choice = "none"
        if step := own.first_difference:
            tie = "a tie" if own.is_tie else "not a tie"
            choice = f"step {step}: {own.token} for {self.tokens[step - 1]}, {tie}"
        return choice, f"{own.top_1_agreement:.1%}", f"{own.kl_divergence:.1e}"

    def __repr__(self) -> str:
        rows: list[Sequence[str]] = [("backend", "verdict", "first other token", "top-1", "KL")]
        details = []
        for name, own in self.backends.items():
            rows.append((name, own.verdict, *self._figures(own)))
            if own.comparison is not None and not own.comparison.agrees:
                details += ["", f"Step {own.step}: " * bool(own.step) + own.comparison.message()]
            elif own.shortfall or own.undecided:
                details += ["", f"{name}: {own.shortfall or own.undecided}"]
        title = f"{console.plural(len(self.tokens), 'generated token')}, against {self.reference}"
        return "\n".join(
            [title, "", *console.table(rows, 2), *details, "", f"Route: {self.route}."]
        )
