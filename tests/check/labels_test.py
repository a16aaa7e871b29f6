import pytest

from lockstep.check.labels import Labels
from lockstep.errors import UsageError


@pytest.mark.parametrize(
    "text",
    [
        "2\n0\n",
        "Export,2026-01-05\nfile,class\nb.png,0\na b.png,2\n",
        "Export,2026-01-05\nlabel\n2\n0\n",
        "Monthly report,\n,\nfile,class\nb.png,0\na b.png,2\n",
        "label\r\n2\r\n0",
        "2.000000000000000000e+00\n0.000000000000000000e+00\n",
        "file,class\nb.png,0\na b.png,2\n",
        'cats/a b.png;2\n"b";0\n\n',
        "Label,notes,File Name\n0,,b.png\n0.2e1,dark,a b.png\n",
        "a b.png 2\n# a comment\nb.png 0\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_labels_as_people_save_them(tmp_path, text, encoding):
    (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
    labels = Labels(tmp_path / "labels.csv", None)
    assert [labels.take(name, 1, 3)[0] for name in ("in/cats/a b.png", "in/b.png")] == [2, 0]
    labels.check_all_used()


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "holds no label"),
        ("file,label\n,2\n,0\n", "line 2 has"),
        ("NA\n1\n", "line 1 has 'NA'"),
        ("1\n#N/A\n", "line 2 has '#N/A'"),
        ("Export,2026\n1\n2\n", "If line 1 is a title"),
        ("Export,2026\nfile,class\na.png,2\n", "If line 1 is a title"),
        ("1\ncat\n", "line 2"),
        ("a.png,1\na.png,2\n", "labels a.png 2 times"),
        ("b.png,1\n", "no label for a.png"),
        ("3\n", "count from 0"),
    ],
)
def test_unclear_labels_are_refused(tmp_path, text, message):
    (tmp_path / "labels.txt").write_text(text)
    with pytest.raises(UsageError, match=message):
        Labels(tmp_path / "labels.txt", None).take("a.png", 1, 3)


def test_a_file_over_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("lockstep.check.labels.MAX_BYTES", 1 << 20)
    (tmp_path / "labels.txt").write_text("1\n" * (1 << 20))
    with pytest.raises(UsageError, match="larger than the limit of 1 MiB"):
        Labels(tmp_path / "labels.txt", None)


def test_a_name_matches_however_its_accents_are_stored():
    assert Labels({"caf\u00e9.png": 1}, None).take("in/cafe\u0301.png", 1, 3) == [1]


@pytest.mark.parametrize("names, wanted", [(["dog", "cat"], 1), (["10", "7"], 10)])
def test_folders_are_classes(tmp_path, names, wanted):
    for name in names:
        (tmp_path / name).mkdir()
    assert Labels("folders", tmp_path).take(f"{tmp_path}/{names[0]}/a.png", 1, 20) == [wanted]
