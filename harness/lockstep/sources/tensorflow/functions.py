"""Small edits to `FunctionDef`s."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from lockstep.arrays import Array, is_uniform
from lockstep.sources.tensorflow.graph import FunctionDef

PREFIX = "lockstep_"
"""Starts the name of every node and argument that is ours, not the user's."""


def type_enum(dtype: Any) -> int:
    return int(tf.as_dtype(dtype).as_datatype_enum)


def add_node(
    function: FunctionDef, name: str, op: str, inputs: Sequence[str], **types: int
) -> None:
    node = function.node_def.add(name=name, op=op, input=inputs)
    for attr, dtype in types.items():
        node.attr[attr].type = dtype


def add_constant(function: FunctionDef, name: str, value: Array) -> str:
    if value.size > 64 and is_uniform(value):  # Stored as one value.
        tensor = tf.make_tensor_proto(value.reshape(-1)[:1], shape=value.shape)
    else:
        tensor = tf.make_tensor_proto(value)
    add_node(function, name, "Const", [], dtype=tensor.dtype)
    function.node_def[-1].attr["value"].tensor.CopyFrom(tensor)
    return f"{name}:output:0"


def add_output(function: FunctionDef, tensor: str, dtype: int) -> None:
    name = f"{PREFIX}out{len(function.signature.output_arg)}"
    add_node(function, f"{name}_value", "Identity", [tensor], T=dtype)
    function.signature.output_arg.add(name=name, type=dtype)
    function.ret[name] = f"{name}_value:output:0"


def replace_uses(function: FunctionDef, argument: str, tensor: str) -> None:
    """Makes all that reads an argument read another node's output instead."""
    swaps = {argument: tensor, f"^{argument}": f"^{tensor.partition(':')[0]}"}
    for node in function.node_def:
        for index, name in enumerate(node.input):
            if name in swaps:
                node.input[index] = swaps[name]
    for key, name in function.ret.items():
        function.ret[key] = swaps.get(name, name)


def keep_arguments(function: FunctionDef, order: Sequence[int]) -> None:
    """Keeps these arguments, in this order, and forgets their traced shapes."""
    arguments = [
        type(arg).FromString(arg.SerializeToString()) for arg in function.signature.input_arg
    ]
    del function.signature.input_arg[:]
    function.signature.input_arg.extend(arguments[index] for index in order)
    function.arg_attr.clear()
    function.resource_arg_unique_id.clear()
    if "_input_shapes" in function.attr:
        del function.attr["_input_shapes"]
