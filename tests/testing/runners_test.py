"""The ways to start a test, each in a process of its own."""

import re
import shutil

import pytest

SETS_THE_VARIABLE = 'import os\nos.environ["IREE_TEST_BACKENDS"] = "tf,iree_llvmcpu"\n'


@pytest.fixture
def two_files(tmp_path, root):
    source = (root / "examples" / "first_test.py").read_text()
    (tmp_path / "a_test.py").write_text(SETS_THE_VARIABLE + source)
    (tmp_path / "b_test.py").write_text(source)


def compared(output):
    return {name: int(count) for name, count in re.findall(r"(\w+) +(\d+) calls? compared", output)}


@pytest.mark.slow
@pytest.mark.parametrize(
    "runner", [("pytest", "-n", "2"), ("unittest", "a_test", "b_test")], ids=str
)
def test_a_file_that_sets_the_variable_affects_only_itself(python, two_files, runner):
    code, output = python("-m", *runner, IREE_TEST_BACKENDS="iree_vmvx")
    assert code == 0, output
    assert compared(output) == {"tf": 2, "iree_llvmcpu": 1, "iree_interpreter": 1}


@pytest.mark.slow
def test_the_flag_wins_under_pytest(python, two_files):
    code, output = python("-m", "pytest", "--target_backends=tf", "--strict")
    assert code == 1
    assert "2 failed" in output
    assert "only the reference ran" in output


@pytest.mark.slow
def test_the_flag_wins_in_a_script(python, two_files, vulkan, tmp_path):
    code, output = python("a_test.py", "--target_backends=tf,iree_vulkan")
    assert code == 0, output
    assert compared(output) == {"tf": 1, "iree_vulkan": 1}
    assert not (tmp_path / "artifacts").exists()


def test_an_unrelated_pytest_run_is_left_alone(python, tmp_path):
    test = "import sys\ndef test(): assert not {'tensorflow', 'numpy'} & set(sys.modules)"
    (tmp_path / "other_test.py").write_text(test)
    code, output = python("-m", "pytest", "-p", "no:hypothesispytest")
    assert code == 0, output
    assert "Lockstep summary" not in output


@pytest.mark.slow
def test_a_backend_installed_by_pip_is_selectable(python, root, tmp_path):
    package = shutil.copytree(root / "examples" / "backend_plugin", tmp_path / "package")
    options = "--no-deps", "--no-build-isolation", "--no-index", "--target=site"
    code, output = python("-m", "pip", "install", *options, package)
    assert code == 0, output
    example = root / "examples" / "running_mean_test.py"
    code, output = python(example, "--target_backends=tf_unoptimized", PYTHONPATH=tmp_path / "site")
    assert code == 0, output
    assert compared(output) == {"tf": 3, "tf_unoptimized": 3}
