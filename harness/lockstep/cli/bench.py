"""Time a model, the calls of a test file, or ops of the corpus, on each backend."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from lockstep.backends import registry
from lockstep.backends.client import client_for
from lockstep.cli import bundles
from lockstep.cli.numbers import number
from lockstep.corpus import known, ops
from lockstep.errors import UsageError
from lockstep.record.folders import check_writable, replace_text
from lockstep.record.versions import versions
from lockstep.report import text, timings
from lockstep.settings import Settings, resolve
from lockstep.settings.options import words

if TYPE_CHECKING:
    from lockstep.bench.workloads import Workload

OPTIONS = bundles.OPTIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", nargs="?", help="A test file, or a model as `lockstep check` takes it.")
    add("--ops", help="Ops of the corpus, separated by commas, or `quick` or `all`.")
    add("--list_ops", action="store_true", help="Print the corpus, one op a line.")
    add("--functions", help="A model's functions to time, separated by commas (default: all).")
    add("--inputs", type=Path, help="A model's inputs, as for `lockstep check`.")
    add("--shape", action="append", default=[], help="An input's shape: x=8,784. Repeatable.")
    add("--range", action="append", default=[], help="An input's range: x=0,255. Repeatable.")
    add("--seconds", type=number(float, 0, 3600), default=0.5, help="Time for each (default 0.5).")
    add("--results", "--output", "-o", type=Path, metavar="FILE", help="Save the timings as JSON.")


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    if arguments.list_ops:
        names = [op.name for op in ops.named(arguments.ops or "all")]
        print(
            json.dumps({"format_version": 1, "ops": names}) if arguments.json else "\n".join(names)
        )
        return 0
    if (arguments.target is None) == (arguments.ops is None):
        raise UsageError("Give either a model or a test file, or --ops. --list_ops prints the ops.")
    is_test = (arguments.target or "").endswith(".py")
    if is_test:
        if not os.path.isfile(arguments.target):
            raise UsageError(f"There is no file {arguments.target}.")
        settings = resolve(vars(arguments), Path(arguments.target).absolute().parent)
    elif arguments.target and "iree_weights" not in settings.origins:
        settings = dataclasses.replace(settings, iree_weights="constant")
    picked = [] if arguments.target else ops.named(arguments.ops)
    names = list(
        dict.fromkeys([registry.reference_name(settings), *registry.selected_names(settings)])
    )
    specs = [registry.spec_of(name, settings) for name in names]
    if arguments.results:
        check_writable(arguments.results.absolute().parent)
    for spec in specs:
        if spec.factory:
            client_for(spec).start()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from lockstep.bench import measuring

    problems: list[str] = []
    if is_test:
        from lockstep.testing.collecting import workloads_of

        bundles.progress(f"Running {arguments.target}")
        given = {name: value for name in OPTIONS if (value := getattr(arguments, name))}
        found, problems = workloads_of(Path(arguments.target).absolute(), given, names)
    else:
        found = list(_of_model(arguments) if arguments.target else _of_ops(picked))
    rows = measuring.measure_all(found, specs, arguments.seconds, settings, bundles.progress)
    bundles.progress("")
    result = {
        "format_version": measuring.FORMAT_VERSION,
        "command": arguments.typed,
        "versions": versions(),
        "backends": {spec.name: client_for(spec).version for spec in specs if spec.factory},
        "benchmarks": rows,
    }
    if arguments.results:
        replace_text(arguments.results, json.dumps(result, indent=1))
    failures = [row for row in rows if row["status"] not in ("ok", "skipped")]
    for message in problems or dict.fromkeys(f"{r['name']}: {r['message']}" for r in failures):
        print(f"{message}\n", file=sys.stderr)
    if not rows and not problems:
        raise UsageError("There was no call to time.")
    lines = text.aligned(timings.bench_table(rows))
    print(json.dumps(result, indent=2) if arguments.json else "\n".join(lines))
    return int(bool(failures or problems))


def _of_ops(picked: Iterable[ops.Op]) -> Iterable[Workload]:
    from lockstep.bench.workloads import of_case

    for op in picked:
        if not op.benchmark:
            print(f"Warning: {op.name} has no benchmark.", file=sys.stderr)
            continue
        # A backend that is known to refuse the op at another size is not asked.
        refusals = known.by_case().get(op.cases[0].name, {}).items()
        excused = {name: e.reason for name, e in refusals if e.kind == known.UNSUPPORTED}
        yield dataclasses.replace(of_case(op.benchmark, op.name), excused=excused)


def _of_model(arguments: argparse.Namespace) -> Iterable[Workload]:
    from lockstep.bench.workloads import Workload
    from lockstep.check import generation, samples

    shapes, ranges = (
        generation.parse_shapes(arguments.shape),
        generation.parse_ranges(arguments.range),
    )
    recipe = generation.Recipe(0, max([1, *map(len, shapes.values())]), shapes, ranges, False)
    named = words(arguments.functions)
    model, functions = samples.open_model(arguments.target, named)
    planned, left_out = samples.plan_samples(
        model, functions, bool(named), arguments.inputs, recipe, False
    )
    for name, why in left_out.items():
        print(f"Not timed: {name}. {why}", file=sys.stderr)
    for function, own in planned.items():
        for sample in own:
            graph, args = sample.binding.graph, sample.binding.args
            name = function if len(own) == 1 else f"{function}, {sample.label}"
            yield Workload(name, graph, args, model.initial, model.initial)
