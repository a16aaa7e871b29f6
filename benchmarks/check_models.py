"""Measures `lockstep check` on published models and on large ones, with an empty cache.

    python benchmarks/check_models.py [MODEL...] [--against=COMMIT] [--folder=DIR]

It needs the `models` extra. `--against` also runs that commit's Lockstep on the same files.
"""

import argparse
import contextlib
import ctypes
import functools
import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

ROOT = Path(__file__).absolute().parents[1]


def save(name, path):
    sys.path.append(str(ROOT / "e2e" / "models"))
    import pretrained
    import tensorflow as tf

    module, ids = tf.Module(), tf.TensorSpec([None, None], tf.int32)
    if name == "minilm":
        model = pretrained.from_hub(pretrained.transformers.TFAutoModel, pretrained.MINILM)

        def function(input_ids, attention_mask):
            return model(input_ids, attention_mask=attention_mask).last_hidden_state

        specs = [ids, ids]
    elif name == "resnet18":
        model, specs = pretrained.resnet_layers(), [tf.TensorSpec([None, 224, 224, 3])]
        function = model.call
    elif name == "distilgpt2":
        model = pretrained.gpt2("float32")
        function = model.step.python_function
        specs = [tf.TensorSpec([1, 1], tf.int32), tf.TensorSpec([6, 2, 1, 12, None, 64])]
    else:
        keras, count = pretrained.keras, int(name.removeprefix("dense_")) // 25
        model = keras.Sequential([keras.layers.Dense(2500, "tanh") for _ in range(count)])
        model(np.zeros([1, 2500]))
        function, specs = functools.partial(model.call, training=False), [tf.TensorSpec([1, 2500])]
    module.weights, module.f = list(model.weights), tf.function(function, specs)
    tf.saved_model.save(module, str(path), module.f)


MODELS = "minilm", "resnet18", "distilgpt2", "dense_100", "dense_300", "dense_1000", "dense_2200"
"""A dense model's number is its megabytes."""


def memory_of_children():
    """Pages that several processes share are counted once."""
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError, IndexError):
            text = Path(f"/proc/{child.pid}/smaps_rollup").read_text()
            total += 1024 * int(text.partition("Pss:")[2].split()[0])
    return total


def children_cpu():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(harness, model, backends):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", "lockstep", "check", model, "--seed=0", "--json"]
        command += [f"--target_backends={backends}", "--cache_dir=cache"]
        environment = {**os.environ, "PYTHONPATH": str(harness)}
        cpu, peak, printed = children_cpu(), 0, [time.monotonic()]
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=subprocess.PIPE
        )
        lines = (time.monotonic() for _ in process.stderr)
        threading.Thread(target=printed.extend, args=[lines], daemon=True).start()
        while process.poll() is None:
            peak = max(peak, memory_of_children())
            time.sleep(0.2)
        printed.append(time.monotonic())
        with contextlib.suppress(ChildProcessError):
            while os.wait():  # The workers, which became children of this process.
                pass
        output.seek(0)
        result = json.loads(output.read() or '{"functions": {}, "messages": ["no result"]}')
    print(*result["messages"], sep="\n", file=sys.stderr)
    verdicts = {cell["verdict"] for row in result["functions"].values() for cell in row.values()}
    return (
        f"{', '.join(sorted(verdicts))} | {children_cpu() - cpu:.1f} | "
        f"{printed[-1] - printed[0]:.1f} | {peak / 1e9:.2f} GB | {np.diff(printed).max():.0f}"
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--against", metavar="COMMIT")
    parser.add_argument("--backends", default="iree_llvmcpu,tflite")
    parser.add_argument("--folder", type=Path, help="Keep the saved models here, for another run.")
    options = parser.parse_args()
    ctypes.CDLL(None).prctl(36, 1)  # PR_SET_CHILD_SUBREAPER, so that orphans' time is counted.
    print("| Model | Lockstep | Verdicts | CPU s | Seconds | Peak memory | Longest silence, s |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        versions = {"this one": ROOT / "harness"}
        if options.against:
            archive = subprocess.check_output(
                ["git", "archive", options.against, "harness"], cwd=ROOT
            )
            subprocess.run(["tar", "-x"], input=archive, cwd=scratch, check=True)
            versions[options.against] = Path(scratch, "harness")
        for name in options.models:
            if not (path := Path(options.folder or scratch, name).absolute()).exists():
                saving = multiprocessing.Process(target=save, args=(name, path))
                saving.start()
                saving.join()
            for version, harness in versions.items():
                row = measure(harness, path, options.backends)
                print(f"| {name} | {version} | {row} |", flush=True)


if __name__ == "__main__":
    main()
