"""`Comparison`: what each backend made of one call, and the verdicts on it."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from lockstep.arrays import Array
from lockstep.backends.registry import ByBackend
from lockstep.compare.picture import picture
from lockstep.compare.quality import Thresholds
from lockstep.compare.tolerance import EXACT, LIMITS, Rules, Tolerance, as_tolerances
from lockstep.compare.verdict import Verdict
from lockstep.engine import judging, messages
from lockstep.errors import (
    BackendError,
    MismatchError,
    UndecidedError,
    UsageError,
    VerdictError,
    unknown,
)
from lockstep.model import arguments
from lockstep.outcome import Failure, Outcome, Signature, Stage
from lockstep.record import bundle as bundles
from lockstep.record import folders, manifest
from lockstep.record.call import Call, CallStatus, results_by_path
from lockstep.run_state import run_state

if TYPE_CHECKING:
    from lockstep.diagnose.explanation import Locations
    from lockstep.engine.session import Session

MAX_COPIED_BYTES = 16 << 20


@dataclass(frozen=True)
class NoResult:
    """Takes the place of the outputs of a backend that gave none."""

    stage: str
    summary: str


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of one call on several backends. See docs/reference/api.md.

    It is judged when something first asks for a verdict, so stating a tolerance spares the referee.
    """

    session: Session
    call: Call
    outcomes: dict[str, Outcome]
    """A backend's result becomes a failure if its device is lost while that is being judged."""
    rules: Rules
    """The tolerances that it is judged by."""
    expected: Collection[str] = ()
    """The backends whose failure a test's marker expects."""
    uncounted: Collection[str] = ()
    """Those that disagree so far, in a test that ended before it could state a tolerance."""
    audits: bool = False
    """Whether every op is judged too, and not only where the referee needs that."""
    quality: Mapping[str, Thresholds] = field(default_factory=dict)
    """For a backend that is judged by its quality, if not by the fair bar for this one call."""
    structure: Any = None
    """The nest that the function returns."""
    status: CallStatus = field(default_factory=CallStatus)

    @property
    def reference(self) -> str:
        return self.session.reference

    @property
    def targets(self) -> list[str]:
        return [name for name in self.outcomes if name != self.reference]

    @property
    def failures(self) -> dict[str, Failure]:
        """Why each backend that gave no result gave none."""
        return {name: out.failure for name, out in self.outcomes.items() if out.failure}

    @functools.cached_property
    def verdicts(self) -> Mapping[str, Verdict]:
        """One for each backend that gave a result, if the reference gave one too."""
        verdicts = judging.judge(self)
        self.status.unverified.difference_update(verdicts)
        self.status.unverified.update(n for n, verdict in verdicts.items() if not verdict.agrees)
        if self.session.is_users_own:
            run_state.count_plain_call(self, verdicts)
        return verdicts

    def stage(self, backend: str) -> Stage | None:
        """Where the backend failed, or `None` if it did not."""
        if backend not in self.outcomes:
            raise UsageError(unknown("backend", backend, self.outcomes))
        verdict = None if self.outcomes[backend].failure else self.verdicts.get(backend)
        if failure := self.outcomes[backend].failure:
            return failure.stage
        return Stage.MISMATCH if verdict and verdict.fails else None

    @property
    def failed(self) -> dict[str, str]:
        """For each backend that failed, the stage at which it did."""
        left_out = {*self.expected, *self.uncounted}
        stages = ((name, self.stage(name)) for name in self.outcomes if name not in left_out)
        return {name: str(stage) for name, stage in stages if stage}

    @property
    def undecided(self) -> dict[str, str]:
        """For each backend that could not be judged: why, and what would settle it."""
        verdicts = ((n, v) for n, v in self.verdicts.items() if n not in self.uncounted)
        return {name: verdict.unknown for name, verdict in verdicts if verdict.unknown}

    def signature(self, backend: str) -> Signature | None:
        if not (stage := self.stage(backend)):
            return None
        if failure := self.outcomes[backend].failure:
            return dataclasses.replace(failure.signature or Signature(stage), backend=backend)
        return Signature(stage, backend, judging.mismatch_kind(self.verdicts[backend]))

    @property
    def warnings(self) -> list[str]:
        """Why an agreement proves little, such as an output that is all zeros."""
        agreeing = (verdict for verdict in self.verdicts.values() if verdict.agrees)
        return list(dict.fromkeys(text for verdict in agreeing for text in verdict.warnings))

    @property
    def routes(self) -> dict[str, str]:
        """How the function reached each backend, and where that differs from a deployment."""
        return {name: out.route_text for name, out in self.outcomes.items() if out.route_text}

    @property
    def agrees(self) -> bool:
        """Whether every backend was judged and passed. With `strict`, a warning fails too."""
        vacuous = self.session.settings.strict and self.warnings
        return bool(self.verdicts) and not (self.failed or self.undecided or vacuous)

    def __bool__(self) -> bool:
        """`assert result` would otherwise always pass."""
        return self.agrees

    @property
    def outputs(self) -> dict[str, Any]:
        """Each backend's result as NumPy values, in the function's own structure."""
        return ByBackend({name: self.output_of(name) for name in self.outcomes})

    def output_of(self, backend: str) -> Any:
        if failure := self.outcomes[backend].failure:
            return NoResult(str(failure.stage), failure.summary)
        return arguments.pack(self.structure, [*map(_for_user, self.outcomes[backend].outputs)])

    def results(self, backend: str) -> dict[str, Array]:
        return results_by_path(self.call.graph, self.outcomes[backend])

    def with_tolerances(self, tolerances: Sequence[Tolerance], inherit: bool = True) -> Self:
        """The same outcomes, to be judged by these tolerances on top of the session's."""
        stated = self.session.canonical([tolerances])
        outcome = self.outcomes.get(self.reference)
        for rule in tolerances if outcome and not outcome.failure else ():
            paths = list(self.results(self.reference))
            if rule.output is not None and not any(map(rule.covers, paths)):
                problem = unknown("output", rule.output, paths)
                raise UsageError(f"In a tolerance for {self.call.title}: {problem}")
        if inherit and not stated:
            return self
        return dataclasses.replace(self, rules=[*self.rules, *stated] if inherit else stated)

    def excusing(self, expected: Collection[str], uncounted: Collection[str] = ()) -> Self:
        """The same verdicts, with these backends left out of `failed`."""
        other = dataclasses.replace(self, expected=expected, uncounted=uncounted)
        vars(other)["verdicts"] = self.verdicts
        return other

    def assert_all_close(
        self, rtol: float | None = None, atol: float | None = None, **limits: Any
    ) -> Self:
        """Raises unless every backend agrees. With no limit given, the referee decides.

        The other limits are `max_ulps`, `mismatch_fraction`, `top_k` and `tolerances`.
        """
        __tracebackhide__ = True
        self.with_tolerances(stated_tolerances(rtol=rtol, atol=atol, **limits))._raise_if_red()
        return self

    def assert_all_equal(self) -> Self:
        """Raises unless every value equals the reference's, whatever tolerances the session has."""
        __tracebackhide__ = True
        self.with_tolerances([EXACT], inherit=False)._raise_if_red()
        return self

    def _raise_if_red(self) -> None:
        __tracebackhide__ = True
        error, reasons = self.error(), "; ".join(self.warnings)
        if self.failed and error and self.session.settings.locate:
            error.args = (f"{error}\n\n{self.locate()}",)
        elif not error and not self.verdicts:
            error = VerdictError(self.message())
        elif not error and not self.agrees:
            error = VerdictError(f"strict: {self.call.title} proves nothing: {reasons}.")
        if error:
            raise run_state.raising(error)
        if reasons:
            warnings.warn(f"{self.call.title} proves little: {reasons}.", stacklevel=3)

    def error(self, remarks: str = "") -> Exception | None:
        """What an assertion raises if a backend has failed, or could not be judged."""
        if not (self.failed or self.undecided):
            return None
        error: Any = (MismatchError if self.failed else UndecidedError)(self.message() + remarks)
        if self.failures.keys() - set(self.expected):
            # A call on `tf` alone raises what TensorFlow raised, as calling the module would.
            own = next(iter(self.failures.values())).error if len(self.outcomes) == 1 else None
            error = own or BackendError(*error.args)
        error.comparison = self
        return error  # type: ignore[no-any-return]

    def message(self, bundle: Path | None = None) -> str:
        return messages.describe(self, bundle)

    def __repr__(self) -> str:
        return self.message()

    def _repr_html_(self) -> str:
        """How a notebook shows it: a row for each backend, and then the details of a failure."""
        rows = [("backend", "result", "largest error", "notes"), *messages.overview(self)]
        return messages.as_html(self.call.title, rows, "" if self.agrees else self.message())

    def locate(self, backend: str | None = None) -> Locations:
        """Finds the op at fault, on this backend or on each one that failed."""
        from lockstep.diagnose.explanation import explain_failures

        if backend is not None and backend not in self.outcomes:
            raise UsageError(unknown("backend", backend, self.outcomes))
        return explain_failures(self, [backend] if backend else list(self.failed))

    def save(self, folder: str | os.PathLike[str], name: str = "", message: str = "") -> Path:
        """Writes the call as a bundle, which `lockstep replay`, `locate` and `reduce` take."""
        session, path = self.session, Path(os.path.abspath(folder))
        manifest.check_replaceable(path)
        facts, programs = {}, {}
        for backend, spec in session.backends.items():
            if backend in self.outcomes and not spec.is_tf:
                if not (ready := session.client(backend).ready):
                    continue
                facts[backend] = {"version": ready.info.version, "device": ready.info.device}
                if backend in self.failed and ready.form == "stablehlo":
                    if plan := session.made_plan(self.call, backend):
                        programs[backend] = plan.program
                        facts[backend].update(session.describe(backend, plan))
        bundle = bundles.Bundle(
            name or self.call.graph.name,
            self.call,
            self.reference,
            self.outcomes,
            session.backends,
            {backend: Stage(stage) for backend, stage in self.failed.items()},
            self.rules,
            self.audits,
            self.quality,
        )
        bundles.write(path, bundle, message or self.message(path), facts, programs)
        return path

    def file(self, name: str, write: bool = True) -> Filed:
        """Saves a failure under the artifacts folder, and finds its op if `locate` is set."""
        settings, failed, folder, ending = self.session.settings, self.failed, None, []
        locations: dict[str, Any] = {}
        if write and (self.undecided or any(s != Stage.UNAVAILABLE for s in failed.values())):
            try:
                folder = self.save(folders.new_bundle_path(settings.artifacts_dir, name), name)
            except UsageError as problem:
                ending = [f"  No bundle was written. {problem}"]
        if folder:
            can_locate = failed and self.reference not in failed
            step = "locate" if can_locate and not settings.locate else "replay"
            if settings.locate and can_locate:
                locations = (answer := self.locate()).by_backend
                for facts in locations.values():
                    manifest.write_location(folder, facts)
                sliced = not all(f["why_not"] or "layers" in f for f in locations.values())
                ending, step = [str(answer), ""], "reduce" if sliced else step
            ending.append(messages.next_command(step, folder))
        stored = {"bundle": str(folder)} if folder else {}
        cells = {
            backend: {**self.cell_fields(backend), **stored, "location": locations.get(backend, {})}
            for backend in failed
        }
        return Filed(folder, self.message(folder), "\n".join(ending), cells)

    def cell_fields(self, backend: str) -> dict[str, Any]:
        """What a results file keeps of a backend's failure."""
        signature = self.signature(backend)
        assert signature
        parts = {key: part for key, part in dataclasses.asdict(signature).items() if part}
        fields = {
            "stage": str(signature.stage),
            "error": messages.one_line(self, backend),
            "signature": {**parts, "stage": str(signature.stage)},
        }
        verdict = self.verdicts.get(backend)
        finding = verdict and next(finding for finding in verdict.findings if finding.fails)
        if finding and finding.path != judging.AUDIT:
            sides = (self.results(name)[finding.path] for name in (self.reference, backend))
            fields["picture"] = picture(finding.path, next(sides), next(sides), finding)
        return fields


@dataclass(frozen=True)
class Filed:
    """A failure that has been written down."""

    bundle: Path | None
    message: str
    ending: str
    """The lines that follow the message: the op at fault if it was looked for, and what to run."""
    cells: Mapping[str, dict[str, Any]]
    """For each backend that failed, the fields of its cell in a results file."""

    @property
    def text(self) -> str:
        return f"{self.message}\n\n{self.ending}".rstrip()


def stated_tolerances(tolerances: Any = None, **limits: Any) -> list[Tolerance]:
    """The arguments of `assert_all_close`, as one level of tolerances."""
    stated = {key: value for key, value in limits.items() if value is not None}
    for key in stated.keys() - set(LIMITS):
        raise UsageError(unknown("limit", key, [*LIMITS, "tolerances"]))
    return [Tolerance(**stated), *as_tolerances(tolerances)]


def _for_user(value: Array) -> Any:
    """A copy, so that changing it alters no verdict and no variable.

    A large array is shared instead, read-only. Scalars are NumPy scalars, as from `.numpy()`.
    """
    if not value.ndim:
        return value[()]
    return value.copy() if value.nbytes <= MAX_COPIED_BYTES else value
