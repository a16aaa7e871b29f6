"""ATen ops as JSON, which is how a program is kept and stored. Reading it runs no code.

A graph has `arguments`, `nodes` and `results`. A node's `args` and `kwargs` name its `inputs` by
their places: `{"tensor": 0}`, or `{"number": 0}` for one that it takes as a Python number. Its
`picks` say where each of its `outputs` is in what the op returns, and `used` lists those that
something takes.
"""

from __future__ import annotations

import importlib
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from lockstep.errors import first_line
from lockstep.ir.sites import site_among
from lockstep.sources.pytorch.tensors import name_of

Graph = dict[str, Any]
Node = dict[str, Any]


class Unsupported(Exception):
    """A graph has something that Lockstep cannot keep."""


_ON_NUMBERS = {
    **{
        f"operator.{name}": getattr(operator, name)
        for name in """abs add and_ eq floordiv ge gt le lshift lt mod mul ne neg not_ or_ pos pow
        rshift sub truediv xor""".split()
    },
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{
        f"torch.sym_{name}": getattr(torch, f"sym_{name}")
        for name in "float int ite max min not sqrt sum".split()
    },
}
_NAMES = {function: name for name, function in _ON_NUMBERS.items()}

_CONTROL = """associative_scan auto_functionalized auto_functionalized_v2 cond flex_attention
    map_impl scan while_loop wrap_with_autocast wrap_with_set_grad_enabled""".split()

_REACHES_OUT = re.compile(
    r"aten\.(from_file|save|_print|warn)\b|(debugprims|prim|profiler|inductor|export|rpc)\.|.*c10d"
)
"""Ops that use files, the network, or other code. A program may come from anyone."""

_NOTHING_TO_CHECK = "aten._assert_tensor_metadata.default", "aten._print.default"

_ENUMS = torch.dtype, torch.layout, torch.memory_format
_NUMBER_TYPES = {bool | torch.SymBool: "bool", int | torch.SymInt: "int64"}


def target_of(name: str) -> Callable[..., Any]:
    """The function that a node's `op` names."""
    space, *path = name.split(".")
    if name in _ON_NUMBERS:
        return _ON_NUMBERS[name]  # type: ignore[no-any-return]
    if _REACHES_OUT.match(name):
        raise Unsupported(f"Lockstep does not run {name}, which reaches outside the model.")
    found = None
    if space == "quantized_decomposed":
        importlib.import_module("torch.ao.quantization.fx._decomposed")
    if re.fullmatch(r"\w+\.\w+(\.\w+)?", name, re.ASCII):
        found = getattr(getattr(torch.ops, space, None), path[0], None)
    if space == "higher_order" and found and path[0] in _CONTROL and not path[1:]:
        return found  # type: ignore[no-any-return]
    found = getattr(found, path[-1], None) if path[1:] else None
    if not isinstance(found, torch._ops.OpOverload):
        raise Unsupported(f"This PyTorch has no op {name:.100}.")
    return found  # type: ignore[no-any-return]


def expression_of(name: str) -> str:
    """How Python code names an op."""
    target_of(name)
    return name if name in _ON_NUMBERS or name.startswith("aten.") else f"torch.ops.{name}"


def gives_numbers(node: Node) -> bool:
    if node["op"] in _ON_NUMBERS:
        return True
    returns: Any = getattr(getattr(target_of(node["op"]), "_schema", None), "returns", ())
    return bool(returns) and "Tensor" not in str(returns[0].type)


def _name_of_target(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(target)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    if target not in _NAMES:
        raise Unsupported(f"It calls {getattr(target, '__name__', target)}, which is no op.")
    return _NAMES[target]


def named_arguments(node: Node) -> dict[str, Any]:
    """Its arguments by their names in the op's schema, with the defaults for those left out."""
    declared = getattr(getattr(target_of(node["op"]), "_schema", None), "arguments", ())
    found = {own.name: own.default_value for own in declared}
    return found | dict(zip(found, node["args"], strict=False)) | dict(node["kwargs"])


def references(value: Any) -> Iterator[dict[str, Any]]:
    """Each `{"tensor": n}`, `{"graph": g}` and so on, in some of a node's arguments."""
    if isinstance(value, dict):
        yield value
    for item in value if isinstance(value, list) else ():
        yield from references(item)


def references_of(node: Node) -> Iterator[dict[str, Any]]:
    return references([*node["args"], *node["kwargs"].values()])


def all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph["nodes"]:
        yield node
        for inner in (own["graph"] for own in references_of(node) if "graph" in own):
            yield from all_nodes(inner)


def decoded(value: Any, refer: Callable[[str, Any], Any]) -> Any:
    """An argument as the op takes it. `refer` gives a `tensor`, a `number` or a `graph`."""
    if isinstance(value, list):
        return [decoded(item, refer) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, own),) = value.items()
    if kind == "torch":
        if not isinstance(found := vars(torch).get(own), _ENUMS):
            raise Unsupported(f"PyTorch has no type or layout {own!r:.100}.")
        return found
    made: dict[str, Callable[[Any], Any]] = {"float": float, "complex": complex, "op": target_of}
    return (
        torch.device("cpu")
        if kind == "cpu"
        else made[kind](own)
        if kind in made
        else refer(kind, own)
    )


class Reader:
    """Turns one of PyTorch's graphs, in which no op changes a tensor, into JSON."""

    def __init__(
        self, path_of: Callable[[str], str] = str, stacks: Mapping[str, str] | None = None
    ) -> None:
        """`path_of` gives a module's path as users know it. `stacks` has the stack of each node of
        an earlier form of the graph, by the node's name."""
        self._path_of, self._stacks = path_of, stacks or {}

    def graph(self, module: fx.GraphModule, scope: str = "") -> Graph:
        names: dict[fx.Node, str] = {}
        nodes, arguments = list[Node](), list[str]()
        for node in module.graph.nodes:
            if node.op == "placeholder":
                arguments.append(names.setdefault(node, node.name))
            elif node.op == "call_function" and node.target is not operator.getitem:
                if (op := _name_of_target(node.target)) not in _NOTHING_TO_CHECK:
                    nodes.append(self._node(module, node, op, names, scope))
        results, given = [], module.graph.output_node().args[0]
        for at, own in enumerate(given if isinstance(given, tuple | list) else [given]):
            if isinstance(own, fx.Node):
                results.append(names[own])
            elif isinstance(own, bool | int | float):
                results.append(f"result.{at}")
                nodes.append(_scalar(results[-1], own))
        return {"arguments": arguments, "nodes": nodes, "results": results}

    def _node(
        self, module: fx.GraphModule, node: fx.Node, op: str, names: dict[fx.Node, str], scope: str
    ) -> Node:
        inputs: list[str] = []
        is_draw = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())

        def encoded(value: Any) -> Any:
            if isinstance(value, fx.Node) and value.op == "get_attr":
                held = operator.attrgetter(str(value.target))(module)
                if isinstance(held, fx.GraphModule):
                    return {"graph": self.graph(held, f"{scope}{node.name}.{value.name}.")}
                if is_draw and isinstance(held, torch.Generator):
                    return None
            if isinstance(value, fx.Node) and value in names:
                inputs.append(names[value])
                is_tensor = isinstance(value.meta.get("val"), torch.Tensor)
                return {"tensor" if is_tensor else "number": len(inputs) - 1}
            if isinstance(value, tuple | list):
                return [*map(encoded, value)]
            return None if is_draw and isinstance(value, torch.Generator) else _plain(value, op)

        args, kwargs = encoded(node.args), {key: encoded(x) for key, x in node.kwargs.items()}
        picks = list(_picks([node], node.meta.get("val"), []))
        outputs = [f"{node.name}.{at}" for at in range(len(picks))]
        for name, (_, _, takers) in zip(outputs, picks, strict=True):
            names.update(dict.fromkeys(takers, name))
        values = (own.meta.get("val") for own in node.all_input_nodes)
        ranks = [own.ndim for own in values if isinstance(own, torch.Tensor)]
        if not ranks and "dtype=" in str(getattr(node.target, "_schema", "")) and len(picks) == 1:
            kwargs["dtype"] = {"torch": picks[0][1]}  # The default type may be another later.
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        path = self._path_of(paths[-1]) if paths else ""
        return {
            "op": op,
            "name": f"{path}/" * bool(path) + scope + node.name,
            "args": args,
            "kwargs": kwargs,
            "inputs": inputs,
            "outputs": outputs,
            "picks": [place for place, *_ in picks],
            "types": [dtype for _, dtype, _ in picks],
            "used": [place for place, _, takers in picks if any(own.users for own in takers)],
            "rank": next(iter(ranks), 0),
            "site": self._site(node.meta.get("stack_trace") or ""),
        }

    def _site(self, stack: str) -> list[Any] | None:
        """An op inside `autocast` is traced again from generated code, which has its old name."""
        if found := re.search(r'"<eval_with_key>.*\n\s*(\w+) = ', stack):
            stack = self._stacks.get(found[1], stack)
        frames = re.findall(r'File "((?!<eval_with_key)[^"]+)", line (\d{1,9})', stack)
        site = site_among((file, int(line)) for file, line in reversed(frames))
        return [site.file, site.line, site.code] if site else None


def _picks(
    nodes: Sequence[fx.Node], value: Any, place: list[int]
) -> Iterator[tuple[list[int], str, Sequence[fx.Node]]]:
    """Each result's place and type, with the nodes that stand for it."""
    if isinstance(value, tuple | list):
        users = [own for node in nodes for own in node.users if own.target is operator.getitem]
        for at, item in enumerate(value):
            yield from _picks([own for own in users if own.args[1] == at], item, [*place, at])
    elif isinstance(value, torch.Tensor):
        if value.layout is not torch.strided or value.is_quantized:
            raise Unsupported("It makes a sparse or a quantised tensor.")
        yield place, name_of(value.dtype), nodes
    elif value is not None:
        yield place, _number_type(value), nodes


def _number_type(value: Any) -> str:
    return next(
        (name for kind, name in _NUMBER_TYPES.items() if isinstance(value, kind)), "float64"
    )


def _plain(value: Any, op: str) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, complex):
        return {"complex": repr(value)}
    if isinstance(value, _ENUMS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"cpu": True}
    if isinstance(value, torch._ops.OpOverload):
        return {"op": str(value)}
    raise Unsupported(f"{op} takes {first_line(repr(value), 80)}, which is no tensor or number.")


def plain_node(op: str, name: str, args: list[Any], inputs: list[str], dtype: str) -> Node:
    """For an op with one result, which has the node's name, and whose type it is told."""
    return {
        **{"op": op, "name": name, "args": args, "kwargs": {"dtype": {"torch": dtype}}},
        **{"inputs": inputs, "outputs": [name], "picks": [[]], "types": [dtype], "used": [[]]},
        **{"rank": 0, "site": None},
    }


def _scalar(name: str, value: float) -> Node:
    op = "aten.scalar_tensor.default"
    return plain_node(op, name, [_plain(value, op)], [], _number_type(value))
