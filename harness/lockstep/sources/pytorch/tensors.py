"""Turns arrays into tensors and back, and finds the tensors in nested arguments and results."""

from __future__ import annotations

import copy
import dataclasses
import enum
import types
import warnings
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from lockstep import store
from lockstep.arrays import Array, DType, dtype_name, dtype_named, frozen, is_native
from lockstep.errors import UsageError
from lockstep.ir.program import key_path

MAX_DEPTH = 32

_AS_BITS = {1: "uint8", 2: "int16"}

with warnings.catch_warnings(action="ignore"):
    torch.from_numpy(frozen(np.zeros(1)))  # It warns of a read-only array once in a process.


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def torch_type(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype_name(dtype))
    return found


def to_tensor(array: Array) -> torch.Tensor:
    """It shares the array's memory, so nothing may write to it."""
    array = np.asarray(array, order="C")
    if is_native(dtype_name(array.dtype)):
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(_AS_BITS[array.itemsize])).view(torch_type(array.dtype))


def to_own_tensor(
    array: Array, order: Sequence[int] = (), is_only_read: bool = False
) -> torch.Tensor:
    """A copy, with its axes laid out in memory in this order. A stored array is mapped instead."""
    if not order and store.place_of(array):
        return to_tensor(array if is_only_read else store.writable(array))
    shared = to_tensor(array)
    order = order or range(array.ndim)
    return torch.empty_permuted(array.shape, [*order], dtype=shared.dtype).copy_(shared)


def order_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Empty for the usual order. A compiler writes other code for channels that come last."""
    return () if tensor.is_contiguous() else tuple(tensor.dim_order())


def to_array(tensor: torch.Tensor) -> Array:
    """It may share the tensor's memory."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    if is_native(name := name_of(plain.dtype)):
        return np.asarray(plain.numpy())
    bits = plain.view(getattr(torch, _AS_BITS[plain.itemsize]))
    return np.asarray(bits.numpy().view(dtype_named(name)))


def snapshot(name: str, tensor: torch.Tensor, is_weight: bool = False) -> Array:
    """A copy of one of the user's tensors."""
    try:
        array = store.weight(to_array(tensor)) if is_weight else to_array(tensor)
        return array if store.place_of(array) else frozen(array.copy())
    except (RuntimeError, TypeError, KeyError):
        kind = f"{name_of(tensor.dtype)}, {tensor.layout} and on the device {tensor.device}"
        raise UsageError(
            f"{name} is {kind}. Lockstep takes dense tensors with values, in a type that NumPy or "
            "ml_dtypes has."
        ) from None


@dataclasses.dataclass(frozen=True)
class Leaf:
    """Stands for a tensor in a nested value."""

    index: int


def mapped(value: Any, change: Callable[[str, Any], Any], path: str, numbers: bool = False) -> Any:
    """A copy of a nested value, with `change(path, x)` in place of each tensor, array or `Leaf`.

    It goes into the attributes of any object, such as a cache. With `numbers`, a Python number that
    is no attribute is changed too.
    """

    def copied(value: Any, path: str, outer: tuple[int, ...], numbers: bool) -> Any:
        is_number = numbers and isinstance(value, _NUMBERS)
        if is_number or isinstance(value, torch.Tensor | np.ndarray | np.generic | Leaf):
            return change(path, value)
        if id(value) in outer or len(outer) > MAX_DEPTH:
            raise UsageError(f"{path:.80} holds itself, or is over {MAX_DEPTH} levels deep.")
        outer = (*outer, id(value))
        if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
            fields = getattr(value, "_fields", None)
            keys = [f".{name}" for name in fields] if fields else map(key_path, range(len(value)))
            items = [copied(x, path + k, outer, numbers) for k, x in zip(keys, value, strict=True)]
            return type(value)(*items) if fields else type(value)(items)
        if isinstance(value, MutableMapping):
            other = copy.copy(value)
            for key, item in value.items():
                other[key] = copied(item, path + key_path(key), outer, numbers)
            return other
        if isinstance(value, _WHOLE):
            return value
        is_record = dataclasses.is_dataclass(value)
        declared = [field.name for field in dataclasses.fields(value)] if is_record else []
        names = dict.fromkeys([*declared, *getattr(value, "__dict__", ())])
        other = copy.copy(value) if names else value
        for name in names:
            own = copied(getattr(value, name), f"{path}.{name}", outer, False)
            object.__setattr__(other, name, own)
        return other

    return copied(value, path, (), numbers)


_NUMBERS = int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool
_WHOLE = (
    *(type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType, torch.nn.Module),
    *_NUMBERS,
)


def take_apart(value: Any, path: str, leaves: dict[str, Any], numbers: bool = False) -> Any:
    """Adds its tensors to `leaves` by their paths. Returns it with a `Leaf` in place of each."""

    def take(path: str, leaf: Any) -> Leaf:
        leaves[path] = leaf
        return Leaf(len(leaves) - 1)

    return mapped(value, take, path, numbers)


def filled(template: Any, leaves: Sequence[Any]) -> Any:
    return mapped(template, lambda _, leaf: leaves[leaf.index], "")
