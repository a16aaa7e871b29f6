"""Moves large constants out of a graph's functions, so that they are handled as weights are."""

import math
from collections.abc import Iterator

import tensorflow as tf

from lockstep.arrays import LARGE_WEIGHTS_BYTES, Array, frozen
from lockstep.sources.tensorflow.functions import (
    MAIN,
    PREFIX,
    FunctionDef,
    NodeDef,
    references,
    type_enum,
)

_LEAST_VALUES = 4097
"""A smaller constant may be a shape or a list of axes, which XLA needs to see."""


def lift_constants(functions: dict[str, FunctionDef]) -> list[tuple[str, Array]]:
    """Makes them the last arguments of the main function, if together they are large.

    Returns their names and values. Those inside a loop or a branch stay where they are.
    """
    fixed = {
        reference.name
        for function in functions.values()
        for node in function.node_def
        if not _is_call(node)
        for reference in references(node)
    }
    pending = list(fixed)
    while pending:
        called = {r.name for node in functions[pending.pop()].node_def for r in references(node)}
        pending += called - fixed
        fixed |= called
    movable = (n for name, f in functions.items() if name not in fixed for n in _large(f))
    if sum(node.attr["value"].tensor.ByteSize() for node in movable) < LARGE_WEIGHTS_BYTES:
        return []
    values: list[tuple[str, Array]] = []
    taken: dict[str, list[int]] = {name: [] for name in fixed}

    def lift(name: str) -> list[int]:
        """The positions in `values` of the arguments that this function gains."""
        if name in taken:
            return taken[name]
        function, own = functions[name], taken.setdefault(name, [])

        def argument(position: int) -> str:
            label = f"{PREFIX}weight{position}"
            if position not in own:
                own.append(position)
                dtype = type_enum(values[position][1].dtype)
                function.signature.input_arg.add(name=label, type=dtype)
            return label

        for node in list(_large(function)):
            values.append((node.name, frozen(tf.make_ndarray(node.attr["value"].tensor))))
            node.op, node.attr["T"].type = "Identity", node.attr["dtype"].type
            node.input.insert(0, argument(len(values) - 1))
            del node.attr["value"], node.attr["dtype"]
        for node in filter(_is_call, function.node_def):
            for position in lift(node.attr["f"].func.name):
                types = node.attr["Tin"].list.type
                node.input.insert(len(types), argument(position))
                types.append(type_enum(values[position][1].dtype))
        if own:
            function.attr.pop("_input_shapes", None)
        return own

    lifted = [values[position] for position in lift(MAIN)]
    for name in (name for name, own in taken.items() if own):
        # A message keeps the memory of what is deleted from it, until it is parsed anew.
        functions[name] = type(functions[name]).FromString(functions[name].SerializeToString())
    return lifted


def _is_call(node: NodeDef) -> bool:
    return bool(node.op.endswith("PartitionedCall"))


def _large(function: FunctionDef) -> Iterator[NodeDef]:
    for node in (node for node in function.node_def if node.op == "Const"):
        tensor = node.attr["value"].tensor
        count = math.prod(dimension.size for dimension in tensor.tensor_shape.dim)
        # A tensor of equal values is stored as one value, and costs nothing.
        dtype = tf.as_dtype(tensor.dtype)
        if (
            dtype != tf.string
            and not dtype.is_quantized
            and count >= _LEAST_VALUES
            and tensor.ByteSize() >= count
        ):
            yield node
