"""Measures false alarms, missed faults and named lines, for Lockstep and for PyTorch's own checks.

    python benchmarks/pytorch/verdicts.py [--held_out] [--match=attention] [--draw=1]

Each program runs in three types, on each backend that takes it, with four sets of inputs. Faults
are then planted in one random op at a time. A fault counts if it moves an output by at least twice
the error of the worst correct backend. An undecided verdict is a false alarm, or a miss.
"""

import argparse
import collections
import dataclasses
import json
import random
import re
import sys
from pathlib import Path

import numpy as np
import programs
import torch
from planted_torch import FAULTS
from torch._dynamo.utils import same

from lockstep.arrays import is_inexact
from lockstep.backends.registry import BackendSpec
from lockstep.comparison import Comparison
from lockstep.ir.rules import Kind
from lockstep.judge import float64
from lockstep.session import Session
from lockstep.settings import resolve
from lockstep.sources.pytorch.tensors import to_tensor
from lockstep.sources.pytorch.tracing import quietly

HONEST = {
    torch.float32: ["inductor", "onnxruntime", "iree_llvmcpu", "executorch", "tflite", "openvino"],
    torch.float16: ["inductor", "onnxruntime", "iree_llvmcpu", "executorch", "openvino"],
    torch.bfloat16: ["inductor", "iree_llvmcpu", "executorch"],
}
"""The others take no such inputs."""
JUDGES = "Lockstep", "`torch.testing.assert_close`", "`torch._dynamo.utils.same`, with float64"
INPUT_SETS = 4


def red_judges(result, backend, exact):
    verdict, red = result.verdicts[backend], set()
    sides = [
        [*map(to_tensor, own.values())]
        for own in (result.results("torch"), result.results(backend), exact)
    ]
    try:
        torch.testing.assert_close(sides[1], sides[0])
    except AssertionError:
        red.add(JUDGES[1])
    with quietly():
        red |= set() if same(*sides) else {JUDGES[2]}
    return red | ({JUDGES[0]} if verdict.fails else set())


def error_of(values, others):
    """For each float output, the RMS of the difference."""
    pairs = (
        (x.astype(float), others[p].astype(float)) for p, x in values.items() if is_inexact(x.dtype)
    )
    return np.array([np.sqrt(np.mean((a - b) ** 2)) for a, b in pairs])


def measure(label, build, shapes, dtype, draw, counts):
    torch.manual_seed(draw.randrange(2**31))
    factory = f"{Path(__file__).absolute().with_name('planted_torch.py')}:Planted"
    planted = BackendSpec("planted", factory).with_settings(resolve())
    session, honest = Session(build().eval().to(dtype), [*HONEST[dtype], planted]), HONEST[dtype]
    for _ in range(INPUT_SETS):
        binding = session.model.bind("forward", [torch.randn(own).to(dtype) for own in shapes], {})
        result = Comparison.of(session.advance(binding, ["torch", "planted", *honest]))
        run = result.runners.source("torch").on_values(float64.exact, result.call)
        exact = {path: run.results[path] for path in binding.program.outputs}
        honest = [name for name in honest if name in result.verdicts]
        for name in honest:
            red = red_judges(result, name, exact) | (
                {JUDGES[0]} if name in result.undecided else set()
            )
            counts.update(["runs", *(("alarm", judge) for judge in red)])
            if JUDGES[0] in red:
                print(f"Alarm in {label} on {name}: {result}", file=sys.stderr, flush=True)
    right = [name for name in (*honest, "planted") if result.verdicts[name].agrees]
    rounding = np.max([error_of(result.results(name), exact) for name in right], 0)
    ops = [op for op in binding.program.ops() if op.rule.kind is not Kind.MOVEMENT]
    for fault in FAULTS:
        op = draw.choice(ops)
        program = dataclasses.replace(binding.program, name=f"f@{json.dumps([op.name, fault])}")
        own = dataclasses.replace(binding, program=program)
        faulty = Comparison.of(session.advance(own, ["torch", "planted"]))
        effect = error_of(faulty.results("planted"), result.results("planted"))
        if not (effect >= 2 * rounding)[effect > 0].any():
            continue
        red = red_judges(faulty, "planted", exact)
        lines = {found["source"] for found in faulty.locate().ops} if JUDGES[0] in red else set()
        is_named = lines == {str(op.site)}
        counts.update(["faults", *(("caught", judge) for judge in red), *["named"] * is_named])
        if not is_named:
            print(
                f"In {label}, {op.name} with {fault}: {faulty}\n{lines}",
                file=sys.stderr,
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--held_out", action="store_true")
    parser.add_argument("--match", default="", help="A pattern for `mlp, float16` and so on.")
    parser.add_argument("--draw", type=int, default=0, help="Draws other weights and faults.")
    arguments, counts = parser.parse_args(), collections.Counter()
    for name, (build, *shapes) in (
        programs.HELD_OUT if arguments.held_out else programs.TUNING
    ).items():
        for dtype in HONEST:
            if re.search(arguments.match, label := f"{name}, {str(dtype).removeprefix('torch.')}"):
                measure(
                    label, build, shapes, dtype, random.Random(f"{label} {arguments.draw}"), counts
                )
                print(f"{label}: {counts['runs']} runs, {counts['faults']} faults", file=sys.stderr)
    print(f"| Judge | False alarms in {counts['runs']} | Faults caught of {counts['faults']} |")
    print("|---|---|---|")
    for judge in JUDGES:
        print(f"| {judge} | {counts['alarm', judge]} | {counts['caught', judge]} |")
    print(f"\n`locate` names exactly the right line for {counts['named']}.")
    return counts["alarm", JUDGES[0]] > 0


if __name__ == "__main__":
    sys.exit(main())
