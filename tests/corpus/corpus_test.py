import fnmatch
import tomllib

import numpy as np

from lockstep import tf_test_utils
from lockstep.corpus import known, ops
from lockstep.corpus.calls import inputs_of
from lockstep.record.results import Cell, Results, Status
from lockstep.run_state import run_state


def test_every_op_has_a_name_of_its_own_and_inputs_for_each_case():
    listed = [name for family in ops.read_data("ops.toml")["family"] for name in family["ops"]]
    assert len(listed) == len(set(map(ops.plain, listed))) >= 200
    assert {op.name for op in ops.named("quick")} == set(ops.read_data("ops.toml")["quick"])
    assert {op.group for op in ops.named("quick")} == {op.group for op in ops.named("all")}
    cases = ops.all_cases()
    assert len({case.method for case in cases}) == len(cases)
    assert all(len(inputs_of(case)) == len(case.op.inputs) > 0 for case in cases)


def test_edge_values_meet_in_every_pair():
    (case,) = (case for case in ops.find("add").cases if case.edge == "nonfinite")
    x, y = (map(str, value.reshape(-1)) for value in inputs_of(case))
    assert len(set(zip(x, y, strict=True))) == 36
    (case,) = (case for case in ops.find("matmul").cases if case.edge == "one_nan")
    assert [np.isnan(value).sum() for value in inputs_of(case)] == [1, 0]


def test_each_known_failure_names_real_cases_once_and_says_why(root):
    names, seen = [case.name for case in ops.all_cases()], set()
    bugs = (root / "docs/evidence/bugs.md").read_text()
    for entry in known.entries():
        assert entry.kind in known.KINDS
        assert entry.reason != known.UNEXPLAINED
        for pattern in entry.cases:
            own = {(name, b) for name in fnmatch.filter(names, pattern) for b in entry.backends}
            assert own, pattern
            assert not own & seen, pattern
            seen |= own
            assert entry.kind != known.BUG or f"`{pattern.partition('/')[0]}`" in bugs, pattern


def test_the_scoreboard_in_the_docs_is_current(root):
    assert (root / "docs/evidence/scoreboard.md").read_text() == known.to_markdown()


def test_full_tests_adds_the_rest_of_the_corpus():
    def tests():
        cls = type("Ops", (tf_test_utils.OpCorpusTestCase,), {})
        return sum(name.startswith("test_") for name in vars(cls))

    quick = tests()
    run_state.flags = {"full_tests": True}
    assert 0 < quick < tests() == len(ops.all_cases())


def test_entries_are_proposed_for_new_failures(cli, tmp_path):
    def cell(case, backend, stage, error=""):
        return Cell(
            "ops_test.py", f"OpsTest.{case.method}", backend, Status.FAILED, stage, error=error
        )

    results, said = Results("lockstep test"), "no kernel: %0 = add"
    results.add(cell(case, "mine", "compile", said) for case in ops.find("tile").cases)
    results.add([cell(ops.find("add").cases[0], "mine", "mismatch")])
    results.add([cell(ops.find("exp").cases[0], "tflite", "unexpected pass")])
    results.write(tmp_path / "results.json")
    text = cli("ops", "--propose_failures", tmp_path / "results.json")[1]
    assert [list(entry.values()) for entry in tomllib.loads(text)["failure"]] == [
        [["mine"], "compile", "unsupported", "no kernel", ["tile/*"]],
        [["mine"], "mismatch", "bug", known.UNEXPLAINED, ["add/float32/odd"]],
    ]
    assert "# exp/float32/odd on tflite: unexpected pass" in text
