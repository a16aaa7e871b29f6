"""The macro under a real Bazel, in a workspace of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from xml.etree import ElementTree

import pytest

BUILD = """
load("//harness/bazel:lockstep_test.bzl", "lockstep_test")

lockstep_test(name = "disagreement_test")

lockstep_test(
    name = "plain_test",
    srcs = ["plain_test.py", "helper.py"],
    additional_backends = ["iree_llvmcpu", "tflite"],
    disable = {"tflite": "no kernel"},
    env = {"WHO": "anyone", "iree_llvmcpu": {"WHO": "native"}},
    shard_count = {"iree_llvmcpu": 2},
)
"""
PLAIN = """
import os, unittest, helper

class T(unittest.TestCase):
    def test_a(self): print("ran a for", os.environ["WHO"])
    def test_b(self): print("ran b for", os.environ["WHO"])
    def test_filtered_out(self): self.fail()
"""


@pytest.fixture(scope="module")
def workspace(tmp_path_factory, pytestconfig):
    if not shutil.which("bazel"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Bazel 7 is not on PATH.")
    root, folder = pytestconfig.rootpath, tmp_path_factory.mktemp("bazel") / "workspace"
    for name in ("harness/bazel", "e2e", "examples"):
        shutil.copytree(root / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("WORKSPACE", ".bazelrc", ".bazelversion"):
        shutil.copy(root / name, folder)
    for name, text in (("BUILD", BUILD), ("plain_test.py", PLAIN), ("helper.py", "")):
        (folder / "examples" / name).write_text(text)
    return folder


def bazel(folder, *arguments, **environment):
    base = f"--output_base={folder.parents[1] / 'output'}"
    done = subprocess.run(
        ["bazel", "--batch", base, "test", "--repository_disable_download", *arguments],
        cwd=folder,
        env={**os.environ, "PYTHON_BIN": sys.executable, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )
    return done.returncode, done.stdout


def cells_of(folder):
    if (plain := folder / "test.outputs" / "results.json").exists():
        return json.loads(plain.read_text())["cells"]
    return json.loads(zipfile.ZipFile(plain.with_name("outputs.zip")).read(plain.name))["cells"]


def test_the_pinned_version_is_the_one_that_ci_installs(root):
    assert f"bazel={(root / '.bazelversion').read_text()}" in (root / ".ci" / "run").read_text()


def test_passing_and_failing_targets(workspace):
    options = "--test_output=errors", "--test_filter=test_a,test_b,test_energy"
    code, output = bazel(workspace / "examples", "...", *options)
    assert code == 3, output
    assert dict(re.findall(r"^//examples:(\w+) +(\w+)", output, re.M)[-3:]) == {
        "plain_test": "PASSED",
        "plain_test_iree_llvmcpu": "PASSED",
        "disagreement_test": "FAILED",
    }
    assert "Disagreements with tf" in output
    logs = workspace / "bazel-testlogs" / "examples"
    printed = "".join(log.read_text() for log in logs.glob("plain*/**/test.log"))
    ran = sorted(re.findall(r"ran (\w) for (\w+)", printed))
    assert ran == [("a", "anyone"), ("a", "native"), ("b", "anyone"), ("b", "native")]
    (case,) = ElementTree.parse(logs / "disagreement_test" / "test.xml").iter("testcase")
    assert case.find("failure").get("type") == "mismatch"
    kept = logs / "disagreement_test" / "test.outputs"
    archives = [name for file in kept.glob("*.zip") for name in zipfile.ZipFile(file).namelist()]
    assert any(str(name).endswith("bundle.json") for name in [*kept.rglob("*"), *archives])


@pytest.mark.parametrize(
    "choice",
    [
        ["--test_env=IREE_TEST_BACKENDS=tf,iree_llvmcpu"],
        ["--test_arg=--target_backends=tf,iree_llvmcpu"],
    ],
    ids=["variable", "flag"],
)
def test_the_bare_target_follows_the_choice(workspace, choice):
    arguments = "simple_arithmetic_test", "--test_filter=all_backends", *choice
    code, output = bazel(workspace / "e2e", *arguments, IREE_TEST_BACKENDS="tflite")
    assert code == 0, output
    (cell,) = cells_of(workspace / "bazel-testlogs" / "e2e" / "simple_arithmetic_test")
    assert (cell["backend"], cell["status"], cell["compared"]) == ("iree_llvmcpu", "passed", 1)
