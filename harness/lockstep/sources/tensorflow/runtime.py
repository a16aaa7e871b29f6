"""Runs graphs on TensorFlow's eager runtime, on the CPU."""

import contextlib
import ctypes
import functools
import itertools
import os
import re
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import config, kernels, op_def_registry, ops

from lockstep.arrays import Array, frozen
from lockstep.sources.tensorflow.graph import MAIN, FunctionDef, Graph, copy_of, references
from lockstep.outcome import Failure, Signature, Stage, State

_serials = itertools.count()


def cpu() -> str:
    """This process's own CPU, whose name changes when it joins a cluster."""
    eager = context.context()
    eager.ensure_initialized()
    cluster = eager._collective_ops_server_def
    job, task = (cluster.job_name, cluster.task_index) if cluster else ("localhost", 0)
    return f"/job:{job}/replica:0/task:{task}/device:CPU:0"


def register_kernels() -> None:
    """Does the one-time work of a process's first op, without starting TensorFlow's runtime.

    TensorFlow 2.22 registers XLA's kernels and then copies its table of kernels, which takes 80 ms.
    A fork server does that once for all its children. Python has no function for the first step.
    """
    with contextlib.suppress(OSError, AttributeError):
        library = ctypes.CDLL("libtensorflow_cc.so.2", os.RTLD_NOLOAD)
        library._ZN10tensorflow13XlaOpRegistry26RegisterCompilationKernelsEv()
    kernels.get_registered_kernels_for_op("NoOp")


def has_started() -> bool:
    """Whether TensorFlow or JAX has made devices or threads, which would not survive a fork."""
    eager = context.context_safe()
    if getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None):
        return True
    if eager and (eager._initialized or eager._physical_devices is not None):
        return True
    try:  # A TF1 session starts threads without the eager context.
        return any(p.read_text().startswith("tf_") for p in Path("/proc/self/task").glob("*/comm"))
    except OSError:
        return True


@dataclass(frozen=True)
class Configuration:
    """What the user has set in TensorFlow that changes how a graph runs."""

    optimizer_options: Mapping[str, Any]
    deterministic: bool
    threads: tuple[int, int]

    @classmethod
    def current(cls) -> "Configuration":
        eager = context.context()
        threads = eager._intra_op_parallelism_threads, eager._inter_op_parallelism_threads
        options = dict(eager._optimizer_experimental_options)
        return cls(options, config.is_op_determinism_enabled(), threads)

    def apply(self) -> None:
        eager = context.context()
        if not eager._initialized:
            eager._intra_op_parallelism_threads, eager._inter_op_parallelism_threads = self.threads
        if self.optimizer_options != eager._optimizer_experimental_options:
            eager._optimizer_experimental_options.clear()
            eager.set_optimizer_experimental_options(self.optimizer_options)
        (config.enable_op_determinism if self.deterministic else config.disable_op_determinism)()


def last_seeding() -> object:
    """An object that `tf.random.set_seed` replaces each time that it is called."""
    return getattr(context.context(), "_rng", None)


def knows_ops(graph: Graph) -> bool:
    """False where a graph has a custom op whose library this process has not loaded."""
    return all(op_def_registry.get(op) is not None for op in graph.op_types)


def keep_off_gpus() -> None:
    """Leaves any GPU's memory to the backends. Too late is harmless: calls also name the CPU."""
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")


def to_tensor(array: Array) -> Any:
    """A tensor that may share the array's memory. `tf.constant` would copy it."""
    return ops.EagerTensor(
        array, cpu(), tf.string.as_datatype_enum if array.dtype == object else None
    )


def to_array(tensor: Any) -> Array:
    """A read-only view of the tensor's memory. `.numpy()` would copy it."""
    return frozen(np.asarray(tensor._numpy(), object if tensor.dtype == tf.string else None))


def new_variable(value: Any) -> Any:
    """The handle of a new variable that holds a tensor, and lives as long as the handle."""
    handle = tf.raw_ops.VarHandleOp(
        dtype=value.dtype, shape=None, shared_name=context.anonymous_name()
    )
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle


def error_text(error: BaseException) -> str:
    """The cause in a TensorFlow error, without the stack and the graph dump around it."""
    plain = re.sub(r"\x1b\[\d+m", "", str(getattr(error, "message", error)))
    lines = [line.strip() for line in plain.splitlines()]
    noise = ("File ", "Detected at node", "Graph execution error", "<stack traces", "[[", "in user")
    told = [line for line in lines if line and not line.startswith(noise)]
    for index, line in enumerate(told[:-1]):
        if "Exception encountered when calling" in line:  # Keras gives the cause on the next line.
            told[index] = f"{line} {told[index + 1]}"
    if str(error).startswith("in user code"):
        told = [line for line in told if "Error: " in line or "Exception: " in line] or told
    text = told[0] if told else type(error).__name__
    while text.startswith("{{") and "}}" in text:
        text = text.partition("}}")[2].strip()
    return text if len(text) <= 400 else text[:397] + "..."


def failing_op(error: BaseException | str) -> str | None:
    """The name of the node that a TensorFlow error blames."""
    found = re.search(r"\{\{node ([^}\s]+)\}\}|Detected at node '?([^\s']+)", str(error))
    return (found[1] or found[2]) if found else None


class ExportError(Exception):
    """TensorFlow cannot express the graph in the form that a backend needs."""

    def __init__(self, summary: str, log: str = "", kind: str = "", op: str | None = None) -> None:
        """`kind` is the error's signature, for a summary that opens with a name of the user's."""
        super().__init__(summary)
        signature = Signature.of_error(Stage.IMPORT, kind or summary)
        self.failure = Failure(
            Stage.IMPORT, summary, log, op or failing_op(log), signature=signature
        )


class Installed:
    """Functions that are registered with the runtime for as long as this object lives."""

    def __init__(self, functions: Mapping[str, FunctionDef]) -> None:
        self.prefix = f"lockstep{next(_serials)}_"
        context.ensure_initialized()
        added: list[str] = []
        weakref.finalize(self, _remove, added).atexit = False
        for original in reversed(list(functions.values())):
            function = copy_of(original)
            function.signature.name = self.prefix + function.signature.name
            for node in function.node_def:
                for reference in references(node):
                    reference.name = self.prefix + reference.name
            context.context().add_function_def(function)
            added.append(function.signature.name)

    @property
    def main(self) -> str:
        return self.prefix + MAIN


def _remove(names: Sequence[str]) -> None:
    for name in names:
        with contextlib.suppress(tf.errors.OpError):
            context.remove_function(name)


class Runner:
    """Runs a graph as a pure function of its arguments and state."""

    def __init__(self, graph: Graph) -> None:
        self._slots, self._written, self._resources = graph.slots, graph.written, graph.resources
        self._count = len(graph.outputs)
        self._installed = Installed(graph.functions)
        self._held: dict[str, tuple[Array, Any]] = {}

    def _hold(self, name: str, value: Array, as_variable: bool) -> Any:
        """Read-only state is converted once, not at every call."""
        if name not in self._held or self._held[name][0] is not value:
            tensor = to_tensor(value)
            self._held[name] = value, new_variable(tensor) if as_variable else tensor
        return self._held[name][1]

    def _inputs(self, args: Sequence[Array], state: State) -> tuple[list[Any], dict[str, Any]]:
        """A tensor for each slot, and the handles of the variables that may be written."""
        arguments = iter(args)
        inputs, written = [], {}
        for slot in self._slots:
            if slot.kind == "argument":
                inputs.append(to_tensor(next(arguments)))
            elif slot.kind == "resource":
                inputs.append(self._resources[slot.name].resource_handle)
            elif slot.name in self._written:
                written[slot.name] = new_variable(to_tensor(state[slot.name]))
                inputs.append(written[slot.name])
            else:
                inputs.append(self._hold(slot.name, state[slot.name], slot.kind == "variable"))
        return inputs, written

    def _call(self, inputs: Sequence[Any]) -> Any:
        return context.context().call_function(self._installed.main.encode(), inputs, self._count)

    def prepare(self, args: Sequence[Array], state: State) -> Callable[[], object]:
        """A function that runs it once on tensors that are ready, for timing."""
        with tf.device(cpu()):
            return functools.partial(self._call, self._inputs(args, state)[0])

    def run(self, args: Sequence[Array], state: State) -> tuple[tuple[Array, ...], State]:
        with tf.device(cpu()):
            inputs, written = self._inputs(args, state)
            outputs = self._call(inputs)
            updates = {
                name: to_array(tf.raw_ops.ReadVariableOp(resource=handle, dtype=state[name].dtype))
                for name, handle in written.items()
            }
        return tuple(to_array(output) for output in outputs or ()), updates
