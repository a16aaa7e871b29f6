"""Correct programs that the referee is not tuned on. Run them only to report a finished change.

If one of them leads to a change of the referee, move it to programs.py and write another here.
"""

import numpy as np
import tensorflow as tf
from parts import (
    BF16,
    EVERY,
    F16,
    F32,
    F64,
    NARROW,
    cosine_similarity,
    keras,
    layer_norm,
    mlp,
    normal,
    plain,
    transformer,
    uniform,
    weights,
    with_weights,
)

layers = tf.keras.layers


def mixer(dtype):
    tokens, up, down = weights(dtype, 12, 12), weights(dtype, 40, 80), weights(dtype, 80, 40)

    def function(x):
        x += tf.matmul(tokens, layer_norm(x), transpose_a=True)
        return x + tf.nn.gelu(layer_norm(x) @ up, approximate=True) @ down

    return function


def rotary(x):
    angles = np.arange(24)[:, None] * 100.0 ** -(np.arange(8) / 8)
    cos, sin = (tf.constant(f(angles), x.dtype) for f in (np.cos, np.sin))
    a, b = tf.split(x, 2, -1)
    return tf.concat([a * cos - b * sin, a * sin + b * cos], -1)


def correlation(a, b):
    return tf.matmul(layer_norm(a), layer_norm(b), transpose_b=True) / a.shape[1]


def adam(dtype):
    w, m, v = (
        weights(dtype, 12, 3),
        weights(dtype, 12, 3, size=0.01),
        tf.Variable(tf.ones([12, 3], dtype)),
    )

    def step(x, y):
        gradient = tf.matmul(x, x @ w - y, transpose_a=True) / 16
        m.assign(0.9 * m + 0.1 * gradient)
        v.assign(0.95 * v + 0.05 * gradient * gradient)
        return w.assign_sub(0.05 * m / (tf.sqrt(v) + 1e-3))

    return step


def running_maximum(dtype):
    best, w = weights(dtype, 16, size=0.1), weights(dtype, 24, 16)
    return lambda x: best.assign(tf.maximum(0.97 * best, tf.reduce_max(x @ w, 0)))


def two_experts(dtype):
    gate, experts = weights(dtype, 32, 6), weights(dtype, 6, 32, 8, size=0.2)

    def function(x):
        scores, chosen = tf.math.top_k(x @ gate, 2)
        outputs = tf.einsum("td,tkdf->tkf", x, tf.gather(experts, chosen))
        return tf.reduce_sum(outputs * tf.nn.softmax(scores)[..., None], 1)

    return function


def k_means(x, centres):
    distances = tf.reduce_sum(centres * centres, 1) - 2 * tf.matmul(x, centres, transpose_b=True)
    members = tf.one_hot(tf.argmin(distances, 1), 8, dtype=x.dtype)
    return tf.matmul(members, x, transpose_a=True) / (tf.reduce_sum(members, 0)[:, None] + 1)


def heat(grid):
    def turn(count, u):
        return count + 1, u + 0.2 * (tf.roll(u, 1, 0) + tf.roll(u, -1, 0) - 2 * u)

    return tf.while_loop(lambda count, _: count < 25, turn, (0, grid))[1]


def henon(x):
    def turn(count, a, b):
        return count + 1, 1 - 1.4 * a * a + b, 0.3 * a

    return tf.while_loop(lambda count, *_: count < 60, turn, (0, x, 0 * x))[1]


def separable(policy):
    return tf.keras.Sequential(
        [
            layers.SeparableConv2D(12, 3, activation="swish", dtype=policy),
            layers.BatchNormalization(dtype=policy),
            layers.AveragePooling2D(2, dtype=policy),
        ]
    )


def principal_axes(x):
    return x @ tf.linalg.eigh(tf.matmul(x, x, transpose_a=True))[1][:, -2:]


def deciding(name, function, inputs, dtypes=(F32,)):
    return plain(name, function, inputs, dtypes, decides=True)


PROGRAMS = [
    *plain("column sums", lambda x: tf.reduce_sum(x, 0), uniform([700, 24]), EVERY),
    *plain("batched matmul", tf.matmul, normal([3, 9, 300], [3, 300, 7]), EVERY),
    *plain(
        "squared error",
        lambda a, b: tf.reduce_mean(tf.square(a - b)),
        normal([40, 50], [40, 50]),
        [F32, F16],
    ),
    *plain("correlation", correlation, normal([12, 300], [20, 300]), [F32, F16]),
    *plain("rotary embedding", rotary, normal([24, 16]), [F32, BF16]),
    *plain(
        "entropy",
        lambda x: -tf.reduce_sum(tf.nn.softmax(x) * tf.nn.log_softmax(x), 1),
        normal([32, 60]),
        [F32, F16],
    ),
    *plain("elu and erf", lambda x: (tf.nn.elu(x), tf.math.erf(x)), normal([900]), [F32, F16]),
    *plain(
        "polar form", lambda a, b: (tf.sqrt(a * a + b * b), tf.atan2(a, b)), normal([400], [400])
    ),
    *plain("norm of an offset", lambda x: layer_norm(x + 30), normal([6, 200]), [F32, F64]),
    *plain("heat equation", heat, uniform([40, 6]), [F32, F16]),
    *plain("Henon map", henon, uniform([48], low=-0.3, high=0.3)),
    *with_weights("mixer block", mixer, normal([12, 40]), EVERY),
    *with_weights("sigmoid MLP", mlp(6, 40, tf.sigmoid), normal([12, 40]), [F32, BF16]),
    *with_weights("3 transformer blocks", transformer(3, 40), normal([14, 40]), [F16]),
    *keras(
        "simple RNN",
        lambda p: layers.SimpleRNN(20, dtype=p),
        normal([3, 9, 10]),
        ["float32", "mixed_bfloat16"],
    ),
    *keras(
        "separable convolution", separable, normal([1, 12, 12, 6]), ["float32", "mixed_float16"]
    ),
    *with_weights("Adam", adam, normal([16, 12], [16, 3]), [F32], calls=100),
    *with_weights("running maximum", running_maximum, normal([5, 24]), [F16], calls=100),
    *plain("principal axes", principal_axes, normal([30, 5])),
    *plain("orthogonal basis", lambda x: tf.linalg.qr(x)[0], normal([2, 6, 6])),
    *deciding(
        "nearest neighbours",
        lambda a, b: tf.math.top_k(cosine_similarity(a, b), 4).indices,
        normal([40, 48], [90, 48]),
        [F32, F16],
    ),
    *deciding(
        "labels of a softmax",
        lambda x, w: tf.argmax(tf.nn.softmax(x @ w), 1, tf.int32),
        normal([300, 40], [40, 12], scale=0.5),
        EVERY,
    ),
    *deciding(
        "segmentation mask",
        lambda x, k: tf.cast(tf.sigmoid(tf.nn.conv2d(x, k, 1, "SAME")) >= 0.6, tf.uint8),
        normal([1, 24, 24, 4], [3, 3, 4, 2]),
        [F32, F16],
    ),
    *deciding("median", lambda x, w: tf.sort(x @ w)[:, 10], normal([30, 32], [32, 21]), [F32]),
    *deciding(
        "int8 levels",
        lambda x: tf.cast(tf.round(127 * x / tf.reduce_max(tf.abs(x))), tf.int8),
        normal([5000]),
        [F32, BF16],
    ),
    *deciding("k-means step", k_means, normal([400, 12], [8, 12]), [F32, F16]),
    *with_weights("two experts", two_experts, normal([96, 32]), [F32, *NARROW], decides=True),
]
