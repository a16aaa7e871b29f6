"""Runs Polygraphy and Lockstep on the same honest and faulty copies of published models.

    pip install polygraphy onnx_ir
    python benchmarks/onnx/against_polygraphy.py FOLDER [--match=magika] [--set=1]

Both get the same eight samples, and are timed as commands. Polygraphy needs two: one saves the
model's outputs, and one compares the copy's with those. Its other tolerances are tried through its
Python API, and are not timed. An undecided verdict counts as a false alarm, or as a miss.
"""

import collections
import json
import random
import re
import statistics
import subprocess
import sys
import time

import numpy as np
import onnxruntime
import planted
import published
from polygraphy.comparator import IterationResult, SimpleCompareFunc
from polygraphy.logger import G_LOGGER

TOLERANCES = 1e-4, 1e-3, 1e-2, 1e-1

LOADER = """
import pathlib, numpy
def load_data():
    return (dict(numpy.load(file)) for file in sorted(pathlib.Path(__file__).parent.glob("*.npz")))
"""


def samples_of(model, seed):
    """A folder of the inputs that Lockstep generates."""
    if not (folder := model.with_suffix(f".samples{seed}")).exists():
        pack = model.with_suffix(f".pack{seed}")
        command = sys.executable, "-m", "lockstep", "pack", model, f"--out={pack}", "--samples=8"
        subprocess.run([*command, f"--seed={seed}"], check=True, capture_output=True)
        folder.mkdir()
        for at, sample in enumerate(json.loads((pack / "pack.json").read_text())["samples"][:8]):
            inputs = {own["name"]: np.load(pack / own["npy"]) for own in sample["inputs"]}
            np.savez(folder / f"{at}.npz", **inputs)
        (folder / "loader.py").write_text(LOADER)
    return folder


def optimised(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target := path.with_suffix(".optimised.onnx"))
    onnxruntime.InferenceSession(path, options)
    return target


def outputs_of(path, samples):
    session = onnxruntime.InferenceSession(path)
    names = [own.name for own in session.get_outputs()]
    runs = (session.run(names, dict(np.load(file))) for file in sorted(samples.glob("*.npz")))
    return [IterationResult(dict(zip(names, run, strict=True))) for run in runs]


def is_ruined(pairs):
    """Whether the runtime's own tool made a copy whose error is over half of its signal."""
    for name in pairs[0][0]:
        own, right = (
            np.concatenate([run[name].ravel() for run in side]) for side in zip(*pairs, strict=True)
        )
        if not np.mean((own - right) ** 2) <= right.var() / 4:
            return True
    return False


def polygraphy(model, copy, samples):
    """Whether it passes the copy by default, and its seconds."""
    code = "import sys; sys.modules['torch'] = None"  # It would spend seconds on that import.
    code += "; from polygraphy.tools import main; sys.exit(main())"
    command = sys.executable, "-c", code, "run"
    flags = "--onnxrt", f"--data-loader-script={samples / 'loader.py'}"
    saved, start = model.with_suffix(".outputs.json"), time.monotonic()
    subprocess.run(
        [*command, model, *flags, "--save-outputs", saved], check=True, capture_output=True
    )
    done = subprocess.run([*command, copy, *flags, "--load-outputs", saved], capture_output=True)
    assert b"Accuracy Summary" in done.stdout, done
    saved.unlink()
    return not done.returncode, time.monotonic() - start


def trials(arguments):
    """Each model, the kind of a copy, the copy, and whether a fault was planted in it."""
    for name, origin in published.SETS[arguments.set].items():
        for kind in ("float32", *published.COPIES):
            if re.search(arguments.match, label := f"{name} {kind}", re.IGNORECASE):
                model = published.fetch(arguments.folder, name, *origin)
                if not (honest := model if kind == "float32" else published.copy_of(model, kind)):
                    continue
                draw = random.Random(f"{label} {arguments.seed}")
                faulty, _ = planted.in_onnx(model, kind, draw.choice([*planted.FAULTS]), draw)
                for copy, is_faulty in ((honest, False), (faulty, True)):
                    yield model, kind, optimised(copy) if kind == "float32" else copy, is_faulty


def main():
    arguments, G_LOGGER.module_severity = published.parse_arguments(__doc__), G_LOGGER.CRITICAL
    onnxruntime.set_default_logger_severity(3)
    wrong, counts = collections.Counter(), collections.Counter()
    times = collections.defaultdict(list)
    for model, kind, copy, is_planted in trials(arguments):
        samples = samples_of(model, arguments.seed)
        cell = published.check(model, f"--candidate={copy}", f"--inputs={samples}")
        if cell["verdict"] == "crash":
            print(f"Left out: ONNX Runtime crashes on {copy.name}.")
            continue
        by_default, seconds = polygraphy(model, copy, samples)
        verdicts = {
            "Lockstep": cell["verdict"],
            "Polygraphy": "agrees" if by_default else "mismatch",
        }
        pairs = list(zip(outputs_of(copy, samples), outputs_of(model, samples), strict=True))
        is_faulty = is_planted or is_ruined(pairs)
        for tolerance in TOLERANCES:
            compare = SimpleCompareFunc(atol=tolerance, rtol=tolerance)
            passes = all(all(compare(*pair).values()) for pair in pairs)
            verdicts[f"Polygraphy at {tolerance:g}"] = "agrees" if passes else "mismatch"
        for judge, verdict in verdicts.items():
            wrong[judge, is_faulty] += verdict != ("mismatch" if is_faulty else "agrees")
        counts[is_faulty] += 1
        for group in (kind, "All"):
            times[group].append((cell["seconds"], seconds))
        print(
            copy.name,
            published.shown(cell),
            f"against {seconds:.0f} s",
            file=sys.stderr,
            flush=True,
        )
    print(f"| Judge | False alarms in {counts[False]} | Misses in {counts[True]} |\n|---|---|---|")
    for judge in verdicts:
        print(f"| {judge} | {wrong[judge, False]} | {wrong[judge, True]} |")
    print("\n| Copies | Lockstep | Polygraphy | Ratio | Median ratio |\n|---|---|---|---|---|")
    for group, pairs in sorted(times.items()):
        (ours, theirs), median = np.sum(pairs, 0), statistics.median(a / b for a, b in pairs)
        print(f"| {group} | {ours:.0f} s | {theirs:.0f} s | {ours / theirs:.1f} | {median:.1f} |")


if __name__ == "__main__":
    main()
