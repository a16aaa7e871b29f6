"""Lists every value of a call, for a comparison with the values inside a converted file."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.arrays import Array
from lockstep.ir import rules
from lockstep.ir.ops import Site, Trait
from lockstep.ir.program import Program, Values
from lockstep.ir.trace import Step, TooLarge, Value
from lockstep.layers import network

_NONE = np.zeros(0, np.float32)


@dataclass(frozen=True)
class ReferenceValue:
    """One value of the reference's run. They are listed in execution order."""

    name: str
    op: str
    parents: Sequence[int]
    is_weight: bool
    """No argument's values change it."""
    array: Array
    key: tuple[str, str] = ("", "")
    """With this, `Program.sites` has the line of its op, unless that is in `site`."""
    site: Site | None = None


def reference_values(
    program: Program, values: Values, opens_loops: bool
) -> tuple[list[ReferenceValue], list[int]] | str:
    """The values, and each output's place among them. Returns text where there are too many."""
    try:
        trace = network.trace_layers(program, values, opens_loops)
    except TooLarge:
        return f"its values take more than {network.MAX_BYTES >> 30} GiB. Use a smaller batch"
    found, places = list[ReferenceValue](), dict[Value, int]()

    def add(name: str, step: Step | None, parents: list[int], is_weight: bool, array: Array) -> int:
        origin = ((step.op.function, step.op.name), step.site) if step else ()
        kind = step.op.type if step else "input"
        kept = trace.store.add(network.held(array))
        found.append(ReferenceValue(name, kind, parents, is_weight, kept, *origin))
        return len(found) - 1

    def place(value: Value) -> int:
        if value not in places:
            is_argument = value in trace.arguments
            array = value.array if is_argument or _kind(value) == "f" else _NONE
            places[value] = add(value.name, None, [], not is_argument, array)
        return places[value]

    outputs, sizes = [trace.named[path] for path in program.outputs], set[int]()
    for step in trace.steps:
        parents = [place(value) for value in step.inputs]
        is_weight = all(found[index].is_weight for index in parents)
        is_size = Trait.IGNORES_VALUES in step.op.traits or all(
            found[index].is_weight or index in sizes for index in parents
        )
        if step.op.rule is rules.BATCH_NORM and any(v.array.size for v in step.inputs[4:]):
            # A converter folds this factor into the weights before it.
            factor = step.inputs[1].array / np.sqrt(step.inputs[4].array + step.op.attrs["epsilon"])
            parents.append(add(step.name, step, [], True, factor))
        for value in step.results:
            is_used = value in trace.live and _kind(value) in ("f" if is_size else "fiub")
            # A weight that is only transposed or reshaped is known from the original.
            is_kept = value in outputs or (
                is_used and not (is_weight and value.array.squeeze().ndim > 1)
            )
            places[value] = add(
                step.name, step, parents, is_weight, value.array if is_kept else _NONE
            )
            sizes.update([places[value]] * is_size)
    return found, [place(value) for value in outputs]


def _kind(value: Value) -> str:
    return "O" if value.opaque else network.held(value.array.flat[:0]).dtype.kind
