"""The test API. See docs/guides/writing-tests.md."""

import sys as _sys

from lockstep.testing import flags as _flags

_flags.define_absl_flags()
_flags.start_workers_early()

# These come after the workers have been started, because they import TensorFlow.
from lockstep.compare.tolerance import Tolerance  # noqa: E402
from lockstep.errors import BackendError, LockstepError, MismatchError, UsageError  # noqa: E402
from lockstep.sources.opening import load_model, set_random_seed  # noqa: E402
from lockstep.testing.case import SavedModelTestCase  # noqa: E402
from lockstep.testing.declarations import compile_modules, expect_failure, skip_on  # noqa: E402
from lockstep.testing.tagging import distributed, slow, tags  # noqa: E402

if _sys.modules.get("tensorflow"):
    from lockstep.testing.op_tests import OpCorpusTestCase
    from lockstep.testing.traced import (
        TestModule,
        TracedModuleTestCase,
        compile_tf_module,
        compile_tf_signature_def_saved_model,
        tf_function_unit_test,
    )

__all__ = [
    "BackendError",
    "LockstepError",
    "MismatchError",
    "OpCorpusTestCase",
    "SavedModelTestCase",
    "TestModule",
    "Tolerance",
    "TracedModuleTestCase",
    "UsageError",
    "compile_modules",
    "compile_tf_module",
    "compile_tf_signature_def_saved_model",
    "distributed",
    "expect_failure",
    "load_model",
    "set_random_seed",
    "skip_on",
    "slow",
    "tags",
    "tf_function_unit_test",
]
