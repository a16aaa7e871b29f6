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
    expected: dict[str, dict[str, Any]] = {}
    reasons: dict[str, str] = {}
    warnings: list[str] = []
    reference = ""
    for record in report["records"]:
        for name, counted in record["counts"].items():
            counts.setdefault(name, Counter()).update(counted)
        failures.update(record["failures"])
        expected.update(record["expected"])
        reasons.update(record["reasons"])
        warnings += record["warnings"]
        reference = record["reference"] or reference
    tried = [name for name in counts if name != reference and not counts[name]["skipped"]]
    if not tried and not (outcome is Status.SKIPPED and backends):
        tried = list(counts)[:1] or list(backends)
    used = [n for n in counts if any(counts[n][k] for k in ("agreed", "alone", "expected"))]
    used += [name for name in counts if counts[name]["disagreed"]]
    if (used == [reference] or reference in expected) and outcome is Status.PASSED:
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
        if outcome is Status.INCOMPLETE:
            return outcome, message
        if name in expected or outcome is Status.EXPECTED:
            return Status.EXPECTED, message
        if reference in expected and name not in used:
            return Status.SKIPPED, f"The reference, {reference}, fails as expected."
        if used and name not in used:
            return Status.SKIPPED, "The test made no call on it."
        return Status.PASSED, ""

    cells = []
    for name in dict.fromkeys([*backends, *tried, *reasons]):
        count = counts.get(name, Counter())
        status, text = judge(name, count)
        failure = failures.get(name) or failures.get(reference) or {"stage": ERROR}
        facts = {Status.FAILED: failure, Status.EXPECTED: expected.get(name, {})}.get(status, {})
        cells.append(
            Cell(
                file,
                report["test"],
                name,
                status,
                seconds=round(report["seconds"], 3),
                compared=count["agreed"] + count["mismatched"],
                warnings=warnings if status is Status.PASSED else [],
                **{"message": text, **facts},
            )
        )
    return cells


def _shorten(message: str) -> str:
    if len(message) <= MAX_MESSAGE_CHARACTERS:
        return message
    half = MAX_MESSAGE_CHARACTERS // 2
    return f"{message[:half]}\n[{len(message) - 2 * half} characters left out]\n{message[-half:]}"
