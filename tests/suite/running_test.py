"""One run of a suite that has every kind of job in it."""

from xml.etree import ElementTree

import pytest

VM = "iree_interpreter"
MAIN = 'if __name__ == "__main__":\n    log("main", os.getpid(), os.getppid())\n    tf.test.main()'
NUMBERED = "".join(
    f"def test_{n}(self):\n    log('ran', os.environ['WHO'], {n})\n    self.call()\n"
    for n in range(5)
)

# `lockstep`, where a job's time is up once its backend hangs, however slow the steps before are.
HURRIED = """
import dataclasses, os, sys, time
from lockstep.cli.main import main
from lockstep.suite import job_runner

def wait(job, processes, stream, real=job_runner._wait):
    if "hang" in job.backends:
        while not os.path.exists(os.environ["HANG_MARKER"]) and processes[0].child.poll() is None:
            time.sleep(0.05)
        job = dataclasses.replace(job, timeout=0)
    return real(job, processes, stream)

job_runner._wait = wait
sys.exit(main())
"""


@pytest.fixture(scope="module")
def suite(new_project):
    project = new_project()
    project.configure("""
        [tests.whole]
        main = "numbered_test.py"
        env = { WHO = "whole" }
        [tests.sharded]
        main = "numbered_test.py"
        env = { WHO = "sharded" }
        shard_count = 3
        [tests."shared_test.py"]
        additional_backends = ["scale", "iree_llvmcpu"]
        [tests."wrong_test.py"]
        additional_backends = ["scale"]
        [tests."hang_test.py"]
        additional_backends = ["hang"]
        [tests."split_test.py"]
        additional_backends = ["scale"]
        args = { scale = ["--iree_weights=constant"] }
        [tests."limited_test.py"]
        disable = { iree_vulkan = "too slow", iree_interpreter = "wrong" }
        env = { iree_llvmcpu = { WHO = "native" } }
    """)
    project.write("numbered_test.py", NUMBERED)
    project.write("shared_test.py", "def test_it(self): log('on', *self.call()._fields)", MAIN)
    project.write("wrong_test.py", "def test_it(self):\n    self.call(13)\n    self.call()", MAIN)
    project.write("hang_test.py", "def test_a(self): self.call(13)\ndef test_b(self): self.call()")
    project.write(
        "crash_test.py",
        "def test_a(self): self.call()\ndef test_b(self): os.abort()\ndef test_c(self): pass",
    )
    project.write("quits_test.py", "def test_a(self): os._exit(0)")
    project.write("broken_test.py", "pass", "import no_such_module")
    project.write(
        "split_test.py",
        """
        def test_both(self): self.modules.m.scale, self.modules.m.iree_interpreter
        def test_arguments(self): log("arguments", *self.call()._fields, *sys.argv[1:])
        @tf_test_utils.slow
        def test_slow(self): log("slow")
        @tf_test_utils.distributed
        def test_distributed(self): log("distributed")
        """,
    )
    project.write(
        "limited_test.py",
        "pass",
        """
        @tf_test_utils.compile_modules(backends="iree_llvmcpu iree_vulkan".split(), m=Twice)
        class Limited(Case):
            def test_it(self): log("limited", os.environ["WHO"], *self.call()._fields)
        """,
    )
    project.write(
        "unittest_test.py",
        """
        def test_subtests(self):
            for first in range(2):
                with self.subTest(first):
                    self.assertEqual(first, 1)
        @tf_test_utils.expect_failure(["iree_interpreter"], "compile", "stale")
        def test_stale(self): self.call()
        """,
        """
        class Fixture(unittest.TestCase):
            @classmethod
            def setUpClass(cls): raise ValueError("no fixture")
            def test_it(self): pass
        unittest.main()
        """,
    )
    project.write(
        "odd_test.py",
        "def test_only_tf(self): self.modules.m.tf.f([1.0, 2.0])",
        """
        from absl.testing import parameterized

        class Params(Case, parameterized.TestCase):
            test_only_tf = None

            @tf_test_utils.slow
            @parameterized.parameters([1])
            def test_slow(self, value): self.fail()

            @tf_test_utils.skip_on(["iree_interpreter"], "a reason")
            @parameterized.parameters([1])
            def test_skipped(self, value): self.fail()

        def make(value):
            class Twin(unittest.TestCase):
                def test_it(self): self.assertEqual(value, 1)
            return Twin

        A, B = make(1), make(2)

        class TestLoose:
            def test_it(self): assert False
        """,
    )
    (project.folder / "test_functions.py").write_text("def test_it(): assert False")
    (project.folder / "hurried.py").write_text(HURRIED)
    project.environment["HANG_MARKER"] = str(project.folder.with_name("hangs"))
    project.status = project.run("--junit_xml=junit.xml", module=("hurried", "test"))
    return project


def test_sharded_and_unsharded_runs_execute_each_test_once(suite):
    for entry in ("whole", "sharded"):
        assert sorted(suite.logged("ran", entry)) == [[str(n)] for n in range(5)]
        assert suite.verdicts(entry) == {(str(n), VM): "passed" for n in range(5)}
    assert len({pid for (pid,) in suite.logged("built", "numbered_test.py")}) == 4


def test_backends_share_a_process_that_is_forked_as_main(suite):
    assert suite.logged("on") == [["tf", VM, "scale", "iree_llvmcpu"]]
    assert len(suite.logged("built", "shared_test.py")) == 1
    pids, parents = zip(*suite.logged("main"), strict=True)
    assert len(set(pids)) == len(pids) > 1 == len(set(parents))


def test_one_backends_mismatch_is_one_red_cell(suite):
    assert suite.status == 1
    assert suite.verdicts("wrong_test.py") == {("it", VM): "passed", ("it", "scale"): "mismatch"}
    cells = suite.cells("wrong_test.py")
    assert cells["it", VM]["compared"] == 2
    assert cells["it", "scale"]["picture"]["decades"] == [[-3, 1], [-2, 1]]
    assert "Disagreements" in suite.output
    assert "RUN      ] Case.test_4" not in suite.output


def test_a_hung_backend_does_not_take_the_others_with_it(suite):
    assert suite.verdicts("hang_test.py") == {
        ("a", "hang"): "timeout",
        ("b", "hang"): "incomplete",
        ("a", VM): "passed",
        ("b", VM): "passed",
    }


def test_a_process_that_dies_is_red(suite):
    expected = {("a", VM): "passed", ("b", VM): "crash", ("c", VM): "passed"}
    assert suite.verdicts("crash_test.py") == expected
    assert "SIGABRT" in suite.cells("crash_test.py")["b", VM]["message"]
    assert suite.verdicts("quits_test.py") == {("a", VM): "crash"}
    assert "no_such_module" in suite.cells("broken_test.py")["(file)", VM]["message"]
    assert "only pytest runs" in suite.cells("test_functions.py")["(file)", VM]["message"]


def test_unittests_other_ways_to_fail(suite):
    assert suite.verdicts("unittest_test.py") == {
        ("subtests", VM): "error",
        ("stale", VM): "unexpected pass",
        ("Fixture.test_it", VM): "error",
    }


def test_no_cell_is_green_for_what_did_not_run(suite):
    assert suite.verdicts("odd_test.py") == {
        ("only_tf", "tf"): "passed",
        ("only_tf", VM): "skipped",
        ("Params.test_skipped0", VM): "skipped",
        ("Twin.test_it", VM): "passed",
        ("Twin.test_it#2", VM): "error",
        ("TestLoose.test_it", VM): "skipped",
    }


def test_backends_with_different_settings_run_apart(suite):
    expected = [["tf", VM], ["tf", "scale", "--iree_weights=constant"]]
    assert sorted(suite.logged("arguments")) == expected
    never_run = suite.output.partition("Skipped in every job")[2].partition("\n\n")[0]
    assert "test_arguments" not in never_run
    assert "split_test.py Case.test_both" in never_run


def test_tiers_leave_methods_out(suite):
    assert not suite.logged("slow") + suite.logged("distributed")
    assert "Left out (slow, so it needs --full_tests): " in suite.output
    names = {item["name"] for item in suite.results["left_out"] if "slow, so" in item["reason"]}
    assert names == {"split_test.py Case.test_slow", "odd_test.py Params.test_slow0"}


def test_a_class_keeps_backends_that_planning_cannot_see(suite):
    assert suite.logged("limited") == [["native", "tf", "iree_llvmcpu"]]
    assert suite.verdicts("limited_test.py")["Limited.test_it", "iree_llvmcpu"] == "passed"


def test_junit_has_every_cell(suite):
    root = ElementTree.parse(suite.folder / "junit.xml").getroot()
    statuses = [cell["status"] for cell in suite.results["cells"]]
    assert len(root.findall(".//testcase")) == len(statuses) == int(root.get("tests"))
    assert len(root.findall(".//failure")) == statuses.count("failed")


def test_last_failed_lists_the_red_jobs(suite, cli, monkeypatch):
    monkeypatch.chdir(suite.folder)
    monkeypatch.setenv("LOCKSTEP_ARTIFACTS_DIR", str(suite.folder / ".lockstep"))
    _, out, _ = cli("test", "--last_failed", "--list")
    red = {(c["file"], c["backend"]) for c in suite.results["cells"] if c["status"] == "failed"}
    assert {tuple(line.split()[:2]) for line in out.splitlines()} == red
