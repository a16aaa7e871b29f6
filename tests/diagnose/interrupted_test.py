"""`reduce` never leaves a script that it has not run."""

import json

import numpy as np
import pytest
import tensorflow as tf

import lockstep


@pytest.mark.parametrize("step", ["probes.smaller_probes", "bug_report._run_script"])
def test_ctrl_c_leaves_the_best_slice_and_no_script(cli, tmp_path, monkeypatch, step):
    def ctrl_c(*_):
        raise KeyboardInterrupt

    x, backends = np.int8([14]), ["iree_interpreter"]
    result = lockstep.compare_backends(lambda x: tf.abs(x * x), x, backends=backends)
    monkeypatch.setattr(f"lockstep.diagnose.{step}", ctrl_c)
    code, output, _ = cli("reduce", result.save(tmp_path / "bundle"), "--json")
    reduced = tmp_path / "bundle" / "reduced"
    assert (code, json.loads(output)["ending"]) == (1, "interrupted")
    assert (reduced / "reduced_test.py").exists() and not list(reduced.glob("reproduce.*"))
    assert "There is no reproduce.sh" in (reduced / "report.md").read_text()
