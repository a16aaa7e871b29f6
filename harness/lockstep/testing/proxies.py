"""`self.modules.<name>.<backend>.<function>`, one class for each dot, and what the call returns."""

import collections
import functools
import re
import unittest
from collections.abc import Callable, Sequence
from typing import Any, Self

from lockstep.backends import registry
from lockstep.compare.tolerance import EXACT, Tolerance
from lockstep.comparison import stated_tolerances
from lockstep.engine.judging import NOTHING_TO_COMPUTE
from lockstep.engine.runners import Run
from lockstep.errors import UnknownNameError, UsageError, unknown
from lockstep.testing.active_test import TestRun


def _refuse_special(name: str) -> None:
    if name.startswith("__"):
        raise AttributeError(name)


class Modules:
    def __init__(self, run: TestRun) -> None:
        self.__run = run

    def __getattr__(self, name: str) -> "Module":
        _refuse_special(name)
        if name not in self.__run.sessions:
            raise UnknownNameError(unknown("module", name, self.__run.sessions))
        return Module(self.__run, name)

    def __dir__(self) -> list[str]:
        return list(self.__run.sessions)


class Module:
    def __init__(self, run: TestRun, name: str) -> None:
        self._run, self._name = run, name

    @property
    def all(self) -> "Functions":
        """Calls go to every backend of this test."""
        return Functions(self._run, self._name, list(self._run.selection.specs))

    def multi(self, pattern: str = ".") -> "Functions":
        """Calls go to the backends whose name the regex is found in, and to the reference."""
        selection = self._run.selection
        try:
            search = re.compile(pattern).search
        except (re.error, TypeError) as error:
            raise UsageError(f"multi({pattern!r}) needs a regular expression: {error}.") from None
        known = registry.known_names(selection.settings)
        spellings = *known, *registry.ALIASES, *selection.specs
        named = [selection.name_of(name) for name in spellings if search(name)]
        if not named:
            raise UsageError(
                f"multi({pattern!r}) matches no backend. There are: {', '.join(known)}."
            )
        if matched := [name for name in selection.specs if name in named]:
            return Functions(self._run, self._name, matched)
        raise unittest.SkipTest(f"multi({pattern!r}): {selection.why_not(named[0])}")

    def __getattr__(self, name: str) -> "Functions":
        _refuse_special(name)
        selection = self._run.selection
        backend = selection.name_of(name)
        if backend in selection.specs:
            return Functions(self._run, self._name, backend)
        selection.skip_if_unselected(backend)
        if name in self._run.sessions[self._name].model.functions:
            raise UnknownNameError(
                f"Name a backend first: self.modules.{self._name}.all.{name}(...)"
            )
        known = ["all", "multi", *registry.known_names(selection.settings)]
        raise UnknownNameError(unknown("backend", name, known))

    def __dir__(self) -> list[str]:
        return ["all", "multi", *self._run.selection.specs]


class Functions:
    """A module's functions on one backend, or on a list of them."""

    def __init__(self, run: TestRun, module: str, backends: str | Sequence[str]) -> None:
        self.__run, self.__module, self.__backends = run, module, backends
        self.__model = run.sessions[module].model

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in self.__model.functions:
            _refuse_special(name)
        self.__model.require(name)
        run, module, backends = self.__run, self.__module, self.__backends
        session = run.sessions[module]

        def call(*args: Any, **kwargs: Any) -> Any:
            binding = self.__model.bind(name, args, kwargs)
            alone = isinstance(backends, str)
            fields = [own for own in session.backends_for(binding.program) if own in backends]
            names = [backends] if isinstance(backends, str) else [session.reference, *fields]
            comparison = run.advance(session, binding, names)
            run.admit(comparison, module)
            if alone:
                run.release(comparison)
                run.record.count(names[0], "alone")
                return comparison.output_of(names[0])
            results = _tuple_type(tuple(fields))(*map(comparison.output_of, fields))
            results._run, results._comparison = run, comparison
            return results

        return call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self["__call__"](*args, **kwargs)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        """A function by a name that is held in a variable, or is no identifier."""
        self.__model.require(name)
        return self.__getattr__(name)

    def __dir__(self) -> list[str]:
        return list(self.__model.functions)


class _ResultMethods:
    """The methods of the tuple that `.all` and `.multi()` return. Each returns the tuple."""

    _fields: tuple[str, ...]
    _run: TestRun
    _comparison: Run

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            if (own := self._run.selection.name_of(name)) in self._fields:
                return getattr(self, own)
            self._run.selection.skip_if_unselected(name)
        raise UnknownNameError(f"In this result: {unknown('backend', name, self._fields)}")

    @property
    def notes(self) -> dict[str, tuple[str, ...]]:
        """How each backend ran, where that varies: whether XNNPACK did, for instance."""
        return {
            name: outcome.notes + ((NOTHING_TO_COMPUTE,) if outcome.precomputed else ())
            for name, outcome in self._comparison.outcomes.items()
        }

    @property
    def routes(self) -> dict[str, str]:
        """For each IREE backend, whether it compiled for `static` or `dynamic` shapes."""
        return {n: out.route for n, out in self._comparison.outcomes.items() if out.route}

    def print(self) -> Self:
        print(self._comparison.call.title)
        for name in self._fields:
            label = f"  {name}: "
            print(label + str(getattr(self, name)).replace("\n", "\n" + " " * len(label)))
            for note in self.notes[name]:
                print(f"    Note: {note}")
        return self

    def assert_all_close(
        self,
        rtol: float | None = None,
        atol: float | None = None,
        *,
        max_ulps: int | None = None,
        mismatch_fraction: float | None = None,
        top_k: int | None = None,
        tolerances: Tolerance | Sequence[Tolerance] | None = None,
    ) -> Self:
        """Asserts that every backend agrees with the reference.

        With no limit given, the float64 referee tells rounding from bugs. `Tolerance` describes
        the limits; `tolerances` takes those for one output, backend or dtype.
        """
        limits = {"max_ulps": max_ulps, "mismatch_fraction": mismatch_fraction, "top_k": top_k}
        stated = stated_tolerances(tolerances, rtol=rtol, atol=atol, **limits)
        self._run.check(self._comparison, stated)
        return self

    def assert_all_equal(self) -> Self:
        """Asserts that every value equals the reference's, whatever tolerances the class has."""
        self._run.check(self._comparison, [EXACT], inherit=False)
        return self

    def ignore(self) -> Self:
        """Keeps this result from being judged when the test ends."""
        self._run.ignore(self._comparison)
        return self


@functools.cache
def _tuple_type(fields: tuple[str, ...]) -> Any:
    return type("Results", (collections.namedtuple("Results", fields), _ResultMethods), {})
