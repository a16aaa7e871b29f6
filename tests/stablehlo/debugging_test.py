"""IREE's `power` gives NaN for a negative base. Here that op is one of more than fifty."""

import inspect
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental import jax2tf

import lockstep
from lockstep.backends.registry import BackendSpec
from lockstep.settings import resolve

X = np.random.default_rng(0).standard_normal([4, 6]).astype(np.float32)
CPU = "iree_llvmcpu"


def mix(x):
    for step in range(1, 5):
        x = jnp.tanh(x * 0.9 + jnp.roll(x, step, 1) / 3) - x.mean(1, keepdims=True) * 0.1
    return x


def model(x):
    h = mix(x)
    h = jnp.power(h, jnp.round(jnp.abs(x)) + 1)
    return jax.nn.softmax(mix(h))


LINE = inspect.getsourcelines(model)[1] + 2


def assert_power(ops, file="debugging_test.py", line=LINE):
    (op,) = ops
    assert op["type"] == "stablehlo.power" and op["source"].endswith(f"{file}:{line}")
    assert "power" in op["code"]


def located(cli, results):
    (found,) = json.loads(cli("locate", results[CPU]["bundle"], "--json")[1])["locations"]
    assert found["owner"] == "backend" and "reference interpreter" in found["whose_bug"]
    return found["ops"]


@pytest.mark.slow
def test_it_is_located_from_the_function_and_reduced_to_one_op(cli, check, tmp_path):
    assert jax.jit(model).lower(X).as_text().count("stablehlo.") > 50
    result = lockstep.compare_backends(jax.jit(model), X, backends=["iree_interpreter", CPU])
    assert result.failed == {CPU: "mismatch"}
    assert_power(result.locate().ops)
    bundle = result.save(tmp_path / "bundle")
    exported = jax.export.export(jax.jit(model))(X).mlir_module()

    def ops_of(text):
        return [line.partition(" loc(")[0] for line in text.splitlines() if " = s" in line]

    assert ops_of((bundle / CPU / "input.mlir").read_text()) == ops_of(exported)
    assert "reduced.mlir" in cli("reduce", bundle)[1]
    reduced = bundle / "reduced" / "reduced.mlir"
    assert [line.split()[2] for line in ops_of(reduced.read_text())] == ["stablehlo.power"]
    assert "tensor<1x1xf32>" in reduced.read_text()
    assert "shows the fault" in (bundle / "reduced" / "report.md").read_text()
    assert check(reduced, f"--target_backends={CPU}", "--range=-2:-1", "--edge_values")[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [None, ["batch, 6"]], ids=["fixed", "open"])
def test_it_is_located_from_a_saved_model(cli, check, tmp_path, shapes):
    module = tf.Module()
    module.scale = tf.Variable(1.5)
    inner = jax2tf.convert(model, polymorphic_shapes=shapes, with_gradient=False)
    signature = [tf.TensorSpec([None if shapes else 4, 6])]
    module.f = tf.function(lambda x: inner(x * module.scale) + 1, signature, autograph=False)
    tf.saved_model.save(module, str(tmp_path / "m"))
    code, results = check(tmp_path / "m", f"--target_backends={CPU},tf_xla", "--strict")
    assert code == 1 and not results["tf_xla"]["warnings"]
    assert_power(located(cli, results))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["text", "bytecode", "text without locations"])
def test_it_is_located_from_a_file(cli, check, tmp_path, form):
    exported, path = jax.export.export(jax.jit(model))(X), tmp_path / "model.mlir"
    plain = jax.jit(model).lower(X).as_text()
    forms = {"text": exported.mlir_module().encode(), "bytecode": exported.mlir_module_serialized}
    path.write_bytes(forms.get(form, plain.encode()))
    code, results = check(path, f"--target_backends={CPU}")
    assert code == 1 and results[CPU]["route"] == "your own StableHLO, unchanged"
    if form == "bytecode":
        return assert_power(located(cli, results))
    assert Path(results[CPU]["bundle"], CPU, "input.mlir").read_bytes() == path.read_bytes()
    line = plain[: plain.index("stablehlo.power")].count("\n") + 1
    return assert_power(located(cli, results), *[] if form in forms else ["model.mlir", line])


@pytest.mark.slow
def test_it_is_located_inside_a_scan_and_a_branch():
    def turn(h, row):
        h = jax.lax.cond(row[0] > 0, lambda: jnp.power(h - 1, jnp.round(row)), lambda: h * row)
        return jnp.tanh(h), None

    function = jax.jit(lambda xs: jax.lax.scan(turn, jnp.zeros(6), xs)[0])
    inputs = np.float32([[-1] * 6, [2] * 6])
    (found,) = (
        lockstep.compare_backends(function, inputs, backends=[CPU]).locate().by_backend.values()
    )
    assert_power(found["ops"], line=inspect.getsourcelines(turn)[1] + 1)
    assert "the branch taken" in found["inside"] and "turn 1 of stablehlo.while" in found["inside"]


def test_a_function_that_is_used_twice_has_the_line_of_each_use():
    raised = jax.jit(jnp.power)

    def twice(x):
        right = raised(jnp.abs(x), jnp.round(x))
        return raised(-right, jnp.round(x))

    (op,) = lockstep.compare_backends(jax.jit(twice), X, backends=[CPU]).locate().ops
    assert op["code"] == "return raised(-right, jnp.round(x))"


def test_an_audit_finds_it_where_the_output_hides_it():
    hidden = jax.jit(lambda x: jnp.where(x > 0, jnp.power(x, jnp.round(x)), 0))
    assert lockstep.compare_backends(hidden, X, backends=[CPU]).agrees
    audited = lockstep.compare_backends(hidden, X, backends=[CPU], audit=True)
    assert not audited.agrees and 'stablehlo.power "power" at' in str(audited)


def test_an_audit_looks_inside_a_loop_that_gives_only_decisions(root):
    def function(x):
        return jax.lax.fori_loop(0, 2, lambda _, n: n + (jnp.tanh(x + n) > 2).sum(), 0)

    spec = BackendSpec("bad", f"{root}/benchmarks/locate/sabotage.py:SabotagedCpu")
    spec = spec.with_settings(resolve()).with_options(op="while/body/tanh", from_jax=True)
    assert lockstep.compare_backends(jax.jit(function), X, backends=[spec]).agrees
    audited = lockstep.compare_backends(jax.jit(function), X, backends=[spec], audit=True)
    assert "stablehlo.tanh" in str(audited) and not audited.agrees


def test_a_fault_in_a_widening_dot_is_not_taken_for_its_inputs_rounding(root):
    def function(x):
        return jnp.matmul(x.astype("bfloat16"), x.T.astype("bfloat16"), preferred_element_type="f")

    spec = BackendSpec("bad", f"{root}/benchmarks/locate/sabotage.py:SabotagedCpu")
    spec = spec.with_settings(resolve())
    spec = spec.with_options(op="dot_general", kind="scaled by 0.1%", from_jax=True)
    result = lockstep.compare_backends(jax.jit(function), X, backends=[CPU, spec], audit=True)
    assert result.failed == {"bad": "mismatch"}


@pytest.mark.slow
def test_a_dump_has_each_op(cli, tmp_path):
    settings = {"path": str(tmp_path / "dump"), "iteration": "all"}
    (config := tmp_path / "dump.json").write_text(json.dumps(settings))
    lockstep.compare_backends(jax.jit(model), X, backends=[CPU], dump_config=config)
    code, output, _ = cli("dump", "diff", tmp_path / "dump/numpy", tmp_path / "dump" / CPU)
    assert code == 1 and "stablehlo.power" in output and f"debugging_test.py:{LINE}" in output


@pytest.mark.slow
def test_the_reduced_test_fails_as_the_program_did(cli, python, tmp_path):
    bundle = lockstep.compare_backends(jax.jit(model), X, backends=[CPU]).save(tmp_path / "bundle")
    cli("reduce", bundle)
    code, output = python(bundle / "reduced" / "reduced_test.py")
    assert code == 1 and "stablehlo.power" in output
