"""Measures false alarms and missed faults, for Lockstep's verdict and for np.allclose.

Usage: python benchmarks/verdicts/run.py [REGEX]    (REGEX picks cases by name)
"""

import collections
import dataclasses
import re
import sys
from pathlib import Path

import numpy as np
from cases import CASES
from faults import FAULTS

from lockstep.backends import registry
from lockstep.compare.verdict import verdict_lines
from lockstep.engine.session import Session
from lockstep.model.tracing import Model
from lockstep.settings import resolve
from lockstep.settings.config_file import ConfigFile, Variant

BACKENDS = ["iree_interpreter", "iree_llvmcpu", "iree_vulkan", "tf_xla", "tflite"]
UNFAULTED = "iree_llvmcpu"
JUDGES = ["Lockstep", "allclose 1e-6", "allclose 1e-5", "allclose 1e-3"]


def backend_specs():
    factory = f"{Path(__file__).absolute().with_name('faults.py')}:Faulty"
    variants = {fault: Variant(fault, None, factory, None, {"fault": fault}) for fault in FAULTS}
    settings = dataclasses.replace(resolve(), config=ConfigFile(variants=variants))
    return [registry.spec_of(name, settings) for name in ["tf", *BACKENDS, *FAULTS]]


def values(call, backend):
    results = call.results(backend)
    return [value.astype(np.float64) for value in results.values()]


def red_judges(call, backend, verdict):
    red = set() if verdict.agrees else {"Lockstep"}
    pairs = list(zip(values(call, backend), values(call, "tf"), strict=True))
    for name in JUDGES[1:]:
        tolerance = float(name.split()[1])
        if not all(np.allclose(a, b, tolerance, tolerance, equal_nan=True) for a, b in pairs):
            red.add(name)
    return red


def measure(case, specs):
    """For each backend that ran, the judges that went red. Faults that changed nothing, and
    backends that gave no result, are left out."""
    model = Model.build("case", case.module, ())
    session, random = Session(model, specs, settings=resolve()), np.random.default_rng(0)
    red, changed = collections.defaultdict(set), set(BACKENDS)
    errors = collections.defaultdict(float)
    for _ in range(case.calls):
        binding = model.bind("f", case.inputs(random), {})
        call = session.advance(binding, explain=())
        for name, verdict in call.verdicts.items():
            red[name] |= red_judges(call, name, verdict)
            if name in BACKENDS and not verdict.agrees:
                print(*verdict_lines(name, "tf", verdict), sep="\n", file=sys.stderr)
            if name in FAULTS and not call.outcomes[UNFAULTED].failure:
                pairs = zip(values(call, name), values(call, UNFAULTED), strict=True)
                if not all(np.array_equal(a, b, equal_nan=True) for a, b in pairs):
                    changed.add(name)
            errors[name] = max(errors[name], verdict.max_abs)
    for name in BACKENDS:
        if failure := call.outcomes[name].failure:
            print(f"  {name}: {failure.stage}: {failure.summary[:150]}", file=sys.stderr)
    honest = max(errors[name] for name in BACKENDS if name in red and "Lockstep" not in red[name])
    for name in changed.intersection(FAULTS):
        if "Lockstep" not in red[name]:
            print(f"Missed | {case.name} | {name} | {errors[name]:.1e} | {honest:.1e} |")
    return {name: judges for name, judges in red.items() if name in changed}


def main():
    specs, rows = backend_specs(), []
    cases = [case for case in CASES if re.search(sys.argv[1] if sys.argv[1:] else "", case.name)]
    print("       | Case | Fault | Its difference from tf | The honest backends' largest |")
    for case in cases:
        print(case.name, file=sys.stderr)
        rows += [(case.name, name, red) for name, red in measure(case, specs).items()]
    honest = [row for row in rows if row[1] in BACKENDS]
    planted = [row for row in rows if row[1] in FAULTS]
    print(
        f"{len(cases)} cases gave a result on {len(honest)} of {len(cases) * len(BACKENDS)} pairs."
    )
    print(f"Planted: {dict(collections.Counter(fault for _, fault, _ in planted))}\n")
    print("| Judge | Alarms on correct models | Planted faults caught |\n|---|---|---|")
    for name in JUDGES:
        alarms, caught = (sum(name in red for *_, red in part) for part in (honest, planted))
        share = f"{caught} of {len(planted)} ({caught / max(len(planted), 1):.1%})"
        print(f"| {name} | {alarms} of {len(honest)} | {share} |")
    print(
        "\nLockstep's alarms:",
        *(f"{c}: {b}" for c, b, red in honest if "Lockstep" in red),
        sep="\n- ",
    )


if __name__ == "__main__":
    main()
