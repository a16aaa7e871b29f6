"""OpenVINO on the CPU, running an `.onnx` file."""

import importlib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from lockstep.arrays import Array, dtype_named
from lockstep.backends import from_torch
from lockstep.backends.from_torch import TORCH_EXPORT
from lockstep.backends.interface import Backend, Executable, Info, Program, StageError, Switch
from lockstep.errors import first_line
from lockstep.model_source import Source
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


def _for_runtime(value: Array) -> Any:
    """OpenVINO takes and gives the bits of bfloat16 as float16."""
    if value.dtype.name != "bfloat16":
        return value
    openvino = import_openvino()
    tensor = openvino.Tensor(openvino.Type.bf16, value.shape)
    tensor.data[...] = value.view(np.float16)
    return tensor


def _from_runtime(tensor: Any) -> Array:
    value, is_bits = np.array(tensor.data), tensor.element_type.get_type_name() == "bf16"
    return value.view(dtype_named("bfloat16")) if is_bits else value


class _Compiled(Executable):
    def __init__(self, model: Any, places: Sequence[int], order: Sequence[int]) -> None:
        """`places` are the program's inputs that the model takes, and `order` its outputs."""
        self._request, self._places, self._order = model.create_infer_request(), places, order

    @classmethod
    def of_file(cls, model: Any, file: str, source: Source | None) -> "_Compiled":
        """OpenVINO leaves out an input that nothing uses, so inputs are found by their names."""
        graph = importlib.import_module("onnx").load(file, None, False).graph
        taken, given = ([own.name for own in side] for side in (graph.input, graph.output))
        taken = list(source.inputs) if source else taken
        places = [next(n for n, x in enumerate(taken) if x in own.names) for own in model.inputs]
        return cls(model, places, [*map(given.index, source.outputs if source else given)])

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], Any]:
        given = [_for_runtime(np.array(inputs[at], order="C")) for at in self._places]
        return lambda: self._request.infer(given)

    def run(self, inputs: Sequence[Array]) -> Sequence[Array]:
        try:
            self.prepare(inputs)()
        except RuntimeError as error:
            raise _refusal(Stage.RUN, error) from None
        return [_from_runtime(self._request.get_output_tensor(at)) for at in self._order]


class OpenVino(Backend):
    form = "onnx", TORCH_EXPORT
    defaults: ClassVar[Mapping[str, Any]] = {"precision": "f32", "through_onnx": False}

    def probe(self) -> Info:
        self._openvino = import_openvino()
        self._core = self._openvino.Core()
        version = f"OpenVINO {self._openvino.__version__.partition('-')[0]}"
        tool = "torch.onnx.export" if self.options["through_onnx"] else "openvino.convert_model"
        return Info(version, "CPU", True, opens=["onnx"], through={TORCH_EXPORT: tool})

    def compile(self, program: Program) -> Executable:
        for spec in (*program.inputs, *program.outputs):
            if not re.fullmatch(r"bool|u?int(8|16|32|64)|b?float(16|32|64)", spec.dtype):
                raise StageError(Stage.COMPILE, f"Lockstep cannot pass {spec.dtype} to OpenVINO.")
        config = {"INFERENCE_PRECISION_HINT": self.options["precision"]}
        if program.form == TORCH_EXPORT and not self.options["through_onnx"]:
            return self._of_module(program, config)
        is_file = program.form == "onnx"
        file = program.onnx_file if is_file else from_torch.to_onnx(program, self.context)
        try:
            return _Compiled.of_file(
                self._core.compile_model(file, "CPU", config), file, program.source
            )
        except Exception as error:  # Each of its front ends has errors of its own.
            raise _refusal(Stage.COMPILE, error) from None

    def _of_module(self, program: Program, config: Mapping[str, str]) -> Executable:
        callee = from_torch.callee_of(program)
        try:
            model = self._openvino.convert_model(callee.exported(is_open=True))
        except Exception as error:
            own = _refusal(Stage.COMPILE, error)
            raise from_torch.refusal("OpenVINO", ValueError(f"{own}\n{error}"), callee) from None
        try:
            compiled = self._core.compile_model(model, "CPU", config)
        except RuntimeError as error:
            raise _refusal(Stage.COMPILE, error) from None
        return _Compiled(compiled, range(len(compiled.inputs)), range(len(compiled.outputs)))

    def switches(self, program: Program) -> Sequence[Switch]:
        if program.form != TORCH_EXPORT or self.options["through_onnx"]:
            return ()
        setting = "export the module to ONNX, and give OpenVINO that file"
        return [
            Switch("OpenVINO's reader of PyTorch", {"through_onnx": True}, setting, "conversion")
        ]
