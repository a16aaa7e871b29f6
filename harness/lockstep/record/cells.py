"""Turns what a runner saw of one test into a cell for each backend."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from lockstep.record.results import Cell, Status

ERROR = "error"
"""The stage of a failure that is no backend's: the test's own assertion or exception."""

MAX_MESSAGE_CHARACTERS = 20_000


def cells_of(file: str, report: Mapping[str, Any], backends: Sequence[str]) -> list[Cell]:
    """`report` has the `test`, its `outcome`, `message` and `seconds`, and Lockstep's `records`.

    Each of `backends` gets a cell even if the test did not use it.
    """
    outcome, message = Status(report["outcome"]), _shorten(report["message"])
    counts: dict[str, Counter[str]] = {}
    failures: dict[str, dict[str, Any]] = {}
    reasons: dict[str, str] = {}
    warnings: list[str] = []
    reference = ""
    for record in report["records"]:
        for name, counted in record["counts"].items():
            counts.setdefault(name, Counter()).update(counted)
        failures.update(record["failures"])
        reasons.update(record["reasons"])
        warnings += record["warnings"]
        reference = record["reference"]
    tried = [name for name in counts if name != reference and not counts[name]["skipped"]]
    if not tried and not (outcome is Status.SKIPPED and backends):
        tried = list(counts)[:1] or list(backends)
    used = [n for n in counts if any(counts[n][k] for k in ("agreed", "alone", "expected"))]
    if used == [reference] and outcome is Status.PASSED:
        tried.append(reference)

    def judge(name: str, count: Counter[str]) -> tuple[Status, str]:
        if name in reasons or outcome is Status.SKIPPED:
            return Status.SKIPPED, reasons.get(name, message)
        if name not in tried:
            return Status.SKIPPED, "It is not among this test's backends."
        if outcome is Status.FAILED:
            if name in failures or reference in failures or not failures:
                return outcome, message
            why = f"{count['agreed']} agreed before the failure of {', '.join(failures)} ended it."
            return Status.INCOMPLETE, f"Of the test's calls, {why}"
        if count["expected"] or outcome is Status.EXPECTED:
            expected = (r["expectations"].get(name, "") for r in report["records"])
            return Status.EXPECTED, message or next(filter(None, expected), "")
        if used and name not in used:
            return Status.SKIPPED, "The test made no call on it."
        return Status.PASSED, ""

    cells = []
    for name in dict.fromkeys([*backends, *tried, *reasons]):
        count = counts.get(name, Counter())
        status, text = judge(name, count)
        failure = failures.get(name) or failures.get(reference) or {"stage": ERROR}
        cells.append(
            Cell(
                file,
                report["test"],
                name,
                status,
                message=text,
                seconds=round(report["seconds"], 3),
                compared=count["agreed"] + count["mismatched"],
                warnings=warnings if status is Status.PASSED else [],
                **(failure if status is Status.FAILED else {}),
            )
        )
    return cells


def _shorten(message: str) -> str:
    if len(message) <= MAX_MESSAGE_CHARACTERS:
        return message
    half = MAX_MESSAGE_CHARACTERS // 2
    return f"{message[:half]}\n[{len(message) - 2 * half} characters left out]\n{message[-half:]}"
