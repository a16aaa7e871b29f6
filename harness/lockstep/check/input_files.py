"""Reads `.npy`, `.npz` and JSON inputs, and fits any inputs to a function's signature."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.arrays import Array, Spec, dtype_named, is_inexact, type_of
from lockstep.errors import UsageError, first_line, unknown
from lockstep.textfile import read_json

MAX_JSON_BYTES = 256 << 20

SUFFIXES = (".npy", ".npz", ".json")


@dataclass(frozen=True)
class Given:
    """One call's inputs, as the user stored them."""

    origin: str
    named: Mapping[str, Any]
    positional: Sequence[Any] = ()


def read(files: Sequence[Path], names: Sequence[str], allow_code: bool) -> Iterator[Given]:
    """Each file is a call. `.npy` files are one call together if there are several inputs."""
    parts = [file for file in files if file.suffix.lower() == ".npy" and len(names) > 1]
    apart = set(parts)
    yield from (_read_file(f, len(names), allow_code) for f in files if f not in apart)
    if parts:
        arrays = {file.stem: _read_file(file, 1, allow_code).positional[0] for file in parts}
        named = {stem: arrays.pop(stem) for stem in list(arrays) if find_name(stem, names)}
        origin = parts[0].parent if len(files) > 1 else parts[0]
        yield Given(str(origin), named, list(arrays.values()))


def _read_file(path: Path, count: int, allow_code: bool) -> Given:
    if path.suffix.lower() == ".json":
        data = read_json(path, MAX_JSON_BYTES)
        if isinstance(data, dict):
            return Given(str(path), data)
        return Given(str(path), {}, data if count > 1 and isinstance(data, list) else [data])
    try:
        loaded = np.load(path, allow_pickle=allow_code)
        if isinstance(loaded, np.ndarray):
            return Given(str(path), {}, [loaded])
        with loaded:
            arrays = dict(loaded)
    except Exception as error:  # A damaged file can raise anything from zipfile, zlib or NumPy.
        if "pickle" in str(error):
            raise UsageError(
                f"{path} holds pickled objects (or is no NumPy file), and loading those runs code. "
                "Save plain arrays, or pass --allow_code if you trust it."
            ) from None
        cause = first_line(error).rstrip(".")
        if isinstance(error, MemoryError | OverflowError):
            cause = f"its header claims more values than fit in memory ({cause})"
        raise UsageError(f"Cannot read {path}: {cause}. Save it again.") from None
    unnamed = sorted(
        (key for key in arrays if re.fullmatch(r"arr_[0-9]+", key)), key=lambda k: int(k[4:])
    )
    positional = [arrays.pop(key) for key in unnamed]
    return Given(str(path), arrays, positional)


def find_name(typed: str, names: Sequence[str]) -> str | None:
    """An input by its path, or by a part that only it has: `ids` for `batch["ids"]`."""
    if typed in names:
        return typed
    wanted = typed.strip().lower().removesuffix(":0")
    found = [name for name in names if wanted in re.findall(r"\w+", name.lower())]
    return found[0] if len(found) == 1 else None


def fit(given: Given, specs: Sequence[Spec], function: str) -> tuple[Array, ...]:
    """By name, and then by position for the values that have none."""
    names, values = [spec.name for spec in specs], {}
    for typed, value in given.named.items():
        name = find_name(typed, names)
        if name is None:
            raise UsageError(f"{given.origin}, for {function}: {unknown('input', typed, names)}")
        if name in values:
            raise UsageError(f"{given.origin} gives the input {name} twice.")
        values[name] = value
    rest = [name for name in names if name not in values]
    if len(rest) != len(given.positional):
        count = len(given.named) + len(given.positional)
        wanted = ", ".join(f"{spec.name}: {spec.type}" for spec in specs)
        raise UsageError(f"{given.origin} has {count} inputs, but {function} takes ({wanted}).")
    values.update(zip(rest, given.positional, strict=True))
    return tuple(
        _convert(values[spec.name], spec, f"{given.origin}: {spec.name} of {function}")
        for spec in specs
    )


def _convert(value: Any, spec: Spec, label: str) -> Array:
    try:
        array = np.asarray(value)
        if array.dtype.kind in "SU":
            # As text, NumPy would turn the 1 of ["a", 1] into "1", and drop trailing zero bytes.
            array = np.asarray(value, object)
    except ValueError:
        raise UsageError(f"{label} has rows of different lengths. It takes {spec.type}.") from None
    array = _cast(array, spec, label)
    if spec.admits(array.shape):
        return array
    batched, trailing = spec.admits((1, *array.shape)), spec.admits((*array.shape, 1))
    if batched and trailing and array.size > 1:
        raise UsageError(
            f"{label} is {type_of(array)} and lacks one axis of {spec.type}, which could be the "
            "first or the last. Save it with that axis."
        )
    if batched:
        return array[None]
    raise UsageError(
        f"{label} has the wrong shape: it is {type_of(array)}, and must be {spec.type}."
    )


def _cast(array: Array, spec: Spec, label: str) -> Array:
    """Floats may be rounded. Nothing else may change."""
    dtype = dtype_named(spec.dtype)
    # An array of objects holds text, a null, a table or an integer beyond 64 bits.
    for item in array.flat if array.dtype == object else ():
        if np.asarray(item).dtype.kind not in ("SU" if spec.dtype == "string" else "biufc"):
            shown = "null" if item is None else first_line(repr(item), 40)
            raise UsageError(f"{label} holds {shown}, which is no {spec.dtype}. Replace it.")
    if spec.dtype == "string" and (array.dtype == object or not array.size):
        try:
            return np.vectorize(lambda s: s.encode() if isinstance(s, str) else s, "O")(array)  # type: ignore[no-any-return]
        except UnicodeEncodeError as error:
            raise UsageError(f"{label} holds broken text: {error}. Replace it.") from None
    if array.dtype.kind in ("biufc" if dtype.kind == "c" else "biuf") and spec.dtype != "string":
        with np.errstate(all="ignore"):
            cast = array.astype(dtype)
        same = np.isfinite(cast) == np.isfinite(array) if is_inexact(dtype) else cast == array
        if same.all():
            return cast
        example = array[~same].flat[0]
        raise UsageError(
            f"{label} has the wrong dtype: it holds {example}, which is no {spec.dtype}."
        )
    raise UsageError(
        f"{label} has the wrong dtype: it holds {array.dtype.name}, and must be {spec.type}."
    )
