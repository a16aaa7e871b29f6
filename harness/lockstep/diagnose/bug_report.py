"""Writes `reduced/`: what a backend's maintainer wants in a bug report."""

import dataclasses
import json
import re
from pathlib import Path

from lockstep.backends import registry
from lockstep.backends.client import client_for
from lockstep.diagnose import blame, iree_script, standalone
from lockstep.diagnose.locate import Location
from lockstep.diagnose.probes import Probe
from lockstep.outcome import Failure
from lockstep.record import folders
from lockstep.record.versions import versions

FOLDER = "reduced"


def write(folder: Path, location: Location, probe: Probe) -> None:
    prober, name = location.prober, location.backend
    assert prober
    spec = prober.backend
    status = client_for(spec).status(prober.timeout) if spec.factory else None
    info = None if status is None or isinstance(status, Failure) else status.info
    known = {**versions(), **({name: f"{info.version}; {info.device}"} if info else {})}
    with folders.writing(folder) as partial:
        standalone.write_test(partial, probe, name, bool(info and info.embeds_weights))
        _write_config(partial, location)
        commands = ["python reduced_test.py    # needs TensorFlow and Lockstep"]
        plan = blame.stablehlo_plan(probe, prober)
        facts = client_for(spec).describe(plan.program, prober.timeout) if plan else {}
        if plan and "iree_flags" in facts:
            iree_script.write_script(partial, probe, plan, name, facts)
            commands.insert(0, "sh reproduce.sh           # needs only IREE")
        summary = blame.summarise(dataclasses.replace(location, probe=probe))
        ops = ", ".join(op["type"] for op in summary["ops"])
        report = [
            f"# {name}: {summary['stage']} in {ops}",
            _block("\n".join(blame.lines(summary))),
            "## To reproduce",
            _block("\n".join(commands)),
            "## Versions",
            _block("\n".join(f"{key}: {value}" for key, value in known.items())),
        ]
        (partial / "report.md").write_text("\n\n".join(report) + "\n", "utf-8")


def _block(text: str) -> str:
    """A fence that nothing in the user's code can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def _write_config(folder: Path, location: Location) -> None:
    """The backend's settings, so that the test runs as the failure did."""
    assert location.prober
    spec = location.prober.backend
    setup = json.loads(spec.setup)
    tables = {"": {key: value for key, value in setup.get("shared", {}).items() if value}}
    if spec.factory and spec.name not in registry.BUILT_IN:
        own = {"class": spec.factory, "python": spec.python, **setup["options"]}
        tables[f"[backends.{spec.name}]\n"] = {k: v for k, v in own.items() if v is not None}
    text = "\n".join(
        header
        + "".join(
            f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in table.items()
        )
        for header, table in tables.items()
    )
    (folder / "lockstep.toml").write_text(text, "utf-8")
