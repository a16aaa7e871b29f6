"""What a fork server imports for its jobs. None of it may start TensorFlow's runtime, whose
threads and devices would not survive a fork. That is why `tf_test_utils` is not here."""

import importlib

from lockstep.sources.tensorflow.runtime import register_kernels

for _name in (
    "keras",
    "absl.testing.absltest",
    "absl.testing.parameterized",
    "lockstep.corpus.calls",
    "lockstep.corpus.known",
    "lockstep.testing.flags",
    "lockstep.testing.job",
    "lockstep.testing.proxies",
):
    importlib.import_module(_name)
register_kernels()
