"""Planning, through `lockstep test --list`, which runs nothing."""

import json

import pytest

TEST = "import unittest\nclass T(unittest.TestCase):\n    def test_it(self): pass\n"


@pytest.fixture
def listed(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    for name in ("a_test.py", "b_test.py", ".hidden/c_test.py", "env/c_test.py", "env/pyvenv.cfg"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(TEST)

    def run(config, *arguments):
        (tmp_path / "lockstep.toml").write_text(config)
        code, out, errors = cli("test", "--list", "--json", *arguments)
        if not out:
            assert code == 2
            return errors
        data = json.loads(out)
        jobs = {(j["name"], j["backend"], j["shard"]): j for j in data["jobs"]}
        return jobs, {(item["name"], item["backend"]): item["reason"] for item in data["left_out"]}

    return run


def test_files_times_backends_times_shards(listed):
    jobs, left_out = listed("""
        [defaults]
        additional_backends = ["iree_llvmcpu"]
        size = "small"
        env = { A = "1", B = "1" }
        [tests."a_test.py"]
        shard_count = { iree_llvmcpu = 2 }
        timeout = { iree_vmvx = 7 }
        env = { B = "2", iree_llvmcpu = { C = 3 } }
        args = { default = ["--x"], iree_llvmcpu = "--y 'z z'" }
    """)
    assert not left_out
    native = {"A": "1", "B": "2", "C": "3"}, ["--x", "--y", "z z"]
    assert {key: (j["timeout"], j["env"], j["args"]) for key, j in jobs.items()} == {
        ("a_test.py", "iree_interpreter", 0): (7, {"A": "1", "B": "2"}, ["--x"]),
        ("a_test.py", "iree_llvmcpu", 0): (60, *native),
        ("a_test.py", "iree_llvmcpu", 1): (60, *native),
        ("b_test.py", "iree_interpreter", 0): (60, {"A": "1", "B": "1"}, []),
        ("b_test.py", "iree_llvmcpu", 0): (60, {"A": "1", "B": "1"}, []),
    }


def test_enable_wins_over_disable_and_a_variant_is_disabled_alone(listed):
    config = """
        target_backends = "iree_interpreter, iree_llvmcpu, fast"
        [backends.fast]
        base = "iree_llvmcpu"
        [tests."a_test.py"]
        disable = "all"
        enable = ["fast"]
        [tests."b_test.py"]
        disable = [{ backend = "fast", reason = "miscompiles" }]
    """
    assert listed(config)[1] == {
        ("a_test.py", "iree_interpreter"): "disabled",
        ("a_test.py", "iree_llvmcpu"): "disabled",
        ("b_test.py", "fast"): "disabled: miscompiles",
    }


def test_entries_share_a_file_through_main(listed):
    config = '[tests.one]\nmain = "a_test.py"\n[tests.two]\nmain = "a_test.py"\nenv = { A = "1" }'
    assert [name for name, *_ in listed(config)[0]] == ["b_test.py", "one", "two"]
    assert [name for name, *_ in listed(config, "two")[0]] == ["two"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], "c"),
        (["--full_tests"], "a c"),
        (["--run_distributed_tests"], "b"),
        (["--test_tag_filters=slow"], "a"),
        (["--full_tests", "--test_tag_filters", "-gpu"], "c"),
        (["--test_tag_filters=gpu"], ""),
        (["--test_tag_filters=-iree_interpreter"], ""),
    ],
)
def test_tiers_and_tags(listed, tmp_path, arguments, expected):
    (tmp_path / "c_test.py").write_text(TEST)
    config = '[tests."a_test.py"]\ntags = ["slow", "gpu"]\n[tests."b_test.py"]\nclients = 2'
    jobs, left_out = listed(config, *arguments)
    assert [name[0] for name, *_ in jobs] == expected.split()
    assert len(jobs) + len(left_out) == 3


def test_a_files_own_backends_are_foreseen(listed, tmp_path):
    source = "ON = ['iree_llvmcpu']\n@compile_modules(backends=ON, m=M)\nclass T(Case): pass"
    (tmp_path / "a_test.py").write_text(source)
    assert list(listed("", "a_test.py")[0]) == [("a_test.py", "iree_llvmcpu", 0)]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ('[tests."a_test.py"]\nshard_cont = 2', "Did you mean 'shard_count'?"),
        ('[tests."a_test.py"]\nshard_count = "2"', '"a_test.py"] shard_count: Expected a whole'),
        ('[tests."a_test.py"]\nshard_count = true', "shard_count: Expected a whole"),
        ('[tests."a_test.py"]\ndisable = ["vulcan"]', "disable: Unknown backend 'vulcan'"),
        ('[tests."a_test.py"]\ntimeout = { vulcan = 1 }', "timeout: Unknown backend"),
        ('[tests."a_test.py"]\nenv = { A = true }', "env: Expected text"),
        ('[tests."a_test.py"]\ntags = ["a b"]', "tags: A tag is a word"),
        ('[tests."a_tests.py"]', "does not exist. Unknown file 'a_tests.py'. Did you mean"),
        ('[tests.x]\nmain = "gone.py"', '[tests."x"] main:'),
        ("[tests.a_test.py]", "needs quotes"),
        ('[tests]\nsize = "small"', "go in [defaults]"),
        ('[defaults]\nsize = "huge"', "[defaults] size: Unknown value"),
        ("[default]", "Did you mean 'defaults'?"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(listed, config, expected):
    message = listed(config)
    assert "lockstep.toml" in message
    assert expected in message


def test_a_missing_path_and_an_empty_folder(listed, tmp_path):
    assert "Did you mean 'a_test.py'?" in listed("", "a_tset.py")
    (tmp_path / "empty").mkdir()
    assert "No test ran" in listed("", "empty")
