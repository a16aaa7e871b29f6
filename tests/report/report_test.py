import json
from xml.etree import ElementTree

import pytest

from lockstep.record.results import Cell, Status

HOSTILE = "</script><script>alert(1)</script><img src=x onerror=alert(1)> | {data} \x1b[0m \udc80"

DRAWN_AT_REAL_WIDTH = """() => [...document.querySelectorAll(".plot svg")]
    .every((plot) => Math.abs(plot.viewBox.baseVal.width - plot.clientWidth) < 1)"""


def rows(page):
    return page.locator("#grid tr.test th").all_text_contents()


def test_a_real_failure_from_check(cli, open_report, root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results, model = tmp_path / "results.json", f"{root}/examples/disagreement_test.py:Energy"
    (tmp_path / "x.json").write_text('{"x": [3, 14, -2, 10]}')
    backends = "--target_backends=iree_interpreter,iree_llvmcpu"
    assert (
        cli("check", model, backends, "--inputs", tmp_path / "x.json", "--results", results)[0] == 1
    )
    page = open_report(results)
    assert page.locator("#grid .cell").all_text_contents() == ["mismatch", "passed"]
    assert "compiler 3." in page.inner_text("#totals")
    page.click(".cell.failed")
    assert "1 of 4 values differ" in page.inner_text("#message")
    assert page.locator("#histogram title").all_text_contents() == [
        "3 are equal",
        "1 is off by 1e2 to 1e3, which is too much",
    ]
    assert "row 0, column 1: 120" in page.locator("#heat-map title").all_text_contents()
    assert not page.locator("#located").count()

    command = page.locator(".command", has_text="Find the op").locator("pre").inner_text()
    assert cli(*command.split()[1:])[0] == 1
    open_report(results).click(".cell.failed")
    assert 'Abs "Abs" at ' in page.inner_text("#located")
    assert "return tf.abs(x * x)" in page.inner_text("#located")
    assert "Find the op" not in page.locator(".command span").all_text_contents()
    page.locator(".command button").first.click()
    page.get_by_text("Copied").wait_for()


def test_a_passing_cell_shows_how_sharp_its_verdict_was(cli, open_report, root, tmp_path):
    model, results = f"{root}/examples/first_test.py:Dense", tmp_path / "results.json"
    assert cli("check", model, "--results", results)[0] == 0
    page = open_report(results)
    page.click("#grid .cell")
    size, output = page.inner_text("#sharpness").split()
    assert output == "out" and 1e-8 < float(size) < 1e-5


def test_ten_thousand_cells_are_filtered_and_searched(save, open_report):
    def cell(test, backend):
        red = (test, backend) == (2499, "c")
        status, message = (Status.FAILED, "a needle") if red else (Status.PASSED, "")
        return Cell(f"{test // 50}_test.py", f"T.test_{test}", backend, status, message=message)

    page = open_report(save("big.json", [cell(t, b) for t in range(2500) for b in "abcd"]))
    assert page.inner_text("h1") == "Lockstep: 1 failed, 9,999 passed"
    assert (rows(page)[0], len(rows(page))) == ("T.test_2499", 500)
    page.fill("#search", "TEST_123")
    assert page.inner_text("#count") == "44 of 10,000 results, in 11 of 2,500 tests"
    page.fill("#search", "needle")
    assert rows(page) == ["T.test_2499"]
    page.fill("#search", "")
    page.select_option("#status", "failed")
    assert rows(page) == ["T.test_2499"]
    page.select_option("#backend", "a")
    assert rows(page) == []
    page.click("#clear")
    assert len(rows(page)) == 500


def test_users_text_stays_text(save, open_report, cli, tmp_path):
    cells = [
        Cell(HOSTILE, "<script>", HOSTILE, Status.FAILED, HOSTILE, HOSTILE, rerun=HOSTILE),
        Cell("a_test.py", "<b>", "tf", Status.SKIPPED, message=HOSTILE),
    ]
    xml, markdown = tmp_path / "junit.xml", tmp_path / "summary.md"
    page = open_report(save("r.json", cells), "--junit_xml", xml, "--markdown", markdown)
    assert rows(page) == ["<script>", "<b>"]
    page.click(".cell.failed")
    page.reload()
    assert page.inner_text("#message").startswith(HOSTILE[:60])
    assert not page.locator("img").count()
    assert ElementTree.parse(xml).find(".//failure").text.startswith(HOSTILE[:60])
    assert "<" not in markdown.read_text()
    (row,) = (line for line in markdown.read_text().splitlines() if "| &#60;script&#62; |" in line)
    assert row.count("|") == 6


def test_what_changed_since_a_baseline(save, open_report, cli):
    def run(name, **statuses):
        return save(name, [Cell("f", test, "b", Status(s)) for test, s in statuses.items()])

    was = {"broke": "passed", "fixed": "failed", "same": "failed", "hid": "failed"}
    now = {"broke": "failed", "fixed": "passed", "same": "failed", "hid": "skipped"}
    old = run("old.json", **was, gone="passed", skipped="skipped", cut="incomplete")
    new = run("new.json", **now, new="failed", skipped="failed", cut="failed")
    changes = json.loads(cli("report", new, "--baseline", old, "--json")[1])
    kinds = "newly_failing", "failing_not_in_baseline", "newly_passing", "no_longer_run"
    assert [[test for _, test, _ in changes[kind]] for kind in kinds] == [
        ["broke"],
        ["cut", "new", "skipped"],
        ["fixed"],
        ["gone", "hid"],
    ]
    markdown = cli("report", new, "--baseline", old)[1]
    for part in "Newly failing (1)", "not run in the baseline (3)", "Still failing (1)", "old.json":
        assert part in markdown
    page = open_report(new, "--baseline", old)
    assert "old.json, started 20" in page.inner_text("#baseline")
    page.fill("#search", "broke")
    page.get_by_text("1 newly passing").click()
    assert (rows(page), page.input_value("#search")) == (["fixed"], "")


def test_an_undecided_result_is_no_pass_and_says_why(save, open_report):
    why = "The referee ran out of time. Raise --referee_timeout."
    cells = [Cell("f", "a", "b", Status.PASSED), Cell("f", "z", "b", Status.UNDECIDED, error=why)]
    page = open_report(save("r.json", cells))
    assert page.inner_text("h1.bad") == "Lockstep: 1 undecided, 1 passed"
    assert rows(page) == ["z", "a"]
    page.click(".cell.undecided")
    assert page.inner_text("#error") == why
    assert page.inner_text("#facts") == "f · b · undecided", "No time was recorded."


def test_a_killed_run_says_so_in_its_title(save, open_report, cli):
    results = save("r.json", [Cell("f", "t", "b", Status.PASSED)], complete=False)
    page = open_report(results, "--baseline", results)
    assert page.title() == page.inner_text("h1.bad") == "Lockstep (did not finish): 1 passed"
    assert page.inner_text("#baseline").endswith("(did not finish)")
    assert cli("report", results)[1].startswith("## Lockstep (did not finish): 1 passed")


def test_an_expected_failure_shows_its_stage_and_error(save, open_report, tmp_path):
    facts = {"error": "no kernel for Sum", "signature": {"op": "Sum", "values": [float("nan")]}}
    cell = Cell("f", "t", "tflite", Status.EXPECTED, "compile", "A known bug.", **facts)
    page = open_report(save("r.json", [cell]), "--junit_xml", tmp_path / "junit.xml")
    page.fill("#search", "kernel")
    page.get_by_text("expected: compile").click()
    assert "expected to fail: compile" in page.inner_text("#facts")
    assert page.inner_text("#error") == "no kernel for Sum"
    assert page.inner_text("#message") == "A known bug."
    assert page.locator("#detail td").all_text_contents() == ["op", "Sum", "values", '["NaN"]']
    skipped = ElementTree.parse(tmp_path / "junit.xml").find(".//skipped")
    assert skipped.get("type") == "expected"
    assert skipped.text == "A known bug.\ncompile: no kernel for Sum"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{", "not valid JSON"),
        ("[]", "no format_version"),
        ('{"format_version": 99}', "Upgrade Lockstep"),
        ('{"format_version": 1}', "it lacks 'cells'"),
        ('{"format_version": 1, "cells": [{"file": 3}]}', "a cell's file is 3"),
    ],
)
def test_a_bad_results_file(cli, tmp_path, text, expected):
    (tmp_path / "r.json").write_text(text)
    code, _, errors = cli("report", tmp_path / "r.json")
    assert (code, expected in errors) == (2, True), errors


@pytest.mark.slow
def test_the_gate_has_a_section_with_a_plot(cli, open_report, tmp_path):
    sides = "--baseline=iree_interpreter", "--candidate=iree_llvmcpu", "--ops=bias_add,fill"
    cli("gate", *sides, "--seconds=0", "--retries=0", "--results", tmp_path / "gate.json")
    page = open_report(tmp_path / "gate.json")
    (plotted,) = page.locator("#gate-plot g > title").all_text_contents()
    assert plotted.startswith("bias_add: ")
    assert "Warning: fill has no benchmark" in page.inner_text("#gate")
    assert "bias_add/float32/odd" in rows(page)


@pytest.mark.parametrize("width", [390, 1440])
def test_the_gate_shows_a_huge_ratio_on_its_axis(save, open_report, tmp_path, width):
    def benchmark(op, ratio):
        times = {"baseline_seconds": 1e-3, "candidate_seconds": ratio * 1e-3, "attempts": [ratio]}
        words = {"results": "1 agree", "note": "", "verdict": "slower" if ratio > 1.05 else "ok"}
        return {
            "op": op,
            "ratio": ratio,
            "interval": [ratio / 1.01, ratio * 1.01],
            **times,
            **words,
        }

    untimed = {"op": "fill", "results": "1 agree", "note": "", "verdict": "not timed"}
    ratios = {"add": 1.02, "exp": 0.01, "matmul": 1653.9}
    gate = {
        **{"baseline": "a", "candidate": "b", "headline": "gate fails", "exit_status": 1},
        **{"threshold": 0.05, "picked": ["Warning.cc changed"], "warnings": ["Same compiler."]},
        "benchmarks": [untimed, *(benchmark(*pair) for pair in ratios.items())],
    }
    junit, markdown = tmp_path / "junit.xml", tmp_path / "summary.md"
    files = "--junit_xml", junit, "--markdown", markdown
    page = open_report(save("gate.json", [], gate=gate), *files, width=width)
    page.wait_for_function(DRAWN_AT_REAL_WIDTH)
    times = "\N{MULTIPLICATION SIGN}"
    assert page.locator("#gate-plot g > title").all_text_contents() == [
        f"matmul: 1,654{times}, slower",
        "add: +2.0%, ok",
        f"exp: 0.01{times}, ok",
    ]
    names = page.locator("#gate td:first-child").all_text_contents()
    assert names == ["matmul", "add", "exp", "fill"]
    assert all(f"1,654{times}" in path.read_text("utf-8") for path in (junit, markdown))
    ticks, dots = (
        [float(node.get_attribute(name)) for node in page.locator(f"#gate-plot {kind}").all()]
        for kind, name in ((".tick", "x"), ("circle", "cx"))
    )
    assert min(ticks) <= min(dots) and max(dots) <= max(ticks) < width
    assert page.locator("#gate .banner").all_text_contents() == ["Warning: Same compiler."]
    assert "Warning.cc changed" in page.inner_text("#gate")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.wait_for_selector(f"#gate .table{'.wraps' if width == 390 else ':not(.wraps)'}")
    verdict = page.get_by_role("cell", name="SLOWER").bounding_box()
    assert verdict["x"] + verdict["width"] <= width
    interval, dot = (page.locator(f"#gate-plot {k}").last for k in (".interval", "circle"))
    assert interval.bounding_box()["height"] > 1.5 * dot.bounding_box()["height"]
