"""Writes a slice as Python: a Lockstep test, and a script that needs only the backend's tools."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from lockstep.arrays import Array, dtype_name, to_bytes
from lockstep.ir.program import Values
from lockstep.sources.tensorflow import saving
from lockstep.sources.tensorflow.functions import MAIN
from lockstep.sources.tensorflow.graph import Graph
from lockstep.sources.tensorflow.ops import TfOp

MAX_INLINE_VALUES = 64


_TEST = '''"""A reduced failure. Run it with: python reduced_test.py"""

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

_SCRIPT = '''"""Fails for as long as the fault is there. It needs only {tools}."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from numpy import inf, nan

HERE = Path(__file__).parent


{module}


def on_backend(module, inputs, folder):
    specs = [tf.TensorSpec(x.shape, x.dtype, f"x{{n}}") for n, x in enumerate(inputs)]

    def named(*inputs):
        return {{f"y{{n:03}}": y for n, y in enumerate(tf.nest.flatten(module.f(*inputs)))}}
{runner}

{inputs}inputs = [{names}]
module = Reduced()
expected = tf.nest.flatten(module.f(*inputs))
with tempfile.TemporaryDirectory() as folder:
    actual = on_backend(Reduced(), inputs, folder)
for number, pair in enumerate(zip(expected, actual, strict=True)):
    want, got = map(np.asarray, pair)
    same = (want.shape, want.dtype) == (got.shape, got.dtype)
    if same and want.dtype.kind in "fcV":
        wide = want.astype(np.complex128), got.astype(np.complex128)
        same = np.allclose(*wide, {tolerance}, equal_nan=True)
    elif same:
        same = np.array_equal(want, got)
    if not same:
        sys.exit(f"[FAILED] result {{number}}\\nTensorFlow: {{want!r}}\\n{backend}: {{got!r}}")
'''

_RUNNERS = {
    "tf": """
    tf.config.run_functions_eagerly(True)  # One op at a time, with no graph optimiser.
    return tf.nest.flatten(named(*map(tf.constant, inputs)))
""",
    "tf_xla": """
    return tf.nest.flatten(tf.function(named, jit_compile=True)(*inputs))
""",
    "tflite": """
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    tf.saved_model.save(module, folder, tf.function(named).get_concrete_function(*specs))
    model = tf.lite.TFLiteConverter.from_saved_model(folder).convert()
    xnnpack = {xnnpack}
    kernels = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=model, experimental_op_resolver_type=kernels)
    feeds = {{spec.name: x for spec, x in zip(specs, inputs)}}
    return tf.nest.flatten(interpreter.get_signature_runner()(**feeds))
""",
    "onnxruntime": """
    import onnxruntime
    import tf2onnx

    model, _ = tf2onnx.convert.from_function(tf.function(named), specs, opset={opset})
    options, optimises = onnxruntime.SessionOptions(), {graph_optimizations}
    if not optimises:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = {{spec.name: x for spec, x in zip(specs, inputs)}}
    names = sorted(y.name for y in session.get_outputs())
    return session.run(names, {{x.name: feeds[x.name] for x in session.get_inputs()}})
""",
}
TOOLS = {
    "tf": "TensorFlow",
    "tf_xla": "TensorFlow",
    "tflite": "TensorFlow and LiteRT",
    "onnxruntime": "TensorFlow, tf2onnx and ONNX Runtime",
}
"""The built-in backends that there is a script for, and what it needs."""

_LOADED = """class Reduced(tf.Module):
    def __init__(self):
        self.saved = tf.saved_model.load(str(HERE / "saved_model"))

    @tf.function
    def f(self, *inputs):
        return self.saved.call(*inputs)"""


class ReducedCode:
    """Plain TensorFlow ops are written as code. Anything else goes in a SavedModel."""

    def __init__(self, folder: Path, graph: Graph, values: Values, embeds_weights: bool) -> None:
        kinds = ("argument",) if embeds_weights else ("argument", "constant")
        fed = [index for index, slot in enumerate(graph.slots) if slot.kind in kinds]
        self._folder, writer = folder, _Writer(folder)
        self._inputs = {
            f"x{i}": writer.array(v) for i, v in enumerate(values) if v is not None and i in fed
        }
        is_plain = len(graph.functions) == 1 and not graph.holds_stablehlo
        if not is_plain or graph.written or len(fed) < len(values):
            saving.save(graph, values, fed, graph.written, folder / "saved_model")
            self._module = _LOADED
        else:
            self._module = writer.module(graph.functions[MAIN])

    def _write(self, name: str, template: str, indent: int, **fields: object) -> None:
        inputs = "".join(f"{' ' * indent}{x} = {source}\n" for x, source in self._inputs.items())
        text = template.format(
            module=self._module, inputs=inputs, names=", ".join(self._inputs), **fields
        )
        (self._folder / name).write_text(text, "utf-8")

    def write_test(self, backend: str) -> bool:
        self._write("reduced_test.py", _TEST, 8, backends=[backend])
        return True

    def write_script(self, script: Path, backend: str, options: Any, threshold: float) -> str:
        if backend not in TOOLS:
            return ""
        self._write(
            script.name,
            _SCRIPT,
            0,
            tools=TOOLS[backend],
            runner=_RUNNERS[backend].format(**options),
            backend="Op by op" if backend == "tf" else backend,
            # With no threshold, a shape or a NaN is what is wrong.
            tolerance=f"rtol=0, atol={threshold:.3g}" if threshold else "rtol=0.05, atol=0.05",
        )
        return TOOLS[backend]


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
            op, inputs = TfOp(MAIN, node), [names[name] for name in node.input]
            if node.op == "Identity":
                names[f"{node.name}:output:0"] = inputs[0]
                continue
            result = f"t{len(body)}"
            if node.op == "Const":
                call = f"tf.constant({self.array(tf.make_ndarray(op.own_attrs['value']))})"
            else:
                call = raw_op_call(op, inputs)
            single = len(op.output_types) == 1 and not op.returns_list
            body.append(f"        {result} = {call if single else f'tf.nest.flatten({call})'}")
            for index, output in enumerate(op.tf_outputs):
                names[f"{node.name}:{output}"] = result if single else f"{result}[{index}]"
        results = ", ".join(names[function.ret[arg.name]] for arg in function.signature.output_arg)
        lines = ["class Reduced(tf.Module):", "    @tf.function", header, *body]
        return "\n".join([*lines, f"        return {results}"])


def raw_op_call(op: TfOp, inputs: Sequence[str], named: bool = True) -> str:
    """`tf.raw_ops` takes an op's inputs in order, then the attributes that they do not imply."""
    parameters = list(inspect.signature(getattr(tf.raw_ops, op.type)).parameters)
    remaining, given = iter(inputs), {}
    for parameter, count in zip(parameters, op.input_groups, strict=False):
        group = [next(remaining) for _ in range(1 if count is None else count)]
        given[parameter] = group[0] if count is None else f"[{', '.join(group)}]"
    for parameter in parameters[len(given) :]:
        # This is the only attribute that has another name in Python.
        attribute = "squeeze_dims" if (op.type, parameter) == ("Squeeze", "axis") else parameter
        if attribute in op.own_attrs:
            given[parameter] = repr(op.own_attrs[attribute])
    if named:
        given["name"] = repr(op.name)
    return f"tf.raw_ops.{op.type}({', '.join(f'{key}={text}' for key, text in given.items())})"
