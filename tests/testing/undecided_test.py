"""A result that could not be judged: it passes no test, and is told apart from a failure.

`scales` is 0.1% off when a call starts with 13, and the referee is given no time to judge that.
"""

import contextlib
import json
import shutil
import unittest
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest
import tensorflow as tf

from lockstep import UndecidedError, tf_test_utils
from lockstep.tf_test_utils import expect_failure

GOOD, BAD = np.float32([1, 2]), np.float32([13, 2])
NO_TIME = {"referee_timeout": 1e-9}


class Net(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([2])])
    def double(self, x):
        return 2 * x


def asserting(m, _):
    m.all.double(BAD).assert_all_close()


def in_an_unread_future(m, _):
    with ThreadPoolExecutor() as pool:
        pool.submit(asserting, m, None)


def never_asserting(m, _):
    m.all.double(BAD)


def expecting_a_mismatch(cls):
    return expect_failure(["scales"], "mismatch", "planted")(cls)


@pytest.mark.parametrize("marker", [lambda cls: cls, expecting_a_mismatch])
@pytest.mark.parametrize("body", [asserting, never_asserting, in_an_unread_future])
def test_it_does_not_pass(run_body, body, marker):
    report = run_body(Net, body, "scales", marker, **NO_TIME)
    assert "UndecidedError" in report.text and "--referee_timeout" in report.text
    assert "Unexpected pass" not in report.text and len(report.folders) == 1
    assert "1 call compared, 0 agreed, 0 failed, 1 undecided" in report.summary
    assert "Undecided: Case.test_it on scales: " in report.summary


def test_it_does_not_satisfy_unittests_own_marker(run_body):
    report = run_body(Net, asserting, "scales", unittest.expectedFailure, **NO_TIME)
    assert "UndecidedError" in report.text and not report.result.expectedFailures


def test_it_makes_no_marker_stale_in_a_test_that_catches_it(run_body):
    def body(m, _):
        with contextlib.suppress(UndecidedError):
            asserting(m, None)

    run_body(Net, body, "scales", expecting_a_mismatch, **NO_TIME).assert_green()


def test_a_tolerance_settles_it(run_body):
    def body(m, test):
        result = m.all.double(BAD)
        test.assertRaises(UndecidedError, result.assert_all_close)
        result.assert_all_close(rtol=0.01)

    summary = run_body(Net, body, "scales", **NO_TIME).assert_green().summary
    assert "1 call compared, 1 agreed" in summary and "undecided" not in summary.lower()


def test_many_undecided_results_do_not_hide_a_failure(run_body):
    def body(m, _):
        for _ in range(10):
            m.multi("scales").double(BAD)
        m.multi("reshapes").double(BAD)

    report = run_body(Net, body, "scales,reshapes", **NO_TIME)
    assert "MismatchError" in report.text and len(report.folders) == 1


def test_the_trace_api(run_case):
    class Case(tf_test_utils.TracedModuleTestCase):
        def test_it(self):
            self.compare_backends(lambda m: m.double(BAD), tf_test_utils.compile_tf_module(Net))

    assert "UndecidedError" in run_case(Case, "scales", **NO_TIME).text


FILE = """
import threading
import numpy as np, pytest, tensorflow as tf
import lockstep
from lockstep import tf_test_utils

GOOD, BAD = np.float32([1, 2]), np.float32([13, 2])

class M(tf.Module):
    f = tf.function(lambda self, x: 2 * x, [tf.TensorSpec([2])], autograph=False)

@tf_test_utils.compile_modules(m=M)
class T(tf_test_utils.SavedModelTestCase):
    def test_right(self): self.modules.m.all.f(GOOD)
    def test_class(self): self.modules.m.all.f(BAD).assert_all_close()
"""
FUNCTIONS = """
def compare(): return lockstep.compare_backends(M().f, BAD)
def check(backend): return lockstep.check_model(M(), inputs=[BAD], backends=[backend])

def test_method(): compare().assert_all_close()
def test_assert(): assert compare()
def test_thread(): threading.Thread(target=test_method).start()
@pytest.mark.xfail
def test_xfail(): test_method()
def test_check_undecided(): check("scales").assert_all_close()
def test_check_wrong(): check("reshapes").assert_all_close()
def test_check_crash(): assert check("segfaults").agrees
"""
FLAGS = "--target_backends=scales,iree_interpreter", "--referee_timeout=1e-9", "--results=r.json"


@pytest.fixture
def project(tmp_path, root):
    for name in ("lockstep.toml", "planted.py"):
        shutil.copy(root / "tests" / name, tmp_path)
    (tmp_path / "x_test.py").write_text(FILE)
    return tmp_path


def statuses(project):
    cells = json.loads((project / "r.json").read_text())["cells"]
    return {(c["test"], c["backend"]): c.get("stage", c["status"]) for c in cells}


def test_under_pytest(python, project):
    (project / "x_test.py").write_text(FILE + FUNCTIONS)
    code, output = python("-m", "pytest", *FLAGS)
    assert code == 1 and "8 failed, 1 passed" in output, output
    found = statuses(project)
    undecided = "T.test_class test_method test_assert test_thread test_xfail test_check_undecided"
    assert {found[test, "scales"] for test in undecided.split()} == {"undecided"}
    assert found["test_check_wrong", "reshapes"] == "mismatch"
    assert found["test_check_crash", "segfaults"] == "crash"
    summary = " ".join(output.split())
    assert "scales 7 calls compared, 1 agreed, 0 failed, 6 undecided" in summary
    assert "reshapes 1 call compared, 0 agreed, 1 failed" in summary
    assert "segfaults 0 calls compared, 0 agreed, 1 failed" in summary


def test_lockstep_test_exits_3_and_remembers_it(python, project):
    code, output = python("-m", "lockstep", "test", *FLAGS, "--junit_xml=r.xml")
    assert code == 3 and "1 UNDECIDED, 3 passed" in output, output
    assert statuses(project)["T.test_class", "scales"] == "undecided"
    (bundle,) = project.glob("artifacts/failures/*")
    assert f'"bundle": "{bundle}"' in (project / "r.json").read_text()
    (error,) = ElementTree.parse(project / "r.xml").iter("error")
    assert "--referee_timeout" in error.get("message")
    listed = python("-m", "lockstep", "test", FLAGS[0], "--last_failed", "--list")[1]
    assert listed.split()[:2] == ["x_test.py", "scales"] and "iree_interpreter" not in listed


def test_bazels_entry_and_bench_exit_3(python, project):
    target = {"file": "x_test.py", "label": "//:x", "backend": "", "table": {}}
    (project / "target.json").write_text(json.dumps(target))
    code, output = python("-m", "lockstep.cli.bazel", "target.json", *FLAGS[:2])
    assert code == 3, output
    code, output = python("-m", "lockstep", "bench", "x_test.py", "--seconds=0", *FLAGS[:2])
    assert code == 3 and "UNDECIDED" in output, output
