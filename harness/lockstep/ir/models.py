"""A model is functions by name. A `Format` finds them in one framework's objects and files."""

from __future__ import annotations

import abc
import contextlib
import importlib.util
import inspect
import random
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lockstep.arrays import Array, Spec, dtype_named, frozen, is_inexact, type_of
from lockstep.errors import UnknownNameError, UsageError, first_line
from lockstep.ir.program import Program, Values
from lockstep.model_source import Source
from lockstep.outcome import State

building_lock = threading.RLock()
"""Building and tracing a model seed the process's random generators, so threads take turns."""


def _one_or_list(flat: Sequence[Any]) -> Any:
    return flat[0] if len(flat) == 1 else list(flat)


def pack_by_name(names: Sequence[str], flat: Sequence[Any]) -> dict[str, Any]:
    """For a file, whose function returns a dict."""
    return dict(zip(names, flat, strict=True))


@dataclass(frozen=True)
class Binding:
    """A call, ready for any backend."""

    program: Program
    args: tuple[Array, ...] = ()
    initial: State = field(default_factory=dict)
    """The first value of each of the program's variables and constants."""
    pack: Callable[[Sequence[Any]], Any] = _one_or_list
    """Puts flat outputs into the structure that the function returns."""


class Function(abc.ABC):
    """One function of a model."""

    format: str
    name = "function"
    """What it is called when it is given on its own."""
    reference = "numpy"
    """The name of the reference that runs it."""
    is_jit = False
    """Whether the user runs it with `jax.jit`."""
    is_served = True
    """False if it is compared only when the user names it, as it only wraps or trains another."""

    @abc.abstractmethod
    def bind(self, label: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
        """`label` is the name of its program. Raises `UsageError` for arguments that do not fit."""

    def signature(self, label: str) -> Binding | None:
        """For a function that has one program for all calls: a binding with no arguments."""
        return None

    @property
    def parameters(self) -> Sequence[str]:
        """For a function with no signature, the names that it takes arguments by."""
        return ()

    @property
    def source(self) -> Source | None:
        return None

    def restore(self) -> None:  # noqa: B027
        """Undoes what calls have changed outside its variables, such as a lookup table."""


class FixedFunction(Function):
    """A function that is one program, as a file has."""

    def __init__(
        self,
        program: Program,
        initial: State | None = None,
        pack: Callable[[Sequence[Any]], Any] = _one_or_list,
    ) -> None:
        self.format, self.name = program.format, program.name
        self._binding = Binding(program, (), initial or {}, pack)
        self._labelled: dict[str, Binding] = {}

    @property
    def source(self) -> Source | None:
        return self._binding.program.source

    def signature(self, label: str) -> Binding:
        if label not in self._labelled:
            program = replace(self._binding.program, name=label)
            self._labelled[label] = replace(self._binding, program=program)
        return self._labelled[label]

    def bind(self, label: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
        binding = self.signature(label)
        specs = binding.program.arguments
        named = [spec.name for spec in specs[len(args) :]]
        try:
            if len(args) > len(specs) or set(kwargs) != set(named):
                raise ValueError(f"It was given {len(args) + len(kwargs)}, or other names.")
            flat = tuple(map(_as_argument, (*args, *(kwargs[name] for name in named)), specs))
        except (ValueError, TypeError, OverflowError) as error:
            wanted = ", ".join(f"{spec.name}: {spec.type}" for spec in specs)
            raise UsageError(
                f"The arguments do not fit the signature of {label}({wanted}).\n{error}"
            ) from None
        return replace(binding, args=flat)


def _as_argument(value: Any, spec: Spec) -> Array:
    given, dtype = np.asarray(value), dtype_named(spec.dtype)
    with np.errstate(all="ignore"):
        array = np.array(given.real if dtype.kind != "c" else given, dtype)
    is_rounded = is_inexact(dtype) and (given.dtype.kind != "c" or dtype.kind == "c")
    if not spec.admits(given.shape) or not (is_rounded or np.array_equal(array, given)):
        raise ValueError(f"{spec.name} was given {type_of(given)}.")
    return frozen(array)


@dataclass(frozen=True)
class Decoder:
    """A language model, as a function that takes some tokens and a cache of those before them."""

    function: Function
    arguments: Callable[[Array, Array, Array, Sequence[Array]], Sequence[Any]]
    """Its arguments, from the tokens, their positions, a mask and the cache. The first three have
    one row, and the mask covers the cache too. The cache is empty for a prompt."""
    cache_of: Callable[[Program], Mapping[int, int]] = lambda _: {}
    """The outputs that are the next cache, each with its axis of positions."""
    logits: int = 0
    """The output with the scores of the next token. It has a row for each of the last tokens."""
    holds_cache: bool = False
    """Whether it keeps its cache in its own variables."""
    may_pad: bool = False
    """Whether it heeds the mask and the positions, so that all steps can have the same shapes."""
    must_pad: bool = False
    """Whether each new shape would take a new export."""


class Functions(types.SimpleNamespace):
    """The functions of a file, as attributes."""


@dataclass(frozen=True)
class OpenOptions:
    """The arguments of `load_model`."""

    allow_code: bool = False
    tags: Collection[str] | None = None
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    served_only: bool = False


class Format(abc.ABC):
    """One source of models. Making one must not import its framework."""

    name: ClassVar[str]
    title: ClassVar[str]
    """What messages call the framework."""
    packages: ClassVar[tuple[str, ...]] = ()
    """The Python packages that its models are written with. It needs the first."""
    install: ClassVar[str] = ""
    """What to install for that."""
    suffixes: ClassVar[tuple[str, ...]] = ()
    folder: ClassVar[str] = "program"
    """Its folder in a bundle."""
    reference: ClassVar[str] = "numpy"
    """The name of the reference that runs its files."""
    backends: ClassVar[tuple[str, ...]] = ()
    """Those that its models are compared on when the user names none, if not the usual ones."""
    adopts: ClassVar[tuple[str, ...]] = ()
    """The forms in which it can export other sources' programs, once `adopt` has taken them."""
    preload: ClassVar[tuple[str, ...]] = ()
    """For a framework that imports slowly: the modules to fork its workers with."""

    @abc.abstractmethod
    def open(self, path: Path, options: OpenOptions) -> Any:
        """A `Function`, or any object that `functions_of` takes, for a file that it `claims`."""

    @abc.abstractmethod
    def load(self, folder: Path, facts: Mapping[str, Any], **fields: Any) -> Program:
        """The inverse of `Program.save`. `fields` are those that every program has."""

    def claims(self, path: Path) -> bool:
        return path.is_file() and path.suffix.lower() in self.suffixes

    def refuse(self, path: Path) -> None:  # noqa: B027
        """Raises `UsageError` for a file that it claims only to say what to do with it."""

    def as_function(self, value: Any) -> Function | None:
        """For an object that is a function of this framework."""
        return value if isinstance(value, Function) and value.format == self.name else None

    def functions_of(self, root: Any, seeds: bool) -> dict[str, Function]:
        """Its functions in a dict or an object. With `seeds`, Lockstep built the object, and may
        seed whatever the object draws later."""
        if function := self.as_function(root):
            return {function.name: function}
        if isinstance(root, dict):
            values = {str(name): value for name, value in root.items()}
        else:
            # Properties are not evaluated: they may raise, or build things.
            held = {name: inspect.getattr_static(root, name, None) for name in dir(root)}
            own = (name for name, value in held.items() if self.as_function(value))
            values = {name: getattr(root, name) for name in own}
        return {name: f for name, value in values.items() if (f := self.as_function(value))}

    def is_model(self, value: Any) -> bool:
        """Whether it is a built model, and not a class or a function that builds one."""
        return not isinstance(value, type) and bool(self.functions_of(value, False))

    def trace(self, function: Callable[..., Any], args: Sequence[Any]) -> Function | None:
        """For a Python function that no format has taken as its own, and its arguments."""
        return None

    def decoder(self, model: Any, steps: int) -> Decoder | None:
        """For a language model of this source. Raises `UsageError` if it cannot tell how to call
        it. Only the logits of the last `steps` tokens are needed."""
        return None

    def adopt(self, program: Program, values: Values) -> Program:
        """Another source's program as one of its own, with the same slots and outputs."""
        raise NotImplementedError(f"{self.title} lists forms in `adopts`, and has no adopt().")

    def building(self, seed: int | None) -> contextlib.AbstractContextManager[object]:
        """Where a model's constructor runs. With a `seed`, it draws the same weights each time."""
        return contextlib.nullcontext()

    def seed(self, seed: int) -> None:  # noqa: B027
        """Seeds the framework's random numbers."""

    def error_text(self, error: BaseException) -> str:
        """The cause in an error that a model's constructor raised."""
        return first_line(error)

    def import_framework(self) -> None:  # noqa: B027
        """Imports what its workers are forked with, such as its `preload`. It starts no thread."""

    def has_started(self) -> bool:
        """Whether the framework has made threads in this process, which a fork would lose."""
        return False

    def configuration(self) -> Mapping[str, Any]:
        """What the user has set in the framework that changes how a program runs, as JSON."""
        return {}

    def configure(self, configuration: Mapping[str, Any]) -> None:  # noqa: B027
        """Applies that in a worker, before each task."""

    @property
    def is_imported(self) -> bool:
        return not self.packages or any(map(sys.modules.get, self.packages))

    @property
    def is_installed(self) -> bool:
        with contextlib.suppress(ImportError):
            return all(sys.modules.get(n) or importlib.util.find_spec(n) for n in self.packages[:1])
        return False


@dataclass(frozen=True, eq=False)
class Model:
    """One instance of a module. Every backend starts from its programs and their first state."""

    name: str
    functions: Mapping[str, Function]
    served: Sequence[str]
    """The functions that are compared unless the user names others."""
    why_missing: Callable[[str], str]
    """The message for a name that is not among its functions."""

    def _label(self, function: str) -> str:
        return f"{self.name}.{function}" if self.name else function

    def require(self, function: str) -> None:
        if function not in self.functions:
            raise UnknownNameError(self.why_missing(function))

    def bind(self, function: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Binding:
        self.require(function)
        return self.functions[function].bind(self._label(function), args, kwargs)

    def signature(self, function: str) -> Binding | None:
        return self.functions[function].signature(self._label(function))

    def signature_binding(self, function: str, args: tuple[Array, ...] = ()) -> Binding:
        """For flat arguments that are known to fit the function's one signature."""
        binding = self.signature(function)
        assert binding
        return replace(binding, args=args)

    def restore(self) -> None:
        for function in self.functions.values():
            function.restore()


@contextlib.contextmanager
def seeded_python(seed: int) -> Iterator[None]:
    """Seeds Python and NumPy for a block, then puts the test's own streams back as they were.

    Models are built and traced on first use. Without this, a test would draw other inputs when it
    runs alone than when it runs after its neighbours.
    """
    saved = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
