"""Copies and edits `FunctionDef`s."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python.framework import op_def_registry

from lockstep.arrays import Array, is_uniform

MAIN = "f0"

FunctionDef = Any
NodeDef = Any

# `_XlaMustCompile` would make the reference run on XLA. The others name functions or counters
# that differ from one trace to the next, and do not change what is computed.
_DROPPED_ATTRS = (
    "_XlaMustCompile",
    "_XlaCompile",
    "_noinline",
    "_gradient_op_type",
    "_class",
    "forward_function_name",
    "backward_function_name",
    "api_implements",
    "api_preferred_device",
)

IMPLEMENTS = "_lockstep_implements"
"""Keeps a function's `api_implements` without its random part: `lstm`. TFLite fuses by that
attribute, but under its own name it would let TensorFlow swap in another graph's function."""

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


def references(node: NodeDef) -> Iterator[Any]:
    """The `NameAttrList` of each function that a node calls."""
    for key in sorted(node.attr):
        attr = node.attr[key]
        kind = attr.WhichOneof("value")
        if kind == "func":
            yield attr.func
        elif kind == "list":
            yield from attr.list.func


def copy_of(function: FunctionDef) -> FunctionDef:
    result = function_pb2.FunctionDef()
    result.CopyFrom(function)
    return result


def canonical_functions(
    main: FunctionDef, lookup: Callable[[str], FunctionDef]
) -> tuple[dict[str, FunctionDef], dict[str, str]]:
    """Copies `main` and what it calls, named f0, f1, ... in order of first use, and unplaced.

    Returns the copies, and the new name of each old one.
    """
    names = {main.signature.name: MAIN}
    pending, functions = [main], {}
    for original in pending:
        function = copy_of(original)
        function.signature.name = names[original.signature.name]
        if "api_implements" in function.attr:
            function.attr[IMPLEMENTS].s = function.attr["api_implements"].s.partition(b"_")[0]
        _drop_attrs(function.attr)
        _make_calls_explicit(function, lookup)
        for node in function.node_def:
            node.ClearField("device")
            node.ClearField("experimental_debug_info")
            _drop_attrs(node.attr)
            for reference in references(node):
                if reference.name not in names:
                    names[reference.name] = f"f{len(names)}"
                    pending.append(lookup(reference.name))
                reference.name = names[reference.name]
        functions[function.signature.name] = function
    return functions, names


def _make_calls_explicit(function: FunctionDef, lookup: Callable[[str], FunctionDef]) -> None:
    """Older TensorFlow code, such as `ctc_loss`, calls a function by using its name as an op type.

    Each such node becomes a `StatefulPartitionedCall`, which the rest of Lockstep knows.
    """
    renamed = {}
    for node in function.node_def:
        if op_def_registry.get(node.op) is None:
            callee = lookup(node.op).signature
            node.attr.clear()
            node.attr["f"].func.name, node.op = node.op, "StatefulPartitionedCall"
            for key, arguments in (("Tin", callee.input_arg), ("Tout", callee.output_arg)):
                node.attr[key].list.SetInParent()
                node.attr[key].list.type.extend(argument.type for argument in arguments)
            for index, output in enumerate(callee.output_arg):
                renamed[f"{node.name}:{output.name}:0"] = f"{node.name}:output:{index}"
    for node in function.node_def if renamed else ():
        node.input[:] = [renamed.get(name, name) for name in node.input]
    for key, name in function.ret.items():
        function.ret[key] = renamed.get(name, name)


def _drop_attrs(attrs: Any) -> None:
    for name in _DROPPED_ATTRS:
        if name in attrs:
            del attrs[name]
