import numpy as np
import pytest
import tensorflow as tf

from lockstep.ir.program import ExportError
from lockstep.judge import float64
from lockstep.sources import opening
from lockstep.sources.tensorflow.lowering import lower


def bound(function, *args):
    def build():
        module = tf.Module()
        module.f = tf.function(function, autograph=False)
        return module

    return opening.build("m", build, ()).bind("f", args, {})


def run(binding):
    return binding.program.runner().run(binding.args, binding.initial).outputs


class Lazy(tf.Module):
    def __init__(self):
        self.first, self.second = tf.keras.layers.Dense(3), tf.keras.layers.Dense(3)
        hidden = tf.keras.layers.Dropout(0.5)
        self.drop = tf.function(lambda x: hidden(x, training=True), autograph=False)

    @tf.function
    def f(self, x):
        return self.first(x)

    @tf.function
    def g(self, x):
        return self.second(x)


def test_weights_do_not_depend_on_the_order_of_calls_or_disturb_the_tests_numbers():
    def results(order):
        model, x = opening.build("m", Lazy, ()), np.ones([1, 2], np.float32)
        calls = {name: model.bind(name, [x], {}) for name in order}
        return [run(calls[n])[0].tolist() for n in "fg"]

    np.random.seed(5)
    forward = results("fg")
    assert np.random.rand() == np.random.RandomState(5).rand()
    assert forward == results("gf")
    assert forward[0] != forward[1]


def test_a_variable_reached_only_through_a_closure_is_state():
    binding = opening.build("m", Lazy, ()).bind("drop", [np.ones(4, np.float32)], {})
    assert len(binding.program.written) == 1


def test_the_reference_does_not_use_xla():
    inner = tf.function(lambda x: tf.argmax(x), jit_compile=True, autograph=False)
    x = np.float32([1, 6, np.nan])
    binding = bound(lambda x: inner(x), x)
    assert inner(x) == 2
    assert run(binding) == (1,)


def test_only_what_xla_needs_is_baked_in():
    binding = bound(lambda x, k: tf.math.top_k(x, k), np.float32([3, 1, 2]), np.int32(2))
    assert lower(binding.program, binding.args).baked == {1}


def test_a_shape_that_depends_on_data_is_refused():
    binding = bound(lambda x: tf.boolean_mask(x, x > 0), np.ones(5000, np.float32))
    with pytest.raises(ExportError, match="depends on the data"):
        lower(binding.program, binding.args)


def exact(binding):
    return float64.exact(binding.program, binding.args).results["out"]


def test_float64_follows_loops_and_branches():
    def step(total, x):
        return tf.cond(x > 0, lambda: total + x, lambda: total - x)

    binding = bound(lambda x: tf.scan(step, x), np.float32([1e8, -1, 1]))
    assert exact(binding).tolist() == [1e8, 1e8 + 1, 1e8 + 2]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.nn.lrn(x),
        lambda x: tf.image.resize(x, [3, 5]),
        lambda x: tf.compat.v1.nn.fused_batch_norm(x, tf.ones(2), tf.zeros(2))[0],
        lambda x: x + tf.random.stateless_normal([2], [1, 2]),
        lambda x: tf.bitcast(tf.bitcast(x, tf.int32) + 2**23, tf.float32),
        lambda x: tf.abs(tf.signal.fft(tf.complex(x, x))),
    ],
)
def test_float64_keeps_the_meaning_of_ops_that_need_float32(function):
    x = np.random.default_rng(0).random([1, 4, 4, 2], np.float32)
    np.testing.assert_allclose(exact(bound(function, x)), function(x), rtol=1e-4, atol=1e-5)


def test_float64_marks_only_the_outputs_that_depend_on_a_random_op():
    binding = bound(lambda x: (x + tf.random.uniform([]), x * x), np.float32(1))
    causes = float64.exact(binding.program, binding.args).causes
    assert [[*own.values()] for own in causes.values()] == [["random_uniform/RandomUniform"], []]


def test_defaults_and_keywords_beside_star_args():
    class Star(tf.Module):
        @tf.function
        def f(self, x, k=2.0, *rest):
            return x * k

    model = opening.build("m", Star, ())
    for call in (model.bind("f", [np.float32(3)], {}), model.bind("f", [], {"x": np.float32(3)})):
        assert run(call) == (6,)


def test_a_mutable_table_is_restored():
    class Counts(tf.Module):
        def __init__(self):
            self.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0)

        @tf.function
        def f(self, key):
            self.table.insert(key, self.table.lookup(key) + 1)
            return self.table.lookup(key)

    model = opening.build("m", Counts, ())
    call = model.bind("f", [np.int64(7)], {})
    for _ in range(2):
        assert [run(call) for _ in range(2)] == [
            (1,),
            (2,),
        ]
        model.restore()
