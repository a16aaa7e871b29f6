"""Models as people have them. old_files/make.py wrote those of older releases."""

import importlib.util
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import lockstep

v1 = tf.compat.v1
OLD = Path(__file__).with_name("old_files")
FILES = sorted(str(path.relative_to(OLD)) for path in OLD.glob("[0-9]*/*"))
NOT_IN_STABLEHLO = {"1.13/table": "a resource", "1.13/recurrent": "enable_control_flow_v2"}


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_a_file_of_an_older_release_checks_with_no_flag(check_json, name):
    code, result = check_json(OLD / name)
    (row,) = result["functions"].values()
    if name in NOT_IN_STABLEHLO:
        assert row["iree_interpreter"]["verdict"] == "import"
        assert NOT_IN_STABLEHLO[name] in result["messages"][0]
        return
    assert code == 0 and not result["left_out"], result["messages"]
    assert [cell["calls_compared"] for cell in row.values()] == [2]


@pytest.mark.parametrize("name", [n for n in FILES if n.startswith("1.") and "." not in n[5:]])
def test_a_tf1_model_computes_what_its_session_does(name):
    with tf.Graph().as_default(), v1.Session() as session:
        meta = v1.saved_model.load(session, ["serve"], str(OLD / name))
        signature = meta.signature_def["serving_default"]
        ((_, given),), ((key, taken),) = signature.inputs.items(), signature.outputs.items()
        shape = [abs(size.size) for size in given.tensor_shape.dim]
        x = np.full(shape, 14, tf.as_dtype(given.dtype).as_numpy_dtype)
        wanted = [session.run(taken.name, {given.name: x}).copy() for _ in range(3)]
    ours = lockstep.Session(lockstep.load_model(OLD / name), ["tf"])
    found = [ours.call("serving_default", x).outputs["tf"][key] for _ in range(3)]
    np.testing.assert_allclose(found, wanted, 1e-6)


@pytest.mark.slow
def test_keras_2_traces_are_compared_only_by_name(check_json):
    path = OLD / "2.22" / "keras_saved_model"
    assert list(check_json(path)[1]["functions"]) == ["serving_default"]
    assert list(check_json(path, "--functions=__call__")[1]["functions"]) == ["__call__"]


@pytest.mark.slow
def test_old_optimizer_slots_load_without_tf_keras(python):
    script = "import lockstep, sys; print(lockstep.load_model(sys.argv[1]).serving_default.name)"
    assert python("-c", script, OLD / "2.4" / "keras_saved_model")[0] == 0


def test_a_keras_2_file_names_the_extra_that_it_needs(cli, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda n, *a: n != "tf_keras" and find(n, *a))
    code, _, errors = cli("check", OLD / "2.4" / "lstm.h5")
    assert code == 2 and "Keras 2.4.0" in errors and "pip install" in errors


@pytest.mark.slow
def test_a_frozen_graph_takes_other_inputs_and_outputs(check_json, cli):
    path, backends = OLD / "1.13" / "frozen.pb", "--target_backends=iree_interpreter,tflite"
    for flags, inputs, output in (
        ([], ["image"], "scores"),
        (["--output_names=features:0"], ["image"], "features"),
        (["--input_names=features"], ["features"], "scores"),
    ):
        code, result = check_json(path, backends, *flags)
        assert (code, list(result["inputs"]["predict"])) == (0, inputs)
        assert list(result["functions"]["predict"]["tflite"]["sharpness"]) == [f'out["{output}"]']
    assert "Did you mean 'scores'" in cli("check", path, "--output_names=score")[2]


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def use_missing_op(path):
    path.write_bytes(path.read_bytes().replace(b"Softmax", b"Sentenc"))


WEIGHTS = "variables/variables.data-00000-of-00001"


@pytest.mark.parametrize(
    "name, part, damage, cause",
    [
        ("1.13/trained", "variables", shutil.rmtree, "Copy the whole folder"),
        ("1.13/trained", WEIGHTS, cut_short, "cut short"),
        ("1.13/trained", "saved_model.pb", cut_short, "cut short"),
        ("1.13/trained", "saved_model.pb", use_missing_op, "Sentenc is an op of another package"),
        (
            "1.13/trained",
            WEIGHTS,
            lambda p: p.write_text("version https://git-lfs"),
            "git lfs pull",
        ),
        ("1.13/frozen.pb", "", cut_short, "no whole GraphDef"),
        ("2.4/lstm.h5", "", cut_short, "cut short"),
        ("2.4/lstm.h5", "", lambda p: p.write_text("<!DOCTYPE html>"), "a web page"),
        ("2.22/lstm.keras", "", cut_short, "cut short"),
    ],
)
def test_a_file_that_cannot_load_gets_its_real_cause(cli, tmp_path, name, part, damage, cause):
    path = tmp_path / Path(name).name
    (shutil.copytree if part else shutil.copy)(OLD / name, path)
    damage(path / part)
    code, _, errors = cli("check", path)
    assert code == 2 and cause in errors


def test_a_layer_of_the_users_own_is_named(cli, tmp_path):
    class Mine(tf.keras.layers.Identity):
        pass

    tf.keras.Sequential([tf.keras.Input([2]), Mine()]).save(tmp_path / "m.keras")
    assert "your own class or function, Mine" in cli("check", tmp_path / "m.keras")[2]


def test_a_frozen_graph_with_odd_names_and_several_results(tmp_path):
    with tf.Graph().as_default() as graph:
        a, b = (v1.placeholder(tf.float32, [6], name) for name in ("in/z", "inB"))
        tf.group(tf.math.top_k(a - 2 * b, 2, name="best").values)
    (tmp_path / "m.pb").write_bytes(graph.as_graph_def().SerializeToString())
    result = lockstep.check_model(tmp_path / "m.pb", backends=["tflite"])
    assert result.agrees and "Outputs: best, best:1" in str(result)
    session = lockstep.Session(lockstep.load_model(tmp_path / "m.pb"), ["tf"])
    given = {"inB": np.ones(6, np.float32), "in/z": np.arange(6, dtype=np.float32)}
    assert session.call("predict", **given).outputs["tf"]["best"].tolist() == [3, 2]
