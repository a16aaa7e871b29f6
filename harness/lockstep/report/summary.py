"""The lines that end every run: one for each backend, then notes and warnings."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

WARNINGS_SHOWN = 10


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _backend_line(counts: Counter[str]) -> str:
    compared = counts["agreed"] + counts["mismatched"]
    if "reference" in counts and not compared:
        parts = [f"{plural(counts['reference'], 'call')} compared, as the reference"]
        parts += [f"{counts['failed']} failed"] if counts["failed"] else []
    else:
        failed = counts["mismatched"] + counts["failed"]
        parts = [f"{plural(compared, 'call')} compared, {counts['agreed']} agreed, {failed} failed"]
    extras = (
        ("expected", plural(counts["expected"], "expected failure")),
        ("skipped", f"{plural(counts['skipped'], 'test')} skipped"),
        ("alone", f"{plural(counts['alone'], 'call')} run alone"),
        ("ignored", f"{counts['ignored']} ignored"),
    )
    line = ", ".join(parts + [text for key, text in extras if counts[key]])
    if counts["compiled"] or counts["cached"]:
        line += f" ({counts['compiled']} compiled, {counts['cached']} from the cache)"
    return line


def lines(records: Iterable[Mapping[str, Any]]) -> list[str]:
    totals: dict[str, Counter[str]] = {}
    notes: dict[str, None] = {}
    warnings: dict[str, list[str]] = {}
    for record in records:
        for backend, counts in record["counts"].items():
            totals.setdefault(backend, Counter()).update(counts)
        notes.update(dict.fromkeys(record["notes"]))
        for warning in record["warnings"]:
            warnings.setdefault(warning, []).append(record["test"])
    width = max(map(len, totals), default=0)
    text = [f"  {name:<{width}}   {_backend_line(counts)}" for name, counts in totals.items()]
    if not any(counts["agreed"] or counts["mismatched"] for counts in totals.values()):
        text.append("  Nothing was compared in this run.")
    text += [f"  {note}" for note in notes]
    for warning, tests in list(warnings.items())[:WARNINGS_SHOWN]:
        more = f" and {len(tests) - 1} more" if len(tests) > 1 else ""
        text.append(f"  Warning: {warning} ({tests[0]}{more})")
    if len(warnings) > WARNINGS_SHOWN:
        text.append(f"  ... and {len(warnings) - WARNINGS_SHOWN} more warnings.")
    if warnings:
        text.append("  --strict turns warnings into failures.")
    return text
