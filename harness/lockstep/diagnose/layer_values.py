"""Lists every value of a call, for a comparison with the tensors inside a converted file."""

from typing import Any

import numpy as np

from lockstep.arrays import Array, is_real_float
from lockstep.ir import rules
from lockstep.ir.program import Program, Values
from lockstep.ir.trace import Step, Value, trace_call

MAX_BYTES = 4 << 30

_NONE = np.zeros(0, np.float32)


def layer_values(program: Program, values: Values) -> tuple[Any, list[Array]] | str:
    """What `layers.matching.ReferenceValue` has of each value, and each output's place among them.

    Each also has the `node` that made it, with the line that the op keeps itself.
    Returns text where there are too many.
    """
    trace, facts, arrays = trace_call(program, values), list[dict[str, Any]](), list[Array]()
    places, arguments = dict[Value, int](), {spec.name for spec in program.arguments}

    def add(name: str, step: Step | None, parents: list[int], is_weight: bool, array: Array) -> int:
        own = {"name": name, "op": step.op.type if step else "input", "parents": parents}
        node = step and (step.op.function, step.op.name, step.site)
        facts.append({**own, "is_weight": is_weight, "node": node})
        arrays.append(array)
        return len(facts) - 1

    def place(value: Value) -> int:
        if value not in places:
            is_argument = value.origin == "computed" and value.name in arguments
            array = value.array if is_argument or _is_float(value) else _NONE
            places[value] = add(value.name, None, [], not is_argument, array)
        return places[value]

    outputs = [trace.named[path] for path in program.outputs]
    for step in trace.steps:
        parents = [place(value) for value in step.inputs]
        is_weight = all(facts[index]["is_weight"] for index in parents)
        if step.op.rule is rules.BATCH_NORM and any(v.array.size for v in step.inputs[4:]):
            # A converter folds this factor into the weights before it.
            factor = step.inputs[1].array / np.sqrt(step.inputs[4].array + step.op.attrs["epsilon"])
            parents.append(add(step.name, step, [], True, factor))
        for value in step.results:
            is_used = _is_float(value) and value in trace.live
            # A weight that is only transposed or reshaped is known from the original.
            is_kept = value in outputs or (
                is_used and not (is_weight and value.array.squeeze().ndim > 1)
            )
            places[value] = add(
                step.name, step, parents, is_weight, value.array if is_kept else _NONE
            )
    found = {"values": facts, "outputs": [place(value) for value in outputs]}
    if sum(array.nbytes for array in arrays) > MAX_BYTES:
        return f"its values take more than {MAX_BYTES >> 30} GiB. Use a smaller batch"
    return found, arrays


def _is_float(value: Value) -> bool:
    return not value.opaque and is_real_float(value.array.dtype)
