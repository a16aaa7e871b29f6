"""Runs each sample of a model on each backend, and keeps a table of function by backend."""

import dataclasses
import math
import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep import console
from lockstep.backends.litert import QUANTISED
from lockstep.backends.registry import BackendSpec
from lockstep.check import samples as sampling
from lockstep.check import written_test
from lockstep.check.coverage import Coverage
from lockstep.check.generation import Choice
from lockstep.check.request import CANDIDATE, CheckRequest
from lockstep.check.samples import Sample, Samples
from lockstep.compare.quality import Quality, Thresholds
from lockstep.compare.tolerance import ANY_FINITE, Tolerance
from lockstep.engine import messages
from lockstep.engine.comparison import Comparison
from lockstep.engine.session import Session
from lockstep.errors import BackendError, MismatchError, UsageError, VerdictError
from lockstep.outcome import Stage
from lockstep.record.results import ERROR, Cell, Status
from lockstep.run_state import run_state
from lockstep.settings import Settings


@dataclass
class Tally:
    """One function on one backend, over all its samples."""

    stage: Stage | None = None
    """Of the first failure."""
    compared: int = 0
    max_error: float = 0.0
    misplaced: bool = False
    by_rounding: bool = False
    quality: Quality | None = None
    notes: dict[str, None] = field(default_factory=dict)
    warnings: dict[str, None] = field(default_factory=dict)
    untouched: Sequence[str] = ()
    """Warnings about the inputs. The comparison itself holds, so --strict ignores them."""
    route: str = ""
    sharpness: dict[str, float] = field(default_factory=dict)
    remark: str = ""
    """The referee's first note. Later samples would repeat it with other figures."""
    message: str = ""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """What a results file keeps of the failure."""

    def add(self, comparison: Comparison, backend: str) -> None:
        verdict = comparison.verdicts[backend]
        self.compared += 1
        self.max_error = max(self.max_error, verdict.max_abs)
        self.misplaced |= any(finding.misplaced for finding in verdict.findings)
        self.by_rounding |= verdict.by_rounding
        self.notes.update(dict.fromkeys(comparison.outcomes[backend].notes))
        self.warnings.update(dict.fromkeys(verdict.warnings))
        verdict.add_sharpness(self.sharpness)
        rulings = (f.ruling for f in verdict.findings if f.agrees and f.ruling)
        if not self.remark:
            self.remark = next((note for ruling in rulings for note in ruling.notes), "")
            self.notes.update(dict.fromkeys([self.remark] * bool(self.remark)))
        if self.quality and verdict.agrees:
            expected, actual = map(comparison.results, (comparison.reference, backend))
            for path in (finding.path for finding in verdict.findings if finding.inexact):
                self.quality.add(path, expected[path], actual[path])

    def to_json(self) -> dict[str, Any]:
        facts = {
            "verdict": self.stage or "agrees",
            "calls_compared": self.compared,
            "max_error": self.max_error,
            "sharpness": self.sharpness,
            "notes": list(self.notes),
            "warnings": [*self.warnings, *self.untouched],
            "route": self.route,
            "bundle": self.fields.get("bundle"),
        }
        if quality := self.quality:
            facts["snr_db"] = quality.snr if math.isfinite(quality.snr) else None
            facts.update(top_k=quality.thresholds.top_k, top_k_agreement=quality.top_k_agreement)
        return facts

    def __str__(self) -> str:
        text = f"FAILS: {self.stage}" if self.stage else "agrees" + " (rounding)" * self.by_rounding
        if self.misplaced:
            text += ", NaN or inf differs"
        elif self.compared:
            text += f", error {self.max_error:.1e}"
        return f"{text}, {self.quality}" if self.quality else text


@dataclass(repr=False)
class CheckResult:
    """What `check_model` returns. Printing it gives the text of `lockstep check`."""

    session: Session
    seed: int | None
    """Of the generated inputs."""
    left_out: dict[str, str]
    """The functions that were not checked, and why."""
    table: dict[str, dict[str, Tally]] = field(default_factory=dict)
    messages: list[str] = field(default_factory=list)
    inputs: dict[str, Mapping[str, Choice | str]] = field(default_factory=dict)
    """For each function and each of its inputs, how the values were made."""
    guesses: list[str] = field(default_factory=list)

    @property
    def _tallies(self) -> list[tuple[str, str, Tally]]:
        return [(f, name, tally) for f, row in self.table.items() for name, tally in row.items()]

    @property
    def failed(self) -> dict[str, str]:
        """For each backend that failed, the stage of its first failure."""
        return {name: str(t.stage) for _, name, t in reversed(self._tallies) if t.stage}

    @property
    def agrees(self) -> bool:
        unproven = self.left_out or any(tally.warnings for *_, tally in self._tallies)
        return not self.failed and not (self.session.settings.strict and unproven)

    def __bool__(self) -> bool:
        return self.agrees

    def assert_all_close(self) -> None:
        __tracebackhide__ = True
        if not self.agrees:
            stages = set(self.failed.values())
            kind = (
                BackendError
                if stages - {Stage.MISMATCH}
                else MismatchError
                if stages
                else VerdictError
            )
            raise run_state.raising(kind(str(self).strip()))
        for function, text in {(f, w): 0 for f, _, tally in self._tallies for w in tally.warnings}:
            warnings.warn(f"{function} proves little: {text}.", stacklevel=2)

    def to_json(self) -> dict[str, Any]:
        """What `lockstep check --json` prints."""
        return {
            "format_version": 1,
            "passed": self.agrees,
            "reference": self.session.reference,
            "seed": self.seed,
            "functions": {
                f: {b: t.to_json() for b, t in row.items()} for f, row in self.table.items()
            },
            "inputs": {
                function: {name: _choice_json(choice) for name, choice in own.items()}
                for function, own in self.inputs.items()
            },
            "left_out": self.left_out,
            "messages": self.messages,
        }

    def to_cells(self, file: str, command: str) -> list[Cell]:
        strict, cells = self.session.settings.strict, []
        for function, name, tally in self._tallies:
            failed = tally.stage or (strict and tally.warnings)
            fields: dict[str, Any] = {
                "message": tally.message or "\n".join([str(tally), *tally.warnings]),
                "stage": str(tally.stage or ERROR) if failed else "",
                "compared": tally.compared,
                "warnings": list(tally.warnings),
                "sharpness": tally.sharpness,
                **tally.fields,
            }
            status = Status.FAILED if failed else Status.PASSED
            cells.append(Cell(file, function, name, status, rerun=command, **fields))
        status, targets = Status.FAILED if strict else Status.SKIPPED, [*self.session.backends][1:]
        pairs = self.left_out.items()
        return cells + [Cell(file, f, n, status, message=why) for f, why in pairs for n in targets]

    def _rows(self) -> list[list[str]]:
        header = ["function", *next(iter(self.table.values()))]
        return [header, *([name, *map(str, row.values())] for name, row in self.table.items())]

    def _remarks(self) -> list[str]:
        tallies = self._tallies
        lines = [f"Route: {name}: {t.route}." for _, name, t in tallies if t.route]
        lines += [f"Note: {name}: {note}." for _, name, t in tallies for note in t.notes]
        lines += [f"Warning: {f}: {w}." for f, _, t in tallies for w in (*t.warnings, *t.untouched)]
        lines += [f"Not checked: {name}. {why}" for name, why in self.left_out.items()]
        return list(dict.fromkeys(lines))

    def __repr__(self) -> str:
        chosen = [
            f"Input {name} of {function}: {choice}."
            for function, own in self.inputs.items()
            for name, choice in own.items()
        ]
        chosen += self.guesses
        parts = (
            "\n".join(chosen),
            *self.messages,
            "\n".join(console.table(self._rows()) + self._remarks()),
        )
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        details = "\n\n".join([*self.messages, "\n".join(self._remarks())]).strip()
        return messages.as_html(f"Against {self.session.reference}", self._rows(), details)


def _choice_json(choice: Choice | str) -> dict[str, Any]:
    ends = {} if isinstance(choice, str) else {"low": choice.low, "high": choice.high}
    return {**ends, "text": str(choice)}


def check(
    request: CheckRequest,
    settings: Settings,
    specs: Mapping[str, BackendSpec],
    progress: Callable[..., None],
) -> CheckResult:
    seed = secrets.randbelow(10**6) if request.seed is None else request.seed
    tolerance = Tolerance(rtol=request.rtol, atol=request.atol)
    progress(f"loading {request.model if request.is_on_disk else 'the model'}")
    model, functions = sampling.open_model(request)
    session = Session(model, specs.values(), tolerances=tolerance, settings=settings)
    progress("choosing inputs")
    samples, left_out = sampling.plan_samples(session, functions, request, seed)
    if request.candidate_function and len(samples) > 1:
        if request.candidate_function not in samples:
            raise UsageError(f"Name the candidate's source with --functions: {', '.join(samples)}.")
        samples = {request.candidate_function: samples[request.candidate_function]}
    result = CheckResult(session, seed if request.inputs is None else None, left_out)
    if result.seed is not None:
        progress(f"generating inputs with --seed={seed}")
    source = model.source_of(functions[0])
    if source and source.kind == "frozen_graph" and not request.output_names:
        result.guesses.append(f"Outputs: {', '.join(source.outputs)} (see --output_names).")
    kept: dict[str, list[Sample]] = {}
    for function, own in samples.items():
        session.reset()
        if request.write_test:
            kept[function] = list(own)
            own = dataclasses.replace(own, items=iter(kept[function]))
        _FunctionCheck(request, result, function, progress).run(own)
    if not result.table:
        raise UsageError(next(iter(left_out.values())))
    if request.write_test:
        written_test.write_test(request, kept, session, tolerance)
    return result


class _FunctionCheck:
    """State carries from one sample to the next. A backend stops at its first failure."""

    def __init__(
        self,
        request: CheckRequest,
        result: CheckResult,
        function: str,
        progress: Callable[..., None],
    ) -> None:
        self._request, self._result, self._function = request, result, function
        self._session, self._progress = result.session, progress
        self._row = result.table[function] = {n: Tally() for n in [*result.session.backends][1:]}

    def _readable(self, samples: Samples) -> Iterator[Sample]:
        try:
            yield from samples
        except UsageError as error:
            self._result.left_out[self._function] = str(error)

    def run(self, samples: Samples) -> None:
        session, function, running = self._session, self._function, list(self._row)
        coverage, total = (
            Coverage(samples.roles.indices),
            f" of {samples.count}" * bool(samples.count),
        )
        for done, sample in enumerate(self._readable(samples)):
            text = f"{function}: {sample.label} ({done + 1}{total}) on {', '.join(running)}"
            self._progress(text, done, samples.count)
            comparison = session.advance(sample.binding, [session.reference, *running])
            self._refuse_bad_input(comparison, sample)
            coverage.add(comparison.call, comparison.outcomes[session.reference].outputs)
            for name in running:
                self._row[name].route = comparison.routes.get(name, "")
            session.dump(comparison)
            if self._judges_quality(comparison):
                tally = self._row[CANDIDATE]
                tally.quality = tally.quality or Quality(Thresholds(**self._request.thresholds))
                comparison = comparison.with_tolerances(
                    [dataclasses.replace(ANY_FINITE, backend=CANDIDATE)]
                )
            run_state.count_plain_call(comparison, comparison.verdicts)
            for name in comparison.verdicts:
                self._row[name].add(comparison, name)
            if comparison.failed:
                self._file(comparison, sample)
            if not (running := [name for name, tally in self._row.items() if not tally.stage]):
                break
        self._result.inputs[function] = samples.chosen()
        untouched = coverage.warnings()
        for name in running:
            self._row[name].untouched = untouched
        if (candidate := self._row.get(CANDIDATE)) and candidate.quality:
            self._judge_quality(candidate, candidate.quality)
        # A sample that cannot be read leaves the function unchecked, but hides no failure.
        if (why := self._result.left_out.get(function)) and not any(
            t.stage for t in self._row.values()
        ):
            if self._request.functions:
                raise UsageError(why)
            del self._result.table[function]

    def _judges_quality(self, comparison: Comparison) -> bool:
        """A quantised file is judged by its quality, unless the user states a tolerance."""
        request, outcome = self._request, comparison.outcomes.get(CANDIDATE)
        unstated = request.rtol is None and request.atol is None
        return bool(outcome and (request.thresholds or (unstated and QUANTISED in outcome.notes)))

    def _judge_quality(self, tally: Tally, quality: Quality) -> None:
        if quality.error_exceeds_input_effect:
            tally.warnings["the error is larger than the effect that the inputs have"] = None
        if not tally.stage and not quality.passes:
            tally.stage, limits = Stage.MISMATCH, quality.thresholds
            tally.message = (
                f"Disagreements with {self._session.reference} in {self._function}: the candidate "
                f"has {quality}. It needs --min_snr={limits.min_snr:g} and "
                f"--min_top_k={limits.min_top_k:g}."
            )
            self._result.messages.append(tally.message)

    def _refuse_bad_input(self, comparison: Comparison, sample: Sample) -> None:
        for name, failure in comparison.failures.items():
            if failure.stage is Stage.UNAVAILABLE:
                raise UsageError(f"{name} is unavailable: {failure.summary}")
            if name == comparison.reference and failure.error:
                where = f"{sample.label} in {comparison.call.title}"
                raise UsageError(f"TensorFlow rejects {where}. {failure.summary}")

    def _file(self, comparison: Comparison, sample: Sample) -> None:
        self._progress(f"{self._function}: writing a bundle")
        filed, failed = comparison.file(f"check.{self._function}"), comparison.failed
        message = f"{filed.message}\n  Inputs: {sample.label}\n\n{filed.ending}"
        self._result.messages.append(message)
        for name, tally in self._row.items():
            # Without the reference's result, no backend can be said to agree.
            if (
                not tally.stage
                and (blamed := name if name in failed else comparison.reference) in failed
            ):
                tally.stage, tally.message, tally.fields = (
                    Stage(failed[blamed]),
                    message,
                    filed.cells[blamed],
                )
