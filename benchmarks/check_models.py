"""Measures the time and peak memory of `lockstep check` on real models, and on big ones.

Usage: python benchmarks/check_models.py [MODEL...]
"""

import contextlib
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import tensorflow as tf

keras, layers = tf.keras, tf.keras.layers


def vision(application, size):
    """The statistics of one real batch keep the values of order 1."""
    model = application(input_shape=(size, size, 3), weights=None, classifier_activation=None)
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(np.random.uniform(-1, 1, [2, size, size, 3]), training=True)
    return model


def transformer():
    tokens = keras.Input([32], dtype="int32")
    x = layers.Embedding(1000, 64, embeddings_initializer=keras.initializers.RandomNormal(0, 1))(
        tokens
    )
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "gelu")(x)))
    return keras.Model(tokens, x)


def stateful_rnn():
    return keras.Sequential([keras.Input(batch_shape=[1, 20, 16]), layers.LSTM(64, stateful=True)])


def dense(megabytes):
    count = round(megabytes * 1e6 / (4 * 2500**2))
    return keras.Sequential([keras.Input([2500]), *(layers.Dense(2500) for _ in range(count))])


BOTH = "iree_llvmcpu,tflite"
MODELS = {
    "transformer": (transformer, BOTH),
    "stateful_rnn": (stateful_rnn, BOTH),
    "mobilenet_v2": (lambda: vision(keras.applications.MobileNetV2, 224), BOTH),
    "resnet50": (lambda: vision(keras.applications.ResNet50, 224), BOTH),
    "dense_100mb": (lambda: dense(100), "iree_llvmcpu"),
    "dense_1gb": (lambda: dense(1000), "iree_llvmcpu"),
}


def measure(command):
    """Its output, its seconds, and the peak of the resident memory of all its processes."""
    start, peak = time.monotonic(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, stdout=output)
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.2)
        output.seek(0)
        return output.read(), time.monotonic() - start, peak


def main():
    print("| Model | Weights | Verdicts | Seconds | Peak memory |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or MODELS:
        build, backends = MODELS[name]
        with tempfile.TemporaryDirectory() as folder:
            keras.utils.set_random_seed(0)
            model, path = build(), Path(folder, "model.keras")
            model.save(path)
            megabytes, shape = model.count_params() * 4 / 1e6, [1, *model.input_shape[1:]]
            del model
            flags = (
                f"--target_backends={backends}",
                f"--cache_dir={folder}/cache",
                f"--shape={shape}",
            )
            command = [
                sys.executable,
                "-m",
                "lockstep",
                "check",
                path,
                *flags,
                "--seed=0",
                "--json",
            ]
            output, seconds, peak = measure(command)
        result = json.loads(output)
        print(*result["messages"], sep="\n", file=sys.stderr)
        cells = ", ".join(f"{b} {c['verdict']}" for b, c in result["functions"]["predict"].items())
        print(
            f"| {name} | {megabytes:.1f} MB | {cells} | {seconds:.0f} | {peak / 1e9:.1f} GB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
