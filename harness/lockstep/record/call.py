"""One call of one function: everything that a backend needs to run it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lockstep.arrays import Array, same_bits, type_of
from lockstep.ir.models import Binding
from lockstep.ir.program import Program, variable_path
from lockstep.ir.slicing import Slice
from lockstep.outcome import Outcome, State

_ARGUMENTS_SHOWN = 6


@dataclass(eq=False)
class CallStatus:
    """What became of a call. It holds no arrays, so a variable can remember who last wrote it."""

    unverified: set[str] = field(default_factory=set)
    """The backends whose result disagreed, or was ignored."""
    counted: dict[str, str] = field(default_factory=dict)
    """For each backend, the total of the run's summary that this call is counted in."""


@dataclass(frozen=True, eq=False)
class Call:
    program: Program
    args: tuple[Array, ...]
    state: State
    """The variables before the call."""
    initial: State
    """The variables as the module was built. A program may embed those that are still the same."""
    own_states: Mapping[str, State] = field(default_factory=dict)
    own_args: Mapping[str, tuple[Array, ...]] = field(default_factory=dict)
    """Where a backend has other variables or arguments, because its own earlier calls made them."""
    writers: Mapping[str, Sequence[CallStatus | None]] = field(default_factory=dict)
    """For each backend, the call that last wrote each of the program's variables."""
    out_of_step: frozenset[str] = frozenset()
    """For a call that has no `writers`: the backends for which `in_step` is false."""
    calibration: Sequence[tuple[Array, ...]] = ()
    """The arguments that a backend which quantises is calibrated on, if not the call's own."""

    @classmethod
    def of(cls, made: Binding | Slice) -> Call:
        """A call from the first values of the variables."""
        state = made.initial if isinstance(made, Binding) else made.state
        return cls(made.program, made.args, state, state)

    @property
    def title(self) -> str:
        """`net.predict(x: f32[8,784])`"""
        pairs = zip(self.program.arguments, self.args, strict=True)
        shown = [f"{spec.name}: {type_of(value)}" for spec, value in pairs]
        if len(shown) > _ARGUMENTS_SHOWN:
            shown[_ARGUMENTS_SHOWN:] = ["..."]
        return f"{self.program.name}({', '.join(shown)})"

    def state_on(self, backend: str) -> State:
        return self.own_states.get(backend, self.state)

    def args_on(self, backend: str) -> tuple[Array, ...]:
        return self.own_args.get(backend, self.args)

    def values(self, backend: str) -> list[Array | None]:
        """One value for each slot of the program. A resource that is not a variable has none."""
        return self.program.values(self.args_on(backend), self.state_on(backend))

    def in_step(self, backend: str, reference: str) -> bool:
        """Whether the same calls wrote both backends' variables, and this one agreed on each."""
        own, theirs = self.writers.get(backend, ()), self.writers.get(reference, ())
        agreed = not any(writer and backend in writer.unverified for writer in own)
        return backend not in self.out_of_step and list(own) == list(theirs) and agreed

    def same_args(self, backend: str, reference: str) -> bool:
        pairs = zip(self.args_on(backend), self.args_on(reference), strict=True)
        return all(same_bits(a, b) for a, b in pairs)


def results_by_path(program: Program, outcome: Outcome) -> dict[str, Array]:
    """All that a call is judged on: its outputs, then the variables that it updates."""
    updates = {variable_path(name): value for name, value in outcome.updates.items()}
    return {**dict(zip(program.outputs, outcome.outputs, strict=True)), **updates}
