"""The test case: it ties a `Trial` to unittest's steps."""

import contextlib
import dataclasses
import sys
import types
import unittest
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from lockstep.errors import LockstepError, UsageError, VerdictError
from lockstep.model.runtime import keep_off_gpus
from lockstep.model.tracing import Model
from lockstep.record.folders import check_writable
from lockstep.suite.policy import Scope
from lockstep.testing import charges, file_scope, flags, summary, tracebacks
from lockstep.testing.declarations import MARKERS, Declaration, ModuleDeclaration, declarations_of
from lockstep.testing.expectations import ExpectedStop
from lockstep.testing.proxies import Modules
from lockstep.testing.selection import select
from lockstep.testing.trial import Trial

# unittest and pytest leave the frames of a module that has this name out of tracebacks.
__unittest = True

keep_off_gpus()


class _Guard:
    """Sees what escapes from a step of a test: only those failures count."""

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: types.TracebackType | None
    ) -> bool:
        if isinstance(error, LockstepError):
            tracebacks.trim(traceback)
        if not isinstance(error, unittest.SkipTest):
            charges.charge(error)
        return isinstance(error, ExpectedStop)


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


class SavedModelTestCase(tf.test.TestCase):  # type: ignore[misc]
    """A `tf.test.TestCase` whose `self.modules` holds the modules of `compile_modules`.

    It hooks unittest's own steps, not `setUp`, so that a subclass which forgets `super()` cannot
    switch off the judging of results.
    """

    _lockstep_declarations: tuple[Declaration, ...] = ()
    _lockstep_trial: Trial | None = None
    _lockstep_models: dict[ModuleDeclaration, Model]

    test_class_has_tests = _IfNoOtherTest()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if file := self._lockstep_file():
            file_scope.loaded(file)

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
        if self._lockstep_trial is None:
            raise UsageError("self.modules exists only while a test runs, from setUp to tearDown.")
        return Modules(self._lockstep_trial)

    @classmethod
    def _lockstep_file(cls) -> Path | None:
        file = getattr(sys.modules.get(cls.__module__), "__file__", None)
        return Path(file).absolute() if file else None

    @classmethod
    def _lockstep_model(cls, module: ModuleDeclaration) -> Model:
        if "_lockstep_models" not in vars(cls):
            cls._lockstep_models = {}
        if module not in cls._lockstep_models:
            cls._lockstep_models[module] = Model.build(
                module.name, module.constructor, module.exported
            )
            cls.addClassCleanup(cls._lockstep_models.clear)
        return cls._lockstep_models[module]

    def _lockstep_begin(self) -> None:
        name = f"{type(self).__name__}.{self._testMethodName}"
        record = summary.Record(name)
        summary.add(record)
        declarations = declarations_of(type(self))
        if not declarations:
            return
        settings = flags.settings_for(self._lockstep_file())
        for item in declarations:
            settings = dataclasses.replace(settings, **item.settings)  # type: ignore[arg-type]
        check_writable(settings.artifacts_dir)
        method = getattr(self, self._testMethodName)
        selection = select(
            settings,
            [item.backends for item in declarations if item.backends is not None],
            [*getattr(self, MARKERS, ()), *getattr(method, MARKERS, ())],
            flags.scope or Scope(),
        )
        record.reference = selection.reference
        record.reasons = {
            n: selection.why_not(n) for n in (*selection.skipped, *selection.left_out)
        }
        record.expectations = {n: m.reason for m in selection.markers for n in m.backends}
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
        modules = {module.name: module for item in declarations for module in item.modules}
        models = {key: self._lockstep_model(module) for key, module in modules.items()}
        tolerances = [rule for item in declarations for rule in item.tolerances]
        self._lockstep_trial = Trial(name, selection, models, tolerances, record)
        self.addCleanup(self._lockstep_end, self._lockstep_trial)

    def _lockstep_end(self, trial: Trial) -> None:
        try:
            trial.settle()
        finally:
            trial.close()
            self._lockstep_trial = None

    def _callSetUp(self) -> None:  # noqa: N802
        self._lockstep_stopped = True
        with _Guard():
            self._lockstep_begin()
            self.setUp()
            self._lockstep_stopped = False

    def _callTestMethod(self, method: Callable[[], None]) -> None:  # noqa: N802
        trial, ran_to_end = self._lockstep_trial, False
        try:
            with _Guard():
                if not self._lockstep_stopped:
                    super()._callTestMethod(method)
                    ran_to_end = True
        except unittest.SkipTest:
            raise  # What ran before the skip is still judged, when the test is cleaned up.
        except BaseException:
            if trial:
                trial.forget_unasserted()
            raise
        if trial:
            with _Guard():
                trial.conclude(ran_to_end)

    def _callTearDown(self) -> None:  # noqa: N802
        with _Guard():
            super()._callTearDown()

    def _callCleanup(self, function: Any, /, *args: Any, **kwargs: Any) -> None:  # noqa: N802
        with _Guard():
            function(*args, **kwargs)

    @contextlib.contextmanager
    def subTest(self, *args: Any, **kwargs: Any) -> Iterator[None]:  # noqa: N802
        with super().subTest(*args, **kwargs), _Guard():
            yield
