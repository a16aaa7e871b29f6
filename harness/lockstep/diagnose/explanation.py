"""Says whose bug a located slice is, and puts `locate`'s answer into JSON and into words."""

import enum
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep import console
from lockstep.arrays import Array, is_inexact, type_of, widen
from lockstep.backends.registry import JAX
from lockstep.compare.tolerance import Tolerance
from lockstep.compare.values import check_type, compare_values, stated_bound
from lockstep.compare.verdict import verdict_lines
from lockstep.diagnose import switches
from lockstep.diagnose.layers import summary_lines
from lockstep.diagnose.locate import Location, locate
from lockstep.diagnose.probes import Probe, Progress
from lockstep.engine import messages, plans
from lockstep.engine.judged import Judged
from lockstep.engine.own_file import own_file
from lockstep.engine.plans import ProgramPlan
from lockstep.engine.referee import Referee
from lockstep.engine.runners import Run
from lockstep.ir.ops import Site, Trait
from lockstep.ir.program import STABLEHLO, Export, Exported, Program
from lockstep.ir.trace import trace_call
from lockstep.judge.residuals import special_values_differ
from lockstep.outcome import Failure, Stage
from lockstep.sources import opening

VALUES_SHOWN = 8

INTERPRETER_SECONDS = 30.0
NEARER = 4
"""The reference interpreter takes the side that it is this many times nearer to."""


class Owner(enum.StrEnum):
    """Whose bug a failure is."""

    BACKEND = "backend"
    EXPORT = "export"
    """The source's export, such as TensorFlow's lowering to StableHLO, which `tf_xla` shares."""
    REFERENCE = "reference"
    DRIVER = "driver"
    NOBODY = "nobody"
    UNCLEAR = "unclear"


@dataclass(frozen=True, repr=False)
class Locations:
    """What `Comparison.locate` found. Printing it gives the text of `lockstep locate`."""

    by_backend: dict[str, dict[str, Any]]
    """For each backend, the same facts as `lockstep locate --json` gives."""

    @property
    def ops(self) -> list[dict[str, Any]]:
        """The `type`, `name`, `source` and `code` of each op at fault."""
        return [op for facts in self.by_backend.values() for op in facts["ops"]]

    def __repr__(self) -> str:
        texts = ("\n".join(lines(facts)) for facts in self.by_backend.values())
        return "\n\n".join(texts) or "No backend failed, so there is nothing to locate."


def explain_failures(
    comparison: Run, backends: Sequence[str], progress: Progress = lambda _: None
) -> Locations:
    return Locations({name: summarise(locate(comparison, name, progress)) for name in backends})


def mlir_plan(probe: Probe) -> ProgramPlan | None:
    """The program that the backend was given, if that is StableHLO for fixed shapes."""
    plan = probe.comparison.runners[probe.signature.backend].made_plan(probe.comparison.call)
    return plan if plan and plan.program.template and plan.program.arguments is None else None


def _alike(first: Sequence[Array], second: Sequence[Array]) -> bool:
    pairs = zip(first, second, strict=False)
    return all(not check_type("", a, b) and _is_near(a, b) for a, b in pairs)


def _is_near(a: Array, b: Array) -> bool:
    """This only settles which side a third result is on, and passes nothing."""
    bound = stated_bound(a, Tolerance()) if is_inexact(a.dtype) else None
    return compare_values("", a, b, Tolerance(), bound).agrees


def _agrees_op_by_op(comparison: Judged, backend: str, paths: Sequence[str]) -> bool:
    call, reference = comparison.call, comparison.reference
    if not comparison.runners.backends[reference].is_source:
        return False
    named = trace_call(call.program, call.values(reference)).named
    sides = [comparison.results(name) for name in (backend, reference)]
    if not all(path in named and path in sides[0] and path in sides[1] for path in paths):
        return False
    single = [named[path].array for path in paths]
    own, theirs = (_alike(single, [side[path] for path in paths]) for side in sides)
    return own and not theirs


def _distance(first: Sequence[Array], second: Sequence[Array]) -> float:
    """The largest difference of two values. It is infinite for a NaN that is on one side only."""
    largest = 0.0
    for a, b in zip(first, second, strict=False):
        if a.shape != b.shape or special_values_differ(a, b).any():
            return math.inf
        with np.errstate(all="ignore"):
            gaps = np.abs(widen(a) - widen(b))
        least = float(a.dtype.kind in "iu" and (a != b).any())  # Large integers widen alike.
        largest = max(largest, least, float(gaps[np.isfinite(gaps)].max(initial=0)))
    return largest


def _by_reference_interpreter(probe: Probe) -> tuple[Owner, str] | None:
    """Asks StableHLO's own interpreter. It settles nothing if it is too slow, lacks an op, or is
    about as far from one side as from the other, as its 16-bit sums can be."""
    comparison, backend = probe.comparison, probe.signature.backend
    runners, call, reference = comparison.runners, comparison.call, comparison.reference
    values = call.values(backend)
    if isinstance(lowered := as_stablehlo(probe), Failure):
        return None
    seconds = min(INTERPRETER_SECONDS, runners.settings.backend_timeout)
    inputs = [values[slot] for slot in lowered.inputs]
    task = _run_stablehlo, call, "interpreter", lowered.text, inputs, ()
    results = runners.source(backend).perform(*task, seconds=seconds)
    if results is None or isinstance(results, Failure):
        return None
    right, own = (comparison.outcomes[name] for name in (reference, backend))
    to_reference = _distance(results, right.outputs)
    to_own = math.inf if own.failure else _distance(results, own.outputs)
    is_near = math.isfinite(to_own) or _alike(results, right.outputs)
    who = "StableHLO's reference interpreter"
    if is_near and to_reference * NEARER < to_own:
        return Owner.BACKEND, f"{backend}'s: {who} gives the right answer from the same StableHLO."
    if to_own * NEARER < to_reference and _alike(results, own.outputs):
        return Owner.REFERENCE, f"Probably the reference's: {who} gives {backend}'s answer."
    return None


def _run_stablehlo(program: Program, *args: Any) -> Sequence[Array] | None:
    """A task for the worker, as the reference interpreter aborts at an op that it lacks."""
    return program.run_stablehlo(*args)


def as_stablehlo(probe: Probe) -> Exported | Failure:
    """The slice as StableHLO, whichever form the backend took it in."""
    call, backend = probe.comparison.call, probe.signature.backend
    request = Export(STABLEHLO, call.values(backend), range(len(call.program.slots)))
    source = probe.comparison.runners.source(backend)
    lowered: Exported | Failure = source.perform(plans.export, call, request)
    return lowered


def _by_converted_file(comparison: Judged, backend: str) -> tuple[Owner, str] | None:
    """Has Lockstep's own reference run the file that the backend made of another format."""
    if backend not in comparison.verdicts or not comparison.runners.backends[backend].has_layers:
        return None
    file = own_file(comparison.runners, comparison.call, backend)
    if isinstance(file, str) or file.binding.program.format == comparison.call.program.format:
        return None
    if file.binding.program.borrowed or isinstance(stated := file.as_stated(comparison), Failure):
        return None
    right, own = (comparison.outcomes[name].outputs for name in (comparison.reference, backend))
    if [x.dtype for x in own] != [x.dtype for x in right]:  # `stated` has the model's types.
        cause = f"the converted {file.path.suffix} file gives another type"
        return Owner.BACKEND, f"{backend}'s: {cause}. The conversion is at fault."
    start = f"computed as it is stated, the converted {file.path.suffix} file gives"
    if _alike(stated, right) and not _alike(stated, own):
        return Owner.BACKEND, f"{backend}'s: {start} the right answer. The runtime is at fault."
    if _alike(stated, own) and not _alike(stated, right):
        return (
            Owner.BACKEND,
            f"{backend}'s: {start} the same wrong answer. The conversion is at fault.",
        )
    return None


def whose_bug(probe: Probe) -> tuple[Owner, str]:
    """The owner, and a sentence that says how that is known."""
    comparison, backend = probe.comparison, probe.signature.backend
    runners, call, reference = comparison.runners, comparison.call, comparison.reference
    own, verdict = comparison.outcomes[backend], comparison.verdicts.get(backend)
    title = opening.formats()[call.program.format].title
    if backend == reference:
        return Owner.REFERENCE, f"The reference's: {reference} runs the same ops one at a time."
    if probe.signature.stage is Stage.IMPORT:
        return Owner.EXPORT, f"{title}'s export refuses it, before the backend sees anything."
    if (
        own.failure
        and not runners.backends[backend].is_source
        and not runners[backend].made_plan(call)
    ):
        return Owner.EXPORT, f"{title}'s: its export fails, before the backend sees anything."
    if call.program.why_closed:
        why = "this op holds a whole program, which the reference too runs on XLA"
        return Owner.UNCLEAR, f"Unclear: {why}."
    if verdict and Referee(comparison).likely_causes:
        return Owner.NOBODY, "Probably nobody's: backends are free to differ here."
    wrong = [finding for finding in verdict.findings if finding.fails] if verdict else []
    if any(finding.ruling and finding.ruling.reference_is_off for finding in wrong):
        why = f"{backend} matches float64, and {reference} does not"
        return Owner.REFERENCE, f"The reference's: {why}."
    if wrong and _agrees_op_by_op(comparison, backend, [finding.path for finding in wrong]):
        return Owner.REFERENCE, (
            f"The reference's: {title} gives {backend}'s answer when it runs these ops one at a "
            "time, so its graph optimiser is at fault."
        )
    if verdict and own.known_limits:
        return Owner.DRIVER, f"Perhaps the driver's. {' '.join(own.known_limits)}"
    why = f"{reference} gives the right answer from the same ops"
    is_xla = runners.backends[backend].family in ("tf_xla", JAX)
    if call.program.holds_stablehlo:
        if answer := _by_reference_interpreter(probe):
            return answer
        if is_xla and comparison.outcomes[reference].ops_on_xla:
            return Owner.UNCLEAR, "Unclear: XLA is compared with itself here."
    if is_xla:
        return Owner.BACKEND, f"XLA's, and so {backend}'s: {why}."
    if cause := switches.cause_of(comparison, backend):
        return Owner.BACKEND, f"{backend}'s. {cause}"
    if answer := _by_converted_file(comparison, backend):
        return answer
    if not (plan := mlir_plan(probe)) or plan.program.form != STABLEHLO:
        return Owner.BACKEND, f"{backend}'s: {why}."
    program, inputs = plan.program, plan.inputs(call.values(backend))
    task = _run_stablehlo, call, "xla", program.stablehlo, inputs, program.outputs
    if (results := runners.source(backend).perform(*task)) is None:
        return Owner.UNCLEAR, f"{backend}'s, or that of {title}'s export: {why}."
    if isinstance(results, Failure):
        return Owner.UNCLEAR, "Unclear: XLA cannot run the same StableHLO either."
    if _alike(results, comparison.outcomes[reference].outputs):
        return Owner.BACKEND, f"{backend}'s: XLA gives the right answer from the same StableHLO."
    if not own.failure and _alike(results, own.outputs):
        if all(Trait.IS_STABLEHLO in step.op.traits for step in probe.piece.steps):
            return Owner.UNCLEAR, f"Unclear: XLA gives {backend}'s answer from the same StableHLO."
        return Owner.EXPORT, (
            f"{title}'s lowering, not {backend}'s: XLA gives the same wrong answer from the "
            "same StableHLO."
        )
    return Owner.UNCLEAR, "Unclear: XLA gives a third answer from the same StableHLO."


def show(array: Array) -> str:
    flat = array.reshape(-1)
    text = np.array2string(flat[:VALUES_SHOWN], separator=", ", max_line_width=sys.maxsize)
    return f"{type_of(array)} {text[:-1]}{', ...' * (flat.size > VALUES_SHOWN)}]"


def _op_facts(kind: str, name: str, site: Site | None) -> dict[str, Any]:
    return {"type": kind, "name": name, "source": site and str(site), "code": site and site.code}


def summarise(location: Location) -> dict[str, Any]:
    """The answer as JSON. `lines` puts the same facts into words."""
    probe, prober = location.probe, location.prober
    facts: dict[str, Any] = {
        "backend": location.backend,
        "reproduced": location.reproduced,
        "unavailable": location.unavailable,
        "undecided": location.undecided,
        "why_not": location.why_not,
        "ops": [_op_facts(*location.named_op)] if location.named_op else [],
        "probes": prober.count if prober else 0,
        "programs": prober.programs if prober else 0,
    }
    if report := location.layers:
        ops = [
            {"type": layer.op, "name": layer.name, "source": layer.source, "code": layer.code}
            for layer in report.at_fault
        ]
        return {**facts, "stage": str(Stage.MISMATCH), "ops": ops, **report.to_json()}
    if not (probe and prober and location.trace):
        return facts
    comparison, backend = probe.comparison, location.backend
    outcomes, failure = comparison.outcomes, comparison.failures.get(backend)
    owner, whose = whose_bug(probe)
    return {
        **facts,
        "stage": str(probe.signature.stage),
        "signature": messages.cell_fields(comparison, backend)["signature"],
        "ops": [_op_facts(step.op.type, step.name, step.site) for step in probe.piece.steps],
        "control_flow": any(step.op.is_control_flow for step in probe.piece.steps),
        "inside": location.trace.where,
        "inputs": {value.name: show(array) for value, array in probe.piece.leaves.items()},
        "outputs": {
            name: {
                p: show(v) for p, v in zip(probe.piece.program.outputs, out.outputs, strict=False)
            }
            for name, out in outcomes.items()
        },
        "details": [f"  {failure.stage}: {failure.summary}"]
        if failure
        else verdict_lines(backend, comparison.reference, comparison.verdicts[backend]),
        "owner": str(owner),
        "whose_bug": whose,
        "flaky": location.flaky,
    }


def lines(facts: dict[str, Any]) -> list[str]:
    backend, ops = facts["backend"], facts["ops"]
    if facts["why_not"]:
        return [f"{backend}: {facts['why_not']}"]
    if "layers" in facts:
        return [f"{backend} ({facts['stage']}), layer by layer", "", *summary_lines(facts)]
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
    text += ["", *console.table(rows, indent=2), ""]
    text += [*facts["details"], "", f"  Whose bug: {facts['whose_bug']}"]
    return text + ([f"  {facts['flaky']}"] if facts["flaky"] else [])
