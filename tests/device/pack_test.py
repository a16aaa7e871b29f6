"""A pack goes to a device that has no Python, and its outputs come back."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import lockstep
from lockstep.backends.iree.compiler import installed
from lockstep.cli.main import main


class Net(tf.Module):
    def __init__(self):
        self.w = tf.Variable(np.random.default_rng(1).normal(size=(8, 6)).astype(np.float32))
        self.total = tf.Variable(tf.zeros([3]))

    @tf.function(input_signature=[tf.TensorSpec([4, 8], name="x")])
    def predict(self, x):
        logits = tf.tanh(x @ self.w / 3)
        return {"logits": logits, "positive": x > 0}

    @tf.function(input_signature=[tf.TensorSpec([4, 8], name="x")])
    def logits(self, x):
        return self.predict(x)["logits"]

    @tf.function(input_signature=[tf.TensorSpec([3]), tf.TensorSpec([], tf.uint8)])
    def add_up(self, x, n):
        return tf.cast(self.total.assign_add(x), tf.bfloat16), n + 200


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    module, folder = Net(), tmp_path_factory.mktemp("net") / "model"
    names = "predict", "logits", "add_up"
    tf.saved_model.save(module, folder, signatures={name: getattr(module, name) for name in names})
    return folder


def run_on_device(pack, tool):
    """In another folder, and with no Python on PATH."""
    device, tools = shutil.copytree(pack, pack.with_name("the device")), pack.with_name("bin")
    tools.mkdir()
    for name in ("rm", "mkdir", "dirname", "readlink"):
        (tools / name).symlink_to(shutil.which(name))
    subprocess.run(["/bin/sh", device / "run.sh", tool], env={"PATH": tools}, check=True)
    shutil.copytree(device / "outputs", pack / "outputs", dirs_exist_ok=True)


def outputs_of(pack, sample=0):
    manifest = json.loads((pack / "pack.json").read_text())
    return [pack / tensor["raw"] for tensor in manifest["samples"][sample]["outputs"]]


def test_a_pack_goes_round_through_aarch64_right_and_wrong(model, arm64, cli, tmp_path):
    pack = tmp_path / "pack"
    flags = "--target_backends=iree_llvmcpu_arm64", "--functions=predict"
    assert cli("pack", model, f"--out={pack}", *flags)[0] == 0
    assert b"embedded-elf-arm_64" in (pack / "module.vmfb").read_bytes()
    run_on_device(pack, arm64 / "bin" / "iree-run-module")
    assert cli("check", f"--recorded={pack}")[0] == 0
    values = np.fromfile(path := outputs_of(pack, 1)[0], np.float32)
    values[7] += 1e-3
    values.tofile(path)
    code, out, _ = cli("check", model, f"--recorded={pack}")
    assert code == 1 and "1 of 24 values differ" in out and "[1, 1]" in out


@pytest.fixture(scope="module")
def returned(model, tmp_path_factory):
    pack = tmp_path_factory.mktemp("returned") / "pack"
    flags = "--target_backends=iree_llvmcpu", "--samples=3", "--iree_weights=argument"
    assert main(["pack", str(model), f"--out={pack}", "--functions=predict,add_up", *flags]) == 0
    run_on_device(pack, installed("iree-run-module"))
    return pack


@pytest.fixture
def pack(returned, tmp_path):
    return shutil.copytree(returned, tmp_path / "pack")


def test_variables_carry_over_on_the_device(pack, model):
    result = lockstep.check_model(model, recorded=pack / "outputs")
    assert result.agrees
    # The integer of add_up may be a length, so it gets eight further samples.
    assert [row["candidate"].compared for row in result.table.values()] == [3, 11]
    shutil.copy(outputs_of(pack, 4)[0], outputs_of(pack, 5)[0])
    assert not lockstep.check_model(model, recorded=pack).agrees


def test_an_output_may_be_a_npy_file_whose_shape_is_then_judged(pack, cli):
    raw = outputs_of(pack)[0]
    values = np.fromfile(raw, np.float32)
    np.save(raw.with_suffix(".npy"), values.reshape(6, 4))
    assert "differs from the .npy file" in cli("check", f"--recorded={pack}")[2]
    raw.unlink()
    assert cli("check", f"--recorded={pack}")[0] == 1
    np.save(raw.with_suffix(".npy"), values.reshape(4, 6).astype(">f4"))
    assert cli("check", f"--recorded={pack}")[0] == 0


def as_npy(path, change):
    np.save(path.with_suffix(".npy"), np.fromfile(path, np.float32))
    path.unlink()
    change(path.with_suffix(".npy"))


def cut(path):
    path.write_bytes(path.read_bytes()[:-4])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.unlink(), ".bin is missing"),
        (cut, ".bin is cut short: it has 92 bytes"),
        (lambda path: path.write_bytes(bytes(200)), ".bin is too long"),
        (lambda path: path.rename(path.with_name(f"0123abcd{path.name[8:]}")), "another pack"),
        (lambda path: as_npy(path, cut), ".npy is cut short"),
        (lambda path: as_npy(path, lambda own: np.save(own, [{}])), ".npy is cut short or damaged"),
    ],
    ids=["missing", "short", "long", "another pack", "short npy", "pickle"],
)
def test_an_output_that_is_no_use_is_refused_by_name(pack, cli, damage, words):
    damage(path := outputs_of(pack, 2)[0])
    code, _, errors = cli("check", f"--recorded={pack}")
    assert code == 2 and words in errors and path.stem[8:] in errors


def test_a_pack_that_has_changed_is_refused(pack, cli, tmp_path):
    def refusal(*more):
        code, _, errors = cli("check", f"--recorded={pack}", *more)
        assert code == 2
        return errors

    assert "packed from another model" in refusal(pack / "module.vmfb")
    assert "--inputs does not go with --recorded" in refusal("--inputs=x.npy")
    np.save(pack / "inputs" / "0001-0.npy", np.zeros((4, 8), np.float32))
    assert "an input has changed: inputs/0001-0.npy" in refusal()
    text = (pack / "pack.json").read_text()
    for old, new, words in (
        ('"raw": "outputs/', '"raw": "../', "is damaged"),
        ('"format_version": 1', '"format_version": 2', "Upgrade Lockstep"),
    ):
        (pack / "pack.json").write_text(text.replace(old, new))
        assert words in refusal()
    assert "exists" in cli("pack", "model", f"--out={pack}")[2]


def test_a_quantised_file_gets_its_own_types_and_is_judged_by_quality(model, cli, tmp_path):
    data = np.random.default_rng(0).normal(size=(16, 4, 8)).astype(np.float32)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(model), signature_keys=["logits"])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([x] for x in data)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    (file := tmp_path / "int8.tflite").write_bytes(converter.convert())
    (inputs := tmp_path / "inputs").mkdir()
    for number, x in enumerate(data):
        np.save(inputs / f"{number}.npy", x)
    pack = tmp_path / "pack"
    flags = f"--candidate={file}", "--functions=logits", f"--inputs={inputs}", f"--out={pack}"
    assert cli("pack", model, *flags)[0] == 0

    def run_app(shift):
        app = Interpreter(str(pack / "model.tflite"))
        app.allocate_tensors()
        for sample in json.loads((pack / "pack.json").read_text())["samples"]:
            (given,), (made,) = sample["inputs"], sample["outputs"]
            app.set_tensor(given["tensor_index"], np.load(pack / given["npy"]))
            app.invoke()
            (app.get_tensor(made["tensor_index"]) >> shift).tofile(pack / made["raw"])
        return cli("check", f"--recorded={pack}")

    code, out, _ = run_app(0)
    assert code == 0 and "int8" in out and "dB" in out
    assert cli("check", f"--recorded={pack}", "--min_snr=80")[0] == 1
    assert run_app(1)[0] == 1


def test_a_shipped_module_is_read_for_its_entry_point_and_takes_complex_values(cli, tmp_path):
    double = tf.function(lambda z: z + z).get_concrete_function(tf.TensorSpec([3], tf.complex64))
    tf.saved_model.save(tf.Module(), model := tmp_path / "model", {"double": double})
    first, pack = tmp_path / "first", tmp_path / "pack"
    assert cli("pack", model, f"--out={first}", "--target_backends=iree_llvmcpu")[0] == 0
    assert cli("pack", model, f"--out={pack}", f"--candidate={first / 'module.vmfb'}")[0] == 0
    run_on_device(pack, installed("iree-run-module"))
    assert cli("check", f"--recorded={pack}")[0] == 0
    (junk := tmp_path / "junk.vmfb").write_text("hello")
    assert "cannot load" in cli("pack", model, f"--out={first}2", f"--candidate={junk}")[2]
