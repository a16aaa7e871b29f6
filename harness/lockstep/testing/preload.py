"""What a fork server imports for its jobs. None of it may start TensorFlow's runtime, whose
threads and devices would not survive a fork. That is why `tf_test_utils` is not here."""

# ruff: noqa: F401

import contextlib
import sys

import absl.testing.absltest
import absl.testing.parameterized

from lockstep.sources import opening
from lockstep.testing import flags, job, proxies

for folder in sys.path:
    opening.entry_points_in(folder)

with contextlib.suppress(ImportError):  # Other sources' models need no TensorFlow.
    import keras  # type: ignore[import-untyped]

    from lockstep.corpus import calls, known
    from lockstep.sources.tensorflow import tracing
    from lockstep.sources.tensorflow.runtime import register_kernels, warm_up_autograph

    register_kernels()
    warm_up_autograph()
