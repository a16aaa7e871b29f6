"""Writes the script that shows a fault of the `jax` backend with JAX alone."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep.arrays import Array, dtype_name, to_bytes
from lockstep.diagnose.probes import Probe
from lockstep.engine.plans import ProgramPlan

_SCRIPT = '''"""Fails for as long as the fault is there. It needs only JAX.

It compiles reduced.mlir as jax.jit would. The expected outputs are the reference's.
"""

import os
import sys
from pathlib import Path

os.environ.update(XLA_FLAGS={xla_flags!r}, JAX_PLATFORMS="cpu")

import jax
import numpy as np
from jax._src import compiler
from jax._src.lax import linalg
from jaxlib import xla_client

HERE = Path(__file__).parent
CONFIG = {jax_config!r}
COMPILER_OPTIONS = {compiler_options!r}


def read(name, dtype, shape):
    return np.fromfile(HERE / name, jax.numpy.dtype(dtype)).reshape(shape)


inputs = [{inputs}]
expected = [{expected}]

for name, value in {{**CONFIG, "jax_enable_x64": True}}.items():
    jax.config.update(name, value)
linalg.initialize_lapack()
device, text = jax.devices()[0], (HERE / "reduced.mlir").read_text("utf-8")
options = compiler.get_compile_options(1, 1, np.array([[device.id]]), COMPILER_OPTIONS)
program = device.client.compile_and_load(text, xla_client.DeviceList((device,)), options)
actual = [np.asarray(y) for y in program.execute([jax.device_put(x) for x in inputs])]
for number, (want, got) in enumerate(zip(expected, actual)):
    if want.dtype.kind in "iub":
        same = np.array_equal(want, got)
    else:
        wide = want.astype(np.complex128), got.astype(np.complex128)
        same = np.allclose(*wide, {tolerance}, equal_nan=True)
    if not same:
        sys.exit(f"[FAILED] result {{number}}\\nexpected: {{want!r}}\\njax: {{got!r}}")
'''


def write(
    script: Path, probe: Probe, plan: ProgramPlan, facts: Mapping[str, Any], threshold: float
) -> None:
    """`facts` are those of `JaxJit.describe`. With no `threshold`, a NaN is what is wrong."""

    def stored(prefix: str, values: Sequence[Array]) -> str:
        calls = []
        for index, value in enumerate(values):
            script.with_name(name := f"{prefix}_{index}.bin").write_bytes(to_bytes(value).tobytes())
            calls.append(f'read("{name}", "{dtype_name(value.dtype)}", {value.shape})')
        return ", ".join(calls)

    comparison = probe.comparison
    reference = comparison.outcomes[comparison.reference]
    expected = [*reference.outputs, *(reference.updates[name] for name in plan.updates or ())]
    script.with_name("reduced.mlir").write_text(plan.program.stablehlo, "utf-8")
    text = _SCRIPT.format(
        **facts,
        inputs=stored("input", plan.inputs(comparison.call.values(probe.signature.backend))),
        expected=stored("expected", expected),
        tolerance=f"rtol=0, atol={threshold:.3g}" if threshold else "rtol=0.05, atol=0.05",
    )
    script.write_text(text, "utf-8")
