"""Finds which of a function's arguments are indices, and into what, and which are masks."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from lockstep.arrays import Array
from lockstep.model.graph import Graph
from lockstep.model.op_recording import CONTROL_FLOW, Inside, Step, Trace, Value, trace_call

_PASS_FIRST = frozenset(
    """BroadcastTo Cast CheckNumerics ClipByValue EnsureShape ExpandDims FloorMod Gather GatherNd
    GatherV2 Mod Pad PadV2 Reshape ReverseSequence ReverseV2 Roll Slice Snapshot SplitV Squeeze
    StopGradient StridedSlice TensorListFromTensor TensorListGetItem Tile Transpose Unique
    Unpack""".split()
)
_PASS_ALL = frozenset("ConcatV2 Maximum Minimum Pack Select SelectV2 Split".split())
"""Ops whose results hold the values of their first input, and of any of their inputs."""

INDEXING = frozenset(
    """Gather GatherNd GatherV2 OneHot ResourceGather ResourceGatherNd ResourceScatterAdd
    ResourceScatterUpdate ScatterNd SparseSoftmaxCrossEntropyWithLogits TensorScatterAdd
    TensorScatterUpdate UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentSum""".split()
)

_Offsets = dict[str, tuple[int, int]]
"""The arguments whose values a tensor holds, each with the least and most that was added."""


@dataclass(frozen=True)
class Indices:
    """The values that an argument may have, both ends included."""

    low: int
    high: int
    table: str


@dataclass
class Roles:
    indices: dict[str, Indices] = field(default_factory=dict)
    masks: set[str] = field(default_factory=set)
    """The integer arguments that are subtracted from 1, or cast to booleans."""


def find_roles(graph: Graph, values: Sequence[Array | None]) -> Roles:
    """Follows each argument through one run on these values, which TensorFlow must accept."""
    trace, roles = trace_call(graph, values), Roles()
    names = {spec.name for spec in graph.arguments}
    given = (v for s in trace.steps for v in s.inputs if not v.producer and v.origin == "computed")
    known = {id(v.tensor): (v, {v.name: (0, 0)}) for v in given if v.name in names}
    _follow(trace, known, roles)
    return roles


def _follow(trace: Trace, known: dict[int, tuple[Value, _Offsets]], roles: Roles) -> None:
    """`known` goes by a tensor's id, which is the same inside a loop. It keeps the tensor alive."""
    for step in trace.steps:
        held = [known.get(id(value.tensor), (value, {}))[1] for value in step.inputs]
        if not any(held):
            continue
        if step.op.kind in CONTROL_FLOW:
            for inner in itertools.islice(Inside(trace, step), 2):
                _follow(inner, known, roles)
        elif step.op.type in INDEXING:
            position, size, table = _table_of(step)
            for name, (least, most) in held[position].items():
                found = Indices(max(-least, 0), size - 1 - most, table)
                before = roles.indices.get(name)
                if found.low <= found.high and not (before and before.high <= found.high):
                    roles.indices[name] = found
        roles.masks.update(_used_as_mask(step, held))
        if passed := _passed_on(step, held):
            known.update({id(value.tensor): (value, passed) for value in step.outputs.values()})


def _table_of(step: Step) -> tuple[int, int, str]:
    """Which input holds the indices, how many values they may take, and what they index."""
    op, (first, second, *rest) = step.op.type, step.inputs
    if op == "OneHot":
        return 0, int(second.array), step.name
    if op.startswith("UnsortedSegment"):
        return 1, int(rest[0].array), step.name
    if op == "ScatterNd":
        return 0, int(rest[0].array[: first.tensor.shape[-1]].min()), step.name
    shape = first.tensor.shape
    if op.endswith("Nd") or op.startswith("TensorScatter"):
        return 1, min(shape[: second.tensor.shape[-1]], default=0), first.name
    axis = int(rest[0].array) if op == "GatherV2" else step.op.attrs.get("batch_dims", 0)
    return 1, shape[-1 if op.startswith("SparseSoftmax") else axis], first.name


def _used_as_mask(step: Step, held: Sequence[_Offsets]) -> _Offsets:
    if step.op.type == "Sub" and np.all(step.inputs[0].array == 1):
        return held[1]
    return held[0] if step.op.type == "Cast" and step.op.output_types[0].is_bool else {}


def _passed_on(step: Step, held: Sequence[_Offsets]) -> _Offsets:
    op = step.op.type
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
        for name, (least, most) in held[own].items() if shift.size else ():
            passed[name] = least + int(shift.min()), most + int(shift.max())
    return passed
