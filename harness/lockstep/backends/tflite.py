"""LiteRT, running a model that TensorFlow's converter makes from the SavedModel."""

import importlib
import importlib.metadata
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from lockstep.arrays import Array
from lockstep.backends.interface import Backend, Executable, Form, Info, Program, StageError
from lockstep.backends.xla import import_tensorflow
from lockstep.errors import first_line
from lockstep.outcome import Stage

_SIGNATURE = "serving_default"


def import_litert() -> tuple[Any, str]:
    """LiteRT's interpreter module, and its version."""
    try:
        module = importlib.import_module("ai_edge_litert.interpreter")
    except ImportError as error:
        summary = f"LiteRT does not load ({error}). Run: pip install ai-edge-litert"
        raise StageError(Stage.UNAVAILABLE, summary) from None
    return module, importlib.metadata.version("ai-edge-litert")


def how_it_ran(interpreter: Any) -> tuple[str, ...]:
    ops = [op["op_name"] for op in interpreter._get_ops_details()]
    notes = ["XNNPACK ran" if "DELEGATE" in ops else "XNNPACK did not run"]
    if flex := sorted({op for op in ops if op.startswith("Flex")}):
        notes.append(f"TensorFlow's own kernels ran {', '.join(flex)}")
    return tuple(notes)


class TfLite(Backend):
    form: ClassVar[Form] = "saved_model"
    defaults: ClassVar[Mapping[str, Any]] = {
        "xnnpack": True,
        "float16_weights": False,
        "flex": False,
    }

    def probe(self) -> Info:
        self._litert, litert = import_litert()
        self._tf = import_tensorflow()
        version = f"LiteRT {litert}, converter {self._tf.__version__}"
        return Info(version, "CPU (XNNPACK)" if self.options["xnnpack"] else "CPU", True)

    def compile(self, program: Program) -> Executable:
        model = self._convert(program)
        resolvers = self._litert.OpResolverType
        plain = resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        interpreter = self._litert.Interpreter(
            model_content=model,
            experimental_op_resolver_type=resolvers.AUTO if self.options["xnnpack"] else plain,
        )
        return _TfLiteExecutable(interpreter, len(program.outputs))

    def _convert(self, program: Program) -> bytes:
        lite = self._tf.lite
        converter = lite.TFLiteConverter.from_saved_model(
            str(program.saved_model), signature_keys=[_SIGNATURE]
        )
        converter.target_spec.supported_ops = [lite.OpsSet.TFLITE_BUILTINS]
        if self.options["flex"]:
            converter.target_spec.supported_ops += [lite.OpsSet.SELECT_TF_OPS]
        if self.options["float16_weights"]:
            converter.optimizations = [lite.Optimize.DEFAULT]
            converter.target_spec.supported_types = [self._tf.float16]
        try:
            return bytes(converter.convert())
        except Exception as error:  # Its ConverterError is private, and derives from Exception.
            log = str(error)
            found = re.search(r"error: (?:loc\(.*\): )?(.+)", log)
            summary = first_line(found[1] if found else log)
            if "neither a custom op nor a flex op" in summary:
                summary += ". TFLite has no built-in kernel for it."
            named = re.search(r'"\w+:", "([^"@]+)@', log)
            raise StageError(Stage.COMPILE, summary, log, op=named and named[1]) from None


class _TfLiteExecutable(Executable):
    def __init__(self, interpreter: Any, count: int) -> None:
        self._interpreter = interpreter
        # Tensors are bound by signature name: their positions are not in the signature's order.
        runner = interpreter.get_signature_runner(_SIGNATURE)
        inputs, outputs = runner.get_input_details(), runner.get_output_details()
        self._inputs = [inputs[f"input_{number}"]["index"] for number in range(len(inputs))]
        self._outputs = [outputs[f"output_{number}"]["index"] for number in range(count)]

    def prepare(self, inputs: Sequence[Array]) -> Callable[[], object]:
        for index, value in zip(self._inputs, inputs, strict=True):
            self._interpreter.resize_tensor_input(index, np.array(value.shape, np.int32))
        self._interpreter.allocate_tensors()
        for index, value in zip(self._inputs, inputs, strict=True):
            self._interpreter.set_tensor(index, value)
        return self._interpreter.invoke  # type: ignore[no-any-return]

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            self.prepare(inputs)()
            results = [self._read(index) for index in self._outputs]
        except (RuntimeError, ValueError) as error:
            raise StageError(Stage.RUN, first_line(error), str(error)) from None
        self.notes = how_it_ran(self._interpreter)
        return results

    def _read(self, index: int) -> Array:
        # LiteRT 2.4 computes an empty tensor, but its Python wrapper refuses to read one.
        details = next(d for d in self._interpreter.get_output_details() if d["index"] == index)
        if 0 in details["shape"]:
            return np.empty(details["shape"], details["dtype"])
        return np.asarray(self._interpreter.get_tensor(index))
