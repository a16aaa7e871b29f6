"""TensorFlow with `jit_compile=True`, on the CPU."""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array
from lockstep.backends.interface import Backend, Executable, Info, Program, StageError
from lockstep.outcome import Stage


def import_tensorflow() -> Any:
    """TensorFlow for a worker, which must leave any GPU to the other backends."""
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    try:
        return importlib.import_module("tensorflow")
    except ImportError as error:
        summary = f"TensorFlow does not load ({error}). Run: pip install tensorflow"
        raise StageError(Stage.UNAVAILABLE, summary) from None


class Xla(Backend):
    form = "saved_model"

    def probe(self) -> Info:
        self._tf = import_tensorflow()
        return Info(
            f"TensorFlow {self._tf.__version__}", "CPU (XLA)", weight_copies={"saved_model": 3}
        )

    def compile(self, program: Program) -> Executable:
        return _XlaExecutable(self._tf, program)


class _XlaExecutable(Executable):
    def __init__(self, tf: Any, program: Program) -> None:
        self._tf, self._count = tf, len(program.outputs)
        self._loaded = tf.saved_model.load(str(program.saved_model))
        self._function = tf.function(self._loaded.call, jit_compile=True, autograph=False)

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        tf = self._tf
        tensors = [tf.constant(value) for value in inputs]
        try:
            results = self._function(*tensors)
        except tf.errors.OpError as error:
            # XLA compiles at the first run, and again for new values of a compile-time constant.
            lines = [line.strip() for line in error.message.splitlines()]
            told = [
                line for line in lines if line and not line.startswith(("File ", "Detected at"))
            ]
            stage = Stage.RUN if self._compiles(tensors) else Stage.COMPILE
            raise StageError(stage, "".join(told[:1])[:400], error.message) from None
        return [np.asarray(results[f"output_{index}"].numpy()) for index in range(self._count)]

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], object]:
        tensors = [self._tf.constant(value) for value in inputs]
        return functools.partial(self._function.get_concrete_function(*tensors), *tensors)

    def _compiles(self, tensors: Sequence[Any]) -> bool:
        try:
            self._function.experimental_get_compiler_ir(*tensors)(stage="optimized_hlo")
        except (ValueError, self._tf.errors.OpError):
            return False
        return True
