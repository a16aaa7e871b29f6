"""The correct programs that the referee is tuned on. A red verdict on one is a false alarm, unless
it is a real bug of the backend."""

import numpy as np
import tensorflow as tf
from parts import (
    BF16,
    EVERY,
    F16,
    F32,
    F64,
    MIXED,
    NARROW,
    causal_attention,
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
POLICIES = "float32", "mixed_float16", "mixed_bfloat16"
DEEP, SMALL = ([8, 4096], [4096, 16]), ([8, 64], [64, 16])


def encoder(policy):
    attend = layers.MultiHeadAttention(4, 8, dtype=policy)
    first, second = (layers.LayerNormalization(dtype=policy) for _ in range(2))
    up, down = layers.Dense(64, "gelu", dtype=policy), layers.Dense(32, dtype=policy)

    def block(x):
        x = tf.cast(x, up.compute_dtype)
        x = first(x + attend(x, x))
        return second(x + down(up(x)))

    return block


def conv_net(policy):
    return tf.keras.Sequential(
        [
            layers.Conv2D(8, 3, activation="relu", dtype=policy),
            layers.MaxPooling2D(dtype=policy),
            layers.Conv2D(8, 3, activation="relu", dtype=policy),
            layers.GlobalAveragePooling2D(dtype=policy),
            layers.Dense(10, dtype=policy),
        ]
    )


def mobilenet(_):
    model = tf.keras.applications.MobileNetV2(
        (32, 32, 3), alpha=0.35, weights=None, classes=10, classifier_activation=None
    )
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(np.random.uniform(-1, 1, [32, 32, 32, 3]), training=True)
    return lambda x: model(x, training=False)


def rms_norm_and_gate(dtype):
    gate, up, down = weights(dtype, 48, 96), weights(dtype, 48, 96), weights(dtype, 96, 48)

    def function(x):
        h = x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + 1e-4)
        return x + (tf.nn.silu(h @ gate) * (h @ up)) @ down

    return function


def sgd(dtype):
    w, b = weights(dtype, 16, 4), weights(dtype, 4, size=0.1)

    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.tanh(x @ w + b) - y))
        for variable, gradient in zip((w, b), tape.gradient(loss, (w, b)), strict=True):
            variable.assign_sub(0.5 * gradient)
        return loss

    return step


def moving_average(dtype):
    average = weights(dtype, 32, size=1)
    return lambda x: average.assign(0.9 * average + 0.1 * tf.reduce_mean(x, 0)) * 2


def counter(dtype):
    total = tf.Variable(np.ones([], dtype))
    return lambda step: total.assign_add(step)


def recurrent_cell(dtype):
    state, w, u = weights(dtype, 4, 16, size=0.5), weights(dtype, 16, 16), weights(dtype, 16, 16)
    return lambda x: state.assign(tf.tanh(x @ w + 1.5 * (state @ u)))


def router(dtype):
    gate, experts = weights(dtype, 64, 8), weights(dtype, 8, 64, 16, size=1 / 8)

    def function(x):
        chosen = tf.one_hot(tf.argmax(x @ gate, 1), 8, dtype=dtype)
        return tf.reduce_sum(tf.einsum("td,edf->tef", x, experts) * chosen[..., None], 1)

    return function


def greedy(looped):
    def build(dtype):
        table, mix, out = (
            weights(dtype, 50, 32, size=1),
            weights(dtype, 32, 32),
            weights(dtype, 32, 50),
        )

        def turn(count, h, tokens):
            token = tf.argmax(h @ out, 1, tf.int32)
            h = tf.tanh(h @ mix + tf.gather(table, token))
            return count + 1, h, tokens + token[:, None] * tf.one_hot(count, 6, dtype=tf.int32)

        def function(h):
            state = 0, h, tf.zeros([h.shape[0], 6], tf.int32)
            if looped:
                return tf.while_loop(lambda count, *_: count < 6, turn, state)[2]
            for _ in range(6):
                state = turn(*state)
            return state[2]

        return function

    return build


def mandelbrot(real, imaginary):
    def turn(count, x, y):
        x, y = x * x - y * y + real, 2 * x * y + imaginary
        return count + 1, tf.clip_by_value(x, -9, 9), tf.clip_by_value(y, -9, 9)

    _, x, y = tf.while_loop(lambda count, *_: count < 60, turn, (0, real, imaginary))
    return tf.where(x * x + y * y < 4, 1.0, 0.0)


def logistic_map(x):
    return tf.while_loop(lambda n, _: n < 50, lambda n, y: (n + 1, 3.9 * y - 3.9 * y * y), (0, x))[
        1
    ]


def batch_norm(x):
    ones = tf.ones([8])
    return tf.compat.v1.nn.fused_batch_norm(x, ones, 0.1 * ones, is_training=True)[0]


def in_16_bits(function, dtype):
    return lambda *xs: tf.cast(function(*(tf.cast(x, dtype) for x in xs)), F32)


def cross_entropy(logits):
    return tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(tf.range(16), 100), logits)


def project(x):
    return x @ tf.constant(np.cos(np.arange(64 * 16)).reshape(64, 16), x.dtype)


def gram(x):
    return tf.matmul(x, x, transpose_a=True) + tf.eye(x.shape[1])


def both_sizes(r):
    return [r.standard_normal([8, 64]) * np.logspace(-12, 12, 8)[:, None]]


def image(r):
    return [r.integers(0, 256, [1, 64, 64, 3], np.uint8)]


def row_sums(x):
    return tf.reduce_sum(x, 1)


def variance(x):
    return tf.math.reduce_variance(x, 1)


SUMS = [
    *plain("sum of 1e6 uniform", tf.reduce_sum, uniform([10**6])),
    *plain("sum of 1e6 normal", tf.reduce_sum, normal([10**6])),
    *plain("sum of 1e5 equal values", tf.reduce_sum, uniform([10**5], low=0.1, high=0.1)),
    *plain("sum of 5e4 uniform", tf.reduce_sum, uniform([50_000]), [F64]),
    *plain("row sums", row_sums, uniform([16, 256]), EVERY),
    *plain("sums of squares", lambda x: row_sums(x * x), normal([8, 4096]), EVERY),
    *plain("row means", lambda x: tf.reduce_mean(x, 1), normal([32, 8192]), EVERY),
    *plain("cumsum", lambda x: tf.cumsum(x), normal([128]), [F32, F16]),
    *plain("product", lambda x: tf.reduce_prod(x, 1), uniform([4, 500], low=0.9, high=1.1)),
    *plain(
        "mean of centred data",
        lambda x: tf.reduce_mean(x - tf.reduce_mean(x, 0), 0),
        normal([500, 8]),
    ),
    *plain(
        "sum of centred data",
        lambda x: tf.reduce_sum(x - tf.reduce_mean(x)),
        normal([50_000], mean=3),
    ),
    *plain("variance, near-constant", variance, normal([8, 512], scale=0.1, mean=1000)),
    *plain("variance, more so", variance, normal([8, 512], scale=1e-4, mean=1000), [F64]),
    *plain("l2 norm", lambda x: tf.norm(x, axis=1), normal([8, 4096]), [F32, BF16]),
    *plain("matmul 4096", tf.matmul, normal(*DEEP), [F32, F64]),
    *plain("matmul 4096, positive", tf.matmul, uniform(*DEEP), [F32, F16]),
    *plain("matmul 4096, 1e-12", tf.matmul, normal(*DEEP, scale=1e-7)),
    *plain("matmul 4096, 1e12", tf.matmul, normal(*DEEP, scale=1e5)),
    *plain("matmul 1024", tf.matmul, normal([16, 1024], [1024, 16]), EVERY),
    *plain("matmul 64", tf.matmul, normal(*SMALL), NARROW),
    *plain("matmul in bfloat16", in_16_bits(tf.matmul, BF16), normal([8, 256], [256, 16]), [MIXED]),
    *plain("rows from 1e-12 to 1e12", project, both_sizes),
    *plain(
        "convolution",
        lambda x, k: tf.nn.conv2d(x, k, 1, "SAME"),
        normal([1, 8, 8, 32], [3, 3, 32, 8]),
        EVERY,
    ),
]

FUNCTIONS = [
    *plain("softmax", tf.nn.softmax, normal([8, 1000], scale=3), EVERY),
    *plain("softmax, large logits", tf.nn.softmax, normal([8, 100], scale=30, mean=1e4)),
    *plain(
        "softmax of a matmul", lambda a, b: tf.nn.softmax(a @ b), normal(*SMALL, scale=0.7), EVERY
    ),
    *plain("log_softmax", tf.nn.log_softmax, normal([8, 100], scale=10), [F32, F16]),
    *plain("logsumexp", lambda x: tf.reduce_logsumexp(x, 1), normal([8, 500], scale=50)),
    *plain("cross entropy", cross_entropy, normal([16, 100], scale=5)),
    *plain("layer norm", layer_norm, normal([8, 768], mean=2), EVERY),
    *plain("batch norm, mean 100", batch_norm, normal([8, 8, 8, 8], mean=100)),
    *plain(
        "exp and log",
        lambda x: (tf.exp(x), tf.math.log(x * x + 0.5)),
        uniform([500], low=-9, high=9),
        EVERY,
    ),
    *plain(
        "sin and cos",
        lambda x: (tf.sin(x), tf.cos(x)),
        uniform([500], low=-10, high=10),
        [F32, F16],
    ),
    *plain("sin near zero", tf.sin, uniform([500], low=5e-7, high=2e-6)),
    *plain(
        "tanh and sigmoid", lambda x: (tf.tanh(x), tf.sigmoid(x)), normal([2000], scale=3), EVERY
    ),
    *plain(
        "gelu and softplus",
        lambda x: (tf.nn.gelu(x), tf.nn.softplus(x)),
        normal([2000], scale=2),
        [F32, BF16],
    ),
    *plain(
        "power and division",
        lambda a, b: (a**b, a / b),
        uniform([500], [500], low=0.1, high=4),
        [F32, F16],
    ),
    *plain(
        "polynomial near its root",
        lambda x: ((x - 3) * x + 3) * x - 1,
        uniform([500], high=2),
        [F32, F16],
    ),
    *plain("resized image", lambda x: tf.image.resize(x, (48, 48)) / 255, image),
    *plain("logistic map", logistic_map, uniform([64], low=0.1, high=0.9)),
]

MODELS = [
    *plain("attention", causal_attention, normal(*[[2, 16, 32]] * 3), EVERY),
    *with_weights("MLP", mlp(2, 64), normal([8, 64]), [*EVERY, F64]),
    *with_weights("MLP, 1e-12", mlp(2, 64, scale=1e-12), normal([8, 64])),
    *with_weights("MLP, 1e12", mlp(2, 64, scale=1e12), normal([8, 64])),
    *with_weights("MLP of 24 layers", mlp(24, 64, tf.tanh, residual=True), normal([8, 64]), EVERY),
    *with_weights("2 transformer blocks", transformer(2), normal([16, 32]), [F32, F16]),
    *with_weights("4 transformer blocks", transformer(4, 24), normal([10, 24]), [F16]),
    *with_weights("12 transformer blocks", transformer(12), normal([16, 32]), [BF16]),
    *with_weights("gated block", rms_norm_and_gate, normal([10, 48]), EVERY),
    *keras("encoder", encoder, normal([2, 12, 32]), POLICIES),
    *keras("convolutional net", conv_net, uniform([2, 16, 16, 3]), POLICIES[:2]),
    *keras(
        "LSTM",
        lambda p: layers.LSTM(32, return_sequences=True, dtype=p),
        normal([2, 12, 16]),
        POLICIES[:2],
    ),
    *keras(
        "GRU", lambda p: layers.GRU(20, dtype=p), normal([3, 9, 10]), ["float32", "mixed_bfloat16"]
    ),
    *plain("cosine similarity", cosine_similarity, normal([12, 384], [20, 384]), [F32, F16]),
    *keras("MobileNetV2", mobilenet, uniform([1, 32, 32, 3], low=-1)),
]

STATEFUL = [
    *with_weights("SGD", sgd, normal([8, 16], [8, 4], scale=0.7), [F32, F16], calls=100),
    *with_weights("moving average", moving_average, normal([64, 32]), [F32, BF16], calls=100),
    *with_weights("counter", counter, lambda _: [0.016], [BF16], calls=100),
    *with_weights("recurrent cell", recurrent_cell, normal([4, 16]), [F32], calls=100),
]

DECOMPOSITIONS = [
    *plain("svd", lambda x: tuple(tf.linalg.svd(x)), normal([8, 8])),
    *plain("singular values", lambda x: tf.linalg.svd(x, compute_uv=False), normal([12, 6])),
    *plain("eigh", lambda x: tuple(tf.linalg.eigh(x + tf.transpose(x))), normal([6, 6])),
    *plain("qr", lambda x: tuple(tf.linalg.qr(x)), normal([8, 5])),
    *plain("cholesky", lambda x: tf.linalg.cholesky(gram(x)), normal([16, 8])),
    *plain("inverse", lambda x: tf.linalg.inv(gram(x)), normal([16, 6])),
]

LOGITS = [512, 128], [128, 64]


def deciding(name, function, inputs, dtypes=(F32,)):
    return plain(name, function, inputs, dtypes, decides=True)


DECISIONS = [
    *deciding("argmax", lambda x, w: tf.argmax(x @ w, 1), normal(*LOGITS), EVERY),
    *deciding(
        "argmin of distances",
        lambda x, c: tf.argmin(tf.reduce_sum(tf.square(x[:, None] - c), -1), 1),
        normal([256, 16], [32, 16]),
        EVERY,
    ),
    *deciding(
        "top-k of a sigmoid",
        lambda x, w: tf.math.top_k(tf.sigmoid(8 * x @ w), 5).indices,
        normal([64, 32], [32, 40], scale=0.6),
        [F32, F16],
    ),
    *deciding(
        "top-k with values",
        lambda x, w: tuple(tf.math.top_k(x @ w, 3)),
        normal([64, 64], [64, 50]),
        [F32, BF16],
    ),
    *deciding("argsort", lambda x, w: tf.argsort(x @ w), normal([16, 64], [64, 24]), [F32, F16]),
    *deciding("threshold", lambda x, w: x @ w > 0.5, normal(*LOGITS), EVERY),
    *deciding(
        "count over a threshold",
        lambda x, w: tf.reduce_sum(tf.cast(tf.tanh(x @ w) > 0.3, tf.int32), 1),
        normal(*LOGITS, scale=0.3),
        [F32, F16],
    ),
    *deciding("pixels", lambda x: tf.cast(tf.image.resize(x, (50, 50)), tf.uint8), image),
    *deciding(
        "digits of powers of ten",
        lambda x: tf.floor(tf.math.log(x) / tf.math.log(10.0)),
        lambda _: [10.0 ** np.arange(1, 31)],
    ),
    *deciding(
        "floor of a saturated softmax",
        lambda x: tf.floor(tf.nn.softmax(x)),
        normal([64, 10], scale=20),
    ),
    *deciding("rounding", lambda x, w: tf.round(x @ w), normal(*LOGITS), EVERY),
    *deciding(
        "quantised activations",
        lambda x, w: tf.round(tf.tanh(x @ w) * 15) / 15 @ tf.transpose(w),
        normal([64, 32], [32, 32], scale=0.4),
        [F32, F16],
    ),
    *deciding("signs", lambda x, w: tf.sign(x @ w), normal(*LOGITS), [F32, BF16]),
    *deciding(
        "masked logits", lambda x, m: project(x) + tf.round(m) * -1e9, uniform([8, 64], [8, 16])
    ),
    *deciding(
        "histogram bins", lambda x: tf.cast(tf.exp(x) * 10, tf.int32), normal([20_000]), [F32, F16]
    ),
    *deciding(
        "reciprocal of a relu", lambda x: 1 / tf.nn.relu(x * 0.0 + tf.round(x)), normal([64])
    ),
    *deciding("sorted values", lambda x, w: tf.sort(x @ w), normal([16, 64], [64, 24]), EVERY),
    *deciding(
        "clipped above a threshold",
        lambda x, w: tf.where(x @ w > 1, tf.zeros((), x.dtype), x @ w),
        normal([64, 64], [64, 32], scale=0.4),
        EVERY,
    ),
    *deciding("Mandelbrot set", mandelbrot, uniform([48, 48], [48, 48], low=-1.2, high=0.4)),
    *with_weights("expert router", router, normal([256, 64]), EVERY, decides=True),
    *with_weights("greedy decoding", greedy(False), normal([32, 32]), [F32, F16], decides=True),
    *with_weights(
        "greedy decoding in a loop", greedy(True), normal([32, 32]), [F32, BF16], decides=True
    ),
]

PROGRAMS = [*SUMS, *FUNCTIONS, *MODELS, *STATEFUL, *DECOMPOSITIONS, *DECISIONS]
