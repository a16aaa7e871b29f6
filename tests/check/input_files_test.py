import zipfile

import numpy as np
import pytest
import soundfile
from PIL import Image

from lockstep.arrays import Spec
from lockstep.check import input_files
from lockstep.check.datasets import Dataset
from lockstep.check.request import CheckRequest
from lockstep.errors import UsageError

SPECS = [Spec("x", "float32", (None, 2)), Spec('batch["ids"]', "int32", (None,))]
X, IDS = np.array([[0.5, 1.5]]), np.array([7])


def load(path, specs=SPECS, **flags):
    calls = Dataset(CheckRequest("", inputs=path, **flags), False).stream(specs, {}).calls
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


PAIR = [Spec("x", "float32", (None, 2))]


@pytest.mark.parametrize(
    "text, flags",
    [
        ("0.5,1.5\n2,-3\n", {}),
        ("\ufeffa,b\r\n0.5,1.5\r\n\r\n2,-3\r\n,\r\n", {}),
        ("Readings\nsep a;sep b\n0,5;1,5\n2;\N{MINUS SIGN}3", {}),
        ("sep=;\n0,5;1,5;\n2;-3;", {}),
        (',0,1\n0,"0.5", 1.5\n1,2,-3\n', {}),
        ("# a,b\n5.0e-01,1.5e+00\n# note\n2,-3\n", {}),
        ("0.5 1.5\n2  -3\n", {}),
        ("Export,2026-01-05\na,b\n0.5,1.5\n2,-3\n", {}),
        ("Export; all | day\n\na,b\n0.5,1.5\n2,-3\n", {}),
        ("Export,2026-01-05\nid,x_0,x_1\n7,0.5,1.5\n8,2,-3\n", {}),
        ("# 9,9\n####\n0.5,1.5\n#8,8\n2,-3\n", {}),
        ("Al,Smith,0.5,1.5\nBo,Jones,2,-3\n", {"columns": "3,4"}),
        ("name,2025,2026\nAl,0.5,1.5\nBo,2,-3\n", {"columns": "2025,2026"}),
        ("0,1,label\n0.5,1.5,1\n2,-3,0\n", {"columns": "0,1"}),
        ("x_0\tx_1\tlabel\n0.5\t1.5\tcat\n2\t-3\tdog\n", {}),
        ("name,Top speed,age\nAl,1.5,0.5\nBo,-3,2\n", {"columns": "age, top speed"}),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_every_way_to_save_a_table_reads_the_same(tmp_path, text, flags, encoding):
    (tmp_path / "in.csv").write_bytes(
        text.removeprefix("\ufeff" * (encoding != "utf-8")).encode(encoding)
    )
    rows = [[("float32", [[0.5, 1.5]])], [("float32", [[2, -3]])]]
    assert load(tmp_path / "in.csv", PAIR, **flags) == rows


def test_columns_go_to_the_inputs_that_they_name(tmp_path):
    (tmp_path / "in.csv").write_text("x_1,ids,x_0\n1.5,7,0.5\n")
    assert load(tmp_path / "in.csv") == [[("float32", [[0.5, 1.5]]), ("int32", [7])]]


@pytest.mark.parametrize(
    "text, complaint",
    [
        ("a;b\n1,234;2\n", "line 2: 1,234 may have a decimal mark or a thousands separator"),
        ("1,2\n3,\n", "line 2: a cell is empty"),
        ("1,2\n3,4,5\n", "line 2 has 3 cells"),
        ("a,b,c\n1,2,3\n", "3 values for x.*--columns"),
        ("1,2\n3,n/a\n", "'n/a' is no number"),
        ("a,b\n", "no row of values"),
        ("a,b\n1,2\n#N/A,6\n", "line 3: '#N/A' is no number"),
        ("#DIV/0!,2\n3,4\n", "line 1: '#DIV/0!' is no number"),
        ("1,2\n#####,4\n", "line 2: '#####' is no number"),
        ("NA,3\n1,2\n", "line 1: 'NA' is no number"),
        ("NULL,NULL\n1,2\n", "line 1: 'NULL' is no number"),
        ("NA,\n1,2\n", "line 1"),
        ('1,2\n"1,250.25",3\n', "no thousands separator"),
        ("oops,3\n1,2\n", "line 1: 'oops' is no number"),
        ("0,1\n0.5,2\n", "line 1 may be a sample, or the header that pandas writes"),
        ("Export,all\na,b\n1,2\n", "Line 1 is read as the header. If it is a title"),
        ("Export,2026,3\na,b\n1,2\n", "line 1 has 3 cells.* If it is a title"),
    ],
)
def test_a_bad_table_names_its_line(tmp_path, text, complaint):
    (tmp_path / "in.csv").write_text(text)
    with pytest.raises(UsageError, match=complaint):
        load(tmp_path / "in.csv", PAIR)


def test_the_header_that_pandas_writes_is_no_sample(tmp_path):
    (path := tmp_path / "in.csv").write_text("0,1,2,3\n0.5,1.0,2.0,3.0\n")
    assert [v.tolist() for v in values(path, (4,))] == [[0.5, 1, 2, 3]]
    path.write_text("0,1,2,3\n4,5,6,7\n")
    assert [v.tolist() for v in values(path, (4,), "int32")] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_no_line_of_text_is_taken_for_a_title(tmp_path):
    (tmp_path / "in.csv").write_text("good\nbad\nwell,so so\nfine,thanks\n")
    with pytest.raises(UsageError, match="line 3 has 2 cells"):
        values(tmp_path / "in.csv", (None,), "string")


def values(path, shape, dtype="float32", **flags):
    return [np.array(call[0][1]) for call in load(path, [Spec("x", dtype, shape)], **flags)]


def test_every_way_to_save_an_image_reads_the_same(tmp_path):
    grey = np.uint8([[0, 51, 102], [153, 204, 255]])
    image, turned = Image.fromarray(grey), Image.Exif()
    turned[0x0112] = 6
    (tmp_path / "cats").mkdir()
    (tmp_path / "labels.json").write_text("{}")
    (tmp_path / "._hidden.png").write_text("a resource fork")
    for mode in ("L", "RGB", "RGBA", "P", "LA"):
        image.convert(mode).save(tmp_path / "cats" / f"{mode}.PNG")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    image.convert("CMYK").save(tmp_path / "print.tif")
    image.rotate(90, expand=True).save(tmp_path / "phone.png", exif=turned)
    found = values(tmp_path, (None, None, None, 3))
    np.testing.assert_allclose(found, np.broadcast_to(grey[..., None] / 255, [8, 1, 2, 3, 3]), 1e-6)


@pytest.mark.parametrize(
    "dtype, black, white",
    [
        ("uint8", 0, 255),
        ("uint16", 0, 65535),
        ("float32", 0, 1),
        ("float32", 0, 255),
        ("float32", 0, 1.5),
        ("float32", -1000, 3000),
        ("int32", 0, 255),
        ("int32", 0, 65535),
        ("int32", 0, 2**31 - 1),
    ],
)
def test_a_turned_tiff_of_any_depth_is_the_picture(tmp_path, dtype, black, white):
    picture = np.arange(6).reshape(2, 3) / 5
    stored = np.rot90(black + picture * (white - black)).astype(dtype)
    Image.fromarray(stored).save(tmp_path / "a.tif", tiffinfo={0x0112: 6})
    np.testing.assert_allclose(values(tmp_path, (None, None))[0], picture, 1e-6)


def test_a_dim_float_tiff_stays_dim_and_nan_is_refused(tmp_path):
    Image.fromarray(np.float32([[0, 0.2]])).save(tmp_path / "a.tif")
    np.testing.assert_allclose(values(tmp_path, (None, None))[0], [[0, 0.2]], 1e-6)
    Image.fromarray(np.float32([[0, np.nan]])).save(tmp_path / "a.tif")
    with pytest.raises(UsageError, match="pixels that are NaN"):
        values(tmp_path, (None, None))


def test_an_image_takes_the_inputs_layout_size_and_scale(tmp_path):
    Image.new("RGB", (8, 4), (255, 0, 51)).save(path := tmp_path / "red.png")
    (first,) = values(path, (1, 3, 6, 6), image_scale="-1,1")
    np.testing.assert_allclose(first[0, :, 2, 2], [1, -1, -0.6], 1e-6)
    (padded,) = values(path, (None, None, 3), "uint8", image_size="8x8", image_resize="pad")
    assert (padded[0, 4].tolist(), padded[4, 4].tolist()) == ([0, 0, 0], [255, 0, 51])
    (normal,) = values(path, (2, 2, 2, 3), image_scale="ImageNet", image_resize="crop")
    assert normal[1, 0, 0, 0] == pytest.approx((1 - 0.485) / 0.229)
    assert values(path, (None, 784))[0].shape == (1, 784)
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(UsageError, match=r"Cannot read the image .*red\.png"):
        values(path, (1, 4, 4, 3))


def test_every_way_to_save_a_sound_reads_the_same(tmp_path):
    wave = np.array([0, 0.5, -0.25])
    for kind in ("PCM_U8", "PCM_16", "PCM_24", "FLOAT"):
        soundfile.write(tmp_path / f"{kind}.wav", wave, 16000, kind)
    soundfile.write(tmp_path / "stereo.WAV", np.stack([wave + 0.25, wave - 0.25], 1), 16000)
    np.testing.assert_equal(values(tmp_path, (None, None)), np.array([[wave]] * 5))
    assert values(tmp_path, (1, 4, 1), "int16")[0].ravel().tolist() == [0, 16384, -8192, 0]
    with pytest.raises(UsageError, match="no waveform"):
        values(tmp_path, (1, 80, 3000))
    soundfile.write(tmp_path / "z.wav", wave, 44100)
    with pytest.raises(UsageError, match="44100 samples a second"):
        values(tmp_path, (None,))


@pytest.mark.parametrize("shape", [(1, 2, 3), (None, 2, None), (2, None), (1, 3, 2)])
def test_stereo_keeps_its_channels(tmp_path, shape):
    sides = np.array([[0, 0.5, -0.25], [0.25, 0, 0.75]])
    soundfile.write(tmp_path / "a.wav", sides.T, 16000)
    (found,) = values(tmp_path, shape)
    np.testing.assert_equal(found.squeeze(), sides.T if shape[-1] == 2 else sides)


@pytest.mark.parametrize("length", [None, 100, 4000])
def test_sounds_that_cannot_be_sought_in(tmp_path, length):
    wave = np.sin(np.arange(3200) / 10) / 2
    soundfile.write(tmp_path / "gsm.wav", wave, 8000, "GSM610")
    soundfile.write(flac := tmp_path / "piped.flac", wave, 8000)
    data = flac.read_bytes()
    flac.write_bytes(data[:22] + bytes(4) + data[26:])  # A length of 0 stands for an unknown one.
    gsm, piped = values(tmp_path, (length,))
    np.testing.assert_allclose(piped, np.pad(wave, (0, 800))[: length or 3200], atol=1e-4)
    decoded = soundfile.read(tmp_path / "gsm.wav", 3200)[0]
    np.testing.assert_equal(gsm, np.pad(decoded, (0, 800))[: length or 3200])


def test_a_header_with_a_comma_has_columns(tmp_path):
    (tmp_path / "in.csv").write_text("x,label\n3,1\n")
    assert load(tmp_path / "in.csv", [Spec("x", "float32", (None, 1))]) == [[("float32", [[3]])]]
