"""The decorators. They only record what the user said: nothing is built until a test runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from lockstep.compare.tolerance import Tolerance, as_tolerances
from lockstep.errors import UsageError, unknown
from lockstep.outcome import Stage
from lockstep.settings.options import OPTIONS, Option, names
from lockstep.testing.tagging import attach

Target = TypeVar("Target")

DECLARATIONS = "_lockstep_declarations"
MARKERS = "_lockstep_markers"


@dataclass(frozen=True, eq=False)
class ModuleDeclaration:
    name: str
    constructor: Callable[[], Any]
    exported: tuple[str, ...]


@dataclass(frozen=True)
class Declaration:
    """One use of `compile_modules`."""

    modules: tuple[ModuleDeclaration, ...]
    backends: tuple[str, ...] | None
    tolerances: tuple[Tolerance, ...]
    settings: Mapping[str, str]


@dataclass(frozen=True)
class Marker:
    """An `expect_failure`, or with no stage a `skip_on`."""

    backends: tuple[str, ...]
    stage: Stage | None
    reason: str
    on_class: bool
    depends_on_hardware: bool = False


def _backend_names(value: Any, origin: str) -> tuple[str, ...]:
    value = sorted(value) if isinstance(value, set | frozenset) else value
    return tuple(Option("backends", names, "").read(value, Path(), f"{origin}(backends=...)"))


def compile_modules(
    backends: Sequence[str] | None = None,
    tolerances: Tolerance | Sequence[Tolerance] | None = None,
    iree_shapes: str | None = None,
    iree_weights: str | None = None,
    **modules: Any,
) -> Callable[[Target], Target]:
    """Gives a `SavedModelTestCase` its `self.modules`.

    Args:
        backends: Limits the class to these backends. The reference always runs.
        tolerances: Tolerances for every call in the class.
        iree_shapes, iree_weights: These settings for this class, whatever the run says.
        **modules: `name=constructor` or `name=(constructor, exported_names)`. The constructor takes
            no arguments and returns a `tf.Module`, or see docs/guides/jax.md. The keywords above
            are reserved.
    """
    settings = {"iree_shapes": iree_shapes, "iree_weights": iree_weights}
    if not modules or any(map(callable, (backends, tolerances, *settings.values()))):
        raise UsageError(
            "compile_modules takes each module by a keyword other than backends, tolerances, "
            "iree_shapes and iree_weights: @tf_test_utils.compile_modules(my_module=MyModule)"
        )
    declaration = Declaration(
        tuple(_module(name, value) for name, value in modules.items()),
        None if backends is None else _backend_names(backends, "compile_modules"),
        as_tolerances(tolerances),
        {key: OPTIONS[key].read(value, Path(), key) for key, value in settings.items() if value},
    )

    def decorate(cls: Target) -> Target:
        if not (isinstance(cls, type) and hasattr(cls, DECLARATIONS)):
            raise UsageError(
                f"compile_modules decorates a class derived from tf_test_utils.SavedModelTestCase. "
                f"{getattr(cls, '__name__', cls)} is not one."
            )
        earlier = vars(cls).get(DECLARATIONS, ())
        for module in (module for other in earlier for module in other.modules):
            if module.name in modules:
                raise UsageError(
                    f"{cls.__name__} has two modules named {module.name!r}. Rename one of them."
                )
        setattr(cls, DECLARATIONS, (*earlier, declaration))
        return cls

    return decorate


def _module(name: str, value: Any) -> ModuleDeclaration:
    pair = isinstance(value, tuple | list) and len(value) == 2
    constructor, exported = value if pair else (value, ())
    exported = (exported,) if isinstance(exported, str) else exported or ()
    is_instance = hasattr(constructor, "name_scope") and not isinstance(constructor, type)
    if is_instance or not callable(constructor):
        raise UsageError(
            f"compile_modules({name}=...) takes a class or a function that builds the module, or "
            f"(that, exported_names), but it got a {type(constructor).__name__}. "
            f"Write {name}=MyModule, or {name}=lambda: MyModule(...)."
        )
    if not isinstance(exported, tuple | list | set) or not all(
        isinstance(e, str) for e in exported
    ):
        raise UsageError(f"The exported names of {name!r} must be a list of function names.")
    return ModuleDeclaration(name, constructor, tuple(exported))


def declarations_of(cls: type) -> list[Declaration]:
    """Those of the base classes first, so that a subclass may replace a module."""
    return [item for base in reversed(cls.__mro__) for item in vars(base).get(DECLARATIONS, ())]


def expect_failure(
    backends: Sequence[str],
    stage: str | None = None,
    reason: str | None = None,
    *,
    depends_on_hardware: bool = False,
) -> Callable[[Target], Target]:
    """Marks a known failure of a test, or of each test in a class.

    The other backends are still compared. The test fails if one of these backends fails at another
    stage, or does not fail. With `depends_on_hardware`, the failure shows only on some CPUs or
    drivers, so agreeing is right too.
    """
    stages = [item.value for item in Stage if item is not Stage.UNAVAILABLE]
    if stage is None:
        raise UsageError(f"expect_failure needs stage=, one of: {', '.join(stages)}.")
    if stage not in stages:
        raise UsageError(f"expect_failure: {unknown('stage', str(stage), stages)}")
    return _mark("expect_failure", backends, Stage(stage), reason, depends_on_hardware)


def skip_on(backends: Sequence[str], reason: str | None = None) -> Callable[[Target], Target]:
    """Keeps a test, or each test in a class, from running on these backends."""
    return _mark("skip_on", backends, None, reason)


def _mark(
    origin: str,
    backends: Sequence[str],
    stage: Stage | None,
    reason: str | None,
    depends_on_hardware: bool = False,
) -> Callable[[Target], Target]:
    if not isinstance(reason, str) or not reason.strip():
        raise UsageError(f"{origin} needs reason=, a few words on why.")
    listed = _backend_names(backends, origin)

    def decorate(target: Target) -> Target:
        on_class = isinstance(target, type)
        attach(target, MARKERS, Marker(listed, stage, reason, on_class, depends_on_hardware))
        return target

    return decorate
