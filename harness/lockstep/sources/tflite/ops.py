"""The ops of a `.tflite` file, which take and give the real numbers that its tensors stand for."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from lockstep.arrays import Array, is_inexact, is_real_float, widen
from lockstep.errors import first_line
from lockstep.ir import grids, rules
from lockstep.ir.interpreter import Interpreter
from lockstep.ir.ops import (
    Block,
    Indexing,
    Op,
    ProgramError,
    Role,
    Tensor,
    Trait,
    rule_for,
    traits_by_op,
)
from lockstep.ir.rules import Kind
from lockstep.sources.tflite import definitions, kernels
from lockstep.sources.tflite.tensors import Storage

_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}

_ROLES = {
    "IF": Role.IF,
    "STABLEHLO_CASE": Role.CASE,
    "STABLEHLO_COMPOSITE": Role.COMPOSITE,
    "STABLEHLO_WHILE": Role.LOOP,
    "WHILE": Role.LOOP,
}

_TRAITS = traits_by_op(
    {
        Trait.CONVERTS: "CAST",
        Trait.FOLDS_INDICES: "CONCATENATION GATHER PACK RESHAPE SLICE STRIDED_SLICE",
        Trait.PASSES_FIRST: """BROADCAST_TO CAST EXPAND_DIMS FLOOR_MOD GATHER GATHER_ND PAD PADV2
            RESHAPE REVERSE_V2 SLICE SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK""",
        Trait.PASSES_ALL: "CONCATENATION MAXIMUM MINIMUM PACK SELECT SELECT_V2 SPLIT",
        Trait.PICKS: "GATHER SLICE SPLIT SPLIT_V STRIDED_SLICE UNPACK",
        Trait.INDEXES: "EMBEDDING_LOOKUP GATHER GATHER_ND ONE_HOT",
        Trait.IGNORES_VALUES: "RANK SHAPE ZEROS_LIKE",
        Trait.NOT_EQUAL: "NOT_EQUAL",
    }
)

_RESCALES = frozenset(
    "ABS CONCATENATION DEQUANTIZE NEG QUANTIZE RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1".split()
)
"""Any other op that only moves values copies their integers, whatever the two scales are."""

_STEPS = {"HARD_SWISH": 2.0, "LOG_SOFTMAX": 2.0, "RESIZE_BILINEAR": 2.0}
"""An integer kernel is within one step of the unrounded result, apart from these."""

_TABLE_STEPS, _TABLE_CELL = 64, 128
"""A function of 16-bit values interpolates in a table, whose cells are the second number of steps
wide. It is off by up to the first number of steps, and by how much it bends within a cell."""

_DEQUANTISING_EPS = 4
"""A kernel may scale a value and its zero point apart, and so round at the size of the range."""

_MAX_SHAPES = 16
"""How many sets of shapes an op's definition is remembered for."""


def type_of(code: Any) -> str:
    if code.customCode:
        return str(code.customCode.decode(errors="replace"))
    return str(_NAMES.get(number := max(code.builtinCode, code.deprecatedBuiltinCode), number))


@dataclass(frozen=True, eq=False)
class Facts:
    """One op as its file has it. The tensors' numbers in `operator` mean nothing."""

    code: Any
    operator: Any
    taken: Sequence[Storage | None]
    made: Sequence[Storage]
    intermediates: Sequence[Storage] = ()

    @property
    def options(self) -> Any:
        if self.code.customCode == b"Convolution2DTransposeBias":  # They are a C struct.
            padding, width, height = np.frombuffer(bytes(self.operator.customOptions), "<i4", 3)
            return SimpleNamespace(padding=0, is_same=padding == 1, strideW=width, strideH=height)
        return self.operator.builtinOptions or self.operator.builtinOptions2


class LiteRtOp(Op):
    """Its inputs are those that the file does not leave out."""

    def __init__(self, name: str, facts: Facts, regions: Sequence[Block] = ()) -> None:
        self.name, self.type, self.facts, self.regions = name, type_of(facts.code), facts, regions
        taken = [own for own in facts.taken if own]
        self.input_types = [own.dtype for own in taken]
        self.output_types = [own.dtype for own in facts.made]
        self.input_grids = {at: own.grid for at, own in enumerate(taken) if own.grid}
        self.grids = {at: own.grid for at, own in enumerate(facts.made) if own.grid}
        self.result_names = [own.name for own in facts.made]
        self.traits, self.attrs = _TRAITS.get(self.type, Trait(0)), _attrs(self.type, facts.options)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return [tensor.value for tensor in Interpreter().step(self, [*map(Tensor, inputs)])]

    def failure(self, error: Exception) -> ProgramError:
        return ProgramError(f'{self.type} "{self.name}": {first_line(error)}', self.name)


class WithSubgraphs(LiteRtOp):
    """A loop, a branch, or a composite op that a subgraph defines."""

    def __init__(self, name: str, facts: Facts, regions: Sequence[Block]) -> None:
        super().__init__(name, facts, regions)
        self.role, self.grids = _ROLES[self.type], {}
        self.rule = rules.COMPOSITE if self.role is Role.COMPOSITE else rules.FUNCTION

    def is_true(self, condition: Array) -> bool:
        if condition.size != 1:
            raise self.failure(ValueError(f"Its condition has {condition.size} values."))
        return bool(condition.item())


class Computed(LiteRtOp):
    """An op that has a kernel or a definition."""

    _rounds = True

    def __init__(self, name: str, facts: Facts) -> None:
        super().__init__(name, facts)
        self._blocks: dict[object, Block] = {}
        taken = [own for own in facts.taken if own]
        self._edges = [at for at in self.input_grids if not taken[at].is_weight]
        """The quantised inputs that are no weights."""
        listed = kernels.KERNELS.get(self.type, (rules.COMPOSITE,))[0]
        if listed is rules.CONTRACTION and sum(map(is_inexact, self.input_types)) > 2:
            listed = rules.CONTRACTION_WITH_BIAS
        self._rule = rule_for(listed, self.input_types, self.output_types)
        is_activated = getattr(facts.options, "fusedActivationFunction", 0)
        self._is_defined = self.type in definitions.DEFINITIONS or bool(is_activated)
        self._copies = self._rule.kind is Kind.MOVEMENT and self.type not in _RESCALES
        self._is_hybrid = (
            (listed.kind is Kind.MATRIX_PRODUCT or self.type in definitions.RECURRENT)
            and not self.grids
            and any(own.grid and not own.is_widened for own in taken)
        )
        """It takes floats and integer weights, and quantises the floats on each call."""
        self.rule = self._rule
        self._dequantises = self.type == "DEQUANTIZE" and bool(self._edges)
        is_rescaled = self.grids and (is_activated or not self._copies)
        if self._is_hybrid or self._dequantises or is_rescaled:
            self.rule, self.traits = rules.UNLISTED, self.traits | Trait.QUANTISES
            if self.type in definitions.RECURRENT:
                self.traits |= Trait.HIDES_GRIDS
        elif self._is_defined and is_inexact(self.output_types[0]):
            self.role, self.rule = Role.COMPOSITE, rules.COMPOSITE

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_blocks": {}}

    def unrounded(self) -> Op:
        other = copy.copy(self)
        other._rounds, other._blocks = False, {}
        return other

    def callee(self, inputs: Sequence[Array]) -> Block:
        if (key := (*self.input_types, *(x.shape for x in inputs))) not in self._blocks:
            if len(self._blocks) >= _MAX_SHAPES:
                del self._blocks[next(iter(self._blocks))]
            try:
                self._blocks[key] = self._define([x.shape for x in inputs])
            except (LookupError, TypeError, AttributeError) as error:
                raise self.failure(error) from None
        return self._blocks[key]

    def _define(self, shapes: Sequence[tuple[int, ...]]) -> Block:
        w = definitions.Writer(self, self.facts.options, shapes)
        if Trait.HIDES_GRIDS in self.traits and self._rounds:
            w.rounding = self._inner_rounding()
        if define := definitions.DEFINITIONS.get(self.type):
            return w.block(define(w, *self._placed(w.arguments)))
        return w.block(w.activated(w.step(self._rule, self._by_kernel, *w.arguments)))

    def _inner_rounding(self) -> dict[str, Callable[[Array], Array]]:
        if self._is_hybrid:
            return {"product": functools.partial(grids.rounded_to_8_bits, axes=(-1,))}
        cell = next(iter(self.facts.taken[19:]), None)
        found = {"hidden": self.grids[0], "cell": cell and cell.grid}
        return {name: grid.rounded for name, grid in found.items() if grid}

    def _placed(self, given: Sequence[Any]) -> list[Any]:
        values = iter(given)
        return [own and next(values) for own in self.facts.taken]

    def _by_kernel(self, *inputs: Array) -> Any:
        try:
            with np.errstate(all="ignore"):
                return kernels.KERNELS[self.type][1](self.facts.options, *self._placed(inputs))
        except Exception as error:  # A kernel raises whatever NumPy does.
            raise self.failure(error) from None

    def _compute(self, inputs: Sequence[Array]) -> list[Array]:
        if self._is_defined:
            try:
                results = Interpreter().call(self.callee(inputs), [*map(Tensor, inputs)])
            except ValueError as error:
                raise self.failure(error) from None
            return [tensor.array for tensor in results]
        if self._rule.kind is not Kind.MOVEMENT:
            inputs = [x.astype(np.float32) if _is_half(x) else x for x in inputs]
        found = self._by_kernel(*inputs)
        if len(found := found if isinstance(found, tuple) else (found,)) != len(self.output_types):
            raise self.failure(ValueError(f"It makes {len(found)} results."))
        with np.errstate(all="ignore"):
            return [_typed(np.asarray(x), t) for x, t in zip(found, self.output_types, strict=True)]

    @property
    def _data(self) -> int:
        """Which input a product's weights are applied to."""
        return 2 * ("TRANSPOSE" in self.type)

    def _shared_axes(self, x: Array) -> tuple[int, ...]:
        """Those along which a hybrid kernel's input has one range."""
        return tuple(range(1, x.ndim)) if "CONV" in self.type else (-1,)

    def _on_grids(self, inputs: Sequence[Array]) -> list[Array]:
        given = list(inputs)
        for at in self._edges:
            given[at] = self.input_grids[at].rounded(given[at])
        return given

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        given = self._on_grids(inputs) if self._rounds else list(inputs)
        if self._is_hybrid and self._rounds and Trait.HIDES_GRIDS not in self.traits:
            x = given[self._data]
            given[self._data] = grids.rounded_to_8_bits(x, self._shared_axes(x))
        if self.type == "CAST" and self.input_grids:  # It takes the integers as they are.
            given[0] = self.input_grids[0].whole(given[0])
        results, first = self._compute(given), next(iter(self.input_grids.values()), None)
        for at, grid in self.grids.items():
            if self.type == "CAST":
                results[at] = grid.real(np.trunc(results[at])).astype(results[at].dtype)
            elif self._copies and first and first.step.size == 1 and not first.is_like(grid):
                results[at] = grid.real(first.whole(results[at])).astype(results[at].dtype)
            elif self._rounds:
                results[at] = grid.rounded(results[at])
        return results

    def leeway(self, inputs: Sequence[Array]) -> tuple[Array, Array]:
        wide, given = self.unrounded().widened(), self._on_grids(inputs)
        given = [widen(x) if is_inexact(x.dtype) else x for x in given]
        (exact,), grid = wide.run(given), self.grids.get(0)
        exact, step = (grid.clipped(exact), float(grid.step)) if grid else (exact, 0.0)
        if Trait.HIDES_GRIDS in self.traits:
            own = np.sqrt(np.mean((self.run(inputs)[0] - exact) ** 2))
            return exact, np.asarray(2 * grids.DEVIATIONS * own + step)
        if self._dequantises:
            reach = np.abs(self.input_grids[0].clipped(np.array([-np.inf, np.inf]))).max()
            return exact, np.asarray(_DEQUANTISING_EPS * np.finfo(np.float32).eps * reach)
        if grid and grid.limits[1] > 255 and self._rule.kind in (Kind.FUNCTION, Kind.DIVISION):
            bend = np.zeros(())
            if self._rule.elementwise and len(given) == len(self.input_grids) == 1:
                cell = _TABLE_CELL * float(self.input_grids[0].step)
                ends = (grid.clipped(wide.run([given[0] + way])[0]) for way in (-cell, cell))
                bend = np.nan_to_num(np.abs(sum(ends) - 2 * exact), nan=step * grid.limits[1])
            return exact, np.asarray(step * _TABLE_STEPS + bend)
        if grid:
            return exact, np.asarray(step * _STEPS.get(self.type, 1))
        # The coarsest kernels take 255 steps from minus the largest value to plus that.
        x = given[self._data]
        largest = np.abs(x).max(self._shared_axes(x), keepdims=True, initial=0)
        squares = [own**2 if is_inexact(own.dtype) else own for own in given]
        squares[self._data] = np.broadcast_to((largest / 127) ** 2 / 12, x.shape)
        squares[self._data + 2 - bool(self._data) :] = []
        variance = kernels.KERNELS[self.type][1](self.facts.options, *squares)
        return exact, np.asarray(grids.DEVIATIONS * np.sqrt(variance))

    def decision_inputs(self, inputs: Sequence[Array]) -> Sequence[Array]:
        is_arg = self.rule in (rules.ARGMAX, rules.ARGMIN)
        return [inputs[0], inputs[1].reshape(())] if is_arg else inputs

    def indexing(self, inputs: Sequence[Array]) -> Indexing:
        if self.type == "ONE_HOT":
            return Indexing(0, inputs[1].item(), None)
        if self.type == "EMBEDDING_LOOKUP":
            return Indexing(0, len(inputs[1]), 1)
        if self.type == "GATHER_ND":
            return Indexing(1, min(inputs[0].shape[: inputs[1].shape[-1]]), 0)
        return Indexing(1, inputs[0].shape[getattr(self.facts.options, "axis", 0)], 0)

    def undefined(self, inputs: Sequence[Any]) -> str | None:
        if self._rule is rules.MEAN and not inputs[0].size:
            return "takes the mean of no values"
        if (
            self._rule is rules.PICK
            and is_real_float(inputs[0].dtype)
            and np.isnan(inputs[0]).any()
        ):
            return "picks among values of which some are NaN"
        return super().undefined(inputs)


def _is_half(x: Array) -> bool:
    return is_real_float(x.dtype) and x.itemsize == 2


def _typed(x: Array, dtype: Any) -> Array:
    is_real = x.dtype.kind == "c" and dtype.kind != "c"
    return np.asarray(x.real if is_real else x).astype(dtype, copy=False)


def _attrs(op_type: str, o: Any) -> dict[str, Any]:
    """The attributes that its rule reads."""
    if hasattr(o, "filterHeight"):
        return {"ksize": [o.filterHeight, o.filterWidth]}
    names = {"adjX": "adj_x", **{name: name for name in ("alpha", "beta", "bias", "min", "max")}}
    found = {own: getattr(o, name) for name, own in names.items() if hasattr(o, name)}
    return {**found, "data_input": int(op_type == "SPLIT")}


def has_subgraphs(op_type: str) -> bool:
    return op_type in _ROLES


def has_reference(op_type: str, facts: Facts) -> bool:
    tensors = [own for own in (*facts.taken, *facts.made) if own]
    unusual = "weightsFormat", "kernelType", "diagonalRecurrentTensors"
    is_named_like_built_in = facts.code.customCode and op_type.isupper()
    if is_named_like_built_in or any(getattr(facts.options, name, 0) for name in unusual):
        return False
    if any(own.scales is not None and not own.grid for own in tensors):
        return False
    return op_type in kernels.KERNELS or op_type in definitions.DEFINITIONS
