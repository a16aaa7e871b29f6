"""The result of `lockstep check`: a table of function by backend, as text, JSON and results."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lockstep import console
from lockstep.check.generation import Choice
from lockstep.check.remedy import Remedy
from lockstep.compare.quality import NO_BAR, Quality
from lockstep.compare.verdict import WITHIN_QUANTISATION
from lockstep.comparison import Comparison
from lockstep.diagnose import layers
from lockstep.engine import messages, quantised
from lockstep.errors import BackendError, LockstepError, MismatchError, UndecidedError, VerdictError
from lockstep.outcome import Stage
from lockstep.record.results import ERROR, Cell, Status
from lockstep.run_state import run_state
from lockstep.session import Session


@dataclass
class Tally:
    """One function on one backend, over all its samples."""

    stage: Stage | None = None
    """Of the first failure."""
    unknown: str = ""
    """Why a sample could not be judged, and what would settle it."""
    compared: int = 0
    max_error: float = 0.0
    misplaced: bool = False
    by_rounding: bool = False
    quality: Quality | None = None
    notes: dict[str, None] = field(default_factory=dict)
    warnings: dict[str, None] = field(default_factory=dict)
    cautions: Sequence[str] = ()
    """Warnings about the inputs or the file. The comparison holds, so --strict ignores them."""
    scheme: str = ""
    by_quality: bool = False
    worst_samples: Sequence[Mapping[str, Any]] = ()
    layers: Mapping[str, Any] = field(default_factory=dict)
    """What `--layers` found, as JSON."""
    remedy: Remedy | None = None
    size: int | None = None
    seconds: float | None = None
    """For one of several candidates: its bytes, and the time of one call."""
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
        self.unknown = self.unknown or verdict.unknown
        self.max_error = max(self.max_error, verdict.max_abs)
        self.misplaced |= any(finding.misplaced for finding in verdict.findings)
        self.by_rounding |= verdict.by_rounding
        self.notes.update(dict.fromkeys(comparison.outcomes[backend].notes))
        self.notes.update(dict.fromkeys(quantised.tie_notes(verdict.findings)))
        self.warnings.update(dict.fromkeys(verdict.warnings))
        verdict.add_sharpness(self.sharpness)
        rulings = (f.ruling for f in verdict.findings if f.agrees and f.ruling)
        if not self.remark:
            self.remark = next((note for ruling in rulings for note in ruling.notes), "")
            self.notes.update(dict.fromkeys([self.remark] * bool(self.remark)))
        outcome = comparison.outcomes[backend]
        self.scheme, self.cautions = outcome.scheme, outcome.cautions

    def to_json(self) -> dict[str, Any]:
        facts = {
            "verdict": self.stage or ("undecided" if self.unknown else "agrees"),
            "undecided": None if self.stage else self.unknown or None,
            "calls_compared": self.compared,
            "max_error": self.max_error,
            "sharpness": self.sharpness,
            "notes": list(self.notes),
            "warnings": [*self.warnings, *self.cautions],
            "route": self.route,
            "bundle": self.fields.get("bundle"),
        }
        if quality := self.quality:
            facts.update(quality.to_json(), scheme=self.scheme, worst_samples=self.worst_samples)
            bar = quality.bar(quality.weakest)
            facts["min_snr_db"] = bar if self.by_quality and bar != NO_BAR else None
        return {
            **facts,
            **self.weight,
            **self.layers,
            **({"remedy": self.remedy.to_json()} if self.remedy else {}),
        }

    @property
    def weight(self) -> dict[str, Any]:
        return {} if self.size is None else {"bytes": self.size, "seconds": self.seconds}

    @property
    def verdict(self) -> str:
        text = "agrees" + " (rounding)" * self.by_rounding
        text = WITHIN_QUANTISATION if self.by_quality and self.scheme else text
        return f"FAILS: {self.stage}" if self.stage else "UNDECIDED" if self.unknown else text

    def columns(self) -> dict[str, str]:
        """Its row in the table of several candidates."""
        quality = self.quality if self.quality and self.compared else None
        found = (
            {"SNR": f"{quality.snr:.1f} dB".replace("inf dB", "exact")}
            if quality and quality.paths
            else {}
        )
        found |= quality.figures() if quality else {}
        found |= {} if self.size is None else {"size": console.size(self.size)}
        return found | ({"latency": f"{self.seconds * 1000:.3g} ms"} if self.seconds else {})

    def quality_lines(self, label: str) -> list[str]:
        details = self.quality and self.size is None and self.quality.details()
        lines = [f"Quality: {label}: {details}."] if details else []
        if len(self.worst_samples) > 1 and (self.scheme or self.stage or self.size is None):
            worst = (
                f"{row['name']} ({', '.join(_figure(*item) for item in list(row.items())[1:])})"
                for row in self.worst_samples
            )
            lines.append(f"Worst samples: {label}: {'; '.join(worst)}.")
        return lines

    def __str__(self) -> str:
        text = self.verdict
        if self.misplaced:
            text += ", NaN or inf differs"
        elif self.compared:
            text += f", error {self.max_error:.1e}"
        return f"{text}, {self.quality}" if self.quality and self.quality.paths else text


def _figure(name: str, value: float) -> str:
    return f"{value:.1f} dB" if name == "snr_db" else f"{name} {value:g}"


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
    untested: dict[str, str] = field(default_factory=dict)
    """The functions whose generated inputs test too little, and why."""
    models: dict[str, Tally] = field(default_factory=dict)
    """With several candidates: for each function, the size and latency of the model's own file."""

    @property
    def _tallies(self) -> list[tuple[str, str, Tally]]:
        return [(f, name, tally) for f, row in self.table.items() for name, tally in row.items()]

    @property
    def failed(self) -> dict[str, str]:
        """For each backend that failed, the stage of its first failure."""
        return {name: str(t.stage) for _, name, t in reversed(self._tallies) if t.stage}

    @property
    def undecided(self) -> dict[str, str]:
        """For each backend that did not fail and could not be judged, the first reason."""
        tallies = ((name, t) for _, name, t in reversed(self._tallies) if name not in self.failed)
        targets = (name for name in [*self.session.backends][1:] if name not in self.failed)
        unchecked = {name: why for name in targets for why in self._unchecked[:1]}
        return {**unchecked, **{name: tally.unknown for name, tally in tallies if tally.unknown}}

    @property
    def _unchecked(self) -> list[str]:
        """One text for each function that was left out."""
        fix = "To leave it out, name the others with --functions."
        return [f"{name} was not checked. {why} {fix}" for name, why in self.left_out.items()]

    @property
    def agrees(self) -> bool:
        unproven = any(tally.warnings for *_, tally in self._tallies)
        return not (self.failed or self.undecided or (self.session.settings.strict and unproven))

    @property
    def _layers(self) -> Mapping[str, Any]:
        """Of the first file that failed, or else of the first."""
        found = [tally for *_, tally in self._tallies if tally.layers]
        return min(found, key=lambda tally: not tally.stage).layers if found else {}

    @property
    def layers(self) -> list[dict[str, Any]]:
        """With `layers=True`: each layer's figures, in execution order."""
        return list(self._layers.get("layers", ()))

    @property
    def at_fault(self) -> list[str]:
        """With `layers=True`: the names of the layers at fault, worst first."""
        return list(self._layers.get("at_fault", ()))

    def __bool__(self) -> bool:
        return self.agrees

    def assert_all_close(self) -> None:
        __tracebackhide__ = True
        if not self.agrees:
            stages = set(self.failed.values())
            kind: type[LockstepError] = UndecidedError if self.undecided else VerdictError
            if stages:
                kind = MismatchError if stages == {Stage.MISMATCH} else BackendError
            raise run_state.raising(kind(str(self).strip()))
        for function, text in {(f, w): 0 for f, _, tally in self._tallies for w in tally.warnings}:
            warnings.warn(f"{function} proves little: {text}.", stacklevel=2)

    def to_json(self) -> dict[str, Any]:
        """What `lockstep check --json` prints."""
        return {
            "format_version": 1,
            "passed": self.agrees,
            "undecided": self.undecided,
            "reference": self.session.reference,
            "seed": self.seed,
            "functions": {
                f: {b: t.to_json() for b, t in row.items()} for f, row in self.table.items()
            },
            "inputs": {
                function: {name: _choice_json(choice) for name, choice in own.items()}
                for function, own in self.inputs.items()
            },
            **self._layers,
            **next(({"remedy": t.remedy.to_json()} for *_, t in self._tallies if t.remedy), {}),
            **({"model": {f: own.weight for f, own in self.models.items()}} if self.models else {}),
            "left_out": self.left_out,
            "messages": self.messages,
        }

    def to_cells(self, file: str, command: str) -> list[Cell]:
        strict, cells = self.session.settings.strict, []
        for function, name, tally in self._tallies:
            failed = tally.stage or (strict and tally.warnings and not tally.unknown)
            plain = tally.unknown or "\n".join([str(tally), *tally.warnings])
            fields: dict[str, Any] = {
                "message": tally.message or plain,
                "stage": str(tally.stage or ERROR) if failed else "",
                "compared": tally.compared,
                "warnings": list(tally.warnings),
                "sharpness": tally.sharpness,
                **tally.fields,
                "layers": dict(tally.layers),
            }
            status = (
                Status.FAILED if failed else Status.UNDECIDED if tally.unknown else Status.PASSED
            )
            cells.append(Cell(file, function, name, status, rerun=command, **fields))
        return cells + [
            Cell(file, function, name, Status.UNDECIDED, message=why, rerun=command)
            for function, why in zip(self.left_out, self._unchecked, strict=True)
            for name in [*self.session.backends][1:]
        ]

    def _rows_of_candidates(self) -> list[list[str]]:
        rows = [(f, name, tally.verdict, tally.columns()) for f, name, tally in self._tallies]
        rows += [(f, "the model", "", own.columns()) for f, own in self.models.items()]
        names = list(dict.fromkeys(name for *_, own in rows for name in own))
        names.sort(key=lambda name: name in ("size", "latency"))
        cells = [[*start, *(own.get(name, "") for name in names)] for *start, own in rows]
        table = [["function", "candidate", "verdict", *names], *cells]
        return [row[len(self.table) == 1 :] for row in table]

    def _rows(self) -> list[list[str]]:
        if any(tally.size is not None for *_, tally in self._tallies):
            return self._rows_of_candidates()
        header = ["function", *next(iter(self.table.values()))]
        return [header, *([name, *map(str, row.values())] for name, row in self.table.items())]

    def _findings(self) -> list[str]:
        parts = []
        for function, name, tally in self._tallies:
            if facts := dict(tally.layers):
                table = [*layers.table_lines(facts), ""] if facts["layers"] else []
                lines = f"Layers of {function} on {name}", "", *table, *layers.summary_lines(facts)
                parts.append("\n".join(lines))
            parts += [str(tally.remedy)] if tally.remedy else []
        return parts

    def _remarks(self) -> list[str]:
        tallies = self._tallies
        lines = [line for f, name, t in tallies for line in t.quality_lines(f"{f} on {name}")]
        lines += [f"Route: {name}: {t.route}." for _, name, t in tallies if t.route]
        lines += [f"Note: {name}: {note}." for _, name, t in tallies for note in t.notes]
        lines += [f"Warning: {f}: {w}." for f, _, t in tallies for w in (*t.warnings, *t.cautions)]
        unknown = ((f, name, t.unknown) for f, name, t in tallies if t.unknown and not t.stage)
        lines += [f"Undecided: {function} on {name}: {why}" for function, name, why in unknown]
        lines += [f"Undecided: {why}" for why in self._unchecked]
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
            *self._findings(),
            "\n".join(console.table(self._rows()) + self._remarks()),
        )
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        details = "\n\n".join(
            [*self.messages, *self._findings(), "\n".join(self._remarks())]
        ).strip()
        return messages.as_html(f"Against {self.session.reference}", self._rows(), details)


def _choice_json(choice: Choice | str) -> dict[str, Any]:
    ends = {} if isinstance(choice, str) else {"low": choice.low, "high": choice.high}
    return {**ends, "text": str(choice)}
