"""Runs graphs on TensorFlow's eager runtime, on the CPU."""

import contextlib
import ctypes
import functools
import itertools
import os
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.framework import config, kernels, ops

from lockstep.arrays import Array, DType, dtype_named, frozen
from lockstep.ir.ops import HANDLE, NoKernel, ProgramError
from lockstep.ir.program import ExportError, Program
from lockstep.outcome import Outcome, State
from lockstep.sources.tensorflow.functions import MAIN, FunctionDef, copy_of, references

_serials = itertools.count()


def cpu() -> str:
    """This process's own CPU, whose name changes when it joins a cluster."""
    eager = context.context()
    eager.ensure_initialized()
    cluster = eager._collective_ops_server_def
    job, task = (cluster.job_name, cluster.task_index) if cluster else ("localhost", 0)
    return f"/job:{job}/replica:0/task:{task}/device:CPU:0"


def on_cpu() -> Any:
    return context.device(cpu())


def register_kernels() -> None:
    """Does the one-time work of a process's first op, without starting TensorFlow's runtime.

    TensorFlow 2.22 registers XLA's kernels and then copies its table of kernels, which takes 80 ms.
    A fork server does that once for all its children. Python has no function for the first step.
    """
    with contextlib.suppress(OSError, AttributeError):
        library = ctypes.CDLL("libtensorflow_cc.so.2", os.RTLD_NOLOAD)
        library._ZN10tensorflow13XlaOpRegistry26RegisterCompilationKernelsEv()
    kernels.get_registered_kernels_for_op("NoOp")


def _sample(x: Any) -> Any:
    return abs(x) + 1 if x else x


def warm_up_autograph() -> None:
    """Its first conversion in a process fills several caches. It starts no runtime either."""
    with contextlib.suppress(Exception):  # It cannot read the source in a zipped package.
        tf.autograph.to_code(_sample)


def has_started() -> bool:
    """Whether TensorFlow has made devices or threads, which would not survive a fork."""
    eager = context.context_safe()
    if eager and (eager._initialized or eager._physical_devices is not None):
        return True
    try:  # A TF1 session starts threads without the eager context.
        return any(p.read_text().startswith("tf_") for p in Path("/proc/self/task").glob("*/comm"))
    except OSError:
        return True


def configuration() -> dict[str, Any]:
    """What the user has set in TensorFlow that changes how a graph runs."""
    eager = context.context()
    return {
        "optimizer": dict(eager._optimizer_experimental_options),
        "deterministic": config.is_op_determinism_enabled(),
        "threads": [eager._intra_op_parallelism_threads, eager._inter_op_parallelism_threads],
    }


def configure(wanted: Mapping[str, Any]) -> None:
    eager = context.context()
    if not eager._initialized:
        eager._intra_op_parallelism_threads, eager._inter_op_parallelism_threads = wanted["threads"]
    if wanted["optimizer"] != eager._optimizer_experimental_options:
        eager._optimizer_experimental_options.clear()
        eager.set_optimizer_experimental_options(wanted["optimizer"])
    (config.enable_op_determinism if wanted["deterministic"] else config.disable_op_determinism)()


def last_seeding() -> object:
    """An object that `tf.random.set_seed` replaces each time that it is called."""
    return getattr(context.context(), "_rng", None)


def keep_off_gpus() -> None:
    """Leaves any GPU's memory to the backends. Too late is harmless: calls also name the CPU."""
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices([], "GPU")


@functools.cache
def numpy_type(dtype: Any) -> DType:
    """A quantised type is held as the integers that it stores."""
    if dtype in (tf.variant, tf.resource):
        return HANDLE
    return dtype_named(dtype.base_dtype.name.removeprefix("q"))


def to_tensor(array: Array, dtype: Any = None) -> Any:
    """A tensor that may share the array's memory. `tf.constant` would copy it."""
    dtype = tf.string if array.dtype == object else dtype if dtype and dtype.is_quantized else None
    return ops.EagerTensor(array, cpu(), dtype and dtype.as_datatype_enum)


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


def export_error(summary: str, log: str = "", op: str | None = None) -> ExportError:
    return ExportError(summary, log, op=op or failing_op(log))


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Keeps ops to the CPU, and turns their errors into `ProgramError`s."""
    try:
        with on_cpu():
            yield
    except tf.errors.OpError as error:
        kinds = (
            tf.errors.NotFoundError,
            tf.errors.InvalidArgumentError,
            tf.errors.UnimplementedError,
        )
        kind = NoKernel if isinstance(error, kinds) else ProgramError
        summary = f"{type(error).__name__}: {error_text(error)}"
        raise kind(summary, failing_op(error), error) from None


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

    def __init__(self, graph: Program, functions: Mapping[str, FunctionDef]) -> None:
        self._slots, self._written, self._resources = graph.slots, graph.written, graph.resources
        self._count = len(graph.outputs)
        self._installed = Installed(functions)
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
        with on_cpu():
            return functools.partial(self._call, self._inputs(args, state)[0])

    def run(self, args: Sequence[Array], state: State) -> Outcome:
        with running():
            inputs, written = self._inputs(args, state)
            outputs = self._call(inputs)
            updates = {
                name: to_array(tf.raw_ops.ReadVariableOp(resource=handle, dtype=state[name].dtype))
                for name, handle in written.items()
            }
        return Outcome(tuple(to_array(output) for output in outputs or ()), updates)
