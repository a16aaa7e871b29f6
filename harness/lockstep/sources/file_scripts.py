"""Writes the script that shows a reduced failure of a file with only its runtime."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lockstep.arrays import dtype_name, is_native
from lockstep.ir.interpreter import Interpreter
from lockstep.ir.program import Program

_SCRIPT = '''"""Fails for as long as the fault is there. It needs only {tools} and NumPy."""

import os
import sys
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
{runner}
inputs, expected = (list(np.load(HERE / name).values()) for name in ("inputs.npz", "expected.npz"))
for number, (own, right) in enumerate(zip(run(inputs), expected)):
    if own.shape != right.shape or not np.allclose(own, right, 0, {threshold:.3g}, equal_nan=True):
        sys.exit(f"[FAILED] Output {{number}} is\\n{{own}}\\nand should be\\n{{right}}")
'''

_ONNX_RUNTIME = """
def run(inputs):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if not {graph_optimizations}:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    disabled = {disabled_optimizers}
    session = onnxruntime.InferenceSession(
        HERE / "reduced.onnx", options, ["CPUExecutionProvider"], disabled_optimizers=disabled
    )
    return session.run(None, {{own.name: x for own, x in zip(session.get_inputs(), inputs)}})

"""

_OPENVINO = """
def run(inputs):
    sys.modules["openvino_telemetry"] = None
    import openvino

    config = {{"INFERENCE_PRECISION_HINT": {precision!r}}}
    return openvino.Core().compile_model(HERE / "reduced.onnx", "CPU", config)(inputs).to_tuple()

"""

_LITERT = """
def run(inputs):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType as Kinds

    kind = Kinds.AUTO if {xnnpack} else Kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    file = Interpreter(str(HERE / "reduced.tflite"), experimental_op_resolver_type=kind)
    file.allocate_tensors()
    for own, x in zip(file.get_input_details(), inputs):
        scale, zero = own["quantization"]
        if scale:
            ends = np.iinfo(own["dtype"])
            x = np.clip(np.rint(x / scale) + zero, ends.min, ends.max)
        file.set_tensor(own["index"], np.asarray(x, own["dtype"]))
    file.invoke()
    for own in file.get_output_details():
        (scale, zero), y = own["quantization"], file.get_tensor(own["index"])
        yield (y.astype(float) - zero) * scale if scale else y

"""

_RUNNERS = {
    "onnxruntime": ("ONNX Runtime", _ONNX_RUNTIME),
    "openvino": ("OpenVINO", _OPENVINO),
    "tflite": ("LiteRT", _LITERT),
}


@dataclass(frozen=True)
class Script:
    program: Program
    values: Sequence[Any]
    fed: Sequence[int]
    """The slots that the reduced file takes as inputs."""

    def write_test(self, backend: str) -> bool:
        return False

    def write_script(self, script: Path, backend: str, options: Any, threshold: float) -> str:
        if backend not in _RUNNERS:
            return ""
        inputs = [self.values[at] for at in self.fed]
        expected = [own.array for own in Interpreter().run(self.program, self.values).values()]
        if not all(is_native(dtype_name(x.dtype)) for x in (*inputs, *expected)):
            return ""
        np.savez(script.with_name("inputs.npz"), *inputs)
        np.savez(script.with_name("expected.npz"), *expected)
        tools, runner = _RUNNERS[backend]
        text = _SCRIPT.format(tools=tools, runner=runner.format(**options), threshold=threshold)
        script.write_text(text, "utf-8")
        return tools
