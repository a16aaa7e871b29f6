"""Writes `reduced/`: a report, a Lockstep test, and a script for the backend's own tools."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.arrays import Array, to_bytes
from lockstep.backends import litert_torch, registry
from lockstep.backends.executorch_cpu import ExecuTorch
from lockstep.backends.iree import parameters, runtime
from lockstep.backends.onnx_runtime import OnnxRuntime
from lockstep.backends.openvino_cpu import OpenVino
from lockstep.backends.registry import BackendSpec
from lockstep.backends.tflite import TfLite
from lockstep.diagnose import explanation, jax_script, saving
from lockstep.diagnose.explanation import Owner
from lockstep.diagnose.locate import Location
from lockstep.diagnose.probes import Probe
from lockstep.engine.plans import ProgramPlan
from lockstep.errors import UsageError, first_line
from lockstep.ir.program import SAVED_MODEL, ExportError, Reproducer
from lockstep.outcome import Failure, Stage
from lockstep.record import folders, manifest
from lockstep.record.folders import versions
from lockstep.sources import opening
from lockstep.textfile import read_text

FOLDER = "reduced"
_PROGRAM, _PYTHON_SCRIPT = "reduced.mlir", "reproduce.py"

_TEST = '''"""A reduced failure. Run it with: python reduced_test.py"""

import sys
from pathlib import Path

from lockstep.cli.main import main


def replay():
    return main(["replay", str(Path(__file__).with_name("bundle"))])


def test_reduced():
    assert replay() == 0


if __name__ == "__main__":
    sys.exit(replay())
'''


def write(folder: Path, location: Location, prove: bool) -> str:
    """The script for the backend's own tools is kept only with `prove`, which runs it to see that
    it shows the fault. Returns a line on how that went, or nothing."""
    probe, name = location.probe, location.backend
    assert probe
    runners, proof = probe.comparison.runners, ""
    spec = runners.backends[name]
    ready = runners[name].ready
    known, summary = {**versions(), **runners.versions}, explanation.summarise(location)
    with folders.writing(folder) as partial:
        call, embeds = probe.comparison.call, bool(ready and ready.info.embeds_weights)
        code, named = (
            call.program.reproducer(partial, call.values(name), embeds),
            _write_config(partial, spec),
        )
        if not (code and code.write_test(named)):
            saving.save(probe.comparison, partial / "bundle")
            (partial / "reduced_test.py").write_text(_TEST, "utf-8")
        title = opening.formats()[call.program.format].title
        commands = [f"python reduced_test.py    # needs {title} and Lockstep"]
        if script := _write_own_script(partial, probe, code, Owner(summary["owner"])):
            runs = prove and script.runs_here
            problem = _run_script(partial, probe, script) if runs else ""
            if problem := problem if prove else "`lockstep reduce` adds it when it finishes.":
                (partial / script.name).unlink()
                proof = f"There is no {script.name}: {problem}"
            else:
                typed = f"{'sh' if script.name == _SCRIPT_NAME else 'python'} {script.name}"
                commands.insert(0, f"{typed:26}# needs only {script.tools}")
                proof = f"{script.name} was run, and shows the fault." * runs
                if ready and not script.runs_here:
                    proof = f"{script.name} was not run. It is for {ready.info.device}."
        if probe.piece.program.holds_stablehlo and not (partial / _PROGRAM).exists():
            if not isinstance(lowered := explanation.as_stablehlo(probe), Failure):
                (partial / _PROGRAM).write_text(lowered.text, "utf-8")
        ops = ", ".join(op["type"] for op in summary["ops"])
        options = (partial / "lockstep.toml").read_text("utf-8").strip()
        report = [
            f"# {name}: {summary['stage']} in {ops}",
            _block("\n".join(explanation.lines(summary))),
            "## To reproduce",
            _block("\n".join(commands)),
            proof,
            "## The backend's options" * bool(options),
            options and _block(options),
            "## Versions",
            _block("\n".join(f"{key}: {value}" for key, value in known.items())),
            _bisections(folder.parent, name),
        ]
        (partial / "report.md").write_text("\n\n".join(filter(None, report)) + "\n", "utf-8")
    return proof


def add_bisection(bundle: Path, mode: str, facts: dict[str, Any]) -> str:
    """Puts an answer of `bisect` into the bundle and its report. Returns the report's path, or
    nothing if the bundle cannot be written to. A later `reduce` keeps the answer."""
    report, backend = bundle / FOLDER / "report.md", facts["backend"]
    with contextlib.suppress(UsageError):
        manifest.write_bisection(bundle, mode, facts)
        if report.exists():
            text = read_text(report).partition(_bisection_heading(backend))[0].rstrip()
        else:
            message = bundle / "message.txt"
            told = _block(read_text(message).strip()) if message.exists() else ""
            text = (
                f"# {backend}\n\n{told}\n\n`lockstep reduce` adds the smallest program that fails."
            )
        folders.replace_text(report, f"{text}\n\n{_bisections(bundle, backend)}\n")
        return str(report)
    return ""


def _bisection_heading(backend: str) -> str:
    return f"## Bisection on {backend}\n"


def _bisections(bundle: Path, backend: str) -> str:
    answers = manifest.read_bisections(bundle, backend).items()
    parts = [
        f"`lockstep bisect --{mode}`\n\n" + _block("\n".join(a["text"])) for mode, a in answers
    ]
    return f"{_bisection_heading(backend)}\n" + "\n\n".join(parts) if parts else ""


def _block(text: str) -> str:
    """A fence that nothing in the user's code can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def _write_config(folder: Path, spec: BackendSpec) -> str:
    """The backend's settings, so that the test runs as the failure did. Returns its name there."""
    tables = {"": {key: value for key, value in spec.shared.items() if value}}
    name = f"{spec.name}_variant" if spec.name in registry.BUILT_IN and spec.options else spec.name
    if not spec.is_source and name not in registry.BUILT_IN:
        own = {"class": spec.factory, "python": spec.python, **spec.options}
        tables[f"[backends.{name}]\n"] = {k: v for k, v in own.items() if v is not None}
    text = "\n".join(
        header + "".join(f"{key} = {_toml(value)}\n" for key, value in table.items())
        for header, table in tables.items()
    )
    (folder / "lockstep.toml").write_text(text, "utf-8")
    return name


def _toml(value: Any) -> str:
    if not isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    return f"{{{', '.join(f'{_toml(key)} = {_toml(own)}' for key, own in value.items())}}}"


_THRESHOLDS = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "float64": "f64"}

_DEFAULTS = {
    "tflite": TfLite.defaults,
    "onnxruntime": OnnxRuntime.defaults,
    "openvino": OpenVino.defaults,
    "executorch": ExecuTorch.defaults,
}

_START_SECONDS = 60
"""A script has this long on top of the backend's timeout, as it may import TensorFlow."""

_SCRIPT_NAME = "reproduce.sh"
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


@dataclass(frozen=True)
class _Script:
    name: str
    tools: str
    interpreter: str
    environment: Mapping[str, str] = field(default_factory=dict)
    runs_here: bool = True


def _write_own_script(
    folder: Path, probe: Probe, code: Reproducer | None, owner: Owner
) -> _Script | None:
    """Writes the script that shows the fault without Lockstep, if the backend can have one."""
    runners, name = probe.comparison.runners, probe.signature.backend
    spec, plan = runners.backends[name], explanation.mlir_plan(probe)
    is_sources = owner is Owner.REFERENCE and runners.backends[runners.reference].is_source
    if plan and not is_sources and "iree_flags" in (facts := runners.backend(name).describe(plan)):
        _write_script(folder, probe, plan, facts)
        paths = {
            "IREE_COMPILE": facts["iree_compiler"],
            "IREE_RUN_MODULE": facts["iree_run_module"],
        }
        return _Script(_SCRIPT_NAME, "IREE", "sh", paths, bool(facts["iree_run_module"]))
    if plan and not is_sources and spec.family == registry.JAX:
        script = folder / _PYTHON_SCRIPT
        jax_script.write(
            script, probe, plan, runners.backend(name).describe(plan), _threshold(probe)
        )
        return _Script(script.name, "JAX", spec.python or sys.executable)
    built_in, ready = ("tf", None) if is_sources else (spec.family, runners[name].ready)
    if spec.options.get("delegate") and not is_sources:
        return None  # Lockstep's test in the same folder loads it.
    call = probe.comparison.call
    if not code and ready and SAVED_MODEL in ready.forms:
        if adopter := opening.adopter_of(call.program, SAVED_MODEL):
            with contextlib.suppress(ExportError):
                adopted = adopter.adopt(call.program, values := call.values(name))
                code = adopted.reproducer(folder, values, ready.info.embeds_weights)
    options, script = {**_DEFAULTS.get(built_in, {}), **spec.options}, folder / _PYTHON_SCRIPT
    if not (tools := code and code.write_script(script, built_in, options, _threshold(probe))):
        return None
    if "litert-torch" in tools:
        return _Script(script.name, tools, str(litert_torch.python_in(runners.settings.cache_dir)))
    runs_here = not (ready and ready.info.is_remote)
    return _Script(script.name, tools, spec.python or sys.executable, {}, runs_here)


def _threshold(probe: Probe) -> float:
    """Half of the error separates it from rounding at any scale. It is 0 if no number differs."""
    verdict = probe.comparison.verdicts.get(probe.signature.backend)
    return max(f.max_abs for f in verdict.findings if f.fails) / 2 if verdict else 0.0


def _buffer(folder: Path, name: str, value: Array) -> str:
    """A value as iree-run-module takes it. Raw files work for every type, unlike `.npy`."""
    (folder / name).write_bytes(to_bytes(value).tobytes())
    return f"{runtime.buffer_type(value)}=@{name}"


def _write_script(folder: Path, probe: Probe, plan: ProgramPlan, facts: Mapping[str, Any]) -> None:
    program, weights = parameters.split(plan.program)
    with (folder / _PROGRAM).open("w") as file:
        program.write_stablehlo(file)
    comparison, backend = probe.comparison, probe.signature.backend
    inputs, reference = (
        plan.inputs(comparison.call.values(backend)),
        comparison.outcomes[comparison.reference],
    )
    expected = [*reference.outputs, *(reference.updates[name] for name in plan.updates or ())]
    # A Vulkan device's address is this machine's own.
    arguments = [f"--device={facts['iree_device'].partition('://')[0]}"]
    if weights:
        parameters.write_archive(runtime.api(), weights, folder / "weights.irpa")
        arguments.append(f"--parameters={parameters.SCOPE}=weights.irpa")
    arguments += [f"--input={_buffer(folder, f'input_{i}.bin', v)}" for i, v in enumerate(inputs)]
    if backend in comparison.verdicts:
        for index, value in enumerate(expected):
            arguments.append(f"--expected_output={_buffer(folder, f'expected_{index}.bin', value)}")
        kinds = sorted({_THRESHOLDS[v.dtype.name] for v in expected if v.dtype.name in _THRESHOLDS})
        if threshold := _threshold(probe):
            arguments += [f"--expected_{kind}_threshold={threshold:.3g}" for kind in kinds]
            arguments += ["--expected_rtol=0"] * bool(kinds)
    script = folder / _SCRIPT_NAME
    script.write_text(
        _SCRIPT.format(flags=_listed(facts["iree_flags"]), arguments=_listed(arguments))
    )
    script.chmod(0o755)


def _run_script(folder: Path, probe: Probe, script: _Script) -> str:
    """Why the script does not show the fault, or nothing if it does."""
    stage, timeout = probe.signature.stage, probe.comparison.runners.settings.backend_timeout
    is_python, tools = script.name != _SCRIPT_NAME, f"{script.tools} alone"
    with subprocess.Popen(
        [script.interpreter, folder / script.name],
        env={**os.environ, **script.environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        try:
            printed = process.communicate(timeout=timeout + _START_SECONDS * is_python)[0]
        except subprocess.TimeoutExpired:
            return "" if stage is Stage.TIMEOUT else f"with {tools}, it hangs instead."
        finally:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            (folder / "reduced.vmfb").unlink(missing_ok=True)
    if not (code := process.returncode):
        return f"the fault does not show with {tools}."
    output = printed.decode(errors="replace")
    is_same = code != 127 and (stage is Stage.MISMATCH) == ("[FAILED]" in output)
    if is_same and not (is_python and (stage is Stage.CRASH) != (code < 0)):
        return ""
    last_words = output.strip().rpartition("\n")[2] if is_python else output
    return f"with {tools}, it fails in another way: {first_line(last_words)}"


def _listed(words: Sequence[str]) -> str:
    return " \\\n  ".join(map(shlex.quote, words))
