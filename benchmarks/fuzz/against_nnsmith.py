"""Runs NNSmith's programs and `lockstep fuzz` on tflite and tf_xla, each on one core of its own.

Usage:
    pip install --no-deps --target=nnsmith_lib nnsmith==0.1.0
    pip install --target=nnsmith_lib z3-solver==4.12.2.0 'setuptools<80'
    pip install --target=nnsmith_lib appdirs hydra-core multipledispatch
    PYTHONPATH=nnsmith_lib python benchmarks/fuzz/against_nnsmith.py OUT [--seconds=600] [--seed=0]

Both sides' programs are judged, located, reduced and grouped by the same code. NNSmith first gets
to learn which types each backend takes for each of its ops, and that time is not counted.
"""

import argparse
import json
import logging
import os
import random
import subprocess
import sys
import time
import types
from collections import Counter
from pathlib import Path

BACKENDS = "tflite", "tf_xla"
OPS = 5, 10, 20
"""The sizes of NNSmith's programs, in turn. Its default is 5, and its paper's is 10."""


class NnsmithSide:
    def __init__(self, backend, out):
        from nnsmith.materialize import Model, TestCase
        from nnsmith.narrow_spec import auto_opset

        from lockstep.engine.runners import Runners
        from lockstep.settings import resolve

        limits = {"backend_timeout": 30, "referee_timeout": 30}
        self.backend, self.out, self.findings = backend, out, {}
        self.counts, self.seconds = Counter(), 0.0
        self.runners = Runners(resolve(limits), [backend])
        self.models = Model.init("tensorflow", backend_target="cpu")
        self.models.add_seed_setter()

        def runs(model):
            comparison = self.compare(model)
            passes = comparison is not None and not comparison.failures
            return TestCase(model, None) if passes else types.SimpleNamespace(log="")

        facts = {"system_name": f"lockstep_{backend}", "version": "1", "target": "cpu"}
        factory = types.SimpleNamespace(**facts, skip_dtypes=list, make_testcase=runs)
        # NNSmith narrows the types on its op classes, which the next backend must not inherit.
        self.narrow = lambda: auto_opset(self.models, factory)
        before = {op: (op.in_dtypes, op.out_dtypes) for op in self.models.operators()}
        self.narrow()
        for op, dtypes in before.items():
            op.in_dtypes, op.out_dtypes = dtypes

    def compare(self, model):
        from lockstep.comparison import Comparison
        from lockstep.record.call import Call
        from lockstep.sources import opening

        try:
            inputs = {name: value.numpy() for name, value in model.random_inputs().items()}
            traced = opening.model_of(model.net)
            binding = traced.bind("call_by_dict", [inputs], {})
        except Exception:
            return None
        return Comparison.of(self.runners.run(Call.of(binding)))

    def run(self, seconds, seed):
        from nnsmith.graph_gen import model_gen
        from nnsmith.util import set_seed

        from lockstep.fuzz.programs import Program
        from lockstep.fuzz.steering import Experience
        from lockstep.fuzz.triage import Triage

        opset, seeds, started = self.narrow(), random.Random(seed), time.monotonic()
        while time.monotonic() - started < seconds:
            index, own = self.counts["programs"], seeds.getrandbits(31)
            self.counts["programs"] += 1
            set_seed(own)
            try:
                size = OPS[index % len(OPS)]
                made = model_gen(
                    opset, "symbolic-cinit", size, own, 10_000, max_elem_per_tensor=65536
                )
                comparison = self.compare(self.models.from_gir(made.make_concrete()))
            except Exception:
                comparison = None
            if comparison is None or "tf" in comparison.failures:
                self.counts["invalid"] += 1
                continue
            self.counts["ops"] += size
            stage = comparison.stage(self.backend)
            is_refusal = stage in ("import", "compile", "run")
            self.counts["refused" if is_refusal else "failed" if stage else "agreed"] += 1
            if stage and not is_refusal:
                folder = self.out / f"{self.backend}-{index}"
                wanted = lambda finding: finding.key not in self.findings  # noqa: E731
                triage = Triage(Program({}, [], []), index, self.runners, wanted, folder)
                if finding := triage.of(comparison, self.backend, Experience())[0]:
                    facts = {
                        name: getattr(finding, name) for name in ("backend", "kind", "ops", "error")
                    }
                    self.findings.setdefault(finding.key, {**facts, "bundle": str(folder)})
        self.seconds = time.monotonic() - started


def show(tool, backends, findings):
    for name, counts in backends.items():
        total, seconds = counts["programs"], counts["seconds"]
        valid = total - counts.get("invalid", 0)
        print(
            f"{tool} on {name}: {total} programs, {total / seconds:.2f} a second with "
            f"{counts['ops'] / valid:.0f} ops each, {valid / total:.1%} valid, "
            f"{1 - counts.get('refused', 0) / valid:.1%} of those accepted"
        )
    for finding in (f for f in findings if f["kind"] != "unsupported"):
        print(f"  {finding['backend']} {finding['kind']} {finding['ops']} {finding['bundle']}")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    first, second = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {first})
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")
    from lockstep.engine import source_worker

    source_worker.start_servers()
    logging.disable(logging.WARNING)
    sides = [NnsmithSide(name, arguments.out / "nnsmith") for name in BACKENDS]
    flags = [f"--{name}={getattr(arguments, name)}" for name in ("seed", "seconds")]
    flags += [f"--target_backends={','.join(BACKENDS)}", f"--out={arguments.out / 'lockstep'}"]
    with subprocess.Popen(
        ["taskset", "-c", str(second), sys.executable, "-m", "lockstep", "fuzz", "--json", *flags],
        stdout=subprocess.PIPE,
    ) as ours:
        for side in sides:
            side.run(arguments.seconds / len(sides), arguments.seed)
        result = json.load(ours.stdout)
    theirs = {side.backend: {**side.counts, "seconds": side.seconds} for side in sides}
    show("NNSmith", theirs, [finding for side in sides for finding in side.findings.values()])
    own = {n: {**c, "seconds": sum(c["seconds"].values())} for n, c in result["backends"].items()}
    show("Lockstep", own, result["findings"])


if __name__ == "__main__":
    main()
