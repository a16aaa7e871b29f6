"""Turns the subgraphs of a `.tflite` file into blocks.

A variable becomes a value that is passed along, into loops and branches too. A narrow weight
becomes the real numbers that it stands for.
"""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from lockstep.arrays import Array, is_inexact
from lockstep.ir.interpreter import Interpreter
from lockstep.ir.ops import Block, Constant, Node, Op, Trait
from lockstep.sources.tflite import ops, tensors, writing
from lockstep.sources.tflite.ops import Facts
from lockstep.sources.tflite.tensors import Invalid, Storage, listed

LEAST_WEIGHTS = 64
"""A float constant with more values than this is a weight, and any other is a literal."""

MAX_PARTS, MAX_DEPTH = 1_000_000, 50
"""Of its tensors and ops, counting a subgraph once for each op that runs it, and of its nesting."""

_VARIABLE = "variable "


class File:
    def __init__(self, data: bytes) -> None:
        root = schema.Model.GetRootAs(data)
        graphs = map(root.Subgraphs, range(root.SubgraphsLength()))
        self._parts = root.BuffersLength() + root.SubgraphsLength()
        for own in graphs:
            self.count(own.TensorsLength() + own.OperatorsLength())
        self._data, self.model = data, schema.ModelT.InitFromObj(root)
        self.graphs, self._parts = self.model.subgraphs, 0
        self._names = Counter[str]()
        self.tables: dict[str, list[tuple[Storage, Array]]] = {}
        """The keys and the values of each hash table."""
        self.variables: dict[str, Storage] = {}
        self.initial: dict[str, Array] = {}

    def count(self, parts: int) -> None:
        self._parts += parts
        if self._parts > MAX_PARTS:
            raise Invalid(f"It has more than {MAX_PARTS:,} ops and tensors. Check it in parts.")

    @functools.cached_property
    def types(self) -> list[str]:
        return [*map(ops.type_of, self.model.operatorCodes or ())]

    def unique(self, stem: str) -> str:
        self._names[stem] += 1
        return stem if self._names[stem] == 1 else self.unique(f"{stem}_{self._names[stem]}")

    def part(self, start: int, size: int) -> Array:
        """Large files keep their weights after the flatbuffer."""
        return np.frombuffer(self._data, np.uint8, size, start)

    def data_of(self, tensor: Any) -> Array | None:
        buffer = self.model.buffers[tensor.buffer]
        data = self.part(buffer.offset, buffer.size) if buffer.offset > 1 else buffer.data
        return np.asarray(data, np.uint8) if data is not None and len(data) else None

    def initialise(self, number: int) -> None:
        """Runs the subgraph that gives the variables and the tables their first values."""
        builder = Builder(self, number, 1)
        builder.add_all()
        names = list(builder.written)
        block = Block((), builder.nodes, [builder.held[name] for name in names])
        values = (tensor.array for tensor in Interpreter(budget=MAX_PARTS).call(block, []))
        self.initial.update(zip(names, values, strict=True))


class Builder:
    """For one subgraph. A tensor's value is named by its number."""

    def __init__(self, file: File, number: int, depth: int = 0) -> None:
        if depth > MAX_DEPTH:
            raise Invalid(f"Its subgraphs run themselves, or nest more than {MAX_DEPTH} deep.")
        self._file, self.graph, self._depth = file, file.graphs[number], depth
        self.inputs, self.outputs = listed(self.graph.inputs), listed(self.graph.outputs)
        file.count(len(self.graph.tensors or ()) + len(self.graph.operators or ()) + 1)
        self.nodes: list[Node] = []
        self.given: Collection[int] = ()
        """The inputs that are weights, in a file that was saved without those."""
        self.weights: dict[str, tuple[Storage, Array]] | None = None
        """If this is a dict, the large constants are put here, and not among the nodes."""
        self.handles: dict[int, str] = {}
        """The variable or the table that each tensor of the type `resource` stands for."""
        self.held: dict[str, str] = {}
        """For each variable that is used, the name of its latest value."""
        self.written: dict[str, None] = {}
        self._storages: dict[int, Storage] = {}
        self._names = {index: str(index) for index in self.inputs}
        self._same: dict[int, int] = {}
        """For the result of a `DEQUANTIZE` or a `DENSIFY` of a weight: that weight."""

    def _stored(self, index: int) -> Array | None:
        tensor = self.graph.tensors[index]
        if (data := self._file.data_of(tensor)) is None:
            return None
        bare = tensors.storage_of(_without_scales(tensor), True, self._stored)
        return tensors.from_buffer(bare, data, tensor.sparsity)

    def storage(self, index: int) -> Storage:
        if index not in self._storages:
            if not 0 <= index < len(self.graph.tensors):
                raise Invalid(f"It uses tensor {index}, and has {len(self.graph.tensors)}.")
            tensor = self.graph.tensors[index]
            is_weight = index in self.given or (
                index not in self.inputs and self._file.data_of(tensor) is not None
            )
            self._storages[index] = tensors.storage_of(tensor, is_weight, self._stored)
        return self._storages[index]

    def constant(self, index: int) -> Array | None:
        storage, stored = self.storage(index), self._stored(self._same.get(index, index))
        if storage.is_state or (stored is None and 0 in storage.shape):
            return tensors.zeros_of(storage, storage.dtype)
        return None if stored is None else storage.real(stored)

    def value(self, index: int) -> str:
        if index not in self._names:
            storage, name = self.storage(index), str(index)
            if (array := self.constant(index)) is None:
                raise Invalid(f'It uses "{storage.name}" before anything makes it.')
            is_weight = (
                array.size > LEAST_WEIGHTS and is_inexact(array.dtype) and not storage.is_state
            )
            if is_weight and self.weights is not None:
                self.weights[name] = storage, array
            else:
                self._literal(name, storage, array, is_weight)
            self._names[index] = name
        return self._names[index]

    def _literal(self, name: str, storage: Storage, array: Array, is_weight: bool = False) -> str:
        op = Constant(storage.name, array)
        op.traits = Trait.WEIGHT if is_weight else op.traits
        self.nodes.append(Node(op, (), [name]))
        return name

    def variable(self, name: str) -> str:
        return self.held.setdefault(name, _VARIABLE + name)

    def add_all(self) -> None:
        for operator in self.graph.operators or ():
            self._add(operator, self._file.types[operator.opcodeIndex])

    def _add(self, operator: Any, kind: str) -> None:
        file, options = self._file, operator.builtinOptions
        inputs, outputs = listed(operator.inputs), listed(operator.outputs)
        if kind == "CALL_ONCE":
            file.initialise(options.initSubgraphIndex)
        elif kind == "VAR_HANDLE":
            parts = filter(None, (options.container, options.sharedName))
            self.handles[outputs[0]] = b"/".join(parts).decode(errors="replace")
        elif kind == "HASHTABLE":
            self.handles[outputs[0]] = f"table {options.tableId}"
        elif kind == "HASHTABLE_IMPORT":
            arrays = ((self.storage(index), self.constant(index)) for index in inputs[1:])
            file.tables[self.handles[inputs[0]]] = [(s, x) for s, x in arrays if x is not None]
        elif kind == "READ_VARIABLE":
            file.variables.setdefault(name := self.handles[inputs[0]], self.storage(outputs[0]))
            self._names[outputs[0]] = self.variable(name)
        elif kind == "ASSIGN_VARIABLE":
            own = dataclasses.replace(self.storage(inputs[1]), is_weight=False)
            file.variables.setdefault(name := self.handles[inputs[0]], own)
            self.held[name], self.written[name] = self.value(inputs[1]), None
        elif kind in ("DEQUANTIZE", "DENSIFY") and self.storage(inputs[0]).is_weight:
            own = self.storage(inputs[0])
            is_widened = own.is_widened or kind == "DEQUANTIZE"
            self._storages[outputs[0]] = dataclasses.replace(own, is_widened=is_widened)
            self._same[outputs[0]] = self._same.get(inputs[0], inputs[0])
            if inputs[0] in self.given:
                self._names[outputs[0]] = self._names[inputs[0]]
        else:
            self._add_op(operator, kind, inputs, outputs)

    def _add_op(self, operator: Any, kind: str, inputs: list[int], outputs: list[int]) -> None:
        file, taken, names = self._file, list[Storage | None](), list[str]()
        if kind.startswith("HASHTABLE_") and inputs[0] in self.handles:
            for storage, array in file.tables[self.handles[inputs[0]]]:
                taken.append(storage)
                names.append(self._literal(f"table part {len(self.nodes)}", storage, array))
        given = [index for index in inputs if index not in self.handles]
        taken += [self.storage(index) if index >= 0 else None for index in given]
        names += [self.value(index) for index in given if index >= 0]
        if operator.largeCustomOptionsOffset > 1:
            place = operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize
            operator.customOptions, operator.largeCustomOptionsOffset = file.part(*place), 0
        kept = [index for index in outputs if self.storage(index).type != "resource"]
        made, results = [*map(self.storage, kept)], [*map(str, kept)]
        inside = [*map(self.storage, listed(operator.intermediates))]
        facts = Facts(file.model.operatorCodes[operator.opcodeIndex], operator, taken, made, inside)
        name = file.unique((made and made[0].name) or kind)
        inner = [self._inner(n, inputs) for n in writing.regions_of(facts.options)]
        op: Op
        if ops.has_subgraphs(kind):
            if is_loop := "WHILE" in kind:
                pairs = zip(inputs, outputs, strict=True)
                self.handles.update({b: self.handles[a] for a, b in pairs if a in self.handles})
            shared = list(dict.fromkeys(key for own in inner for key in own.held))
            storages = [file.variables[key] for key in shared]
            facts = dataclasses.replace(facts, taken=[*taken, *storages], made=[*made, *storages])
            regions = [
                own.block(shared, () if is_loop and not at else shared)
                for at, own in enumerate(inner)
            ]
            op, names = (
                ops.WithSubgraphs(name, facts, regions),
                [*names, *map(self.variable, shared)],
            )
            results += [f"{key} after {name}" for key in shared]
            self.held.update(zip(shared, results[len(kept) :], strict=True))
            self.written.update((key, None) for own in inner for key in own.written)
        elif ops.has_reference(kind, facts) and made:
            op = ops.Computed(name, facts)
        else:
            op = writing.Borrowed(name, facts, [own.block((), ()) for own in inner])
        self.nodes.append(Node(op, names, results))
        self._names.update(zip(kept, results, strict=False))

    def _inner(self, number: int, inputs: Sequence[int]) -> Builder:
        inner = Builder(self._file, number, self._depth + 1)
        pairs = zip(inner.inputs[::-1], inputs[::-1], strict=False)
        inner.handles = {own: self.handles[index] for own, index in pairs if index in self.handles}
        inner.add_all()
        return inner

    def block(self, taken: Iterable[str], given: Iterable[str]) -> Block:
        """It takes and gives these variables too, after its own inputs and outputs."""
        results = [self.value(index) for index in self.outputs if index not in self.handles]
        arguments = [str(index) for index in self.inputs if index not in self.handles]
        arguments += [_VARIABLE + name for name in taken]
        return Block(arguments, self.nodes, [*results, *map(self.variable, given)])


def _without_scales(tensor: Any) -> Any:
    return schema.TensorT(tensor.shape, tensor.type, name=tensor.name)


def signatures_of(file: File) -> Mapping[str, tuple[int, Mapping[str, int], Mapping[str, int]]]:
    """Each one's subgraph, and its inputs and outputs by name. A file with none has the key ``."""

    def named(entries: Any) -> dict[str, int]:
        return {own.name.decode(): own.tensorIndex for own in entries or ()}

    found = {
        own.signatureKey.decode(): (own.subgraphIndex, named(own.inputs), named(own.outputs))
        for own in file.model.signatureDefs or ()
    }
    graph = file.graphs[0]
    inputs, outputs = (
        {(graph.tensors[index].name or b"").decode(): index for index in listed(side)}
        for side in (graph.inputs, graph.outputs)
    )
    return found or {"": (0, inputs, outputs)}
