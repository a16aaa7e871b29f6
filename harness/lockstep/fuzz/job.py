"""A job's process: it generates programs, runs them, and triages their failures.

TensorFlow runs here, so the process may die at any time. `loop.JobPool` starts another.
"""

import contextlib
import dataclasses
import functools
import itertools
import os
import shutil
import socket
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

from lockstep import settings as settings_module
from lockstep.archives import pack
from lockstep.arrays import Array
from lockstep.backends import process, registry
from lockstep.backends.registry import Options
from lockstep.backends.wire import Channel, Message
from lockstep.engine import messages
from lockstep.engine.judged import Judged
from lockstep.engine.runners import Runners
from lockstep.errors import UnavailableError, UsageError, first_line
from lockstep.fuzz import generator, mutation
from lockstep.fuzz.findings import AGREED, FAILED, INVALID, REFUSED, UNDECIDED, Finding
from lockstep.fuzz.generator import Builder
from lockstep.fuzz.loop import TRIAL, TRIAL_FILE
from lockstep.fuzz.programs import Program
from lockstep.fuzz.steering import Experience, pair_feature
from lockstep.fuzz.triage import Triage
from lockstep.ir.trace import Step
from lockstep.outcome import Stage
from lockstep.record import bundle as bundles
from lockstep.record import manifest
from lockstep.sources.tensorflow.runtime import keep_off_gpus, register_kernels

register_kernels()  # The fork server imports this module, and so does that once for all jobs.

RETRY_SECONDS = 0, 10, 30, 60
"""The waits between tries of a program whose device has gone, as it may be rebooting."""


def serve(own: str, setup: Message, folder: str, channel_number: int, *servers: int) -> None:
    process.use_servers(*(socket.socket(fileno=server) for server in servers))
    os.chdir(folder)
    settings_module.start_here()
    keep_off_gpus()
    trial_file = os.open(Path(own, TRIAL_FILE), os.O_WRONLY | os.O_CREAT, 0o600)
    job, channel = _Job(setup, trial_file), Channel(socket.socket(fileno=channel_number))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            task = channel.receive()[0]
            try:
                answer = job.perform(task)
            except UsageError as error:
                answer = {"usage_error": str(error)}, []
            except Exception:
                answer = {"bug": traceback.format_exc()}, []
            channel.send(*answer)


class _Job:
    def __init__(self, setup: dict[str, Any], trial_file: int) -> None:
        self._setup, self._trial_file = setup, trial_file
        self._runners: dict[tuple[str, Options], Runners] = {}

    @functools.cached_property
    def _settings(self) -> settings_module.Settings:
        return settings_module.resolve(self._setup["flags"])

    @functools.cached_property
    def _sources(self) -> list[list[Step]]:
        found = (bundles.read(Path(p), manifest.read(Path(p))) for p in self._setup["sources"])
        steps = []
        for bundle in found:
            if failure := bundle.outcomes[bundle.reference].failure:
                raise UsageError(
                    f"{bundle.call.title} cannot be changed, as the reference fails on it: "
                    f"{failure.summary}"
                )
            steps.append(mutation.steps_of(bundle.call, bundle.reference))
        return steps

    def _runners_with(self, backend: str, options: Options) -> Runners:
        if (backend, options) not in self._runners:
            spec = registry.spec_of(backend, self._settings).with_options(**options)
            self._runners[backend, options] = Runners(self._settings, [spec])
        return self._runners[backend, options]

    def perform(self, task: Message) -> tuple[Message, list[Array]]:
        """The answer, and an archive of the bundles that it names."""
        has_launcher = "launcher" in registry.spec_of(task["backend"], self._settings).options
        for seconds in RETRY_SECONDS if has_launcher and "experience" in task else ():
            with contextlib.suppress(UnavailableError):
                return self._perform(task)
            time.sleep(seconds)
        return self._perform(task)

    def _perform(self, task: Message) -> tuple[Message, list[Array]]:
        backend, index, started = task["backend"], task["index"], time.monotonic()
        plain = self._runners_with(backend, Options())
        for name in plain.backends:
            if problem := plain[name].problem_starting():
                raise UnavailableError(f"{name} cannot start: {problem.summary}")
        ready = plain[backend].ready
        assert ready
        if "experience" not in task:
            return {"built_in": ready.built_in, "version": plain.versions[backend]}, []
        random = Random(f"{task['seed']} {backend} {index}")
        options = random.choice([{}, *ready.variations])
        experience = Experience.from_json(task["experience"])
        builder = Builder(random, experience, self._note_trial, task["fatal"])
        if self._sources:
            program = mutation.mutate(builder, random.choice(self._sources))
        else:
            program = generator.generate(builder, index)
        self._note_trial(0)
        run = _Run(task, plain, process.scratch_folder("findings"))
        run.answer["source"] = program.source
        run.answer["seconds"] = {"generating": time.monotonic() - started}
        try:
            for fatal in builder.fatal_programs:
                run.triage_crash_of_tensorflow(fatal)
            run.judge(program, self._runners_with(backend, Options(options)), experience)
            files = [path for path in run.folder.rglob("*") if path.is_file()]
            for file in (
                f for f in files if f.suffix in (".json", ".toml") and self._setup["root"]
            ):
                file.write_text(file.read_text("utf-8").replace(self._setup["root"], ""), "utf-8")
            return run.answer, [np.frombuffer(pack(files, run.folder), np.uint8)] * bool(files)
        finally:
            shutil.rmtree(run.folder, ignore_errors=True)

    def _note_trial(self, number: int) -> None:
        os.pwrite(self._trial_file, TRIAL.pack(number), 0)


class _Run:
    """One program on one backend."""

    def __init__(self, task: Message, plain: Runners, folder: Path) -> None:
        self._task, self._plain, self.folder = task, plain, folder
        self.answer: Message = {"result": INVALID, "agreed": [], "blamed": [], "findings": []}

    def _is_wanted(self, finding: Finding) -> bool:
        if (held := self._task["held"].get(finding.key)) is None:
            return bool(self._task["has_room"])
        return bool(self._task["has_room"]) and finding.rank < tuple(held)

    def _triage(self, program: Program) -> Triage:
        folder = self.folder / str(len(self.answer["findings"]))
        return Triage(program, self._task["index"], self._plain, self._is_wanted, folder)

    def _keep(self, finding: Finding | None, blamed: Sequence[str]) -> None:
        self.answer["findings"] += [dataclasses.asdict(finding)] if finding else []
        self.answer["blamed"] += blamed

    def triage_crash_of_tensorflow(self, program: Program) -> None:
        self.answer["blamed"] += program.statements[0].features
        with contextlib.suppress(UsageError):
            reference = self._plain.reference
            comparison = Judged.of(self._plain.run(program.trace(), [reference]))
            if comparison.stage(reference) in (Stage.CRASH, Stage.TIMEOUT):
                self._keep(self._triage(program).of_crash_in_tensorflow(comparison), [])

    @contextlib.contextmanager
    def _timing(self, step: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.answer["seconds"][step] = time.monotonic() - started

    def judge(self, program: Program, runners: Runners, experience: Experience) -> None:
        backend, answer = self._task["backend"], self.answer
        ops = [op for statement in program.statements for op in statement.ops]
        answer["ops"] = len(ops)
        if not program.outputs:
            answer["why"] = "It has no output."
            return
        try:
            with self._timing("tracing"):
                call = program.trace()
        except UsageError as error:
            answer["why"] = first_line(error)
            return
        with self._timing("running"):
            run = runners.run(call)
        with self._timing("judging"):
            comparison = Judged.of(run)
        if not (failed := comparison.failed) and comparison.undecided:
            answer.update(result=UNDECIDED, why=comparison.undecided[backend])
            return
        if not failed and comparison.verdicts:
            together = {pair_feature(a, b, False) for a, b in itertools.combinations({*ops}, 2)}
            own = [
                feature for s in program.statements if s.proves_support for feature in s.features
            ]
            answer.update(result=AGREED, agreed=own + sorted(together & experience.counts.keys()))
            return
        at_fault = runners.reference if runners.reference in failed else backend
        if (failure := comparison.failures.get(at_fault)) and failure.stage is Stage.UNAVAILABLE:
            raise UnavailableError.of(at_fault, failure)
        answer["why"] = messages.one_line(comparison, at_fault)
        if at_fault == backend:
            is_refusal = failed[backend] in (Stage.IMPORT, Stage.COMPILE, Stage.RUN)
            answer["result"] = REFUSED if is_refusal else FAILED
        with self._timing("triage"):
            self._keep(*self._triage(program).of(comparison, at_fault, experience))
