"""Quantised and converted files: the fair bar, the layer at fault, metrics and the remedy."""

import functools
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf2onnx

import lockstep
from lockstep.compare.quality import Quality, Thresholds

SPEC = [tf.TensorSpec([1, 8, 8, 3], name="x")]


class Net(tf.Module):
    def __init__(self, scale=1.0, activation=tf.nn.relu, dead=()):
        random = np.random.default_rng(0)

        def weights(*shape):
            return random.standard_normal(shape, np.float32) / np.float32(
                np.prod(shape[:-1]) ** 0.5
            )

        self.kernel, self.bias = tf.Variable(weights(3, 3, 3, 48)), tf.Variable(weights(1, 48)[0])
        self.middle, self.last = (
            tf.Variable(weights(48, 64) * scale * ~np.isin(np.arange(64), dead)),
            tf.Variable(weights(64, 20)),
        )
        self.activation = activation

    @tf.function(input_signature=SPEC, autograph=False)
    def predict(self, x):
        with tf.name_scope("stem"):
            x = tf.nn.relu(tf.nn.conv2d(x, self.kernel, 2, "SAME") + self.bias)
            x = tf.reshape(x, [16, 48])
        with tf.name_scope("middle"):
            x = self.activation(x @ self.middle)
        return tf.matmul(x, self.last, name="head")


def samples(count=8, seed=0):
    return list(np.random.default_rng(seed).standard_normal([count, 1, 8, 8, 3], np.float32))


@functools.cache
def converted(kind, calibration_scale=1, **fault):
    model = Net(**fault)
    if kind == "onnx":
        return tf2onnx.convert.from_function(model.predict, SPEC, 18)[0].SerializeToString()
    function = model.predict.get_concrete_function()
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] * (kind != "float")
    converter.target_spec.supported_types = [tf.float16] * (kind == "float16")
    if kind in ("int8", "int16"):
        scaled = [[x * np.float32(calibration_scale)] for x in samples(100, 1)]
        converter.representative_dataset = lambda: iter(scaled)
    if kind == "int16":
        ops = tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        converter.target_spec.supported_ops = [ops]
    return converter.convert()


@pytest.fixture
def file(tmp_path):
    def write(kind, **fault):
        path = (
            tmp_path / f"{kind}{len(os.listdir(tmp_path))}.{'onnx' if kind == 'onnx' else 'tflite'}"
        )
        path.write_bytes(converted(kind, **fault))
        return path

    return write


def check(candidate, model=None, **options):
    options = {"inputs": samples(), "layers": True, **options}
    return lockstep.check_model(model or Net(), candidate=candidate, **options)


def cell(result):
    (row,) = result.to_json()["functions"].values()
    return row["candidate"]


def causes(result):
    return " ".join(text for layer in result.layers for text in layer["causes"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["float", "onnx", "float16", "dynamic", "int8", "int16"])
def test_an_honest_file_passes_and_one_wrong_layer_is_named(file, kind):
    honest = check(file(kind))
    assert honest.agrees and not honest.at_fault and not cell(honest)["warnings"]
    assert ("within quantisation error" in str(honest)) == (kind not in ("float", "onnx"))
    assert [layer["name"] for layer in honest.layers][-1] == "head"

    wrong = check(file(kind, scale=1.05))
    assert wrong.failed and wrong.at_fault[0].startswith("middle/"), wrong
    assert "weights that differ from the model's: middle is off by 5" in causes(wrong)
    assert re.search(r"layers_test.py:\d+\n +x = self.activation", str(wrong))
    (head,) = (
        layer
        for layer in wrong.layers[::-1][:2]
        if layer["op"] != "DEQUANTIZE" and layer["name"] == "head"
    )
    assert head["local_snr_db"] > head["snr_db"] + 6


@pytest.mark.parametrize("kind", ["float", "onnx"])
def test_a_missing_op_is_not_blamed_on_the_next_layer(file, kind):
    result = check(file(kind, activation=tf.identity))
    assert result.at_fault == ["middle/Relu"] and "with no Relu after it" in causes(result)


@pytest.mark.parametrize("scale, cause", [(0.2, "clipping"), (30, "a range wasted on outliers")])
def test_a_bad_calibration_fails_and_says_why(file, scale, cause):
    result = check(file("int8", calibration_scale=scale))
    assert result.failed and cause in causes(result)


def test_a_fault_of_xnnpack_alone_is_called_that(tmp_path):
    module = tf.Module()
    module.f = tf.function(lambda x: tf.exp(x * 2), [tf.TensorSpec([3])], autograph=False)
    functions = [module.f.get_concrete_function()]
    path = tmp_path / "exp.tflite"
    path.write_bytes(tf.lite.TFLiteConverter.from_concrete_functions(functions, module).convert())
    result = check(path, module, inputs=[np.float32([0, np.nan, 1])])
    if result.agrees:
        pytest.skip("On this CPU, XNNPACK's exp keeps NaN.")
    assert result.at_fault == ["Exp"] and "The result is right without XNNPACK" in str(result)


def test_a_poor_file_bundles_its_worst_sample_and_locate_names_the_layer(file, cli):
    inputs = samples()
    inputs[5] = inputs[5] * 3
    result = check(file("float16", scale=1.05), inputs=inputs, layers=False)
    facts = cell(result)
    assert 20 < facts["snr_db"] < 30 < 50 < facts["min_snr_db"]
    assert facts["worst_samples"][0]["name"] == "sample 6"
    assert cli("replay", facts["bundle"])[0] == 1
    code, output, _ = cli("locate", facts["bundle"])
    assert code == 1 and "middle/Relu (FULLY_CONNECTED) at" in output
    assert check(file("float16", scale=1.05), min_snr=20, layers=False).agrees


def test_each_metric_can_be_a_threshold(file, cli):
    path, inputs = file("int8"), samples(4)
    net = Net()
    labels = np.concatenate([net.predict(x).numpy().argmax(-1) for x in inputs])
    labels[:8] = (labels[:8] + 1) % 20
    run = functools.partial(check, path, inputs=inputs, labels=labels, layers=False, min_snr=10)
    facts = cell(run(min_cosine=0.99, max_kl=0.01, min_accuracy=0.7, max_accuracy_drop=0.1))
    assert facts["verdict"] == "agrees" and facts["reference_accuracy"] == 56 / 64
    for flag, value in {"min_cosine": 0.999999, "max_kl": 1e-9, "min_accuracy": 0.9}.items():
        result = run(**{flag: value})
        assert result.failed and f"misses --{flag}=" in str(result)
        assert flag == "min_accuracy" or cli("replay", cell(result)["bundle"])[0] == 1
    with pytest.raises(lockstep.UsageError, match="has 63 labels, and sample 4 needs more"):
        run(labels=labels[1:])


def test_metrics_have_their_usual_values():
    quality = Quality(Thresholds())
    quality.add("out", np.log([[0.5, 0.5], [0.9, 0.1]]), np.log([[0.25, 0.75], [0.9, 0.1]]))
    assert quality.mean("kl") == pytest.approx((0.5 * np.log(2) + 0.5 * np.log(2 / 3)) / 2)
    quality = Quality(Thresholds())
    quality.add("out", np.array([[3.0, 4.0]]), np.array([[8.0, 6.0]]), np.array([1]))
    assert quality.mean("cosine") == pytest.approx(0.96)
    assert (quality.mean("accuracy"), quality.mean("reference")) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "reference, kind", [("float", "int8"), ("onnx", "float"), ("float", "onnx")]
)
def test_a_converted_file_can_be_the_reference(file, cli, reference, kind):
    honest = lockstep.check_model(file(reference), candidate=file(kind), inputs=samples())
    assert honest.agrees
    wrong = check(file(kind, scale=1.3), file(reference))
    assert wrong.failed and "middle" in wrong.at_fault[0]
    assert cli("locate", cell(wrong)["bundle"])[0] == 1


@pytest.mark.slow
def test_a_bad_candidate_gets_one_message(file, cli, tmp_path, root):
    tf.saved_model.save(net := Net(), str(tmp_path / "m"), net.predict)
    dense = root / "examples" / "first_test.py:Dense"
    for name, data, model, message in (
        ("cut.tflite", converted("int8")[:900], "m", "damaged or cut short"),
        ("cut.onnx", converted("onnx")[:900], "m", "damaged or cut short"),
        ("empty.onnx", b"", "m", "it is empty"),
        ("other.onnx", converted("float"), "m", "it is a TFLite model"),
        ("other.tflite", converted("onnx"), "m", "it is an ONNX model"),
        ("net.tflite", converted("float"), dense, "made from another model"),
        ("net.onnx", converted("onnx"), dense, "made from another model"),
    ):
        (tmp_path / name).write_bytes(data)
        code, output, errors = cli("check", tmp_path / model, "--candidate", tmp_path / name)
        assert (code, output) == (2, "") and message in errors, name


@pytest.mark.slow
def test_a_missing_extra_says_what_to_install(file, python, tmp_path, root):
    (tmp_path / "onnxruntime.py").write_text("raise ImportError('No module named onnxruntime')")
    dense = root / "examples" / "first_test.py:Dense"
    code, output = python(
        "-m", "lockstep", "check", dense, "--candidate", file("onnx"), PYTHONPATH=tmp_path
    )
    assert code == 2 and "pip install onnxruntime tf2onnx" in output and "Traceback" not in output


def test_a_file_whose_order_differs_from_its_signature_gets_a_warning(tmp_path):
    module, spec = tf.Module(), [tf.TensorSpec([2], name=name) for name in ("z", "a")]
    module.f = tf.function(lambda z, a: z - a, spec, autograph=False)
    swapped = tf.function(lambda a, z: z - a, spec[::-1], autograph=False)
    tf2onnx.convert.from_function(swapped, spec[::-1], output_path=str(tmp_path / "m.onnx"))
    result = lockstep.check_model(module, candidate=tmp_path / "m.onnx", strict=True)
    assert result.agrees and "the file's inputs are (a, z), and the signature's are (z, a)" in str(
        result
    )


def test_quantize_calibrates_on_the_runs_inputs(tmp_path):
    tf.saved_model.save(net := Net(), str(tmp_path / "m"), net.predict)
    one = lockstep.compare_backends(net.predict, samples(1)[0], backends=["small"])
    assert one.agrees and "within quantisation error" in str(one)
    assert "calibrated on only 1 sample" in one.warnings[0]
    run = functools.partial(lockstep.check_model, tmp_path / "m", backends=["small"], strict=True)
    result = run(inputs=[50 * x for x in samples(100)])
    assert result.agrees and "within quantisation error" in str(result)
    result = run()
    assert (
        not result.agrees and "generated inputs" in str(result) and "only 2 samples" in str(result)
    )


@pytest.mark.slow
def test_bench_and_write_test_take_a_candidate(file, cli, python, tmp_path):
    tf.saved_model.save(net := Net(), str(tmp_path / "m"), net.predict)
    path = file("int8")
    code, output, _ = cli("bench", tmp_path / "m", "--candidate", path, "--seconds=0")
    assert code == 0 and "candidate" in output
    assert (
        cli("check", tmp_path / "m", "--candidate", path, "--write_test", tmp_path / "a_test.py")[0]
        == 0
    )
    assert python("a_test.py")[0] == 0
    path.write_bytes(converted("int8", scale=1.3))
    code, output = python("a_test.py")
    assert code == 1 and "that rounding to int8 explains" in output


def test_onnxruntime_is_a_backend():
    net = Net()
    assert lockstep.compare_backends(net.predict, samples(1)[0], backends=["onnxruntime"]).agrees
    result = lockstep.compare_backends(tf.nn.gelu, np.float32([1, 2]), backends=["onnxruntime"])
    assert result.failed == {"onnxruntime": "compile"} and "no conversion for Erfc" in str(result)
    result = lockstep.compare_backends(
        lambda: net.bias.assign_add(net.bias), backends=["onnxruntime"]
    )
    assert result.failed == {"onnxruntime": "compile"} and "ONNX has no variables" in str(result)
    small = np.linspace(-20, 2, 50, dtype=np.float32)
    assert lockstep.compare_backends(tf.sigmoid, small, backends=["onnxruntime"]).agrees


@pytest.mark.slow
def test_from_a_bad_int8_file_to_a_good_one(root, tmp_path, python):
    """Runs the commands of docs/guides/quantised.md, and then the lines that the remedy prints."""
    shutil.copytree(root / "examples", tmp_path / "examples")
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    page, codes, printed = (root / "docs/guides/quantised.md").read_text(), [], ""
    for command, shown in re.findall(r"```console\n\$ ((?:.*\\\n)*.*)\n([^`]*)```", page):
        done = subprocess.run(
            command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        codes.append(done.returncode)
        printed += done.stdout
        # The figures depend a little on the CPU.
        own = re.sub(r"[-\d.e+]*\d|exact| +", "", done.stdout)
        for line in shown.splitlines():
            assert re.sub(r"[-\d.e+]*\d|exact| +", "", line.partition("...")[0]) in own, line
    assert codes == [0, 1, 0]

    lines = textwrap.dedent(printed.partition("These lines make it:\n\n")[2].partition("\n\n")[0])
    (tmp_path / "good.tflite").unlink()
    start = "import tensorflow as tf\nfrom examples.int8_attention import samples\n"
    assert python("-c", start + lines)[0] == 0
    inputs = f"{tmp_path}/examples/int8_attention.py:samples"
    result = lockstep.check_model(
        tmp_path / "classifier", candidate=tmp_path / "good.tflite", inputs=inputs, min_snr=20
    )
    assert result.agrees


@pytest.mark.parametrize("kind", ["float", "int8"])
def test_a_unit_that_is_always_zero_is_named(file, kind):
    assert check(file(kind, dead=(5,))).at_fault[0] == "middle/Relu"


def test_an_honest_int8_file_passes_on_generated_inputs(file):
    path = file("int8")
    assert all(lockstep.check_model(Net(), candidate=path, seed=seed).agrees for seed in range(3))


def test_a_few_values_are_no_reason_to_pass_and_an_unmeasured_threshold_is_an_error(tmp_path):
    def regressor(seed):
        module, w = tf.Module(), np.random.default_rng(seed).standard_normal([8, 1], np.float32)
        module.f = tf.function(lambda x: x @ w + 1000, [tf.TensorSpec([1, 8])], autograph=False)
        return module

    other = regressor(1)
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [other.f.get_concrete_function()], other
    )
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([x[0, 0, :, :1].T.copy()] for x in samples(50))
    (path := tmp_path / "m.tflite").write_bytes(converter.convert())
    assert lockstep.check_model(regressor(0), candidate=path, seed=0).failed
    assert not lockstep.check_model(regressor(0), candidate=path, samples=1, strict=True).agrees
    with pytest.raises(lockstep.UsageError, match="--min_top_k needs a float output"):
        lockstep.check_model(other, candidate=path, min_top_k=1)


def test_several_inputs_of_mixed_shapes_can_be_calibrated(tmp_path):
    module, specs = Net(), [tf.TensorSpec([None, 32], name=name) for name in "ab"]
    module.f = tf.function(lambda a, b: tf.concat([a, b], 1) @ module.last, specs, autograph=False)
    tf.saved_model.save(module, str(tmp_path / "m"), module.f)
    random = np.random.default_rng(0)
    inputs = [tuple(random.uniform(-1, 1, [2, rows, 32])) for rows in (8, 8, 8, 1)]
    assert lockstep.check_model(tmp_path / "m", functions="f", backends=["small"], inputs=inputs)


def test_a_reference_file_gives_the_range_of_its_indices(tmp_path):
    table, path = tf.keras.layers.Embedding(50, 4), tmp_path / "m.onnx"
    table.build(None)
    function = tf.function(lambda ids: table(ids), autograph=False)
    tf2onnx.convert.from_function(
        function, [tf.TensorSpec([1, 6], tf.int32)], output_path=str(path)
    )
    result = lockstep.check_model(path, candidate=path)
    assert result.agrees and "0 to 49" in str(result)
