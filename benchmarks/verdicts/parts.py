"""What both sets of programs are built from."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import tensorflow as tf

from lockstep.ir.ops import Role, Trait
from lockstep.ir.trace import Inside

F16, BF16, F32, F64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
MIXED = "mixed"
"""Float32 inputs and outputs, with 16-bit arithmetic in between."""

NARROW = F16, BF16
EVERY = F32, F16, BF16


@dataclass(frozen=True)
class Program:
    name: str
    build: Callable[[], Callable]
    """Makes the function, with any weights that it needs."""
    inputs: Callable[[np.random.Generator], list]
    precision: str
    decides: bool = False
    """It has a discrete output, or a decision inside."""
    calls: int = 1
    """A stateful program is called several times, and every call is judged."""
    jit: Callable | None = None
    """`jax.jit`, for a program in JAX."""

    def module(self):
        module = tf.Module()
        function = self.build()
        module.f = self.jit(function) if self.jit else tf.function(function, autograph=False)
        return module


def every_step(trace, turns):
    """Each op with the trace that holds it, also those in the first turns of a loop."""
    for step in trace.steps:
        yield trace, step
        if step.op.role is Role.LOOP:
            for body in itertools.islice(Inside(trace, step), 1, 2 * turns, 2):
                yield from every_step(body, turns)


_IN_STABLEHLO = dict(
    pair.split(":")
    for pair in """add:AddV2 convolution:Conv2D divide:RealDiv dot:Einsum dot_general:Einsum
    exponential:Exp maximum:Maximum multiply:Mul rsqrt:Rsqrt select:SelectV2 subtract:Sub
    tanh:Tanh""".split()
)


def kind_of(op):
    """The faults go by the names of TensorFlow's ops."""
    if op.type == "stablehlo.reduce" and op.rule.is_sum:
        return "Sum"
    return _IN_STABLEHLO.get(op.type.removeprefix("stablehlo."), op.type)


def places_for_faults(program):
    """The name and the kind of each op. It leaves out StableHLO's that are called twice."""
    ops = list(program.ops())
    inside = [op for op in ops if Trait.IS_STABLEHLO in op.traits]
    uses, names = (
        Counter(op.instruction.operation for op in inside),
        Counter(op.name for op in inside),
    )
    twice = {op for op in inside if uses[op.instruction.operation] > 1 or names[op.name] > 1}
    return [(op.name, kind_of(op)) for op in ops if op not in twice]


def normal(*shapes, scale=1.0, mean=0.0):
    return lambda r: [mean + scale * r.standard_normal(shape) for shape in shapes]


def uniform(*shapes, low=0.0, high=1.0):
    return lambda r: [r.uniform(low, high, shape) for shape in shapes]


def weights(dtype, *shape, size=None):
    """Scaled so that a matmul keeps its input's size."""
    size = size or np.prod(shape[:-1]) ** -0.5
    return tf.Variable((size * np.random.standard_normal(shape)).astype(dtype))


def with_weights(name, build, inputs, dtypes=(F32,), **facts):
    """One program for each type. `build(dtype)` makes the function."""

    def one(dtype):
        stored = F32 if dtype == MIXED else dtype
        label = MIXED if dtype == MIXED else np.dtype(dtype).name

        def typed(random):
            values = map(np.asarray, inputs(random))
            return [v.astype(stored) if v.dtype.kind == "f" else v for v in values]

        return Program(f"{name}, {label}", lambda: build(stored), typed, label, **facts)

    return [one(dtype) for dtype in dtypes]


def plain(name, function, inputs, dtypes=(F32,), **facts):
    return with_weights(name, lambda _: function, inputs, dtypes, **facts)


def keras(name, make, inputs, policies=("float32",), **facts):
    """`make(policy)` gives a Keras layer or model."""

    def one(policy):
        def build(_):
            layer = make(policy)
            return lambda *xs: tf.nest.map_structure(lambda y: tf.cast(y, F32), layer(*xs))

        kind = F32 if policy == "float32" else MIXED
        return with_weights(f"{name} ({policy})", build, inputs, [kind], **facts)

    return [program for policy in policies for program in one(policy)]


def layer_norm(x):
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    return centred * tf.math.rsqrt(tf.reduce_mean(centred * centred, -1, keepdims=True) + 1e-5)


def cosine_similarity(a, b):
    return tf.matmul(tf.math.l2_normalize(a, 1), tf.math.l2_normalize(b, 1), transpose_b=True)


def causal_attention(q, k, v):
    scores = tf.matmul(q, k, transpose_b=True) * q.shape[-1] ** -0.5
    keep = np.tril(np.ones([q.shape[-2]] * 2, bool))
    return tf.nn.softmax(tf.where(keep, scores, tf.cast(-1e4, q.dtype))) @ v


def transformer(blocks, width=32):
    def build(dtype):
        layers = [[weights(dtype, width, width) for _ in range(5)] for _ in range(blocks)]

        def function(x):
            for q, k, v, up, down in layers:
                h = layer_norm(x)
                x += causal_attention(h @ q, h @ k, h @ v)
                x += tf.nn.relu(layer_norm(x) @ up) @ down
            return x

        return function

    return build


def mlp(depth, width, activation=tf.nn.relu, scale=1.0, residual=False):
    def build(dtype):
        layers = [
            (weights(dtype, width, width), weights(dtype, width, size=0.3)) for _ in range(depth)
        ]

        def function(x):
            for w, b in layers:
                y = activation(x @ w + b)
                x = x + 0.25 * y if residual else y
            return x * scale if scale != 1 else x

        return function

    return build
