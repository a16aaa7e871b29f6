"""Lockstep tests whether a TensorFlow model computes the same thing on every backend.

Scripts use the names below, and test classes use `lockstep.tf_test_utils`. Importing this module
loads nothing else: TensorFlow is imported when a name that needs it is first used.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lockstep.api import (
        CheckResult,
        Comparison,
        Session,
        Tolerance,
        check_model,
        compare_backends,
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

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "CheckResult",
    "Comparison",
    "LockstepError",
    "MismatchError",
    "Session",
    "Tolerance",
    "UndecidedError",
    "UsageError",
    "VerdictError",
    "check_model",
    "compare_backends",
    "load_model",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
    module = "errors" if name.endswith("Error") else "api"
    return getattr(importlib.import_module(f"lockstep.{module}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
