"""`Comparison`: what each backend made of one call, and the verdicts on it."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lockstep.backends.registry import ByBackend
from lockstep.compare.tolerance import EXACT, LIMITS, Tolerance, as_tolerances
from lockstep.compare.verdict import Verdict
from lockstep.diagnose import saving
from lockstep.diagnose.explanation import Locations, explain_failures
from lockstep.engine import messages
from lockstep.engine.judged import Judged
from lockstep.errors import (
    BackendError,
    MismatchError,
    UndecidedError,
    UsageError,
    VerdictError,
    unknown,
)
from lockstep.outcome import Stage
from lockstep.record import folders, manifest
from lockstep.run_state import run_state


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Judged):
    """The result of one call on several backends. See docs/reference/api.md."""

    is_counted: bool = False
    """Whether it is a call of the plain API, which a test run's summary counts."""

    @functools.cached_property
    def verdicts(self) -> Mapping[str, Verdict]:
        """A result that nothing reads has tested nothing, so it is counted only now."""
        if self.is_counted:
            run_state.count_plain_call(self, self._verdicts)
        return self._verdicts

    @property
    def outputs(self) -> dict[str, Any]:
        """Each backend's result as NumPy values, in the function's own structure."""
        return ByBackend({name: self.output_of(name) for name in self.outcomes})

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
        if self.failed and error and self.runners.settings.locate:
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
            # A call on the source alone raises what that raised, as calling the module would.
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
        if backend is not None and backend not in self.outcomes:
            raise UsageError(unknown("backend", backend, self.outcomes))
        return explain_failures(self, [backend] if backend else list(self.failed))

    def save(self, folder: str | os.PathLike[str], name: str = "", message: str = "") -> Path:
        """Writes the call as a bundle, which `lockstep replay`, `locate` and `reduce` take."""
        return saving.save(self, Path(os.path.abspath(folder)), name, message)

    def file(self, name: str, write: bool = True) -> Filed:
        """Saves a failure under the artifacts folder, and finds its op if `locate` is set."""
        settings, failed, folder, ending = self.runners.settings, self.failed, None, []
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
            backend: {
                **messages.cell_fields(self, backend),
                **stored,
                "location": locations.get(backend, {}),
            }
            for backend in failed
        }
        return Filed(folder, self.message(folder), "\n".join(ending), cells)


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
