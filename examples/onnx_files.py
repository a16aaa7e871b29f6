"""Writes the models of docs/guides/onnx.md into the current folder."""

from pathlib import Path

import numpy as np
import onnx
import tensorflow as tf
from onnxruntime import quantization

HEADER = '<ir_version: 8, opset_import: ["" : 13]> main (float[N, 16] x) => (float[N, 4] y)'

RMS_NORM = """
    narrow = Cast<to = {type}>(x)
    [square] squares = Mul(narrow, narrow)
    mean = ReduceMean<axes = [-1]>(squares)
    root = Sqrt(mean)
    unit = Div(narrow, root)
    normed = Cast<to = 1>(unit)
"""

ODD_NORM = """
    four = Constant<value_float = 4.0>()
    tiny = Constant<value_float = 1e-5>()
    centre = ReduceMean<axes = [-1]>(x)
    centred = Sub(x, centre)
    powers = Pow(centred, four)
    mean = ReduceMean<axes = [-1]>(powers)
    safe = Add(mean, tiny)
    root = Sqrt(safe)
    unit = Div(centred, root)
    scaled = Mul(unit, scale)
    normed = Add(scaled, scale)
"""

DENSE = "weighted = Mul(normed, scale) y = MatMul(weighted, weights)"


def save(name, nodes, **arrays):
    model = onnx.parser.parse_model(f"{HEADER} {{ {nodes} }}")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, arrays.values(), arrays))
    onnx.save(model, name)


random = np.random.default_rng(0)
scale, weights = (random.standard_normal(shape).astype(np.float32) for shape in ([16], [16, 4]))
wide, half = (
    RMS_NORM.format(type=own) for own in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
)

save("model.onnx", wide + DENSE, scale=scale, weights=weights)
save("half.onnx", half + DENSE, scale=scale, weights=weights)
save("odd_norm.onnx", ODD_NORM + DENSE, scale=scale, weights=weights)
save("folded.onnx", wide + "y = MatMul(normed, weights)", weights=scale[:, None] * weights)
save("wrong.onnx", wide + DENSE, scale=scale * 1.01, weights=weights)
quantization.quantize_dynamic("model.onnx", "int8.onnx", weight_type=quantization.QuantType.QUInt8)


@tf.function(input_signature=[tf.TensorSpec([None, 16], name="x")])
def same_model(x):
    return {"y": x / tf.sqrt(tf.reduce_mean(x * x, -1, keepdims=True)) * scale @ weights}


functions = [same_model.get_concrete_function()]
converter = tf.lite.TFLiteConverter.from_concrete_functions(functions, same_model)
Path("model.tflite").write_bytes(converter.convert())
