import json

import pytest


@pytest.fixture
def check_json(cli):
    """Runs `lockstep check`. Returns its exit status and its JSON."""

    def run(*arguments):
        code, output, errors = cli("check", *arguments, "--json", "--seed=1")
        assert code != 2, errors
        return code, json.loads(output)

    return run
