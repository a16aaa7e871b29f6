"""Says whose bug a located slice is, and words the answer."""

import sys
from typing import Any

import numpy as np

from lockstep.arrays import Array, type_of
from lockstep.backends.client import client_for
from lockstep.compare.outputs import compare_output
from lockstep.compare.text import verdict_lines
from lockstep.compare.tolerance import Tolerance
from lockstep.diagnose.locate import Location
from lockstep.diagnose.probes import Probe, Prober
from lockstep.execution.plans import Plan, plan_for
from lockstep.model.suspects import likely_causes
from lockstep.model.trace import CONTROL_FLOW
from lockstep.model.xla_module import run_stablehlo
from lockstep.outcome import Failure, Stage

VALUES_SHOWN = 8


def stablehlo_plan(probe: Probe, prober: Prober) -> Plan | None:
    """The program that the backend was given, if it takes StableHLO."""
    if not prober.backend.factory:
        return None
    ready = client_for(prober.backend).status(prober.timeout)
    if isinstance(ready, Failure) or ready.form != "stablehlo" or ready.info.shapes == "dynamic":
        return None
    values = probe.call.values(prober.backend.name)
    plan = plan_for(probe.piece.graph, values, probe.piece.state, ready)
    return plan if isinstance(plan, Plan) else None


def _alike(first: tuple[Array, ...] | list[Array], second: tuple[Array, ...]) -> bool:
    pairs = zip(first, second, strict=False)
    return all(compare_output("", a, b, Tolerance(), lambda: ["unused"]).agrees for a, b in pairs)


def whose_bug(probe: Probe, prober: Prober) -> str:
    backend, reference = prober.backend.name, prober.reference.name
    values = probe.call.values(backend)
    if prober.symptom.stage is Stage.IMPORT:
        return "TensorFlow's export refuses it, before the backend sees anything."
    if probe.verdict and likely_causes(probe.piece.graph, values):
        return "Probably nobody's: backends are free to differ here."
    if probe.verdict and any(
        f.ruling and f.ruling.reference_is_off and not f.agrees for f in probe.verdict.findings
    ):
        return f"The reference's: {backend} matches float64, and {reference} does not."
    plan = stablehlo_plan(probe, prober)
    if not plan:
        return f"{backend}'s. It does not take the static StableHLO export, so XLA cannot be asked."
    inputs = [value for slot in plan.inputs if (value := values[slot]) is not None]
    results = run_stablehlo(plan.program.stablehlo, inputs, plan.program.outputs)
    if results is None:
        return "Unclear: XLA cannot run the same StableHLO either."
    if _alike(results, probe.call.outcomes[reference].outputs):
        return f"{backend}'s: XLA gives the right answer from the same StableHLO."
    own = probe.call.outcomes[backend]
    if not own.failure and _alike(results, own.outputs):
        return (
            f"TensorFlow's lowering, not {backend}'s: XLA gives the same wrong answer from the "
            "same StableHLO."
        )
    return "Unclear: XLA gives a third answer from the same StableHLO."


def show(array: Array) -> str:
    flat = array.reshape(-1)
    text = np.array2string(flat[:VALUES_SHOWN], separator=", ", max_line_width=sys.maxsize)
    return f"{type_of(array)} {text[:-1]}{', ...' * (flat.size > VALUES_SHOWN)}]"


def summarise(location: Location) -> dict[str, Any]:
    """The answer as JSON. `lines` words the same facts."""
    probe, prober = location.probe, location.prober
    facts: dict[str, Any] = {
        "backend": location.backend,
        "reproduced": location.reproduced,
        "why_not": location.why_not,
        "ops": [],
        "probes": prober.count if prober else 0,
        "programs": prober.programs if prober else 0,
    }
    if not (probe and prober and location.trace):
        return facts
    outcomes = probe.call.outcomes
    failure = outcomes[location.backend].failure
    verdict = probe.verdict and verdict_lines(location.backend, probe.call.reference, probe.verdict)
    return {
        **facts,
        "stage": str(prober.symptom.stage),
        "ops": [
            {
                "type": step.op.type,
                "name": step.name,
                "source": step.site and str(step.site),
                "code": step.site and step.site.code,
            }
            for step in probe.piece.steps
        ],
        "control_flow": any(step.op.kind in CONTROL_FLOW for step in probe.piece.steps),
        "inside": location.trace.where,
        "inputs": {value.name: show(array) for value, array in probe.piece.leaves.items()},
        "outputs": {
            name: {p: show(v) for p, v in zip(probe.piece.graph.outputs, out.outputs, strict=False)}
            for name, out in outcomes.items()
        },
        "details": verdict or [f"  {failure.stage}: {failure.summary}" if failure else ""],
        "whose_bug": whose_bug(probe, prober),
        "flaky": location.flaky,
    }


def lines(facts: dict[str, Any]) -> list[str]:
    backend, ops = facts["backend"], facts["ops"]
    if not ops:
        return [f"{backend}: {facts['why_not']}"]
    if facts["control_flow"]:
        headline = "the loop or branch itself is at fault: no op inside it fails alone"
    elif len(ops) > 1:
        headline = f"these {len(ops)} ops are each right alone, and fail only together"
    else:
        headline = "this op is at fault"
    text = [f"{backend} ({facts['stage']}): {headline}", ""]
    for op in ops:
        text.append(
            f'  {op["type"]} "{op["name"]}"' + (f" at {op['source']}" if op["source"] else "")
        )
    text += [f"      {code}" for code in dict.fromkeys(op["code"] for op in ops) if code]
    text += [f"  in {facts['inside']}"] if facts["inside"] else []
    rows = [("input", name, value) for name, value in list(facts["inputs"].items())[:VALUES_SHOWN]]
    rows += [
        (who, *item)
        for who, outputs in facts["outputs"].items()
        for item in list(outputs.items())[:4]
    ]
    first, second = (max((len(row[column]) for row in rows), default=0) for column in (0, 1))
    text += [
        "",
        *(f"  {who:<{first}}   {name:<{second}}   {value}" for who, name, value in rows),
        "",
    ]
    text += [*facts["details"], "", f"  Whose bug: {facts['whose_bug']}"]
    return text + ([f"  {facts['flaky']}"] if facts["flaky"] else [])
