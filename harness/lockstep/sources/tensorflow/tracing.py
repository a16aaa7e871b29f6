"""Turns calls of a module's functions into graphs and flat arguments."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import traceback
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps_utils

from lockstep.errors import UsageError
from lockstep.ir.models import Binding, Function, building_lock
from lockstep.ir.program import Sites, Slot
from lockstep.ir.sites import raised_at, site_among
from lockstep.model_source import Source
from lockstep.sources.stablehlo import Unreadable
from lockstep.sources.tensorflow import arguments, files, keras_models
from lockstep.sources.tensorflow.captures import Captures
from lockstep.sources.tensorflow.constants import lift_constants
from lockstep.sources.tensorflow.functions import canonical_functions
from lockstep.sources.tensorflow.program import TensorFlowProgram
from lockstep.sources.tensorflow.runtime import error_text, keep_off_gpus, on_cpu
from lockstep.sources.tensorflow.seeding import seeded

_FUNCTION_TYPES = (
    tf.types.experimental.PolymorphicFunction,
    tf.types.experimental.ConcreteFunction,
)

_KERAS_OWN = ("predict_function", "test_function", "train_function")
"""Keras keeps these on a model that has run `predict`, `evaluate` or `fit`."""


def is_model(value: Any) -> bool:
    kinds = tf.Module | tf.__internal__.tracking.Trackable
    return keras_models.is_keras_model(value) or isinstance(value, kinds)


def functions_of(root: Any, seeds: bool) -> dict[str, Function]:
    """They share the module's variables. A Keras model that has none gets `predict`."""
    is_keras = keras_models.is_keras_model(root)
    # Properties are not evaluated: they may raise, or build things.
    names = [
        name
        for name in dir(root)
        if isinstance(inspect.getattr_static(root, name, None), _FUNCTION_TYPES)
        and not (is_keras and name in _KERAS_OWN)
    ]
    if is_keras and not names:
        keep_off_gpus()
        with building_lock, on_cpu():
            return functions_of(keras_models.keras_module(root), seeds)
    captures = Captures(root)
    return {name: TfFunction(name, getattr(root, name), root, captures, seeds) for name in names}


class TfFunction(Function):
    """A `tf.function`, or a concrete function."""

    format, reference = "tensorflow", "tf"

    def __init__(self, name: str, target: Any, root: Any, captures: Captures, seeds: bool) -> None:
        """`seeds` is off for what the user built, as seeding restarts their seeded random ops."""
        self.name, self.target, self._captures, self._seeds = name, target, captures, seeds
        self._opened = files.opened_of(root)
        self.is_served = name not in self._opened.by_name_only
        if keras_models.runs_on_jax(root):  # Keras's JAX backend calls `jax.jit` for the user.
            self.is_jit, self.reference = True, "numpy"
        self._bindings: dict[int, tuple[Any, Binding]] = {}
        """By the id of a trace. The trace is kept so that its id is never reused."""
        self._fixed = target if isinstance(target, tf.types.experimental.ConcreteFunction) else None

    @property
    def source(self) -> Source | None:
        return self._opened.source_of(self.name)

    @property
    def parameters(self) -> Sequence[str]:
        return list(inspect.signature(self.target.python_function).parameters)

    def restore(self) -> None:
        self._captures.restore_tables()

    def _fixed_trace(self, label: str) -> Any:
        """The one trace of a function that has a signature, or `None`."""
        if self._fixed is None and self.target.input_signature is not None:
            self._fixed = self._trace(label, (), {})
        return self._fixed

    def signature(self, label: str) -> Binding | None:
        keep_off_gpus()
        with building_lock, on_cpu():
            concrete = self._fixed_trace(label)
            return None if concrete is None else self._binding(label, concrete)

    def bind(self, label: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
        if not self._bindings:
            keep_off_gpus()
        with building_lock, on_cpu():
            concrete, given = self._fixed_trace(label), (tuple(args), dict(kwargs))
            try:
                args, kwargs = tf.nest.map_structure(arguments.by_value, given)
                if concrete is None:
                    args, kwargs = tf.nest.map_structure(arguments.tensor_if_array, (args, kwargs))
            except (TypeError, ValueError) as error:
                raise UsageError(f"An argument of {label} is no tensor: {error}") from None
            concrete = concrete or self._trace(label, args, kwargs)
            binding = self._binding(label, concrete)
            flat = arguments.flatten_arguments(
                label, self.target, concrete, binding.program, args, kwargs
            )
        return replace(binding, args=flat)

    def _trace(self, label: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        target = self.target
        try:
            if target.experimental_get_tracing_count() or not self._seeds:
                return target.get_concrete_function(*args, **kwargs)
            # Lazy layers draw their weights in the first trace. A seed for each function keeps
            # them the same whichever test runs first.
            with seeded(zlib.crc32(self.name.encode()) >> 1):
                return target.get_concrete_function(*args, **kwargs)
        except Exception as error:
            raise UsageError(
                f"TensorFlow cannot trace {label}{raised_at(error)}: "
                f"{error_text(error)}"
                + (" A variable is passed by value." if "attribute 'assign" in str(error) else "")
                + " If it is JAX code, wrap it in jax.jit." * _passed_through_jax(error)
            ) from None

    def _binding(self, label: str, concrete: Any) -> Binding:
        if id(concrete) not in self._bindings:
            graph = self._new_graph(label, concrete)
            try:
                for module in graph.modules.values():
                    module.refuse_unrunnable()
            except Unreadable as error:
                raise UsageError(f"Cannot run the StableHLO of {label}. {error}") from None
            pack = functools.partial(arguments.pack, concrete.structured_outputs)
            self._bindings[id(concrete)] = (
                concrete,
                Binding(graph, (), self._captures.initial, pack),
            )
        return self._bindings[id(concrete)][1]

    def _new_graph(self, name: str, concrete: Any) -> TensorFlowProgram:
        functions, names = canonical_functions(concrete.function_def, context.get_function_def)
        captured = self._captures.slots_of(concrete)
        tensors = concrete.inputs[: len(concrete.inputs) - len(captured)]
        paths, literals = arguments.argument_paths(concrete)
        keywords = getattr(concrete, "_arg_keywords", None) or ()
        flat = not any("[" in path or "." in path for path in paths)
        if concrete is self.target and flat and len(set(keywords)) == len(tensors):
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
        return TensorFlowProgram(
            name,
            tuple(slots),
            outputs,
            functions,
            written=tuple(
                slot.name
                for index, slot in enumerate(slots)
                if slot.kind == "variable" and index not in read_only
            ),
            resources={
                s.name: self._captures.resources[s.name] for s in slots if s.kind == "resource"
            },
            literals=tuple(literals),
            find_sites=functools.partial(_traced_sites, names, concrete),
            source=self.source,
        )


class AnyCallable(TfFunction):
    """A Python function, a `tf.function`, a Keras model, or a module that can be called."""

    def __init__(self, function: Any) -> None:
        name = getattr(function, "__name__", None) or getattr(function, "name", None)
        name = name.strip("<>") if isinstance(name, str) else type(function).__name__
        # Variables are named by their attributes of the object that the function belongs to.
        method = getattr(function, "python_function", function)
        root = getattr(method, "__self__", None) or getattr(method, "__wrapped__", function)
        self._keras = function if keras_models.is_keras_model(function) else None
        if self._keras is not None:
            model = keras_models.OnJax(function) if keras_models.is_on_jax(function) else function
            function = lambda *inputs: keras_models.call_keras(model, *inputs)  # noqa: E731
        elif isinstance(getattr(function, "__call__", None), _FUNCTION_TYPES):  # noqa: B004
            function = function if isinstance(function, _FUNCTION_TYPES) else function.__call__
        self._plain: Callable[..., Any] | None = None
        if not isinstance(function, _FUNCTION_TYPES):
            self._plain, function = function, tf.function(function, autograph=False)
        super().__init__(name, function, root, Captures(root), seeds=False)

    def bind(self, label: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
        """AutoGraph warns about code whose source it cannot find, and few functions need it."""
        if self._keras is not None:
            args = keras_models.keras_arguments(self._keras, tuple(args))
        try:
            return super().bind(label, args, kwargs)
        except UsageError:
            if not self._plain:
                raise
        self._plain, self.target = None, tf.function(self._plain)
        return super().bind(label, args, kwargs)


def _traced_sites(names: Mapping[str, str], concrete: Any) -> Sites:
    """`names` maps functions' names in the runtime to ours. `concrete` keeps them registered."""
    sites = {}
    for runtime_name, name in names.items():
        info = context.context().get_graph_debug_info(runtime_name)
        for key, trace in info.name_to_trace_id.items():
            frames = map(info.frames_by_id.__getitem__, reversed(info.traces_by_id[trace].frame_id))
            if site := site_among((info.files[frame.file_index], frame.line) for frame in frames):
                sites[name, key.partition("@")[0]] = site
    return sites


def _passed_through_jax(error: Exception) -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    told = "jax" in str(error).lower() or any(f"{os.sep}jax{os.sep}" in file for file in files)
    return "jax" in sys.modules and told
