"""Quantises a file with ONNX Runtime's own tools. Lockstep runs the very lines that it shows."""

from collections.abc import Sequence

SCHEMES = "float16", "dynamic", "int8"

_LOADING = """import onnx
{imports}

model = onnx.load({source!r})
for node in model.graph.node:
    node.name = node.name or node.output[0]
keep_float = [{kept}]
"""

_FLOAT16 = """half = OnnxModel(model)
half.convert_float_to_float16(False, keep_io_types={keeps_types}, node_block_list=keep_float)
half.save_model_to_file({target!r}, use_external_data_format={is_large})"""

# Signed weights overflow on x86 CPUs that lack VNNI.
_DYNAMIC = """keep_float += [f"{{name}}_MatMul" for name in keep_float]  # It renames each Gemm.
quantization.quantize_dynamic(
    model, {target!r}, nodes_to_exclude=keep_float, per_channel=True,
    weight_type=quantization.QuantType.QUInt8, use_external_data_format={is_large},
)"""

_STATIC = """

class Reader(quantization.CalibrationDataReader):
    left = iter(samples())  # Your generator of inputs, each a dict by name.

    def get_next(self):
        return next(self.left, None)


quantization.quantize_static(
    model, {target!r}, Reader(), nodes_to_exclude=keep_float, use_external_data_format={is_large},
    activation_type=quantization.QuantType.QUInt8, weight_type=quantization.QuantType.QUInt8,
)"""


def lines(
    source: str,
    target: str,
    scheme: str,
    keep_float: Sequence[str],
    keeps_types: bool,
    is_large: bool,
) -> str:
    """For int8 they call `samples()`. With `keeps_types`, inputs and outputs stay float32."""
    imports = "from onnxruntime import quantization"
    if scheme == "float16":
        imports = "from onnxruntime.transformers.onnx_model import OnnxModel"
    kept = "".join(f"\n    {name!r}," for name in keep_float) + "\n" * bool(keep_float)
    text = _LOADING + {"float16": _FLOAT16, "dynamic": _DYNAMIC, "int8": _STATIC}[scheme]
    return text.format(
        imports=imports,
        source=source,
        target=target,
        kept=kept,
        keeps_types=keeps_types,
        is_large=is_large,
    )
