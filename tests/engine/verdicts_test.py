"""Verdicts with no tolerance given: in 16 bits, on ties, over many calls, and op by op."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import lockstep
from lockstep.backends.registry import BackendSpec
from lockstep.judge import limits
from lockstep.judge.evidence import Evidence
from lockstep.settings import resolve

CPU, F16, BF16, F32 = "iree_llvmcpu", np.float16, ml_dtypes.bfloat16, np.float32
FAULTS = Path(__file__).parents[2] / "benchmarks" / "verdicts" / "faults.py"


def normal(dtype, *shape, seed=0, mean=0.0, scale=1.0):
    return (mean + scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def spoiled(expression):
    factory = f"{Path(__file__).with_name('spoiling.py')}:Spoiled"
    return BackendSpec("faulty", factory).with_settings(resolve()).with_options(result=expression)


def with_fault(fault):
    spec = BackendSpec("faulty", f"{FAULTS}:Faulty").with_settings(resolve())
    return spec.with_options(fault=fault)


def planted(function, fault, op):
    """The faulty backend reads from the function's name which op to miscompile."""
    named = tf.function(lambda *args: function(*args), autograph=False)
    named.__name__ = f"f@{json.dumps({fault: op})}"
    return named


def squares(x):
    return tf.reduce_sum(x * x, -1)


def mlp(x, w):
    for layer in tf.unstack(w):
        x = tf.nn.relu(x @ layer)
    return x


def transformer(x, w):
    def norm(x):
        x = x - tf.reduce_mean(x, -1, keepdims=True)
        return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-5)

    causal = np.tril(np.ones([x.shape[0]] * 2, bool))
    for q, k, v, up in (tf.unstack(block) for block in tf.unstack(w)):
        h = norm(x)
        scores = tf.matmul(h @ q, h @ k, transpose_b=True) / 8
        x = x + tf.nn.softmax(tf.where(causal, scores, tf.constant(-1e4, x.dtype))) @ (h @ v)
        x = x + tf.tanh(norm(x) @ up)
    return x


def batch_norm(x):
    ones = tf.ones(x.shape[-1])
    return tf.compat.v1.nn.fused_batch_norm(x, ones, 0 * ones, is_training=True)[0]


def mandelbrot(c):
    z = c
    for _ in range(30):
        z = tf.clip_by_value(z * z + c, -2.0, 2.0)
    return z


EIGHTH, MASK, HALF = "an eighth of the terms dropped", "a dropped mask", "an op in half precision"
FEW = "1 term in 64 dropped"
ROWS = normal(F16, 8, 4096)
DEEP = [normal(BF16, 16, 1024), normal(BF16, 1024, 16, seed=1)]
BLOCKS = [normal(BF16, 16, 64), normal(BF16, 12, 4, 64, 64, seed=1, scale=1 / 8)]
LAYERS = [normal(F16, 8, 64), normal(F16, 24, 64, 64, seed=1, scale=2**0.5 / 8)]

WRONG = {
    "bfloat16 sum": (planted(squares, EIGHTH, "Sum"), [normal(BF16, 8, 4096)], EIGHTH),
    "float16 sum": (planted(squares, FEW, "Sum"), [ROWS], FEW),
    "float16 sum, 256 terms": (squares, [ROWS], f"y - {(F32(ROWS[:, :256]) ** 2).sum(1).tolist()}"),
    "one sum, narrowed": (planted(tf.reduce_sum, HALF, "Sum"), [normal(F32, 10**6)], HALF),
    "bfloat16 matmul": (tf.matmul, DEEP, "y.astype(float) * 1.2"),
    "causal mask": (planted(transformer, MASK, "SelectV2_11"), BLOCKS, MASK),
    "float16 MLP": (mlp, LAYERS, "y * 1.05"),
    "batch norm": (batch_norm, [normal(F32, 16, 8, 8, 4, mean=100)], "y * 1.04"),
    "bfloat16 exp": (tf.exp, [normal(BF16, 500, scale=4)], "y.astype(float) * 1.01"),
    "bfloat16 norm": (lambda x: tf.norm(x, axis=1), [normal(BF16, 8, 4096)], "y + 1"),
    "small sine": (tf.sin, [normal(F32, 64, scale=1e-6)], "y * 1.04"),
    "resized bytes": (
        lambda x: tf.image.resize(x, (5, 5)),
        [np.arange(64, dtype=np.uint8).reshape(1, 8, 8, 1)],
        "y * 1.001",
    ),
    "conjugate": (tf.negative, [np.complex64([1e4 + 1e-3j])], "np.conj(y)"),
}


@pytest.mark.parametrize(
    "function, args, fault",
    [
        pytest.param(
            *case,
            id=name,
        )
        for name, case in WRONG.items()
    ],
)
def test_a_fault_fails_where_the_honest_backend_passes(function, args, fault):
    faulty = with_fault(fault) if fault in (EIGHTH, FEW, MASK, HALF) else spoiled(fault)
    result = lockstep.compare_backends(function, *args, backends=[CPU, faulty])
    assert result.failed == {"faulty": "mismatch"}, result
    assert not result.warnings


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_stale_variable_fails_at_the_first_call(shape):
    module = tf.Module()
    module.v = tf.Variable(np.ones(shape, BF16))
    module.step = tf.function(lambda x: module.v.assign_add(x), autograph=False)
    session = lockstep.Session(module, [CPU, with_fault("a stale variable")])
    assert session.call("step", np.full(shape, 0.016, BF16)).failed == {"faulty": "mismatch"}


def test_only_assert_all_equal_sees_the_sign_of_zero():
    result = lockstep.compare_backends(tf.negative, F32([0, 1]), backends=[spoiled("y + 0.0")])
    assert result.agrees
    with pytest.raises(lockstep.MismatchError, match="sign of zero"):
        result.assert_all_equal()


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, shape).astype(np.uint8)


RIGHT = {
    "sum with a literal": (
        lambda x: tf.constant(F16([[-1.149, -3.43, 3.91], [2.299, 3.57, 2.24]])) @ x,
        [F16([[2], [2], [2]])],
    ),
    "centred sum": (lambda x: tf.reduce_sum(x - tf.reduce_mean(x)), [normal(F32, 50_000, mean=3)]),
    "pixels": (lambda x: tf.cast(tf.image.resize(x, (50, 50)), tf.uint8), [pixels(1, 64, 64, 3)]),
    "argmax": (
        lambda x, w: tf.argmax(x @ w, -1),
        [normal(F16, 512, 256), normal(F16, 256, 100, seed=1)],
    ),
    "top_k": (
        lambda x, w: tf.math.top_k(tf.sigmoid(8 * x @ w), 5).indices,
        [normal(F32, 64, 32), normal(F32, 32, 100, seed=1, scale=0.18)],
    ),
    "digits": (
        lambda x: tf.floor(tf.math.log(x) / tf.math.log(10.0)),
        [F32(10.0 ** np.arange(30))],
    ),
    "saturated softmax": (lambda x: tf.floor(tf.nn.softmax(x)), [normal(F32, 4096, 2, scale=12)]),
    "resized image": (lambda x: tf.image.resize(x, (48, 48)) / 255, [pixels(1, 64, 64, 3)]),
    "chaos": (mandelbrot, [np.linspace(-2, -1.5, 500, dtype=F32)]),
}


@pytest.mark.parametrize("function, args", RIGHT.values(), ids=RIGHT)
def test_a_correct_program_agrees(function, args):
    assert lockstep.compare_backends(function, *args, backends=[CPU]).assert_all_close()


def swapped(a, b, turns):
    return tf.while_loop(lambda i, *_: i < turns, lambda i, a, b: (i + 1, b, a), (0, a, b))[1]


HANDED_BACK = {
    "a branch": (lambda a, b, c: tf.cond(c, lambda: a, lambda: b), np.True_),
    "one swap": (swapped, np.int32(1)),
    "two swaps": (swapped, np.int32(2)),
    "no turn": (swapped, np.int32(0)),
    "beside another op": (lambda a, b, c: (a, b * c), F32(0)),
}


@pytest.mark.parametrize("function, last", HANDED_BACK.values(), ids=HANDED_BACK)
def test_a_wrong_result_that_should_be_an_argument_is_no_rounding(function, last):
    result = lockstep.compare_backends(
        function, F32([1]), F32([2]), last, backends=[spoiled("y * 1.5")]
    )
    assert not result.agrees, result


def pool_gradient(x):
    window = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "SAME"}
    y = tf.nn.max_pool2d(x, **window)
    return tf.raw_ops.MaxPoolGrad(orig_input=x, orig_output=y, grad=y + 1, **window)


RIGHT_ON_XLA = {
    "folded constants": (lambda x: (x + F16(-2.494)) - F16(2), F16([4, 5])),
    "equal maxima": (pool_gradient, np.round(normal(F32, 1, 15, 5, 1))),
    "ill-conditioned": (tf.linalg.det, normal(F32, 8, 92, 92) / 4),
    "nearly singular": (tf.linalg.inv, F16([[1, 1, 1], [1, 1, -0.0185], [0.0216, -0.0317, 1]])),
}


@pytest.mark.parametrize("function, x", RIGHT_ON_XLA.values(), ids=RIGHT_ON_XLA)
def test_what_xla_may_do_agrees(function, x):
    result = lockstep.compare_backends(function, x, backends=["tf_xla"])
    assert not np.array_equal(*(result.outcomes[name].outputs[0] for name in ("tf", "tf_xla")))
    assert result.agrees, result


@pytest.mark.parametrize("then", [tf.identity, tf.floor])
def test_a_product_may_be_added_before_it_is_rounded(then):
    """On a CPU with fused multiply-add, XLA's result is not zero at each row's maximum."""

    def function(x):
        product = x * x[0]
        return then(product - tf.reduce_max(product, -1, keepdims=True))

    result = lockstep.compare_backends(function, normal(F32, 8, 8), backends=["tf_xla"])
    assert result.agrees, result


@pytest.mark.parametrize("divide", [tf.math.floordiv, tf.truncatediv])
@pytest.mark.parametrize("x, y, agrees", [(1, 0.1, True), (1, 0.11, False), (6, 3, False)])
def test_a_quotient_that_rounds_to_a_whole_number_is_a_tie(divide, x, y, agrees):
    """The float32 that is nearest to 0.1 goes into 1 just under ten times."""
    result = lockstep.compare_backends(divide, F32([x]), F32([y]), backends=[spoiled("y - 1")])
    assert result.agrees == agrees, result


@pytest.mark.parametrize("y, agrees", [(0.1, True), (0.11, False)])
def test_a_remainder_may_follow_a_rounded_quotient(y, agrees):
    backends = [spoiled("0 * y")]
    result = lockstep.compare_backends(tf.math.floormod, F32([1]), F32([y]), backends=backends)
    assert result.agrees == agrees, result


@pytest.mark.parametrize("change, agrees", [("y - 1", True), ("y - 3", False)])
def test_an_earlier_tie_counts_where_no_audit_can_run(monkeypatch, change, agrees):
    monkeypatch.setattr(limits, "MAX_AUDIT_BYTES", 0)
    x, backends = np.full(4000, 1e-4, F32), [spoiled(change)]
    result = lockstep.compare_backends(
        lambda x: tf.floor(tf.floor(tf.cos(x))), x, backends=backends
    )
    assert result.agrees == agrees, result


def test_a_sliding_sum_may_keep_the_rounding_of_values_that_have_left_it():
    x = normal(F32, 1, 4, 4, 32) * np.repeat(F32([100, 0.1]), 16)
    result = lockstep.compare_backends(tf.nn.local_response_normalization, x, backends=["tflite"])
    tf_result, own = (result.outcomes[name].outputs[0] for name in ("tf", "tflite"))
    assert np.abs(own / tf_result - 1).max() > 1e-4
    assert result.agrees, result


def test_a_scatter_may_add_the_old_value_with_each_update_and_take_it_away():
    args = F32([7.305154]), np.zeros((32, 1), np.int32), np.ones(32, F32)
    result = lockstep.compare_backends(tf.tensor_scatter_nd_add, *args, backends=["tflite"])
    assert abs(result.outcomes["tflite"].outputs[0][0] - 39.305154) > 5e-5
    assert result.agrees, result
    backends = [spoiled("y + 1e-4")]
    assert not lockstep.compare_backends(tf.tensor_scatter_nd_add, *args, backends=backends).agrees


@pytest.mark.parametrize("change, agrees", [("y", True), ("y * 1.003", False)])
def test_the_largest_powers_may_err_the_most(change, agrees):
    x, y = np.linspace(0.9, 2.7, 32, dtype=F16), np.linspace(1.5, -1, 32, dtype=F16)
    x[0], y[0] = 2.841796875, 4.78125
    result = lockstep.compare_backends(tf.pow, x, y, backends=[spoiled(change)])
    assert result.agrees == agrees, result


def transposed_product(x):
    return tf.transpose(x @ tf.constant(normal(BF16, 6, 9, seed=1, scale=2)))


def test_a_product_may_add_in_16_bits_only_when_it_is_fused_with_a_transpose():
    x = normal(BF16, 2, 6, seed=1, scale=2)
    result = lockstep.compare_backends(transposed_product, x, backends=["tf_xla"])
    assert result.agrees, result
    assert "accumulates in bfloat16" in str(result)


@pytest.mark.parametrize("change", ["y * 1.02", "y + (np.arange(18).reshape(9, 2) == 3)"])
def test_a_fault_of_that_fused_pair_still_fails(change):
    x, backends = normal(BF16, 2, 6, scale=2), [spoiled(f"y if rest else {change}")]
    result = lockstep.compare_backends(transposed_product, x, backends=backends)
    assert result.failed == {"faulty": "mismatch"}


def test_the_sign_of_a_zero_is_at_fault_only_if_a_later_op_depends_on_it():
    """TFLite negates 0 to +0. Its softplus of -81 is 0, which is honest, and 0 / 0 is NaN."""
    result = lockstep.compare_backends(lambda x: 1 / -x, F32([0]), backends=["tflite"])
    assert not result.agrees
    assert "zero of the wrong sign" in str(result)

    def ratio(x):
        y = tf.reduce_max(tf.math.log_sigmoid(x))
        return y / y

    result = lockstep.compare_backends(ratio, F32([81]), backends=["tflite"])
    assert result.agrees, result
    assert "NaN or an infinity in other places than tf" in str(result)


def test_folding_constants_excuses_no_fault():
    function, x = RIGHT_ON_XLA["folded constants"]
    result = lockstep.compare_backends(function, x, backends=[spoiled("y + y.dtype.type(0.01)")])
    assert result.failed == {"faulty": "mismatch"}


def test_fused_ops_may_decide_as_float64_does():
    """ONNX Runtime keeps this softmax in float32, where it is just under 1."""

    def function(x):
        y = tf.nn.relu6(tf.nn.softmax(x))
        whole = tf.floor(tf.abs(y))
        return whole, tf.broadcast_to((whole < y)[None], [2, 1, 2])

    result = lockstep.compare_backends(function, F16([[27, 13]]), backends=["onnxruntime"])
    assert result.agrees, result


def test_a_decomposition_may_choose_other_signs_but_no_other_vectors():
    backends = ["tf_xla", CPU]
    assert lockstep.compare_backends(tf.linalg.svd, normal(F32, 8, 8), backends=backends).agrees
    wrong = lockstep.compare_backends(
        lambda x: tf.linalg.svd(x)[1], normal(F32, 8, 8), backends=[spoiled("y[::-1]")]
    )
    assert wrong.failed == {"faulty": "mismatch"}


def test_a_tie_is_counted_and_any_other_index_gets_its_margin():
    function, args = RIGHT["argmax"]
    moved = spoiled("np.where(np.arange(y.size) == 7, (y + 1) % 100, y)")
    result = lockstep.compare_backends(function, *args, backends=[CPU, moved])
    assert result.failed == {"faulty": "mismatch"}
    assert "ties that rounding could tip" in " ".join(result.verdicts[CPU].notes)
    assert "Not a tie: for the answer at [7]" in str(result)
    assert not result.locate(CPU).ops


def test_a_random_op_switches_the_referee_off_only_for_its_own_output():
    lstm = tf.keras.layers.LSTM(16, return_state=True, unroll=True)

    def function(x):
        return lstm(x)[2], 0 * tf.nn.dropout(x, 0.5) + 1

    x = normal(F32, 8, 4, 1024)
    result = lockstep.compare_backends(function, x, backends=[CPU, spoiled("y * 1.0001")])
    assert result.failed == {"faulty": "mismatch"} and result.verdicts[CPU].by_rounding


def test_an_audit_finds_a_fault_that_the_output_hides(tmp_path, cli):
    def hidden(x):
        return tf.maximum(tf.exp(x), 50.0) + x

    fault = "an op scaled by 3%"
    call = planted(hidden, fault, "Exp"), normal(F32, 16)
    assert lockstep.compare_backends(*call, backends=[with_fault(fault)]).agrees
    result = lockstep.compare_backends(*call, backends=[CPU, with_fault(fault)], audit=True)
    assert result.failed == {"faulty": "mismatch"}
    assert "1 op at fault" in str(result) and "verdicts_test.py:" in str(result)
    code, output, _ = cli("replay", result.save(tmp_path / "bundle"))
    assert code == 1 and "1 op at fault" in output


def test_a_less_precise_kernel_passes_with_a_note_that_names_it():
    args = normal(F16, 16, 1024), normal(F16, 1024, 16, seed=1)
    verdict = lockstep.compare_backends(tf.matmul, *args, backends=[CPU]).verdicts[CPU]
    assert verdict.agrees and "times tf's error" in verdict.notes[0]
    assert "accumulates in float16" in verdict.notes[0]


def test_a_fault_twice_the_recorded_sharpness_is_caught():
    sharpness = lockstep.compare_backends(mlp, *LAYERS, backends=[CPU]).verdicts[CPU].sharpness
    assert 0 < sharpness < 0.05
    faulty = spoiled(f"y.astype(float) * {1 + 2 * sharpness}")
    assert not lockstep.compare_backends(mlp, *LAYERS, backends=[faulty]).agrees


def test_vulkan_may_regroup_additions(vulkan):
    x = np.where(np.arange(512) % 4, normal(F32, 512), 9).astype(F32)
    args = x, x.copy(), normal(F32, 512, seed=1)
    backends = ["iree_vulkan", spoiled("y * 1.00001")]
    result = lockstep.compare_backends(lambda x, y, c: x * x - y * y + c, *args, backends=backends)
    assert result.failed == {"faulty": "mismatch"}, result


def test_an_audit_allows_a_fused_kernel_to_compute_its_inputs_again():
    def function(x):
        return tf.math.l2_normalize(x, 1) + 1

    x = normal(F32, 20, 384)
    assert lockstep.compare_backends(function, x, backends=["tflite"], audit=True).agrees


def test_a_narrow_sum_whose_running_total_swings_is_still_rounding():
    x, w = normal(F16, 2048, 512), normal(F16, 512, 8, seed=1, mean=1, scale=0.1)
    x[:8] = np.abs(x[:8]) * np.where(np.arange(512) < 256, 1, -1)
    backends = [CPU, spoiled("np.where(np.arange(8) == 3, y + 1, y)")]
    result = lockstep.compare_backends(tf.matmul, x, w, backends=backends)
    assert result.failed == {"faulty": "mismatch"}, result


@pytest.mark.slow
def test_a_large_model_with_a_few_sensitive_rows_needs_no_simulation(monkeypatch):
    def deep(x, w):
        for layer in range(40):
            x += tf.tanh(x @ w[layer]) / 8
        centred = x - tf.reduce_mean(x, -1, keepdims=True)
        return centred / tf.math.reduce_std(x, -1, keepdims=True)

    x, w = normal(F32, 2048, 64), normal(F32, 40, 64, 64, seed=1, scale=1 / 64)
    x[7] += 3000  # This row's mean cancels, so it rounds a thousand times worse than the others.
    wrong = spoiled("np.where(np.arange(2048)[:, None] == 9, y * 1.002, y)")
    assert not lockstep.compare_backends(deep, x, w, backends=[wrong]).agrees
    monkeypatch.delattr(Evidence, "against_good_kernel")
    verdict = lockstep.compare_backends(deep, x, w, backends=[CPU]).verdicts[CPU]
    assert verdict.agrees and not verdict.warnings and verdict.sharpness < 1e-4


def test_a_softmax_may_lose_small_terms_after_a_large_one():
    x = normal(F32, 4, 30000, scale=0.3)
    x[:, 0] = 17.5
    backends = [CPU, spoiled("y * 1.01")]
    result = lockstep.compare_backends(tf.nn.softmax, x, backends=backends, audit=True)
    assert result.failed == {"faulty": "mismatch"}, result
    assert "adds in a poor order" in result.verdicts[CPU].notes[0]


def test_terms_with_the_same_last_bits_all_round_the_same_way():
    x = normal(BF16, 6, 4096).astype(F32)
    x[:, 0], x[:, -1] = 500, -500
    x -= F32(1e-5)
    backends = [CPU, spoiled("y + 1e-3")]
    result = lockstep.compare_backends(lambda x: tf.reduce_mean(x, -1), x, backends=backends)
    assert result.failed == {"faulty": "mismatch"}, result


def test_a_narrow_sum_may_lose_small_terms_beside_a_large_total():
    weights = np.full((4, 2000), 1e-4, F16)
    weights[:, 0] = 0.8
    values = normal(F16, 2000, 16, mean=1, scale=0.1)
    for faulty in (spoiled("y * 0.9"), with_fault(FEW)):
        function = planted(tf.matmul, FEW, "MatMul")
        result = lockstep.compare_backends(function, weights, values, backends=[CPU, faulty])
        assert result.failed == {"faulty": "mismatch"}, result
    assert "accumulates in float16" in result.verdicts[CPU].notes[0]
