"""A traced function as plain data, and its ops in the order that they run in."""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python.framework import op_def_registry

from lockstep.arrays import Array, DType
from lockstep.ir import rules
from lockstep.ir.ops import Block, Node, Op, Trait
from lockstep.ir.program import Program, Slot
from lockstep.sources.tensorflow import op_rules, runtime
from lockstep.sources.tensorflow.functions import MAIN, FunctionDef
from lockstep.sources.tensorflow.modules import CALL_MODULE, ModuleOp
from lockstep.sources.tensorflow.ops import MAY_BE_UNDEFINED, TfOp

_CALL_BACK_INTO_PYTHON = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})


@dataclass(frozen=True, eq=False)
class Graph(Program):
    """What can be read from a graph. `TensorFlowProgram` adds what can be made of one."""

    functions: Mapping[str, FunctionDef]
    """A function and all that it calls. `functions[MAIN]` takes the slots in order."""

    format: ClassVar[str] = "tensorflow"

    def library(self) -> Any:
        return function_pb2.FunctionDefLibrary(function=self.functions.values())

    def contents(self) -> Iterable[bytes]:
        return (f.SerializeToString(deterministic=True) for f in self.functions.values())

    @functools.cached_property
    def op_types(self) -> frozenset[str]:
        return frozenset(node.op for f in self.functions.values() for node in f.node_def)

    @functools.cached_property
    def modules(self) -> Mapping[tuple[str, str], ModuleOp]:
        """By the names of the function and the node."""
        nodes = ((name, node) for name, f in self.functions.items() for node in f.node_def)
        own = (pair for pair in nodes if pair[1].op == CALL_MODULE)
        return {(f, n.name): ModuleOp(f, n) for f, n in (own if self.holds_stablehlo else ())}

    def _ops_of(self, name: str) -> dict[str, TfOp]:
        nodes = self.functions[name].node_def
        return {n.name: self.modules.get((name, n.name)) or TfOp(name, n) for n in nodes}

    def ops(self) -> Iterator[Op]:
        for name in self.functions:
            yield from self._ops_of(name).values()
        for block in (block for module in self.modules.values() for block in module.regions):
            yield from block.ops()

    @functools.cached_property
    def main(self) -> Block:
        @functools.cache
        def block(name: str) -> Block:
            ops = self._ops_of(name)
            for op in (op for op in ops.values() if op.region_names):
                op.regions = [*map(block, op.region_names)]
            return _in_order(self.functions[name], ops)

        return block(MAIN)

    @property
    def output_types(self) -> Sequence[str]:
        return [tf.as_dtype(arg.type).name for arg in self.functions[MAIN].signature.output_arg]

    @property
    def holds_stablehlo(self) -> bool:
        return CALL_MODULE in self.op_types

    @property
    def why_closed(self) -> str:
        return next(filter(None, (module.why_closed for module in self.modules.values())), "")

    @property
    def may_be_undefined(self) -> bool:
        return not (self.resources or self.op_types.isdisjoint({*MAY_BE_UNDEFINED, CALL_MODULE}))

    @functools.cached_property
    def writes_a_table(self) -> bool:
        return rules.TABLE_WRITE in map(op_rules.rule_named, self.op_types)

    @property
    def needs_users_process(self) -> bool:
        return bool(self.resources or self.op_types & _CALL_BACK_INTO_PYTHON)

    @property
    def can_run_here(self) -> bool:
        return all(op_def_registry.get(op) is not None for op in self.op_types)

    @property
    def prints_to(self) -> Literal["", "stdout", "stderr"]:
        if "PrintV2" not in self.op_types:
            return ""
        op = next(op for op in self.ops() if op.type == "PrintV2")
        return "stdout" if op.attrs["output_stream"] == b"stdout" else "stderr"

    def runner(self, is_timed: bool = False) -> runtime.Runner | None:
        """The reference gives no StableHLO that it can open to XLA as a whole."""
        opens = not is_timed and any(module.regions for module in self.modules.values())
        return None if opens else runtime.Runner(self, self.functions)

    def cast(self, array: Array, dtype: DType) -> Array:
        with runtime.running():
            return runtime.to_array(tf.raw_ops.Cast(x=runtime.to_tensor(array), DstT=dtype))

    def handle(self, slot: Slot) -> Any:
        return self.resources[slot.name].resource_handle


def _in_order(function: FunctionDef, ops: Mapping[str, TfOp]) -> Block:
    needs = {
        key: [n for text in op.node.input if (n := text.lstrip("^").partition(":")[0]) in ops]
        for key, op in ops.items()
    }
    for op in (op for op in ops.values() if op.type == "Mul"):
        for name in needs[op.name]:
            ops[name].traits |= Trait.IS_MULTIPLIED
    # A variable is read just before it is needed, so a caller's copies are not all held at once.
    order: dict[str, None] = {}
    reads = {key: None for key, op in ops.items() if op.type == "ReadVariableOp" and not needs[key]}
    for key in graphlib.TopologicalSorter(needs).static_order():
        if key not in reads:
            order.update(dict.fromkeys([*needs[key], key]))
    nodes = [
        Node(
            op,
            [text for text in op.node.input if not text.startswith("^")],
            [f"{op.name}:{output}" for output in op.tf_outputs],
        )
        for op in map(ops.__getitem__, {**order, **reads})
    ]
    results = [function.ret[output.name] for output in function.signature.output_arg]
    return Block([argument.name for argument in function.signature.input_arg], nodes, results)
