"""Measures what judging adds to generating 64 tokens, with published decoders and empty caches.

    python benchmarks/scale/generation.py [--match="distilgpt2 onnx"] [--folder=DIR]

`Alone` is PyTorch's own `generate`, eager and then compiled with a static cache, with no Lockstep.
The ONNX files' reference exists only in Lockstep, so there the floor is Lockstep's own generating.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from measuring import measure

os.environ["USE_TF"] = "0"

STEPS, PROMPT = 64, "A test is only as good as"
MODELS = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}


def loaded(name):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32)
    return model.eval(), transformers.AutoTokenizer.from_pretrained(MODELS[name])(PROMPT).input_ids


def export(name, path):
    """With the inputs and outputs that Optimum's exporter gives a decoder. Also a 4-bit copy."""
    import onnx
    import torch
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    from lockstep.sources.pytorch.decoders import WithCache

    model, prompt = loaded(name)
    wrapper, ones = WithCache(model, 1 << 30), torch.ones(1, 8, dtype=torch.long)
    with torch.no_grad():
        pairs = wrapper(ones[:, :5], torch.arange(5)[None], ones[:, :5], [])["cache"]
    cache, size = [own for pair in pairs for own in pair], torch.export.Dim.DYNAMIC
    names = [f"{at // 2}.{('key', 'value')[at % 2]}" for at in range(len(cache))]
    wrapper.last_logits = lambda result: result["logits"]
    torch.onnx.export(
        wrapper,
        (ones[:, :3].clone(), torch.arange(5, 8)[None], ones, cache),
        dynamic_shapes=({1: size}, {1: size}, {1: size}, [{2: size}] * len(cache)),
        input_names=[
            "input_ids",
            "position_ids",
            "attention_mask",
            *(f"past_key_values.{n}" for n in names),
        ],
        output_names=["logits", *(f"present.{n}" for n in names)],
        verbose=False,
    ).save(path, external_data=True)
    (quantiser := MatMulNBitsQuantizer(onnx.load(path), block_size=32)).process()
    quantiser.model.save_model_to_file(path.replace(".onnx", ".4-bit.onnx"))
    Path(f"{path}.json").write_text(json.dumps(prompt))


def alone(name):
    import torch

    (model, prompt), start = loaded(name), time.monotonic()
    how = {"max_new_tokens": STEPS, "min_new_tokens": STEPS, "do_sample": False}
    model.generate(torch.tensor([prompt]), **how)
    model.forward = torch.compile(model.forward)
    model.generate(torch.tensor([prompt]), **how, cache_implementation="static")
    print(json.dumps({"alone": time.monotonic() - start}))


def judged(model, candidate=None):
    import lockstep

    is_file = model.endswith(".onnx")
    model, prompt = (
        (model, json.loads(Path(f"{model}.json").read_text())) if is_file else loaded(model)
    )
    result = lockstep.compare_generation(model, prompt, STEPS, candidate=candidate)
    print(result, json.dumps({"agrees": result.agrees, **result.seconds}), sep="\n")


def in_own_process(*words):
    run = measure(Path(__file__).absolute(), "--do", *words, watches_memory=False)
    found = re.findall(r"^\{.*\}$", run.output, re.MULTILINE)
    print(
        run.output if run.status else "".join(re.findall(r"(?ms)^64 gen.*?^Route.*?$", run.output)),
        file=sys.stderr,
    )
    return json.loads(found[-1]) if found else {}


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--match", default="", help="A pattern for `distilgpt2 onnx`.")
    parser.add_argument("--folder", type=Path, default=scratch, help="Keep the models here.")
    options = parser.parse_args()
    print("| Model | Source | Agrees | Generating, s | With judging | Alone, s | Over that |")
    print("|---" * 7 + "|")
    for name, source in ((n, s) for n in MODELS for s in ("torch", "onnx")):
        if not re.search(options.match, f"{name} {source}"):
            continue
        model = name if source == "torch" else f"{options.folder.absolute()}/{name}.onnx"
        if source == "onnx":
            if not Path(f"{model}.json").exists():
                in_own_process("export", name, model)
            in_own_process("judged", model, model.replace(".onnx", ".4-bit.onnx"))
        own = in_own_process("judged", model)
        total = own["generating"] + own["judging"]
        floor = source == "torch" and in_own_process("alone", name)["alone"]
        against = f"{floor:.1f} | {total / floor:.2f}x" if floor else "|"
        print(
            f"| {name} | {source} | {own['agrees']} | {own['generating']:.1f} | "
            f"{total / own['generating']:.2f}x | {against} |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--do"]:
        sys.exit(globals()[sys.argv[2]](*sys.argv[3:]))
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
