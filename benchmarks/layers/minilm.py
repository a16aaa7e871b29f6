"""Checks MiniLM's converted files: the fair bar, `--layers` and what it costs, and the remedy.

    python benchmarks/layers/minilm.py FOLDER [--no_remedy]

It needs the `models` extra. The sentences are from Python's own manual. The int8 file is calibrated
on 100 of them, and every check is on others.
"""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import tensorflow as tf

sys.path.append(str(Path(__file__).parents[2] / "e2e" / "models"))
import pretrained

LENGTH = 32


def prepare(folder):
    text = " ".join(" ".join(topics.values()).split())
    sentences = dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{30,120}\.(?= )", text))
    tokenize, samples = pretrained.tokenizer(pretrained.MINILM), []
    for number, sentence in enumerate(sentences):
        tokens = tokenize([sentence], padding="max_length", max_length=LENGTH, truncation=True)
        ids, mask = np.int32(tokens["input_ids"]), np.int32(tokens["attention_mask"])
        samples.append({"ids": ids, "mask": mask})
        if number >= 100:
            (folder / "sentences").mkdir(parents=True, exist_ok=True)
            np.savez(folder / "sentences" / f"{number}.npz", **samples[-1])
    model = pretrained.minilm("float32")
    specs = [tf.TensorSpec([1, LENGTH], tf.int32, name) for name in ("ids", "mask")]
    model.embed = tf.function(model.embed.python_function, specs)
    tf.saved_model.save(model, str(folder / "model"), model.embed)
    for kind in ("float16", "dynamic", "int8"):
        converter = tf.lite.TFLiteConverter.from_saved_model(str(folder / "model"))
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.target_spec.supported_types = [tf.float16] * (kind == "float16")
        if kind == "int8":
            converter.representative_dataset = lambda: iter(samples[:100])
        (folder / f"{kind}.tflite").write_bytes(converter.convert())


def check(folder, kind, *flags):
    command = [sys.executable, "-m", "lockstep", "check", "model", "--inputs=sentences", "--json"]
    start = time.monotonic()
    done = subprocess.run(
        [*command, f"--candidate={kind}.tflite", *flags], cwd=folder, stdout=subprocess.PIPE
    )
    result, seconds = json.loads(done.stdout), time.monotonic() - start
    cell = result["functions"]["embed"]["candidate"]
    figures = f"{cell['snr_db']:.1f} dB against {cell['min_snr_db']}"
    print(kind, *flags, f"{cell['verdict']}, {figures}, {seconds:.0f} s", flush=True)
    return result


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if not (folder / "int8.tflite").exists():
        prepare(folder)
    for kind in ("float16", "dynamic", "int8"):
        check(folder, kind, "--samples=32")
    print(*check(folder, "int8", "--samples=32", "--layers")["at_fault"], sep="\n")
    if "--no_remedy" not in sys.argv:
        (folder / "better.tflite").unlink(missing_ok=True)
        remedy = check(folder, "int8", "--remedy=better.tflite")["remedy"]
        for attempt in (remedy["before"], *remedy["attempts"]):
            print({**attempt, "keep_float": len(attempt["keep_float"])})
        print(remedy["code"])
