"""Finds which of a function's arguments are indices, and into what, which are masks, and
which of them each output depends on."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lockstep.arrays import Array
from lockstep.model.graph import Graph
from lockstep.model.op_recording import CONTROL_FLOW, Inside, Step, Trace, Value, trace_call
from lockstep.model.runtime import to_array, to_tensor

_PASS_FIRST = frozenset(
    """BroadcastTo Cast CheckNumerics ClipByValue EnsureShape ExpandDims FloorMod Gather GatherNd
    GatherV2 Mod Pad PadV2 Reshape ReverseSequence ReverseV2 Roll Slice Snapshot SplitV Squeeze
    StopGradient StridedSlice TensorListFromTensor TensorListGetItem Tile Transpose Unique
    Unpack XlaDynamicSlice XlaGather""".split()
)
_PASS_ALL = frozenset("ConcatV2 Maximum Minimum Pack Select SelectV2 Split".split())
"""Ops whose results hold the values of their first input, and of any of their inputs."""

INDEXING = frozenset(
    """Gather GatherNd GatherV2 OneHot ResourceGather ResourceGatherNd ResourceScatterAdd
    ResourceScatterUpdate ScatterNd SparseSoftmaxCrossEntropyWithLogits TensorScatterAdd
    TensorScatterUpdate UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentSum
    XlaGather""".split()
)

_IGNORE_VALUES = frozenset("OnesLike Rank Shape ShapeN Size ZerosLike".split())

_PICK = frozenset("GatherV2 Slice Split SplitV StridedSlice Unpack".split())
_MOST_COLUMNS = 127

Part = tuple[str, int | None]
"""An argument, and a place on its last axis or else `None` for all of it."""

_Offsets = dict[Part, tuple[int, int]]
"""The parts whose values a tensor holds, each with the least and most that was added."""


@dataclass(frozen=True)
class Indices:
    """The values that a part of an argument may have, both ends included."""

    low: int
    high: int
    table: str


@dataclass
class Roles:
    indices: dict[Part, Indices] = field(default_factory=dict)
    masks: set[str] = field(default_factory=set)
    """The integer arguments that are subtracted from 1, or cast to booleans."""


def find_roles(graph: Graph, values: Sequence[Array | None]) -> Roles:
    """Follows each argument through one run on these values, which TensorFlow must accept."""
    trace = trace_call(graph, values)
    search, specs = _Search(), {spec.name: spec for spec in graph.arguments}
    given = (v for s in trace.steps for v in s.inputs if not v.producer and v.origin == "computed")
    for value in (value for value in given if value.name in specs):
        search.known[id(value.tensor)] = value, {(value.name, None): (0, 0)}
        if (shape := specs[value.name].shape) and 1 < (shape[-1] or 0) <= _MOST_COLUMNS:
            search.tables[id(value.tensor)] = value.name
    search.follow(trace)
    for name in specs:
        own = {part: found for part, found in search.roles.indices.items() if part[0] == name}
        is_sliced_sequence = len(set(own.values())) == 1 and "int" in specs[name].dtype
        if own and (is_sliced_sequence or (name, None) in own):
            for part in own:
                del search.roles.indices[part]
            search.roles.indices[name, None] = min(own.values(), key=lambda found: found.high)
    return search.roles


def find_dependence(graph: Graph, values: Sequence[Array | None]) -> list[list[int]]:
    """For each output: the arguments whose values it is computed from, in one run on these."""
    trace, numbers = trace_call(graph, values), {s.name: n for n, s in enumerate(graph.arguments)}
    sources: dict[Value, set[int]] = {}

    def of(value: Value) -> set[int]:
        is_argument = not value.producer and value.origin == "computed" and value.name in numbers
        return {numbers[value.name]} if is_argument else sources.get(value, set())

    for step in (step for step in trace.steps if step.op.kind not in _IGNORE_VALUES):
        sources.update(dict.fromkeys(step.results, set().union(*map(of, step.inputs))))
    return [sorted(of(trace.named[path])) for path in graph.outputs]


class _Search:
    """Tensors go by their ids, which are the same inside a loop."""

    def __init__(self) -> None:
        self.roles = Roles()
        self.known: dict[int, tuple[Value, _Offsets]] = {}
        self.tables: dict[int, str] = {}
        """The tensors that are still a whole argument, whose columns may each have a role."""

    def follow(self, trace: Trace) -> None:
        for step in trace.steps:
            held = [self.known.get(id(value.tensor), (value, {}))[1] for value in step.inputs]
            if not any(held):
                continue
            if step.op.kind in CONTROL_FLOW:
                for inner in itertools.islice(Inside(trace, step), 2):
                    self.follow(inner)
            elif step.op.kind in INDEXING:
                self._add_indices(step, held)
            self.roles.masks.update(name for name, _ in _used_as_mask(step, held))
            if passed := _passed_on(step, held):
                self.known.update({id(v.tensor): (v, passed) for v in step.outputs.values()})
                self._split_into_columns(step)

    def _add_indices(self, step: Step, held: Sequence[_Offsets]) -> None:
        position, size, table = _table_of(step)
        for part, (least, most) in held[position].items():
            found, before = (
                Indices(max(-least, 0), size - 1 - most, table),
                self.roles.indices.get(part),
            )
            if found.low <= found.high and not (before and before.high <= found.high):
                self.roles.indices[part] = found

    def _split_into_columns(self, step: Step) -> None:
        """Running the op on the columns' numbers shows which of them each result holds."""
        inputs, at = [value.tensor for value in step.inputs], int(step.op.kind == "Split")
        if not (name := self.tables.get(id(inputs[at]))):
            return
        if step.op.kind == "Cast":
            self.tables[id(step.outputs[0].tensor)] = name
        elif step.op.kind in _PICK and not inputs[at].dtype.is_bool:
            array = step.inputs[at].array
            numbers = np.broadcast_to(np.arange(array.shape[-1]), array.shape).astype(array.dtype)
            inputs[at] = to_tensor(numbers)
            results = step.op.execute(inputs)
            for index, value in step.outputs.items():
                columns = np.unique(to_array(results[index]).astype(int)).tolist()
                self.known[id(value.tensor)] = value, {(name, n): (0, 0) for n in columns}


def _table_of(step: Step) -> tuple[int, int, str]:
    """Which input holds the indices, how many values they may take, and what they index."""
    op, (first, second, *rest) = step.op.kind, step.inputs
    if op == "OneHot":
        return 0, int(second.array), step.name
    if op.startswith("UnsortedSegment"):
        return 1, int(rest[0].array), step.name
    if op == "ScatterNd":
        return 0, int(rest[0].array[: first.tensor.shape[-1]].min()), step.name
    shape = first.tensor.shape
    if "last_start" in step.op.attrs:
        return 1, step.op.attrs["last_start"] + 1, first.name
    if op.endswith("Nd") or op.startswith("TensorScatter"):
        return 1, min(shape[: second.tensor.shape[-1]], default=0), first.name
    axis = int(rest[0].array) if op == "GatherV2" else step.op.attrs.get("batch_dims", 0)
    return 1, shape[-1 if op.startswith("SparseSoftmax") else axis], first.name


def _used_as_mask(step: Step, held: Sequence[_Offsets]) -> _Offsets:
    if step.op.kind == "Sub" and np.all(step.inputs[0].array == 1):
        return held[1]
    return held[0] if step.op.kind == "Cast" and step.op.output_types[0].is_bool else {}


def _passed_on(step: Step, held: Sequence[_Offsets]) -> _Offsets:
    op = step.op.kind
    if op in _PASS_FIRST:
        return {} if step.op.output_types[0].is_bool else held[0]
    if op in _PASS_ALL:
        # `where(i < 0, i + n, i)` is how negative indices are allowed, so the least shift counts.
        pairs = (pair for offsets in held for pair in offsets.items())
        return dict(sorted(pairs, key=lambda pair: -abs(pair[1][0])))
    if op not in ("Add", "AddV2", "Sub") or not step.op.output_types[0].is_integer:
        return {}
    passed = {}
    for own, other in ((0, 1), (1, 0))[: 1 if op == "Sub" else 2]:
        shift = step.inputs[other].array.astype(np.int64) * (-1 if op == "Sub" else 1)
        for part, (least, most) in held[own].items() if shift.size else ():
            passed[part] = least + int(shift.min()), most + int(shift.max())
    return passed
