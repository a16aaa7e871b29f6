"""Measures what the referee costs: time on whisper-tiny's encoder, and memory on large outputs.

pip install -e ".[models]" && python benchmarks/verdicts/cost.py
"""

import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import tensorflow as tf

import lockstep


def whisper_encoder():
    import huggingface_hub
    import safetensors.numpy

    file = huggingface_hub.hf_hub_download("openai/whisper-tiny", "model.safetensors")
    module, prefix = tf.Module(), "model.encoder."
    module.weights = w = {
        name.removeprefix(prefix): tf.Variable(value if "embed" in name else value.T)
        for name, value in safetensors.numpy.load_file(file).items()
        if name.startswith(prefix)
    }

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w.get(f"{name}.bias", 0.0)

    def norm(x, name):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def attend(x, name):
        q, k, v = (
            tf.transpose(tf.reshape(dense(x, f"{name}.{part}_proj"), [1500, 6, 64]), [1, 0, 2])
            for part in "qkv"
        )
        mixed = tf.nn.softmax(tf.matmul(q / 8, k, transpose_b=True)) @ v
        return dense(tf.reshape(tf.transpose(mixed, [1, 0, 2]), [1500, 384]), f"{name}.out_proj")

    def encode(x):
        for name, stride in (("conv1", 1), ("conv2", 2)):
            x = tf.nn.conv1d(
                tf.pad(x, [[0, 0], [1, 1], [0, 0]]), w[f"{name}.weight"], stride, "VALID"
            )
            x = tf.nn.gelu(x + w[f"{name}.bias"])
        x = x[0] + w["embed_positions.weight"]
        for layer in (f"layers.{number}" for number in range(4)):
            x += attend(norm(x, f"{layer}.self_attn_layer_norm"), f"{layer}.self_attn")
            wide = dense(norm(x, f"{layer}.final_layer_norm"), f"{layer}.fc1")
            x += dense(tf.nn.gelu(wide), f"{layer}.fc2")
        return norm(x, "layer_norm")

    module.encode = tf.function(encode, [tf.TensorSpec([1, 3000, 80])], autograph=False)
    return module


def measure_time():
    """Seed 7 of NumPy's generator, and real speech, each have a few very sensitive rows."""
    sys.path.append(str(Path(__file__).parents[2] / "e2e" / "models"))
    import pretrained

    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(whisper_encoder(), f"{folder}/model")
        Path(folder, "hard").mkdir()
        np.save(f"{folder}/hard/speech.npy", pretrained.speech().transpose(0, 2, 1))
        np.save(f"{folder}/hard/7.npy", np.random.default_rng(7).uniform(-1, 1, [1, 3000, 80]))
        for inputs in ("--seed=0", "--seed=1", "--seed=2", "--inputs=hard"):
            seconds = []
            for flags in (["--rtol=0.01", "--atol=0.05"], []):
                command = [sys.executable, "-m", "lockstep", "check", "model", inputs, *flags]
                command += ["--target_backends=iree_llvmcpu,tflite"]
                command += [f"--cache_dir={tempfile.mkdtemp(dir=folder)}"]
                start = time.monotonic()
                subprocess.run(command, cwd=folder, check=True, capture_output=True)
                seconds.append(time.monotonic() - start)
            stated, refereed = seconds
            print(
                f"{inputs}: {refereed:.1f} s against {stated:.1f} s: {refereed / stated:.2f} times"
            )


def resident():
    """Of this process and its workers, with shared pages counted once."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    texts = [Path(f"/proc/{process.pid}/smaps_rollup").read_text() for process in processes]
    return sum(1024 * int(text.partition("Pss:")[2].split()[0]) for text in texts if text)


def measure_memory(megabytes):
    draw, rows = np.random.default_rng(0), megabytes * 250
    args = [draw.standard_normal(shape, np.float32) for shape in ([rows, 64], [64, 1000])]
    result = lockstep.compare_backends(
        lambda x, w: tf.tanh(x @ w / 8), *args, backends=["iree_llvmcpu"]
    )
    peak = before = resident()
    judging = threading.Thread(target=result.assert_all_close)
    judging.start()
    while judging.is_alive():
        peak = max(peak, resident())
    assert result.verdicts["iree_llvmcpu"].by_rounding
    print(f"{megabytes} MB output: {(peak - before) / 1e6 / megabytes:.1f} times its size")


if __name__ == "__main__":
    for size in (24, 240):
        measure_memory(size)
    measure_time()
