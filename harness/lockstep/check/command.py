"""One `lockstep check`, from its arguments to its table."""

import argparse
import json
import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lockstep.backends.client import client_for
from lockstep.backends.registry import BackendSpec
from lockstep.check import generation, written_test
from lockstep.check.run import Cell, Checker
from lockstep.check.samples import open_model, plan_samples
from lockstep.compare.quality import Thresholds
from lockstep.compare.tolerance import Tolerance
from lockstep.errors import UsageError
from lockstep.execution.judging import configured_tolerances
from lockstep.record import results
from lockstep.record.cells import ERROR
from lockstep.report.outputs import Outputs
from lockstep.report.text import aligned
from lockstep.settings import Settings
from lockstep.settings.options import words

Table = Mapping[str, Mapping[str, Cell]]


def run(
    arguments: argparse.Namespace,
    settings: Settings,
    specs: Sequence[BackendSpec],
    progress: Callable[[str], None],
    outputs: Outputs,
) -> int:
    if arguments.write_test and (stored := written_test.inputs_path(arguments.write_test)).exists():
        raise UsageError(f"{stored} exists. Delete it, or give --write_test another name.")
    seed = secrets.randbelow(10**6) if arguments.seed is None else arguments.seed
    shapes, ranges = (
        generation.parse_shapes(arguments.shape),
        generation.parse_ranges(arguments.range),
    )
    count = arguments.samples or max([2, *map(len, shapes.values())])
    recipe = generation.Recipe(seed, count, shapes, ranges, arguments.edge_values)
    tolerance = Tolerance(rtol=arguments.rtol, atol=arguments.atol)
    rules = [configured_tolerances(settings), [tolerance]]
    stated = {
        k: v for k in ("min_snr", "top_k", "min_top_k") if (v := getattr(arguments, k)) is not None
    }

    progress(f"loading {arguments.model}")
    load_options = {"allow_code": arguments.allow_code, "tags": words(arguments.tags) or None}
    named = words(arguments.functions)
    model, functions = open_model(arguments.model, named, **load_options)
    samples, left_out = plan_samples(
        model, functions, bool(named), arguments.inputs, recipe, arguments.allow_code
    )
    if arguments.candidate and arguments.candidate_function and len(samples) > 1:
        if arguments.candidate_function not in samples:
            raise UsageError(f"Name the candidate's source with --functions: {', '.join(samples)}.")
        samples = {arguments.candidate_function: samples[arguments.candidate_function]}
    if not arguments.inputs and not arguments.json:
        progress("")
        print(f"Inputs are generated with --seed={seed}", flush=True)

    if stated and tolerance.bounds_values:
        raise UsageError("Judge the candidate by a tolerance or by its quality, not by both.")
    checker = Checker(
        model,
        specs,
        settings,
        [r for r in rules if any(map(str, r))],
        Thresholds(**stated),
        True if stated else False if tolerance.bounds_values else None,
        progress,
    )
    table = {name: checker.check(name, calls) for name, calls in samples.items()}
    progress("")
    if arguments.write_test:
        routes = {"iree_weights": settings.iree_weights, "iree_shapes": settings.iree_shapes}
        backends = [spec.name for spec in specs]
        written_test.write_test(
            arguments.write_test,
            arguments.model,
            load_options,
            samples,
            backends,
            routes,
            tolerance,
        )
    cells = [cell for row in table.values() for cell in row.values()]
    passed = not any(cell.stage or (settings.strict and cell.warnings) for cell in cells)
    passed = passed and not (settings.strict and left_out)
    _record(outputs, arguments.model, table, left_out, specs, settings.strict)
    if arguments.json:
        result = {
            "format_version": 1,
            "passed": passed,
            "reference": specs[0].name,
            "seed": None if arguments.inputs else seed,
            "functions": {
                f: {b: _facts(cell) for b, cell in row.items()} for f, row in table.items()
            },
            "left_out": left_out,
            "messages": checker.messages,
        }
        print(json.dumps(result, indent=2))
    else:
        for message in checker.messages:
            print(f"\n{message}")
        print("", *_table_lines(table), sep="\n")
        for name, why in left_out.items():
            print(f"Not checked: {name}. {why}")
        if arguments.write_test:
            print(
                f"Wrote {arguments.write_test} and {written_test.inputs_path(arguments.write_test)}"
            )
    return int(not passed)


def _record(
    outputs: Outputs,
    model: str,
    table: Table,
    left_out: Mapping[str, str],
    specs: Sequence[BackendSpec],
    strict: bool,
) -> None:
    found = outputs.results
    found.backends.update({spec.name: client_for(spec).version for spec in specs if spec.factory})
    for function, row in table.items():
        for name, cell in row.items():
            failed = cell.stage or (strict and cell.warnings)
            stored = results.Cell(
                model,
                function,
                name,
                results.Status.FAILED if failed else results.Status.PASSED,
                message=cell.message or "\n".join([_cell_text(cell), *cell.warnings]),
                compared=cell.compared,
                warnings=list(cell.warnings),
                rerun=found.command,
                **{"stage": str(cell.stage or ERROR) if failed else "", **cell.facts},
            )
            found.add([stored])
    for function, why in left_out.items():
        status = results.Status.FAILED if strict else results.Status.SKIPPED
        found.add(results.Cell(model, function, s.name, status, message=why) for s in specs[1:])
    outputs.save(complete=True)


def _facts(cell: Cell) -> dict[str, Any]:
    facts = {
        "verdict": cell.stage or "agrees",
        "calls_compared": cell.compared,
        "max_error": cell.max_error,
        "notes": list(cell.notes),
        "warnings": list(cell.warnings),
        "bundle": cell.bundle and str(cell.bundle),
    }
    if quality := cell.quality:
        snr = quality.snr if math.isfinite(quality.snr) else None
        facts.update(
            snr_db=snr, top_k=quality.thresholds.top_k, top_k_agreement=quality.top_k_agreement
        )
    return facts


def _cell_text(cell: Cell) -> str:
    text = (
        f"FAILS: {cell.stage}"
        if cell.stage
        else "agrees (rounding)"
        if cell.by_rounding
        else "agrees"
    )
    if cell.misplaced:
        text += ", NaN or inf differs"
    elif cell.compared:
        text += f", error {cell.max_error:.1e}"
    return f"{text}, {cell.quality}" if cell.quality else text


def _table_lines(table: Table) -> list[str]:
    backends = list(next(iter(table.values())))
    rows = [["function", *backends]]
    rows += [[name, *map(_cell_text, row.values())] for name, row in table.items()]
    lines = aligned(rows)
    pairs = [(f, name, cell) for f, row in table.items() for name, cell in row.items()]
    lines += dict.fromkeys(
        f"Note: {name}: {note}." for _, name, cell in pairs for note in cell.notes
    )
    return lines + list(
        dict.fromkeys(f"Warning: {f}: {w}." for f, _, cell in pairs for w in cell.warnings)
    )
