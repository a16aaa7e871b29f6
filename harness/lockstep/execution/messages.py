"""Words a whole call: what failed, and how the other backends fared."""

import os
import shlex
from collections.abc import Collection, Mapping
from pathlib import Path

from lockstep.compare.text import verdict_lines
from lockstep.compare.verdict import Verdict
from lockstep.errors import first_line
from lockstep.execution.call import Call
from lockstep.outcome import Failure, Stage

LOG_LINES = 6


def mismatch_message(call: Call, verdicts: Mapping[str, Verdict], expected: Collection[str]) -> str:
    lines = [f"Disagreements with {call.reference} in {call.title}", ""]
    return "\n".join(lines + _other_lines(call, verdicts, expected, ()))


def failure_message(
    call: Call,
    failures: Mapping[str, Failure],
    verdicts: Mapping[str, Verdict],
    expected: Collection[str],
    folder: Path | None,
) -> str:
    if call.reference in failures:
        headline = f"The reference, {call.reference}, gave no result for {call.title}"
        lines = [f"{headline}, so nothing was compared", ""]
    else:
        lines = [f"No result from {', '.join(failures)} for {call.title}", ""]
    width = max(map(len, call.outcomes))
    told: dict[tuple[str, str | None], str] = {}
    for name, failure in failures.items():
        label = f"  {name:<{width}}   {failure.stage}:"
        if (first := told.setdefault((failure.summary, failure.op), name)) != name:
            lines.append(f"{label} the same as {first}")
            continue
        lines.append(f"{label} {failure.summary}")
        lines += [f"    Op:  {failure.op}"] if failure.op else []
        if failure.reproduce and folder:
            command = f"cd {_quoted(folder / name)} && {shlex.join(failure.reproduce)}"
            lines.append(f"    Reproduce:  {command}")
            lines.append("    That folder holds input.mlir and the full log.txt.")
        elif failure.stage in (Stage.CRASH, Stage.TIMEOUT):
            lines += [f"    | {line}" for line in _log_excerpt(failure.log, len(failures))]
    return "\n".join(lines + _other_lines(call, verdicts, expected, failures))


def agreement_message(call: Call, verdicts: Mapping[str, Verdict]) -> str:
    if not verdicts:
        return f"Nothing was compared in {call.title}: only the reference ran."
    lines = [f"Every backend agrees with {call.reference} in {call.title}", ""]
    return "\n".join(lines + _other_lines(call, verdicts, (), ()))


def next_command(command: str, bundle: Path) -> str:
    label = {"replay": "Run it again", "locate": "Find the op", "reduce": "Write a bug report"}
    return f"  {label[command]}:  lockstep {command} {_quoted(bundle)}"


def _quoted(path: Path) -> str:
    return shlex.quote(str(path).removeprefix(os.getcwd() + os.sep))


def _log_excerpt(log: str, sharing: int) -> list[str]:
    """The last words before the crash, and the innermost frame of Python's dump after them."""
    before, fatal, after = log.partition("Fatal Python error")
    last = [line for line in before.splitlines() if line.strip()]
    frames = [line.strip() for line in after.splitlines() if line.startswith("  File ")]
    lines = last + (frames[:1] if fatal else [])
    return [first_line(line, 160) for line in lines[-max(1, LOG_LINES // sharing) :]]


def _other_lines(
    call: Call, verdicts: Mapping[str, Verdict], expected: Collection[str], told: Collection[str]
) -> list[str]:
    width, lines = max(map(len, call.outcomes)), []
    for name in call.targets:
        label, failure = f"  {name:<{width}}   ", call.outcomes[name].failure
        if name in told:
            continue
        if name in expected:
            lines.append(f"{label}fails, as expected")
        elif failure:
            lines.append(f"{label}{failure.stage}: {failure.summary}")
        elif name not in verdicts:
            lines.append(f"{label}returned a result")
        else:
            full = verdict_lines(name, call.reference, verdicts[name], width)
            lines += full[:1] if told else full
    return lines
