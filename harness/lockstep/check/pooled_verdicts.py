"""Judges a function's files on all its samples together, and looks at their layers."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

from lockstep.check.pooled_quality import PooledQuality
from lockstep.check.request import CheckRequest
from lockstep.check.result import CheckResult, Tally
from lockstep.check.searching import doubt_about
from lockstep.compare.parts import SLIGHT
from lockstep.comparison import Comparison
from lockstep.diagnose import layers
from lockstep.engine import quantised
from lockstep.engine.own_file import OwnFile, own_file
from lockstep.engine.runners import Run
from lockstep.engine.views import View
from lockstep.ir import rules
from lockstep.ir.ops import Role
from lockstep.ir.program import Program
from lockstep.outcome import Stage

FOR_BARS = 16
"""How many of the first samples a fair bar is worked out from."""

SLIGHT_DB = 1.0


_LATE = (
    "No layer is named. The first call passes, and only it can be run layer by layer. Look at how "
    "the file updates its variables."
)


def _feeds_back(program: Program) -> str:
    """Why a low SNR may be no fault, if the program decodes step by step."""
    loops = (op for op in program.ops() if op.role in (Role.LOOP, Role.REPEAT))
    inside = (op for loop in loops for block in loop.regions for op in block.ops())
    if not (op := next((op for op in inside if op.rule in (rules.ARGMAX, rules.TOP_K)), None)):
        return ""
    return (
        f"its SNR is low, but {program.describe_op(op.name)} chooses inside a loop, where one "
        "flipped near-tie changes all that follows. Judge what it decodes, with --after and "
        "--min_match, or state --min_snr."
    )


class PooledVerdicts:
    def __init__(
        self,
        request: CheckRequest,
        result: CheckResult,
        function: str,
        pools: Mapping[str, PooledQuality],
        first: Sequence[Comparison],
        progress: Callable[..., None],
    ) -> None:
        self._request, self._result, self._function = request, result, function
        self._pools, self._first, self._progress = pools, first, progress

    def judge(self, name: str, tally: Tally) -> None:
        if not (pool := self._pools.get(name)):
            return
        quality, session = pool.quality, self._result.session
        pack = self._request.pack
        pool.check_measured(pack.manifest["is_whole"] if pack else not self._request.samples)
        tally.notes.update(pool.notes if tally.by_quality else {})
        if not tally.by_quality or not (quality.paths or pool.after):
            return
        wrong_layers = []
        if tally.scheme and quality.paths:
            self._progress(f"{self._function}: working out a fair bar for {name}")
            calls = pool.for_bars(self._first[:FOR_BARS])
            generated = self._result.seed is not None
            quantised.set_fair_bars(quality, name, calls, generated)
            wrong_layers = self._wrong_layers(pool)
            tally.notes[quantised.summary(quality, tally.scheme)] = None
        tally.sharpness = {p: quantised.sharpness(quality, p) for p in quality.paths}
        tally.warnings.update(dict.fromkeys(quantised.warnings_of(quality)))
        tally.worst_samples = pool.listing()
        tally.unknown = tally.unknown or next(iter(quality.doubts().values()), "")
        shortfalls = quality.shortfalls(tally.scheme)
        for path in self._silent(pool, {own.path for own in shortfalls}):
            shortfalls = [own for own in shortfalls if own.path != path]
            tally.unknown = (
                f"the generated inputs keep {path}, a probability, below {SLIGHT:g} on both sides, "
                "so its SNR says nothing. Give inputs that raise it, with --inputs."
            )
        if shortfalls and tally.scheme and not quality.thresholds.stated:
            doubt = doubt_about(pool.worst_samples()[0][0], self._result.seed)
            if doubt := doubt or _feeds_back(self._first[0].call.program):
                shortfalls, tally.unknown = [], doubt
        missed = [f"{own.path}: {own.text}" for own in shortfalls]
        if missed := missed + wrong_layers:
            lines = [
                f"Disagreements with {session.reference} in {self._function}, over all samples",
                "",
            ]
            lines += [f"  {name}   {text}" for text in missed]
            if self._result.seed is not None and tally.scheme:
                lines.append(
                    "  The inputs were generated. Confirm this on real ones, with --inputs."
                )
            label, run = pool.worst_samples()[0]
            file = own_file(run.runners, run.call, name)
            if isinstance(file, OwnFile) and (
                blame := layers.runtime_fault(View(run, quality.thresholds), file)
            ):
                lines.append(f"  {blame}")
            if pool.after:
                lines.append(f"  The worst sample: {label}")
            elif (worst := Comparison.of(run)).failed:
                self._progress(f"{self._function}: writing a bundle")
                filed = worst.file(f"check.{self._function}")
                lines += [f"  The worst sample, which the bundle holds: {label}", "", filed.ending]
                tally.fields = filed.cells[name]
            tally.stage, tally.message = Stage.MISMATCH, "\n".join(lines)
            self._result.messages.append(tally.message)

    def _silent(self, pool: PooledQuality, paths: Collection[str]) -> list[str]:
        """Those of these outputs that are a sigmoid's and stay near zero, as a detector's does on
        noise. The user's own metric or inputs decide whatever they show."""
        program, quality = self._first[0].call.program, pool.quality
        if not paths or self._result.seed is None or quality.thresholds.stated:
            return []
        makers = {name: node for node in program.main.nodes for name in node.outputs}
        found = []
        for path, name in zip(program.outputs, program.main.results, strict=True):
            while name in makers and makers[name].op.rule in (rules.RESHAPE, rules.TRANSPOSE):
                name = makers[name].inputs[0]
            peaks = [axis.most.max() for (own, *_), axis in quality.axes.items() if own == path]
            is_sigmoid = name in makers and makers[name].op.rule is rules.SIGMOID
            if path in paths and is_sigmoid and max(peaks, default=1) < SLIGHT:
                found.append(path)
        return found

    def _wrong_layers(self, pool: PooledQuality) -> list[str]:
        """A wrong weight can hide in the rounding of the other layers, and can lower the fair bar.
        So a file that meets its bar still gets a look at its layers. One that needs the margin for
        chance loses it, if its largest error is a wrong weight or a missing op."""
        quality = pool.quality
        if not quality.expected or quality.shortfalls():
            return []
        self._progress(f"{self._function}: comparing the layers of {pool.backend}")
        bars = {path: round(snr - SLIGHT_DB, 1) for path, snr in quality.expected.items()}
        bars = {path: bar for path, bar in bars.items() if quality.snr_of(path) < bar}
        samples = [comparison for _, comparison in pool.worst_samples()]
        if samples[0].call.program.written:  # The file's ops are run from its first variables.
            samples = [self._first[0]]
        report = layers.analyse(samples[:1], pool.backend, False, only_weights=True)
        if bars and report.may_be_wrong:  # Measuring every layer's effect takes far longer.
            report = layers.analyse(samples, pool.backend, True, max(bars.values()))
        if report.why_not and (bars or quantised.is_poor(quality)):
            quality.unknown = f"its weights could not be checked. {report.why_not.rstrip('.')}"
        if bars and report.proves_fault:
            bars = {**quality.thresholds.bars, **bars}
            quality.thresholds = dataclasses.replace(quality.thresholds, bars=bars)
        wrong = report.wrong or report.at_fault[: report.proves_fault]
        return [
            f"the layer {own.name} is wrong: {own.causes[0].text}"
            for own in wrong[: layers.FAULTS_SHOWN]
        ]

    def look_inside(self, name: str, tally: Tally, failing: Run | None) -> None:
        if tally.stage not in (None, Stage.MISMATCH) or not tally.compared:
            return
        self._progress(f"{self._function}: comparing the layers of {name}")
        samples: list[Run] = [
            comparison for comparison in self._first if name in comparison.verdicts
        ]
        if failing:
            samples = [failing]
        elif name in self._pools and self._pools[name].quality.paths:
            samples = [comparison for _, comparison in self._pools[name].worst_samples()]
        is_late = False
        if samples[0].call.program.written:  # The file's ops are run from its first variables.
            samples = [first := self._first[0]]
            limits = (
                {name: tally.quality.for_one_sample()} if tally.quality and tally.by_quality else {}
            )
            alone = dataclasses.replace(first, quality=limits, rules=()) if limits else first
            is_late = bool(tally.stage) and not alone.stage(name)
        quality = tally.quality if tally.scheme else None
        bar = max(quality.bar(quality.weakest), 0) if quality else 0.0 if tally.scheme else None
        report = layers.analyse(samples, name, bool(tally.stage) and not is_late, bar)
        report.remarks += [_LATE] * is_late
        tally.layers = report.to_json()
