"""Turns a `GraphDef`, as a TF1 session runs it, into functions.

This opens frozen graphs and TF1 SavedModels. It also opens a TF2 SavedModel's signatures without
its Python objects, which is quicker, and works where those objects no longer load.
"""

import itertools
import uuid
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry
from tensorflow.python.saved_model import loader_impl

from lockstep.errors import UsageError
from lockstep.sources.tensorflow.functions import NodeDef, references

v1 = tf.compat.v1

GraphDef = Any

REFERENCE_VARIABLES = ("Variable", "VariableV2")
VARIABLES = (*REFERENCE_VARIABLES, "VarHandleOp")
_TABLES = ("HashTable", "MutableHashTable", "MutableHashTableOfTensors")
_ASSIGNMENTS = ("Assign", "AssignAdd", "AssignSub")


def node_of(tensor: str) -> str:
    return tensor.lstrip("^").partition(":")[0]


def full_name(tensor: str) -> str:
    return tensor if ":" in tensor else f"{tensor}:0"


def pruned(graph: GraphDef, ends: Iterable[str], fed: Collection[str] = ()) -> GraphDef:
    """A copy of what computes `ends`, without what only computes the `fed` tensors.

    Its functions get new names, as two models may use one name for different functions.
    """
    nodes, stops = {node.name: node for node in graph.node}, set(map(full_name, fed))
    fed_nodes, needed, pending = set(map(node_of, fed)), set(), list(ends)
    while pending:
        name = node_of(tensor := pending.pop())
        is_fed = name in fed_nodes if tensor.startswith("^") else full_name(tensor) in stops
        if not is_fed and name not in needed:
            needed.add(name)
            pending += nodes[name].input
    result = v1.GraphDef(versions=graph.versions, node=(n for n in graph.node if n.name in needed))
    library = {function.signature.name: function for function in graph.library.function}
    suffix, copied, waiting = f"_{uuid.uuid4().hex[:8]}", set(), [result.node]

    def renamed(name: str) -> str:
        if name not in copied:
            copied.add(name)
            function = result.library.function.add()
            function.CopyFrom(library[name])
            function.signature.name += suffix
            waiting.append(function.node_def)
        return name + suffix

    for node in result.node:
        node.input[:] = [name for name in node.input if name[0] != "^" or name[1:] in needed]
    for node in itertools.chain.from_iterable(waiting):
        node.ClearField("device")
        for attr in ("_class", "_gradient_op_type"):
            node.attr.pop(attr, None)
        node.op = renamed(node.op) if node.op in library else node.op
        for reference in references(node):
            reference.name = renamed(reference.name)
    return result


def restore(folder: Path, meta: Any, wanted: Iterable[NodeDef]) -> dict[str, Any]:
    """Starts a SavedModel in a session. Returns a TF2 object for each variable and table among the
    `wanted` nodes, and the path for each asset."""
    wanted = [n for n in wanted if n.op in VARIABLES or n.op.removesuffix("V2") in _TABLES]
    assets = {
        tensor: str(Path(tf.compat.as_str(path)).absolute())
        for tensor, path in loader_impl.get_asset_tensors(str(folder), meta).items()
    }
    saver, steps = meta.saver_def, []
    if saver.restore_op_name and any(node.op in VARIABLES for node in meta.graph_def.node):
        file = {saver.filename_tensor_name: str(folder / "variables" / "variables")}
        steps.append((node_of(saver.restore_op_name), file))
    steps += [(name, assets) for name in _initialisers(meta)]
    ends = [*(name for name, _ in steps), *(node.name for node in wanted), *assets]
    config = v1.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default() as graph, v1.Session(config=config) as session:
        tf.import_graph_def(pruned(meta.graph_def, ends), name="")
        for name, feeds in steps:
            session.run(graph.get_operation_by_name(name), feeds)
        values = session.run({node.name: _contents(node, graph) for node in wanted})
    held = {node.name: _holder(node, values.pop(node.name)) for node in wanted}
    return {**held, **{node_of(tensor): path for tensor, path in assets.items()}}


def _initialisers(meta: Any) -> list[str]:
    if "__saved_model_init_op" in meta.signature_def:
        tensors = meta.signature_def["__saved_model_init_op"].outputs.values()
        return [node_of(tensor.name) for tensor in tensors]
    for key in ("saved_model_main_op", "legacy_init_op", "table_initializer"):
        if key in meta.collection_def:
            return list(map(node_of, meta.collection_def[key].node_list.value))
    return []


def _contents(node: NodeDef, graph: Any) -> Any:
    handle = graph.get_tensor_by_name(f"{node.name}:0")
    if node.op in REFERENCE_VARIABLES:
        return handle
    if node.op == "VarHandleOp":
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=node.attr["dtype"].type)
    export = getattr(tf.raw_ops, "LookupTableExport" + "V2" * node.op.endswith("V2"))
    keys, values = (node.attr[key].type for key in ("key_dtype", "value_dtype"))
    return tuple(export(table_handle=handle, Tkeys=keys, Tvalues=values))


def _holder(node: NodeDef, contents: Any) -> Any:
    if node.op in VARIABLES:
        dtype = tf.as_dtype(node.attr["dtype"].type).base_dtype
        return tf.Variable(contents, False, name=node.name, dtype=dtype)
    types = (node.attr[key].type for key in ("key_dtype", "value_dtype"))
    keys, values = map(tf.constant, contents, types)
    unused = tf.zeros(values.shape[1:], values.dtype)  # Each lookup brings its own default.
    if node.op.startswith("HashTable"):
        return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), unused)
    table = tf.lookup.experimental.MutableHashTable(keys.dtype, values.dtype, unused)
    table.insert(keys, values)
    return table


def as_function(
    graph: GraphDef,
    inputs: Mapping[str, tuple[str, Any]],
    outputs: Mapping[str, str],
    held: Mapping[str, Any],
) -> Any:
    """A concrete function that takes and returns tensors by key, as a signature does.

    `graph` is `pruned`, and gets changed. `inputs` has each key's tensor name and `TensorSpec`.
    `held` is what `restore` gave.
    """
    fetched = _use_resources(graph, list(map(full_name, outputs.values())))
    graph = pruned(graph, fetched, [*held, *(name for name, _ in inputs.values())])
    used = {full_name(name) for node in graph.node for name in node.input} | set(fetched)

    def body(*tensors: Any) -> Any:
        feeds = {full_name(name): x for (name, _), x in zip(inputs.values(), tensors, strict=True)}
        for name, holder in ((n, h) for n, h in held.items() if full_name(n) in used):
            if isinstance(holder, tf.Variable):
                v1.get_default_graph().watch_variable(holder)
                holder = holder.handle
            feeds[full_name(name)] = tf.convert_to_tensor(
                getattr(holder, "resource_handle", holder)
            )
        feeds = {name: tensor for name, tensor in feeds.items() if name in used}
        results = tf.import_graph_def(graph, feeds, fetched, "")
        # Once XLA has inlined a call, what comes after it waits only for its control outputs.
        # An op in a branch of TF1's control flow may never run, so it cannot be one.
        own = v1.get_default_graph()
        has_branches = any(node.op == "Switch" for node in graph.node)
        ends = [x.op for x in results] if has_branches else own.get_operations()
        own.control_outputs.extend(
            op for op in ends if op._is_stateful or (has_branches and op.inputs)
        )
        return results

    # `tf.function` would order the ops that touch a variable, which breaks TF1's loops.
    specs = [spec for _, spec in inputs.values()]
    inner = v1.wrap_function(body, specs)

    def call(*args: Any) -> dict[str, Any]:
        return dict(zip(outputs, inner(*args), strict=True))

    function = tf.function(call, autograph=False).get_concrete_function(*specs)
    # As TensorFlow's own loader does it. A key such as `import/x` could not be a parameter's name.
    function._arg_keywords = list(inputs)
    return function


def _use_resources(graph: GraphDef, fetched: list[str]) -> list[str]:
    """Rewrites the ops on reference variables and tables to take handles, which TF2 has instead.

    Returns the names to fetch.
    """
    types = {n.name: n.attr["dtype"].type for n in graph.node if n.op in REFERENCE_VARIABLES}
    nodes = {node.name: node for node in graph.node}
    for node in graph.node:
        if node.op.startswith("LookupTable") and op_def_registry.get(f"{node.op}V2"):
            node.op += "V2"
    ends = [graph.node.add(name=f"lockstep_out{n}", op="Identity") for n in range(len(fetched))]

    def variable_of(tensor: str) -> str | None:
        """A write gives its variable back, and in a session `Identity` does not copy one."""
        name = node_of(tensor)
        if tensor.startswith("^") or name not in nodes or name in types:
            return name if name in types and not tensor.startswith("^") else None
        passes_on = nodes[name].op == "Identity" or _takes_references(nodes[name].op)[:1] == [True]
        return variable_of(nodes[name].input[0]) if passes_on else None

    for end, name in zip(ends, fetched, strict=True):
        end.input.append(name)
        end.attr["T"].type = types.get(variable_of(name) or "", 0)
    sources = {node.name: [variable_of(name) for name in node.input] for node in graph.node}
    writers = [n for n in graph.node if any(_takes_references(n.op)) and any(sources[n.name])]
    written = {name for node in writers for name in sources[node.name]}

    def read(name: str, variable: str, after: Iterable[str]) -> str:
        waits = dict.fromkeys(f"^{node_of(n)}" for n in after if node_of(n) in nodes)
        waits.pop(f"^{variable}", None)
        node = graph.node.add(name=name, op="ReadVariableOp", input=[variable, *waits])
        node.attr["dtype"].type = types[variable]
        return name

    for node in [node for node in graph.node if any(sources[node.name])]:
        before, by_reference = list(node.input), _takes_references(node.op)
        for index, variable in enumerate(sources[node.name]):
            if variable and by_reference[index : index + 1] == [True]:
                node.input[index] = variable
                node.input.extend(
                    [f"^{node_of(before[index])}"] * (node_of(before[index]) != variable)
                )
            elif variable and (variable in written or node_of(before[index]) == variable):
                # An op sees the value that the variable has when the op runs.
                after = before if variable in written else ()
                node.input[index] = read(f"{node.name}/read{index}", variable, after)
    for node in writers:
        _write_through_handle(node, types[sources[node.name][0] or ""])
    return [f"{e.name}:0" if e.attr["T"].type else e.input[0] for e in ends]


def _takes_references(op: str) -> list[bool]:
    definition = op_def_registry.get(op)
    return [argument.is_ref for argument in definition.input_arg] if definition else []


def _write_through_handle(node: NodeDef, dtype: int) -> None:
    name = f"{node.op}VariableOp" if node.op in _ASSIGNMENTS else f"Resource{node.op}"
    if not (definition := op_def_registry.get(name)):
        raise UsageError(
            f'The {node.op} op "{node.name}" takes a reference variable, and TensorFlow 2 has no '
            "such op. Export the model again after tf.compat.v1.enable_resource_variables()."
        )
    node.op, kept = name, {attr.name for attr in definition.attr} - {"validate_shape"}
    for key in set(node.attr) - kept:
        del node.attr[key]
    if "dtype" in kept:
        node.attr["dtype"].type = dtype
