"""The campaign's folder, and the grouping of findings. Nothing here runs a program."""

import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lockstep.archives import pack
from lockstep.errors import UsageError
from lockstep.fuzz import campaign as campaigns
from lockstep.fuzz import summary
from lockstep.fuzz.campaign import Campaign, Stream
from lockstep.fuzz.findings import Finding, key_of, known_bugs
from lockstep.fuzz.steering import Experience
from lockstep.outcome import Signature, Stage


@pytest.fixture
def campaign(tmp_path):
    with campaigns.opened(tmp_path / "out", 3, "") as opened:
        opened.streams = {name: Stream("1", Experience()) for name in ("a", "b")}
        opened.save()
        yield opened


def record(campaign, index, key="", ops=("Abs",), backend="a", size=10):
    answer, archive = {"result": "failed" if key else "agreed"}, b""
    if key:
        finding = Finding(f"x | mismatch | {key}", backend, "mismatch", index, [*ops])
        (file := campaign.folder.parent / "0" / "program.py").parent.mkdir(exist_ok=True)
        file.write_text(str(index) * size)
        answer["findings"], archive = [dataclasses.asdict(finding)], pack([file], file.parents[1])
    return campaign.record(backend, index, answer, archive)


def test_the_smallest_of_a_group_is_kept_and_all_are_counted(campaign):
    assert record(campaign, 0, "k", ["Abs", "Mul", "Neg"])
    assert not record(campaign, 1, "k", ["Abs"])
    assert not record(campaign, 2, "k", ["Abs", "Mul"], backend="b")
    (finding,) = Campaign.read(campaign.folder).listed()
    assert (finding.ops, finding.seen) == (["Abs"], {"a": 2, "b": 1})
    (bundle,) = (campaign.folder / "findings").iterdir()
    assert (bundle, (bundle / "program.py").read_text()[0]) == (
        campaign.folder / finding.bundle,
        "1",
    )


def test_an_undecided_program_has_its_own_column_and_keeps_its_reason(campaign):
    record(campaign, 0)
    campaign.record("a", 1, {"result": "undecided", "why": "No time.", "source": "v0 = a0"}, b"")
    from_journal = Campaign.read(campaign.folder)
    campaign.save()
    for read in (from_journal, Campaign.read(campaign.folder)):
        facts = summary.to_json(read)
        assert [facts["backends"]["a"][key] for key in ("agreed", "undecided")] == [1, 1]
        assert (facts["findings"], facts["undecided"][0]["source"]) == ([], "v0 = a0")
        assert "Undecided: program 1 of a: No time." in summary.lines(read)


def test_a_campaign_of_version_1_opens(campaign):
    record(campaign, 0, "k")
    campaign.save()
    data = json.loads((state := campaign.folder / campaigns.FILE_NAME).read_text())
    del data["undecided"]
    state.write_text(json.dumps({**data, "format_version": 1}))
    read = Campaign.read(campaign.folder)
    assert (read.programs, len(read.findings), read.undecided) == (1, 1, [])


def test_a_journal_that_is_cut_anywhere_loses_only_its_unfinished_line(campaign):
    for index in range(3):
        record(campaign, index, f"k{index}")
    whole = (journal := campaign.folder / campaigns.JOURNAL).read_text()
    for end in (*range(0, len(whole), 97), len(whole) - 1, len(whole)):
        journal.write_text(whole[:end])
        read = Campaign.read(campaign.folder)
        assert read.programs == len(read.findings) == whole[:end].count("\n")


def test_a_kill_between_the_state_and_the_journal_counts_nothing_twice(campaign):
    record(campaign, 0, "k")
    lines = (campaign.folder / campaigns.JOURNAL).read_text()
    campaign.save()
    (campaign.folder / campaigns.JOURNAL).write_text(lines)
    assert [f.seen for f in Campaign.read(campaign.folder).listed()] == [{"a": 1}]


def test_a_campaign_goes_on_after_a_line_that_was_cut_short(tmp_path):
    with campaigns.opened(tmp_path / "out", 0, "") as campaign:
        campaign.streams["a"] = Stream("1", Experience())
        campaign.save()
        record(campaign, 0)
    with (campaign.folder / campaigns.JOURNAL).open("a") as journal:
        journal.write('{"backend": "a", "ind')
    with campaigns.opened(tmp_path / "out", None, "") as campaign:
        record(campaign, 1)
    assert Campaign.read(campaign.folder).programs == 2


def test_past_the_size_limit_findings_are_counted_and_have_no_bundle(campaign):
    campaign.limit = 150
    for index in range(3):
        record(campaign, index, f"k{index}", size=60)
    assert [bool(finding.bundle) for finding in campaign.listed()] == [True, True, False]
    assert len(list((campaign.folder / "findings").iterdir())) == 2


def test_a_baseline_excuses_a_finding_only_on_the_backends_that_had_it(campaign, tmp_path):
    record(campaign, 0, "k")
    nights = [Campaign(tmp_path, 0), Campaign(tmp_path, 0)]
    nights[0].inherit(campaign)
    nights[1].inherit(nights[0])  # The first night did not meet it.
    (finding,) = campaign.listed()
    assert not nights[1].is_new(finding)
    assert nights[1].is_new(dataclasses.replace(finding, seen={"a": 1, "b": 1}))


@given(st.permutations(range(6)))
def test_what_steers_a_program_does_not_depend_on_the_order_of_answers(order):
    streams = [Stream("", Experience()) for _ in range(2)]
    for stream, indices in zip(streams, (range(6), order), strict=True):
        for index in indices:
            stream.add(index, [[f"pair:{index - 1}>x"], [f"pair:{index}>x"]])
    assert streams[0].experience_for(9) == streams[1].experience_for(9) != Experience()
    assert streams[1].experience_for(13) is None


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: json.dumps({**data, "format_version": 3}), "format"),
        (lambda data: json.dumps({**data, "findings": [{}]}), "is damaged"),
        (lambda data: json.dumps(data)[:99], "campaign.json"),
    ],
)
def test_a_damaged_folder_is_refused(campaign, change, words):
    state = campaign.folder / campaigns.FILE_NAME
    state.write_text(change(json.loads(state.read_text())))
    with pytest.raises(UsageError, match=words):
        Campaign.read(campaign.folder)


def test_folders_that_cannot_be_used(campaign, cli, tmp_path):
    def refusal(*arguments):
        code, _, errors = cli("fuzz", "--target_backends=iree_interpreter", *arguments)
        assert code == 2
        return errors

    assert "Another campaign is running" in refusal("--out", campaign.folder)
    assert "has other files in it" in refusal("--out", tmp_path)
    assert "is no campaign" in refusal("--baseline", tmp_path)
    with campaigns.opened(tmp_path / "other", 3, ""):
        pass
    assert "--seed=3" in refusal("--out", tmp_path / "other", "--seed=4")
    assert "no model or bundle at" in refusal(tmp_path / "missing")


def test_which_failures_are_one_finding():
    wrong = Signature(Stage.MISMATCH, "b", "value")
    crash = Signature(Stage.CRASH, "b", signal="SIGSEGV", compiler_pass="Tile")
    assert key_of("c", wrong, ["Max", "Neg"], "int") == key_of("c", wrong, ["Neg", "Min"], "int")
    assert key_of("c", wrong, ["Max"], "int") != key_of("c", wrong, ["Max"], "float")
    assert key_of("c", wrong, ["Max"], "int") != key_of("c", wrong, ["Max", "Neg"], "int")
    assert key_of("c", crash, ["Max"], "int") == key_of("c", crash, ["Neg"], "float")


def test_each_known_finding_is_a_case_of_the_bugs_page(root):
    page = (root / "docs/evidence/bugs.md").read_text()
    assert known_bugs()
    assert [entry["bug"] for entry in known_bugs().values() if entry["bug"] not in page] == []
