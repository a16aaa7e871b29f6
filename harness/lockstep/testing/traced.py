"""IREE's current test API: a function of calls, run on each backend in turn and then compared."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lockstep.compare.tolerance import Tolerance
from lockstep.errors import MismatchError, UsageError
from lockstep.execution.call import Call, Receipt
from lockstep.execution.instances import Instances
from lockstep.model import files
from lockstep.model.seeding import set_random_seed
from lockstep.testing.case import SavedModelTestCase
from lockstep.testing.declarations import Declaration, ModuleDeclaration
from lockstep.testing.results import values_of
from lockstep.testing.trial import Trial
from lockstep.testing.unit_tests import unit_tests_of

__unittest = True


@functools.cache
def _declare(
    name: str, constructor: Callable[..., Any], exported: tuple[str, ...], *args: Any
) -> ModuleDeclaration:
    return ModuleDeclaration(
        name, functools.partial(constructor, *args) if args else constructor, exported
    )


def compile_tf_module(
    module_class: Callable[[], Any], exported_names: Sequence[str] = ()
) -> ModuleDeclaration:
    """Names a module for `compare_backends`. It is built once, when a test first uses it."""
    return _declare(
        getattr(module_class, "__name__", "module"), module_class, tuple(exported_names)
    )


def compile_tf_signature_def_saved_model(
    saved_model_dir: str,
    saved_model_tags: Collection[str],
    module_name: str,
    exported_name: str,
    input_names: Sequence[str],
    output_names: Sequence[str],
) -> ModuleDeclaration:
    """Names one signature of a SavedModel for `compare_backends`."""
    tags = [saved_model_tags] if isinstance(saved_model_tags, str) else sorted(saved_model_tags)
    source = (
        str(saved_model_dir),
        tuple(tags),
        exported_name,
        tuple(input_names),
        tuple(output_names),
    )
    return _declare(module_name, files.signature_module, (exported_name,), *source)


class _Stop(BaseException):
    """Ends one backend's trace at a call that gave no result."""


@dataclass(frozen=True)
class _Made:
    call: Call
    tolerance: Tolerance


class _Tracer:
    """The `module` that a trace function gets."""

    def __init__(self, trial: Trial, module: str, backend: str, made: list[_Made]) -> None:
        self.__model = trial.instances[module].model
        self.__spec, self.__made = trial.selection.specs[backend], made
        self.__quiet = trial.unexplained
        self.__instances = Instances(
            self.__model, backend, trial.selection.settings.backend_timeout
        )

    def __getattr__(self, name: str) -> Callable[..., Any]:
        self.__model.require(name)

        def call(
            *args: Any, rtol: float | None = None, atol: float | None = None, **kwargs: Any
        ) -> Any:
            tolerance, binding = (
                Tolerance(rtol=rtol, atol=atol),
                self.__model.bind(name, args, kwargs),
            )
            made = self.__instances.call(binding, [self.__spec], self.__quiet)
            self.__made.append(_Made(made, tolerance))
            if made.outcomes[self.__spec.name].failure:
                raise _Stop
            return values_of(made.outcomes[self.__spec.name], binding.structure)

        return call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("__call__")(*args, **kwargs)


class TracedModuleTestCase(SavedModelTestCase):
    """Subclasses set `self._modules = compile_tf_module(...)`, and call `compare_backends`."""

    _lockstep_declarations = (Declaration((), None, (), {}),)
    _modules: ModuleDeclaration

    def compare_backends(
        self, trace_function: Callable[[Any], Any], modules: ModuleDeclaration
    ) -> None:
        """Runs `trace_function(module)` on each backend, from one seed and the saved state, and
        judges every call that it makes. A call may pass `rtol=` and `atol=`."""
        trial = self._lockstep_trial
        if trial is None or not isinstance(modules, ModuleDeclaration):
            raise UsageError(
                "Inside a test, pass compare_backends what compile_tf_module returned."
            )
        trial.add_model(modules.name, self._lockstep_model(modules))
        traces: dict[str, list[_Made]] = {name: [] for name in trial.selection.specs}
        errors = []
        for name, made in traces.items():
            set_random_seed()
            try:
                trace_function(_Tracer(trial, modules.name, name, made))
            except _Stop:
                pass
            except Exception as error:
                if name == trial.selection.reference:
                    raise
                # A wrong result may be what broke the trace, and is the better thing to report.
                error.add_note(f"This happened in the trace on {name}.")
                errors.append(error)
        _judge(trial, modules.name, traces, complete=not errors)
        if errors:
            raise errors[0]

    @classmethod
    def generate_unit_tests(cls, module_class: type) -> None:
        """Adds a `test_<name>` for each `tf_function_unit_test` of the module."""
        found = unit_tests_of(module_class)
        if not found:
            raise UsageError(f"{module_class.__name__} has no @tf_function_unit_test function.")
        for attribute, unit in found.items():
            name = f"test_{unit.name or attribute}"
            if name in vars(cls) and getattr(vars(cls)[name], "unit", None) is not unit:
                raise UsageError(f"{cls.__name__} already has a {name}. Rename one of them.")

            def test(
                self: TracedModuleTestCase, attribute: str = attribute, unit: Any = unit
            ) -> None:
                modules = getattr(self, "_modules", None) or compile_tf_module(module_class)
                self.compare_backends(functools.partial(unit.trace, attribute), modules)

            vars(test).update(unit=unit, _lockstep_markers=unit.markers())
            test.__name__ = name
            setattr(cls, name, test)


def _judge(trial: Trial, module: str, traces: Mapping[str, list[_Made]], complete: bool) -> None:
    reference = trial.selection.reference
    if not traces[reference]:
        trial.warn(None, ["the trace makes no calls"])
    receipt = Receipt()
    for index, first in enumerate(traces[reference]):
        calls = {name: made[index].call for name, made in traces.items() if index < len(made)}
        for name, call in calls.items():
            if call.graph is not first.call.graph:
                raise MismatchError(
                    f"Disagreements with {reference} in call {index + 1} of the trace: it calls "
                    f"{first.call.title}, and {name} calls {call.title}."
                )
        merged = dataclasses.replace(
            first.call,
            states={name: call.states[name] for name, call in calls.items()},
            outcomes={name: call.outcomes[name] for name, call in calls.items()},
            own_args={name: call.args for name, call in calls.items()},
            receipt=Receipt(),
            writers={},
            astray=frozenset(receipt.doubted),
        )
        _log(trial, merged)
        trial.check(trial.admit(module, merged), [[first.tolerance]])
        receipt.doubted |= merged.receipt.doubted
    for name, made in traces.items():
        stopped = (
            made and made[-1].call.outcomes[name].failure and len(made) <= len(traces[reference])
        )
        if len(made) != len(traces[reference]) and complete and not stopped:
            raise MismatchError(
                f"Disagreements with {reference} in the trace: it makes {len(traces[reference])} "
                f"calls, and {name} makes {len(made)}."
            )


def _log(trial: Trial, call: Call) -> None:
    settings = trial.selection.settings
    if settings.log_all_traces:
        with np.printoptions(threshold=50 if settings.summarize else 2**62):
            print(call.title, f"  inputs: {call.args}", sep="\n")
            for name, outcome in call.outcomes.items():
                print(
                    f"  {name}: {outcome.failure.summary if outcome.failure else outcome.outputs}"
                )
