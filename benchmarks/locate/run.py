"""Plants one fault at a time, and measures whether `locate` and `reduce` name exactly its ops.

Usage: python benchmarks/locate/run.py [--jax | MODEL...]

Every planted fault counts. Calls run with --audit, so one that the output hides is looked for too.
"""

import collections
import contextlib
import functools
import io
import json
import math
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import sabotage  # isort: skip - it puts the verdict benchmark's modules on the path
import faults
import programs
import tensorflow as tf
from parts import every_step, kind_of, places_for_faults

from lockstep.backends.registry import BackendSpec
from lockstep.cli.main import main as lockstep
from lockstep.comparison import Comparison
from lockstep.engine import source_worker
from lockstep.engine.runners import Runners
from lockstep.ir.trace import trace_call
from lockstep.record.call import Call
from lockstep.settings import resolve
from lockstep.sources import opening

layers = tf.keras.layers
ARITHMETIC = {"AddV2", "BatchMatMulV2", "BiasAdd", "Conv2D", "DepthwiseConv2dNative", "Einsum"}
ARITHMETIC |= {"MatMul", "Mul", "Relu", "Relu6", "Rsqrt", "Sigmoid", "Softmax", "Sub", "Tanh"}
JAX_ARITHMETIC = ARITHMETIC | {"Exp", "Maximum", "RealDiv", "Sum"}

BACKENDS = {"iree_interpreter": "Sabotaged", "iree_llvmcpu": "SabotagedCpu"}
FUSED = "two ops, when fused"
KINDS = [*sabotage.EDITS, FUSED, sabotage.REFUSAL, sabotage.CRASH]


def mlp():
    return tf.keras.Sequential([layers.Dense(16, name) for name in ["relu", "tanh"] * 4])


def lstm():
    return tf.keras.Sequential(
        [layers.Dense(8, "tanh"), layers.LSTM(8), layers.Dense(4, "sigmoid")]
    )


# The model, its input's shape, and how many faults of each kind to plant on each backend.
MODELS = {
    "MLP": (mlp, [4, 16], 1),
    "LSTM": (lstm, [2, 5, 8], 1),
    "encoder": (lambda: programs.encoder("float32"), [2, 6, 32], 1),
    "MobileNetV2": (lambda: programs.mobilenet("float32"), [1, 32, 32, 3], 0.5),
}


IN_JAX = "SGD", "LSTM", "2 transformer blocks", "convolutional net"
"""Programs of the verdict benchmark. Each gets one fault of each kind."""


def bound(name):
    """The model, a call of it, and how many faults of each kind to plant on each backend."""
    draw = np.random.default_rng(0)
    if name.endswith("in JAX"):
        import in_jax

        (program,) = (p for p in in_jax.PROGRAMS if p.name == f"{name}, float32")
        model = opening.build("model", program.module, ())
        return model, model.bind("f", program.inputs(draw), {}), 0.5
    build, shape, share = MODELS[name]

    def constructor():
        module, function = tf.Module(), build()
        module.f = tf.function(lambda x: function(x), autograph=False)
        return module

    model = opening.build("model", constructor, ())
    return model, model.bind("f", [draw.uniform(-1, 1, shape).astype("f4")], {}), share


def measure(name):
    (_, binding, share), from_jax = bound(name), name.endswith("in JAX")
    # Keras starts biases at zero, where subtracting one in place of adding it is no fault.
    noise = np.random.default_rng(0)
    state = {
        name: value if value.any() else noise.uniform(-0.1, 0.1, value.shape).astype(value.dtype)
        for name, value in binding.initial.items()
    }
    call = Call(binding.program, binding.args, state, state)
    text = Runners(resolve(), ["iree_interpreter"]).backend("iree_interpreter").plan(call)
    program, draw = text.program, random.Random(0)

    @functools.cache
    def text_for(op):
        return (faults.with_ops_marked(program, [op]) if from_jax else program).template

    def takes(step, kind):
        op = faults.mark(step.name) if from_jax else step.name
        return sabotage.edited(text_for(step.name), op, kind)

    found = every_step(trace_call(call.program, call.values("tf")), turns=1)
    once = {op for op, _ in places_for_faults(call.program)}
    found = (s for _, s in found if s.name in once or not from_jax)
    steps = [s for s in found if kind_of(s.op) in (JAX_ARITHMETIC if from_jax else ARITHMETIC)]
    steps = [s for s in steps if takes(s, "NaN")]
    pairs = [(s.name, p.name) for s in steps if (p := s.inputs[0].producer) in steps]
    rows = []
    for number, kind in enumerate(KINDS):
        places = pairs
        if kind != FUSED:
            places = [(s.name, "") for s in steps if takes(s, kind)]
        for index, place in enumerate(draw.sample(places, round(share * len(BACKENDS)))):
            backend = list(BACKENDS)[(number + index) % len(BACKENDS)]
            rows.append({"model": name, **plant(call, backend, kind, *place, from_jax)})
            print(json.dumps(rows[-1]), file=sys.stderr, flush=True)
    return rows


def command(*arguments):
    """The JSON that a `lockstep` command prints, and its seconds."""
    output, start = io.StringIO(), time.monotonic()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(io.StringIO()):
        lockstep([*map(str, arguments), "--json"])
    return json.loads(output.getvalue()), time.monotonic() - start


def input_values(facts):
    shapes = (re.match(r"\w+\[([\d,]*)\]", shown)[1] for shown in facts.get("inputs", {}).values())
    return sum(math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes)


def plant(call, backend, kind, op, partner, from_jax):
    settings = resolve({"audit": True})
    spec = BackendSpec("sabotaged", f"{Path(sabotage.__file__).absolute()}:{BACKENDS[backend]}")
    spec = spec.with_options(op=op, fused_with=partner, **{"kind": kind} if not partner else {})
    spec = spec.with_options(from_jax=from_jax)
    runners = Runners(settings, [spec.with_settings(settings)])
    row = {"backend": backend, "kind": kind, "planted": sorted({op, partner} - {""})}
    with tempfile.TemporaryDirectory() as folder:
        if (comparison := Comparison.of(runners.run(call))).agrees:
            return {**row, "located": "the verdict is green", "reduced": None}
        bundle = comparison.save(Path(folder, "bundle"))
        (found, seconds), (reduced, _) = command("locate", bundle), command("reduce", bundle)
    runners.backend("sabotaged").client.stop()
    (found,) = found["locations"]
    return {
        **row,
        "located": sorted(op["name"] for op in found["ops"]) or found["why_not"],
        "reduced": sorted(op["name"] for op in reduced["ops"]),
        "compiles": found["programs"],
        "seconds": seconds,
        "before": input_values(found),
        "after": input_values(reduced),
    }


def report(rows):
    groups = collections.defaultdict(list, {"All": rows})
    for key in ("kind", "backend", "model"):
        for row in rows:
            groups[row[key]].append(row)
    print("| Faults | `locate` | `reduce` | Compiles: median, most | Seconds | Input values |")
    print("|---|---|---|---|---|---|")
    for name, group in groups.items():
        right = (sum(r[key] == r["planted"] for r in group) for key in ("located", "reduced"))
        red = [row for row in group if "seconds" in row]
        compiles, seconds, before, after = (
            statistics.median(row[key] for row in red)
            for key in ("compiles", "seconds", "before", "after")
        )
        cells = [name, *(f"{count} of {len(group)}" for count in right)]
        cells += [f"{compiles:g}, {max(row['compiles'] for row in red)}", f"{seconds:.1f}"]
        print(f"| {' | '.join(cells)} | {before:g} to {after:g} |")
    for row in (row for row in rows if not row["located"] == row["reduced"] == row["planted"]):
        print("- {model}, {backend}, {kind} in {planted}: {located}".format(**row))


if __name__ == "__main__":
    source_worker.start_servers()
    names = [f"{name} in JAX" for name in IN_JAX] if sys.argv[1:] == ["--jax"] else sys.argv[1:]
    report([row for name in names or MODELS for row in measure(name)])
