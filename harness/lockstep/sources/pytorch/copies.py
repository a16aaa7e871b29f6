"""Copies the user's module or function, without its weights, and calls the copies.

Lockstep never calls the user's own object, so that nothing can change it. A copy goes to a worker
as a pickle, and is never stored.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import importlib.machinery
import io
import marshal
import operator
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cloudpickle
import torch
from torch._library.custom_ops import CustomOpDef
from torch.nn.utils import parametrize

from lockstep.arrays import Array
from lockstep.errors import UsageError, first_line
from lockstep.ir import sites
from lockstep.sources.pytorch import tensors


def _is_in_own_file(value: Any) -> bool:
    """Whether it is defined outside Python and the installed packages."""
    file = getattr(sys.modules.get(value.__module__), "__file__", None) or ""
    return "-packages" not in file and bool(file) and sites.is_users(file)


def _is_made_for_its_module(function: types.FunctionType) -> bool:
    """As `max_pool2d` is. cloudpickle would copy it, and `torch.compile` not know the copy."""
    home = sys.modules.get(function.__module__)
    is_installed = "-packages" in (getattr(home, "__file__", None) or "")
    is_inner = is_installed and "<locals>" in function.__qualname__
    return is_inner and vars(home).get(function.__name__) is function


def _worker_can_import(name: str) -> bool:
    """Importing a test file would run it, and pytest gives one a name that no path leads to."""
    used = (own.__name__ for own in _modules_in(sys.modules[name]))
    is_test = any(own.startswith("lockstep") for own in used)
    return not is_test and bool(importlib.machinery.PathFinder.find_spec(name.split(".")[0]))


def _modules_in(module: types.ModuleType) -> Iterator[types.ModuleType]:
    for value in vars(module).values():
        if isinstance(value, types.ModuleType):
            yield value
        elif isinstance(value, types.FunctionType | type) and value.__module__ in sys.modules:
            yield sys.modules[value.__module__]


def _op_named(name: str, module: str = "") -> Any:
    """`module` defines a custom op."""
    if module:
        importlib.import_module(module)
    return operator.attrgetter(name)(torch.ops)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The user's own functions go by value, so that a module that one names is copied too."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType) and _is_in_own_file(value):
            return self._dynamic_function_reduce(value)
        if isinstance(value, types.FunctionType) and _is_made_for_its_module(value):
            return getattr, (sys.modules[value.__module__], value.__name__)
        if (
            isinstance(value, type)
            and _is_in_own_file(value)
            and not _worker_can_import(value.__module__)
        ):
            return cloudpickle.cloudpickle._dynamic_class_reduce(value)
        if isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value):
            return copyreg.__newobj__, (type(value),), vars(value)  # type: ignore[attr-defined]
        if isinstance(value, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            return _op_named, (str(value),)
        if isinstance(value, types.CodeType):  # cloudpickle 3.1 would drop the name of its file.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, CustomOpDef):
            module = value._init_fn.__module__
            return _op_named, (str(value._opoverload), module * _worker_can_import(module))
        if isinstance(value, torch._ops._OpNamespace):
            return _op_named, (value.name,)
        return super().reducer_override(value)


def dumps(value: Any) -> bytes:
    _Pickler(data := io.BytesIO()).dump(value)
    return data.getvalue()


@dataclass(frozen=True)
class Weight:
    name: str
    order: tuple[int, ...]
    requires_grad: bool
    is_parameter: bool = False

    def tensor(self, array: Array, is_only_read: bool = False) -> torch.Tensor:
        own = tensors.to_own_tensor(array, self.order, is_only_read)
        if self.is_parameter:
            return torch.nn.Parameter(own, self.requires_grad)
        return own.requires_grad_(self.requires_grad)


@dataclass(frozen=True)
class Copy:
    """Each `make` gives a new object. All of them share their classes, as `torch.compile` would
    otherwise start again for each."""

    body: bytes
    shared: bytes
    path: tuple[str, ...]
    weights: tuple[Weight, ...]
    here: Sequence[Any] | None = field(default=None, repr=False)
    """What `shared` holds. Unpickling a class in the process that has it would rewrite it."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "here": None}

    @classmethod
    def of(cls, label: str, target: Any) -> tuple[Copy, list[Array]]:
        """Also gives the values of its weights."""
        found: dict[str, dict[int, Any]] = {"weight": {}, "shared": {}, "module": {}}
        places: dict[int, int] = {}

        class Pickler(_Pickler):
            def persistent_id(self, value: Any) -> tuple[str, int] | None:
                if isinstance(value, torch.nn.Module):
                    found["module"].setdefault(id(value), value)
                if type(value) in (torch.Tensor, torch.nn.Parameter):
                    kind = "weight"
                elif isinstance(value, type | CustomOpDef) and value is not types.FunctionType:
                    kind = "shared"
                else:
                    return None
                found[kind].setdefault(id(value), value)
                return kind, places.setdefault(id(value), len(found[kind]) - 1)

        try:
            (pickler := Pickler(body := io.BytesIO())).dump(target)
            modules = found["module"].values()
            inner = {id(own) for module in modules for own in module.children()}
            pickler.dump(roots := [module for module in modules if id(module) not in inner])
            shared = dumps(here := list(found["shared"].values()))
        except Exception as error:
            cause = first_line(error).rstrip(".")
            raise UsageError(
                f"Lockstep runs a copy of {label}, and cannot make one: {cause}. Remove what "
                "cannot be pickled, or pass the result of torch.export.export."
            ) from None
        names = {
            id(tensor): prefix + name
            for prefix, root in zip(prefixes(roots), roots, strict=True)
            for name, tensor in (*root.named_parameters(), *root.named_buffers())
        }
        weights = tuple(
            Weight(
                names.get(key, f"tensor {at}"),
                tensors.order_of(own),
                own.requires_grad,
                isinstance(own, torch.nn.Parameter),
            )
            for at, (key, own) in enumerate(found["weight"].items())
        )
        pairs = zip(weights, found["weight"].values(), strict=True)
        arrays = [tensors.snapshot(weight.name, own, is_weight=True) for weight, own in pairs]
        return cls(body.getvalue(), shared, (*map(str, sys.path),), weights, here), arrays

    def import_classes(self) -> Sequence[Any]:
        if self.here is not None:
            return self.here
        sys.path += [entry for entry in self.path if entry not in sys.path]
        return _loaded(self.shared)  # type: ignore[no-any-return]

    def make(self, weights: Sequence[torch.Tensor]) -> tuple[Any, list[torch.nn.Module]]:
        """The object, and the outermost modules in it."""
        shared = self.import_classes()

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: tuple[str, int]) -> Any:
                return (weights if place[0] == "weight" else shared)[place[1]]

        unpickler = Unpickler(io.BytesIO(self.body))
        return unpickler.load(), unpickler.load()


_loaded = functools.lru_cache(16)(pickle.loads)


def prefixes(roots: Sequence[torch.nn.Module]) -> list[str]:
    """What the paths inside each start with."""
    return [f"{type(own).__name__}_{at}." * (len(roots) > 1) for at, own in enumerate(roots)]


@dataclass(frozen=True)
class UsersCall:
    """One way to call the user's code, for arguments of one structure."""

    target: Copy
    method: str
    """Empty to call the object itself."""
    form: Copy
    """Of `(args, kwargs)`, with a `Leaf` for each tensor."""
    arguments: tuple[Weight, ...]
    default_type: torch.dtype
    autocast: torch.dtype | None
    takes_gradients: bool = False

    def with_gradients(self) -> UsersCall:
        return replace(self, takes_gradients=True)

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        """Those that were set where the user made the call."""
        before = torch.get_default_dtype()
        torch.set_default_dtype(self.default_type)
        try:
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(self.takes_gradients),
                torch.autocast("cpu", enabled=False),
            ):
                yield
        finally:
            torch.set_default_dtype(before)


_PLAIN = torch.Tensor, int, float, str, types.NoneType


class Flat(torch.nn.Module):  # type: ignore[misc]
    """A copy of the user's code, as a module that takes and returns only tensors."""

    def __init__(self, call: UsersCall, values: Sequence[Array], only_reads: bool = False) -> None:
        """`values` are those of its weights."""
        super().__init__()
        pairs = zip(call.target.weights, values, strict=True)
        weights = [own.tensor(x, only_reads) for own, x in pairs]
        target, roots = call.target.make(weights)
        self.roots = torch.nn.ModuleList(roots)
        held = {
            id(tensor): (table, name)
            for module in self.modules()
            for table in (module._parameters, module._buffers)
            for name, tensor in table.items()
        }
        # In a closure, these are no attributes, which export would track and put back.
        state = types.SimpleNamespace(
            function=getattr(target, call.method) if call.method else target,
            weights=weights,
            places=[held.get(id(own), ({"": own}, "")) for own in weights],
            result=None,
            paths=[],
        )
        self.state: Callable[[], Any] = lambda: state
        self._call = call

    def _keep_places(self, before: Sequence[torch.Tensor]) -> None:
        """Turns `self.buffer = value` into a change in place. `torch.export` 2.13 does that only
        for the outermost module, and drops any other such assignment without a word."""
        state = self.state()
        for (table, name), old in zip(state.places, before, strict=True):
            if (new := table[name]) is old:
                continue
            if new is None or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise UsageError(
                    f"The call gives the buffer {name} another type. Return it instead."
                )
            if torch.compiler.is_exporting() and not any(
                table is own._buffers for own in self.roots
            ):
                raise ValueError(f"It would drop the assignment to the buffer {name}. Use copy_.")
            with torch.no_grad():
                table[name] = old.copy_(new)

    def bare(self, inputs: Sequence[torch.Tensor]) -> Callable[[], Any] | None:
        """The user's call with none of Lockstep's work around it, if it can be repeated so."""
        call, function = self._call, self.state().function
        args, kwargs = tensors.filled(call.form.make(())[0], inputs)
        has_modes = call.takes_gradients or call.autocast or call.default_type != torch.float32
        if has_modes or not all(isinstance(x, _PLAIN) for x in (*args, *kwargs.values())):
            return None  # A cache, say, would grow with each run.

        def run() -> Any:
            with torch.no_grad():
                return function(*args, **kwargs)

        return run

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        state, call = self.state(), self._call
        args, kwargs = tensors.filled(call.form.make(())[0], inputs)
        is_cast, before = call.autocast is not None, [table[name] for table, name in state.places]
        with torch.autocast("cpu", call.autocast) if is_cast else contextlib.nullcontext():
            result = state.function(*args, **kwargs)
        self._keep_places(before)
        leaves: dict[str, Any] = {}
        state.result = tensors.take_apart(result, "out", leaves, numbers=True)
        # A cache that is passed in gets new tensors in place of its own, and may not be returned.
        after: dict[str, Any] = {}
        for name, value in (*((f"args[{n}]", x) for n, x in enumerate(args)), *kwargs.items()):
            tensors.take_apart(value, name, after)
        known = {*map(id, inputs), *map(id, leaves.values())}
        leaves |= {after_the_call(path): x for path, x in after.items() if id(x) not in known}
        state.paths = list(leaves)
        return tuple(map(_as_tensor, leaves.values()))


def after_the_call(path: str) -> str:
    return f"{path} after the call"


def _as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    kinds = {bool | torch.SymBool: torch.bool, int | torch.SymInt: torch.int64}
    kinds |= {float | torch.SymFloat: torch.float64}
    dtype = next((own for kind, own in kinds.items() if isinstance(value, kind)), None)
    return torch.scalar_tensor(value, dtype=dtype) if dtype else torch.as_tensor(value)
