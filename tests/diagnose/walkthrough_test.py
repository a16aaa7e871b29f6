"""Runs the commands of docs/guides/debugging.md, then the bug report that they write."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest


@pytest.mark.slow
def test_from_a_red_test_to_a_bug_report(root, tmp_path, python):
    shutil.copytree(root / "examples", tmp_path / "examples")
    page = (root / "docs/guides/debugging.md").read_text()
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    del environment["LOCKSTEP_ARTIFACTS_DIR"]
    sessions = re.findall(r"```console\n\$ (.*)\n([^`]*)```", page)
    assert len(sessions) >= 4
    for command, shown in sessions:
        done = subprocess.run(
            command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 1, done.stderr
        for line in shown.splitlines():
            assert line.partition("...")[0].strip() in done.stdout + done.stderr, command

    (reduced,) = tmp_path.glob(".lockstep/failures/*/reduced")
    code, output = python(reduced / "reduced_test.py")
    assert code == 1 and "i8[1]   1 of 1 values differ" in output

    # With these two native programs alone: no Python, so neither TensorFlow nor Lockstep.
    iree = Path(sysconfig.get_path("purelib"), "iree")
    tools = tmp_path / "tools"
    tools.mkdir()
    for tool in (
        iree / "compiler/_mlir_libs/iree-compile",
        iree / "_runtime_libs/iree-run-module",
        Path(shutil.which("dirname")),
    ):
        (tools / tool.name).symlink_to(tool)
    script = shutil.move(reduced, tmp_path / "sent upstream") / "reproduce.sh"
    done = subprocess.run([script], env={"PATH": str(tools)}, capture_output=True, text=True)
    assert done.returncode == 1 and "(-60) does not match the expected (60)" in done.stdout
