"""The text of a comparison: what failed, and what the other backends did."""

from __future__ import annotations

import dataclasses
import html
import os
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from lockstep.compare.picture import picture
from lockstep.compare.verdict import headline, verdict_lines
from lockstep.engine import judging
from lockstep.engine.judged import Judged
from lockstep.engine.runners import Run
from lockstep.errors import first_line
from lockstep.outcome import Stage

LOG_LINES = 6


def describe(comparison: Judged, bundle: Path | None) -> str:
    """The backends that gave no result come first. The rest read as they would without those."""
    reference, title, failed = comparison.reference, comparison.call.title, comparison.failed
    missing = [name for name in comparison.failures if name in failed]
    lines = _no_result_lines(comparison, missing, bundle) if missing else []
    if Stage.MISMATCH in failed.values() or comparison.uncounted:
        lines += [*[""] * bool(lines), f"Disagreements with {reference} in {title}", ""]
    elif not lines and comparison.undecided:
        lines = [f"Cannot tell whether every backend agrees with {reference} in {title}", ""]
    elif not lines and not comparison.verdicts:
        return f"Nothing was compared in {title}: only the reference ran."
    elif not lines:
        words = {verdict.agreement for verdict in comparison.verdicts.values()}
        relation = "agrees with" if words == {"agrees"} else "passes against"
        lines = [f"Every backend {relation} {reference} in {title}", ""]
    width = max(map(len, comparison.outcomes))
    for name in (name for name in comparison.targets if name not in missing):
        if name in comparison.verdicts and name not in comparison.expected:
            lines += verdict_lines(name, reference, comparison.verdicts[name], width)
        else:
            said = "fails, as expected" if name in comparison.expected else "returned a result"
            lines.append(f"  {name:<{width}}   {said}")
    if comparison.uncounted:
        names = ", ".join(comparison.uncounted)
        lines.append(f"  Not counted for {names}: the test had no chance to state a tolerance.")
    if not (failed or comparison.undecided):
        lines += [f"  Warning: {warning}." for warning in comparison.warnings]
    return "\n".join(lines)


def _no_result_lines(comparison: Judged, names: Collection[str], bundle: Path | None) -> list[str]:
    reference, title = comparison.reference, comparison.call.title
    lines = [f"No result from {', '.join(names)} for {title}", ""]
    if reference in names:
        lines[0] = (
            f"The reference, {reference}, gave no result for {title}, so nothing was compared"
        )
    width = max(map(len, comparison.outcomes))
    told: dict[tuple[str, str | None], str] = {}
    for name in names:
        failure = comparison.failures[name]
        label = f"  {name:<{width}}   {failure.stage}:"
        if (first := told.setdefault((failure.summary, failure.op), name)) != name:
            lines.append(f"{label} the same as {first}")
            continue
        lines.append(f"{label} {failure.summary}")
        if op := failure.op and comparison.call.program.describe_op(failure.op):
            lines.append(f"    Op:  {op}")
        if failure.reproduce and bundle:
            command = f"cd {_quoted(bundle / name)} && {shlex.join(failure.reproduce)}"
            lines.append(f"    Reproduce:  {command}")
            lines.append("    That folder holds input.mlir and the full log.txt.")
        elif failure.stage in (Stage.CRASH, Stage.TIMEOUT):
            lines += [f"    | {line}" for line in _log_excerpt(failure.log, len(names))]
    return lines


def one_line(comparison: Judged, backend: str) -> str:
    """A backend's own error, or its first output that disagrees."""
    if failure := comparison.outcomes[backend].failure:
        return failure.summary
    verdict = comparison.verdicts[backend]
    wrong = next(f for f in verdict.findings if f.fails or (verdict.unknown and f.unknown))
    return f"{wrong.path} {wrong.type}: {wrong.unknown or headline(wrong)}"


def overview(comparison: Judged) -> list[tuple[str, str, str, str]]:
    """For each backend: its name, its result, its largest error and its notes."""
    rows = []
    for name in comparison.outcomes:
        verdict, stage = comparison.verdicts.get(name), comparison.stage(name)
        result = "reference" if name == comparison.reference else "not compared"
        result = f"FAILS: {stage}" if stage else verdict.agreement if verdict else result
        result = "UNDECIDED" if name in comparison.undecided else result
        notes = [one_line(comparison, name)] if stage or name in comparison.undecided else []
        notes += [*verdict.notes, *verdict.warnings] if verdict else []
        rows.append((name, result, f"{verdict.max_abs:.1e}" if verdict else "", "; ".join(notes)))
    return rows


def as_html(title: str, rows: Sequence[Sequence[str]], details: str) -> str:
    """A table for a notebook. The first row is its header."""

    def row(cells: Sequence[str], tag: str) -> str:
        return "".join(f'<{tag} style="text-align: left">{html.escape(c)}</{tag}>' for c in cells)

    body = "".join(f"<tr>{row(cells, 'td' if n else 'th')}</tr>" for n, cells in enumerate(rows))
    table = f"<table><caption>{html.escape(title)}</caption>{body}</table>"
    more = f"<details><summary>Details</summary><pre>{html.escape(details)}</pre></details>"
    return table + more * bool(details)


def next_command(command: str, bundle: Path) -> str:
    label = {"replay": "Run it again", "locate": "Find the op", "reduce": "Write a bug report"}
    return f"  {label[command]}:  lockstep {command} {_quoted(bundle)}"


def _quoted(path: Path) -> str:
    return shlex.quote(str(path).removeprefix(os.getcwd() + os.sep))


def _log_excerpt(log: str, sharing: int) -> list[str]:
    """The last lines before the crash, and the innermost frame of Python's dump after them."""
    before, fatal, after = log.partition("Fatal Python error")
    before = before.partition("*** Check failure stack trace")[0]
    last = [line for line in before.splitlines() if line.strip()]
    frames = [line.strip() for line in after.splitlines() if line.startswith("  File ")]
    lines = last + (frames[:1] if fatal else [])
    return [first_line(line, 160) for line in lines[-max(1, LOG_LINES // sharing) :]]


def cell_fields(run: Run, backend: str) -> dict[str, Any]:
    """What a results file keeps of a backend's failure. For a mismatch, the run is `Judged`."""
    if failure := run.outcomes[backend].failure:
        signature, error = run.failure_signature(backend), failure.summary
    else:
        assert isinstance(run, Judged)
        signature, error = run.signature(backend), one_line(run, backend)
    assert signature
    parts = {key: part for key, part in dataclasses.asdict(signature).items() if part}
    stage = str(signature.stage)
    fields = {"stage": stage, "error": error, "signature": {**parts, "stage": stage}}
    verdict = run.verdicts.get(backend) if isinstance(run, Judged) else None
    finding = verdict and next(finding for finding in verdict.findings if finding.fails)
    if finding and finding.path != judging.AUDIT:
        sides = (run.results(name)[finding.path] for name in (run.reference, backend))
        fields["picture"] = picture(finding.path, next(sides), next(sides), finding)
    return fields
