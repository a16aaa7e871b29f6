import json

import pytest


@pytest.fixture
def check(cli):
    """`lockstep check --json`: its exit status, and for one function its result by backend."""

    def run(*arguments):
        code, output, errors = cli("check", *arguments, "--json", "--seed=0")
        assert code < 2, errors
        (results,) = json.loads(output)["functions"].values()
        return code, results

    return run
