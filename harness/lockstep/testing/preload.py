"""What a fork server imports for its jobs. None of it may start TensorFlow's runtime, whose
threads and devices would not survive a fork. That is why `tf_test_utils` is not here."""

import importlib

for _name in (
    "tensorflow",
    "keras",
    "absl.testing.absltest",
    "absl.testing.parameterized",
    "lockstep.corpus.calls",
    "lockstep.corpus.known",
    "lockstep.model.files",
    "lockstep.testing.job",
    "lockstep.testing.proxies",
    "lockstep.testing.flags",
):
    importlib.import_module(_name)
