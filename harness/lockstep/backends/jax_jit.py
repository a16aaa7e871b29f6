"""The user's own `jax.jit`: its StableHLO, compiled by jaxlib's XLA as JAX would, on the CPU."""

import importlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from lockstep.arrays import Array
from lockstep.backends.interface import Backend, Executable, Info, Program, StageError
from lockstep.errors import first_line
from lockstep.outcome import Stage


class JaxJit(Backend):
    defaults: ClassVar[Mapping[str, Any]] = {"xla_flags": "", "jax_config": {}}
    """`registry.spec_of` fills both in from the user's process, and a bundle keeps them."""

    def probe(self) -> Info:
        # XLA reads its flags once, so each set of flags has a worker of its own.
        os.environ.update(XLA_FLAGS=self.options["xla_flags"], JAX_PLATFORMS="cpu")
        try:
            self._jax = jax = importlib.import_module("jax")
        except ImportError as error:
            summary = f'JAX does not load ({error}). Run: pip install "jax>=0.10.2,<0.11"'
            raise StageError(Stage.UNAVAILABLE, summary) from None
        # The types were settled when the function was traced, so no input may be narrowed here.
        for name, value in {**self.options["jax_config"], "jax_enable_x64": True}.items():
            jax.config.update(name, value)
        self._device = jax.devices("cpu")[0]
        return Info(f"JAX {jax.__version__}", "CPU (XLA)")

    def compile(self, program: Program) -> Executable:
        from jax._src import compiler
        from jax._src.lax import linalg
        from jaxlib import xla_client

        linalg.initialize_lapack()
        device, text = self._device, program.stablehlo
        overrides = json.loads(program.compiler_options or "{}")
        options = compiler.get_compile_options(1, 1, np.array([[device.id]]), overrides)
        try:
            loaded = device.client.compile_and_load(text, xla_client.DeviceList((device,)), options)
        except RuntimeError as error:
            raise StageError(Stage.COMPILE, first_line(error), str(error)) from None
        donates = "tf.aliasing_output" in text or "jax.buffer_donor" in text
        return _Compiled(self._jax, device, loaded, donates)

    def describe(self, program: Program) -> Mapping[str, Any]:
        return {**self.options, "compiler_options": json.loads(program.compiler_options or "{}")}


class _Compiled(Executable):
    def __init__(self, jax: Any, device: Any, loaded: Any, donates: bool) -> None:
        self._jax, self._device, self._loaded, self._donates = jax, device, loaded, donates

    def _on_device(self, inputs: Sequence[Array]) -> list[Any]:
        """A program overwrites the arguments that are donated to it, so it gets copies."""
        copies = [np.array(value) for value in inputs] if self._donates else inputs
        return [self._jax.device_put(value, self._device) for value in copies]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return [np.asarray(result) for result in self._loaded.execute(self._on_device(inputs))]

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], object]:
        if self._donates:
            return super().prepare(inputs)
        given = self._on_device(inputs)
        return lambda: self._jax.block_until_ready(self._loaded.execute(given))
