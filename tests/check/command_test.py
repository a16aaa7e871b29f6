import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from lockstep import console
from lockstep.backends import Program
from lockstep.sources import opening
from lockstep.sources.tensorflow.lowering import lower

layers = tf.keras.layers


def classifier(seed=0):
    tf.keras.utils.set_random_seed(seed)
    return tf.keras.Sequential(
        [tf.keras.Input([8], name="x"), layers.Dense(32, "relu"), layers.Dense(10)]
    )


class Embed(tf.Module):
    def __init__(self):
        self.table = tf.Variable(np.arange(36, dtype=np.float32).reshape(12, 3))

    @tf.function(
        input_signature=[{"ids": tf.TensorSpec([None], tf.int32), "gain": tf.TensorSpec([])}]
    )
    def lookup(self, batch):
        return tf.gather(self.table, batch["ids"]) * batch["gain"]


@pytest.fixture
def saved(tmp_path):
    module = Embed()
    tf.saved_model.save(module, str(tmp_path / "embed"))
    return tmp_path / "embed"


@pytest.fixture
def check(check_json):
    def run(*arguments):
        code, result = check_json(*arguments)
        return code, result["functions"]

    return run


def verdicts(functions):
    return {
        f: {b: (c["verdict"], c["calls_compared"]) for b, c in row.items()}
        for f, row in functions.items()
    }


def test_a_saved_model_gets_usable_indices_and_is_left_untouched(check, saved):
    before = sorted(saved.rglob("*"))
    code, functions = check(saved, "--edge_values")
    # Six samples of two indices reach the table's 12 rows, and six more have the edge values.
    assert (code, verdicts(functions)) == (0, {"lookup": {"iree_interpreter": ("agrees", 12)}})
    assert sorted(saved.rglob("*")) == before


def test_a_tf1_model(check, tf1_model):
    assert verdicts(check(tf1_model)[1]) == {"serving_default": {"iree_interpreter": ("agrees", 2)}}


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_keras_file_and_its_lambdas(check, cli, tmp_path, suffix):
    path = tmp_path / f"model{suffix}"
    classifier().save(path)
    assert check(path, "--shape=x=3,8", "--samples=1")[0] == 0
    path.write_bytes(path.read_bytes()[:900])
    code, _, errors = cli("check", path)
    assert code == 2 and "Cannot load" in errors
    tf.keras.Sequential(
        [tf.keras.Input([2]), layers.Lambda(lambda x: x + 1, output_shape=(2,))]
    ).save(path)
    code, _, errors = cli("check", path)
    assert code == 2 and "--allow_code" in errors


@pytest.mark.slow
def test_a_class_that_fails_is_located_and_becomes_a_test(cli, python, root, tmp_path):
    (tmp_path / "x.json").write_text("[3, 14, -2, 10]")
    model = f"{root}/examples/disagreement_test.py:Energy"
    test = tmp_path / "energy_test.py"
    code, output, _ = cli(
        "check", model, f"--inputs={tmp_path}/x.json", "--locate", f"--write_test={test}"
    )
    assert code == 1
    assert "FAILS: mismatch" in output and 'Abs "Abs" at' in output
    code, output = python(test)
    assert code == 1 and "[1]     60   -60" in output


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        (["--functions=lokup"], "Did you mean 'lookup'"),
        (["--range", "ids=50,60"], "Set --range="),
        (["--range=idz=0,1"], "Unknown input 'idz'"),
        (["--shape=ids=2,2"], "which is i32[?]"),
        (["--inputs=nowhere.npz"], "--inputs takes"),
        (["--target_backends=tf"], "Select a backend"),
    ],
)
def test_bad_input_exits_2(cli, saved, arguments, complaint):
    code, _, errors = cli("check", saved, *arguments)
    assert code == 2 and complaint in errors


def test_what_is_no_model_exits_2(cli, tmp_path, saved):
    assert "Did you mean" in cli("check", tmp_path / "embed/..", "--artifacts_dir=/tmp")[2]
    assert "never writes" in cli("check", saved, f"--artifacts_dir={saved}/out")[2]
    (saved / "saved_model.pb").write_bytes(b"\x08\x01\x12\xff")
    assert cli("check", saved)[0] == cli("check", tmp_path / "nothing")[0] == 2


def to_tflite(model, path, int8=False):
    model.export(path.with_suffix(""), verbose=False)
    converter = tf.lite.TFLiteConverter.from_saved_model(
        str(path.with_suffix("")), ["serving_default"]
    )
    if int8:
        data = np.random.default_rng(0).uniform(-1, 1, [50, 1, 8]).astype(np.float32)
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.representative_dataset = lambda: ([x] for x in data)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type = converter.inference_output_type = tf.int8
    path.write_bytes(converter.convert())
    return f"--candidate={path}"


@pytest.mark.parametrize("int8", [False, True])
def test_a_tflite_file_from_other_weights_is_caught(check, tmp_path, int8):
    classifier().save(source := tmp_path / "model.keras")
    assert check(source, to_tflite(classifier(1), tmp_path / "wrong.tflite", int8))[0] == 1
    right = to_tflite(classifier(), tmp_path / "right.tflite", int8)
    code, functions = check(source, right, "--samples=10")
    cell = functions["predict"]["candidate"]
    assert (code, cell["calls_compared"]) == (0, 10)
    if int8:
        assert 20 < cell["snr_db"] < 60 and cell["top_k_agreement"] > 0.8
        assert check(source, right, "--min_snr=70")[0] == 1
        assert check(source, right, "--atol=1e-6")[0] == 1


def test_a_vmfb_file(check, cli, saved, tmp_path):
    model = opening.build("m", Embed, ())
    call = model.bind("lookup", [{"ids": [0, 1], "gain": 1.0}], {})

    text = lower(call.program, [*call.args, call.initial["table"]]).text
    path = tmp_path / "model.vmfb"
    compiler = Path(sys.executable).with_name("iree-compile")
    flags = "--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=vmvx"
    arguments = saved, f"--candidate={path}", "--shape=ids=2"
    for error, code in ((0, 0), (1, 1)):
        source = Program("", (), (), text, {2: call.initial["table"] + error}).stablehlo
        subprocess.run([compiler, "-", *flags, "-o", path], input=source, text=True, check=True)
        assert check(*arguments)[0] == code
    assert "Did you mean 'main'" in cli("check", *arguments, "--candidate_function=mian")[2]
    path.write_bytes(path.read_bytes()[:300])
    assert cli("check", *arguments)[0] == 2


def test_a_signature_that_adds_to_a_function_is_compared(check, tmp_path):
    module = tf.Module()
    module.f = tf.function(lambda x: x * 2, input_signature=[tf.TensorSpec([2])], autograph=False)
    more = tf.function(
        lambda x: module.f(x) + 1, input_signature=[tf.TensorSpec([2])], autograph=False
    )
    tf.saved_model.save(module, str(tmp_path / "m"), {"same": module.f, "more": more, "f": more})
    assert sorted(check(tmp_path / "m")[1]) == ["f", "more", "signature_f"]


@pytest.mark.parametrize("nest", [list, lambda inputs: dict(zip("ba", inputs, strict=True))])
def test_keras_inputs_go_by_their_names(check, tmp_path, nest):
    zeta, alpha = tf.keras.Input([2], name="zeta"), tf.keras.Input([3], name="alpha")
    model = tf.keras.Model(nest([zeta, alpha]), layers.Concatenate()([zeta, alpha]))
    model.save(tmp_path / "m.keras")
    candidate = to_tflite(model, tmp_path / "m.tflite")
    np.savez(tmp_path / "in.npz", alpha=np.ones([1, 3]), zeta=np.zeros([1, 2]))
    for source in ("m.keras", "m"):
        assert check(tmp_path / source, candidate, f"--inputs={tmp_path}/in.npz")[0] == 0


def test_write_test_overwrites_no_inputs(cli, root, tmp_path):
    (kept := tmp_path / "a_test_inputs.npz").write_text("mine")
    model = root / "examples" / "first_test.py:Dense"
    code, _, errors = cli("check", model, "--write_test", tmp_path / "a_test.py")
    assert (code, f"{kept} exists" in errors, kept.read_text()) == (2, True, "mine")


def test_a_vmfb_for_another_cpu_is_bad_input(cli, saved, tmp_path):
    other = "x86_64" if platform.machine() == "aarch64" else "aarch64"
    source = "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> {"
    source += "%y = stablehlo.abs %x : tensor<2xf32>\nreturn %y : tensor<2xf32> }"
    command = [Path(sys.executable).with_name("iree-compile"), "-", "-o", tmp_path / "arm.vmfb"]
    command += [
        "--iree-hal-target-backends=llvm-cpu",
        f"--iree-llvmcpu-target-triple={other}-linux-gnu",
    ]
    subprocess.run(command, input=source, text=True, check=True)
    code, _, errors = cli("check", saved, f"--candidate={tmp_path}/arm.vmfb")
    assert code == 2 and f"compiled for another CPU, {other}" in errors


def test_stablehlo_inside_a_saved_model_gets_no_warning(check, tmp_path):
    text = "module @m { func.func public @main(%x: tensor<2xf32>) -> tensor<2xf32> {"
    text += "%y = stablehlo.tanh %x : tensor<2xf32>\nreturn %y : tensor<2xf32> } }"
    facts = {"version": 9, "Tout": [tf.float32], "Sout": [[2]], "platforms": ["CPU"]}
    module = tf.Module()
    module.f = tf.function(
        lambda x: xla.call_module([x], module=text, **facts)[0],
        [tf.TensorSpec([2])],
        autograph=False,
    )
    tf.saved_model.save(module, str(tmp_path / "m"))
    code, functions = check(tmp_path / "m", "--target_backends=tf_xla", "--strict")
    assert code == 0 and not functions["f"]["tf_xla"]["warnings"]


def test_a_long_step_says_what_it_waits_for(cli, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(console, "SILENT_SECONDS", 0.1)
    real, log = Path(sys.executable).with_name("iree-compile"), console.progress._log
    said = tmp_path / "said"
    (slow := tmp_path / "iree-compile").write_text(
        f'#!/bin/sh\ncase "$1" in *.mlir) until [ -e {said} ]; do sleep 0.1; done;; esac\n'
        f'exec {real} "$@"\n'
    )
    slow.chmod(0o755)

    def log_and_let_it_go_on(text):
        log(text)
        if "is compiling" in text:
            said.touch()

    monkeypatch.setattr(console.progress, "_log", log_and_let_it_go_on)
    code, _, errors = cli("check", saved, "--samples=1", f"--iree_compile={slow}")
    assert code == 0 and "s: iree_interpreter is compiling" in errors
