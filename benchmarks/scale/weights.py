"""Measures the peak memory and the time of `lockstep check` as a model's weights grow.

    python benchmarks/scale/weights.py [--match="onnx 250 "] [--folder=DIR] [FLAGS OF CHECK...]

Each model is a stack of residual layers of 25 MB, with no tolerance stated and an empty cache.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from measuring import measure

WIDTH, ROWS = 2500, 8

ROUTES = {
    "tensorflow": ("", ["iree_llvmcpu"]),
    "onnx": (".onnx", ["onnxruntime", "iree_llvmcpu"]),
    "torch": (".pt2", ["inductor", "iree_llvmcpu", "onnxruntime"]),
}


def matrices(megabytes):
    random = np.random.default_rng(0)
    for _ in range(megabytes // 25):
        yield (random.random([WIDTH, WIDTH], np.float32) - 0.5) * (2 / WIDTH**0.5)


def save_tensorflow(path, weights):
    import tensorflow as tf

    module = tf.Module()
    module.weights = [*map(tf.Variable, weights)]

    def predict(x):
        for weight in module.weights:
            x += tf.tanh(x @ weight) / 4
        return x

    module.predict = tf.function(predict, [tf.TensorSpec([ROWS, WIDTH])], autograph=False)
    tf.saved_model.save(module, str(path), module.predict)


def save_onnx(path, weights):
    import onnx
    from onnx import helper, numpy_helper

    nodes, held = [], [numpy_helper.from_array(np.float32(4), "four")]
    for n, weight in enumerate(weights):
        held.append(numpy_helper.from_array(weight, f"w{n}"))
        nodes += [
            helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"product{n}"]),
            helper.make_node("Tanh", [f"product{n}"], [f"tanh{n}"]),
            helper.make_node("Div", [f"tanh{n}", "four"], [f"step{n}"]),
            helper.make_node("Add", [f"x{n}", f"step{n}"], [f"x{n + 1}"]),
        ]
    sides = ([helper.make_tensor_value_info(f"x{n}", 1, [ROWS, WIDTH])] for n in (0, len(held) - 1))
    graph = helper.make_graph(nodes, "dense", *sides)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    for tensor in held:
        model.graph.initializer.add().CopyFrom(tensor)
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")


def save_torch(path, weights):
    import torch

    class Dense(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.nn.ParameterList(map(torch.from_numpy, weights))

        def forward(self, x):
            for weight in self.weights:
                x = x + torch.tanh(x @ weight) / 4
            return x

    torch.export.save(torch.export.export(Dense(), (torch.zeros(ROWS, WIDTH),)), path)


def saved(folder, source, megabytes):
    path = folder / f"{source}_{megabytes}{ROUTES[source][0]}"
    if not path.exists():
        save = globals()[f"save_{source}"]
        saving = multiprocessing.Process(target=save, args=(path, matrices(megabytes)))
        saving.start()
        saving.join()
    return path


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--match", default="", help="A pattern for `onnx 250 onnxruntime`.")
    parser.add_argument("--folder", type=Path, default=scratch, help="Keep the models here.")
    options, flags = parser.parse_known_args()
    print("| Model | Weights | Backend | Exit | Seconds | Peak memory | Of the goal |")
    print("|---" * 7 + "|")
    for source, (_, backends) in ROUTES.items():
        for backend, megabytes in ((b, m) for b in backends for m in (250, 2500)):
            if re.search(options.match, f"{source} {megabytes} {backend}"):
                model = saved(options.folder.absolute(), source, megabytes)
                given = model, "--seed=0", f"--target_backends={backend}", *flags
                run = measure("-m", "lockstep", "check", *given)
                print(run.output * bool(run.status), end="", file=sys.stderr)
                print(
                    f"| {source} | {megabytes / 1000} GB | `{backend}` | {run.status} | "
                    f"{run.seconds:.0f} | {run.peak / 1e9:.1f} GB | "
                    f"{run.peak / (3e6 * megabytes + 1.5e9):.0%} |",
                    flush=True,
                )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
