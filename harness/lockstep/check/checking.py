"""Runs each sample of a model on each backend, and fills in a table of function by backend."""

import collections
import copy
import dataclasses
import itertools
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from lockstep import console
from lockstep.arrays import HUGE_WEIGHTS_BYTES, Array
from lockstep.backends import registry
from lockstep.backends.registry import BackendSpec
from lockstep.check import candidates, input_files, remedy, written_test
from lockstep.check import samples as sampling
from lockstep.check.candidates import CANDIDATE
from lockstep.check.coverage import Coverage
from lockstep.check.float16_range import Float16Range
from lockstep.check.labels import Labels
from lockstep.check.pooled_quality import PooledQuality
from lockstep.check.pooled_verdicts import FOR_BARS, PooledVerdicts
from lockstep.check.request import CheckRequest
from lockstep.check.result import CheckResult, Tally
from lockstep.check.samples import Sample, Samples
from lockstep.check.searching import doubt_about
from lockstep.compare.quality import Thresholds
from lockstep.compare.tolerance import ANY_FINITE, Tolerance
from lockstep.comparison import Comparison
from lockstep.diagnose import switches
from lockstep.engine import quantised, turns
from lockstep.engine.runners import Run, Runners
from lockstep.engine.views import NO_MASK
from lockstep.errors import UsageError, unknown
from lockstep.model_source import files_of
from lockstep.outcome import Stage
from lockstep.record import shipped_files
from lockstep.run_state import run_state
from lockstep.session import Session
from lockstep.settings import Settings
from lockstep.sources import opening
from lockstep.sources.opening import settings_for

FOR_CALIBRATION, FOR_REMEDY = 500, 400
KEPT_BYTES = 512 << 20
"""How many of the first samples stay in memory for each purpose, and their size at most."""

_MAY_BE_INVALID = "If the model is not meant for these inputs, pass --shape, --range or --inputs."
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
    if request.is_on_disk and (path := Path(request.model)).exists():
        turns.check_room_to_open(path, _bytes_to_open(path), settings)
    model, functions = sampling.open_model(request)
    settings = settings_for(settings, [model], functions)
    selected = () if request.has_candidate else registry.selected_names(settings)
    session = Session(model, [*specs.values(), *selected], tolerances=tolerance, settings=settings)
    if request.remedy:
        remedy.check_it_applies(session, functions)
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


def _bytes_to_open(model: Path) -> int:
    """Most formats are parsed whole, and so are held twice. Only a small file has external data."""
    own = sum(file.stat().st_size for file in files_of(model))
    if own < HUGE_WEIGHTS_BYTES:
        return shipped_files.size_of(model)
    return own if model.is_dir() or model.suffix.lower() == ".pt2" else 2 * own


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
        self._failing: dict[str, Run] = {}
        self._flips = {name: quantised.Flips() for name in self._row}
        self._float16 = {
            name: Float16Range(name, result.seed is not None)
            for name, spec in result.session.backends.items()
            if name in self._row
            and spec.has_layers
            and (spec.is_shipped_file or spec.options.get("quantize"))
        }
        self._thresholds = Thresholds(**request.thresholds)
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
        coverage, pace = Coverage(samples.roles.indices), console.Estimate()
        for done, sample in enumerate(self._calibrate(self._readable(samples))):
            count = samples.count if done < (samples.count or 0) else None
            total = f" of {count}" * bool(count)
            text = f"{function}: {sample.label} ({done + 1}{total}) on {', '.join(running)}"
            # The first sample is compiled for, so it says little about the others.
            pace = console.Estimate() if done == 1 else pace
            self._progress(text + pace.text(done - 1, count and count - 1), done, count)
            if not done:
                self._find_mask(sample)
            comparison = session.advance(
                sample.binding, [session.reference, *running], is_refereed=bool(running)
            )
            self._refuse_bad_input(comparison, sample)
            outputs = comparison.outcomes[session.reference].outputs
            coverage.add(comparison.call, outputs)
            if samples.variety and outputs:
                samples.variety.add(outputs)
            for name in running:
                self._row[name].route = comparison.routes.get(name, "")
            session.dump(comparison)
            self._add(comparison, sample)
            running = [name for name, tally in self._row.items() if not tally.stage]
            if not (running or (self._request.remedy and len(self._first) > done)):
                break
        self._result.inputs[function] = samples.chosen()
        untouched, first = coverage.warnings(), [comparison for comparison, _ in self._first]
        verdicts = PooledVerdicts(
            self._request, self._result, function, self._pools, first, self._progress
        )
        if running and (untested := samples.untested()):
            self._result.untested[function] = untested
        for name, tally in self._row.items():
            if name in running:
                tally.cautions = [*tally.cautions, *untouched]
                verdicts.judge(name, tally)
                flips = self._flips[name].doubts().values()
                tally.unknown = tally.unknown or next(
                    iter(flips), self._result.untested.get(function, "")
                )
            if session.runners.calibrates(name) and self._result.seed is not None:
                tally.warnings[_GENERATED] = None
            if self._request.layers and session.backends[name].has_layers:
                verdicts.look_inside(name, tally, self._failing.get(name))
        if len(self._request.candidates) > 1 and self._first:
            self._weigh(self._first[0][0])
        if self._request.remedy:
            self._find_remedy(self._row[CANDIDATE])
        # A sample that cannot be read leaves the function unchecked, but hides no failure.
        if (why := self._result.left_out.get(function)) and not any(
            t.stage for t in self._row.values()
        ):
            if self._request.functions:
                raise UsageError(why)
            del self._result.table[function]

    def _find_mask(self, sample: Sample) -> None:
        if (given := self._thresholds.mask) and given != NO_MASK:
            names = [spec.name for spec in sample.binding.program.arguments]
            if not (name := input_files.find_name(given, names)):
                raise UsageError(f"--mask: {unknown('input', given, names)}")
            self._thresholds = dataclasses.replace(self._thresholds, mask=name)

    def _weigh(self, first: Run) -> None:
        """Finds the size and the latency of each candidate, and of the model if it is a file."""
        request, runners, own = self._request, self._session.runners, Tally()
        self._progress(f"{self._function}: timing the candidates")
        timed = [
            (self._row[name], file, runners[name]) for name, file in request.candidates.items()
        ]
        if (
            request.is_on_disk
            and (model := Path(request.model)).suffix.lower() in candidates.FILE_CLASSES
        ):
            spec = candidates.backend_for("model", model, runners.settings)
            if request.candidate_on:
                spec = candidates.placed(spec, request.candidate_on, runners.settings)
            timed.append((own, model, Runners(runners.settings, [spec])["model"]))
            self._result.models[self._function] = own
        times = candidates.latencies([runner for *_, runner in timed], first.call)
        for (tally, file, _), seconds in zip(timed, times, strict=True):
            tally.size, tally.seconds = shipped_files.size_of(file), seconds

    def _add(self, run: Run, sample: Sample) -> None:
        request, rules = self._request, []
        for name in (name for name in run.targets if name not in run.failures):
            # A quantised file is judged by its quality, unless the user states a tolerance.
            is_quantised, tally = bool(run.outcomes[name].scheme), self._row[name]
            is_candidate = name in request.candidate_names
            if request.rtol is None and request.atol is None:
                tally.by_quality = is_quantised or (is_candidate and request.states_quality)
            rules += [dataclasses.replace(ANY_FINITE, backend=name)] * tally.by_quality
            is_measured = is_candidate and (request.after or len(request.candidates) > 1)
            if name not in self._pools and (tally.by_quality or self._labels or is_measured):
                how = copy.copy(self._labels), request.users_function
                self._pools[name] = PooledQuality(name, self._thresholds, *how)
                tally.quality = self._pools[name].quality
        comparison = Comparison.of(run, rules=run.rules_with(rules))
        if doubt := doubt_about(sample.label, self._result.seed):
            wrong = [
                n for n in comparison.verdicts if n in comparison.failed and run.outcomes[n].scheme
            ]
            for name in wrong:
                self._row[name].unknown = self._row[name].unknown or doubt
            kept = {name: own for name, own in run.outcomes.items() if name not in wrong}
            comparison = Comparison.of(comparison, outcomes=kept) if wrong else comparison
        run_state.count_plain_call(comparison, comparison.verdicts)
        taken = {}
        for name, verdict in comparison.verdicts.items():
            self._row[name].add(comparison, name)
            if name in self._pools and not verdict.fails:
                taken[name] = self._pools[name].add(comparison, sample.label)
            if self._row[name].by_quality:
                self._flips[name].add(comparison, name)
        if request.remedy and CANDIDATE not in taken and (pool := self._pools.get(CANDIDATE)):
            taken[CANDIDATE] = pool.labels_for(pool.view(run).on(run.reference), sample.label)
        if request.write_test and (own := next(iter(taken.values()), None)) is not None:
            self.labels_taken.append(own)
        size = sum(v.nbytes for o in comparison.outcomes.values() for v in o.outputs)
        size += sum(value.nbytes for value in comparison.call.args)
        most = FOR_REMEDY if request.remedy else FOR_BARS * bool(self._pools or request.layers)
        if len(self._first) < min(most, max(2, KEPT_BYTES // max(size, 1))):
            self._first.append((comparison, taken.get(CANDIDATE)))
        if comparison.failed:
            self._file(comparison, sample.label)
        for name in (name for name in self._float16 if name in comparison.verdicts):
            self._check_range(comparison, name, sample.label)

    def _check_range(self, run: Run, name: str, label: str) -> None:
        tally = self._row[name]
        if not (found := self._float16[name].look_at(run)):
            return
        if isinstance(found, str):
            tally.unknown = tally.unknown or found
            return
        if not found.spoiled:
            tally.notes.setdefault(f"{found.sentences[0]} The outputs barely change with that")
            return
        if doubt := doubt_about(label, self._result.seed):
            tally.unknown = tally.unknown or f"{doubt} {found.sentences[0]}"
            return
        lines = [
            f"{name} spoils {', '.join(found.spoiled)} when it is computed in float16",
            "",
        ]
        lines += [f"  {text}" for text in (*found.sentences, f"Inputs: {label}")]
        self._result.messages.append("\n".join(lines))
        self._failing.setdefault(name, run)
        if not tally.stage:
            tally.stage, tally.message = Stage.MISMATCH, "\n".join(lines)

    def _find_remedy(self, tally: Tally) -> None:
        request, pool = self._request, self._pools.get(CANDIDATE)
        found: remedy.Remedy | str = "No remedy is needed: the candidate has the quality asked for."
        is_overflow = tally.stage is Stage.MISMATCH and tally.scheme.startswith("float16")
        if not pool or (CANDIDATE in self._failing and not is_overflow):
            found = "No remedy was looked for: the candidate's failure is not one of quality."
        elif tally.stage or tally.unknown or quantised.is_poor(pool.quality):
            path, seconds = Path(request.remedy or ""), request.remedy_seconds or remedy.SECONDS
            found = remedy.find_remedy(self._first, pool, path, seconds, self._progress)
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
        if Stage.RUN in failed.values() and self._result.seed is not None:
            found += f"\n  {_MAY_BE_INVALID}"
        message = f"{filed.message}{found}\n  Inputs: {label}\n\n{filed.ending}"
        self._result.messages.append(message)
        self._failing.update(dict.fromkeys(failed, comparison))
        for name, tally in self._row.items():
            # Without the reference's result, no backend can be said to agree.
            blamed = name if name in failed else comparison.reference
            if blamed in failed and not tally.stage:
                tally.stage, tally.message = Stage(failed[blamed]), message
                tally.fields = filed.cells[blamed]
