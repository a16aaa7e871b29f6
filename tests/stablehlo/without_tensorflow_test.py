"""Work on a JAX function never imports TensorFlow, in any of its processes."""

import json
import os

BLOCKER = """
import sys

class Blocker:
    def find_spec(self, name, *_):
        if name.partition(".")[0] == "tensorflow":
            raise ModuleNotFoundError("TensorFlow is blocked", name=name)

sys.meta_path.insert(0, Blocker())
"""

SCRIPT = """
import jax, jax.numpy as jnp, numpy as np, lockstep
from lockstep.cli.main import main

@jax.jit
def model(x):
    return jnp.power(jnp.tanh(x), jnp.round(x) + 3) + 1

result = lockstep.compare_backends(model, np.float32([-1, 2]), backends=["jax", "iree_llvmcpu"])
assert result.failed == {"iree_llvmcpu": "mismatch"} and result.verdicts["jax"].agrees, result
print(result.locate())
result.save("bundle")
print("exits", main(["replay", "bundle"]), main(["reduce", "bundle", "--time_budget=5"]))
"""


def test_a_function_is_compared_located_saved_replayed_and_reduced(python, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(BLOCKER)
    (tmp_path / "net.py").write_text(SCRIPT)
    path = os.pathsep.join([str(tmp_path / "site"), *os.environ.get("PYTHONPATH", "").split()])
    assert "TensorFlow is blocked" in python("-c", "import tensorflow", PYTHONPATH=path)[1]
    code, output = python("net.py", PYTHONPATH=path)
    assert code == 0 and "exits 1 1" in output, output
    assert 'stablehlo.power "power" at net.py:7' in output
    assert "reproduce.sh was run, and shows the fault" in output
    bundle = tmp_path / "bundle"
    assert json.loads((bundle / "bundle.json").read_text())["function"]["format"] == "stablehlo"
    assert "stablehlo.power" in (bundle / "stablehlo" / "main.mlir").read_text()
