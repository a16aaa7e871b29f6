"""The other ways to run a suite. Each costs an import of TensorFlow."""

import json
import signal

import psutil
import pytest

VM = "iree_interpreter"
PLAIN = """
import json, os, sys, time, unittest
from lockstep.testing.tagging import distributed, slow, tags

def log(*words):
    with open(os.environ["LOG"], "a") as file:
        print(*words, file=file)

class Case(unittest.TestCase):
"""


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_distributed_tests_run_alone_in_fresh_processes(project):
    project.configure('[tests."two_test.py"]\nclients = 2\n[tests."fails_test.py"]\nclients = 2')
    files = {
        "plain_test.py": "    def test_it(self): log('plain')",
        "methods_test.py": """
    def test_plain(self): log("plain")
    @distributed
    def test_a(self): log("alone", os.getpid(), "tensorflow" in sys.modules)
    @distributed
    def test_b(self): log("alone", os.getpid(), "tensorflow" in sys.modules)""",
        "two_test.py": """
    def test_it(self): log("config", os.environ["TF_CONFIG"].replace(" ", ""))""",
        "fails_test.py": """
    def test_it(self):
        log("client", os.getpid())
        while open(os.environ["LOG"]).read().count("client") < 2:
            time.sleep(0.05)
        self.assertEqual(json.loads(os.environ["TF_CONFIG"])["task"]["index"], 0)
        time.sleep(600)""",
    }
    for name, body in files.items():
        (project.folder / name).write_text(PLAIN + body)
    assert project.run("--run_distributed_tests") == 1, project.output
    assert not project.logged("plain")
    (first, preloaded), (second, _) = project.logged("alone")
    assert (first != second, preloaded) == (True, "False")
    assert set(project.verdicts("methods_test.py").values()) == {"passed"}
    configs = [json.loads(text) for (text,) in project.logged("config")]
    assert sorted(config["task"]["index"] for config in configs) == [0, 1]
    (addresses,) = {tuple(config["cluster"]["worker"]) for config in configs}
    assert [address.partition(":")[0] for address in set(addresses)] == ["127.0.0.1"] * 2
    assert project.verdicts("fails_test.py") == {("it", VM): "error"}
    assert all(is_gone(pid) for (pid,) in project.logged("client"))


@pytest.mark.parametrize(
    ("arguments", "status", "ran"),
    [
        (["--test_tag_filters=gpu,-flaky", "--test_env=A=b=c"], 0, [["gpu", "b=c"]]),
        (["--test_filter=*_s?ow", "--full_tests", "--test_output=streamed"], 0, [["slow"]]),
        (["--test_filter=nothing"], 2, []),
    ],
)
def test_filters(project, arguments, status, ran):
    # A file that sets one of TensorFlow's variables gets a fresh process, which is quick here.
    (project.folder / "a_test.py").write_text(
        PLAIN
        + """
    @tags("gpu")
    def test_gpu(self): log("gpu", os.environ["A"])
    @tags("gpu", "flaky")
    def test_flaky(self): log("flaky")
    @slow
    def test_slow(self): log("slow"), print("said aloud")

assert "tensorflow" not in sys.modules
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
"""
    )
    assert (project.run(*arguments), project.logged()) == (status, ran), project.output
    assert ("said aloud" in project.output) == ("--test_output=streamed" in arguments)


def test_a_tier_runs_only_when_it_is_asked_for(project, cli):
    project.configure('[defaults]\ntier = "models"')
    project.write("a_test.py", "def test_it(self): pass")
    assert (
        "needs --test_tag_filters=models"
        in cli("test", project.folder, "--list", "--full_tests")[1]
    )
    assert "needs" not in cli("test", project.folder, "--list", "--test_tag_filters=models")[1]


@pytest.mark.slow
def test_a_killed_run_leaves_whole_results_and_no_process(project):
    project.write("a_test.py", "def test_it(self): self.call()")
    project.write("b_test.py", "def test_it(self):\n self.call()\n log('asleep')\n time.sleep(600)")
    with project.start("--jobs=1", "--junit_xml=junit.xml") as process:
        project.wait_for(lambda: project.logged("asleep"))
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert len(family) >= 3
    project.wait_for(lambda: all(is_gone(child.pid) for child in family))
    assert not project.results["complete"]
    assert project.verdicts("a_test.py") == {("it", VM): "passed"}
    assert "The run did not finish" in (project.folder / "junit.xml").read_text()


@pytest.mark.slow
def test_watch_reruns_what_a_save_affects(project):
    helper = project.folder / "helper.py"
    helper.write_text("VALUE = 1")
    project.write(
        "a_test.py", "def test_it(self): log('a', VALUE, os.getppid())", "from helper import *"
    )
    project.write("b_test.py", "def test_it(self): log('b')")
    with project.start("--watch") as process:
        try:
            for save in (
                lambda: helper.write_text("VALUE = 2"),
                lambda: project.write("c_test.py", "def test_it(self): log('c')"),
                lambda: process.send_signal(signal.SIGINT),
            ):
                assert any(
                    line.startswith("Watching") for line in iter(process.stdout.readline, "")
                )
                save()
            assert process.wait(30) == 130
        finally:
            process.kill()
    values, parents = zip(*project.logged("a"), strict=True)
    assert (values, len(set(parents))) == (("1", "2"), 1)
    assert len(project.logged("b")) == len(project.logged("c")) == 1


@pytest.mark.slow
def test_pytest_has_the_tags_as_marks_and_writes_results(project):
    project.configure('[tests."a_test.py"]\ntags = ["nightly"]')
    project.write(
        "a_test.py",
        """
        def test_wrong(self): self.call(13)
        def test_right(self): self.call()
        @tf_test_utils.slow
        def test_slow(self): self.call()
        """,
    )
    project.write("b_test.py", "def test_it(self): self.call()")
    options = "-m", "nightly and not slow", "--strict-markers", f"--target_backends={VM},scale"
    assert project.run(*options, "--junit_xml=junit.xml", module=["pytest"]) == 1, project.output
    assert project.verdicts("a_test.py") == {
        ("right", VM): "passed",
        ("right", "scale"): "passed",
        ("wrong", VM): "incomplete",
        ("wrong", "scale"): "mismatch",
    }
    assert not project.cells("b_test.py")
    assert (project.folder / "junit.xml").read_text().count("<failure") == 1


@pytest.mark.slow
def test_last_failed_reruns_a_slow_test_until_it_passes(project):
    source = (
        PLAIN
        + """
    def test_quick(self): pass
    @slow
    def test_slow(self): self.assertIn("FIXED", os.environ)

os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
"""
    )
    (project.folder / "a_test.py").write_text(source)
    runs = ["--full_tests"], [], ["--last_failed"], ["--last_failed", "--test_env=FIXED=1"]
    assert [project.run(*arguments) for arguments in (*runs, ["--last_failed"])] == [1, 0, 1, 0, 2]
