"""Runs a call on each backend, the reference among them."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from lockstep.arrays import Array
from lockstep.backends import adapting, registry
from lockstep.backends.cache import Cache
from lockstep.backends.client import Client, Connection, Ready, client_for, start_workers
from lockstep.backends.interface import Converted, Switch
from lockstep.backends.registry import BackendSpec
from lockstep.backends.wire import Message
from lockstep.compare.quality import Thresholds
from lockstep.compare.tolerance import Rules, Tolerance
from lockstep.engine import source_worker, turns
from lockstep.engine.plans import ProgramPlan, plan_for
from lockstep.errors import UnavailableError, UsageError, unknown
from lockstep.ir.program import Program
from lockstep.outcome import Failure, Outcome, Signature, Stage, State
from lockstep.record.call import Call, CallStatus, results_by_path
from lockstep.settings import Settings

Job = Callable[[], Outcome]


class Runner(abc.ABC):
    """One backend of a run."""

    ready: Ready | None = None
    """What its worker said of itself when it last started."""

    def __init__(self, spec: BackendSpec, settings: Settings) -> None:
        self.name, self._spec, self._settings = spec.name, spec, settings

    @abc.abstractmethod
    def job(self, call: Call, explain: bool, failed_exports: dict[object, Failure]) -> Job:
        """Gets a call ready. The jobs of all backends then run side by side."""

    @abc.abstractmethod
    def time(self, call: Call, calls: int, with_transfers: bool) -> Message | Failure:
        """Times a call where it runs. The answer has the mean `seconds` of this many calls.

        For a backend that compiles, it also has `compile_seconds`, and whether that was `cached`.
        """

    def problem_starting(self, peek: bool = False) -> Failure | None:
        """Why it cannot run here, if it cannot. See `Client.status` for `peek`."""
        return None

    def made_plan(self, call: Call) -> ProgramPlan | None:
        """The program that it was given for a call that has run, if it got that far."""
        return None

    def interrupt(self) -> None:  # noqa: B027
        """Ends a job from another thread."""


class SourceRunner(Runner):
    """The model's own source, on the arguments and variables of the backend that has its name."""

    def perform(
        self,
        task: Callable[..., Any],
        call: Call,
        *args: Any,
        seconds: float = 0,
        keep: Iterable[Array] = (),
    ) -> Any:
        """Performs a task in the source's worker, within `seconds` or else the backends' timeout.

        The worker keeps the variables for later tasks, and the arrays in `keep`.
        """
        timeout, program = seconds or self._settings.backend_timeout, call.program
        keep = [*keep, *self._state(call).values()]
        worker = source_worker.worker_for(program.format)
        return worker.perform(task, program, *args, timeout=timeout, keep=keep)

    def on_values(self, task: Callable[..., Any], call: Call, *args: Any, **how: Any) -> Any:
        """For a task that takes the program and then one value for each slot."""
        return self.perform(task, call, call.values(self.name), *args, **how)

    def _state(self, call: Call) -> State:
        state = call.state_on(self.name)
        return {name: state[name] for name in call.program.state_names}

    def run(self, call: Call) -> Outcome:
        inputs = call.args_on(self.name), self._state(call)
        result = self.perform(source_worker.run_program, call, *inputs)
        return Outcome(failure=result) if isinstance(result, Failure) else result

    def job(self, call: Call, explain: bool, failed_exports: dict[object, Failure]) -> Job:
        return functools.partial(self.run, call)

    def time(self, call: Call, calls: int, with_transfers: bool) -> Message | Failure:
        args = call.args_on(self.name), self._state(call), calls, with_transfers
        seconds = self.perform(source_worker.time_program, call, *args)
        return seconds if isinstance(seconds, Failure) else {"seconds": seconds}


class BackendRunner(Runner):
    """A `Backend` in a worker."""

    _in_file: tuple[Program, int, State] | None = None
    """For a file with variables inside: the function that it ran last, how many times in a row, and
    the reference's variables after that."""

    @property
    def client(self) -> Client:
        return client_for(self._spec)

    @property
    def ready(self) -> Ready | None:  # type: ignore[override]
        return self.client.ready

    def problem_starting(self, peek: bool = False) -> Failure | None:
        status = self.client.status(self._settings.backend_timeout, peek)
        return status if isinstance(status, Failure) else None

    def interrupt(self) -> None:
        self.client.interrupt()

    def _earlier_calls(self, call: Call) -> int | None:
        """How many calls a file that holds its own variables has had before this one.

        `None` if the call starts from variables that such a file would not hold now.
        """
        state = call.state_on(self.name)
        for program, count, updates in filter(None, [(call.program, 0, {}), self._in_file]):
            held = ((state[n], updates.get(n, call.initial[n])) for n in call.program.state_names)
            if program is call.program and all(a is b for a, b in held):
                return count
        return None

    def note_variables(self, call: Call, outcome: Outcome, reference: Outcome) -> None:
        """After a call of a file that hides its variables, they are taken to be the reference's."""
        if outcome.earlier_calls is not None and not reference.failure:
            self._in_file = call.program, outcome.earlier_calls + 1, reference.updates

    def _why_not_from_file(self, call: Call) -> str:
        """For a backend that converts a model's own files: why it cannot for this call."""
        if not (source := call.program.source):
            return ""
        if not source.is_unchanged:
            return f"{source.path} has changed or is gone"
        if self._earlier_calls(call) is None:
            return "the call starts from variables that the converted file does not hold"
        return ""

    def plan(
        self, call: Call, failed_exports: dict[object, Failure] | None = None
    ) -> ProgramPlan | Failure:
        """The program that it gets for this call.

        Backends that take the same program share `failed_exports`, so a hang costs one timeout.
        """
        timeout, values = self._settings.backend_timeout, call.values(self.name)
        if isinstance(ready := self.client.status(timeout), Failure):
            return ready
        failed = {} if failed_exports is None else failed_exports
        key = ready.forms, ready.info.shapes, ready.info.embeds_weights, *map(id, values)
        if ready.info.converts_files and call.program.source and not self._why_not_from_file(call):
            plan = plan_for(call.program, values, call.initial, ready, timeout, from_file=True)
        else:
            plan = failed.get(key) or plan_for(call.program, values, call.initial, ready, timeout)
        if isinstance(plan, Failure):
            failed[key] = plan
        elif ready.info.calibrates:
            return plan.calibrated_for(call, self.name)
        return plan

    def made_plan(self, call: Call) -> ProgramPlan | None:
        ready = self.ready
        plan = ready and plan_for(call.program, call.values(self.name), call.initial, ready, None)
        return plan if isinstance(plan, ProgramPlan) else None

    def describe(self, plan: ProgramPlan) -> Mapping[str, Any]:
        """Its account of how it builds a program, such as its compiler's flags."""
        return self.client.describe(plan.program, self._settings.backend_timeout)

    def switches(self, call: Call) -> list[Switch]:
        """The optimisations that it applies to a call, and that can be turned off."""
        if isinstance(plan := self.plan(call), Failure):
            return []
        found = self.client.describe(plan.program, self._settings.backend_timeout, "switches")
        return [Switch(**own) for own in found.get("all", ())]

    def _request(
        self,
        request: Message,
        call: Call,
        plan: ProgramPlan,
        explain: bool = False,
    ) -> tuple[Message, list[Array]] | Failure:
        slots, inputs = call.program.slots, plan.inputs(call.values(self.name))
        state = [i for i, slot in enumerate(plan.slots) if slots[slot].kind != "argument"]
        hold = range(len(inputs)) if request["do"] == "time" else state
        answer = plan.compile_errors.get((self._spec, explain)) or self.client.request(
            request, plan.program, inputs, hold, self._settings.backend_timeout, explain
        )
        # One plan of a model on disk serves all shapes, and only some of them may be refused.
        is_final = not plan.program.source
        if isinstance(answer, Failure) and answer.stage is Stage.COMPILE and is_final:
            plan.compile_errors[self._spec, explain] = answer
        return answer

    def job(self, call: Call, explain: bool, failed_exports: dict[object, Failure]) -> Job:
        if isinstance(plan := self.plan(call, failed_exports), Failure):
            return functools.partial(self._with_route, Outcome(failure=plan))
        through = self.ready and self.ready.info.through.get(plan.program.form)
        return lambda: self._with_route(self._run(call, plan, explain), through or "")

    def _run(self, call: Call, plan: ProgramPlan, explain: bool) -> Outcome:
        request, earlier = {"do": "run"}, None
        if plan.program.keeps_state:
            earlier, self._in_file = self._earlier_calls(call), None
        is_copy = self.ready and self.ready.info.converts_files and not plan.program.source
        why = self._why_not_from_file(call) if is_copy else ""
        answer = self._request({**request, "earlier_calls": earlier}, call, plan, explain)
        if isinstance(answer, Failure):
            return Outcome(failure=answer, route_text=plan.route)
        (reply, results), wanted = answer, len(plan.program.outputs)
        if len(results) != wanted:
            summary = f"It returned {len(results)} results. The program has {wanted}."
            return Outcome(failure=Failure(Stage.RUN, summary))
        count, updates = len(call.program.outputs), {}
        if plan.updates is not None:
            updates = {name: call.state_on(self.name)[name] for name in call.program.written}
            updates.update(zip(plan.updates, results[count:], strict=True))
        return Outcome(
            tuple(results[:count]),
            updates,
            notes=(*reply["notes"], *[f"it ran Lockstep's copy of the model: {why}"] * bool(why)),
            known_limits=tuple(reply["known_limits"]),
            cautions=tuple(reply["cautions"]),
            scheme=reply["scheme"],
            untested=reply["untested"],
            precomputed=plan.precomputed,
            hides_variables=plan.updates is None,
            earlier_calls=earlier,
            route_text=plan.route,
            stands_in=bool(why),
        )

    def _with_route(self, outcome: Outcome, converter: str = "") -> Outcome:
        ready, failure, text = self.ready, outcome.failure, outcome.route_text
        if converter:
            first, *rest = text.split("; ")
            text = "; ".join([f"{first}, through {converter}", *rest])
        route = ready.info.shapes if ready else ""
        if failure and route == "dynamic":
            failure = replace(failure, summary=f"{failure.summary} (with dynamic shapes)")
        if text and ready and ready.info.is_remote:
            text += f"; run by {ready.info.device}"
        return replace(outcome, failure=failure, route=route, route_text=text)

    def converted(self, call: Call) -> Converted | Failure:
        """The file that it has made of the program for this call. `contents` is a path."""
        if isinstance(plan := self.plan(call), Failure):
            return plan
        answer = self._request({"do": "file"}, call, plan)
        return (
            answer
            if isinstance(answer, Failure)
            else Converted(**{f.name: answer[0][f.name] for f in fields(Converted)})
        )

    def time(self, call: Call, calls: int, with_transfers: bool) -> Message | Failure:
        if isinstance(plan := self.plan(call), Failure):
            return plan
        slots = call.program.slots
        moving = [at for at, slot in enumerate(plan.slots) if slots[slot].kind == "argument"]
        request = {"do": "time", "calls": calls, "moving": moving if with_transfers else None}
        answer = self._request(request, call, plan)
        return answer if isinstance(answer, Failure) else answer[0]


class Runners:
    """Some backends, and the tolerances that their results are judged by. It holds no variables."""

    def __init__(
        self,
        settings: Settings,
        backends: Iterable[str | BackendSpec] | None = None,
        tolerances: Sequence[Tolerance] = (),
    ) -> None:
        self.settings, config = settings, settings.config
        self.backends = registry.specs_of(settings, backends)
        """The reference comes first."""
        self.reference = next(iter(self.backends))
        where = f"{config.path}: [[tolerances]]"
        in_file = [Tolerance.from_json(rule, where) for rule in config.tolerances]
        self.rules = self.canonical([in_file, tolerances])
        self.quality: Mapping[str, Thresholds] = {}
        self._runners = {
            name: (SourceRunner if spec.is_source else BackendRunner)(spec, settings)
            for name, spec in self.backends.items()
        }
        if not all(spec.is_source for spec in self.backends.values()):
            Cache(settings.cache_dir, settings.cache_megabytes).check_writable()
        source_worker.start_servers()
        start_workers(self.backends)

    def __getitem__(self, name: str) -> Runner:
        return self._runners[name]

    def backend(self, name: str) -> BackendRunner:
        """For one that is known not to be the source."""
        runner = self._runners[name]
        assert isinstance(runner, BackendRunner), name
        return runner

    def source(self, like: str) -> SourceRunner:
        """The model's own source, on this backend's arguments and variables."""
        return SourceRunner(BackendSpec(like), self.settings)

    def converts_files(self, name: str) -> bool:
        return bool((ready := self[name].ready) and ready.info.converts_files)

    def calibrates(self, name: str) -> bool:
        return bool((ready := self[name].ready) and ready.info.calibrates)

    @property
    def versions(self) -> dict[str, str]:
        """The version and device of each backend that has started."""
        started = ((name, runner.ready) for name, runner in self._runners.items())
        return {name: f"{own.info.version}; {own.info.device}" for name, own in started if own}

    def canonical(self, rules: Rules) -> Rules:
        """The levels of tolerances that state anything, with each backend under its one name."""

        def named(rule: Tolerance) -> Tolerance:
            if not rule.backend or rule.backend in self.backends:
                return rule
            return replace(
                rule, backend=registry.canonical(rule.backend, self.settings, "Tolerance")
            )

        return [[*map(named, level)] for level in rules if any(r != Tolerance() for r in level)]

    def run(
        self,
        call: Call,
        backends: Iterable[str] | None = None,
        explain: Collection[str] = (),
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Run:
        """Runs a call on these backends: side by side, or in turns if memory is short.

        A compile error gets a reproducer, which takes time, only on the backends in `explain`.
        `meanwhile` starts work that is worth doing only if there is memory to spare.
        """
        names = list(dict.fromkeys(self.backends if backends is None else backends))
        explain = explain if self.settings.capture_crash_reproducer else ()
        Connection.memory_limit = self.settings.memory_limit
        start_workers({name: self.backends[name] for name in names})
        running = {n: self.backend(n).client for n in names if not self.backends[n].is_source}
        found: dict[str, Outcome] = {}
        if not turns.must_take_turns(call, running, self.settings):
            meanwhile()
            found = self._side_by_side(call, names, explain)
        for name in names:
            failure = found[name].failure if name in found else None
            if name not in found or (failure and failure.lacks_memory and names[1:]):
                for other in running.keys() - {name}:
                    running[other].stop_if_idle()
                found |= self._side_by_side(call, [name], explain)
            found[name] = turns.without_blame(call, found[name])
        for name in running if self.reference in found else ():
            self.backend(name).note_variables(call, found[name], found[self.reference])
        outcomes = {
            name: self.fitted(name, call, found[name], found.get(self.reference)) for name in names
        }
        return Run(self, call, outcomes, self.rules, self.settings.audit, self.quality)

    def _side_by_side(
        self, call: Call, names: Sequence[str], explain: Collection[str]
    ) -> dict[str, Outcome]:
        running, found = dict[str, Future[Outcome]](), dict[str, Outcome]()
        failed_exports: dict[object, Failure] = {}
        try:
            # The source goes last and on this thread, as its worker first exports for the others.
            for name in sorted(names, key=lambda name: self.backends[name].is_source):
                job = self[name].job(call, name in explain, failed_exports)
                if self.backends[name].is_source:
                    found[name] = job()
                else:
                    running[name] = source_worker.in_background(job)
            return found | {name: future.result() for name, future in running.items()}
        except BaseException:
            for name in (name for name, future in running.items() if not future.done()):
                self[name].interrupt()
            raise

    def fitted(self, name: str, call: Call, own: Outcome, reference: Outcome | None) -> Outcome:
        """A shipped file's outputs as the reference gives them: see `adapting`."""
        spec = self.backends[name]
        is_file = spec.is_shipped_file or spec.options.get("input_type") == "float16"
        is_file = is_file and spec.factory != registry.RECORDED  # A pack states the model's own.
        is_fitted = is_file and spec.has_layers and name != self.reference
        if not (is_fitted and reference) or own.failure or reference.failure:
            return own
        stated = spec.options.get("transpose", {})
        return adapting.with_outputs_fitted(own, reference.outputs, call.program.outputs, stated)

    def run_again(self, call: Call, backends: Sequence[str]) -> Run:
        """For a program that helps to judge or explain a call. A lost link says nothing about such
        a program, so it gets a second try, and then raises `UnavailableError`."""
        for _ in range(2):
            run = self.run(call, backends)
            failures = ((name, own) for name, own in run.failures.items() if not own.lacks_memory)
            if not (lost := [pair for pair in failures if pair[1].stage is Stage.UNAVAILABLE]):
                return run
        raise UnavailableError.of(*lost[0])


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What each backend made of one call, and what that is to be judged by."""

    runners: Runners
    call: Call
    outcomes: dict[str, Outcome]
    rules: Rules
    audits: bool = False
    """Whether every op is judged too, and not only where the referee needs that."""
    quality: Mapping[str, Thresholds] = field(default_factory=dict)
    """For a backend that is judged by its quality, if not by the fair bar for this one call."""
    pack: Callable[[Sequence[Any]], Any] = list
    """Puts flat outputs into the structure that the function returns."""
    status: CallStatus = field(default_factory=CallStatus)

    @classmethod
    def of(cls, run: Run, **changes: Any) -> Self:
        same = {own.name: getattr(run, own.name) for own in fields(Run)}
        return cls(**same | changes)

    @property
    def reference(self) -> str:
        return self.runners.reference

    @property
    def targets(self) -> list[str]:
        return [name for name in self.outcomes if name != self.reference]

    @property
    def failures(self) -> dict[str, Failure]:
        """Why each backend that gave no result gave none."""
        return {name: out.failure for name, out in self.outcomes.items() if out.failure}

    @property
    def routes(self) -> dict[str, str]:
        """How the function reached each backend, and where that differs from a deployment."""
        return {name: out.route_text for name, out in self.outcomes.items() if out.route_text}

    def failure_signature(self, backend: str) -> Signature | None:
        if not (failure := self.outcomes[backend].failure):
            return None
        return replace(failure.signature or Signature(failure.stage), backend=backend)

    def results(self, backend: str) -> dict[str, Array]:
        return results_by_path(self.call.program, self.outcomes[backend])

    def output_of(self, backend: str) -> Any:
        if failure := self.outcomes[backend].failure:
            return NoResult(str(failure.stage), failure.summary)
        return self.pack([*map(_for_user, self.outcomes[backend].outputs)])

    def rules_with(self, tolerances: Sequence[Tolerance], inherit: bool = True) -> Rules:
        """These tolerances on top of its own, or in their place."""
        stated, outcome = self.runners.canonical([tolerances]), self.outcomes.get(self.reference)
        for rule in tolerances if outcome and not outcome.failure else ():
            paths = list(self.results(self.reference))
            if rule.output is not None and not any(map(rule.covers, paths)):
                problem = unknown("output", rule.output, paths)
                raise UsageError(f"In a tolerance for {self.call.title}: {problem}")
        return [*self.rules, *stated] if inherit else stated


@dataclass(frozen=True)
class NoResult:
    """Takes the place of the outputs of a backend that gave none."""

    stage: str
    summary: str


MAX_COPIED_BYTES = 16 << 20


def _for_user(value: Array) -> Any:
    """A copy, so that changing it alters no verdict and no variable.

    A large array is shared instead, read-only. Scalars are NumPy scalars, as from `.numpy()`.
    """
    if not value.ndim:
        return value[()]
    return value.copy() if value.nbytes <= MAX_COPIED_BYTES else value
