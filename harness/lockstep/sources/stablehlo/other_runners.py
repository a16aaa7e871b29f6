"""Runs StableHLO on other people's code: its own reference interpreter, and JAX's XLA."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lockstep.arrays import Array, write_mlir_literal
from lockstep.errors import first_line
from lockstep.sources.stablehlo import Unreadable, modules
from lockstep.sources.stablehlo.values import evaluate


def on_reference_interpreter(text: str, inputs: Sequence[Array]) -> list[Array]:
    """It is written from the specification, shares no code with XLA or IREE, and is slow."""
    module = modules.read(text.encode())
    arguments, results = modules.signature(module)
    modules.run_passes(module, "func.func(chlo-legalize-to-stablehlo)")
    with modules.editing(module):
        modules.rename(module, modules.functions_of(module)["main"], "lockstep_program")
        functions = [modules.text_of(f, False) for f in modules.functions_of(module).values()]
    lines = []
    for index, (spec, value) in enumerate(zip(arguments, inputs, strict=True)):
        write_mlir_literal(literal := io.StringIO(), value)
        constant = f"dense<{literal.getvalue()}> : {modules.type_text(spec)}"
        lines.append(f"%in{index} = stablehlo.constant {constant}")
    given = ", ".join(f"%in{index}" for index in range(len(inputs)))
    names = [f"%out{index}" for index in range(len(results))]
    types = (f"({', '.join(map(modules.type_text, side))})" for side in (arguments, results))
    lines.append(f"{', '.join(names)} = call @lockstep_program({given}) : {' -> '.join(types)}")
    return evaluate(lines, names, results, "\n".join(functions))


def compile_for_xla(text: str) -> Any:
    import jax
    from jax._src.lax import linalg
    from jaxlib import xla_client

    device = jax.devices("cpu")[0]
    linalg.initialize_lapack()
    options = xla_client.CompileOptions()
    # By default XLA's min and max may drop a NaN, and the user's XLA_FLAGS may allow more.
    options.env_option_overrides = [
        ("xla_cpu_enable_fast_min_max", False),
        ("xla_cpu_enable_fast_math", False),
    ]
    try:
        return device.client.compile_and_load(text, xla_client.DeviceList((device,)), options)
    except RuntimeError as error:
        raise Unreadable(first_line(error)[:200]) from None


class OnXla:
    """A module that XLA compiles when it first runs."""

    def __init__(self, text: Callable[[], str]) -> None:
        self._text = text

    @functools.cached_property
    def _executable(self) -> Any:
        return compile_for_xla(self._text())

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], Any]:
        import jax

        with jax.enable_x64():
            given = [jax.device_put(value, jax.devices("cpu")[0]) for value in inputs]
        executable = self._executable
        return lambda: jax.block_until_ready(executable.execute(given))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            return [np.asarray(result) for result in self.prepare(inputs)()]
        except RuntimeError as error:
            raise Unreadable(first_line(error)[:200]) from None
