"""A StableHLO function as a flat list of ops, each with its name and its source lines.

Calls are inlined, so each use of a shared function such as `jnp.where` has the line of that use.
"""

from __future__ import annotations

import itertools
import string
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from lockstep.arrays import Spec
from lockstep.sources.stablehlo import Invalid, Unreadable, modules
from lockstep.sources.stablehlo.modules import Module, Operation, Value, body_of, children
from lockstep.sources.stablehlo.values import constant_of

MAX_OPS = 1_000_000
MAX_DEPTH = 100
"""Of a program once its calls are inlined, and of calls and regions inside each other."""

SLICE = "slice"
"""The name of a module that Lockstep has cut from another. Each op's location is its name."""

CONSTANT, IOTA = "stablehlo.constant", "stablehlo.iota"
CONTROL_FLOW = frozenset({"stablehlo.while", "stablehlo.case", "stablehlo.if"})

WHOLE_COMPOSITES = frozenset(
    f"chlo.{name}" for name in "acos acosh asin asinh atan atanh cosh erf sinh tan top_k".split()
)
"""Composites that count as one op. Any other is a call of its decomposition."""

_HAVE_INITIAL_VALUES = "stablehlo.reduce", "stablehlo.reduce_window"
_UNCHANGING = "stablehlo.broadcast_in_dim", "stablehlo.convert", "stablehlo.reshape"
_STRUCTS = {
    "dot_dimension_numbers": stablehlo.DotDimensionNumbers,
    "scatter_dimension_numbers": stablehlo.ScatterDimensionNumbers,
    "stablehlo.gather": stablehlo.GatherDimensionNumbers,
    "stablehlo.convolution": stablehlo.ConvDimensionNumbers,
    "comparison_direction": stablehlo.ComparisonDirectionAttr,
    "compare_type": stablehlo.ComparisonTypeAttr,
    "fft_type": stablehlo.FftTypeAttr,
    "transpose_a": stablehlo.TransposeAttr,
}
_NAME_CHARACTERS = frozenset(string.ascii_letters + string.digits + "_-")

Frames = tuple[tuple[str, int], ...]
"""Files and lines, innermost first."""


@dataclass(eq=False)
class Result:
    """One value of a program."""

    spec: Spec
    root: Instruction | None = None
    """The constant or the iota that it is equal to."""


@dataclass(eq=False)
class Region:
    arguments: list[Result]
    instructions: list[Instruction]
    results: list[Result]

    def every_instruction(self) -> Iterator[Instruction]:
        for instruction in self.instructions:
            yield instruction
            for region in instruction.regions if instruction.type in CONTROL_FLOW else ():
                yield from region.every_instruction()


@dataclass(eq=False)
class Instruction:
    type: str
    name: str
    frames: Frames
    operation: Operation
    attrs: Mapping[str, Any]
    operands: list[Result]
    """The op's own, less those in `held`, and then what its regions use from outside."""
    results: list[Result]
    """A loop also hands back what its regions use from outside."""
    regions: list[Region] = field(default_factory=list)
    held: dict[int, Instruction] = field(default_factory=dict)
    """By position, the operands that are part of the op: a sum's zero, or an argmax's iota."""
    captured: list[Value] = field(default_factory=list)
    captured_constants: dict[Value, Instruction] = field(default_factory=dict)


def main_of(module: Module) -> Region:
    with modules.editing(module):
        reader = _Reader(module)
        main = body_of(reader.functions["main"])
        found = reader.block(main, ChainMap(), _Place())
        if "sym_name" in module.attributes and module.attributes["sym_name"].value == SLICE:
            places = {own: own.operation.location for own in found.instructions}
            names = {own: p.name_str for own, p in places.items() if isinstance(p, ir.NameLoc)}
            if len(set(names.values())) == len(names):
                for own, name in names.items():
                    own.name = name
        return found


@dataclass(frozen=True)
class _Place:
    """Where the function that is being inlined was called from."""

    scope: str = ""
    frames: Frames = ()
    borrowed: frozenset[tuple[str, int]] = frozenset()
    """The lines of all calls of this function. JAX gives its ops the line of the first call."""
    depth: int = 0


Known = ChainMap[Value, Any]
"""A `Result` for each MLIR value, or a list of them for a tuple."""


class _Reader:
    def __init__(self, module: Module) -> None:
        self.functions = modules.functions_of(module)
        self._count = 0
        self._attrs: dict[Operation, dict[str, Any]] = {}
        self._frames: dict[Any, Frames] = {}
        self._call_lines: dict[str, set[tuple[str, int]]] = {}
        for operation in modules.walk(module) if len(self.functions) > 1 else ():
            if callee := _callee(operation):
                lines = self._call_lines.setdefault(callee, set())
                lines.update(self._frames_of(operation.location)[:1])

    def block(
        self, block: Any, outer: Known, place: _Place, owner: Instruction | None = None
    ) -> Region:
        """A region of `owner` takes what it uses from outside as further arguments."""
        arguments = [Result(modules.spec_of(value)) for value in block.arguments]
        known: Known = ChainMap(dict(zip(block.arguments, arguments, strict=True)))
        found: list[Instruction] = []
        for value in owner.captured if owner else ():
            arguments.append(known.setdefault(value, Result(outer[value].spec)))
        for value, constant in owner.captured_constants.items() if owner else ():
            found.append(constant)
            known[value] = constant.results[0]
        results = self._inline(block, known, place, found)
        if owner and owner.type == "stablehlo.while" and owner.regions:
            results += arguments[len(block.arguments) :]
        if not all(isinstance(result, Result) for result in results):
            raise Unreadable("A function or a region of it returns a tuple. Flatten the tuple.")
        found, counts = _needed(found, results), Counter[str]()
        for instruction in (own for own in found if own.type != CONSTANT):
            base = instruction.name
            while counts[instruction.name]:
                instruction.name = f"{base}_{counts[base]}"
                counts[base] += 1
            counts[instruction.name] = 1
        return Region(arguments, found, results)

    def _inline(
        self, block: Any, known: Known, place: _Place, found: list[Instruction]
    ) -> list[Any]:
        *operations, last = children(block)
        self._count += len(operations) + 1
        if self._count > MAX_OPS:
            raise Unreadable(f"With its calls inlined it has more than {MAX_OPS:,} ops.")
        if place.depth > MAX_DEPTH:
            raise Invalid(
                f"Its calls and regions are nested more than {MAX_DEPTH} deep, as they are when a "
                "function calls itself. Write that as a loop."
            )
        for operation in operations:
            operands = [known[value] for value in operation.operands]
            if callee := _callee(operation):
                results = self._call(operation, callee, operands, place, found)
            elif operation.name == "stablehlo.tuple":
                results = [operands]
            elif operation.name == "stablehlo.get_tuple_element":
                results = [operands[0][operation.attributes["index"].value]]
            elif operation.name == "stablehlo.optimization_barrier":
                results = operands
            else:
                found.append(self._instruction(operation, operands, known, place))
                results = found[-1].results
            known.update(zip(operation.results, results, strict=False))
        return [known[value] for value in last.operands]

    def _call(
        self,
        operation: Operation,
        callee: str,
        operands: list[Any],
        place: _Place,
        found: list[Instruction],
    ) -> list[Any]:
        if not self.functions[callee].regions[0].blocks:
            raise Invalid(f"It calls @{callee}, which has no body.")
        body = body_of(self.functions[callee])
        inner = _Place(
            place.scope + _scope(operation.location, keep_last=True),
            self._frames_at(operation, place),
            place.borrowed | self._call_lines.get(callee, set()),
            place.depth + 1,
        )
        known: Known = ChainMap(dict(zip(body.arguments, operands, strict=True)))
        return self._inline(body, known, inner, found)

    def _instruction(
        self, operation: Operation, operands: list[Result], known: Known, place: _Place
    ) -> Instruction:
        kind = operation.name
        if not kind.startswith(("stablehlo.", "chlo.", "mhlo.")):
            raise Unreadable(f"It has the op {kind}, which is not StableHLO.")
        if kind == "stablehlo.composite":
            kind = operation.attributes["name"].value
        if operation not in self._attrs:
            self._attrs[operation] = _attributes(operation)
        own = Instruction(
            CONSTANT if kind == "chlo.constant" else kind,
            place.scope + _scope(operation.location) + kind.partition(".")[2].lstrip("_"),
            self._frames_at(operation, place),
            operation,
            self._attrs[operation],
            operands,
            [Result(modules.spec_of(value)) for value in operation.results],
        )
        for value in operation.operands:
            modules.spec_of(value)
        if own.type in (CONSTANT, IOTA):
            own.results[0].root = own
        elif kind in _UNCHANGING and operands[0].spec == own.results[0].spec:
            own.results[0].root = operands[0].root
        own.held = _held(own)
        own.operands = [value for at, value in enumerate(operands) if at not in own.held]
        for value in _used_from_outside(operation):
            if (root := known[value].root) and root.type == CONSTANT:
                own.captured_constants[value] = root
            else:
                own.captured.append(value)
                own.operands.append(known[value])
                own.results += [Result(modules.spec_of(value))] * (kind == "stablehlo.while")
        inner = _Place("", own.frames, place.borrowed, place.depth + 1)
        for region in operation.regions:
            own.regions.append(self.block(region.blocks[0], known, inner, own))
        return own

    def _frames_at(self, operation: Operation, place: _Place) -> Frames:
        own = self._frames_of(operation.location)
        return place.frames if own[:1] and own[0] in place.borrowed else own + place.frames

    def _frames_of(self, location: Any) -> Frames:
        if (key := location.attr) not in self._frames:
            self._frames[key] = frames_of(location)
        return self._frames[key]


def frames_of(location: Any) -> Frames:
    frames, pending = list[tuple[str, int]](), [location]
    while pending and len(frames) < MAX_DEPTH:
        if isinstance(place := pending.pop(), ir.FileLineColLoc):
            frames.append((place.filename, place.start_line))
        elif isinstance(place, ir.NameLoc):
            pending.append(place.child_loc)
        elif isinstance(place, ir.CallSiteLoc):
            pending += place.caller, place.callee
        elif isinstance(place, ir.FusedLoc):
            pending += reversed(place.locations)
    return tuple(frame for frame in frames if frame[0] != "-")


def _callee(operation: Operation) -> str:
    if operation.name == "func.call":
        return str(operation.attributes["callee"].value)
    if operation.name == "stablehlo.composite":
        if operation.attributes["name"].value not in WHOLE_COMPOSITES:
            return str(operation.attributes["decomposition"].value)
    return ""


def _scope(location: Any, keep_last: bool = False) -> str:
    """JAX's scopes, in letters that the name of a node in any graph may have.

    `jit(step)/transpose(jvp(Dense_0))/dot_general` gives `transpose.jvp.Dense_0/`.
    """
    if isinstance(location, ir.CallSiteLoc):  # The op was inlined.
        return _scope(location.caller, keep_last=True) + _scope(location.callee, keep_last)
    parts = location.name_str.split("/") if isinstance(location, ir.NameLoc) else []
    if keep_last and not any(part.startswith("jit(") for part in parts):
        parts = parts if len(parts) > 1 else []  # The name of a Python frame.
    parts = parts[parts[0].startswith("jit(") and len(parts) > 1 :] if parts else parts
    scope = ""
    for part in parts if keep_last else parts[:-1]:
        runs = itertools.groupby(part.removeprefix("jit("), _NAME_CHARACTERS.__contains__)
        words = ("".join(run).strip("_-") for is_word, run in runs if is_word)
        if (name := ".".join(filter(None, words))) and name != "closed_call":
            scope += f"{name[:60]}/"
    return scope


def _held(own: Instruction) -> dict[int, Instruction]:
    """A kernel may use an initial value any number of times, so experiments must not change it."""
    roots = [operand.root for operand in own.operands]
    count = len(own.results)
    start = {"stablehlo.select_and_scatter": 2}.get(own.type, len(roots))
    start = count if own.type in _HAVE_INITIAL_VALUES else start
    held = {at: root for at, root in enumerate(roots) if root and at >= start}
    if own.type in ("stablehlo.reduce", "stablehlo.sort") and count == 2:
        if roots[1] and roots[1].type == IOTA:
            held[1] = roots[1]
    return held


def _used_from_outside(operation: Operation) -> list[Value]:
    if not operation.regions:
        return []
    inside = list(modules.walk(operation))
    blocks = (block for op in (operation, *inside) for r in op.regions for block in r.blocks)
    defined = {value for block in blocks for value in block.arguments}
    defined.update(value for op in inside for value in op.results)
    return list(dict.fromkeys(v for op in inside for v in op.operands if v not in defined))


def _needed(instructions: Sequence[Instruction], results: Sequence[Result]) -> list[Instruction]:
    used, kept = set(results), dict[Instruction, None]()
    for instruction in reversed(instructions):
        if not used.isdisjoint(instruction.results):
            kept[instruction] = None
            used.update(instruction.operands)
    return list(kept)[::-1]


def _attributes(operation: Operation) -> dict[str, Any]:
    """The attributes that a kernel reads, as plain values. A struct's fields join the others."""
    if operation.name in (CONSTANT, "chlo.constant"):
        value = constant_of(operation)
        value.flags.writeable = False
        return {"value": value}
    attrs: dict[str, Any] = {}
    named = operation.attributes
    pairs = [(name, named[name]) for name in named]
    if "composite_attributes" in named:
        pairs = [(item.name, item.attr) for item in named["composite_attributes"]]
    for name, attr in pairs:
        if struct := _STRUCTS.get(operation.name if name == "dimension_numbers" else name):
            keys = (key for key, item in vars(struct).items() if isinstance(item, property))
            fields = {key: getattr(struct(attr), key) for key in keys}
            attrs.update({name: fields["value"]} if "value" in fields else fields)
        elif isinstance(attr, ir.DenseI64ArrayAttr | ir.DenseBoolArrayAttr):
            attrs[name] = list(attr)
        elif isinstance(attr, ir.DenseIntElementsAttr):
            attrs[name] = np.array(attr).tolist()
        else:
            attrs[name] = getattr(attr, "value", None)
    if "algorithm" in attrs and _changes_nothing(operation):
        del attrs["algorithm"]
    return attrs


def _changes_nothing(dot: Operation) -> bool:
    """Whether its algorithm takes the operands in their own types, as a dot without one does."""
    if dot.name != "stablehlo.dot_general":
        return False
    algorithm = stablehlo.DotAlgorithm(dot.attributes["algorithm"])
    types = [algorithm.lhs_precision_type, algorithm.rhs_precision_type]
    is_plain = algorithm.num_primitive_operations == 1
    return bool(is_plain and types == [operand.type.element_type for operand in dot.operands])
