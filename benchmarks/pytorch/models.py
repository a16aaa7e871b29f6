"""Compares four published models, from their own PyTorch code, on each backend with no tolerance.

    python benchmarks/pytorch/models.py [--match="MiniLM, float32"] [--backends=inductor]

It needs the `models` extra, and downloads 0.7 GB from huggingface.co.
"""

import argparse
import os
import re
import sys
import time
from pathlib import Path

import soundfile
import torch
from op_samples import BACKENDS

import lockstep

os.environ["USE_TF"] = "0"
import transformers


def resnet():
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-18")
    return model, {"pixel_values": torch.randn(1, 3, 224, 224)}


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = [
        "The cat sat on the mat.",
        "Compilers sometimes get arithmetic wrong, and say nothing.",
    ]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    return transformers.AutoModel.from_pretrained(name), dict(tokens)


def whisper():
    name = "openai/whisper-tiny"
    sound, rate = soundfile.read(Path(__file__).parents[2] / "e2e/models/speech.wav")
    extract = transformers.WhisperFeatureExtractor.from_pretrained(name)
    features = extract(sound, sampling_rate=rate, return_tensors="pt")
    return transformers.WhisperModel.from_pretrained(name).encoder, dict(features)


def gpt2():
    """One step after a prompt, with the prompt's cache."""
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    ids = transformers.AutoTokenizer.from_pretrained(name)(
        "A test is only as good as", return_tensors="pt"
    )
    with torch.no_grad():
        cache = model(ids.input_ids[:, :-1]).past_key_values
    return model, {"input_ids": ids.input_ids[:, -1:], "past_key_values": cache}


MODELS = {
    "ResNet-18": resnet,
    "MiniLM": minilm,
    "Whisper-tiny's encoder": whisper,
    "DistilGPT-2": gpt2,
}


def as_type(inputs, dtype):
    for layer in getattr(inputs.get("past_key_values"), "layers", ()):
        layer.keys, layer.values, layer.dtype = layer.keys.to(dtype), layer.values.to(dtype), dtype
    is_float = lambda x: torch.is_tensor(x) and x.is_floating_point()  # noqa: E731
    return {name: x.to(dtype) if is_float(x) else x for name, x in inputs.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--match", default="", help="A pattern for `MiniLM, float32` and so on.")
    parser.add_argument("--backends", default=",".join(BACKENDS))
    parser.add_argument("--locate", action="store_true", help="Also find each failure's op.")
    arguments = parser.parse_args()
    backends = arguments.backends.split(",")
    print("| Model | Type |", *(f"`{name}` |" for name in backends))
    print("|---" * (2 + len(backends)) + "|")
    for name, build in MODELS.items():
        for dtype in ("float32", "bfloat16"):
            if not re.search(arguments.match, f"{name}, {dtype}"):
                continue
            torch.manual_seed(0)
            (model, inputs), cells = build(), []
            model, inputs = (
                model.eval().to(getattr(torch, dtype)),
                as_type(inputs, getattr(torch, dtype)),
            )
            with lockstep.Session(model, backends) as session:
                binding = session.model.bind("forward", (), inputs)
                for backend in backends:
                    start = time.monotonic()
                    result = lockstep.Comparison.of(session.advance(binding, ["torch", backend]))
                    verdict = result.failed.get(backend) or (
                        "agrees" if result.agrees else "undecided"
                    )
                    cells.append(f"{verdict} ({time.monotonic() - start:.0f} s) |")
                    print(f"{name}, {dtype}, {cells[-1]} {result}", file=sys.stderr, flush=True)
                    if arguments.locate and result.failed:
                        print(result.locate(), file=sys.stderr, flush=True)
            print(f"| {name} | {dtype} |", *cells, flush=True)


if __name__ == "__main__":
    main()
