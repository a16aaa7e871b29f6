"""Runs each sample of a model on each backend, and fills in a table of function by backend."""

import collections
import copy
import dataclasses
import itertools
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from lockstep.arrays import Array
from lockstep.backends import registry
from lockstep.backends.registry import BackendSpec
from lockstep.check import remedy, written_test
from lockstep.check import samples as sampling
from lockstep.check.coverage import Coverage
from lockstep.check.float16_range import Float16Range
from lockstep.check.labels import Labels
from lockstep.check.pooled_quality import PooledQuality
from lockstep.check.request import CANDIDATE, CheckRequest
from lockstep.check.result import CheckResult, Tally
from lockstep.check.samples import Sample, Samples
from lockstep.compare.quality import Thresholds
from lockstep.compare.tolerance import ANY_FINITE, Tolerance
from lockstep.comparison import Comparison
from lockstep.diagnose import layers, switches
from lockstep.engine import quantised
from lockstep.engine.runners import Run
from lockstep.errors import UsageError
from lockstep.outcome import Stage
from lockstep.run_state import run_state
from lockstep.session import Session
from lockstep.settings import Settings
from lockstep.sources import opening
from lockstep.sources.opening import settings_for

FOR_BARS, FOR_CALIBRATION, FOR_REMEDY = 16, 500, 400
KEPT_BYTES = 512 << 20
"""How many of the first samples stay in memory for each purpose, and their size at most."""

SLIGHT_DB = 1.0

_LATE = (
    "No layer is named. The first call passes, and only it can be run layer by layer. Look at how "
    "the file updates its variables."
)
_GENERATED = (
    "it was calibrated on generated inputs, whose ranges are not those of real ones. Pass --inputs"
)


def check(
    request: CheckRequest,
    settings: Settings,
    specs: Mapping[str, BackendSpec],
    progress: Callable[..., None],
    on_function: Callable[[CheckResult], None] = lambda _: None,
) -> CheckResult:
    """`on_function` gets the result so far, after each function."""
    seed = secrets.randbelow(10**6) if request.seed is None else request.seed
    tolerance = Tolerance(rtol=request.rtol, atol=request.atol)
    progress(f"loading {request.model if request.is_on_disk else 'the model'}")
    model, functions = sampling.open_model(request)
    settings = settings_for(settings, [model], functions)
    selected = () if request.has_candidate else registry.selected_names(settings)
    session = Session(model, [*specs.values(), *selected], tolerances=tolerance, settings=settings)
    progress("choosing inputs")
    samples, left_out = sampling.plan_samples(session, functions, request, seed)
    samples, inputs = sampling.for_candidate(samples, request), request.inputs
    result = CheckResult(session, seed if inputs is None else None, left_out)
    if request.pack:
        result.seed, inputs = request.pack.manifest["seed"], request.pack.manifest["inputs_from"]
    elif result.seed is not None:
        progress(f"generating inputs with --seed={seed}")
    source = model.functions[functions[0]].source
    if source and source.kind == "frozen_graph" and not request.output_names:
        result.guesses.append(f"Outputs: {', '.join(source.outputs)} (see --output_names).")
    if request.remedy and len(samples) > 1:
        raise UsageError(
            f"--remedy is for one function. Pick with --functions: {', '.join(samples)}."
        )
    labels = None if request.labels is None else Labels(request.labels, inputs)
    kept: dict[str, list[Sample]] = {}
    for function, own in samples.items():
        session.reset()
        if request.write_test:
            own = dataclasses.replace(own, items=_keeping(own.items, kept.setdefault(function, [])))
        (run := _FunctionCheck(request, result, function, progress, labels)).run(own)
        if request.write_test and function in result.table:
            collections.deque(own.items, 0)  # The test gets the samples after a failure too.
        on_function(result)
    if not result.table:
        raise UsageError(next(iter(left_out.values())))
    if request.write_test:
        untested = {**left_out, **result.untested}
        written_test.write_test(request, kept, session, tolerance, run.labels_taken, untested)
    run_state.count_check(result)
    return result


def _keeping(samples: Iterator[Sample], kept: list[Sample]) -> Iterator[Sample]:
    for sample in samples:
        kept.append(sample)
        yield sample


class _FunctionCheck:
    """State carries from one sample to the next. A backend stops at its first failure."""

    def __init__(
        self,
        request: CheckRequest,
        result: CheckResult,
        function: str,
        progress: Callable[..., None],
        labels: Labels | None,
    ) -> None:
        self._request, self._result, self._function = request, result, function
        self._session, self._progress = result.session, progress
        self._row = result.table[function] = {n: Tally() for n in [*result.session.backends][1:]}
        self._labels, self._pools = labels, dict[str, PooledQuality]()
        self._first: list[tuple[Comparison, Array | None]] = []
        """The first samples, each with the labels that the candidate got."""
        self._failing: dict[str, Comparison] = {}
        self._flips = {name: quantised.Flips() for name in self._row}
        self._float16 = Float16Range(request.candidate)
        self.labels_taken: list[Array] = []

    def _readable(self, samples: Samples) -> Iterator[Sample]:
        try:
            yield from samples
        except UsageError as error:
            self._result.left_out[self._function] = str(error)

    def _calibrate(self, samples: Iterator[Sample]) -> Iterator[Sample]:
        """Gives the first samples to the backends that calibrate, and returns all of them."""
        runners, first, size = self._session.runners, list[Sample](), 0
        if not any(
            not runners[n].problem_starting(peek=True) and runners.calibrates(n) for n in self._row
        ):
            return samples
        for sample in itertools.islice(samples, FOR_CALIBRATION):
            first.append(sample)
            if (size := size + sum(value.nbytes for value in sample.binding.args)) > KEPT_BYTES:
                break
        for graph in {sample.binding.program for sample in first}:
            own = [sample.binding.args for sample in first if sample.binding.program is graph]
            self._session.calibration[graph] = quantised.for_calibration(own)
        return itertools.chain(first, samples)

    def run(self, samples: Samples) -> None:
        session, function, running = self._session, self._function, list(self._row)
        coverage = Coverage(samples.roles.indices)
        for done, sample in enumerate(self._calibrate(self._readable(samples))):
            count = samples.count if done < (samples.count or 0) else None
            total = f" of {count}" * bool(count)
            text = f"{function}: {sample.label} ({done + 1}{total}) on {', '.join(running)}"
            self._progress(text, done, count)
            comparison = session.advance(sample.binding, [session.reference, *running])
            self._refuse_bad_input(comparison, sample)
            outputs = comparison.outcomes[session.reference].outputs
            coverage.add(comparison.call, outputs)
            if samples.variety and outputs:
                samples.variety.add(outputs)
            for name in running:
                self._row[name].route = comparison.routes.get(name, "")
            session.dump(comparison)
            self._add(comparison, sample)
            if not (running := [name for name, tally in self._row.items() if not tally.stage]):
                break
        self._result.inputs[function] = samples.chosen()
        untouched = coverage.warnings()
        if running and (untested := samples.untested()):
            self._result.untested[function] = untested
        for name, tally in self._row.items():
            if name in running:
                tally.cautions = [*tally.cautions, *untouched]
                self._judge_quality(name, tally)
                flips = self._flips[name].doubts().values()
                tally.unknown = tally.unknown or next(
                    iter(flips), self._result.untested.get(function, "")
                )
            if session.runners.calibrates(name) and self._result.seed is not None:
                tally.warnings[_GENERATED] = None
            if self._request.layers and session.backends[name].has_layers:
                self._look_inside(name, tally)
        if self._request.remedy:
            self._find_remedy(self._row[CANDIDATE])
        # A sample that cannot be read leaves the function unchecked, but hides no failure.
        if (why := self._result.left_out.get(function)) and not any(
            t.stage for t in self._row.values()
        ):
            if self._request.functions:
                raise UsageError(why)
            del self._result.table[function]

    def _add(self, run: Run, sample: Sample) -> None:
        request, rules = self._request, []
        for name in (name for name in run.targets if name not in run.failures):
            # A quantised file is judged by its quality, unless the user states a tolerance.
            is_quantised, tally = bool(run.outcomes[name].scheme), self._row[name]
            if request.rtol is None and request.atol is None:
                tally.by_quality = is_quantised or (name == CANDIDATE and request.states_quality)
            rules += [dataclasses.replace(ANY_FINITE, backend=name)] * tally.by_quality
            if name not in self._pools and (tally.by_quality or self._labels):
                labels = copy.copy(self._labels)
                self._pools[name] = PooledQuality(name, Thresholds(**request.thresholds), labels)
                tally.quality = self._pools[name].quality
        comparison = Comparison.of(run, rules=run.rules_with(rules))
        run_state.count_plain_call(comparison, comparison.verdicts)
        taken = {}
        for name, verdict in comparison.verdicts.items():
            self._row[name].add(comparison, name)
            if name in self._pools and not verdict.fails:
                taken[name] = self._pools[name].add(comparison, sample.label)
            if self._row[name].by_quality:
                self._flips[name].add(comparison, name)
        if request.write_test and (own := taken.get(CANDIDATE)) is not None:
            self.labels_taken.append(own)
        size = sum(v.nbytes for o in comparison.outcomes.values() for v in o.outputs)
        size += sum(value.nbytes for value in comparison.call.args)
        most = FOR_REMEDY if request.remedy else FOR_BARS * bool(self._pools or request.layers)
        if len(self._first) < min(most, max(2, KEPT_BYTES // max(size, 1))):
            self._first.append((comparison, taken.get(CANDIDATE)))
        if comparison.failed:
            self._file(comparison, sample.label)
        if CANDIDATE in comparison.verdicts:
            self._check_range(comparison, sample.label)

    def _check_range(self, run: Run, label: str) -> None:
        tally = self._row[CANDIDATE]
        if not (found := self._float16.look_at(run)):
            return
        if isinstance(found, str):
            tally.unknown = tally.unknown or found
            return
        if not found.spoiled:
            tally.notes.setdefault(f"{found.sentences[0]} The outputs barely change with that")
            return
        lines = [
            f"{CANDIDATE} spoils {', '.join(found.spoiled)} when it is computed in float16",
            "",
        ]
        lines += [f"  {text}" for text in (*found.sentences, f"Inputs: {label}")]
        self._result.messages.append("\n".join(lines))
        if not tally.stage:
            tally.stage, tally.message = Stage.MISMATCH, "\n".join(lines)

    def _judge_quality(self, name: str, tally: Tally) -> None:
        if not (pool := self._pools.get(name)):
            return
        quality, session = pool.quality, self._session
        pack = self._request.pack
        pool.check_measured(pack.manifest["is_whole"] if pack else not self._request.samples)
        if not tally.by_quality or not quality.paths:
            return
        wrong_layers = []
        if tally.scheme:
            self._progress(f"{self._function}: working out a fair bar for {name}")
            calls = pool.for_bars([comparison for comparison, _ in self._first[:FOR_BARS]])
            generated = self._result.seed is not None
            quantised.set_fair_bars(quality, session.runners, name, calls, generated)
            wrong_layers = self._wrong_layers(pool)
            tally.notes[quantised.summary(quality, tally.scheme)] = None
        tally.sharpness = {p: quantised.sharpness(quality, p) for p in quality.paths}
        tally.warnings.update(dict.fromkeys(quantised.warnings_of(quality)))
        tally.worst_samples = pool.listing()
        tally.unknown = tally.unknown or next(iter(quality.doubts().values()), "")
        missed = [f"{own.path}: {own.text}" for own in quality.shortfalls(tally.scheme)]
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
            if (worst := Comparison.of(run)).failed:
                self._progress(f"{self._function}: writing a bundle")
                filed = worst.file(f"check.{self._function}")
                lines += [f"  The worst sample, which the bundle holds: {label}", "", filed.ending]
                tally.fields = filed.cells[name]
            tally.stage, tally.message = Stage.MISMATCH, "\n".join(lines)
            self._result.messages.append(tally.message)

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
            samples = [self._first[0][0]]
        if bars:
            report = layers.analyse(samples, pool.backend, True, max(bars.values()))
        else:
            report = layers.analyse(samples[:1], pool.backend, False, only_weights=True)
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

    def _look_inside(self, name: str, tally: Tally) -> None:
        if tally.stage not in (None, Stage.MISMATCH) or not tally.compared:
            return
        self._progress(f"{self._function}: comparing the layers of {name}")
        samples: list[Run] = [
            comparison for comparison, _ in self._first if name in comparison.verdicts
        ]
        if name in self._failing:
            samples = [self._failing[name]]
        elif name in self._pools and self._pools[name].quality.paths:
            samples = [comparison for _, comparison in self._pools[name].worst_samples()]
        is_late = False
        if samples[0].call.program.written:  # The file's ops are run from its first variables.
            samples = [first := self._first[0][0]]
            limits = (
                {name: tally.quality.for_one_sample()} if tally.quality and tally.by_quality else {}
            )
            alone = dataclasses.replace(first, quality=limits, rules=()) if limits else first
            is_late = bool(tally.stage) and not alone.stage(name)
        quality = tally.quality if tally.scheme else None
        bar = quality.thresholds.bar(quality.weakest) if quality else 0.0 if tally.scheme else None
        report = layers.analyse(samples, name, bool(tally.stage) and not is_late, bar)
        report.remarks += [_LATE] * is_late
        tally.layers = report.to_json()

    def _find_remedy(self, tally: Tally) -> None:
        request, quality = self._request, tally.quality
        found: remedy.Remedy | str = (
            "No remedy was looked for: the candidate's failure is not one of quality."
        )
        if tally.compared and not tally.scheme:
            found = "No remedy was looked for: the candidate is not quantised."
        elif quality and CANDIDATE not in self._failing:
            found = "No remedy is needed: the candidate has the quality asked for."
            if tally.stage or tally.unknown or quantised.is_poor(quality):
                path, seconds = Path(request.remedy or ""), request.remedy_seconds or remedy.SECONDS
                found = remedy.find_remedy(
                    self._first, quality.thresholds, path, seconds, self._progress
                )
        if isinstance(found, str):
            self._result.messages.append(found)
        else:
            tally.remedy = found

    def _refuse_bad_input(self, comparison: Run, sample: Sample) -> None:
        for name, failure in comparison.failures.items():
            if failure.stage is Stage.UNAVAILABLE:
                raise UsageError(f"{name} is unavailable: {failure.summary}")
            if name == comparison.reference and failure.error:
                where = f"{sample.label} in {comparison.call.title}"
                title = opening.formats()[comparison.call.program.format].title
                raise UsageError(f"{title} rejects {where}. {failure.summary}")

    def _file(self, comparison: Comparison, label: str) -> None:
        self._progress(f"{self._function}: writing a bundle")
        filed, failed = comparison.file(f"check.{self._function}"), comparison.failed
        causes = ((name, switches.cause_of(comparison, name)) for name in failed)
        found = "".join(f"\n  {name}: {cause}" for name, cause in causes if cause)
        message = f"{filed.message}{found}\n  Inputs: {label}\n\n{filed.ending}"
        self._result.messages.append(message)
        self._failing.update(dict.fromkeys(failed, comparison))
        for name, tally in self._row.items():
            # Without the reference's result, no backend can be said to agree.
            blamed = name if name in failed else comparison.reference
            if blamed in failed and not tally.stage:
                tally.stage, tally.message = Stage(failed[blamed]), message
                tally.fields = filed.cells[blamed]
