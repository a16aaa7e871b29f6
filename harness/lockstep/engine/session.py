"""`Session`: the backends, their variables and the tolerances, and the one way to run a call."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

from lockstep.arrays import Array, dtype_name
from lockstep.backends import registry
from lockstep.backends.cache import Cache
from lockstep.backends.client import Client, client_for, start_workers
from lockstep.backends.registry import BackendSpec
from lockstep.backends.wire import Message
from lockstep.compare.quality import Thresholds
from lockstep.compare.tolerance import Rules, Tolerance
from lockstep.engine import dumping, tensorflow_worker
from lockstep.engine.comparison import Comparison, stated_tolerances
from lockstep.engine.plans import ProgramPlan, plan_for
from lockstep.engine.tensorflow_worker import in_background, worker
from lockstep.errors import UnavailableError, UsageError
from lockstep.model.graph import Graph
from lockstep.model.sites import calling_file
from lockstep.model.stablehlo_ops import CALL_MODULE
from lockstep.model.tracing import Binding, Model, settings_for
from lockstep.outcome import Failure, Outcome, Stage, State
from lockstep.record.call import Call, CallStatus
from lockstep.run_state import run_state
from lockstep.settings import Settings, dump_config
from lockstep.settings.options import OPTIONS


class Session:
    """Runs a module's functions on several backends. Any number of threads may share one.

    Each backend has its own copy of the module's variables, which carries over from call to call.
    The module's own variables never change. See docs/reference/api.md.

    Args:
        module: A `tf.Module`, a Keras model, or a function that returns one. Also a `jax.jit`
            function, or a dict or an object that has some.
        backends: Those to compare with the reference. The default is the usual selection.
        tolerances, rtol, atol: Limits for every call.
        **options: Any other setting of docs/reference/settings.md, by its name.
    """

    def __init__(
        self,
        module: Any,
        backends: Iterable[str | BackendSpec] | None = None,
        *,
        tolerances: Tolerance | Sequence[Tolerance] | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        settings: Settings | None = None,
        **options: Any,
    ) -> None:
        """Lockstep's own front ends pass `settings`, and a `Model` or `None` as the module."""
        self.is_users_own = settings is None
        settings = settings or run_state.settings_for(
            calling_file(), options, ["tolerances", "rtol", "atol"]
        )
        tensorflow_worker.start_server()
        worker.start()
        is_built = isinstance(module, Model) or not self.is_users_own
        self._model = module if is_built else Model.of(module)
        settings = settings_for(settings, [self._model]) if self.is_users_own else settings
        self.settings = settings
        run_state.has_strict_session |= self.is_users_own and settings.strict
        if backends is None:
            backends = run_state.in_this_job(registry.selected_names(settings))
        elif isinstance(backends, str) or not (backends and isinstance(backends, Iterable)):
            backends = OPTIONS["target_backends"].read(backends, Path(), "backends=")
        self.backends = registry.specs_of(settings, backends)
        """The reference comes first."""
        self.reference = next(iter(self.backends))
        config = settings.config
        in_file = [
            Tolerance.from_json(rule, f"{config.path}: [[tolerances]]")
            for rule in config.tolerances
        ]
        self.rules = self.canonical([in_file, stated_tolerances(tolerances, rtol=rtol, atol=atol)])
        self.quality: Mapping[str, Thresholds] = {}
        self.calibration: dict[Graph, Sequence[tuple[Array, ...]]] = {}
        """For a function, the arguments that backends which quantise are calibrated on."""
        path = settings.dump_config
        self.dumper = dumping.dumper_for(dump_config.load(path)) if path else None
        if not all(spec.is_tf for spec in self.backends.values()):
            Cache(settings.cache_dir, settings.cache_megabytes).check_writable()
        start_workers(self.backends)
        self._lock, self._closed = threading.Lock(), False
        self._written: defaultdict[str, dict[str, tuple[Array, CallStatus]]] = defaultdict(dict)
        """For each backend, the variables that its calls have changed, and the call that did."""
        self._in_files: dict[str, tuple[Graph, int, State]] = {}
        """For each backend that runs a file with variables inside: the function that it ran last,
        how many times in a row, and the reference's variables after that."""
        self.reset()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Drops the variables. Idle workers stay for the next session, and end with the process."""
        self._closed = True
        self._written.clear()
        if self.is_users_own:
            self.model.restore_tables()

    def reset(self) -> None:
        """Puts every backend's variables back to their initial values."""
        with self._lock:
            self._written.clear()
            if self._model:
                self._model.restore_tables()

    @property
    def model(self) -> Model:
        assert self._model, "This session runs only calls that were made elsewhere."
        return self._model

    def canonical(self, rules: Rules) -> Rules:
        """The levels of tolerances that state anything, with each backend under its one name."""

        def named(rule: Tolerance) -> Tolerance:
            if not rule.backend or rule.backend in self.backends:
                return rule
            name = registry.canonical(rule.backend, self.settings, "Tolerance")
            return dataclasses.replace(rule, backend=name)

        return [[*map(named, level)] for level in rules if any(r != Tolerance() for r in level)]

    def call(self, function: str, /, *args: Any, **kwargs: Any) -> Comparison:
        """Calls the module's function of this name on every backend.

        A backend's failure is in the result, and is not raised.
        """
        if self._closed:
            raise UsageError("This session is closed. Make the call inside its `with` block.")
        if not isinstance(function, str):
            raise UsageError('call takes the name of a function first, as in call("predict", x).')
        binding = self.model.bind(function, args, kwargs)
        comparison = self.advance(binding, self.backends_for(binding.graph))
        self.dump(comparison)
        return comparison

    def _cannot_jit(self, graph: Graph, backend: str) -> bool:
        return self.backends[backend].family == registry.JAX and CALL_MODULE not in graph.op_types

    def backends_for(self, graph: Graph) -> list[str]:
        """Where JAX and TensorFlow functions are tested together, `jax` runs only JAX's."""
        is_mixed = self.settings.has_jit
        return [name for name in self.backends if not (is_mixed and self._cannot_jit(graph, name))]

    def advance(
        self,
        binding: Binding,
        backends: Collection[str] | None = None,
        explain: Collection[str] | None = None,
    ) -> Comparison:
        """Runs a call from each backend's current variables, and then updates them."""
        graph, initial = binding.graph, self.model.initial
        names = [name for name in self.backends if backends is None or name in backends]
        for name in (name for name in names if self._cannot_jit(graph, name)):
            raise UsageError(
                f"{name} runs jax.jit functions and StableHLO, and {graph.name} is TensorFlow's. "
                f"Leave {name} out, or select tf_xla to run the function on XLA."
            )
        explain = names if explain is None else explain
        with contextlib.ExitStack() as locked:
            locked.enter_context(self._lock)
            last = {
                name: {k: self._written[name].get(k, (initial[k], None)) for k in graph.state_names}
                for name in names
            }
            states = {name: {k: value for k, (value, _) in last[name].items()} for name in names}
            writers = {name: [writer for _, writer in last[name].values()] for name in names}
            call = Call(graph, binding.args, states[names[0]], initial, states, writers=writers)
            call = dataclasses.replace(call, calibration=self.calibration.get(graph, ()))
            if not (graph.written or graph.resources):
                locked.close()  # A call that changes nothing may overlap with others.
            earlier = {name: self._earlier_calls(call, name) for name in names}
            comparison = self.run(call, names, explain)
            self._store_updates(comparison, earlier)
        return dataclasses.replace(comparison, structure=binding.structure)

    def _store_updates(self, comparison: Comparison, earlier: Mapping[str, int | None]) -> None:
        reference = comparison.outcomes.get(self.reference)
        for name, outcome in comparison.outcomes.items():
            # A backend that missed a call, or made one that the reference refused, takes the
            # reference's variables. Otherwise it would be blamed for every later call as well.
            source = reference if reference and (outcome.failure or reference.failure) else outcome
            if outcome.hides_variables and reference:
                source, count = reference, earlier[name]
                if count is not None and not reference.failure:
                    self._in_files[name] = comparison.call.graph, count + 1, reference.updates
            for key, value in source.updates.items():
                if dtype_name(value.dtype) == dtype_name(comparison.call.initial[key].dtype):
                    self._written[name][key] = value, comparison.status

    def _earlier_calls(self, call: Call, backend: str) -> int | None:
        """How many calls a file that holds its own variables has had before this one.

        `None` if the call starts from variables that such a file would not hold now.
        """
        state, last = call.state_on(backend), self._in_files.get(backend)
        for graph, count, updates in filter(None, [(call.graph, 0, {}), last]):
            held = ((state[n], updates.get(n, call.initial[n])) for n in call.graph.state_names)
            if graph is call.graph and all(a is b for a, b in held):
                return count
        return None

    def converts_files(self, backend: str) -> bool:
        ready = None if self.backends[backend].is_tf else self.client(backend).ready
        return bool(ready and ready.info.converts_files)

    def calibrates(self, backend: str) -> bool:
        ready = None if self.backends[backend].is_tf else self.client(backend).ready
        return bool(ready and ready.info.calibrates)

    def _why_not_from_file(self, call: Call, backend: str) -> str:
        """For a backend that converts a model's own files: why it cannot for this call."""
        if not (source := call.graph.source):
            return ""
        if not source.is_unchanged:
            return f"{source.path} has changed or is gone"
        if self._earlier_calls(call, backend) is None:
            return "the call starts from variables that the converted file does not hold"
        return ""

    def run(
        self, call: Call, backends: Iterable[str] | None = None, explain: Collection[str] = ()
    ) -> Comparison:
        """Runs a call on these backends, side by side. It changes none of the session's variables.

        A compile error gets a reproducer, which takes time, only on the backends in `explain`.
        """
        names = list(dict.fromkeys(self.backends if backends is None else backends))
        explain = explain if self.settings.capture_crash_reproducer else ()
        outcomes: dict[str, Outcome] = {}
        running: dict[str, Future[Outcome]] = {}
        failed_exports: dict[object, Failure] = {}
        start_workers({name: self.backends[name] for name in names})
        try:
            for name in (name for name in names if not self.backends[name].is_tf):
                if isinstance(plan := self.plan(call, name, failed_exports), Failure):
                    outcomes[name] = Outcome(failure=plan)
                else:
                    job = functools.partial(self._run_program, call, name, plan, name in explain)
                    running[name] = in_background(job)
            for name in (name for name in names if self.backends[name].is_tf):
                outcomes[name] = self.run_on_tf(call, name)
            outcomes.update((name, future.result()) for name, future in running.items())
        except BaseException:
            for name, future in running.items():
                if not future.done():
                    self.client(name).interrupt()
            raise
        described = {name: self._with_route(name, outcomes[name]) for name in names}
        return Comparison(
            self, call, described, self.rules, audits=self.settings.audit, quality=self.quality
        )

    def run_again(self, call: Call, backends: Sequence[str]) -> Comparison:
        """For a program that helps to judge or explain a call. A lost link says nothing about such
        a program, so it gets a second try, and then raises `UnavailableError`."""
        for _ in range(2):
            comparison = self.run(call, backends)
            lost = [(n, f) for n, f in comparison.failures.items() if f.stage is Stage.UNAVAILABLE]
            if not lost:
                return comparison
        raise UnavailableError.of(*lost[0])

    def dump(self, comparison: Comparison, net_name: str = "") -> list[str]:
        """Writes a call's tensor dump, if dumps are on. Returns a line for each that failed."""
        return (
            self.dumper.dump(comparison, net_name or self.model.name or "function")
            if self.dumper
            else []
        )

    def client(self, backend: str) -> Client:
        return client_for(self.backends[backend])

    def problem_starting(self, backend: str, peek: bool = False) -> Failure | None:
        """Why a backend cannot run here, if it cannot. See `Client.status` for `peek`."""
        if self.backends[backend].is_tf:
            return None
        status = self.client(backend).status(self.settings.backend_timeout, peek)
        return status if isinstance(status, Failure) else None

    @property
    def versions(self) -> dict[str, str]:
        """The version and device of each backend that has started."""
        others = (name for name, spec in self.backends.items() if not spec.is_tf)
        return {name: version for name in others if (version := self.client(name).version)}

    def plan(
        self, call: Call, backend: str, failed_exports: dict[object, Failure] | None = None
    ) -> ProgramPlan | Failure:
        """The program that a backend gets for this call.

        Backends that take the same program share `failed_exports`, so a hang costs one timeout.
        """
        timeout, values = self.settings.backend_timeout, call.values(backend)
        if isinstance(ready := self.client(backend).status(timeout), Failure):
            return ready
        failed = {} if failed_exports is None else failed_exports
        key = ready.form, ready.info.shapes, ready.info.embeds_weights, *map(id, values)
        if (
            ready.info.converts_files
            and call.graph.source
            and not self._why_not_from_file(call, backend)
        ):
            plan = plan_for(call.graph, values, call.initial, ready, timeout, from_file=True)
        else:
            plan = failed.get(key) or plan_for(call.graph, values, call.initial, ready, timeout)
        if isinstance(plan, Failure):
            failed[key] = plan
        elif ready.info.calibrates:
            return plan.calibrated_for(call, backend)
        return plan

    def made_plan(self, call: Call, backend: str) -> ProgramPlan | None:
        """The program that a backend was given for a call that has run, if it got that far."""
        ready = None if self.backends[backend].is_tf else self.client(backend).ready
        plan = ready and plan_for(call.graph, call.values(backend), call.initial, ready, None)
        return plan if isinstance(plan, ProgramPlan) else None

    def describe(self, backend: str, plan: ProgramPlan) -> Mapping[str, Any]:
        """The backend's account of how it builds a program, such as its compiler's flags."""
        return self.client(backend).describe(plan.program, self.settings.backend_timeout)

    def in_tensorflow(
        self,
        task: Callable[..., Any],
        call: Call,
        backend: str,
        *args: Any,
        seconds: float = 0,
        keep: Iterable[Array] = (),
    ) -> Any:
        """Performs a task in TensorFlow's worker, within `seconds` or else the backends' timeout.

        The worker keeps this backend's variables for later tasks, and the arrays in `keep`.
        """
        timeout, state = seconds or self.settings.backend_timeout, call.state_on(backend)
        keep = [*keep, *(state[name] for name in call.graph.state_names)]
        return worker.perform(task, call.graph, *args, timeout=timeout, keep=keep)

    def _tf_inputs(self, call: Call, backend: str) -> tuple[Sequence[Array], dict[str, Array]]:
        state = call.state_on(backend)
        return call.args_on(backend), {name: state[name] for name in call.graph.state_names}

    def run_on_tf(self, call: Call, backend: str) -> Outcome:
        """What TensorFlow makes of this backend's arguments and variables."""
        inputs = self._tf_inputs(call, backend)
        result = self.in_tensorflow(tensorflow_worker.run_graph, call, backend, *inputs)
        return Outcome(failure=result) if isinstance(result, Failure) else result

    def _request(
        self,
        request: Message,
        call: Call,
        backend: str,
        plan: ProgramPlan,
        explain: bool = False,
        more: Sequence[Array] = (),
    ) -> tuple[Message, list[Array]] | Failure:
        client, slots = self.client(backend), call.graph.slots
        inputs = plan.inputs(call.values(backend))
        state = [i for i, slot in enumerate(plan.slots) if slots[slot].kind != "argument"]
        hold = range(len(inputs)) if request["do"] == "time" else state
        answer = plan.compile_errors.get((client.spec, explain)) or client.request(
            request, plan.program, inputs, hold, self.settings.backend_timeout, explain, more
        )
        # One plan of a model on disk serves all shapes, and only some of them may be refused.
        is_final = not plan.program.source
        if isinstance(answer, Failure) and answer.stage is Stage.COMPILE and is_final:
            plan.compile_errors[client.spec, explain] = answer
        return answer

    def _run_program(self, call: Call, backend: str, plan: ProgramPlan, explain: bool) -> Outcome:
        request: Message = {"do": "run"}
        if plan.program.keeps_state:
            request["earlier_calls"] = self._earlier_calls(call, backend)
            self._in_files.pop(backend, None)
        is_copy = self.converts_files(backend) and not plan.program.source
        why = self._why_not_from_file(call, backend) if is_copy else ""
        if isinstance(answer := self._request(request, call, backend, plan, explain), Failure):
            return Outcome(failure=answer, route_text=plan.route)
        (reply, results), graph, wanted = answer, call.graph, len(plan.program.outputs)
        if len(results) != wanted:
            summary = f"It returned {len(results)} results. The program has {wanted}."
            return Outcome(failure=Failure(Stage.RUN, summary))
        count, updates = len(graph.outputs), {}
        if plan.updates is not None:
            updates = {name: call.state_on(backend)[name] for name in graph.written}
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
            route_text=plan.route,
            stands_in=bool(why),
        )

    def _with_route(self, backend: str, outcome: Outcome) -> Outcome:
        ready = None if self.backends[backend].is_tf else self.client(backend).ready
        route, failure = ready.info.shapes if ready else "", outcome.failure
        if failure and route == "dynamic":
            failure = dataclasses.replace(
                failure, summary=f"{failure.summary} (with dynamic shapes)"
            )
        text = outcome.route_text
        if text and ready and ready.info.is_remote:
            text += f"; run by {ready.info.device}"
        return dataclasses.replace(outcome, failure=failure, route=route, route_text=text)

    def inspect(
        self, calls: Sequence[Call], backend: str, question: Message, more: Sequence[Array] = ()
    ) -> tuple[Message, list[Array]] | Failure:
        """Asks about the file that a backend runs for the first call: see `layers.questions`.

        Without `more`, the question comes with the inputs of each call.
        """
        if isinstance(plan := self.plan(calls[0], backend), Failure):
            return plan
        more = more or [value for call in calls for value in plan.inputs(call.values(backend))]
        for _ in range(2):
            answer = self._request(
                {"do": "inspect", **question}, calls[0], backend, plan, more=more
            )
            if not (isinstance(answer, Failure) and answer.stage is Stage.UNAVAILABLE):
                break
        return answer

    def time(self, call: Call, backend: str, calls: int, with_transfers: bool) -> Message | Failure:
        """Times a call where it runs. The answer has the mean `seconds` of this many calls.

        For a backend that compiles, it also has `compile_seconds`, and whether that was `cached`.
        """
        if self.backends[backend].is_tf:
            args = *self._tf_inputs(call, backend), calls, with_transfers
            seconds = self.in_tensorflow(tensorflow_worker.time_graph, call, backend, *args)
            return seconds if isinstance(seconds, Failure) else {"seconds": seconds}
        if isinstance(plan := self.plan(call, backend), Failure):
            return plan
        moving = [
            i for i, slot in enumerate(plan.slots) if call.graph.slots[slot].kind == "argument"
        ]
        request = {"do": "time", "calls": calls, "moving": moving if with_transfers else None}
        answer = self._request(request, call, backend, plan)
        return answer if isinstance(answer, Failure) else answer[0]
