"""Records one run of a function as a flat list of steps over immutable values.

Calls are inlined. A loop or a branch is one step, whose inside can be traced in turn. Reads and
assignments of variables vanish: a variable is just whichever value it holds at the time. So any
set of steps is a pure computation, which is what lets `slicing` cut anywhere.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from lockstep.arrays import Array, is_uniform
from lockstep.model.graph import MAIN, Graph, Site
from lockstep.model.interpreter import GraphInterpreter, run_plainly, variable_path
from lockstep.model.ops import Callee, Op, Tensor, truth
from lockstep.model.runtime import cpu, new_variable, to_array, to_tensor

MAX_STEPS = 2_000_000

CONTROL_FLOW = ("While", "If", "Case")

_INDEX_ARITHMETIC = frozenset(
    """AddV2 Cast ConcatV2 ExpandDims Fill FloorDiv FloorMod GatherV2 Maximum Minimum Mul Neg Pack
    Prod Range Reshape Slice Squeeze StridedSlice Sub Unpack""".split()
)
"""TensorFlow's Python code computes axes and shapes from constants with these. Compilers fold them,
so a slice that leaves them out must get their results as constants too."""

_SPREADING = "stablehlo.broadcast_in_dim", "stablehlo.reshape"
"""StableHLO's ops do not broadcast, so the 2 in `x ** 2` reaches its op through one of these. That
is how a literal is written there, and so it is no step."""


class TooLarge(Exception):
    """The values of a trace would take more memory than it may."""


@dataclass(eq=False)
class Value:
    tensor: Tensor
    name: str
    producer: Step | None = None
    origin: str = "computed"
    """`literal` for a constant in the graph, or for indices that are computed from such alone.
    `weight` for state that is only read."""

    @property
    def opaque(self) -> bool:
        """A tensor list or a table: it has no array, so it cannot cross a cut."""
        return self.tensor.dtype in (tf.variant, tf.resource)

    @property
    def array(self) -> Array:
        return to_array(self.tensor)


@dataclass(eq=False)
class Step:
    index: int
    op: Op
    name: str
    site: Site | None
    inputs: list[Value]
    """Where the op takes a variable, this is the variable's value at the time."""
    variables: dict[int, Value | None]
    """For each input that is a variable, its value afterwards, if the op may have changed it."""
    outputs: dict[int, Value] = field(default_factory=dict)
    cuttable: bool = True
    """False if it needs an opaque value that no step of this trace makes."""

    @property
    def results(self) -> list[Value]:
        return [*self.outputs.values(), *(value for value in self.variables.values() if value)]

    def __str__(self) -> str:
        return f'{self.op.type} "{self.name}"' + (f" at {self.site}" if self.site else "")


@dataclass(eq=False)
class Trace:
    graph: Graph
    where: str = ""
    """Which turn of which loop this is, or which branch. Empty for the function itself."""
    steps: list[Step] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    named: dict[str, Value] = field(default_factory=dict)
    """For the function itself: its outputs and the variables that it may write, by path."""

    @functools.cached_property
    def live(self) -> set[Value]:
        """The values that something uses. A compiler drops the others, and so must a slice."""
        return {*self.results, *(value for step in self.steps for value in step.inputs)}


@dataclass
class _Variable:
    handle: Tensor
    value: Value
    writable: bool


def _is_one_literal(value: Value) -> bool:
    return value.origin == "literal" and not value.producer and is_uniform(value.array)


class _Recorder(GraphInterpreter):
    """The interpreter hands tensors on untouched, so each `Value` is found by its tensor's id."""

    def __init__(self, trace: Trace, max_bytes: float = math.inf) -> None:
        super().__init__(trace.graph)
        self._bytes_left = max_bytes
        self.begin(run_plainly, MAX_STEPS)
        self._trace, self._prefix = trace, ""
        self._plain = GraphInterpreter(trace.graph)
        self._values: dict[int, Value] = {}
        self._variables: dict[int, _Variable] = {}

    def give(self, value: Value, as_variable: bool, writable: bool = True) -> Tensor:
        self._values[id(value.tensor)] = value
        if not as_variable:
            return value.tensor
        handle = new_variable(value.tensor)
        self._variables[id(handle)] = _Variable(handle, value, writable)
        return handle

    def current(self, tensor: Tensor) -> Tensor:
        """The tensor itself, or for a variable's handle the value that it now holds."""
        variable = self._variables.get(id(tensor))
        return variable.value.tensor if variable else tensor

    def value_of(self, tensor: Tensor) -> Value:
        return self._values[id(self.current(tensor))]

    def record(self, function: Callee, inputs: Sequence[Tensor]) -> list[Tensor]:
        before = [variable.value for variable in self._variables.values()]
        outputs = self.call(function, inputs)
        self._trace.results = [self._values[id(t)] for t in outputs if id(t) in self._values]
        self._trace.results += [v.value for v in self._variables.values() if v.value not in before]
        return outputs

    def step(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        if op.kind == "PartitionedCall":
            outer, self._prefix = self._prefix, self._prefix + op.scope
            outputs = super().step(op, inputs)
            self._prefix = outer
            return outputs
        if op.type in ("Identity", "IdentityN", "NoOp", "PrintV2"):
            return super().step(op, inputs)
        name = self._prefix + op.node.name
        held = {i: self._variables[id(t)] for i, t in enumerate(inputs) if id(t) in self._variables}
        if op.type == "ReadVariableOp" and held:
            return [held[0].value.tensor]
        self._plain.begin(run_plainly, MAX_STEPS)
        outputs = self._plain.step(op, inputs)
        if op.kind == "Const":
            origin = "weight" if op.attrs.get("is_weight") else "literal"
            self.give(Value(outputs[0], name, origin=origin), False)
        elif op.type in _SPREADING and _is_one_literal(self._values[id(inputs[0])]):
            self.give(Value(outputs[0], name, origin="literal"), False)
        elif op.type == "AssignVariableOp" and held:
            held[0].value = self._values[id(inputs[1])]
        elif outputs or held:
            return self._add(op, name, inputs, held, outputs)
        return outputs

    def _add(
        self,
        op: Op,
        name: str,
        inputs: list[Tensor],
        held: dict[int, _Variable],
        outputs: list[Tensor],
    ) -> list[Tensor]:
        values = [held[i].value if i in held else self._values[id(t)] for i, t in enumerate(inputs)]
        site = op.site(self.graph)
        step = Step(len(self._trace.steps), op, name, site, values, dict.fromkeys(held))
        step.cuttable = all(v.producer and v.producer.cuttable for v in values if v.opaque)
        self._trace.steps.append(step)
        arrays = (t for t in outputs if t.dtype not in (tf.variant, tf.resource, tf.string))
        self._bytes_left -= sum(
            math.prod(t.shape) * t.dtype.size for t in arrays if id(t) not in self._values
        )
        if self._bytes_left < 0:
            raise TooLarge
        takes_literals = all(value.origin == "literal" for value in values)
        outputs = list(outputs)
        for index, tensor in enumerate(outputs):
            given = self._values.get(id(tensor))
            is_unchanged = op.kind == "While" and tensor is inputs[index]
            if op.kind in CONTROL_FLOW and given and not (given.opaque or is_unchanged):
                # To choose or reorder its inputs is the op's work, so the result is its own.
                outputs[index] = tensor = tf.identity(tensor)
            # A loop hands back the very tensors that it does not change, variables among them.
            if id(tensor) not in self._variables and id(tensor) not in self._values:
                is_index = op.type in _INDEX_ARITHMETIC and tensor.dtype in (tf.int32, tf.int64)
                is_fixed = takes_literals and (is_index or op.type == "stablehlo.convert")
                origin = "literal" if is_fixed else "computed"
                step.outputs[index] = Value(tensor, f"{name}:{index}", step, origin)
                self.give(step.outputs[index], False)
        for index, variable in held.items():
            if variable.writable and not op.type.startswith(("ResourceGather", "VariableShape")):
                dtype = variable.value.tensor.dtype
                after = tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=dtype)
                step.variables[index] = variable.value = Value(
                    after, f"{name}:variable{index}", step
                )
                self.give(variable.value, False)
        return outputs


def trace_call(graph: Graph, values: Sequence[Array | None], max_bytes: float = math.inf) -> Trace:
    """Traces the graph on one value for each slot. It stops as soon as it holds `max_bytes`."""
    trace = Trace(graph)
    recorder, inputs = _Recorder(trace, max_bytes), []
    with tf.device(cpu()):
        for slot, array in zip(graph.slots, values, strict=True):
            tensor = (
                graph.resources[slot.name].resource_handle if array is None else to_tensor(array)
            )
            fixed = slot.kind != "argument" and slot.name not in graph.written
            value = Value(tensor, slot.name, origin="weight" if fixed else "computed")
            inputs.append(recorder.give(value, slot.kind == "variable", not fixed))
        outputs = zip(graph.outputs, recorder.record(MAIN, inputs), strict=True)
    handles = zip(graph.slots, inputs, strict=True)
    written = [(variable_path(slot.name), handle) for slot, handle in handles if graph.writes(slot)]
    trace.named = {path: recorder.value_of(tensor) for path, tensor in (*outputs, *written)}
    return trace


class Inside:
    """Iterates over the branch that a step took, or the condition and body of its loop's turns.

    A caller may set `own` after each trace: other arrays for some of its values. The next turn then
    starts from those, and `current` ends as the step's results.
    """

    def __init__(self, outer: Trace, step: Step) -> None:
        self._outer, self._step = outer, step
        self.current = [value.tensor for value in step.inputs]
        self.own: Mapping[Value, Array] = {}
        self.returned: list[Value] = []
        """The values that the latest trace returns."""

    def _run(self, function: Callee, where: str) -> Generator[Trace, None, list[Tensor]]:
        outer, step = self._outer, self._step
        trace = Trace(outer.graph, f"{where}, in {outer.where}" if outer.where else where)
        recorder, given = _Recorder(trace), []
        with tf.device(cpu()):
            for index, before in list(enumerate(step.inputs))[step.op.kind != "While" :]:
                # A literal is fed, not baked in, so that every turn shares one program.
                fixed = before.origin == "weight" and self.current[index] is before.tensor
                value = Value(
                    self.current[index], before.name, origin="weight" if fixed else "computed"
                )
                writable = step.variables.get(index) is not None
                given.append(recorder.give(value, index in step.variables, writable))
            values = [recorder.value_of(tensor) for tensor in recorder.record(function, given)]
        self.own, self.returned = {}, values
        yield trace
        return [to_tensor(self.own[v]) if v in self.own else v.tensor for v in values]

    def __iter__(self) -> Iterator[Trace]:
        step, op = self._step, self._step.op
        if op.kind != "While":
            with tf.device(cpu()):
                branch = op.branch(self.current[0])
            self.current = yield from self._run(branch, f"the branch taken by {step}")
            return
        for turn in itertools.count():
            where = f"turn {turn} of {step}"
            (proceed,) = yield from self._run(op.attrs["cond"], f"the condition before {where}")
            if not truth(proceed):
                return
            self.current = yield from self._run(op.attrs["body"], where)
