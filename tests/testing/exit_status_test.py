"""What each runner makes of a run that must not pass, and of other projects' pytest options."""

import json

import pytest

HEADER = """
import threading, unittest
import numpy as np, pytest, tensorflow as tf
import lockstep
from lockstep import tf_test_utils

class M(tf.Module):
    f = tf.function(lambda self, x: tf.abs(x * x), autograph=False)

RIGHT, WRONG = np.int8([3, 2]), np.int8([3, 14])

@tf_test_utils.compile_modules(m=M)
class T(tf_test_utils.SavedModelTestCase):
"""
MAIN = '\nif __name__ == "__main__":\n    tf.test.main()\n'
AGREES = "    def test_a(self): self.modules.m.all.f(RIGHT)\n"
SCRIPT, UNITTEST = ["x_test.py"], ["-m", "unittest", "x_test"]
PYTEST, SUITE = ["-m", "pytest"], ["-m", "lockstep", "test"]


@pytest.fixture
def run(python, tmp_path):
    def run(body, *arguments, **environment):
        (tmp_path / "x_test.py").write_text(HEADER + body)
        return python(*arguments, **environment)

    return run


def statuses(folder):
    cells = json.loads((folder / "r.json").read_text())["cells"]
    return {c["test"]: c.get("stage", c["status"]) for c in cells}


@pytest.mark.parametrize("runner", [SCRIPT, UNITTEST, [*PYTEST, "-n", "1"], SUITE], ids=str)
def test_strict_fails_a_run_that_compares_nothing(run, runner):
    body = '    @unittest.skip("no")\n' + AGREES + "    def test_b(self): pass\n" + MAIN
    code, output = run(body, *runner, LOCKSTEP_STRICT=1)
    assert code == 1 and "nothing was compared in this run, so it proves nothing" in output


def test_strict_fails_a_run_whose_every_test_is_skipped(run):
    assert run("    @pytest.mark.skip\n" + AGREES, *PYTEST, "--strict")[0] == 1


@pytest.mark.parametrize("runner", [SCRIPT, SUITE], ids=str)
def test_a_class_below_the_main_block_is_reported(run, runner):
    code, output = run(f"{AGREES}{MAIN}\nclass Late(T):\n    def test_b(self): pass\n", *runner)
    assert code == 1 and "Late (line 19) is below the main block" in output


@pytest.mark.parametrize("runner", [PYTEST, SUITE], ids=str)
def test_an_interrupted_test_is_incomplete(run, runner, tmp_path):
    body = AGREES + "    def test_b(self): self.test_a(); raise KeyboardInterrupt\n"
    assert run(body, *runner, "--results=r.json")[0]
    found = statuses(tmp_path)
    assert (found["T.test_a"], found["T.test_b"]) == ("passed", "incomplete")


@pytest.mark.slow
def test_a_projects_own_options_win_and_reruns_are_recorded(run, tmp_path):
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser):\n"
        "    parser.addoption('--cache_dir')\n"
        "    parser.addoption('--results')\n"
    )
    body = f"""{AGREES}
    def test_b(self): self.modules.m.all.f(WRONG)

tries = []
def test_flaky(pytestconfig):
    assert pytestconfig.getoption("--results") == "theirs"
    tries.append(1)
    assert len(tries) == 2
"""
    theirs = "--results", "theirs", "--cache_dir=/proc/nowhere", "--reruns=1"
    ours = "--lockstep_results=r.json", "--target_backends", "iree_vmvx", "--junit_xml", "r.xml"
    code, output = run(body, *PYTEST, *theirs, *ours)
    assert code == 1 and "1 failed, 2 passed" in output, output
    expected = {"T.test_a": "passed", "T.test_b": "mismatch", "test_flaky": "passed"}
    assert statuses(tmp_path) == expected
    assert (tmp_path / "r.xml").exists() and not (tmp_path / "theirs").exists()


def test_the_plain_api_in_pytest_functions(run, tmp_path):
    body = f"""{AGREES}
def check(x): lockstep.compare_backends(M().f, x).assert_all_close()
def test_right(): check(RIGHT)
def test_wrong(): check(WRONG)
def test_lost(): threading.Thread(target=check, args=[WRONG]).start()
def test_lost_and_skipped(): test_lost(); pytest.skip()
def test_caught():
    with pytest.raises(lockstep.MismatchError): check(WRONG)
"""
    code, output = run(body, *PYTEST, "--results=r.json", "-k", "not test_a")
    assert code == 1 and "Find the op:  lockstep locate" in output
    assert statuses(tmp_path) == {
        "test_right": "passed",
        "test_wrong": "mismatch",
        "test_lost": "mismatch",
        "test_lost_and_skipped": "mismatch",
        "test_caught": "passed",
    }
    assert len(list(tmp_path.glob("artifacts/failures/*"))) == 3


def test_a_script_fails_if_a_thread_loses_a_failure(run):
    check = "lambda: lockstep.compare_backends(M().f, WRONG).assert_all_close()"
    farewell = "import atexit; atexit.register(print, 'Farewell')"
    code, output = run(f"{AGREES}{farewell}\nthreading.Thread(target={check}).start()", *SCRIPT)
    assert code == 1 and "Nothing caught this failure" in output
    assert output.count("Farewell") == 1


def test_strict_fails_plain_functions_that_compare_nothing(run):
    body = f"{AGREES}def test_b(): lockstep.compare_backends(M().f, WRONG)\n"
    code, output = run(body, *PYTEST, "--strict", "-k", "test_b")
    assert code == 1 and "nothing was compared in this run" in output


@pytest.mark.slow
def test_calls_after_a_subtest_are_counted(run):
    body = """    def test_a(self):
        with self.subTest(): pass
        self.modules.m.all.f(RIGHT)
"""
    code, output = run(body, *PYTEST, "--strict")
    assert code == 0 and "1 call compared, 1 agreed" in output


@pytest.mark.slow
def test_a_full_disk_does_not_cost_the_final_table(run, tmp_path):
    (tmp_path / "artifacts").mkdir()
    (tmp_path / "artifacts" / "last_failed.json").symlink_to("/dev/full")
    code, output = run("    def test_b(self): self.modules.m.all.f(WRONG)", *SUITE)
    assert code == 1 and "Warning: Cannot write" in output and "No space left" in output
    assert "x_test.py T.test_b on iree_interpreter: mismatch" in output
