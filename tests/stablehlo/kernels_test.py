"""The NumPy kernels against two implementations that share no code with them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from lockstep.ir import rules, slicing
from lockstep.ir.interpreter import runner_for
from lockstep.ir.program import STABLEHLO, Export
from lockstep.ir.trace import trace_call
from lockstep.judge import float64
from lockstep.sources import opening
from lockstep.sources.stablehlo import instructions, kernels, modules
from lockstep.sources.stablehlo.other_runners import OnXla, on_reference_interpreter

random = np.random.default_rng(0)


def floats(*shape, dtype=np.float32):
    return (2 * random.standard_normal(shape)).astype(dtype)


X, Y, IMAGE, SQUARE = floats(4, 6), floats(4, 6), floats(2, 7, 6, 4), floats(2, 4, 4)
EDGES = np.float32([0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1, -1, 3e9, np.inf, -np.inf, np.nan])
INTEGERS = np.int32([0, 1, -1, 7, -7, 33, 2**31 - 1, -(2**31)])
INDICES, COMPLEX = np.int32([3, 0, -1, 9, 3]), (X + 1j * Y).astype(np.complex64)


def pairs(values):
    return np.repeat(values, len(values)), np.tile(values, len(values))


def conv(x, kernel, **options):
    options = {"window_strides": (1, 1), "padding": "SAME", **options}
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, dimension_numbers=layout, **options)


def pool(x, start=-np.inf, combine=lax.max, **options):
    return lax.reduce_window(x, start, combine, (1, 3, 2, 1), (1, 2, 1, 1), "SAME", **options)


def gradient(function, *numbers):
    return jax.grad(lambda *xs: jnp.sum(jnp.sin(function(*xs))), numbers or 0)


def nested_loops(x, y):
    def turn(total, row):
        inner = lax.fori_loop(0, 3, lambda n, z: z * 0.5 + y[n], row)
        return lax.cond(row[0] > 0, lambda: total + inner, lambda: total - y[0]), inner.sum()

    return lax.scan(turn, y[1], x)


UNARY = """abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp expm1 floor
    is_finite log log1p logistic neg round rsqrt sign sin sinh sqrt square tan tanh""".split()
BINARY = "add atan2 div eq ge gt le lt max min mul ne nextafter pow rem sub".split()
ON_INTEGERS = """add bitwise_and bitwise_or bitwise_xor div max mul rem shift_left
    shift_right_arithmetic shift_right_logical""".split()

CASES = {
    **{name: (getattr(lax, name), np.append(EDGES[EDGES != 3e9], X)) for name in UNARY},
    **{name: (getattr(lax, name), *pairs(EDGES[2:])) for name in BINARY},
    **{f"integer {name}": (getattr(lax, name), *pairs(INTEGERS)) for name in ON_INTEGERS},
    "bits": (lambda x: (lax.clz(x), lax.population_count(x), ~x, abs(x), jnp.sign(x)), INTEGERS),
    "unsigned": (lambda x, y: (x // y, x % y, x > y), *pairs(INTEGERS.astype(np.uint8))),
    "casts": (lambda x: [x.astype(t) for t in ("i4", "i1", "u1", "?", "f2", "bfloat16")], EDGES),
    "bitcast": (lambda x: [lax.bitcast_convert_type(x, t) for t in ("i4", "u1")], X),
    "round to even": (jnp.round, EDGES),
    "reduce_precision": (lambda x: lax.reduce_precision(x * 1e3**x, 5, 3), X),
    "clamp and select": (lambda x, y: jnp.where(x > 0, lax.clamp(-1.0, x, 1.0), y), X, Y),
    "complex": (lambda z: (z * z.conj() / (z + 1), abs(z), jnp.exp(z), z.imag * 1j), COMPLEX),
    "fft": (lambda x, z: (jnp.fft.irfft(jnp.fft.rfft2(x)), jnp.fft.fft(z)), X, COMPLEX),
    "shapes": (lambda x: jnp.concatenate([x.T[::-2], x.reshape(6, 4)[1:]])[None] + x[:, 0], X),
    "pad": (lambda x: lax.pad(x, 7.0, [(1, -2, 1), (-1, 2, 0)]), X),
    "windows by index": (
        lambda x, at: lax.dynamic_update_slice(x, lax.dynamic_slice(-x, at[:2], (2, 3)), at[3:]),
        X,
        INDICES,
    ),
    "constants": (lambda x: x + np.arange(24).reshape(4, 6).astype(x.dtype), X.astype("bfloat16")),
    "einsum": (lambda a, b: jnp.einsum("bhwc,bcd->dbwh", a, b), IMAGE, SQUARE),
    "widening dot": (
        lambda x: jnp.matmul(x, x.T, preferred_element_type=np.int32),
        (40 * X).astype(np.int8),
    ),
    "attention": (lambda q: jax.nn.dot_product_attention(q, q, q), IMAGE.astype("bfloat16") / 4),
    "empty": (lambda x: (x.T @ x, x.sum(0), jnp.sort(x, 0), jnp.cumsum(x, 0)), floats(0, 3)),
    "reductions": (lambda x: (x.sum(), x.prod(0), x.max(1), (x > 0).any(0), x.var(1)), X),
    "argmax": (lambda x: (x.argmax(1), x.argmin(0), jnp.round(x / 3).argmax()), X),
    "argmax of NaN": (jnp.argmax, EDGES),
    "running totals": (lambda x: (x.cumsum(1), lax.cummax(x, 0, reverse=True), x.cumprod()), X),
    "cumlogsumexp": (lax.cumlogsumexp, X),
    "sort": (lambda x: (jnp.sort(x), jnp.argsort(x), jnp.argsort(x, descending=True)), EDGES),
    "sort by two keys": (lambda x, y: lax.sort((jnp.round(x / 3), y), 0, num_keys=2), X, Y),
    "top_k": (lambda x: lax.top_k(jnp.round(x) + 0.5, 4), X),
    "gather": (lambda x, at: (x[at], x[at, at], jnp.take(x, at, 1)), X, INDICES),
    "batched gather": (jax.vmap(lambda row, at: row[at]), X, INDICES[:4]),
    "scatter": (
        lambda x, at: (x.at[at].add(1.5), x.at[:, at[:4]].set(2.0), x.at[at, at].max(1.0)),
        X,
        INDICES,
    ),
    "batched scatter": (jax.vmap(lambda row, at: row.at[at].mul(3.0)), X, INDICES[:4]),
    "scatter with a body": (
        lambda x, at: x.at[at].apply(lambda y: jnp.maximum(y, jnp.sqrt(y)) + 1),
        np.float32([-4, 1, 2, 9]),
        INDICES,
    ),
    "zeta and polygamma": (
        lambda n, x: (lax.zeta(n, x), lax.polygamma(n, x), lax.digamma(x)),
        *pairs(np.float32([0, 1, 2, 3, -2, 0.5, 2.5])),
    ),
    "convolution": (functools.partial(conv, window_strides=(2, 1)), IMAGE, floats(3, 2, 4, 5)),
    "dilated": (
        functools.partial(
            conv, padding=[(2, -1), (0, 3)], lhs_dilation=(2, 1), rhs_dilation=(1, 2)
        ),
        IMAGE,
        floats(3, 2, 4, 5),
    ),
    "grouped gradient": (
        gradient(functools.partial(conv, feature_group_count=2), 0, 1),
        IMAGE / 8,
        floats(3, 3, 2, 6) / 8,
    ),
    "pools": (lambda x: (pool(x), pool(x, 0.0, lax.add, window_dilation=(1, 2, 1, 1))), IMAGE),
    "gradient of a pool": (gradient(pool), IMAGE),
    "random": (lambda seed: jax.random.normal(jax.random.key(seed), [3, 4]), np.int32(3)),
    "nested loops": (nested_loops, X, Y),
    "gradient of loops": (gradient(lambda x, y: nested_loops(x, y)[0], 0, 1), X, Y),
    "switch": (lambda n, x: lax.switch(n, [jnp.sin, jnp.cos, lambda y: y], x), np.int32(7), X),
    "while": (lambda x: lax.while_loop(lambda y: y.sum() < 99, lambda y: y * y + 1, x), X / 9),
    "passes through": (lambda x, y: (y, x, y, 2.0), X, Y),
}

# It ends the process on a division by zero, an empty sort and an FFT, has no total order for NaN,
# and lets a scatter overwrite an operand that is used again.
NOT_ON_THE_INTERPRETER = {
    "integer div",
    "integer rem",
    "unsigned",
    "empty",
    "fft",
    "sort",
    "scatter",
}


def assert_alike(actual, expected):
    assert len(actual) == len(expected)
    for a, b in zip(actual, map(np.asarray, expected), strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if a.dtype.kind in "iub":
            np.testing.assert_array_equal(a, b)
        else:
            limit = 2e-5 if a.itemsize > 2 else 2e-2
            np.testing.assert_allclose(a.astype(complex), b.astype(complex), limit, limit)


def bind(function, *args):
    model = opening.model_of(jax.jit(function))
    return model.bind("__call__", args, {})


@pytest.mark.parametrize("name", CASES)
def test_the_reference_gives_what_xla_and_the_reference_interpreter_give(name):
    function, *args = CASES[name]
    binding = bind(function, *args)
    outcome = runner_for(binding.program).run(binding.args, {})
    outputs = outcome.outputs
    assert not outcome.ops_on_xla
    assert_alike(outputs, jax.tree.leaves(jax.jit(function)(*args)))
    if name not in NOT_ON_THE_INTERPRETER:
        text = binding.program.export(Export(STABLEHLO, binding.args)).text
        assert_alike(outputs, on_reference_interpreter(text, binding.args))


@pytest.mark.parametrize("name", list(CASES)[len(UNARY + BINARY + ON_INTEGERS) :])
def test_a_slice_of_all_the_ops_is_the_same_program(name):
    binding = bind(*CASES[name])
    trace = trace_call(binding.program, binding.args)
    values = slicing.intermediates(trace, trace.steps)
    piece = slicing.cut(trace, trace.steps, values)
    outputs = runner_for(piece.program).run(piece.args, piece.state).outputs
    assert_alike(outputs, [value.array for value in values])
    state, args = piece.state, iter(piece.args)
    given = [next(args) if s.kind == "argument" else state[s.name] for s in piece.program.slots]
    assert "custom_call" not in (text := piece.program.export(Export(STABLEHLO, given)).text)
    assert all(step.op.type in text for step in trace.steps)
    assert not isinstance(float64.exact(piece.program, given), str)


def one_op(op, dtype, result, count=1, attributes=""):
    given, made = (f"tensor<{modules.ELEMENT_TYPES[name]}>" for name in (dtype, result))
    names = [f"%x{index}" for index in range(count)]
    return f"""func.func @main({", ".join(f"{name}: {given}" for name in names)}) -> {made} {{
      %y = "{op}"({", ".join(names)}) {attributes} : ({", ".join([given] * count)}) -> {made}
      return %y : {made}
    }}"""


F, C, INF = "float32", "complex64", np.inf
NO_MANTISSA = "{exponent_bits = 8 : i32, mantissa_bits = 0 : i32}"


@pytest.mark.parametrize(
    ("op", "dtype", "inputs", "expected", "attributes"),
    [
        ("chlo.lgamma", F, [-INF], np.float32(INF), ""),
        ("chlo.digamma", F, [0], np.float32(np.nan), ""),
        ("chlo.erf_inv", F, [-0.0], np.float32(-0.0), ""),
        ("chlo.acosh", C, [complex(0, -0.0)], np.complex64(1.5707964j), ""),
        ("stablehlo.atan2", C, [1 + 1j, 2 - 1j], np.complex64(0.2940013 + 0.6412373j), ""),
        ("stablehlo.convert", C, [1j], np.False_, ""),
        ("stablehlo.convert", C, [2 + 0j], np.True_, ""),
        ("stablehlo.clamp", F, [-0.0, 0, 1], np.float32(0), ""),
        ("stablehlo.divide", C, [1, complex(INF, INF)], np.complex64(0), ""),
        ("stablehlo.divide", C, [complex(INF, INF), 0.5], np.complex64(complex(INF, INF)), ""),
        ("stablehlo.divide", C, [1 + 1j, complex(-0.0, 0)], np.complex64(complex(-INF, -INF)), ""),
        ("stablehlo.reduce_precision", F, [3], np.float32(2), NO_MANTISSA),
        ("stablehlo.reduce_precision", F, [6], np.float32(8), NO_MANTISSA),
    ],
)
def test_edge_values_are_the_reference_interpreters(op, dtype, inputs, expected, attributes):
    text = one_op(op, dtype, expected.dtype.name, len(inputs), attributes)
    module = modules.read(text.encode())
    (own,) = instructions.main_of(module).instructions
    inputs = [np.array(value, dtype) for value in inputs]
    for (found,) in kernels.run(own, inputs), on_reference_interpreter(text, inputs):
        np.testing.assert_allclose(found, expected, 1e-6)
        assert dtype == C or expected != 0 or np.signbit(found) == np.signbit(expected)


SCATTER_OF_TWO = """
func.func @main(%x: tensor<3xf32>, %n: tensor<3xi32>, %at: tensor<4x1xi32>, %new: tensor<4xf32>,
                %ones: tensor<4xi32>, %scale: tensor<f32>) -> (tensor<3xf32>, tensor<3xi32>) {
  %r:2 = "stablehlo.scatter"(%x, %n, %at, %new, %ones) ({
  ^bb0(%a: tensor<f32>, %b: tensor<i32>, %c: tensor<f32>, %d: tensor<i32>):
    %0 = stablehlo.multiply %c, %scale : tensor<f32>
    %1 = stablehlo.add %a, %0 : tensor<f32>
    %2 = stablehlo.add %b, %d : tensor<i32>
    stablehlo.return %1, %2 : tensor<f32>, tensor<i32>
  }) {scatter_dimension_numbers = #stablehlo.scatter<inserted_window_dims = [0],
      scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}
    : (tensor<3xf32>, tensor<3xi32>, tensor<4x1xi32>, tensor<4xf32>, tensor<4xi32>)
    -> (tensor<3xf32>, tensor<3xi32>)
  return %r#0, %r#1 : tensor<3xf32>, tensor<3xi32>
}"""


def test_a_scatter_of_two_arrays_whose_body_uses_a_value_from_outside():
    module = modules.read(SCATTER_OF_TWO.encode())
    (own,) = instructions.main_of(module).instructions
    at, new = np.int32([[2], [0], [2], [7]]), np.float32([1, 2, 3, 4])
    inputs = np.ones(3, "f"), np.zeros(3, "i"), at, new, np.ones(4, "i"), np.array(10, "f")
    assert kernels.has_kernel(own)
    assert [x.tolist() for x in kernels.run(own, inputs)] == [[21, 1, 41], [1, 0, 2]]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda y: lax.cond(y > 0, jnp.sqrt, jnp.square, y), [16, 1, 3]),
        (lambda y: lax.while_loop(lambda z: z < 99, lambda z: z * z, y), [256, 1, 6561]),
        (lambda y: jnp.stack([y, -y, y / 2]).min(), [-4, 1, -81]),
    ],
    ids=["branch", "loop", "array"],
)
def test_a_body_may_hold_more_than_arithmetic(body, expected):
    """XLA ends the process on some of these, so it is no judge."""
    binding = bind(lambda x, at: x.at[at].apply(body), np.float32([-4, 1, 81]), np.int32([2, 0, 2]))
    outcome = runner_for(binding.program).run(binding.args, {})
    assert outcome.outputs[0].tolist() == expected and not outcome.ops_on_xla


def test_an_op_that_falls_back_on_xla_keeps_nan():
    text = one_op("stablehlo.maximum", F, F, 2)
    for pair in ([-4, np.nan], [np.nan, -4]):
        assert np.isnan(OnXla(lambda: text).run([np.array(x, F) for x in pair])[0])


def test_plus_zero_is_the_larger_zero():
    binding = bind(lambda x, y: (lax.max(x, y), lax.min(x, y)), *pairs(EDGES[:2]))
    signs = np.signbit(runner_for(binding.program).run(binding.args, {}).outputs)
    assert signs.tolist() == [[False, False, False, True], [False, True, True, True]]


def test_float64_is_float64():
    binding = bind(lambda x: lax.fori_loop(0, 2, lambda _, y: (y + 1) - 1, x), np.float32(1e-10))
    assert runner_for(binding.program).run(binding.args, {}).outputs[0] == 0
    assert float64.exact(binding.program, binding.args).results["out"] == pytest.approx(1e-10, 1e-5)


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        (lambda x: x.argmax(0), rules.ARGMAX),
        (lambda x: x.argmin(1), rules.ARGMIN),
        (jnp.argsort, rules.TOP_K),
        (lambda x: jnp.argsort(x, 0), rules.CHOOSE),
        (jnp.sort, rules.PICK),
        (lambda x: x.sum(0), rules.SUM_IN_OWN_TYPE),
        (lambda x: x.cumsum(0), rules.SUM_IN_OWN_TYPE),
    ],
)
def test_an_op_with_a_body_is_judged_as_what_the_body_makes_it(function, rule):
    assert rule in {op.rule for op in bind(function, X).program.ops()}
