"""Plants one fault at a time, and measures whether `locate` and `reduce` name exactly its ops.

Usage: python benchmarks/locate/run.py [MODEL...]

Every planted fault counts. Calls run with --audit, so one that the output hides is looked for too.
"""

import collections
import contextlib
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
import programs
import tensorflow as tf
from parts import every_step

from lockstep.backends.registry import BackendSpec
from lockstep.cli.main import main as lockstep
from lockstep.engine import tensorflow_worker
from lockstep.engine.session import Session
from lockstep.model.op_recording import trace_call
from lockstep.model.tracing import Model
from lockstep.record.call import Call
from lockstep.settings import resolve

layers = tf.keras.layers
ARITHMETIC = {"AddV2", "BatchMatMulV2", "BiasAdd", "Conv2D", "DepthwiseConv2dNative", "Einsum"}
ARITHMETIC |= {"MatMul", "Mul", "Relu", "Relu6", "Rsqrt", "Sigmoid", "Softmax", "Sub", "Tanh"}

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


def measure(name):
    build, shape, share = MODELS[name]

    def constructor():
        module, function = tf.Module(), build()
        module.f = tf.function(lambda x: function(x), autograph=False)
        return module

    model = Model.build("model", constructor, ())
    binding = model.bind("f", [np.random.default_rng(0).uniform(-1, 1, shape).astype("f4")], {})
    # Keras starts biases at zero, where subtracting one in place of adding it is no fault.
    noise = np.random.default_rng(0)
    state = {
        name: value if value.any() else noise.uniform(-0.1, 0.1, value.shape).astype(value.dtype)
        for name, value in model.initial.items()
    }
    call = Call(binding.graph, binding.args, state, state)
    text = Session(None, ["iree_interpreter"], settings=resolve()).plan(call, "iree_interpreter")
    text, draw = text.program.template, random.Random(0)
    found = every_step(trace_call(call.graph, call.values("tf")), turns=1)
    steps = [
        s for _, s in found if s.op.type in ARITHMETIC and sabotage.edited(text, s.name, "NaN")
    ]
    pairs = [(s.name, p.name) for s in steps if (p := s.inputs[0].producer) in steps]
    rows = []
    for number, kind in enumerate(KINDS):
        places = pairs
        if kind != FUSED:
            places = [(s.name, "") for s in steps if sabotage.edited(text, s.name, kind)]
        for index, place in enumerate(draw.sample(places, round(share * len(BACKENDS)))):
            backend = list(BACKENDS)[(number + index) % len(BACKENDS)]
            rows.append({"model": name, **plant(call, backend, kind, *place)})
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


def plant(call, backend, kind, op, partner):
    settings = resolve({"audit": True})
    spec = BackendSpec("sabotaged", f"{Path(sabotage.__file__).absolute()}:{BACKENDS[backend]}")
    spec = spec.with_options(op=op, fused_with=partner, **{"kind": kind} if not partner else {})
    session = Session(None, [spec.with_settings(settings)], settings=settings)
    row = {"backend": backend, "kind": kind, "planted": sorted({op, partner} - {""})}
    with tempfile.TemporaryDirectory() as folder:
        if (comparison := session.run(call)).agrees:
            return {**row, "located": "the verdict is green", "reduced": None}
        bundle = comparison.save(Path(folder, "bundle"))
        (found, seconds), (reduced, _) = command("locate", bundle), command("reduce", bundle)
    session.client("sabotaged").stop()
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
    tensorflow_worker.start_server()
    report([row for name in sys.argv[1:] or MODELS for row in measure(name)])
