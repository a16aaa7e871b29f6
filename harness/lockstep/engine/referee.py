"""Puts each result of a call before the referee's checks, with the runs and audits they ask for."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from lockstep.arrays import Array, is_inexact, same_bits, widen
from lockstep.backends.registry import TF, family_of
from lockstep.compare.values import check_type
from lockstep.compare.verdict import Answer, Ruling
from lockstep.engine.audit import Auditor
from lockstep.engine.evaluation import Budget, Evaluation, plain_runner
from lockstep.engine.own_file import own_file
from lockstep.engine.runners import Run
from lockstep.errors import UnavailableError, UsageError, first_line
from lockstep.ir.program import IMPORTED_MLIR
from lockstep.judge import checks, float64, limits, quirks, residuals, suspects
from lockstep.judge.audits import Audit
from lockstep.judge.case import Audited, Case, drew_others
from lockstep.judge.evidence import CannotJudge, Evidence
from lockstep.judge.outputs import compare_tightly, without_referee
from lockstep.judge.quirks import Quirk
from lockstep.outcome import Failure

_KERNELS_OF_FILES = {
    "TfLiteFile": "tflite",
    "OnnxFile": "onnxruntime",
    "ModelFile": TF,
    "VmfbFile": "iree_llvmcpu",
    "PteFile": "executorch",
    "Recorded": "iree_llvmcpu",
}
"""For each class that runs a shipped file, the built-in backend whose quirks it has."""

EXPORT = "export"
"""The name of the check that blames the export of the user's code."""

_RUINED = (
    "The file is at fault: in the float16 that it states, its result is far from float64's. This "
    "backend is near float64, as it computes in a wider type."
)

_NO_SOURCE = (
    "this bundle holds no ops, so there is no float64 run to tell rounding from a fault. Run "
    "lockstep check on the two files again."
)


class Referee:
    """All backends and outputs of a call share its evidence, where their inputs are the same."""

    def __init__(self, run: Run) -> None:
        self.run, self._runners, self._call = run, run.runners, run.call
        self.budget = Budget(self._runners.settings.referee_timeout)
        self._evaluations: dict[str, Evaluation] = {}
        self._of_files: dict[str, Referee] = {}
        self._audits: dict[tuple[str, bool, bool], Audit | CannotJudge] = {}

    @functools.cached_property
    def likely_causes(self) -> list[str]:
        """Reasons other than a bug why backends may differ on this call."""
        call, source = self._call, self._runners.source(self.run.reference)
        task = suspects.undefined_behaviour
        found = source.on_values(task, call) if call.program.may_be_undefined else []
        return suspects.describe(call.program, [] if isinstance(found, Failure) else found)

    @functools.cached_property
    def out_of_range(self) -> list[str]:
        """Sentences on the ops whose results do not fit float16."""
        call, source = self._call, self._runners.source(self.run.reference)
        found = (
            source.on_values(suspects.beyond_float16, call) if call.program.may_be_undefined else []
        )
        return suspects.describe_ranges(call.program, [] if isinstance(found, Failure) else found)

    def why_shape_is_open(self, path: str) -> str:
        """Why a result may rightly have another shape than the reference's, if it may."""
        call, source = self._call, self._runners.source(self.run.reference)
        task = float64.draw_that_reshapes
        found = source.on_values(task, call, path) if call.program.may_be_undefined else ""
        if isinstance(found, Failure) or not found:
            return ""
        return drew_others(call.program.describe_op(found) or found).reason

    def quirks_of(self, backend: str) -> tuple[Quirk, ...]:
        spec = self._runners.backends[backend]
        if not (ready := self._runners[backend].ready):
            return quirks.of_backend(TF * spec.is_source)
        of_file = _KERNELS_OF_FILES.get(spec.factory.partition(":")[2], "") * spec.is_shipped_file
        named = [*ready.info.quirks, *[quirks.FLUSHED_FLOAT16.name] * ready.info.may_flush_float16]
        is_imported = any(form in IMPORTED_MLIR for form in self._call.program.forms)
        return quirks.of_backend(of_file or family_of(ready.built_in), named, is_imported)

    def evaluation(self, backend: str) -> Evaluation:
        """A backend is judged from its own variables and arguments, if the calls that made them
        agreed, so no allowance grows from call to call. Otherwise it gets the reference's."""
        call, reference = self._call, self.run.reference
        if backend not in self._evaluations:
            pairs = zip(call.values(backend), call.values(reference), strict=True)
            same = all(a is b or same_bits(a, b) for a, b in pairs)  # type: ignore[arg-type]
            if backend != reference and (same or not call.in_step(backend, reference)):
                return self._evaluations.setdefault(backend, self.evaluation(reference))
            outcome = (
                self.run.outcomes[backend] if self._runners.backends[backend].is_source else None
            )
            self._evaluations[backend] = Evaluation(
                self._runners, call, backend, self.budget, outcome
            )
        return self._evaluations[backend]

    def _audited(self, backend: str, path: str, joins: bool, as_a_whole: bool = False) -> Audited:
        audit = self.audit(backend, joins, as_a_whole)
        again = functools.partial(self._audited, backend, path, False, True)
        return dataclasses.replace(
            audit.leading_to(path), as_a_whole=again if audit.is_in_parts else None
        )

    def audit(self, backend: str, joins: bool = False, as_a_whole: bool = False) -> Audit:
        """Raises `CannotJudge` if there is none to be had."""
        if (key := (backend, joins, as_a_whole)) not in self._audits:
            # The values are those that the backend is judged from.
            source = self.evaluation(backend).backend
            own = {
                "own_states": {backend: self._call.state_on(source)},
                "own_args": {backend: self._call.args_on(source)},
            }
            call = dataclasses.replace(self._call, **own)  # type: ignore[arg-type]
            auditor = Auditor(
                self._runners, backend, self.budget, self.quirks_of(backend), self.run.audits
            )
            try:
                self._audits[key] = auditor.audit(
                    call, self.run.results(backend), joins, as_a_whole
                )
            except CannotJudge as error:
                self._audits[key] = error
        if isinstance(found := self._audits[key], CannotJudge):
            raise found
        return found

    def rule(self, backend: str, path: str) -> Ruling:
        """On one result that differs from the reference's. Raises only if a device is gone."""
        run, reference = self.run, self.run.reference
        expected, actual = (run.results(name)[path] for name in (reference, backend))
        if not self._call.program.has_ops:
            if without_referee(expected, actual) is Answer.FAIL:
                return Ruling(
                    Answer.FAIL, "That is far more than rounding or ties do.", check="far off"
                )
            return Ruling(Answer.UNKNOWN, _NO_SOURCE)
        raw = compare_tightly(expected, actual)
        size = f", by up to {raw.max_abs:.1e}" if raw.max_abs else ""
        self.budget.begin(
            f"{raw.differing} of {raw.total} values of {path} differ on {backend}{size}"
        )
        if (ruling := self._of_hidden_overflow(backend, path)).answer is Answer.FAIL:
            return ruling
        if self._call.program.exporter and self._runners.backends[reference].is_source:
            ruling = _unknown_on_error(functools.partial(self._of_export, backend, path))
            if ruling.answer is not Answer.PASS:
                return ruling
        ruling = self._rule_on(backend, path)
        if ruling.answer is not Answer.PASS and self._runners.backends[backend].is_shipped_file:
            found = _unknown_on_error(
                functools.partial(self._with_own_referee, backend, path, ruling)
            )
            ruling = ruling if found.answer is Answer.UNKNOWN else found
        if ruling.answer is not Answer.PASS:
            return ruling
        # A reference other than the source must be near float64 too.
        if (other := self._rule_on(reference, path)).answer is Answer.FAIL:
            figures = {
                "reference_error": other.backend_error,
                "backend_error": other.reference_error,
            }
            return dataclasses.replace(other, reference_is_off=True, **figures)  # type: ignore[arg-type]
        return ruling if other.answer is Answer.PASS else other

    def _of_export(self, backend: str, path: str) -> Ruling:
        """Passes if the program's ops give what the user's own code gives, up to rounding.

        Otherwise float64 runs another function than the reference does, and can clear nothing.
        """
        evidence = Evidence(evaluation := self.evaluation(backend), path)
        expected, by_ops = evidence.expected, evaluation.op_by_op[path]
        if not check_type("", expected, by_ops):
            if compare_tightly(expected, by_ops).agrees or evidence.random_op:
                return Ruling(Answer.PASS)
            is_gross = without_referee(expected, by_ops) is Answer.FAIL
            if is_inexact(expected.dtype):
                is_off = evidence.reference_is_off or compare_tightly(expected, by_ops).misplaced
            else:
                is_off = is_gross or not evidence.causes
            if not is_off:
                return Ruling(Answer.PASS)
        actual, tool = self.run.results(backend)[path], self._call.program.exporter
        changes = f"{tool} changes the result: its ops do not give what your code gives"
        if by_ops.shape == actual.shape:
            to_ops, to_code = (
                residuals.relative_error(actual, widen(x)) for x in (by_ops, expected)
            )
            if to_ops < to_code or not compare_tightly(by_ops, actual).differing:
                reason = f"The export is at fault. {changes}, and this backend is nearer to them."
                return Ruling(Answer.FAIL, reason, check=EXPORT)
        if without_referee(expected, actual) is Answer.FAIL:
            return Ruling(Answer.FAIL, f"{changes} too.", check="far off")
        raise CannotJudge(f"{changes}, so float64 is no guide")

    def _of_hidden_overflow(self, backend: str, path: str) -> Ruling:
        """For a file that float16 ruins as it is stated. No op of the backend is to blame."""
        run, source = self.run, self._call.program.source
        is_file = source and source.kind in ("onnx", "tflite")
        expected, actual = (run.results(name)[path] for name in (run.reference, backend))
        if not (
            is_file and self._runners.backends[run.reference].is_source and is_inexact(actual.dtype)
        ):
            return Ruling(Answer.UNKNOWN)

        def by_float64() -> Ruling:
            exact = self.evaluation(backend).exact.results[path].astype(actual.dtype)
            is_near = residuals.relative_error(actual, exact) <= limits.BLUNT
            is_ruined = residuals.special_values_differ(expected, exact).any() or (
                residuals.relative_error(expected, exact) > 2 * limits.BLUNT
            )
            return Ruling(Answer.FAIL if is_near and is_ruined else Answer.UNKNOWN, _RUINED)

        is_narrow = suspects.computes_in_float16(self._call.program)
        is_far = is_narrow and without_referee(expected, actual) is Answer.FAIL
        if is_far and (ruling := _unknown_on_error(by_float64)).answer is Answer.FAIL:
            return ruling if self.out_of_range else Ruling(Answer.UNKNOWN)
        return Ruling(Answer.UNKNOWN)

    def _with_own_referee(self, backend: str, path: str, first: Ruling) -> Ruling:
        """For a shipped file that the model's referee has not passed. Two questions replace that
        one: is the file the model, in float64? And does its runtime compute the file?"""
        run, program = self.run, self._call.program
        file = own_file(self._runners, self._call, backend)
        if (
            isinstance(file, str)
            or not file.has_runtime
            or program.written
            or run.outcomes[backend].scheme
        ):
            return first
        if backend not in self._of_files:
            self._of_files[backend] = Referee(file.run_alone(run))
            self._of_files[backend].budget = self.budget
        if (own := self._of_files[backend]).run.failures:
            return first
        paths, at = own._call.program.outputs, program.outputs.index(path)
        own_path = paths[file.places(run.outcomes[backend])[at][0]]
        exact = own.evaluation(own.run.reference).exact.results
        stated = file.as_models(run, [exact[name] for name in paths])[at]
        expected, actual = (run.results(name)[path] for name in (run.reference, backend))
        again = file.as_models(run, own.run.outcomes[backend].outputs)[at]
        # A second run says nothing of the first, unless it gives the same result.
        if check_type("", expected, stated) or not compare_tightly(again, actual).agrees:
            return first
        sides = (own.run.results(name)[own_path] for name in (own.run.reference, backend))
        of_runtime = (
            Ruling(Answer.PASS) if compare_tightly(*sides).agrees else own.rule(backend, own_path)
        )
        of_file = self._rule_on(backend, path, stated)
        answers, reason = (of_file.answer, of_runtime.answer), ""
        if answers == (Answer.PASS, Answer.PASS):
            if without_referee(expected, actual) is not Answer.FAIL:
                note = "the two files agree in float64, and each side is within its own rounding"
                sharpness = max(of_file.sharpness, of_runtime.sharpness)
                return Ruling(
                    Answer.PASS,
                    notes=(note, *of_runtime.notes),
                    sharpness=sharpness,
                    check="both sides",
                )
            reason = (
                "The two files agree in float64. The candidate's ops lose more in their own types."
            )
        if of_file.answer is Answer.FAIL:
            reason = "The two files compute different things: they differ in float64 too."
        if of_runtime.answer is Answer.FAIL:
            right = "The file itself is right. " * (of_file.answer is Answer.PASS)
            reason += (
                f" {right}Its runtime computes it wrongly: run lockstep check {file.path.name}."
            )
        answer = Answer.FAIL if Answer.FAIL in answers else first.answer
        if answer is Answer.UNKNOWN:
            return first
        before = first.reason * (
            first.answer is Answer.FAIL and not first.reason.startswith("No audit")
        )
        return dataclasses.replace(
            first, answer=answer, reason=f"{before}\n{reason.strip()}".strip() or first.reason
        )

    def _rule_on(self, backend: str, path: str, actual: Array | None = None) -> Ruling:
        """`actual` takes the place of the backend's result."""

        def by_checks() -> Ruling:
            case = Case(
                Evidence(self.evaluation(backend), path),
                self.run.results(backend)[path] if actual is None else actual,
                plain_runner(self._runners),
                functools.partial(self._audited, backend, path),
                self.quirks_of(backend),
                self._runners.backends[backend].is_shipped_file,
            )
            return checks.rule_on(case)

        return _unknown_on_error(by_checks)

    def rule_on_every_op(self, backend: str) -> Ruling:
        """For `--audit`."""

        def by_audit() -> Ruling:
            self.budget.begin(f"--audit of {self._call.title}")
            reports = self.audit(backend).every_report
            if faults := list(dict.fromkeys(report.fault for report in reports if report.fault)):
                return Ruling(Answer.FAIL, "\n".join(faults), check="audit")
            unknown = next((report.unknown for report in reports if report.unknown), "")
            return Ruling(Answer.UNKNOWN if unknown else Answer.PASS, unknown, check="audit")

        return _unknown_on_error(by_audit)


def _unknown_on_error(rule: Callable[[], Ruling]) -> Ruling:
    try:
        return rule()
    except CannotJudge as error:
        return Ruling(Answer.UNKNOWN, f"{error}. {error.remedy}")
    except UnavailableError:
        raise
    except UsageError as error:  # There is no room for what it needs.
        return Ruling(Answer.UNKNOWN, str(error))
    except Exception as error:
        return Ruling(
            Answer.UNKNOWN,
            f"the referee met a bug in Lockstep ({type(error).__name__}: {first_line(error)}). "
            "Please report it, and state a tolerance until it is fixed.",
        )
