"""Large weights are never text, are compiled once, and are stored once."""

import subprocess

import numpy as np
import pytest
import tensorflow as tf

import lockstep
from lockstep.backends.iree import parameters

CPU, X = "iree_llvmcpu", np.ones([1, 1024], np.float32)


def model(seed=0, dtype=np.float32, holder=tf.Variable):
    module = tf.Module()
    module.w = w = holder(np.random.default_rng(seed).uniform(0, 9, [1024, 2048]).astype(dtype))
    inner = tf.function(lambda x: x @ tf.cast(w, tf.float32), autograph=False)
    module.f = tf.function(lambda x: inner(x), [tf.TensorSpec([None, 1024])], autograph=False)
    return module


def call(module, x=X, backend=CPU, **settings):
    return lockstep.Session(module, [backend], iree_weights="constant", **settings).call("f", x)


@pytest.mark.parametrize(
    "dtype, holder",
    [(np.float32, tf.Variable), (np.uint8, tf.constant), (np.float16, np.asarray)],
    ids=["a variable", "a captured tensor", "a constant in a nested function"],
)
def test_they_are_parameters(dtype, holder):
    result = call(model(0, dtype, holder)).assert_all_close()
    assert parameters.NOTE in result.verdicts[CPU].notes
    program = parameters.split(result.runners[CPU].made_plan(result.call).program)[0]
    assert len(program.stablehlo) < 10_000


def test_vulkan_loads_them_too(vulkan):
    assert call(model(), backend="iree_vulkan").agrees


def test_other_values_compile_nothing_and_are_really_used():
    client = call(model(0)).runners.backend(CPU).client
    before = client.compiled
    assert call(model(1)).agrees and client.compiled == before


@pytest.mark.parametrize("holder", [tf.Variable, np.asarray])
def test_the_dynamic_route_sets_them_after_loading(holder):
    result = call(model(holder=holder), iree_shapes="dynamic").assert_all_close()
    assert len(result.runners[CPU].made_plan(result.call).program.stablehlo) < 10_000


def test_bundles_of_separate_runs_share_them(tmp_path, cli):
    for run in range(3):
        result = call(model(), X + run).with_tolerances([lockstep.Tolerance(rtol=0, atol=-1)])
        bundle = result.save(tmp_path / "failures" / str(run))
    kilobytes = subprocess.check_output(["du", "-sk", tmp_path / "failures"]).split()[0]
    assert 8192 < int(kilobytes) < 9000
    assert cli("replay", bundle)[0] == 1
    saved = tf.saved_model.load(str(bundle / "saved_model"))
    found = saved.call(X + 2, model().w.numpy())["output_0"]
    np.testing.assert_allclose(found, result.outputs["tf"], 1e-5)
