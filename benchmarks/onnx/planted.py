"""Plants one fault at a time in published files, and counts how often `--layers` names its layer.

    python benchmarks/onnx/planted.py FOLDER [--match=tflite] [--set=1]

Each kind of fault goes into one random layer that has a matrix of weights, in a float copy of each
model and in an int8 copy of each ONNX model. Every fault counts, however little it changes.
"""

import collections
import random
import re

import flatbuffers
import numpy as np
import onnx
import published
from ai_edge_litert import schema_py_generated as schema

import lockstep

_MEDIAPIPE = "mediapipe==0.10.14"
LITERT_TUNING = {"Face detection": (_MEDIAPIPE, "face_detection_short_range.tflite")}
LITERT_HELD_OUT = {
    "Basic Pitch": ("basic-pitch==0.4.0", "nmp.tflite"),
    "Face landmarks": (_MEDIAPIPE, "face_landmark.tflite"),
    "Iris landmarks": (_MEDIAPIPE, "iris_landmark.tflite"),
    "Palm detection": (_MEDIAPIPE, "palm_detection_lite.tflite"),
    "Hand recrop": (_MEDIAPIPE, "hand_recrop.tflite"),
}

FAULTS = {
    "scaled": lambda w, size: w * (1 + size),
    "noisy": lambda w, size: w * (1 + size * np.random.default_rng(0).normal(size=w.shape)),
    "zeroed": lambda w, _: w * (np.arange(w.size).reshape(w.shape) * 4 // w.size > 0),
    "misplaced": lambda w, _: np.roll(w, 1),
}
SIZES = {"float32": 0.05, "float16": 0.05, "int8": 0.5, "4-bit": 0.5}
"""Of the first two faults. Honest int8 rounding is itself near 5%."""


def in_onnx(path, kind, fault, draw):
    """The faulty file, or `None` if it has no such copy. Then the right names for its layer."""
    model = published.with_initializers(path)
    uses = collections.Counter(name for node in model.graph.node for name in node.input)
    weights = {t.name: t for t in model.graph.initializer if t.data_type == t.FLOAT}
    places = [
        (node, weights[name])
        for node in model.graph.node
        if node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul")
        for name in node.input[1:2]
        if name in weights and uses[name] == 1 and sum(n > 1 for n in weights[name].dims) > 1
    ]
    node, tensor = places[at := draw.randrange(len(places))]
    values = FAULTS[fault](onnx.numpy_helper.to_array(tensor), SIZES[kind]).astype(np.float32)
    tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    onnx.save(model, faulty := path.with_name(f"{path.stem}-{kind}-{fault}-{at}.onnx"))
    return faulty if kind == "float32" else published.copy_of(faulty, kind), {
        node.name,
        node.output[0],
    }


def in_litert(path, kind, fault, draw):
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    graph, ops = model.subgraphs[0], schema.BuiltinOperator
    codes = [max(own.builtinCode, own.deprecatedBuiltinCode) for own in model.operatorCodes]
    uses = collections.Counter(index for op in graph.operators for index in op.inputs)
    stored = {
        o.outputs[0]: o.inputs[0] for o in graph.operators if codes[o.opcodeIndex] == ops.DEQUANTIZE
    }
    products = ops.CONV_2D, ops.DEPTHWISE_CONV_2D, ops.FULLY_CONNECTED
    places = [
        (op, tensor)
        for op in graph.operators
        if codes[op.opcodeIndex] in products and uses[op.inputs[1]] == 1
        for tensor in [graph.tensors[stored.get(op.inputs[1], op.inputs[1])]]
        if model.buffers[tensor.buffer].data is not None and sum(tensor.shape > 1) > 1
    ]
    op, tensor = places[at := draw.randrange(len(places))]
    buffer = model.buffers[tensor.buffer]
    right = buffer.data.view(np.float16 if tensor.type == schema.TensorType.FLOAT16 else np.float32)
    buffer.data = FAULTS[fault](right, SIZES[kind]).astype(right.dtype).view(np.uint8)
    (builder := flatbuffers.Builder()).Finish(model.Pack(builder), b"TFL3")
    (faulty := path.with_name(f"{path.stem}-{fault}-{at}.tflite")).write_bytes(builder.Output())
    return faulty, {graph.tensors[op.outputs[0]].name.decode()}


def trials(arguments):
    sets = published.SETS[arguments.set], LITERT_TUNING if arguments.set == 1 else LITERT_HELD_OUT
    for models, plant, kinds in zip(
        sets, (in_onnx, in_litert), (["float32", "int8"], ["float32"]), strict=True
    ):
        for name, origin in models.items():
            for kind in kinds:
                group = f"{origin[1].rpartition('.')[2]} {kind}"
                if re.search(arguments.match, label := f"{name} {group}", re.IGNORECASE):
                    model = published.fetch(arguments.folder, name, *origin)
                    draw = random.Random(f"{label} {arguments.seed}")
                    for fault in FAULTS:
                        yield group, model, *plant(model, kind, fault, draw)


def main():
    arguments, counts = (
        published.parse_arguments(__doc__),
        collections.defaultdict(lambda: np.zeros(3, int)),
    )
    for group, model, faulty, names in trials(arguments):
        result = lockstep.check_model(
            model,
            candidate=faulty,
            layers=True,
            seed=arguments.seed,
            artifacts_dir=arguments.folder / "bundles",
        )
        first = [own for own in result.layers if own["name"] in result.at_fault[:1]]
        is_right = any(names & {own["name"], own["tensor"]} for own in first)
        counts[group] += 1, bool(result.failed), is_right
        print(
            "Right:" if is_right else "Wrong:", faulty.name, names, result.at_fault[:2], flush=True
        )
    print("| Files | Faults | The file fails | The right layer is first |\n|---|---|---|---|")
    for group, own in counts.items():
        print("|", " | ".join(map(str, (group, *own))), "|")


if __name__ == "__main__":
    main()
