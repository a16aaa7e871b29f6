"""Writes `reduced/`: a report, a Lockstep test and an IREE script that each show one fault."""

import contextlib
import inspect
import json
import os
import re
import shlex
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lockstep.arrays import Array, dtype_name, to_bytes
from lockstep.backends import registry
from lockstep.backends.iree import parameters, runtime
from lockstep.backends.registry import BackendSpec
from lockstep.diagnose import explanation
from lockstep.diagnose.locate import Location
from lockstep.diagnose.probes import Probe
from lockstep.engine.plans import ProgramPlan
from lockstep.errors import UsageError, first_line
from lockstep.model import saving
from lockstep.model.graph import MAIN
from lockstep.model.interpreter import Op
from lockstep.outcome import Stage
from lockstep.record import folders, manifest
from lockstep.record.folders import versions
from lockstep.textfile import read_text

FOLDER = "reduced"


def write(folder: Path, location: Location, prove: bool) -> str:
    """With `prove`, the IREE script is run, and kept only if it shows the fault.

    Returns a line on how that went, or nothing.
    """
    probe, name = location.probe, location.backend
    assert probe
    session, proof = probe.comparison.session, ""
    spec = session.backends[name]
    ready = None if spec.is_tf else session.client(name).ready
    known = {**versions(), **session.versions}
    with folders.writing(folder) as partial:
        embeds_weights = bool(ready and ready.info.embeds_weights)
        write_test(partial, probe, _write_config(partial, spec), embeds_weights)
        commands = ["python reduced_test.py    # needs TensorFlow and Lockstep"]
        plan = explanation.stablehlo_plan(probe)
        facts = session.describe(name, plan) if plan else {}
        if plan and "iree_flags" in facts:
            _write_script(partial, probe, plan, facts)
            problem = _run_script(partial, probe, facts) if prove else ""
            if problem:
                (partial / _SCRIPT_NAME).unlink()
                proof = f"There is no {_SCRIPT_NAME}: {problem}"
            else:
                commands.insert(0, f"sh {_SCRIPT_NAME}           # needs only IREE")
                proof = f"{_SCRIPT_NAME} was run, and shows the fault." * prove
        summary = explanation.summarise(location)
        ops = ", ".join(op["type"] for op in summary["ops"])
        report = [
            f"# {name}: {summary['stage']} in {ops}",
            _block("\n".join(explanation.lines(summary))),
            "## To reproduce",
            _block("\n".join(commands)),
            proof,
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
    if not spec.is_tf and name not in registry.BUILT_IN:
        own = {"class": spec.factory, "python": spec.python, **spec.options}
        tables[f"[backends.{name}]\n"] = {k: v for k, v in own.items() if v is not None}
    text = "\n".join(
        header
        + "".join(
            f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in table.items()
        )
        for header, table in tables.items()
    )
    (folder / "lockstep.toml").write_text(text, "utf-8")
    return name


_THRESHOLDS = {"bfloat16": "bf16", "float16": "f16", "float32": "f32", "float64": "f64"}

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


def _buffer(folder: Path, name: str, value: Array) -> str:
    """A value as iree-run-module takes it. Raw files work for every type, unlike `.npy`."""
    dtype = dtype_name(value.dtype)
    letter = "bf" if dtype == "bfloat16" else {"f": "f", "c": "c"}.get(dtype[0], "i")
    element = "i1" if dtype == "bool" else f"{letter}{8 * value.itemsize}"
    (folder / name).write_bytes(to_bytes(value).tobytes())
    return f"{'x'.join([*map(str, value.shape), element])}=@{name}"


def _write_script(folder: Path, probe: Probe, plan: ProgramPlan, facts: Mapping[str, Any]) -> None:
    program, weights = parameters.split(plan.program)
    with (folder / "reduced.mlir").open("w") as file:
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
    if verdict := comparison.verdicts.get(backend):
        for index, value in enumerate(expected):
            arguments.append(f"--expected_output={_buffer(folder, f'expected_{index}.bin', value)}")
        # Half of the error separates it from rounding at any scale, unlike the tool's defaults.
        kinds = sorted({_THRESHOLDS[v.dtype.name] for v in expected if v.dtype.name in _THRESHOLDS})
        if error := max(f.max_abs for f in verdict.findings if not f.agrees):
            arguments += [f"--expected_{kind}_threshold={error / 2:.3g}" for kind in kinds]
            arguments += ["--expected_rtol=0"] * bool(kinds)
    script = folder / _SCRIPT_NAME
    script.write_text(
        _SCRIPT.format(flags=_listed(facts["iree_flags"]), arguments=_listed(arguments))
    )
    script.chmod(0o755)


def _run_script(folder: Path, probe: Probe, facts: Mapping[str, Any]) -> str:
    """Why the script does not show the fault, or nothing if it does."""
    stage, timeout = probe.signature.stage, probe.comparison.session.settings.backend_timeout
    tools = {"IREE_COMPILE": facts["iree_compiler"], "IREE_RUN_MODULE": facts["iree_run_module"]}
    with subprocess.Popen(
        ["sh", folder / _SCRIPT_NAME],
        env={**os.environ, **tools},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as script:
        try:
            output = script.communicate(timeout=timeout)[0].decode(errors="replace")
        except subprocess.TimeoutExpired:
            return "" if stage is Stage.TIMEOUT else "IREE's own tools hang on it instead."
        finally:
            with contextlib.suppress(OSError):
                os.killpg(script.pid, signal.SIGKILL)
            (folder / "reduced.vmfb").unlink(missing_ok=True)
    if not script.returncode:
        return "the fault does not show with IREE's own tools alone."
    if script.returncode == 127 or (stage is Stage.MISMATCH) != ("[FAILED]" in output):
        return f"IREE's own tools fail in another way: {first_line(output)}"
    return ""


def _listed(words: Sequence[str]) -> str:
    return " \\\n  ".join(map(shlex.quote, words))


MAX_INLINE_VALUES = 64

_TEMPLATE = '''"""A reduced failure. Run it with: python reduced_test.py"""

from pathlib import Path

import numpy as np
import tensorflow as tf
from numpy import inf, nan

from lockstep import tf_test_utils

HERE = Path(__file__).parent


{module}


@tf_test_utils.compile_modules(backends={backends!r}, reduced=Reduced)
class ReducedTest(tf_test_utils.SavedModelTestCase):
    def test_reduced(self):
{inputs}        self.modules.reduced.all.f({names}).assert_all_close()


if __name__ == "__main__":
    tf.test.main()
'''

_LOADED = """class Reduced(tf.Module):
    def __init__(self):
        self.saved = tf.saved_model.load(str(HERE / "saved_model"))

    @tf.function
    def f(self, *inputs):
        return self.saved.call(*inputs)"""


def write_test(folder: Path, probe: Probe, backend: str, embeds_weights: bool) -> None:
    """Plain ops are written as code. Loops, branches and variables go in a SavedModel."""
    graph = probe.piece.graph
    values = probe.comparison.call.values(backend)
    kinds = ("argument",) if embeds_weights else ("argument", "constant")
    fed = [index for index, slot in enumerate(graph.slots) if slot.kind in kinds]
    writer = _Writer(folder)
    sources = {i: writer.array(v) for i, v in enumerate(values) if v is not None and i in fed}
    if len(graph.functions) > 1 or graph.written or len(fed) < len(values):
        saving.save(graph, values, fed, graph.written, folder / "saved_model")
        module = _LOADED
    else:
        module = writer.module(graph.main)
    text = _TEMPLATE.format(
        module=module,
        backends=[backend],
        inputs="".join(f"        x{index} = {source}\n" for index, source in sources.items()),
        names=", ".join(f"x{index}" for index in sources),
    )
    (folder / "reduced_test.py").write_text(text, "utf-8")


class _Writer:
    def __init__(self, folder: Path) -> None:
        self._folder, self._files = folder, 0

    def array(self, value: Array) -> str:
        dtype = f"tf.{dtype_name(value.dtype)}.as_numpy_dtype"
        if value.dtype.kind in "fiub":
            dtype = f"np.{value.dtype.name}"
        if value.dtype.kind == "O" or (
            value.size <= MAX_INLINE_VALUES and value.dtype.kind in "fiub"
        ):
            shape = "" if value.size else f".reshape({value.shape})"
            return f"np.array({value.tolist()!r}, {dtype}){shape}"
        self._files += 1
        name = f"values_{self._files}.npy"
        np.save(self._folder / name, to_bytes(value))
        return f'np.load(HERE / "{name}").view({dtype}).reshape({value.shape})'

    def module(self, function: Any) -> str:
        names = {arg.name: f"x{index}" for index, arg in enumerate(function.signature.input_arg)}
        header = f"    def f({', '.join(['self', *names.values()])}):"
        body: list[str] = []
        for node in function.node_def:
            op, inputs = Op.of(MAIN, node), [names[name] for name in node.input]
            if node.op == "Identity":
                names[f"{node.name}:output:0"] = inputs[0]
                continue
            result = f"t{len(body)}"
            if node.op == "Const":
                call = f"tf.constant({self.array(tf.make_ndarray(op.attrs['value']))})"
            else:
                call = raw_op_call(op, inputs)
            single = len(op.output_types) == 1 and not op.returns_list
            body.append(f"        {result} = {call if single else f'tf.nest.flatten({call})'}")
            for output, start in op.output_starts.items():
                for index in range(start, len(op.output_types)):
                    names[f"{node.name}:{output}:{index - start}"] = (
                        result if single else f"{result}[{index}]"
                    )
        results = ", ".join(names[function.ret[arg.name]] for arg in function.signature.output_arg)
        lines = ["class Reduced(tf.Module):", "    @tf.function", header, *body]
        return "\n".join([*lines, f"        return {results}"])


def raw_op_call(op: Op, inputs: Sequence[str], named: bool = True) -> str:
    """`tf.raw_ops` takes an op's inputs in order, then the attributes that they do not imply."""
    parameters = list(inspect.signature(getattr(tf.raw_ops, op.type)).parameters)
    remaining, given = iter(inputs), {}
    for parameter, count in zip(parameters, op.input_groups, strict=False):
        group = [next(remaining) for _ in range(1 if count is None else count)]
        given[parameter] = group[0] if count is None else f"[{', '.join(group)}]"
    for parameter in parameters[len(given) :]:
        if parameter in op.attrs:
            given[parameter] = repr(op.attrs[parameter])
    if named:
        given["name"] = repr(op.node.name)
    return f"tf.raw_ops.{op.type}({', '.join(f'{key}={text}' for key, text in given.items())})"
