"""The report: one HTML file that holds its data, style and script, and fetches nothing."""

import base64
import contextlib
import hashlib
import importlib.resources
import json
import os
import re
import shlex
from pathlib import Path
from typing import Any

from lockstep.errors import UsageError
from lockstep.record import manifest
from lockstep.record.results import RED, Cell, Results, Status, checkout_root, shorten
from lockstep.report.changes import Changes
from lockstep.report.tables import gate_table
from lockstep.textfile import read_text

_SCRIPTS = ("dom.js", "charts.js", "layers.js", "failure.js", "gate.js", "grid.js", "page.js")

# These say only where a run writes. Repeating them would overwrite the downloaded files.
_OUTPUT_FLAGS = ("--artifacts_dir", "--cache_dir", "--results", "--junit_xml", "--write_test")

# A whole argument, or a value inside one, as in `--flag=/a` or `NAME=/a:/b`. A URL is not one.
_ABSOLUTE_PATH = re.compile(r"(?<![^\s=,:])/(?!/)(?:(?!\s-)[^,:])+")


def _asset(name: str) -> str:
    return importlib.resources.files("lockstep.report").joinpath("assets", name).read_text("utf-8")


class _Paths:
    """Rewrites the run's paths so that they work from the same folder of any other checkout."""

    def __init__(self, results: Results, source: Path) -> None:
        self._source, self._has_directory = source.resolve(), bool(results.directory)
        self._is_campaign = bool(results.campaign)
        self._run_directory = Path(results.directory or Path.cwd())
        self._run_checkout = Path(results.checkout or self._run_directory)
        # The folder to run commands in, from the top of the checkout. Empty if it is not known.
        self.run_from = results.checkout and os.path.relpath(self._run_directory, results.checkout)
        root = self.run_from and checkout_root()
        self._local_checkout = Path(root or Path.cwd())
        self._local_directory = Path(root, self.run_from) if root else Path.cwd()

    def _relative(self, path: Path) -> str | None:
        """The path from where the run started, if it is in the run's checkout."""
        for spelling in (path, Path(os.path.realpath(path))):
            if spelling.is_relative_to(self._run_checkout):
                return os.path.relpath(spelling, self._run_directory)
        return None

    def bundle(self, recorded: str) -> tuple[Path, str | None]:
        """Returns where the bundle is here, and its path for commands unless that is unknown."""
        original = self._run_directory / recorded
        folders = self._source.parent, self._local_directory, self._local_checkout
        endings = [Path(".lockstep", "failures", original.name), *_endings(original)]
        places = (folder / ending for folder in folders for ending in endings)
        found = next((place for place in places if os.path.isdir(place)), original)
        if found != original:
            if found.is_relative_to(self._local_checkout) or not os.path.isdir(original):
                return found, os.path.relpath(found, self._local_directory)
        # A campaign's page is in its folder, so its reader has the bundles where they are.
        return found, self._relative(original) or (str(found) if self._is_campaign else None)

    def command(self, recorded: str) -> tuple[str, dict[str, str]]:
        """Returns the command, and the path that each placeholder in it stands for."""
        placeholders: dict[str, str] = {}

        def rewrite(match: re.Match[str]) -> str:
            path = Path(os.path.normpath(match[0]))
            # A file that does not say where its run started is matched against the files here.
            endings = () if self._has_directory else map(str, _endings(path))
            if relative := self._relative(path) or next(filter(os.path.exists, endings), None):
                return relative
            placeholders[f"PATH_TO/{path.name}"] = str(path)
            return f"PATH_TO/{path.name}"

        try:
            words, kept = iter(shlex.split(recorded)), []
        except ValueError:
            return recorded, {}
        for word in words:
            flag = word.replace("--lockstep_", "--", 1)
            if flag in _OUTPUT_FLAGS:
                next(words, None)
            elif flag.partition("=")[0] not in _OUTPUT_FLAGS:
                # In a pytest id, what looks like a path is part of the test's name.
                kept.append(word if "::" in word else _ABSOLUTE_PATH.sub(rewrite, word))
        return shlex.join(kept), placeholders


def _endings(path: Path) -> list[Path]:
    """`/a/b/c` gives `a/b/c`, `b/c` and `c`."""
    return [Path(*path.parts[start:]) for start in range(1, len(path.parts))]


def _case_in(bundle: Path, backend: str) -> dict[str, Any]:
    """The reduced case that is in a bundle, or else a fuzzed program as it was generated."""
    folder = bundle / "reduced"
    with contextlib.suppress(UsageError):
        if read_text(folder / "report.md").startswith(f"# {backend}:"):
            scripts = [
                name for name in ("reproduce.sh", "reproduce.py") if (folder / name).exists()
            ]
            code = shorten(read_text(folder / "reduced_test.py"))
            return {"reduced": {"code": code, "scripts": scripts}}
    with contextlib.suppress(UsageError):
        return {"program": shorten(read_text(bundle / "program.py"))}
    return {}


def _cell(cell: Cell, paths: _Paths) -> dict[str, Any]:
    data = cell.to_json()
    if data.pop("rerun", "") and cell.status in RED:
        data["rerun"], data["placeholders"] = paths.command(cell.rerun)
    if cell.bundle:
        found, shown = paths.bundle(cell.bundle)
        if not shown:
            shown = f"failures/{found.name}"
            data["bundle_outside"] = os.path.isdir(found) and str(found.parent)
        # `lockstep locate` may have been run since.
        location = manifest.read_location(found, cell.backend) or cell.location
        # The message has commands too, which name the bundle by an absolute or a relative path.
        spellings = rf"{re.escape(cell.bundle)}|(?<![^\s'])[^\s']*failures/{re.escape(found.name)}"
        message = shown.join(re.split(spellings, cell.message))
        data.update(bundle=shown, location=location, message=message)
        data.update(_case_in(found, cell.backend))
        if answers := manifest.read_bisections(found, cell.backend).values():
            data["bisected"] = "\n\n".join("\n".join(answer["text"]) for answer in answers)
    return data


def to_html(results: Results, changes: Changes | None, source: Path) -> str:
    """`source` is the results file. Bundles that were downloaded with it are looked for near it."""
    paths = _Paths(results, source)
    timings = sorted(results.gate.get("benchmarks", ()), key=lambda row: -row.get("ratio", 0))
    data = {
        **{key: v for key, v in results.header().items() if key not in ("directory", "checkout")},
        "command": paths.command(results.command)[0],
        "run_from": paths.run_from,
        "gate": results.gate and {**results.gate, "benchmarks": timings},
        "gate_table": gate_table(timings),
        "cells": [_cell(cell, paths) for cell in results.with_status(*Status)],
        "changes": changes and changes.to_json(),
    }
    # A browser's JSON has no NaN or Infinity, so those become text.
    data = json.loads(json.dumps(data), parse_constant=str)
    # Without a `<`, nothing in the data can end its element. The script sets it only as text.
    payload = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    script = '"use strict";\n' + "".join(map(_asset, _SCRIPTS))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = _asset("page.html").replace("{digest}", digest).replace("{style}", _asset("page.css"))
    return page.replace("{script}", script).replace("{data}", payload, 1)
