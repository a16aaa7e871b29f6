"""Judges a decoder of 1.1 billion parameters in bfloat16, and locates a fault in one of its layers.

    python benchmarks/scale/billion.py [--faults=none,dropped,scaled]

The decoder has TinyLlama's shapes and made-up weights. The backend is Inductor, with a fault in the
one product that takes a certain weight. It needs the `models` extra.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import ClassVar

import numpy as np

from lockstep.backends.inductor import Inductor

os.environ["USE_TF"] = "0"

LAYER, MARK = "layers.13.mlp.down_proj", 2.0**-4
"""The layer at fault, and the value that its weight starts with."""

FAULTS = {
    "none": lambda weight: weight,
    "dropped": lambda weight: weight * (np.arange(weight.shape[1]) < weight.shape[1] * 7 // 8),
    "scaled": lambda weight: weight * 1.25,
}


class Planted(Inductor):
    defaults: ClassVar = {**Inductor.defaults, "fault": "none"}

    def spoiled(self, value):
        is_marked = value.ndim == 2 and value.size > 8 and (value.flat[:8] == MARK).all()
        return FAULTS[self.options["fault"]](value).astype(value.dtype) if is_marked else value

    def compile(self, program):
        executable = super().compile(program)
        executable._callee.values[:] = map(self.spoiled, executable._callee.values)
        honest = executable.run
        executable.run = lambda inputs: honest([*map(self.spoiled, inputs)])
        return executable


def judge(fault):
    import torch
    import transformers

    import lockstep
    from lockstep.backends.registry import BackendSpec, Options
    from lockstep.settings import resolve

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22}
    config = transformers.LlamaConfig(**sizes, num_key_value_heads=4, use_cache=False)
    with transformers.modeling_utils.no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    torch.manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        weight.uniform_(-0.035, 0.035) if weight.ndim > 1 else weight.fill_(1)
    model.model.get_submodule(LAYER).weight[0, :8] = MARK
    spec = BackendSpec(
        "planted", f"{Path(__file__).absolute()}:Planted", options=Options({"fault": fault})
    )
    result = lockstep.compare_backends(
        model,
        input_ids=torch.randint(32000, (1, 16)),
        backends=[spec.with_settings(resolve())],
        memory_limit="16GB",
    )
    located = str(result.locate()) if result.failed else ""
    verdict = "fails" if result.failed else "agrees" if result.agrees else "undecided"
    print(result, located, f"RESULT {verdict} | {LAYER in located}", sep="\n")


def main():
    from measuring import measure

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", default=",".join(FAULTS))
    print("| Fault | Verdict | Located | Seconds | Peak memory |\n|---|---|---|---|---|")
    for fault in parser.parse_args().faults.split(","):
        run = measure(Path(__file__).absolute(), "--judge", fault)
        print(run.output, file=sys.stderr)
        found = run.output.partition("RESULT ")[2].partition("\n")[0]
        print(f"| {fault} | {found} | {run.seconds:.0f} | {run.peak / 1e9:.1f} GB |", flush=True)


if __name__ == "__main__":
    judge(sys.argv[2]) if sys.argv[1:2] == ["--judge"] else main()
