import json
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

PLANTED = Path(__file__).parents[1] / "planted.py"

HEADER = """
import os, signal, sys, time, unittest
import numpy as np
import tensorflow as tf
from lockstep import tf_test_utils

def log(*words):
    with open(os.environ["LOG"], "a") as file:
        print(*words, file=file)

class Twice(tf.Module):
    def __init__(self):
        log("built", os.path.basename(__file__), os.getpid())

    @tf.function(input_signature=[tf.TensorSpec([2])])
    def f(self, x):
        return 2 * x

@tf_test_utils.compile_modules(m=Twice)
class Case(tf_test_utils.SavedModelTestCase):
    def call(self, first=1):
        return self.modules.m.all.f([first, 2.0]).assert_all_close()
"""


class Project:
    """A user's folder of tests. A backend named after a fault has it when a call starts with 13."""

    def __init__(self, folder):
        self.folder, self.log_file = folder, folder.with_name(f"{folder.name}.log")
        folder.mkdir()
        (folder / "planted.py").write_text(PLANTED.read_text())
        self.environment = {k: v for k, v in os.environ.items() if "ARTIFACTS" not in k}
        self.environment.pop("IREE_TEST_BACKENDS", None)
        self.environment["LOG"] = str(self.log_file)
        self.configure("")

    def configure(self, text):
        table = '[backends.{0}]\nclass = "planted.py:Planted"\nfault = "{0}"\n'
        variants = "".join(map(table.format, ("scale", "hang")))
        (self.folder / "lockstep.toml").write_text(f"{text}\n{variants}")

    def write(self, name, methods, after=""):
        body = textwrap.indent(textwrap.dedent(methods), "    ")
        (self.folder / name).write_text(f"{HEADER}\n{body}\n{textwrap.dedent(after)}\n")

    def start(self, *arguments, module=("lockstep", "test")):
        return subprocess.Popen(
            [sys.executable, "-m", *module, "--results=results.json", *arguments],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments, **options):
        self.log_file.unlink(missing_ok=True)
        with self.start(*arguments, **options) as process:
            try:
                self.output = process.communicate(timeout=300)[0]
            finally:
                process.kill()
        return process.returncode

    @property
    def results(self):
        return json.loads((self.folder / "results.json").read_text())

    def cells(self, file):
        return {
            (cell["test"].removeprefix("Case.test_"), cell["backend"]): cell
            for cell in self.results["cells"]
            if cell["file"] == file
        }

    def verdicts(self, file):
        return {key: cell.get("stage", cell["status"]) for key, cell in self.cells(file).items()}

    def logged(self, *words):
        lines = self.log_file.read_text().splitlines() if self.log_file.exists() else []
        found = [line.split() for line in lines]
        return [line[len(words) :] for line in found if tuple(line[: len(words)]) == words]

    def wait_for(self, condition):
        deadline = time.monotonic() + 200
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.fixture(scope="module")
def new_project(tmp_path_factory):
    return lambda: Project(tmp_path_factory.mktemp("suite") / "project")


@pytest.fixture
def project(new_project):
    return new_project()
