import json
import os
import pty
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from lockstep.backends.cache import Cache


def test_help_does_not_import_tensorflow(python):
    code, output = python("-X", "importtime", "-m", "lockstep", "--help")
    assert code == 0
    assert " tensorflow" not in output


def test_backends_says_what_to_install(python):
    arguments = "backends", "--target_backends=tf,iree_llvmcpu,iree_vulkan", "--json"
    code, output = python(
        "-m", "lockstep", *arguments, VK_ICD_FILENAMES="/none", VK_DRIVER_FILES="/none"
    )
    tf, cpu, vulkan = json.loads(output)["backends"]
    assert code == 1
    assert tf["available"] and "compiler 3." in cpu["version"]
    assert "mesa-vulkan-drivers" in vulkan["reason"]


def test_an_unknown_vulkan_device_lists_the_real_ones(python, vulkan):
    _, output = python(
        "-m", "lockstep", "backends", "--target_backends=iree_vulkan", "--vulkan_device=99"
    )
    assert "Choose from 0: " in output


@pytest.mark.slow
def test_a_worker_runs_under_an_interpreter_that_lacks_lockstep(python, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    (site,) = (tmp_path / "other").glob("lib/*/site-packages")
    config = '[backends.mine]\nbase = "iree_interpreter"\npython = "other/bin/python"'
    (tmp_path / "lockstep.toml").write_text(config)
    command = "-m", "lockstep", "backends", "--target_backends=mine"
    code, output = python(*command)
    assert code == 1 and "with NumPy" in output
    for name in ("numpy", "numpy.libs", "iree"):
        (site / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    code, output = python(*command)
    assert code == 0 and "VMVX" in output


@pytest.mark.slow
def test_cache_shows_and_clears(python, tmp_path):
    Cache(tmp_path, 1).program("key", lambda: b"x")
    command = "-m", "lockstep", "cache", f"--cache_dir={tmp_path}"
    assert "1 programs" in python(*command)[1]
    assert "Removed 1" in python(*command, "clear")[1]
    assert json.loads(python(*command, "--json")[1])["programs"] == 0


def test_bad_usage_exits_2(python):
    code, output = python("-m", "lockstep", "backends", "--target_backends=tflight")
    assert code == 2 and "Did you mean 'tflite'" in output


@pytest.mark.slow
def test_tensorflows_noise_is_shown_only_with_verbose(python, root, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    command = "-m", "lockstep", "check", f"{root}/examples/first_test.py:Dense"
    noise = r"absl::InitializeLog|^[IWE]\d{4} |WARNING:"
    (code, quiet), (_, verbose) = python(*command), python(*command, "--verbose")
    assert code == 0 and not re.search(noise, quiet, re.M), quiet
    assert re.search(noise, verbose, re.M)
    assert "predict: sample 2 (2 of 2)" in quiet and "\x1b" not in quiet


def test_progress_is_one_live_line_on_a_terminal():
    ours, theirs = pty.openpty()
    script = "from lockstep.console import progress as p; p('one [b]', 1, 4); p('two'); p.clear()"
    environment = {**os.environ, "TERM": "xterm"}
    subprocess.run([sys.executable, "-c", script], stderr=theirs, env=environment, check=True)
    shown = os.read(ours, 1 << 16).decode()
    assert "one [b]" in shown and "\x1b[2K" in shown.partition("two")[2]


@pytest.mark.slow
def test_an_interrupted_check_keeps_the_functions_that_it_finished(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        """
import tensorflow as tf
class Net(tf.Module):
    def __init__(self):
        self.a, self.b = (tf.function(f, [tf.TensorSpec([2])]) for f in (tf.abs, tf.negative))
calls = []
def samples():
    yield [1.0, -2.0]
    if calls:
        raise KeyboardInterrupt
    calls.append(1)
"""
    )
    flags = f"--inputs={tmp_path}/net.py:samples", f"--results={tmp_path}/r.json"
    assert cli("check", f"{tmp_path}/net.py:Net", *flags)[0] == 130
    results = json.loads((tmp_path / "r.json").read_text())
    assert not results["complete"] and [cell["test"] for cell in results["cells"]] == ["a"]
