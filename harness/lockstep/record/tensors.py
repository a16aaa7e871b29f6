"""Stores arrays as `.npy` files, with no pickle."""

import contextlib
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.arrays import Array, dtype_name, from_bytes, frozen, to_bytes

_LINKED_FROM_BYTES = 1 << 20

_written: dict[int, list[Path]] = {}


def _is_native(dtype: str) -> bool:
    return dtype != "string" and not dtype.startswith(("bfloat", "float8", "int4", "uint4"))


def save(path: Path, array: Array, final: Path | None = None) -> dict[str, Any]:
    """Writes an array, and returns what `load` needs. A type that NumPy lacks is kept as bytes.

    A large array that this process has stored before (at a `final` path) is hard-linked, so that
    the bundles of one model share its weights.
    """
    dtype = dtype_name(array.dtype)
    for earlier in _written.get(id(array), ()):
        with contextlib.suppress(OSError):
            os.link(earlier, path)
            break
    else:
        np.save(path, array if _is_native(dtype) else to_bytes(array), allow_pickle=False)
    if final and array.nbytes >= _LINKED_FROM_BYTES and not array.flags.writeable:
        if id(array) not in _written:
            weakref.finalize(array, _written.pop, id(array), None)
        _written.setdefault(id(array), []).append(final)
    return {"dtype": dtype, "shape": array.shape}


def load(path: Path, dtype: str, shape: list[int]) -> Array:
    stored = np.load(path, allow_pickle=False)
    return frozen(stored if _is_native(dtype) else from_bytes(stored, dtype, shape))
