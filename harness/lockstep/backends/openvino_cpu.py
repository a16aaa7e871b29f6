"""OpenVINO on the CPU, running an `.onnx` file."""

import importlib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from lockstep.arrays import Array
from lockstep.backends.interface import Backend, Executable, Info, Program, StageError
from lockstep.errors import first_line
from lockstep.outcome import Stage


def import_openvino() -> Any:
    # It sends telemetry as it is imported, unless this package is missing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    except ImportError as error:
        summary = f"OpenVINO does not load ({error}). Run: pip install openvino"
        raise StageError(Stage.UNAVAILABLE, summary) from None


def _refusal(stage: Stage, error: Exception) -> StageError:
    """Its errors start with the places in its own source that passed them on."""
    text = re.sub(r"(?m)^(?:Exception from|Check '.*' failed at) \S+:\d+:\s*", "", str(error))
    lacking = re.search(r"No conversion rule found for operations: .*", text)
    op = re.search(r"node with name '([^']+)'", text)
    summary = lacking[0] if lacking else first_line(" ".join(text.split()), 400)
    return StageError(stage, summary, str(error), op=op and op[1])


class _Compiled(Executable):
    def __init__(self, model: Any, program: Program) -> None:
        """OpenVINO leaves out an input that nothing uses, so inputs are found by their names."""
        graph = importlib.import_module("onnx").load(program.onnx_file, None, False).graph
        taken, given = ([own.name for own in side] for side in (graph.input, graph.output))
        source, self._request = program.source, model.create_infer_request()
        taken = list(source.inputs) if source else taken
        self._places = [
            next(n for n, x in enumerate(taken) if x in own.names) for own in model.inputs
        ]
        self._order = [*map(given.index, source.outputs if source else given)]

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], Any]:
        given = [np.array(inputs[at]) for at in self._places]
        return lambda: self._request.infer(given)

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        try:
            self.prepare(inputs)()
        except RuntimeError as error:
            raise _refusal(Stage.RUN, error) from None
        return [self._request.get_output_tensor(at).data.copy() for at in self._order]


class OpenVino(Backend):
    form = "onnx"
    defaults: ClassVar[Mapping[str, Any]] = {"precision": "f32"}

    def probe(self) -> Info:
        self._openvino = import_openvino()
        self._core = self._openvino.Core()
        version = f"OpenVINO {self._openvino.__version__.partition('-')[0]}"
        return Info(version, "CPU", embeds_weights=True, opens=["onnx"])

    def compile(self, program: Program) -> Executable:
        for spec in (*program.inputs, *program.outputs):
            if not re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", spec.dtype):
                raise StageError(Stage.COMPILE, f"Lockstep cannot pass {spec.dtype} to OpenVINO.")
        config = {"INFERENCE_PRECISION_HINT": self.options["precision"]}
        try:
            return _Compiled(self._core.compile_model(program.onnx_file, "CPU", config), program)
        except Exception as error:  # Each of its front ends has errors of its own.
            raise _refusal(Stage.COMPILE, error) from None
