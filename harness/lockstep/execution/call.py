"""The record of one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lockstep.arrays import Array, to_bytes, type_of
from lockstep.model.graph import Graph
from lockstep.model.interpreter import variable_path
from lockstep.outcome import Outcome, State

_ARGUMENTS_SHOWN = 6


@dataclass(eq=False)
class Receipt:
    """Stands for a call in the history of the variables that it wrote, and holds no values."""

    doubted: set[str] = field(default_factory=set)
    """The backends whose result failed or was ignored."""


@dataclass(frozen=True, eq=False)
class Call:
    graph: Graph
    args: tuple[Array, ...]
    reference: str
    states: Mapping[str, State]
    """Each backend's variables before the call."""
    outcomes: Mapping[str, Outcome]
    receipt: Receipt = field(default_factory=Receipt)
    writers: Mapping[str, Sequence[Receipt | None]] = field(default_factory=dict)
    """For each backend, the call that last wrote each of the graph's variables."""
    astray: frozenset[str] = frozenset()
    """For a call without that history: the backends whose state was not in step."""
    own_args: Mapping[str, tuple[Array, ...]] = field(default_factory=dict)
    """In a trace, each backend's arguments may come from its own earlier results."""

    @property
    def targets(self) -> list[str]:
        return [name for name in self.outcomes if name != self.reference]

    @property
    def title(self) -> str:
        """`net.predict(x: f32[8,784])`"""
        pairs = zip(self.graph.arguments, self.args, strict=True)
        shown = [f"{spec.name}: {type_of(value)}" for spec, value in pairs]
        if len(shown) > _ARGUMENTS_SHOWN:
            shown[_ARGUMENTS_SHOWN:] = ["..."]
        return f"{self.graph.name}({', '.join(shown)})"

    def in_step(self, backend: str) -> bool:
        """Whether the backend's prior state came from the reference's own calls, all accepted."""
        if backend in self.astray:
            return False
        own, theirs = self.writers.get(backend, ()), self.writers.get(self.reference, ())
        return list(own) == list(theirs) and not any(r and backend in r.doubted for r in own)

    def same_args(self, backend: str) -> bool:
        pairs = zip(
            *(self.own_args.get(n, self.args) for n in (backend, self.reference)), strict=True
        )
        return all(a is b or to_bytes(a).data == to_bytes(b).data for a, b in pairs)

    def values(self, backend: str) -> list[Array | None]:
        return slot_values(self.graph, self.own_args.get(backend, self.args), self.states[backend])


def slot_values(graph: Graph, args: Sequence[Array], state: State) -> list[Array | None]:
    """One value for each slot. A resource that is not a variable has none."""
    arguments = iter(args)
    return [next(arguments) if s.kind == "argument" else state.get(s.name) for s in graph.slots]


def results_by_path(graph: Graph, outcome: Outcome) -> dict[str, Array]:
    """All that a call is judged on: its outputs, then the variables that it updates."""
    updates = {variable_path(name): value for name, value in outcome.updates.items()}
    return {**dict(zip(graph.outputs, outcome.outputs, strict=True)), **updates}
