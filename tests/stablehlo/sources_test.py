"""The ways in which a JAX function or a StableHLO file comes in, and what is refused."""

import dataclasses
import functools
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental import jax2tf
from tensorflow.compiler.tf2xla.python import xla

import lockstep
from lockstep.errors import UsageError
from lockstep.sources import stablehlo
from lockstep.sources.stablehlo import modules

X = np.random.default_rng(0).standard_normal([4, 6]).astype(np.float32)
CPU = "iree_llvmcpu"
WINDOW = jax.lax.ScatterDimensionNumbers((1,), (), (0,))

TEXT = """func.func @main(%x: tensor<2x3xf32>, %y: tensor<2x3xf32>) -> tensor<2x3xf32> {
  %0 = stablehlo.tanh %x : tensor<2x3xf32>
  %1 = stablehlo.add %0, %y : tensor<2x3xf32>
  return %1 : tensor<2x3xf32>
}
"""
CUSTOM = "stablehlo.custom_call @my_kernel(%x) : (tensor<2x3xf32>) -> tensor<2x3xf32>"
T = "tensor<2x3xf32>"
WITH_SIDE_EFFECT = f"stablehlo.custom_call @my_log(%x) {{has_side_effect = true}} : ({T}) -> ()"
RESOURCE = '{{-# dialect_resources: {{ builtin: {{ w: "0x04000000{}" }} }} #-}}'


def with_op(op):
    return TEXT.replace(f"stablehlo.tanh %x : {T}", op)


def with_constant(value):
    return with_op(f"stablehlo.constant {value} : {T}")


WITH_CUSTOM_CALL = with_op(CUSTOM)


class Pair(typing.NamedTuple):
    low: jax.Array
    high: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Layer:
    w: jax.Array
    unused: jax.Array


def agreeing(function, *args, backends=(CPU,), **settings):
    result = lockstep.compare_backends(function, *args, backends=list(backends), **settings)
    result.assert_all_close()
    return result


def portable(text):
    return modules.stablehlo.serialize_portable_artifact_str(text, "1.0.0")


def test_pytrees_keep_their_structure_and_name_their_leaves():
    @jax.jit
    def f(layer, x, scale):
        y = x @ layer.w * scale
        return {"range": Pair(y.min(), y.max()), "none": None, "layer": Layer(layer.w + 1, x)}

    result = agreeing(f, Layer(jnp.ones([6, 2]), X), X.astype(np.float64), 2.0)
    assert "f(layer.w: f32[6,2], x: f32[4,6], scale: f32[])" in result.call.title
    assert 'out["range"].high' in result.call.program.outputs
    own, expected = result.outputs[CPU], f(Layer(jnp.ones([6, 2]), X), X, 2.0)
    assert jax.tree.structure(own) == jax.tree.structure(expected)
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), own, expected)


@pytest.mark.slow
def test_static_arguments_methods_and_partials():
    class Net:
        factor = 3.0

        @functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="axis")
        def total(self, power, x, *, axis, shift):
            return (self.factor * x**power + shift).sum(axis)

        @staticmethod
        @jax.jit
        def twice(x):
            return 2 * x

    with lockstep.Session(Net(), backends=[CPU]) as session:
        for power, axis in ((2, 0), (3, 1), (2, 0)):
            own = session.call("total", power, X, shift=1.0, axis=axis).outputs[CPU]
            np.testing.assert_allclose(own, (3 * X**power + 1).sum(axis), 1e-5)
        assert session.call("twice", x=X).agrees
    own = agreeing(functools.partial(Net().total, 2, axis=0, shift=X), X).outputs[CPU]
    np.testing.assert_allclose(own, (3 * X**2 + X).sum(0), 1e-5)


def test_a_session_exports_once_for_each_shape():
    with lockstep.Session({"f": jax.jit(jnp.sin)}, backends=[CPU]) as session:
        first, again, other = (session.call("f", x).call.program for x in (X, X + 1, X[0]))
    assert first is again is not other


@pytest.mark.slow
def test_random_keys_go_in_and_come_out():
    @jax.jit
    def draw(key):
        key, own = jax.random.split(key)
        return key, jax.random.uniform(own, [5])

    result = agreeing(draw, jax.random.key(1), backends=[CPU, "tf_xla"])
    key, values = result.outputs[CPU]
    assert key == draw(jax.random.key(1))[0]
    np.testing.assert_array_equal(values, draw(jax.random.key(1))[1])
    assert "sharding annotations removed" in result.routes[CPU]


def test_float64_when_jax_has_it_switched_on():
    with jax.enable_x64():
        assert agreeing(jax.jit(jnp.square), X.astype(float)).outputs[CPU].dtype == np.float64


def test_a_resource_is_a_constant_like_any_other(tmp_path):
    x = X[:2, :3]
    text = with_constant("dense_resource<w>") + RESOURCE.format(x.tobytes().hex())
    (path := tmp_path / "p.mlir").write_text(text)
    np.testing.assert_array_equal(
        agreeing(lockstep.load_model(path).main, x, x).outputs["numpy"], 2 * x
    )


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x: x > 0, [1e-40, 1]),
        (lambda x: jnp.arctan2(jax.nn.relu(x), -1.0), [-0.0, 1]),
        (lambda x: jax.lax.scatter_add(x, np.int32([[2]]), x[None, :2], WINDOW), [1, 2, -3]),
    ],
    ids=["a subnormal", "the sign of a zero", "half a window"],
)
def test_xla_agrees_at_the_edges(function, values):
    agreeing(jax.jit(function), np.float32(values), backends=["tf_xla"])


def test_a_float16_sum_may_add_in_float16_only_when_it_is_fused():
    function = jax.jit(lambda x: jnp.tile(x, (40, 1)).sum(0, dtype=x.dtype))
    x = np.abs(np.random.default_rng(0).standard_normal([16, 16])).astype(np.float16)
    agreeing(function, x, backends=["tf_xla", CPU])


def test_a_sum_that_starts_from_one_is_undefined():
    function = jax.jit(lambda x: jax.lax.reduce_window(x, 1.0, jax.lax.add, (2,), (1,), "SAME"))
    result = lockstep.compare_backends(function, np.float32([1, 2, -3]), backends=["tf_xla"])
    assert "may use its initial value any number of times" in str(result)


def test_a_tie_is_no_failure():
    x, w = (
        np.random.default_rng(0).standard_normal(s).astype("f2") for s in ([512, 128], [128, 64])
    )
    result = agreeing(jax.jit(lambda x, w: jnp.argmax(x @ w, 1)), x, w)
    assert (result.outputs[CPU] != result.outputs["numpy"]).any() and "tie" in str(result)


@pytest.mark.slow
def test_modules_inside_a_tensorflow_loop_with_a_variable():
    step = jax2tf.convert(lambda x, w: jnp.tanh(x @ w), with_gradient=False)
    module = tf.Module()
    module.w = tf.Variable(X.T @ X / 9)

    def train(x):
        x = tf.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, step(y, module.w)), (0, x))[1]
        return module.w.assign_add(step(tf.transpose(x), x))

    module.train = tf.function(train, autograph=False)
    with lockstep.Session(module, backends=[CPU, "tf_xla"], audit=True) as session:
        for _ in range(2):
            own = session.call("train", X).assert_all_close().outputs["tf"]
            np.testing.assert_allclose(own, module.train(X), 1e-4, 1e-5)


def test_a_module_for_several_platforms():
    converted = jax2tf.convert(jnp.cos, native_serialization_platforms=["tpu", "cpu"])
    np.testing.assert_allclose(agreeing(lambda x: converted(x), X).outputs[CPU], np.cos(X), 1e-5)


def test_an_op_that_only_xla_can_run_is_said_to_be_compared_with_itself():
    function = jax.jit(lambda x: jax.lax.approx_max_k(x, 2)[0])
    why = lockstep.compare_backends(function, X, backends=["tf_xla"]).undecided["tf_xla"]
    assert "ApproxTopK and gives it to XLA, so XLA is compared with itself" in why


def test_lapack_gives_a_reference_although_iree_refuses_it():
    result = lockstep.compare_backends(jax.jit(jnp.linalg.inv), X @ X.T, backends=[CPU])
    np.testing.assert_allclose(result.outputs["numpy"], np.linalg.inv(X @ X.T), 1e-3)
    assert result.failed == {CPU: "compile"}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: jnp.sin(x), "wrap it in jax.jit"),
        (
            jax.jit(lambda x: x @ x),
            r"JAX cannot export lambda at .*sources_test.py:\d+: dot_general",
        ),
        (jax.jit(lambda x: jax.debug.print("{}", x)), "calls back into Python"),
        (
            jax.jit(lambda x: jax.ffi.ffi_call("my_kernel", jax.typeof(x))(x)),
            r"custom_call my_kernel at .*sources_test.py:\d+, which neither",
        ),
    ],
)
def test_a_function_that_cannot_run_gets_one_message(function, message):
    with pytest.raises(UsageError, match=message):
        lockstep.compare_backends(function, X, backends=[CPU])


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        f"// A comment\nmodule {{\n{TEXT}}}".encode("utf-8-sig"),
        TEXT.replace("@main", "@predict").encode(),
        f"{TEXT}func.func private @other() {{ return }}".encode(),
        TEXT.replace("@main", "private @main").encode(),
        portable(TEXT),
        modules.bytecode_of(modules.read(TEXT.encode())),
    ],
    ids=["plain", "Notepad", "module", "named", "two functions", "private", "portable", "bytecode"],
)
def test_each_form_of_a_file_is_the_same_program(tmp_path, data):
    (path := tmp_path / "program.mlir").write_bytes(data)
    x = X[:2, :3]
    with lockstep.Session(lockstep.load_model(path), backends=[CPU, "tf_xla"]) as session:
        (name,) = session.model.functions
        result = session.call(name, x, x).assert_all_close()
    np.testing.assert_allclose(result.outputs[CPU], np.tanh(x) + x, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shapes", ["static", "dynamic"])
def test_shape_sets_open_dimensions(check, tmp_path, shapes):
    (path := tmp_path / "p.mlir").write_text(TEXT.replace("2x3", "?x3"))
    flags = f"--target_backends={CPU},tf_xla", f"--iree_shapes={shapes}", "--strict"
    assert check(path, *flags, "--shape=arg0=5x3", "--shape=arg1=5x3")[0] == 0


def test_a_shape_that_jax_rules_out_is_refused(check, cli, tmp_path):
    shape = jax.export.symbolic_shape("2 * b, 3")
    exported = jax.export.export(jax.jit(lambda x: x.reshape(2, -1).sum(0)))
    (path := tmp_path / "p.mlir").write_text(
        exported(jax.ShapeDtypeStruct(shape, "f")).mlir_module()
    )
    assert check(path, "--shape=x=6x3")[0] == 0
    code, _, errors = cli("check", path, "--shape=x=5x3")
    assert code == 2 and "does not take (f32[5,3])" in errors


def test_generated_indices_stay_inside_their_table(cli, tmp_path):
    table = np.random.default_rng(0).standard_normal([300, 4]).astype("f")
    exported = jax.export.export(jax.jit(lambda ids: jnp.take(table, ids, 0)))(np.int32([1, 2]))
    (path := tmp_path / "p.mlir").write_text(exported.mlir_module())
    code, output, _ = cli("check", path, "--strict")
    assert code == 0 and "299" in output


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (TEXT.replace("%0, %y", "%0, %z"), "not valid StableHLO. Line 3: use of undeclared"),
        (TEXT[:-30], "not valid StableHLO"),
        (TEXT.replace("tanh", "tanhh"), "Line 2: custom op 'stablehlo.tanhh' is unknown"),
        ("", "no public function"),
        ("func.func @main(%x: i32) -> i32 { return %x : i32 }", "a value of the type i32"),
        (TEXT.replace("stablehlo.add", "arith.addf"), "arith.addf"),
        (WITH_CUSTOM_CALL, "custom_call my_kernel at"),
        (portable(TEXT).replace(b"v1.0.0", b"v9.0.0"), "It is StableHLO 9.0.0, and"),
        (portable(TEXT)[:-20], "damaged"),
        ("module {" * 50_000, "nested"),
        ("func.func @main() { return }", "returns nothing"),
        (with_constant("sparse<[[0, 1]], [2.0]>"), "a sparse constant"),
        (with_constant("dense_resource<__elided__>"), "weights were left out"),
        (with_constant("dense_resource<w>") + RESOURCE.format("00" * 8), "8 bytes is no f32[2,3]"),
        (with_op(f"func.call @main(%x, %y) : ({T}, {T}) -> {T}"), "calls itself"),
        (TEXT.replace("  return", f"{WITH_SIDE_EFFECT}\nreturn"), "custom_call my_log at"),
    ],
    ids=range(16),
)
def test_a_bad_file_gets_one_message(cli, tmp_path, data, message):
    (path := tmp_path / "bad.mlir").write_bytes(data if isinstance(data, bytes) else data.encode())
    code, _, errors = cli("check", path)
    last = errors.strip().splitlines()[-1]
    assert code == 2 and message in last and "Traceback" not in errors


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (portable(TEXT).replace(b"v1.0.0", b"v9.0.0"), "It is StableHLO 9.0.0, and TensorFlow"),
        (WITH_CUSTOM_CALL, "custom_call my_kernel"),
        (TEXT[:-30], "not valid StableHLO"),
    ],
    ids=["too new", "custom call", "malformed"],
)
def test_a_bad_module_inside_a_function_gets_one_message(module, message):
    facts = {"version": 9, "Tout": [tf.float32], "Sout": [[2, 3]], "platforms": ["CPU"]}
    with pytest.raises(UsageError, match=message):
        lockstep.compare_backends(
            lambda x: xla.call_module([x, x], module=module, **facts), X[:2, :3]
        )


WITHOUT_JAX = """
import sys
sys.modules.update(jax=None, jaxlib=None)
from lockstep.cli.main import main
print("exit", main(["check", "p.mlir"]), main(["check", "m", "--target_backends=tf_xla"]))
main(["replay", "bundle"])
"""

ONLY_TENSORFLOW = """
import sys
import lockstep, numpy as np, tensorflow as tf
before = set(sys.modules)  # TensorFlow itself imports JAX where that is installed.
x = np.float32([-2, 3])
result = lockstep.compare_backends(tf.pow, x, x, backends=["iree_llvmcpu"], audit=True)
assert result.locate().ops
parts = "jax", "scipy"
print("imported:", [name for name in set(sys.modules) - before if name.startswith(parts)])
"""


@pytest.mark.slow
def test_without_jax_the_message_says_what_to_install(python, tmp_path):
    (tmp_path / "p.mlir").write_text(TEXT)
    module = tf.Module()
    module.f = tf.function(jax2tf.convert(jnp.sin), [tf.TensorSpec([3])], autograph=False)
    tf.saved_model.save(module, str(tmp_path / "m"))
    lockstep.compare_backends(jax.jit(jnp.power), X, X // 1, backends=[CPU]).save(
        tmp_path / "bundle"
    )
    _, output = python("-c", WITHOUT_JAX)
    assert "exit 2 3" in output and output.count(stablehlo.INSTALL) >= 2, output
    assert "NaN or an infinity is in a different place" in output and "ModuleNot" not in output
    assert "the reference is XLA too" in output


@pytest.mark.slow
def test_a_tensorflow_user_imports_no_jax(python):
    assert "imported: []" in python("-c", ONLY_TENSORFLOW)[1]


ON_KERAS = """
import keras, lockstep, numpy as np
q, v = keras.Input([None, 4], name="q"), keras.Input([None, 4], name="v")
keras.Model([q, v], keras.layers.MultiHeadAttention(1, 4)(q, v)).save("m.keras")
result = lockstep.check_model("m.keras", backends=["iree_llvmcpu"], shape=["q=2x3x4", "v=2x5x4"])
result.assert_all_close()

class Raised(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(8, kernel_initializer=keras.initializers.Constant(-1))

    def call(self, x):
        return keras.ops.power(self.dense(x), x)

print(lockstep.compare_backends(Raised(), np.full([4, 8], 2.0), backends=["iree_llvmcpu"]).locate())
"""


@pytest.mark.slow
def test_keras_on_jax_from_a_file_and_from_a_class(python, tmp_path):
    (tmp_path / "net.py").write_text(ON_KERAS)
    code, output = python("net.py", KERAS_BACKEND="jax")
    assert code == 0 and 'stablehlo.power "XlaCallModule/power" at net.py:14' in output, output
