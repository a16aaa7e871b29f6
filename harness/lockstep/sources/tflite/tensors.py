"""How a `.tflite` file stores a tensor. A program holds the real numbers that it stands for."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from lockstep.arrays import Array, DType, dtype_name, dtype_named, frozen
from lockstep.ir import grids
from lockstep.ir.grids import Grid
from lockstep.ir.ops import HANDLE

FLOAT = np.dtype(np.float32)

MAX_DENSE_VALUES = 1 << 29
"""Of a sparse tensor, or one that holds an LSTM's state. The file's size does not bound these."""

_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}
_CODES = {name: code for code, name in _TYPES.items()}
_BITS = {"int4": 4, "uint4": 4, "int2": 2}


class Invalid(Exception):
    """The file breaks the format's rules, or Lockstep's limits."""


def listed(numbers: Any) -> list[int]:
    return [] if numbers is None else [int(number) for number in numbers]


@dataclass(frozen=True, eq=False)
class Storage:
    name: str
    type: str
    shape: tuple[int, ...]
    signature: tuple[int, ...] = ()
    """The shape with -1 for each open size, if it has any."""
    scales: Array | None = None
    zeros: Array | None = None
    axis: int = 0
    block: int = 0
    """How many values along the last axis share a scale, if they do so in blocks."""
    is_state: bool = False
    """A fused LSTM keeps its state here."""
    is_widened: bool = False
    """It is a narrow weight, which a `DEQUANTIZE` turns into float32 before an op takes it."""
    is_weight: bool = False

    @classmethod
    def of_array(cls, name: str, dtype: DType, shape: tuple[int, ...]) -> Storage:
        return cls(name, dtype_name(dtype), shape)

    @property
    def stored_type(self) -> DType:
        return HANDLE if self.type in ("resource", "variant") else dtype_named(self.type)

    @functools.cached_property
    def grid(self) -> Grid | None:
        """A computed tensor with several scales has none: no runtime passes it as real numbers."""
        if (
            self.scales is None
            or self.zeros is None
            or not (self.is_weight or self.scales.size == 1)
        ):
            return None
        axis = -1 if self.block else min(self.axis, len(self.shape) - 1)
        step, zero = (
            grids.spread(own, self.shape, axis, self.block) for own in (self.scales, self.zeros)
        )
        return Grid.of(step, zero, self.stored_type)

    @property
    def dtype(self) -> DType:
        return FLOAT if self.grid or self.is_widened else self.stored_type

    @property
    def code(self) -> int:
        return int(_CODES[self.type])

    def real(self, stored: Array) -> Array:
        return frozen(
            self.grid.real(stored) if self.grid else stored.astype(self.dtype, copy=False)
        )

    def stored(self, real: Array) -> Array | None:
        """`None` if it cannot hold these numbers."""
        if self.grid and self.grid.step.size > 1 and real.shape != self.shape:
            return None
        with np.errstate(all="ignore"):
            found = (self.grid.whole(real) if self.grid else real).astype(self.stored_type)
            is_exact = self.dtype == self.stored_type or np.allclose(
                self.real(found), real, 1e-6, 0, equal_nan=True
            )
        return found if is_exact else None


def storage_of(tensor: Any, is_weight: bool, constant: Callable[[int], Array | None]) -> Storage:
    """`constant` gives the values of another tensor, which may hold this one's scales."""
    shape, kind = tuple(listed(tensor.shape)), _TYPES[tensor.type]
    name = (tensor.name or b"").decode(errors="replace")
    if min(shape, default=0) < 0:
        raise Invalid(f'The tensor "{name}" has the shape {list(shape)}.')
    if tensor.externalBuffer:
        raise Invalid(f'It keeps "{name}" in another file, which Lockstep does not read.')
    signature, own = tuple(listed(tensor.shapeSignature)), tensor.quantization
    found = Storage(name, kind, shape, signature, is_state=tensor.isVariable, is_weight=is_weight)
    if not own or "int" not in kind:
        return found
    scales: Any
    scales, zeros, block = own.scale, own.zeroPoint, 0
    if own.detailsType == schema.QuantizationDetails.BlockwiseQuantization:
        scales, block = constant(own.details.scales), own.details.blockSize
        zeros = constant(own.details.zeroPoints) if own.details.zeroPoints >= 0 else None
        scales = np.reshape(scales, (*shape[:-1], -1))
    elif own.detailsType:
        raise Invalid(f'"{name}" is quantised in a way that Lockstep does not know.')
    if scales is None or not np.any(scales):
        return found
    scales = np.asarray(scales, np.float32)
    zeros = np.resize(0 if zeros is None or not len(zeros) else zeros, scales.shape)
    return replace(found, scales=scales, zeros=zeros, axis=own.quantizedDimension, block=block)


def from_buffer(storage: Storage, data: Array, sparsity: Any) -> Array:
    """The stored numbers of a constant."""
    size = math.prod(storage.shape)
    if storage.type == "string":
        ends = data[4 : 4 * (size + 2)].view("<i4")
        items = [data[start:end].tobytes() for start, end in itertools.pairwise(ends)]
        return np.array(items, object).reshape(storage.shape)
    if bits := _BITS.get(storage.type):
        whole = grids.unpacked(data, bits)[:size].astype(np.int8)
        is_signed = storage.type.startswith("int")
        values = ((whole << 8 - bits) >> 8 - bits if is_signed else whole).astype(
            storage.stored_type
        )
    else:
        values = data[: len(data) - len(data) % storage.stored_type.itemsize].view(
            storage.stored_type
        )
    if sparsity:
        return _dense(storage, values, sparsity)
    if values.size < size:
        raise Invalid(f'The data of "{storage.name}" does not fit its type and shape.')
    return np.asarray(values[:size].reshape(storage.shape))


def to_buffer(storage: Storage, stored: Array) -> Array:
    if storage.type == "string":
        ends = np.cumsum([4 * (stored.size + 2), *map(len, stored.flat)])
        header = np.array([stored.size, *ends], "<i4").tobytes()
        return np.frombuffer(header + b"".join(stored.flat), np.uint8)
    if not (bits := _BITS.get(storage.type)):
        return np.ascontiguousarray(stored).reshape(-1).view(np.uint8)
    whole = np.pad(stored.astype(np.int8).ravel() & 2**bits - 1, (0, -stored.size % (8 // bits)))
    return np.asarray((whole.reshape(-1, 8 // bits) << np.arange(0, 8, bits)).sum(1), np.uint8)


def zeros_of(storage: Storage, dtype: DType) -> Array:
    if math.prod(storage.shape) > MAX_DENSE_VALUES:
        raise Invalid(f'"{storage.name}" has more than {MAX_DENSE_VALUES:,} values.')
    return np.zeros(storage.shape, dtype)


def _dense(storage: Storage, values: Array, sparsity: Any) -> Array:
    """Each level of the traversal is dense, or lists its indices as a CSR matrix's rows do."""
    found, rank = zeros_of(storage, values.dtype), len(storage.shape)
    order, places, count = listed(sparsity.traversalOrder), list[Array](), 1
    for level in sparsity.dimMetadata:
        if level.format == schema.DimensionType.DENSE:
            if count * level.denseSize > found.size:
                raise Invalid(f'The sparse tensor "{storage.name}" does not fit its shape.')
            repeats, own = level.denseSize, np.tile(np.arange(level.denseSize), count)
        else:
            repeats = np.diff(np.array(level.arraySegments.values, int))
            own = np.array(level.arrayIndices.values, int)
            if repeats.sum() != own.size:
                raise Invalid(f'The sparse tensor "{storage.name}" does not fit its shape.')
        places, count = [*(np.repeat(earlier, repeats) for earlier in places), own], own.size
    index = [places[order.index(axis)] for axis in range(rank)]
    for number, axis in enumerate(listed(sparsity.blockMap)):
        level = order.index(rank + number)
        index[axis] = index[axis] * sparsity.dimMetadata[level].denseSize + places[level]
    found[tuple(index)] = values[:count]
    return found
