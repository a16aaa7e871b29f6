import re


def test_the_readmes_example_is_the_one_that_the_tests_run(root):
    (shown,) = re.findall(r"```python\n(.*?)```", (root / "README.md").read_text(), re.DOTALL)
    assert (root / "examples" / "first_test.py").read_text().endswith(shown)
