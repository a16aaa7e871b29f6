"""Runs the op samples that come with PyTorch (OpInfo) on each backend, with no tolerance.

    python benchmarks/pytorch/op_samples.py FOLDER [--backends=inductor,openvino] [--match=pool]

One call holds three of an op's samples: the first, the middle and the last, in float32 where the op
has that. A run goes on where the last one with that FOLDER stopped. Each wrong result and each
crash leaves a bundle there. `scoreboard.py` reduces those, and writes the table.
"""

import argparse
import collections
import json
import random
import re
import warnings
from pathlib import Path

import torch

import lockstep

BACKENDS = "inductor", "onnxruntime", "iree_llvmcpu", "executorch", "tflite", "openvino"


def all_ops():
    with warnings.catch_warnings(action="ignore"):
        from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db}


def samples_of(op):
    """Those with no values test nothing, and are taken only if the op has no others."""
    kinds = torch.float32, torch.int64, torch.complex64, torch.bool
    dtype = next((own for own in kinds if own in op.supported_dtypes("cpu")), None)
    with warnings.catch_warnings(action="ignore"):
        every = list(op.sample_inputs("cpu", dtype)) if dtype else []
    every = [s for s in every if not torch.is_tensor(s.input) or s.input.numel() > 1] or every
    places = sorted({0, len(every) // 2, len(every) - 1}) if every else ()
    return [([every[at].input, *every[at].args], every[at].kwargs) for at in places]


def calling(function):
    return lambda samples: [function(*args, **kwargs) for args, kwargs in samples]


def verdicts_on(op, backends, folder):
    """For each backend: the kind of result, and any message."""
    if op.has_nondeterministic_output or not (samples := samples_of(op)):
        return dict.fromkeys(backends, ("not compared", "Its result is not defined."))
    call, limits = calling(op.op), {"backend_timeout": 60, "referee_timeout": 60}
    try:
        result = lockstep.compare_backends(call, samples, backends=backends, **limits)
    except lockstep.UsageError as error:
        return dict.fromkeys(backends, ("not compared", str(error)))
    if failure := result.failures.get(result.reference):
        return dict.fromkeys(backends, ("not compared", failure.summary))
    found = {}
    for name in backends:
        if failure := result.failures.get(name):
            is_crash = failure.stage in ("crash", "timeout")
            found[name] = "crash" if is_crash else "unsupported", failure.summary
        elif name in result.failed:
            is_open = any("is undefined" in note for note in result.verdicts[name].notes)
            found[name] = "undefined" if is_open else "wrong", str(result)
        else:
            why = result.undecided.get(name, "")
            found[name] = "undecided" if why else "agrees", why
    if any(kind in ("wrong", "crash") for kind, _ in found.values()):
        result.save(folder / "bundles" / op.full_name)
    return found


def rows_of(folder):
    rows = collections.defaultdict(dict)
    for file in folder.glob("*.jsonl"):
        for row in map(json.loads, file.read_text().splitlines()):
            rows[row["backend"]][row["op"]] = row
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backends", default=",".join(BACKENDS))
    parser.add_argument("--match", default="", help="A pattern for the ops' names.")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    ops, done, backends = all_ops(), rows_of(arguments.folder), arguments.backends.split(",")
    names = [name for name in ops if re.search(arguments.match, name)]
    random.Random(0).shuffle(names)  # A run that is stopped early is then a fair sample.
    for name in names:
        if left := [own for own in backends if name not in done[own]]:
            for backend, (kind, text) in verdicts_on(ops[name], left, arguments.folder).items():
                row = {"op": name, "backend": backend, "kind": kind, "message": text[:4000]}
                with (arguments.folder / f"{backend}.jsonl").open("a") as file:
                    print(json.dumps(row), file=file)
    for backend, rows in rows_of(arguments.folder).items():
        print(backend, dict(collections.Counter(row["kind"] for row in rows.values())))


if __name__ == "__main__":
    main()
