"""Searches for a quantised file that has the quality asked for, and proves it by converting again.

It calibrates on half of the samples and judges on the others. It first keeps the worst layers of an
int8 file in float. Where that is not enough, it tries the schemes that round less.
"""

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.arrays import Array, is_inexact
from lockstep.backends import litert, registry
from lockstep.backends.layers.matching import plain_name
from lockstep.backends.tflite import INT16_OPS
from lockstep.check.request import CANDIDATE
from lockstep.compare.quality import USUAL_SNR, Quality, Thresholds
from lockstep.compare.tolerance import ANY_FINITE
from lockstep.comparison import Comparison
from lockstep.console import plural
from lockstep.diagnose import layers
from lockstep.diagnose.layers import Layer
from lockstep.engine import messages
from lockstep.engine.judged import Judged
from lockstep.engine.quantised import for_calibration
from lockstep.engine.runners import Runners
from lockstep.errors import UsageError
from lockstep.model_source import Source
from lockstep.outcome import Failure
from lockstep.record.folders import replace_bytes

NAME = "remedy"
SECONDS = 600.0

_LADDERS = {
    "int8": ("int8", "dynamic", "float16"),
    "int16 activations": ("int16", "dynamic", "float16"),
    "dynamic range": ("dynamic", "float16"),
    "float16 weights": ("float16",),
}
_DESCRIPTIONS = {
    "int8": "int8",
    "int16": "int16 activations",
    "dynamic": "dynamic range: int8 weights, with every layer's activations in float",
    "float16": "float16 weights",
}

_SAME_TYPES = (
    "Its inputs and outputs have the candidate's types. Read their scales and zero points from the "
    "new file."
)
_ONLY_INTEGERS = (
    "Dynamic range and float16 were not tried, as they cannot keep the candidate's integer inputs "
    "and outputs. Convert a candidate with float ones to try those."
)

_SEARCH_SHARE = 0.6
"""Of the time. The rest is for the other schemes."""

_STALLED_DB, _MOST_ROUNDS, _MOST_PRUNED = 1.0, 12, 8


@dataclass
class Attempt:
    scheme: str
    kept: Sequence[Layer] = ()
    problem: str = ""
    quality: Quality | None = None
    file: bytes = field(default=b"", repr=False)
    int8_share: float = 0.0
    denylist: Sequence[str] = ()
    notes: Sequence[str] = ()
    report: layers.LayerReport | None = None

    @property
    def passes(self) -> bool:
        return bool(self.quality and not self.quality.shortfalls() and not self.quality.doubts())

    @property
    def snr(self) -> float:
        return self.quality.snr if self.quality else -1000.0

    @property
    def edge_types(self) -> tuple[list[str], list[str]]:
        return litert.Contents(self.file, None).edge_types if self.file else ([], [])

    @property
    def names(self) -> list[str]:
        tensors = self.denylist or [name for layer in self.kept for name in layer.keep_float]
        return list(dict.fromkeys(plain_name(name.partition(";")[0]) for name in tensors))

    def __str__(self) -> str:
        kept = f", with {plural(len(self.names), 'layer')} in float" * bool(self.kept)
        return _DESCRIPTIONS[self.scheme] + kept

    def figures(self) -> str:
        count = len(self.file)
        size = f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"
        share = f"{self.int8_share:.0%} of the weights in int8"
        return self.problem or f"{self.quality}; {size}, {share}"

    def to_json(self) -> dict[str, Any]:
        return {
            "scheme": self.scheme,
            "keep_float": self.names,
            "passes": self.passes,
            "problem": self.problem,
            **(self.quality.to_json() if self.quality else {}),
            "bytes": len(self.file),
            "int8_share": self.int8_share,
        }


@dataclass
class Remedy:
    before: Attempt
    attempts: list[Attempt]
    chosen: Attempt | None
    path: Path
    code: str
    counts: tuple[int, int]
    """Of the samples that it calibrated on, and judged on."""
    out_of_time: bool

    def to_json(self) -> dict[str, Any]:
        return {
            "file": str(self.path) if self.chosen else None,
            "before": self.before.to_json(),
            "after": self.chosen and self.chosen.to_json(),
            "code": self.code,
            "attempts": [attempt.to_json() for attempt in self.attempts],
            "out_of_time": self.out_of_time,
        }

    def __str__(self) -> str:
        chosen, late = self.chosen, " It ran out of --remedy_seconds." * self.out_of_time
        lines = [f"Remedy: {chosen}." if chosen else f"No remedy has the quality asked for.{late}"]
        lines += [f"    {name}" for name in (chosen.names if chosen else ())][:20]
        lines.append(f"  Before:  {self.before.figures()}")
        lines += [f"  After:   {chosen.figures()}"] if chosen else []
        best = {a.scheme: a for a in sorted(self.attempts, key=lambda attempt: attempt.snr)}
        others = (a for a in best.values() if not chosen or a.scheme != chosen.scheme)
        lines += [f"  Also tried:  {attempt}: {attempt.figures()}" for attempt in others]
        calibrated, judged = self.counts
        lines.append(
            f"  Judged on {plural(judged, 'sample')}, and calibrated on {calibrated} others."
        )
        if any(self.before.edge_types):
            lines.append(f"  {_SAME_TYPES if chosen else _ONLY_INTEGERS}")
        if chosen:
            lines += [f"  Note: {note}." for note in chosen.notes if "converted for" in note]
            lines += [f"  Wrote {self.path}. These lines make it:", ""]
            lines += [f"    {line}" for line in self.code.splitlines()]
        return "\n".join(lines)


class _Search:
    def __init__(
        self,
        samples: Sequence[tuple[Comparison, Array | None]],
        thresholds: Thresholds,
        seconds: float,
        progress: Callable[..., None],
    ) -> None:
        self.calibration = for_calibration([own.call.args for own, _ in samples[::2]])
        self.judged, self._thresholds, self._progress = samples[1::2], thresholds, progress
        self._start, self._seconds = time.monotonic(), seconds
        self.attempts: list[Attempt] = []
        self.edge_types: tuple[list[str], list[str]] = [], []
        """The candidate's quantised inputs and outputs, which an app's code depends on."""

    def has_time(self, share: float = 1.0) -> bool:
        return time.monotonic() - self._start < share * self._seconds

    def measure(self, attempt: Attempt, runners: Runners, backend: str) -> list[Judged]:
        """Fills in the attempt. Returns its comparisons, the worst first."""
        quality, scored = Quality(self._thresholds), []
        for number, (first, labels) in enumerate(self.judged):
            call = dataclasses.replace(first.call, calibration=self.calibration)
            outcome = first.outcomes.get(backend) or runners.run(call, [backend]).outcomes[backend]
            outcomes = {first.reference: first.outcomes[first.reference], backend: outcome}
            comparison = Judged(runners, call, outcomes, [[ANY_FINITE]])
            if stage := comparison.stage(backend):
                attempt.problem = f"it fails at {stage}. {messages.one_line(comparison, backend)}"
                return []
            expected, actual = map(comparison.results, outcomes)
            noise = 0.0
            for path in (path for path in actual if is_inexact(expected[path].dtype)):
                own = labels if quality.has_metrics(path) else None
                noise += quality.add(path, expected[path], actual[path], own)["snr"]
            scored.append((-noise, number, comparison))
        answer = runners.backend(backend).inspect([call], {"question": "contents"})
        if isinstance(answer, Failure):
            attempt.problem = answer.summary
            return []
        attempt.quality, attempt.notes = quality, outcome.notes
        attempt.file = answer[1][0].tobytes()
        attempt.int8_share, attempt.denylist = answer[0]["int8_share"], answer[0]["denylist"]
        return [comparison for *_, comparison in sorted(scored)]

    def attempt(
        self, scheme: str, kept: Sequence[Layer] = (), look_inside: bool = False
    ) -> Attempt:
        attempt, first = Attempt(scheme, kept), self.judged[0][0]
        self._progress(f"remedy: converting to {attempt}")
        names = list(dict.fromkeys(name for layer in kept for name in layer.keep_float))
        settings = first.runners.settings
        spec = registry.spec_of("tflite", settings).with_options(quantize=scheme, keep_float=names)
        spec = spec.with_options(**_edge_options(self.edge_types))
        specs = [first.runners.backends[first.reference], dataclasses.replace(spec, name=NAME)]
        runners = Runners(dataclasses.replace(settings, audit=False), specs)
        try:
            worst = self.measure(attempt, runners, NAME)
            if worst and attempt.edge_types != self.edge_types:
                worst, attempt.quality = [], None
                attempt.problem = "the converter would change the types of its inputs or outputs"
            self._progress(f"remedy: {attempt.figures()}")
            if worst and look_inside and not attempt.passes:
                attempt.report = layers.analyse(worst, NAME, True, self._bar(attempt))
        finally:
            runners.backend(NAME).client.stop()
        self.attempts.append(attempt)
        return attempt

    def _bar(self, attempt: Attempt) -> float:
        """Where another metric falls short, the noise must fall below what it is now."""
        assert attempt.quality
        return max(self._thresholds.bar(attempt.quality.weakest), attempt.snr + 3)

    def with_layers_in_float(self) -> Attempt:
        attempt = first = self.attempt("int8", (), look_inside=True)
        stalled = 0
        for _ in range(_MOST_ROUNDS):
            if not attempt.report or not self.has_time(_SEARCH_SHARE):
                break
            if not (more := self._worst_layers(attempt)):
                break
            before, attempt = attempt, self.attempt("int8", [*attempt.kept, *more], True)
            stalled = stalled + 1 if attempt.snr < before.snr + _STALLED_DB else 0
            if stalled == 3 or attempt.int8_share < first.int8_share / 2:
                break
        # Later rounds may have made an earlier choice needless.
        for layer in attempt.kept[::-1][:_MOST_PRUNED] if len(attempt.kept) > 1 else ():
            rest = [other for other in attempt.kept if other is not layer]
            if attempt.passes and rest and self.has_time():
                fewer = self.attempt("int8", rest)
                attempt = fewer if fewer.passes else attempt
        return attempt

    def _worst_layers(self, attempt: Attempt) -> list[Layer]:
        """As few as leave the others' errors below the bar."""
        assert attempt.report
        kept = {name for layer in attempt.kept for name in layer.keep_float}
        open_ = [layer for layer in attempt.report.layers if set(layer.keep_float) - kept]
        open_.sort(key=lambda layer: layer.effect)
        allowed, more = 10 ** (-self._bar(attempt) / 10), list[Layer]()
        while open_ and (not more or sum(layer.effect for layer in open_) > allowed):
            more.append(open_.pop())
        return more


def find_remedy(
    samples: Sequence[tuple[Comparison, Array | None]],
    thresholds: Thresholds,
    path: Path,
    seconds: float,
    progress: Callable[..., None],
) -> Remedy | str:
    """`samples` are the candidate's comparisons, with their labels. Returns why not, as text."""
    first = samples[0][0]
    graph, scheme = first.call.program, first.outcomes[CANDIDATE].scheme
    if not graph.source or not graph.has_ops or graph.written:
        return (
            "No remedy was looked for. That needs a SavedModel's signature, a Keras file or a "
            "frozen graph to convert, which updates no variable."
        )
    if len(samples) < 2:
        raise UsageError(
            "--remedy needs two samples or more: some to calibrate, and some to judge."
        )
    bars = {name: max(bar, USUAL_SNR) for name, bar in thresholds.bars.items()}
    search = _Search(samples, dataclasses.replace(thresholds, bars=bars), seconds, progress)
    search.measure(before := Attempt(_LADDERS[scheme][0]), first.runners, CANDIDATE)
    chosen, search.edge_types = None, before.edge_types
    # The schemes that round less have only float inputs and outputs.
    for name in _LADDERS[scheme][: 1 if any(search.edge_types) else None]:
        if search.has_time() and not (chosen and chosen.int8_share > before.int8_share / 2):
            attempt = search.with_layers_in_float() if name == "int8" else search.attempt(name)
            if attempt.passes and not (chosen and len(chosen.file) < len(attempt.file)):
                chosen = attempt
    code = _code(graph.source, chosen, path) if chosen else ""
    if chosen:
        replace_bytes(path, chosen.file)
    counts = len(search.calibration), len(search.judged)
    return Remedy(before, search.attempts, chosen, path, code, counts, not search.has_time())


def _edge_options(types: tuple[list[str], list[str]]) -> dict[str, str]:
    return {
        f"{side}_type": own[0] for side, own in zip(("input", "output"), types, strict=True) if own
    }


def _code(source: Source, attempt: Attempt, path: Path) -> str:
    if source.kind == "saved_model":
        call = f"from_saved_model({source.path!r}, [{source.signature!r}], {set(source.tags)!r})"
        lines = [f"converter = tf.lite.TFLiteConverter.{call}"]
    elif source.kind == "frozen_graph":
        call = f"from_frozen_graph({source.path!r}, {[*source.inputs]}, {[*source.outputs]})"
        lines = [f"converter = tf.compat.v1.lite.TFLiteConverter.{call}"]
    else:
        lines = [f"model = {source.kind}.models.load_model({source.path!r})"]
        lines.append("converter = tf.lite.TFLiteConverter.from_keras_model(model)")
    lines.append("converter.optimizations = [tf.lite.Optimize.DEFAULT]")
    if attempt.scheme == "float16":
        lines.append("converter.target_spec.supported_types = [tf.float16]")
    if attempt.scheme == "int16":
        lines.append(f"converter.target_spec.supported_ops |= {{tf.lite.OpsSet.{INT16_OPS}}}")
    if attempt.scheme in ("int8", "int16"):
        lines.append("converter.representative_dataset = samples  # Your generator of inputs.")
    made, edges = "converter.convert()", _edge_options(attempt.edge_types).items()
    if attempt.denylist:
        lines += ["keep_float = [", *(f"    {name!r}," for name in attempt.denylist), "]"]
    if not attempt.denylist:
        lines += [f"converter.inference_{name} = tf.{kind}" for name, kind in edges]
    elif edges:  # QuantizationDebugger can only write a file with float inputs and outputs.
        types = "".join(f", {name.replace('_', '_data_')}=tf.{kind}" for name, kind in edges)
        lines.insert(0, "from tensorflow.lite.python.convert import mlir_quantize")
        lines.append("converter._experimental_calibrate_only = True")
        made = f"mlir_quantize(converter.convert(), denylisted_nodes=keep_float{types})"
    else:
        lines += [
            "options = tf.lite.experimental.QuantizationDebugOptions(denylisted_nodes=keep_float)",
            "debugger = tf.lite.experimental.QuantizationDebugger(",
            "    converter=converter, debug_dataset=samples, debug_options=options",
            ")",
        ]
        made = "debugger.get_nondebug_quantized_model()"
    return "\n".join([*lines, f"open({str(path)!r}, 'wb').write({made})"])
