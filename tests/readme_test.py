import re
import shlex

import pytest


def blocks(path):
    return re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """Each relative link of a page, as the file that it names and its anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path if path else page).resolve(), anchor


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_and_every_page_that_the_source_names_exists(root):
    found = [
        (page, target, anchor)
        for page in [*root.glob("*.md"), *root.glob("docs/**/*.md")]
        for target, anchor in links(page)
    ]
    for folder in ("harness", "e2e", "examples", "benchmarks"):
        for file in (root / folder).rglob("*"):
            if file.suffix in {".py", ".toml", ".bzl", ".bazel", ".js", ".html", ".md", ".sh"}:
                named = re.findall(r"\b(docs/[\w/-]+\.md)(?:#([\w-]+))?", file.read_text())
                found += [(file, root / path, anchor) for path, anchor in named]
    assert {source.suffix for source, _, _ in found} >= {".md", ".py"}
    broken = [
        f"{source}: {target}#{anchor}"
        for source, target, anchor in found
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_index_lists_every_page(root):
    listed = {target for target, _ in links(root / "docs/README.md")}
    assert {page.resolve() for page in root.glob("docs/*/*.md")} <= listed


@pytest.mark.slow
def test_the_readmes_examples_are_the_ones_in_examples(root, python):
    plain, test_class, of_torch = blocks(root / "README.md")
    assert (root / "examples" / "plain_api.py").read_text().endswith(plain)
    assert (root / "examples" / "first_test.py").read_text().endswith(test_class)
    code, output = python(root / "examples" / "plain_api.py")
    assert code == 0 and "Every backend agrees" in output
    assert (root / "examples" / "torch_module.py").read_text().endswith(of_torch)
    code, output = python(root / "examples" / "torch_module.py")
    assert code == 0, output


@pytest.mark.slow
def test_the_api_pages_examples_run(root, python, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(root / "docs/reference/api.md")))
    code, output = python("page.py")
    assert code == 0 and "{'iree_interpreter': 'mismatch'}" in output, output
    assert "fail only together" in output and (tmp_path / "bug" / "bundle.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jax", "pytorch"])
def test_a_pages_example_prints_what_the_page_shows(root, python, tmp_path, name):
    page = root / f"docs/guides/{name}.md"
    (tmp_path / "page.py").write_text("\n".join(blocks(page)))
    shown = re.search(r"```\n(\w+ \(mismatch.*?)```", page.read_text(), re.DOTALL)[1]
    _, output = python("page.py")
    assert "Traceback" not in output, output
    assert all(part in output for part in shown.split("  ...\n")), output


@pytest.mark.slow
def test_the_plugin_pages_backend_runs(root, python, tmp_path):
    page = root / "docs/guides/backend-plugin.md"
    (tmp_path / "my_backend.py").write_text(blocks(page)[0])
    config = re.search(r"```toml\n(.*?)```", page.read_text(), re.DOTALL)[1]
    (tmp_path / "lockstep.toml").write_text(config)
    (tmp_path / "first_test.py").write_text((root / "examples/first_test.py").read_text())
    code, output = python("first_test.py", "--target_backends=mine")
    assert code == 0 and re.search(r"mine +1 call compared, 1 agreed", output), output


def test_one_call_goes_through_at_most_eight_files(root):
    page = (root / "docs/contributing/architecture.md").read_text()
    steps = page.partition("## One call")[2].partition("## Decisions")[0]
    assert 1 < len(set(re.findall(r"harness/\S+?\.py", steps))) <= 8


@pytest.mark.slow
def test_the_onnx_pages_commands_do_what_it_says(root, python, tmp_path):
    page = root / "docs/guides/onnx.md"
    text, printed = page.read_text(), ""
    for line in "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines():
        tool, *words = shlex.split(line, comments=True)
        words = [str(next(tmp_path.glob(word))) if "*" in word else word for word in words]
        words = [root / word if word.startswith("examples/") else word for word in words]
        start = ["-m", tool] if tool == "lockstep" else []
        code, output = python(*start, *words, LOCKSTEP_ARTIFACTS_DIR=tmp_path / ".lockstep")
        assert code == line.endswith("# exits 1"), output
        printed += output
    shown = re.findall(r"\n```\n(  .*?)\n```", text, re.DOTALL)
    assert len(shown) == 3 and all(part in printed for part in shown), printed
    assert python("-c", blocks(page)[0])[0] == 0
