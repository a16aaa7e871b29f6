"""The files of `--results` and `--junit_xml`, and what is made of an undecided cell."""

import json
from xml.etree import ElementTree

from lockstep.record import results
from lockstep.record.results import Cell, Status
from lockstep.report.outputs import Outputs, to_junit_xml

WHY = "The referee ran out of time. Raise --referee_timeout."


def test_a_run_that_does_not_finish_loses_no_earlier_result(tmp_path):
    paths = {"results": tmp_path / "r.json", "junit_xml": tmp_path / "r.xml"}
    first = Outputs("first", paths)
    first.results.add([Cell("f", "t", "b", Status.PASSED)])
    first.save(complete=True)
    earlier = {path: path.read_text() for path in paths.values()}
    for _ in range(2):
        last = Outputs("interrupted", paths)
        stub = results.read(paths["results"])
        assert (stub.complete, stub.cells) == (False, {})
        assert "did not finish" in paths["junit_xml"].read_text()
        assert (tmp_path / stub.earlier_results).read_text() == earlier[paths["results"]]
        assert (tmp_path / "r.xml.before-unfinished-run").read_text() == earlier[paths["junit_xml"]]
    last.save(complete=True)
    assert {*tmp_path.iterdir()} == {*paths.values()}
    assert not results.read(paths["results"]).earlier_results


def test_junit_has_only_the_attributes_that_jenkins_allows(save):
    """They are those of junit-10.xsd, the schema of its xUnit plugin."""
    counts = {"name", "time", "tests", "failures", "errors"}
    allowed = {
        **{"testsuites": counts, "testsuite": {*counts, "skipped"}},
        **{tag: {"type", "message"} for tag in ("failure", "error", "skipped")},
        "testcase": {"name", "classname", "time"},
    }
    cells = [Cell("f", str(status), "b", status, error=WHY) for status in Status]
    root = ElementTree.fromstring(to_junit_xml(results.read(save("r.json", cells))))
    assert {node.tag: {*node.attrib} for node in root.iter()} == allowed
    assert [root[0].get(key) for key in ("tests", "failures", "errors", "skipped")] == [*"6113"]
    assert root.find(".//*[@name='undecided[b]']/error").get("message") == WHY


def test_undecided_cells_against_a_baseline(save, cli):
    def run(name, **statuses):
        return save(name, [Cell("f", t, "b", Status(s), error=WHY) for t, s in statuses.items()])

    old = run("old.json", a="passed", b="failed", c="undecided", d="undecided", e="undecided")
    new = run("new.json", a="undecided", b="undecided", c="undecided", d="passed", e="failed")
    changes = json.loads(cli("report", new, "--baseline", old, "--json")[1])
    kinds = "newly_undecided", "newly_passing", "newly_failing", "no_longer_run"
    assert ["".join(test for _, test, _ in changes[kind]) for kind in kinds] == ["ab", "d", "e", ""]
    markdown = cli("report", new, "--baseline", old)[1]
    assert all(part in markdown for part in ("Newly undecided (2)", "Still undecided (1)", WHY))
    assert "1 FAILED, 3 UNDECIDED, 1 passed" in cli("report", new)[1]


def test_no_known_failure_is_proposed_for_an_undecided_case(save, cli):
    from lockstep.corpus.ops import all_cases

    cell = Cell("f", f"T.{all_cases()[0].method}", "tflite", Status.UNDECIDED, error=WHY)
    code, output, _ = cli("ops", "--propose_failures", save("r.json", [cell]))
    assert (code, output) == (3, f"# {all_cases()[0].name} on tflite is undecided: {WHY}\n")


def test_pytest_refuses_to_write_results_over_a_test(python, tmp_path):
    (tmp_path / "a_test.py").write_text(text := "def test(): pass")
    assert python("-m", "pytest", "--results=a_test.py")[0] == 2
    assert (tmp_path / "a_test.py").read_text() == text
