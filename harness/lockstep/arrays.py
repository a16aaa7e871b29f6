"""What every layer needs to know about arrays: their types, and how to turn them into bytes."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
DType = np.dtype[Any]
LARGE_WEIGHTS_BYTES = 2 << 20
"""Weights that add up to this much are never written as text, and never copied if that can be
helped."""

HUGE_WEIGHTS_BYTES = 32 << 20
"""From this much, they also stay out of what an importer is given, and out of an ONNX graph."""

_SHORT = (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c"))


def dtype_named(name: str) -> DType:
    """The NumPy type with a TensorFlow type's name. Strings are object arrays of `bytes`."""
    if name == "string":
        return np.dtype(object)
    try:
        return np.dtype(name)
    except TypeError:
        # Imported late: it takes most of a worker's start-up, and few programs need it.
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name, name))


def dtype_name(dtype: DType) -> str:
    return "string" if dtype.kind in "OSU" else dtype.name


def is_native(dtype: str) -> bool:
    """Whether a `.npy` file can hold this type as it is."""
    return not re.match(r"string|bfloat|float\d_|u?int[24]$", dtype)


def is_inexact(dtype: DType) -> bool:
    """Whether values of this type are rounded: floats of any width, and complex numbers."""
    return dtype.kind in "fc" or (dtype.kind == "V" and "float" in dtype.name)


def is_real_float(dtype: DType) -> bool:
    return is_inexact(dtype) and dtype.kind != "c"


def wide_type(dtype: DType) -> DType:
    """Float64 for a float, complex128 for a complex number, and any other type as it is."""
    return np.dtype(complex if dtype.kind == "c" else float) if is_inexact(dtype) else dtype


@functools.cache
def _every_float16() -> Array:
    with np.errstate(all="ignore"):
        return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float64)


def widen(array: Array) -> Array:
    """The same values as float64, or as complex128."""
    if array.dtype == np.float16 and array.size > 4096:  # NumPy's cast of subnormals is slow.
        return np.asarray(_every_float16()[array.view(np.uint16)])
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64, copy=False)


def dot(a: Array, b: Array) -> float:
    """Of two real vectors. On long ones, BLAS would wake threads that then wait in a busy loop."""
    row = 4096
    whole = a.size - a.size % row if a.size > row else 0
    rest = float(np.einsum("i,i", a[whole:], b[whole:])) if whole < a.size else 0.0
    if not whole:
        return rest
    return rest + float(np.vecdot(a[:whole].reshape(-1, row), b[:whole].reshape(-1, row)).sum())


def frozen(array: Array) -> Array:
    """Marks an array read-only. State is shared by identity, so nobody may write to it."""
    array.flags.writeable = False
    return array


@dataclass(frozen=True)
class Spec:
    """A named tensor type. A dimension of `None` is open."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None

    @classmethod
    def of(cls, name: str, array: Array) -> Spec:
        return cls(name, dtype_name(array.dtype), array.shape)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Spec:
        shape = data["shape"]
        return cls(data["name"], data["dtype"], None if shape is None else tuple(shape))

    @property
    def type(self) -> str:
        """The type as messages show it: `f32[8,?]`."""
        dtype = self.dtype
        for long, short in _SHORT:
            if dtype.startswith(long):
                dtype = short + dtype.removeprefix(long)
                break
        if self.shape is None:
            return f"{dtype}[...]"
        return f"{dtype}[{','.join('?' if d is None else str(d) for d in self.shape)}]"

    @property
    def nbytes(self) -> int:
        """An open dimension counts as 1."""
        count = math.prod(1 if size is None else size for size in self.shape or ())
        return count * dtype_named(self.dtype).itemsize

    def admits(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(
            want in (None, got) for want, got in zip(self.shape, shape, strict=False)
        )


def type_of(array: Array) -> str:
    return Spec.of("", array).type


def to_bytes(array: Array) -> Array:
    """A flat uint8 view of the array. Strings become their int64 lengths, then their bytes."""
    if array.dtype.kind in "OSU":
        items = [v.encode() if isinstance(v, str) else bytes(v) for v in array.reshape(-1)]
        lengths = np.array([len(item) for item in items], "<i8")
        return np.frombuffer(lengths.tobytes() + b"".join(items), np.uint8)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def write_mlir_literal(file: IO[str], value: Array) -> None:
    """Writes what goes between the brackets of `dense<>`."""
    if not value.size:
        return
    if value.dtype == bool:
        # MLIR versions differ in how they pack booleans as hexadecimal.
        file.write(str(value.tolist()).lower())
        return
    data, step = to_bytes(value), 1 << 20
    file.write('"0x')
    for start in range(0, data.size, step):
        file.write(data[start : start + step].data.hex())
    file.write('"')


def from_bytes(data: Array, dtype: str, shape: Sequence[int]) -> Array:
    """The inverse of `to_bytes`. It copies nothing but strings."""
    if dtype != "string":
        return data.view(dtype_named(dtype)).reshape(shape)
    count = math.prod(shape)
    ends = np.cumsum(data[: 8 * count].view("<i8")) + 8 * count
    result = np.empty(count, object)
    start = 8 * count
    for index, end in enumerate(ends):
        result[index] = data[start:end].tobytes()
        start = end
    return result.reshape(shape)


def same_bits(a: Array, b: Array) -> bool:
    if a is b or a.shape != b.shape or a.dtype != b.dtype:
        return a is b
    if a.ctypes.data == b.ctypes.data and a.strides == b.strides:
        return True
    x, y, step = to_bytes(a), to_bytes(b), 1 << 18
    parts = (slice(start, start + step) for start in range(0, x.size, step))
    return x.size == y.size and all((x[part] == y[part]).all() for part in parts)


def is_uniform(array: Array) -> bool:
    """Whether it has values, and they all have the same bits."""
    first = array.reshape(-1)[:1]
    return bool(array.size) and same_bits(
        array, np.broadcast_to(first, array.size).reshape(array.shape)
    )
