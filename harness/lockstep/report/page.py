"""The report: one HTML file that holds its data, style and script, and fetches nothing."""

import base64
import hashlib
import importlib.resources
import json
import shlex
from pathlib import Path
from typing import Any

from lockstep.record import manifest
from lockstep.record.results import Cell, Results, Status
from lockstep.report.changes import Changes
from lockstep.report.timings import gate_table

_SCRIPTS = ("dom.js", "failure.js", "gate.js", "grid.js")


def _asset(name: str) -> str:
    return importlib.resources.files("lockstep.report").joinpath("assets", name).read_text("utf-8")


def _cell(cell: Cell) -> dict[str, Any]:
    data = cell.to_json()
    if cell.status is Status.FAILED:
        commands = {"Run the test again": cell.rerun} if cell.rerun else {}
        if cell.bundle:
            # `lockstep locate` may have been run since.
            data["location"] = (
                manifest.read_location(Path(cell.bundle), cell.backend) or cell.location
            )
            bundle = shlex.quote(cell.bundle)
            commands["Find the op"] = f"lockstep locate {bundle}"
            commands["Run the call again"] = f"lockstep replay {bundle}"
            commands["Write a bug report"] = f"lockstep reduce {bundle}"
        data["commands"] = commands
    return data


def to_html(results: Results, changes: Changes | None) -> str:
    data = {
        **results.header(),
        "gate_table": results.gate and gate_table(results.gate["benchmarks"]),
        "cells": [_cell(cell) for cell in results.with_status(*Status)],
        "changes": changes and {kind: [c.key for c in own] for kind, own in vars(changes).items()},
    }
    # Without a `<`, nothing in the data can end its element. The script sets it only as text.
    payload = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    script = '"use strict";\n' + "".join(map(_asset, _SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = _asset("page.html").replace("{digest}", digest).replace("{style}", _asset("page.css"))
    return page.replace("{script}", script).replace("{data}", payload, 1)
