"""Writes a script that shows a fault with `iree-compile` and `iree-run-module` alone."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lockstep.arrays import Array, dtype_name, to_bytes
from lockstep.diagnose.probes import Probe
from lockstep.execution.plans import Plan

_THRESHOLDS = {"float16": "f16", "float32": "f32", "float64": "f64"}

_SCRIPT = """#!/bin/sh
# Fails for as long as the fault is there. It needs only IREE: iree-compile and iree-run-module on
# PATH, or named by IREE_COMPILE and IREE_RUN_MODULE. The expected outputs are the reference's.
set -e
cd "$(dirname "$0")"
"${{IREE_COMPILE:-iree-compile}}" reduced.mlir -o reduced.vmfb \\
  {flags}
"${{IREE_RUN_MODULE:-iree-run-module}}" --module=reduced.vmfb --function=main \\
  {arguments}
"""


def _buffer(folder: Path, name: str, value: Array) -> str:
    """A value as iree-run-module takes it. Raw files work for every type, unlike `.npy`."""
    dtype = dtype_name(value.dtype)
    letter = "bf" if dtype == "bfloat16" else {"f": "f", "c": "c"}.get(dtype[0], "i")
    element = "i1" if dtype == "bool" else f"{letter}{8 * value.itemsize}"
    (folder / name).write_bytes(to_bytes(value).tobytes())
    return f"{'x'.join([*map(str, value.shape), element])}=@{name}"


def write_script(
    folder: Path, probe: Probe, plan: Plan, backend: str, facts: Mapping[str, Any]
) -> None:
    with (folder / "reduced.mlir").open("w") as file:
        plan.program.write_stablehlo(file)
    values, reference = probe.call.values(backend), probe.call.outcomes[probe.call.reference]
    inputs = [value for slot in plan.inputs if (value := values[slot]) is not None]
    expected = [*reference.outputs, *(reference.updates[name] for name in plan.updates or ())]
    # A Vulkan device's address is this machine's own.
    arguments = [f"--device={facts['iree_device'].partition('://')[0]}"]
    arguments += [f"--input={_buffer(folder, f'input_{i}.bin', v)}" for i, v in enumerate(inputs)]
    if probe.verdict:
        for index, value in enumerate(expected):
            arguments.append(f"--expected_output={_buffer(folder, f'expected_{index}.bin', value)}")
        # Half of the error separates it from rounding at any scale, unlike the tool's default.
        if error := max(
            finding.max_abs for finding in probe.verdict.findings if not finding.agrees
        ):
            kinds = sorted(
                {_THRESHOLDS[v.dtype.name] for v in expected if v.dtype.name in _THRESHOLDS}
            )
            arguments += [f"--expected_{kind}_threshold={error / 2:.3g}" for kind in kinds]
    script = folder / "reproduce.sh"
    script.write_text(
        _SCRIPT.format(flags=_listed(facts["iree_flags"]), arguments=_listed(arguments))
    )
    script.chmod(0o755)


def _listed(words: Sequence[str]) -> str:
    return " \\\n  ".join(map(shlex.quote, words))
