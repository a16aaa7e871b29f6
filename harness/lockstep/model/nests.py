"""Names the leaves of nested arguments and results, and puts results back together."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf


def leaves(nest: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, in the order of `tf.nest.flatten(expand_composites=True)`."""
    if isinstance(nest, Mapping):
        for key in sorted(nest):
            shown = json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)
            yield from leaves(nest[key], f"{path}[{shown}]")
    elif isinstance(nest, tuple) and hasattr(nest, "_fields"):
        for name, value in zip(nest._fields, nest, strict=True):
            yield from leaves(value, f"{path}.{name}")
    elif isinstance(nest, list | tuple):
        for index, value in enumerate(nest):
            yield from leaves(value, f"{path}[{index}]")
    else:
        parts = tf.nest.flatten(nest, expand_composites=True)
        if len(parts) == 1:
            yield path, parts[0]
        else:
            yield from ((f"{path}[{index}]", part) for index, part in enumerate(parts))


def output_paths(structure: Any) -> tuple[str, ...]:
    return tuple(path for path, leaf in leaves(structure, "out") if leaf is not None)


def pack(structure: Any, flat: Sequence[Any]) -> Any:
    """Flat values in a function's own structure. A `None` in it stays `None`."""
    values = iter(flat)
    slots = tf.nest.flatten(structure, expand_composites=True)
    filled = [None if slot is None else next(values) for slot in slots]
    return tf.nest.pack_sequence_as(structure, filled, expand_composites=True)
