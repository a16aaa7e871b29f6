import gc
import os
import signal
import subprocess
import sys
import unittest
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from lockstep.backends import registry
from lockstep.backends.client import client_for
from lockstep.backends.iree import runtime
from lockstep.cli.main import main
from lockstep.outcome import Failure
from lockstep.run_state import run_state, summary_lines
from lockstep.settings import resolve
from lockstep.settings.options import OPTIONS

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("quick")

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True, scope="session")
def children_can_be_interrupted():
    """A shell has its background jobs ignore Ctrl-C, and their children would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def clean_settings(monkeypatch, tmp_path):
    for option in OPTIONS.values():
        if option.name != "cache_dir":
            monkeypatch.delenv(option.variable, raising=False)
    monkeypatch.setattr(run_state, "flags", {})
    monkeypatch.setenv("LOCKSTEP_ARTIFACTS_DIR", str(tmp_path / "artifacts"))


@pytest.fixture
def root():
    return ROOT


@pytest.fixture
def vulkan():
    status = client_for(registry.spec_of("iree_vulkan", resolve())).status(60)
    if isinstance(status, Failure):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(status.summary)
    yield
    # A lavapipe device that a test opened in this process would keep two threads busy.
    if runtime.device_at.cache_info().currsize:
        runtime.device_at.cache_clear()
        gc.collect()


@dataclass
class Report:
    result: unittest.TestResult
    summary: str
    folders: list

    @property
    def problems(self):
        pairs = self.result.failures + self.result.errors
        return {getattr(test, "_testMethodName", str(test)): text for test, text in pairs}

    @property
    def text(self):
        """The one failure."""
        (text,) = self.problems.values()
        return text

    def assert_green(self):
        assert self.result.testsRun
        assert not self.problems, "\n".join(self.problems.values())
        return self


@pytest.fixture
def run_case(tmp_path):
    """Runs a user's test class in this process, with the given flags."""

    def run(cls, backends=None, **given):
        run_state.flags = {"target_backends": backends, **given}
        result = unittest.TestResult()
        unittest.defaultTestLoader.loadTestsFromTestCase(cls).run(result)
        folders = sorted((tmp_path / "artifacts").glob("failures/*"))
        return Report(result, "\n".join(summary_lines(run_state.drain())), folders)

    return run


@pytest.fixture
def run_body(run_case):
    """Runs `body(module, test)` as the one test of a class that compiles `constructor`."""
    from lockstep import tf_test_utils

    def run(constructor, body, backends=None, decorate=lambda cls: cls, declare=None, **given):
        class Case(tf_test_utils.SavedModelTestCase):
            __module__ = body.__module__

            def test_it(self):
                body(self.modules.m, self)

        declared = tf_test_utils.compile_modules(m=constructor, **(declare or {}))(Case)
        return run_case(decorate(declared), backends, **given)

    return run


@pytest.fixture
def python(tmp_path):
    """Runs Python in a scratch folder, and returns the exit status and all that it printed."""

    def run(*arguments, **environment):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, **{key: str(value) for key, value in environment.items()}},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        return done.returncode, done.stdout

    return run


@pytest.fixture
def cli(capsys):
    """Runs the `lockstep` command in this process: its exit status, output and errors."""

    def run(*arguments):
        capsys.readouterr()
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.fixture(params=[True, False], ids=["resource variable", "reference variable"])
def tf1_model(tmp_path, request):
    """y = a * [2, 3] - b, as a TF1 SavedModel."""
    import tensorflow as tf

    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        b, a = (v1.placeholder(tf.float32, [None, 2]) for _ in range(2))
        y = a * v1.Variable([2.0, 3.0], use_resource=request.param) - b
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(tmp_path / "tf1"), {"b": b, "a": a}, {"y": y})
    return tmp_path / "tf1"
