"""An ONNX file whose weights are in a second file, on another machine."""

import numpy as np
import onnx
import pytest


@pytest.mark.slow
def test_external_data_goes_to_the_device(board, cli, tmp_path):
    def save(name, factor):
        header = (
            '<ir_version: 8, opset_import: ["" : 17]> main (float[N, 40] x) => (float[N, 40] y)'
        )
        model = onnx.parser.parse_model(f"{header} {{ y = MatMul(x, w) }}")
        weights = np.linspace(-factor, 1, 1600, dtype=np.float32).reshape(40, 40)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        onnx.save(model, tmp_path / name, save_as_external_data=True, location=f"{name}.data")
        return tmp_path / name

    board.configure("onnxruntime")
    model = save("model.onnx", 1)
    code, output, errors = cli("check", model, "--target_backends=board")
    assert code == 0 and board.sent() > 6400, output + errors
    for factor in (1, 2):
        copy = save(f"copy{factor}.onnx", factor)
        code, output, errors = cli("check", model, "--candidate", copy, "--candidate_on=board")
        assert code == factor - 1 and board.sent() > 6400, output + errors
