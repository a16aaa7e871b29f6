"""Lockstep tests whether a model computes the same thing on every backend.

Scripts use the names below, and test classes use `lockstep.tf_test_utils`. Importing this module
loads nothing else: a framework is imported only for a model that is written in it.
"""

from typing import TYPE_CHECKING, Any

from lockstep.version import __version__ as __version__

if TYPE_CHECKING:
    from lockstep.api import (
        CheckResult,
        Comparison,
        Generation,
        Session,
        Tolerance,
        check_model,
        compare_backends,
        compare_generation,
        load_model,
    )
    from lockstep.errors import (
        BackendError,
        LockstepError,
        MismatchError,
        UndecidedError,
        UsageError,
        VerdictError,
    )

__all__ = [
    "BackendError",
    "CheckResult",
    "Comparison",
    "Generation",
    "LockstepError",
    "MismatchError",
    "Session",
    "Tolerance",
    "UndecidedError",
    "UsageError",
    "VerdictError",
    "check_model",
    "compare_backends",
    "compare_generation",
    "load_model",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
    if name.endswith("Error"):
        from lockstep import errors

        return getattr(errors, name)
    from lockstep import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
