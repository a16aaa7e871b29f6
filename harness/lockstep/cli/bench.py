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

from lockstep import console
from lockstep.backends import registry
from lockstep.check.request import CheckRequest
from lockstep.cli.arguments import BACKEND_OPTIONS, load_engine, number, print_json
from lockstep.corpus import known, ops
from lockstep.errors import UsageError
from lockstep.record.folders import check_writable, versions, write_or_warn
from lockstep.record.results import Status
from lockstep.report import tables
from lockstep.settings import Settings, resolve
from lockstep.sources import opening

if TYPE_CHECKING:
    from lockstep.bench.timing import Workload
    from lockstep.engine.runners import Runners

OPTIONS = BACKEND_OPTIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", nargs="?", help="A test file, or a model as `lockstep check` takes it.")
    add("--ops", help="Ops of the corpus, separated by commas, or `quick` or `all`.")
    add("--list_ops", action="store_true", help="Print the corpus, one op a line.")
    add("--functions", help="A model's functions to time, separated by commas (default: all).")
    add("--inputs", type=Path, help="A model's inputs, as for `lockstep check`.")
    add("--shape", action="append", default=[], help="An input's shape: x=8,784. Repeatable.")
    add("--range", action="append", default=[], help="An input's range: x=0,255. Repeatable.")
    add("--candidate", type=Path, help="A .tflite, .onnx or .vmfb file of the model to time.")
    add("--candidate_on", metavar="BACKEND", help="Run the candidate where this backend runs.")
    add("--candidate_function", default="", help="The candidate's entry point or signature.")
    add("--seconds", type=number(float, 0, 3600), default=0.5, help="Time for each (default 0.5).")
    add("--results", type=Path, metavar="FILE", help="Save the timings as JSON.")


def run(arguments: argparse.Namespace, settings: Settings) -> int:
    if arguments.list_ops:
        names = [op.name for op in ops.named(arguments.ops or "all")]
        print_json(ops=names) if arguments.json else print(*names, sep="\n")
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
    request = None
    if arguments.target and not is_test:
        flags = "functions inputs shape range candidate candidate_function candidate_on".split()
        request = CheckRequest(arguments.target, **{key: getattr(arguments, key) for key in flags})
    elif arguments.candidate:
        raise UsageError("--candidate is for a model. Give the model that the file was made from.")
    if request:
        settings = opening.with_own_backends(settings, sources := request.likely_sources)
        if sources and "tensorflow" not in sources and os.path.isfile(request.model):
            settings = dataclasses.replace(
                settings, own_reference=opening.formats()[sources[0]].reference
            )
    specs = registry.specs_of(settings)
    if request and request.candidate:
        settings = request.adjust(settings)
        specs = request.backends(settings, named=bool(arguments.target_backends))
    if arguments.results:
        check_writable(arguments.results.absolute().parent)
    load_engine(arguments, specs, request.likely_sources if request else ["tensorflow"])
    from lockstep.bench import timing
    from lockstep.engine.runners import Runners

    runners = Runners(settings, specs.values())
    timing.refuse_emulators(runners)
    problems: list[str] = []
    has_failed = False
    if is_test:
        from lockstep.testing.collecting import workloads_of

        print(f"Running {arguments.target}", file=sys.stderr)
        given = {name: value for name in OPTIONS if (value := getattr(arguments, name))}
        file = Path(arguments.target).absolute()
        found, problems, has_failed = workloads_of(file, given, list(specs))
    else:
        found = list(_of_model(request, runners) if request else _of_ops(picked))
    rows = timing.measure_all(found, runners, arguments.seconds, console.progress)
    console.progress.clear()
    result = {
        "format_version": timing.FORMAT_VERSION,
        "command": arguments.typed,
        "versions": versions(),
        "backends": runners.versions,
        "benchmarks": rows,
    }
    saved = not arguments.results or write_or_warn(arguments.results, json.dumps(result, indent=1))
    failures = [row for row in rows if row["status"] not in ("ok", "skipped")]
    for message in problems or dict.fromkeys(f"{r['name']}: {r['message']}" for r in failures):
        print(f"{message}\n", file=sys.stderr)
    if not rows and not problems:
        raise UsageError("There was no call to time.")
    lines = console.table(tables.bench_table(rows))
    print(json.dumps(result, indent=2) if arguments.json else "\n".join(lines))
    if has_failed or any(row["status"] != Status.UNDECIDED for row in failures):
        return 1
    return 3 if failures or problems else 0 if saved else 2


def _of_ops(picked: Iterable[ops.CorpusOp]) -> Iterable[Workload]:
    from lockstep.bench.timing import Workload

    for op in picked:
        if not op.benchmark:
            print(f"Warning: {op.name} has no benchmark.", file=sys.stderr)
            continue
        # A backend that is known to refuse the op at another size is not asked.
        refusals = known.by_case().get(op.cases[0].name, {}).items()
        excused = {name: e.reason for name, e in refusals if e.kind == known.UNSUPPORTED}
        yield dataclasses.replace(Workload.of_case(op.benchmark, op.name), excused=excused)


def _of_model(request: CheckRequest, backends: Runners) -> Iterable[Workload]:
    from lockstep.bench.timing import Workload
    from lockstep.check import samples
    from lockstep.record.call import Call
    from lockstep.session import Session

    model, functions = samples.open_model(request)
    session = Session(model, backends.backends.values(), settings=backends.settings)
    planned, left_out = samples.plan_samples(session, functions, request, seed=0, least=1)
    for name, why in left_out.items():
        print(f"Not timed: {name}. {why}", file=sys.stderr)
    for function, stream in planned.items():
        for sample in (own := list(stream)):
            call = Call.of(sample.binding)
            yield Workload(function if len(own) == 1 else f"{function}, {sample.label}", call)
