"""Searches for a quantised file that has the quality asked for, and proves it by converting again.

It first keeps as few layers in float as it can. Where that is not enough, it tries the schemes that
round less. A scheme that calibrates does so on half of the samples, and is judged on the others.
"""

import dataclasses
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep import console
from lockstep.arrays import Array
from lockstep.backends import registry
from lockstep.check import converters
from lockstep.check.candidates import CANDIDATE
from lockstep.check.converters import Converter
from lockstep.check.file_limits import shipped_facts
from lockstep.check.pooled_quality import PooledQuality, add_sample
from lockstep.compare.quality import MOST_SNR, SNR, USUAL_SNR, Quality
from lockstep.compare.tolerance import ANY_FINITE
from lockstep.comparison import Comparison
from lockstep.console import plural
from lockstep.diagnose import layers
from lockstep.diagnose.layers import Layer
from lockstep.engine import messages
from lockstep.engine.judged import Judged
from lockstep.engine.own_file import OwnFile, own_file
from lockstep.engine.quantised import for_calibration
from lockstep.engine.runners import Run, Runners
from lockstep.engine.views import View
from lockstep.errors import UsageError
from lockstep.judge.suspects import computes_in_float16
from lockstep.layers.matching import plain_name
from lockstep.outcome import Failure
from lockstep.record import shipped_files
from lockstep.session import Session

NAME = "remedy"
SECONDS = 600.0

_DESCRIPTIONS = {
    "int8": "int8",
    "int16": "int16 activations",
    "dynamic": "dynamic range: int8 weights, with every layer's activations in float",
    "float16": "float16",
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

_STALLED_DB, _MOST_ROUNDS, _MOST_PRUNED, _NAMES_SHOWN = 1.0, 12, 16, 20


@dataclass
class Attempt:
    scheme: str
    kept: Sequence[str] = ()
    """The names that the converter's option gets."""
    problem: str = ""
    quality: Quality | None = None
    file: OwnFile | None = None
    size: int = 0
    int8_share: float = 0.0
    edge_types: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    """Of its quantised inputs and outputs, which an app's code depends on."""
    notes: Sequence[str] = ()
    report: layers.LayerReport | None = None

    @property
    def passes(self) -> bool:
        return bool(self.quality and not self.quality.shortfalls() and not self.quality.doubts())

    @property
    def snr(self) -> float:
        return self.quality.snr if self.quality else -1000.0

    @property
    def names(self) -> list[str]:
        tensors = (self.file and self.file.keep_float) or self.kept
        return list(dict.fromkeys(plain_name(name.partition(";")[0]) for name in tensors))

    def __str__(self) -> str:
        kept = f", with {plural(len(self.names), 'layer')} in float" * bool(self.kept)
        return _DESCRIPTIONS[self.scheme] + kept

    def figures(self) -> str:
        share = f", {self.int8_share:.0%} of the weights in int8" * (self.scheme != "float16")
        return self.problem or f"{self.quality}; {console.size(self.size)}{share}"

    def to_json(self) -> dict[str, Any]:
        return {
            "scheme": self.scheme,
            "keep_float": self.names,
            "passes": self.passes,
            "problem": self.problem,
            **(self.quality.to_json() if self.quality else {}),
            "bytes": self.size,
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
        names = chosen.names if chosen else []
        lines += [f"    {name}" for name in names[:_NAMES_SHOWN]]
        if more := names[_NAMES_SHOWN:]:
            lines.append(f"    and {len(more)} more, which keep_float lists below")
        lines.append(f"  Before:  {self.before.figures()}")
        lines += [f"  After:   {chosen.figures()}"] if chosen else []
        best = {a.scheme: a for a in sorted(self.attempts, key=lambda attempt: attempt.snr)}
        others = (a for a in best.values() if not chosen or a.scheme != chosen.scheme)
        lines += [f"  Also tried:  {attempt}: {attempt.figures()}" for attempt in others]
        calibrated, judged = self.counts
        others_used = f", and calibrated on {calibrated} others" * bool(calibrated)
        lines.append(f"  Judged on {plural(judged, 'sample')}{others_used}.")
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
        pool: PooledQuality,
        converter: Converter,
        seconds: float,
        progress: Callable[..., None],
    ) -> None:
        first, limits = samples[0][0], pool.quality.thresholds
        self.ladder = converter.ladders[first.outcomes[CANDIDATE].scheme]
        self.calibration, self.judged = list[tuple[Array, ...]](), samples
        if self.ladder[0] in ("int8", "int16"):
            self.calibration = for_calibration([own.call.args for own, _ in samples[::2]])
            self.judged = samples[1::2]
        bars = {
            path: bar if pool.quality.is_settled(path) else max(bar, USUAL_SNR)
            for path, bar in limits.bars.items()
        }
        self._thresholds, self._after = dataclasses.replace(limits, bars=bars), pool.after
        self._converter, self._progress = converter, progress
        self._start, self._seconds = time.monotonic(), seconds
        self.attempts: list[Attempt] = []
        self.before = Attempt(self.ladder[0])
        self._measure(self.before, first.runners, CANDIDATE)

    def has_time(self, share: float = 1.0) -> bool:
        return time.monotonic() - self._start < share * self._seconds

    def _run(self, attempt: Attempt, first: Run, runners: Runners, backend: str) -> Run | str:
        """A float16 file gives what a device would, which computes in the stated types."""
        call = dataclasses.replace(first.call, calibration=self.calibration)
        reference = first.outcomes[first.reference]
        outcome = first.outcomes.get(backend) or runners.fitted(
            backend, call, runners.run(call, [backend]).outcomes[backend], reference
        )
        if failure := outcome.failure:
            return f"it fails at {failure.stage}. {failure.summary}"
        if isinstance(file := attempt.file or own_file(runners, call, backend), str):
            return file
        attempt.file, attempt.notes = file, outcome.notes
        outcomes, limits = (
            {first.reference: reference, backend: outcome},
            {backend: self._thresholds},
        )
        run = Run(runners, call, outcomes, [[ANY_FINITE]], quality=limits, pack=first.pack)
        if computes_in_float16(file.binding.program):
            if isinstance(stated := file.as_stated(run), Failure):
                return f"it cannot be computed in float16. {stated.summary}"
            outcomes[backend] = dataclasses.replace(outcome, outputs=tuple(stated))
        return run

    def _measure(self, attempt: Attempt, runners: Runners, backend: str) -> list[Run]:
        """Fills in the attempt. Returns its runs, the worst first."""
        quality, scored = Quality(self._thresholds), []
        for number, (first, labels) in enumerate(self.judged):
            if isinstance(run := self._run(attempt, first, runners, backend), str):
                attempt.problem = run
                return []
            if (judged := Judged.of(run)).stage(backend):
                attempt.problem = f"it fails. {messages.one_line(judged, backend)}"
                return [run]
            view = View(run, self._thresholds, self._after)
            expected, actual = map(view.on, run.outcomes)
            scores = add_sample(quality, expected, actual, labels, bool(self._after)).values()
            scored.append((-sum(own.get(SNR, 0) for own in scores), number, run))
        assert attempt.file
        attempt.quality, attempt.size = quality, shipped_files.size_of(attempt.file.path)
        attempt.int8_share, attempt.edge_types = self._converter.contents(attempt.file.path)
        return [run for *_, run in sorted(scored)]

    def attempt(self, scheme: str, kept: Sequence[str] = (), look_inside: bool = False) -> Attempt:
        attempt, first = Attempt(scheme, kept), self.judged[0][0]
        self._progress(f"remedy: converting to {attempt}")
        settings = dataclasses.replace(first.runners.settings, audit=False)
        options = self._converter.options(self.before.file)
        spec = registry.spec_of(self._converter.backend, settings)
        spec = spec.with_options(quantize=scheme, keep_float=list(kept), **options)
        specs = [first.runners.backends[first.reference], dataclasses.replace(spec, name=NAME)]
        runners = Runners(settings, specs)
        try:
            worst = self._measure(attempt, runners, NAME)
            if attempt.quality and attempt.edge_types != self.before.edge_types:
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
        if not ((quality := attempt.quality) and quality.paths):
            return USUAL_SNR if attempt.problem else MOST_SNR
        return max(quality.bar(quality.weakest), attempt.snr + 3)

    def with_layers_in_float(self, scheme: str) -> Attempt:
        attempt = first = self.attempt(scheme, (), look_inside=True)
        stalled, groups = 0, list[Sequence[str]]()
        for _ in range(_MOST_ROUNDS):
            if not attempt.report or not self.has_time(_SEARCH_SHARE):
                break
            if not (more := self._worst_layers(attempt)):
                break
            before, attempt = attempt, self.attempt(scheme, _joined(groups := groups + more), True)
            stalled = stalled + 1 if attempt.snr < before.snr + _STALLED_DB else 0
            if stalled == 3 or attempt.int8_share < first.int8_share / 2:
                break
        # Later rounds may have made an earlier choice needless.
        for group in groups[::-1][:_MOST_PRUNED]:
            rest = [other for other in groups if other is not group]
            if attempt.passes and rest and self.has_time():
                if (fewer := self.attempt(scheme, _joined(rest))).passes:
                    attempt, groups = fewer, rest
        return attempt

    def _worst_layers(self, attempt: Attempt) -> list[Sequence[str]]:
        """As few as leave the others' errors below the bar. Each is the names that keep it."""
        assert attempt.report
        names = functools.partial(self._converter.names, attempt.scheme)
        open_ = [own for own in attempt.report.layers if set(names(own)) - set(attempt.kept)]
        open_.sort(key=lambda layer: layer.effect)
        allowed, more = 10 ** (-self._bar(attempt) / 10), list[Layer]()
        while open_ and (not more or sum(layer.effect for layer in open_) > allowed):
            more.append(open_.pop())
        return [*map(names, more)]


def _joined(groups: Sequence[Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group))


def check_it_applies(session: Session, functions: Sequence[str]) -> None:
    """Raises `UsageError` before any sample runs."""
    if len(functions) > 1:
        raise UsageError(
            f"--remedy is for one function. Pick with --functions: {', '.join(functions)}."
        )
    binding, path = (
        session.model.signature(functions[0]),
        Path(session.backends[CANDIDATE].options["file"]),
    )
    if not (binding and converters.converter_for(binding.program, path)):
        raise UsageError(
            "--remedy converts the model again. A .tflite candidate needs a SavedModel, a Keras "
            "file or a frozen graph that updates no variable, and an .onnx one a float .onnx file."
        )
    if (facts := shipped_facts(session, binding, CANDIDATE)) and not facts.get("scheme"):
        raise UsageError(
            f"--remedy is for a quantised or float16 candidate, and {path} is neither."
        )


def find_remedy(
    samples: Sequence[tuple[Comparison, Array | None]],
    pool: PooledQuality,
    path: Path,
    seconds: float,
    progress: Callable[..., None],
) -> Remedy:
    """`samples` are the first runs of the reference, with their labels."""
    first = samples[0][0]
    candidate = Path(first.runners.backends[CANDIDATE].options["file"])
    converter = converters.converter_for(first.call.program, candidate)
    assert converter
    if len(samples) < 2 and first.outcomes[CANDIDATE].scheme.startswith(("int8", "int16")):
        raise UsageError(
            "--remedy needs two samples or more: some to calibrate, and some to judge."
        )
    search, chosen, code = _Search(samples, pool, converter, seconds, progress), None, ""
    before = search.before
    # The schemes that round less have only float inputs and outputs.
    for name in search.ladder[: 1 if any(before.edge_types) else None]:
        if search.has_time() and not (chosen and chosen.int8_share > before.int8_share / 2):
            keeps = name in converter.keeps_layers
            attempt = search.with_layers_in_float(name) if keeps else search.attempt(name)
            if attempt.passes and not (chosen and chosen.size < attempt.size):
                chosen = attempt
    if chosen and chosen.file:
        code = converter.code(chosen.scheme, chosen.file, path)
        converter.write(chosen.file.path, path)
    counts = len(search.calibration), len(search.judged)
    return Remedy(before, search.attempts, chosen, path, code, counts, not search.has_time())
