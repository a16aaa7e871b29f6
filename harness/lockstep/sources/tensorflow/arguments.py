"""Converts a call's arguments as a `tf.function` would, and names the leaves of nested values."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from lockstep.arrays import Array, Spec, dtype_name
from lockstep.errors import UsageError
from lockstep.ir.program import Program, key_path
from lockstep.sources.tensorflow.runtime import error_text, to_array


def by_value(value: Any) -> Any:
    """A variable, TensorFlow's or Keras's, is passed by value."""
    is_keras = type(value).__module__.startswith("keras") and hasattr(value, "assign")
    return tf.convert_to_tensor(value) if is_keras or isinstance(value, tf.Variable) else value


def tensor_if_array(value: Any) -> Any:
    is_array = hasattr(value, "__array__") and not tf.is_tensor(value)
    return tf.convert_to_tensor(np.asarray(value)) if is_array else value


def spec_of(name: str, tensor: Any) -> Spec:
    shape = None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
    return Spec(name, tensor.dtype.name, shape)


def argument_paths(concrete: Any) -> tuple[list[str], list[str]]:
    """The paths of the tensor arguments, and of the Python ones."""
    positional, keywords = concrete.structured_input_signature or ((), {})
    names = [
        parameter.name
        for parameter in concrete.function_type.parameters.values()
        if parameter.kind is not parameter.KEYWORD_ONLY
    ]
    named = [*zip(names, positional, strict=False), *sorted(keywords.items())]
    found = [leaf for name, value in named for leaf in leaves(value, name)]
    specs = [(path, leaf.name) for path, leaf in found if isinstance(leaf, tf.TensorSpec)]
    paths = [path for path, _ in specs]
    if len({name for _, name in specs} - {None}) == len(specs):
        # Keras passes its inputs as *args, whose numbers mean less to users than the inputs' names.
        paths = [re.sub(r"^args_\d+(\[\d+\])*", lambda _, n=name: n, path) for path, name in specs]  # type: ignore[misc]
    return (
        paths,
        [path for path, leaf in found if isinstance(leaf, int | float | complex)],
    )


def flatten_arguments(
    label: str,
    target: Any,
    concrete: Any,
    graph: Program,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> tuple[Array, ...]:
    """Converts arguments exactly as a call of the function would."""
    try:
        if target is not concrete:
            bound = target._function_type.bind_with_defaults(args, kwargs, target._default_values)
            tensors = _unpack(concrete, bound.args, bound.kwargs)
        elif _is_flat_call(graph, args, kwargs):
            values = [*args, *(kwargs[spec.name] for spec in graph.arguments[len(args) :])]
            tensors = list(map(_flat_tensor, values, graph.arguments))
        else:
            tensors = _unpack(concrete, args, kwargs)
    except Exception as error:
        wanted = ", ".join(f"{spec.name}: {spec.type}" for spec in graph.arguments)
        given = [_describe(value) for value in args]
        given += [f"{key}={_describe(value)}" for key, value in kwargs.items()]
        raise UsageError(
            f"The arguments do not fit the signature of {label}({wanted}).\n"
            f"It was given ({', '.join(given)}). {error_text(error.__cause__ or error)}"
        ) from None
    if any(tensor.dtype in (tf.variant, tf.resource) for tensor in tensors):
        raise UsageError(f"{label} was given a dataset or a handle. Pass its values as arrays.")
    return tuple(to_array(tensor) for tensor in tensors)


def _unpack(concrete: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    function_type = concrete.function_type
    return function_type.unpack_inputs(function_type.bind_with_defaults(args, kwargs, {}))


def _is_flat_call(graph: Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """A concrete function, such as a SavedModel's signature, also takes its tensors one by one."""
    rest = {spec.name for spec in graph.arguments[len(args) :]}
    nested = any(isinstance(value, dict | tuple) for value in (*args, *kwargs.values()))
    return len(args) <= len(graph.arguments) and set(kwargs) == rest and not nested


def _flat_tensor(value: Any, spec: Spec) -> Any:
    tensor = tf.convert_to_tensor(value, spec.dtype)
    if not spec.admits(tensor.shape.as_list()):
        raise ValueError(f"{spec.name} has the wrong shape.")
    return tensor


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return Spec("", dtype_name(value.dtype), value.shape).type
    if isinstance(value, tf.Tensor):
        return spec_of("", value).type
    return f"a {type(value).__name__}"


def leaves(nest: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, in the order of `tf.nest.flatten(expand_composites=True)`."""
    if isinstance(nest, Mapping):
        for key in sorted(nest):
            yield from leaves(nest[key], path + key_path(key))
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
