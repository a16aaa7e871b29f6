"""Builds a module once, and turns calls of its functions into graphs and flat arguments."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import os
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps_utils

from lockstep.arrays import Array
from lockstep.errors import UnknownNameError, UsageError, unknown
from lockstep.model import arguments, files, jax_functions, keras_models, stablehlo_programs
from lockstep.sources.tensorflow.captures import Captures
from lockstep.sources.tensorflow.constants import lift_constants
from lockstep.sources.tensorflow.graph import Graph, Slot, canonical_functions
from lockstep.sources.tensorflow.jax_functions import Jitted, is_jitted
from lockstep.sources.tensorflow.runtime import cpu, error_text, keep_off_gpus
from lockstep.sources.tensorflow.seeding import seeded
from lockstep.ir.sites import raised_at, traced_sites
from lockstep.model_source import Source
from lockstep.settings import Settings

_FUNCTION_TYPES = (
    tf.types.experimental.PolymorphicFunction,
    tf.types.experimental.ConcreteFunction,
)

_KERAS_OWN = ("predict_function", "test_function", "train_function")
"""Keras keeps these on a model that has run `predict`, `evaluate` or `fit`."""

_tracing = threading.RLock()
"""Tracing seeds the process's random generators, so one thread traces at a time."""


@dataclass(frozen=True)
class Binding:
    """A call, ready for any backend."""

    graph: Graph
    args: tuple[Array, ...]
    structure: Any
    """The nest that the function returns, for `arguments.pack`."""


class Model:
    """One instance of a module. Every backend starts from its graphs and its `initial` state."""

    def __init__(
        self, name: str, root: Any, functions: Mapping[str, Any], seeds: bool = True
    ) -> None:
        """`seeds` is off for what the user built, as seeding restarts their seeded random ops."""
        self._seeds = seeds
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
                root = constructor if is_jitted(constructor) else constructor()
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(
                f"The constructor of module {name!r} ({label}) raised "
                f"{type(error).__name__}{raised_at(error)}: {error_text(error)}\n"
                "It is called with no arguments. To pass some, give a lambda."
            ) from None
        return cls._around(name, root, exported, label, seeds=True)

    @classmethod
    def _around(
        cls, name: str, root: Any, exported: Sequence[str], label: str, seeds: bool
    ) -> Model:
        if keras_models.is_keras_model(root) and not _functions_of(root):
            root = keras_models.keras_module(root)
        functions = _functions_of(root)
        is_jax = any(isinstance(function, Jitted) for function in functions.values())
        if not (is_jax or isinstance(root, tf.Module | tf.__internal__.tracking.Trackable)):
            raise UsageError(
                f"The constructor of module {name!r} ({label}) returned a {type(root).__name__}, "
                "not a tf.Module. Derive the class from tf.Module"
                + ", or give it functions that are wrapped in jax.jit" * _uses_jax()
                + "."
            )
        for wanted in exported:
            if wanted not in functions:
                raise UsageError(f"In the exported names of {name!r}: {_missing(root, wanted)}")
        if not functions:
            raise UsageError(f"Module {name!r} has no tf.function. Decorate a method with it.")
        return cls(name, root, {key: functions[key] for key in exported or functions}, seeds)

    @classmethod
    def of(cls, module: Any) -> Model:
        """For a module that the user has built, a Keras model, or a function that returns one."""
        if not isinstance(module, type) and _uses_jax() and jax_functions.functions_of(module):
            keep_off_gpus()
            name = "" if is_jitted(module) or type(module) is dict else type(module).__name__
            return cls._around(name, module, (), "", seeds=False)
        if keras_models.is_keras_model(module) or isinstance(
            module, tf.__internal__.tracking.Trackable
        ):
            keep_off_gpus()
            with _tracing, tf.device(cpu()):
                return cls._around(type(module).__name__.lstrip("_"), module, (), "", seeds=False)
        if not callable(module):
            raise UsageError(
                f"Session takes a tf.Module or a Keras model, not a {type(module).__name__}. "
                "For a model on disk, pass lockstep.load_model(path)."
                + " JAX functions must be wrapped in jax.jit."
                * _uses_jax()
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
        if is_jitted(function):
            return cls("", None, {jax_functions.name_of(function): Jitted(function)}, seeds=False)
        name = getattr(function, "__name__", None) or getattr(function, "name", None)
        name = name.strip("<>") if isinstance(name, str) else type(function).__name__
        # Variables are named by their attributes of the object that the function belongs to.
        method = getattr(function, "python_function", function)
        root = getattr(method, "__self__", None) or getattr(method, "__wrapped__", function)
        if keras_models.is_keras_model(function):
            model = keras_models.OnJax(function) if keras_models.is_on_jax(function) else function
            function = lambda *inputs: keras_models.call_keras(model, *inputs)  # noqa: E731
        elif isinstance(getattr(function, "__call__", None), _FUNCTION_TYPES):  # noqa: B004
            function = function if isinstance(function, _FUNCTION_TYPES) else function.__call__
        if not isinstance(function, _FUNCTION_TYPES):
            function = tf.function(function, autograph=autograph)
        return cls("", root, {name: function}, seeds=False)

    def _label(self, function: str) -> str:
        return f"{self.name}.{function}" if self.name else function

    @property
    def initial(self) -> Mapping[str, Array]:
        """The saved state. It grows as functions are traced."""
        return self._captures.initial

    @property
    def served(self) -> list[str]:
        """The functions, less those of a model on disk that only wrap another or train it."""
        hidden = {*files.opened_of(self._root).by_name_only}
        jitted = {name for name, own in self.functions.items() if isinstance(own, Jitted)}
        if len(jitted) < len(self.functions):
            hidden |= jitted  # They are the parts that the TensorFlow functions convert.
        elif is_jitted(self._root):
            hidden.add("__call__")
        return [name for name in self.functions if name not in hidden]

    def is_jit(self, function: str) -> bool:
        """Whether the user runs it with `jax.jit`. Keras's JAX backend does that for them."""
        return isinstance(self.functions[function], Jitted) or keras_models.runs_on_jax(self._root)

    def source_of(self, function: str) -> Source | None:
        return files.opened_of(self._root).source_of(function)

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
            if isinstance(target := self.functions[function], Jitted):
                graph_of = functools.partial(self.graph_of, function)
                return Binding(*target.bind(label, args, kwargs, graph_of))
            concrete = self.fixed_signature(function)
            try:
                args, kwargs = tf.nest.map_structure(
                    arguments.by_value, (tuple(args), dict(kwargs))
                )
                if concrete is None:
                    args, kwargs = tf.nest.map_structure(arguments.tensor_if_array, (args, kwargs))
            except (TypeError, ValueError) as error:
                raise UsageError(f"An argument of {label} is no tensor: {error}") from None
            concrete = concrete or self._trace(function, args, kwargs)
            graph = self.graph_of(function, concrete)
            flat = arguments.flatten_arguments(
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
            elif not isinstance(target, Jitted) and target.input_signature is not None:
                self._fixed[function] = self._trace(function, (), {})
            else:
                self._fixed[function] = None
        return self._fixed[function]

    def _trace(self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        target = self.functions[function]
        try:
            if target.experimental_get_tracing_count() or not self._seeds:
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
                + " If it is JAX code, wrap it in jax.jit." * _passed_through_jax(error)
            ) from None

    def graph_of(self, function: str, concrete: Any) -> Graph:
        key = function, id(concrete)
        if key not in self._graphs:
            # The trace is kept so that its id is never reused.
            graph = self._new_graph(function, concrete)
            stablehlo_programs.refuse_unrunnable(graph)
            self._graphs[key] = concrete, graph
        return self._graphs[key][1]

    def _new_graph(self, function: str, concrete: Any) -> Graph:
        name = self._label(function)
        functions, names = canonical_functions(concrete.function_def, context.get_function_def)
        captured = self._captures.slots_of(concrete)
        tensors = concrete.inputs[: len(concrete.inputs) - len(captured)]
        paths, literals = arguments.argument_paths(concrete)
        keywords = getattr(concrete, "_arg_keywords", None) or ()
        flat = not any("[" in path or "." in path for path in paths)
        if concrete in self.functions.values() and flat and len(set(keywords)) == len(tensors):
            paths = list(keywords)  # A signature's own names for its inputs, in their order.
        if len(paths) != len(tensors):
            paths = [tensor.op.name for tensor in tensors]
        slots = [
            Slot("argument", arguments.spec_of(path, tensor))
            for path, tensor in zip(paths, tensors, strict=True)
        ]
        slots += captured
        slots += [self._captures.add_constant(*pair) for pair in lift_constants(functions)]
        read_only = auto_control_deps_utils.get_read_only_resource_input_indices_graph(
            concrete.graph
        )
        outputs = arguments.output_paths(concrete.structured_outputs)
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
            source=self.source_of(function),
        )


def settings_for(
    settings: Settings, models: Iterable[Model], functions: Sequence[str] = ()
) -> Settings:
    """The settings with what these models, or these functions of theirs, are written in."""
    each = [(model, name) for model in models for name in functions or model.functions]
    jitted = [model.is_jit(name) for model, name in each]
    files = (stablehlo_programs.is_whole_program(model.functions[name]) for model, name in each)
    is_stablehlo = bool(each) and all(map(any, zip(jitted, files, strict=True)))
    return dataclasses.replace(settings, has_jit=any(jitted), is_stablehlo=is_stablehlo)


def _functions_of(root: Any) -> dict[str, Any]:
    # Properties are not evaluated: they may raise, or build things.
    names = [
        name
        for name in dir(root)
        if isinstance(inspect.getattr_static(root, name, None), _FUNCTION_TYPES)
        and not (name in _KERAS_OWN and keras_models.is_keras_model(root))
    ]
    functions = {name: getattr(root, name) for name in names}
    is_plain = _uses_jax() and not keras_models.is_keras_model(root)
    return {**functions, **jax_functions.functions_of(root)} if is_plain else functions


def _uses_jax() -> bool:
    return "jax" in sys.modules


def _passed_through_jax(error: Exception) -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    told = "jax" in str(error).lower() or any(f"{os.sep}jax{os.sep}" in file for file in files)
    return _uses_jax() and told


def _missing(root: Any, name: str) -> str:
    if inspect.isfunction(inspect.getattr_static(root, name, None)):
        decorators = "@tf.function" + ", or with @jax.jit" * _uses_jax()
        return f"{name!r} is a plain method. Decorate it with {decorators}."
    return unknown("function", name, _functions_of(root))
