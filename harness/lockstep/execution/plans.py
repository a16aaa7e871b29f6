"""Prepares a graph for a backend: a `Program`, and how to feed it from a call."""

import shutil
import weakref
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from lockstep.arrays import Array, Spec
from lockstep.backends.client import Ready
from lockstep.backends.interface import Program
from lockstep.backends.process import scratch_folder
from lockstep.backends.registry import BackendSpec
from lockstep.model import dynamic as dynamic_import
from lockstep.model import lowering, saving
from lockstep.model.graph import Graph
from lockstep.outcome import Failure, Stage, State

MAX_PLANS = 64
"""How many shapes, and values of compile-time constants, are remembered for one graph."""


@dataclass(frozen=True, eq=False)
class Plan:
    program: Program
    inputs: tuple[int, ...]
    """The slot that feeds each input of the program."""
    updates: tuple[str, ...] | None
    """The variable that each result after the outputs belongs to. `None` if they are hidden."""
    precomputed: bool = False
    refusals: dict[tuple[BackendSpec, bool], Failure] = field(default_factory=dict)
    """Compile errors, so that calling in a loop does not compile in a loop."""


@dataclass
class _Memory:
    items: OrderedDict[Hashable, Plan] = field(default_factory=OrderedDict)
    baked: frozenset[int] = frozenset()


_memories: weakref.WeakKeyDictionary[Graph, _Memory] = weakref.WeakKeyDictionary()


def plan_for(
    graph: Graph, slots: Sequence[Array | None], initial: State, ready: Ready
) -> Plan | Failure:
    """The plan for one value per slot.

    A weight is embedded only while it still has its saved value. Once some call has changed it, it
    becomes an input, so a program is never stale and training does not compile at every step.
    """
    dynamic = ready.info.shapes == "dynamic"
    embedded = tuple(
        index
        for index, slot in enumerate(graph.slots)
        if (ready.info.embeds_weights or dynamic)
        and slot.kind in ("variable", "constant")
        and slot.name not in graph.written
        and slots[index] is initial.get(slot.name)
    )
    memory = _memories.setdefault(graph, _Memory())
    shapes = tuple(None if value is None else value.shape for value in slots)

    def key() -> Hashable:
        if dynamic or ready.form == "signature":
            return ready.form, embedded
        baked = sorted(memory.baked) if ready.form == "stablehlo" else ()
        constants = tuple((i, v.tobytes()) for i in baked if (v := slots[i]) is not None)
        return ready.form, shapes, embedded, constants

    found = memory.items.get(key())
    if found:
        memory.items.move_to_end(key())
        return found
    try:
        if ready.form == "signature":
            arguments = [i for i, slot in enumerate(graph.slots) if slot.kind == "argument"]
            program = Program(graph.name, graph.arguments, _outputs(graph)[: len(graph.outputs)])
            plan = Plan(program, tuple(arguments), None)
        elif dynamic:
            plan = _dynamic_plan(graph, slots, embedded)
        elif ready.form == "stablehlo":
            plan = _lowered_plan(graph, slots, embedded, memory)
        else:
            plan = _saved_plan(graph, slots, embedded)
    except lowering.LoweringError as error:
        op = graph.describe_op(error.op) if error.op else None
        return Failure(Stage.IMPORT, str(error), error.log, op)
    memory.items[key()] = plan
    while len(memory.items) > MAX_PLANS:
        memory.items.popitem(last=False)
    return plan


def _lowered_plan(
    graph: Graph,
    slots: Sequence[Array | None],
    embedded: Sequence[int],
    memory: _Memory,
) -> Plan:
    values = [value for value in slots if value is not None]
    lowered = lowering.lower(graph, values, memory.baked)
    # It only grows, so that a key never leaves out a value that its program holds.
    memory.baked |= lowered.baked
    weights = {at: values[slot] for at, slot in enumerate(lowered.inputs) if slot in embedded}
    inputs = tuple(slot for slot in lowered.inputs if slot not in embedded)
    program = Program(
        graph.name,
        tuple(Spec.of(graph.slots[slot].name, values[slot]) for slot in inputs),
        lowered.outputs + lowered.updates,
        lowered.text,
        weights,
    )
    precomputed = bool(lowered.baked or graph.literals) and not lowered.uses_inputs
    return Plan(program, inputs, tuple(spec.name for spec in lowered.updates), precomputed)


def _saved_plan(graph: Graph, slots: Sequence[Array | None], embedded: Sequence[int]) -> Plan:
    fed = {i: value for i, value in enumerate(slots) if value is not None and i not in embedded}
    folder = scratch_folder("model")
    saving.save(graph, slots, list(fed), graph.written, folder)
    inputs = tuple(Spec.of(graph.slots[index].name, value) for index, value in fed.items())
    program = Program(graph.name, inputs, _outputs(graph), saved_model=folder)
    weakref.finalize(program, shutil.rmtree, folder, ignore_errors=True)
    return Plan(program, tuple(fed), graph.written, bool(graph.literals) and not graph.slots)


def _dynamic_plan(graph: Graph, slots: Sequence[Array | None], embedded: Sequence[int]) -> Plan:
    arguments = [i for i, slot in enumerate(graph.slots) if slot.kind == "argument"]
    fed = [i for i, slot in enumerate(graph.slots) if slot.kind == "variable" and i not in embedded]
    text = dynamic_import.import_dynamic(graph, slots, fed, scratch_folder("import"))
    inputs = tuple(graph.slots[index].spec for index in arguments + fed)
    program = Program(
        graph.name,
        inputs,
        _outputs(graph),
        text,
        arguments=len(arguments),
        results=len(graph.outputs),
    )
    return Plan(program, tuple(arguments + fed), graph.written)


def _outputs(graph: Graph) -> tuple[Spec, ...]:
    """The outputs, whose shapes are not known, and then the written variables."""
    outputs = [Spec(path, dtype, None) for path, dtype in saving.output_types(graph).items()]
    return (*outputs, *(slot.spec for slot in graph.slots if graph.writes(slot)))
