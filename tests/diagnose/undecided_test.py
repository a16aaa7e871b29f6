"""The commands that take a bundle never read "could not be judged" as "the failure is gone"."""

import json
import subprocess

import numpy as np
import pytest
import tensorflow as tf

import lockstep

NO_TIME = "--referee_timeout=1e-9"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """`scales` is 0.1% off, and the referee has no time to say so."""
    x, backends = np.float32([13, 1]), ["iree_interpreter", "scales"]
    result = lockstep.compare_backends(tf.sqrt, x, backends=backends, referee_timeout=1e-9)
    assert "scales" in result.undecided and not result.failed
    return result.save(tmp_path_factory.mktemp("undecided") / "bundle")


@pytest.mark.parametrize("command", [["replay"], ["locate"], ["reduce"], ["bisect", "--flags"]])
def test_it_exits_3_with_the_reason(bundle, cli, command):
    code, output, _ = cli(*command, bundle, NO_TIME)
    assert code == 3 and "referee_timeout" in output
    assert "scales: The failure no longer" not in output


def test_more_time_settles_it(bundle, cli):
    code, output, _ = cli("replay", bundle, "--json")
    assert (code, json.loads(output)["stages"]["scales"]) == (1, "mismatch")


def test_an_undecided_commit_is_not_good(cli, tmp_path):
    result = lockstep.compare_backends(tf.sqrt, np.float32([13, 1]), backends=["scales"])
    git = "git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in (["init"], *[["commit", "--allow-empty", "--message=Change"]] * 2):
        subprocess.run([*git, *step], check=True, capture_output=True)
    flags = "--commits=HEAD~..HEAD", "--build_command=true", f"--source_dir={tmp_path}", NO_TIME
    code, output, _ = cli("bisect", result.save(tmp_path / "bundle"), *flags)
    assert code == 3 and "undecided" in output
