"""Names the layers of a converted or quantised file that are at fault."""

import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lockstep import console
from lockstep.arrays import Array
from lockstep.compare.quality import USUAL_SNR, Thresholds
from lockstep.diagnose import switches
from lockstep.engine import own_file
from lockstep.engine.judged import Judged
from lockstep.engine.own_file import OwnFile
from lockstep.engine.runners import Run
from lockstep.engine.views import NO_MASK, View
from lockstep.ir.trace import Value
from lockstep.layers import measuring, network
from lockstep.layers.causes import Cause, Kind
from lockstep.layers.matching import EXACT_DB, Match, decibels, plain_name, powers, without_turn
from lockstep.layers.reference_values import ReferenceValue, reference_values
from lockstep.outcome import Failure

MAX_SAMPLES, VALUES = 8, 4_000_000
"""It takes samples until their layers hold this many values."""

ROUNDING_DB = 100.0
"""A float layer whose own signal-to-noise ratio is above this only rounds."""

FAULTS_SHOWN, RANKED, MOST_ROWS = 8, 5, 40
"""A table with more rows than the last leaves out those that only round as float32 does."""

_RIGHT_DB, _FEWEST_RIGHT = 10.0, 0.25
"""In a different network, less than this share of the layers with weights reach this SNR."""

_ANOTHER_NETWORK = (
    "These are not the same network: hardly any of the file's layers computes what one of the "
    "model's does. Check that the file was made from this model, with these weights."
)

_ONLY_ROUNDS_DB = 50.0
"""A float16 layer that is right has a higher SNR of its own than this."""

_LEAST_SHARE = 1e4
"""A layer matters if the whole error's power is less than this many times its effect."""


@dataclass(eq=False)
class Layer:
    name: str
    op: str
    tensor: str
    source: str | None
    code: str | None
    earlier_ops: int
    """The unmatched ops before it, whose errors count as its own."""
    keep_float: Sequence[str]
    """The file's tensors that must stay in float for it to."""
    steps: Sequence[str]
    users: Sequence[str]
    """The model's ops that it does the work of, and those that take its result."""
    only_moves: bool
    matrices: int
    first_op: str = ""
    """The first of the model's ops that it does the work of."""
    range_from: Any = None
    """The key of the next layer, if this one has been given that one's range."""
    key: str = ""
    causes: list[Cause] = field(default_factory=list)
    sums: Array = field(default_factory=lambda: np.zeros(3))
    """The signal, the error that has built up, and its own error."""
    effects: list[Array] = field(default_factory=list)
    """For each sample, the error that its own gives each output."""
    effect: float = 0.0
    """That as a share of the signal, in the output where it is largest."""

    @property
    def local_snr(self) -> float:
        return decibels(self.sums[0], self.sums[2])

    def to_json(self) -> dict[str, Any]:
        return {
            **{key: getattr(self, key) for key in ("name", "op", "tensor", "source", "code")},
            "snr_db": round(decibels(self.sums[0], self.sums[1]), 1),
            "local_snr_db": round(self.local_snr, 1),
            "effect_db": round(decibels(1, self.effect), 1) if self.effects else None,
            "earlier_ops": self.earlier_ops,
            "first_op": self.first_op,
            "causes": [cause.text for cause in self.causes],
            "cause_kinds": [str(cause.kind) for cause in self.causes],
        }


@dataclass
class LayerReport:
    layers: list[Layer] = field(default_factory=list)
    at_fault: list[Layer] = field(default_factory=list)
    wrong: list[Layer] = field(default_factory=list)
    """Those whose weights differ from the model's by far more than rounding, worst first."""
    unmatched: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    why_not: str = ""
    may_be_wrong: bool = False
    """Whether any layer has a cause that `proves_fault` if that layer is the worst."""

    @property
    def proves_fault(self) -> bool:
        """Whether the worst layer is wrong in a way that no rounding is."""
        causes = self.at_fault[0].causes if self.at_fault else ()
        return any(cause.kind in (Kind.WEIGHTS, Kind.MISSING_OP) for cause in causes)

    def to_json(self) -> dict[str, Any]:
        return {
            "layers": [layer.to_json() for layer in self.layers],
            "at_fault": list(dict.fromkeys(layer.name for layer in self.at_fault)),
            "at_fault_places": [self.layers.index(layer) for layer in self.at_fault],
            "unmatched": len(self.unmatched),
            "unmatched_tensors": self.unmatched,
            "layer_remarks": [*filter(None, [self.why_not]), *self.remarks],
        }


def _reference_values(run: Run, opens_loops: bool) -> tuple[list[ReferenceValue], list[int]] | str:
    call, source = run.call, run.runners.source(run.reference)
    if not call.program.has_ops:
        if isinstance(file := own_file.own_file(run.runners, call, run.reference), str):
            return file
        call = file.call(call)
    found = source.on_values(reference_values, call, opens_loops)
    return found.summary if isinstance(found, Failure) else found


def _errors(view: View, outputs: Sequence[Array]) -> Array:
    """For each output, its signal and its noise."""
    sides = view.of(view.run.outcomes[view.run.reference].outputs), view.of(outputs)
    return np.transpose([_powers(a, b) for a, b in zip(*(s.values() for s in sides), strict=True)])


def _share(errors: Array) -> float:
    """The noise as a share of the signal, in the output where that is largest."""
    return float(np.max(errors[1] / np.where(errors[0] > 0, errors[0], 1)))


def runtime_fault(view: View, file: OwnFile) -> str:
    """Sentences that blame the runtime, if the file as it is stated has a far smaller error."""
    run, backend = view.run, file.spec.name
    if not file.has_runtime or isinstance(stated := file.as_stated(run), Failure):
        return ""
    error, own = (_share(_errors(view, x)) for x in (run.outcomes[backend].outputs, stated))
    if not (10 * own < error and decibels(1, error) < ROUNDING_DB):
        return ""
    snr = "has no error" if not own else f"has an SNR of {decibels(1, own):.1f} dB"
    # One flipped tie can part two honest runs, so the file's own referee has to agree.
    if backend not in (alone := Judged.of(file.run_alone(run))).failed:
        return ""
    cause = switches.cause_of(alone, backend)
    return f"The runtime is at fault: computed as it is stated, the file {snr}. {cause}".strip()


def _measure(
    view: View, file: OwnFile, on_runtime: bool, only_weights: bool
) -> tuple[measuring.Measured, list[ReferenceValue]] | str:
    run = view.run
    opens_loops = all(map(network.has_loops, (run.call.program, file.binding.program)))
    if isinstance(found := _reference_values(run, opens_loops), str):
        return f"The reference cannot be run op by op: {found}"
    try:
        own, places = file.network(run.call, opens_loops), file.places(run.outcomes[file.spec.name])
        own.on_runtime = file.on_runtime(run) if on_runtime else {}
        matches = {
            own.outputs[at]: Match(index, axes and tuple(np.argsort(axes).tolist()))
            for (at, axes), index in zip(places, found[1], strict=False)
        }

        def judged(values: Mapping[Value, Array]) -> list[Array]:
            return list(view.of(file.as_models(run, own.outputs_in(values))).values())

        inputs = file.unrounded_args(run.call)
        return measuring.measure_layers(
            own, inputs, found[0], matches, judged, only_weights
        ), found[0]
    except own_file.CANNOT_RUN as error:
        return f"The file cannot be run op by op: {own_file.why(error)}."


def _layer(run: Run, row: measuring.Row, values: Sequence[ReferenceValue]) -> Layer:
    last = values[row.steps[-1]]
    site = last.site or run.call.program.sites.get(last.key)
    users = (own.name for own in values[row.steps[-1] :] if row.steps[-1] in own.parents)
    return Layer(
        plain_name(last.name),
        row.op,
        row.tensor,
        str(site) if site else None,
        site.code if site else None,
        row.earlier_ops,
        row.keep_float,
        [values[at].name for at in row.steps],
        list(users),
        row.only_moves,
        row.matrices,
        plain_name(values[row.steps[0]].name),
        row.range_from and without_turn(row.range_from.name),
        without_turn(row.key.name),
    )


def analyse(
    runs: Sequence[Run],
    backend: str,
    fails: bool,
    bar: float | None = None,
    only_weights: bool = False,
) -> LayerReport:
    """Takes the samples that show the fault best first. `bar` is a quantised file's, in dB.

    With `only_weights`, the effects of layers whose weights are right are not measured.
    """
    first, report, totals, count = runs[0], LayerReport(), list[Array](), 0
    layers: dict[tuple[str, str], Layer] = {}
    usual = Thresholds(mask=None if first.outcomes[backend].scheme else NO_MASK)
    limits, matrices, of_runtime = first.quality.get(backend, usual), 0, ""
    deadline = time.monotonic() + measuring.EFFECT_SECONDS / 2
    for run in runs[:MAX_SAMPLES]:
        is_enough = count > VALUES or (run is not first and time.monotonic() > deadline)
        if run.call.program is not first.call.program or is_enough:
            break
        if isinstance(file := own_file.own_file(run.runners, run.call, backend), str):
            return LayerReport(why_not=file)
        view, options = View(run, limits), file.spec.options
        of_runtime = runtime_fault(view, file) if fails and run is first else of_runtime
        is_elsewhere = any(map(options.get, ("delegate", "launcher", "arm64")))
        on_runtime = bool(of_runtime or is_elsewhere) and not only_weights
        if isinstance(found := _measure(view, file, on_runtime, only_weights), str):
            return LayerReport(why_not=found)
        (measured, values), effects = found, dict[Layer, Array]()
        report.may_be_wrong |= measured.may_be_wrong
        count += sum(value.array.size for value in values if not value.is_weight)
        for row in measured.rows:
            # The turns of a loop are one layer. Later samples count only with the first's matches.
            key = (
                without_turn(row.key.name),
                plain_name(values[row.steps[-1]].name),
            )
            if run is first and key not in layers:
                layers[key] = _layer(run, row, values)
            if layer := layers.get(key):
                layer.sums += row.signal, row.noise, row.local_noise
                layer.causes = layer.causes or list(row.causes)
                if row.effects:
                    effects[layer] = effects.get(layer, 0) + np.array(row.effects)
        for layer, effect in effects.items():
            layer.effects.append(effect)
        if run is first:
            report.unmatched, matrices = list(dict.fromkeys(measured.unmatched)), measured.matrices
        totals.append(_errors(view, run.outcomes[backend].outputs))
    with np.errstate(all="ignore"):
        signal, error = np.mean(totals, 0)[0], _share(np.mean(totals, 0))
        for layer in layers.values():
            layer.effect = (
                _share(np.array([signal, np.mean(layer.effects, 0)])) if layer.effects else 0
            )
    every = list(layers.values())
    report.layers = [own for own in every if not (own.only_moves and own.local_snr > ROUNDING_DB)]
    # An effect far above the file's whole error is undone by another layer, as a converter may do.
    wrong = (own for own in report.layers if error / _LEAST_SHARE < own.effect < 4 * error)
    report.wrong = [own for own in wrong if any(cause.is_far_off for cause in own.causes)]
    report.wrong.sort(key=lambda layer: -layer.effect)
    if fails:
        report.at_fault = [*dict.fromkeys([*report.wrong, *_at_fault(report.layers, error, bar)])]
        _add_range_sources(report.at_fault, {layer.key: layer for layer in report.layers})
        if _is_another_network(report, matrices, error):
            report.at_fault, report.remarks = [], [_ANOTHER_NETWORK]
        elif of_runtime or not report.at_fault:
            report.remarks = [
                of_runtime or "No single layer is at fault: the error is spread over many."
            ]
    for layer in report.layers:
        layer.causes = layer.causes if layer in (*report.at_fault, *report.wrong) else []
    return report


def _is_another_network(report: LayerReport, matrices: int, error: float) -> bool:
    right = sum(own.matrices for own in report.layers if own.local_snr >= _RIGHT_DB)
    causes = [cause.kind for layer in report.at_fault[:1] for cause in layer.causes]
    is_of_range = not {Kind.CLIPPING, Kind.OUTLIERS, Kind.OVERFLOW, Kind.RUNTIME}.isdisjoint(
        causes[:1]
    )
    return matrices > 1 and right < _FEWEST_RIGHT * matrices and error > 0.25 and not is_of_range


def _powers(expected: Array, actual: Array) -> Array:
    if expected.dtype.kind in "OSU":
        return np.zeros(2)
    return powers(expected, actual) if expected.shape == actual.shape else np.array([1, np.inf])


def _at_fault(layers: Sequence[Layer], error: float, bar: float | None) -> list[Layer]:
    """Worst first. `error` is the whole file's, as a share of the signal."""
    wrong = [layer for layer in layers if bar is not None or layer.local_snr < ROUNDING_DB]
    wrong.sort(key=lambda layer: (-layer.effect, layer.local_snr))
    if not wrong or not wrong[0].effect:
        return []
    # One such error is enough to fail a quantised file, and two to spoil any.
    enough = 10 ** (-max(bar, USUAL_SNR + 3) / 10) if bar is not None else wrong[0].effect / 1000
    least = min(enough, error / 4, wrong[0].effect if wrong[0].effect > error / 16 else np.inf)
    found = [layer for layer in wrong if layer.effect >= max(least, min(error, 1) / _LEAST_SHARE)]
    # In a file that one layer has ruined, the others' rounding can be magnified without limit.
    slight = (own for own in found if own.local_snr > _ONLY_ROUNDS_DB and not own.causes)
    cleared = {own for own in slight if bar is not None and 100 * own.effect < wrong[0].effect}
    return [layer for layer in found if layer not in cleared]


def _add_range_sources(at_fault: list[Layer], by_key: dict[Any, Layer]) -> None:
    """The converter gives an addition's range to its inputs. So a mask spoils the layer before."""
    for layer in list(at_fault):
        if (source := by_key.get(layer.range_from)) and source not in at_fault:
            shares = f"the converter gives the same one to {layer.name}"
            source.causes = [
                Cause(Kind.OUTLIERS, f"its own values need a wide range, and {shares}")
            ]
            at_fault.insert(at_fault.index(layer) + 1, source)


def table_lines(facts: dict[str, Any]) -> list[str]:
    """`facts` is a report as JSON."""
    rows = [("#", "layer", "op", "built up", "own", "effect")]
    is_long = len(facts["layers"]) > MOST_ROWS
    for place, layer in enumerate(facts["layers"]):
        if (
            is_long
            and layer["local_snr_db"] > ROUNDING_DB
            and place not in facts["at_fault_places"]
        ):
            continue
        figures = (layer[key] for key in ("snr_db", "local_snr_db", "effect_db"))
        shown = ("" if n is None else "exact" if n >= EXACT_DB else f"{n:.1f}" for n in figures)
        mark = " *" * (place in facts["at_fault_places"])
        rows.append((f"{place + 1}{mark}", layer["name"], layer["op"], *shown))  # type: ignore[arg-type]
    left_out = len(facts["layers"]) + 1 - len(rows)
    others = (
        f"  {console.plural(left_out, 'other layer')} only round as float32 does. --json has them."
    )
    return [
        *console.table(rows, indent=2),
        *[others] * bool(left_out),
        "  Each figure is an SNR in dB. Own: the layer is fed the reference's values. Effect: the",
        "  output's SNR if that were the only error.",
    ]


def summary_lines(facts: dict[str, Any]) -> list[str]:
    """Layers whose names differ only in their numbers, and that fail alike, are shown once."""
    layers, lines, alike = facts["layers"], [], dict[object, list[Any]]()
    for layer in map(layers.__getitem__, facts["at_fault_places"]):
        kinds = layer["cause_kinds"][:1]
        alike.setdefault((re.sub(r"\d+", "", layer["name"]), layer["op"], *kinds), []).append(layer)
    for layer, *others in list(alike.values())[:FAULTS_SHOWN]:
        where = f" at {layer['source']}" if layer["source"] else ""
        before = f", with {console.plural(layer['earlier_ops'], 'unmatched op')} before it"
        lines.append(
            f"    {layer['name']} ({layer['op']}{before * bool(layer['earlier_ops'])}){where}"
        )
        lines += [f"        {layer['code']}"] if layer["code"] else []
        effect = layer["effect_db"]
        effect = "NaN or infinite" if effect == -EXACT_DB else f"{effect} dB"
        if layer["effect_db"] not in (None, EXACT_DB):
            own = f"Its own SNR is {layer['local_snr_db']} dB."
            lines.append(f"      {own} That alone leaves the output {effect}.")
        if not layer["first_op"].startswith(layer["name"].rpartition("/")[0]):
            lines.append(f"      It does the work of the model's ops from {layer['first_op']} on.")
        lines += [f"      Cause: {cause}." for cause in layer["causes"]]
        lines += [f"      Likewise {other['name']}" for other in others]
    lines = ["  At fault, worst first:", *lines] if lines else []
    if rest := sum(map(len, list(alike.values())[FAULTS_SHOWN:])):
        lines.append(f"    and {rest} more, which --layers marks with *")
    costly = [own for own in layers if (own["effect_db"] or EXACT_DB) < ROUNDING_DB]
    if costly and not lines and not facts["layer_remarks"]:
        ranked = sorted(costly, key=lambda own: own["effect_db"])[:RANKED]
        lines = ["  The layers that cost the output most:"]
        lines += [f"    {own['name']} ({own['op']}): {own['effect_db']} dB" for own in ranked]
    if layers:
        total = len(layers) + facts["unmatched"]
        lines.append(f"  {facts['unmatched']} of the file's {total} tensors could not be matched.")
    return lines + [f"  {remark}" for remark in facts["layer_remarks"]]
