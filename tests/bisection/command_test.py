"""`lockstep bisect`, with real pip, real git and real IREE."""

import functools
import json
import subprocess
import zipfile

import numpy as np
import pytest
import tensorflow as tf

import lockstep
from lockstep.backends import registry
from lockstep.backends.iree.compiler import installed
from lockstep.bisection import releases
from lockstep.settings import resolve

WRONG = {"wrong": ["tanh"]}


@pytest.fixture
def failure(tmp_path, root):
    """Makes the bundle of a call that a backend with these options gets wrong."""

    def make(options, function=tf.tanh, arguments=()):
        (tmp_path / "lockstep.toml").write_text(f"[backends.own]\n{options}\n")
        spec = registry.spec_of("own", resolve(start=tmp_path))
        arguments = arguments or [np.float32([1, 2])]
        result = lockstep.compare_backends(function, *arguments, backends=[spec])
        assert result.failed
        result.save(tmp_path / "bundle")
        return tmp_path / "bundle"

    make.faulty = f"class = {json.dumps(f'{root}/tests/faulty.py:Faulty')}"
    return make


def write_wheel(folder, package, release, source=""):
    name = f"{package.replace('-', '_')}-{release}"
    with zipfile.ZipFile(folder / f"{name}-py3-none-any.whl", "w") as wheel:
        info = f"{name}.dist-info"
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: {release}\n"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
        if source:
            wheel.writestr("planted_release.py", source)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Makes an index for pip. Each wheel only tells the planted backend which faults to have."""

    def make(faults_by_release):
        (index := tmp_path / "index").mkdir()
        for release, faults in faults_by_release.items():
            write_wheel(index, "iree-base-compiler", release, f"FAULTS = {faults}")
        write_wheel(index, "iree-base-runtime", "0.1.0")
        monkeypatch.setenv("PIP_NO_INDEX", "1")
        monkeypatch.setenv("PIP_FIND_LINKS", str(index))
        monkeypatch.setattr(releases, "published", functools.cache(releases.published.__wrapped__))
        return index

    return make


@pytest.mark.slow
def test_releases(failure, cli, tmp_path, publish):
    bundle = failure(f'{failure.faulty}\nfaults = {{wrong = ["tanh"]}}')
    index = publish({"0.1.0": {}, "0.3.0": WRONG, "10.0.0": {}})
    (index / "iree_base_compiler-0.2.0-py3-none-any.whl").write_text("no zip")
    code, output, _ = cli("bisect", bundle, "--releases", f"--cache_dir={tmp_path / 'cache'}")
    assert code == 0
    for text in (output, (bundle / "reduced" / "report.md").read_text()):
        assert "First bad release: IREE 0.3.0. Last good release: 0.1.0." in text
        assert "It may have come in 0.2.0 instead, which had to be skipped." in text
        assert "Cannot install iree-base-compiler==0.2.0" in text
        assert "It was fixed in IREE 10.0.0." in text


@pytest.mark.slow
def test_a_fault_of_a_build_that_the_index_does_not_list(failure, cli, tmp_path, publish):
    (built := tmp_path / "built.json").write_text(json.dumps(WRONG))
    bundle = failure(f"{failure.faulty}\nbuild = {json.dumps(str(built))}")
    publish({"0.1.0": {}})
    command = "bisect", bundle, "--releases", f"--cache_dir={tmp_path / 'cache'}", "--json"
    code, output, _ = cli(*command)
    facts = json.loads(output)
    assert (code, facts["last_good"], "(installed)" in facts["first_bad"]) == (1, "0.1.0", True)
    built.write_text("{}")  # As on a machine that has another build than the bundle's.
    manifest = bundle / "bundle.json"
    manifest.write_text(manifest.read_text().replace("compiler 3.", "compiler 9."))
    code, output, _ = cli(*command)
    assert code == 3 and "may be a nightly or a yanked release" in output


@pytest.mark.slow
def test_commits(failure, cli, tmp_path):
    (repository := tmp_path / "a compiler").mkdir()

    def git(*arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        command = ["git", "-C", repository, *identity, *arguments]
        return subprocess.check_output(command, text=True).strip()

    git("init", "--quiet")
    commits = []
    for number, faults in enumerate([{}, {}, None, {}, WRONG, WRONG]):
        (repository / "source.json").write_text("broken" if faults is None else json.dumps(faults))
        git("add", "source.json")
        git("commit", "--quiet", "--allow-empty", "--message", f"Change {number}")
        commits.append(git("rev-parse", "HEAD"))
    (built := repository / "built.json").write_text(json.dumps(WRONG))
    bundle = failure(f"{failure.faulty}\nbuild = {json.dumps(str(built))}")
    (repository / "source.json").write_text("work in progress")
    before = git("status", "--short", "--branch")

    def bisect(span, *more):
        build = "--build_command=! grep broken source.json && cp source.json built.json"
        return cli("bisect", bundle, f"--commits={span}", build, "--source_dir", repository, *more)

    code, output, _ = bisect(f"{commits[0]}..HEAD", "--json")
    facts = json.loads(output)
    assert (code, facts["last_good"], facts["first_bad"]) == (1, commits[3], commits[4])
    assert facts["skipped"] == [commits[2]]
    assert "Change 4" in (bundle / "reduced" / "report.md").read_text()
    # From here on, git fails to check out the first bad commit.
    hook = repository / ".git" / "hooks" / "post-checkout"
    hook.write_text(f'#!/bin/sh\ntest "$2" != {commits[4]}\n')
    hook.chmod(0o755)
    code, output, _ = bisect(f"{commits[3]}..HEAD", "--json")
    facts = json.loads(output)
    assert (facts["skipped"], facts["suspects"]) == ([commits[4]], [commits[5], commits[4]])
    assert "First bad commit" not in output and "git checkout failed" in output
    for span, words in {
        f"HEAD..{commits[0]}": "must be an ancestor",
        "nothing..HEAD": "has no commit 'nothing'",
        "HEAD": "write GOOD..BAD",
        f"{commits[0]}..{commits[1]}": "does not have the fault",
    }.items():
        code, _, errors = bisect(span)
        assert (code, words in errors) == (2, True), errors
    assert git("status", "--short", "--branch") == before
    assert len(git("worktree", "list").splitlines()) == 1


@pytest.mark.slow
def test_flags_on_a_real_bug(failure, cli, tmp_path):
    """From O2 on, IREE takes a true that is cast to a float and multiplied for -1."""
    real = installed("iree-compile")
    # The search tries each switch that the compiler's help lists. Few are listed, to save time.
    kept = "generalize-matmul|--iree-opt-level|--iree-opt-const-eval|--compile-(to|from)|^ +="
    (compiler := tmp_path / "iree-compile").write_text(
        f"""#!/bin/sh
case "$*" in *--help*) {real} --help | grep -E -e '{kept}' -e '^  --[^i]'; exit ;; esac
exec {real} "$@"
"""
    )
    compiler.chmod(0o755)
    bundle = failure(
        f'base = "iree_interpreter"\niree_compile = {json.dumps(str(compiler))}\n'
        'iree_compile_flags = "--iree-opt-level=O2"',
        lambda x, y: tf.cast(x, tf.float32) @ y,
        (np.ones((2, 3), bool), np.ones((3, 2), np.float32)),
    )
    code, output, _ = cli("bisect", bundle, "--flags", "--json")
    facts = json.loads(output)
    assert code == 1
    assert ["--iree-opt-generalize-matmul=false"] in facts["workarounds"]
    assert ["without --iree-opt-level=O2"] in facts["workarounds"]
    assert ["--iree-opt-level=O3"] not in facts["workarounds"]
    assert (facts["targets"]["iree_llvmcpu"], facts["targets"]["tf_xla"]) == ("bad", "good")
    assert (facts["phase"], facts["pass"]) == ("global-optimization", None)


def test_what_cannot_be_searched(cli, tmp_path):
    def refusal(*arguments):
        code, _, errors = cli("bisect", *arguments)
        assert code == 2
        return errors

    result = lockstep.compare_backends(tf.tanh, np.float32([1]), backends=["iree_interpreter"])
    result.save(bundle := tmp_path / "bundle")
    assert "no backend fails" in refusal(bundle, "--releases")
    assert "go together" in refusal(bundle, "--commits=a..b")
    assert "is for a gate" in refusal(bundle, "--flags", "--ops=add")
