"""A stale cache hit would be a false pass. `cache_test.py` swaps the compiler's own files."""

import importlib.util
import re
import shlex
from pathlib import Path

import pytest
import tensorflow as tf

BASE = {"op": tf.add, "constant": 2.0, "weight": 3.0, "shape": [2]}


@pytest.fixture
def compiles(run_body, tmp_path):
    """Runs a model that is built anew, checks its values, and says whether it was compiled."""

    def run(op, constant, weight, shape, **flags):
        class Module(tf.Module):
            def __init__(self):
                self.weight = tf.Variable([weight])

            @tf.function(autograph=False)
            def f(self, x):
                return op(x, self.weight) * constant

        def body(module, test):
            results = module.all.f(tf.fill(shape, 5.0)).assert_all_equal()
            test.assertAllEqual(
                results.iree_interpreter, tf.fill(shape, op(5.0, weight) * constant)
            )

        given = {"cache_dir": str(tmp_path / "cache"), "iree_weights": "constant", **flags}
        summary = run_body(Module, body, **given).assert_green().summary
        (counts,) = re.findall(r"\((\d) compiled, (\d) from the cache\)", summary)
        return {("1", "0"): True, ("0", "1"): False}[counts]

    return run


def test_no_change_is_served_from_the_cache(compiles, tmp_path):
    (package,) = importlib.util.find_spec("iree.compiler").submodule_search_locations
    real, wrapper = Path(package, "_mlir_libs", "iree-compile"), tmp_path / "iree-compile"

    def rebuild(flag):
        wrapper.write_text(f'#!/bin/sh\nexec {shlex.quote(str(real))} "$@" {flag}\n')
        wrapper.chmod(0o755)

    rebuild("")
    for change in (
        {},
        {"op": tf.subtract},
        {"constant": 2.5},
        {"weight": 3.5},
        {"shape": [3]},
        {"iree_compile_flags": "--iree-opt-level=O1"},
        {"iree_compile": str(wrapper)},
    ):
        assert [compiles(**{**BASE, **change}) for _ in range(2)] == [True, False], change
    rebuild("--iree-opt-level=O2")
    assert compiles(**BASE, iree_compile=str(wrapper))


def test_weights_that_are_arguments_share_a_program_and_keep_their_values(compiles):
    weights = ({**BASE, "weight": weight} for weight in (3.0, 4.0))
    assert [compiles(**own, iree_weights="argument") for own in weights] == [True, False]
