"""Writes a graph as Python: the module that backends are given, and that a bug report shows."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from lockstep.sources.pytorch import graphs
from lockstep.sources.pytorch.graphs import Graph, Node

_IMPORTS = "import math\nimport operator\n\nimport torch\n\naten = torch.ops.aten\n"

_CLASS = """

class Model(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        for number, weight in enumerate(weights):
            self.register_buffer(f"weight_{number}", weight)

"""

_VIEWS = "aten.view.default", "aten._unsafe_view.default"
"""A slice's inputs may be laid out in another way than the tensors that they stand for."""


class _Text(str):
    """Code, among values that are written as `repr` gives them."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def _literal(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_literal, value)]
    if isinstance(value, torch.device):
        return "cpu"
    if isinstance(value, torch._ops.OpOverload):
        return _Text(graphs.expression_of(str(value)))
    if isinstance(value, complex) or (
        isinstance(value, float) and not re.search(r"\d", f"{value}")
    ):
        return _Text(f"{type(value).__name__}({str(value)!r})")
    return value


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._count = itertools.count()

    def _fresh(self, stem: str) -> str:
        word = re.sub(r"^[^A-Za-z]+|[^A-Za-z0-9_]", "", stem)[:24].rstrip("_")
        return f"{word or 'x'}_{next(self._count)}"

    def function(
        self,
        name: str,
        graph: Graph,
        indent: str,
        held: Mapping[str, str],
        numbers: Mapping[str, str],
    ) -> None:
        """`held` has the code for each argument that is no parameter. `numbers` has the type of
        each that is a Python number."""
        names = {own: held.get(own) or self._fresh("x") for own in graph["arguments"]}
        taken = [names[own] for own in graph["arguments"] if own not in held]
        self.lines.append(
            f"{indent}def {name}({', '.join(['self'] * (name == 'forward') + taken)}):"
        )
        numbers = dict(numbers)
        for node in graph["nodes"]:
            self._node(node, f"{indent}    ", names, numbers)
        results = [
            _as_tensor(names[own], numbers[own])
            if own in numbers and name == "forward"
            else names[own]
            for own in graph["results"]
        ]
        is_bare = name.startswith("condition")
        self.lines.append(
            f"{indent}    return {', '.join(results)}{',' * (not is_bare)}"
            if results
            else f"{indent}    return ()"
        )

    def _node(
        self, node: Node, indent: str, names: dict[str, str], numbers: dict[str, str]
    ) -> None:
        inputs, op = node["inputs"], node["op"]
        operands = [own for own in graphs.references(node["args"][2:]) if "graph" not in own]

        def refer(kind: str, own: Any) -> _Text:
            if kind == "graph":
                is_condition = op == "higher_order.while_loop" and own is node["args"][0]["graph"]
                pairs = zip(own["arguments"], operands, strict=False)
                inside = {name: "int64" for name, operand in pairs if "number" in operand}
                name = self._fresh("condition" if is_condition else "block")
                self.function(name, own, indent, {}, inside)
                return _Text(name)
            is_tensor = inputs[own] not in numbers
            return _Text(names[inputs[own]] + ".item()" * (kind == "number" and is_tensor))

        def written(value: Any) -> str:
            own = _literal(graphs.decoded(value, refer))
            return repr(tuple(own) if isinstance(own, list) and op.startswith("higher") else own)

        if not all(key.isidentifier() for key in node["kwargs"]):
            raise graphs.Unsupported(f"{op} has an argument whose name is no name.")
        given = [*map(written, node["args"])]
        given += [f"{key}={written(own)}" for key, own in node["kwargs"].items()]
        function = graphs.expression_of("aten.reshape.default" if op in _VIEWS else op)
        name = self._fresh(op.split(".")[1])
        self.lines.append(f"{indent}{name} = {function}({', '.join(given)})")
        for output, pick in zip(node["outputs"], node["picks"], strict=True):
            names[output] = name + "".join(f"[{int(at)}]" for at in pick)
        if graphs.gives_numbers(node):
            numbers.update(zip(node["outputs"], node["types"], strict=True))


def _as_tensor(code: str, dtype: str) -> str:
    return f"torch.scalar_tensor({code}, dtype={graphs.decoded({'torch': dtype}, max)})"


def number_arguments(graph: Graph) -> frozenset[int]:
    """The places of those that an op takes as a Python number. An export needs their values."""
    taken = {
        node["inputs"][own["number"]]
        for node in graph["nodes"]
        for own in graphs.references_of(node)
        if "number" in own
    }
    return frozenset(at for at, name in enumerate(graph["arguments"]) if name in taken)


def text_of(graph: Graph, values: Sequence[Any], fed: Sequence[int]) -> tuple[str, list[int]]:
    """The class `Model`, which takes the arguments in `fed`. Also those that are its weights."""
    names, baked = graph["arguments"], number_arguments(graph)
    weights = [at for at in range(len(names)) if at not in fed and at not in baked]
    held = {names[at]: f"self.weight_{number}" for number, at in enumerate(weights)}
    held |= {names[at]: f"({_literal(values[at].item())!r})" for at in baked}
    numbers = {names[at]: values[at].dtype.name for at in baked}
    (writer := _Writer()).function("forward", graph, "    ", held, numbers)
    text = _IMPORTS + _CLASS + "\n".join(writer.lines) + "\n"
    needed = "import torch.ao.quantization.fx._decomposed\n" * ("quantized_decomposed" in text)
    return text.replace("import torch\n", f"import torch\n{needed}", 1), weights


def function_of(graph: Graph, is_condition: bool = False) -> Any:
    """For a graph that an op takes as an argument."""
    name = "condition" if is_condition else "block"
    (writer := _Writer()).function(name, graph, "", {}, {})
    return defined(_IMPORTS + "\n".join(writer.lines))[name]


@functools.lru_cache(64)
def defined(text: str) -> dict[str, Any]:
    """What such a text defines. Its only words that come from a file are the names of real ops."""
    found: dict[str, Any] = {}
    exec(compile(text, "<lockstep>", "exec"), found)
    return found
