"""A source outside the package gets the referee, audits and diagnosis through its entry point.

The fault is real: `power` on iree_llvmcpu gives NaN for a negative base with a whole exponent.
"""

import json
import os
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest

ROUNDS = """\
input x 4
weight w 20.5 21.5 22.5 23.5
y = power x w
output y
"""

# With constant weights, IREE replaces line 5 by ones, so the NaN of line 4 reaches no output.
HIDES = """\
input x 4
input e 4
weight zero 0 0 0 0
p = power x e
y = power p zero
output y
"""

FAILS = """\
input x 4
weight w 2 3 2 3
s = add x x
p = power s w
y = multiply p x
output y
"""

PRELUDE = """
import contextlib, io, json, pathlib
import numpy as np
import lockstep
from lockstep.cli.main import main

seen = {}

def compare(path, *inputs, **settings):
    model, arrays = lockstep.load_model(path), map(np.float32, inputs)
    return lockstep.compare_backends(model, *arrays, backends=["iree_llvmcpu"], **settings)

def describe(result):
    outputs = {backend: value.tolist() for backend, value in result.outputs.items()}
    return {"agrees": result.agrees, "failed": result.failed, "text": str(result), **outputs}

def command(line):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(line.split())
    return status, output.getvalue()
"""


@pytest.fixture
def with_toy(python, tmp_path):
    """Runs a script with the toy source on its path, and returns the script's `seen`."""
    site = tmp_path / "site"
    info = site / "toy-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[lockstep.sources]\ntoy = toy:ToyFormat\n")
    shutil.copy(Path(__file__).with_name("toy.py"), site)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))

    def run(script, **models):
        for name, text in models.items():
            (tmp_path / f"{name}.toy").write_text(text)
        ending = "pathlib.Path('seen.json').write_text(json.dumps(seen))\n"
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(script) + ending)
        status, output = python("script.py", PYTHONPATH=path)
        assert status == 0, output
        return json.loads((tmp_path / "seen.json").read_text())

    return run


def test_the_referee_passes_rounding_and_an_audit_finds_a_hidden_fault(with_toy):
    seen = with_toy(
        """
        seen["rounded"] = describe(compare("rounds.toy", [1.1, 2.3, 3.7, 4.9]))
        inputs = [1, -2, 3, 4], [2, 3, 2, 3]
        for key, on in ("hidden", False), ("audited", True):
            seen[key] = describe(compare("hides.toy", *inputs, iree_weights="constant", audit=on))
        """,
        rounds=ROUNDS,
        hides=HIDES,
    )
    rounded, hidden, audited = seen["rounded"], seen["hidden"], seen["audited"]

    # Values within 4 eps count as equal, and would pass with no run in float64.
    error = np.abs(np.divide(rounded["iree_llvmcpu"], rounded["numpy"]) - 1).max()
    assert error > 4 * np.finfo(np.float32).eps
    assert rounded["agrees"], rounded["text"]
    assert "agrees (rounding" in rounded["text"]

    assert hidden["agrees"], hidden["text"]
    assert audited["iree_llvmcpu"] == audited["numpy"] == [1, 1, 1, 1]
    assert audited["failed"] == {"iree_llvmcpu": "mismatch"}, audited["text"]
    assert 'power "p" at hides.toy:4 is wrong in 1 of 4 values' in audited["text"]


def test_a_failure_is_located_saved_replayed_reduced_and_found_by_check(with_toy, tmp_path):
    seen = with_toy(
        """
        seen["check"] = command("check model.toy --target_backends=iree_llvmcpu --seed=1 --locate")
        result = compare("model.toy", [1, -2, 3, 4])
        seen["result"] = describe(result)
        seen["ops"] = result.locate().ops
        result.save("bug")
        pathlib.Path("model.toy").unlink()  # The bundle must hold the whole program.
        seen["replay"] = command("replay bug")
        seen["reduce"] = command("reduce bug")
        """,
        model=FAILS,
    )
    assert seen["result"]["numpy"] == [4, 128, 108, 2048]
    assert seen["result"]["failed"] == {"iree_llvmcpu": "mismatch"}, seen["result"]["text"]
    (op,) = seen["ops"]
    assert (op["type"], op["name"]) == ("power", "p")
    assert (op["source"], op["code"]) == ("model.toy:4", "p = power s w")

    for name in "check", "replay", "reduce":
        status, text = seen[name]
        assert status == 1, text
        assert 'power "p" at model.toy:4' in text
    assert "FAILS: mismatch" in seen["check"][1]
    assert "reproduce.sh was run, and shows the fault." in seen["reduce"][1]

    reduced = (tmp_path / "bug/reduced/reduced.mlir").read_text()
    assert reduced.count("stablehlo.") == reduced.count("stablehlo.power") == 1
    assert "tensor<1xf32>" in reduced
