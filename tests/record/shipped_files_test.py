"""A candidate's bundle replays where the candidate's own file is not."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

RELEASED = Path(__file__).parents[1] / "released" / "9946ff3"


def save_onnx(path, factor):
    """y = x * w, with w in a file of its own, in a folder of its own."""
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2]) for name in "xy")
    w = numpy_helper.from_array(np.float32([factor, factor]), "w")
    graph = helper.make_graph([helper.make_node("Mul", ["x", "w"], ["y"])], "g", [x], [y], [w])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    (path.parent / "weights").mkdir(parents=True)
    onnx.save(model, path, save_as_external_data=True, location="weights/w", size_threshold=0)
    return path


def test_the_bundle_holds_both_files_and_their_external_data(cli, tmp_path):
    files = tmp_path / "files"
    right, wrong = (save_onnx(files / str(factor) / "m.onnx", factor) for factor in (2, 3))
    assert cli("check", right, "--candidate", wrong, "--samples=1")[0] == 1
    (bundle,) = tmp_path.glob("artifacts/failures/*")
    bundle = bundle.rename(tmp_path / "copied")
    shutil.rmtree(files)
    code, output, _ = cli("replay", bundle)
    assert code == 1 and "2 of 2 values differ" in output
    fixed = save_onnx(tmp_path / "fixed" / "m.onnx", 2)
    code, output, _ = cli("replay", bundle, "--candidate", fixed)
    assert code == 0 and "no longer reproduces on candidate" in output
    (bundle / "shipped" / "candidate" / "weights" / "w").unlink()
    code, _, errors = cli("replay", bundle)
    assert code == 2 and "weights/w is missing" in errors


@pytest.mark.slow
def test_the_bundle_holds_what_a_device_recorded(cli, tmp_path):
    model, pack = save_onnx(tmp_path / "files" / "m.onnx", 2), tmp_path / "files" / "pack"
    onnx.save(onnx.load(model), model)
    assert cli("pack", model, "--out", pack)[0] == 0
    for sample in json.loads((pack / "pack.json").read_text())["samples"]:
        np.float32([7, 7]).tofile(pack / sample["outputs"][0]["raw"])
    assert cli("check", "--recorded", pack)[0] == 1
    shutil.rmtree(tmp_path / "files")
    code, output, _ = cli("replay", *tmp_path.glob("artifacts/failures/*"))
    assert code == 1 and "2 of 2 values differ" in output


@pytest.mark.parametrize("command", ["replay", "locate", "reduce"])
def test_an_older_bundle_without_its_candidate_exits_2(cli, tmp_path, command):
    bundle = shutil.copytree(next(RELEASED.glob("artifacts/failures/check*")), tmp_path / "bundle")
    manifest = bundle / "bundle.json"
    manifest.write_text(manifest.read_text().replace("/tmp/project", str(tmp_path / "gone")))
    code, _, errors = cli(command, bundle)
    assert code == 2 and "n.tflite, which is not on this machine" in errors
    (damaged := tmp_path / "n.tflite").write_text("no model")
    assert cli(command, bundle, "--candidate", damaged)[0] == 2
