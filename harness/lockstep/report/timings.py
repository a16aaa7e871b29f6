"""The tables of `lockstep bench` and `lockstep gate`, as rows of text."""

from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]


def duration(seconds: float) -> str:
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= 0.9995 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def change(ratio: float) -> str:
    """A ratio of two times: a percentage, or a factor once the time has doubled or halved."""
    if 0.5 < ratio < 2:
        return f"{ratio - 1:+.1%}"
    return (f"{ratio:,.0f}" if ratio >= 100 else f"{ratio:.3g}") + "\N{MULTIPLICATION SIGN}"


def bench_table(rows: Sequence[Row]) -> list[list[str]]:
    table = [["benchmark", "backend", "median", "95% interval", "transfers", "compile"]]
    for row in rows:
        if row["status"] != "ok":
            word = "skipped" if row["status"] == "skipped" else f"FAILS: {row['status']}"
            table.append([row["name"], row["backend"], word, "", "", ""])
            continue
        compiling = duration(row["compile_seconds"]) if row["compile_seconds"] else "-"
        table.append(
            [
                row["name"],
                row["backend"],
                duration(row["median_seconds"]),
                " to ".join(map(duration, row["interval_seconds"])),
                duration(row["transfer_seconds"]),
                "cached" if row["compile_cached"] else compiling,
            ]
        )
    return table


def gate_table(rows: Sequence[Row]) -> list[list[str]]:
    table = [["op", "results", "baseline", "candidate", "change", "99% interval", "tries", "speed"]]
    for row in rows:
        speed = f"{row['verdict']}. {row['note']}" if row["note"] else row["verdict"]
        times = ["-"] * 5
        if "ratio" in row:
            times = [
                duration(row["baseline_seconds"]),
                duration(row["candidate_seconds"]),
                change(row["ratio"]),
                " to ".join(map(change, row["interval"])),
                str(len(row["attempts"])),
            ]
        table.append([row["op"], row["results"], *times, speed.replace("slower", "SLOWER")])
    return table
