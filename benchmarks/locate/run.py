"""Plants one fault at a time, and measures how well and how fast `locate` names it.

Usage: python benchmarks/locate/run.py [MODEL...]
"""

import itertools
import random
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

from lockstep.backends.registry import BackendSpec
from lockstep.diagnose.locate import locate
from lockstep.engine.session import Session
from lockstep.model.op_recording import Inside, trace_call
from lockstep.model.tracing import Model
from lockstep.record.call import Call
from lockstep.settings import resolve

layers = tf.keras.layers
ARITHMETIC = {"AddV2", "BatchMatMulV2", "BiasAdd", "Conv2D", "DepthwiseConv2dNative", "Einsum"}
ARITHMETIC |= {"MatMul", "Mul", "Relu", "Relu6", "Rsqrt", "Sigmoid", "Softmax", "Sub", "Tanh"}


def mlp():
    return tf.keras.Sequential([layers.Dense(16, name) for name in ["relu", "tanh"] * 4])


def lstm():
    return tf.keras.Sequential(
        [layers.Dense(8, "tanh"), layers.LSTM(8), layers.Dense(4, "sigmoid")]
    )


def attention():
    attend, norm, dense = (
        layers.MultiHeadAttention(2, 8),
        layers.LayerNormalization(),
        layers.Dense(16, "relu"),
    )
    return lambda x: dense(norm(x + attend(x, x)))


def mobilenet():
    model = tf.keras.applications.MobileNetV2(
        (32, 32, 3), alpha=0.35, weights=None, classes=10, classifier_activation=None
    )
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(np.random.uniform(-1, 1, [32, 32, 32, 3]), training=True)
    return model


# The model, its input's shape, and how many single faults and faults of a pair to plant.
MODELS = {
    "MLP": (mlp, [4, 16], 13, 4),
    "LSTM": (lstm, [2, 5, 8], 11, 3),
    "attention": (attention, [2, 6, 16], 12, 3),
    "MobileNetV2": (mobilenet, [1, 32, 32, 3], 3, 1),
}


def session_with(op, partner):
    factory = f"{Path(__file__).absolute().with_name('sabotage.py')}:Sabotaged"
    spec = BackendSpec("sabotaged", factory).with_settings(resolve())
    return Session(None, [spec.with_options(op=op, fused_with=partner)], settings=resolve())


def steps_of(trace):
    """Every op, with those in a loop's body counted once."""
    for step in trace.steps:
        yield step
        if step.op.kind == "While":
            yield from steps_of(next(itertools.islice(Inside(trace, step), 1, None)))


def measure(name):
    build, shape, singles, pairs = MODELS[name]

    def constructor():
        module, function = tf.Module(), build()
        module.f = tf.function(lambda x: function(x), autograph=False)
        return module

    model = Model.build("model", constructor, ())
    binding = model.bind("f", [np.random.default_rng(0).uniform(-1, 1, shape).astype("f4")], {})
    call = Call(binding.graph, binding.args, model.initial, model.initial)
    steps = list(steps_of(trace_call(call.graph, call.values("tf"))))
    targets = [step for step in steps if step.op.type in ARITHMETIC]
    fused = [(s, v.producer) for s in targets for v in s.inputs[:1] if v.producer in targets]
    rows = []
    for places, wanted in (([(step, None) for step in targets], singles), (fused, pairs)):
        random.Random(0).shuffle(places)
        results = (plant(call, step.name, other.name if other else "") for step, other in places)
        rows += itertools.islice(filter(None, results), wanted)
    return len(steps), rows


def plant(call, op, partner):
    """`None` if the fault does not change the model's output, so that no test would go red."""
    session = session_with(op, partner)
    try:
        if (comparison := session.run(call)).agrees:
            return None
        start = time.monotonic()
        location = locate(comparison, "sabotaged")
    finally:
        session.client("sabotaged").stop()
    named = {step.name for step in location.probe.piece.steps} if location.probe else set()
    right = named == {op, partner} - {""}
    print(
        "right" if right else "WRONG", op, partner, "->", named, location.why_not, file=sys.stderr
    )
    return right, len(named), location.prober.programs, time.monotonic() - start, bool(partner)


def main():
    print("| Model | Ops | Fault | Right | Largest slice | Compiles: median, most | Median s |")
    print("|---|---|---|---|---|---|---|")
    for name in sys.argv[1:] or MODELS:
        ops, rows = measure(name)
        for kind, paired in (("one op", False), ("fused pair", True)):
            right, sizes, programs, seconds, _ = zip(
                *(r for r in rows if r[4] == paired), strict=True
            )
            compiles = f"{statistics.median(programs):g}, {max(programs)}"
            cells = name, ops, kind, f"{sum(right)} of {len(right)}", max(sizes), compiles
            print(
                "|",
                " | ".join(map(str, cells)),
                f"| {statistics.median(seconds):.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
