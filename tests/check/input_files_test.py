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
        ({"x": X, "ids": ["a"]}, "wrong dtype"),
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
