"""Runs each sample on each backend, and keeps one cell of the table for each pair."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lockstep.backends.registry import BackendSpec
from lockstep.backends.shipped import QUANTISED
from lockstep.check.samples import Sample
from lockstep.compare.quality import Quality, Thresholds
from lockstep.compare.tolerance import Rules, Tolerance
from lockstep.compare.verdict import Verdict
from lockstep.diagnose import filing
from lockstep.errors import UsageError
from lockstep.execution.call import Call, results_by_path
from lockstep.execution.instances import Instances
from lockstep.execution.judged import Judged
from lockstep.execution.judging import judge
from lockstep.model.tracing import Model
from lockstep.outcome import Stage
from lockstep.record import folders
from lockstep.record.bundle import Bundle
from lockstep.settings import Settings

CANDIDATE = "candidate"

# A quantised file's floats are judged by their quality. Their type and NaNs are still checked.
_ANY_FINITE = Tolerance(backend=CANDIDATE, rtol=0, atol=1e300)


@dataclass
class Cell:
    stage: Stage | None = None
    """The first failure."""
    compared: int = 0
    max_error: float = 0.0
    misplaced: bool = False
    by_rounding: bool = False
    quality: Quality | None = None
    notes: dict[str, None] = field(default_factory=dict)
    warnings: dict[str, None] = field(default_factory=dict)
    bundle: Path | None = None
    message: str = ""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """What a results file keeps of the failure."""


@dataclass
class Checker:
    model: Model
    specs: Sequence[BackendSpec]
    """The reference first."""
    settings: Settings
    rules: Rules
    thresholds: Thresholds
    by_quality: bool | None
    """Whether to judge the candidate by its quality. `None` does so if it is quantised."""
    progress: Callable[[str], None]
    messages: list[str] = field(default_factory=list)

    def check(self, function: str, samples: Sequence[Sample]) -> dict[str, Cell]:
        """State carries from one sample to the next. A backend stops at its first failure."""
        reference = self.specs[0].name
        instances = Instances(self.model, reference, self.settings.backend_timeout)
        cells = {spec.name: Cell() for spec in self.specs[1:]}
        twins = [s.name for s in self.specs if s.computes_like == self.specs[0].computes_like]
        for count, sample in enumerate(samples, 1):
            running = [spec for spec in self.specs[1:] if not cells[spec.name].stage]
            if not running:
                break
            names = ", ".join(spec.name for spec in running)
            self.progress(f"{function}: {sample.label} ({count} of {len(samples)}) on {names}")
            call = instances.call(sample.binding, [self.specs[0], *running])
            self._refuse_bad_input(call, sample)
            quantised = CANDIDATE in call.outcomes and QUANTISED in call.outcomes[CANDIDATE].notes
            if quantised if self.by_quality is None else self.by_quality:
                cells[CANDIDATE].quality = cells[CANDIDATE].quality or Quality(self.thresholds)
            loose = [[_ANY_FINITE]] if any(cell.quality for cell in cells.values()) else []
            verdicts = judge(call, [*self.rules, *loose], twins)
            for name, verdict in verdicts.items():
                _tally(cells[name], call, name, verdict)
            self._file(call, function, sample, verdicts, cells)
        for name, cell in cells.items():
            if cell.quality and cell.quality.drowns_the_inputs:
                cell.warnings["the error is larger than the effect that the inputs have"] = None
            if cell.quality and not cell.stage and not cell.quality.passes:
                cell.stage, limits = Stage.MISMATCH, self.thresholds
                cell.message = (
                    f"Disagreements with {reference} in {function}: the {name} has {cell.quality}. "
                    f"It needs --min_snr={limits.min_snr:g} and --min_top_k={limits.min_top_k:g}."
                )
                self.messages.append(cell.message)
        return cells

    def _refuse_bad_input(self, call: Call, sample: Sample) -> None:
        for name, outcome in call.outcomes.items():
            if failure := outcome.failure:
                if failure.stage is Stage.UNAVAILABLE:
                    raise UsageError(f"{name} is unavailable: {failure.summary}")
                if name == call.reference and not self.specs[0].factory:
                    raise UsageError(
                        f"TensorFlow rejects {sample.label} in {call.title}. {failure.summary}"
                    )

    def _file(
        self,
        call: Call,
        function: str,
        sample: Sample,
        verdicts: Mapping[str, Verdict],
        cells: Mapping[str, Cell],
    ) -> None:
        judged = Judged(call, verdicts)
        if not (failed := judged.failed):
            return
        folder = folders.new_bundle_path(self.settings.artifacts_dir, f"check.{function}")
        text = judged.message(folder)
        specs = {spec.name: spec for spec in self.specs}
        title = f"{function}, {sample.label}"
        bundle = Bundle(title, call, self.model.initial, specs, failed, self.rules, text, verdicts)
        self.progress(f"{function}: writing {folder}")
        ending = filing.file_bundle(folder, bundle, self.settings)
        self.messages.append("\n".join([text, f"  Inputs: {sample.label}", "", *ending]))
        facts = filing.failure_facts(folder, bundle)
        for name, cell in cells.items():
            # Without the reference's result, no backend can be said to agree.
            if not cell.stage and (blamed := name if name in failed else call.reference) in failed:
                cell.stage, cell.bundle = failed[blamed], folder
                cell.message, cell.facts = self.messages[-1], facts[blamed]


def _tally(cell: Cell, call: Call, name: str, verdict: Verdict) -> None:
    cell.compared += 1
    cell.max_error = max(cell.max_error, verdict.max_abs)
    cell.misplaced |= any(finding.misplaced for finding in verdict.findings)
    cell.by_rounding |= verdict.by_rounding
    cell.notes.update(dict.fromkeys(call.outcomes[name].notes))
    warnings = [w for w in verdict.warnings if not (cell.quality and "all zeros" in w)]
    cell.warnings.update(dict.fromkeys(warnings))
    if cell.quality and verdict.agrees:
        expected, actual = (
            results_by_path(call.graph, call.outcomes[n]) for n in (call.reference, name)
        )
        for finding in verdict.findings:
            if finding.inexact:
                cell.quality.add(finding.path, expected[finding.path], actual[finding.path])
