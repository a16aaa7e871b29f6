"""Correct models and inputs. Any red verdict on these is a false alarm, or a real backend bug."""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import tensorflow as tf

F16, BF16, F32, F64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], Callable]
    """Makes the function, with any weights that it needs."""
    inputs: Callable[[np.random.Generator], list]
    calls: int = 1
    """Stateful cases are called several times, and every call is judged."""

    def module(self):
        module = tf.Module()
        module.f = tf.function(self.build(), autograph=False)
        return module


def normal(*shapes, scale=1.0, mean=0.0, dtype=F32):
    return lambda r: [(mean + scale * r.standard_normal(s)).astype(dtype) for s in shapes]


def uniform(*shapes, low=0.0, high=1.0, dtype=F32):
    return lambda r: [r.uniform(low, high, s).astype(dtype) for s in shapes]


def plain(name, function, inputs):
    return Case(name, lambda: function, inputs)


def mlp(dtype=F32, scale=1.0, width=128):
    def build():
        def variable(*shape, size):
            return tf.Variable((size * np.random.standard_normal(shape)).astype(dtype))

        w1, b1 = variable(64, width, size=1 / 8), variable(width, size=0.3)
        w2, b2 = variable(width, 10, size=scale * width**-0.5), variable(10, size=0.3 * scale)
        return lambda x: tf.nn.relu(x @ w1 + b1) @ w2 + b2

    return build


def attention(x, q, k, v):
    scores = (x @ q) @ tf.linalg.matrix_transpose(x @ k) / 32
    causal = tf.linalg.band_part(tf.ones_like(scores), -1, 0)
    return tf.nn.softmax(scores / 8 + (1 - causal) * -1e9) @ (x @ v)


def layer_norm(x):
    mean, variance = tf.nn.moments(x, -1, keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-5)


def keras_layer(make):
    def build():
        layer = make()
        return lambda x: layer(x)

    return build


def encoder():
    layers = tf.keras.layers
    attend = layers.MultiHeadAttention(4, 8)
    first, second = layers.LayerNormalization(), layers.LayerNormalization()
    up, down = layers.Dense(64, "gelu"), layers.Dense(32)

    def block(x):
        x = first(x + attend(x, x))
        return second(x + down(up(x)))

    return block


def mobilenet(calibrated):
    def build():
        model = tf.keras.applications.MobileNetV2(
            (32, 32, 3), alpha=0.35, weights=None, classes=10, classifier_activation=None
        )
        if calibrated:
            for layer in model.layers:
                if isinstance(layer, tf.keras.layers.BatchNormalization):
                    layer.momentum = 0.0
            model(np.random.uniform(-1, 1, [32, 32, 32, 3]), training=True)
        return lambda x: model(x, training=False)

    return build


def sgd():
    w, b = tf.Variable(tf.random.normal([16, 4], stddev=0.3)), tf.Variable(tf.fill([4], 0.1))

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.tanh(x @ w + b) - y))
        for variable, gradient in zip((w, b), tape.gradient(loss, (w, b)), strict=True):
            variable.assign_sub(0.5 * gradient)
        return loss

    return step


def moving_average():
    average = tf.Variable(tf.zeros([32]))
    return lambda x: average.assign(0.9 * average + 0.1 * tf.reduce_mean(x, 0)) * 2


def both_sizes(r):
    return [(r.standard_normal([8, 64]) * np.logspace(-12, 12, 8)[:, None]).astype(F32)]


def cross_entropy(logits):
    return tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(tf.range(16), 100), logits)


def project(x):
    return x @ tf.constant(np.cos(np.arange(64 * 16)).reshape(64, 16), x.dtype)


MATMUL = [8, 4096], [4096, 16]
SMALL = [8, 64], [64, 16]

CASES = [
    plain("sum of 1e6 uniform", tf.reduce_sum, uniform([10**6])),
    plain("sum of 1e6 normal", tf.reduce_sum, normal([10**6])),
    plain("sum of 1e5 equal values", tf.reduce_sum, uniform([10**5], low=0.1, high=0.1)),
    plain("sum of 1e5, float64", tf.reduce_sum, uniform([10**5], dtype=F64)),
    plain("row sums, float16", lambda x: tf.reduce_sum(x, 1), uniform([16, 256], dtype=F16)),
    plain("row means", lambda x: tf.reduce_mean(x, 1), normal([32, 8192])),
    plain("cumsum", lambda x: tf.cumsum(x), normal([512])),
    plain("product", lambda x: tf.reduce_prod(x, 1), uniform([4, 500], low=0.9, high=1.1)),
    plain(
        "mean of centred data",
        lambda x: tf.reduce_mean(x - tf.reduce_mean(x, 0), 0),
        normal([500, 8]),
    ),
    plain("matmul 4096", tf.matmul, normal(*MATMUL)),
    plain("matmul 4096, positive", tf.matmul, uniform(*MATMUL)),
    plain("matmul 4096, 1e-12", tf.matmul, normal(*MATMUL, scale=1e-7)),
    plain("matmul 4096, 1e12", tf.matmul, normal(*MATMUL, scale=1e5)),
    plain("matmul 4096, float64", tf.matmul, normal(*MATMUL, dtype=F64)),
    plain("matmul, float16", tf.matmul, normal(*SMALL, dtype=F16)),
    plain("matmul, bfloat16", tf.matmul, normal(*SMALL, dtype=BF16)),
    plain("rows from 1e-12 to 1e12", project, both_sizes),
    plain("masked logits", lambda x, m: project(x) + tf.round(m) * -1e9, uniform([8, 64], [8, 16])),
    plain("softmax", tf.nn.softmax, normal([8, 1000], scale=3)),
    plain("softmax, large logits", tf.nn.softmax, normal([8, 100], scale=30, mean=1e4)),
    plain("softmax of a matmul", lambda a, b: tf.nn.softmax(a @ b), normal(*SMALL, scale=2)),
    plain("softmax, float16", tf.nn.softmax, normal([8, 50], dtype=F16)),
    plain("log_softmax", tf.nn.log_softmax, normal([8, 100], scale=10)),
    plain("logsumexp", lambda x: tf.reduce_logsumexp(x, 1), normal([8, 500], scale=50)),
    plain("cross entropy", cross_entropy, normal([16, 100], scale=5)),
    plain(
        "variance, near-constant",
        lambda x: tf.math.reduce_variance(x, 1),
        normal([8, 512], scale=0.1, mean=1000),
    ),
    plain(
        "variance, near-constant, float64",
        lambda x: tf.math.reduce_variance(x, 1),
        normal([8, 512], scale=1e-4, mean=1000, dtype=F64),
    ),
    plain("layer norm", layer_norm, normal([8, 768], mean=2)),
    plain("l2 norm", lambda x: tf.norm(x, axis=1), normal([8, 4096])),
    plain(
        "exp and log",
        lambda x: (tf.exp(x), tf.math.log(x * x + 0.5)),
        uniform([500], low=-20, high=20),
    ),
    plain("sin and cos", lambda x: (tf.sin(x), tf.cos(x)), uniform([500], low=-10, high=10)),
    plain("tanh and sigmoid", lambda x: (tf.tanh(x), tf.sigmoid(x)), normal([2000], scale=3)),
    plain(
        "gelu and softplus", lambda x: (tf.nn.gelu(x), tf.nn.softplus(x)), normal([2000], scale=2)
    ),
    plain("power and division", lambda a, b: (a**b, a / b), uniform([500], [500], low=0.1, high=9)),
    plain("polynomial near its root", lambda x: ((x - 3) * x + 3) * x - 1, uniform([500], high=2)),
    plain(
        "convolution",
        lambda x, k: tf.nn.conv2d(x, k, 1, "SAME"),
        normal([1, 8, 8, 32], [3, 3, 32, 8]),
    ),
    plain("attention", attention, normal([2, 16, 32], [32, 32], [32, 32], [32, 32])),
    Case("MLP", mlp(), normal([8, 64])),
    Case("MLP, 1e-12", mlp(scale=1e-12), normal([8, 64])),
    Case("MLP, 1e12", mlp(scale=1e12), normal([8, 64])),
    Case("MLP, float16", mlp(F16, width=32), normal([8, 64], dtype=F16)),
    Case("MLP, float64", mlp(F64), normal([8, 64], dtype=F64)),
    Case(
        "LSTM",
        keras_layer(lambda: tf.keras.layers.LSTM(32, return_sequences=True)),
        normal([2, 30, 16]),
    ),
    Case("transformer block", encoder, normal([2, 12, 32])),
    Case("MobileNetV2, order 1", mobilenet(True), uniform([1, 32, 32, 3], low=-1)),
    Case("MobileNetV2, tiny outputs", mobilenet(False), uniform([1, 32, 32, 3], low=-1)),
    Case("20 steps of SGD", sgd, normal([8, 16], [8, 4], scale=0.7), calls=20),
    Case("moving average", moving_average, normal([64, 32]), calls=5),
]
