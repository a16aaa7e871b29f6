"""Builds a module once, and turns calls of its functions into graphs and flat arguments."""

from __future__ import annotations

import functools
import inspect
import json
import re
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps_utils

from lockstep.arrays import Array, Spec, dtype_name
from lockstep.errors import UnknownNameError, UsageError, unknown
from lockstep.model import files
from lockstep.model.captures import Captures
from lockstep.model.graph import Graph, Slot, canonical_functions
from lockstep.model.runtime import cpu, error_text, keep_off_gpus, to_array
from lockstep.model.seeding import seeded
from lockstep.model.sites import raised_at, traced_sites

_FUNCTION_TYPES = (
    tf.types.experimental.PolymorphicFunction,
    tf.types.experimental.ConcreteFunction,
)

_tracing = threading.RLock()
"""Tracing seeds the process's random generators, so one thread traces at a time."""


@dataclass(frozen=True)
class Binding:
    """A call, ready for any backend."""

    graph: Graph
    args: tuple[Array, ...]
    structure: Any
    """The nest that the function returns, for `pack`."""


class Model:
    """One instance of a module. Every backend starts from its graphs and its `initial` state."""

    def __init__(self, name: str, root: Any, functions: Mapping[str, Any]) -> None:
        self.name = name
        self.functions = functions
        self._root = root
        self._captures = Captures(root)
        self._graphs: dict[tuple[str, int], tuple[Any, Graph]] = {}
        self._fixed: dict[str, Any] = {}

    @classmethod
    def build(cls, name: str, constructor: Callable[[], Any], exported: Sequence[str]) -> Model:
        keep_off_gpus()
        label = getattr(constructor, "__name__", repr(constructor))
        try:
            with _tracing, seeded(0), tf.device(cpu()):
                root = constructor()
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"The constructor of module {name!r} ({label}) raised "
                f"{type(error).__name__}{raised_at(error)}: {error_text(error)}\n"
                "It is called with no arguments. To pass some, give a lambda."
            ) from None
        if files.is_keras_model(root) and not _functions_of(root):
            root = files.keras_module(root)
        if not isinstance(root, tf.Module | tf.__internal__.tracking.Trackable):
            raise UsageError(
                f"The constructor of module {name!r} ({label}) returned a {type(root).__name__}, "
                "not a tf.Module. Derive the class from tf.Module."
            )
        functions = _functions_of(root)
        for wanted in exported:
            if wanted not in functions:
                raise UsageError(f"In the exported names of {name!r}: {_missing(root, wanted)}")
        if not functions:
            raise UsageError(f"Module {name!r} has no tf.function. Decorate a method with it.")
        return cls(name, root, {key: functions[key] for key in exported or functions})

    @classmethod
    def of(cls, module: Any) -> Model:
        """For a module that the user has built, a Keras model, or a function that returns one."""
        if files.is_keras_model(module) or isinstance(module, tf.__internal__.tracking.Trackable):
            return cls.build(type(module).__name__.lstrip("_"), lambda: module, ())
        if not callable(module):
            raise UsageError(
                f"Session takes a tf.Module or a Keras model, not a {type(module).__name__}. "
                "For a model on disk, pass lockstep.load_model(path)."
            )
        return cls.build(getattr(module, "__name__", "module"), module, ())

    @classmethod
    def of_function(cls, function: Any, autograph: bool) -> Model:
        """For a Python function, a `tf.function`, a Keras model, or a module that can be called."""
        if not callable(function) or isinstance(function, type):
            raise UsageError(
                f"compare_backends takes a function or a Keras model, not {function!r:.60}. For a "
                "module's functions use lockstep.Session, and for a file lockstep.check_model."
            )
        keep_off_gpus()
        name = getattr(function, "__name__", None) or getattr(function, "name", None)
        name = name.strip("<>") if isinstance(name, str) else type(function).__name__
        # Variables are named by their attributes of the object that the function belongs to.
        method = getattr(function, "python_function", function)
        root = getattr(method, "__self__", None) or getattr(method, "__wrapped__", function)
        if files.is_keras_model(function):
            model = function
            function = lambda *inputs: model(inputs[0] if len(inputs) == 1 else list(inputs))  # noqa: E731
        elif isinstance(getattr(function, "__call__", None), _FUNCTION_TYPES):  # noqa: B004
            function = function if isinstance(function, _FUNCTION_TYPES) else function.__call__
        if not isinstance(function, _FUNCTION_TYPES):
            function = tf.function(function, autograph=autograph)
        return cls("", root, {name: function})

    def _label(self, function: str) -> str:
        return f"{self.name}.{function}" if self.name else function

    @property
    def initial(self) -> Mapping[str, Array]:
        """The saved state. It grows as functions are traced."""
        return self._captures.initial

    def require(self, function: str) -> None:
        if function in self.functions:
            return
        if function in _functions_of(self._root):
            raise UnknownNameError(
                f"{self.name}.{function} is not exported. Add it to the exported names in "
                f"compile_modules, which are: {', '.join(self.functions)}."
            )
        raise UnknownNameError(f"In module {self.name!r}: {_missing(self._root, function)}")

    def bind(self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
        self.require(function)
        label = self._label(function)
        with _tracing, tf.device(cpu()):
            concrete = self.fixed_signature(function)
            try:
                args, kwargs = tf.nest.map_structure(_plain, (tuple(args), dict(kwargs)))
                if concrete is None:
                    args, kwargs = tf.nest.map_structure(_tensor_if_array, (args, kwargs))
            except (TypeError, ValueError) as error:
                raise UsageError(f"An argument of {label} is no tensor: {error}") from None
            concrete = concrete or self._trace(function, args, kwargs)
            graph = self.graph_of(function, concrete)
            flat = _flatten_arguments(
                label, self.functions[function], concrete, graph, args, kwargs
            )
        return Binding(graph, flat, concrete.structured_outputs)

    def signature_binding(self, function: str, args: tuple[Array, ...] = ()) -> Binding:
        """For flat arguments that are known to fit the function's one signature."""
        concrete = self.fixed_signature(function)
        return Binding(self.graph_of(function, concrete), args, concrete.structured_outputs)

    def bind_arrays(self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
        """For values from a file, and a function with no signature. Floats become float32."""

        def convert(value: Any) -> Array:
            array = np.asarray(value)
            return array.astype(np.float32) if array.dtype == np.float64 else array

        return self.bind(
            function, [*map(convert, args)], {k: convert(v) for k, v in kwargs.items()}
        )

    def restore_tables(self) -> None:
        self._captures.restore_tables()

    def fixed_signature(self, function: str) -> Any:
        """The one trace of a function that has a signature, or `None`."""
        if function not in self._fixed:
            target = self.functions[function]
            if isinstance(target, tf.types.experimental.ConcreteFunction):
                self._fixed[function] = target
            elif target.input_signature is not None:
                self._fixed[function] = self._trace(function, (), {})
            else:
                self._fixed[function] = None
        return self._fixed[function]

    def _trace(self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        target = self.functions[function]
        try:
            if target.experimental_get_tracing_count():
                return target.get_concrete_function(*args, **kwargs)
            # Lazy layers draw their weights in the first trace. A seed for each function keeps
            # them the same whichever test runs first.
            with seeded(zlib.crc32(function.encode()) >> 1):
                return target.get_concrete_function(*args, **kwargs)
        except Exception as error:
            raise UsageError(
                f"TensorFlow cannot trace {self._label(function)}{raised_at(error)}: "
                f"{error_text(error)}"
                + (" A variable is passed by value." if "attribute 'assign" in str(error) else "")
            ) from None

    def graph_of(self, function: str, concrete: Any) -> Graph:
        key = function, id(concrete)
        if key not in self._graphs:
            # The trace is kept so that its id is never reused.
            self._graphs[key] = concrete, self._new_graph(self._label(function), concrete)
        return self._graphs[key][1]

    def _new_graph(self, name: str, concrete: Any) -> Graph:
        functions, names = canonical_functions(concrete.function_def, context.get_function_def)
        captured = self._captures.slots_of(concrete)
        tensors = concrete.inputs[: len(concrete.inputs) - len(captured)]
        paths, literals = _argument_paths(concrete)
        keywords = getattr(concrete, "_arg_keywords", None) or ()
        flat = not any("[" in path or "." in path for path in paths)
        if concrete in self.functions.values() and flat and len(set(keywords)) == len(tensors):
            paths = list(keywords)  # A signature's own names for its inputs, in their order.
        if len(paths) != len(tensors):
            paths = [tensor.op.name for tensor in tensors]
        slots = [
            Slot("argument", _spec(path, tensor))
            for path, tensor in zip(paths, tensors, strict=True)
        ]
        slots += captured
        read_only = auto_control_deps_utils.get_read_only_resource_input_indices_graph(
            concrete.graph
        )
        outputs = output_paths(concrete.structured_outputs)
        for path, tensor in zip(outputs, concrete.outputs, strict=False):
            if tensor.dtype in (tf.variant, tf.resource):
                raise UsageError(
                    f"{name} returns a {tensor.dtype.name} as {path}, which has no values to "
                    "compare. Return a tensor instead, such as a TensorArray's stack()."
                )
        return Graph(
            name,
            functions,
            tuple(slots),
            outputs,
            written=tuple(
                slot.name
                for index, slot in enumerate(slots)
                if slot.kind == "variable" and index not in read_only
            ),
            resources={
                s.name: self._captures.resources[s.name] for s in slots if s.kind == "resource"
            },
            literals=tuple(literals),
            find_sites=functools.partial(traced_sites, names, concrete),
        )


def _functions_of(root: Any) -> dict[str, Any]:
    # Properties are not evaluated: they may raise, or build things.
    names = [
        name
        for name in dir(root)
        if isinstance(inspect.getattr_static(root, name, None), _FUNCTION_TYPES)
    ]
    return {name: getattr(root, name) for name in names}


def _missing(root: Any, name: str) -> str:
    if inspect.isfunction(inspect.getattr_static(root, name, None)):
        return f"{name!r} is a plain method. Decorate it with @tf.function."
    return unknown("function", name, _functions_of(root))


def _plain(value: Any) -> Any:
    """A variable, TensorFlow's or Keras's, is passed by value."""
    is_keras = type(value).__module__.startswith("keras") and hasattr(value, "assign")
    return tf.convert_to_tensor(value) if is_keras or isinstance(value, tf.Variable) else value


def _tensor_if_array(value: Any) -> Any:
    is_array = hasattr(value, "__array__") and not tf.is_tensor(value)
    return tf.convert_to_tensor(np.asarray(value)) if is_array else value


def _spec(name: str, tensor: Any) -> Spec:
    shape = None if tensor.shape.rank is None else tuple(tensor.shape.as_list())
    return Spec(name, tensor.dtype.name, shape)


def _argument_paths(concrete: Any) -> tuple[list[str], list[str]]:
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


def _flatten_arguments(
    label: str,
    target: Any,
    concrete: Any,
    graph: Graph,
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


def _is_flat_call(graph: Graph, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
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
        return _spec("", value).type
    return f"a {type(value).__name__}"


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
