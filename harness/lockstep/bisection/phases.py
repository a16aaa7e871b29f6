"""Experiments that show where in IREE's compiler a fault enters: the targets, phase and pass.

Each sentence that it gives names the experiment behind it. Where none decides, it says nothing.
"""

import dataclasses
import itertools
import re
import shlex
import subprocess
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.backends.iree import parameters
from lockstep.backends.process import scratch_folder, watched_group
from lockstep.backends.registry import BUILT_IN, BackendSpec, Options
from lockstep.bisection.trials import Answer, RecordedFailure
from lockstep.diagnose.locate import boundary
from lockstep.engine.plans import ProgramPlan
from lockstep.outcome import Stage

_TARGETS = "iree_interpreter", "iree_llvmcpu", "iree_vulkan", "tf_xla"
_ONE_THREAD = "--mlir-disable-threading"

MAX_PRINTED_BYTES = 100_000
"""The IR after every pass is compared only for a program whose text is at most this long."""


@dataclass(frozen=True)
class IreeCompile:
    """The compiler, flags and input that a backend has for the call."""

    path: str
    flags: Sequence[str]
    source: Path
    timeout: float

    @classmethod
    def of(cls, failure: RecordedFailure, spec: BackendSpec) -> "IreeCompile | None":
        runners = failure.runners_with(spec)
        plan = None if spec.is_source else runners.backend(spec.name).plan(failure.recorded.call)
        if not (isinstance(plan, ProgramPlan) and plan.program.template):
            return None
        if "iree_flags" not in (facts := runners.backend(spec.name).describe(plan)):
            return None
        with (source := scratch_folder("bisect") / "input.mlir").open("w") as file:
            parameters.split(plan.program)[0].write_stablehlo(file)
        return cls(
            facts["iree_compiler"], facts["iree_flags"], source, runners.settings.backend_timeout
        )

    def run(self, *more: str) -> tuple[bool, str]:
        """Whether it succeeded, and what it printed. Its result goes to `output`."""
        command = [self.path, str(self.source), *self.flags, *more, "-o", str(self.output)]
        with (
            subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
            ) as process,
            watched_group(process.pid),
        ):
            try:
                printed = process.communicate(timeout=self.timeout)[0]
            except subprocess.TimeoutExpired:
                return False, ""
        return not process.returncode, printed.decode(errors="replace")

    @property
    def output(self) -> Path:
        return self.source.with_name("output")

    def help_text(self) -> str:
        return self.run("--help")[1]

    def phases(self) -> list[str]:
        listed = re.search(r"--compile-to=.*\n((?: +=.*\n)+)", self.help_text())
        return re.findall(r"^ +=([\w-]+)", listed[1], re.MULTILINE)[1:] if listed else []

    def after(self, phase: str) -> str | None:
        """The IR after a phase, less the lines that only describe the target."""
        if not self.run(f"--compile-to={phase}")[0]:
            return None
        lines = self.output.read_text(errors="replace").splitlines()
        return "\n".join(
            line
            for line in lines
            if not re.search(r"#hal\.(device|executable)\.target|#device_target", line)
        )


def where_it_enters(
    failure: RecordedFailure,
    bad: BackendSpec,
    good: BackendSpec | None,
    progress: Callable[..., None],
) -> dict[str, Any]:
    """`good` is the same backend with options that avoid the fault, if there are any."""
    facts: dict[str, Any] = {
        "targets": {},
        "phase": None,
        "after_phase": None,
        "pass": None,
        "text": [],
    }
    if not (compiler := IreeCompile.of(failure, bad)):
        return facts
    progress("trying the other targets")
    right_targets = _try_targets(failure, bad, facts)
    progress("looking for the phase")
    if not compiler.run()[0]:
        _find_failing_phase(compiler, facts)
        return facts
    if good and (other := IreeCompile.of(failure, good)):
        if other.source.read_bytes() == compiler.source.read_bytes():
            _cross_builds(failure, (bad, compiler), (good, other), facts)
            _find_first_changed_pass(compiler, other, facts)
    if not facts["phase"]:
        _compare_targets(
            compiler, filter(None, (IreeCompile.of(failure, s) for s in right_targets)), facts
        )
    progress("looking for a pass of LLVM")
    _find_llvm_pass(failure, bad, compiler, facts)
    return facts


def _try_targets(
    failure: RecordedFailure, bad: BackendSpec, facts: dict[str, Any]
) -> list[BackendSpec]:
    """Returns the other IREE targets that are right, with the same compiler and options."""
    shared = Options({**bad.shared, **{k: v for k, v in bad.options.items() if k in bad.shared}})
    right = []
    for name in (name for name in _TARGETS if BUILT_IN[name] != bad.factory):
        python = bad.python if name != "tf_xla" else None
        spec = dataclasses.replace(
            bad, factory=BUILT_IN[name], options=Options(), shared=shared, python=python
        )
        facts["targets"][name] = answer = str(failure.test(spec).answer)
        right += [spec] * (answer == Answer.GOOD and name != "tf_xla")
    verbs = {
        Answer.BAD: "Fails the same way on",
        Answer.GOOD: "Right on",
        Answer.SKIPPED: "No evidence from",
    }
    groups = {
        verb: [n for n, a in facts["targets"].items() if a == key] for key, verb in verbs.items()
    }
    facts["text"].append(
        " ".join(f"{verb}: {', '.join(own)}." for verb, own in groups.items() if own)
    )
    return right


def _find_failing_phase(compiler: IreeCompile, facts: dict[str, Any]) -> None:
    """For a compiler that refuses, crashes or hangs."""
    if not (phases := compiler.phases()):
        return
    count = boundary(0, len(phases), lambda n: not compiler.run(f"--compile-to={phases[n - 1]}")[0])
    facts["phase"], before = phases[count - 1], phases[: count - 1][-1:]
    facts["after_phase"] = "".join(before) or None
    text = "".join(f", and gets through --compile-to={phase}" for phase in before)
    facts["text"].append(
        f"Phase: {facts['phase']}. iree-compile fails with --compile-to={facts['phase']}{text}."
    )
    local = "--mlir-pass-pipeline-local-reproducer", _ONE_THREAD
    log = compiler.run(*local, f"--mlir-pass-pipeline-crash-reproducer={compiler.output}.mlir")[1]
    if named := re.search(r"Pipeline failed while executing `(\w+)`", log):
        facts["pass"] = named[1]
        facts["text"].append(
            f"Pass: {named[1]}. MLIR's pass manager was running it when it failed."
        )


_TWO_STAGES = """#!/bin/sh
case "$1" in *.mlir) ;; *) exec {compiler} "$@" ;; esac
input=$1
shift
{compiler} "$input" {flags} --compile-to={phase} -o "$input.staged" || exit
exec {compiler} "$input.staged" --compile-from={phase} "$@"
"""

Build = tuple[BackendSpec, IreeCompile]


def _cross_builds(failure: RecordedFailure, bad: Build, good: Build, facts: dict[str, Any]) -> None:
    """Compiles up to a phase with one build's flags, and on from there with the other's."""

    def staged(first: Build, phase: str, second: Build) -> Answer:
        script, compiler = scratch_folder("bisect") / "iree-compile", first[1]
        quoted = {"compiler": shlex.quote(compiler.path), "flags": shlex.join(compiler.flags)}
        script.write_text(_TWO_STAGES.format(phase=phase, **quoted))
        script.chmod(0o755)
        return failure.test(second[0].with_options(iree_compile=str(script))).answer

    previous = None
    for phase in bad[1].phases()[:-1]:
        if (answer := staged(bad, phase, good)) is Answer.GOOD:
            previous = phase
        # Printing and parsing the IR must not be what brings the fault.
        elif answer is Answer.BAD and staged(good, phase, good) is Answer.GOOD:
            facts["phase"], facts["after_phase"] = phase, previous
            facts["text"].append(
                f"Phase: {phase}. With the failing options up to its end, and the working ones "
                "from there on, the fault stays."
                + f" If they are swapped after {previous}, it goes."
                * bool(previous)
            )
            return


def _find_first_changed_pass(bad: IreeCompile, good: IreeCompile, facts: dict[str, Any]) -> None:
    if not facts["phase"] or bad.source.stat().st_size > MAX_PRINTED_BYTES:
        return
    flags = _ONE_THREAD, "--mlir-print-ir-after-all", "--mlir-print-ir-after-change"
    dumps = [
        re.findall(
            r"IR Dump After (\w+).*\n((?:(?!// -----//).*\n)*)",
            own.run(*flags, f"--compile-to={facts['phase']}")[1],
        )
        for own in (bad, good)
    ]
    pairs = itertools.zip_longest(*dumps, fillvalue=("", ""))
    if differing := next(((a[0], b[0]) for a, b in pairs if a != b), None):
        facts["first_difference"] = dict(zip(("failing", "working"), differing, strict=True))
        how = (
            f"first differs after {differing[0]}"
            if differing[0] == differing[1]
            else "is the same until {} changes it in the failing one, and {} in the other".format(
                *(n or "nothing" for n in differing)
            )
        )
        facts["text"].append(f"The IR of the two builds {how}. That need not be the faulty pass.")


def _compare_targets(
    compiler: IreeCompile, others: Iterable[IreeCompile], facts: dict[str, Any]
) -> None:
    """The last phase after which a target that is right has the same IR."""
    phases, same = compiler.phases(), 0
    for other in others:
        while (
            same < len(phases) - 1
            and (own := compiler.after(phases[same]))
            and own == other.after(phases[same])
        ):
            same += 1
    if same:
        facts["after_phase"] = phases[same - 1]
        facts["text"].append(
            f"Phase: the IR after {phases[same - 1]} is the same as for a target that is right. "
            "The two differ only from there on, or in the runtime."
        )


def _find_llvm_pass(
    failure: RecordedFailure, bad: BackendSpec, compiler: IreeCompile, facts: dict[str, Any]
) -> None:
    if failure.stage is Stage.TIMEOUT:
        return
    log = compiler.run(_ONE_THREAD, f"--opt-bisect-limit={2**30}")[1]
    passes = re.findall(r"^BISECT: running pass \(\d+\) (.+?) on ", log, re.MULTILINE)
    own = {**bad.shared, **bad.options}.get("iree_compile_flags", [])

    def answer(limit: int) -> Answer:
        flags = [*own, _ONE_THREAD, f"--opt-bisect-limit={limit}"]
        return failure.test(bad.with_options(iree_compile_flags=flags)).answer

    if not passes or answer(len(passes)) is not Answer.BAD:
        return
    if (without := answer(0)) is Answer.BAD:
        facts["text"].append(
            "It also fails with all of LLVM's optimisations off (--opt-bisect-limit=0)."
        )
    elif without is Answer.GOOD:
        count = boundary(0, len(passes), lambda limit: answer(limit) is not Answer.GOOD)
        if answer(count) is Answer.BAD:
            facts["pass"] = f"LLVM's {passes[count - 1]}"
            facts["text"].append(
                f"Pass: {facts['pass']}. The result is right with --opt-bisect-limit={count - 1}, "
                f"and wrong with {count}. That pass may only bring out earlier undefined behaviour."
            )
