"""Gets the StableHLO of `XlaCallModule` ops to a backend as it was written.

TensorFlow's export would send it through XLA, which rewrites ops and drops their lines.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from lockstep.arrays import Array, Spec
from lockstep.model import stablehlo_ops
from lockstep.sources.tensorflow.editing import PREFIX
from lockstep.sources.tensorflow.graph import MAIN, FunctionDef, Graph, copy_of
from lockstep.ir.interpreter import GraphInterpreter, run_plainly
from lockstep.sources.tensorflow.ops import Op, Tensor
from lockstep.sources.tensorflow.stablehlo_ops import ModuleOp
from lockstep.sources.stablehlo import BYTECODE, is_installed


def whole_program(graph: Graph) -> ModuleOp | None:
    """The module, if the graph is one of the user's with nothing around it."""
    op, *others = stablehlo_ops.modules_of(graph).values() or [None]
    if not (op and is_installed()) or others or stablehlo_ops.FILE not in op.node.attr:
        return None
    main = graph.main
    copies = {f"{n.name}:output:0": n.input[0] for n in main.node_def if n.op == "Identity"}
    results = [copies.get(main.ret[output.name]) for output in main.signature.output_arg]
    is_all = results == [f"{op.node.name}:output:{n}" for n in range(len(op.output_types))]
    is_all &= [*op.node.input] == [argument.name for argument in main.signature.input_arg]
    return (
        op if is_all and len(graph.arguments) == len(graph.slots) and op.function == MAIN else None
    )


def text_of(op: ModuleOp, values: Sequence[Array] | None) -> tuple[str, list[Spec], list[str]]:
    """The program for these arguments or else for all, its results, and how it was changed."""
    from lockstep.sources.stablehlo import modules

    module, data = op.contents.module, op.attrs["module"]
    changes = [*filter(None, [op.node.attr[stablehlo_ops.CHANGES].s.decode()])]
    if values is not None and op.is_open and op.contents.is_dynamic:
        module = op.contents.fixed(op.arguments([value.shape for value in values]))[0]
        changes.append("its open dimensions set for each call")
    is_as_typed = not (changes or data.startswith(BYTECODE))
    text = data.decode() if is_as_typed else modules.text_of(module)
    return text, modules.signature(module)[1], changes


@dataclass(frozen=True)
class Placeholders:
    """A graph's functions with a custom call in place of each module, which XLA leaves alone."""

    functions: Mapping[str, FunctionDef]
    _modules: Mapping[str, Callable[[], bytes]]

    def fill_in(self, exported: str) -> str:
        from lockstep.sources.stablehlo import assembly

        return assembly.fill_in(exported, self._modules)


def _fixed_modules(graph: Graph, values: Sequence[Array | None]) -> dict[tuple[str, str], Any]:
    """Each open module with the shapes that it has in this call. Empty if any are not known."""
    ops = {key: op for key, op in stablehlo_ops.modules_of(graph).items() if op.is_open}
    found, finder = {key: op.contents.module for key, op in ops.items()}, _ShapeFinder(graph)
    if dynamic := [key for key, op in ops.items() if op.contents.is_dynamic]:
        with contextlib.suppress(tf.errors.OpError):
            finder.run(values, run_plainly, sys.maxsize)
    for key in dynamic:
        if len(seen := finder.arguments.get(ops[key], set())) != 1:
            return {}
        found[key] = ops[key].contents.fixed(*seen)[0]
    return found


def with_fixed_shapes(graph: Graph, values: Sequence[Array | None]) -> Graph:
    """A converter would otherwise get open dimensions inside a function of fixed ones."""
    ops = stablehlo_ops.modules_of(graph)
    if not any(op.is_open and op.contents.is_dynamic for op in ops.values()):
        return graph
    from lockstep.sources.stablehlo import modules

    fixed = _fixed_modules(graph, values)
    functions = {name: copy_of(function) for name, function in graph.functions.items()}
    for name, function in functions.items():
        for node in (node for node in function.node_def if (name, node.name) in fixed):
            module = fixed[name, node.name]
            node.attr.clear()
            text = modules.text_of(module).encode()
            stablehlo_ops.make_module_node(node, text, *modules.signature(module))
    return replace(graph, functions=functions)


def placeholders(graph: Graph, values: Sequence[Array]) -> Placeholders | None:
    """`None` if there is no module to replace, or if the shapes of one are not known."""
    if not (fixed := _fixed_modules(graph, values)):
        return None
    from lockstep.sources.stablehlo import modules

    functions = {name: copy_of(function) for name, function in graph.functions.items()}
    parts: dict[str, Callable[[], bytes]] = {}
    for name, function in functions.items():
        own = [node for node in function.node_def if (name, node.name) in fixed]
        for node in own:
            module, target = fixed[name, node.name], f"{PREFIX}module{len(parts)}"
            parts[target] = functools.partial(modules.bytecode_of, module)
            _make_placeholder(node, target, modules.signature(module)[1])
        _rename_outputs(function, {node.name for node in own})
    return Placeholders(functions, parts)


class _ShapeFinder(GraphInterpreter):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.arguments: dict[Op, set[tuple[Spec, ...]]] = {}

    def step(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        if isinstance(op, ModuleOp):
            self.arguments.setdefault(op, set()).add(tuple(op.arguments([x.shape for x in inputs])))
        return super().step(op, inputs)


def _make_placeholder(node: Any, target: str, results: Sequence[Spec]) -> None:
    types = {"operand_dtypes": [*node.attr["Tin"].list.type]}
    types["result_dtypes"] = [*node.attr["Tout"].list.type]
    node.attr.clear()
    node.op, attr = "XlaCustomCallV2", node.attr
    attr["call_target_name"].s, attr["backend_config"].s = target.encode(), b""
    attr["has_side_effect"].b = False
    for key in (*types, "result_shapes"):
        attr[key].list.SetInParent()
        attr[key].list.type.extend(types.get(key, ()))
    attr["result_shapes"].list.shape.extend(tf.TensorShape(s.shape).as_proto() for s in results)


def _rename_outputs(function: FunctionDef, nodes: set[str]) -> None:
    def renamed(tensor: str) -> str:
        is_own = tensor.partition(":")[0] in nodes
        return tensor.replace(":output:", ":results:") if is_own else tensor

    for node in function.node_def if nodes else ():
        node.input[:] = [*map(renamed, node.input)]
    for key, tensor in function.ret.items():
        function.ret[key] = renamed(tensor)


def run_on_reference_interpreter(_: Graph, text: str, inputs: Sequence[Array]) -> list[Array]:
    """A task for the worker, as that interpreter ends its process at an op that it lacks."""
    from lockstep.sources.stablehlo import other_runners

    return other_runners.on_reference_interpreter(text, inputs)
