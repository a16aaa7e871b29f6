"""The ops of a StableHLO module, as a block that the interpreter can run and cut."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array, Spec, dtype_named, wide_type
from lockstep.ir import rules
from lockstep.ir.ops import Block, Constant, Indexing, Node, Op, ProgramError, Role, Site, rule_for
from lockstep.ir.sites import site_among
from lockstep.sources.stablehlo import (
    Invalid,
    Unreadable,
    assembly,
    gathering,
    instructions,
    kernels,
    modules,
    op_rules,
    other_runners,
    reducing,
)
from lockstep.sources.stablehlo.instructions import CONSTANT, Frames, Instruction, Region, Result
from lockstep.sources.stablehlo.modules import Module, sizes_of
from lockstep.sources.stablehlo.other_runners import OnXla

_MAX_SHAPES = 16
"""How many sets of shapes a module with open dimensions is remembered for."""

_ROLES = {
    CONSTANT: Role.CONSTANT,
    "stablehlo.while": Role.LOOP,
    "stablehlo.case": Role.CASE,
    "stablehlo.if": Role.IF,
}
_REMOVED_BEFORE_XLA = "shape_assertion", "tf."
"""Custom calls that XLA never sees."""


class StableHloOp(Op):
    def __init__(self, own: Instruction, name: str) -> None:
        self.instruction, self.type, self.name = own, own.type, name
        self.input_types = [dtype_named(value.spec.dtype) for value in own.operands]
        self.output_types = [dtype_named(value.spec.dtype) for value in own.results]
        listed, self.attrs = op_rules.rule_of(own)
        self.rule = rule_for(listed, self.input_types, self.output_types)
        self.role, self.traits = _ROLES.get(own.type, Role.COMPUTE), op_rules.traits_of(own)
        self._is_wide, self._alone = False, None
        if self.is_control_flow:
            self.regions = [*map(block_of, own.regions)]
        elif not kernels.has_kernel(own):
            taken, made = ([x.spec for x in side] for side in (own.operands, own.results))
            self._alone = OnXla(functools.partial(assembly.alone, own, taken, made))
            self.on_xla = f"{own.type} {own.attrs.get('call_target_name', '')}".strip()

    @functools.cached_property
    def site(self) -> Site | None:  # type: ignore[override]
        return site_among(self.instruction.frames)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        if not self._alone:
            return kernels.run(self.instruction, inputs, self._is_wide)
        try:
            return self._alone.run(inputs)
        except Unreadable as error:
            raise ProgramError(_cannot_run(self.on_xla, self.instruction.frames, error)) from None

    def widened(self) -> Op:
        if self._alone:
            return self
        wide = copy.copy(self)
        wide.input_types = [*map(wide_type, self.input_types)]
        wide.output_types, wide._is_wide = [*map(wide_type, self.output_types)], True
        return wide

    def decision_inputs(self, inputs: Sequence[Array]) -> Sequence[Array]:
        if "axis" in self.attrs:
            return [inputs[0], np.asarray(self.attrs["axis"], np.int32)]
        return [-inputs[0]] if self.attrs.get("is_ascending") else inputs

    def indexing(self, inputs: Sequence[Array]) -> Indexing:
        attrs, shape = self.instruction.attrs, inputs[0].shape
        axes = attrs.get("start_index_map", attrs.get("scattered_dims_to_operand_dims"))
        sizes = attrs.get("slice_sizes", [1] * len(shape))
        return Indexing(1, min((shape[axis] - sizes[axis] for axis in axes), default=0) + 1, 0)

    def undefined(self, inputs: Sequence[Array]) -> str | None:
        own, rule = self.instruction, self.rule
        if rule in (rules.DIVIDE, rules.TRUNCATE_REMAINDER) and inputs[1].dtype.kind in "iu":
            return None if inputs[1].all() else "divides an integer by zero"
        if own.type == "stablehlo.scatter" and not self._alone:
            if reducing.combiner(own) == reducing.REPLACE:
                places, _ = gathering.scatter_places(own, *inputs)
                if np.unique(places).size < places.size:
                    return "writes to one index twice"
            if gathering.cuts_a_window(own, *inputs):
                return "has a window that is only partly in range"
        if own.type.startswith("stablehlo.reduce") and own.regions:
            if (neutral := {"add": 0, "multiply": 1}.get(reducing.combiner(own))) is not None:
                if (own.held[1].attrs["value"] if 1 in own.held else inputs[1]) != neutral:
                    return "may use its initial value any number of times"
        return super().undefined(inputs)

    def results_for(self, given: Sequence[Spec]) -> list[Spec]:
        """The types of its results for inputs that may have other shapes than its own."""
        own = self.instruction
        if [spec.shape for spec in given] == [value.spec.shape for value in own.operands]:
            return [value.spec for value in own.results]
        if self._alone or self.regions:
            raise ProgramError(f"{self.type} does not take other shapes.")
        zeros = [np.zeros(sizes_of(spec), dtype_named(spec.dtype)) for spec in given]
        try:
            return [Spec.of("", result) for result in self.run(zeros)]
        except (ValueError, IndexError) as error:
            raise ProgramError(str(error)) from None


def _cannot_run(op: str, frames: Frames, error: Unreadable) -> str:
    site = site_among(frames)
    return (
        f"It has {op}{f' at {site}' if site else ''}, which neither Lockstep nor XLA can run on "
        f"the CPU ({str(error).rstrip('.')}). Export the program for the CPU, import the package "
        "that registers the target, or replace the op."
    )


def block_of(region: Region) -> Block:
    names: dict[Result, str] = {value: f"%{at}" for at, value in enumerate(region.arguments)}
    arguments, nodes = list(names.values()), list[Node]()
    for own in region.instructions:
        name = f"constant_{len(nodes)}" if own.type == CONSTANT else own.name
        outputs = [f"{name}:{index}" for index in range(len(own.results))]
        nodes.append(Node(StableHloOp(own, name), [names[x] for x in own.operands], outputs))
        names.update(zip(own.results, outputs, strict=True))
    return Block(arguments, nodes, [names[value] for value in region.results])


def module_of(block: Block, arguments: Sequence[Spec]) -> tuple[str, list[Spec]]:
    """The inverse of `block_of`, for a slice: its text, and the types of its results."""
    own = (node.op.instruction for node in block.nodes if isinstance(node.op, StableHloOp))
    owner = first.operation if (first := next(own, None)) else modules.read(b"")
    with modules.editing(owner):
        module = assembly.Assembly(arguments)
        values = dict(zip(block.arguments, module.arguments, strict=True))
        for op, inputs, outputs in block.nodes:
            given = [values[name] for name in inputs]
            if isinstance(op, Constant):
                made = [module.constant(op.value)]
            else:
                assert isinstance(op, StableHloOp)
                specs = op.results_for([*map(modules.spec_of, given)])
                made = module.add(op.instruction, given, specs, op.name, op.site)
            values.update(zip(outputs, made, strict=True))
        results = [values[name] for name in block.results]
        try:
            return module.text(results), [*map(modules.spec_of, results)]
        except Unreadable as error:
            raise ProgramError(str(error)) from None


class Contents:
    """What is in a module, read when it is first needed."""

    def __init__(self, data: bytes, file: str = "", platform: int | None = None) -> None:
        """`platform` is the CPU's number, in a module for several platforms."""
        self._data, self._file, self._platform = data, file, platform
        self._fixed: dict[tuple[Spec, ...], tuple[Module, Block]] = {}

    @functools.cached_property
    def module(self) -> Module:
        module = modules.read(self._data, self._file)
        if "main" not in modules.functions_of(module):
            raise Unreadable("It has no function called main.")
        if self._platform is not None:
            modules.choose_platform(module, self._platform)
        modules.remove_sharding(module)
        return module

    @functools.cached_property
    def is_dynamic(self) -> bool:
        return modules.is_dynamic(self.module)

    @functools.cached_property
    def block(self) -> Block | str:
        """Its ops, or else why it cannot be opened. With open dimensions they cannot run.

        Raises `Invalid` for a module that nothing could run.
        """
        try:
            block = block_of(instructions.main_of(self.module))
            arguments = modules.signature(self.module)[0]
        except Invalid:
            raise
        except Unreadable as error:
            return str(error)
        if self.is_dynamic and not any(None in (spec.shape or ()) for spec in arguments):
            try:
                modules.with_shapes(self.module, arguments)
            except Unreadable:
                return "A shape in it depends on the data."
        return block

    def fixed(self, values: Sequence[Array]) -> tuple[Module, Block]:
        """The module for arguments of these shapes, and its ops."""
        if (given := tuple(Spec.of("", value) for value in values)) not in self._fixed:
            wanted = modules.signature(self.module)[0]
            # In a run in float64, the values are wider than the module's own types.
            own = [Spec("", w.dtype, g.shape) for w, g in zip(wanted, given, strict=True)]
            for spec, value, typed in zip(wanted, values, own, strict=True):
                if not spec.admits(value.shape):
                    raise ProgramError(
                        f"The program takes {spec.type}, and was given {typed.type}."
                    )
            if not self.is_dynamic:
                assert isinstance(self.block, Block)
                return self._fixed.setdefault(given, (self.module, self.block))
            try:
                module = modules.with_shapes(self.module, own)
                found = module, block_of(instructions.main_of(module))
            except Unreadable as error:
                types = ", ".join(spec.type for spec in own)
                raise ProgramError(f"The program does not take ({types}): {error}") from None
            self._fixed = dict([*self._fixed.items(), (given, found)][-_MAX_SHAPES:])
        return self._fixed[given]

    def text(self, values: Sequence[Array]) -> str:
        """With its open dimensions set for these arguments, if it can be opened."""
        is_fixed = self.is_dynamic and isinstance(self.block, Block)
        return modules.text_of(self.fixed(values)[0] if is_fixed else self.module)

    def check_custom_calls(self) -> None:
        """Has XLA compile one call of each target. Open dimensions are 1 for that."""

        def calls_in(module: Module) -> dict[str, Any]:
            found = ((modules.call_target(inner), inner) for inner in modules.walk(module))
            return {n: call for n, call in found if n and not n.startswith(_REMOVED_BEFORE_XLA)}

        calls = calls_in(module := self.module)
        if calls and self.is_dynamic:
            try:
                ones = [
                    Spec("", spec.dtype, tuple(1 if n is None else n for n in spec.shape or ()))
                    for spec in modules.signature(module)[0]
                ]
                calls = calls_in(module := modules.with_shapes(module, ones))
            except (Unreadable, ValueError):
                return
        for name, call in calls.items():
            try:
                other_runners.compile_for_xla(assembly.custom_call_alone(call))
            except Unreadable as error:
                frames = instructions.frames_of(call.location)
                raise Unreadable(_cannot_run(f"{call.name} {name}", frames, error)) from None


class WholeModule(Op):
    """A call of a module with open dimensions. One that cannot be opened runs on XLA."""

    type = name = "module"
    scope, rule = "", rules.OPAQUE

    def __init__(self, contents: Contents, inputs: Sequence[Spec], outputs: Sequence[Spec]) -> None:
        self._contents, self._whole = contents, OnXla(lambda: modules.text_of(contents.module))
        self.input_types = [dtype_named(spec.dtype) for spec in inputs]
        self.output_types = [dtype_named(spec.dtype) for spec in outputs]
        if isinstance(contents.block, Block):
            self.role, self.regions = Role.CALL, [contents.block]

    def callee(self, inputs: Sequence[Array]) -> Block:
        return self._contents.fixed(inputs)[1]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            if not self._contents.is_dynamic:
                return self._whole.run(inputs)
            fixed = modules.with_shapes(self._contents.module, [Spec.of("", x) for x in inputs])
            return OnXla(lambda: modules.text_of(fixed)).run(inputs)
        except Unreadable as error:
            raise ProgramError(f"XLA cannot run the module: {error}") from None
