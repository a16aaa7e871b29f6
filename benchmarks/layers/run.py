"""Plants one fault at a time in converted files, and counts how often `--layers` names its layer.

    python benchmarks/layers/run.py [PATTERN] [--held_out] [--faults=6] [--seed=0]

Every planted fault counts, however little it changes. Each file is calibrated on 100 samples, and
checked on 16 others. It exits 1 if an honest file fails, or if either rate is below 95%.
"""

import argparse
import collections
import contextlib
import csv
import io
import itertools
import random
import re
import sys
import tempfile
from pathlib import Path

import networks
import numpy as np
import tensorflow as tf
import tf2onnx
from tensorflow.lite.python import convert
from tensorflow.lite.tools import flatbuffer_utils

import lockstep

FORMATS = "float", "float16", "int8", "onnx"
ONLY_HONEST = "dynamic", "int16"

SIZES = collections.defaultdict(lambda: 0.05, int8=0.5)
"""Of the first two faults. Honest int8 rounding is itself near 5%."""


def first_weight(change):
    def plant(layer, size, draw):
        first, *rest = layer.get_weights()
        layer.set_weights([change(first, size, draw), *rest])

    return plant


def drop_bias(layer, size, draw):
    *rest, bias = layer.get_weights()
    layer.set_weights([*rest, 0 * bias])


def drop_activation(layer, size, draw):
    layer.activation = lambda x: x


def zero_channels(w, size, draw):
    axis = -1 if w.shape[-1] > 1 else -2
    return w * (np.indices(w.shape)[axis] % 4 > 0)


def activation(layer):
    """A recurrent layer's is not counted, as the converter's fused op has its own."""
    own = None if hasattr(layer, "cell") else getattr(layer, "activation", None)
    return getattr(own, "__name__", "linear")


IN_MODEL = {
    "scaled weights": (first_weight(lambda w, size, _: w * (1 + size)), None),
    "noisy weights": (
        first_weight(lambda w, s, draw: w * (1 + s * draw.normal(size=w.shape))),
        None,
    ),
    "zeroed channels": (first_weight(zero_channels), None),
    "misplaced weights": (first_weight(lambda w, *_: np.roll(w, 1)), None),
    "a dropped bias": (drop_bias, lambda layer: getattr(layer, "use_bias", False)),
    "a dropped activation": (drop_activation, lambda layer: activation(layer) != "linear"),
}
IN_RANGE = {"a narrow range": 1 / 6, "a wasted range": 60}


def quantised(converter, kind, calibration):
    if kind != "float":
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if kind == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if kind == "int16":
        ops = tf.lite.OpsSet
        wide = ops.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8
        converter.target_spec.supported_ops = [wide, ops.TFLITE_BUILTINS]
    if kind in ("int8", "int16"):
        converter.representative_dataset = lambda: ([x] for x in calibration)
    return converter


def converted(model, kind, calibration):
    if kind == "onnx":
        (tensor,) = model.inputs
        spec = tf.TensorSpec(tensor.shape, tensor.dtype, tensor.name)
        function = tf.function(lambda x: model(x, training=False))
        return tf2onnx.convert.from_function(function, [spec], 18)[0].SerializeToString()
    converter = quantised(tf.lite.TFLiteConverter.from_keras_model(model), kind, calibration)
    converter._experimental_calibrate_only = kind == "int8"
    return converter.convert()


def layer_of(name, layers):
    """The last Keras layer in a tensor's or an op's name. Keras 3 adds a number to each."""
    if fused := re.fullmatch(r"tfl.unidirectional_sequence_lstm(\d?)", name):
        return [layer.name for layer in layers if hasattr(layer, "cell")][int(fused[1] or 0)]
    if name.startswith("StatefulPartitionedCall"):
        return layers[-1].name
    parts = {re.sub(r"_\d+$", "", part) for part in re.split("[/;]", name)}
    return next((layer.name for layer in reversed(layers) if layer.name in parts), None)


def with_range(calibrated, layers, layer, factor):
    """Scales the range of the last tensor that the layer makes."""
    model = flatbuffer_utils.convert_bytearray_to_object(calibrated)
    graph = model.subgraphs[0]
    made = [graph.tensors[op.outputs[0]] for op in graph.operators]
    own = [t for t in made if is_one_op(layer_of(t.name.decode(), layers), layer)]
    ranges = own[-1].quantization
    alike = [t.quantization for t in made if t.quantization and t.quantization.max is not None]
    # A reshape after it has the same range, and the converter would take that one.
    for found in [q for q in alike if (q.min, q.max) == (ranges.min, ranges.max)]:
        found.min, found.max = found.min * factor, found.max * factor
    return flatbuffer_utils.convert_object_to_bytearray(model)


def debuggers_answer(calibrated, inputs, layers):
    """The layer with the largest RMS error over its scale, as TensorFlow's guide ranks them."""
    debugger = tf.lite.experimental.QuantizationDebugger(
        quant_debug_model_content=convert.mlir_quantize(calibrated, enable_numeric_verify=True),
        debug_dataset=lambda: ([x] for x in inputs),
    )
    debugger.run()
    debugger.layer_statistics_dump(table := io.StringIO())
    rows = list(csv.DictReader(io.StringIO(table.getvalue())))
    worst = max(rows, key=lambda row: float(row["mean_squared_error"]) / float(row["scale"]) ** 2)
    return layer_of(worst["tensor_name"], layers)


def places(model, kind, count, draw):
    """Each kind of fault in turn, in a random layer that can have it."""
    layers = [layer for layer in model.layers if layer.get_weights()]
    faults = [*IN_MODEL, *(IN_RANGE if kind == "int8" else ())]
    draw.shuffle(faults)
    found = []
    for fault in itertools.islice(itertools.cycle(faults), count + 2 * (kind == "int8")):
        # The converter gives tanh a fixed range, so a change to that would be no fault.
        fits = IN_MODEL.get(fault, (None, lambda layer: activation(layer) != "tanh"))[1] or bool
        found.append((fault, draw.choice([layer.name for layer in layers if fits(layer)])))
    return found


def measure(label, constructor, kind, options, folder):
    model = networks.build(constructor, options.seed)
    layers = model.layers
    calibration, inputs = networks.samples(model, 100, 1), networks.samples(model, 16, 2)
    draw = random.Random(f"{label} {kind} {options.seed}")
    faults = [] if kind in ONLY_HONEST else places(model, kind, options.faults, draw)
    for fault, layer in [(None, None), *faults]:
        faulty = networks.build(constructor, options.seed)
        if fault in IN_MODEL:
            IN_MODEL[fault][0](faulty.get_layer(layer), SIZES[kind], np.random.default_rng(0))
        row = {"model": label, "kind": kind, "fault": fault, "layer": layer}
        with contextlib.redirect_stdout(io.StringIO()):
            data = converted(faulty, kind, calibration)
        if kind == "int8":
            data = with_range(data, layers, layer, IN_RANGE[fault]) if fault in IN_RANGE else data
            row["debugger"] = fault and debuggers_answer(bytes(data), inputs, layers)
            data = convert.mlir_quantize(bytes(data))
        path = folder / f"{label}-{kind}-{fault}-{layer}.{'onnx' if kind == 'onnx' else 'tflite'}"
        path.write_bytes(data)
        result = lockstep.check_model(
            model, candidate=path, inputs=inputs, layers=True, artifacts_dir=folder
        )
        (cells,) = result.to_json()["functions"].values()
        cell, first = cells["candidate"], "".join(result.at_fault[:1])
        causes = [text for own in result.layers if own["name"] == first for text in own["causes"]]
        row.update(fails=bool(result.failed), first=first, causes=causes)
        row.update(
            snr=cell.get("snr_db"), bar=cell.get("min_snr_db"), unmatched=cell.get("unmatched")
        )
        row["right"] = bool(fault) and is_one_op(layer_of(first, layers), layer)
        print(row, cell.get("layer_remarks"), file=sys.stderr, flush=True)
        yield row


def is_one_op(found, layer):
    return found == layer or any({found, layer} <= group for group in networks.FUSED)


def report(rows):
    honest = [row for row in rows if not row["fault"]]
    planted = [row for row in rows if row["fault"]]
    print("| Files | Faults | Fail | Right layer first | With a cause | `QuantizationDebugger` |")
    print("|---|---|---|---|---|---|")
    groups = {"All": planted}
    for key in ("kind", "model"):
        groups.update({v: [r for r in planted if r[key] == v] for v in (r[key] for r in planted)})
    for name, own in groups.items():
        counts = (sum(bool(row[key]) for row in own) for key in ("fails", "right", "causes"))
        theirs = sum(is_one_op(row.get("debugger"), row["layer"]) for row in own)
        cells = name, len(own), *counts, theirs if name == "int8" else ""
        print("|", " | ".join(map(str, cells)), "|")
    print(f"\n{sum(row['fails'] for row in honest)} of {len(honest)} honest files fail.")
    for row in [r for r in honest if r["fails"]] + [r for r in planted if not r["right"]]:
        print("Wrong:", row)
    rates = (np.mean([row[key] for row in planted] or [1]) for key in ("fails", "right"))
    return min(rates) >= 0.95 and not any(row["fails"] for row in honest)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("pattern", nargs="?", default="", help="A regex for `CNN int8` and so on.")
    parser.add_argument("--held_out", action="store_true")
    parser.add_argument("--faults", type=int, default=6, help="For each model and format.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="Keep the files here.")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        models = networks.HELD_OUT if options.held_out else networks.TUNING
        for (label, constructor), kind in itertools.product(models.items(), FORMATS + ONLY_HONEST):
            # TensorFlow 2.22's converter refuses the others in int16, or crashes on them.
            converts = kind != "int16" or label == "CNN"
            if converts and re.search(options.pattern, f"{label} {kind}"):
                rows += measure(label, constructor, kind, options, options.folder or Path(scratch))
    return int(not report(rows))


if __name__ == "__main__":
    sys.exit(main())
