"""`Session`: each backend's copy of a model's variables, from one call to the next."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from lockstep.arrays import Array, dtype_name
from lockstep.backends import registry
from lockstep.backends.registry import BackendSpec
from lockstep.compare.tolerance import Tolerance
from lockstep.comparison import Comparison, stated_tolerances
from lockstep.engine import dumping, evaluation, source_worker
from lockstep.engine.runners import Run, Runners
from lockstep.errors import UsageError
from lockstep.ir.models import Binding, Model
from lockstep.ir.program import Program
from lockstep.ir.sites import calling_file
from lockstep.record.call import Call, CallStatus
from lockstep.run_state import run_state
from lockstep.settings import Settings, dump_config
from lockstep.settings.options import OPTIONS
from lockstep.sources import opening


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
        """Lockstep's own front ends pass `settings`, and a `Model` as the module."""
        self._is_users_own = settings is None
        keywords = ["tolerances", "rtol", "atol"]
        settings = settings or run_state.settings_for(calling_file(), options, keywords)
        source_worker.start_servers()
        self.model = module if isinstance(module, Model) else opening.model_of(module)
        for source in (sources := {own.format for own in self.model.functions.values()}):
            source_worker.worker_for(source).start()
        if self._is_users_own:
            settings = opening.settings_for(settings, [self.model])
            settings = opening.with_own_backends(settings, sources)
            run_state.has_strict_session |= settings.strict
        if backends is None:
            backends = run_state.in_this_job(registry.selected_names(settings))
        elif isinstance(backends, str) or not (backends and isinstance(backends, Iterable)):
            backends = OPTIONS["target_backends"].read(backends, Path(), "backends=")
        self.runners = Runners(
            settings, backends, stated_tolerances(tolerances, rtol=rtol, atol=atol)
        )
        self.settings, self.backends = settings, self.runners.backends
        self.reference = self.runners.reference
        self.calibration: dict[Program, Sequence[tuple[Array, ...]]] = {}
        """For a function, the arguments that backends which quantise are calibrated on."""
        path = settings.dump_config
        self._dumper = dumping.dumper_for(dump_config.load(path)) if path else None
        self._lock, self._closed = threading.Lock(), False
        self._written: defaultdict[str, dict[str, tuple[Array, CallStatus]]] = defaultdict(dict)
        """For each backend, the variables that its calls have changed, and the call that did."""
        self.reset()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Drops the variables. Idle workers stay for the next session, and end with the process."""
        self._closed = True
        self._written.clear()
        if self._is_users_own:
            self.model.restore()

    def reset(self) -> None:
        """Puts every backend's variables back to their initial values."""
        with self._lock:
            self._written.clear()
            self.model.restore()

    def call(self, function: str, /, *args: Any, **kwargs: Any) -> Comparison:
        """Calls the module's function of this name on every backend, and judges the results.

        A backend's failure is in the result, and is not raised.
        """
        if self._closed:
            raise UsageError("This session is closed. Make the call inside its `with` block.")
        if not isinstance(function, str):
            raise UsageError('call takes the name of a function first, as in call("predict", x).')
        binding = self.model.bind(function, args, kwargs)
        names = self.backends_for(binding.program)
        run = self.advance(binding, names, is_refereed=len(names) > 1)
        self.dump(run)
        return Comparison.of(run, is_counted=self._is_users_own)

    def _cannot_jit(self, program: Program, backend: str) -> bool:
        return self.backends[backend].family == registry.JAX and not program.holds_stablehlo

    def backends_for(self, program: Program) -> list[str]:
        """Where JAX and TensorFlow functions are tested together, `jax` runs only JAX's."""
        is_mixed = self.settings.has_jit
        return [n for n in self.backends if not (is_mixed and self._cannot_jit(program, n))]

    def advance(
        self,
        binding: Binding,
        backends: Collection[str] | None = None,
        explain: Collection[str] | None = None,
        own_args: Mapping[str, tuple[Array, ...]] | None = None,
        is_refereed: bool = False,
    ) -> Run:
        """Runs a call from each backend's current variables, and then updates them.

        With `is_refereed`, it will be judged next, by the session's tolerances if it has any.
        """
        program, initial = binding.program, binding.initial
        names = [name for name in self.backends if backends is None or name in backends]
        for name in (name for name in names if self._cannot_jit(program, name)):
            title = opening.formats()[program.format].title
            raise UsageError(
                f"{name} runs jax.jit functions and StableHLO, and {program.name} is {title}'s. "
                f"Leave {name} out, or select tf_xla to run the function on XLA."
            )
        with contextlib.ExitStack() as locked:
            locked.enter_context(self._lock)
            last = {
                n: {k: self._written[n].get(k, (initial[k], None)) for k in program.state_names}
                for n in names
            }
            states = {name: {k: value for k, (value, _) in last[name].items()} for name in names}
            call = Call(
                program,
                binding.args,
                states[names[0]],
                initial,
                states,
                own_args or {},
                writers={name: [writer for _, writer in last[name].values()] for name in names},
                calibration=self.calibration.get(program, ()),
            )
            if not (program.written or program.resources):
                locked.close()  # A call that changes nothing may overlap with others.

            def start_referee() -> None:
                specs = (self.backends[name] for name in names)
                by_quality = any(s.is_shipped_file or s.options.get("quantize") for s in specs)
                if is_refereed and not (self.runners.rules or by_quality):
                    evaluation.start_early(self.runners, call)

            explain = names if explain is None else explain
            run = self.runners.run(call, names, explain, start_referee)
            self._store_updates(run)
        return dataclasses.replace(run, pack=binding.pack)

    def _store_updates(self, run: Run) -> None:
        reference = run.outcomes.get(self.reference)
        for name, outcome in run.outcomes.items():
            # A backend that missed a call, or made one that the reference refused, takes the
            # reference's variables. Otherwise it would be blamed for every later call as well.
            follows = (
                outcome.failure or outcome.hides_variables or (reference and reference.failure)
            )
            for key, value in (reference if reference and follows else outcome).updates.items():
                if dtype_name(value.dtype) == dtype_name(run.call.initial[key].dtype):
                    self._written[name][key] = value, run.status

    def dump(self, run: Run, net_name: str = "") -> list[str]:
        """Writes a call's tensor dump, if dumps are on. Returns a line for each that failed."""
        name = net_name or self.model.name or "function"
        return self._dumper.dump(run, name) if self._dumper else []
