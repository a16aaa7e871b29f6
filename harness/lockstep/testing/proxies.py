"""`self.modules.<name>.<backend>.<function>`, one class for each dot."""

import re
import unittest
from collections.abc import Callable, Sequence
from typing import Any

from lockstep.backends import registry
from lockstep.errors import UnknownNameError, UsageError, unknown
from lockstep.testing.results import results_of, values_of
from lockstep.testing.trial import Trial


def _refuse_special(name: str) -> None:
    if name.startswith("__"):
        raise AttributeError(name)


class Modules:
    def __init__(self, trial: Trial) -> None:
        self.__trial = trial

    def __getattr__(self, name: str) -> "Module":
        _refuse_special(name)
        if name not in self.__trial.instances:
            raise UnknownNameError(unknown("module", name, self.__trial.instances))
        return Module(self.__trial, name)

    def __dir__(self) -> list[str]:
        return list(self.__trial.instances)


class Module:
    def __init__(self, trial: Trial, name: str) -> None:
        self._trial, self._name = trial, name

    @property
    def all(self) -> "Functions":
        """Calls go to every backend of this test."""
        return Functions(self._trial, self._name, list(self._trial.selection.specs))

    def multi(self, pattern: str = ".") -> "Functions":
        """Calls go to the backends whose name the regex is found in, and to the reference."""
        selection = self._trial.selection
        try:
            search = re.compile(pattern).search
        except (re.error, TypeError) as error:
            raise UsageError(f"multi({pattern!r}) needs a regular expression: {error}.") from None
        known = registry.known_names(selection.settings)
        named = [registry.ALIASES.get(n, n) for n in (*known, *registry.ALIASES) if search(n)]
        if not named:
            raise UsageError(
                f"multi({pattern!r}) matches no backend. There are: {', '.join(known)}."
            )
        if matched := [name for name in selection.specs if name in named]:
            return Functions(self._trial, self._name, matched)
        raise unittest.SkipTest(f"multi({pattern!r}): {selection.why_not(named[0])}")

    def __getattr__(self, name: str) -> "Functions":
        _refuse_special(name)
        selection = self._trial.selection
        backend = registry.ALIASES.get(name, name)
        if backend in selection.specs:
            return Functions(self._trial, self._name, backend)
        selection.skip_if_unselected(backend)
        if name in self._trial.instances[self._name].model.functions:
            raise UnknownNameError(
                f"Name a backend first: self.modules.{self._name}.all.{name}(...)"
            )
        known = ["all", "multi", *registry.known_names(selection.settings)]
        raise UnknownNameError(unknown("backend", name, known))

    def __dir__(self) -> list[str]:
        return ["all", "multi", *self._trial.selection.specs]


class Functions:
    """A module's functions on one backend, or on a list of them."""

    def __init__(self, trial: Trial, module: str, backends: str | Sequence[str]) -> None:
        self.__trial, self.__module, self.__backends = trial, module, backends
        self.__model = trial.instances[module].model

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in self.__model.functions:
            _refuse_special(name)
        self.__model.require(name)
        trial, module, backends = self.__trial, self.__module, self.__backends

        def call(*args: Any, **kwargs: Any) -> Any:
            binding = self.__model.bind(name, args, kwargs)
            if isinstance(backends, str):
                outcome = trial.call_one(module, binding, backends).outcomes[backends]
                return values_of(outcome, binding.structure)
            entry = trial.call_many(module, binding, backends)
            return results_of(trial, entry, backends, binding.structure)

        return call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self["__call__"](*args, **kwargs)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        """A function by a name that is held in a variable, or is no identifier."""
        self.__model.require(name)
        return self.__getattr__(name)

    def __dir__(self) -> list[str]:
        return list(self.__model.functions)
