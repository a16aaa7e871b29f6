import json
from xml.etree import ElementTree

import numpy as np
import pytest

from lockstep.compare.picture import picture
from lockstep.record.results import Cell, Results, Status

HOSTILE = "</script><script>alert(1)</script><img src=x onerror=alert(1)> | {data} \x1b[0m \udc80"


@pytest.fixture
def save(tmp_path):
    def run(name, cells):
        results = Results("lockstep test", complete=True)
        results.add(cells)
        results.write(tmp_path / name)
        return tmp_path / name

    return run


def rows(page):
    return page.locator("#grid tr.test th").all_text_contents()


def test_a_real_failure_from_check(cli, open_report, root, tmp_path):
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
        "1 are off by 1e2 to 1e3",
    ]
    assert "row 0, column 1: 120" in page.locator("#heat-map title").all_text_contents()
    assert not page.locator("#located").count()

    command = page.locator(".command", has_text="Find the op").locator("pre").inner_text()
    assert cli(*command.split()[1:])[0] == 1
    open_report(results).click(".cell.failed")
    assert 'Abs "Abs" at ' in page.inner_text("#located")
    assert "return tf.abs(x * x)" in page.inner_text("#located")
    page.get_by_text("Copy").first.click()
    page.get_by_text("Copied").wait_for()


def test_ten_thousand_cells_are_filtered_and_searched(save, open_report):
    def cell(test, backend):
        red = (test, backend) == (2499, "c")
        status, message = (Status.FAILED, "a needle") if red else (Status.PASSED, "")
        return Cell(f"{test // 50}_test.py", f"T.test_{test}", backend, status, message=message)

    page = open_report(save("big.json", [cell(t, b) for t in range(2500) for b in "abcd"]))
    assert page.inner_text("h1") == "Lockstep: 1 failed, 9,999 passed"
    assert (rows(page)[0], len(rows(page))) == ("T.test_2499", 500)
    page.fill("#search", "TEST_123")
    assert page.inner_text("#count") == "11 of 2,500 tests"
    page.fill("#search", "needle")
    assert rows(page) == ["T.test_2499"]
    page.fill("#search", "")
    page.select_option("#status", "failed")
    assert rows(page) == ["T.test_2499"]
    page.select_option("#backend", "a")
    assert rows(page) == []


def test_users_text_stays_text(save, open_report, cli, tmp_path):
    cells = [
        Cell(HOSTILE, "<script>", HOSTILE, Status.FAILED, HOSTILE, HOSTILE, rerun=HOSTILE),
        Cell("a_test.py", "<b>", "tf", Status.SKIPPED, message=HOSTILE),
    ]
    xml, markdown = tmp_path / "junit.xml", tmp_path / "summary.md"
    page = open_report(save("r.json", cells), "--junit_xml", xml, "--markdown", markdown)
    assert rows(page) == ["<script>", "<b>"]
    page.click(".cell.failed")
    assert page.inner_text("#message").startswith(HOSTILE[:60])
    assert not page.locator("img").count()
    assert ElementTree.parse(xml).find(".//failure").text.startswith(HOSTILE[:60])
    assert "<" not in markdown.read_text()
    (row,) = (line for line in markdown.read_text().splitlines() if "| &#60;script&#62; |" in line)
    assert row.count("|") == 6


def test_what_changed_since_a_baseline(save, open_report, cli):
    def run(name, **statuses):
        return save(name, [Cell("f", test, "b", Status(s)) for test, s in statuses.items()])

    old = run(
        "old.json", broke="passed", fixed="failed", same="failed", hid="failed", gone="passed"
    )
    new = run(
        "new.json", broke="failed", fixed="passed", same="failed", hid="skipped", new="failed"
    )
    changes = json.loads(cli("report", new, "--baseline", old, "--json")[1])
    kinds = "newly_failing", "newly_passing", "no_longer_run"
    assert [[test for _, test, _ in changes[kind]] for kind in kinds] == [
        ["broke", "new"],
        ["fixed"],
        ["gone", "hid"],
    ]
    assert "### Newly failing (2)" in cli("report", new, "--baseline", old)[1]
    page = open_report(new, "--baseline", old)
    page.get_by_text("1 newly passing").click()
    assert rows(page) == ["fixed"]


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


def test_the_picture_keeps_one_wrong_value_among_a_million():
    expected = np.ones([1000, 1000], np.float32)
    actual = expected.copy()
    actual[999, 0], actual[0, 999] = 1.5, np.nan
    drawn = picture("out", expected, actual)
    assert (drawn["equal"], drawn["misplaced"], drawn["decades"]) == (10**6 - 2, 1, [[-1, 1]])
    assert (drawn["heat"][-1][0], drawn["heat"][0][-1]) == (0.5, None)
    assert sum(value != 0 for row in drawn["heat"] for value in row) == 2


def test_the_gate_has_a_section_with_a_plot(cli, open_report, tmp_path):
    sides = "--baseline=iree_interpreter", "--candidate=iree_llvmcpu", "--ops=bias_add,fill"
    cli("gate", *sides, "--seconds=0", "--retries=0", "--results", tmp_path / "gate.json")
    page = open_report(tmp_path / "gate.json")
    (plotted,) = page.locator("#gate-plot g > title").all_text_contents()
    assert plotted.startswith("bias_add: ")
    assert "Warning: fill has no benchmark" in page.inner_text("#gate")
    assert "bias_add/float32/odd" in rows(page)
