"""What each release stored must open whole, and each name that it made public must stay.

A folder here is named after the commit that wrote its files. Never edit or regenerate one.
"""

import importlib
import inspect
import json
import shutil
from pathlib import Path

import pytest

from lockstep.fuzz.campaign import Campaign
from lockstep.record import bundle as bundles
from lockstep.record import manifest
from lockstep.settings.options import OPTIONS

HERE = Path(__file__).parent
PUBLIC = json.loads((HERE / "public_names.json").read_text())


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = shutil.copytree(HERE / "9946ff3", tmp_path / "project")
    (folder / "disagreement_test.py.txt").rename(folder / "disagreement_test.py")
    monkeypatch.chdir(folder)
    monkeypatch.setattr("lockstep.settings._START", folder)
    monkeypatch.setenv("LOCKSTEP_ARTIFACTS_DIR", str(folder / "artifacts"))
    return folder


@pytest.fixture
def later(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(HERE / "072d3af", tmp_path / "project"))
    return folder


def test_a_bundle_of_a_jax_function_opens_as_stablehlo(later, cli):
    bundle = bundles.read(path := later / "jax_bundle", manifest.read(path))
    assert bundle.call.program.format == "stablehlo"
    code, output, _ = cli("replay", path, "--target_backends=iree_llvmcpu,jax")
    assert code == 1 and 'out["y"]' in output and "jax            agrees" in output
    (found,) = json.loads(cli("locate", path, "--json")[1])["locations"]
    assert [(op["type"], op["source"][-9:]) for op in found["ops"]] == [
        ("stablehlo.power", "make.py:5")
    ]


def test_a_bundle_of_one_converted_file_against_another(later, cli):
    (bundle,) = later.glob("artifacts/failures/*")
    code, output, _ = cli("replay", bundle)
    assert code == 1 and 'candidate   out["y"]  f32[2]   2 of 2 values differ' in output


def test_a_campaign_with_its_finding(later, cli):
    (finding,) = Campaign.read(later / "campaign").listed()
    code, output, _ = cli("replay", later / "campaign" / finding.bundle)
    assert code == 1 and "Could not translate MLIR to FlatBuffer" in output
    assert cli("report", "campaign/results.json", "-o", "page.html")[0] == 0


def test_a_pack_with_a_devices_outputs(later, cli):
    assert cli("check", "model", "--recorded=pack")[0] == 0


def test_a_bundle(project, cli):
    (bundle,) = project.glob("artifacts/failures/Disagreement*")
    before = json.loads((bundle / "iree_interpreter" / "located.json").read_text())
    code, output, _ = cli("replay", bundle)
    assert code == 1 and "[1]     60   -60" in output
    (after,) = json.loads(cli("locate", bundle, "--json")[1])["locations"]
    assert after["ops"] == before["ops"] and after.keys() >= before.keys() - {"format_version"}
    assert "shows the fault" in cli("reduce", bundle, "--time_budget=0.001")[1]


def test_a_bundle_of_a_shipped_file(project, cli):
    (bundle,) = project.glob("artifacts/failures/check*")
    code, output, _ = cli("replay", bundle)
    assert code == 1 and "candidate   out  f32[2]   2 of 2 values differ" in output


def test_results_with_their_location(project, cli):
    totals = json.loads(cli("report", "results.json", "--baseline=results.json", "--json")[1])
    assert totals["totals"] == {"iree_interpreter": {"failed": 1}} and not totals["newly_failing"]
    assert cli("report", "results.json", "-o", "page.html", "--junit_xml=r.xml")[0] == 0
    assert "return tf.abs(x * x)" in (project / "page.html").read_text()
    assert 'type="mismatch"' in (project / "r.xml").read_text()


def test_gate_results(project, cli):
    code, output, _ = cli("report", "gate.json")
    assert code == 0 and "gate passes" in output and "| bias_add |" in output


def test_bench_results_keep_their_keys(project, cli):
    old = json.loads((project / "bench.json").read_text())
    new = json.loads(cli("bench", "--ops=add", "--target_backends=tf", "--seconds=0", "--json")[1])
    assert new["format_version"] == old["format_version"] and new.keys() >= old.keys()
    assert new["benchmarks"][0].keys() >= old["benchmarks"][0].keys()


def test_a_dump(project, cli):
    code, output, _ = cli("dump", "diff", "dump/tf", "dump/iree_interpreter", "--json")
    rows = [(op["op_type"], op["max_abs"]) for op in json.loads(output)["ops"]]
    assert (code, rows) == (1, [("Mul", 0), ("Abs", 120)])


def test_a_config_file_and_a_list_of_failures(project, cli):
    jobs = json.loads(cli("test", "--list", "--json")[1])["jobs"]
    assert [(j["backend"], j["timeout"], j["env"]) for j in jobs] == [
        (name, 60, {"DEPTH": "8"}) for name in ("iree_interpreter", "llvm_o3")
    ]
    assert "Picked matmul" in cli("gate", "--list", "--changed_files=kernels/gemm.cc")[1]
    listed = project / "artifacts" / "last_failed.json"  # It holds absolute paths.
    listed.write_text(listed.read_text().replace("/tmp/project", str(project)))
    jobs = json.loads(cli("test", "--list", "--last_failed", "--json")[1])["jobs"]
    assert [job["backend"] for job in jobs] == ["iree_interpreter"]


@pytest.mark.parametrize("path", PUBLIC["python"])
def test_a_public_name_keeps_its_parameters(path):
    module, _, attributes = path.partition(":")
    found = importlib.import_module(module)
    for attribute in attributes.split("."):
        found = getattr(found, attribute)
    if released := PUBLIC["python"][path]:
        now = [name for name in inspect.signature(found).parameters if name in released]
        assert now == released


def test_every_exported_name_is_on_the_list():
    for module in ("lockstep", "lockstep.tf_test_utils", "lockstep.tf_utils", "lockstep.backends"):
        names = importlib.import_module(module).__all__
        assert {f"{module}:{name}" for name in names} <= PUBLIC["python"].keys()


def test_flags_and_settings(cli, capsys):
    assert set(PUBLIC["settings"]) <= OPTIONS.keys()
    for command, flags in PUBLIC["commands"].items():
        with pytest.raises(SystemExit):
            cli(command, "--help")
        assert set(flags) <= set(capsys.readouterr().out.replace(",", " ").split())
