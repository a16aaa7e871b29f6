"""What becomes of one program, on a backend that is 0.1% off when its input starts with 13."""

import numpy as np
import pytest

from lockstep.engine.runners import Runners
from lockstep.fuzz.job import _Run
from lockstep.fuzz.programs import Program, Statement
from lockstep.fuzz.steering import Experience
from lockstep.settings import resolve


@pytest.mark.parametrize(
    "first, outputs, result",
    [(1, ["v0"], "agreed"), (13, ["v0"], "undecided"), (1, [], "invalid")],
)
def test_only_a_judged_program_agrees(root, tmp_path, first, outputs, result):
    statement = Statement("a0 * 2", {"v0": (2,)}, ("multiply",), ("op:multiply",))
    program = Program({"a0": np.float32([first, 2])}, [statement], outputs)
    settings = resolve({"referee_timeout": 1e-9}, root / "tests")
    runners = Runners(settings, ["scales"])
    run = _Run({"backend": "scales"}, runners, tmp_path)
    run.answer["seconds"] = {}
    run.judge(program, runners, Experience())
    assert (run.answer["result"], run.answer["findings"]) == (result, [])
    assert bool(run.answer["agreed"]) == (result == "agreed")
    assert ("--referee_timeout" in run.answer.get("why", "")) == (result == "undecided")
