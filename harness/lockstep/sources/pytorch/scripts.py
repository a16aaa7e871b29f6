"""Writes the script that shows a reduced failure with only PyTorch and the backend."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lockstep.arrays import Array
from lockstep.sources.pytorch import tensors

MOST_WRITTEN = 64
"""A tensor with more values goes into a file beside the script."""

_SCRIPT = """
weights, inputs = [{weights}], ({inputs})
model = Model(weights).eval()
with torch.no_grad():
    expected = model(*inputs)
{route}

for number, (own, right) in enumerate(zip(actual, expected)):
    own = torch.as_tensor(own)
    is_alike = own.shape == right.shape and own.dtype == right.dtype
    if not (is_alike and torch.allclose(own, right, 0, {threshold:.3g}, equal_nan=True)):
        sys.exit(f"[FAILED] Output {{number}} is\\n{{own}}\\nand should be\\n{{right}}")
"""

_STORED = """

stored = torch.load(os.path.join(os.path.dirname(__file__), "tensors.pt"), weights_only=True)"""

_INDUCTOR = """
actual = torch.compile(model, {compile_arguments})(*inputs)"""

_ONNX_RUNTIME = """
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

file = torch.onnx.export(model, inputs, dynamo=True, optimize={optimize_export}, verbose=False)
options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.{level}
session = onnxruntime.InferenceSession(
    file.model_proto.SerializeToString(), options, disabled_optimizers={disabled_optimizers}
)
given = {{own.name: x.numpy() for own, x in zip(session.get_inputs(), inputs)}}
actual = session.run(None, given)"""

_OPENVINO = """
sys.modules["openvino_telemetry"] = None
import openvino

converted = openvino.convert_model(torch.export.export(model, inputs))
config = {{"INFERENCE_PRECISION_HINT": {precision!r}}}
compiled = openvino.Core().compile_model(converted, "CPU", config)
actual = compiled([x.numpy() for x in inputs]).to_tuple()"""

_EXECUTORCH = """
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime

partitioner = [{partitioner}]
edge = to_edge_transform_and_lower(torch.export.export(model, inputs), partitioner=partitioner)
program = Runtime.get().load_program(edge.to_executorch().buffer)
actual = program.load_method("forward").execute(inputs)"""

_LITERT = """
import litert_torch

narrowed = [x.int() if x.dtype == torch.int64 else x for x in inputs]
actual = litert_torch.convert(model, inputs)(*narrowed)
actual = actual if isinstance(actual, list | tuple) else [actual]
expected = [x.int() if x.dtype == torch.int64 else x for x in expected]"""

_ROUTES = {
    "inductor": ("PyTorch", _INDUCTOR),
    "onnxruntime": ("PyTorch and ONNX Runtime", _ONNX_RUNTIME),
    "openvino": ("PyTorch and OpenVINO", _OPENVINO),
    "executorch": ("PyTorch and ExecuTorch", _EXECUTORCH),
    "tflite": ("PyTorch and litert-torch", _LITERT),
}


@dataclass(frozen=True)
class Script:
    callee: Any

    def write_test(self, backend: str) -> bool:
        return False

    def write_script(self, script: Path, backend: str, options: Any, threshold: float) -> str:
        if backend not in _ROUTES:
            return ""
        (tools, route), (text, held) = _ROUTES[backend], self.callee.code
        stored: dict[str, torch.Tensor] = {}

        def listed(slots: Any) -> str:
            items = (_written(self.callee.values[at], stored) for at in slots)
            return "".join(f"\n    {item}," for item in items) + "\n" * bool(slots)

        given = {"weights": listed(held), "inputs": listed(self.callee.fed)}
        how = {k: options.get(k) for k in ("backend", "mode", "dynamic", "options", "fullgraph")}
        arguments = ", ".join(f"{key}={value!r}" for key, value in how.items() if value)
        route = route.format(
            **options,
            compile_arguments=arguments,
            level="ORT_ENABLE_ALL" if options.get("graph_optimizations") else "ORT_DISABLE_ALL",
            partitioner="XnnpackPartitioner()" if options.get("xnnpack") else "",
        ).replace("\n", "\n    ")
        if stored:
            torch.save(stored, script.with_name("tensors.pt"))
            text += _STORED
        text += "\n" + _SCRIPT.format(**given, route=route.lstrip("\n"), threshold=threshold)
        names = [name for name in ("math", "operator", "os", "sys") if f"{name}." in text]
        imports = "".join(f"import {name}\n" for name in names)
        text = re.sub(r"(?m) +$", "", imports + text[text.index("\nimport torch") :])
        header = f'"""Fails for as long as the fault is there. It needs only {tools}."""\n\n'
        script.write_text(header + text, "utf-8")
        return tools


def _written(value: Array, stored: dict[str, torch.Tensor]) -> str:
    tensor = tensors.to_own_tensor(value)
    if not 0 < value.size <= MOST_WRITTEN or value.dtype.kind == "c":
        stored[key := str(len(stored))] = tensor
        return f"stored[{key!r}]"
    text = re.sub(r"inf|nan", lambda found: f"math.{found[0]}", repr(tensor.tolist()))
    return f"torch.tensor({text}, dtype={tensor.dtype})"
