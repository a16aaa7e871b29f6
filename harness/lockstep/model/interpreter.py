"""Runs a graph one op at a time, so that a caller can watch or change each op."""

from __future__ import annotations

import graphlib
import sys
import weakref
from collections.abc import Callable, Sequence

import tensorflow as tf

from lockstep.arrays import Array
from lockstep.model import stablehlo_ops
from lockstep.model.graph import MAIN, Graph
from lockstep.model.ops import Callee, Op, Place, Schedule, Tensor, truth
from lockstep.model.runtime import Runner, cpu, new_variable, to_array, to_tensor
from lockstep.outcome import State


class OutOfSteps(Exception):
    """The graph ran more ops than its budget."""


Apply = Callable[[Op, list[Tensor]], list[Tensor]]


def run_plainly(op: Op, inputs: list[Tensor]) -> list[Tensor]:
    """The `Apply` that changes nothing. `Op.execute` itself would skip a subclass's own."""
    return op.execute(inputs)


class GraphInterpreter:
    """Follows calls, loops and branches itself, and hands every other op to `apply`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.steps = 0
        self._schedules: dict[str, Schedule] = {}

    def run(self, values: Sequence[Array | None], apply: Apply, budget: int) -> dict[str, Tensor]:
        """Takes one value for each slot. Returns the outputs and the written variables, by name."""
        self.begin(apply, budget)
        graph, inputs, written = self.graph, [], {}
        with tf.device(cpu()):
            for slot, value in zip(graph.slots, values, strict=True):
                if value is None:
                    inputs.append(graph.resources[slot.name].resource_handle)
                    continue
                tensor = to_tensor(value)
                inputs.append(new_variable(tensor) if slot.kind == "variable" else tensor)
                if slot.kind == "variable":
                    inputs[-1].lockstep_dtype = tensor.dtype
                if graph.writes(slot):
                    written[variable_path(slot.name)] = inputs[-1], tensor.dtype
            results = dict(zip(graph.outputs, self.call(MAIN, inputs), strict=True))
            for path, (handle, dtype) in written.items():
                results[path] = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
                self.written[path] = handle
        return results

    def begin(self, apply: Apply, budget: int) -> None:
        self.steps, self._budget, self._apply = 0, budget, apply
        self.written: dict[str, Tensor] = {}
        """The handle of each variable among the results."""
        self.selectors: list[Tensor] = []
        """The tensors that chose a branch, or whether a loop went on."""

    def call(self, callee: Callee, inputs: Sequence[Tensor]) -> list[Tensor]:
        if isinstance(callee, str) and callee not in self._schedules:
            self._schedules[callee] = _schedule(self.graph, callee)
        schedule = self._schedules[callee] if isinstance(callee, str) else callee
        values = {name: [tensor] for name, tensor in zip(schedule.arguments, inputs, strict=True)}
        for position, (op, places) in enumerate(schedule.steps):
            self.steps += 1
            if self.steps > self._budget:
                raise OutOfSteps
            values[op.node.name] = self.step(op, [values[node][i] for node, i in places])
            for node, _ in places:
                if schedule.last_use[node] == position:
                    values.pop(node, None)
        return [values[node][index] for node, index in schedule.results]

    def step(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        kind, attrs = op.kind, op.attrs
        if kind == "PartitionedCall":
            return self.call(op.callee(inputs), inputs)
        if kind in ("If", "Case"):
            self.selectors.append(inputs[0])
            return self.call(op.branch(inputs[0]), inputs[1:])
        if kind == "While":
            while True:
                self.selectors.append(proceed := self.call(attrs["cond"], inputs)[0])
                if not truth(proceed):
                    return inputs
                inputs = self.call(attrs["body"], inputs)
        if kind in ("Identity", "IdentityN", "NoOp", "PrintV2"):
            return [] if kind == "PrintV2" else inputs
        return self._apply(op, inputs)


class OpByOpRunner:
    """Runs a graph as `runtime.Runner` does, but gives no StableHLO in it to XLA as a whole."""

    def __init__(self, graph: Graph) -> None:
        # The worker keeps a runner for as long as its graph lives.
        self._graph = weakref.ref(graph)
        self.on_xla: dict[str, None] = {}
        """The types of the ops that XLA ran all the same, each alone."""

    def _apply(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        if isinstance(op, stablehlo_ops.StableHloOp) and op.on_xla:
            self.on_xla[op.label] = None
        return op.execute(inputs)

    def run(self, args: Sequence[Array], state: State) -> tuple[tuple[Array, ...], State]:
        graph, given = self._graph(), iter(args)
        assert graph
        values = [next(given) if s.kind == "argument" else state.get(s.name) for s in graph.slots]
        results = GraphInterpreter(graph).run(values, self._apply, sys.maxsize)
        updates = {name: to_array(results[variable_path(name)]) for name in graph.written}
        return tuple(to_array(results[path]) for path in graph.outputs), updates


def runner_for(graph: Graph) -> Runner | OpByOpRunner:
    """How the reference runs a graph."""
    opens = any(module.is_open for module in stablehlo_ops.modules_of(graph).values())
    return OpByOpRunner(graph) if opens else Runner(graph)


def variable_path(name: str) -> str:
    """How results name a variable, beside outputs such as `out[0]`."""
    return f"variable {name}"


def _schedule(graph: Graph, name: str) -> Schedule:
    function, modules = graph.functions[name], stablehlo_ops.modules_of(graph)
    ops = {n.name: modules.get((name, n.name)) or Op.of(name, n) for n in function.node_def}

    def place(reference: str) -> Place:
        if ":" not in reference:
            return f"%{reference}", 0
        node, output, index = reference.split(":")
        return node, ops[node].output_starts[output] + int(index)

    needs = {
        key: [n for text in op.node.input if (n := text.lstrip("^").partition(":")[0]) in ops]
        for key, op in ops.items()
    }
    # A variable is read just before it is needed, so a caller's copies are not all held at once.
    order: dict[str, None] = {}
    reads = {key: None for key, op in ops.items() if op.type == "ReadVariableOp" and not needs[key]}
    for key in graphlib.TopologicalSorter(needs).static_order():
        if key not in reads:
            order.update(dict.fromkeys([*needs[key], key]))
    steps = [
        (ops[key], [place(text) for text in ops[key].node.input if not text.startswith("^")])
        for key in {**order, **reads}
    ]
    results = [place(function.ret[output.name]) for output in function.signature.output_arg]
    return Schedule.of([f"%{a.name}" for a in function.signature.input_arg], steps, results)
