"""Measures false alarms and missed faults, for Lockstep's verdict and for simpler rules.

    python benchmarks/verdicts/run.py                 the programs that the referee is tuned on
    python benchmarks/verdicts/run.py --held_out      the others
    python benchmarks/verdicts/run.py --sample=12     a seeded sample, as CI runs it
    python benchmarks/verdicts/run.py --jax           programs in JAX; also with --held_out

With --audit, each program's first call is also judged op by op. With --draw=N, the weights, the
inputs and the places of the faults are all drawn afresh.

golden.json has the ruling on every run of the tuning programs' first seed. A run lists those that
have changed, and --write_golden accepts them. They can also change with the CPU.

It exits 1 on a false alarm, or on a missed fault of at least 5 times the honest error.
"""

import argparse
import dataclasses
import json
import math
import multiprocessing
import random
import re
import sys
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import held_out
import numpy as np
import programs
import tensorflow as tf
from faults import FAULTS, IN_AN_OP, IN_THE_RESULTS, STALE, WRONG_INDEX
from parts import every_step, places_for_faults

from lockstep.backends import client
from lockstep.backends.registry import BackendSpec
from lockstep.compare.precision import precision
from lockstep.compare.verdict import verdict_lines
from lockstep.comparison import Comparison
from lockstep.engine import source_worker
from lockstep.ir import slicing
from lockstep.ir.trace import trace_call
from lockstep.judge import float64
from lockstep.record.call import Call
from lockstep.session import Session
from lockstep.settings import resolve
from lockstep.sources import opening

HONEST = ["iree_interpreter", "iree_llvmcpu", "iree_vulkan", "tf_xla", "tflite"]
UNFAULTED = "iree_llvmcpu"
GOLDEN = Path(__file__).with_name("golden.json")
JUDGES = ["Lockstep", "allclose 1e-5", "allclose 1e-3", "allclose 3e-2", "3 x RMS"]
FAULTS_A_SEED = 4
SIZED_CALLS = 3
"""A stateful program's errors are measured on its first calls. Every call is judged."""

PAST_ROUNDING = 2
"""A fault puts an op past its own rounding if it is this many times that rounding."""

REAL_BUGS = {("histogram bins, float32", "iree_interpreter"): "its cast to an integer rounds"}
REAL_BUGS |= {
    (f"{name} in JAX, float16", "tflite"): "XNNPACK's exp is never below 3e-5"
    for name in ("softmax", "attention")
}
"""Alarms that are not false, by program and backend, each with its cause."""


def rms(values):
    return float(np.sqrt(np.mean(np.square(values)))) if np.size(values) else 0.0


def distance(a, b):
    """The RMS difference of floats, and for other types the number of values that differ."""
    if a.shape != b.shape:
        return math.inf
    if "float" not in a.dtype.name:
        return float(np.sum(a != b))
    with np.errstate(all="ignore"):
        a, b = a.astype(float), b.astype(float)
        same = (a == b) | (np.isnan(a) & np.isnan(b))
        return rms(np.where(same, 0, np.nan_to_num(a - b, nan=1e100, posinf=1e100, neginf=1e100)))


def red_judges(comparison, backend, exact):
    red = {"Lockstep"} if comparison.verdicts[backend].fails else set()
    own, reference = comparison.results(backend), comparison.results("tf")
    for path, a in reference.items():
        b, is_float = own[path], "float" in a.dtype.name
        for name in JUDGES[1:4]:
            limit = float(name.split()[1]) * is_float
            if not np.allclose(b.astype(float), a.astype(float), limit, limit, equal_nan=True):
                red.add(name)
        if distance(b, exact[path]) > 3 * distance(a, exact[path]) if is_float else distance(a, b):
            red.add(JUDGES[4])
    return red


def fault_size(comparison, fault, honest, exact):
    """The fault's effect, as a multiple of the worst honest backend's error, in any output.

    For a discrete output both are numbers of changed values, and the honest one is at least 1.
    """
    own, unfaulted, sizes = comparison.results(fault), comparison.results(UNFAULTED), [0.0]
    for path, value in own.items():
        effect = distance(value, unfaulted[path])
        error = max(distance(comparison.results(name)[path], exact[path]) for name in honest)
        if "float" not in value.dtype.name:
            error = 0 if fault == WRONG_INDEX else max(error, 1)
        sizes.append(effect / error if error else math.inf if effect else 0.0)
    return max(sizes)


def in_float64(comparison):
    return comparison.runners.source("tf").on_values(float64.exact, comparison.call).results


def size_in_op(comparison, fault, op):
    """The fault's effect on its own op, run alone on TensorFlow's inputs to it.

    It is a multiple of that op's own rounding: the larger of TensorFlow's error, the unfaulted
    backend's, and one rounding to the type.
    """
    call, sizes = comparison.call, [0.0]
    for trace, step in every_step(trace_call(call.program, call.values("tf")), turns=2):
        if step.op.name != op or not (outputs := slicing.intermediates(trace, [step])):
            continue
        piece = slicing.cut(trace, slicing.closure([step]), outputs)
        alone = Call.of(piece)
        alone = comparison.runners.run(alone, ["tf", UNFAULTED, fault])
        for path, exact in in_float64(alone).items() if not alone.failures else ():
            right, unfaulted, own = (alone.results(n)[path] for n in ("tf", UNFAULTED, fault))
            if effect := distance(own, unfaulted):
                once = precision(own.dtype).eps / 4 * rms(exact[np.isfinite(exact)])
                error = max(distance(right, exact), distance(unfaulted, exact), once)
                sizes.append(effect / error if error else math.inf)
    return max(sizes)


def audited(comparison, backend, op):
    """What --audit makes of a call. `op` is where this backend's fault is, if it has one."""
    outcomes = {name: comparison.outcomes[name] for name in ("tf", backend)}
    verdict = dataclasses.replace(comparison, outcomes=outcomes, audits=True).verdicts[backend]
    text = "\n".join([*verdict_lines(backend, "tf", verdict), *verdict.warnings])
    facts = {"audit_red": verdict.fails, "audit_unknown": verdict.unknown, "audit_text": text}
    if op:
        facts["op_size"] = size_in_op(comparison, backend, op)
        facts["named"] = bool(re.search(rf'["/]{re.escape(op)}"', text))
    return facts


def plant(graph, draw):
    """The faults that fit this graph, and for each fault in an op, which op."""
    ops, places = places_for_faults(graph), {}
    for fault, (types, _) in IN_AN_OP.items():
        if names := [name for name, kind in ops if kind in types]:
            places[fault] = names[-1] if fault == "a dropped mask" else draw.choice(names)
    has_integers = any("float" not in dtype for dtype in graph.output_types)
    needs = {STALE: graph.written, WRONG_INDEX: has_integers}
    special = [fault for fault, fits in needs.items() if fits]
    usual = [*places, *(fault for fault in IN_THE_RESULTS if fault not in needs)]
    draw.shuffle(usual)
    return [*special, *usual], places


def programs_of(options):
    if not options.jax:
        return (held_out if options.held_out else programs).PROGRAMS
    import in_jax

    return in_jax.HELD_OUT if options.held_out else in_jax.PROGRAMS


def measure(job):
    """A row for each honest backend and each planted fault of one program, on each seed."""
    index, options = job
    program = programs_of(options)[index]
    client.MAX_WORKERS = 2 * len(FAULTS)
    source_worker.start_servers()
    settings = resolve()
    factory = f"{Path(__file__).absolute().with_name('faults.py')}:Faulty"
    faulty = {
        f: BackendSpec(f, factory)
        .with_settings(settings)
        .with_options(fault=f, from_jax=options.jax)
        for f in FAULTS
    }

    def module():
        if options.draw:
            tf.keras.utils.set_random_seed(options.draw)
        return program.module()

    model = opening.build("program", module, ())
    graph = model.bind("f", program.inputs(np.random.default_rng(0)), {}).program
    faults, places = plant(graph, random.Random(zlib.crc32(program.name.encode()) + options.draw))
    graph = dataclasses.replace(graph, name=f"f@{json.dumps(places)}")
    rows = []
    for seed in range(options.seeds if program.calls == 1 else 1):
        count = FAULTS_A_SEED * (1 if program.calls == 1 else options.seeds)
        own = faults[seed * count : (seed + 1) * count]
        honest = options.backends or HONEST + ["jax"] * options.jax
        session = Session(model, [*honest, *(faulty[f] for f in own)], settings=settings)
        audited_places = places if options.audit else None
        rows += measure_seed(program, graph, session, seed, options.draw, audited_places)
    print(program.name, file=sys.stderr, flush=True)
    return rows


def measure_seed(program, graph, session, seed, fresh, places):
    """`places` is given for an audit."""
    draw, running = np.random.default_rng([seed, fresh] if fresh else seed), list(session.backends)
    rows = {}
    for number in range(program.calls):
        binding = dataclasses.replace(
            session.model.bind("f", program.inputs(draw), {}), program=graph
        )
        comparison = Comparison.of(session.advance(binding, running, explain=()))
        exact = in_float64(comparison)
        running = [name for name in running if name not in comparison.failures]
        honest = [n for n in running if n not in FAULTS and (program.name, n) not in REAL_BUGS]
        for name in running[1:]:
            facts = {"program": program.name, "precision": program.precision, "seed": seed}
            row = rows.setdefault(name, {**facts, "backend": name, "red": [], "size": 0.0})
            row["red"] = sorted({*row["red"], *red_judges(comparison, name, exact)})
            verdict = comparison.verdicts[name]
            row["sharpness"] = max(row.get("sharpness", 0), verdict.sharpness)
            row["unknown"] = row.get("unknown") or verdict.unknown
            checks = {finding.ruling.check for finding in verdict.findings if finding.ruling}
            row["checks"] = sorted({*row.get("checks", ()), *checks})
            if name in FAULTS and UNFAULTED in running and number < SIZED_CALLS:
                row["size"] = max(row["size"], fault_size(comparison, name, honest, exact))
            row["text"] = "\n".join(verdict_lines(name, "tf", verdict))
            if (
                places is not None
                and not number
                and (name in places or name in honest * (not seed))
            ):
                row.update(audited(comparison, name, places.get(name)))
        # As in a test, a backend's first mismatch ends its run.
        running = [n for n in running if n in ("tf", UNFAULTED) or comparison.verdicts[n].agrees]
    return list(rows.values())


def ruling(row):
    return "fail" if "Lockstep" in row["red"] else "unknown" if row["unknown"] else "pass"


def compare_with_golden(rows, write):
    golden, changes = json.loads(GOLDEN.read_text()), []
    for row in (row for row in rows if row["seed"] == 0):
        own = golden.setdefault(row["program"], {})
        if (before := own.get(row["backend"], "nothing")) != ruling(row):
            size = f", {row['size']:.1f}x" if row["size"] else ""
            changes.append(f"- {row['program']}: {row['backend']}{size}: {before} -> {ruling(row)}")
        own[row["backend"]] = ruling(row)
    print(f"\nRulings that differ from {GOLDEN.name}:", *changes, sep="\n")
    if write:
        GOLDEN.write_text(json.dumps(golden, indent=1, sort_keys=True) + "\n")


def report(rows, chosen):
    """Prints the tables, and returns whether the targets that allow no exception are met."""
    honest = [r for r in rows if r["backend"] not in FAULTS]
    real = [r for r in honest if (r["program"], r["backend"]) in REAL_BUGS]
    honest = [r for r in honest if r not in real]
    planted = [r for r in rows if r["backend"] in FAULTS and r["size"] > 0]
    narrow = sum(p.precision not in ("float32", "float64") for p in chosen)
    print(
        f"{len(chosen)} programs: {narrow} in 16 bits or mixed, {sum(p.decides for p in chosen)} "
        f"with a decision, {sum(p.calls > 1 for p in chosen)} stateful. {len(honest)} honest runs "
        f"gave a result, besides {len(real)} with a real bug. "
        f"{len(planted)} faults changed a result.\n"
    )
    print("| Type | Judge | False alarms | Caught, 5x and more | 2x and more | Any size |")
    print("|---|---|---|---|---|---|")
    for kind in ["all", *sorted({row["precision"] for row in rows})]:
        parts = [honest, *([r for r in planted if r["size"] >= least] for least in (5, 2, 0))]
        parts = [[r for r in part if kind in ("all", r["precision"])] for part in parts]
        for judge in JUDGES:
            cells = (f"{sum(judge in r['red'] for r in part)} of {len(part)}" for part in parts)
            print(f"| {kind} | {judge} | {' | '.join(cells)} |")
    alarms = [r for r in honest if "Lockstep" in r["red"]]
    misses = [r for r in planted if "Lockstep" not in r["red"] and r["size"] >= 2]
    undecided = [r for r in (*honest, *planted) if ruling(r) == "unknown"]
    print(
        f"\nUndecided: {sum(r in honest for r in undecided)} of {len(honest)} honest runs, and "
        f"{sum(r in planted for r in undecided)} of {len(planted)} faults, which count as missed."
    )
    for row in undecided:
        print(f"- {row['program']}, seed {row['seed']}, on {row['backend']}: {row['unknown']}")
    print("\nFalse alarms:")
    for row in alarms:
        print(f"- {row['program']}, seed {row['seed']}, on {row['backend']}")
    print("\nMissed faults of 2x and more:")
    for row in sorted(misses, key=lambda row: -row["size"]):
        print(f"- {row['program']}, seed {row['seed']}: {row['backend']}, {row['size']:.1f}x")
    return not alarms and not any(row["size"] >= 5 for row in misses)


def report_audits(rows):
    """Returns whether no audit gave a false alarm."""
    honest = [r for r in rows if "audit_red" in r and r["backend"] not in FAULTS]
    honest = [r for r in honest if (r["program"], r["backend"]) not in REAL_BUGS]
    planted = [r for r in rows if r.get("op_size", 0) >= PAST_ROUNDING]
    print("\n| Type | False alarms | Caught without --audit | With it | Its op is named |")
    print("|---|---|---|---|---|")
    for kind in ["all", *sorted({row["precision"] for row in planted})]:
        own, faulty = ([r for r in p if kind in ("all", r["precision"])] for p in (honest, planted))
        columns = [[r["audit_red"] for r in own], ["Lockstep" in r["red"] for r in faulty]]
        columns += [[r[key] for r in faulty] for key in ("audit_red", "named")]
        print(f"| {kind} | {' | '.join(f'{sum(part)} of {len(part)}' for part in columns)} |")
    print(f"\nUndecided with --audit: {sum(bool(r['audit_unknown']) for r in honest)} honest runs")
    print("\nFalse alarms and misses with --audit:")
    alarms = [r for r in honest if r["audit_red"]]
    for row in [*alarms, *(r for r in planted if not r["audit_red"])]:
        size = f", {row['op_size']:.1f}x" if "op_size" in row else ""
        print(f"- {row['program']}, seed {row['seed']}: {row['backend']}{size}")
    return not alarms


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("pattern", nargs="?", default="", help="A regex that picks programs.")
    parser.add_argument("--held_out", action="store_true")
    parser.add_argument("--jax", action="store_true")
    parser.add_argument("--audit", action="store_true", help="Also measure what --audit adds.")
    parser.add_argument("--sample", type=int)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--draw", type=int, default=0, help="Draw fresh cases from this number.")
    parser.add_argument("--write_golden", action="store_true")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--backends", type=lambda text: text.split(","))
    parser.add_argument("--rows", type=Path, help="Write every run to this file, as JSON lines.")
    options = parser.parse_args()
    every = programs_of(options)
    picked = [n for n, program in enumerate(every) if re.search(options.pattern, program.name)]
    picked = sorted(random.Random(0).sample(picked, options.sample)) if options.sample else picked
    rows = []
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for own in pool.map(measure, [(index, options) for index in picked]):
            rows += own
            if options.rows:
                options.rows.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    passes = report(rows, [every[index] for index in picked])
    if not (options.held_out or options.draw):
        compare_with_golden(rows, options.write_golden)
    return int(not ((report_audits(rows) if options.audit else True) and passes))


if __name__ == "__main__":
    sys.exit(main())
