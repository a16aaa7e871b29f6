"""The test case: it ties a `TestRun` to unittest's steps."""

import atexit
import contextlib
import dataclasses
import inspect
import sys
import types
import unittest
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lockstep.errors import LockstepError, UndecidedError, UsageError, VerdictError
from lockstep.ir.models import Model
from lockstep.record.folders import check_writable
from lockstep.run_state import Record, run_state
from lockstep.sources import opening
from lockstep.suite.survey import why_tests_were_missed
from lockstep.testing.active_test import ExpectedStop, TestRun, trim_traceback
from lockstep.testing.declarations import MARKERS, Declaration, ModuleDeclaration, declarations_of
from lockstep.testing.proxies import Modules
from lockstep.testing.selection import select

# unittest and pytest leave the frames of a module that has this name out of tracebacks.
__unittest = True

try:
    import tensorflow as tf
except ImportError:
    from absl.testing.absltest import TestCase
else:
    from lockstep.sources.tensorflow.runtime import keep_off_gpus

    TestCase = tf.test.TestCase
    keep_off_gpus()


@atexit.register
def _check_script() -> None:
    if not run_state.has_runner and (why := why_tests_were_missed(sys.modules["__main__"])):
        run_state.problems.append(why)


class _Guard:
    """Sees what escapes from a step of a test: only those failures count."""

    def __init__(self, record: Record, outcome: Any) -> None:
        self._record, self._outcome = record, outcome

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: types.TracebackType | None
    ) -> bool:
        if isinstance(error, LockstepError):
            trim_traceback(traceback)
        if error and not isinstance(error, unittest.SkipTest):
            self._record.add_failure(error)
            run_state.add_plain_failure(error, self._record.test)
        if isinstance(error, UndecidedError) and self._outcome:
            self._outcome.expecting_failure = False  # It does not satisfy `expectedFailure`.
        return isinstance(error, ExpectedStop)


def _refusing_unrun_body(method: Callable[[], Any]) -> Callable[[], Any]:
    """unittest calls an `async def` or a generator, drops what it returns, and reports a pass."""

    def call() -> Any:
        result = method()
        if inspect.iscoroutine(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
            getattr(result, "close", lambda: None)()
            raise VerdictError(
                "This test's body never ran, because it is `async def` or has a `yield`. Make it a "
                "plain method, or also derive the class from unittest.IsolatedAsyncioTestCase."
            )
        return result

    return call


class _IfNoOtherTest:
    """A failing test that only a class with modules and no tests has."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type) -> Callable[..., None] | None:
        others = (name for name in dir(owner) if name.startswith("test") and name != self._name)
        if any(callable(getattr(owner, name)) for name in others):
            return None
        if not declarations_of(owner) or owner.__subclasses__():
            return None

        def test_class_has_tests(*_: object) -> None:
            raise VerdictError(
                f"{owner.__name__} has no tests. The name of a test method starts with `test`."
            )

        return test_class_has_tests


class SavedModelTestCase(TestCase):  # type: ignore[misc]
    """A `tf.test.TestCase` whose `self.modules` holds the modules of `compile_modules`. Without
    TensorFlow, it is an `absltest.TestCase`.

    It hooks unittest's own steps, not `setUp`, so that a subclass which forgets `super()` cannot
    switch off the judging of results.
    """

    _lockstep_declarations: tuple[Declaration, ...] = ()
    _lockstep_run: TestRun | None = None
    _lockstep_record: Record | None = None
    _lockstep_models: dict[ModuleDeclaration, Model]

    test_class_has_tests = _IfNoOtherTest()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if file := self._lockstep_file():
            run_state.files.loaded(file)
        if not (run_state.has_runner or run_state.strict) and declarations_of(type(self)):
            with contextlib.suppress(UsageError):  # The test will report it.
                run_state.strict = run_state.settings_for(file).strict

    @property
    def test_session(self) -> Any:
        """TensorFlow's method of this name would be collected as a skipped test in every class."""
        return super().test_session

    @property
    def modules(self) -> Modules:
        if not declarations_of(type(self)):
            raise UsageError(
                f"{type(self).__name__} has no modules. Put "
                "@tf_test_utils.compile_modules(name=MyModule) above the class."
            )
        if self._lockstep_run is None:
            raise UsageError("self.modules exists only while a test runs, from setUp to tearDown.")
        return Modules(self._lockstep_run)

    @classmethod
    def _lockstep_file(cls) -> Path | None:
        file = getattr(sys.modules.get(cls.__module__), "__file__", None)
        return Path(file).absolute() if file else None

    @classmethod
    def _lockstep_model(cls, module: ModuleDeclaration) -> Model:
        if "_lockstep_models" not in vars(cls):
            cls._lockstep_models = {}
        if module not in cls._lockstep_models:
            cls._lockstep_models[module] = opening.build(
                module.name, module.constructor, module.exported
            )
            cls.addClassCleanup(cls._lockstep_models.clear)
        return cls._lockstep_models[module]

    def _lockstep_begin(self, record: Record) -> None:
        declarations = declarations_of(type(self))
        if not declarations:
            return
        settings = run_state.settings_for(self._lockstep_file())
        for item in declarations:
            settings = dataclasses.replace(settings, **item.settings)  # type: ignore[arg-type]
        check_writable(settings.artifacts_dir)
        method = getattr(self, self._testMethodName)
        modules = {module.name: module for item in declarations for module in item.modules}
        # A `TracedModuleTestCase` names its module so.
        traced: Any = getattr(self, "_modules", None)
        every = [*modules.values(), *[traced] * isinstance(traced, ModuleDeclaration)]
        selection = select(
            settings,
            [item.backends for item in declarations if item.backends is not None],
            [*getattr(self, MARKERS, ()), *getattr(method, MARKERS, ())],
            lambda: map(self._lockstep_model, every),
        )
        record.reference = selection.reference
        record.reasons = {
            n: selection.why_not(n) for n in (*selection.skipped, *selection.left_out)
        }
        record.count(selection.reference, "reference", 0)
        for backend in selection.specs:
            record.count(backend, "agreed", 0)
        for backend in selection.skipped:
            record.count(backend, "skipped")
        record.notes += [f"{b} was left out: {why}" for b, why in selection.left_out.items()]
        if selection.skipped and (
            len(selection.specs) < 2 or selection.reference in selection.skipped
        ):
            self.skipTest(selection.why_not(next(iter(selection.skipped))))
        models = {key: self._lockstep_model(module) for key, module in modules.items()}
        tolerances = [rule for item in declarations for rule in item.tolerances]
        self._lockstep_run = run = TestRun(selection, tolerances, record)
        self._lockstep_conclusion: bool | None = None
        self.addCleanup(self._lockstep_end, run)
        for key, model in models.items():
            run.add_model(key, model)

    def _lockstep_end(self, run: TestRun) -> None:
        try:
            run.wait_for_threads()
            if self._lockstep_conclusion is None:
                run.settle()
            else:
                run.conclude(self._lockstep_conclusion)
        finally:
            run.close()
            self._lockstep_run = None

    def _lockstep_guard(self) -> _Guard:
        return _Guard(self._lockstep_record or Record(self.id()), self._outcome)

    def _callSetUp(self) -> None:  # noqa: N802
        self._lockstep_stopped = True
        self._lockstep_record = run_state.new_record(
            f"{type(self).__name__}.{self._testMethodName}"
        )
        with self._lockstep_guard():
            self._lockstep_begin(self._lockstep_record)
            super()._callSetUp()
            self._lockstep_stopped = False

    def _callTestMethod(self, method: Callable[[], None]) -> None:  # noqa: N802
        run, ran_to_end = self._lockstep_run, False
        awaits = isinstance(self, unittest.IsolatedAsyncioTestCase)
        if not (awaits and inspect.iscoroutinefunction(method)):
            method = _refusing_unrun_body(method)
        try:
            with self._lockstep_guard():
                if not self._lockstep_stopped:
                    super()._callTestMethod(method)
                    ran_to_end = True
        except unittest.SkipTest:
            raise  # What ran before the skip is still judged, when the test is cleaned up.
        except BaseException:
            if run:
                run.forget_unasserted()
            raise
        if run and run.has_working_threads:
            self._lockstep_conclusion = ran_to_end  # tearDown may be what ends those threads.
        elif run:
            with self._lockstep_guard():
                run.conclude(ran_to_end)

    def _callTearDown(self) -> None:  # noqa: N802
        with self._lockstep_guard():
            super()._callTearDown()

    def _callCleanup(self, function: Any, /, *args: Any, **kwargs: Any) -> None:  # noqa: N802
        with self._lockstep_guard():
            super()._callCleanup(function, *args, **kwargs)

    @contextlib.contextmanager
    def subTest(self, *args: Any, **kwargs: Any) -> Iterator[None]:  # noqa: N802
        with super().subTest(*args, **kwargs), self._lockstep_guard():
            yield
