"""Turns one failure into a finding: locates it, names its group, and reduces it to a bundle."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lockstep.arrays import dtype_name, same_bits
from lockstep.backends.registry import BUILT_IN
from lockstep.diagnose import bug_report, explanation, saving
from lockstep.diagnose.explanation import Owner
from lockstep.diagnose.locate import REPEATS, Location, ancestors, search
from lockstep.diagnose.probes import Probe, Prober, smaller_probes
from lockstep.engine import messages
from lockstep.engine.judged import Judged
from lockstep.engine.runners import Runners
from lockstep.fuzz import findings
from lockstep.fuzz.catalogue import kind_of
from lockstep.fuzz.findings import UNSUPPORTED, Finding
from lockstep.fuzz.programs import FILE_NAME, Program, Statement
from lockstep.fuzz.steering import Experience, feeding_features, pair_feature, slice_feature
from lockstep.ir.trace import Step, Trace
from lockstep.outcome import Stage
from lockstep.record import manifest

SHRINK_SECONDS = 6.0
"""For the shapes and values of one finding. `lockstep reduce` can go on from there."""

_REFUSAL_WEIGHT = 3
"""How many times a refusal counts against its features. A wrong result counts twice."""

SLOW_FACTOR = 3
"""A hang is a finding only if its reduced program also passes this many times the timeout."""


@dataclass(frozen=True)
class Triage:
    program: Program
    index: int
    plain: Runners
    """Has the backend with its own options, where the failure may have come from a variation."""
    is_wanted: Callable[[Finding], bool]
    """Whether a finding is new, or smaller than the one that the campaign has."""
    folder: Path
    """Where its bundle goes."""

    def of(
        self, failed: Judged, backend: str, experience: Experience
    ) -> tuple[Finding | None, list[str]]:
        """The finding, unless nobody is at fault, and the features to blame."""
        stage, failure = failed.stage(backend), failed.failures.get(backend)
        assert stage
        named = self.program.statement_of(failure.op) if failure and failure.op else None
        # A hang is not run again here, as each try costs the whole timeout.
        reruns = range(
            REPEATS * (stage in (Stage.MISMATCH, Stage.RUN) or _crashed_running(failed, backend))
        )
        is_flaky = not all(_fails_again(failed, backend) for _ in reruns)

        @functools.cache
        def located() -> Location:
            suspects = functools.partial(self._suspects, failed, backend, named, experience)
            return search(failed, backend, tries=1 + is_flaky, suspects=suspects)

        if named and findings.kind_of(stage) == UNSUPPORTED and backend != failed.reference:
            # The error's own words make the group, so only its first failure has to be located.
            return self._of_whole(failed, backend, located), _blamed([named]) * _REFUSAL_WEIGHT
        if is_flaky or located().flaky:
            return self._of_whole(failed, backend, located, findings.FLAKY), []
        if not (probe := located().probe):
            return self._of_whole(failed, backend, located), []
        found = (self.program.statement_of(step.name) for step in probe.piece.steps)
        blamed = _blamed(list({id(s): s for s in found if s}.values()))
        blamed *= _REFUSAL_WEIGHT if findings.kind_of(stage) == UNSUPPORTED else 2
        owner = explanation.whose_bug(probe)[0]
        if owner is Owner.NOBODY or (stage is Stage.TIMEOUT and _is_only_slow(located())):
            return None, blamed
        ops = [step.op.type for step in probe.piece.steps]
        blamed += [slice_feature(ops)] * (stage in (Stage.MISMATCH, Stage.CRASH))
        finding = self._finding(probe.comparison, backend, ops, owner, _trait(probe))
        if self.is_wanted(finding):
            self._write(finding, failed, located())
        return finding, blamed

    def of_crash_in_tensorflow(self, failed: Judged) -> Finding:
        """For one statement that ends the process. It cannot be traced, so it stays whole."""
        ops = sorted({op.type for op in failed.call.program.ops()} - {"Const", "Identity", "NoOp"})
        finding = self._finding(failed, failed.reference, ops, Owner.REFERENCE, "")
        if self.is_wanted(finding):
            self._write(
                finding, failed, Location(finding.backend, True, "TensorFlow itself crashes.")
            )
        return finding

    def _of_whole(
        self, failed: Judged, backend: str, located: Callable[[], Location], trait: str = ""
    ) -> Finding:
        """For a failure whose group does not depend on its ops."""
        finding = self._finding(failed, backend, [], Owner.BACKEND, trait)
        if self.is_wanted(finding):
            self._write(finding, failed, located())
        return finding

    def _suspects(
        self,
        failed: Judged,
        backend: str,
        named: Statement | None,
        experience: Experience,
        trace: Trace,
    ) -> Iterator[Sequence[Step]]:
        """First the ops of earlier findings. Then, for a wrong result, the fewest steps that
        compute one wrong output. Otherwise the statement that the error names, or those that the
        steering trusts least."""
        if failed.stage(backend) in (Stage.MISMATCH, Stage.CRASH):
            yield [step for ops in experience.failed_slices() for step in _joined(trace, ops)]
        if verdict := failed.verdicts.get(backend):
            wrong = (trace.named.get(f.path) for f in verdict.findings if f.fails)
            lasts = [value.producer for value in wrong if value and value.producer]
            yield min(([last, *ancestors(last)] for last in lasts), key=len, default=[])
            return

        def doubt(statement: Statement) -> float:
            return 1 - experience.chance(statement.features) + experience.risk(statement.features)

        doubted = [s for s in self.program.statements if doubt(s) > 0.1]
        near = [
            s
            for s in self.program.statements
            if named and not s.results.keys().isdisjoint(named.reads)
        ]
        for group in ([named], [named, *near]) if named else (sorted(doubted, key=doubt)[-3:],):
            yield [
                step
                for step in trace.steps
                if any(self.program.statement_of(step.name) is s for s in group)
            ]

    def _finding(
        self, failed: Judged, backend: str, ops: list[str], owner: Owner, trait: str
    ) -> Finding:
        runners, signature = failed.runners, failed.signature(backend)
        assert signature
        spec = runners.backends[backend]
        compiler = spec.family if backend in BUILT_IN and spec.family else backend
        if owner is Owner.REFERENCE:
            compiler = failed.reference
        elif owner is Owner.EXPORT or signature.stage is Stage.IMPORT or backend == "tf_xla":
            compiler = "xla"
        elif backend in BUILT_IN and spec.family.startswith("iree_"):
            compiler = "iree"
        key = findings.key_of(compiler, signature, ops, trait)
        # This is all that the page has of a finding for whose bundle there is no room.
        cell = {"error": messages.one_line(failed, backend), "message": self.program.source}
        return Finding(key, backend, str(signature.stage), self.index, ops, cell=cell)

    def _write(self, finding: Finding, failed: Judged, location: Location) -> None:
        """Fills in the finding's details, and writes its bundle."""
        backend = finding.backend
        location = _shrunk(self._with_plain_options(location))
        reduced = location.probe.comparison if location.probe else failed
        facts = explanation.summarise(location)
        finding.ops = [op["type"] for op in facts["ops"]] or finding.ops
        # The lines are those of the whole program, and the page shows the reduced one.
        facts["ops"] = [{**op, "source": None, "code": None} for op in facts["ops"]]
        own, plain = (s.backends[backend].options for s in (reduced.runners, self.plain))
        finding.options = {key: value for key, value in own.items() if plain.get(key) != value}
        finding.error = messages.one_line(reduced, backend)
        message = (
            "\n".join(explanation.lines(facts))
            if location.probe
            else messages.describe(reduced, None)
        )
        finding.cell = {
            **messages.cell_fields(reduced, backend),
            "message": message,
            "location": facts,
        }
        saving.save(reduced, self.folder, f"fuzz.{finding.name}", message)
        (self.folder / FILE_NAME).write_text(self.program.source, "utf-8")
        manifest.write_location(self.folder, facts)
        if location.probe:
            # Refusals are many, and to run a Python script costs an import of TensorFlow.
            is_bug = finding.kind != UNSUPPORTED
            bug_report.write(self.folder / bug_report.FOLDER, location, prove=is_bug)

    def _with_plain_options(self, location: Location) -> Location:
        """The same slice on the backend's own options, if it fails there too."""
        probe = location.probe
        if probe and probe.comparison.runners is not self.plain:
            prober = Prober(self.plain, probe.signature, lambda _: None)
            if again := prober.failing(probe.piece, exactly=probe.signature):
                return dataclasses.replace(location, probe=again, prober=prober)
        return location


def _fails_again(failed: Judged, backend: str) -> bool:
    """The same bits need no second verdict, which may have taken an audit."""
    again = failed.runners.run(failed.call)
    if not (failed.failures or again.failures):
        results = [(failed.results(name), again.results(name)) for name in failed.outcomes]
        if all(same_bits(value, new[path]) for old, new in results for path, value in old.items()):
            return True
    return Judged.of(again).stage(backend) is failed.stage(backend)


def _joined(trace: Trace, op_types: set[str]) -> list[Step]:
    """The steps of these types that pass values to one another, if each type has one."""
    steps = [step for step in trace.steps if step.op.type in op_types]
    if len(op_types) > 1:
        pairs = [(value.producer, step) for step in steps for value in step.inputs]
        fed = [(a, b) for a, b in pairs if a and a.op.type in op_types - {b.op.type}]
        steps = [step for pair in fed for step in pair]
    return steps if {step.op.type for step in steps} == op_types else []


def _crashed_running(failed: Judged, backend: str) -> bool:
    signature = failed.signature(backend)
    return bool(signature and signature.stage is Stage.CRASH and not signature.compiler_pass)


def _shrunk(location: Location) -> Location:
    """Each try of a hang would cost the whole timeout, and a refusal seldom depends on sizes."""
    trace, probe, prober = location.trace, location.probe, location.prober
    if trace and probe and prober and probe.signature.stage in (Stage.MISMATCH, Stage.CRASH):
        for smaller in smaller_probes(trace, probe, prober, time.monotonic() + SHRINK_SECONDS):
            location = dataclasses.replace(location, probe=smaller)
    return location


def _is_only_slow(location: Location) -> bool:
    assert location.probe
    comparison = location.probe.comparison
    settings = comparison.runners.settings
    patient = dataclasses.replace(settings, backend_timeout=SLOW_FACTOR * settings.backend_timeout)
    runners = Runners(patient, comparison.runners.backends.values())
    return Judged.of(runners.run(comparison.call)).stage(location.backend) is not Stage.TIMEOUT


def _trait(probe: Probe) -> str:
    """`empty`, `NARROW`, or for a single op `shape` or the kind of number that it gets."""
    steps = probe.piece.steps
    values = [
        value for step in steps for value in (*step.inputs, *step.results) if not value.opaque
    ]
    data = [value.array for value in values if value.origin != "literal" or value.array.ndim > 1]
    if any(not array.size for array in data):
        return "empty"
    passed = (
        v.array for step in steps for v in step.inputs if v.producer in steps and not v.opaque
    )
    is_narrow = any(array.dtype.kind in "iu" and array.itemsize < 4 for array in passed)
    runners, backend = probe.comparison.runners, probe.signature.backend
    is_vmvx = runners.backends[backend].factory == BUILT_IN["iree_interpreter"]
    if is_vmvx and is_narrow and probe.signature.kind == "value":
        return findings.NARROW
    if len(steps) > 1 or not data:
        return ""
    return "shape" if probe.signature.kind == "shape" else kind_of(dtype_name(data[0].dtype))


def _blamed(statements: Sequence[Statement]) -> list[str]:
    """Statements that fail only together are each fine, so only their pairs are to blame."""
    if len(statements) == 1:
        return list(statements[0].features)
    pairs = [(a, b) for n, b in enumerate(statements) for a in statements[:n]]
    fed = [(a, b) for a, b in pairs if not a.results.keys().isdisjoint(b.reads)]
    features = [f for a, b in fed for f in feeding_features(a.ops[-1], b.ops[-1])]
    together = (pair_feature(a.ops[-1], b.ops[-1], False) for a, b in pairs)
    return list(dict.fromkeys(features or together))
