"""The page's commands work from another checkout, into which the run's files were downloaded."""

import json
import shlex
import shutil

import pytest

from lockstep.record.results import Cell, Status


def checkout(path):
    (path / ".git").mkdir(parents=True)
    (path / "models").mkdir()
    (path / "models" / "a_test.py").touch()
    return path


def commands(page):
    if page.is_hidden("#detail"):
        page.click(".cell.failed")
    purposes, texts = (page.locator(f".command {t}").all_text_contents() for t in ("span", "pre"))
    return dict(zip(purposes, texts, strict=True))


@pytest.mark.slow
def test_each_command_runs_after_the_first_checkout_is_gone(
    cli, open_report, root, tmp_path, monkeypatch
):
    first, second = checkout(tmp_path / "ci"), checkout(tmp_path / "my checkout")
    for folder in first, second:
        shutil.copy(root / "examples" / "disagreement_test.py", folder / "models")
        (folder / "x.json").write_text('{"x": [3, 14, -2, 10]}')
    monkeypatch.chdir(first)
    artifacts, model = tmp_path / "out", f"{first}/models/disagreement_test.py:Energy"
    flags = "--inputs", first / "x.json", f"--artifacts_dir={artifacts}"
    assert cli("check", model, *flags, "--results", artifacts / "results.json")[0] == 1
    before = commands(open_report(artifacts / "results.json"))

    shutil.copytree(artifacts, second, dirs_exist_ok=True)
    monkeypatch.chdir(second)
    for folder in first, artifacts:
        shutil.rmtree(folder)
    page = open_report("results.json")
    assert commands(page) == before
    assert page.inner_text("#run-from") == "Run these from the top folder of your checkout."
    assert str(artifacts) not in page.inner_text("#message")
    expected = {
        "Find the op": 'Abs "Abs" at',
        "Write a bug report": "Wrote failures/",
        "Run the call again": "1 of 4 values differ",
        "Run the test again": "1 of 4 values differ",
    }
    downloaded = (second / "results.json").read_text()
    for purpose, said in expected.items():
        code, output, errors = cli(*shlex.split(before[purpose])[1:])
        assert (code, said in output) == (1, True), output + errors
    assert (second / "results.json").read_text() == downloaded
    assert "Find the op" not in commands(open_report("results.json"))


@pytest.mark.parametrize("says_where_it_ran", [True, False])
@pytest.mark.parametrize("artifacts", ["ci/.lockstep", "elsewhere"])
@pytest.mark.parametrize("download", [".", ".lockstep", "run 7"])
def test_paths_follow_the_download(
    save, open_report, tmp_path, monkeypatch, says_where_it_ran, artifacts, download
):
    first, second = checkout(tmp_path / "ci"), checkout(tmp_path / "mine")
    bundle = tmp_path / artifacts / "failures" / "T.t-1"
    rerun = f"lockstep test {first}/models/a_test.py --cache_dir=/ci/cache --strict"
    message = f"Find the op:  lockstep locate {str(bundle).removeprefix(f'{first}/')}"
    monkeypatch.chdir(first)
    cell = Cell("f", "t", "b", Status.FAILED, message=message, rerun=rerun, bundle=str(bundle))
    data = json.loads(save("r.json", [cell]).read_text())
    if not says_where_it_ran:
        del data["directory"], data["checkout"]
    (second / download / "failures" / "T.t-1").mkdir(parents=True)
    (second / download / "results.json").write_text(json.dumps(data))
    monkeypatch.chdir(second)
    page = open_report(f"{download}/results.json")
    shown, path = commands(page), f"{download}/failures/T.t-1".removeprefix("./")
    assert shlex.split(shown["Find the op"]) == ["lockstep", "locate", path, "--target_backends=b"]
    assert shown["Run the test again"] == "lockstep test models/a_test.py --strict"
    assert page.inner_text("#message").endswith(f" {path}")


def test_a_run_from_a_subfolder_with_paths_in_its_flags(save, open_report, tmp_path, monkeypatch):
    first = checkout(tmp_path / "the ci")
    monkeypatch.chdir(first / "models")
    flags = [
        f"--iree_compile={first}/build/iree-compile",
        f"--iree_compile_flags=--a={first}/a.mlir --b=/opt/b.mlir",
        f"--test_env=LIBS={first}/x:{first}/y",
        "--test_env=URL=tcp://localhost/path",
    ]
    rerun = shlex.join(["lockstep", "test", "a_test.py", *flags, "--junit_xml", "/out/j.xml"])
    bundle = str(first / "models" / ".lockstep" / "failures" / "T.t-1")
    results = save("r.json", [Cell("f", "t", "b", Status.FAILED, rerun=rerun, bundle=bundle)])
    monkeypatch.chdir(first)
    page = open_report(results)
    assert shlex.split(commands(page)["Run the test again"])[3:] == [
        "--iree_compile=../build/iree-compile",
        "--iree_compile_flags=--a=../a.mlir --b=PATH_TO/b.mlir",
        "--test_env=LIBS=../x:../y",
        "--test_env=URL=tcp://localhost/path",
    ]
    assert "Replace PATH_TO/b.mlir" in page.inner_text("#detail .banner")
    assert page.inner_text("#run-from") == "Run these from the folder models of your checkout."
    assert page.input_value("#failures-folder") == ".lockstep/failures"
    page.fill("#failures-folder", "~/run 7/failures/")
    assert " ~/'run 7/failures/T.t-1' " in commands(page)["Run the call again"]
