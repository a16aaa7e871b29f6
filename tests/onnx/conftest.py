import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser


@pytest.fixture
def write(tmp_path):
    """Saves a graph in ONNX's text syntax as a file, with these arrays as its initializers."""

    def run(text, opset=18, name="model", **weights):
        others = '"com.microsoft" : 1, "ai.onnx.ml" : 3, "my" : 1'
        header = f'<ir_version: 10, opset_import: ["" : {opset}, {others}]>'
        model = parser.parse_model(f"{header} main {text}")
        model.graph.initializer.extend(
            numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items()
        )
        onnx.save(model, path := tmp_path / f"{name}.onnx")
        return path

    return run


@pytest.fixture
def one_node(tmp_path):
    """Saves a file of one node. Its first `fed` inputs are arguments, and the others weights."""

    def run(op, inputs, opset=18, fed=1, outputs=1, **attrs):
        domain, _, op = op.rpartition(".")
        names = ["" if x is None else f"x{at}" for at, x in enumerate(inputs)]
        arrays = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
        tensors = [numpy_helper.from_array(x, name) for name, x in arrays.items()]
        results = [f"y{at}" for at in range(outputs)] if isinstance(outputs, int) else outputs
        graph = helper.make_graph(
            [helper.make_node(op, names, results, domain=domain, **attrs)],
            "main",
            [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in tensors[:fed]],
            [helper.make_empty_tensor_value_info(name) for name in results if name],
            tensors[fed:],
        )
        imports = [
            helper.make_opsetid(*own)
            for own in (("", opset), ("com.microsoft", 1), ("ai.onnx.ml", 3))
        ]
        model = helper.make_model(graph, opset_imports=imports, ir_version=10)
        onnx.save(model, path := tmp_path / "node.onnx")
        return path, list(arrays.values())[:fed]

    return run
