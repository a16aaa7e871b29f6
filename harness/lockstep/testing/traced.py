"""IREE's current test API: a function of calls, run on each backend in turn and then compared."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from lockstep.arrays import Array, is_inexact
from lockstep.compare.tolerance import Tolerance
from lockstep.engine.runners import Run
from lockstep.errors import MismatchError, UsageError
from lockstep.session import Session
from lockstep.sources.opening import load_model, set_random_seed
from lockstep.sources.tensorflow import files
from lockstep.testing.active_test import TestRun
from lockstep.testing.case import SavedModelTestCase
from lockstep.testing.declarations import MARKERS, Declaration, ModuleDeclaration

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
    return _declare(module_name, _signature_module, (exported_name,), *source)


def _signature_module(folder: str, tags: Collection[str], *signature: Any) -> Any:
    return files.signature_module(load_model(folder, tags=tags), *signature)


class _Stop(BaseException):
    """Ends one backend's trace at a call that gave no result."""


_Trace = list[tuple[Run, Tolerance]]
"""The calls that the trace function made on one backend, each with the tolerance that it stated."""


class _Tracer:
    """The `module` that a trace function gets."""

    def __init__(self, run: TestRun, session: Session, backend: str, trace: _Trace) -> None:
        self.__run, self.__session, self.__backend, self.__trace = run, session, backend, trace
        session.reset()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        session, backend = self.__session, self.__backend
        session.model.require(name)

        def call(
            *args: Any, rtol: float | None = None, atol: float | None = None, **kwargs: Any
        ) -> Any:
            tolerance = Tolerance(rtol=rtol, atol=atol)
            binding = session.model.bind(name, args, kwargs)
            alone = self.__run.advance(session, binding, [backend])
            self.__trace.append((alone, tolerance))
            if alone.failures:
                raise _Stop
            return alone.output_of(backend)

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
        run = self._lockstep_run
        if run is None or not isinstance(modules, ModuleDeclaration):
            raise UsageError(
                "Inside a test, pass compare_backends what compile_tf_module returned."
            )
        session = run.add_model(modules.name, self._lockstep_model(modules))
        traces: dict[str, _Trace] = {name: [] for name in run.selection.specs}
        errors = []
        for name, trace in traces.items():
            set_random_seed()
            try:
                trace_function(_Tracer(run, session, name, trace))
            except _Stop:
                pass
            except Exception as error:
                if name == run.selection.reference:
                    raise
                # A wrong result may be what broke the trace, and is the better thing to report.
                error.add_note(f"This happened in the trace on {name}.")
                errors.append(error)
        _compare(run, modules.name, traces, complete=not errors)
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


def _compare(run: TestRun, module: str, traces: Mapping[str, _Trace], complete: bool) -> None:
    """Joins each call of the reference's trace with the same call on the other backends."""
    reference, unverified = run.selection.reference, set[str]()
    if not traces[reference]:
        run.warn("the trace makes no calls")
    for index, (first, tolerance) in enumerate(traces[reference]):
        parts = {name: trace[index][0] for name, trace in traces.items() if index < len(trace)}
        for name, part in parts.items():
            if part.call.program is not first.call.program:
                raise MismatchError(
                    f"Disagreements with {reference} in call {index + 1} of the trace: it calls "
                    f"{first.call.title}, and {name} calls {part.call.title}."
                )
        call = dataclasses.replace(
            first.call,
            own_states={name: part.call.state for name, part in parts.items()},
            own_args={name: part.call.args for name, part in parts.items()},
            writers={},
            out_of_step=frozenset(unverified),
        )
        outcomes = {name: part.outcomes[name] for name, part in parts.items()}
        joined = dataclasses.replace(first, call=call, outcomes=outcomes)
        _log(joined)
        run.admit(joined, module, [tolerance])
        run.check(joined, [tolerance])
        unverified |= joined.status.unverified
    for name, trace in traces.items():
        stopped = trace and trace[-1][0].failures and len(trace) <= len(traces[reference])
        if len(trace) != len(traces[reference]) and complete and not stopped:
            raise MismatchError(
                f"Disagreements with {reference} in the trace: it makes {len(traces[reference])} "
                f"calls, and {name} makes {len(trace)}."
            )


def _log(comparison: Run) -> None:
    settings, call = comparison.runners.settings, comparison.call
    if settings.log_all_traces:
        with np.printoptions(threshold=50 if settings.summarize else 2**62):
            print(call.title, f"  inputs: {call.args}", sep="\n")
            for name, out in comparison.outcomes.items():
                print(f"  {name}: {out.failure.summary if out.failure else out.outputs}")


_ATTRIBUTE = "_lockstep_unit_test"


@dataclass(frozen=True)
class UnitTest:
    name: str | None
    make_args: Callable[[], Sequence[Any]]
    rtol: float | None
    atol: float | None
    markers: Callable[[], tuple[Any, ...]]

    def trace(self, attribute: str, module: Any) -> None:
        getattr(module, attribute)(*self.make_args(), rtol=self.rtol, atol=self.atol)


def tf_function_unit_test(
    input_signature: Sequence[Any] | None = None,
    input_generator: Callable[..., Any] | None = None,
    input_args: Sequence[Any] | None = None,
    static_signature: Sequence[Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    name: str | None = None,
    **tf_function_kwargs: Any,
) -> Callable[[Callable[..., Any]], Any]:
    """A `tf.function` for which `generate_unit_tests` adds a test.

    Its inputs are `input_args`, or else `input_generator(shape, dtype)` for each argument, with
    shapes from `static_signature` where the signature has open dimensions.
    """
    if input_args is not None and input_generator is not None:
        raise UsageError("tf_function_unit_test takes input_args or input_generator, not both.")
    signature = input_signature if static_signature is None else static_signature

    def generate(spec: Any) -> Any:
        if not spec.shape.is_fully_defined():
            raise UsageError(f"The shape {spec.shape} is open. Give a static_signature.")
        return (input_generator or uniform)(spec.shape.as_list(), spec.dtype.as_numpy_dtype)

    def make_args() -> Sequence[Any]:
        if input_args is None and signature is None:
            raise UsageError("tf_function_unit_test needs an input_signature, or input_args.")
        return tf.nest.map_structure(generate, signature) if input_args is None else input_args

    def decorate(function: Callable[..., Any]) -> Any:
        traced = tf.function(function, input_signature=input_signature, **tf_function_kwargs)
        unit = UnitTest(name, make_args, rtol, atol, lambda: getattr(traced, MARKERS, ()))
        setattr(traced, _ATTRIBUTE, unit)
        return traced

    return decorate


def unit_tests_of(module_class: type) -> dict[str, UnitTest]:
    members = {name: inspect.getattr_static(module_class, name) for name in dir(module_class)}
    return {n: unit for n, member in members.items() if (unit := getattr(member, _ATTRIBUTE, None))}


class TestModule(tf.Module):  # type: ignore[misc]
    """A module whose functions may be `tf_function_unit_test`s."""

    __test__ = False

    @classmethod
    def get_tf_function_unit_tests(cls) -> list[str]:
        return list(unit_tests_of(cls))


def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    found: np.dtype[Any] = np.dtype(getattr(dtype, "as_numpy_dtype", dtype))
    return found


def uniform(
    shape: Sequence[int], dtype: Any = np.float32, low: float = -1.0, high: float = 1.0
) -> Array:
    """From NumPy's global generator. Integers include both ends; booleans ignore the range."""
    dtype, shape = _numpy_dtype(dtype), tuple(shape)
    values: Any
    if dtype.kind == "b":
        values = np.random.randint(0, 2, shape)
    elif is_inexact(dtype):
        values = np.random.uniform(low, high, shape)
        if dtype.kind == "c":
            values = values + 1j * np.random.uniform(low, high, shape)
    else:
        limits = np.iinfo(dtype)
        ends = max(math.ceil(low), limits.min), min(math.floor(high), limits.max) + 1
        values = np.random.randint(*ends, shape, dtype)
    return np.asarray(values).astype(dtype)


def ndarange(shape: Sequence[int], dtype: Any = np.float32) -> Array:
    """0, 1, 2, ... in this shape. Booleans alternate."""
    dtype = _numpy_dtype(dtype)
    values = np.arange(math.prod(shape)).reshape(tuple(shape))
    return np.asarray(values % 2 if dtype.kind == "b" else values).astype(dtype)
