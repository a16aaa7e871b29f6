"""A traced function as plain data, free of the objects that it was traced from."""

from __future__ import annotations

import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tensorflow.core.framework import function_pb2
from tensorflow.python.framework import op_def_registry

from lockstep.arrays import Spec
from lockstep.model_source import Source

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


@dataclass(frozen=True)
class Slot:
    """One input of a graph.

    A `variable` or a `constant` (a captured tensor) takes its value from the module's state. A
    `resource` is some other handle, such as a lookup table's, which only TensorFlow can use.
    """

    kind: Literal["argument", "variable", "constant", "resource"]
    spec: Spec

    @property
    def name(self) -> str:
        return self.spec.name


@dataclass(frozen=True)
class Site:
    """Where the user's code created an op."""

    file: str
    line: int
    code: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


Sites = Mapping[tuple[str, str], Site]
"""Keyed by the names of the function and the node."""


@dataclass(frozen=True, eq=False)
class Graph:
    """A function and all that it calls. `functions[MAIN]` takes the slots in order."""

    name: str
    functions: Mapping[str, FunctionDef]
    slots: tuple[Slot, ...]
    outputs: tuple[str, ...]
    """The path of each flat output, such as `out["logits"]`."""
    written: tuple[str, ...] = ()
    """The variables that it may assign."""
    resources: Mapping[str, Any] = field(default_factory=dict)
    """The object that owns each `resource` slot's handle."""
    literals: tuple[str, ...] = ()
    """Python arguments that tracing turned into constants."""
    find_sites: Callable[[], Sites] = dict
    source: Source | None = None
    """For a function that a model on disk serves."""

    @property
    def main(self) -> FunctionDef:
        return self.functions[MAIN]

    @functools.cached_property
    def arguments(self) -> tuple[Spec, ...]:
        return tuple(slot.spec for slot in self.slots if slot.kind == "argument")

    @functools.cached_property
    def state_names(self) -> tuple[str, ...]:
        return tuple(slot.name for slot in self.slots if slot.kind in ("variable", "constant"))

    @property
    def has_no_ops(self) -> bool:
        """It stands for a converted file, and has only that file's types."""
        return bool(self.source and self.source.is_converted)

    def writes(self, slot: Slot) -> bool:
        """An argument may have the same name as a variable, so the name alone does not tell."""
        return slot.kind == "variable" and slot.name in self.written

    @functools.cached_property
    def sites(self) -> Sites:
        """Found on first use, because only a failure needs them."""
        return self.find_sites()

    @functools.cached_property
    def op_types(self) -> frozenset[str]:
        return frozenset(node.op for f in self.functions.values() for node in f.node_def)

    @functools.cached_property
    def run_once(self) -> set[str]:
        """The functions that a call runs exactly once."""
        nodes = [(name, node) for name, f in self.functions.items() for node in f.node_def]
        uses = Counter(reference.name for _, node in nodes for reference in references(node))
        found = {MAIN}
        for name, node in nodes:  # A function comes after its first caller.
            if name in found and node.op.endswith("PartitionedCall"):
                found |= {callee.name for callee in references(node) if uses[callee.name] == 1}
        return found

    def library(self) -> Any:
        return function_pb2.FunctionDefLibrary(function=self.functions.values())

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for equal computations, in any process."""
        digest = hashlib.sha256(repr((self.slots, self.outputs, self.written)).encode())
        for function in self.functions.values():
            digest.update(function.SerializeToString(deterministic=True))
        return digest.hexdigest()

    def find_op(self, name: str) -> tuple[str, list[Site]] | None:
        """The type and the possible source lines of an op that a compiler's location names.

        XLA prefixes an inlined op with its caller's name, so the longest suffix wins.
        """
        parts = name.split("/")
        for start in range(len(parts)):
            wanted = "/".join(parts[start:])
            found = [
                (node.op, self.sites.get((function, wanted)))
                for function, definition in self.functions.items()
                for node in definition.node_def
                if node.name == wanted
            ]
            if found:
                return found[0][0], list(dict.fromkeys(site for _, site in found if site))
        return None

    def describe_op(self, name: str) -> str | None:
        """`Type "name" at file:line`"""
        if not (found := self.find_op(name)):
            return None
        where = f" at {' or '.join(map(str, found[1][:3]))}" if found[1] else ""
        return f'{found[0]} "{name}"{where}'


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
