"""Programs of programs.py and held_out.py, as a JAX user would write them.

`HELD_OUT` is kept as held_out.py is: run it only to report a finished change.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import parts
from jax import lax, nn
from parts import BF16, EVERY, F16, F32, MIXED, normal, uniform


def with_weights(name, build, inputs, dtypes=(F32,), **facts):
    found = parts.with_weights(f"{name} in JAX", build, inputs, dtypes, **facts)
    return [dataclasses.replace(program, jit=jax.jit) for program in found]


def plain(name, function, inputs, dtypes=(F32,), **facts):
    return with_weights(name, lambda _: function, inputs, dtypes, **facts)


def deciding(name, function, inputs, dtypes=(F32,)):
    return plain(name, function, inputs, dtypes, decides=True)


def weights(dtype, *shape, size=None):
    size = size or np.prod(shape[:-1]) ** -0.5
    return (size * np.random.standard_normal(shape)).astype(dtype)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def attention(q, k, v):
    scores = jnp.einsum("...qd,...kd->...qk", q, k) * q.shape[-1] ** -0.5
    return nn.softmax(jnp.where(jnp.tri(q.shape[-2], dtype=bool), scores, -1e4)) @ v


def convolve(x, kernel):
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


def cosine_similarity(a, b):
    a, b = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
    return a @ b.T


def mlp(depth, width, activation=nn.relu, residual=False):
    def build(dtype):
        layers = [
            (weights(dtype, width, width), weights(dtype, width, size=0.3)) for _ in range(depth)
        ]

        def function(x):
            for w, b in layers:
                y = activation(x @ w + b)
                x = x + 0.25 * y if residual else y
            return x

        return function

    return build


def transformer(blocks, width=32):
    def build(dtype):
        layers = [[weights(dtype, width, width) for _ in range(5)] for _ in range(blocks)]

        def function(x):
            for q, k, v, up, down in layers:
                h = layer_norm(x)
                x += attention(h @ q, h @ k, h @ v)
                x += nn.relu(layer_norm(x) @ up) @ down
            return x

        return function

    return build


def gated_block(dtype):
    gate, up, down = weights(dtype, 48, 96), weights(dtype, 48, 96), weights(dtype, 96, 48)

    def function(x):
        h = x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-4)
        return x + (nn.silu(h @ gate) * (h @ up)) @ down

    return function


def conv_net(dtype):
    first, second = weights(dtype, 3, 3, 3, 8), weights(dtype, 3, 3, 8, 8)
    last = weights(dtype, 8, 10)

    def function(x):
        window = 1, 2, 2, 1
        x = lax.reduce_window(convolve(x, first), -jnp.inf, lax.max, window, window, "VALID")
        return nn.relu(convolve(nn.relu(x), second)).mean((1, 2)) @ last

    return function


def lstm(dtype):
    w, u = weights(dtype, 16, 128), weights(dtype, 32, 128)

    def turn(state, x):
        i, f, g, o = jnp.split(x @ w + state[0] @ u, 4, -1)
        c = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
        h = nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    return lambda xs: lax.scan(turn, (jnp.zeros((xs.shape[1], 32), dtype),) * 2, xs)[1]


def sgd(w, b, x, y):
    def loss_of(w, b):
        return jnp.mean((jnp.tanh(x @ w + b) - y) ** 2)

    loss, (dw, db) = jax.value_and_grad(loss_of, (0, 1))(w, b)
    return w - 0.5 * dw, b - 0.5 * db, loss


def router(dtype):
    gate, experts = weights(dtype, 64, 8), weights(dtype, 8, 64, 16, size=1 / 8)

    def function(x):
        chosen = nn.one_hot(jnp.argmax(x @ gate, 1), 8, dtype=dtype)
        return jnp.sum(jnp.einsum("td,edf->tef", x, experts) * chosen[..., None], 1)

    return function


def greedy(dtype):
    table, mix, out = weights(dtype, 50, 32, size=1), weights(dtype, 32, 32), weights(dtype, 32, 50)

    def turn(h, _):
        token = jnp.argmax(h @ out, 1)
        return jnp.tanh(h @ mix + jnp.asarray(table)[token]), token

    return lambda h: lax.scan(turn, h, length=6)[1]


def mandelbrot(real, imaginary):
    def turn(_, z):
        x, y = z[0] * z[0] - z[1] * z[1] + real, 2 * z[0] * z[1] + imaginary
        return jnp.clip(x, -9, 9), jnp.clip(y, -9, 9)

    x, y = lax.fori_loop(0, 60, turn, (real, imaginary))
    return jnp.where(x * x + y * y < 4, 1.0, 0.0)


def logistic_map(x):
    return lax.fori_loop(0, 50, lambda _, y: 3.9 * y - 3.9 * y * y, x)


def matmul_in_bfloat16(a, b):
    return jnp.matmul(a.astype(BF16), b.astype(BF16), preferred_element_type=F32)


DEEP, SMALL, LOGITS = ([8, 4096], [4096, 16]), ([8, 64], [64, 16]), ([512, 128], [128, 64])

PROGRAMS = [
    *plain("sum of 5e4 uniform", jnp.sum, uniform([50_000])),
    *plain("row sums", lambda x: x.sum(1), uniform([16, 256]), EVERY),
    *plain("cumsum", jnp.cumsum, normal([128]), [F32, F16]),
    *plain("product", lambda x: x.prod(1), uniform([4, 500], low=0.9, high=1.1)),
    *plain("variance, near-constant", lambda x: x.var(1), normal([8, 512], scale=0.1, mean=1000)),
    *plain("matmul 4096", jnp.matmul, normal(*DEEP)),
    *plain("matmul 1024", jnp.matmul, normal([16, 1024], [1024, 16]), EVERY),
    *plain("matmul in bfloat16", matmul_in_bfloat16, normal([8, 256], [256, 16]), [MIXED]),
    *plain("convolution", convolve, normal([1, 8, 8, 32], [3, 3, 32, 8]), [F32, BF16]),
    *plain("softmax", nn.softmax, normal([8, 1000], scale=3), EVERY),
    *plain("log_softmax", nn.log_softmax, normal([8, 100], scale=10), [F32, F16]),
    *plain("logsumexp", lambda x: nn.logsumexp(x, 1), normal([8, 500], scale=50)),
    *plain("layer norm", layer_norm, normal([8, 768], mean=2), EVERY),
    *plain(
        "tanh and sigmoid", lambda x: (jnp.tanh(x), nn.sigmoid(x)), normal([2000], scale=3), EVERY
    ),
    *plain(
        "gelu and softplus",
        lambda x: (nn.gelu(x, approximate=False), nn.softplus(x)),
        normal([2000], scale=2),
        [F32, BF16],
    ),
    *plain(
        "power and division",
        lambda a, b: (a**b, a / b),
        uniform([500], [500], low=0.1, high=4),
        [F32, F16],
    ),
    *plain("logistic map", logistic_map, uniform([64], low=0.1, high=0.9)),
    *plain("attention", attention, normal(*[[2, 16, 32]] * 3), EVERY),
    *with_weights("MLP", mlp(2, 64), normal([8, 64]), EVERY),
    *with_weights("MLP of 24 layers", mlp(24, 64, jnp.tanh, True), normal([8, 64]), [F32, BF16]),
    *with_weights("2 transformer blocks", transformer(2), normal([16, 32]), EVERY),
    *with_weights("gated block", gated_block, normal([10, 48]), EVERY),
    *with_weights("convolutional net", conv_net, uniform([2, 16, 16, 3]), [F32, F16]),
    *with_weights("LSTM", lstm, normal([12, 2, 16]), [F32, BF16]),
    *plain("SGD", sgd, normal([16, 4], [4], [8, 16], [8, 4], scale=0.4), EVERY),
    *deciding("argmax", lambda x, w: jnp.argmax(x @ w, 1), normal(*LOGITS), EVERY),
    *deciding(
        "top-k with values",
        lambda x, w: lax.top_k(x @ w, 3),
        normal([64, 64], [64, 50]),
        [F32, BF16],
    ),
    *deciding("argsort", lambda x, w: jnp.argsort(x @ w), normal([16, 64], [64, 24]), [F32, F16]),
    *deciding("threshold", lambda x, w: x @ w > 0.5, normal(*LOGITS), [F32, BF16]),
    *deciding("rounding", lambda x, w: jnp.round(x @ w), normal(*LOGITS), [F32, F16]),
    *deciding("sorted values", lambda x, w: jnp.sort(x @ w), normal([16, 64], [64, 24]), [BF16]),
    *deciding("Mandelbrot set", mandelbrot, uniform([48, 48], [48, 48], low=-1.2, high=0.4)),
    *with_weights("expert router", router, normal([256, 64]), EVERY, decides=True),
    *with_weights("greedy decoding in a loop", greedy, normal([32, 32]), [F32, BF16], decides=True),
]


def mixer(dtype):
    tokens, up, down = weights(dtype, 12, 12), weights(dtype, 40, 80), weights(dtype, 80, 40)

    def function(x):
        x += tokens.T @ layer_norm(x)
        return x + nn.gelu(layer_norm(x) @ up) @ down

    return function


def rotary(x):
    angles = np.arange(24)[:, None] * 100.0 ** -(np.arange(8) / 8)
    cos, sin = (f(angles).astype(x.dtype) for f in (np.cos, np.sin))
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1)


def heat(grid):
    def turn(_, u):
        return u + 0.2 * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) - 2 * u)

    return lax.fori_loop(0, 25, turn, grid)


def henon(x):
    return lax.fori_loop(0, 60, lambda _, z: (1 - 1.4 * z[0] ** 2 + z[1], 0.3 * z[0]), (x, 0 * x))[
        0
    ]


def simple_rnn(dtype):
    w, u = weights(dtype, 10, 20), weights(dtype, 20, 20)
    start = np.zeros((3, 20), dtype)
    return lambda xs: lax.scan(lambda h, x: (jnp.tanh(x @ w + h @ u), None), start, xs)[0]


def adam(w, m, v, x, y):
    gradient = jax.grad(lambda w: jnp.mean((x @ w - y) ** 2))(w)
    m, v = 0.9 * m + 0.1 * gradient, 0.95 * v * v + 0.05 * gradient**2
    return w - 0.05 * m / (jnp.sqrt(v) + 1e-3), m, v


def k_means(x, centres):
    nearest = jnp.argmin(jnp.sum(centres**2, 1) - 2 * x @ centres.T, 1)
    members = nn.one_hot(nearest, 8, dtype=x.dtype)
    return members.T @ x / (members.sum(0)[:, None] + 1)


def two_experts(dtype):
    gate, experts = weights(dtype, 32, 6), weights(dtype, 6, 32, 8, size=0.2)

    def function(x):
        scores, chosen = lax.top_k(x @ gate, 2)
        outputs = jnp.einsum("td,tkdf->tkf", x, jnp.asarray(experts)[chosen])
        return jnp.sum(outputs * nn.softmax(scores)[..., None], 1)

    return function


HELD_OUT = [
    *plain("column sums", lambda x: x.sum(0), uniform([700, 24]), EVERY),
    *plain("batched matmul", jnp.matmul, normal([3, 9, 300], [3, 300, 7]), EVERY),
    *plain(
        "squared error", lambda a, b: jnp.mean((a - b) ** 2), normal([40, 50], [40, 50]), [F32, F16]
    ),
    *plain(
        "correlation",
        lambda a, b: layer_norm(a) @ layer_norm(b).T / a.shape[1],
        normal([12, 300], [20, 300]),
        [F32, F16],
    ),
    *plain("rotary embedding", rotary, normal([24, 16]), [F32, BF16]),
    *plain(
        "entropy",
        lambda x: -jnp.sum(nn.softmax(x) * nn.log_softmax(x), 1),
        normal([32, 60]),
        [F32, F16],
    ),
    *plain("elu and erf", lambda x: (nn.elu(x), lax.erf(x)), normal([900]), [F32, F16]),
    *plain("polar form", lambda a, b: (jnp.hypot(a, b), jnp.arctan2(a, b)), normal([400], [400])),
    *plain("norm of an offset", lambda x: layer_norm(x + 30), normal([6, 200])),
    *plain("heat equation", heat, uniform([40, 6]), [F32, F16]),
    *plain("Henon map", henon, uniform([48], low=-0.3, high=0.3)),
    *with_weights("mixer block", mixer, normal([12, 40]), EVERY),
    *with_weights("sigmoid MLP", mlp(6, 40, nn.sigmoid), normal([12, 40]), [F32, BF16]),
    *with_weights("4 transformer blocks", transformer(4, 24), normal([10, 24]), [F16]),
    *with_weights("simple RNN", simple_rnn, normal([9, 3, 10]), [F32, BF16]),
    *plain("Adam", adam, normal(*[[12, 3]] * 3, [16, 12], [16, 3], scale=0.5)),
    *deciding(
        "nearest neighbours",
        lambda a, b: lax.top_k(cosine_similarity(a, b), 4)[1],
        normal([40, 48], [90, 48]),
        [F32, F16],
    ),
    *deciding(
        "labels of a softmax",
        lambda x, w: jnp.argmax(nn.softmax(x @ w), 1),
        normal([300, 40], [40, 12], scale=0.5),
        EVERY,
    ),
    *deciding(
        "segmentation mask",
        lambda x, k: (nn.sigmoid(convolve(x, k)) >= 0.6).astype(np.uint8),
        normal([1, 24, 24, 4], [3, 3, 4, 2]),
        [F32, F16],
    ),
    *deciding("median", lambda x, w: jnp.median(x @ w, 1), normal([30, 32], [32, 21])),
    *deciding(
        "int8 levels",
        lambda x: jnp.round(127 * x / jnp.abs(x).max()).astype(np.int8),
        normal([5000]),
        [F32, BF16],
    ),
    *deciding("k-means step", k_means, normal([400, 12], [8, 12]), [F32, F16]),
    *with_weights("two experts", two_experts, normal([96, 32]), EVERY, decides=True),
]
