"""The `jax` backend, and the name of the reference for a function in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import lockstep
from lockstep import tf_test_utils
from lockstep.errors import UsageError

X = np.random.default_rng(0).standard_normal([4, 6]).astype(np.float32)
DEFAULT = ["numpy", "iree_interpreter", "jax"]

sine = jax.jit(jnp.sin)


def with_nan(y):
    return jnp.maximum(y, jnp.sqrt(y))


def jit_that_drops_nan(function):
    """XLA's fast min and max are a compare and a select, on any CPU."""
    return jax.jit(function, compiler_options={"xla_cpu_enable_fast_min_max": True})


def both_orders(x, y):
    return jnp.maximum(x, y) + 1, jnp.maximum(y, x * 2) + 1


WITH_NAN = np.float32([1, 2]), np.float32([np.nan, 0])


def assert_same_bits(result, function, *args):
    pairs = zip(*map(jax.tree.leaves, (result.outputs["jax"], function(*args))), strict=True)
    assert all(np.asarray(a).tobytes() == np.asarray(b).tobytes() for a, b in pairs)


def test_it_is_on_by_default_and_fails_where_the_users_jit_is_wrong():
    """With jaxlib 0.10.2, XLA's code for some CPUs gets the last row wrong."""
    eye = np.eye(3, dtype=np.float32)
    function = jax.jit(jax.vmap(lambda row: jnp.sum((eye @ row) ** 2)))
    x = np.random.default_rng(0).standard_normal([32769, 3]).astype(np.float32)
    result = lockstep.compare_backends(function, x)
    assert list(result.outputs) == DEFAULT and result.reference == "numpy"
    assert_same_bits(result, function, x)
    is_right = np.allclose(function(x), (x**2).sum(1), 1e-4)
    assert result.failed == ({} if is_right else {"jax": "mismatch"})


def test_it_gives_the_bits_of_the_users_jit():
    def step(key, w, x):
        h = jax.nn.gelu(x @ w, approximate=False) + jax.random.normal(key, [4, 6])
        low = jax.nn.softmax(h.astype(jnp.bfloat16))
        return w - 0.1 * x.T @ h, jnp.arcsin(jnp.tanh(h)), low, jax.lax.top_k(h, 2)

    function, args = jax.jit(step, donate_argnums=1), (jax.random.key(0), X.T @ X, X)
    with lockstep.Session(function, backends=["jax"]) as session:
        for _ in range(2):
            assert_same_bits(session.call("step", *args), function, *args)


def test_compiler_options_reach_the_call_its_slices_and_its_bundle(cli, tmp_path):
    function = jit_that_drops_nan(both_orders)
    result = lockstep.compare_backends(function, *WITH_NAN, backends=["jax"])
    assert_same_bits(result, function, *WITH_NAN)
    assert result.failed == {"jax": "mismatch"} and "Disagreements with numpy" in str(result)
    assert [op["type"] for op in result.locate().ops] == ["stablehlo.maximum"]
    code, output, _ = cli("replay", result.save(tmp_path / "bundle"))
    assert code == 1 and "Disagreements with numpy" in output
    code, output, _ = cli("replay", tmp_path / "bundle", "--target_backends=tf,jax")
    assert code == 1 and "  tf " not in output
    assert lockstep.compare_backends(jax.jit(both_orders), *WITH_NAN, backends=["jax"]).agrees


@pytest.mark.slow
def test_reduce_writes_a_script_for_jax_alone_and_a_test(cli, python, tmp_path):
    result = lockstep.compare_backends(jit_that_drops_nan(both_orders), *WITH_NAN, backends=["jax"])
    cli("reduce", bundle := result.save(tmp_path / "bundle"))
    assert "was run, and shows the fault" in (bundle / "reduced" / "report.md").read_text()
    code, output = python(bundle / "reduced" / "reduced_test.py")
    assert code == 1 and "Disagreements" in output, output


def test_an_audit_finds_a_wrong_op_that_the_output_hides():
    function = jit_that_drops_nan(lambda x, y: [z[1:] for z in both_orders(x, y)])
    result = lockstep.compare_backends(function, *WITH_NAN, backends=["jax"], audit=True)
    assert result.failed == {"jax": "mismatch"} and "stablehlo.maximum" in str(result)


@pytest.mark.slow
def test_xla_flags_apply_and_a_bundle_keeps_them(python, cli, tmp_path):
    code = """
import jax, jax.numpy as jnp, lockstep, numpy as np
jax.config.update("jax_optimization_level", "O1")
f = jax.jit(lambda x: (x + 1e8) - 1e8 + jnp.isnan(x / x))
x = np.float32([0, 1, 2])
result = lockstep.compare_backends(f, x, backends=["jax"])
np.testing.assert_array_equal(result.outputs["jax"], f(x))
result.save("bundle")
print(result.failed)
"""
    flags = "--xla_cpu_enable_fast_math=true --xla_cpu_fast_math_honor_nans=false"
    assert "{'jax': 'mismatch'}" in python("-c", code, XLA_FLAGS=flags)[1]
    assert '"jax_optimization_level": "O1"' in (tmp_path / "bundle" / "bundle.json").read_text()
    assert cli("replay", tmp_path / "bundle")[0] == 1


@pytest.mark.slow
def test_a_crash_fails_one_call():
    """The XLA of jaxlib 0.10.2 aborts on a loop in a scatter's body."""

    def loop(y):
        return jax.lax.while_loop(lambda z: z < 20, jnp.exp, y)

    functions = {"crash": jax.jit(lambda x, at: x.at[at].apply(loop)), "sin": sine}
    with lockstep.Session(functions, backends=["jax"]) as session:
        assert session.call("crash", X[0], np.int32([3, 0, 3])).failed == {"jax": "crash"}
        assert session.call("sin", X).agrees


def test_a_scatter_with_a_body_keeps_nan():
    function = jax.jit(lambda x, at: x.at[at].apply(with_nan))
    args = np.float32([-4, 9]), np.int32([0, 1])
    result = lockstep.compare_backends(function, *args, backends=["jax", "iree_llvmcpu"])
    np.testing.assert_array_equal(result.outputs["numpy"], [np.nan, 9])
    assert result.agrees


def test_backends_that_the_user_chose_are_kept_and_tf_still_names_the_reference():
    result = lockstep.compare_backends(sine, X, backends=["tf", "iree_interpreter"])
    assert list(result.outputs) == DEFAULT[:2]
    assert result.outputs["tf"].tobytes() == result.outputs["numpy"].tobytes()


def test_a_tensorflow_function_is_refused():
    assert list(lockstep.compare_backends(tf.sin, X).outputs) == ["tf", "iree_interpreter"]
    with pytest.raises(UsageError, match=r"jax runs jax\.jit functions .* select tf_xla"):
        lockstep.compare_backends(tf.sin, X, backends=["jax"])


def test_check_runs_it_for_a_function_and_not_for_a_file(tmp_path):
    assert list(lockstep.check_model(sine, inputs=[X]).session.backends) == DEFAULT
    (path := tmp_path / "p.mlir").write_text(sine.lower(X).as_text())
    assert list(lockstep.check_model(path).session.backends) == DEFAULT[:2]
    assert lockstep.check_model(path, backends=["jax"]).agrees


def test_a_test_class_runs_it_unless_backends_are_chosen(run_body):
    def body(module, test):
        result = module.all.sin(X).assert_all_close()
        assert result.tf is result.numpy and module.tf.sin(X).shape == X.shape
        seen.append(list(result._fields))

    seen = []
    assert "numpy" in run_body(sine, body).assert_green().summary
    run_body(sine, body, "iree_interpreter").assert_green()
    run_body(sine, body, declare={"backends": ["iree_interpreter"]}).assert_green()
    assert seen == [DEFAULT, DEFAULT[:2], DEFAULT[:2]]


def test_in_a_class_with_both_kinds_of_module_it_runs_only_jaxs(run_case):
    class Plain(tf.Module):
        sin = tf.function(lambda self, x: tf.sin(x), autograph=False)

    @tf_test_utils.compile_modules(plain=Plain, wrong=jit_that_drops_nan(both_orders))
    class Case(tf_test_utils.SavedModelTestCase):
        def test_plain(self):
            assert "jax" not in self.modules.plain.all.sin(X).assert_all_close()._fields

        @tf_test_utils.expect_failure(["jax"], "mismatch", "fast min and max")
        @tf_test_utils.skip_on(["iree_interpreter"], "only jax is of interest")
        def test_wrong(self):
            self.modules.wrong.all.both_orders(*WITH_NAN).assert_all_close()

    assert not run_case(Case).assert_green().result.skipped
