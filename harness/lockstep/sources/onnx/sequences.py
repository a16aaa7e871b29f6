"""Gives a graph's sequences a form that Lockstep can pass: as tensors.

An input is one tensor, with the items along its first axis. An output is two: the values of all its
items in one row, and then their shapes in one row.
"""

from onnx import ModelProto, TensorProto, helper, parser

from lockstep.model_source import SHAPES
from lockstep.sources.onnx import nodes

_JOINING = """joining () => () {{
    {0}flat = Constant <value = int64[1] {{-1}}> ()
    {0}no_shapes = Constant <value = int64[0] {{}}> ()
    {0}no_values = Cast <to = {1}> ({0}no_shapes)
    {0}count = SequenceLength ({0}items)
    {0}yes = Constant <value = bool {{1}}> ()
    {0}values, {0}shapes = Loop ({0}count, {0}yes, {0}no_values, {0}no_shapes) <body = body (
        int64 {0}at, bool {0}go, {2}[?] {0}a, int64[?] {0}b
    ) => (bool {0}on, {2}[?] {0}c, int64[?] {0}d) {{
        {0}on = Identity ({0}go)
        {0}item = SequenceAt ({0}items, {0}at)
        {0}row = Reshape ({0}item, {0}flat)
        {0}shape = Shape ({0}item)
        {0}c = Concat <axis = 0> ({0}a, {0}row)
        {0}d = Concat <axis = 0> ({0}b, {0}shape)
    }}>
}}"""


def pass_as_tensors(model: ModelProto) -> None:
    graph = model.graph
    for number, value in enumerate([*graph.input, *graph.output]):
        if not (item := value.type.sequence_type.elem_type.tensor_type).elem_type:
            continue
        stem, name, kind = f"lockstep_sequence{number}_", value.name, item.elem_type
        _rename(model, name, items := f"{stem}items")
        if number < len(graph.input):
            sizes = [own.dim_value or None for own in item.shape.dim]
            shape = [None, *sizes] if item.HasField("shape") else None
            graph.node.append(helper.make_node("SplitToSequence", [name], [items], keepdims=0))
        else:
            text = _JOINING.format(stem, kind, TensorProto.DataType.Name(kind).lower())
            graph.node.extend(parser.parse_graph(text).node)
            graph.node[-1].output[:], shape = (name, name + SHAPES), [None]
            graph.output.append(
                helper.make_tensor_value_info(name + SHAPES, TensorProto.INT64, shape)
            )
        value.type.CopyFrom(helper.make_tensor_type_proto(kind, shape))


def _rename(model: ModelProto, old: str, new: str) -> None:
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]
        nodes.rename_captures(node, {old: new})
    for value in model.graph.value_info:
        value.name = new if value.name == old else value.name
