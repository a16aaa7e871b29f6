"""Opens `XlaCallModule` ops, so that the StableHLO inside is a function of single ops.

The graph itself keeps each such op as it is. To the interpreter it is a call, and the ops inside
are `Op`s like any other. In a slice, each of them is an `XlaCallModule` op of its own.

jaxlib is imported only for a graph that has such an op.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import node_def_pb2

from lockstep import stablehlo
from lockstep.arrays import Array, Spec, dtype_named
from lockstep.sources.tensorflow.graph import Graph, NodeDef, Site
from lockstep.sources.tensorflow.ops import Callee, Op, Place, Schedule, Tensor, wide_type
from lockstep.sources.tensorflow.runtime import to_array, to_tensor
from lockstep.ir.sites import site_among
from lockstep.sources.stablehlo import Invalid, Unreadable

if TYPE_CHECKING:
    from lockstep.sources.stablehlo.other_runners import OnXla
    from lockstep.sources.stablehlo.instructions import Block, Frames, Instruction, Result

CALL_MODULE = "XlaCallModule"

FILE = "_lockstep_file"
"""On a node that is the user's whole program. It has the program's path, if there is one."""

CHANGES = "_lockstep_changes"
"""On the same node: how the program was changed before it went in."""

COMPILER_OPTIONS = "_lockstep_compiler_options"
"""On the node of a `jax.jit` function that has some, and on each op that is cut from it: JSON."""

_ONE_OP = "_lockstep_op"
"""On a node that is one op of a slice. That op has the node's name and source line."""

CALLING_CONVENTION = 9
_MAX_SHAPES = 16
"""How many sets of shapes a module with open dimensions is remembered for."""


def make_module_node(
    node: NodeDef, module: bytes, arguments: Sequence[Spec], results: Sequence[Spec]
) -> None:
    node.op, attr = CALL_MODULE, node.attr
    attr["module"].s, attr["version"].i = module, CALLING_CONVENTION
    attr["platforms"].list.s.append(b"CPU")
    for key, specs in (("Tin", arguments), ("Tout", results)):
        attr[key].list.SetInParent()
        attr[key].list.type.extend(tf.as_dtype(spec.dtype).as_datatype_enum for spec in specs)
    attr["Sout"].list.SetInParent()
    attr["Sout"].list.shape.extend(tf.TensorShape(spec.shape).as_proto() for spec in results)


def _invalid(text: object) -> Exception:
    error: Exception = tf.errors.InvalidArgumentError(None, None, str(text))
    return error


@dataclass(frozen=True, eq=False)
class StableHloOp(Op):
    instruction: Instruction
    behaves_as: str
    on_xla: OnXla | None
    """What runs it, if Lockstep has no kernel for it."""
    has_own_site: bool = True
    is_wide: bool = False

    @property
    def kind(self) -> str:
        return self.behaves_as

    @property
    def label(self) -> str:
        """The type, with the target of a custom call."""
        return f"{self.type} {self.instruction.attrs.get('call_target_name', '')}".strip()

    def site(self, graph: Graph) -> Site | None:
        own = site_among(self.instruction.frames) if self.has_own_site else None
        return own or super().site(graph)

    def widened(self) -> Op:
        if self.on_xla:
            return self
        inputs, outputs = (tuple(map(wide_type, t)) for t in (self.input_types, self.output_types))
        return dataclasses.replace(self, input_types=inputs, output_types=outputs, is_wide=True)

    def decision_inputs(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if "axis" in self.attrs:
            return [inputs[0], tf.constant(self.attrs["axis"])]
        return [-inputs[0]] if self.attrs.get("is_ascending") else inputs

    def execute(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [*map(to_tensor, self._run([*map(to_array, inputs)]))]

    def _run(self, arrays: Sequence[Array]) -> list[Array]:
        from lockstep.sources.stablehlo import kernels

        if not self.on_xla:
            return kernels.run(self.instruction, arrays, self.is_wide)
        try:
            return self.on_xla.run(arrays)
        except Unreadable as error:
            raise _invalid(cannot_run(self.label, self.instruction.frames, error)) from None

    def undefined(self, inputs: Sequence[Tensor]) -> str | None:
        """What it does with these inputs that StableHLO leaves to each backend."""
        from lockstep.sources.stablehlo import gathering, reducing

        if self.kind in ("RealDiv", "TruncateMod") and self.input_types[1].is_integer:
            return None if to_array(inputs[1]).all() else "divides an integer by zero"
        if self.kind == "TensorScatterUpdate" and not self.on_xla:
            places, _ = gathering.scatter_places(self.instruction, *map(to_array, inputs))
            if np.unique(places).size < places.size:
                return "writes to one index twice"
        if self.type == "stablehlo.scatter" and not self.on_xla:
            if gathering.cuts_a_window(self.instruction, *map(to_array, inputs)):
                return "has a window that is only partly in range"
        if self.kind in ("Sum", "Cumsum", "Prod", "Cumprod") and reducing.combiner(
            self.instruction
        ):
            held = self.instruction.held.get(1)
            start = held.attrs["value"] if held else to_array(inputs[1])
            if start != (1 if self.kind.endswith("rod") else 0):
                return "may use its initial value any number of times"
        return None

    def copy_to(self, node: NodeDef, site: Site | None, shapes: Sequence[Any]) -> list[Any]:
        from lockstep.sources.stablehlo import assembly
        from lockstep.sources.stablehlo.modules import sizes_of

        own = self.instruction
        arguments, results = ([x.spec for x in side] for side in (own.operands, own.results))
        pairs = zip(arguments, shapes, strict=True)
        given = [spec if new is None else Spec("", spec.dtype, new) for spec, new in pairs]
        try:
            if given != arguments:  # The kernel tells the shapes of the results.
                if self.on_xla or "branches" in self.attrs:
                    raise Unreadable(f"{self.type} does not take other shapes.")
                zeros = [np.zeros(sizes_of(spec), dtype_named(spec.dtype)) for spec in given]
                results = [Spec.of("", result) for result in self._run(zeros)]
            line = (site.file, site.line) if site else None
            text = assembly.alone(own, given, results, node.name, line)
        except (Unreadable, ValueError, IndexError) as error:
            raise _invalid(error) from None
        make_module_node(node, text.encode(), given, results)
        node.attr[_ONE_OP].b = True
        node.attr.MergeFrom(self.node.attr)
        return [spec.shape for spec in results]


def cannot_run(op: str, frames: Frames, error: Unreadable) -> str:
    site = site_among(frames)
    return (
        f"It has {op}{f' at {site}' if site else ''}, which neither Lockstep nor XLA can run on "
        f"the CPU ({str(error).rstrip('.')}). Export the program for the CPU, import the package "
        "that registers the target, or replace the op."
    )


class _Contents:
    """What is in a module's node, read when it is first needed."""

    def __init__(self, function: str, node: NodeDef) -> None:
        self._function, self._node = function, node
        self._fixed: dict[tuple[Any, ...], tuple[Any, Schedule]] = {}

    @functools.cached_property
    def module(self) -> Any:
        from lockstep.sources.stablehlo import modules

        attr = self._node.attr
        file = attr[FILE].s.decode(errors="surrogateescape") if FILE in attr else ""
        module = modules.read(attr["module"].s, file)
        platforms = [*attr["platforms"].list.s] if "platforms" in attr else []
        if "main" not in modules.functions_of(module):
            raise Unreadable("It has no function called main.")
        if len(platforms) > 1:
            modules.choose_platform(module, platforms.index(b"CPU") if b"CPU" in platforms else 0)
        modules.remove_sharding(module)
        return module

    @functools.cached_property
    def is_dynamic(self) -> bool:
        from lockstep.sources.stablehlo import modules

        return modules.is_dynamic(self.module)

    @functools.cached_property
    def schedule(self) -> Schedule | str:
        """Its ops, or else why it cannot be opened. With open dimensions they cannot run.

        Raises `Invalid` for a module that nothing could run.
        """
        attr = self._node.attr
        if not stablehlo.is_installed():
            return f"To open it, install {stablehlo.INSTALL}"
        if "function_list" in attr and attr["function_list"].list.func:
            return "It calls back into TensorFlow."
        try:
            schedule = self._schedule_of(self.module)
            self._require_known_shapes()
        except Invalid:
            raise
        except Unreadable as error:
            return str(error)
        if len(schedule.arguments) != len(attr["Tin"].list.type):
            return "It takes other arguments than its op does, as JAX wrote before 2023."
        return schedule

    def _require_known_shapes(self) -> None:
        """Raises `Unreadable` if the arguments' shapes are fixed, and others depend on values."""
        from lockstep.sources.stablehlo import modules

        arguments = modules.signature(self.module)[0]
        if self.is_dynamic and not any(None in (spec.shape or ()) for spec in arguments):
            try:
                modules.with_shapes(self.module, arguments)
            except Unreadable:
                raise Unreadable("A shape in it depends on the data.") from None

    def _schedule_of(self, module: Any) -> Schedule:
        from lockstep.sources.stablehlo import program

        node = self._node
        kept = {key: attr for key, attr in node.attr.items() if key == COMPILER_OPTIONS}
        only_name = node.name * (_ONE_OP in node.attr)
        return _schedule(program.main_of(module), self._function, kept, only_name)

    def fixed(self, arguments: Sequence[Spec]) -> tuple[Any, Schedule]:
        """The module for arguments of these types, and its ops."""
        from lockstep.sources.stablehlo import modules

        if (key := tuple(arguments)) not in self._fixed:
            pairs = zip(modules.signature(self.module)[0], arguments, strict=True)
            for wanted, given in pairs:
                if not wanted.admits(given.shape):  # type: ignore[arg-type]
                    raise _invalid(f"The program takes {wanted.type}, and was given {given.type}.")
            if not self.is_dynamic:
                assert isinstance(self.schedule, Schedule)
                return self._fixed.setdefault(key, (self.module, self.schedule))
            try:
                module = modules.with_shapes(self.module, arguments)
                found = module, self._schedule_of(module)
            except Unreadable as error:
                types = ", ".join(spec.type for spec in arguments)
                raise _invalid(f"The program does not take ({types}): {error}") from None
            self._fixed = dict([*self._fixed.items(), (key, found)][-_MAX_SHAPES:])
        return self._fixed[key]


@dataclass(frozen=True, eq=False)
class ModuleOp(Op):
    """An `XlaCallModule` op. One that cannot be opened stays a single op, which XLA runs."""

    contents: _Contents

    @property
    def is_open(self) -> bool:
        return isinstance(self.contents.schedule, Schedule)

    @property
    def kind(self) -> str:
        return "PartitionedCall" if self.is_open else self.type

    @property
    def scope(self) -> str:
        return "" if FILE in self.node.attr or _ONE_OP in self.node.attr else super().scope

    def arguments(self, shapes: Sequence[Sequence[int]]) -> list[Spec]:
        pairs = zip(self.input_types, shapes, strict=True)
        return [Spec("", dtype.name, tuple(shape)) for dtype, shape in pairs]

    def callee(self, inputs: Sequence[Tensor]) -> Callee:
        return self.contents.fixed(self.arguments([tensor.shape for tensor in inputs]))[1]


def _schedule(
    block: Block, function: str, kept: Mapping[str, Any], only_name: str = ""
) -> Schedule:
    """`function` is the graph's function that runs these ops once, or nothing inside a loop.

    `kept` has the attributes of the module's node that each op takes with it into a slice.
    """
    from lockstep.sources.stablehlo import kernels, kinds, other_runners, program

    arguments = [f"%{index}" for index in range(len(block.arguments))]
    places: dict[Result, Place] = {}
    places.update((x, (name, 0)) for x, name in zip(block.arguments, arguments, strict=True))
    steps: list[tuple[Op, list[Place]]] = []
    for own in block.instructions:
        (kind, attrs), on_xla = kinds.kind_of(own), None
        is_named = bool(only_name) and own is block.instructions[-1]
        name = only_name if is_named else f"constant_{len(steps)}" if kind == "Const" else own.name
        if own.type in program.CONTROL_FLOW:
            attrs["branches"] = parts = [_schedule(region, "", kept) for region in own.regions]
            keys = ("cond", "body") if kind == "While" else ("then_branch", "else_branch")
            attrs.update(zip(keys, parts, strict=False))
        elif not kernels.has_kernel(own):
            on_xla = other_runners.OnXla(own)
        sides = own.operands, own.results
        inputs, outputs = (tuple(tf.as_dtype(x.spec.dtype) for x in side) for side in sides)
        node = node_def_pb2.NodeDef(name=name, op=own.type, attr=kept)
        facts = function, node, attrs, inputs, outputs, {"output": 0}
        op = StableHloOp(*facts, own, kind, on_xla, has_own_site=not is_named)
        steps.append((op, [places[operand] for operand in own.operands]))
        places.update((result, (name, index)) for index, result in enumerate(own.results))
    return Schedule.of(arguments, steps, [places[result] for result in block.results])


_Modules = Mapping[tuple[str, str], ModuleOp]
_modules: weakref.WeakKeyDictionary[Graph, _Modules] = weakref.WeakKeyDictionary()


def modules_of(graph: Graph) -> _Modules:
    """By the names of the function and the node."""
    if CALL_MODULE not in graph.op_types:
        return {}
    if graph not in _modules:
        nodes = ((name, node) for name, f in graph.functions.items() for node in f.node_def)
        ops = (Op.of(name, node) for name, node in nodes if node.op == CALL_MODULE)
        _modules[graph] = {
            (op.function, op.node.name): ModuleOp(
                **vars(op), contents=_Contents(op.function, op.node)
            )
            for op in ops
        }
    return _modules[graph]


def _ops_of(schedule: Schedule | str) -> Iterator[StableHloOp]:
    for op, _ in schedule.steps if isinstance(schedule, Schedule) else ():
        assert isinstance(op, StableHloOp)
        yield op
        for branch in op.attrs.get("branches", ()):
            yield from _ops_of(branch)


def ops_inside(graph: Graph) -> Iterator[StableHloOp]:
    for module in modules_of(graph).values():
        yield from _ops_of(module.contents.schedule)


def kinds_of(graph: Graph) -> frozenset[str]:
    """The graph's op types, with the kinds of the ops inside its modules."""
    return graph.op_types | {op.kind for op in ops_inside(graph)}


def compiler_options(graph: Graph) -> str:
    attrs = (module.node.attr for module in modules_of(graph).values())
    return next((a[COMPILER_OPTIONS].s.decode() for a in attrs if COMPILER_OPTIONS in a), "")


def why_closed(graph: Graph) -> str:
    """Why one of the graph's modules cannot be opened, if there is such a module."""
    schedules = (module.contents.schedule for module in modules_of(graph).values())
    return next((why for why in schedules if isinstance(why, str)), "")
