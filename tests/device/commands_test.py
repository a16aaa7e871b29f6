"""Lockstep's commands through a launcher, on aarch64, and with a delegate."""

import dataclasses
import json
import os
import re

import numpy as np
import pytest
import tensorflow as tf

import lockstep
from lockstep.backends import registry
from lockstep.errors import UsageError
from lockstep.settings import resolve

X = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)


class Net(tf.Module):
    def __init__(self):
        self.w = tf.Variable(np.random.default_rng(1).normal(size=(8, 8)).astype(np.float32))

    @tf.function(input_signature=[tf.TensorSpec([4, 8])])
    def predict(self, x):
        return tf.nn.softmax(tf.add(tf.tanh(x @ self.w), x, name="residual"))


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    folder = tmp_path_factory.mktemp("net")
    tf.saved_model.save(module := Net(), folder / "model", signatures=module.predict)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / "model"))
    (folder / "model.tflite").write_bytes(converter.convert())
    return folder / "model"


def buried_pow(x):
    return tf.tanh(tf.pow(x * 2, tf.abs(x) + 1)) + 1


@pytest.mark.slow
def test_a_real_bug_is_located_and_reduced_through_ssh(board, ssh, cli):
    board.configure(via=ssh)
    result = lockstep.compare_backends(buried_pow, np.float32([-1, 2]), backends=[board.spec])
    assert result.failed == {"board": "mismatch"}
    bundle = result.save(board.folder / "bundle")
    device = json.loads((bundle / "bundle.json").read_text())["backends"]["board"]["device"]
    assert f"on {os.uname().nodename} ({os.uname().machine}" in device
    assert re.search(r'Pow "Pow"', cli("locate", bundle)[1])
    board.plant("cut", "down", 1000)  # A link that drops during the search changes nothing.
    assert "Pow" in cli("reduce", bundle)[1] and not (board.folder / "fault").exists()
    report = (bundle / "reduced" / "report.md").read_text()
    assert f"reproduce.sh was not run. It is for {device}" in report


@pytest.mark.slow
def test_dumps_and_the_audit_work_through_a_launcher(board):
    board.configure()
    module = Net()
    (board.folder / "dump.json").write_text('{"path": "dumps"}')
    result = lockstep.compare_backends(
        module.predict, X, backends=[board.spec], audit=True, dump_config=board.folder / "dump.json"
    )
    assert result.agrees
    assert list((board.folder / "dumps").glob("**/board/**/*Tanh*"))


def test_layers_of_a_shipped_file_are_measured_on_the_device(board, net, cli, delegate):
    board.configure("tflite", delegate=delegate)
    with (board.folder / "lockstep.toml").open("a") as file:
        file.write("delegate_options = { offset = 0.5 }\n")
    flags = f"--candidate={net}.tflite", "--candidate_on=board", "--layers", "--json"
    code, out, _ = cli("check", net, *flags, "--write_test=own_test.py")
    assert "candidate_on='board'" in (board.folder / "own_test.py").read_text()
    assert "libadd.so took 1 of" in out and '"layers"' in out
    assert code == 0  # Softmax hides an offset, and the layer still shows it.
    (row,) = (row for row in find(json.loads(out), "layers") if row["op"] == "ADD")
    assert row["local_snr_db"] < 20


def find(data, key):
    if isinstance(data, dict) and key in data:
        return data[key]
    inner = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return next(filter(None, (find(item, key) for item in inner)), None)


@pytest.mark.parametrize("base", ["tflite", "onnxruntime"])
def test_converted_models_are_checked_and_timed_on_the_device(board, net, cli, base):
    board.configure(base)
    assert cli("check", net, "--target_backends=board", "--layers")[0] == 0
    code, out, _ = cli("bench", net, "--target_backends=board", "--seconds=0.05", "--json")
    rows = {row["backend"]: row for row in json.loads(out)["benchmarks"]}
    assert code == 0 and rows["board"]["status"] == "ok"
    assert os.uname().nodename in json.loads(out)["backends"]["board"]


def test_no_time_comes_from_an_emulator(board, cli):
    board.configure(emulated=True)
    for command in (["bench", "--target_backends=board"], ["gate", "--candidate=board"]):
        more = ["--baseline=iree_llvmcpu"] * (command[0] == "gate")
        code, _, errors = cli(*command, *more, "--ops=add")
        assert code == 2 and "runs on an emulator" in errors


@pytest.mark.slow
def test_a_campaign_goes_on_after_its_link_is_cut(board, cli):
    board.configure("iree_interpreter")
    board.plant("cut", "down", 4000)
    flags = "--target_backends=board", "--programs=6", "--seed=1", "--jobs=1", "--out=campaign"
    found = json.loads(cli("fuzz", *flags, "--json")[1])
    assert found["programs"] == 6 and not (board.folder / "fault").exists()
    assert all(finding["stage"] != "unavailable" for finding in found["findings"])


def test_a_variant_that_only_adds_a_launcher_has_the_known_failures_of_its_base(board):
    board.configure()
    assert registry.same_backend_as("board", resolve()) == ["board", "iree_llvmcpu"]
    board.configure(one_thread=True)
    assert registry.same_backend_as("board", resolve()) == ["board"]


@pytest.mark.parametrize("value", ["[]", "3", '"ssh \'board"', '["ssh", true]', '[""]'])
def test_a_launcher_must_be_a_command(tmp_path, value):
    (tmp_path / "lockstep.toml").write_text(f'[backends.b]\nbase = "tflite"\nlauncher = {value}')
    with pytest.raises(UsageError, match=r"\[backends.b\] launcher"):
        resolve({}, tmp_path)


def lite(**options):
    return [registry.spec_of("tflite", resolve()).with_options(**options)]


def test_a_result_says_how_much_a_delegate_took(delegate):
    def two_sums(x):
        return tf.tanh(x + tf.sin(x)) + x

    result = lockstep.compare_backends(two_sums, X, backends=lite(delegate=delegate))
    assert result.agrees
    assert "libadd.so took 2 of 4 ops in 2 parts, and left SIN, TANH" in str(result)
    wrong = lite(delegate=delegate, delegate_options={"offset": 0.01})
    assert lockstep.compare_backends(two_sums, X, backends=wrong).failed == {"tflite": "mismatch"}
    unused = lockstep.compare_backends(tf.tanh, X, backends=wrong)
    assert "took 0 of 1 ops, and left TANH" in str(unused)
    assert "took no op, so it was not tested" in unused.undecided["tflite"]


def test_a_delegate_that_does_not_load_says_why(delegate):
    for options, words in (
        ({"delegate": "/no/such.so"}, "No such file"),
        ({"delegate": "libm.so.6"}, "undefined symbol: tflite_plugin_create_delegate"),
        ({"delegate": delegate, "delegate_options": {"speed": 1}}, "Its only option is offset"),
    ):
        failure = lockstep.compare_backends(tf.tanh, X, backends=lite(**options)).failures["tflite"]
        assert failure.stage == "unavailable" and words in failure.summary


@pytest.mark.skipif(os.uname().machine == "aarch64", reason="It needs no emulator.")
def test_arm64_backends_say_how_to_set_them_up(cli, tmp_path):
    flags = "--target_backends=iree_llvmcpu_arm64,tflite_arm64", f"--cache_dir={tmp_path}"
    code, out, _ = cli("backends", *flags)
    assert code == 1 and out.count("Run: lockstep device setup arm64") == 2
    code, _, errors = cli("device", "setup", "arm64", f"--mirror=file://{tmp_path}", flags[1])
    assert code == 2 and "--mirror" in errors
    assert [path.suffix for path in (tmp_path / "devices").iterdir()] == [".lock"]


def test_an_empty_base_is_refused(tmp_path):
    (tmp_path / "lockstep.toml").write_text('[backends.b]\nbase = ""\nlauncher = "ssh board"')
    with pytest.raises(UsageError, match="give either base"):
        resolve({}, tmp_path)


def test_aarch64_code_runs_and_is_never_timed(arm64, cli, tmp_path, monkeypatch):
    (cache := tmp_path / "it's a cache").mkdir()
    (cache / "devices").symlink_to(arm64.parent)
    monkeypatch.setenv("LOCKSTEP_CACHE_DIR", str(cache))
    # The float64 tanh needs the device's own maths library, and so a linker for aarch64.
    result = lockstep.compare_backends(tf.tanh, np.float64([0.5]), backends=["iree_llvmcpu_arm64"])
    assert result.agrees
    plan = result.runners["iree_llvmcpu_arm64"].made_plan(result.call)
    assert "+fullfp16,+rdm,+dotprod" in str(
        result.runners.backend("iree_llvmcpu_arm64").describe(plan)
    )
    code, _, errors = cli("bench", "--ops=add", "--target_backends=iree_llvmcpu_arm64")
    assert code == 2 and "on aarch64 Cortex-A76, under QEMU" in errors


def test_paths_are_the_devices_when_a_base_has_the_launcher(tmp_path):
    (tmp_path / "lockstep.toml").write_text(
        '[backends.board]\nbase = "tflite"\nlauncher = "ssh board"\n'
        '[backends.npu]\nbase = "board"\ndelegate = "libs/a.so"\npython = "~/bin/python"\n'
        '[backends.here]\nbase = "tflite"\ndelegate = "libs/a.so"\n'
    )
    npu, here = (registry.spec_of(name, resolve({}, tmp_path)) for name in ("npu", "here"))
    assert dict(npu.options) == {
        "launcher": ["ssh", "board"],
        "delegate": "libs/a.so",
        "launcher_python": "~/bin/python",
    }
    assert not npu.python and here.options["delegate"] == str(tmp_path / "libs" / "a.so")


def test_flushed_float16_subnormals_are_underflow_only_on_a_device_that_flushes(arm64):
    def on_arm(function, *args):
        args = map(np.float16, args)
        return lockstep.compare_backends(function, *args, backends=["iree_llvmcpu_arm64"])

    result = on_arm(tf.multiply, [1e-3, 1], [1e-2, 2])
    assert result.outputs["iree_llvmcpu_arm64"].tolist() == [0, 2]
    assert result.agrees and "only as a device that flushes float16" in str(result)
    ruined = on_arm(tf.multiply, [1e-3, 2e-3], [1e-2, 2e-2])
    assert not ruined.agrees and "This device may flush" in str(ruined)
    assert not on_arm(tf.pow, [1e-3, -3], [2, 2]).agrees
    # The same values from a backend that does not flush are a fault.
    here = lockstep.compare_backends(tf.multiply, *result.call.args, backends=["iree_llvmcpu"])
    outcomes = {**here.outcomes, "iree_llvmcpu": result.outcomes["iree_llvmcpu_arm64"]}
    assert not dataclasses.replace(here, outcomes=outcomes).agrees


@pytest.mark.slow
def test_a_campaign_finds_the_emulator(arm64, cli, tmp_path):
    flags = "--target_backends=iree_llvmcpu_arm64", "--programs=1", "--seed=1", "--jobs=1"
    assert (
        json.loads(cli("fuzz", *flags, f"--out={tmp_path / 'out'}", "--json")[1])["programs"] == 1
    )
