"""The page of a campaign."""

import pytest

from lockstep.fuzz import summary
from lockstep.fuzz.campaign import Campaign, Stream
from lockstep.fuzz.findings import Finding
from lockstep.fuzz.steering import Experience


@pytest.fixture
def page(tmp_path, open_report):
    campaign = Campaign(tmp_path, 0, streams={name: Stream("1", Experience()) for name in "ab"})
    campaign.streams["a"].counts.update(refused=1, failed=1)
    reduced = {"reduced/report.md": "# a: compile", "reduced/reduced_test.py": "the small case"}
    for stage, ops, files in (
        ("compile", ["Abs"], {**reduced, "reduced/reproduce.sh": ""}),
        ("mismatch", [], {}),
    ):
        finding = Finding(f"x | {stage} | y", "a", stage, 0, ops, bundle=f"findings/{stage}")
        campaign.findings[finding.key], finding.seen = finding, {"a": 1}
        for name, text in {"program.py": "v0 = tf.abs(a0)", **files}.items():
            (path := tmp_path / finding.bundle / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    summary.write_page(campaign, "lockstep fuzz", complete=True)
    return open_report(tmp_path / "results.json")


def test_the_cards_and_the_table_agree(page):
    assert page.locator(".card .count").all_text_contents() == ["2 new findings"]
    assert page.locator("#campaign td[data-column='new findings']").all_text_contents() == [
        "2",
        "0",
    ]
    assert page.locator("#grid .file").all_text_contents() == ["wrong result", "unsupported"]


def test_a_finding_shows_its_reduced_case_or_else_its_program(page, tmp_path):
    page.get_by_role("button", name="new: compile").click()
    assert page.inner_text("#reduced") == "the small case"
    folder = tmp_path / "findings" / "compile" / "reduced"
    commands = page.locator(".command pre").all_text_contents()
    assert commands[:2] == [f"python {folder}/reduced_test.py", f"sh {folder}/reproduce.sh"]
    assert not any(text in page.inner_text("#detail") for text in ("lockstep reduce", "tf.abs"))
    page.get_by_role("button", name="new: mismatch").click()
    assert page.inner_text("#program") == "v0 = tf.abs(a0)"
