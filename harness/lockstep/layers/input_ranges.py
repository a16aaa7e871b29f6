"""Finds the real values that each input of a quantised file can stand for."""

import numpy as np

from lockstep.ir import rules
from lockstep.ir.ops import Block, Constant, Node, ProgramError, Role, Tensor
from lockstep.ir.program import Program, Values

_NORMALISE = rules.ADD, rules.SUBTRACT, rules.MULTIPLY, rules.DIVIDE
_KEEP = rules.MOVE, rules.RESHAPE, rules.TRANSPOSE, rules.CAST

_MOST_OPS = 20
"""How many ops may come between an input and its quantising."""

Ends = tuple[float, float] | None


def input_ranges(program: Program, values: Values) -> list[Ends]:
    """For each argument that the file quantises, at once or after normalising it. It needs only
    the `values` of the weights."""
    block: Block = program.in_real_numbers(values)
    slots = list(zip(block.arguments, program.slots, values, strict=True))
    known = {name: value for name, slot, value in slots if slot.kind != "argument"}
    known |= {
        node.outputs[0]: node.op.value for node in block.nodes if isinstance(node.op, Constant)
    }
    users: dict[str, list[Node]] = {}
    for node in block.nodes:
        for name in node.inputs:
            users.setdefault(name, []).append(node)

    def first(name: str, depth: int) -> Ends:
        found = (before(node, name, depth) for node in users.get(name, ()))
        return next(filter(None, found), None) if depth < _MOST_OPS else None

    def before(node: Node, name: str, depth: int) -> Ends:
        op = node.op
        grid = op.input_grids.get(list(node.inputs).index(name))
        if grid := grid or (op.grids.get(0) if op.type.upper().startswith("QUANTIZE") else None):
            low, high = (grid.real(np.array(end)) for end in grid.limits)
            return float(low.max()), float(high.min())
        if op.role is Role.FORWARD or (op.rule in _KEEP and op.output_types[0].kind == "f"):
            return first(node.outputs[0], depth + 1)
        is_normalising = op.rule in _NORMALISE and sum(own in known for own in node.inputs) == 1
        if not is_normalising or not (after := first(node.outputs[0], depth + 1)):
            return None
        try:
            zero, one = (
                op.execute(
                    [
                        Tensor(known.get(own, np.full(1, x, dtype)))
                        for own, dtype in zip(node.inputs, op.input_types, strict=True)
                    ]
                )[0].array
                for x in (0, 1)
            )
        except ProgramError:
            return None
        with np.errstate(all="ignore"):
            lows, highs = np.sort([(end - zero) / (one - zero) for end in after], axis=0)
        # Each channel may have its own mean and deviation, and none of them may clip.
        ends = float(lows.max()), float(highs.min())
        return ends if -np.inf < ends[0] < ends[1] < np.inf else None

    return [first(name, 0) for name, slot, _ in slots if slot.kind == "argument"]
