import re

import pytest


def blocks(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_readmes_examples_are_the_ones_in_examples(root, python):
    plain, test_class = blocks(root / "README.md")
    assert (root / "examples" / "plain_api.py").read_text().endswith(plain)
    assert (root / "examples" / "first_test.py").read_text().endswith(test_class)
    code, output = python(root / "examples" / "plain_api.py")
    assert code == 0 and "Every backend agrees" in output


@pytest.mark.slow
def test_the_api_pages_examples_run(root, python, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(root / "docs" / "api.md")))
    code, output = python("page.py")
    assert code == 0 and "{'iree_interpreter': 'mismatch'}" in output, output
    assert "fail only together" in output and (tmp_path / "bug" / "bundle.json").exists()


@pytest.mark.slow
def test_the_jax_pages_example_prints_what_the_page_shows(root, python, tmp_path):
    page = root / "docs" / "jax.md"
    (tmp_path / "page.py").write_text(blocks(page)[0])
    shown = re.search(r"```\n(iree_llvmcpu.*?)```", page.read_text(), re.DOTALL)[1]
    _, output = python("page.py")
    assert all(part in output for part in shown.split("  ...\n")), output


def test_the_steps_of_a_call_name_real_functions(root):
    steps = (root / "docs" / "architecture.md").read_text().partition("## Decisions")[0]
    named = re.findall(r"`(?:\w+\.)?(\w+)`\]\(\.\./(harness/\S+\.py)\)", steps)
    assert len(named) >= 8
    for function, file in named:
        assert f"def {function}(" in (root / file).read_text()
