import zipfile

import numpy as np
import pytest

from lockstep.arrays import Spec
from lockstep.check import input_files
from lockstep.errors import UsageError

SPECS = [Spec("x", "float32", (None, 2)), Spec('batch["ids"]', "int32", (None,))]
X, IDS = np.array([[0.5, 1.5]]), np.array([7])


def load(path, specs=SPECS):
    calls = input_files.read(path, [spec.name for spec in specs], allow_code=False)
    return [[(a.dtype.name, a.tolist()) for a in input_files.fit(c, specs, "f")] for c in calls]


def test_every_way_to_save_one_call_reads_the_same(tmp_path):
    np.savez(tmp_path / "named.npz", ids=IDS, x=X)
    np.savez(tmp_path / "unnamed.npz", X, IDS)
    np.savez(tmp_path / "mixed.npz", X[0], ids=7.0)
    (tmp_path / "windows.json").write_bytes(b'\xef\xbb\xbf{"x": [0.5, 1.5],\r\n"ids": [7]}\r\n')
    (tmp_path / "list.json").write_text("[[[0.5, 1.5]], [7]]")
    np.save(tmp_path / "ids.npy", IDS)
    np.save(tmp_path / "first.npy", np.asfortranarray(X.astype(">f8")))
    assert load(tmp_path) == [[("float32", [[0.5, 1.5]]), ("int32", [7])]] * 6


@pytest.mark.parametrize(
    "arrays, complaint",
    [
        ({"x": X, "idz": IDS}, "Unknown input 'idz'"),
        ({"x": X}, "has 1 inputs, but f takes"),
        (
            {"x": np.ones([1, 3]), "ids": IDS},
            r"wrong shape: it is f32\[1,3\], and must be f32\[\?,2\]",
        ),
        ({"x": X, "ids": [0.5]}, "it holds 0.5, which is no int32"),
        ({"x": X, "ids": [2**40]}, "which is no int32"),
        ({"x": X * 1e300, "ids": IDS}, "which is no float32"),
        ({"x": X, "ids": ["a"]}, "holds 'a', which is no int32"),
        ({"x": np.array([{}]), "ids": IDS}, "--allow_code"),
    ],
)
def test_a_misfit_is_named(tmp_path, arrays, complaint):
    np.savez(tmp_path / "in.npz", **arrays)
    with pytest.raises(UsageError, match=complaint):
        load(tmp_path / "in.npz")


def test_a_missing_axis_that_could_be_either_is_not_guessed(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(3))
    with pytest.raises(UsageError, match="first or the last"):
        load(tmp_path / "x.npy", [Spec("x", "float32", (None, None))])


@pytest.mark.parametrize(
    "text, dtype, complaint",
    [
        ('["a", null]', "string", "holds null, which is no string"),
        ('["a", 1]', "string", "holds 1, which is no string"),
        ('["a", {}]', "string", "holds {}, which is no string"),
        ('["\\ud800"]', "string", "holds broken text"),
        ("[1, null]", "float32", "holds null, which is no float32"),
        ('[1, "n/a"]', "float32", "holds 'n/a', which is no float32"),
        (f"[{-(2**63) - 1}]", "int64", "which is no int64"),
        (f"[{'9' * 5000}]", "float32", "digits. Shorten it"),
        ('{"x": [1], "x": [2]}', "float32", "gives the key 'x' twice"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_json_value_is_named(tmp_path, text, dtype, complaint):
    (tmp_path / "in.json").write_text(text)
    with pytest.raises(UsageError, match=rf"in\.json.*{complaint}"):
        load(tmp_path / "in.json", [Spec("x", dtype, (None,))])


@pytest.mark.parametrize(
    "text, values", [('["é", "a\\u0000"]', ["é".encode(), b"a\0"]), ("[]", [])]
)
def test_strings_are_read_unchanged(tmp_path, text, values):
    (tmp_path / "in.json").write_text(text, "utf-8")
    assert load(tmp_path / "in.json", [Spec("x", "string", (None,))]) == [[("object", values)]]


@pytest.mark.parametrize("count", [10**13, 10**30])
@pytest.mark.parametrize("name", ["x.npy", "x.npz"])
def test_a_header_that_claims_too_many_values(tmp_path, name, count):
    with (tmp_path / "x.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (count,)}
        np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.write(tmp_path / "x.npy", "x.npy")
    with pytest.raises(UsageError, match=rf"Cannot read .*{name}: .* Save it again"):
        load(tmp_path / name)
