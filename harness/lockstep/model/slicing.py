"""Cuts some steps out of a trace, as a graph of their own."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorflow.core.framework import function_pb2

from lockstep.arrays import Array, Spec
from lockstep.model import editing
from lockstep.model.editing import PREFIX
from lockstep.model.graph import MAIN, Graph, Site, Slot, canonical_functions
from lockstep.model.op_recording import Step, Trace, Value


@dataclass(frozen=True, eq=False)
class Slice:
    """Steps that are fed the reference's own values for all that they do not compute."""

    steps: tuple[Step, ...]
    graph: Graph
    args: tuple[Array, ...]
    state: Mapping[str, Array]
    leaves: Mapping[Value, Array]
    """The values that it takes from outside, literals included."""
    outputs: tuple[Value, ...]


def closure(steps: Iterable[Step]) -> list[Step]:
    """The steps in order, with those that make their opaque inputs."""
    found, pending = set(), list(steps)
    while pending:
        if (step := pending.pop()) not in found:
            found.add(step)
            pending += [value.producer for value in step.inputs if value.opaque and value.producer]
    return sorted(found, key=lambda step: step.index)


def ends(trace: Trace, steps: Sequence[Step]) -> list[Value]:
    """The values that nothing in the slice uses, and the function's own results.

    Returning more would keep a compiler from fusing, and so hide the faults of fusion. The results
    keep their order, as a compiler may schedule the ops by it.
    """
    places = {value: place for place, value in enumerate(trace.results)}
    used = {value for step in steps for value in step.inputs} - places.keys()
    found = (value for value in intermediates(trace, steps) if value not in used)
    return sorted(found, key=lambda value: places.get(value, len(places)))


def intermediates(trace: Trace, steps: Sequence[Step]) -> list[Value]:
    """Every value of these steps that a program can return."""
    return [v for step in steps for v in step.results if v in trace.live and not v.opaque]


def cut(
    trace: Trace,
    steps: Sequence[Step],
    outputs: Sequence[Value],
    replaced: Mapping[Value, Array] | None = None,
    as_weights: Collection[Value] = (),
) -> Slice:
    """`steps` must be a `closure`. `replaced` gives other arrays for some of the leaves.

    The literals in `as_weights` are kept out of the graph, so that a call can replace them.
    Raises `tf.errors.OpError` if a StableHLO op does not take the shapes in `replaced`.
    """
    builder = _Builder(replaced or {}, as_weights)
    for step in steps:
        builder.add(step)
    for value in outputs:
        editing.add_output(
            builder.function, builder.names[value], editing.type_enum(value.tensor.dtype)
        )
    functions, renamed = canonical_functions(builder.function, trace.graph.functions.__getitem__)

    def find_sites() -> dict[tuple[str, str], Site]:
        inner = trace.graph.sites.items()
        sites = {
            (renamed[f], node): site for (f, node), site in inner if f in renamed and f != MAIN
        }
        return {**sites, **{(MAIN, step.name): step.site for step in steps if step.site}}

    slots = tuple(slot for slot, _ in builder.slots)
    graph = Graph(
        trace.graph.name,
        functions,
        slots,
        tuple(value.name for value in outputs),
        written=tuple(slot.name for slot in slots if slot.kind == "variable"),
        find_sites=find_sites,
    )
    return Slice(
        tuple(steps),
        graph,
        tuple(array for slot, array in builder.slots if slot.kind == "argument"),
        {slot.name: array for slot, array in builder.slots if slot.kind != "argument"},
        {value: builder.array(value) for value in builder.leaves},
        tuple(outputs),
    )


def reuse(piece: Slice, known: dict[str, Graph]) -> Slice:
    """The slice with an equal graph that was cut before, whose programs are already compiled."""
    return dataclasses.replace(piece, graph=known.setdefault(piece.graph.fingerprint, piece.graph))


class _Builder:
    def __init__(self, replaced: Mapping[Value, Array], as_weights: Collection[Value]) -> None:
        self.function = function_pb2.FunctionDef()
        self.function.signature.name = MAIN
        self.function.signature.is_stateful = True
        self.slots: list[tuple[Slot, Array]] = []
        self.names: dict[Value, str] = {}
        self.leaves: dict[Value, None] = {}
        self._replaced, self._as_weights = replaced, as_weights
        self._shapes: dict[Value, Any] = {value: array.shape for value, array in replaced.items()}

    def array(self, value: Value) -> Array:
        return self._replaced.get(value, value.array)

    def _slot(self, kind: str, value: Value) -> str:
        argument, array = f"{PREFIX}in{len(self.slots)}", self.array(value)
        taken = any(slot.name == value.name for slot, _ in self.slots)
        name = f"{value.name}#{len(self.slots)}" if taken else value.name
        self.slots.append((Slot(kind, Spec.of(name, array)), array))  # type: ignore[arg-type]
        dtype = "resource" if kind == "variable" else value.tensor.dtype
        self.function.signature.input_arg.add(name=argument, type=editing.type_enum(dtype))
        return argument

    def _operand(self, value: Value) -> str:
        if value not in self.names:
            self.leaves[value] = None
            if value.origin == "literal" and value not in self._as_weights:
                name = f"{PREFIX}literal{len(self.names)}"
                self.names[value] = editing.add_constant(self.function, name, self.array(value))
            else:
                kind = "constant" if value.origin in ("weight", "literal") else "argument"
                self.names[value] = self._slot(kind, value)
        return self.names[value]

    def add(self, step: Step) -> None:
        """An op that takes a variable gets one of its own, which holds the value at that time."""
        inputs, after = [], []
        for index, value in enumerate(step.inputs):
            if index not in step.variables:
                inputs.append(self._operand(value))
                continue
            inputs.append(self._slot("variable", value))
            if value in self.names and value not in self.leaves:
                dtype, name = editing.type_enum(value.tensor.dtype), f"{inputs[-1]}_assign"
                operands = [inputs[-1], self.names[value]]
                editing.add_node(self.function, name, "AssignVariableOp", operands, dtype=dtype)
                after.append(f"^{name}")
            else:
                self.leaves[value] = None
        node = self.function.node_def.add(name=step.name, input=inputs + after)
        shapes = step.op.copy_to(node, step.site, [self._shapes.get(v) for v in step.inputs])
        for index, value in step.outputs.items():
            self._shapes[value] = shapes[index]
            starts = [
                (start, name) for name, start in step.op.output_starts.items() if start <= index
            ]
            start, output = starts[-1]
            self.names[value] = f"{step.name}:{output}:{index - start}"
        for index, result in step.variables.items():
            if result:
                name, dtype = f"{inputs[index]}_read", editing.type_enum(result.tensor.dtype)
                operands = [inputs[index], f"^{step.name}"]
                editing.add_node(self.function, name, "ReadVariableOp", operands, dtype=dtype)
                self.function.control_ret[name] = name
                self.function.signature.control_output.append(name)
                self.names[result] = f"{name}:value:0"
