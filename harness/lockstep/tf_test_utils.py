"""The test API. See docs/writing-tests.md."""

from lockstep.testing import flags as _flags

_flags.define_absl_flags()
_flags.start_workers_early()

# These come after the workers have been started, because they import TensorFlow.
from lockstep.compare.tolerance import Tolerance  # noqa: E402
from lockstep.errors import BackendError, LockstepError, MismatchError, UsageError  # noqa: E402
from lockstep.model.seeding import set_random_seed  # noqa: E402
from lockstep.testing.case import SavedModelTestCase  # noqa: E402
from lockstep.testing.declarations import compile_modules, expect_failure, skip_on  # noqa: E402

__all__ = [
    "BackendError",
    "LockstepError",
    "MismatchError",
    "SavedModelTestCase",
    "Tolerance",
    "UsageError",
    "compile_modules",
    "expect_failure",
    "set_random_seed",
    "skip_on",
]
