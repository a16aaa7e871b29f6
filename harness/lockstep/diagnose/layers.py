"""Names the layers of a `.tflite` or an `.onnx` file that are at fault."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lockstep import console
from lockstep.arrays import Array
from lockstep.backends.layers.causes import Cause, Kind
from lockstep.backends.layers.matching import EXACT_DB, decibels, plain_name, powers
from lockstep.backends.wire import Message
from lockstep.compare.quality import USUAL_SNR
from lockstep.diagnose.layer_values import layer_values
from lockstep.engine.runners import Run
from lockstep.outcome import Failure

MAX_SAMPLES, VALUES = 8, 4_000_000
"""It takes samples until their layers hold this many values."""

ROUNDING_DB = 100.0
"""A float layer whose own signal-to-noise ratio is above this only rounds."""

FAULTS_SHOWN = 8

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
    keep_float: list[str]
    first_op: str = ""
    """The first of the model's ops that it does the work of."""
    range_from: Any = None
    """The key of the next layer, if this one has been given that one's range."""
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


def _reference_values(comparison: Run) -> tuple[Message, list[Array]] | str:
    runners, call, reference = comparison.runners, comparison.call, comparison.reference
    if not call.program.has_ops:
        found = runners.backend(reference).inspect([call], {"question": "values"})
    else:
        found = runners.source(reference).on_values(layer_values, call)
    return found.summary if isinstance(found, Failure) else found


def analyse(
    comparisons: Sequence[Run],
    backend: str,
    fails: bool,
    bar: float | None = None,
    only_weights: bool = False,
) -> LayerReport:
    """Takes the samples that show the fault best first. `bar` is a quantised file's, in dB.

    With `only_weights`, the effects of layers whose weights are right are not measured.
    """
    report, layers, values = LayerReport(), dict[Any, Layer](), 0
    totals, accelerator = list[Array](), ""
    for comparison in comparisons[:MAX_SAMPLES]:
        call = comparison.call
        if call.program is not comparisons[0].call.program or values > VALUES:
            break
        if isinstance(found := _reference_values(comparison), str):
            return LayerReport(why_not=f"The reference cannot be run op by op: {found}")
        facts, arrays = found
        nodes = [value.pop("node", None) for value in facts["values"]]
        question = {"question": "layers", "values": facts["values"], "outputs": facts["outputs"]}
        question["only_weights"] = only_weights
        answer = comparison.runners.backend(backend).inspect([call], question, arrays)
        if isinstance(answer, Failure):
            return LayerReport(why_not=f"The file cannot be run op by op. {answer.summary}")
        reply, pairs = answer[0], zip(arrays, facts["values"], strict=True)
        values += sum(array.size for array, value in pairs if not value["is_weight"])
        for row in reply["layers"]:
            name, node = facts["values"][row["reference"]]["name"], nodes[row["reference"]]
            site = (node[2] or call.program.sites.get(node[:2])) if node else None
            source, code = (str(site), site.code) if site else (None, None)
            own = Layer(
                plain_name(name),
                row["op"],
                row["tensor"],
                source,
                code,
                row["ops"] - 1,
                row["keep_float"],
            )
            own.first_op = plain_name(facts["values"][row["first"]]["name"])
            own.range_from = row["range_from"]
            # Later samples count only where they confirm the first one's match.
            if not totals:
                layers[row["key"], row["reference"]] = own
            if layer := layers.get((row["key"], row["reference"])):
                layer.sums += row["signal"], row["noise"], row["local_noise"]
                layer.effects += [np.array(row["effects"])] if "effects" in row else []
                layer.causes = layer.causes or [*map(Cause.from_json, row.get("causes", []))]
        report.unmatched = report.unmatched if totals else reply["unmatched"]
        accelerator = reply["accelerator"]
        sides = (comparison.outcomes[name].outputs for name in (comparison.reference, backend))
        whole = np.transpose([_powers(a, b) for a, b in zip(*sides, strict=True)])
        totals.append(np.array([*whole, reply["op_by_op"], reply["plain"]]))
    with np.errstate(all="ignore"):
        signal, *noises = np.mean(totals, 0)
        signal = np.where(signal > 0, signal, 1)
        error, apart, plain = (float(np.max(noise / signal)) for noise in noises)
        for layer in layers.values():
            layer.effect = float(np.max(np.mean(layer.effects, 0) / signal)) if layer.effects else 0
    report.layers = list(layers.values())
    # An effect far above the file's whole error is undone by another layer, as a converter may do.
    wrong = (own for own in report.layers if error / _LEAST_SHARE < own.effect < 4 * error)
    report.wrong = [own for own in wrong if any(cause.is_far_off for cause in own.causes)]
    report.wrong.sort(key=lambda layer: -layer.effect)
    if fails:
        report.at_fault = [*dict.fromkeys([*report.wrong, *_at_fault(report.layers, error, bar)])]
        _add_range_sources(report.at_fault, {key: layer for (key, _), layer in layers.items()})
        report.remarks = _remarks(report, accelerator, error, apart, plain)
    for layer in report.layers:
        layer.causes = layer.causes if layer in (*report.at_fault, *report.wrong) else []
    return report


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
    return [layer for layer in wrong if layer.effect >= max(least, min(error, 1) / _LEAST_SHARE)]


def _add_range_sources(at_fault: list[Layer], by_key: dict[Any, Layer]) -> None:
    """The converter gives an addition's range to its inputs. So a mask spoils the layer before."""
    for layer in list(at_fault):
        if (source := by_key.get(layer.range_from)) and source not in at_fault:
            shares = f"the converter gives the same one to {layer.name}"
            source.causes = [
                Cause(Kind.OUTLIERS, f"its own values need a wide range, and {shares}")
            ]
            at_fault.insert(at_fault.index(layer) + 1, source)


def _remarks(
    report: LayerReport, accelerator: str, error: float, apart: float, plain: float
) -> list[str]:
    """The errors are the whole file's, its ops' run apart, and the file's on plain kernels."""
    if 10 * plain < error:
        how = ", and only when the ops run together" * (10 * apart < error)
        without = f"Without that, the SNR is {decibels(1, plain):.1f} dB."
        return [f"The fault shows only with {accelerator}{how}. {without}"]
    if not report.at_fault:
        return ["No single layer is at fault: the error is spread over many."]
    return []


def table_lines(facts: dict[str, Any]) -> list[str]:
    """`facts` is a report as JSON."""
    rows = [("#", "layer", "op", "built up", "own", "effect")]
    for place, layer in enumerate(facts["layers"]):
        figures = (layer[key] for key in ("snr_db", "local_snr_db", "effect_db"))
        shown = ("" if n is None else "exact" if n >= EXACT_DB else f"{n:.1f}" for n in figures)
        mark = " *" * (place in facts["at_fault_places"])
        rows.append((f"{place + 1}{mark}", layer["name"], layer["op"], *shown))  # type: ignore[arg-type]
    return [
        *console.table(rows, indent=2),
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
    if layers:
        total = len(layers) + facts["unmatched"]
        lines.append(f"  {facts['unmatched']} of the file's {total} tensors could not be matched.")
    return lines + [f"  {remark}" for remark in facts["layer_remarks"]]
