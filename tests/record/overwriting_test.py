"""No output may overwrite an input, or another output. Each is refused before TensorFlow runs."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import lockstep
from lockstep.record.overwriting import check_outputs

RELEASED = Path(__file__).parents[1] / "released" / "9946ff3"


@pytest.fixture
def project(tmp_path, monkeypatch):
    (bundle,) = RELEASED.glob("artifacts/failures/check*")
    folder = tmp_path / "project"
    shutil.copytree(bundle / "saved_model", folder / "sm")
    shutil.copytree(bundle, folder / "bundle")
    shutil.copy(RELEASED / "n.tflite", folder / "c.tflite")
    shutil.copy(RELEASED / "results.json", folder)
    (folder / "data").mkdir()
    for name, text in {
        "in.csv": "1,2\n",
        "in.json": "[1, 2]",
        "labels.json": "[0]",
        "elsewhere.json": "[3, 4]",
        "data/a.json": "[1, 2]",
        "a_test.py": "def samples(): ...\n",
        "lockstep.toml": "strict = false\n",
        "dump.json": '{"path": "sm/dump"}',
        "weights.onnx.data": "\0\1\2",
    }.items():
        (folder / name).write_text(text)
    (folder / "soft.json").symlink_to("in.json")
    (folder / "dangling.json").symlink_to("new.json")
    (folder / "linked").symlink_to("data")
    (folder / "data" / "b.json").symlink_to("../elsewhere.json")
    os.link(folder / "in.json", folder / "hard.json")
    os.link(folder / "data" / "a.json", folder / "hard_a.json")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setattr("lockstep.settings._START", folder)
    return folder


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


INPUT, INSIDE, EACH_OTHER, UNNAMED = "is an input", "is inside", "each other", "may be an input"
GATE = "gate --baseline=iree_llvmcpu --candidate=iree_llvmcpu --ops=add"


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("check sm --candidate c.tflite --results c.tflite", INPUT),
        ("check sm --inputs in.csv --junit_xml in.csv", INPUT),
        ("check sm --inputs in.json --results soft.json", INPUT),
        ("check sm --inputs soft.json --results in.json", INPUT),
        ("check sm --inputs in.json --results hard.json", INPUT),
        ("check sm --inputs in.json --results data/../in.json", INPUT),
        ("check sm --inputs in.json --results new/../in.json", INPUT),
        ("check sm --inputs=~/in.json --results=in.json", INPUT),
        ("check sm --inputs=in.json --results=~/in.json", INPUT),
        ("check sm --inputs in.json --labels labels.json --results labels.json", INPUT),
        ("check sm --inputs data --results data/a.json", INSIDE),
        ("check sm --inputs data --results linked/new.json", INSIDE),
        ("check sm --inputs data --results hard_a.json", INPUT),
        ("check sm --inputs data --results elsewhere.json", INPUT),
        ("check sm --inputs data --write_test data/b_test.py", INSIDE),
        ("check sm --inputs a_test.py:samples --results a_test.py", INPUT),
        ("check sm --inputs a_test.py:samples --results in.json", UNNAMED),
        ("check a_test.py:Model --junit_xml a_test.py", INPUT),
        ("check sm/saved_model.pb --results sm/r.json", INSIDE),
        ("check sm --artifacts_dir sm/out", INSIDE),
        ("check sm --results lockstep.toml", INPUT),
        ("check sm --results weights.onnx.data", UNNAMED),
        ("check sm --results new.json --junit_xml ./new.json", EACH_OTHER),
        ("check sm --results new.json --junit_xml dangling.json", EACH_OTHER),
        ("check sm --results new --junit_xml new/r.xml", EACH_OTHER),
        ("check sm --results new --artifacts_dir new", EACH_OTHER),
        ("check sm --write_test b_test.py --results b_test_inputs.npz", EACH_OTHER),
        ("check sm --candidate c.tflite --remedy r.tflite --results r.tflite", EACH_OTHER),
        ("pack sm --inputs data --out data/pack", INSIDE),
        ("pack sm --out sm/pack", INSIDE),
        ("report results.json -o results.json", INPUT),
        ("report in.json --baseline results.json --markdown results.json", INPUT),
        ("report results.json -o r.html --junit_xml r.html", EACH_OTHER),
        ("bench a_test.py --results a_test.py", INPUT),
        ("bench sm --candidate c.tflite --results c.tflite", INPUT),
        ("bench sm --inputs in.json --results hard.json", INPUT),
        ("bench sm --results sm/saved_model.pb", INSIDE),
        (f"{GATE} --changed_files in.json --results in.json", INPUT),
        (f"{GATE} --results r --junit_xml r", EACH_OTHER),
        ("test --results a_test.py", UNNAMED),
        ("test a_test.py --results in.json", UNNAMED),
        ("fuzz sm --out sm/campaign", INSIDE),
        ("fuzz bundle --out bundle/campaign", INSIDE),
    ],
)
def test_it_is_refused_with_every_file_intact(project, cli, command, said):
    before = contents(project)
    code, _, errors = cli(*command.split())
    assert (code, said in errors) == (2, True), errors
    assert contents(project) == before


@pytest.mark.parametrize("options", [{"dump_config": "dump.json"}, {"write_test": "~/sm/t.py"}])
def test_the_python_api_refuses_too(project, options):
    with pytest.raises(lockstep.UsageError, match=INSIDE):
        lockstep.check_model("sm", **options)


def test_earlier_reports_and_streams_are_written_over(project, cli):
    (project / "empty").touch()
    for _ in range(2):
        assert cli("report", "results.json", "-o=page", "--markdown=empty", "--junit_xml=x")[0] == 0
    assert cli("report", "results.json", "-o", os.devnull, "--markdown", os.devnull)[0] == 0
    check_outputs({"--results": "results.json"}, runs_code=True)
    check_outputs({"--results": "sm.json"}, [("the model", "sm")])


def test_a_saved_bundle_replaces_no_input_and_no_other_folder(project):
    result = lockstep.compare_backends(abs, np.float32([1]), backends=["tf"])
    (project / "data" / "bundle.json").write_text('{"name": "my app"}')
    with pytest.raises(lockstep.UsageError, match="in use"):
        result.save("data")
    import tensorflow as tf

    module = tf.Module()
    module.f = tf.function(tf.abs, input_signature=[tf.TensorSpec([1])])
    tf.saved_model.save(module, "bundle/mine")
    before = contents(project)
    with lockstep.Session(lockstep.load_model("bundle/mine"), ["tf"]) as session:
        call = session.call("f", np.float32([1]))
        with pytest.raises(lockstep.UsageError, match=INPUT):
            call.save("bundle")
    assert contents(project) == before
