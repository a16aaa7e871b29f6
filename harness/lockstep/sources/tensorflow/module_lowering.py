"""Gets the StableHLO of `XlaCallModule` ops to a backend as it was written.

TensorFlow's export would send it through XLA, which rewrites ops and drops their lines.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from lockstep.arrays import Array, Spec
from lockstep.ir.interpreter import Interpreter
from lockstep.ir.ops import Op, ProgramError, Tensor
from lockstep.ir.program import Values
from lockstep.sources.tensorflow.functions import PREFIX, FunctionDef, copy_of
from lockstep.sources.tensorflow.graph import Graph
from lockstep.sources.tensorflow.modules import ModuleOp, make_module_node


@dataclass(frozen=True)
class Placeholders:
    """A graph's functions with a custom call in place of each module, which XLA leaves alone."""

    functions: Mapping[str, FunctionDef]
    _modules: Mapping[str, Callable[[], bytes]]

    def fill_in(self, exported: str) -> str:
        from lockstep.sources.stablehlo import assembly

        return assembly.fill_in(exported, self._modules)


def _fixed_modules(graph: Graph, values: Values) -> dict[tuple[str, str], Any]:
    """Each open module with the shapes that it has in this call. Empty if any are not known."""
    ops = {key: op for key, op in graph.modules.items() if not op.why_closed}
    found, finder = {key: op.contents.module for key, op in ops.items()}, _ShapeFinder()
    if dynamic := [key for key, op in ops.items() if op.contents.is_dynamic]:
        with contextlib.suppress(ProgramError):
            finder.run(graph, values)
    for key in dynamic:
        if len(seen := finder.arguments.get(ops[key], {})) != 1:
            return {}
        found[key] = ops[key].contents.fixed(*seen.values())[0]
    return found


def with_fixed_shapes(graph: Graph, values: Sequence[Array | None]) -> Graph:
    """A converter would otherwise get open dimensions inside a function of fixed ones."""
    if not any(not op.why_closed and op.contents.is_dynamic for op in graph.modules.values()):
        return graph
    from lockstep.sources.stablehlo import modules

    fixed = _fixed_modules(graph, values)
    functions = {name: copy_of(function) for name, function in graph.functions.items()}
    for name, function in functions.items():
        for node in (node for node in function.node_def if (name, node.name) in fixed):
            module = fixed[name, node.name]
            node.attr.clear()
            text = modules.text_of(module).encode()
            make_module_node(node, text, *modules.signature(module))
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


class _ShapeFinder(Interpreter):
    def __init__(self) -> None:
        super().__init__()
        self.arguments: dict[Op, dict[object, list[Array]]] = {}
        """For each module, arguments of each set of shapes that it has had."""

    def step(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        if isinstance(op, ModuleOp):
            arrays = [tensor.array for tensor in inputs]
            self.arguments.setdefault(op, {})[tuple(x.shape for x in arrays)] = arrays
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
